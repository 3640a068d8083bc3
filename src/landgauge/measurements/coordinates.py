"""Where the plots or points of a table or a vector file lie, and how large they are.

A table's coordinates are found by their headings, in any CRS, and may be written as degrees, minutes and seconds.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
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
from landgauge.measurements.height_values import LENGTHS_M
from landgauge.options.groups import SomeCrs
from landgauge.raster.grid import LONLAT
from landgauge.tables import CellValue, Row, Table, is_missing, matching_columns, normalise_heading, readings
from landgauge.vector.features import (
    PARQUET_SUFFIXES,
    Features,
    move_points,
    read_features,
    read_parquet,
    repaired,
    require_crs,
)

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
_BEFORE_AXIS = r"(plot|gps|cent(re|er)|decimal|point|utm|coord)*"
_AFTER_AXIS = r"(dd|dms|ddm|dm|deg|(decimal)?(degrees?)?|wgs(84)?|lowestmode|coord(inate)?|m|utm\d*[ns]?|l93|[en])"
_AXIS_HEADINGS = {
    "lon": "lon|long|lng|longitude?",
    "lat": "lat|latitude?",
    "x": "x|east|easting|(?<=utm)e",
    "y": "y|north|northing|(?<=utm)n",
}
_NAME_HEADINGS = (
    "plot(id|name|no|nr|number|code)?|idplot",
    "shotnumber?",
    "id",
    "name",
    "(site|point|sample)(id|name)?",
)
_GEOJSON_HEADING = ".geo"  # as Earth Engine exports a table
AREAS_HA = {"ha|hectares?|hm ?2": 1.0, "m ?2|sq ?m": 1e-4, "ac|acres?": 0.40468564224}
"""The hectares in each unit of area, by a pattern of its spellings."""
MAX_RADIUS_M = 1000
_FILLS = (-9999, -99999)
_NINES = (999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999)
_NEAR_NINES_FRACTION = 0.1
ValueColumn = Callable[[Table], int]


@dataclass(frozen=True)
class Extent:
    """The area in which rows are wanted, with what messages call them and it."""

    bounds: Mapping[CRS, tuple[float, float, float, float]]
    """West, south, east and north, in each CRS that the imagery has."""
    rows: str = "plots"
    name: str = "the map"

    def holds(self, crs: CRS, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        """Return which of these points, in any CRS, lie within the extent."""
        inside = np.zeros(len(xs), bool)
        for own, (west, south, east, north) in self.bounds.items():
            own_xs, own_ys = (xs, ys) if crs == own else move_points(crs, own, xs, ys)
            if own.is_geographic:
                lons = np.where(np.abs(own_xs) <= 360, own_xs, np.nan)
                own_xs = west + (lons - west) % 360
            inside |= (west <= own_xs) & (own_xs <= east) & (south <= own_ys) & (own_ys <= north)
        return inside


@dataclass(frozen=True)
class LocatedRows:
    """The rows of a table, or the attributes of a vector file, each with its shape."""

    table: Table
    shapes: np.ndarray
    """A point, a polygon or None for each row."""
    crs: CRS
    unplaced: str
    """Why a shape is None."""
    notes: list[str]

    def faults(self, extent: Extent) -> dict[str, np.ndarray]:
        """Return the rows that cannot be used for their position, by the reason."""
        centres = shapely.centroid(self.shapes)
        outside = ~extent.holds(self.crs, shapely.get_x(centres), shapely.get_y(centres))
        return {self.unplaced: shapely.is_missing(self.shapes), f"outside {extent.name}": outside}

    def radii_m(self) -> np.ndarray | None:
        """Return each row's radius from a column of radii, diameters or areas, or None if there is no such column."""
        size = _size_column(self.table)
        if not size:
            return None
        column, factor, is_area = size
        sizes = np.maximum(self.measurements(column) * factor, 0)
        radii = np.sqrt(sizes / math.pi) if is_area else sizes
        is_too_large = radii > MAX_RADIUS_M
        if is_too_large.any():
            problem = f"which makes a radius of over {MAX_RADIUS_M} m. Correct it or its unit, or give --radius"
            raise self.table.error(self.table.rows[is_too_large.argmax()], column, problem)
        if is_area:
            self.notes.append(f"Each plot was taken as a circle with the area in {self.table.headings[column]}.")
        return radii

    def measurements(self, column: int) -> np.ndarray:
        """Return a column's numbers, NaN where missing. So are 999 and its like, unless other values lie near them."""
        values = numbers(self.table, column)
        for code in _NINES:
            is_code = np.isclose(values, code, rtol=1e-7)  # a vector file may hold it as float32
            is_near = np.abs(values - code) <= _NEAR_NINES_FRACTION * code
            if is_code.sum() > (is_near & ~is_code).sum():
                self.drop_code(values, is_code, column)
        return values

    def drop_code(self, values: np.ndarray, is_code: np.ndarray, column: int) -> None:
        """Put NaN in place of a code for a missing value, and add a note that says so."""
        first = self.table.rows[is_code.argmax()]
        self.notes.append(
            f"{self.table.headings[column]} is {values[is_code][0]:g} in {is_code.sum():,} of {len(values):,} rows "
            f"(first in {first.place}), which was taken as a code for a missing value. If it was measured, change "
            "its last digit."
        )
        values[is_code] = np.nan


