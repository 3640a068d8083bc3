"""`landgauge report`."""

from pathlib import Path
from typing import Any

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.inputs import split_layer
from landgauge.mapping.classes import parse_classes
from landgauge.outputs import check_output, command, write_together
from landgauge.physics.carbon import Roots
from landgauge.raster.file import reading
from landgauge.reporting.change import Comparison
from landgauge.reporting.layers import ReportLayers
from landgauge.reporting.maps import MapFile
from landgauge.reporting.mask import Masking
from landgauge.reporting.notes import report_notes
from landgauge.reporting.page import render_page
from landgauge.reporting.tables import as_csv, as_geopackage, rows_of
from landgauge.reporting.totals import columns
from landgauge.reporting.zonal import BLOCK, zonal_sums
from landgauge.reporting.zones import read_zones


@command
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
        notes = report_notes(rows, total, layers, found) + parcels.notes + notes
        notes += [note for ground in (kept, unchanged) if ground for note in ground.notes]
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
