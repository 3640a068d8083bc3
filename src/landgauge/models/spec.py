"""The description that a model file holds: everything besides weights that is needed to build and use it rightly.

There are three kinds: a height model, a pretrained encoder and the model of a task. `read_spec` reads any of them
without loading torch. The names of the fields are the stored JSON keys.
"""

import datetime as dt
import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal, overload

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, ValidationError
from safetensors import SafetensorError, safe_open

from landgauge.errors import LandgaugeError
from landgauge.models.integrity import is_damaged
from landgauge.models.presets import NETWORK_PRESETS, FusionPreset
from landgauge.options.per_command import Decoder
from landgauge.physics.uncertainty import BoundedHeights, ErrorModel, Stretch, height_ceiling_m
from landgauge.physics.variables import VARIABLES, Unit, Variable

FORMAT_VERSION = 1
METADATA_KEY = "landgauge"
SEEN_PREFIX = "ground."
"""This starts the names of the tensors that list the cells and dates a model has seen."""
BANDS = ("red", "green", "blue", "nir")
"""In this order timm keeps ImageNet's three filters and gives near-infrared a copy of red's."""

# These are well past any real network, so that a mistyped option or a damaged file cannot ask for all of the memory.
MAX_DEPTH = 64
MAX_FRAMES = 64
Width = Annotated[int, Field(gt=0, le=8192)]
Depth = Annotated[int, Field(gt=0, le=MAX_DEPTH)]
Side = Annotated[int, Field(gt=0, le=2048)]
FrameCount = Annotated[int, Field(gt=0, le=MAX_FRAMES)]

type TemporalSpec = PretrainedEncoderSpec | TaskModelSpec
type ModelSpec = HeightModelSpec | TemporalSpec
"""The description of any model, tagged by its `kind`."""
type Pipeline = Literal["height", "temporal"]

_KIND_NAMES = {"calculator": "a height model", "encoder": "a pretrained encoder", "task": "the model of a task"}


@overload
def read_spec(path: Path, require: Literal["height"]) -> HeightModelSpec: ...
@overload
def read_spec(path: Path, require: Literal["temporal"]) -> TemporalSpec: ...
@overload
def read_spec(path: Path, require: Pipeline | None = None) -> ModelSpec: ...
def read_spec(path: Path, require: Pipeline | None = None) -> ModelSpec:
    """Read the description of any model, and refuse one that is not of the pipeline that `require` names."""
    spec = _parse_spec(path)
    found = _KIND_NAMES[spec.kind]
    if require == "height" and spec.kind != "calculator":
        raise LandgaugeError(f"{path} is {found}. Give a model from `landgauge train --image --height`.")
    if require == "temporal" and spec.kind == "calculator":
        raise LandgaugeError(f"{path} is {found}. Give a model from `pretrain` or `train --task`.")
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


def read_seen_cells(path: Path) -> dict[str, np.ndarray]:
    """Read the cells and dates that a model has seen, for each stage of its training."""
    with safe_open(path, "numpy") as file:
        names = file.keys()
        return {name.removeprefix(SEEN_PREFIX): file.get_tensor(name) for name in names if name.startswith(SEEN_PREFIX)}


def checksum(path: Path) -> str:
    """Return the file's SHA-256, which tells one model from another whatever they are called."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class SpecRecord(BaseModel):
    """A part of a description, which cannot be changed once it is made."""

    model_config = ConfigDict(frozen=True, defer_build=True)  # most commands read only one kind of record


# Encoders, which models of every kind may hold


class InputBand(SpecRecord):
    """A band that an encoder reads. It can be validated from the band of a scene or of an archive."""

    model_config = ConfigDict(from_attributes=True)

    name: str
    wavelength_nm: float | None = None
    width_nm: float | None = None


class InputSpec(SpecRecord):
    """The imagery that an encoder reads, and how its values are normalised."""

    sensor: str
    unit: Unit
    bands: tuple[InputBand, ...]
    size: Side
    resolution: PositiveFloat
    mean: tuple[float, ...]
    deviation: tuple[PositiveFloat, ...]
    clipped: bool
    """Two standard deviations either side of the mean become 0 to 1, as in the paper. Otherwise values are z-scores."""


class EncoderSpec(SpecRecord):
    """All that is needed to build an encoder again."""

    name: str
    bands: int = Field(le=8192)
    wavelengths_nm: tuple[float, ...] | None
    image_size: Side
    pixel_size_m: float
    options: dict[str, int | float | bool | str] = Field(default={})

    def settings[SomeSettings: BaseModel](self, sizes: dict[str, SomeSettings]) -> SomeSettings:
        """Return the settings of the size that the name ends in, or else of the first, with the options applied."""
        size = self.name.rpartition("-")[2]
        defaults = sizes.get(size) or next(iter(sizes.values()))
        try:
            return defaults.model_validate(defaults.model_dump() | self.options)
        except ValidationError as error:
            first = error.errors()[0]
            option = first["loc"][0] if first["loc"] else "these options"
            cause = first["msg"].removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                cause = "there is no such option"
            known = ", ".join(f"{key}={value}" for key, value in defaults)
            raise LandgaugeError(f"{self.name} cannot take {option}: {cause}. Its options are {known}.") from error

    def has_bands(self, wavelengths_nm: tuple[float, ...], *, within_nm: float) -> bool:
        """Tell whether it reads these bands and no others, in this order. Unknown wavelengths are taken on trust."""
        if self.bands != len(wavelengths_nm):
            return False
        pairs = zip(self.wavelengths_nm or wavelengths_nm, wavelengths_nm, strict=True)
        return all(abs(own - other) <= within_nm for own, other in pairs)

    def known_wavelengths(self) -> tuple[float, ...]:
        """Return the wavelengths for an encoder that needs them, or refuse if they are absent or not in nanometres."""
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


class FusionSpec(SpecRecord):
    """The temporal module that fuses an encoder's tokens of several dates."""

    name: str
    depth: Depth = 2
    paper: bool = False
    """A pretrained module keeps its own preset, whichever one fine-tunes it."""

    @property
    def preset(self) -> FusionPreset:
        """Return the settings that the stored flag stands for."""
        return NETWORK_PRESETS["paper" if self.paper else "default"].fusion


