"""Every hyperparameter of training, as data: a `Recipe` for a height model, and a `TemporalRecipe` for the others.

`--preset` picks one from `RECIPES` or `TEMPORAL_RECIPES`, and the other options then change it. Models store their
`Recipe` or `Schedule`, so the names of those fields, and of `Optimisation`'s, are part of the model format.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from landgauge import parsing
from landgauge.claims import launcher_rank
from landgauge.errors import LandgaugeError
from landgauge.models.encoders import encoder_names
from landgauge.models.presets import BASELINES
from landgauge.models.spec import FusionSpec
from landgauge.options.groups import RunOptions
from landgauge.options.per_command import Decoder, PretrainOptions, TrainOptions
from landgauge.physics.allometry import QUANTILES

_MAX_BATCH_SIZE = 1024  # for each process
_PRETRAINED_BASELINE_RATE = 2.5e-4  # the pretrained U-Net's best (docs/results.md)


@dataclass(frozen=True)
class Optimisation:
    """The optimiser, the learning rate's schedule, and how the final weights are chosen."""

    learning_rate: float
    """The peak rate. 0 leaves it to `rate_for_width`."""
    weight_decay: float
    anneals: bool
    """The rate falls to zero over the budget. Otherwise it halves on a plateau, and a longer one ends the run."""
    averages_weights: bool
    """A moving average of the weights (EMA) is validated and saved."""
    most_epochs: int = 0
    """The limit on a height model's epochs."""
    default_minutes: float | None = None
    warm_up: float = 0.04
    """The fraction of the run over which the rate rises to its peak."""
    betas: tuple[float, float] = (0.9, 0.999)
    clip: float | None = None
    """The largest norm of a gradient."""
    orthogonalises: bool = False
    """Muon steps the hidden layers, and AdamW the rest."""
    tolerance: float = 0.0
    """Later weights are kept unless they validate worse than the best by this fraction. A few blocks judge noisily."""


@dataclass(frozen=True)
class Schedule:
    """What the training loop needs to know of any recipe."""

    optimisation: Optimisation
    batch_size: int
    epochs: int | None = None
    """The length of a run for which the options state no steps or epochs."""

    def with_options(self, options: RunOptions, encoder_width: int) -> Schedule:
        """Return this schedule with the learning rate and the batch size that the options ask for."""
        rate = options.learning_rate or self.optimisation.learning_rate or rate_for_width(encoder_width)
        optimisation = replace(self.optimisation, learning_rate=rate)
        return replace(self, optimisation=optimisation, batch_size=options.batch_size or self.batch_size)


def rate_for_width(encoder_width: int) -> float:
    """Return the default learning rate of an encoder, which falls as the encoder widens."""
    return min(0.1 / encoder_width, 3e-3)


@dataclass(frozen=True)
class Recipe:
    """The network, the crops, the augmentation and the optimisation of a height model."""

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
    """Augmentation: half of the crops are scaled by a factor between this and its inverse."""
    turns: bool = False
    """Augmentation: crops are rotated by random right angles throughout the run."""
    tumbling: float = 0.0
    """Augmentation: the first fraction of the run has flipped and rotated crops. The rest learns how shadows fall."""
    jitter: float = 0.0
    """Augmentation: the standard deviation of the logarithm of a crop's random gain."""
    loss_weights: Mapping[str, float] = field(default_factory=lambda: {"height": 1.0})
    balances: bool = False
    """The loss weights give way to ones derived from the initial losses."""
    decoder: Decoder = "mlp"
    decoder_depth: int = 4
    baseline: str | None = None

    @property
    def schedule(self) -> Schedule:
        """The part of the recipe that the training loop reads."""
        return Schedule(self.optimisation, self.batch_size, self.optimisation.most_epochs)

    def with_learning_rate(self, rate: float) -> Recipe:
        """Return this recipe with another peak learning rate."""
        return replace(self, optimisation=replace(self.optimisation, learning_rate=rate))

    def quantiles_of(self, name: str) -> tuple[float, ...]:
        """Return a variable's quantiles. Only height has intervals, and only where biomass is derived from them."""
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
"""The default preset for that backbone, which gets enough steps to gain by rotations and to repay Muon's cost."""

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


