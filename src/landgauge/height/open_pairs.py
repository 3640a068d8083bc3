"""Opening and checking the inputs that several commands share."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.measurements.rasters import HeightRaster
from landgauge.raster.single_band import notes_of_tiles
from landgauge.sensors.checks import require_stated_scaling
from landgauge.sensors.composite import Imagery, scenes_of, select_scenes
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides

if TYPE_CHECKING:
    from landgauge.height.pairs import Pair
    from landgauge.models.spec import HeightModelSpec

_OF_POINTS = ("height_field", "radius", "crs")


def check_stated_scaling(
    imagery: Imagery, bands: Sequence[str], overrides: Overrides, *, ratios_only: bool = False
) -> None:
    for scene in scenes_of(imagery):
        require_stated_scaling(scene, bands, overrides, ratios_only=ratios_only)


def require_pairs_fit(pairs: Sequence[Pair], description: HeightModelSpec, model: object) -> None:
    from landgauge.height.compatibility import require_compatible

    for imagery in {id(pair.imagery): pair.imagery for pair in pairs}.values():
        require_compatible(imagery, description, model)


def files_of(pairs: Sequence[Pair]) -> Iterator[Path]:
    """Listed only on demand, since a mosaic has thousands."""
    for source in {id(source): source for pair in pairs for source in (pair.imagery, pair.heights)}.values():
        yield from source.paths


def open_pairs(given: Mapping[str, Any], splits: Sequence[str]) -> tuple[list[Pair], list[str]]:
    """From a command's arguments, the pairs and notes on what was left unpaired. `splits` are Open-Canopy's."""
    overrides = Overrides.parse(*(given[name] for name in ("bands", "wavelengths", "scale", "offset", "date")))
    if given["open_canopy"]:
        from landgauge.height.open_canopy import open_tiles

        return open_tiles(parsing.path(given["open_canopy"]), splits, overrides, masked=list(splits) == ["test"])
    from landgauge.height.pairs import composite_overlapping, pair_with_points, pair_with_rasters
    from landgauge.inputs import find_points, find_rasters
    from landgauge.measurements.height_points import HeightOptions
    from landgauge.measurements.rasters import TargetRaster, parse_target
    from landgauge.models.spec import BANDS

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
    scenes = select_scenes(open_scenes(given["image"], overrides), period)
    stacks = composite_overlapping(scenes, period, given["cloud_buffer"])
    if points:
        options = HeightOptions(given["height_unit"], flown, *(given[name] for name in _OF_POINTS))
        pairs, notes = pair_with_points(stacks, points, options, given["max_years"])
    else:
        pairs = pair_with_rasters(stacks, rasters, given["max_years"])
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
