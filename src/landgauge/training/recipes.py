"""MERGED: rewrite this docstring.

The settings of each preset.

The options that every kind of training takes, checked before any work is done.

A preset's recipe, changed by the options of `train`.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.models.encoders.registry import encoder_names
from landgauge.models.spec import BASELINES, LEARNING_RATE, Decoder
from landgauge.physics.allometry import QUANTILES

_AMOUNTS = ("minutes", "steps", "epochs", "learning_rate", "batch_size")
_MAX_STEPS, _LARGEST_BATCH = 10**9, 1024  # a batch for each process
_DEEPEST_MLP = 10


@dataclass(frozen=True)
class Optimisation:
    learning_rate: float
    weight_decay: float
    anneals: bool
    """The rate falls to zero over the budget. Otherwise it halves on a plateau, and a longer one ends the run."""
    averages_weights: bool
    most_epochs: int = 0
    default_minutes: float | None = None
    warm_up: float = 0.04
    betas: tuple[float, float] = (0.9, 0.999)
    clip: float | None = None
    """The largest norm of a gradient."""
    orthogonalises: bool = False
    """Muon steps the hidden layers, and AdamW the rest."""
    tolerance: float = 0.0
    """Later weights are kept unless they validate worse than the best by this share. A few blocks judge noisily."""


@dataclass(frozen=True)
class Recipe:
    name: str
    backbone: str
    freeze: bool
    coarsest_stage: int
    token_stride: int
    width: int | None
    """None is the width of the backbone's last stage."""
    decoder_width: int
    attention_radius: int | None
    quantiles: tuple[float, ...]
    optimisation: Optimisation
    crop: int
    batch_size: int
    zoom: float = 1.0
    """Half of the crops are scaled by a factor between this and its inverse."""
    turns: bool = False
    """Quarter turns throughout."""
    tumbling: float = 0.0
    """The share of the run in which crops are turned and flipped. The rest learns which way shadows fall."""
    jitter: float = 0.0
    """Standard deviation of the logarithm of a crop's random gain."""
    loss_weights: Mapping[str, float] = field(default_factory=lambda: {"height": 1.0})
    balances: bool = False
    """The weights give way to ones derived from the initial losses."""
    decoder: Decoder = "mlp"
    decoder_depth: int = 4
    baseline: str | None = None

    def quantiles_of(self, name: str) -> tuple[float, ...]:
        """Only height has intervals, and only where biomass is worked out from them."""
        return self.quantiles if name == "height" and "agb" not in self.loss_weights else (0.5,)


DEFAULT = Recipe(
    name="default",
    backbone="resnet18.a1_in1k",
    freeze=False,
    coarsest_stage=16,
    token_stride=4,
    width=64,
    decoder_width=64,
    attention_radius=2,
    quantiles=QUANTILES,
    optimisation=Optimisation(
        2e-3, 0.05, anneals=True, averages_weights=True, most_epochs=400, default_minutes=10, tolerance=0.05
    ),
    crop=96,
    batch_size=8,
    jitter=0.05,
)

COMPACT = replace(
    DEFAULT,
    backbone="compact",
    width=32,
    decoder_width=32,
    tumbling=0.7,
    optimisation=replace(DEFAULT.optimisation, learning_rate=4e-3, weight_decay=0.1, orthogonalises=True),
)
"""The default preset for that backbone, which gets enough steps to gain by turns and to repay Muon's cost."""

PAPER = Recipe(
    name="paper",
    backbone="swin_base_patch4_window7_224.ms_in22k",
    freeze=True,
    coarsest_stage=32,
    token_stride=32,
    width=None,
    decoder_width=1024,
    attention_radius=None,
    quantiles=(0.5,),
    optimisation=Optimisation(1e-4, 0.0, anneals=False, averages_weights=False, most_epochs=25, default_minutes=None),
    crop=224,
    batch_size=8,
    zoom=2.0,
    turns=True,
    loss_weights={  # the paper's table II
        "ndvi": 0.0386,
        "gndvi": 0.0440,
        "savi": 0.0501,
        "evi": 0.1700,
        "ndwi": 0.0418,
        "height": 0.2052,
        "agb": 0.2121,
        "carbon": 0.2381,
    },
)

