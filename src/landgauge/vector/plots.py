"""Measured biomass and its footprints, from a table, a vector file or GEDI L4A."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import rasterio
import shapely
from pyproj import Transformer
from pyproj.exceptions import ProjError
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.raster.grid import LONLAT
from landgauge.vector import gedi, headings, tables
from landgauge.vector.features import read_features, repaired, split_layer
from landgauge.vector.tables import Row, Table

DEFAULT_RADIUS_M = 12.5  # that of a GEDI footprint
MAX_RADIUS_M, MAX_AGB_T_HA = 1000, 8000
_FILLS = (-9999, -99999)
_SUMMARY = re.compile(r"((grand |sub-?)?totals?|sum|mean|average|median|min|max|sd|st ?dev):?", re.I)


@dataclass(frozen=True)
class Plots:
    """The usable plots on a map."""

    names: list[str]  # the id column or shot number, else "line N" or "feature N"
    shapes: np.ndarray  # points or polygons, in `crs`
    crs: CRS
    radius_m: np.ndarray  # NaN for polygons, which are their own footprint
    agb: np.ndarray  # above-ground biomass, t/ha
    kind: str  # "field plots" or "GEDI L4A"
    dropped: list[tuple[str, str]]  # name and reason
    notes: list[str]


@dataclass(frozen=True)
class _Extent:
    crs: CRS
    bounds: tuple[float, float, float, float]

    def holds(self, crs: CRS, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        if crs != self.crs:  # pyproj fails point by point, where rasterio would fail for all
            move = Transformer.from_crs(crs.to_wkt(), self.crs.to_wkt(), always_xy=True)
            xs, ys = np.array(move.transform(xs.tolist(), ys.tolist()))
        west, south, east, north = self.bounds
        if self.crs.is_geographic:
            xs = west + (np.where(np.abs(xs) <= 360, xs, np.nan) - west) % 360
        return (west <= xs) & (xs <= east) & (south <= ys) & (ys <= north)


def read_plots(
    source: str,
    *,
    map_crs: CRS,
    bounds: tuple[float, float, float, float],
    crs: str | None = None,
    radius: float | None = None,
    agb_field: str | None = None,
) -> Plots:
    """The plots centred within `bounds` (west, south, east, north in `map_crs`); there is at least one.

    `crs` is that of a table's coordinates. `radius`, in metres, replaces any plot size in the file.
    """
    path, sheet = split_layer(source)
    if not path.exists():
        raise LandgaugeError(f"{path} does not exist. Check the path.")
    if radius is not None and not 0 < radius <= MAX_RADIUS_M:
        raise LandgaugeError(f"--radius is {radius:g}. Give the plots' radius in metres, up to {MAX_RADIUS_M}.")
    extent = _Extent(map_crs, bounds)
    try:
        if granules := gedi.find_granules(path):
            plots, unused = _from_gedi(source, granules, extent, radius), {"--crs": crs, "--agb-field": agb_field}
        elif path.is_file() and path.suffix.lower() in tables.TEXT_SUFFIXES + tables.WORKBOOK_SUFFIXES:
            plots, unused = _from_table(_table(path, sheet), extent, _stated_crs(crs), radius, agb_field), {}
        else:
            plots, unused = _from_features(source, extent, radius, agb_field), {"--crs": crs}
    except ProjError as error:
        raise LandgaugeError(f"The CRS of {source} cannot be converted to the map's. Check both CRSs.") from error
    if not plots.names:
        reasons = Counter(reason for _, reason in plots.dropped).most_common(3)
        found = "; ".join(f"{reason}: {count}" for reason, count in reasons) or "it has no rows of numbers"
        raise LandgaugeError(f"{source} has no usable plots ({found}). Give plots on the map that have a biomass.")
    plots.notes.extend(f"{option} is ignored, as the file states its own." for option in unused if unused[option])
    return plots


def _from_gedi(source: str, granules: list[gedi.Granule], extent: _Extent, radius: float | None) -> Plots:
    shots = gedi.read_shots(granules, lambda lon, lat: extent.holds(LONLAT, lon, lat))
    if not shots:
        raise LandgaugeError(f"{source} has no GEDI shots on the map. Give granules that cross the mapped area.")
    kept: dict[int, gedi.Shot] = {}
    dropped = []
    for shot in shots:
        if fault := shot.fault or ("repeated shot" if shot.number in kept else ""):
            dropped.append((str(shot.number), fault))
        else:
            kept[shot.number] = shot
    lon, lat, agb = np.array([(shot.lon, shot.lat, shot.agb) for shot in kept.values()]).reshape(-1, 3).T
    radii = np.full(len(kept), float(radius or DEFAULT_RADIUS_M))
    notes = ["GEDI L4A biomass is itself modelled from lidar, and its footprints may lie about 10 m out of place."]
    return Plots(list(map(str, kept)), shapely.points(lon, lat), LONLAT, radii, agb, "GEDI L4A", dropped, notes)


def _from_features(source: str, extent: _Extent, radius: float | None, agb_field: str | None) -> Plots:
    features = read_features(source)
    tables.check_length(source, len(features.shapes))
    shapes = features.shapes.copy()
    is_area = shapely.get_dimensions(shapes) == 2
    is_point = (shapely.get_dimensions(shapes) == 0) & (shapely.get_num_coordinates(shapes) == 1)
    shapes[is_area] = repaired(shapes[is_area])
    shapes[is_point] = shapely.centroid(shapes[is_point])
    shapes[~(is_area | is_point) | shapely.is_empty(shapes)] = None
    columns = [values.tolist() for values in features.fields.values()]
    rows = [Row(f"feature {at + 1}", [tables.as_cell(each[at]) for each in columns]) for at in range(len(shapes))]
    table = Table(source, list(features.fields), rows)
    return _field_plots(table, shapes, features.crs, extent, radius, agb_field, "not one point or a polygon", [])


def _table(path: Path, sheet: str | None) -> Table:
    found = {
        name: table for name, table in tables.read_tables(path, headings.is_header).items() if sheet in (None, name)
    }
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
            crs = CRS.from_user_input(int(text) if text.isdigit() else text)
        if crs.is_geographic or crs.is_projected:
            return crs
    except ValueError:
        pass
    raise LandgaugeError(f"--crs is {text!r}, which is not a known map CRS. Give a code such as EPSG:32631.")


def _from_table(table: Table, extent: _Extent, stated: CRS | None, radius: float | None, field: str | None) -> Plots:
    lonlat, xy = (headings.coordinate_columns(table.headings, *axes) for axes in (("lon", "lat"), ("x", "y")))
    if not (lonlat or xy):  # the row of units spoilt them
        raise LandgaugeError(f"{table.source} has coordinates in an unknown unit. Give decimal degrees or metres.")
    pair = xy if xy and (not lonlat or (stated and stated.is_projected)) else lonlat
    columns = [headings.only(table, candidates, "the same coordinate") for candidates in pair]
    table, notes = _without_remarks(table, [*columns, headings.biomass_column(table, field)[0]])
    xs, ys = (_numbers(table, column) for column in columns)
    placed = np.isfinite(xs) & np.isfinite(ys)
    beyond = placed & ((np.abs(xs) > 360) | (np.abs(ys) > 90))
    fit_degrees = 2 * np.sum((np.abs(xs) <= 180) & (np.abs(ys) <= 180)) >= placed.sum()
    if stated and (pair is xy or stated.is_geographic or not fit_degrees):
        crs, why = stated, "from --crs"
    elif pair is lonlat or (fit_degrees and not extent.holds(extent.crs, xs, ys).any()):
        crs, why = LONLAT, "longitude and latitude"
    else:
        crs, why = extent.crs, "the map's CRS"
    x_name, y_name = (table.headings[column] for column in columns)
    taken = f"{x_name} and {y_name} were read as {crs.to_string()[:60]} ({why})"
    inside = extent.holds(crs, xs, ys).sum()
    if extent.holds(crs, ys, xs).sum() > 2 * inside:
        raise LandgaugeError(
            f"{table.source}: {x_name} and {y_name} look swapped, since the plots lie on the map only the other "
            "way round. Exchange the two headings."
        )
    if crs.is_geographic and beyond.any():
        at = int(beyond.argmax())
        problem = "which is not in degrees. Correct it, or give the coordinates' CRS with --crs"
        raise table.error(table.rows[at], columns[int(abs(ys[at]) > 90)], problem)
    if placed.any() and not inside:
        raise LandgaugeError(f"{table.source} has no plots on the map. {taken}: if that is wrong, give --crs.")
    if pair is xy or stated:
        notes.append(f"{taken}.")
    points = shapely.points(np.where(xs > 180, xs - 360, xs) if crs.is_geographic else xs, ys)
    points[~placed] = None
    return _field_plots(table, points, crs, extent, radius, field, "no coordinates", notes)


def _without_remarks(table: Table, needed: list[int]) -> tuple[Table, list[str]]:
    """Subheadings, footers and totals are not plots. A row that is only missing its values is."""

    def is_remark(row: Row) -> bool:
        if _SUMMARY.fullmatch(row.text(0)) or (name is not None and _SUMMARY.fullmatch(row.text(name))):
            return True
        cells = [row.cell(column) for column in needed]
        if numbers := sum(bool(tables.readings(cell)) for cell in cells):
            return numbers == 1 and ": " in row.text(0)  # as in "Source: survey, 2024"
        if all(map(tables.is_missing, cells)):
            return not any(cells) and (name is None or not re.fullmatch(r"(\w+ )?\S*\d\S*", row.text(name)))
        return not all(cells) or not re.search(r"\d", row.text(needed[0]))

    name = headings.name_column(table)
    remarks = dict.fromkeys(row.place for row in table.rows if is_remark(row))
    listed = ", ".join(list(remarks)[:5]) + (f" and {len(remarks) - 5} more" if len(remarks) > 5 else "")
    rows = [row for row in table.rows if row.place not in remarks]
    return replace(table, rows=rows), [f"Skipped as text or totals: {listed}."] if remarks else []


def _field_plots(
    table: Table,
    shapes: np.ndarray,
    crs: CRS,
    extent: _Extent,
    radius: float | None,
    agb_field: str | None,
    unplaced: str,
    notes: list[str],
) -> Plots:
    """One plot for each row, less those with a fault. `unplaced` is the fault of a row whose shape is None."""
    agb = _biomass(table, agb_field, notes)
    is_point = shapely.get_dimensions(shapes) == 0
    radii = np.where(is_point, _radii(table, radius, notes) if is_point.any() else np.nan, np.nan)
    centres = shapely.centroid(shapes)
    checks = {
        unplaced: shapely.is_missing(shapes),
        "outside the map": ~extent.holds(crs, shapely.get_x(centres), shapely.get_y(centres)),
        "no biomass": np.isnan(agb),
        "negative biomass": agb < 0,
        "no plot size": is_point & ~(radii > 0),
    }
    faults = np.select(list(checks.values()), list(checks), "").tolist()
    first: dict[tuple[bytes, float], int] = {}
    for at in [at for at, fault in enumerate(faults) if not fault]:
        earlier = first.setdefault((shapes[at].normalize().wkb, radii[at] if is_point[at] else 0), at)
        if agb[earlier] != agb[at]:
            raise LandgaugeError(
                f"{table.source}: {table.rows[earlier].place} and {table.rows[at].place} have the same footprint but "
                f"{agb[earlier]:g} and {agb[at]:g} t/ha. Keep one row for each plot, from nearest the image's date."
            )
        faults[at] = f"repeats {table.rows[earlier].place}" if earlier != at else ""
    kept = list(first.values())
    names = _names(table, kept, notes)
    dropped = [(name, fault) for name, fault in zip(names, faults, strict=True) if fault]
    return Plots([names[at] for at in kept], shapes[kept], crs, radii[kept], agb[kept], "field plots", dropped, notes)


def _names(table: Table, kept: list[int], notes: list[str]) -> list[str]:
    column = headings.name_column(table)
    names = [
        row.place if column is None or str(row.cell(column)) in ("", "nan") else row.text(column) for row in table.rows
    ]
    counts = Counter(names[at] for at in kept)
    if shared := [at for at in kept if counts[names[at]] > 1]:
        notes.append(f"{len(shared)} plots share a name, such as {names[shared[0]]!r}, but not a footprint; all count.")
    for at in shared:
        names[at] += f" ({table.rows[at].place})"
    return names


def _biomass(table: Table, field: str | None, notes: list[str]) -> np.ndarray:
    column, factor = headings.biomass_column(table, field)
    if factor != 1:
        notes.append(f"{table.headings[column]} was {'converted to' if factor else 'taken to be in'} t/ha.")
    agb = _numbers(table, column) * (factor or 1)
    if (excess := agb > MAX_AGB_T_HA).any():
        problem = f"which is over {MAX_AGB_T_HA:,} t/ha. Correct it, or put its unit in the heading, as in agb_kg_ha"
        raise table.error(table.rows[excess.argmax()], column, problem)
    return agb


def _radii(table: Table, radius: float | None, notes: list[str]) -> np.ndarray | float:
    if radius:
        return radius
    if not (size := headings.size_column(table)):
        notes.append(f"The plots have no radius or area, so a radius of {DEFAULT_RADIUS_M} m was used; see --radius.")
        return DEFAULT_RADIUS_M
    column, factor, is_area = size
    sizes = np.maximum(_numbers(table, column) * factor, 0)
    radii = np.sqrt(sizes / math.pi) if is_area else sizes
    if (excess := radii > MAX_RADIUS_M).any():
        problem = f"which makes a radius of over {MAX_RADIUS_M} m. Correct it or its unit, or give --radius"
        raise table.error(table.rows[excess.argmax()], column, problem)
    if is_area:
        notes.append(f"Each plot was taken as a circle with the area in {table.headings[column]}.")
    return radii


def _numbers(table: Table, column: int) -> np.ndarray:
    values = np.array(table.numbers(column))
    return np.where(np.isin(values, _FILLS), np.nan, values)
