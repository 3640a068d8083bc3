"""Canopy heights at scattered places: GEDI L2A shots, the rows of a table, or the features of a vector file."""

import datetime as dt
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.inputs import split_layer
from landgauge.measurements import gedi
from landgauge.measurements.coordinates import (
    Extent,
    LocatedRows,
    checked_points_file,
    ignored_option_notes,
    read_located_rows,
)
from landgauge.measurements.height_values import (
    LENGTHS_M,
    isolated_codes,
    metres_in,
    require_canopy,
    require_length,
    same_length,
    screen_heights,
)
from landgauge.options.groups import PairOptions
from landgauge.raster.grid import LONLAT
from landgauge.tables import Table, matching_columns, normalise_heading

_MIN_CODE_ROWS = 2
_MAX_MISTYPED_FRACTION = 0.05  # with more impossible heights than this, the unit is the likelier fault
_HEIGHT = r"((canopy|tree|top|mean|max|dominant|vegetation|veg) ?)*(height|hauteur|ht|hgt|h)|chm|rh ?\d{1,3}"
_RELATIVE_HEIGHT = re.compile(r"rh[ _]?(\d{1,3})(?!\d)", re.I)


@dataclass(frozen=True)
class HeightPoints:
    """The usable heights of one table or vector file, or of a set of GEDI granules."""

    source: str
    paths: list[Path]
    shapes: np.ndarray
    """Points or polygons."""
    crs: CRS
    radii_m: np.ndarray
    """0 for a polygon, and for a point that stands for one pixel."""
    heights_m: np.ndarray
    days: np.ndarray
    """NaT where the file does not say."""
    origin: str
    measure: str
    notes: list[str]


def read_height_points(sources: Sequence[str], extent: Extent, options: PairOptions) -> list[HeightPoints]:
    """Read the usable heights in the extent, of which there is at least one. All GEDI granules make one set."""
    require_length(options.height_unit)
    found = []
    granules = []
    for source in sources:
        with checked_points_file(source, extent, options.radius) as path:
            own_granules = gedi.find_granules(path, gedi.L2A)
            granules += own_granules
            if not own_granules:
                found.append(_from_rows(source, extent, options))
    if granules:
        with checked_points_file(str(granules[0].path), extent, options.radius):
            found.append(_from_gedi(granules, extent, options))
    if not any(len(points.shapes) for points in found):
        raise LandgaugeError(f"{found[0].notes[0]} Give heights that lie on {extent.name}.")
    return found


def _from_gedi(granules: list[gedi.Granule], extent: Extent, options: PairOptions) -> HeightPoints:
    named = _RELATIVE_HEIGHT.fullmatch(options.height_field or f"rh{gedi.L2A.percentile}")
    if not named or int(named[1]) > 100:
        raise LandgaugeError(f"--height-field is {options.height_field!r}. For GEDI, give rh0 to rh100.")
    percentile = int(named[1])
    source = str(granules[0].path)
    if len(granules) > 1:
        source += f" (with {len(granules) - 1} more)"
    shots = gedi.read_shots(source, granules, gedi.L2A._replace(percentile=percentile), extent)
    heights, _ = screen_heights(shots["value"])
    faults = np.where(np.isnan(heights) & (shots["fault"] == ""), "impossible height", shots["fault"])
    kept = shots[faults == ""]
    ignored = ignored_option_notes({"--crs": options.crs, "--height-unit": options.height_unit})
    return HeightPoints(
        source=source,
        paths=[granule.path for granule in granules],
        shapes=shapely.points(kept["lon"], kept["lat"]),
        crs=LONLAT,
        radii_m=np.full(len(kept), options.radius or gedi.RADIUS_M),
        heights_m=kept["value"],
        days=kept["day"],
        origin="GEDI L2A",
        measure=f"rh{percentile}",
        notes=[_count_note(source, faults), *ignored],
    )


