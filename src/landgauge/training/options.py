"""The options that every kind of training takes, checked before any work is done."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral
from pathlib import Path
from typing import Any

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.models.description import Decoder
from landgauge.models.encoders.registry import encoder_names
from landgauge.training.recipes import RECIPES

_AMOUNTS = ("minutes", "steps", "epochs", "learning_rate", "batch_size")
_MOST_STEPS, _LARGEST_BATCH = 10**9, 1024  # a batch for each process


@dataclass(frozen=True)
class Options:
    output: Path
    preset: str = "default"
    backbone: str | None = None
    encoder: Path | None = None
    pretrained: bool = True
    weights: str | None = None
    freeze: bool | None = None
    baseline: str | None = None
    decoder: Decoder | None = None
    decoder_depth: int | None = None
    variables: parsing.SomeWords | None = None
    loss_weights: str | None = None
    temporal: str | None = None
    frames: int | None = None
    minutes: float | None = None
    steps: int | None = None
    epochs: int | None = None
    seed: int = 0
    learning_rate: float | None = None
    batch_size: int | None = None
    overwrite: bool = False
    started: float = field(default_factory=time.monotonic)

    @property
    def paper(self) -> bool:
        return self.preset == "paper"

    @property
    def names_an_encoder(self) -> bool:
        return bool(self.encoder) or (self.backbone or "").partition(":")[0] in encoder_names()

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        """From a command's arguments."""
        values = {each.name: given[each.name] for each in fields(cls) if given.get(each.name) is not None}
        values |= {name: parsing.path(values[name]) for name in ("output", "encoder") if name in values}
        values |= {"weights": parsing.path(values["weights"]).as_posix()} if "weights" in values else {}
        options = cls(**values | {"preset": given["preset"].lower()})
        if options.preset not in RECIPES:
            raise LandgaugeError(f"--preset is {given['preset']!r}. Choose from {', '.join(RECIPES)}.")
        for name in _AMOUNTS:
            if not 0 < values.get(name, 1) < math.inf:
                raise LandgaugeError(f"--{name.replace('_', '-')} is {values[name]}. Give a number above 0.")
        processes = max(given.get("devices", 1) * given.get("nodes", 1), 1)
        for name, most in (("steps", _MOST_STEPS), ("epochs", _MOST_STEPS), ("batch_size", _LARGEST_BATCH * processes)):
            if (count := values.get(name, 1)) > most or not isinstance(count, Integral):
                raise LandgaugeError(f"--{name.replace('_', '-')} is {count}. Give a whole number up to {most:,}.")
        if not 0 <= options.seed < 2**32:
            raise LandgaugeError(f"--seed is {options.seed}. Give a whole number from 0 to {2**32 - 1}.")
        if options.encoder and (options.backbone or options.weights):
            raise LandgaugeError(f"{options.encoder} already has a backbone and weights. Leave those options out.")
        return options
