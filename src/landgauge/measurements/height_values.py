"""What the numbers in a file of canopy heights mean: their unit, the range that they can have, and codes among them.

The codes are fill that the file does not declare, such as -1 or 99, and classes, such as GLAD's 101 (water), 102 (snow
and ice) and 103 (no data). `LENGTHS_M` is the one table of units of length.
"""

import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.raster.file import BandHeader, RasterFile
from landgauge.raster.single_band import (
    band_unit,
    described_unit,
    vertical_unit,
    vrt_rescales,
    vrt_sources,
    with_tagged_scale,
)

_SPELLINGS = {
    1.0: "m metre metres meter meters",
    0.1: "dm decimetre decimetres decimeter decimeters",
    0.01: "cm centimetre centimetres centimeter centimeters",
    0.001: "mm millimetre millimetres millimeter millimeters",
    0.3048: "ft foot feet internationalfoot",
    1200 / 3937: "usft ftus footus ussurveyfoot ussurveyfeet",
}
LENGTHS_M = {word: factor for factor, words in _SPELLINGS.items() for word in words.split()}
TALLEST_M = 120.0  # the tallest tree known is 116 m
LOWEST_M = -10.0  # a terrain model's errors leave small negative heights, which mean 0
_MAX_IMPOSSIBLE_FRACTION = 0.002  # birds, masts and wires
_GAP_M = 45.0  # few canopies are this tall everywhere
_MIN_GAP_FRACTION = 0.01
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
_NINES = 99
_FRACTIONAL_NINES = np.array([99.9, 99.99, -9.9, -9.99], np.float32)
_MIN_ADJOINING_FRACTION = 0.75
_MIN_FILL_FRACTION = 0.001  # this much of 99 m already adds 9 t/ha to the mean biomass
_NEAR_FILL_FRACTION = 0.7
_MIN_FILL_RATIO = 20  # of the count of a code, to that of all the values near it
_MIN_VARIED_VALUES = 8


def metres_in(unit: str) -> float | None:
    """Return the length of a unit in metres, or None if it is not a known length."""
    return LENGTHS_M.get("".join(filter(str.isalpha, unit.lower())))


def same_length(first: str, second: str) -> bool:
    """Return whether two units are the same length. The two kinds of foot differ by 2 ppm, and count as one."""
    return math.isclose(metres_in(first) or math.nan, metres_in(second) or math.nan, rel_tol=1e-5)


def require_length(unit: str | None) -> None:
    """Refuse a `--height-unit` that is no known length."""
    if unit is not None and metres_in(unit) is None:
        raise LandgaugeError(f"--height-unit is {unit!r}. Choose from m, dm, cm, mm, ft and us-ft.")


class RangeCounts(NamedTuple):
    """How many heights there are of each kind. They add up over the parts of a file."""

    total: int
    impossible: int
    low: int
    """Under 45 m."""


def screen_heights(heights_m: np.ndarray) -> tuple[np.ndarray, RangeCounts]:
    """Return the heights, NaN where impossible and 0 where slightly negative, and counts for `require_canopy`."""
    impossible = (heights_m > TALLEST_M) | (heights_m < LOWEST_M)
    counts = RangeCounts(
        total=int(np.count_nonzero(~np.isnan(heights_m))),
        impossible=int(np.count_nonzero(impossible)),
        low=int(np.count_nonzero(heights_m < _GAP_M)),
    )
    return np.where(impossible, np.nan, np.maximum(heights_m, 0)), counts


def could_be_code(stored: np.ndarray, heights_m: np.ndarray) -> np.ndarray:
    """Return which stored numbers would pass for heights, but are of the kind that people use as fill."""
    is_possible = (heights_m >= LOWEST_M) & (heights_m <= TALLEST_M)
    is_negative = (stored < 0) & (heights_m < 0)
    is_high = (stored == _NINES) | ((heights_m > _TALL_M) & ~np.isin(heights_m, TREE_SIZED_CODES))
    is_round = (stored == np.rint(stored)) | np.isin(stored.astype(np.float32), _FRACTIONAL_NINES)
    return is_possible & is_round & (is_negative | is_high)