@contextmanager
def checked_points_file(source: str, extent: Extent, radius: float | None) -> Iterator[Path]:
    """Check the path and the radius, yield the file, and explain a CRS that cannot be converted meanwhile."""
    path = split_layer(source)[0]
    if not path.exists():
        raise LandgaugeError(f"{path} does not exist. Check the path.")
    if radius is not None and not 0 < radius <= MAX_RADIUS_M:
        raise LandgaugeError(f"--radius is {radius:g}. Give the radius in metres, up to {MAX_RADIUS_M}.")
    try:
        yield path
    except ProjError as error:
        raise LandgaugeError(f"The CRS of {source} cannot be converted to {extent.name}'s. Check both CRSs.") from error


def read_located_rows(source: str, extent: Extent, crs: SomeCrs | None, value_column: ValueColumn) -> LocatedRows:
    """Read a table or a vector file. `crs` is that of a table's coordinates, and `value_column` finds its values."""
    table = _read_table(source)
    if table is None:
        features = read_features(source, limit=tables.MAX_ROWS + 1)
        tables.check_length(source, len(features.shapes))
        table = _attribute_table(source, features.fields | features.key, len(features.shapes), "feature")
    elif _GEOJSON_HEADING in table.headings and not _has_axes(table.headings):
        features = _geojson_features(table)
    else:
        return _from_axes(table, extent, _parse_crs(crs), value_column)

    shapes = features.shapes.copy()
    is_area = shapely.get_dimensions(shapes) == 2
    is_point = (shapely.get_dimensions(shapes) == 0) & (shapely.get_num_coordinates(shapes) == 1)
    shapes[is_area] = repaired(shapes[is_area])
    shapes[is_point] = shapely.centroid(shapes[is_point])
    shapes[~(is_area | is_point) | shapely.is_empty(shapes)] = None
    notes = features.notes + ignored_option_notes({"--crs": crs})
    return LocatedRows(table, shapes, features.crs, "not one point or a polygon", notes)


def ignored_option_notes(options: Mapping[str, object]) -> list[str]:
    """Return a note for each of these options that was given, although the file overrules it."""
    return [f"{option} is ignored, as the file states its own." for option, value in options.items() if value]


def numbers(table: Table, column: int) -> np.ndarray:
    """Return a column's numbers, NaN where a cell is missing or holds -9999."""
    values = np.array(table.numbers(column))
    return np.where(np.isin(values, _FILLS), np.nan, values)


def has_coordinates(headings: list[str]) -> bool:
    """Return whether these headings include columns that place each row."""
    return _has_axes(headings) or _GEOJSON_HEADING in headings


def name_column(table: Table) -> int | None:
    """Return the column that names the rows, if there is one."""
    for pattern in _NAME_HEADINGS:
        columns = matching_columns(table.headings, pattern)
        if columns:
            return columns[0]
    return None