RECIPES = {recipe.name: recipe for recipe in (DEFAULT, PAPER)}


@dataclass(frozen=True)
class TrainingSettings:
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
    def parse(cls, given: Mapping[str, Any]) -> TrainingSettings:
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
        for name, most in (("steps", _MAX_STEPS), ("epochs", _MAX_STEPS), ("batch_size", _LARGEST_BATCH * processes)):
            if (count := values.get(name, 1)) > most or not isinstance(count, Integral):
                raise LandgaugeError(f"--{name.replace('_', '-')} is {count}. Give a whole number up to {most:,}.")
        if not 0 <= options.seed < 2**32:
            raise LandgaugeError(f"--seed is {options.seed}. Give a whole number from 0 to {2**32 - 1}.")
        if options.encoder and (options.backbone or options.weights):
            raise LandgaugeError(f"{options.encoder} already has a backbone and weights. Leave those options out.")
        return options


def chosen_recipe(recipe: Recipe, options: TrainingSettings) -> Recipe:
    _require_meaningful(options)
    if options.backbone == COMPACT.backbone:
        if options.paper or options.baseline or options.weights or options.freeze:
            raise LandgaugeError(
                f"The {COMPACT.backbone} backbone starts from random weights, under the default preset. Leave out "
                "--weights, --freeze, --baseline and --preset, or choose another --backbone."
            )
        recipe = COMPACT
    if options.baseline:
        backbone = BASELINES[options.baseline].backbone
        recipe = replace(
            recipe, baseline=options.baseline, backbone=backbone, freeze=False, loss_weights={"height": 1.0}
        )
    if options.variables is not None:
        recipe = replace(recipe, loss_weights=_weights_of(options.variables))
    rate = recipe.optimisation.learning_rate
    if options.baseline and (options.pretrained or options.weights):
        rate = min(rate, LEARNING_RATE)
    return replace(
        recipe,
        backbone=options.backbone or recipe.backbone,
        freeze=recipe.freeze if options.freeze is None else options.freeze,
        batch_size=options.batch_size or recipe.batch_size,
        optimisation=replace(recipe.optimisation, learning_rate=options.learning_rate or rate),
        balances=options.loss_weights == "initial",
        decoder=options.decoder or recipe.decoder,
        decoder_depth=options.decoder_depth or recipe.decoder_depth,
    )


def _weights_of(variables: parsing.SomeWords) -> dict[str, float]:
    """Table II's, in its order, and summing to 1 as they do."""
    names = [name.lower() for name in parsing.words(variables)]
    if not names or set(names) - set(PAPER.loss_weights):
        raise LandgaugeError(f"--variables is {variables!r}. Choose from {', '.join(PAPER.loss_weights)}.")
    chosen = {name: weight for name, weight in PAPER.loss_weights.items() if name in names}
    return {name: weight / sum(chosen.values()) for name, weight in chosen.items()}


def _require_meaningful(options: TrainingSettings) -> None:
    for name, known in (
        ("baseline", BASELINES),
        ("decoder", get_args(Decoder)),
        ("loss_weights", ("paper", "initial")),
    ):
        if (value := getattr(options, name)) is not None and value not in known:
            raise LandgaugeError(f"--{name.replace('_', '-')} is {value!r}. Choose from {', '.join(known)}.")
    if options.decoder_depth is not None:
        if not 1 <= options.decoder_depth <= _DEEPEST_MLP:
            raise LandgaugeError(f"--decoder-depth is {options.decoder_depth}. Give 1 to {_DEEPEST_MLP}.")
        if options.decoder not in (None, "mlp"):
            raise LandgaugeError(f"--decoder-depth is the MLP's. Leave it out with --decoder {options.decoder}.")
    if options.baseline and (options.decoder or options.decoder_depth):
        raise LandgaugeError(f"--baseline {options.baseline} has its own decoder. Leave the decoder's options out.")
