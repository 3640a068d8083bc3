"""The one rule for fill that a raster of measurements or classes does not declare."""

import math
from collections.abc import Collection

import numpy as np

UNDECLARED_FILL = (-9999, -99999, -32768, -32767, 9999, 32767, 65535)
"""These codes are fill wherever they occur."""

_DOUBTFUL_CODES = (255, 999, -99, -128, -999)
_MAX_NEAR_FRACTION = 0.4  # of a code; percentages and most legends stay this far below 255
_MIN_GAP_STEPS = 3


def undeclared_fill(values: np.ndarray | Collection[float], nodata: float | None, *, are_classes: bool) -> set[int]:
    """Return the codes that are fill in a raster with these stored values and this declared nodata.

    Besides `UNDECLARED_FILL`, they are the `outlying_codes`, unless the file declares that its fill is something
    else. The result may hold codes that are not among `values`, so it also serves the part of a file that a sample
    has missed.
    """
    if nodata is None or math.isnan(nodata):
        return {*UNDECLARED_FILL, *outlying_codes(values, are_classes=are_classes)}
    if nodata == 255 and not are_classes:
        return {*UNDECLARED_FILL, *outlying_codes(values, are_classes=False).intersection([254])}
    return set(UNDECLARED_FILL)


def outlying_codes(values: np.ndarray | Collection[float], *, are_classes: bool) -> set[int]:
    """Return those of 255, 999, -99, -128 and -999 that lie far outside the other values.

    Among classes, 255 beside nothing but 0 is the white of a mask. Among measurements, 254 goes with 255, because
    8-bit products use it for ground that they could not measure.
    """
    codes = _DOUBTFUL_CODES if are_classes else (254, *_DOUBTFUL_CODES)
    others = np.unique(values if isinstance(values, np.ndarray) else list(values)).astype(float)
    others = others[np.isfinite(others) & ~np.isin(others, [*codes, *UNDECLARED_FILL])]
    outlying = {code for code in codes if _is_outlying(code, others)}
    if are_classes and not others.any():
        outlying.discard(255)
    return outlying


def fill_note(source: object, codes: Collection[float], remedy: str) -> str:
    """Return the note that reports which codes were taken as fill."""
    listed = ", ".join(f"{code:g}" for code in sorted(codes))
    return f"{source} holds {listed}, taken as fill although the file does not declare it. {remedy}"


def _is_outlying(code: int, others: np.ndarray) -> bool:
    """Return whether the sorted `others` stay far short of `code`, or end several of their own steps before it."""
    if not others.size:
        return True
    nearest = others[-1] if code > 0 else -others[0]
    if nearest <= _MAX_NEAR_FRACTION * abs(code):
        return True
    if others.size == 1:
        return False
    step = max(1.0, float(np.median(np.diff(others))))
    return bool(abs(code) - nearest > _MIN_GAP_STEPS * step)
