"""MERGED: rewrite this docstring.

Parts that the descriptions of every kind of model share.

The single-task models of the paper's table I, and a smaller U-Net. Reading this does not load torch.

All that is needed to build an encoder again. Reading it does not load torch.

Everything besides weights that is needed to use a model rightly. Reading it does not load torch.

Descriptions of the models that learn from an archive: pretrained encoders, and models of tasks.
"""

import datetime as dt
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self, overload

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from safetensors import SafetensorError, safe_open

from landgauge.errors import LandgaugeError
from landgauge.models.integrity import is_damaged
from landgauge.physics.uncertainty import BoundedHeights, ErrorModel, Stretch, height_ceiling_m
from landgauge.physics.variables import VARIABLES, Unit, Variable

# Well past any real network, so that a mistyped option or a damaged file cannot ask for all of the memory.
DEEPEST, MAX_FRAMES = 64, 64
Width = Annotated[int, Field(gt=0, le=8192)]
Depth = Annotated[int, Field(gt=0, le=DEEPEST)]
Side = Annotated[int, Field(gt=0, le=2048)]
FrameCount = Annotated[int, Field(gt=0, le=MAX_FRAMES)]
WINDOW = 224
LEARNING_RATE = 2.5e-4
"""The pretrained U-Net's best (docs/results.md)."""
_SIZED: dict[str, bool | int] = {"img_size": WINDOW}
LARGEST_PATCH = 64
Patch = Annotated[int, Field(gt=0, le=LARGEST_PATCH)]
FORMAT_VERSION = 1
METADATA_KEY = "landgauge"
KINDS = {"calculator": "a height model", "encoder": "a pretrained encoder", "task": "the model of a task"}
BANDS = ("red", "green", "blue", "nir")
"""In this order timm keeps ImageNet's three filters and gives near-infrared a copy of red's."""
Decoder = Literal["mlp", "unet", "resnet", "transformer"]
GROUND = "ground."
"""Starts the names of the tensors that list the cells and dates a model has seen."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class InputBand(Record):
    name: str
    wavelength_nm: float | None = None
    width_nm: float | None = None


class InputSpec(Record):
    """The imagery that an encoder reads, and how its values are normalised."""

    sensor: str
    unit: Unit
    bands: tuple[InputBand, ...]
    size: Side
    resolution: PositiveFloat
    mean: tuple[float, ...]
    deviation: tuple[PositiveFloat, ...]
    clipped: bool
    """As in the paper: two deviations either side of the mean become 0 to 1. Otherwise a z-score."""


class FusionSpec(Record):
    name: str
    depth: Depth = 2
    paper: bool = False


@dataclass(frozen=True)
class Baseline:
    backbone: str
    """A name in timm, or `torchgeo/` and a function in TorchGeo."""
    decoder: Literal["unet", "deeplabv3", "linear"] = "linear"
    """A linear one maps each token of the last stage to its block of pixels."""
    options: dict[str, bool | int] = field(default_factory=dict)
    pickled_at: str | None = None
    """Where the weights are, if they are published only as pickles."""


BASELINES = {
    "unet": Baseline("resnet34.tv_in1k", "unet"),
    "deeplabv3": Baseline("resnet50.tv2_in1k", "deeplabv3", {"output_stride": 8}),
    "vit-b": Baseline("deit3_base_patch16_224.fb_in22k_ft_in1k", options=_SIZED),
    "hvit": Baseline("vit_base_r50_s16_224.orig_in21k", options=_SIZED),
    "pcpvt": Baseline("twins_pcpvt_base.in1k"),
    "swin": Baseline("swin_base_patch4_window7_224.ms_in22k_ft_in1k"),
    "pvtv2": Baseline("pvt_v2_b3.in1k"),
    "scalemae": Baseline("torchgeo/scalemae_large_patch16", pickled_at="TorchGeo's ScaleMAELarge16_Weights.FMOW_RGB"),
    "dinov2": Baseline("vit_base_patch14_dinov2.lvd142m", options=_SIZED),
    "clip": Baseline("vit_base_patch16_clip_quickgelu_224.openai", options=_SIZED),
    "tolan": Baseline(
        "vit_large_patch16_224", options=_SIZED, pickled_at="SSLlarge of facebookresearch/HighResCanopyHeight"
    ),
    "satlas": Baseline("torchgeo/swin_v2_b", pickled_at="TorchGeo's Swin_V2_B_Weights.NAIP_RGB_SI_SATLAS"),
    "unet-resnet18": Baseline("resnet18.a1_in1k", "unet"),
}


def least_share(baseline: str | None) -> int:
    """Of a batch, for each process. DeepLabv3's batch norm gets one pooled value from each crop."""
    return 2 if baseline == "deeplabv3" else 1


