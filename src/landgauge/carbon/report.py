"""MERGED: rewrite this docstring.

The report's rows as CSV and GeoPackage.

What a reader must know before quoting a report's totals.

`landgauge report`.
"""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
import shapely

from landgauge import parsing
from landgauge.carbon.change import Comparison
from landgauge.carbon.map_file import MapFile
from landgauge.carbon.page import percent, render_page
from landgauge.carbon.totals import ReportLayers, basis_of, columns
from landgauge.carbon.zonal_sums import BLOCK, ZonalSums, Zones, read_zones, zonal_sums
from landgauge.errors import LandgaugeError
from landgauge.inputs import split_layer
from landgauge.options.per_command import ReportOptions
from landgauge.outputs import check_output, guarded, write_together
from landgauge.physics.allometry import Roots
from landgauge.raster.file import reading
from landgauge.tables import TableRecord, as_csv
from landgauge.vector.mask import open_mask

_NOTABLE_NOVELTY = 0.3
_NOTABLE_EXTRAPOLATION = 0.1
_MIN_REPRESENTED = 0.5
_MAX_NAMED_ZONES = 5


def rows_of(table: Mapping[str, Any]) -> list[TableRecord]:
    """With None for a missing value."""
    lists = [[_plain(value) for value in _array(column).tolist()] for column in table.values()]
    return [dict(zip(table, values, strict=True)) for values in zip(*lists, strict=True)]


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


def report_notes(rows: Sequence[TableRecord], total: TableRecord, layers: ReportLayers, found: ZonalSums) -> list[str]:
    """Return the caveats of a report whose zones are `rows`."""
    agb = max(found.sums["agb"][-1], 1e-30)
    novel = found.sums["novel agb"][-1] / agb
    taller = found.sums["extrapolated agb"][-1] / agb
    source = layers.source
    basis = basis_of(layers)
    notes = []
    if not source.has_biomass:
        notes.append("The map has no biomass or carbon. Make it with --model or --height to get totals.")
    elif not basis.calibrated:
        covers = f" Intervals cover {basis.interval_covers}." if layers.map_errors else ""
        notes.append(
            f"The allometry is {basis.allometry}: it was not fitted to plots here, and can be wrong by a large "
            f"factor.{covers} Run `landgauge calibrate` with field plots before relying on these totals."
        )
    if layers.missing_bands:
        notes.append(_missing_bands_note(layers))
    if incomplete := sum(row["coverage"] in ("partial", "none") and row["area_ha"] > 0 for row in rows):
        notes.append(
            f"{incomplete} of {len(rows)} zones are not wholly mapped (cloud, no data, or off the map). "
            "Their totals are for the mapped part only."
        )
    if source.fitted and taller > _NOTABLE_EXTRAPOLATION:
        notes.append(
            f"{percent(taller)} of the biomass is in trees taller than any in the plots "
            f"({source.fitted.height_range_m[1]:.1f} m), so the intervals are wider. Add plots in tall stands."
        )
    if source.fitted and source.has_biomass:
        notes += _representation_notes(rows, total, layers)
    elif novel > _NOTABLE_NOVELTY and layers.map_errors and not layers.missing_bands:
        notes.append(
            f"This ground is {percent(novel)} new to the model: far from its training ground, of another date, or "
            "unlike it. The intervals are wider for that; heights measured here would narrow them."
        )
    if layers.comparison and not layers.between_dates:
        notes.append("Too little forest is stable between the maps to measure their error, so change has no interval.")
    return notes


def _missing_bands_note(layers: ReportLayers) -> str:
    if "agb_sd" in layers.missing_bands:
        outcome = "height error is unknown and totals have no interval"
    else:
        outcome = "the intervals take all of its ground as new to the model"
    return f"The map lacks {', '.join(layers.missing_bands)}, so {outcome}. Make it again with `landgauge map`."