def _from_rows(source: str, extent: Extent, options: PairOptions) -> HeightPoints:
    rows = read_located_rows(source, extent, options.crs, lambda table: _height_column(table, options.height_field)[0])
    column, own_unit = _height_column(rows.table, options.height_field)
    flags = gedi.table_faults(rows.table, gedi.L2A, column) or {}
    is_flagged = np.any(list(flags.values()), axis=0)
    heights = _read_heights(source, rows, column, own_unit, options.height_unit, is_flagged)

    relative_height = _RELATIVE_HEIGHT.match(rows.table.headings[column])
    is_point = shapely.get_dimensions(rows.shapes) == 0
    radii = options.radius or (rows.radii_m() if is_point.any() else 0.0)
    if radii is None:
        radii = gedi.RADIUS_M if relative_height else 0.0
        footprint = f"a radius of {radii} m" if relative_height else "the pixel that holds it"
        rows.notes.append(f"{source} gives no radius, so each point stands for {footprint}; see --radius.")
    radii_m = np.where(is_point, radii, 0.0)

    checks = rows.faults(extent) | flags | {"no height": np.isnan(heights), "no radius": np.isnan(radii_m)}
    faults = np.select(list(checks.values()), list(checks), "")
    kept = faults == ""
    return HeightPoints(
        source=source,
        paths=[split_layer(source)[0]],
        shapes=rows.shapes[kept],
        crs=rows.crs,
        radii_m=radii_m[kept],
        heights_m=heights[kept],
        days=_read_days(rows.table)[kept],
        origin="points",
        measure=f"rh{int(relative_height[1])}" if relative_height else "height",
        notes=[_count_note(source, faults), *rows.notes],
    )


def _height_column(table: Table, field: str | None) -> tuple[int, str | None]:
    """Return the column of heights, and the unit that its heading ends in."""
    units = "|".join(LENGTHS_M)
    if field:
        columns = table.columns_named(field)
    else:
        columns = matching_columns(table.headings, rf"({_HEIGHT})(in)?({units})?")
        if len(columns) > 1:  # a table of GEDI shots has many
            columns = matching_columns(table.headings, "rh0?98m?") or columns
    if not columns:
        raise table.missing_column_error(field, "heights, such as height_m", "canopy heights with --height-field")
    column = table.only_column(columns, "the height", "Choose one with --height-field")
    heading = normalise_heading(table.headings[column])
    unit = re.fullmatch(rf"({_HEIGHT})(in)?(?P<unit>{units})", heading.replace(" ", ""))
    unit = unit or re.fullmatch(rf".* (?P<unit>{units})", heading)
    return column, unit["unit"] if unit else None


def _read_heights(
    source: str, rows: LocatedRows, column: int, own_unit: str | None, given_unit: str | None, is_flagged: np.ndarray
) -> np.ndarray:
    """Return a column's heights in metres, in the heading's unit or else the user's. Refuse what no canopy has."""
    unit = own_unit or given_unit or "m"
    unit_m = metres_in(unit) or 1
    values = np.where(is_flagged, np.nan, rows.measurements(column))
    for code in isolated_codes(values, lambda stored: stored * unit_m, _MIN_CODE_ROWS):
        rows.drop_code(values, values == code, column)
    heights, counts = screen_heights(values * unit_m)
    if 0 < counts.impossible <= _MAX_MISTYPED_FRACTION * counts.total:
        is_impossible = np.isnan(heights) & ~np.isnan(values)
        problem = f"which is no canopy's height in {unit}. Correct it, or leave it empty"
        raise rows.table.error(rows.table.rows[is_impossible.argmax()], column, problem)

    remedy = "correct its heading" if own_unit else "pass --height-unit"
    unit_is_given = given_unit is not None and same_length(unit, given_unit)
    require_canopy(counts, f"{rows.table.headings[column]} in {source}", unit, remedy, unit_is_given=unit_is_given)
    if own_unit and given_unit and metres_in(own_unit) != metres_in(given_unit):
        rows.notes.extend(ignored_option_notes({"--height-unit": given_unit}))
    elif not (own_unit or given_unit):
        rows.notes.append(f"{source} states no unit, so metres were assumed. If it is in feet, pass --height-unit.")
    return heights


def _read_days(table: Table) -> np.ndarray:
    """Return each row's day. Days and months come in either order, so a date that ends in its year means mid-year."""
    days = np.full(len(table.rows), "NaT", "M8[D]")
    columns = matching_columns(table.headings, "(survey|acquisition|measurement)?(date|year|datetime)")
    if not columns:
        return days
    for position, row in enumerate(table.rows):
        text = row.text(columns[0])
        year = re.search(r"(?<!\d)(19|20)\d\d", text)
        if year:
            days[position] = f"{year[0]}-07-02"
            with suppress(ValueError):
                days[position] = dt.date.fromisoformat(text[:10].replace("/", "-"))
    return days


def _count_note(source: str, faults: np.ndarray) -> str:
    counts = Counter(faults.tolist())
    usable = counts.pop("", 0)
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in counts.most_common())
    return f"{source} has {usable:,} usable heights" + (f" ({reasons})." if reasons else ".")