def isolated_codes(stored: np.ndarray, in_metres: Callable[[np.ndarray], np.ndarray], min_count: int) -> list[float]:
    """Return the stored numbers that are fill, such as -1 or 99: each is exact, in bulk, and apart from the rest.

    Real heights lead up to their extremes. A terrain model's errors leave all sorts of small negative heights, and
    tall trees have nearly as tall neighbours.
    """
    values, counts = np.unique(stored[~np.isnan(stored)], return_counts=True)
    heights_m = in_metres(values)
    is_bulk = counts >= max(min_count, _MIN_FILL_FRACTION * counts.sum())
    is_candidate = could_be_code(values, heights_m) & is_bulk
    is_other = (heights_m >= LOWEST_M) & (heights_m <= TALLEST_M) & ~np.isin(heights_m, TREE_SIZED_CODES)
    is_fractional = values != np.rint(values)
    if counts[is_fractional].sum() > counts[is_other & ~is_candidate].sum() / 2:
        is_other &= ~is_candidate  # among fractions, two whole numbers side by side are two codes

    codes = []
    for position in np.flatnonzero(is_candidate):
        code = values[position]
        others = is_other & (values != code)
        if code < 0:
            is_near = (values >= 2 * code) & (values <= code / 2)
        else:
            is_near = values >= _NEAR_FILL_FRACTION * code
            # One sign alone may be a real stand of one height, as in a raster that was made from polygons.
            signs = [code == _NINES, heights_m[position] > _TALL_M, others.sum() >= _MIN_VARIED_VALUES]
            if signs.count(True) < 2:
                continue
        if counts[position] > _MIN_FILL_RATIO * counts[others & is_near].sum():
            codes.append(round(float(code), 2))
    return codes


def is_ground_noise(sample: np.ndarray, code: float) -> bool:
    """Say whether a code in a raster's rows of pixels is only the -1 that rounding makes of errors about 0.

    Fill comes in patches, and such errors are scattered among the zeros.
    """
    if code != -1 or not (sample == 0).any() or (sample % 1 > 0).any():
        return False
    following = sample[1:][sample[:-1] == code]
    return bool(np.mean(following == code) < _MIN_ADJOINING_FRACTION and np.mean(following <= 0) > 0.5)


def is_tall_stand(stored: float, height_m: float) -> bool:
    """Say whether a value in bulk can be a stand of one height, in a raster whose unit is known."""
    return stored != _NINES and 0 < height_m <= _GIANT_M


def require_canopy(counts: RangeCounts, source: object, unit: str, remedy: str, *, unit_is_given: bool = False) -> None:
    """Refuse values that cannot be canopy heights. Once the user states the unit, any possible height is admitted."""
    total, impossible, low = counts
    if impossible > _MAX_IMPOSSIBLE_FRACTION * total:
        cause = f"{impossible / total:.1%} of its values are above {TALLEST_M:g} m or below {LOWEST_M:g} m"
        last_resort = "If they are fill, declare it as nodata."
    elif low < _MIN_GAP_FRACTION * total and not unit_is_given:
        cause = f"nearly all of its values are above {_GAP_M:g} m"
        last_resort = f"If the forest is that tall, confirm it with --height-unit {shlex.quote(unit)}."
    else:
        return
    raise LandgaugeError(
        f"{source} cannot be canopy heights in {unit}: {cause}. If they are in dm, cm or ft, {remedy}. "
        f"If they are elevations, subtract the terrain model first. {last_resort}"
    )


class _CodeEvidence(NamedTuple):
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
        self.array = np.zeros(len(CODES) + len(_CodeEvidence()), np.int64) if array is None else array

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
        evidence = self._evidence
        at_codes = max(self.pixels.get(code, 0) for code in TREE_SIZED_CODES)
        # Among fractional heights a whole number is rare, so a few equal ones already stand out.
        if at_codes > _MIN_SPIKE_PIXELS + _MIN_SPIKE_RATIO * _per_metre(evidence.tall_whole, evidence.near_whole):
            return False
        return evidence.tall > 0 and at_codes <= _MIN_SPIKE_RATIO * _per_metre(evidence.tall, evidence.near)

    def require_unblended(self, source: object, codes: tuple[int, ...]) -> None:
        """Refuse a raster whose codes were resampled as if they were heights. `codes` are those that were left out."""
        kept = [code for code in TREE_SIZED_CODES if code in self.pixels and code not in codes]
        if self._evidence.blended > _MAX_BLENDED_FRACTION * self._evidence.bordering or (
            kept and not self.reaches_codes
        ):
            raise LandgaugeError(
                f"{source} holds {', '.join(map(str, self.pixels))}, which height maps use as codes for water, snow "
                f"or no data, beside values that seem to be blends of codes and heights. {_REMEDY}"
            )

    def require_no_stray_giants(self, source: object, pixel_m: float, tall_fraction: float) -> None:
        """Refuse coarse pixels of giant trees in a low forest: a resampled river leaves these, and no whole code."""
        if self._evidence.giant and pixel_m >= _COARSE_PIXEL_M and tall_fraction < _MIN_TALL_FOREST_FRACTION:
            raise LandgaugeError(
                f"{source} has pixels of {pixel_m:.0f} m that are over {_GIANT_M:g} m tall in a far lower forest, as "
                f"when codes such as 101 (water) are resampled with the heights. {_REMEDY} If they are trees, "
                "confirm it with --height-unit."
            )

    @property
    def _evidence(self) -> _CodeEvidence:
        return _CodeEvidence(*self.array[len(CODES) :].tolist())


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