class Settings(Record):
    """A family's sizes and switches, any of which a spec's options may override."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class TransformerSettings(Settings):
    width: Width
    depth: Depth
    heads: PositiveInt
    patch: Patch

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (4 * self.heads):
            raise ValueError("width must be a multiple of 4 x heads")
        return self


class EncoderSpec(Record):
    name: str
    bands: int = Field(le=8192)
    wavelengths_nm: tuple[float, ...] | None
    image_size: Side
    pixel_size_m: float
    options: dict[str, int | float | bool | str] = Field(default={})

    def settings[SomeSettings: Settings](self, sizes: dict[str, SomeSettings]) -> SomeSettings:
        """The size that the name ends in, or else the first, with the options applied."""
        defaults = sizes.get(self.name.rpartition("-")[2]) or next(iter(sizes.values()))
        try:
            return defaults.model_validate(defaults.model_dump() | self.options)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                cause = "there is no such option"
            raise LandgaugeError(
                f"{self.name} cannot take {first['loc'][0] if first['loc'] else 'these options'}: {cause}. "
                f"Its options are {', '.join(f'{key}={value}' for key, value in defaults)}."
            ) from error

    def has_bands(self, wavelengths_nm: tuple[float, ...], *, within_nm: float) -> bool:
        """These and no others, in this order. Bands of unknown wavelength are taken on trust."""
        pairs = zip(self.wavelengths_nm or wavelengths_nm, wavelengths_nm, strict=True)
        return self.bands == len(wavelengths_nm) and all(abs(own - other) <= within_nm for own, other in pairs)

    def known_wavelengths(self) -> tuple[float, ...]:
        """For encoders that tell bands apart by wavelength."""
        if self.wavelengths_nm is None:
            raise LandgaugeError(
                f"{self.name} tells bands apart by wavelength, and these {self.bands} bands have none. "
                "Pass --wavelengths to `ingest` or `train`, or choose spectralvit, which needs only their order."
            )
        if not all(100 <= wavelength < float("inf") for wavelength in self.wavelengths_nm):
            raise LandgaugeError(
                f"{self.name} needs wavelengths in nanometres, and these run from {min(self.wavelengths_nm):g} to "
                f"{max(self.wavelengths_nm):g}. Ingest the scenes with --wavelengths in nanometres."
            )
        return self.wavelengths_nm


class EncoderBackboneSpec(Record):
    """A ChronoEarth encoder as the backbone.

    The network's input is then the broad bands, each frame's own bands and, if it is temporal, each frame's day.
    """

    sensing: InputSpec
    encoder: EncoderSpec
    temporal: FusionSpec | None = None
    frames: FrameCount = 1

    @property
    def band_layers(self) -> int:
        return self.frames * len(self.sensing.bands)

    @property
    def layers(self) -> int:
        return self.band_layers + (self.frames if self.temporal else 0)


class Architecture(Record):
    backbone: str
    backbone_options: dict[str, bool | Side] = Field(default={})
    stages: tuple[int, ...]
    token_stride: int = Field(gt=0, le=128)
    width: Width
    decoder_width: Width
    decoder_depth: Depth = 4
    attention_radius: int | None = Field(gt=0, le=64)
    """In tokens. None attends over the whole window, as the paper does."""
    decoder: Decoder = "mlp"
    window_tokens: int | None = Field(default=None, gt=0, le=512)
    """Along a side of the window, for a decoder that learns their positions."""
    baseline: str | None = None
    """A model of `baseline_table` in place of the calculator. Its own decoder gives `width` and `token_stride`."""
    encoding: EncoderBackboneSpec | None = None

    @property
    def input_layers(self) -> int:
        return len(BANDS) + (self.encoding.layers if self.encoding else 0)


class Tiling(Record):
    """How a scene is cut for this network. Windows start on multiples of `stride`; their margins are discarded."""

    stride: Side
    margin: int = Field(ge=0, le=2048)
    fixed: bool
    """The network sees its whole window at once, so every window is the size it trained on: stride + 2 margins."""


class BroadBandInputs(Record):
    bands: tuple[str, ...] = BANDS
    unit: Unit
    mean: tuple[float, ...]
    deviation: tuple[PositiveFloat, ...]
    pixel_size_m: PositiveFloat
    dates: tuple[dt.date, ...] = ()
    nominal_scale: float | None = None
    """What stood in for a calibration when SAVI and EVI targets were made from display values."""


class HeightKind(Record):
    """What the heights that a model learned from were. Its maps are of the same kind."""

    source: str = "raster"
    measure: str = "height"
    """Or a relative height of GEDI's, such as rh98."""
    radius_m: float = 0.0
    """Of a typical point's footprint."""

    def __str__(self) -> str:
        within = f", each within {self.radius_m:g} m" if self.radius_m else ""
        return f"{self.measure} from {'a raster' if self.source == 'raster' else self.source}{within}"

    def is_of_pixels(self, pixel_size_m: float) -> bool:
        return self.measure == "height" and self.source != "polygons" and self.radius_m <= pixel_size_m


