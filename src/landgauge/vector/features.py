"""Features from any vector file that GDAL reads, and their move to another CRS."""

import warnings
import zipfile
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import numpy as np
import shapely
from pyproj import Transformer
from pyproj.exceptions import ProjError
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.raster.grid import Grid

SUFFIXES = (".shp", ".gpkg", ".geojson", ".kml", ".kmz", ".fgb", ".gml")
_LAYER_MARK = "|layername="  # as QGIS writes it
_LONGEST_EDGE_DEGREES, _LONGEST_EDGE_UNITS = 0.01, 1000.0
_MOST_ADDED_POINTS = 5_000_000
_FARTHEST_UNITS = 1e9  # several times round the Earth, even in feet


def split_layer(source: str) -> tuple[Path, str | None]:
    name, _, layer = source.partition(_LAYER_MARK)
    return Path(name), layer or None


@dataclass(frozen=True)
class Features:
    shapes: np.ndarray
    crs: CRS
    fields: dict[str, np.ndarray]


def read_features(
    source: str, *, with_fields: bool = True, areas_only: bool = False, most: int | None = None
) -> Features:
    """Flat shapes of any type, None where a feature has none. Reading stops after `most` of a layer."""
    from pyogrio import raw  # it loads a second GDAL, and pandas if there is one
    from pyogrio.errors import DataLayerError, DataSourceError

    path, layer = split_layer(source)
    if not path.exists():
        raise LandgaugeError(f"{path} does not exist. Check the path.")
    try:
        with warnings.catch_warnings(action="ignore"):
            name = _gdal_name(path)
            parts = [
                raw.read(name, layer=each, columns=None if with_fields else [], force_2d=True, max_features=most)
                for each in ([layer] if layer else _layers(name, path, areas_only))
            ]
    except (DataSourceError, DataLayerError, ValueError, zipfile.BadZipFile) as error:
        raise LandgaugeError(
            f"Cannot read {source} as a vector file ({str(error).split(';')[0].rstrip('.')}). "
            "Give a GeoPackage, Shapefile, GeoJSON or KML."
        ) from error
    parts = [part for part in parts if part[2] is not None and len(part[2])]
    if not parts:
        raise LandgaugeError(f"{source} holds no features. Give a layer that has some.")
    shapes = shapely.from_wkb(np.concatenate([part[2] for part in parts]), on_invalid="fix")
    tables = [dict(zip(part[0]["fields"], part[3], strict=True)) for part in parts]
    shared = [field for field in tables[0] if all(field in table for table in tables)]
    return Features(
        shapes,
        _crs(source, parts[0][0]["crs"], shapes),
        {field: np.concatenate([table[field] for table in tables]) for field in shared},
    )


def read_polygons(source: str, *, with_fields: bool = False) -> Features:
    """One valid shape for each feature, empty where it has no area."""
    features = read_features(source, with_fields=with_fields, areas_only=True)
    shapes = np.where(shapely.get_dimensions(features.shapes) == 2, features.shapes, shapely.Polygon())
    shapes = repaired(shapes)
    if not shapely.area(shapes).any():
        raise LandgaugeError(f"{source} holds no polygons. Give a layer of areas, not of points or lines.")
    return replace(features, shapes=shapes)


def repaired(shapes: np.ndarray) -> np.ndarray:
    """Valid polygons: crossed rings are untangled, overlapping parts joined, and stray lines dropped."""
    shapes = shapes.copy()
    invalid = ~shapely.is_valid(shapes)
    shapes[invalid] = shapely.make_valid(shapes[invalid], method="structure", keep_collapsed=False)
    return _only_areas(shapes)


def clipped(shapes: np.ndarray, bounds: tuple[float, float, float, float]) -> np.ndarray:
    """Return the part of each polygon that lies in a box. Only those that leave the box are cut, which is slow."""
    own = shapely.bounds(shapes)
    leaves = (own[:, :2] < bounds[:2]).any(axis=1) | (own[:, 2:] > bounds[2:]).any(axis=1)
    shapes = shapes.copy()
    shapes[leaves] = shapely.intersection(shapes[leaves], shapely.box(*bounds))
    return _only_areas(shapes)


def _only_areas(shapes: np.ndarray) -> np.ndarray:
    shapes = np.where(shapely.get_dimensions(shapes) == 2, shapes, shapely.Polygon())
    for position in np.flatnonzero(shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION):
        parts = shapely.get_parts(shapes[position])
        shapes[position] = shapely.union_all([shapely.Polygon(), *parts[shapely.get_dimensions(parts) == 2]])
    return shapes


