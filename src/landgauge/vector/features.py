"""The features of a vector file: reading them through GDAL or from GeoParquet, repairing them, and reprojecting them.

`read_features` and `read_polygons` serve zones, plots, masks, areas of interest and labels alike.
"""

import json
import zipfile
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import shapely
from pyproj import Transformer
from pyproj.exceptions import ProjError
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.host import ignoring_warnings
from landgauge.inputs import FileOrMember, decode, located, split_layer
from landgauge.raster.grid import Grid

PARQUET_SUFFIXES = (".parquet", ".geoparquet")
MAX_EXACT_FLOAT = 2**53
"""Beyond this, a floating-point number no longer holds every whole number."""
MAX_CLOSING_GAP = 0.01
"""A line is closed if its ends lie no further apart than this fraction of its length, as a drawn or walked one's do."""
MAX_BOUNDARY_GAP = 0.35
"""Up to this, an open line is likely to be a boundary. A square that lacks its last side has a gap of a third."""
_MAX_EDGE_DEGREES = 0.01
_MAX_EDGE_UNITS = 1000.0
_MAX_ADDED_POINTS = 5_000_000
_MAX_COORDINATE = 1e9  # several times round the Earth, even in feet


@dataclass(frozen=True)
class Features:
    """The shapes of a vector file, with their CRS and their attributes."""

    shapes: np.ndarray
    crs: CRS
    fields: dict[str, np.ndarray]
    key: dict[str, np.ndarray] = field(default_factory=dict)
    """The primary key by its name, if the file stores one. It identifies features, and says nothing about them."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class VectorLayer:
    """One layer of a vector file, as the file stores it."""

    shapes: np.ndarray | None
    """None for a table with no geometry."""
    crs: str | None
    fields: dict[str, np.ndarray]
    """Long whole numbers of which some are missing are Python integers and None, so that they keep every digit."""
    key: dict[str, np.ndarray] = field(default_factory=dict)
    """The primary key by its name, if the file stores one."""
    notes: list[str] = field(default_factory=list)


def read_features(
    source: str, *, with_fields: bool = True, areas_only: bool = False, limit: int | None = None
) -> Features:
    """Read flat shapes of any type, None where a feature has none. A closed line becomes the polygon that it bounds.

    Reading stops after `limit` features of a layer.
    """
    with located(source) as (file, name):
        layers = _read_layers(source, file, name, with_fields=with_fields, areas_only=areas_only, limit=limit)
    layers = [layer for layer in layers if layer.shapes is not None and len(layer.shapes)]
    if not layers:
        raise LandgaugeError(f"{source} holds no features with a geometry. Give a layer that has some.")
    shapes = np.concatenate([layer.shapes for layer in layers if layer.shapes is not None])
    crs = require_crs(source, layers[0].crs, shapes)
    notes = [note for layer in layers for note in layer.notes]
    closed = 0
    for position in np.flatnonzero(shapely.get_dimensions(shapes) == 1):
        area = _enclosed(shapes[position])
        if area:
            shapes[position] = area
            closed += 1
    if closed:
        notes.append(f"Closed lines in {source} were read as polygons ({closed:,} of {len(shapes):,} features).")
    shared = [name for name in layers[0].fields if all(name in layer.fields for layer in layers)]
    fields = {name: np.concatenate([layer.fields[name] for layer in layers]) for name in shared}
    return Features(shapes, crs, fields, layers[0].key if len(layers) == 1 else {}, notes)


def read_polygons(source: str, *, with_fields: bool = False) -> Features:
    """Read one valid shape for each feature, empty where it has no area."""
    features = read_features(source, with_fields=with_fields, areas_only=True)
    dimensions = shapely.get_dimensions(features.shapes)
    for position in np.flatnonzero(dimensions == 1):
        if any(MAX_CLOSING_GAP < _gap(line) <= MAX_BOUNDARY_GAP for line in _lines(features.shapes[position])):
            x, y = shapely.get_coordinates(features.shapes[position])[0]
            raise LandgaugeError(
                f"{source}: feature {position + 1}, which starts at {x:.9g}, {y:.9g}, is a line that does not close. "
                "Join its ends if it is a boundary, or else remove it."
            )
    shapes = repaired(features.shapes)
    kinds = {0: "points", 1: "open lines"}
    without_area = dimensions[shapely.is_empty(shapes)]
    counts = Counter(kinds.get(dimension, "empty shapes") for dimension in without_area.tolist())
    found = ", ".join(f"{kind}: {count:,}" for kind, count in counts.items())
    if counts.total() == len(shapes):
        raise LandgaugeError(f"{source} holds no polygons ({found}). Give polygons, or lines that close.")
    notes = [f"Some features of {source} are not polygons and have no area ({found})."] if counts else []
    return replace(features, shapes=shapes, notes=features.notes + notes)


def _enclosed(shape: shapely.Geometry) -> shapely.Geometry | None:
    """Return the area inside a feature's lines, if all of them are closed. A ring inside another is a hole."""
    lines = _lines(shape)
    if not len(lines) or any(_gap(line) > MAX_CLOSING_GAP or len(line.coords) < 4 for line in lines):
        return None
    areas = repaired(np.array([shapely.Polygon(line.coords) for line in lines]))
    inner, outer = shapely.STRtree(areas).query(areas, predicate="within")
    is_nested = ~shapely.equals(areas[inner], areas[outer])  # a ring that is drawn twice is no hole in itself
    depths = np.bincount(inner[is_nested], minlength=len(areas))
    enclosed = shapely.Polygon()
    for depth in np.unique(depths):
        level = shapely.union_all(areas[depths == depth])
        enclosed = enclosed.difference(level) if depth % 2 else enclosed.union(level)
    return enclosed


