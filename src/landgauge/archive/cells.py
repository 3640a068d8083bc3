"""The fixed grid of square cells in each UTM zone, and the paper's identifiers for them."""

import math
import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.raster.grid import LONLAT, Grid, Window, transform_points

_UID = re.compile(r"(?:EO1H)?(32[67]\d\d)[:_](-?\d+)[:_](-?\d+)")
_CORNERS = ((-1, -1), (1, -1), (1, 1), (-1, 1))
_FARTHEST_M = 1_500_000  # from a zone's central meridian; the scale is off by 3% there


class Cell(NamedTuple):
    """Its upper-left corner is (col, row) cell sides from the zone's origin, so rows grow northward."""

    epsg: int
    col: int
    row: int

    @property
    def uid(self) -> str:
        return f"{self.epsg}:{self.col}:{self.row}"

    @property
    def name(self) -> str:
        """The UID as it is written on disk; Windows forbids colons."""
        return self.uid.replace(":", "_")

    @classmethod
    def parse(cls, uid: str) -> Cell:
        if not (found := _UID.fullmatch(uid)):
            raise LandgaugeError(f"{uid!r} is not a cell's UID. Write it as EPSG:column:row, as in 32658:134:1931.")
        return cls(*map(int, found.groups()))


@dataclass(frozen=True)
class CellGrid:
    size: int = 128
    """Pixels along a cell's side."""
    resolution: float = 30.0

    @property
    def side_m(self) -> float:
        return self.size * self.resolution

    def grid(self, cell: Cell) -> Grid:
        transform = Affine(self.resolution, 0, cell.col * self.side_m, 0, -self.resolution, cell.row * self.side_m)
        return Grid(zone_crs(cell.epsg), transform, self.size, self.size)

    def covering(self, source: Grid, epsg: int, name: object) -> Grid:
        """The whole cells of a zone that a grid reaches, as one grid."""
        origin = self.grid(Cell(epsg, 0, 0))
        window = origin.window_of(source)
        if window is None or max(abs(x * self.resolution - 500_000) for x in window.bounds[::2]) > _FARTHEST_M:
            raise LandgaugeError(f"{name} is too wide for one UTM zone's grid. Cut it into tiles (gdal_retile).")
        return origin[window.snapped(self.size)]

    def footprint(self, source: Grid, epsg: int) -> tuple[float, float, float, float] | None:
        """Return the bounds of a grid in a zone, to the nearest pixel of the cells."""
        origin = self.grid(Cell(epsg, 0, 0))
        window = origin.window_of(source)
        return None if window is None else origin[window].bounds

    def within(self, covering: Grid, epsg: int) -> list[Cell]:
        """Row by row, from the north."""
        col, row = round(covering.transform.c / self.side_m), round(covering.transform.f / self.side_m)
        cols, rows = range(col, col + covering.width // self.size), range(row, row - covering.height // self.size, -1)
        return [Cell(epsg, col, row) for row in rows for col in cols]

    def window(self, cell: Cell) -> Window:
        """In pixels from the origin of its zone."""
        return Window(-cell.row * self.size, cell.col * self.size, self.size, self.size)

    def centres(self, epsgs: np.ndarray, cols: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Longitudes and latitudes, stacked."""
        centres = np.stack([cols + 0.5, rows - 0.5]) * self.side_m
        for epsg in np.unique(epsgs):
            here = epsgs == epsg
            centres[:, here] = transform_points(zone_crs(int(epsg)), LONLAT, *centres[:, here])
        return centres

    def footprints(self, epsgs: np.ndarray, cols: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Polygons in degrees through the centres of the corner pixels, so that neighbours do not touch."""
        reach = 0.5 - 0.5 / self.size
        corners = [self.centres(epsgs, cols + x * reach, rows + y * reach).T for x, y in _CORNERS]
        rings = np.stack(corners, axis=1)
        rings[..., 0] = np.unwrap(rings[..., 0], period=360)
        return shapely.polygons(rings)


@cache
def zone_crs(epsg: int) -> CRS:
    return CRS.from_epsg(epsg)


def zone_of(grid: Grid) -> int:
    """A grid's own UTM zone, as in the paper, however its CRS is spelled; or else the zone of its centre."""
    assert grid.crs is not None
    if (stated := grid.crs.to_dict()).get("proj") == "utm":
        return (32700 if stated.get("south") else 32600) + int(stated["zone"])
    (lon,), (lat,) = grid.lonlat([grid.width / 2], [grid.height / 2])
    if not math.isfinite(lon + lat):
        raise LandgaugeError(f"The grid at {grid.describe()} is nowhere on Earth. Assign its real CRS (gdal_edit).")
    return (32601 if lat >= 0 else 32701) + int((lon + 180) % 360 // 6)