def in_pixels(shapes: np.ndarray, crs: CRS | None, grid: Grid) -> np.ndarray:
    """Polygons with x as the column and y as the row of a grid. No `crs` means the grid's own."""
    moved = reproject(shapes, crs, grid.crs) if crs else shapes
    return repaired(shapely.transform(moved, lambda points: grid.pixels_of(points[:, 0], points[:, 1], grid.crs).T))


def reproject(shapes: np.ndarray, source: CRS, target: CRS | None) -> np.ndarray:
    """Long edges are subdivided first, since they bend. Shapes that `target` cannot express come back empty."""
    if target is None or source == target:
        return shapes
    dense = subdivided(shapes, source)
    points, owners = shapely.get_coordinates(dense, return_index=True)
    try:
        moved = move_points(source, target, *points.T).T
    except ProjError:
        moved = np.full_like(points, np.nan)
    lost = ~np.isfinite(moved).all(axis=1)
    result = shapely.set_coordinates(dense.copy(), np.where(lost[:, None], 0, moved))
    result[owners[lost]] = shapely.Polygon()
    return result


def subdivided(shapes: np.ndarray, crs: CRS) -> np.ndarray:
    """With edges of about a kilometre at most, or longer ones where that would take too many points."""
    step = _LONGEST_EDGE_DEGREES if crs.is_geographic else _LONGEST_EDGE_UNITS
    return shapely.segmentize(shapes, max(step, np.nansum(shapely.length(shapes)) / _MOST_ADDED_POINTS))


def move_points(source: CRS, target: CRS, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """x and y, stacked. pyproj fails point by point, where rasterio would fail for all because of one."""
    return np.array(_transformer(source.to_wkt(), target.to_wkt()).transform(xs.tolist(), ys.tolist()))


@lru_cache(maxsize=64)
def _transformer(source: str, target: str) -> Transformer:
    return Transformer.from_crs(source, target, always_xy=True)


def _gdal_name(path: Path) -> str:
    """pyogrio takes `!` and `;` for parts of a URL, unless the name is one of GDAL's virtual paths."""
    name = path.absolute().as_posix()
    if path.suffix.lower() == ".zip" and path.is_file():
        return f"/vsizip/{{{name}}}/{_inside_zip(path)}".removesuffix("/.")
    return f"/vsicached?file={quote(name)}" if "!" in name or ";" in path.name else name


def _inside_zip(path: Path) -> str:
    """GDAL looks only at the top of a zip, and people zip whole folders."""
    with zipfile.ZipFile(path) as archive:
        members = [member for member in map(PurePosixPath, archive.namelist()) if not member.name.startswith(".")]
    files = [member for member in members if member.suffix.lower() in SUFFIXES]
    places = {member.parent for member in files if member.suffix.lower() == ".shp"} or set(files)
    if len(places) > 1:
        raise LandgaugeError(f"{path} holds several vector files, or folders of them. Unpack it, and name one.")
    return str(places.pop()) if places else "."


def _layers(name: str, path: Path, areas_only: bool) -> list[str]:
    """The one layer to read, or all of a KML file's, which are only its folders."""
    from pyogrio import list_layers

    kinds = {layer: kind for layer, kind in list_layers(name) if kind}
    areas = [layer for layer, kind in kinds.items() if "Point" not in kind and "Line" not in kind]
    layers = areas if areas and areas_only else list(kinds)
    if len(layers) > 1 and path.suffix.lower() not in (".kml", ".kmz"):
        raise LandgaugeError(
            f"{path} has several layers: {', '.join(layers)}. Choose one, as in '{path}{_LAYER_MARK}{layers[0]}'."
        )
    return layers


def _crs(source: str, declared: str | None, shapes: np.ndarray) -> CRS:
    crs = CRS.from_user_input(declared) if declared else None
    if crs is None or not (crs.is_geographic or crs.is_projected) or "undefined" in crs.to_wkt()[:40].lower():
        raise LandgaugeError(f"{source} has no CRS. Restore its .prj file, or assign one (ogr2ogr -a_srs).")
    reach = np.abs(shapely.get_coordinates(shapes))
    if crs.is_geographic and (reach > (540, 90)).any():
        raise LandgaugeError(
            f"{source} is declared in degrees, but its coordinates are not. Assign its real CRS (ogr2ogr -a_srs)."
        )
    if (reach > _FARTHEST_UNITS).any():
        raise LandgaugeError(f"{source} has a coordinate of {np.nanmax(reach):g}, which is off the Earth. Correct it.")
    return crs