def _lines(shape: shapely.Geometry) -> np.ndarray:
    """Return a feature's lines, with those that meet end to end joined."""
    parts = shapely.get_parts(shape)
    parts = parts[shapely.get_dimensions(parts) == 1]
    distinct = {part.normalize().wkb: part for part in parts}  # a line and its copy would be joined into a loop
    return shapely.get_parts(shapely.line_merge(shapely.GeometryCollection(list(distinct.values()))))


def _gap(line: shapely.LineString) -> float:
    """Return the distance between a line's ends, as a fraction of its length."""
    points = shapely.get_coordinates(line)
    return float(np.hypot(*(points[0] - points[-1]))) / line.length


def require_crs(source: str, declared: str | None, shapes: np.ndarray) -> CRS:
    """Return the declared CRS, if there is one and the coordinates can be in it."""
    try:
        crs = CRS.from_user_input(declared) if declared else None
    except ValueError:
        crs = None
    if crs is None or not (crs.is_geographic or crs.is_projected) or "undefined" in crs.to_wkt()[:40].lower():
        raise LandgaugeError(f"{source} has no CRS. Assign one (ogr2ogr -a_srs), or restore a Shapefile's .prj file.")
    magnitudes = np.abs(shapely.get_coordinates(shapes))
    if crs.is_geographic and (magnitudes > (540, 90)).any():
        raise LandgaugeError(
            f"{source} is declared in degrees, but its coordinates are not. Assign its real CRS (ogr2ogr -a_srs)."
        )
    if (magnitudes > _MAX_COORDINATE).any():
        raise LandgaugeError(
            f"{source} has a coordinate of {np.nanmax(magnitudes):g}, which is off the Earth. Correct it."
        )
    return crs


def _read_layers(
    source: str, file: FileOrMember, name: str | None, *, with_fields: bool, areas_only: bool, limit: int | None
) -> list[VectorLayer]:
    """Read the named layer, else the only one that fits, or all of a KML file's, which are only its folders."""
    if file.suffix.lower() in PARQUET_SUFFIXES:
        return [read_parquet(source, file, limit)]
    from pyogrio.errors import DataLayerError, DataSourceError  # it loads a second GDAL, and pandas if there is one

    try:
        with ignoring_warnings():
            names = [name] if name else _layer_names(source, file, areas_only)
            return [_read_layer(source, file, each, with_fields, limit) for each in names]
    except UnicodeDecodeError as error:
        remedy = "Correct or delete its .cpg file" if file.suffix.lower() == ".shp" else "Save it again as UTF-8"
        raise LandgaugeError(f"The text in {source} is not {error.encoding}, as it should be. {remedy}.") from error
    except (DataSourceError, DataLayerError, ValueError) as error:
        raise LandgaugeError(
            f"Cannot read {source} as a vector file ({str(error).split(';')[0].rstrip('.')}). "
            "Give a GeoPackage, Shapefile, GeoJSON, KML or GeoParquet."
        ) from error


