"""MERGED: rewrite this docstring.

Overlapping rectangles laid on as few sheets as they need, so that a mosaic costs its depth and not its number.

Several scenes as one: a mosaic where they adjoin, the median of clear observations where they overlap.
"""

import datetime as dt
import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.outputs import explained
from landgauge.parsing import Period
from landgauge.physics.variables import Unit
from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Grid, Window
from landgauge.raster.header import require_georeferencing
from landgauge.sensors.scene import Scene

CLOUD_BUFFER_M = 60.0
_MAX_BUFFER_PIXELS = 256
_BEND_PIXELS = 8
_MAX_DAYS_UNASKED = 366
_MAX_STACKED_VALUES = 1 << 23
_SORTED_VALUES = 1 << 19  # at a time, which keeps them in the processor's cache
_BUFFER_BYTES = 512  # a larger buffer would read past each piece of the temporary file
_MAX_PIXELS_IF_SPARSE, _MIN_COVER = 400_000_000, 0.01


class MosaicLayers:
    """No two windows on one sheet overlap."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self._windows = windows
        starts, sizes = np.split(np.array(windows), 2, axis=1)
        ends, numbers = starts + sizes, np.zeros(len(windows), int)
        for at in range(1, len(windows)):
            taken = numbers[:at][((starts[:at] < ends[at]) & (ends[:at] > starts[at])).all(axis=1)]
            numbers[at] = np.bincount(taken, minlength=at + 1).argmin()
        self._sheets = [np.flatnonzero(numbers == number).tolist() for number in range(numbers.max() + 1)]

    def __len__(self) -> int:
        return len(self._sheets)

    def fill(self, read: Callable[[int, Window], np.ndarray], window: Window, layers: int) -> Iterator[np.ndarray]:
        """Yield each sheet's values on `window`, NaN where bare. `read` takes a rectangle's number and a part."""
        for sheet in self._sheets:
            pieces = [(at, piece) for at in sheet if (piece := self._windows[at].intersection(window))]
            if pieces and pieces[0][1] == window:
                yield read(*pieces[0])
                continue
            filled = np.full((layers, *window.shape), np.nan, np.float32)
            for at, piece in pieces:
                piece.view(filled, window)[:] = read(at, piece)
            yield filled


@dataclass(frozen=True)
class Composite:
    scenes: tuple[Scene, ...]
    grid: Grid
    cloud_buffer_m: float = CLOUD_BUFFER_M

    def __str__(self) -> str:
        return f"{self.scenes[0]} (with {len(self.scenes) - 1} more)"

    @property
    def unit(self) -> Unit:
        units = {scene.unit for scene in self.scenes}
        return units.pop() if len(units) == 1 else Unit.REFLECTANCE

    @property
    def paths(self) -> list[Path]:
        return [path for scene in self.scenes for path in scene.paths]

    def require(self, names: Sequence[str], purpose: str) -> None:
        for scene in self.scenes:
            scene.require(names, purpose)

    def require_compact(self) -> None:
        """For a map, which has to write the ground between the scenes too."""
        grid = self.grid
        if grid.window.area > max(_MAX_PIXELS_IF_SPARSE, self._reaches[:, 2:].prod(axis=1).sum() / _MIN_COVER):
            raise LandgaugeError(
                f"{self.scenes[0]} and the other scenes lie so far apart that their map of {grid.width:,} x "
                f"{grid.height:,} pixels would be over {1 - _MIN_COVER:.0%} empty. Map each place on its own, or "
                "choose one with --aoi."
            )

    def files_for(self, names: Sequence[str]) -> list[RasterFile]:
        return [file for scene in self.scenes for file in scene.files_for(names)]

    def read_window(self, names: Sequence[str], window: Window) -> np.ndarray:
        return self.read_counted(names, window)[:-1]

    def read_counted(self, names: Sequence[str], window: Window) -> np.ndarray:
        """The bands, then the number of overpasses that saw each pixel clearly."""
        passes, places = self._passes_in(window)
        result = np.full((len(names) + 1, *window.shape), np.nan, np.float32)
        result[-1] = 0
        if not passes:
            return result

        def look(position: int, part: Window) -> np.ndarray:
            # Tiles of one overpass repeat the same measurement where they overlap, so they count once.
            scenes, sheets = passes[position]

            def read(at: int, piece: Window) -> np.ndarray:
                return read_clear(scenes[at], names, self.grid[piece], self.cloud_buffer_m)

            return streamed_median(sheets.fill(read, part, len(names)), len(sheets), (len(names), *part.shape))

        def counted(looks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
            for values in looks:
                result[-1] += ~np.isnan(values[0])
                yield values

        sheets = MosaicLayers(places)
        looks = counted(sheets.fill(look, window, len(names)))
        result[:-1] = streamed_median(looks, len(sheets), result[:-1].shape)
        return result

    @cached_property
    def depth(self) -> int:
        """How many scenes lie on top of one another, at most."""
        return len(MosaicLayers([Window(*reach) for reach in self._reaches.tolist()]))

    def _passes_in(self, window: Window) -> tuple[list[tuple[list[Scene], MosaicLayers]], list[Window]]:
        """The scenes of each overpass that reach the window, and the part of it that each overpass spans."""
        corners, sizes = np.split(self._reaches, 2, axis=1)
        near = (corners < np.add(window[:2], window.shape)) & (corners + sizes > window[:2]) & (sizes > 0)
        groups: dict[Hashable, dict[int, Window]] = defaultdict(dict)
        for at in np.flatnonzero(near.all(axis=1)).tolist():
            groups[self._overpasses[at]][at] = window.intersection(Window(*self._reaches[at].tolist())) or window
        return (
            [([self.scenes[at] for at in group], MosaicLayers(list(group.values()))) for group in groups.values()],
            [reduce(Window.union, group.values()) for group in groups.values()],
        )

    @cached_property
    def _overpasses(self) -> list[Hashable]:
        return [(scene.sensor, solar_day(scene) or position) for position, scene in enumerate(self.scenes)]

    @cached_property
    def _reaches(self) -> np.ndarray:
        """Each scene's window. In another CRS its edges bend, so it is padded."""
        reaches = []
        for scene in self.scenes:
            reach = self.grid.aligned_window(scene.grid)
            if reach is None and (reach := self.grid.overlap(scene.grid)):
                reach = reach.padded(_BEND_PIXELS)
            reaches.append(reach or (0, 0, 0, 0))
        return np.array(reaches)


