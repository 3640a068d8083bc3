"""Polygons from any vector file that GDAL reads, and their move to another CRS."""

import warnings
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.raster.grid import transform_points

_LAYER_MARK = "|layername="  # as QGIS writes it
_LONGEST_EDGE_DEGREES, _LONGEST_EDGE_UNITS = 0.01, 1000.0


def split_layer(source: str) -> tuple[Path, str | None]:
    name, _, layer = source.partition(_LAYER_MARK)
    return Path(name), layer or None


def read_polygons(source: str) -> tuple[np.ndarray, CRS]:
    """One valid, flat shape for each feature, empty where it has no area."""
    path, layer = split_layer(source)
    if not path.exists():
        raise LandgaugeError(f"{path} does not exist. Check the path.")
    try:
        with warnings.catch_warnings(action="ignore"):
            meta, _, encoded, _ = pyogrio.raw.read(path, layer=layer or _only_layer(path), columns=[], force_2d=True)
    except (DataSourceError, DataLayerError, ValueError) as error:
        raise LandgaugeError(
            f"Cannot read {source} as a vector file ({str(error).split(';')[0].rstrip('.')}). "
            "Give a GeoPackage, Shapefile, GeoJSON or KML."
        ) from error
    shapes = shapely.from_wkb([] if encoded is None else encoded, on_invalid="fix")
    shapes = np.where(shapely.get_dimensions(shapes) == 2, shapes, shapely.Polygon())
    shapes = shapely.make_valid(shapes, method="structure", keep_collapsed=False)
    if not shapely.area(shapes).any():
        raise LandgaugeError(f"{source} holds no polygons. Give a layer of areas, not of points or lines.")
    if not meta["crs"]:
        raise LandgaugeError(f"{source} has no CRS. Restore its .prj file, or assign one (ogr2ogr -a_srs).")
    crs = CRS.from_user_input(meta["crs"])
    if crs.is_geographic and np.abs(shapely.total_bounds(shapes)[1::2]).max() > 90:
        raise LandgaugeError(
            f"{source} is declared in degrees, but its coordinates are not. Assign its real CRS (ogr2ogr -a_srs)."
        )
    return shapes, crs


def reproject(shapes: np.ndarray, source: CRS, target: CRS | None) -> np.ndarray:
    """Long edges are subdivided first, since they bend. Shapes that `target` cannot express come back empty."""
    if source == target:
        return shapes
    dense = shapely.segmentize(shapes, _LONGEST_EDGE_DEGREES if source.is_geographic else _LONGEST_EDGE_UNITS)
    points, owners = shapely.get_coordinates(dense, return_index=True)
    moved = np.column_stack(transform_points(source, target, *points.T))
    lost = ~np.isfinite(moved).all(axis=1)
    result = shapely.set_coordinates(dense.copy(), np.where(lost[:, None], 0, moved))
    result[owners[lost]] = shapely.Polygon()
    return result


def _only_layer(path: Path) -> str | None:
    layers = [name for name, kind in pyogrio.list_layers(path) if kind and "Point" not in kind and "Line" not in kind]
    if len(layers) > 1:
        raise LandgaugeError(
            f"{path} has several layers: {', '.join(layers)}. Choose one, as in '{path}{_LAYER_MARK}{layers[0]}'."
        )
    return layers[0] if layers else None