class TrainingFootprint(Record):
    crs: NonNegativeInt
    """Position in `Split.crss`."""
    transform: tuple[float, float, float, float, float, float]
    shape: tuple[int, int]
    held_out: bool | None = None
    """Whether all of it was for validation or none, where a data set brings its own split."""


class BlockSplit(Record):
    """The ground that a model has seen: the listed blocks, where they lie inside a footprint."""

    block_m: PositiveFloat
    training: tuple[int, ...]
    validation: tuple[int, ...]
    crss: tuple[str, ...]
    footprints: tuple[TrainingFootprint, ...]


class OutputSpec(Record):
    name: str
    quantiles: tuple[float, ...] = (0.5,)
    mean: float
    deviation: PositiveFloat
    unit: str = ""
    split: BlockSplit | None = None
    """Only a variable that was added to a trained model has a unit and ground of its own."""


class Familiarity(Record):
    """Examples of what patches of the training imagery look like, each feature divided by its `scale`."""

    scale: list[PositiveFloat]
    examples: list[list[float]]
    reach: PositiveFloat


class Uncertainty(Record):
    distribution: Stretch
    """Gives the quantiles over which biomass is averaged."""
    interval: Stretch
    biomass: ErrorModel | None
    familiarity: Familiarity | None
    scatter_top_m: float
    scatter: list[list[int]]
    """Validation pixels by measured height (rows) and predicted height, in equal bins from 0 to `scatter_top_m`."""


class HeightModelSpec(Record):
    kind: Literal["calculator"] = Field(default="calculator", exclude=True)
    """Files of height models do not store their kind."""
    format_version: int = FORMAT_VERSION
    preset: str
    architecture: Architecture
    tiling: Tiling
    inputs: BroadBandInputs
    outputs: tuple[OutputSpec, ...]
    heights: HeightKind = HeightKind()
    split: BlockSplit
    earlier_splits: tuple[BlockSplit, ...] = ()
    """Of the models that this one was adapted from."""
    medians: dict[str, float]
    """Of each variable on the training ground: the predictor that a model has to beat."""
    coefficients: dict[str, Any]
    """The allometry and carbon fraction behind the biomass and carbon of training and validation."""
    uncertainty: Uncertainty | None = None
    training: dict[str, Any] = Field(default={})
    validation: dict[str, dict[str, float | None]] = Field(default={})

    @property
    def learned(self) -> list[str]:
        return [output.name for output in self.outputs]

    @property
    def has_quantiles(self) -> bool:
        return any(len(output.quantiles) > 1 for output in self.outputs)

    @property
    def added(self) -> list[Variable]:
        return [Variable(output.name, output.name, output.unit) for output in self.outputs if output.split]

    @property
    def bounded_heights(self) -> BoundedHeights | None:
        """Return how the network's quantiles become heights, or None for a model with no measured errors."""
        if not self.uncertainty:
            return None
        height = self.outputs[self.learned.index("height")]
        ceiling_m = height_ceiling_m(self.uncertainty.scatter_top_m, height.mean, height.deviation)
        return BoundedHeights(self.uncertainty.distribution, self.uncertainty.interval, ceiling_m)

    def spread_of(self, quantiles: Any) -> tuple[Any, Any, Any]:
        """The heights over which biomass is averaged, from the network's three. Of arrays or tensors."""
        if bounded := self.bounded_heights:
            return bounded.spread(quantiles)
        low, high = Stretch().apply(quantiles)
        return low, quantiles[1], high

    def unit_of(self, name: str) -> str:
        return (VARIABLES | {variable.name: variable for variable in self.added})[name].unit

    def ground_of(self, name: str) -> tuple[BlockSplit, ...]:
        """All the ground that has had a say in one variable."""
        own = [output.split for output in self.outputs if output.name == name and output.split]
        return (*self.earlier_splits, self.split, *own)


