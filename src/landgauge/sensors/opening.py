"""MERGED: rewrite this docstring.

From paths to scenes.

Finding the scenes of a long job, in which one bad scene must not stop the others.
"""

import datetime as dt
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from landgauge import inputs, parsing
from landgauge.errors import LandgaugeError
from landgauge.options.groups import SceneOptions
from landgauge.sensors import discovery
from landgauge.sensors.checks import require_valid_scaling
from landgauge.sensors.discovery import FolderContents, SceneSearch, is_metadata, without_twins
from landgauge.sensors.filesystem import File, Folder, file_name, is_archive
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.scene import Scene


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
    overrides = Overrides.parse(
        SceneOptions(bands=bands, wavelengths=wavelengths, scale=scale, offset=offset, date=date)
    )
    scenes = open_scenes(path, overrides)
    if len(scenes) > 1:
        first, second = (file_name(scene.bands[0].file) for scene in scenes[:2])
        raise LandgaugeError(
            f"{path} holds {len(scenes)} scenes, such as those of {first} and {second}. Name one of them."
        )
    require_valid_scaling(scenes[0], [band.name for band in scenes[0].bands])
    return scenes[0]


def open_scenes(paths: parsing.SomePaths, overrides: Overrides) -> list[Scene]:
    """Every scene in these files, folders and archives, once each."""
    named = named_paths(paths)
    search = SceneSearch()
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
    others = [path for path in named if discovery.is_companion(path)]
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


class SceneBatch(SceneSearch):
    """Zips and tars are left unopened, since a mission has thousands and most may be done already."""

    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__()
        self.packed = [path for path in paths if not path.is_dir() and is_archive(path.name)]
        self.failures: list[str] = []
        loose = self.locate([path for path in paths if path.is_dir() or not is_archive(path.name)])
        scenes: dict[str, Scene] = {}
        for place in loose:
            self._known = len(self.packed) + len(self.failures)
            with self._noting_failure():
                scenes |= {scene.bands[0].file.uri: scene for scene in self.scenes(place)}
        self.opened = self.with_notes(without_twins(list(scenes.values())))
        if not self.opened:
            self.failures += self.left_out

    def _opened(self, open_one: Callable[[Any], Scene | None], found: Sequence[Any]) -> list[Scene]:
        scenes = []
        for each in found:
            with self._noting_failure():
                scenes += super()._opened(open_one, [each])
        return scenes

    def _enter_archive(self, file: File, depth: int, finds: FolderContents) -> None:
        self.packed.append(file.path)

    def _accounts_for(self, folder: Folder) -> bool:
        return len(self.packed) + len(self.failures) > self._known

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except LandgaugeError as error:
            self.failures.append(str(error))
