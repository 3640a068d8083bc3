"""Several scenes as one: a mosaic where they adjoin, and the median of clear observations where they overlap."""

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
from landgauge.options.groups import CompositeOptions
from landgauge.outputs import explained
from landgauge.parsing import Period
from landgauge.physics.variables import Unit
from landgauge.raster.file import RasterFile, require_georeferencing
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.sensors.scene import Scene, finest_grid

CLOUD_BUFFER_M = CompositeOptions.cloud_buffer
_MAX_BUFFER_PIXELS = 256
_BEND_PIXELS = 8
_MAX_DAYS_UNASKED = 366
_MAX_STACKED_VALUES = 1 << 23
_SORTED_VALUES = 1 << 19  # at a time, which keeps them in the processor's cache
_BUFFER_BYTES = 512  # a larger buffer would read past each piece of the temporary file
_MAX_PIXELS_IF_SPARSE = 400_000_000
_MIN_COVERED_FRACTION = 0.01


@dataclass(frozen=True)
class Composite:
    """Scenes on one grid, read as the median of the overpasses that saw each pixel clearly."""

    scenes: tuple[Scene, ...]
    grid: Grid
    cloud_buffer_m: float = CLOUD_BUFFER_M

    def __str__(self) -> str:
        return f"{self.scenes[0]} (with {len(self.scenes) - 1} more)"

    @property
    def unit(self) -> Unit:
        """The scenes' unit, or plain reflectance if they hold different kinds of it."""
        units = {scene.unit for scene in self.scenes}
        return units.pop() if len(units) == 1 else Unit.REFLECTANCE

    @property
    def paths(self) -> list[Path]:
        """The files that an output must not replace."""
        return [path for scene in self.scenes for path in scene.paths]

    def require(self, names: Sequence[str], purpose: str) -> None:
        """Refuse unless every scene has the named bands, which `purpose` needs."""
        for scene in self.scenes:
            scene.require(names, purpose)

    def require_compact(self) -> None:
        """Refuse scenes that lie far apart, since a map has to write the area between them too."""
        grid = self.grid
        covered_pixels = self._footprints[:, 2:].prod(axis=1).sum()
        if grid.window.area > max(_MAX_PIXELS_IF_SPARSE, covered_pixels / _MIN_COVERED_FRACTION):
            raise LandgaugeError(
                f"{self.scenes[0]} and the other scenes lie so far apart that their map of {grid.width:,} x "
                f"{grid.height:,} pixels would be over {1 - _MIN_COVERED_FRACTION:.0%} empty. Map each place on its "
                "own, or choose one with --aoi."
            )

    def files_for(self, names: Sequence[str]) -> list[RasterFile]:
        """Return the rasters that reading the named bands opens, masks included."""
        return [file for scene in self.scenes for file in scene.files_for(names)]

    def read_window(self, names: Sequence[str], window: PixelWindow) -> np.ndarray:
        """Read the named bands in a window, as float32 (band, row, column)."""
        return self.read_counted(names, window)[:-1]

    def read_counted(self, names: Sequence[str], window: PixelWindow) -> np.ndarray:
        """Read the named bands, followed by the number of overpasses that saw each pixel clearly."""
        passes, spans = self._passes_in(window)
        result = np.full((len(names) + 1, *window.shape), np.nan, np.float32)
        result[-1] = 0
        if not passes:
            return result

        def read_overpass(position: int, part: PixelWindow) -> np.ndarray:
            # Tiles of one overpass repeat the same measurement where they overlap, so they count once.
            scenes, layers = passes[position]

            def read(index: int, piece: PixelWindow) -> np.ndarray:
                return read_clear(scenes[index], names, self.grid[piece], self.cloud_buffer_m)

            return streamed_median(layers.fill(read, part, len(names)), len(layers), (len(names), *part.shape))

        def counted(observations: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
            for values in observations:
                result[-1] += ~np.isnan(values[0])
                yield values

        layers = MosaicLayers(spans)
        observations = counted(layers.fill(read_overpass, window, len(names)))
        result[:-1] = streamed_median(observations, len(layers), result[:-1].shape)
        return result

    @cached_property
    def depth(self) -> int:
        """How many scenes lie on top of one another, at most."""
        return len(MosaicLayers([PixelWindow(*footprint) for footprint in self._footprints.tolist()]))

    def _passes_in(self, window: PixelWindow) -> tuple[list[tuple[list[Scene], MosaicLayers]], list[PixelWindow]]:
        """Return the scenes of each overpass that reach the window, and the part of it that each overpass spans."""
        corners, sizes = np.split(self._footprints, 2, axis=1)
        starts_before = corners < np.add(window[:2], window.shape)
        ends_after = corners + sizes > window[:2]
        overlaps = (starts_before & ends_after & (sizes > 0)).all(axis=1)
        groups: dict[Hashable, dict[int, PixelWindow]] = defaultdict(dict)
        for index in np.flatnonzero(overlaps).tolist():
            footprint = PixelWindow(*self._footprints[index].tolist())
            groups[self._overpasses[index]][index] = window.intersection(footprint) or window
        passes = []
        for group in groups.values():
            passes.append(([self.scenes[index] for index in group], MosaicLayers(list(group.values()))))
        spans = [reduce(PixelWindow.union, group.values()) for group in groups.values()]
        return passes, spans

    @cached_property
    def _overpasses(self) -> list[Hashable]:
        return [(scene.sensor, solar_day(scene) or position) for position, scene in enumerate(self.scenes)]

    @cached_property
    def _footprints(self) -> np.ndarray:
        """Each scene's window, as a row. In another CRS its edges bend, so it is padded."""
        footprints = []
        for scene in self.scenes:
            footprint = self.grid.aligned_window(scene.grid)
            if footprint is None:
                overlap = self.grid.overlap(scene.grid)
                footprint = overlap.padded(_BEND_PIXELS) if overlap else None
            footprints.append(footprint or (0, 0, 0, 0))
        return np.array(footprints)


Imagery = Scene | Composite


def select_scenes(scenes: Sequence[Scene], period: Period | None) -> list[Scene]:
    """Return the scenes that were taken in `period`. All of them must be on a map grid."""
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
    """Refuse scenes whose units cannot be mixed."""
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
    """Return one scene as it is, or several on the finest grid of their commonest CRS, extended to hold them all."""
    if len(scenes) == 1:
        return scenes[0]
    require_one_unit(scenes)
    dated = sorted((scene.date, str(scene)) for scene in scenes if scene.date)
    if period is None and dated and (dated[-1][0] - dated[0][0]).days > _MAX_DAYS_UNASKED:
        start, first = dated[0]
        end, last = dated[-1]
        raise LandgaugeError(
            f"{first} ({start}) and {last} ({end}) are more than a year apart, and the land may have changed "
            f"between them. Choose a period with --dates, or ask for all of them with --dates {start}/{end}."
        )
    crs = Counter(scene.grid.crs for scene in scenes).most_common(1)[0][0]
    finest = finest_grid(scene.grid for scene in scenes if scene.grid.crs == crs)
    windows = []
    for scene in scenes:
        window = finest.window_of(scene.grid)
        if window is None:
            raise LandgaugeError(f"{scene} is too far from the other scenes to share a map. Map it on its own.")
        windows.append(window)
    return Composite(tuple(scenes), finest[reduce(PixelWindow.union, windows)], cloud_buffer_m)


def scenes_of(imagery: Imagery) -> tuple[Scene, ...]:
    """Return the scenes of a composite, or a scene on its own."""
    return imagery.scenes if isinstance(imagery, Composite) else (imagery,)


class MosaicLayers:
    """Overlapping windows, sorted into as few layers as they need, so that a mosaic costs its depth and not its size.

    No two windows of one layer overlap.
    """

    def __init__(self, windows: Sequence[PixelWindow]) -> None:
        self._windows = windows
        starts, sizes = np.split(np.array(windows), 2, axis=1)
        ends = starts + sizes
        layer_of = np.zeros(len(windows), int)
        for index in range(1, len(windows)):
            overlaps = ((starts[:index] < ends[index]) & (ends[:index] > starts[index])).all(axis=1)
            taken = layer_of[:index][overlaps]
            layer_of[index] = np.bincount(taken, minlength=index + 1).argmin()
        self._layers = [np.flatnonzero(layer_of == layer).tolist() for layer in range(layer_of.max() + 1)]

    def __len__(self) -> int:
        return len(self._layers)

    def fill(
        self, read: Callable[[int, PixelWindow], np.ndarray], window: PixelWindow, bands: int
    ) -> Iterator[np.ndarray]:
        """Yield each layer's values on `window`, NaN where it is bare. `read` takes a window's index and a part."""
        for layer in self._layers:
            pieces = []
            for index in layer:
                if piece := self._windows[index].intersection(window):
                    pieces.append((index, piece))
            if pieces and pieces[0][1] == window:
                yield read(*pieces[0])
                continue
            filled = np.full((bands, *window.shape), np.nan, np.float32)
            for index, piece in pieces:
                piece.view(filled, window)[:] = read(index, piece)
            yield filled


def read_clear(scene: Scene, names: Sequence[str], grid: Grid, cloud_buffer_m: float) -> np.ndarray:
    """Read bands on any grid, with NaN in all of them where any is missing or a cloud is near."""
    buffer = math.ceil(cloud_buffer_m / min(scene.grid.pixel_size_m) - 0.05) if scene.quality else 0
    values = scene.read_onto(names, grid, cloud_buffer=min(buffer, _MAX_BUFFER_PIXELS))
    np.copyto(values, np.nan, where=np.isnan(values).any(axis=0))
    return values


def streamed_median(observations: Iterable[np.ndarray], count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return the median of `count` arrays of one shape, in memory that does not grow with their number.

    A stack that is too large waits in a temporary file. Reading a smaller part of every scene at a time would decode
    each stored tile several times.
    """
    size = math.prod(shape)
    if count <= 2 or count * size <= _MAX_STACKED_VALUES:
        return median(list(observations))
    result = np.empty(size, np.float32)
    step = max(_SORTED_VALUES // count, 1)
    with explained(Path(tempfile.gettempdir()), "Set TMPDIR"), tempfile.TemporaryFile(buffering=_BUFFER_BYTES) as file:
        for observation in observations:
            file.write(np.ascontiguousarray(observation, np.float32).data)
        for start in range(0, size, step):
            pieces = np.empty((count, min(step, size - start)), np.float32)
            for position, piece in enumerate(pieces):
                file.seek((position * size + start) * result.itemsize)
                piece[:] = np.frombuffer(file.read(piece.nbytes), np.float32)
            result[start : start + step] = median(list(pieces))
    return result.reshape(shape)


def median(observations: Sequence[np.ndarray]) -> np.ndarray:
    """Return the median of the values that are not NaN, several times as fast as `np.nanmedian`."""
    if len(observations) == 1:
        return observations[0]
    if len(observations) == 2:
        return (np.fmin(*observations) + np.fmax(*observations)) / 2
    ordered = np.stack(observations, axis=-1)
    ordered.sort()
    valid = sum(~np.isnan(observation) for observation in observations)
    starts = np.arange(0, ordered.size, len(observations)).reshape(observations[0].shape)
    lower = ordered.take(starts + np.maximum(valid - 1, 0) // 2)
    upper = ordered.take(starts + valid // 2)
    return (lower + upper) / 2


def solar_day(scene: Scene) -> dt.date | None:
    """Return the date by the local sun, which does not change in the middle of an overpass as UTC's can."""
    if not isinstance(scene.acquired, dt.datetime):
        return scene.acquired
    longitude = scene.grid.lonlat([scene.grid.width / 2], [scene.grid.height / 2])[0][0]
    return (scene.acquired + dt.timedelta(hours=longitude / 15)).date()


def scene_notes(imagery: Imagery) -> list[str]:
    """Return the scenes' notes, once each, and what a composite of them leaves in doubt."""
    scenes = scenes_of(imagery)
    notes = list(dict.fromkeys(note for scene in scenes for note in scene.notes))
    unmasked = [scene for scene in scenes if not scene.masks_clouds]
    undated = [scene for scene in scenes if not scene.date]
    if len(scenes) > 1 and unmasked:
        notes.append(f"{len(unmasked)} of {len(scenes)} scenes have no cloud mask, so their clouds count as clear.")
    if len(scenes) > 1 and undated:
        notes.append(f"{undated[0]} has no date, so nothing shows that the scenes are from one period.")
    return notes