def read_parquet(source: str, file: FileOrMember, limit: int | None) -> VectorLayer:
    """Read GeoParquet with Arrow, since the GDAL in pyogrio's wheels has no driver for it."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with file.open("rb") as stream, parquet.ParquetFile(stream) as opened:
            geometry, crs, encoding = _geometry_column(opened)
            table = opened.read().slice(0, limit)
        shapes = _arrow_shapes(table[geometry].combine_chunks(), encoding) if geometry else None
    except (pa.ArrowException, OSError, LookupError, ValueError, shapely.errors.GEOSException) as error:
        raise LandgaugeError(f"Cannot read {source} as GeoParquet ({error}). Export it again.") from error
    fields = {
        column.name: _arrow_values(table[position])
        for position, column in enumerate(table.schema)
        if column.name != geometry and not pa.types.is_struct(column.type) and not column.name.startswith("__index_")
    }
    note = (table.schema.metadata or {}).get(b"landgauge_note")  # how an object that was given in Python was read
    return VectorLayer(shapes, crs, fields, notes=[note.decode()] if note else [])


def _layer_names(source: str, file: FileOrMember, areas_only: bool) -> list[str]:
    from pyogrio import list_layers, read_info

    name = _gdal_name(file)
    kinds = {layer: kind for layer, kind in list_layers(name) if kind}
    if len(kinds) < 2 or file.suffix.lower() in (".kml", ".kmz"):
        return list(kinds)
    layers = [layer for layer in kinds if read_info(name, layer=layer, force_feature_count=True)["features"]]
    if areas_only:
        outlines = [layer for layer in layers if "Point" not in kinds[layer]]
        layers = [layer for layer in outlines if "Line" not in kinds[layer]] or outlines or layers
    if len(layers) > 1:
        path = split_layer(source)[0]
        raise LandgaugeError(
            f"{path} has several layers: {', '.join(layers)}. Choose one, as in '{path}|layername={layers[0]}'."
        )
    return layers


def _read_layer(source: str, file: FileOrMember, layer: str, with_fields: bool, limit: int | None) -> VectorLayer:
    from pyogrio import raw, read_info

    name = _gdal_name(file)
    options: dict[str, Any] = {"layer": layer, "max_features": limit}
    is_shapefile = file.suffix.lower() == ".shp"
    if is_shapefile and with_fields:
        options["ADJUST_TYPE"] = "YES"  # otherwise a column of 19 digits or more is read as floating point
    meta, fids, wkb, columns = raw.read(
        name, columns=None if with_fields else [], force_2d=True, return_fids=True, **options
    )
    shapes = None if wkb is None else shapely.from_wkb(wkb, on_invalid="fix")
    if not with_fields:
        return VectorLayer(shapes, meta["crs"], {})

    fields = dict(zip(meta["fields"], columns, strict=True))
    for heading, stored_type, values in zip(meta["fields"], meta["dtypes"], columns, strict=True):
        # pyogrio gives whole numbers as floating point when some are missing. Arrow keeps them.
        if str(stored_type) == "int64" and values.dtype.kind == "f" and (np.abs(values) >= MAX_EXACT_FLOAT).any():
            table = raw.read_arrow(name, columns=[heading], read_geometry=False, **options)[1]
            fields[heading] = _arrow_values(table[0])
    notes: list[str] = []
    if is_shapefile and not _has_sidecar(file, ".cpg"):
        fields, notes = _decoded(source, fields)

    if file.suffix.lower() in (".geojson", ".json"):
        # GDAL makes the features' whole-number ids its own, and counts from 0 where there are none.
        key_name = "" if np.array_equal(fids, np.arange(len(fids))) else "id"
    else:
        key_name = read_info(name, layer=layer)["fid_column"]
    has_key = key_name and key_name.lower() not in map(str.lower, fields)
    return VectorLayer(shapes, meta["crs"], fields, {key_name: fids} if has_key else {}, notes)


def _decoded(source: str, fields: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Read again the text of a Shapefile that has no .cpg file.

    GDAL takes it for Latin-1, which gives back the bytes. Letters beyond that come from a code page in the .dbf.
    """
    texts = {value for values in fields.values() if values.dtype == object for value in values if type(value) is str}
    texts = {text for text in texts | set(fields) if not text.isascii()}
    is_latin = all(max(text) <= "\xff" for text in texts)
    decoded = {text: decode(text.encode("latin-1")) for text in texts if is_latin}
    if not decoded:
        return fields, []
    for values in fields.values():
        if values.dtype == object:
            values[:] = [decoded.get(value, value) for value in values]
    note = (
        f"{source} has no .cpg file, so its text was read as UTF-8 or else Windows-1252, as in "
        f"{min(decoded.values())[:40]!r}. If that is wrong, add a .cpg file that names the encoding."
    )
    return {decoded.get(heading, heading): values for heading, values in fields.items()}, [note]


def _geometry_column(opened: Any) -> tuple[str | None, str | None, str]:
    """Return the name, CRS and encoding of a Parquet file's geometry. A CRS left out means WGS 84; a null one, none."""
    metadata = opened.metadata.metadata or {}
    if metadata.get(b"geo"):
        geo = json.loads(metadata[b"geo"])
        column = geo["columns"][geo["primary_column"]]
        crs = column.get("crs", "EPSG:4326")
        return geo["primary_column"], json.dumps(crs) if isinstance(crs, dict) else crs, column["encoding"]
    for column in opened.schema:
        logical = json.loads(column.logical_type.to_json())
        if logical["Type"] in ("Geometry", "Geography"):  # Parquet's own types
            crs = logical.get("crs") or "EPSG:4326"
            return column.name, json.dumps(crs) if isinstance(crs, dict) else crs.replace("srid:", "EPSG:"), "WKB"
    return None, None, ""


