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
from landgauge.sensors.scene import Scene
from landgauge.sensors.search import Search, is_metadata, without_vrt_twins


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
    scenes = open_scenes(path, Overrides.parse(bands, wavelengths, scale, offset, date))
    if len(scenes) > 1:
        first, second = (file_name(scene.bands[0].file) for scene in scenes[:2])
        raise LandgaugeError(
            f"{path} holds {len(scenes)} scenes, such as those of {first} and {second}. Name one of them."
        )
    return scenes[0]


def open_scenes(paths: parsing.SomePaths, overrides: Overrides) -> list[Scene]:
    """Every scene in these files, folders and archives, once each."""
    named = named_paths(paths)
    search = Search()
    scenes: dict[Hashable, Scene] = {}
    for path, place in [(path, search.locate(path)) for path in named]:
        found = {_identity(scene): scene for scene in search.scenes(place)}
        for identity, scene in found.items():
            scenes.setdefault(identity, replace(scene, path=path) if len(found) == 1 else scene)
    require_one_day(scenes.values(), overrides, named[0])
    return [overrides.apply(scene) for scene in without_vrt_twins(list(scenes.values()))]


def named_paths(paths: parsing.SomePaths) -> list[Path]:
    named = parsing.expanded(paths)
    if not named:
        raise LandgaugeError("No scene was given. Name a product or a raster.")
    named = inputs.without_sidecars(named, keep=is_metadata)
    # `folder/*` also names the wavelengths, plots and parcels that lie beside the imagery.
    not_imagery = (*inputs.TABLE_SUFFIXES, *misplaced.NEVER_RASTERS)
    return [path for path in named if inputs.suffix_of(path) not in not_imagery] or named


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
