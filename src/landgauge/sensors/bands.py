"""A band, its unit, and the names by which formulas and models ask for it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from landgauge.raster.file import RasterFile

BROAD_BANDS_NM = {"blue": (458, 523), "green": (543, 578), "red": (650, 680), "nir": (785, 900)}
"""The ranges of Sentinel-2's B02, B03, B04 and B08."""

_SYNONYMS = {
    "b": "blue",
    "g": "green",
    "r": "red",
    "n": "nir",
    "nearinfrared": "nir",
    "nearir": "nir",
    **{name: name for name in BROAD_BANDS_NM},
}


@dataclass(frozen=True)
class Band:
    """One layer of a file. Its physical value is the stored number times `scale`, plus `offset`."""

    name: str
    file: RasterFile
    index: int = 1
    wavelength_nm: float | None = None
    width_nm: float | None = None
    scale: float = 1.0
    offset: float = 0.0
    fill: tuple[float, ...] = ()
    """Stored numbers that mean no data, beyond the one that the file declares."""
    radiance_scale: float | None = None
    """W/(m2 sr um) for each stored number, where reflectance was worked out from radiance."""
    label: str = ""
    """The file's own name for a band that has been given a common one. It answers to both."""

    def calibrate(self, numbers: np.ndarray) -> None:
        """Turn stored numbers into physical values, in place."""
        if self.offset:
            # Shifting by whole counts first is exact, so dark pixels keep their precision in float32.
            shift = self.offset / self.scale
            numbers += round(shift)
            if abs(shift - round(shift)) > 1e-9:
                numbers += shift - round(shift)
        if self.scale != 1:
            numbers *= self.scale


def common_name(label: str) -> str:
    """`Near Infrared`, `NIR band` and `N` are all `nir`; other labels become lower-case identifiers."""
    name = re.sub(r"\W+", "_", label.strip().lower()).strip("_")
    parts = [
        part for part in name.split("_") if not re.fullmatch(r"band|channel|sr|toa|reflectance|nm|(b|band)?\d+", part)
    ]
    return _SYNONYMS.get("".join(parts), name)


def spread[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` of the items, evenly spaced from the first to the last."""
    positions = np.linspace(0, len(items) - 1, min(max(count, 0), len(items)))
    return [items[round(position)] for position in positions]


def bands_for(name: str, bands: Sequence[Band]) -> list[Band]:
    """The band of that name or, for a broad band, the narrow ones that lie in its range."""
    named = [band for band in bands if band.name == name] or [band for band in bands if band.label == name]
    if named or name not in BROAD_BANDS_NM:
        return named
    low, high = BROAD_BANDS_NM[name]
    return [band for band in bands if band.wavelength_nm and low <= band.wavelength_nm <= high]
