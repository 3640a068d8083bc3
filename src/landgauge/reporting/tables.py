"""The report's rows as CSV and GeoPackage."""

import codecs
import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyogrio
import shapely

from landgauge.reporting.zones import Zones

Row = dict[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def rows_of(table: Mapping[str, Any]) -> list[Row]:
    """With None for a missing value."""
    lists = [[_plain(value) for value in _array(column).tolist()] for column in table.values()]
    return [dict(zip(table, values, strict=True)) for values in zip(*lists, strict=True)]


def as_csv(rows: Sequence[Row]) -> bytes:
    """Return the rows as a CSV file in which numbers stay numbers, and no text can run as a formula."""
    file = io.BytesIO()
    with io.TextIOWrapper(file, "utf-8", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(rows[0])
        writer.writerows([_cell(value) for value in row.values()] for row in rows)
        text.flush()
        content = file.getvalue()
    return content if content.isascii() else codecs.BOM_UTF8 + content  # Excel needs the mark to read accents


def as_geopackage(table: Mapping[str, Any], zones: Zones) -> bytes:
    """The zones in their own CRS. `table` may end with the union, which is left out."""
    columns = [_array(column)[: len(zones.names)] for column in table.values()]
    file = io.BytesIO()
    pyogrio.raw.write(
        file,
        shapely.to_wkb(zones.shapes),
        [column if column.dtype.kind == "f" else column.astype(object) for column in columns],
        list(table),
        layer="zones",
        driver="GPKG",
        dataset_options={"VERSION": "1.2"},  # older GDAL and QGIS warn about newer ones
        geometry_type="MultiPolygon",
        promote_to_multi=True,
        crs=zones.crs.to_wkt(),
    )
    return file.getvalue()


def _array(column: Any) -> np.ndarray:
    """Text stays as Python's strings. NumPy's would each be a copy, and as wide as the longest."""
    return np.asarray(column, object if len(column) and isinstance(column[0], str) else None)


def _plain(value: Any) -> Any:
    return None if value == "" or (isinstance(value, float) and math.isnan(value)) else value


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.9g}"
    text = "" if value is None else str(value)
    # A leading apostrophe keeps a spreadsheet from running a name as a formula.
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(text) else text