def _representation_notes(rows: Sequence[TableRecord], total: TableRecord, layers: ReportLayers) -> list[str]:
    """Name the ground that the plots do not speak for."""
    source = layers.source
    assert source.fitted is not None
    if layers.missing_bands:
        return []
    if source.uncertainty:
        outcome = "There the intervals keep the model's error on new ground."
    else:
        outcome = "There the intervals assume that the plots' allometry still holds."
    if not source.fitted.survey:
        return [
            "The allometry does not record where its plots are, so no ground counts as represented by them. "
            "Run `landgauge calibrate` and `map` again to have the plots count."
        ]
    if not layers.representation:
        return [
            "The plots were compared with other imagery, so they represent none of this map, and the intervals keep "
            "the model's error on new ground. Run `landgauge calibrate` on a map of this imagery."
        ]
    lacking = [row for row in rows if row["agb_t"] and row["represented_share"] < _MIN_REPRESENTED]
    if not lacking:
        return []
    lacking.sort(key=lambda row: row["agb_t"], reverse=True)
    names = ", ".join(str(row["zone"]) for row in lacking[:_MAX_NAMED_ZONES])
    if len(lacking) > _MAX_NAMED_ZONES:
        names += f" and {len(lacking) - _MAX_NAMED_ZONES} more"
    return [
        f"The plots do not represent {percent(1 - total['represented_share'])} of the biomass, which is far from them "
        f"or unlike them. That is most of {len(lacking)} of {len(rows)} zones: {names}. {outcome} "
        "Add plots on that ground."
    ]


@guarded
def write_report(options: ReportOptions) -> dict[str, Any]:
    """Totals with 90% intervals for each zone, as an HTML page with a CSV and a GeoPackage beside it."""
    page = parsing.path(options.output)
    if page.suffix.lower() not in (".html", ".htm"):
        raise LandgaugeError(f"{page} would be a web page. End its name in .html; a .csv and a .gpkg go beside it.")
    if options.stable and not options.since:
        raise LandgaugeError("--stable is the unchanged ground between two maps. Pass the earlier one as --since.")
    files = {"output": page, "csv": page.with_suffix(".csv"), "geopackage": page.with_suffix(".gpkg")}
    masking = open_mask(options.mask, options.classes)
    stable = open_mask(options.stable, option="--stable")
    inputs = [split_layer(str(parsing.path(path)))[0] for path in (options.map, options.zones, options.since) if path]
    inputs += [path for each in (masking, stable) if each for path in each.paths]
    for path in files.values():
        check_output(path, overwrite=True, inputs=inputs)
    _spare_other_files(files)
    for path in files.values():
        check_output(path, overwrite=options.overwrite)
    root_ratios = None if options.roots is None else Roots.parse(options.roots)

    source = MapFile(parsing.path(options.map))
    comparison = Comparison(source, MapFile(parsing.path(options.since))) if options.since else None
    maps = [source, *([comparison.earlier] if comparison else [])]
    with reading(sum(each.file.row_bytes(BLOCK[0]) for each in maps if each.file.is_striped)):
        notes = comparison.check() if comparison else []
        parcels = read_zones(str(options.zones), options.id_field, source.grid, source)
        kept = masking.on(source.grid) if masking else None
        unchanged = stable.on(source.grid) if stable else None
        for each in filter(None, (kept, unchanged)):
            each.require_overlap(source)
        layers = ReportLayers(source, kept, comparison, comparison.measure_error(unchanged) if comparison else None)
        found = zonal_sums(parcels.outlines, source.grid, layers.read, layers.correlations)
        table = {"zone": [*parcels.names, "all zones"], **columns(found, layers, parcels.off_map_ha, root_ratios)}
        *rows, total = rows_of(table)
        if kept and total["coverage"] == "excluded":
            raise LandgaugeError(
                f"The mask {options.mask} keeps no ground in any zone. Check it, and the codes in --classes."
            )
        notes = report_notes(rows, total, layers, found) + parcels.notes + notes
        notes += [note for ground in (masking, stable) if ground for note in ground.notes]
        contents = {
            "csv": as_csv(rows),
            "geopackage": as_geopackage(table, parcels),
            "output": render_page(rows, total, parcels, layers, root_ratios, masking, notes),
        }
    write_together({files[role]: content for role, content in contents.items()})
    return {**{role: str(path) for role, path in files.items()}, "total": total, "zones": rows, "notes": notes}


def _spare_other_files(files: dict[str, Path]) -> None:
    """The user named only the page, so --overwrite does not reach a table that no report wrote."""
    start = b""
    if files["csv"].exists():
        with files["csv"].open("rb") as table:
            start = table.read(32)
    for path in (files["csv"], files["geopackage"]):
        if path.exists() and b"zone,area_ha," not in start:
            raise LandgaugeError(
                f"The report {files['output']} would also replace {path}, which is not part of an earlier report. "
                "Give -o another name."
            )