# Height models


class EncoderBackboneSpec(SpecRecord):
    """A ChronoEarth encoder as the backbone of a height model.

    The network's input is then the broad bands, each frame's own bands and, if it is temporal, each frame's day.
    """

    sensing: InputSpec
    encoder: EncoderSpec
    temporal: FusionSpec | None = None
    frames: FrameCount = 1

    @property
    def band_layers(self) -> int:
        """Return how many of the input's layers are the frames' bands."""
        return self.frames * len(self.sensing.bands)

    @property
    def layers(self) -> int:
        """Return how many layers follow the broad bands in the input."""
        return self.band_layers + (self.frames if self.temporal else 0)


class Architecture(SpecRecord):
    """The layers of a height model."""

    backbone: str
    backbone_options: dict[str, bool | Side] = Field(default={})
    stages: tuple[int, ...]
    token_stride: int = Field(gt=0, le=128)
    width: Width
    decoder_width: Width
    decoder_depth: Depth = 4
    attention_radius: int | None = Field(gt=0, le=64)
    """The radius is in tokens. None attends over the whole window, as the paper does."""
    decoder: Decoder = "mlp"
    window_tokens: int | None = Field(default=None, gt=0, le=512)
    """The tokens along a side of the window, for a decoder that learns their positions."""
    baseline: str | None = None
    """A model of `BASELINES` in place of the calculator. Its own decoder gives `width` and `token_stride`."""
    encoding: EncoderBackboneSpec | None = None

    @property
    def input_layers(self) -> int:
        """Return how many layers the network's input has."""
        return len(BANDS) + (self.encoding.layers if self.encoding else 0)


class Tiling(SpecRecord):
    """How a scene is cut for this network. Windows start on multiples of `stride`; their margins are discarded."""

    stride: Side
    margin: int = Field(ge=0, le=2048)
    fixed: bool
    """The network sees its whole window at once, so every window is the size it trained on: stride + 2 margins."""


class BroadBandInputs(SpecRecord):
    """The imagery that a height model learned from, and how its values are normalised."""

    bands: tuple[str, ...] = BANDS
    unit: Unit
    mean: tuple[float, ...]
    deviation: tuple[PositiveFloat, ...]
    pixel_size_m: PositiveFloat
    dates: tuple[dt.date, ...] = ()
    nominal_scale: float | None = None
    """What stood in for a calibration when SAVI and EVI targets were made from display values."""


class HeightKind(SpecRecord):
    """What the heights that a model learned from were. Its maps are of the same kind."""

    source: str = "raster"
    measure: str = "height"
    """This may also be a relative height of GEDI's, such as rh98."""
    radius_m: float = 0.0
    """The radius of a typical point's footprint."""

    def __str__(self) -> str:
        source = "a raster" if self.source == "raster" else self.source
        within = f", each within {self.radius_m:g} m" if self.radius_m else ""
        return f"{self.measure} from {source}{within}"

    def is_of_pixels(self, pixel_size_m: float) -> bool:
        """Tell whether each height describes a single pixel of this size, and not a larger footprint."""
        return self.measure == "height" and self.source != "polygons" and self.radius_m <= pixel_size_m


class TrainingFootprint(SpecRecord):
    """The grid of one image that a model was trained or validated on."""

    crs: NonNegativeInt
    """The position of its CRS in `BlockSplit.crss`."""
    transform: tuple[float, float, float, float, float, float]
    shape: tuple[int, int]
    held_out: bool | None = None
    """Whether all of it was for validation or none, where a data set brings its own split."""


