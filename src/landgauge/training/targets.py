"""The true value of each variable, from an image and measured heights."""

from collections.abc import Mapping, Sequence

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.models.description import BANDS
from landgauge.physics.variables import VARIABLES
from landgauge.sensors.composite import scenes_of
from landgauge.training.pairs import Pair
from landgauge.training.recipes import Recipe

_DISPLAY_SCALE = 1 / 255


def nominal_scale(pairs: Sequence[Pair], recipe: Recipe) -> float | None:
    """What makes SAVI and EVI targets of 8-bit display values, as the paper's data are."""
    learns_scaled = any(VARIABLES[name].needs_reflectance for name in recipe.loss_weights)
    if not learns_scaled or pairs[0].imagery.unit.is_reflectance:
        return None
    for scene in (scene for pair in pairs for scene in scenes_of(pair.imagery)):
        band = scene.bands[0]
        if band.file.header.bands[band.index - 1].dtype != "uint8":
            raise LandgaugeError(
                f"SAVI and EVI are among the targets and need reflectance, and {scene} is {scene.unit}. "
                "Pass the --scale (and --offset) that turn its numbers into reflectance."
            )
    return _DISPLAY_SCALE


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
