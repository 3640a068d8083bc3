"""The true value of each variable, from an image and measured heights."""

from collections.abc import Mapping, Sequence

import numpy as np

from landgauge.models.description import BANDS
from landgauge.physics.variables import VARIABLES


def true_values(
    names: Sequence[str], image: np.ndarray, measured: Mapping[str, np.ndarray], nominal_scale: float | None
) -> dict[str, np.ndarray]:
    """Indices come from their formulas, on ground that has a height, so that every task shares one split."""
    if all(name in measured for name in names):
        return {name: measured[name] for name in names}
    scaled = np.where(np.isnan(measured["height"]), np.nan, image * (nominal_scale or 1))
    bands = dict(zip(BANDS, scaled, strict=True))
    return {name: measured[name] if name in measured else VARIABLES[name].compute(bands) for name in names}
