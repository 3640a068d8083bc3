"""From paths to scenes."""

import datetime as dt
import os
from collections.abc import Hashable, Iterable
from dataclasses import replace
from pathlib import Path

from landgauge import inputs, parsing
from landgauge.errors import LandgaugeError
from landgauge.sensors import misplaced
from landgauge.sensors.folders import file_name
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.sampling import require_stated_scaling
from landgauge.sensors.scene import Scene
from landgauge.sensors.search import Search, is_metadata, without_twins


def open_scene(
    path: parsing.SomePath,
    *,
    bands: parsing.SomeWords | None = None,
    wavelengths: parsing.SomePath | None = None,
    scale: parsing.SomeNumbers | None = None,
    offset: parsing.SomeNumbers | None = None,
    date: parsing.SomeDate | None = None,
) -> Scene:
    """Open a product's folder, archive, metadata file or STAC item, or one raster. No pixel is kept in memory.

    The options are for a raster that does not describe itself: the names of its bands in file order, a file of
    their wavelengths, the `scale` and `offset` that turn stored numbers into reflectance, and the day it was taken.
    """
    overrides = Overrides.parse(bands, wavelengths, scale, offset, date)
    scenes = open_scenes(path, overrides)
    if len(scenes) > 1:
        first, second = (file_name(scene.bands[0].file) for scene in scenes[:2])
        raise LandgaugeError(
            f"{path} holds {len(scenes)} scenes, such as those of {first} and {second}. Name one of them."
        )
    require_stated_scaling(scenes[0], [band.name for band in scenes[0].bands], overrides)
    return scenes[0]


def open_scenes(paths: parsing.SomePaths, overrides: Overrides) -> list[Scene]:
    """Every scene in these files, folders and archives, once each."""
    named = named_paths(paths)
    search = Search()
    scenes: dict[Hashable, Scene] = {}
    for place, path in search.locate(named).items():
        found = {_identity(scene): scene for scene in search.scenes(place)}
        for identity, scene in found.items():
            scenes.setdefault(identity, replace(scene, path=path) if path and len(found) == 1 else scene)
    if not scenes:
        raise next(iter(search.left_out.values()), LandgaugeError(f"{named[0]} is only metadata. Name its folder."))
    require_one_day(scenes.values(), overrides, named[0])
    return [overrides.apply(scene) for scene in search.with_notes(without_twins(list(scenes.values())))]


def named_paths(paths: parsing.SomePaths) -> list[Path]:
    named = parsing.expanded(paths)
    if not named:
        raise LandgaugeError("No scene was given. Name a product or a raster.")
    strays = _strays(named)
    named = inputs.without_sidecars(named, keep=is_metadata)
    return [path for path in named if path not in strays] or named


def _strays(named: list[Path]) -> set[Path]:
    """Return the tables, vector files and manifests that `folder/*` names along with the imagery.

    A vector file that is picked out of its folder was meant for another option, so it stays, to be explained.
    """
    given = set(named)
    tables = {path for path in named if inputs.suffix_of(path) in inputs.TABLE_SUFFIXES}
    others = [path for path in named if misplaced.is_companion(path)]
    whole_folders = {
        folder
        for folder in {path.parent for path in others}
        if all(path in given or inputs.is_hidden(path.name) for path in folder.iterdir())
    }
    return tables | {path for path in others if path.parent in whole_folders}


def require_one_day(scenes: Iterable[Scene], overrides: Overrides, source: Path) -> None:
    if overrides.date and len(dates := {scene.date for scene in scenes if scene.date}) > 1:
        raise LandgaugeError(
            f"--date would give one day to scenes of {len(dates)} different days in {source}. "
            "To choose among them, pass --dates."
        )


def _identity(scene: Scene) -> Hashable:
    """A product and its unpacked copy are one scene. Without a time of day, only the same file is."""
    first = scene.bands[0].file
    if isinstance(scene.acquired, dt.datetime):
        return scene.sensor, scene.acquired, scene.grid, file_name(first).lower()
    return os.path.realpath(str(first))
