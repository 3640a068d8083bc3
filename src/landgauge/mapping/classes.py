"""What `--classes` selects from a `--mask` raster, in every command that takes them."""

from collections.abc import Sequence

import numpy as np

from landgauge import parsing
from landgauge.errors import LandgaugeError


def parse_classes(classes: parsing.SomeNumbers | None, *, has_mask: bool) -> list[float]:
    if classes is None:
        return []
    if not has_mask:
        raise LandgaugeError("--classes selects from a raster of classes. Pass that raster as --mask.")
    return parsing.numbers(classes, "--classes")


def selected(codes: np.ndarray, classes: Sequence[float]) -> np.ndarray:
    """With no classes, any value but 0 counts."""
    return np.isin(codes, classes) if classes else np.nan_to_num(codes) != 0
