"""Parts that the descriptions of every kind of model share."""

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from landgauge.physics.units import Unit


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
    size: PositiveInt
    resolution: PositiveFloat
    mean: tuple[float, ...]
    deviation: tuple[PositiveFloat, ...]
    clipped: bool
    """As in the paper: two deviations either side of the mean become 0 to 1. Otherwise a z-score."""


class Fusion(Record):
    name: str
    depth: PositiveInt = 2
    paper: bool = False
