"""Measured biomass and its footprints, from a table, a vector file or GEDI L4A."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import shapely
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.measurements import gedi
from landgauge.measurements.coordinates import (
    AREAS_HA,
    Extent,
    LocatedRows,
    checked_points_file,
    ignored_option_notes,
    name_column,
    read_located_rows,
    unit_factor,
)
from landgauge.options.groups import SomeCrs
from landgauge.raster.grid import LONLAT
from landgauge.tables import Table, normalise_heading

MAX_AGB_T_HA = 8000
_GEDI_NOTE = "GEDI L4A biomass is itself modelled from lidar, and its footprints may lie about 10 m out of place."
_MASSES_T = {"t|mg|tonnes?|(metric )?tons?": 1.0, "kg": 1e-3, "g": 1e-6, "lbs?": 0.45359237e-3}
_BIOMASS = r"(total )?agbd?|(above ?ground ?|ag )?((live|dry|tree|woody) )*biomass[ea]?"
_QUALIFIER = r"plot|field|measured|observed|mean|live|dry|density|dm|in|(19|20)\d\d"
_DENSITY = rf"\b(?P<mass>{'|'.join(_MASSES_T)}) ?(dm )?(per )?(?P<area>{'|'.join(AREAS_HA)})( ?1)?\b"
_CARBON = r"\b(carbon\w*|agcd?|acd|(t|mg|kg|g)?c(ha|m2)?|\w*co2\w*)\b"
_OTHER_UNIT = rf"\b({'|'.join([*_MASSES_T, *AREAS_HA])}|[kc]?m ?\d?|ft ?\d?|kt|gg|yr|year|10+|per)\b"


@dataclass(frozen=True)
class Plots:
    """The usable plots on a map."""

    names: list[str]
    """From the column of ids or shot numbers, or else "line N" or "feature N"."""
    shapes: np.ndarray
    """Points or polygons, in `crs`."""
    crs: CRS
    radius_m: np.ndarray
    """NaN for polygons, which are their own footprint."""
    agb: np.ndarray
    """Above-ground biomass in t/ha."""
    kind: str
    """Either "field plots" or "GEDI L4A"."""
    dropped: list[tuple[str, str]]
    """The name of each plot that cannot be used, and the reason."""
    notes: list[str]


def read_plots(
    source: str,
    *,
    map_crs: CRS,
    bounds: tuple[float, float, float, float],
    crs: SomeCrs | None = None,
    radius: float | None = None,
    agb_field: str | None = None,
) -> Plots:
    """Read the plots centred within `bounds` (west, south, east, north in `map_crs`); there is at least one.

    `crs` is that of a table's coordinates. `radius`, in metres, replaces any plot size in the file.
    """
    extent = Extent({map_crs: bounds})
    with checked_points_file(source, extent, radius) as path:
        granules = gedi.find_granules(path, gedi.L4A)
        if granules:
            plots = _from_gedi(source, granules, extent, radius)
            plots.notes.extend(ignored_option_notes({"--crs": crs, "--agb-field": agb_field}))
        else:
            rows = read_located_rows(source, extent, crs, lambda table: _biomass_column(table, agb_field)[0])
            plots = _from_rows(rows, extent, radius, agb_field)
    if not plots.names:
        reasons = Counter(reason for _, reason in plots.dropped).most_common(3)
        found = "; ".join(f"{reason}: {count}" for reason, count in reasons) or "it has no rows of numbers"
        raise LandgaugeError(f"{source} has no usable plots ({found}). Give plots on the map that have a biomass.")
    return plots


def _from_gedi(source: str, granules: list[gedi.Granule], extent: Extent, radius: float | None) -> Plots:
    shots = gedi.read_shots(source, granules, gedi.L4A, extent)
    is_usable = shots["fault"] == ""
    kept = shots[is_usable]
    return Plots(
        names=[str(number) for number in kept["number"]],
        shapes=shapely.points(kept["lon"], kept["lat"]),
        crs=LONLAT,
        radius_m=np.full(len(kept), float(radius or gedi.RADIUS_M)),
        agb=kept["value"],
        kind="GEDI L4A",
        dropped=[(str(shot["number"]), shot["fault"]) for shot in shots[~is_usable]],
        notes=[_GEDI_NOTE],
    )


def _from_rows(rows: LocatedRows, extent: Extent, radius: float | None, agb_field: str | None) -> Plots:
    """Return one plot for each row, less those with a fault."""
    table = rows.table
    column, factor = _biomass_column(table, agb_field)
    flags = gedi.table_faults(table, gedi.L4A, column)
    kind = "field plots" if flags is None else "GEDI L4A"
    if flags is not None:
        rows.notes.append(_GEDI_NOTE)
        if not flags:
            rows.notes.append(
                f"{table.source} has none of GEDI's quality flags, so its shots were taken to be filtered."
            )
    flags = flags or {}
    agb = _read_biomass(rows, column, factor, is_flagged=np.any(list(flags.values()), axis=0))
    is_point = shapely.get_dimensions(rows.shapes) == 0
    radii = np.full(len(agb), np.nan)
    if is_point.any():
        radii = np.where(is_point, _radii(rows, radius), np.nan)

    checks = rows.faults(extent) | flags
    checks["no biomass"] = np.isnan(agb)
    checks["negative biomass"] = agb < 0
    checks["no plot size"] = is_point & ~(radii > 0)
    faults = np.select(list(checks.values()), list(checks), "").tolist()
    _mark_repeats(rows, np.nan_to_num(radii), agb, faults)
    kept = [position for position, fault in enumerate(faults) if not fault]
    names = _plot_names(table, kept, rows.notes)
    return Plots(
        names=[names[position] for position in kept],
        shapes=rows.shapes[kept],
        crs=rows.crs,
        radius_m=radii[kept],
        agb=agb[kept],
        kind=kind,
        dropped=[(name, fault) for name, fault in zip(names, faults, strict=True) if fault],
        notes=rows.notes,
    )


def _mark_repeats(rows: LocatedRows, radii: np.ndarray, agb: np.ndarray, faults: list[str]) -> None:
    """Give a fault to each row that repeats an earlier one, and refuse two biomasses for one footprint."""
    places = [row.place for row in rows.table.rows]
    first: dict[tuple[bytes, float], int] = {}
    for position, shape in enumerate(rows.shapes):
        if faults[position]:
            continue
        earlier = first.setdefault((shape.normalize().wkb, radii[position]), position)
        if agb[earlier] != agb[position]:
            raise LandgaugeError(
                f"{rows.table.source}: {places[earlier]} and {places[position]} have the same footprint but "
                f"{agb[earlier]:g} and {agb[position]:g} t/ha. Keep one row for each plot, from nearest the image's "
                "date."
            )
        if earlier != position:
            faults[position] = f"repeats {places[earlier]}"


def _plot_names(table: Table, kept: list[int], notes: list[str]) -> list[str]:
    """Return a name for each row, which is unique among those that are kept."""
    column = name_column(table)
    names = [row.place if column is None or row.text(column) in ("", "nan") else row.text(column) for row in table.rows]
    counts = Counter(names[position] for position in kept)
    shared = [position for position in kept if counts[names[position]] > 1]
    if shared:
        notes.append(f"{len(shared)} plots share a name, such as {names[shared[0]]!r}, but not a footprint; all count.")
    for position in shared:
        names[position] += f" ({table.rows[position].place})"
    return names


def _radii(rows: LocatedRows, radius: float | None) -> np.ndarray | float:
    radii = radius or rows.radii_m()
    if radii is not None:
        return radii
    rows.notes.append(f"The plots have no radius or area, so a radius of {gedi.RADIUS_M} m was used; see --radius.")
    return gedi.RADIUS_M


def _read_biomass(rows: LocatedRows, column: int, factor: float | None, is_flagged: np.ndarray) -> np.ndarray:
    """Return the biomass in t/ha. The rows that GEDI has flagged may hold anything."""
    heading = rows.table.headings[column]
    if factor is None:
        rows.notes.append(f"{heading} was taken to be in t/ha.")
    elif factor != 1:
        rows.notes.append(f"{heading} was converted to t/ha.")
    agb = rows.measurements(column) * (factor or 1)
    is_too_high = (agb > MAX_AGB_T_HA) & ~is_flagged
    if is_too_high.any():
        problem = f"which is over {MAX_AGB_T_HA:,} t/ha. Correct it, or put its unit in the heading, as in agb_kg_ha"
        raise rows.table.error(rows.table.rows[is_too_high.argmax()], column, problem)
    return agb


def _biomass_column(table: Table, field: str | None) -> tuple[int, float | None]:
    """Return the column of biomass, and its factor to t/ha if the heading has a unit."""
    # A space goes between a name and a unit that is joined to it, as in AGBMgHa.
    headings = [re.sub(r"\b(agbd?+|biomass[ea]?+)(?=\w)", r"\1 ", normalise_heading(each)) for each in table.headings]
    if field:
        columns = table.columns_named(field)
    else:
        columns = [column for column, heading in enumerate(headings) if _is_biomass(heading)]
    if not columns:
        for column, heading in enumerate(headings):
            if not field and re.match(rf"({_BIOMASS}|carbon|agc)\b", heading):
                _biomass_factor(table, column, heading)  # the error of a near miss explains more than a list of columns
        raise table.missing_column_error(
            field, "biomass, such as agb_t_ha", "above-ground biomass per area with --agb-field"
        )
    column = table.only_column(columns, "the biomass", "Give them different names, and choose one with --agb-field")
    return column, _biomass_factor(table, column, headings[column])


def _is_biomass(heading: str) -> bool:
    words = re.sub(rf"{_DENSITY}|\b({_QUALIFIER})\b", "", heading).split()
    return bool(re.fullmatch(rf"({_BIOMASS})( (per )?ha)?", " ".join(words)))


def _biomass_factor(table: Table, column: int, heading: str) -> float | None:
    """Return the factor from a heading's unit to t/ha, or None if it has none. Refuse any other quantity."""
    start = f"{table.source}: {table.headings[column]!r}"
    if re.search(_CARBON, heading):
        raise LandgaugeError(
            f"{start} is carbon, not biomass. Give dry biomass (carbon divided by its fraction, usually 0.47) "
            "in a column headed agb_t_ha."
        )
    unit = re.search(_DENSITY, heading)
    if re.search(_OTHER_UNIT, re.sub(_DENSITY if unit else r"\b(per )?ha$", "", heading, count=1)):
        raise LandgaugeError(
            f"{start} is not in a known unit of biomass per area. Give t/ha, Mg/ha, kg/ha or kg/m2, "
            "dividing a plot's total by its area."
        )
    if not unit:
        return None
    if unit["area"].startswith("ac") and unit["mass"] in ("t", "ton", "tons"):
        raise LandgaugeError(f"{start} could be in short or metric tons. Convert it to t/ha or lb/acre.")
    return unit_factor(_MASSES_T, unit["mass"]) / unit_factor(AREAS_HA, unit["area"])
