"""MERGED: rewrite this docstring.

Longitudes and latitudes written as degrees, minutes and seconds, or with a letter for the hemisphere.

Where the rows of a table, or the features of a vector file, lie on the ground.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import rasterio
import shapely
from pyproj.exceptions import ProjError
from rasterio.crs import CRS

from landgauge import tables
from landgauge.errors import LandgaugeError
from landgauge.inputs import WORKBOOK_SUFFIXES, located, split_layer
from landgauge.measurements import columns as headings
from landgauge.measurements.columns import summary_rows
from landgauge.raster.grid import LONLAT
from landgauge.tables import Cell, Row, Table, is_missing, readings
from landgauge.vector.features import PARQUET_SUFFIXES, move_points, read_features, read_parquet, repaired

_NUMBER = r"\d{1,3}(?:[.,]\d+)?"
_HEMISPHERE = r"north|south|east|west|[nsew]"
# Word processors and keyboards offer many look-alikes for the three signs.
_SIGNS = str.maketrans(
    dict.fromkeys("\u00ba\u02da*", "°")
    | dict.fromkeys("\u2032\u2018\u2019\u00b4`\u02b9", "'")
    | dict.fromkeys("\u2033\u201c\u201d\u02ba", '"')
    | dict.fromkeys("\u2212\u2013", "-")
)
_ANGLE = re.compile(
    rf"""(?P<before>{_HEMISPHERE})?\s*(?P<sign>[-+])?\s*(?P<degrees>{_NUMBER})
    (?:
        (?:\s*(?:°|d|deg|:|-)\s*|\s+)(?P<minutes>{_NUMBER})
        (?:
            (?:\s*(?:'|(?P<letters>m)|min|:|-)\s*|\s+)(?P<seconds>{_NUMBER})
            (?(letters)\s*s?)\s*(?:"|''|'|sec)?  # after d and m, an s means seconds and not south
            |\s*(?:'|m|min)?
        )
        |\s*(?:°|d|deg)?
    )\s*(?P<after>{_HEMISPHERE})?""",
    re.IGNORECASE | re.VERBOSE,
)
_AXES = (("longitude", "ew"), ("latitude", "ns"))
MAX_RADIUS_M = 1000
Bounds = tuple[float, float, float, float]
ValueColumn = Callable[[Table], int]
_FILLS = (-9999, -99999)


def with_decimal_degrees(table: Table, columns: list[int]) -> Table:
    """Return the table with the angles in its columns of longitude and latitude turned into plain numbers."""
    rows = [Row(row.place, list(row.cells)) for row in table.rows]
    for column, (axis, hemispheres) in zip(columns, _AXES, strict=True):
        parts = _further_columns(table, column, axis)
        for row in rows:
            if is_missing(row.cell(column)) or (readings(row.cell(column)) and not parts):
                continue
            text = " ".join(row.text(each) for each in [column, *parts] if not is_missing(row.cell(each)))
            if found := _ANGLE.fullmatch(" ".join(text.translate(_SIGNS).split())):
                try:
                    row.cells[column] = _degrees(found, axis, hemispheres)
                except ValueError as error:
                    row.cells[column] = text
                    raise table.error(row, column, str(error)) from None
            elif parts and readings(row.cell(column)):
                row.cells[column] = text  # so that it is refused, and not read as whole degrees
    return replace(table, rows=rows)


def _further_columns(table: Table, column: int, axis: str) -> list[int]:
    """Return the columns of minutes, seconds and hemispheres that go with a column of degrees."""
    minutes, seconds, hemisphere = headings.angle_columns(table.headings, axis[:3])
    # Beside decimal degrees, lat_min is more likely a minimum.
    is_whole = all(_is_whole(row.cell(column)) for row in table.rows)
    return (minutes + seconds if minutes and is_whole else []) + hemisphere


def _is_whole(cell: Cell) -> bool:
    return all(value.is_integer() for value in readings(cell).values())


def _degrees(found: re.Match[str], axis: str, hemispheres: str) -> float:
    parts = [float(part.replace(",", ".")) for part in found.group("degrees", "minutes", "seconds") if part]
    if any(part > 60 for part in parts[1:]) or not all(part.is_integer() for part in parts[:-1]):
        raise ValueError("which is not in degrees, minutes and seconds. Correct it, or write decimal degrees")
    letters = [word[0].lower() for word in found.group("before", "after") if word]
    if any(letter not in hemispheres for letter in letters):
        raise ValueError(f"which is not a {axis}. Check that the two columns are not swapped")
    is_negative = found["sign"] == "-"
    if len(letters) > 1 or (is_negative and letters and letters[0] in "ne"):
        raise ValueError("which states its hemisphere twice. Keep the sign or one letter")
    degrees = sum(part / 60**position for position, part in enumerate(parts))
    return -degrees if is_negative or (letters and letters[0] in "sw") else degrees


@dataclass(frozen=True)
class Extent:
    """The ground on which rows are wanted, with what messages call them and it."""

    bounds: Mapping[CRS, Bounds]
    rows: str = "plots"
    name: str = "the map"

    def holds(self, crs: CRS, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        return np.any([_within(own, bounds, crs, xs, ys) for own, bounds in self.bounds.items()], axis=0)


def _within(own: CRS, bounds: Bounds, crs: CRS, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    if crs != own:
        xs, ys = move_points(crs, own, xs, ys)
    west, south, east, north = bounds
    if own.is_geographic:
        xs = west + (np.where(np.abs(xs) <= 360, xs, np.nan) - west) % 360
    return (west <= xs) & (xs <= east) & (south <= ys) & (ys <= north)


@dataclass(frozen=True)
class LocatedRows:
    table: Table
    shapes: np.ndarray
    """A point, a polygon or None for each row."""
    crs: CRS
    unplaced: str
    """Why a shape is None."""
    notes: list[str]

    def faults(self, extent: Extent) -> dict[str, np.ndarray]:
        centres = shapely.centroid(self.shapes)
        outside = ~extent.holds(self.crs, shapely.get_x(centres), shapely.get_y(centres))
        return {self.unplaced: shapely.is_missing(self.shapes), f"outside {extent.name}": outside}

    def stated_radii(self) -> np.ndarray | None:
        """In metres, from a column of radii, diameters or areas."""
        if not (size := headings.size_column(self.table)):
            return None
        column, factor, is_area = size
        sizes = np.maximum(numbers(self.table, column) * factor, 0)
        radii = np.sqrt(sizes / math.pi) if is_area else sizes
        if (excess := radii > MAX_RADIUS_M).any():
            problem = f"which makes a radius of over {MAX_RADIUS_M} m. Correct it or its unit, or give --radius"
            raise self.table.error(self.table.rows[excess.argmax()], column, problem)
        if is_area:
            self.notes.append(f"Each plot was taken as a circle with the area in {self.table.headings[column]}.")
        return radii


@contextmanager
def placing(source: str, extent: Extent, radius: float | None) -> Iterator[Path]:
    """Check what the user gave, and yield the file."""
    path = split_layer(source)[0]
    if not path.exists():
        raise LandgaugeError(f"{path} does not exist. Check the path.")
    if radius is not None and not 0 < radius <= MAX_RADIUS_M:
        raise LandgaugeError(f"--radius is {radius:g}. Give the radius in metres, up to {MAX_RADIUS_M}.")
    try:
        yield path
    except ProjError as error:
        raise LandgaugeError(f"The CRS of {source} cannot be converted to {extent.name}'s. Check both CRSs.") from error


def read_located_rows(source: str, extent: Extent, crs: str | None, value_column: ValueColumn) -> LocatedRows:
    """`crs` is that of a table's coordinates."""
    if table := _read_table(source):
        return _from_table(table, extent, _stated_crs(crs), value_column)
    features = read_features(source, limit=tables.MAX_ROWS + 1)
    tables.check_length(source, len(features.shapes))
    shapes = features.shapes.copy()
    is_area = shapely.get_dimensions(shapes) == 2
    is_point = (shapely.get_dimensions(shapes) == 0) & (shapely.get_num_coordinates(shapes) == 1)
    shapes[is_area] = repaired(shapes[is_area])
    shapes[is_point] = shapely.centroid(shapes[is_point])
    shapes[~(is_area | is_point) | shapely.is_empty(shapes)] = None
    table = _attribute_table(source, features.fields | features.key, len(shapes), "feature")
    return LocatedRows(
        table, shapes, features.crs, "not one point or a polygon", features.notes + ignored({"--crs": crs})
    )


def ignored(options: Mapping[str, object]) -> list[str]:
    return [f"{option} is ignored, as the file states its own." for option, value in options.items() if value]


def numbers(table: Table, column: int) -> np.ndarray:
    values = np.array(table.numbers(column))
    return np.where(np.isin(values, _FILLS), np.nan, values)


def _attribute_table(source: str, fields: Mapping[str, np.ndarray], count: int, row_word: str) -> Table:
    columns = [values.tolist() for values in fields.values()]
    rows = [Row(f"{row_word} {at + 1}", [tables.as_cell(each[at]) for each in columns]) for at in range(count)]
    return Table(source, list(fields), rows)


def _read_table(source: str) -> Table | None:
    """Return None if the file holds features, which have their own geometry."""
    with located(source) as (file, sheet):
        suffix = file.suffix.lower()
        if suffix in PARQUET_SUFFIXES:
            layer = read_parquet(source, file, tables.MAX_ROWS + 1)
            if layer.shapes is not None or not headings.is_header(list(layer.fields)):
                return None
            count = len(next(iter(layer.fields.values())))
            tables.check_length(source, count)
            return _attribute_table(source, layer.fields, count, "row")
        if file.is_dir() or suffix not in tables.TEXT_SUFFIXES + WORKBOOK_SUFFIXES:
            return None
    path = split_layer(source)[0]
    found = tables.read_tables(source, headings.is_header)
    if not found:
        raise LandgaugeError(
            f"{path} has no {f'sheet {sheet!r} with ' if sheet else ''}columns headed lon and lat, or x and y. "
            "Head the columns so, and save it as CSV UTF-8 or as a workbook."
        )
    first, *others = found
    if others:
        raise LandgaugeError(
            f"{path} has plots on several sheets: {', '.join(found)}. Choose one, as in '{path}|layername={first}'."
        )
    return found[first]


def _stated_crs(text: str | None) -> CRS | None:
    if text is None:
        return None
    try:
        with rasterio.Env():
            crs = CRS.from_user_input(int(text) if str(text).isdigit() else text)
        if crs.is_geographic or crs.is_projected:
            return crs
    except ValueError:
        pass
    raise LandgaugeError(f"--crs is {text!r}, which is not a known map CRS. Give a code such as EPSG:32631.")


def _from_table(table: Table, extent: Extent, stated: CRS | None, value_column: ValueColumn) -> LocatedRows:
    lonlat, xy = (headings.coordinate_columns(table.headings, *axes) for axes in (("lon", "lat"), ("x", "y")))
    if not (lonlat or xy):  # the row of units spoilt them
        raise LandgaugeError(f"{table.source} has coordinates in an unknown unit. Give decimal degrees or metres.")
    pair = xy if xy and (not lonlat or (stated and stated.is_projected)) else lonlat
    columns = [headings.only(table, candidates, "the same coordinate") for candidates in pair]
    table = with_decimal_degrees(table, columns)
    table, notes = _without_remarks(table, [*columns, value_column(table)])
    xs, ys = (numbers(table, column) for column in columns)
    placed = np.isfinite(xs) & np.isfinite(ys)
    beyond = placed & ((np.abs(xs) > 360) | (np.abs(ys) > 90))
    fit_degrees = 2 * np.sum((np.abs(xs) <= 180) & (np.abs(ys) <= 180)) >= placed.sum()
    own, *others = extent.bounds
    if stated and (pair is xy or stated.is_geographic or not fit_degrees):
        crs, why = stated, "from --crs"
    elif pair is lonlat or (fit_degrees and not extent.holds(own, xs, ys).any()):
        crs, why = LONLAT, "longitude and latitude"
    elif others:
        raise LandgaugeError(f"{table.source} states no CRS, and {extent.name} has several. Give the table's as --crs.")
    else:
        crs, why = own, f"{extent.name}'s CRS"
    x_name, y_name = (table.headings[column] for column in columns)
    taken = f"{x_name} and {y_name} were read as {crs.to_string()[:60]} ({why})"
    inside = extent.holds(crs, xs, ys).sum()
    if extent.holds(crs, ys, xs).sum() > 2 * inside:
        raise LandgaugeError(
            f"{table.source}: {x_name} and {y_name} look swapped, since the {extent.rows} lie on {extent.name} only "
            "the other way round. Exchange the two headings."
        )
    if crs.is_geographic and beyond.any():
        at = int(beyond.argmax())
        problem = "which is not in degrees. Correct it, or give the coordinates' CRS with --crs"
        raise table.error(table.rows[at], columns[int(abs(ys[at]) > 90)], problem)
    if placed.any() and not inside:
        raise LandgaugeError(
            f"{table.source} has no {extent.rows} on {extent.name}. {taken}: if that is wrong, give --crs."
        )
    if pair is xy or stated:
        notes.append(f"{taken}.")
    points = shapely.points(np.where(xs > 180, xs - 360, xs) if crs.is_geographic else xs, ys)
    points[~placed] = None
    return LocatedRows(table, points, crs, "no coordinates", notes)


def _without_remarks(table: Table, needed: list[int]) -> tuple[Table, list[str]]:
    """Subheadings, footers and totals are not plots. A row that is only missing its values is."""

    def is_remark(row: Row) -> bool:
        if row.place in summaries:
            return True
        cells = [row.cell(column) for column in needed]
        if count := sum(bool(tables.readings(cell)) for cell in cells):
            return count == 1 and ": " in row.text(0)  # as in "Source: survey, 2024"
        if all(map(tables.is_missing, cells)):
            return not any(cells) and (name is None or not re.fullmatch(r"(\w+ )?\S*\d\S*", row.text(name)))
        return not all(cells) or not re.search(r"\d", row.text(needed[0]))

    name = headings.name_column(table)
    summaries = summary_rows(table, [0] if name is None else [0, name], needed)
    remarks = dict.fromkeys(row.place for row in table.rows if is_remark(row))
    listed = ", ".join(list(remarks)[:5]) + (f" and {len(remarks) - 5} more" if len(remarks) > 5 else "")
    rows = [row for row in table.rows if row.place not in remarks]
    return replace(table, rows=rows), [f"Skipped as text or totals: {listed}."] if remarks else []
