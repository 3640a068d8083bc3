"""The area of interest: polygons from a vector file, or a bounding box."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from rasterio.crs import CRS

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.raster.grid import LONLAT, Grid, PixelWindow
from landgauge.vector.coverage import Rings
from landgauge.vector.features import clipped, in_pixels, read_polygons


@dataclass(frozen=True)
class AreaOfInterest:
    """An area that the user chose, in the CRS in which they gave it."""

    name: str
    shapes: np.ndarray
    crs: CRS | None
    """None for a box given in the scene's own coordinates."""
    notes: Sequence[str] = ()

    @classmethod
    def parse(cls, value: parsing.SomePath | Sequence[float], option: str = "--aoi") -> AreaOfInterest:
        """Read a file, or `west,south,east,north`: in degrees where the numbers can be, else in the scene's CRS."""
        is_name = isinstance(value, str) and value.strip("0123456789+-.,; ") != ""
        if is_name or isinstance(value, os.PathLike):
            found = read_polygons(str(value))
            return cls(str(value), found.shapes, found.crs, found.notes)
        box = parsing.numbers(value.replace(" ", ",") if isinstance(value, str) else value, option)
        problem = f"{option} is {value!r}. Give a vector file, or a box as west,south,east,north."
        if len(box) != 4:
            raise LandgaugeError(problem)
        west, south, east, north = box
        in_degrees = max(abs(west), abs(east)) <= 180 and max(abs(south), abs(north)) <= 90
        if in_degrees and west > east:
            east += 360  # across the antimeridian
        if west >= east or south >= north:
            raise LandgaugeError(problem)
        return cls(
            f"the box {value}", np.array([shapely.box(west, south, east, north)]), LONLAT if in_degrees else None
        )

    def on(self, grid: Grid) -> Outline | None:
        """Return the area in the pixels of a grid, or None if it misses the grid."""
        shapes = in_pixels(self.shapes, self.crs, grid)
        shapes = clipped(shapes, grid.window.bounds)
        shapes = shapes[shapely.area(shapes) > 1e-6]
        if not len(shapes):
            return None
        left, top, right, bottom = shapely.total_bounds(shapes)
        xs, ys = grid.coordinates([left, right], [top, bottom])
        window = grid.window_around(xs, ys, grid.crs)
        assert window is not None
        return Outline(window, Rings(shapes))


@dataclass(frozen=True)
class Outline:
    """An area of interest on a grid, and the window that holds it."""

    window: PixelWindow
    rings: Rings

    def touches(self, window: PixelWindow) -> np.ndarray:
        """Return the pixels that lie at least partly inside, so that a parcel's total can use its edge pixels."""
        return self.rings.rasterise(window, all_touched=True)