def unit_factor(units: Mapping[str, float], unit: str) -> float:
    """Return the factor of the first pattern that matches a unit, or 0 if none does."""
    return next((factor for pattern, factor in units.items() if re.fullmatch(pattern, unit)), 0.0)


def _has_axes(headings: list[str]) -> bool:
    return bool(_axis_columns(headings, "lon", "lat") or _axis_columns(headings, "x", "y"))


def _axis_columns(headings: list[str], *axes: str) -> list[list[int]]:
    """Return the candidates for each axis, or nothing unless every axis has one."""
    patterns = [rf"{_BEFORE_AXIS}({_AXIS_HEADINGS[axis]}){_AFTER_AXIS}{{0,3}}" for axis in axes]
    columns = [matching_columns(headings, pattern) for pattern in patterns]
    return columns if all(columns) else []


def _size_column(table: Table) -> tuple[int, float, bool] | None:
    """Return the column of plot sizes, its factor to metres of radius or square metres, and whether it is an area."""
    lengths = {"": 1.0, **LENGTHS_M}
    sizes = (("radius|rayon", lengths, 1.0), ("(?<=plot)diameter", lengths, 0.5), ("area|size", AREAS_HA, 1e4))
    for name, units, scale in sizes:
        start = rf"(plot)?({name})(in)?"
        factors = {}
        for column in matching_columns(table.headings, start + r"\w{0,8}"):
            if any(re.match(r"\W*\d", row.text(column)) for row in table.rows):
                unit = re.sub(start, "", normalise_heading(table.headings[column]).replace(" ", ""))
                factors[column] = unit_factor(units, unit)
        known = [column for column, factor in factors.items() if factor]
        if known:
            column = table.only_column(known, "the plot size", "Remove all but one, or give --radius")
            return column, factors[column] * scale, units is AREAS_HA
        if factors:
            raise LandgaugeError(
                f"{table.source}: the unit of {table.headings[min(factors)]!r} is not known. "
                "Head the column radius_m, area_m2 or area_ha, or give --radius."
            )
    return None


def _attribute_table(source: str, fields: Mapping[str, np.ndarray], count: int, row_word: str) -> Table:
    columns = [values.tolist() for values in fields.values()]
    rows = []
    for position in range(count):
        cells = [tables.as_cell(column[position]) for column in columns]
        rows.append(Row(f"{row_word} {position + 1}", cells))
    return Table(source, list(fields), rows)


def _read_table(source: str) -> Table | None:
    """Return the table that has coordinates, or None if the file holds features with their own geometry."""
    with located(source) as (file, sheet):
        suffix = file.suffix.lower()
        if suffix in PARQUET_SUFFIXES:
            layer = read_parquet(source, file, tables.MAX_ROWS + 1)
            if layer.shapes is not None or not has_coordinates(list(layer.fields)):
                return None
            count = len(next(iter(layer.fields.values())))
            tables.check_length(source, count)
            return _attribute_table(source, layer.fields, count, "row")
        if file.is_dir() or suffix not in tables.TEXT_SUFFIXES + WORKBOOK_SUFFIXES:
            return None
    path = split_layer(source)[0]
    found = tables.read_tables(source, has_coordinates)
    if not found:
        in_sheet = f"sheet {sheet!r} with " if sheet else ""
        raise LandgaugeError(
            f"{path} has no {in_sheet}columns headed lon and lat, or x and y. "
            "Head the columns so, and save it as CSV UTF-8 or as a workbook."
        )
    first, *others = found
    if others:
        raise LandgaugeError(
            f"{path} has plots on several sheets: {', '.join(found)}. Choose one, as in '{path}|layername={first}'."
        )
    return found[first]


def _parse_crs(text: SomeCrs | None) -> CRS | None:
    if text is None:
        return None
    with suppress(ValueError), rasterio.Env():
        crs = CRS.from_user_input(int(str(text)) if str(text).isdigit() else text)
        if crs.is_geographic or crs.is_projected:
            return crs
    raise LandgaugeError(f"--crs is {text!r}, which is not a known map CRS. Give a code such as EPSG:32631.")


