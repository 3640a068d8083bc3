"""MERGED: rewrite this docstring.

Where the variables that no band formula gives come from: measured heights here, or a model.

Imagery to a map file, block by block.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from landgauge import __version__
from landgauge.carbon.biomass import Biomass
from landgauge.measurements.rasters import HeightRaster
from landgauge.physics.variables import CLEAR_COUNT, STRUCTURE_NAMES, VARIABLES, Variable
from landgauge.raster.file import RasterFile, max_handles, reading
from landgauge.raster.geotiff import TILE, GeoTiffContainer, MapBand, Statistics
from landgauge.raster.grid import Grid, Window, round_up
from landgauge.raster.map_source import MapSource
from landgauge.raster.parallel import block_executor, run_blocks, usable_cores
from landgauge.raster.writer import write_map
from landgauge.sensors.checks import typical_value
from landgauge.sensors.composite import Composite, Imagery, scenes_of
from landgauge.sensors.filesystem import file_name

if TYPE_CHECKING:
    from landgauge.vector.aoi import Outline

_BLOCK_PIXELS, _LONGEST_SIDE = 512 * 512, 1024
_MAX_COMPOSITE_CACHE_BYTES = 384 << 20
_UNCACHED_BLOCK_PIXELS = 1024 * 1024
_MAX_SPILLED_BYTES = 4 << 30


@dataclass(frozen=True)
class MeasuredHeights:
    heights: HeightRaster
    biomass: Biomass
    grid: Grid
    names = STRUCTURE_NAMES
    added = ()
    bands = ()
    block_shape = None

    @property
    def files(self) -> Sequence[RasterFile]:
        return [self.heights.file, *filter(None, [self.biomass.types])]

    @property
    def tags(self) -> Mapping[str, object]:
        source = {"heights": file_name(self.heights.file), "heights_unit": self.heights.unit}
        source |= {"heights_pixel_m": f"{self.heights.file.grid.pixel_side_m:.4g}"}
        source |= {"heights_date": str(self.heights.date)} if self.heights.date else {}
        return {**source, "coefficients": self.biomass.record()}

    def running(self) -> AbstractContextManager[int | None]:
        return nullcontext()

    def reach(self, window: Window) -> Window:
        return window

    def layers(self, window: Window, read: Callable[[Window], np.ndarray]) -> dict[str, np.ndarray]:
        return self.heights.read_onto(self.grid[window], self.biomass)

    def evidence(self) -> np.ndarray:
        return self.heights.new_counts()

    def verify(self, evidence: Sequence[np.ndarray | None]) -> None:
        self.heights.verify(np.sum([counts for counts in evidence if counts is not None], axis=0))


def write_blocks(
    path: Path,
    container: GeoTiffContainer,
    whole: Window,
    compute: Callable[[Window], tuple[list[np.ndarray], np.ndarray | None]],
    block_shape: tuple[int, int],
    *,
    threads: int | None,
    cog: bool,
    scheduler: str | None,
    verify: Callable[[Sequence[np.ndarray | None]], None] | None = None,
) -> dict[str, Statistics]:
    """`compute` gives the layers of a window of `whole`, and evidence on which `verify` may refuse the map."""
    with block_executor(compute, scheduler) as where, write_map(path, container, cog=cog) as writer:

        def work(block: Window) -> np.ndarray | None:
            layers, found = where.work(Window(whole.row + block.row, whole.col + block.col, *block.shape))
            writer.write(block, layers)
            return found

        blocks = container.grid.window.split(*block_shape)
        evidence = list(run_blocks(work, blocks, label="Mapping", threads=where.threads or threads))
        if verify:
            verify(evidence)
    return {band.name: found for band, found in zip(container.bands, writer.statistics, strict=True)}


@dataclass(frozen=True)
class Mapper:
    imagery: Imagery
    variables: Sequence[Variable]
    source: MapSource | None = None
    outline: Outline | None = None

    @property
    def window(self) -> Window:
        return self.outline.window if self.outline else self.imagery.grid.window

    @property
    def outputs(self) -> list[Variable]:
        return [*self.variables, *([CLEAR_COUNT] if isinstance(self.imagery, Composite) else [])]

    @cached_property
    def bands(self) -> list[str]:
        """The source's bands first, in its order, then any others that a formula needs."""
        needed = [band for variable in self.variables if variable.name not in self._sourced for band in variable.bands]
        return list(dict.fromkeys([*(self.source.bands if self.source else ()), *needed]))

    def compute(self, window: Window) -> dict[str, np.ndarray]:
        """Every output on one window of the imagery's grid."""
        inside = self.outline.touches(window) if self.outline else None
        if inside is not None and not inside.any():
            return self._blank(window)
        held = self.source.reach(window) if self.source else window
        names = self._read_bands
        if isinstance(self.imagery, Composite):
            stack = self.imagery.read_counted(names, held)
        else:
            stack = self.imagery.read_window(names, held)
        core = window.view(stack, held)
        bands = dict(zip([*names, CLEAR_COUNT.name], core, strict=False))

        layers = {CLEAR_COUNT.name: core[-1]} if isinstance(self.imagery, Composite) else {}
        if self.source:
            # Every band of a map has the same footprint: heights under a cloud are left out too.
            missing = np.isnan(core[: len(names)]).all(axis=0)
            if missing.all():
                sourced = self._blank(window)
            else:
                image = stack[: len(self.source.bands)]
                sourced = self.source.layers(window, lambda part: part.view(image, held))
            for name in self._sourced & sourced.keys():
                layers[name] = sourced[name]
                np.copyto(layers[name], np.nan, where=missing)
        for variable in self.variables:
            if variable.name not in self._sourced:
                layers[variable.name] = variable.compute(bands)
        return layers if inside is None else {name: np.where(inside, layer, np.nan) for name, layer in layers.items()}

    def write(self, path: Path, *, cog: bool = False, scheduler: str | None = None) -> dict[str, Statistics]:
        self.imagery.require(self._read_bands, "the map")
        whole = self.window
        bands = [MapBand(variable.name, variable.unit, {"long_name": variable.title}) for variable in self.outputs]
        container = GeoTiffContainer(self.imagery.grid[whole], bands, self._tags())
        with reading(self._cache_bytes()), self.source.running() if self.source else nullcontext() as threads:
            verify = self.source.verify if self.source else None
            return write_blocks(
                path,
                container,
                whole,
                self._block,
                self.block_shape,
                threads=threads or self._threads(),
                cog=cog,
                scheduler=scheduler,
                verify=verify,
            )

    def _block(self, window: Window) -> tuple[list[np.ndarray], np.ndarray | None]:
        layers = self.compute(window)
        return [layers[variable.name] for variable in self.outputs], self.source.evidence() if self.source else None

    @cached_property
    def block_shape(self) -> tuple[int, int]:
        """Whole stored blocks of the imagery where they are not too large, so that none is decoded twice."""
        if self.source and self.source.block_shape:
            return self.source.block_shape
        file = scenes_of(self.imagery)[0].files_for(self._read_bands)[0]
        rows, cols = (min(round_up(side, TILE), _LONGEST_SIDE) for side in file.header.block_shape)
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
        """Return few enough threads to bound the temporary files of a deep composite, or None for the usual number."""
        if not (isinstance(self.imagery, Composite) and self._is_too_deep_to_cache):
            return None
        stack_bytes = 4 * self.imagery.depth * len(self._read_bands) * math.prod(self.block_shape)
        return min(usable_cores() + 1, max(_MAX_SPILLED_BYTES // stack_bytes, 2))

    def _cache_bytes(self) -> int:
        """Room for one row of the stored blocks of every file whose blocks straddle the map's."""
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

    @cached_property
    def _read_bands(self) -> list[str]:
        """With only measured heights to map, one band still says where the imagery is valid."""
        scene = scenes_of(self.imagery)[0]
        return self.bands or ["red" if scene.has("red") else scene.bands[0].name]

    def _blank(self, window: Window) -> dict[str, np.ndarray]:
        return {variable.name: np.full(window.shape, np.nan, np.float32) for variable in self.outputs}

    def _tags(self) -> dict[str, object]:
        scenes = scenes_of(self.imagery)
        return {
            "landgauge_version": __version__,
            "scenes": [
                {
                    "name": scene.path.name,
                    "sensor": scene.sensor,
                    "date": scene.date,
                    "bounds": scene.grid.bounds,
                    "typical_value": typical_value(scene, self.source.bands)
                    if self.source and self.source.bands
                    else None,
                    "scale_offset": {name: scene.calibration(name) for name in self.bands},
                }
                for scene in scenes
            ],
            "input_unit": self.imagery.unit,
            **({"acquisition_date": scenes[0].date} if len({s.date for s in scenes}) == 1 and scenes[0].date else {}),
            **{
                f"formula_{variable.name}": variable.title
                for variable in self.variables
                if variable.formula and variable.name not in VARIABLES
            },
            **(self.source.tags if self.source else {}),
        }
