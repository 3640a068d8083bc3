"""Parts that the descriptions of every kind of model share."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from landgauge.physics.units import Unit

# Well past any real network, so that a mistyped option or a damaged file cannot ask for all of the memory.
DEEPEST, MOST_FRAMES = 64, 64
Width = Annotated[int, Field(gt=0, le=8192)]
Depth = Annotated[int, Field(gt=0, le=DEEPEST)]
Side = Annotated[int, Field(gt=0, le=2048)]
FrameCount = Annotated[int, Field(gt=0, le=MOST_FRAMES)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class SensedBand(Record):
    name: str
    wavelength_nm: float | None = None
    width_nm: float | None = None


class Sensing(Record):
    """The imagery that an encoder reads, and how its values are normalised."""

    sensor: str
    unit: Unit
    bands: tuple[SensedBand, ...]
    size: Side
    resolution: PositiveFloat
    mean: tuple[float, ...]
    deviation: tuple[PositiveFloat, ...]
    clipped: bool
    """As in the paper: two deviations either side of the mean become 0 to 1. Otherwise a z-score."""


class Fusion(Record):
    name: str
    depth: Depth = 2
    paper: bool = False