def _geojson_features(table: Table) -> Features:
    """Return the shapes in Earth Engine's column of GeoJSON, which are in degrees unless they name a CRS."""
    column = table.headings.index(_GEOJSON_HEADING)
    shapes = np.full(len(table.rows), None, object)
    crs_names = set()
    for position, row in enumerate(table.rows):
        if is_missing(row.cell(column)):
            continue
        try:
            shapes[position] = shapely.force_2d(shapely.from_geojson(row.text(column)))
            member = json.loads(row.text(column)).get("crs")
            crs_names.add(member["properties"]["name"] if member else "EPSG:4326")
        except shapely.errors.GEOSException, ValueError, LookupError, TypeError:
            raise table.error(row, column, "which is not a GeoJSON geometry. Export the table again") from None
    if len(crs_names) > 1:
        raise LandgaugeError(f"{table.source} has shapes in {' and '.join(sorted(crs_names))}. Export them in one CRS.")
    return Features(shapes, require_crs(table.source, min(crs_names, default="EPSG:4326"), shapes), {})


def _from_axes(table: Table, extent: Extent, given_crs: CRS | None, value_column: ValueColumn) -> LocatedRows:
    """Place the rows of a table by its two columns of coordinates."""
    lonlat = _axis_columns(table.headings, "lon", "lat")
    xy = _axis_columns(table.headings, "x", "y")
    if not (lonlat or xy):  # the row of units spoilt them
        raise LandgaugeError(f"{table.source} has coordinates in an unknown unit. Give decimal degrees or metres.")
    is_xy = bool(xy and (not lonlat or (given_crs and given_crs.is_projected)))
    columns = [table.only_column(candidates, "the same coordinate") for candidates in (xy if is_xy else lonlat)]
    table = with_decimal_degrees(table, columns)
    table, notes = _without_remarks(table, [*columns, value_column(table)])
    xs, ys = (numbers(table, column) for column in columns)
    has_position = np.isfinite(xs) & np.isfinite(ys)

    crs, reason = _choose_crs(table, extent, given_crs, xs, ys, is_xy=is_xy)
    x_name, y_name = (table.headings[column] for column in columns)
    guess = f"{x_name} and {y_name} were read as {crs.to_string()[:60]} ({reason})"
    inside = extent.holds(crs, xs, ys).sum()
    if extent.holds(crs, ys, xs).sum() > 2 * inside:
        raise LandgaugeError(
            f"{table.source}: {x_name} and {y_name} look swapped, since the {extent.rows} lie on {extent.name} only "
            "the other way round. Exchange the two headings."
        )
    beyond_degrees = has_position & ((np.abs(xs) > 360) | (np.abs(ys) > 90))
    if crs.is_geographic and beyond_degrees.any():
        position = int(beyond_degrees.argmax())
        column = columns[1] if abs(ys[position]) > 90 else columns[0]
        problem = "which is not in degrees. Correct it, or give the coordinates' CRS with --crs"
        raise table.error(table.rows[position], column, problem)
    if has_position.any() and not inside:
        raise LandgaugeError(
            f"{table.source} has no {extent.rows} on {extent.name}. {guess}: if that is wrong, give --crs."
        )
    if is_xy or given_crs:
        notes.append(f"{guess}.")
    if crs.is_geographic:
        xs = np.where(xs > 180, xs - 360, xs)
    points = shapely.points(xs, ys)
    points[~has_position] = None
    return LocatedRows(table, points, crs, "no coordinates", notes)


