"""Measured biomass and its footprints, from a table, a vector file or GEDI L4A."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import shapely
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.measurements import columns, gedi
from landgauge.measurements.coordinates import Extent, LocatedRows, ignored, numbers, placing, read_located_rows
from landgauge.raster.grid import LONLAT
from landgauge.tables import Table

MAX_AGB_T_HA = 8000
_GEDI_NOTE = "GEDI L4A biomass is itself modelled from lidar, and its footprints may lie about 10 m out of place."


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
    extent = Extent({map_crs: bounds})
    with placing(source, extent, radius) as path:
        if granules := gedi.find_granules(path, gedi.L4A):
            plots = _from_gedi(source, granules, extent, radius)
            plots.notes.extend(ignored({"--crs": crs, "--agb-field": agb_field}))
        else:
            placed = read_located_rows(source, extent, crs, lambda table: columns.biomass_column(table, agb_field)[0])
            plots = _field_plots(placed, extent, radius, agb_field)
    if not plots.names:
        reasons = Counter(reason for _, reason in plots.dropped).most_common(3)
        found = "; ".join(f"{reason}: {count}" for reason, count in reasons) or "it has no rows of numbers"
        raise LandgaugeError(f"{source} has no usable plots ({found}). Give plots on the map that have a biomass.")
    return plots


def _from_gedi(source: str, granules: list[gedi.Granule], extent: Extent, radius: float | None) -> Plots:
    shots = gedi.read_shots(source, granules, gedi.L4A, extent)
    usable = shots["fault"] == ""
    kept, dropped = shots[usable], [(str(number), fault) for number, fault in shots[~usable][["number", "fault"]]]
    radii = np.full(len(kept), float(radius or gedi.RADIUS_M))
    names, points = list(map(str, kept["number"])), shapely.points(kept["lon"], kept["lat"])
    return Plots(names, points, LONLAT, radii, kept["value"], "GEDI L4A", dropped, [_GEDI_NOTE])


def _field_plots(placed: LocatedRows, extent: Extent, radius: float | None, agb_field: str | None) -> Plots:
    """One plot for each row, less those with a fault."""
    table, shapes, crs, notes = placed.table, placed.shapes, placed.crs, placed.notes
    flags = gedi.table_faults(table, gedi.L4A, columns.biomass_column(table, agb_field)[0])
    kind = "field plots" if flags is None else "GEDI L4A"
    if flags is not None:
        notes.append(_GEDI_NOTE)
        if not flags:
            notes.append(f"{table.source} has none of GEDI's quality flags, so its shots were taken to be filtered.")
    flags = flags or {}
    agb = _biomass(table, agb_field, notes, np.any(list(flags.values()), axis=0))
    is_point = shapely.get_dimensions(shapes) == 0
    radii = np.where(is_point, _radii(placed, radius) if is_point.any() else np.nan, np.nan)
    checks = (
        placed.faults(extent)
        | flags
        | {
            "no biomass": np.isnan(agb),
            "negative biomass": agb < 0,
            "no plot size": is_point & ~(radii > 0),
        }
    )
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
    return Plots([names[at] for at in kept], shapes[kept], crs, radii[kept], agb[kept], kind, dropped, notes)


def _names(table: Table, kept: list[int], notes: list[str]) -> list[str]:
    column = columns.name_column(table)
    names = [row.place if column is None or row.text(column) in ("", "nan") else row.text(column) for row in table.rows]
    counts = Counter(names[at] for at in kept)
    if shared := [at for at in kept if counts[names[at]] > 1]:
        notes.append(f"{len(shared)} plots share a name, such as {names[shared[0]]!r}, but not a footprint; all count.")
    for at in shared:
        names[at] += f" ({table.rows[at].place})"
    return names


def _biomass(table: Table, field: str | None, notes: list[str], is_flagged: np.ndarray) -> np.ndarray:
    column, factor = columns.biomass_column(table, field)
    if factor != 1:
        notes.append(f"{table.headings[column]} was {'converted to' if factor else 'taken to be in'} t/ha.")
    agb = numbers(table, column) * (factor or 1)
    if (excess := (agb > MAX_AGB_T_HA) & ~is_flagged).any():
        problem = f"which is over {MAX_AGB_T_HA:,} t/ha. Correct it, or put its unit in the heading, as in agb_kg_ha"
        raise table.error(table.rows[excess.argmax()], column, problem)
    return agb


def _radii(placed: LocatedRows, radius: float | None) -> np.ndarray | float:
    if (radii := radius or placed.stated_radii()) is not None:
        return radii
    placed.notes.append(f"The plots have no radius or area, so a radius of {gedi.RADIUS_M} m was used; see --radius.")
    return gedi.RADIUS_M
