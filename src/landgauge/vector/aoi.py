"""The area of interest: polygons from a vector file, or a bounding box."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from rasterio.crs import CRS

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.raster.grid import LONLAT, Grid, Window
from landgauge.vector.coverage import Rings
from landgauge.vector.features import clipped, in_pixels, read_polygons


@dataclass(frozen=True)
class AreaOfInterest:
    name: str
    shapes: np.ndarray
    crs: CRS | None
    """None for a box given in the scene's own coordinates."""
    notes: Sequence[str] = ()

    @classmethod
    def parse(cls, value: parsing.SomePath | Sequence[float], option: str = "--aoi") -> AreaOfInterest:
        """A file, or `west,south,east,north`: in degrees where the numbers can be, else in the scene's CRS."""
        if isinstance(value, os.PathLike) or (isinstance(value, str) and value.strip("0123456789+-.,; ")):
            found = read_polygons(str(value))
            return cls(str(value), found.shapes, found.crs, found.notes)
        box = parsing.numbers(value.replace(" ", ",") if isinstance(value, str) else value, option)
        in_degrees = len(box) == 4 and max(map(abs, box[::2])) <= 180 and max(map(abs, box[1::2])) <= 90
        if in_degrees and box[0] > box[2]:
            box[2] += 360  # across the antimeridian
        if len(box) != 4 or box[0] >= box[2] or box[1] >= box[3]:
            raise LandgaugeError(f"{option} is {value!r}. Give a vector file, or a box as west,south,east,north.")
        return cls(f"the box {value}", np.array([shapely.box(*box)]), LONLAT if in_degrees else None)

    def on(self, grid: Grid) -> Outline | None:
        """The area in the pixels of a grid; None if it misses the grid."""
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
    window: Window
    rings: Rings

    def touches(self, window: Window) -> np.ndarray:
        """Pixels that lie at least partly inside, so that a parcel's total can use its edge pixels."""
        return self.rings.rasterise(window, all_touched=True)
