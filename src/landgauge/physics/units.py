"""What a scene's values measure."""

from enum import StrEnum


class Unit(StrEnum):
    SURFACE = "surface reflectance"
    TOP_OF_ATMOSPHERE = "top-of-atmosphere reflectance"
    REFLECTANCE = "reflectance"
    """On a scale of 0 to 1, with nothing to say whether the atmosphere was removed."""
    RADIANCE = "radiance"
    UNCALIBRATED = "uncalibrated"

    @property
    def is_reflectance(self) -> bool:
        return self in (Unit.SURFACE, Unit.TOP_OF_ATMOSPHERE, Unit.REFLECTANCE)

    def matches(self, other: Unit) -> bool:
        """Whether values in the two units can be mixed."""
        return self is other or (Unit.REFLECTANCE in (self, other) and self.is_reflectance and other.is_reflectance)
