"""Opening and checking the inputs that several commands share."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.mapping.heights import HeightRaster
from landgauge.raster.single_band import notes_of_tiles
from landgauge.sensors.composite import Imagery, scenes_of, select
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.sampling import require_stated_scaling

if TYPE_CHECKING:
    from landgauge.models.description import Description
    from landgauge.training.pairs import Pair

MAX_YEARS = 2.0
_OF_POINTS = ("height_field", "radius", "crs")
_WITH_HEIGHTS = (
    *_OF_POINTS,
    *("image", "height", "height_unit", "height_date", "max_years", "mask", "classes", "precision", "forest_type"),
    *("agb_a", "agb_b", "carbon_fraction", "dates", "cloud_buffer", "bands", "wavelengths", "scale", "offset", "date"),
    *("open_canopy", "from_", "target", "baseline", "decoder", "decoder_depth", "variables", "loss_weights"),
)
_ONLY_OF_HEIGHTS = (
    *("height", "height_unit", "height_date", "forest_type", "agb_a", "agb_b", "carbon_fraction", "freeze"),
)
_SET_BY_OPEN_CANOPY = (
    *_OF_POINTS,
    *("image", "height", "target", "height_unit", "height_date", "max_years"),
    *("dates", "cloud_buffer", "bands", "wavelengths"),
)
Dates = str | tuple[parsing.SomeDate, parsing.SomeDate]


def arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """A command's own, in a form that can be read twice and sent to its other processes, as `Path.glob`'s cannot."""
    return {name: list(value) if isinstance(value, Iterator | Set) else value for name, value in given.items()}


def require_one_subject(command: Callable[..., object], given: Mapping[str, Any], with_task: Sequence[str]) -> None:
    """A task, Open-Canopy, or images and labels; and no option that belongs to another."""
    if given.get("task"):
        refuse_options(command, given, _WITH_HEIGHTS, "--task")
    elif given["open_canopy"]:
        refuse_options(command, given, (*with_task, *_SET_BY_OPEN_CANOPY), "--open-canopy")
    elif given["image"] and (given["height"] or given.get("target")):
        refuse_options(command, given, with_task, "--image")
        refuse_options(command, given, _ONLY_OF_HEIGHTS if given.get("target") else (), "--target")
    else:
        other = "--task" if "task" in given else "--open-canopy"
        raise LandgaugeError(f"Nothing was given to work on. Pass --image and --height, or {other}.")


def refuse_options(command: Callable[..., object], given: Mapping[str, Any], names: Sequence[str], other: str) -> None:
    for name, parameter in inspect.signature(command).parameters.items():
        if name in names and given[name] != parameter.default:
            raise LandgaugeError(f"--{name.strip('_').replace('_', '-')} has no meaning with {other}. Leave it out.")


def check_stated_scaling(
    imagery: Imagery, bands: Sequence[str], overrides: Overrides, *, ratios_only: bool = False
) -> None:
    for scene in scenes_of(imagery):
        require_stated_scaling(scene, bands, overrides, ratios_only=ratios_only)


def require_pairs_fit(pairs: Sequence[Pair], description: Description, model: object) -> None:
    from landgauge.mapping.fit import require_fit

    for imagery in {id(pair.imagery): pair.imagery for pair in pairs}.values():
        require_fit(imagery, description, model)


def files_of(pairs: Sequence[Pair]) -> Iterator[Path]:
    """Listed only on demand, since a mosaic has thousands."""
    for source in {id(source): source for pair in pairs for source in (pair.imagery, pair.heights)}.values():
        yield from source.paths


def scene_notes(imagery: Imagery) -> list[str]:
    scenes = scenes_of(imagery)
    notes = list(dict.fromkeys(note for scene in scenes for note in scene.notes))
    if len(scenes) > 1 and (unmasked := [scene for scene in scenes if not scene.masks_clouds]):
        notes.append(f"{len(unmasked)} of {len(scenes)} scenes have no cloud mask, so their clouds count as clear.")
    if len(scenes) > 1 and (undated := [scene for scene in scenes if not scene.date]):
        notes.append(f"{undated[0]} has no date, so nothing shows that the scenes are from one period.")
    return notes


def open_pairs(given: Mapping[str, Any], splits: Sequence[str]) -> tuple[list[Pair], list[str]]:
    """From a command's arguments, the pairs and notes on what was left unpaired. `splits` are Open-Canopy's."""
    overrides = Overrides.parse(*(given[name] for name in ("bands", "wavelengths", "scale", "offset", "date")))
    if given["open_canopy"]:
        from landgauge.training.open_canopy import open_tiles

        return open_tiles(parsing.path(given["open_canopy"]), splits, overrides, masked=list(splits) == ["test"])
    from landgauge.inputs import find_points, find_rasters
    from landgauge.models.description import BANDS
    from landgauge.training.pairs import pair_up, pair_with_points, stack_up
    from landgauge.training.target_raster import TargetRaster, parse_target
    from landgauge.vector.height_points import HeightOptions

    if not given["max_years"] >= 0:
        raise LandgaugeError(f"--max-years is {given['max_years']}. Give a number of years, from 0 up.")
    period = parsing.period(given["dates"])
    flown = None if given["height_date"] is None else parsing.date(given["height_date"], "--height-date")
    points = find_points(given["height"] or ())
    if not points and (stated := [name for name in _OF_POINTS if given[name] is not None]):
        raise LandgaugeError(
            f"--{stated[0].replace('_', '-')} is for points, and has no meaning with rasters. Leave it out."
        )
    rasters: Sequence[HeightRaster | TargetRaster] = []
    if given.get("target"):
        name, paths = parse_target(given["target"])
        rasters = [TargetRaster(path, name) for path in find_rasters(paths)]
    elif not points:
        rasters = [HeightRaster(path, given["height_unit"], flown) for path in find_rasters(given["height"])]
    scenes = select(open_scenes(given["image"], overrides), period)
    stacks = stack_up(scenes, period, given["cloud_buffer"])
    if points:
        options = HeightOptions(given["height_unit"], flown, *(given[name] for name in _OF_POINTS))
        pairs, notes = pair_with_points(stacks, points, options, given["max_years"])
    else:
        pairs = pair_up(stacks, rasters, given["max_years"])
        paired = {id(pair.heights) for pair in pairs}
        notes = notes_of_tiles(raster for raster in rasters if id(raster) in paired)
    for imagery in {id(pair.imagery): pair.imagery for pair in pairs}.values():
        imagery.require(BANDS, "a height model")
        check_stated_scaling(imagery, BANDS, overrides)
        notes += [note for scene in scenes_of(imagery) for note in scene.notes]

    if flown and (undated := [scene for scene in scenes if not scene.date]):
        notes.append(f"{undated[0]} has no date to check --height-date against. Pass --date.")
    used = {id(scene) for pair in pairs for scene in scenes_of(pair.imagery)} | {id(pair.heights) for pair in pairs}
    for kind, other, offered in (("images", "heights", scenes), ("height rasters", "image", rasters)):
        if unused := [item for item in offered if id(item) not in used]:
            notes.append(
                f"{len(unused)} of {len(offered)} {kind} overlap no {other} and were not used, such as {unused[0]}."
            )
    return pairs, list(dict.fromkeys(notes))
