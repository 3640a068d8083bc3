"""The fixed grid of square cells in each UTM zone, the paper's identifiers for them, and where they lie."""

import math
import re
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.raster.earth_blocks import on_sphere
from landgauge.raster.grid import LONLAT, Grid, PixelWindow, transform_points

if TYPE_CHECKING:
    import pyarrow as pa
    from pyproj import Transformer

_UID = re.compile(r"(?:EO1H)?(32[67]\d\d)[:_](-?\d+)[:_](-?\d+)")
_CORNERS = ((-1, -1), (1, -1), (1, 1), (-1, 1))
_MAX_EASTING_M = 1_500_000  # from a zone's central meridian; the scale is off by 3% there
_RING = np.array([[0, 1, 1, 0], [0, 0, 1, 1]], float)
_EARTH_RADIUS_M = 6_371_000
_SCALE_ERROR = 1.02  # of UTM well outside its zone, and of a sphere
_MAX_PAIRS = 10_000_000
_USUAL_PAIRS = 30  # for each cell; the default buffer stays below this in any archive


class Cell(NamedTuple):
    """One cell of a zone. Its upper-left corner is (col, row) cell sides from the origin, so rows grow northward."""

    epsg: int
    col: int
    row: int

    @property
    def uid(self) -> str:
        """The paper's identifier, EPSG:column:row."""
        return f"{self.epsg}:{self.col}:{self.row}"

    @property
    def name(self) -> str:
        """The UID as it is written on disk; Windows forbids colons."""
        return self.uid.replace(":", "_")

    @classmethod
    def parse(cls, uid: str) -> Cell:
        """Read a UID or a name."""
        found = _UID.fullmatch(uid)
        if not found:
            raise LandgaugeError(f"{uid!r} is not a cell's UID. Write it as EPSG:column:row, as in 32658:134:1931.")
        return cls(*map(int, found.groups()))


