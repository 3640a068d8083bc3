"""MERGED: rewrite this docstring.

The label pixel under the centre of each pixel of a cell, as `gdalwarp -r near -et 0` finds it.

Label rasters, as tiles in any CRS and pixel size. Only the windows under cells are read.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.raster.grid import Grid, Window
from landgauge.raster.resample import resample
from landgauge.raster.single_band import MeasurementRaster, SingleBand, notes_of_tiles
from landgauge.tasks.cell_geometry import CellGeometry
from landgauge.tasks.definition import Colour, Kind
from landgauge.tasks.labels import Label, count_codes, describe_files, probes, stamp_of
from landgauge.tasks.products import LabelProduct

_NODES = np.linspace(0, 1, 4)
_MAX_PIXELS_READ = 1 << 22
_WORST_ERROR = 1e-3  # of a cell's pixel
_NUDGE = 1e-6  # a centre exactly on an edge takes the pixel after it
_MAX_TILE_OVERLAP = 0.5


class Picks(NamedTuple):
    """Which pixels of a window of the source go to a part of the cell."""

    part: Window
    window: Window
    places: np.ndarray
    inside: np.ndarray | None


class Projection:
    """Pixel centres of cells in a label's CRS.

    Across one cell a projection is a cubic to well under a millimetre, so only 17 points are projected.
    """

    def __init__(self, ground: CellGeometry, crs: CRS, chosen: np.ndarray) -> None:
        self._ground, self._crs = ground, crs
        self._centres = (np.arange(ground.cells.size) + 0.5) / ground.cells.size
        self._weights = _cubic_weights(self._centres)
        points = ground.points(np.r_[np.tile(_NODES, 4), 0.5], np.r_[np.repeat(_NODES, 4), 0.5], crs, chosen)
        nodes = points[..., :16].reshape(2, -1, 4, 4)
        middle = _cubic_weights(np.array([0.5]))[0]
        pixel = np.hypot(*(nodes[..., 0, 3] - nodes[..., 0, 0])) / ground.cells.size
        smooth = np.hypot(*(nodes @ middle @ middle - points[..., 16])) < _WORST_ERROR * pixel
        self._nodes = dict(zip(chosen[smooth].tolist(), nodes.swapaxes(0, 1)[smooth], strict=True))

    def picks(self, cell: int, grid: Grid) -> list[Picks]:
        size = self._ground.cells.size
        if (nodes := self._nodes.get(cell)) is not None:
            cols, rows = self._weights @ _in_pixels(nodes, grid) @ self._weights.T
        else:  # the projection tears here
            across, down = np.tile(self._centres, size), np.repeat(self._centres, size)
            exact = self._ground.points(across, down, self._crs, np.array([cell])).reshape(2, size, size)
            cols, rows = np.nan_to_num(_in_pixels(exact, grid), nan=-1)
        if self._crs.is_geographic and not grid.transform.b and (cols.min() < 0 or cols.max() >= grid.width):
            cols %= 360 / abs(grid.transform.a)
        return _picks(np.floor(rows), np.floor(cols), grid, Window(0, 0, size, size))


def paint(codes: np.ndarray, fill: float, file: SingleBand, picks: list[Picks], fills: Collection[float]) -> None:
    """Put a file's labels wherever a cell still holds `fill`, so that one tile's fill never covers another's."""
    for part, window, places, inside in picks:
        values = file.read([file.band.index], window).ravel().take(places)
        target = part.view(codes, Window(0, 0, *codes.shape))
        usable = target == fill if inside is None else inside & (target == fill)
        for code in set(fills) - {fill}:
            usable &= values != code
        if values.dtype.kind == "f":
            usable &= np.abs(values) < 2**31
        if file.alpha:
            usable &= file.read([file.alpha.index], window).ravel().take(places) > 0
        if file.header.has_mask_band:
            with file.dataset() as source:
                usable &= source.read_masks(1, window=window.ranges).ravel().take(places) > 0
        if values.dtype.kind == "f" and (values[usable] % 1).any():
            raise LandgaugeError(
                f"{file} holds fractions, which are not class codes. Pass --kind regression, or if these are "
                "classes, resample them again by nearest neighbour."
            )
        np.copyto(target, values, where=usable, casting="unsafe")


def _cubic_weights(places: np.ndarray) -> np.ndarray:
    return np.vander(places, 4) @ np.linalg.inv(np.vander(_NODES, 4))


def _in_pixels(points: np.ndarray, grid: Grid) -> np.ndarray:
    step, (xs, ys) = ~grid.transform, points
    return np.stack([step.a * xs + step.b * ys + step.c, step.d * xs + step.e * ys + step.f]) + _NUDGE


def _picks(rows: np.ndarray, cols: np.ndarray, grid: Grid, part: Window) -> list[Picks]:
    inside = None
    top, bottom, left, right = rows.min(), rows.max(), cols.min(), cols.max()
    if top < 0 or left < 0 or bottom >= grid.height or right >= grid.width:
        inside = (rows >= 0) & (cols >= 0) & (rows < grid.height) & (cols < grid.width)
        if not inside.any():
            return []
        top, bottom, left, right = rows[inside].min(), rows[inside].max(), cols[inside].min(), cols[inside].max()
    window = Window(int(top), int(left), int(bottom - top) + 1, int(right - left) + 1)
    if window.area > _MAX_PIXELS_READ:
        quarters = part.split(-(-part.height // 2), -(-part.width // 2))
        return [
            found for each in quarters for found in _picks(each.view(rows, part), each.view(cols, part), grid, each)
        ]
    places = rows * window.width + cols - (top * window.width + left)
    return [Picks(part, window, (places if inside is None else np.where(inside, places, 0)).astype(np.intp), inside)]


class RasterLabels:
    dated_by_field = False

    def __init__(
        self, paths: Sequence[Path], ground: CellGeometry, kind: Kind | None, product: LabelProduct | None
    ) -> None:
        self.name = describe_files(paths)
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
            yield count_codes(values, self.fill)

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
