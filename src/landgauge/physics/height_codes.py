"""Class codes among canopy heights, such as GLAD's 101 (water), 102 (snow and ice) and 103 (no data)."""

from typing import NamedTuple

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.physics.heights import TALLEST_M

TREE_SIZED_CODES = (101, 102, 103)
"""A few trees are this tall, so these are codes only where the other heights do not lead up to them."""
BYTE_CODES = (250, 251, 252, 253, 254, 255)
CODES = (*TREE_SIZED_CODES, *BYTE_CODES)

_REMEDY = "Give the original, on any grid, or set its codes to nodata before you resample it."
_TOLERANCE_M = 1e-3  # interpolation leaves rounding error inside a lake
_TALL_M = 60.0  # the greatest height in GLAD's map
_NEAR_M = 96.0
_MIN_SPIKE_RATIO = 4
_MIN_SPIKE_PIXELS = 4
_MAX_BLENDED_FRACTION = 0.1
_GIANT_M = 75.0
_COARSE_PIXEL_M = 20.0
_MIN_TALL_FOREST_FRACTION = 0.2


class _Tally(NamedTuple):
    """Numbers of pixels, and of places where two pixels meet."""

    tall: int = 0
    """From 60 m up to the first code."""
    near: int = 0
    """From 96 m up to the first code."""
    tall_whole: int = 0
    near_whole: int = 0
    giant: int = 0
    """Over 75 m, and no code."""
    bordering: int = 0
    """Where a height meets a code."""
    blended: int = 0
    """Where that height is over half of the code."""


class CodeCounts:
    """What parts of a raster show of its codes. `array` adds up over parts and over processes."""

    def __init__(self, array: np.ndarray | None = None) -> None:
        self.array = np.zeros(len(CODES) + len(_Tally()), np.int64) if array is None else array

    @classmethod
    def of(cls, heights_m: np.ndarray, codes: tuple[int, ...]) -> tuple[CodeCounts, np.ndarray | None]:
        """Count a two-dimensional window, and return also where it holds one of `codes` (None if nowhere)."""
        is_tall = heights_m > _TALL_M
        if not is_tall.any():
            return cls(), None
        heights = heights_m[is_tall]
        rounded = np.rint(heights)
        is_whole = np.abs(heights - rounded) < _TOLERANCE_M
        pixels = [np.count_nonzero(is_whole & (rounded == code)) for code in CODES]
        is_code = is_whole & np.isin(rounded, codes)
        tall = heights < CODES[0] - _TOLERANCE_M
        near = tall & (heights >= _NEAR_M)
        giant = (heights > _GIANT_M) & (heights <= TALLEST_M) & ~is_code
        sums = [np.count_nonzero(mask) for mask in (tall, near, tall & is_whole, near & is_whole, giant)]
        if not is_code.any():
            return cls(np.array([*pixels, *sums, 0, 0])), None
        coded = np.zeros(heights_m.shape, bool)
        coded[is_tall] = is_code
        return cls(np.array([*pixels, *sums, *_count_borders(heights_m, coded)])), coded

    @property
    def pixels(self) -> dict[int, int]:
        """The number of pixels that hold each code, for those that occur."""
        return {code: int(count) for code, count in zip(CODES, self.array, strict=False) if count}

    @property
    def reaches_codes(self) -> bool:
        """Whether so many heights lead up to 101 m that the pixels of 101 to 103 are no more than a forest has."""
        tally = self._tally
        at_codes = max(self.pixels.get(code, 0) for code in TREE_SIZED_CODES)
        # Among fractional heights a whole number is rare, so a few equal ones already stand out.
        if at_codes > _MIN_SPIKE_PIXELS + _MIN_SPIKE_RATIO * _per_metre(tally.tall_whole, tally.near_whole):
            return False
        return tally.tall > 0 and at_codes <= _MIN_SPIKE_RATIO * _per_metre(tally.tall, tally.near)

    def require_unblended(self, source: object, codes: tuple[int, ...]) -> None:
        """Refuse a raster whose codes were resampled as if they were heights. `codes` are those that were left out."""
        kept = [code for code in TREE_SIZED_CODES if code in self.pixels and code not in codes]
        if self._tally.blended > _MAX_BLENDED_FRACTION * self._tally.bordering or (kept and not self.reaches_codes):
            raise LandgaugeError(
                f"{source} holds {', '.join(map(str, self.pixels))}, which height maps use as codes for water, snow "
                f"or no data, beside values that seem to be blends of codes and heights. {_REMEDY}"
            )

    def require_no_stray_giants(self, source: object, pixel_m: float, tall_fraction: float) -> None:
        """Refuse coarse pixels of giant trees in a low forest: a resampled river leaves these, and no whole code."""
        if self._tally.giant and pixel_m >= _COARSE_PIXEL_M and tall_fraction < _MIN_TALL_FOREST_FRACTION:
            raise LandgaugeError(
                f"{source} has pixels of {pixel_m:.0f} m that are over {_GIANT_M:g} m tall in a far lower forest, as "
                f"when codes such as 101 (water) are resampled with the heights. {_REMEDY} If they are trees, "
                "confirm it with --height-unit."
            )

    @property
    def _tally(self) -> _Tally:
        return _Tally(*self.array[len(CODES) :].tolist())


def _per_metre(tall: int, near: int) -> float:
    """Return the pixels in each metre of height below the codes, by the wider or the nearer range."""
    return max(tall / (CODES[0] - _TALL_M), near / (CODES[0] - _NEAR_M))


def _count_borders(heights_m: np.ndarray, coded: np.ndarray) -> tuple[int, int]:
    """Count the places where a height borders a code, and those where it is over half of that code."""
    bordering = 0
    blended = 0
    for values, is_code in ((heights_m, coded), (heights_m.T, coded.T)):
        edges = is_code[:-1] != is_code[1:]
        first = values[:-1][edges]
        second = values[1:][edges]
        lower = np.minimum(first, second)
        bordering += int(np.count_nonzero(~np.isnan(lower)))
        blended += int(np.count_nonzero(lower > np.maximum(first, second) / 2))
    return bordering, blended