@dataclass(frozen=True, kw_only=True)
class TemporalRecipe:
    """How encoders are pretrained, and how models of tasks are trained. `models/presets.py` shapes their networks."""

    stage_one: Schedule
    stage_two: Schedule
    finetuning: Schedule
    task_epochs: Mapping[tuple[str | None, str], int]
    """Exceptions to the epochs of `finetuning`, by a task's product and horizon."""
    backbone: str
    backbone_options: Mapping[str, Mapping[str, float]]
    """Defaults for the encoders whose names start with each key."""
    fusion: str
    """How a task's dates are fused if there is no module from stage two."""
    temporal_module: FusionSpec
    """The module that stage two trains."""
    clips_inputs: bool
    """Two standard deviations either side of a band's mean become 0 to 1. Otherwise inputs are z-scores."""
    max_cropped_width: int
    """Augmentation: encoders up to this width train on random crops, and wider ones on whole cells."""
    rotates_in_pretraining: bool
    """Augmentation: pretraining rotates its images as well as flipping them. Tasks always do both."""
    jitter: float
    """Augmentation: the standard deviation of the logarithm of the random gain of a task's frames."""
    class_weights: Literal["balanced", "equal"]
    """In the cross-entropy. Balanced weights go by the inverse root of each class's frequency."""
    change_weight: float | None
    """The weight of the changed class in a change task, in place of `class_weights`."""
    adds_iou_loss: bool
    multilabel_metric: Literal["map", "micro_map"]

    def monitored_metric(self, kind: str) -> str:
        """Return the name of the metric that chooses a checkpoint, or a learning rate, for a kind of task."""
        return {"segmentation": "miou", "change": "f1", "multilabel": self.multilabel_metric}.get(kind, "mae")


_TIMED = Optimisation(0, 0.05, anneals=True, averages_weights=True, default_minutes=5, clip=1.0)
_PUBLISHED = Optimisation(1e-4, 0.05, anneals=True, averages_weights=False, warm_up=0.05, betas=(0.9, 0.95), clip=1.0)

TEMPORAL_RECIPES = {
    "default": TemporalRecipe(
        stage_one=Schedule(_TIMED, batch_size=16),
        stage_two=Schedule(_TIMED, batch_size=8),
        finetuning=Schedule(replace(_TIMED, default_minutes=3), batch_size=4),
        task_epochs={},
        backbone="conv",
        backbone_options={},
        fusion="attention",
        temporal_module=FusionSpec(name="pretrained", depth=1, paper=False),
        clips_inputs=False,
        max_cropped_width=128,  # wider encoders have a table of positions, made for the whole cell
        rotates_in_pretraining=True,
        jitter=0.03,
        class_weights="balanced",  # every class counts the same in mIoU, however rare
        change_weight=None,
        adds_iou_loss=True,
        multilabel_metric="map",
    ),
    "paper": TemporalRecipe(
        stage_one=Schedule(_PUBLISHED, batch_size=128, epochs=200),
        stage_two=Schedule(_PUBLISHED, batch_size=128, epochs=50),
        finetuning=Schedule(replace(_PUBLISHED, learning_rate=5e-5, betas=(0.9, 0.999)), batch_size=32, epochs=50),
        task_epochs={  # the paper's table 10
            ("clcd", "static"): 10,
            ("nlcd", "static"): 10,
            ("nlcd", "short"): 10,
            ("isdasoil", "static"): 10,
            ("corine", "static"): 10,
            ("gfc", "change"): 10,
        },
        backbone="spectralvit-base",
        backbone_options={"lessvit": {"dropout": 0.1}},
        fusion="max",
        temporal_module=FusionSpec(name="pretrained", depth=4, paper=True),
        clips_inputs=True,
        max_cropped_width=0,
        rotates_in_pretraining=False,
        jitter=0.0,
        class_weights="equal",
        change_weight=10.0,
        adds_iou_loss=False,
        multilabel_metric="micro_map",
    ),
}


