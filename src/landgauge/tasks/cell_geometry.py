"""Where an archive's cells lie: in another CRS, and beside one another across UTM zones."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
from pyproj import Transformer
from rasterio.crs import CRS
from scipy.spatial import KDTree

from landgauge.archive.cells import Cell, CellGrid, zone_crs
from landgauge.errors import LandgaugeError
from landgauge.raster.earth_blocks import on_sphere
from landgauge.raster.grid import LONLAT

_RING = np.array([[0, 1, 1, 0], [0, 0, 1, 1]], float)
_EARTH_RADIUS_M = 6_371_000
_SCALE_ERROR = 1.02  # of UTM well outside its zone, and of a sphere
_MAX_PAIRS = 10_000_000
_USUAL_PAIRS = 30  # for each cell; the default buffer stays below this in any archive


class Neighbours(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    gap_m: np.ndarray
    same_zone: np.ndarray


@dataclass(frozen=True)
class CellGeometry:
    """Distinct cells, in a fixed order."""

    cells: CellGrid
    epsgs: np.ndarray
    cols: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, catalog: pa.Table, cells: CellGrid) -> tuple[CellGeometry, np.ndarray]:
        """A catalog's cells, and which of them each of its rows is."""
        epsgs, cols, rows = (catalog[name].to_numpy().astype(np.int64) for name in ("epsg", "col", "row"))
        # Row by row from the north, as label rasters are stored.
        keys = ((epsgs - epsgs.min()) * (np.ptp(rows) + 1) + rows.max() - rows) * (np.ptp(cols) + 1) + cols - cols.min()
        _, firsts, owners = np.unique(keys, return_index=True, return_inverse=True)
        return cls(cells, epsgs[firsts], cols[firsts], rows[firsts]), owners

    def __len__(self) -> int:
        return len(self.epsgs)

    def __getitem__(self, index: int) -> Cell:
        return Cell(int(self.epsgs[index]), int(self.cols[index]), int(self.rows[index]))

    def points(self, across: np.ndarray, down: np.ndarray, crs: CRS | None, chosen: np.ndarray) -> np.ndarray:
        """x and y, as (2, cell, point), of places given as shares of a cell. No `crs` means each cell's own."""
        points = np.stack([self.cols[chosen, None] + across, self.rows[chosen, None] - down]) * self.cells.side_m
        for epsg in np.unique(self.epsgs[chosen]) if crs else ():
            here = self.epsgs[chosen] == epsg
            points[:, here] = transformer(int(epsg), crs).transform(*points[:, here])
        points[~np.isfinite(points)] = np.nan
        if crs and crs.is_geographic:
            points[0] -= 360 * np.round((points[0] - points[0, :, :1]) / 360)
        return points

    def reached(self, shapes: shapely.STRtree, crs: CRS | None, *, inset: float = 1e-4) -> np.ndarray:
        """Cells and the shapes that reach into them, as two rows. An inset near 0.5 asks for the centres."""
        across, down = inset + (1 - 2 * inset) * _RING
        corners = self.points(across, down, crs, np.arange(len(self))).transpose(1, 2, 0)
        placed = np.flatnonzero(np.isfinite(corners).all(axis=(1, 2)))
        turns = (0, -360, 360) if crs and crs.is_geographic else (0,)
        found = np.hstack([shapes.query(shapely.polygons(corners[placed] + (x, 0)), "intersects") for x in turns])
        return np.stack([placed[found[0]], found[1]])

    @cached_property
    def lonlat(self) -> np.ndarray:
        return self.points(np.array([0.5]), np.array([0.5]), LONLAT, np.arange(len(self)))[..., 0]

    @cached_property
    def directions(self) -> np.ndarray:
        """Unit vectors from the Earth's centre, which know no zone border and no antimeridian."""
        return np.column_stack(list(on_sphere(self.lonlat)))

    def plane(self, chosen: np.ndarray) -> np.ndarray:
        """Positions, in cells, on one flat map."""
        if np.ptp(self.epsgs[chosen]) == 0:
            return np.column_stack([self.cols[chosen], self.rows[chosen]])
        directions = self.directions[chosen]
        middle = directions[np.argmax(directions @ directions.mean(axis=0))]
        east = np.array([-middle[1], middle[0], 0]) / np.hypot(*middle[:2])
        flat = directions @ np.column_stack([east, np.cross(middle, east)])
        return np.round(flat * _EARTH_RADIUS_M / self.cells.side_m).astype(np.int64)

    def neighbours(self, buffer_m: float) -> Neighbours:
        """Pairs of cells that overlap or have less than this between their edges."""
        side = self.cells.side_m
        reach = _SCALE_ERROR * (buffer_m + 2**0.5 * side) / _EARTH_RADIUS_M
        tree = KDTree(self.directions)
        if (tree.count_neighbors(tree, reach) - len(self)) // 2 > max(_MAX_PAIRS, _USUAL_PAIRS * len(self)):
            raise LandgaugeError(
                f"A buffer of {buffer_m:g} m joins over {_MAX_PAIRS:,} pairs of cells. Lower --buffer, or ingest "
                "with a larger --size."
            )
        first, second = tree.query_pairs(reach, output_type="ndarray").T
        steps = [np.maximum(np.abs(axis[first] - axis[second]) - 1, 0) for axis in (self.cols, self.rows)]
        gaps = np.hypot(*steps) * side
        same_zone = self.epsgs[first] == self.epsgs[second]
        for epsg in np.unique(self.epsgs[first[~same_zone]]):
            here = ~same_zone & (self.epsgs[first] == epsg)
            outlines = [self._outlines(cells[here], zone_crs(int(epsg))) for cells in (first, second)]
            gaps[here] = shapely.distance(*outlines) / _SCALE_ERROR
        near = gaps < np.where(same_zone, buffer_m, max(buffer_m, 1))
        return Neighbours(first[near], second[near], gaps[near], same_zone[near])

    def _outlines(self, chosen: np.ndarray, crs: CRS) -> np.ndarray:
        distinct, owners = np.unique(chosen, return_inverse=True)
        return shapely.polygons(self.points(_RING[0], _RING[1], crs, distinct).transpose(1, 2, 0))[owners]


def swath_members(catalog: pa.Table) -> np.ndarray:
    """Catalog rows and the numbers of their swaths, as two rows. A swath is one scene name on one date."""
    scenes = catalog["scenes"].combine_chunks()
    rows = pc.list_parent_indices(scenes).to_numpy()
    names = pc.list_flatten(scenes).dictionary_encode().indices.to_numpy().astype(np.int64)
    days = catalog["date"].to_numpy().astype(np.int64)[rows]
    return np.stack([rows, np.unique(names * 1_000_000 + days, return_inverse=True)[1]])


@lru_cache(maxsize=256)
def transformer(epsg: int, crs: CRS) -> Transformer:
    return Transformer.from_crs(epsg, crs.to_wkt(version="WKT2_2019"), always_xy=True)