class BlockSplit(SpecRecord):
    """The area that a model has seen: the listed blocks, where they lie inside a footprint."""

    block_m: PositiveFloat
    training: tuple[int, ...]
    validation: tuple[int, ...]
    crss: tuple[str, ...]
    footprints: tuple[TrainingFootprint, ...]


class OutputSpec(SpecRecord):
    """A variable that a height model predicts, and how its values are normalised."""

    name: str
    quantiles: tuple[float, ...] = (0.5,)
    mean: float
    deviation: PositiveFloat
    unit: str = ""
    split: BlockSplit | None = None
    """Only a variable that was added to a trained model has a unit and a split of its own."""


class Familiarity(SpecRecord):
    """Examples of what patches of the training imagery look like, each feature divided by its `scale`."""

    scale: list[PositiveFloat]
    examples: list[list[float]]
    reach: PositiveFloat


class Uncertainty(SpecRecord):
    """The errors that a height model made in validation, from which its maps get their intervals."""

    distribution: Stretch
    """This gives the quantiles over which biomass is averaged."""
    interval: Stretch
    biomass: ErrorModel | None
    familiarity: Familiarity | None
    scatter_top_m: float
    scatter: list[list[int]]
    """Validation pixels by measured height (rows) and predicted height, in equal bins from 0 to `scatter_top_m`."""


class HeightModelSpec(SpecRecord):
    """The description of a model from `train --image --height`."""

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
    """The splits of the models that this one was adapted from."""
    medians: dict[str, float]
    """Each variable's median over the training area, which is the predictor that a model has to beat."""
    coefficients: dict[str, Any]
    """The allometry and carbon fraction behind the biomass and carbon of training and validation."""
    uncertainty: Uncertainty | None = None
    training: dict[str, Any] = Field(default={})
    validation: dict[str, dict[str, float | None]] = Field(default={})

    @property
    def learned(self) -> list[str]:
        """Return the names of the variables that the network predicts."""
        return [output.name for output in self.outputs]

    @property
    def has_quantiles(self) -> bool:
        """Tell whether the network predicts more than a median."""
        return any(len(output.quantiles) > 1 for output in self.outputs)

    @property
    def added(self) -> list[Variable]:
        """Return the variables that `--target` added to the trained model."""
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
        """Turn the network's three quantiles, as arrays or tensors, into the heights that biomass is averaged over."""
        if bounded := self.bounded_heights:
            return bounded.spread(quantiles)
        low, high = Stretch().apply(quantiles)
        return low, quantiles[1], high

    def unit_of(self, name: str) -> str:
        """Return the unit of a variable, built in or added."""
        added = {variable.name: variable for variable in self.added}
        return (VARIABLES | added)[name].unit

    def splits_of(self, name: str) -> tuple[BlockSplit, ...]:
        """Return every split whose area has had a say in one variable."""
        own = [output.split for output in self.outputs if output.name == name and output.split]
        return (*self.earlier_splits, self.split, *own)


# Models that learn from an archive


class _ArchiveModelSpec(SpecRecord):
    """What the descriptions of encoders and of tasks' models share."""

    format_version: int = FORMAT_VERSION
    preset: str
    sensing: InputSpec
    encoder: EncoderSpec
    temporal: FusionSpec | None = None
    training: dict[str, Any] = Field(default={})
    validation: dict[str, Any] = Field(default={})


class PretrainedEncoderSpec(_ArchiveModelSpec):
    """The description of a model from `pretrain`. It has a temporal module after stage two."""

    kind: Literal["encoder"] = "encoder"


class TargetClass(SpecRecord):
    """A class that a model predicts, with its code and colour in a map."""

    name: str
    code: int
    colour: tuple[int, int, int]


class Target(SpecRecord):
    """What the model of a task predicts, and from how many frames."""

    name: str
    kind: Literal["segmentation", "multilabel", "change", "regression"]
    horizon: Literal["static", "short", "long", "change"]
    frames: FrameCount
    dated: bool = False
    classes: tuple[TargetClass, ...] = ()
    unit: str | None = None
    mean: float = 0.0
    deviation: PositiveFloat = 1.0


class Timing(SpecRecord):
    """The first and last frames of some training samples, and the day that the model was asked about."""

    first: dt.date
    last: dt.date
    target: dt.date


class TaskModelSpec(_ArchiveModelSpec):
    """The description of a model from `train --task`."""

    kind: Literal["task"] = "task"
    target: Target
    timings: tuple[Timing, ...] = ()
    """There is one for each year of labels, and none if the imagery had no dates or in the earliest models."""


_SPEC_OF_KIND: dict[str, type[ModelSpec]] = {
    "calculator": HeightModelSpec,
    "encoder": PretrainedEncoderSpec,
    "task": TaskModelSpec,
}