def checksum(path: Path) -> str:
    """Tells one model from another, whatever their files are called."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Trained(Record):
    format_version: int = FORMAT_VERSION
    preset: str
    sensing: InputSpec
    encoder: EncoderSpec
    temporal: FusionSpec | None = None
    training: dict[str, Any] = Field(default={})
    validation: dict[str, Any] = Field(default={})

    @property
    def paper(self) -> bool:
        return self.preset == "paper"


class PretrainedEncoderSpec(_Trained):
    kind: Literal["encoder"] = "encoder"


class TargetClass(Record):
    name: str
    code: int
    colour: tuple[int, int, int]


class Target(Record):
    name: str
    kind: Literal["segmentation", "multilabel", "change", "regression"]
    horizon: Literal["static", "short", "long", "change"]
    frames: FrameCount
    dated: bool = False
    classes: tuple[TargetClass, ...] = ()
    unit: str | None = None
    mean: float = 0.0
    deviation: PositiveFloat = 1.0


class Timing(Record):
    """The first and last frames of some training samples, and the day that the model was asked about."""

    first: dt.date
    last: dt.date
    target: dt.date


class TaskModelSpec(_Trained):
    kind: Literal["task"] = "task"
    target: Target
    timings: tuple[Timing, ...] = ()
    """One for each year of labels. It is empty if the imagery had no dates, and in the earliest models."""


type TemporalSpec = PretrainedEncoderSpec | TaskModelSpec
type ModelSpec = HeightModelSpec | TemporalSpec
"""The description of any model, tagged by its `kind`."""
type Pipeline = Literal["height", "temporal"]
_SPEC_OF_KIND: dict[str, type[ModelSpec]] = {
    "calculator": HeightModelSpec,
    "encoder": PretrainedEncoderSpec,
    "task": TaskModelSpec,
}


@overload
def read_spec(path: Path, require: Literal["height"]) -> HeightModelSpec: ...
@overload
def read_spec(path: Path, require: Literal["temporal"]) -> TemporalSpec: ...
@overload
def read_spec(path: Path, require: Pipeline | None = None) -> ModelSpec: ...
def read_spec(path: Path, require: Pipeline | None = None) -> ModelSpec:
    """Read the description of any model, and refuse one that is not of the pipeline that `require` names."""
    spec = _parse_spec(path)
    if require == "height" and spec.kind != "calculator":
        raise LandgaugeError(f"{path} is {KINDS[spec.kind]}. Give a model from `landgauge train --image --height`.")
    if require == "temporal" and spec.kind == "calculator":
        raise LandgaugeError(f"{path} is {KINDS[spec.kind]}. Give a model from `pretrain` or `train --task`.")
    return spec


def _parse_spec(path: Path) -> ModelSpec:
    if not path.is_file():
        raise LandgaugeError(
            f"There is no model file at {path}. Give the file that `landgauge train` or `pretrain` wrote."
        )
    try:
        if is_damaged(path):
            raise LandgaugeError(
                f"{path} is damaged: it differs from the checksum that it was saved with. Copy or train it again."
            )
        with safe_open(path, "numpy") as file:
            stored = json.loads((file.metadata() or {})[METADATA_KEY])
        if stored["format_version"] > FORMAT_VERSION:
            raise LandgaugeError(
                f"{path} has model format {stored['format_version']}, and this landgauge reads up to "
                f"{FORMAT_VERSION}. Upgrade landgauge."
            )
        return _SPEC_OF_KIND[stored.get("kind", "calculator")].model_validate(stored)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise LandgaugeError(
            f"{path} is truncated, damaged or not a landgauge model. Give a whole copy of the file that "
            "`landgauge train` or `pretrain` wrote."
        ) from error


def model_kind(path: Path) -> str:
    return read_spec(path).kind


def read_height_spec(path: Path) -> HeightModelSpec:
    return read_spec(path, "height")


def read_temporal_spec(path: Path) -> TemporalSpec:
    return read_spec(path, "temporal")


def read_seen_cells(path: Path) -> dict[str, np.ndarray]:
    with safe_open(path, "numpy") as file:
        names = file.keys()
        return {name.removeprefix(GROUND): file.get_tensor(name) for name in names if name.startswith(GROUND)}
