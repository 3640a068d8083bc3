"""The units of measured canopy heights, and the values that they can have."""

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
_LOWEST_M = -10.0  # a terrain model's errors leave small negative heights, which mean 0
_MOST_IMPOSSIBLE_SHARE = 0.002  # birds, masts and wires
_GAP_M, _LEAST_GAP_SHARE = 45.0, 0.01  # no canopy is this tall everywhere


def metres_in(unit: str) -> float | None:
    return LENGTHS_M.get("".join(filter(str.isalpha, unit.lower())))


def require_length(unit: str | None) -> None:
    if unit is not None and metres_in(unit) is None:
        raise LandgaugeError(f"--height-unit is {unit!r}. Choose from m, dm, cm, mm, ft and us-ft.")


def screened(heights_m: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The heights, NaN where impossible; and counts for `require_canopy`, which add up over parts of a file."""
    impossible = (heights_m > TALLEST_M) | (heights_m < _LOWEST_M)
    counts = [int(np.count_nonzero(mask)) for mask in (heights_m == heights_m, impossible, heights_m < _GAP_M)]
    return np.where(impossible, np.nan, np.maximum(heights_m, 0)), counts


def require_canopy(counts: list[int], source: object, unit: str, remedy: str) -> None:
    total, impossible, low = counts
    if impossible > _MOST_IMPOSSIBLE_SHARE * total:
        cause = f"{impossible / total:.1%} of its values are above {TALLEST_M:g} m or below {_LOWEST_M:g} m"
    elif low < _LEAST_GAP_SHARE * total:
        cause = f"nearly all of its values are above {_GAP_M:g} m"
    else:
        return
    raise LandgaugeError(
        f"{source} cannot be canopy heights in {unit}: {cause}. If they are in dm, cm or ft, {remedy}. "
        "If they are elevations, subtract the terrain model first. If they are fill, declare it as nodata."
    )
