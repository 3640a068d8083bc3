"""The one mapper: imagery to a map, block by block, in a file or in memory.

Indices come from their formulas. Every other variable comes from a `MapSource`: measured heights, which are here, a
height model (`height.predict`), or a task's model or an encoder (`temporal.class_map`).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from landgauge import __version__
from landgauge.carbon.biomass import Biomass
from landgauge.measurements.rasters import HeightRaster
from landgauge.physics.variables import CLEAR_COUNT, STRUCTURE_NAMES, VARIABLES, Variable
from landgauge.raster.file import RasterFile, max_handles, reading
from landgauge.raster.geotiff import TILE, GeoTiffContainer, MapBand, MapClass, Statistics, write_map
from landgauge.raster.grid import Grid, PixelWindow, round_up
from landgauge.raster.parallel import block_executor, run_blocks, usable_cores
from landgauge.sensors.checks import typical_value
from landgauge.sensors.composite import Composite, Imagery, scenes_of
from landgauge.sensors.filesystem import file_name
from landgauge.sensors.scene import Scene

if TYPE_CHECKING:
    from landgauge.vector.aoi import Outline

_BLOCK_PIXELS = 512 * 512
_MAX_BLOCK_SIDE = 1024
_MAX_COMPOSITE_CACHE_BYTES = 384 << 20
_UNCACHED_BLOCK_PIXELS = 1024 * 1024
_MAX_SPILLED_BYTES = 4 << 30


class MapSource(Protocol):
    """Whatever gives a map the variables that no formula of its bands does."""

    @property
    def names(self) -> Sequence[str]:
        """The variables that it gives."""

    @property
    def added(self) -> Sequence[Variable]:
        """Those of them that are not built in."""

    @property
    def classes(self) -> Sequence[MapClass]:
        """The legend, if its one layer holds positions in a list of classes."""

    @property
    def reads_scenes(self) -> bool:
        """Whether it reads the scenes itself, date by date. The mapper then reads and describes none of them."""

    @property
    def bands(self) -> Sequence[str]:
        """The bands that the mapper reads for it, in order."""

    @property
    def files(self) -> Sequence[RasterFile]:
        """The rasters that it reads besides the imagery."""

    @property
    def block_shape(self) -> tuple[int, int] | None:
        """The size of block that suits it, if any does."""

    @property
    def threads(self) -> int | None:
        """How many blocks to work on at once, if not the usual number."""

    @property
    def tags(self) -> Mapping[str, object]:
        """What the map's metadata says of it."""

    def reach(self, window: PixelWindow) -> PixelWindow:
        """Return the part of the imagery that `layers` will read for this window."""

    def layers(self, window: PixelWindow, read: Callable[[PixelWindow], np.ndarray]) -> dict[str, np.ndarray]:
        """Return its variables on a window of the imagery's grid. `read` gives `bands` within the window's reach."""


@dataclass(frozen=True)
class MeasuredHeights:
    """A raster of heights as the `MapSource` of height, biomass and carbon."""

    heights: HeightRaster
    biomass: Biomass
    grid: Grid
    names = STRUCTURE_NAMES
    added = ()
    classes = ()
    reads_scenes = False
    bands = ()
    block_shape = None
    threads = None

    @property
    def files(self) -> Sequence[RasterFile]:
        return [self.heights.file, self.biomass.types] if self.biomass.types else [self.heights.file]

    @property
    def tags(self) -> Mapping[str, object]:
        tags: dict[str, object] = {
            "heights": file_name(self.heights.file),
            "heights_unit": self.heights.unit,
            "heights_pixel_m": f"{self.heights.file.grid.pixel_side_m:.4g}",
        }
        if self.heights.date:
            tags["heights_date"] = str(self.heights.date)
        tags["coefficients"] = self.biomass.record()
        return tags

    def reach(self, window: PixelWindow) -> PixelWindow:
        """Return the window itself, since no imagery is needed."""
        return window

    def layers(self, window: PixelWindow, read: Callable[[PixelWindow], np.ndarray]) -> dict[str, np.ndarray]:
        """Resample the heights, and their biomass and carbon, to a window."""
        return self.heights.read_onto(self.grid[window], self.biomass)


