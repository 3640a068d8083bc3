"""Which variables a map gets, and why any are left out."""

import difflib
from collections.abc import Sequence

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import STRUCTURE, VARIABLES, Variable
from landgauge.sensors.composite import Imagery, scenes_of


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
    chosen, unscaled = [], []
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
        elif variable.needs_reflectance and not imagery.unit.is_reflectance:
            unscaled.append(name.upper())
        else:
            is_default = asked is None and variable not in own
            imagery.require(variable.bands, f"{name} (one of the default --variables)" if is_default else name)
            chosen.append(variable)

    why = (
        f"the formulas need reflectance, and {imagery} is {imagery.unit}. If you know the factor that turns its "
        "numbers into reflectance, pass --scale (and --offset)."
    )
    if unscaled and asked is not None:
        raise LandgaugeError(f"Cannot map {' and '.join(unscaled)}: {why}")
    if not chosen:
        raise LandgaugeError(f"--variables is empty. Choose from {', '.join(known)}.")
    return chosen, [f"{' and '.join(unscaled)} are left out: {why}"] if unscaled else []
