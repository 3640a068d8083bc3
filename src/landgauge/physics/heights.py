"""The units of measured canopy heights, and the values that they can have."""

import math
import shlex

import numpy as np

from landgauge.errors import LandgaugeError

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


def metres_in(unit: str) -> float | None:
    """Return the length of a unit in metres, or None if it is not a known length."""
    return LENGTHS_M.get("".join(filter(str.isalpha, unit.lower())))


def same_length(first: str, second: str) -> bool:
    """Return whether two units are the same length. The two kinds of foot differ by 2 ppm, and count as one."""
    return math.isclose(metres_in(first) or math.nan, metres_in(second) or math.nan, rel_tol=1e-5)


def require_length(unit: str | None) -> None:
    if unit is not None and metres_in(unit) is None:
        raise LandgaugeError(f"--height-unit is {unit!r}. Choose from m, dm, cm, mm, ft and us-ft.")


def screened(heights_m: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Return the heights, NaN where impossible, and counts for `require_canopy` that add up over parts of a file."""
    impossible = (heights_m > TALLEST_M) | (heights_m < LOWEST_M)
    counts = [int(np.count_nonzero(mask)) for mask in (~np.isnan(heights_m), impossible, heights_m < _GAP_M)]
    return np.where(impossible, np.nan, np.maximum(heights_m, 0)), counts


def require_canopy(counts: list[int], source: object, unit: str, remedy: str, *, unit_is_stated: bool = False) -> None:
    """Refuse values that cannot be canopy heights. Once the user states the unit, any possible height is admitted."""
    total, impossible, low = counts
    if impossible > _MAX_IMPOSSIBLE_FRACTION * total:
        cause = f"{impossible / total:.1%} of its values are above {TALLEST_M:g} m or below {LOWEST_M:g} m"
        last_resort = "If they are fill, declare it as nodata."
    elif low < _MIN_GAP_FRACTION * total and not unit_is_stated:
        cause = f"nearly all of its values are above {_GAP_M:g} m"
        last_resort = f"If the forest is that tall, confirm it with --height-unit {shlex.quote(unit)}."
    else:
        return
    raise LandgaugeError(
        f"{source} cannot be canopy heights in {unit}: {cause}. If they are in dm, cm or ft, {remedy}. "
        f"If they are elevations, subtract the terrain model first. {last_resort}"
    )
