"""Small rasters for tests, written and read back by rasterio."""

from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from affine import Affine

BGRN = ("blue", "green", "red", "nir")
UTM = "EPSG:32631"
SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real sample data is not beside the checkout")


def placed(size=10, x=500_000, y=5_000_000):
    return Affine(size, 0, x, 0, -size, y)


def write(path, values, *, crs=UTM, transform=None, names=None, scale=None, unit=None, tags=None, **profile):
    values = np.asarray(values)
    values = values[None] if values.ndim == 2 else values
    count, height, width = values.shape
    layout = {"count": count, "height": height, "width": width, "dtype": values.dtype, **profile}
    with rasterio.open(path, "w", **{"driver": "GTiff", **layout}, crs=crs, transform=transform or placed()) as target:
        target.write(values)
        target.update_tags(**(tags or {}))
        if names:
            target.descriptions = names
        if scale:
            target.scales = (scale,) * count
        if unit:
            target.units = (unit,) * count
    return path


def flat(*numbers, shape=(8, 8), dtype="uint16"):
    return np.stack([np.full(shape, number, dtype) for number in numbers])


def write_scene(path, values=None, *, shape=(8, 8), **options):
    """By default blue 0.05, green 0.08, red 0.1 and near-infrared 0.4 everywhere."""
    values = flat(500, 800, 1000, 4000, shape=shape) if values is None else values
    return write(path, values, **{"names": BGRN, "scale": 1e-4, "nodata": 0, **options})


def write_shapes(path, shapes, crs=UTM, fields=None, **options):
    columns = [np.array(column, object if isinstance(column[0], str) else None) for column in (fields or {}).values()]
    kinds = {shape.geom_type for shape in shapes} or {"Polygon"}
    kind = kinds.pop() if len(kinds) == 1 else "Unknown"
    encoded = np.array([shape.wkb for shape in shapes], object)
    options |= {"driver": "KML"} if path.suffix == ".kml" else {}
    pyogrio.raw.write(path, encoded, columns, list(fields or {}), crs=crs, geometry_type=kind, **options)
    return path


def square(col, row, width, height=None, size=10):
    """A box given in the pixels of `placed(size)`."""
    west, north = placed(size) @ (col, row)
    return shapely.box(west, north - size * (height or width), west + size * width, north)


def read(path):
    with rasterio.open(path) as source:
        return dict(zip(source.descriptions, source.read(), strict=True))


def read_band(path):
    with rasterio.open(path) as source:
        return source.read(1)
