"""Opening and checking the inputs that several commands share."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.mapping.heights import HeightRaster
from landgauge.sensors.composite import Imagery, scenes_of, select
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.sampling import require_stated_scaling
from landgauge.training.target_raster import SomeTargets, TargetRaster, parse_target

if TYPE_CHECKING:
    from landgauge.models.description import Inputs
    from landgauge.training.pairs import Pair

MAX_YEARS = 2.0
_WITH_HEIGHTS = (
    *("image", "height", "height_unit", "height_date", "max_years", "mask", "classes", "precision", "forest_type"),
    *("agb_a", "agb_b", "carbon_fraction", "dates", "cloud_buffer", "bands", "wavelengths", "scale", "offset", "date"),
    *("open_canopy", "from_", "target", "baseline", "decoder", "decoder_depth", "variables", "loss_weights"),
)
_ONLY_OF_HEIGHTS = (
    *("height", "height_unit", "height_date", "forest_type", "agb_a", "agb_b", "carbon_fraction", "freeze"),
)
_SET_BY_OPEN_CANOPY = (
    *("image", "height", "target", "height_unit", "height_date", "max_years"),
    *("dates", "cloud_buffer", "bands", "wavelengths"),
)
Dates = str | tuple[parsing.SomeDate, parsing.SomeDate]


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


def check_stated_scaling(imagery: Imagery, bands: Sequence[str], overrides: Overrides) -> None:
    for scene in scenes_of(imagery):
        require_stated_scaling(scene, bands, overrides)


def require_pairs_fit(pairs: Sequence["Pair"], inputs: "Inputs", model: object) -> None:
    from landgauge.mapping.fit import require_fit

    for imagery in {id(pair.imagery): pair.imagery for pair in pairs}.values():
        require_fit(imagery, inputs, model)


def files_of(pairs: Sequence["Pair"]) -> list[Path]:
    sources = {id(source): source for pair in pairs for source in (pair.imagery, pair.heights.file)}
    return [path for source in sources.values() for path in source.paths]


def scene_notes(imagery: Imagery) -> list[str]:
    scenes = scenes_of(imagery)
    notes = list(dict.fromkeys(note for scene in scenes for note in scene.notes))
    if len(scenes) > 1 and (unmasked := [scene for scene in scenes if not scene.quality]):
        notes.append(f"{len(unmasked)} of {len(scenes)} scenes have no cloud mask, so their clouds count as clear.")
    if len(scenes) > 1 and (undated := [scene for scene in scenes if not scene.date]):
        notes.append(f"{undated[0]} has no date, so nothing shows that the scenes are from one period.")
    return notes


def open_pairs(
    image: parsing.SomePaths | None,
    height: parsing.SomePaths | None,
    overrides: Overrides,
    *,
    target: SomeTargets | None = None,
    open_canopy: parsing.SomePath | None = None,
    splits: Sequence[str] = (),
    height_unit: str | None,
    height_date: parsing.SomeDate | None,
    max_years: float,
    dates: Dates | None,
    cloud_buffer: float,
) -> tuple[list["Pair"], list[str]]:
    """The pairs, and notes on what was left unpaired. `splits` are Open-Canopy's."""
    if open_canopy:
        from landgauge.training.open_canopy import open_tiles

        return open_tiles(parsing.path(open_canopy), splits, overrides, masked=list(splits) == ["test"])
    from landgauge.models.description import BANDS
    from landgauge.training.pairs import pair_up, raster_paths

    period = parsing.period(dates)
    flown = None if height_date is None else parsing.date(height_date, "--height-date")
    heights: Sequence[HeightRaster | TargetRaster]
    if target:
        name, paths = parse_target(target)
        heights = [TargetRaster(path, name) for path in raster_paths(paths)]
    else:
        heights = [HeightRaster(path, height_unit, flown) for path in raster_paths(height or ())]
    scenes = select(open_scenes(image or (), overrides), period)
    pairs = pair_up(scenes, heights, period=period, cloud_buffer_m=cloud_buffer, max_years=max_years)
    for imagery in {id(pair.imagery): pair.imagery for pair in pairs}.values():
        imagery.require(BANDS, "a height model")
        check_stated_scaling(imagery, BANDS, overrides)

    notes = [note for raster in heights for note in raster.notes][:1]
    if flown and (undated := [scene for scene in scenes if not scene.date]):
        notes.append(f"{undated[0]} has no date to check --height-date against. Pass --date.")
    used = {id(scene) for pair in pairs for scene in scenes_of(pair.imagery)} | {id(pair.heights) for pair in pairs}
    for kind, other, given in (("images", "heights", scenes), ("height rasters", "image", heights)):
        if unused := [item for item in given if id(item) not in used]:
            notes.append(
                f"{len(unused)} of {len(given)} {kind} overlap no {other} and were not used, such as {unused[0]}."
            )
    return pairs, notes
