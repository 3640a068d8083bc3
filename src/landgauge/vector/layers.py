"""MERGED: rewrite this docstring.

A vector file or a table where it lies, on disk or inside a zip.

The geometries and attributes of a vector file, as it stores them: through GDAL, or from GeoParquet.
"""

import json
import warnings
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import shapely

from landgauge.errors import LandgaugeError
from landgauge.inputs import File, decode, split_layer

PARQUET_SUFFIXES = (".parquet", ".geoparquet")
MAX_EXACT_FLOAT = 2**53
"""Beyond this, a floating-point number no longer holds every whole number."""


def has_sidecar(file: File, suffix: str) -> bool:
    """Say whether a file of the same name and another suffix lies beside this one."""
    folder = file.parent if isinstance(file, Path) else zipfile.Path(file.root, file.at.removesuffix(file.name))
    return any((folder / (file.stem + each)).exists() for each in (suffix, suffix.upper()))


def gdal_name(file: File) -> str:
    """pyogrio takes `!` and `;` for parts of a URL, unless the name is one of GDAL's virtual paths."""
    if isinstance(file, zipfile.Path):
        return f"/vsizip/{{{Path(str(file.root.filename)).absolute().as_posix()}}}/{file.at}".removesuffix("/")
    name = file.absolute().as_posix()
    return f"/vsicached?file={quote(name)}" if "!" in name or ";" in file.name else name


@dataclass(frozen=True)
class Layer:
    shapes: np.ndarray | None
    """None for a table with no geometry."""
    crs: str | None
    fields: dict[str, np.ndarray]
    """Long whole numbers of which some are missing are Python integers and None, so that they keep every digit."""
    key: dict[str, np.ndarray] = field(default_factory=dict)
    """The primary key by its name, if the file stores one."""
    notes: list[str] = field(default_factory=list)


def read_layers(
    source: str, file: File, name: str | None, *, with_fields: bool, areas_only: bool, limit: int | None
) -> list[Layer]:
    """Read the named layer, else the only one that fits, or all of a KML file's, which are only its folders."""
    if file.suffix.lower() in PARQUET_SUFFIXES:
        return [read_parquet(source, file, limit)]
    from pyogrio.errors import DataLayerError, DataSourceError  # it loads a second GDAL, and pandas if there is one

    try:
        with warnings.catch_warnings(action="ignore"):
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


def read_parquet(source: str, file: File, limit: int | None) -> Layer:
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
    return Layer(shapes, crs, fields)


def _layer_names(source: str, file: File, areas_only: bool) -> list[str]:
    from pyogrio import list_layers, read_info

    name = gdal_name(file)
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


def _read_layer(source: str, file: File, layer: str, with_fields: bool, limit: int | None) -> Layer:
    from pyogrio import raw, read_info

    name = gdal_name(file)
    options: dict[str, Any] = {"layer": layer, "max_features": limit}
    is_shapefile = file.suffix.lower() == ".shp"
    if is_shapefile and with_fields:
        options["ADJUST_TYPE"] = "YES"  # otherwise a column of 19 digits or more is read as floating point
    meta, fids, wkb, columns = raw.read(
        name, columns=None if with_fields else [], force_2d=True, return_fids=True, **options
    )
    shapes = None if wkb is None else shapely.from_wkb(wkb, on_invalid="fix")
    if not with_fields:
        return Layer(shapes, meta["crs"], {})

    fields = dict(zip(meta["fields"], columns, strict=True))
    for heading, stored_type, values in zip(meta["fields"], meta["dtypes"], columns, strict=True):
        # pyogrio gives whole numbers as floating point when some are missing. Arrow keeps them.
        if str(stored_type) == "int64" and values.dtype.kind == "f" and (np.abs(values) >= MAX_EXACT_FLOAT).any():
            table = raw.read_arrow(name, columns=[heading], read_geometry=False, **options)[1]
            fields[heading] = _arrow_values(table[0])
    notes: list[str] = []
    if is_shapefile and not has_sidecar(file, ".cpg"):
        fields, notes = _decoded(source, fields)

    if file.suffix.lower() in (".geojson", ".json"):
        # GDAL makes the features' whole-number ids its own, and counts from 0 where there are none.
        key_name = "" if np.array_equal(fids, np.arange(len(fids))) else "id"
    else:
        key_name = read_info(name, layer=layer)["fid_column"]
    has_key = key_name and key_name.lower() not in map(str.lower, fields)
    return Layer(shapes, meta["crs"], fields, {key_name: fids} if has_key else {}, notes)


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
    if stated := (opened.metadata.metadata or {}).get(b"geo"):
        geo = json.loads(stated)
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