Imagery = Scene | Composite


def scenes_of(imagery: Imagery) -> tuple[Scene, ...]:
    return imagery.scenes if isinstance(imagery, Composite) else (imagery,)


def read_clear(scene: Scene, names: Sequence[str], grid: Grid, cloud_buffer_m: float) -> np.ndarray:
    """NaN in every band where any is missing, or a cloud is near."""
    buffer = math.ceil(cloud_buffer_m / min(scene.grid.pixel_size_m) - 0.05) if scene.quality else 0
    values = scene.read_onto(names, grid, cloud_buffer=min(buffer, _MAX_BUFFER_PIXELS))
    np.copyto(values, np.nan, where=np.isnan(values).any(axis=0))
    return values


def streamed_median(looks: Iterable[np.ndarray], count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return the median of `count` arrays of one shape, in memory that does not grow with their number.

    A stack that is too large waits in a temporary file. Reading a smaller part of every scene at a time would decode
    each stored tile several times.
    """
    size = math.prod(shape)
    if count <= 2 or count * size <= _MAX_STACKED_VALUES:
        return median(list(looks))
    result = np.empty(size, np.float32)
    step = max(_SORTED_VALUES // count, 1)
    with explained(Path(tempfile.gettempdir()), "Set TMPDIR"), tempfile.TemporaryFile(buffering=_BUFFER_BYTES) as file:
        for look in looks:
            file.write(np.ascontiguousarray(look, np.float32).data)
        for start in range(0, size, step):
            pieces = np.empty((count, min(step, size - start)), np.float32)
            for position, piece in enumerate(pieces):
                file.seek((position * size + start) * result.itemsize)
                piece[:] = np.frombuffer(file.read(piece.nbytes), np.float32)
            result[start : start + step] = median(list(pieces))
    return result.reshape(shape)


def median(looks: Sequence[np.ndarray]) -> np.ndarray:
    """The median of the values that are not NaN, several times as fast as `np.nanmedian`."""
    if len(looks) == 1:
        return looks[0]
    if len(looks) == 2:
        return (np.fmin(*looks) + np.fmax(*looks)) / 2
    ordered = np.stack(looks, axis=-1)
    ordered.sort()
    valid = sum(look == look for look in looks)
    starts = np.arange(0, ordered.size, len(looks)).reshape(looks[0].shape)
    return (ordered.take(starts + np.maximum(valid - 1, 0) // 2) + ordered.take(starts + valid // 2)) / 2


def solar_day(scene: Scene) -> dt.date | None:
    """The date by the local sun, which does not change in the middle of an overpass as UTC's can."""
    if not isinstance(scene.acquired, dt.datetime):
        return scene.acquired
    longitude = scene.grid.lonlat([scene.grid.width / 2], [scene.grid.height / 2])[0][0]
    return (scene.acquired + dt.timedelta(hours=longitude / 15)).date()


def select_scenes(scenes: Sequence[Scene], period: Period | None) -> list[Scene]:
    """The scenes taken in `period`. All of them must be on a map grid."""
    for scene in scenes:
        require_georeferencing(scene.grid, scene)
        if period and scene.date is None:
            raise LandgaugeError(f"{scene} has no date for --dates to select by. Put it in the name, as YYYY-MM-DD.")
    kept = [scene for scene in scenes if not period or (scene.date and period[0] <= scene.date <= period[1])]
    if not kept:
        dates = sorted(scene.date for scene in scenes if scene.date)
        raise LandgaugeError(f"No scene lies within --dates: {scenes[0]} and the rest run {dates[0]}/{dates[-1]}.")
    return kept


def require_one_unit(scenes: Sequence[Scene]) -> None:
    examples = {scene.unit: scene for scene in scenes}.values()
    for first in examples:
        for other in examples:
            if not first.unit.matches(other.unit):
                raise LandgaugeError(
                    f"{first} is {first.unit} and {other} is {other.unit}, which cannot be mixed. "
                    "Use scenes of one processing level."
                )


def combine_scenes(
    scenes: Sequence[Scene], period: Period | None = None, cloud_buffer_m: float = CLOUD_BUFFER_M
) -> Imagery:
    """One scene as it is; several on the finest grid of their commonest CRS, extended to hold them all."""
    if len(scenes) == 1:
        return scenes[0]
    if not 0 <= cloud_buffer_m < math.inf:
        raise LandgaugeError(f"--cloud-buffer is {cloud_buffer_m}. Give a distance in metres, or 0 for none.")
    require_one_unit(scenes)
    dated = sorted((scene.date, str(scene)) for scene in scenes if scene.date)
    if period is None and dated and (dated[-1][0] - dated[0][0]).days > _MAX_DAYS_UNASKED:
        (start, first), (end, last) = dated[0], dated[-1]
        raise LandgaugeError(
            f"{first} ({start}) and {last} ({end}) are more than a year apart, and the land may have changed "
            f"between them. Choose a period with --dates, or ask for all of them with --dates {start}/{end}."
        )
    crs = Counter(scene.grid.crs for scene in scenes).most_common(1)[0][0]
    finest = min(
        (scene.grid for scene in scenes if scene.grid.crs == crs), key=lambda grid: abs(grid.transform.determinant)
    )
    windows = []
    for scene in scenes:
        if (window := finest.window_of(scene.grid)) is None:
            raise LandgaugeError(f"{scene} is too far from the other scenes to share a map. Map it on its own.")
        windows.append(window)
    return Composite(tuple(scenes), finest[reduce(Window.union, windows)], cloud_buffer_m)


def scene_notes(imagery: Imagery) -> list[str]:
    scenes = scenes_of(imagery)
    notes = list(dict.fromkeys(note for scene in scenes for note in scene.notes))
    if len(scenes) > 1 and (unmasked := [scene for scene in scenes if not scene.masks_clouds]):
        notes.append(f"{len(unmasked)} of {len(scenes)} scenes have no cloud mask, so their clouds count as clear.")
    if len(scenes) > 1 and (undated := [scene for scene in scenes if not scene.date]):
        notes.append(f"{undated[0]} has no date, so nothing shows that the scenes are from one period.")
    return notes
