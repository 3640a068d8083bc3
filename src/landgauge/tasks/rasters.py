"""Label rasters, as tiles in any CRS and pixel size. Only the windows under cells are read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import shapely

from landgauge.raster.grid import Grid
from landgauge.raster.resample import resample
from landgauge.raster.single_band import MeasurementRaster, notes_of_tiles
from landgauge.tasks.align import Picks, Projection, paint
from landgauge.tasks.description import Colour, Kind
from landgauge.tasks.ground import Ground
from landgauge.tasks.products import Product
from landgauge.tasks.sources import Label, counted, named, probes
from landgauge.tasks.stamps import stamp_of

_MAX_TILE_OVERLAP = 0.5


class RasterLabels:
    dated_by_field = False

    def __init__(self, paths: Sequence[Path], ground: Ground, kind: Kind | None, product: Product | None) -> None:
        self.name = named(paths)
        self.names: Mapping[int, str] = {}
        self._ground = ground
        has_other_bands = bool(product and product.has_other_bands)
        self._files = [MeasurementRaster(path.as_posix(), "labels", first_of_many=has_other_bands) for path in paths]
        self._fills = product.fill if product else ()
        bands = [file.band for file in self._files]
        # Exports of forest loss declare 0 as nodata, though it means no loss.
        meant = {code for codes in product.classes.values() for code in codes} if product else set()
        self._nodata = [[] if band.nodata is None or band.nodata in meant else [band.nodata] for band in bands]
        self.nodata = next((band.nodata for band in bands if band.nodata is not None), None)
        self.stamps = [
            stamp_of(path, product, file.header.tags, [band.description], is_change=kind == "change")
            for path, file, band in zip(paths, self._files, bands, strict=True)
        ]
        self._locate()
        self.colours = self._palette()
        self._dtype = np.result_type(*(band.dtype for band in bands))
        self.kind: Kind = kind or ("regression" if self._holds_measurements() else "segmentation")
        self.fill = np.nan if self.kind == "regression" else self._choose_fill()
        self.unit = (self._files[0].declared_unit() or None) if self.kind == "regression" else None

    @property
    def notes(self) -> list[str]:
        """The fill among classes is reported with the classes, once all their codes are known."""
        if self.kind != "regression":
            return []
        return notes_of_tiles(file for file, cells in zip(self._files, self.reach, strict=True) if len(cells))

    def share_ground(self, first: int, second: int) -> bool:
        one, other = self._files[first].grid, self._files[second].grid
        for grid, shared in ((one, one.overlap(other)), (other, other.overlap(one))):
            if shared and shared.area > _MAX_TILE_OVERLAP * grid.window.area:
                return True
        return False

    def read(self, cell: int, layers: Sequence[Sequence[int]]) -> Iterator[Label]:
        shape = (self._ground.cells.size,) * 2
        picks: dict[int, list[Picks]] = {}  # the years of a product share one grid
        for parts in layers:
            values = np.full(shape, self.fill, np.float32 if self.kind == "regression" else self._dtype)
            for part in parts:
                file, first = self._files[part], self._first_on_grid[part]
                if self.kind == "regression":
                    np.copyto(values, self._numbers(file, cell), where=np.isnan(values))
                    continue
                if first not in picks:
                    picks[first] = self._projections[first].picks(cell, file.grid)
                paint(values, self.fill, file, picks[first], [*self._fills, *self._nodata[part]])
            yield counted(values, self.fill)

    def extent(self) -> str:
        return self._files[0].grid.describe()

    def _locate(self) -> None:
        firsts: dict[Grid, int] = {}
        self._first_on_grid = [firsts.setdefault(file.grid, part) for part, file in enumerate(self._files)]
        self._projections, reach = {}, {}
        for crs in {grid.crs for grid in firsts}:
            grids = [grid for grid in firsts if grid.crs == crs]
            cells, hit = self._ground.reached(shapely.STRtree([shapely.Polygon(g.outline().T) for g in grids]), crs)
            projection = Projection(self._ground, crs, np.unique(cells))
            for place, grid in enumerate(grids):
                reach[firsts[grid]], self._projections[firsts[grid]] = np.unique(cells[hit == place]), projection
        self.reach = [reach[first] for first in self._first_on_grid]

    def _choose_fill(self) -> int:
        """The labels keep their type where it has a code to spare for fill."""
        if self._dtype.kind == "f":
            self._dtype = np.dtype(np.int32)
        limits = np.iinfo(self._dtype)
        for code in (*set(self._nodata[0]).intersection(*self._nodata), *self._fills):
            if limits.min <= code <= limits.max and code == int(code):
                return int(code)
        self._dtype = np.dtype(np.int64) if self._dtype.itemsize > 4 else np.promote_types(self._dtype, np.int16)
        return int(np.iinfo(self._dtype).min)

    def _holds_measurements(self) -> bool:
        """Whole numbers do too, where their band has a scale."""
        if any(file.band.scale != 1 for file in self._files):
            return True
        return self._dtype.kind == "f" and any(
            (self._files[part].read_declared(picks.window) % 1 > 0).any()
            for part, cell in probes(self.reach)
            for picks in self._projections[self._first_on_grid[part]].picks(cell, self._files[part].grid)
        )

    def _numbers(self, file: MeasurementRaster, cell: int) -> np.ndarray:
        return resample(file.read_scaled, 1, file.grid, self._ground.cells.grid(self._ground[cell]))[0]

    def _palette(self) -> Mapping[int, Colour]:
        with self._files[0].dataset() as source, suppress(ValueError):
            return {code: colour[:3] for code, colour in source.colormap(self._files[0].band.index).items()}
        return {}