def _arrow_shapes(column: Any, encoding: str) -> np.ndarray:
    """Return flat shapes from well-known binary, or from GeoArrow's nested lists of coordinates."""
    column = getattr(column, "storage", column)
    if encoding == "WKB":
        return shapely.force_2d(shapely.from_wkb(column.to_numpy(zero_copy_only=False), on_invalid="fix"))
    is_missing = column.is_null().to_numpy(zero_copy_only=False)
    offsets: list[np.ndarray] = []
    while hasattr(column, "offsets"):
        offsets.insert(0, column.offsets.to_numpy())
        column = column.values
    points = np.column_stack([column.field(axis).to_numpy(zero_copy_only=False) for axis in "xy"])
    shapes = shapely.from_ragged_array(shapely.GeometryType[encoding.upper()], points, offsets or None)
    shapes[is_missing] = None
    return shapes


def _arrow_values(column: Any) -> np.ndarray:
    import pyarrow as pa

    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("s", column.type.tz), safe=False)
    if pa.types.is_integer(column.type) and column.null_count:
        return np.array(column.to_pylist(), object)
    return column.to_numpy()


def _has_sidecar(file: FileOrMember, suffix: str) -> bool:
    """Say whether a file of the same name and another suffix lies beside this one."""
    folder = file.parent if isinstance(file, Path) else zipfile.Path(file.root, file.at.removesuffix(file.name))
    return any((folder / (file.stem + each)).exists() for each in (suffix, suffix.upper()))


def _gdal_name(file: FileOrMember) -> str:
    """Return the file's name for pyogrio, which takes `!` and `;` for parts of a URL except in a virtual path."""
    if isinstance(file, zipfile.Path):
        archive = Path(str(file.root.filename)).absolute().as_posix()
        return f"/vsizip/{{{archive}}}/{file.at}".removesuffix("/")
    name = file.absolute().as_posix()
    return f"/vsicached?file={quote(name)}" if "!" in name or ";" in file.name else name


def repaired(shapes: np.ndarray) -> np.ndarray:
    """Return valid polygons: crossed rings are untangled, overlapping parts joined, and stray lines dropped."""
    shapes = np.where(shapely.get_dimensions(shapes) == 2, shapes, shapely.Polygon())
    # shapely.is_valid changes the warning filters, which is not safe among threads.
    invalid = shapely.is_valid_reason(shapes) != "Valid Geometry"
    shapes[invalid] = shapely.make_valid(shapes[invalid], method="structure", keep_collapsed=False)
    return _only_areas(shapes)


def clipped(shapes: np.ndarray, bounds: tuple[float, float, float, float]) -> np.ndarray:
    """Return the part of each polygon that lies in a box. Only those that leave the box are cut, which is slow."""
    own = shapely.bounds(shapes)
    starts_outside = (own[:, :2] < bounds[:2]).any(axis=1)
    ends_outside = (own[:, 2:] > bounds[2:]).any(axis=1)
    leaves = starts_outside | ends_outside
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
    """Return polygons with x as the column and y as the row of a grid. No `crs` means the grid's own."""
    moved = reproject(shapes, crs, grid.crs) if crs else shapes
    return repaired(shapely.transform(moved, lambda points: grid.pixels_of(points[:, 0], points[:, 1], grid.crs).T))


def reproject(shapes: np.ndarray, source: CRS, target: CRS | None) -> np.ndarray:
    """Return shapes in another CRS, empty where it cannot express them. Long edges are subdivided, as they bend."""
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
    """Return shapes with edges of about a kilometre at most, or longer where that would take too many points."""
    step = _MAX_EDGE_DEGREES if crs.is_geographic else _MAX_EDGE_UNITS
    return shapely.segmentize(shapes, max(step, np.nansum(shapely.length(shapes)) / _MAX_ADDED_POINTS))


def move_points(source: CRS, target: CRS, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Return x and y in another CRS, stacked. pyproj fails point by point, where rasterio fails for all at once."""
    return np.array(_transformer(source.to_wkt(), target.to_wkt()).transform(xs.tolist(), ys.tolist()))


@lru_cache(maxsize=64)
def _transformer(source: str, target: str) -> Transformer:
    return Transformer.from_crs(source, target, always_xy=True)
