"""Areas on the WGS 84 ellipsoid, whatever the CRS."""

import math

import numpy as np
import shapely
from pyproj import Geod
from rasterio.crs import CRS

from landgauge.raster.grid import LONLAT, Grid, transform_points
from landgauge.vector.features import reproject, subdivided

_ELLIPSOID = Geod(ellps="WGS84")
_LATTICE_M = 3000  # a pixel's area is linear over this distance, to a part in ten million


def shape_areas_ha(shapes: np.ndarray, crs: CRS) -> np.ndarray:
    """Rings are turned and subdivided in their own CRS, since in degrees one may jump at the antimeridian."""
    outlines = reproject(subdivided(shapely.orient_polygons(shapes), crs), crs, LONLAT)
    return np.abs([0.0 if shape.is_empty else _ELLIPSOID.geometry_area_perimeter(shape)[0] for shape in outlines]) / 1e4


def pixel_areas_ha(grid: Grid) -> np.ndarray:
    """Each pixel's area: exact on a lattice, and interpolated between."""
    counts = [min(math.ceil(length * max(grid.pixel_size_m) / _LATTICE_M), length) + 1 for length in grid.shape]
    nodes = [np.linspace(0, length, count) for length, count in zip(grid.shape, counts, strict=True)]
    rows, cols = (axis.ravel() for axis in np.meshgrid(*nodes, indexing="ij"))
    reach = max(20 / min(grid.pixel_size_m), 0.5)  # differences over less ground lose digits
    across, down = np.array([[reach, -reach, 0, 0], [0, 0, reach, -reach]])[..., None]
    xs, ys = grid.coordinates((cols + across).ravel(), (rows + down).ravel())
    lons, lats = np.radians(transform_points(grid.crs, LONLAT, xs, ys)).reshape(2, 4, -1)
    lons = np.unwrap(lons, axis=0)
    square = np.abs((lons[0] - lons[1]) * (lats[2] - lats[3]) - (lons[2] - lons[3]) * (lats[0] - lats[1]))
    lat = lats.mean(axis=0)
    hectares = _ELLIPSOID.b**2 * np.cos(lat) / (1 - _ELLIPSOID.es * np.sin(lat) ** 2) ** 2 / 1e4
    lattice = (square / (2 * reach) ** 2 * hectares).reshape(counts)
    down, across = (
        np.maximum(1 - np.abs(np.arange(length)[:, None] + 0.5 - at) / at[1], 0)
        for length, at in zip(grid.shape, nodes, strict=True)
    )
    return (down @ lattice).astype(np.float32) @ across.T.astype(np.float32)
