"""Which variables a map gets, and why any are left out."""

import difflib
from collections.abc import Sequence

from landgauge.errors import LandgaugeError
from landgauge.physics.units import Unit
from landgauge.physics.variables import STRUCTURE, VARIABLES, Variable
from landgauge.sensors.composite import Imagery, scenes_of
from landgauge.sensors.scene import Scene

_FOR_INTERVALS = ("height", "agb_sd", "unfamiliar", "remoteness")


def select_variables(
    imagery: Imagery,
    asked: Sequence[str] | None,
    own: Sequence[Variable],
    sourced: Sequence[str],
    added: Sequence[Variable] = (),
) -> tuple[list[Variable], list[str]]:
    """The variables in band order, and notes for the user. `sourced` are those that heights or a model give."""
    for scene in scenes_of(imagery):
        if {"ndvi", "carbon"} & {band.name for band in scene.bands} and not scene.has("nir"):
            raise LandgaugeError(f"{scene} is already a map. Give the imagery, or pass this to `landgauge report`.")
    known = VARIABLES | {variable.name: variable for variable in (*added, *own)}
    if len(known) < len(VARIABLES) + len(added) + len(own):
        raise LandgaugeError("An --index has the same name as another, or as a model's variable. Give each its own.")
    names = list(known) if asked is None else [*(name.lower() for name in asked), *(variable.name for variable in own)]
    notes = []
    if further := _bands_for_intervals(names, sourced):
        names += further
        notes.append(f"The map also has {', '.join(further)}, which a report needs for the intervals of its totals.")
    chosen: list[Variable] = []
    unscaled: list[str] = []
    lacking: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        if name not in known:
            close = difflib.get_close_matches(name, known, 1) or known
            raise LandgaugeError(f"--variables has {name!r}, which is not a variable. Try {', '.join(close)}.")
        variable = known[name]
        if name in sourced:
            chosen.append(variable)
        elif variable.formula is None:
            if asked is not None:
                remedy = "--model or --height" if variable in STRUCTURE else "a --model of the default preset"
                raise LandgaugeError(f"{name} cannot be computed from {imagery} alone. Pass {remedy}.")
        elif asked is None and variable not in own and (absent := _absent_bands(imagery, variable)):
            lacking[name.upper()] = absent
        elif variable.needs_reflectance and not imagery.unit.is_reflectance:
            unscaled.append(name.upper())
        else:
            is_default = asked is None and variable not in own
            imagery.require(variable.bands, f"{name} (one of the default --variables)" if is_default else name)
            chosen.append(variable)

    why = (
        f"the formulas need reflectance, and {imagery} is {imagery.unit}. If you know the factor that turns its "
        "numbers into reflectance, pass --scale (and --offset); it is 1 if they run from 0 to 1 already."
    )
    if unscaled and asked is not None:
        raise LandgaugeError(f"Cannot map {' and '.join(unscaled)}: {why}")
    if unscaled:
        bias = " If they have an offset, as Landsat's own numbers do, NDVI and the rest are biased without it."
        notes.append(f"{_left_out(unscaled)}: {why}{bias if imagery.unit is Unit.UNCALIBRATED else ''}")
    if lacking:
        absent = list(dict.fromkeys(band for bands in lacking.values() for band in bands))
        scene = next(scene for scene in scenes_of(imagery) if not scene.has(absent[0]))
        if not chosen:
            _refuse_bands(scene, absent)
        notes.append(f"{_left_out(list(lacking))}: {scene} has no band known as {' or '.join(absent)}.")
    if not chosen:
        raise LandgaugeError(f"--variables is empty. Choose from {', '.join(known)}.")
    return chosen, notes


def _bands_for_intervals(names: Sequence[str], sourced: Sequence[str]) -> list[str]:
    """Return the further bands that a report needs to give a model's biomass or carbon its interval."""
    if "agb_sd" not in sourced or not {"agb", "carbon"} & set(names):
        return []
    return [name for name in _FOR_INTERVALS if name not in names]


def _absent_bands(imagery: Imagery, variable: Variable) -> list[str]:
    """Return the variable's bands that the camera lacks. A product that has lost a band's file is refused later."""
    return [
        band
        for band in variable.bands
        if any(not scene.has(band) and band not in dict(scene.missing_files) for scene in scenes_of(imagery))
    ]


def _refuse_bands(scene: Scene, absent: Sequence[str]) -> None:
    if len(scene.bands) == 3 and all(map(scene.has, ("red", "green", "blue"))):
        raise LandgaugeError(
            f"{scene} has only red, green and blue, and the default --variables need a band known as nir. Pass "
            '--height for carbon, or an index such as --index "gli=(2*green-red-blue)/(2*green+red+blue)". '
            "If it is a false-colour image, name its bands, as in --bands nir,red,green."
        )
    scene.require([band for band in absent if band in ("red", "nir")], "ndvi (one of the default --variables)")


def _left_out(names: Sequence[str]) -> str:
    if len(names) == 1:
        return f"{names[0]} is left out"
    return f"{', '.join(names[:-1])} and {names[-1]} are left out"
