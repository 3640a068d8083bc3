"""Quality layers that vendors draw as GML polygons."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from rasterio.crs import CRS

from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Grid, transform_points
from landgauge.sensors.folders import File
from landgauge.sensors.metadata import Metadata, claiming, read_metadata

_Polygon = tuple[np.ndarray, ...]
"""Rings of (point, x and y), the outer one first."""


@dataclass(frozen=True, eq=False)
class Outlines:
    """One state inside the polygons and another outside them."""

    polygons: tuple[_Polygon, ...]
    bounds: np.ndarray
    inside: int
    outside: int
    files: Sequence[RasterFile] = ()

    def states(self, grid: Grid) -> np.ndarray:
        from rasterio.features import rasterize

        west, south, east, north = grid.bounds
        near = (self.bounds[:, :2] <= (east, north)).all(axis=1) & (self.bounds[:, 2:] >= (west, south)).all(axis=1)
        states = np.full(grid.shape, self.outside, np.uint8)
        if shapes := [
            ({"type": "Polygon", "coordinates": [ring.tolist() for ring in self.polygons[index]]}, self.inside)
            for index in np.flatnonzero(near)
        ]:
            rasterize(shapes, out=states, transform=grid.transform)
        return states


def read_outlines(file: File, grid: Grid, *, inside: int, outside: int) -> list[Outlines]:
    """The mask's layer, in the CRS of `grid`; none if the mask is empty."""
    mask = read_metadata(file, "a GML mask", "Mask")
    if not (polygons := mask.all("Polygon")):
        return []
    system = next((name for element in mask.element.iter() if (name := element.get("srsName"))), "")
    # The EPSG code ends a URN, but SPOT writes it first: "32749 WGS84/UTM 49S (S. hemisphere - 108E to 114E)".
    if not (code := re.match(r"\s*(\d{4,5})(?!\S)", system) or re.search(r"[:#/](\d{4,5})$", system)):
        raise mask.invalid(f"its coordinates are in {system or 'no stated system'}, not on a map")
    with claiming(file, mask.kind):
        crs = CRS.from_epsg(int(code[1]))
        shapes = tuple(tuple(_ring(ring, crs, grid) for ring in polygon.all("posList")) for polygon in polygons)
        bounds = np.array([[*rings[0].min(axis=0), *rings[0].max(axis=0)] for rings in shapes])
    return [Outlines(shapes, bounds, inside, outside)]


def _ring(positions: Metadata, crs: CRS, grid: Grid) -> np.ndarray:
    numbers = np.array((positions.element.text or "").split(), float)
    xs, ys = numbers.reshape(-1, int(positions.element.get("srsDimension", 2))).T[:2]
    if len(xs) < 4:
        raise ValueError("a ring has fewer than four points")
    if crs.is_geographic:
        # GML writers disagree on which comes first, so take the order that lies nearer to the scene.
        (lon,), (lat,) = grid.lonlat([grid.width / 2], [grid.height / 2])
        if np.hypot(ys[0] - lon, xs[0] - lat) < np.hypot(xs[0] - lon, ys[0] - lat):
            xs, ys = ys, xs
    return np.column_stack(transform_points(crs, grid.crs, xs, ys))