def names_an_encoder(options: TrainOptions) -> bool:
    """Say whether a height model is to have an encoder as its backbone, and not one of timm's extractors."""
    return bool(options.encoder) or (options.backbone or "").partition(":")[0] in encoder_names()


def chosen_recipe(recipe: Recipe, options: TrainOptions) -> Recipe:
    """Return a height model's recipe as the options change it, or refuse options that contradict each other."""
    _require_consistent(options)
    if options.backbone == COMPACT.backbone:
        if options.preset != COMPACT.name or options.baseline or options.weights or options.freeze:
            raise LandgaugeError(
                f"The {COMPACT.backbone} backbone starts from random weights, under the default preset. Leave out "
                "--weights, --freeze, --baseline and --preset, or choose another --backbone."
            )
        recipe = COMPACT
    rate = recipe.optimisation.learning_rate
    if options.baseline:
        backbone = BASELINES[options.baseline].backbone
        recipe = replace(
            recipe, baseline=options.baseline, backbone=backbone, freeze=False, loss_weights={"height": 1.0}
        )
        if options.pretrained or options.weights:
            rate = min(rate, _PRETRAINED_BASELINE_RATE)
    if options.variables is not None:
        recipe = replace(recipe, loss_weights=_loss_weights_of(options.variables))
    return replace(
        recipe.with_learning_rate(options.learning_rate or rate),
        backbone=options.backbone or recipe.backbone,
        freeze=recipe.freeze if options.freeze is None else options.freeze,
        batch_size=options.batch_size or recipe.batch_size,
        balances=options.loss_weights == "initial",
        decoder=options.decoder or recipe.decoder,
        decoder_depth=options.decoder_depth or recipe.decoder_depth,
    )


def _loss_weights_of(variables: parsing.SomeWords) -> dict[str, float]:
    """Return the paper's weights of these variables, in its order, and scaled to sum to 1."""
    names = [name.lower() for name in parsing.words(variables)]
    if not names or set(names) - set(PAPER.loss_weights):
        raise LandgaugeError(f"--variables is {variables!r}. Choose from {', '.join(PAPER.loss_weights)}.")
    chosen = {name: weight for name, weight in PAPER.loss_weights.items() if name in names}
    return {name: weight / sum(chosen.values()) for name, weight in chosen.items()}


def _require_consistent(options: TrainOptions) -> None:
    if options.baseline is not None and options.baseline not in BASELINES:
        raise LandgaugeError(f"--baseline is {options.baseline!r}. Choose from {', '.join(BASELINES)}.")
    if options.decoder_depth is not None and options.decoder not in (None, "mlp"):
        raise LandgaugeError(f"--decoder-depth is the MLP's. Leave it out with --decoder {options.decoder}.")
    if options.baseline and (options.decoder or options.decoder_depth):
        raise LandgaugeError(f"--baseline {options.baseline} has its own decoder. Leave the decoder's options out.")


def check_run_options(options: TrainOptions | PretrainOptions) -> None:
    """Refuse what no kind of training takes: an absurd batch, or a backbone beside an encoder that has its own."""
    processes = options.devices * options.nodes if launcher_rank() is None else int(os.environ["WORLD_SIZE"])
    if options.batch_size and options.batch_size > _MAX_BATCH_SIZE * processes:
        raise LandgaugeError(
            f"--batch-size is {options.batch_size}. Give a whole number up to {_MAX_BATCH_SIZE * processes:,}."
        )
    has_weights = isinstance(options, TrainOptions) and options.weights
    if options.encoder and (options.backbone or has_weights):
        raise LandgaugeError(f"{options.encoder} already has a backbone and weights. Leave those options out.")
