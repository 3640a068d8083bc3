"""A simulated landscape saved as a user's files would be."""

import json
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from rasterio import features, warp
from rasterio.crs import CRS

from landgauge.outputs import write_whole
from landgauge.raster.encoding import geotiff_bytes
from landgauge.raster.grid import Grid
from landgauge.simulation.landscape import Landscape

SIMULATED = {"source": "simulated by landgauge"}
_SCALE = 0.0001
_CRS = "EPSG:32632"
_CORNER = (500_000, 5_200_000)


def save_image(landscape: Landscape, path: Path) -> None:
    numbers = np.where(landscape.cloud, 0, np.maximum(np.round(landscape.reflectance / _SCALE), 1)).astype(np.uint16)
    _save(path, numbers, nodata=0, descriptions=("blue", "green", "red", "nir"), scales=(_SCALE,) * 4)


def save_heights(landscape: Landscape, path: Path, columns: slice = slice(None)) -> None:
    """Only `columns` get heights, as when LiDAR covers part of a scene."""
    _save(path, landscape.height_m[None, :, columns], columns.start or 0, descriptions=("height",), units=("m",))


def save_parcels(landscape: Landscape, path: Path, count: int) -> None:
    """The largest wooded parcels, as GeoJSON."""
    wooded = np.bincount(landscape.parcels.ravel(), landscape.height_m.ravel() > 0)
    shapes = []
    for number, parcel in enumerate(np.argsort(-wooded)[:count], 1):
        inside = landscape.parcels == parcel
        pieces = features.shapes(inside.astype(np.uint8), inside, transform=_transform())
        outline = shapely.union_all([shapely.geometry.shape(piece) for piece, _ in pieces]).simplify(1.5)
        geometry = warp.transform_geom(_CRS, "EPSG:4326", shapely.geometry.mapping(outline))
        shapes.append({"type": "Feature", "properties": {"name": f"Stand {number}"}, "geometry": geometry})
    write_whole(path, json.dumps({"type": "FeatureCollection", "features": shapes}).encode())


def _transform(first_column: int = 0) -> Affine:
    return Affine(1, 0, _CORNER[0] + first_column, 0, -1, _CORNER[1])


def _save(path: Path, layers: np.ndarray, first_column: int = 0, **properties: object) -> None:
    _, height, width = layers.shape
    grid = Grid(CRS.from_string(_CRS), _transform(first_column), height=height, width=width)
    write_whole(path, geotiff_bytes(layers, grid, {"tiled": True, "compress": "deflate"}, SIMULATED, **properties))