@dataclass(frozen=True)
class CellGrid:
    """The size of the cells into which every zone is cut."""

    size: int = 128
    """Pixels along a cell's side."""
    resolution: float = 30.0

    @property
    def side_m(self) -> float:
        """The length of a cell's side."""
        return self.size * self.resolution

    def grid(self, cell: Cell) -> Grid:
        """Return the pixel grid of a cell."""
        transform = Affine(self.resolution, 0, cell.col * self.side_m, 0, -self.resolution, cell.row * self.side_m)
        return Grid(zone_crs(cell.epsg), transform, self.size, self.size)

    def covering(self, source: Grid, epsg: int, name: object) -> Grid:
        """Return the whole cells of a zone that a grid reaches, as one grid."""
        origin = self.grid(Cell(epsg, 0, 0))
        window = origin.window_of(source)
        if window is None or max(abs(x * self.resolution - 500_000) for x in window.bounds[::2]) > _MAX_EASTING_M:
            raise LandgaugeError(f"{name} is too wide for one UTM zone's grid. Cut it into tiles (gdal_retile).")
        return origin[window.snapped(self.size)]

    def footprint(self, source: Grid, epsg: int) -> tuple[float, float, float, float] | None:
        """Return the bounds of a grid in a zone, to the nearest pixel of the cells."""
        origin = self.grid(Cell(epsg, 0, 0))
        window = origin.window_of(source)
        return None if window is None else origin[window].bounds

    def within(self, covering: Grid, epsg: int) -> list[Cell]:
        """List the cells of a covering grid, row by row from the north."""
        west = round(covering.transform.c / self.side_m)
        north = round(covering.transform.f / self.side_m)
        cols = range(west, west + covering.width // self.size)
        rows = range(north, north - covering.height // self.size, -1)
        return [Cell(epsg, col, row) for row in rows for col in cols]

    def window(self, cell: Cell) -> PixelWindow:
        """Return a cell's place in pixels from the origin of its zone."""
        return PixelWindow(-cell.row * self.size, cell.col * self.size, self.size, self.size)

    def centres(self, epsgs: np.ndarray, cols: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the longitudes and the latitudes of cells' centres, as two rows."""
        centres = np.stack([cols + 0.5, rows - 0.5]) * self.side_m
        for epsg in np.unique(epsgs):
            here = epsgs == epsg
            centres[:, here] = transform_points(zone_crs(int(epsg)), LONLAT, *centres[:, here])
        return centres

    def footprints(self, epsgs: np.ndarray, cols: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return polygons in degrees through the corner pixels' centres, so that neighbours do not touch."""
        reach = 0.5 - 0.5 / self.size
        corners = [self.centres(epsgs, cols + x * reach, rows + y * reach).T for x, y in _CORNERS]
        rings = np.stack(corners, axis=1)
        rings[..., 0] = np.unwrap(rings[..., 0], period=360)
        return shapely.polygons(rings)


class Neighbours(NamedTuple):
    """Pairs of cells that lie close together, with the gap between their edges."""

    first: np.ndarray
    second: np.ndarray
    gap_m: np.ndarray
    same_zone: np.ndarray


@dataclass(frozen=True)
class CellGeometry:
    """Distinct cells in a fixed order, and where they lie: in another CRS, and beside one another across zones."""

    cells: CellGrid
    epsgs: np.ndarray
    cols: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, catalog: pa.Table, cells: CellGrid) -> tuple[CellGeometry, np.ndarray]:
        """Return a catalog's cells, and which of them each of its rows is."""
        epsgs, cols, rows = (catalog[name].to_numpy().astype(np.int64) for name in ("epsg", "col", "row"))
        # Row by row from the north, as label rasters are stored.
        lines = (epsgs - epsgs.min()) * (np.ptp(rows) + 1) + rows.max() - rows
        keys = lines * (np.ptp(cols) + 1) + cols - cols.min()
        _, firsts, owners = np.unique(keys, return_index=True, return_inverse=True)
        return cls(cells, epsgs[firsts], cols[firsts], rows[firsts]), owners

    def __len__(self) -> int:
        return len(self.epsgs)

    def __getitem__(self, index: int) -> Cell:
        return Cell(int(self.epsgs[index]), int(self.cols[index]), int(self.rows[index]))

    def points(self, across: np.ndarray, down: np.ndarray, crs: CRS | None, chosen: np.ndarray) -> np.ndarray:
        """Return x and y, as (2, cell, point), of places given as fractions of a cell. No `crs` means its own."""
        points = np.stack([self.cols[chosen, None] + across, self.rows[chosen, None] - down]) * self.cells.side_m
        if crs:
            for epsg in np.unique(self.epsgs[chosen]):
                here = self.epsgs[chosen] == epsg
                points[:, here] = _transformer(int(epsg), crs).transform(*points[:, here])
        points[~np.isfinite(points)] = np.nan
        if crs and crs.is_geographic:
            points[0] -= 360 * np.round((points[0] - points[0, :, :1]) / 360)
        return points

    def reached(self, shapes: shapely.STRtree, crs: CRS | None, *, inset: float = 1e-4) -> np.ndarray:
        """Return cells and the shapes that reach into them, as two rows. An inset near 0.5 asks for the centres."""
        across, down = inset + (1 - 2 * inset) * _RING
        corners = self.points(across, down, crs, np.arange(len(self))).transpose(1, 2, 0)
        placed = np.flatnonzero(np.isfinite(corners).all(axis=(1, 2)))
        turns = (0, -360, 360) if crs and crs.is_geographic else (0,)
        found = np.hstack([shapes.query(shapely.polygons(corners[placed] + (x, 0)), "intersects") for x in turns])
        return np.stack([placed[found[0]], found[1]])

    @cached_property
    def lonlat(self) -> np.ndarray:
        """The longitudes and the latitudes of the centres, as two rows."""
        return self.points(np.array([0.5]), np.array([0.5]), LONLAT, np.arange(len(self)))[..., 0]

    @cached_property
    def directions(self) -> np.ndarray:
        """Unit vectors from the Earth's centre, which know no zone border and no antimeridian."""
        return np.column_stack(list(on_sphere(self.lonlat)))

    def plane(self, chosen: np.ndarray) -> np.ndarray:
        """Return the positions of the chosen cells, in cells, on one flat map."""
        if np.ptp(self.epsgs[chosen]) == 0:
            return np.column_stack([self.cols[chosen], self.rows[chosen]])
        directions = self.directions[chosen]
        middle = directions[np.argmax(directions @ directions.mean(axis=0))]
        east = np.array([-middle[1], middle[0], 0]) / np.hypot(*middle[:2])
        flat = directions @ np.column_stack([east, np.cross(middle, east)])
        return np.round(flat * _EARTH_RADIUS_M / self.cells.side_m).astype(np.int64)

    def neighbours(self, buffer_m: float) -> Neighbours:
        """Find the pairs of cells that overlap or have less than this between their edges."""
        from scipy.spatial import KDTree

        side = self.cells.side_m
        reach = _SCALE_ERROR * (buffer_m + 2**0.5 * side) / _EARTH_RADIUS_M
        tree = KDTree(self.directions)
        pairs = (tree.count_neighbors(tree, reach) - len(self)) // 2
        if pairs > max(_MAX_PAIRS, _USUAL_PAIRS * len(self)):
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


@cache
def zone_crs(epsg: int) -> CRS:
    """Return the CRS of a UTM zone."""
    return CRS.from_epsg(epsg)


def zone_of(grid: Grid) -> int:
    """Return the code of a grid's own UTM zone, however its CRS is spelled, or else of the zone of its centre."""
    assert grid.crs is not None
    projection = grid.crs.to_dict()
    if projection.get("proj") == "utm":
        return (32700 if projection.get("south") else 32600) + int(projection["zone"])
    (lon,), (lat,) = grid.lonlat([grid.width / 2], [grid.height / 2])
    if not math.isfinite(lon + lat):
        raise LandgaugeError(f"The grid at {grid.describe()} is nowhere on Earth. Assign its real CRS (gdal_edit).")
    return (32601 if lat >= 0 else 32701) + int((lon + 180) % 360 // 6)


@lru_cache(maxsize=256)
def _transformer(epsg: int, crs: CRS) -> Transformer:
    from pyproj import Transformer

    return Transformer.from_crs(epsg, crs.to_wkt(version="WKT2_2019"), always_xy=True)
