"""The `report` command: totals for each zone, the caveats that go with them, and the files that hold both."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import shapely

from landgauge import parsing
from landgauge.carbon.change import MapComparison
from landgauge.carbon.map_file import MapFile
from landgauge.carbon.totals import ReportLayers, report_columns
from landgauge.carbon.zonal_sums import BLOCK_SHAPE, ZonalSums, Zones, read_zones, zonal_sums
from landgauge.claims import guarded
from landgauge.errors import LandgaugeError
from landgauge.inputs import split_layer
from landgauge.options.per_command import ReportOptions
from landgauge.outputs import check_output, write_together
from landgauge.physics.allometry import Roots
from landgauge.raster.file import reading
from landgauge.results import ReportResult
from landgauge.tables import TableRecord, as_csv, format_percent
from landgauge.vector.mask import Mask, MaskOnGrid, open_mask

_NOTABLE_NOVELTY = 0.3
_NOTABLE_EXTRAPOLATION = 0.1
_MIN_REPRESENTED = 0.5
_MAX_NAMED_ZONES = 5


@guarded
def write_report(options: ReportOptions) -> ReportResult:
    """Total each zone with a 90% interval. Given an output, write a page with a CSV and a GeoPackage beside it."""
    if options.stable and not options.since:
        raise LandgaugeError("--stable is the unchanged ground between two maps. Pass the earlier one as --since.")
    mask = open_mask(options.mask, options.classes)
    stable = open_mask(options.stable, option="--stable")
    masks = [each for each in (mask, stable) if each]
    files = _claim_outputs(options, masks)
    roots = None if options.roots is None else Roots.parse(options.roots)

    source = MapFile(parsing.path(options.map))
    comparison = MapComparison(source, MapFile(parsing.path(options.since))) if options.since else None
    maps = [source, comparison.earlier] if comparison else [source]
    with reading(sum(each.file.row_bytes(BLOCK_SHAPE[0]) for each in maps if each.file.is_striped)):
        comparison_notes = comparison.check() if comparison else []
        zones = read_zones(str(options.zones), options.id_field, source.grid, source)
        counted = _on_map(mask, source)
        between_dates = comparison.measure_error(_on_map(stable, source)) if comparison else None
        layers = ReportLayers(source, counted, comparison, between_dates)
        sums = zonal_sums(zones.outlines, source.grid, layers.read, layers.correlations)

        table = {"zone": np.array([*zones.names, "all zones"], object)}
        table |= report_columns(sums, layers, zones.off_map_ha, roots)
        *rows, total = _as_rows(table)
        if mask and total["coverage"] == "excluded":
            raise LandgaugeError(f"The mask {mask} keeps no ground in any zone. Check it, and the codes in --classes.")
        notes = _report_notes(rows, total, layers, sums) + zones.notes + comparison_notes
        notes += [note for each in masks for note in each.notes]
        zone_columns = {name: column[:-1] for name, column in table.items()}

        if files:
            from landgauge.carbon.page import render_page  # it loads Matplotlib

            # Those that take the most memory to build come first, while the others are not yet held.
            geopackage = _as_geopackage(zone_columns, zones)
            page = render_page(rows, total, zones, layers, roots, mask, notes)
            contents = {files["csv"]: as_csv(rows), files["geopackage"]: geopackage, files["output"]: page}
            write_together(contents)

    paths = {role: str(files[role]) if files else None for role in ("output", "csv", "geopackage")}
    values = {**paths, "total": total, "zones": rows, "notes": notes}
    return ReportResult(values, columns=zone_columns, shapes=zones.shapes, crs=zones.crs.to_wkt())


def _claim_outputs(options: ReportOptions, masks: Sequence[Mask]) -> dict[str, Path]:
    """Return the three files by their keys in the result, once it is safe to write them; or none."""
    if options.output is None:
        return {}
    page = parsing.path(options.output)
    if page.suffix.lower() not in (".html", ".htm"):
        raise LandgaugeError(f"{page} would be a web page. End its name in .html; a .csv and a .gpkg go beside it.")
    files = {"output": page, "csv": page.with_suffix(".csv"), "geopackage": page.with_suffix(".gpkg")}
    inputs = [split_layer(str(parsing.path(path)))[0] for path in (options.map, options.zones, options.since) if path]
    inputs += [path for mask in masks for path in mask.paths]
    # The refusals that --overwrite would not lift come first.
    for path in files.values():
        check_output(path, overwrite=True, inputs=inputs)
    _spare_other_files(files)
    for path in files.values():
        check_output(path, overwrite=options.overwrite)
    return files


def _spare_other_files(files: dict[str, Path]) -> None:
    """Refuse to replace a table that no report wrote. The user named only the page, so --overwrite means only that."""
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


def _on_map(mask: Mask | None, source: MapFile) -> MaskOnGrid | None:
    if mask is None:
        return None
    placed = mask.on(source.grid)
    placed.require_overlap(source)
    return placed


def _as_rows(table: Mapping[str, np.ndarray]) -> list[TableRecord]:
    """Return the table's rows in Python's own types, with None for a missing value."""
    columns = [[None if _is_missing(value) else value for value in column.tolist()] for column in table.values()]
    return [dict(zip(table, values, strict=True)) for values in zip(*columns, strict=True)]


def _is_missing(value: object) -> bool:
    return value == "" or (isinstance(value, float) and math.isnan(value))


def _as_geopackage(table: Mapping[str, np.ndarray], zones: Zones) -> bytes:
    """Return a GeoPackage of the zones, in their own CRS, with every column."""
    import pyogrio  # it loads a second GDAL, which zones from GeoParquet do not need

    file = io.BytesIO()
    pyogrio.raw.write(
        file,
        shapely.to_wkb(zones.shapes),
        list(table.values()),
        list(table),
        layer="zones",
        driver="GPKG",
        dataset_options={"VERSION": "1.2"},  # older GDAL and QGIS warn about newer ones
        geometry_type="MultiPolygon",
        promote_to_multi=True,
        crs=zones.crs.to_wkt(),
    )
    return file.getvalue()


def _report_notes(rows: Sequence[TableRecord], total: TableRecord, layers: ReportLayers, zonal: ZonalSums) -> list[str]:
    """Return the caveats of a report whose zones are `rows`."""
    agb = max(zonal.sums["agb"][-1], 1e-30)
    novel = zonal.sums["novel agb"][-1] / agb
    taller = zonal.sums["extrapolated agb"][-1] / agb
    source = layers.source
    basis = layers.basis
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
    incomplete = sum(row["coverage"] in ("partial", "none") and row["area_ha"] > 0 for row in rows)
    if incomplete:
        notes.append(
            f"{incomplete} of {len(rows)} zones are not wholly mapped (cloud, no data, or off the map). "
            "Their totals are for the mapped part only."
        )
    if source.fitted and taller > _NOTABLE_EXTRAPOLATION:
        notes.append(
            f"{format_percent(taller)} of the biomass is in trees taller than any in the plots "
            f"({source.fitted.height_range_m[1]:.1f} m), so the intervals are wider. Add plots in tall stands."
        )
    if source.fitted and source.has_biomass:
        notes += _representation_notes(rows, total, layers)
    elif novel > _NOTABLE_NOVELTY and layers.map_errors and not layers.missing_bands:
        notes.append(
            f"This ground is {format_percent(novel)} new to the model: far from its training ground, of another "
            "date, or unlike it. The intervals are wider for that; heights measured here would narrow them."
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
    """Return notes that name the zones which the plots do not represent."""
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
    unrepresented = format_percent(1 - total["represented_share"])
    return [
        f"The plots do not represent {unrepresented} of the biomass, which is far from them "
        f"or unlike them. That is most of {len(lacking)} of {len(rows)} zones: {names}. {outcome} "
        "Add plots on that ground."
    ]
