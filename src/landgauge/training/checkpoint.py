"""The whole state of a run, saved so that a killed run continues where it stopped."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from landgauge.errors import LandgaugeError
from landgauge.models.integrity import is_damaged
from landgauge.models.records import Record
from landgauge.models.series_description import GROUND
from landgauge.models.storage import save_model, save_tensors
from landgauge.training import team

Tensors = dict[str, torch.Tensor]


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    validations: int = 0
    validation_seconds: float = 0.0
    best_score: float = math.inf
    best_step: int = 0
    stale_validations: int = 0
    plateau: dict[str, Any] = field(default_factory=dict)
    learning_rate: float = 0.0
    loading_share: float = 0.0


@dataclass(frozen=True)
class Checkpoint:
    model: Path
    fingerprint: str
    """Of the data and settings. A checkpoint with another one belongs to another run."""

    @classmethod
    def of(cls, model: Path, *identity: bytes) -> Checkpoint:
        return cls(model, hashlib.sha256(b"".join(identity)).hexdigest())

    @property
    def path(self) -> Path:
        return self.model.with_name(self.model.name + ".checkpoint")

    def finish(self, network: nn.Module, description: Record, ground: Mapping[str, np.ndarray]) -> None:
        """The checkpoint outlives a model that cannot be written, so the run can still be resumed."""
        if team.rank() == 0:
            seen = {GROUND + stage: torch.from_numpy(rows) for stage, rows in ground.items()}
            save_model(self.model, network, description, seen)
            self.path.unlink(missing_ok=True)

    def save(self, progress: Progress, groups: dict[str, Tensors]) -> None:
        tensors = {f"{group}/{name}": value for group, members in groups.items() for name, value in members.items()}
        save_tensors(self.path, tensors, {"fingerprint": self.fingerprint, "progress": json.dumps(asdict(progress))})

    def is_resumable(self, *, overwrite: bool) -> bool:
        if not self.path.exists():
            return False
        fingerprint = self._metadata().get("fingerprint")
        if fingerprint == self.fingerprint:
            return True
        if overwrite:
            return False
        if fingerprint is None:
            raise LandgaugeError(f"{self.path} is damaged, so its run cannot resume. Pass --overwrite to start again.")
        raise LandgaugeError(
            f"{self.path} is from an unfinished run with other data or settings. Repeat that run's command to "
            "finish it, or pass --overwrite to start again."
        )

    def load(self) -> tuple[Progress, dict[str, Tensors]]:
        groups: dict[str, Tensors] = {}
        for key, value in load_file(self.path).items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = value.clone()  # the loaded tensor maps a file that will be replaced
        return Progress(**json.loads(self._metadata()["progress"])), groups

    def _metadata(self) -> dict[str, str]:
        """Return the file's metadata, or nothing if the file is damaged."""
        try:
            if is_damaged(self.path):
                return {}
            with safe_open(self.path, "pt") as file:
                return file.metadata() or {}
        except SafetensorError:
            return {}
