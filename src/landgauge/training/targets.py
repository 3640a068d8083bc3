"""The true value of each variable, from an image and measured heights."""

from collections.abc import Mapping, Sequence

import numpy as np

from landgauge.models.description import BANDS
from landgauge.physics.variables import VARIABLES


def scored_values(
    variables: Sequence[str], image: np.ndarray, measured: Mapping[str, np.ndarray], nominal_scale: float | None
) -> dict[str, np.ndarray]:
    """Those of a model's variables that these labels can judge, and the labels, since height decides what counts."""
    known = [name for name in variables if name in measured or (name in VARIABLES and "height" in measured)]
    return true_values(known, image, measured, nominal_scale) | dict(measured)


def true_values(
    names: Sequence[str], image: np.ndarray, measured: Mapping[str, np.ndarray], nominal_scale: float | None
) -> dict[str, np.ndarray]:
    """Indices come from their formulas, on ground that has a height, so that every task shares one split."""
    if all(name in measured for name in names):
        return {name: measured[name] for name in names}
    scaled = np.where(np.isnan(measured["height"]), np.nan, image * (nominal_scale or 1))
    bands = dict(zip(BANDS, scaled, strict=True))
    return {name: measured[name] if name in measured else VARIABLES[name].compute(bands) for name in names}
