"""The way from what a user gives as imagery, which may be paths, arrays or open scenes, to scenes."""

import datetime as dt
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from landgauge import host, inputs, parsing
from landgauge.errors import LandgaugeError
from landgauge.options.declaration import lazy_class
from landgauge.options.groups import SceneOptions
from landgauge.progress import log_notes
from landgauge.raster.arrays import ArrayFile, is_xarray
from landgauge.sensors.checks import require_valid_scaling
from landgauge.sensors.discovery import FolderContents, SceneSearch, is_companion, is_metadata, without_twins
from landgauge.sensors.filesystem import File, Folder, file_name, is_archive
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.plain import open_plain
from landgauge.sensors.scene import Scene

if TYPE_CHECKING:
    from xarray import DataArray, Dataset
else:
    DataArray = lazy_class("xarray", "DataArray")
    Dataset = lazy_class("xarray", "Dataset")


def open_scene(
    path: parsing.SomePath | Scene | DataArray | Dataset,
    *,
    bands: parsing.SomeWords | None = None,
    wavelengths: parsing.SomePath | None = None,
    scale: parsing.SomeNumbers | None = None,
    offset: parsing.SomeNumbers | None = None,
    date: parsing.SomeDate | None = None,
) -> Scene:
    """Open one scene as its vendor delivered it, or any raster or array. No pixel is kept in memory.

    The options are for imagery that does not describe itself. Each beats what its files say.

    Parameters
    ----------
    path : path, xarray.DataArray, xarray.Dataset or Scene
        A product's folder, zip or tar, metadata file or STAC item; one raster; or an array of one date with a CRS.
    bands : str or list of str, optional
        Each band's name in file order, as in `"blue,green,red,nir"`. A `-` skips one.
    wavelengths : path, optional
        A list or table of each band's centre wavelength, in nanometres or micrometres.
    scale : float or list of float, optional
        Reflectance is the stored number x `scale` + `offset`. Give one, or one for each band.
    offset : float or list of float, optional
        The reflectance that is added after scaling.
    date : str or datetime.date, optional
        The day on which the scene was taken, as YYYY-MM-DD.

    Returns
    -------
    Scene
        The scene, which is a context manager that closes its files. Its `notes` are also logged as warnings.

    Raises
    ------
    LandgaugeError
        If the path holds no scene or several, or if the scale or offset is in doubt or cannot give reflectance.

    Examples
    --------
    >>> with landgauge.open_scene("ortho.tif", bands="blue,green,red,nir", scale=0.0001) as scene:
    ...     red, nir = scene.read("red,nir")
    """
    options = SceneOptions(bands=bands, wavelengths=wavelengths, scale=scale, offset=offset, date=date)
    with host.closing_files():
        scenes = open_scenes(path, Overrides.parse(options))
        if len(scenes) > 1:
            first, second = (file_name(scene.bands[0].file) for scene in scenes[:2])
            raise LandgaugeError(
                f"{path} holds {len(scenes)} scenes, such as those of {first} and {second}. Name one of them."
            )
        (scene,) = scenes
        require_valid_scaling(scene, [band.name for band in scene.bands])
    log_notes(scene.notes)
    return scene


def open_scenes(sources: object, overrides: Overrides) -> list[Scene]:
    """Open every scene among these files, folders, archives, arrays and open scenes, once each."""
    named = named_sources(sources)
    search = SceneSearch()
    scenes: dict[Hashable, Scene] = {}
    for _, run in groupby(named, key=lambda source: isinstance(source, Scene)):  # runs keep the user's order
        paths, given = _paths_and_scenes(list(run))
        for scene in [*given, *_search(search, paths)]:
            scenes.setdefault(_identity(scene), scene)
    if not scenes:
        raise next(iter(search.left_out.values()), LandgaugeError(f"{named[0]} is only metadata. Name its folder."))
    require_one_day(scenes.values(), overrides, named[0])
    distinct = without_twins(list(scenes.values()))
    return [overrides.apply(scene) for scene in search.with_notes(distinct)]