@dataclass(frozen=True)
class Mapper:
    """The variables of one map, on the grid of its imagery and within any outline."""

    imagery: Imagery
    variables: Sequence[Variable]
    source: MapSource | None = None
    outline: Outline | None = None

    @property
    def window(self) -> PixelWindow:
        """The part of the imagery's grid that the map covers."""
        return self.outline.window if self.outline else self.imagery.grid.window

    @property
    def outputs(self) -> list[Variable]:
        """The map's bands. A composite also gets its number of clear observations."""
        if isinstance(self.imagery, Composite) and self._reads_imagery:
            return [*self.variables, CLEAR_COUNT]
        return list(self.variables)

    @property
    def classes(self) -> Sequence[MapClass]:
        """The legend of a class map, which is empty for any other."""
        return self.source.classes if self.source else ()

    @cached_property
    def bands(self) -> list[str]:
        """The source's bands first, in its order, then any others that a formula needs."""
        names = list(self.source.bands) if self.source else []
        for variable in self.variables:
            if variable.name not in self._sourced:
                names += variable.bands
        return list(dict.fromkeys(names))

    def write(self, path: Path, *, cog: bool = False, scheduler: str | None = None) -> dict[str, Statistics]:
        """Write the map as a GeoTIFF, and return each band's statistics."""
        self.imagery.require(self._read_bands, "the map")
        whole = self.window
        bands = [
            MapBand(variable.name, variable.unit, {"long_name": variable.title} if variable.title else {})
            for variable in self.outputs
        ]
        container = GeoTiffContainer(self.imagery.grid[whole], bands, self._tags(), self.classes)
        with (
            reading(self._cache_bytes()),
            block_executor(self._block, scheduler) as executor,
            write_map(path, container, cog=cog) as writer,
        ):

            def write_block(block: PixelWindow) -> np.ndarray | None:
                layers, height_counts = executor.work(
                    PixelWindow(whole.row + block.row, whole.col + block.col, *block.shape)
                )
                writer.write(block, layers)
                return height_counts

            blocks = container.grid.window.split(*self.block_shape)
            threads = executor.threads or self._threads()
            self._verify(list(run_blocks(write_block, blocks, label="Mapping", threads=threads)))
        return {band.name: statistics for band, statistics in zip(bands, writer.statistics, strict=True)}

    def read(self, window: PixelWindow) -> np.ndarray:
        """Return (output, row, column) on a window of the imagery's grid, with NaN beyond the map.

        It computes the same blocks as `write`, so that the values are the same whatever the window.
        """
        self.imagery.require(self._read_bands, "the map")
        values = np.full((len(self.outputs), *window.shape), np.nan, np.float32)

        def read_block(block: PixelWindow) -> np.ndarray | None:
            layers, height_counts = self._block(block)
            part = block.intersection(window)
            assert part is not None
            for destination, layer in zip(part.view(values, window), layers, strict=True):
                destination[:] = part.view(layer, block)
            return height_counts

        blocks = [block for block in self.window.split(*self.block_shape) if block.intersection(window)]
        with reading(self._cache_bytes()):
            self._verify(list(run_blocks(read_block, blocks, threads=self._threads())))
        return values

    def compute(self, window: PixelWindow) -> dict[str, np.ndarray]:
        """Return every output on one window of the imagery's grid."""
        if not self.outline:
            return self._layers(window)
        inside = self.outline.touches(window)
        if not inside.any():
            return self._blank(window)
        return {name: np.where(inside, layer, np.nan) for name, layer in self._layers(window).items()}

    def _layers(self, window: PixelWindow) -> dict[str, np.ndarray]:
        if self.source and self.source.reads_scenes:
            return self.source.layers(window, partial(self.imagery.read_window, self.source.bands))
        context = self.source.reach(window) if self.source else window
        layers = {}
        if isinstance(self.imagery, Composite):
            counted = self.imagery.read_counted(self._read_bands, context)
            image = counted[:-1]
            layers[CLEAR_COUNT.name] = window.view(counted[-1], context)
        else:
            image = self.imagery.read_window(self._read_bands, context)
        core = window.view(image, context)
        bands = dict(zip(self._read_bands, core, strict=True))

        if self.source:
            # Every band of a map has the same footprint: heights under a cloud are left out too.
            missing = np.isnan(core).all(axis=0)
            if missing.all():
                sourced = self._blank(window)
            else:
                source_image = image[: len(self.source.bands)]
                sourced = self.source.layers(window, lambda part: part.view(source_image, context))
            for name in self._sourced & sourced.keys():
                layers[name] = sourced[name]
                np.copyto(layers[name], np.nan, where=missing)
        for variable in self.variables:
            if variable.name not in self._sourced:
                layers[variable.name] = variable.compute(bands)
        return layers

    def _block(self, window: PixelWindow) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Return a block's bands, and counts of any measured heights in it, since this may run in another process."""
        layers = self.compute(window)
        height_counts = self.source.heights.new_counts() if isinstance(self.source, MeasuredHeights) else None
        return [layers[variable.name] for variable in self.outputs], height_counts

    def _verify(self, height_counts: Sequence[np.ndarray | None]) -> None:
        """Refuse measured heights whose values, now that all have been read, cannot be in their unit."""
        if isinstance(self.source, MeasuredHeights):
            self.source.heights.verify(np.sum([counts for counts in height_counts if counts is not None], axis=0))

    @cached_property
    def block_shape(self) -> tuple[int, int]:
        """Whole stored blocks of the imagery where they are not too large, so that none is decoded twice."""
        if self.source and self.source.block_shape:
            return self.source.block_shape
        file = scenes_of(self.imagery)[0].files_for(self._read_bands)[0]
        rows, cols = (min(round_up(side, TILE), _MAX_BLOCK_SIDE) for side in file.header.block_shape)
        if self._is_too_deep_to_cache:
            # Stored blocks on a block's edge are decoded again for its neighbour, so blocks are large.
            pixels = min(_UNCACHED_BLOCK_PIXELS, max(self.window.area // (2 * usable_cores()), _BLOCK_PIXELS))
            if not file.is_striped:
                rows = max(rows, math.isqrt(pixels) // rows * rows)
            return rows, max(cols, pixels // rows // TILE * TILE)
        return rows, max(cols, round_up(_BLOCK_PIXELS // rows, TILE))

    @cached_property
    def _is_too_deep_to_cache(self) -> bool:
        """Whether a composite has too many dates to keep a row of their stored blocks, or their files open."""
        if not isinstance(self.imagery, Composite) or self.imagery.depth <= 2:
            return False
        files = self.imagery.scenes[0].files_for(self._read_bands)
        row_bytes = self.imagery.depth * sum(file.row_bytes(TILE) for file in files)
        return row_bytes > _MAX_COMPOSITE_CACHE_BYTES or self.imagery.depth * len(files) > max_handles()

    def _threads(self) -> int | None:
        """Return the source's number of threads, or few enough to bound a deep composite's temporary files."""
        if self.source and self.source.threads:
            return self.source.threads
        if not (isinstance(self.imagery, Composite) and self._is_too_deep_to_cache):
            return None
        stack_bytes = 4 * self.imagery.depth * len(self._read_bands) * math.prod(self.block_shape)
        return min(usable_cores() + 1, max(_MAX_SPILLED_BYTES // stack_bytes, 2))

    def _cache_bytes(self) -> int:
        """Return room for one row of the stored blocks of every file whose blocks straddle the map's."""
        if not self._reads_imagery:
            return 0
        imagery_files = () if self._is_too_deep_to_cache else self.imagery.files_for(self._read_bands)
        files = [*imagery_files, *(self.source.files if self.source else ())]
        if self.source and self.source.bands:  # beside a network, decoding a tile again costs little
            return sum(file.row_bytes(self.block_shape[0]) for file in files if file.is_striped) * 5 // 4
        return sum(file.row_bytes(self.block_shape[0]) for file in files if self._straddles(file)) * 9 // 8

    def _straddles(self, file: RasterFile) -> bool:
        if isinstance(self.imagery, Composite) or file.header.driver == "VRT":
            return True
        aligned = file.grid.aligned_window(self.imagery.grid[self.window])
        return aligned is None or any(
            start % stored or length % stored
            for start, length, stored in zip(aligned[:2], self.block_shape, file.header.block_shape, strict=True)
        )

    @cached_property
    def _sourced(self) -> set[str]:
        return set(self.source.names if self.source else ())

    @property
    def _reads_imagery(self) -> bool:
        return not (self.source and self.source.reads_scenes)

    @cached_property
    def _read_bands(self) -> list[str]:
        """The bands to read. With only measured heights to map, one still says where the imagery is valid."""
        if self.bands or not self._reads_imagery:
            return self.bands
        scene = scenes_of(self.imagery)[0]
        return ["red" if scene.has("red") else scene.bands[0].name]

    def _blank(self, window: PixelWindow) -> dict[str, np.ndarray]:
        return {variable.name: np.full(window.shape, np.nan, np.float32) for variable in self.outputs}

    def _tags(self) -> dict[str, object]:
        tags: dict[str, object] = {"landgauge_version": __version__}
        if self._reads_imagery:
            scenes = scenes_of(self.imagery)
            tags["scenes"] = [self._describe(scene) for scene in scenes]
            tags["input_unit"] = self.imagery.unit
            if scenes[0].date and all(scene.date == scenes[0].date for scene in scenes):
                tags["acquisition_date"] = scenes[0].date
        for variable in self.variables:
            if variable.formula and variable.name not in VARIABLES:
                tags[f"formula_{variable.name}"] = variable.title
        if self.source:
            tags |= self.source.tags
        return tags

    def _describe(self, scene: Scene) -> dict[str, object]:
        model_bands = self.source.bands if self.source else ()
        return {
            "name": scene.path.name,
            "sensor": scene.sensor,
            "date": scene.date,
            "bounds": scene.grid.bounds,
            "typical_value": typical_value(scene, model_bands) if model_bands else None,
            "scale_offset": {name: scene.calibration(name) for name in self.bands},
        }
