"""Everything besides weights that is needed to use a model rightly. Reading it does not load torch."""

import datetime as dt
import hashlib
import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat
from safetensors import SafetensorError, safe_open

from landgauge.errors import LandgaugeError
from landgauge.models.encoders.spec import EncoderSpec
from landgauge.models.integrity import is_damaged
from landgauge.models.records import Depth, FrameCount, Fusion, Record, Sensing, Side, Width
from landgauge.physics.correlation import ErrorModel
from landgauge.physics.intervals import Stretch
from landgauge.physics.quantiles import BoundedHeights, height_ceiling_m
from landgauge.physics.units import Unit
from landgauge.physics.variables import VARIABLES, Variable

FORMAT_VERSION = 1
METADATA_KEY = "landgauge"
KINDS = {"calculator": "a height model", "encoder": "a pretrained encoder", "task": "the model of a task"}
BANDS = ("red", "green", "blue", "nir")
"""In this order timm keeps ImageNet's three filters and gives near-infrared a copy of red's."""

Decoder = Literal["mlp", "unet", "resnet", "transformer"]


class _Kind(Record):
    kind: Literal["calculator", "encoder", "task"] = "calculator"


class Encoding(Record):
    """A ChronoEarth encoder as the backbone.

    The network's input is then the broad bands, each frame's own bands and, if it is temporal, each frame's day.
    """

    sensing: Sensing
    encoder: EncoderSpec
    temporal: Fusion | None = None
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
    encoding: Encoding | None = None

    @property
    def input_layers(self) -> int:
        return len(BANDS) + (self.encoding.layers if self.encoding else 0)


class Tiling(Record):
    """How a scene is cut for this network. Windows start on multiples of `stride`; their margins are discarded."""

    stride: Side
    margin: int = Field(ge=0, le=2048)
    fixed: bool
    """The network sees its whole window at once, so every window is the size it trained on: stride + 2 margins."""


class Inputs(Record):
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


class Footprint(Record):
    crs: NonNegativeInt
    """Position in `Split.crss`."""
    transform: tuple[float, float, float, float, float, float]
    shape: tuple[int, int]
    held_out: bool | None = None
    """Whether all of it was for validation or none, where a data set brings its own split."""


class Split(Record):
    """The ground that a model has seen: the listed blocks, where they lie inside a footprint."""

    block_m: PositiveFloat
    training: tuple[int, ...]
    validation: tuple[int, ...]
    crss: tuple[str, ...]
    footprints: tuple[Footprint, ...]


class Output(Record):
    name: str
    quantiles: tuple[float, ...] = (0.5,)
    mean: float
    deviation: PositiveFloat
    unit: str = ""
    split: Split | None = None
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


class Description(Record):
    format_version: int = FORMAT_VERSION
    preset: str
    architecture: Architecture
    tiling: Tiling
    inputs: Inputs
    outputs: tuple[Output, ...]
    heights: HeightKind = HeightKind()
    split: Split
    earlier_splits: tuple[Split, ...] = ()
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

    def ground_of(self, name: str) -> tuple[Split, ...]:
        """All the ground that has had a say in one variable."""
        own = [output.split for output in self.outputs if output.name == name and output.split]
        return (*self.earlier_splits, self.split, *own)


def checksum(path: Path) -> str:
    """Tells one model from another, whatever their files are called."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def model_kind(path: Path) -> str:
    return read_record(path, _Kind).kind


def read_description(path: Path) -> Description:
    if (kind := model_kind(path)) != "calculator":
        raise LandgaugeError(f"{path} is {KINDS[kind]}. Give a model from `landgauge train --image --height`.")
    return read_record(path, Description)


def read_record[SomeRecord: Record](path: Path, record: type[SomeRecord]) -> SomeRecord:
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
        return record.model_validate(stored)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise LandgaugeError(
            f"{path} is truncated, damaged or not a landgauge model. Give a whole copy of the file that "
            "`landgauge train` or `pretrain` wrote."
        ) from error