def _choose_crs(
    table: Table, extent: Extent, given: CRS | None, xs: np.ndarray, ys: np.ndarray, *, is_xy: bool
) -> tuple[CRS, str]:
    """Return the CRS of a table's coordinates, and the reason for choosing it."""
    placed = np.sum(np.isfinite(xs) & np.isfinite(ys))
    could_be_degrees = 2 * np.sum((np.abs(xs) <= 180) & (np.abs(ys) <= 180)) >= placed
    own, *others = extent.bounds
    if given and (is_xy or given.is_geographic or not could_be_degrees):
        return given, "from --crs"
    if not is_xy or (could_be_degrees and not extent.holds(own, xs, ys).any()):
        return LONLAT, "longitude and latitude"
    if others:
        raise LandgaugeError(f"{table.source} states no CRS, and {extent.name} has several. Give the table's as --crs.")
    return own, f"{extent.name}'s CRS"


def _without_remarks(table: Table, needed: list[int]) -> tuple[Table, list[str]]:
    """Leave out subheadings, footers and totals, with a note. A row that only lacks its values stays."""
    names = name_column(table)
    summaries = tables.summary_rows(table, [0] if names is None else [0, names], needed)

    def is_remark(row: Row) -> bool:
        if row.place in summaries:
            return True
        cells = [row.cell(column) for column in needed]
        number_count = sum(bool(readings(cell)) for cell in cells)
        if number_count:
            return number_count == 1 and ": " in row.text(0)  # as in "Source: survey, 2024"
        if all(map(is_missing, cells)):
            has_plot_name = names is not None and re.fullmatch(r"(\w+ )?\S*\d\S*", row.text(names))
            return not any(cells) and not has_plot_name
        return not all(cells) or not re.search(r"\d", row.text(needed[0]))

    remarks = dict.fromkeys(row.place for row in table.rows if is_remark(row))
    if not remarks:
        return table, []
    listed = ", ".join(list(remarks)[:5])
    if len(remarks) > 5:
        listed += f" and {len(remarks) - 5} more"
    rows = [row for row in table.rows if row.place not in remarks]
    return replace(table, rows=rows), [f"Skipped as text or totals: {listed}."]


def with_decimal_degrees(table: Table, columns: list[int]) -> Table:
    """Return the table with the angles in its columns of longitude and latitude turned into plain numbers."""
    rows = [Row(row.place, list(row.cells)) for row in table.rows]
    for column, (axis, hemispheres) in zip(columns, _AXES, strict=True):
        parts = _further_columns(table, column, axis, hemispheres)
        for row in rows:
            if is_missing(row.cell(column)) or (readings(row.cell(column)) and not parts):
                continue
            text = " ".join(row.text(each) for each in [column, *parts] if not is_missing(row.cell(each)))
            found = _ANGLE.fullmatch(" ".join(text.translate(_SIGNS).split()))
            if found:
                try:
                    row.cells[column] = _degrees(found, axis, hemispheres)
                except ValueError as error:
                    row.cells[column] = text
                    raise table.error(row, column, str(error)) from None
            elif parts and readings(row.cell(column)):
                row.cells[column] = text  # so that it is refused, and not read as whole degrees
    return replace(table, rows=rows)


def _further_columns(table: Table, column: int, axis: str, hemispheres: str) -> list[int]:
    """Return the columns of minutes, seconds and hemispheres that go with a column of degrees."""
    start = rf"{_BEFORE_AXIS}({_AXIS_HEADINGS[axis[:3]]})"
    minutes = matching_columns(table.headings, start + "(min|minutes?)")[:1]
    seconds = matching_columns(table.headings, start + "(sec|seconds?)")[:1]
    hemisphere = matching_columns(table.headings, start + "(dir|direction|hem|hemi|hemisphere|ref|ns|ew)")[:1]
    hemisphere = hemisphere or matching_columns(table.headings, hemispheres)[:1]
    # Beside decimal degrees, lat_min is more likely a minimum.
    is_whole = all(_is_whole(row.cell(column)) for row in table.rows)
    if minutes and is_whole:
        return minutes + seconds + hemisphere
    return hemisphere


def _is_whole(cell: CellValue) -> bool:
    return all(value.is_integer() for value in readings(cell).values())


def _degrees(found: re.Match[str], axis: str, hemispheres: str) -> float:
    """Return a matched angle in signed decimal degrees, or raise a ValueError that says what is wrong with it."""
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
