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

from landgauge import tables
from landgauge.errors import LandgaugeError
from landgauge.inputs import split_layer
from landgauge.measurements import columns, gedi
from landgauge.measurements.coordinates import Extent, ignored, numbers, placing, read_located_rows
from landgauge.measurements.height_values import metres_in, require_canopy, require_length, same_length, screen_heights
from landgauge.options.groups import PairOptions
from landgauge.raster.grid import LONLAT

_MAX_SLIPS = 0.05  # with more impossible heights than this, the unit is the likelier fault
_RELATIVE_HEIGHT = re.compile(r"rh[ _]?(\d{1,3})(?!\d)", re.I)


@dataclass(frozen=True)
class HeightOptions:
    """TRANSITIONAL: use `PairOptions`."""

    unit: str | None = None
    date: dt.date | None = None
    field: str | None = None
    radius_m: float | None = None
    crs: str | None = None
    height_unit = property(lambda self: self.unit)
    height_field = property(lambda self: self.field)
    radius = property(lambda self: self.radius_m)


@dataclass(frozen=True)
class HeightPoints:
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
    """The usable ones in the extent, of which there is at least one. All GEDI granules make one set."""
    require_length(options.height_unit)
    found, granules = [], []
    for source in sources:
        with placing(source, extent, options.radius) as path:
            granules += (own := gedi.find_granules(path, gedi.L2A))
            if not own:
                found.append(_from_rows(source, extent, options))
    if granules:
        with placing(str(granules[0].path), extent, options.radius):
            found.append(_from_gedi(granules, extent, options))
    if not any(len(points.shapes) for points in found):
        raise LandgaugeError(f"{found[0].notes[0]} Give heights that lie on {extent.name}.")
    return found


def _from_gedi(granules: list[gedi.Granule], extent: Extent, options: PairOptions) -> HeightPoints:
    named = _RELATIVE_HEIGHT.fullmatch(options.height_field or f"rh{gedi.L2A.percentile}")
    if not named or int(named[1]) > 100:
        raise LandgaugeError(f"--height-field is {options.height_field!r}. For GEDI, give rh0 to rh100.")
    source = str(granules[0].path) + (f" (with {len(granules) - 1} more)" if granules[1:] else "")
    shots = gedi.read_shots(source, granules, gedi.L2A._replace(percentile=int(named[1])), extent)
    heights = screen_heights(shots["value"])[0]
    faults = np.where(np.isnan(heights) & (shots["fault"] == ""), "impossible height", shots["fault"])
    kept = shots[faults == ""]
    return HeightPoints(
        source,
        [granule.path for granule in granules],
        shapely.points(kept["lon"], kept["lat"]),
        LONLAT,
        np.full(len(kept), options.radius or gedi.RADIUS_M),
        kept["value"],
        kept["day"],
        "GEDI L2A",
        f"rh{int(named[1])}",
        [_tally(source, faults), *ignored({"--crs": options.crs, "--height-unit": options.height_unit})],
    )


def _from_rows(source: str, extent: Extent, options: PairOptions) -> HeightPoints:
    placed = read_located_rows(
        source, extent, options.crs, lambda table: columns.height_column(table, options.height_field)[0]
    )
    column, own_unit = columns.height_column(placed.table, options.height_field)
    heading, unit = placed.table.headings[column], own_unit or options.height_unit or "m"
    flags = gedi.table_faults(placed.table, gedi.L2A, column) or {}
    is_flagged = np.any(list(flags.values()), axis=0)
    stated = np.where(is_flagged, np.nan, numbers(placed.table, column)) * (metres_in(unit) or 1)
    heights, counts = screen_heights(stated)
    if 0 < counts[1] <= _MAX_SLIPS * counts[0]:
        row = placed.table.rows[(np.isnan(heights) & ~np.isnan(stated)).argmax()]
        raise placed.table.error(row, column, f"which is no canopy's height in {unit}. Correct it, or leave it empty")
    remedy = "correct its heading" if own_unit else "pass --height-unit"
    unit_is_stated = options.height_unit is not None and same_length(unit, options.height_unit)
    require_canopy(counts, f"{heading} in {source}", unit, remedy, unit_is_stated=unit_is_stated)
    if own_unit and options.height_unit and metres_in(own_unit) != metres_in(options.height_unit):
        placed.notes.extend(ignored({"--height-unit": options.height_unit}))
    elif not (own_unit or options.height_unit):
        placed.notes.append(f"{source} states no unit, so metres were assumed. If it is in feet, pass --height-unit.")

    relative, is_point = _RELATIVE_HEIGHT.match(heading), shapely.get_dimensions(placed.shapes) == 0
    radii = options.radius or (placed.stated_radii() if is_point.any() else 0.0)
    if radii is None:
        radii = gedi.RADIUS_M if relative else 0.0
        footprint = f"a radius of {radii} m" if relative else "the pixel that holds it"
        placed.notes.append(f"{source} gives no radius, so each point stands for {footprint}; see --radius.")
    radii = np.where(is_point, radii, 0.0)
    checks = placed.faults(extent) | flags | {"no height": np.isnan(heights), "no radius": np.isnan(radii)}
    faults = np.select(list(checks.values()), list(checks), "")
    kept = faults == ""
    return HeightPoints(
        source,
        [split_layer(source)[0]],
        placed.shapes[kept],
        placed.crs,
        radii[kept],
        heights[kept],
        _days(placed.table)[kept],
        "points",
        f"rh{int(relative[1])}" if relative else "height",
        [_tally(source, faults), *placed.notes],
    )


def _days(table: tables.Table) -> np.ndarray:
    """Only the year of a date that does not start with it, as days and months come in either order."""
    days = np.full(len(table.rows), "NaT", "M8[D]")
    for column in columns.matching(table.headings, "(survey|acquisition|measurement)?(date|year|datetime)")[:1]:
        for at, row in enumerate(table.rows):
            if year := re.search(r"(?<!\d)(19|20)\d\d", row.text(column)):
                days[at] = f"{year[0]}-07-02"
                with suppress(ValueError):
                    days[at] = dt.date.fromisoformat(row.text(column)[:10].replace("/", "-"))
    return days


def _tally(source: str, faults: np.ndarray) -> str:
    counts = Counter(faults.tolist())
    usable = counts.pop("", 0)
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in counts.most_common())
    return f"{source} has {usable:,} usable heights" + (f" ({reasons})." if reasons else ".")
