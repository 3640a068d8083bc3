"""A quick look at a scene's values, to catch a wrong scale before it becomes a wrong map."""

from collections.abc import Sequence

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.raster.grid import Window
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.plain import PLAIN
from landgauge.sensors.scene import Scene
from landgauge.sensors.vendors.catalogued import CATALOGUED
from landgauge.sensors.vendors.envi import ENVI

_SIDE = 32
_SPOTS = sorted(np.ndindex(5, 5), key=lambda spot: (spot[0] % 2 == 0 or spot[1] % 2 == 0, spot))
_ENOUGH_SPOTS = 4
_DARKEST_RED = -0.01  # over-corrected water
_REFLECTANCE_RANGE = (-0.3, 2.0)


def typical_value(scene: Scene, names: Sequence[str]) -> float | None:
    """The median over these bands at a few spots; None if no spot has data."""
    found, whole = [], scene.grid.window
    small = scene.read_window(names, whole) if whole.area <= 2 * _ENOUGH_SPOTS * _SIDE**2 else None
    for down, across in _SPOTS:
        row, col = scene.grid.height * (2 * down + 1) // 10, scene.grid.width * (2 * across + 1) // 10
        spot = Window(row, col, _SIDE, _SIDE).intersection(whole)
        assert spot is not None
        values = scene.read_window(names, spot) if small is None else spot.view(small, whole)
        if (values := values[np.abs(values) > 0]).size:
            found.append(values)
        if len(found) == _ENOUGH_SPOTS:
            break
    return float(np.median(np.concatenate(found))) if found else None


def require_stated_scaling(scene: Scene, names: Sequence[str], overrides: Overrides) -> None:
    """A vendor's own constants need no check; those from a user, a header or a catalogue do."""
    if any(overrides.offset) and not scene.unit.is_reflectance:
        raise LandgaugeError(f"--offset is added after scaling, and {scene} has no scale. Pass --scale too.")
    if names and (overrides.scale or overrides.offset or scene.sensor in (PLAIN, ENVI, CATALOGUED)):
        _require_plausible_reflectance(scene, names)


def _require_plausible_reflectance(scene: Scene, names: Sequence[str]) -> None:
    if "red" in names and scene.calibration("red")[0][1] < 0 and (typical_value(scene, ["red"]) or 0) < _DARKEST_RED:
        raise LandgaugeError(
            f"The offset makes most of the red band of {scene} negative, and reflectance runs from 0 to 1. "
            "Its numbers seem to have no offset in them: pass --offset 0."
        )
    if not scene.unit.is_reflectance or (typical := typical_value(scene, names)) is None:
        return
    if not _REFLECTANCE_RANGE[0] <= typical <= _REFLECTANCE_RANGE[1]:
        raise LandgaugeError(
            f"{scene} has typical values of {typical:.4g} once scaled, and reflectance runs from 0 to 1. "
            "Reflectance is the stored number times --scale plus --offset, as in --scale 0.0001."
        )