@dataclass(frozen=True)
class HeightUnit:
    """The unit of a raster's heights, and where it came from."""

    name: str
    is_declared: bool
    """Whether the file gives it."""
    is_given: bool
    """Whether the user gives it, or confirms the file's."""
    note: str | None = None

    @property
    def metres(self) -> float:
        """The unit's length."""
        return metres_in(self.name) or 1.0


def height_unit(file: RasterFile, band: BandHeader, given: str | None) -> HeightUnit:
    """Return the unit of a band's values once its scale is applied."""
    unit = _unit_of_values(file, band, given)
    if not _converts_to_metres(band.scale, unit):
        return unit
    # gdal_translate -a_scale 0.3048 keeps the unit "ft".
    note = f"{file} has a scale of {band.scale:g}, which turns {unit.name} into metres, so it was converted only once."
    return HeightUnit("m", unit.is_declared, is_given=given is not None, note=note)


def _converts_to_metres(scale: float, unit: HeightUnit) -> bool:
    """Say whether a scale is the unit's own length, or that of tenths or hundredths of a foot."""
    steps = (1, 10, 100) if same_length(unit.name, "ft") else (1,)
    return unit.metres != 1 and any(math.isclose(scale * step, unit.metres, rel_tol=1e-4) for step in steps)


def _unit_of_values(file: RasterFile, band: BandHeader, given: str | None) -> HeightUnit:
    """Return the unit that the file declares, or else the one that the user states, or else metres.

    The file comes first so that one `--height-unit` serves a folder in which only some tiles declare theirs.
    """
    require_length(given)
    declared = _declared_unit(file, band, given)
    if declared:
        if given is None or same_length(declared, given):
            return HeightUnit(declared, is_declared=True, is_given=given is not None)
        note = f"{file} states its own unit, {declared}, so --height-unit {given} was not applied to it."
        return HeightUnit(declared, is_declared=True, is_given=False, note=note)
    if given:
        return HeightUnit(given, is_declared=False, is_given=True)
    described = described_unit(file, band)
    if described:
        note = f"{file} was taken to be in {described}, as its band's description says. If not, pass --height-unit."
        return HeightUnit(described, is_declared=False, is_given=False, note=note)
    crs = file.grid.crs
    if crs and crs.is_projected and same_length(crs.linear_units, "ft"):
        raise LandgaugeError(
            f"{file} states no unit for its heights, and its map coordinates are in feet, so they may be too. "
            "Pass --height-unit ft, us-ft or m."
        )
    note = f"{file} states no unit, so metres were assumed. If it is in feet, pass --height-unit."
    return HeightUnit("m", is_declared=False, is_given=False, note=note)


def _declared_unit(file: RasterFile, band: BandHeader, given: str | None) -> str:
    """Return the band's own unit, or else that of a VRT's sources, or else that of the vertical CRS, if any."""
    own = band_unit(file, band)
    if metres_in(own) is None:
        if own and own == band.unit and given is None:
            raise LandgaugeError(f"{file} gives its unit as {own!r}, which is no known length. Pass --height-unit.")
        own = ""
    vertical = vertical_unit(file)
    if metres_in(vertical) is None:
        vertical = ""
    sources = vrt_sources(file)
    if not sources:
        return own or vertical

    units = {source: _declared_unit(source, _band_in(source), given) for source in sources}
    if vrt_rescales(file, band):
        if not (own or given) and (vertical or any(units.values())):
            raise LandgaugeError(f"{file} rescales its sources, so their unit no longer holds. Pass --height-unit.")
        return own
    _require_one_scale(file, band, sources)
    declaring = next((source for source in sources if units[source]), None)
    if declaring is None:
        return own or vertical
    fallback = own or vertical or given or "m"
    for source, unit in units.items():
        if same_length(unit or fallback, units[declaring]):
            continue
        if unit:
            raise LandgaugeError(
                f"{file} mixes units: {declaring} is in {units[declaring]}, and {source} in {unit}. "
                "Convert the tiles to one unit (gdal_calc), and build the VRT again."
            )
        raise LandgaugeError(
            f"{file} may mix units: {declaring} is in {units[declaring]}, and {source} states none. If they are "
            "the same, pass that unit as --height-unit; otherwise convert the tiles to one unit (gdal_calc)."
        )
    return own or units[declaring]


def _require_one_scale(file: RasterFile, band: BandHeader, sources: list[RasterFile]) -> None:
    """Refuse a VRT that loses a source's scale, which it does unless it repeats it."""
    for source in sources:
        scale = _band_in(source).scale
        if scale != 1 and abs(scale - band.scale) > 1e-6 * abs(scale):
            raise LandgaugeError(
                f"{source} stores heights with a scale of {scale:g}, and {file} gives them {band.scale:g}. "
                "Apply each tile's scale (gdal_translate -unscale -ot Float32), and build the VRT again."
            )


def _band_in(source: RasterFile) -> BandHeader:
    bands = source.header.bands
    band = next((band for band in bands if band.description.lower() == "height"), bands[0])
    return with_tagged_scale(source, band)
