"""A simulated landscape saved as a user's files would be."""

import json
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from rasterio import features, warp
from rasterio.io import MemoryFile

from landgauge.outputs import atomic
from landgauge.simulation.landscape import Landscape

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
    with atomic(path) as scratch:
        scratch.write_text(json.dumps({"type": "FeatureCollection", "features": shapes}))


def _transform(first_column: int = 0) -> Affine:
    return Affine(1, 0, _CORNER[0] + first_column, 0, -1, _CORNER[1])


def _save(path: Path, layers: np.ndarray, first_column: int = 0, **properties: object) -> None:
    count, height, width = layers.shape
    layout = {
        "count": count,
        "height": height,
        "width": width,
        "dtype": layers.dtype,
        "tiled": True,
        "compress": "deflate",
    }
    # Built in memory, since GDAL only logs a full disk when it closes a file.
    with MemoryFile() as memory, atomic(path) as scratch:
        with memory.open(driver="GTiff", crs=_CRS, transform=_transform(first_column), **layout) as target:
            target.write(layers)
            target.update_tags(source="simulated by landgauge")
            for name, value in properties.items():
                setattr(target, name, value)
        scratch.write_bytes(memory.read())