def named_sources(sources: object) -> list[Path | Scene]:
    """List what was given as imagery: wildcards are expanded, sidecars left out, and arrays opened as scenes."""
    is_one = isinstance(sources, str) or is_xarray(sources)
    given = list(sources) if isinstance(sources, Iterable) and not is_one else [sources]
    named: list[Path | Scene] = []
    for position, source in enumerate(given, 1):
        if isinstance(source, Scene):
            named.append(source)
        elif is_xarray(source):
            number = f" number {position}" if len(given) > 1 else ""
            file = ArrayFile.of(source, f"the {type(source).__name__} given as scene{number}")
            named.append(open_plain(file, Path(file.uri)))
        else:
            named += parsing.expanded(parsing.pattern(source))
    if not named:
        raise LandgaugeError("No scene was given. Name a product or a raster.")
    paths, _ = _paths_and_scenes(named)
    without_sidecars = set(inputs.without_sidecars(paths, keep=is_metadata))
    kept = (without_sidecars - _strays(paths)) or without_sidecars
    return [source for source in named if isinstance(source, Scene) or source in kept]


def require_one_day(scenes: Iterable[Scene], overrides: Overrides, source: object) -> None:
    """Refuse a `--date` that would be given to scenes of different days."""
    dates = {scene.date for scene in scenes if scene.date}
    if overrides.date and len(dates) > 1:
        raise LandgaugeError(
            f"--date would give one day to scenes of {len(dates)} different days in {source}. "
            "To choose among them, pass --dates."
        )


class SceneBatch(SceneSearch):
    """The scenes of a long job, in which one bad scene must not stop the others.

    `opened` holds the scenes, and `failures` the errors' messages. Zips and tars are left unopened in `packed`, since
    a mission has thousands and most may be done already.
    """

    def __init__(self, sources: Sequence[Path | Scene]) -> None:
        super().__init__()
        paths, given = _paths_and_scenes(sources)
        self.packed = [path for path in paths if not path.is_dir() and is_archive(path.name)]
        self.failures: list[str] = []
        scenes: dict[str, Scene] = {}
        for place in self.locate([path for path in paths if path.is_dir() or not is_archive(path.name)]):
            self._results_before = len(self.packed) + len(self.failures)
            with self._noting_failure():
                scenes |= {scene.bands[0].file.uri: scene for scene in self.scenes(place)}
        for scene in given:
            if _is_in_memory(scene):
                self.failures.append(
                    f"An archive knows a scene by its files, and {scene} has none. Save it, as with to_netcdf."
                )
            else:
                scenes[scene.bands[0].file.uri] = scene
        self.opened = self.with_notes(without_twins(list(scenes.values())))
        if not self.opened:
            self.failures += self.left_out

    def _open_each(self, open_one: Callable[[Any], Scene | None], found: Sequence[Any]) -> list[Scene]:
        scenes = []
        for each in found:
            with self._noting_failure():
                scenes += super()._open_each(open_one, [each])
        return scenes

    def _enter_archive(self, file: File, depth: int, contents: FolderContents) -> None:
        self.packed.append(file.path)

    def _has_other_results(self, folder: Folder) -> bool:
        return len(self.packed) + len(self.failures) > self._results_before

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except LandgaugeError as error:
            self.failures.append(error.message)


def _paths_and_scenes(sources: Sequence[Path | Scene]) -> tuple[list[Path], list[Scene]]:
    paths = [source for source in sources if isinstance(source, Path)]
    scenes = [source for source in sources if isinstance(source, Scene)]
    return paths, scenes


def _search(search: SceneSearch, paths: Sequence[Path]) -> Iterator[Scene]:
    """Yield the scenes that paths hold. One that is alone at its path takes that path as its name."""
    for place, path in search.locate(paths).items():
        found = {_identity(scene): scene for scene in search.scenes(place)}
        for scene in found.values():
            yield replace(scene, path=path) if path and len(found) == 1 else scene


def _strays(named: list[Path]) -> set[Path]:
    """Return the tables, vector files and manifests that `folder/*` names along with the imagery.

    A vector file that is picked out of its folder was meant for another option, so it stays, to be explained.
    """
    given = set(named)
    tables = {path for path in named if inputs.suffix_of(path) in inputs.TABLE_SUFFIXES}
    others = [path for path in named if is_companion(path)]
    whole_folders = {
        folder
        for folder in {path.parent for path in others}
        if all(path in given or inputs.is_hidden(path.name) for path in folder.iterdir())
    }
    return tables | {path for path in others if path.parent in whole_folders}


def _is_in_memory(scene: Scene) -> bool:
    return type(scene.bands[0].file) is ArrayFile


def _identity(scene: Scene) -> Hashable:
    """Return a key that a product and its unpacked copy share. Without a time of day, only the same file has it."""
    first = scene.bands[0].file
    if _is_in_memory(scene):
        return first
    if isinstance(scene.acquired, dt.datetime):
        return scene.sensor, scene.acquired, scene.grid, file_name(first).lower()
    return os.path.realpath(str(first))
