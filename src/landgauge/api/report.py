"""`landgauge report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.mapping.classes import parse_classes
from landgauge.outputs import check_output, write_together
from landgauge.physics.carbon import Roots
from landgauge.raster.file import reading
from landgauge.reporting.change import Comparison
from landgauge.reporting.layers import ReportLayers
from landgauge.reporting.maps import MapFile
from landgauge.reporting.mask import Masking
from landgauge.reporting.page import percent, render_page
from landgauge.reporting.tables import Row, as_csv, as_geopackage, rows_of
from landgauge.reporting.totals import basis_of, columns
from landgauge.reporting.zonal import BLOCK, ZonalSums, zonal_sums
from landgauge.reporting.zones import read_zones
from landgauge.vector.features import split_layer

_NOTABLE_NOVELTY, _NOTABLE_EXTRAPOLATION = 0.3, 0.1


def report(
    map: parsing.SomePath,
    *,
    zones: parsing.SomePath,
    output: parsing.SomePath,
    id_field: str | None = None,
    mask: parsing.SomePath | None = None,
    classes: parsing.SomeNumbers | None = None,
    roots: str | float | None = None,
    since: parsing.SomePath | None = None,
    stable: parsing.SomePath | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Totals with 90% intervals for each zone, as an HTML page with a CSV and a GeoPackage beside it."""
    page = parsing.path(output)
    if page.suffix.lower() not in (".html", ".htm"):
        raise LandgaugeError(f"{page} would be a web page. End its name in .html; a .csv and a .gpkg go beside it.")
    codes = parse_classes(classes, has_mask=bool(mask))
    if stable and not since:
        raise LandgaugeError("--stable is the unchanged ground between two maps. Pass the earlier one as --since.")
    files = {"output": page, "csv": page.with_suffix(".csv"), "geopackage": page.with_suffix(".gpkg")}
    inputs = [split_layer(str(parsing.path(path)))[0] for path in (map, zones, mask, since, stable) if path]
    for path in files.values():
        check_output(path, overwrite=True, inputs=inputs)
    _spare_other_files(files)
    for path in files.values():
        check_output(path, overwrite=overwrite)
    root_ratios = None if roots is None else Roots.parse(roots)

    source = MapFile(parsing.path(map))
    comparison = Comparison(source, MapFile(parsing.path(since))) if since else None
    maps = [source, *([comparison.earlier] if comparison else [])]
    with reading(sum(each.file.row_bytes(BLOCK[0]) for each in maps if each.file.is_striped)):
        notes = comparison.check() if comparison else []
        parcels = read_zones(str(zones), id_field, source.grid, source)
        masking = Masking(str(mask), codes) if mask else None
        kept = masking.on(source.grid, source) if masking else None
        unchanged = Masking(str(stable)).on(source.grid, source) if stable else None
        layers = ReportLayers(source, kept, comparison, comparison.measure_error(unchanged) if comparison else None)
        found = zonal_sums(parcels.outlines, source.grid, layers.read, layers.correlations)
        table = {"zone": [*parcels.names, "all zones"], **columns(found, layers, parcels.off_map_ha, root_ratios)}
        *rows, total = rows_of(table)
        if kept and total["coverage"] == "excluded":
            raise LandgaugeError(f"The mask {mask} keeps no ground in any zone. Check it, and the codes in --classes.")
        notes = _notes(rows, layers, found) + notes
        contents = {
            "csv": as_csv(rows),
            "geopackage": as_geopackage(table, parcels),
            "output": render_page(rows, total, parcels, layers, root_ratios, masking, notes),
        }
    write_together({files[role]: content for role, content in contents.items()})
    return {**{role: str(path) for role, path in files.items()}, "total": total, "zones": rows, "notes": notes}


def _notes(rows: Sequence[Row], layers: ReportLayers, found: ZonalSums) -> list[str]:
    novel, taller = (
        found.sums[name][-1] / max(found.sums["agb"][-1], 1e-30) for name in ("novel agb", "extrapolated agb")
    )
    source, basis, notes = layers.source, basis_of(layers), []
    if not source.has_biomass:
        notes.append("The map has no biomass or carbon. Make it with --model or --height to get totals.")
    elif not basis.calibrated:
        covers = f" Intervals cover {basis.interval_covers}." if layers.map_errors else ""
        notes.append(
            f"The allometry is {basis.allometry}: it was not fitted to plots here, and can be wrong by a large "
            f"factor.{covers} Run `landgauge calibrate` with field plots before relying on these totals."
        )
    if source.uncertainty and source.has_biomass and "agb_sd" not in source.bands:
        notes.append("The map lacks the band agb_sd, so height error is unknown. Make it again without --variables.")
    if incomplete := sum(row["coverage"] in ("partial", "none") for row in rows):
        notes.append(
            f"{incomplete} of {len(rows)} zones are not wholly mapped (cloud, no data, or off the map). "
            "Their totals are for the mapped part only."
        )
    if novel > _NOTABLE_NOVELTY and layers.map_errors and not layers.bias_is_calibrated:
        notes.append(
            f"This ground is {percent(novel)} new to the model: far from its training ground, of another date, or "
            "unlike it. The intervals are wider for that; heights measured here would narrow them."
        )
    if source.fitted and taller > _NOTABLE_EXTRAPOLATION:
        notes.append(
            f"{percent(taller)} of the biomass is in trees taller than any in the plots "
            f"({source.fitted.height_range_m[1]:.1f} m), so the intervals are wider. Add plots in tall stands."
        )
    if layers.comparison and not layers.between_dates:
        notes.append("Too little forest is stable between the maps to measure their error, so change has no interval.")
    return notes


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
