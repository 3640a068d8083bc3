"""All that is needed to build an encoder again. Reading it does not load torch."""

from typing import Annotated, Self

from pydantic import ConfigDict, Field, PositiveInt, ValidationError, model_validator

from landgauge.errors import LandgaugeError
from landgauge.models.records import Depth, Record, Side, Width

LARGEST_PATCH = 64
Patch = Annotated[int, Field(gt=0, le=LARGEST_PATCH)]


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
