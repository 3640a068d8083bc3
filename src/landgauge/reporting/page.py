"""The report as one self-contained HTML page."""

import datetime as dt
import io
import math
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import jinja2
import rasterio

from landgauge import __version__
from landgauge.physics.carbon import Roots
from landgauge.physics.intervals import TRANSFER_BIAS
from landgauge.raster.grid import crs_name
from landgauge.reporting import figures
from landgauge.reporting.layers import ReportLayers
from landgauge.reporting.mask import Masking
from landgauge.reporting.tables import Row
from landgauge.reporting.totals import basis_of
from landgauge.reporting.zones import Zones

_ROWS_SHOWN = 200
_COLUMNS = {
    "zone": "Zone",
    "area_ha": "Area (ha)",
    "mapped_share": "Mapped",
    "unfamiliar_share": "Unlike training",
    "represented_share": "Represented by plots",
    "tree_cover": "Tree cover",
    "height_mean_m": "Mean height (m)",
    "height_top_m": "Top height (m)",
    "ndvi_mean": "NDVI",
    "agb_t": "Biomass (t)",
    "carbon_t": "Carbon (t C)",
    "co2e_t": "CO\N{SUBSCRIPT TWO}e (t)",
    "root_ratio": "Root ratio",
    "carbon_with_roots_t": "Carbon with roots (t C)",
    "gain_t": "Gain (t C)",
    "loss_t": "Loss (t C)",
    "change_t": "Net change (t C)",
    "change_significant": "Significant",
}


def render_page(
    rows: Sequence[Row],
    total: Row,
    zones: Zones,
    layers: ReportLayers,
    roots: Roots | None,
    masking: Masking | None,
    notes: Sequence[str],
) -> bytes:
    source, earlier = layers.source, layers.comparison.earlier if layers.comparison else None
    shown = {key: title for key, title in _COLUMNS.items() if key == "zone" or total.get(key) is not None}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("landgauge.reporting"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": number, "percent": percent}
    versions = {"landgauge": __version__, "GDAL": rasterio.__gdal_version__}
    parts = environment.get_template("report.html").generate(
        total=total,
        columns=shown,
        rows=rows,
        cells_of=lambda row: [_cell(row, key) for key in shown],
        rows_shown=_ROWS_SHOWN,
        basis=basis_of(layers),
        source=source,
        earlier=earlier,
        layers=layers,
        crs=crs_name(source.grid.crs),
        zones_name=Path(zones.source).name,
        mask_name=masking and str(masking),
        roots=roots,
        notes=notes,
        transfer_bias=TRANSFER_BIAS,
        maps=figures.map_pictures(source, zones, earlier, masking),
        height_scatter=source.uncertainty and figures.height_scatter(source.uncertainty),
        plot_scatter=source.fitted and figures.plot_scatter(source.fitted),
        versions=versions | {name: metadata.version(name) for name in ("numpy", "shapely")},
        today=dt.date.today(),
    )
    page = io.BytesIO()
    page.writelines(part.encode() for part in parts)  # piece by piece, as 100,000 zones make millions of pieces
    return page.getvalue()


def number(value: float, digits: int = 3) -> str:
    """At least this many significant digits, and never an exponent."""
    decimals = min(max(digits - 1 - math.floor(math.log10(abs(value))), 0), 4) if value else 0
    return f"{value:,.{decimals}f}" if round(value, decimals) else "0"


def percent(share: float) -> str:
    """Never 100% for less than all."""
    return f"{min(share, 0.999):.1%}" if 0.99 < share < 1 else f"{share:.0%}"


def _cell(row: Row, key: str) -> tuple[str, str, str]:
    """The text, the interval under it, and the number to sort by."""
    value = row[key]
    if not isinstance(value, float):
        return value or "\N{EN DASH}", "", ""
    if key.endswith(("_share", "_cover")):
        return percent(value), row["coverage"] if key == "mapped_share" and value < 1 else "", f"{value:.6g}"
    low, high = row.get(f"{key}_low"), row.get(f"{key}_high")
    interval = "" if low is None or high is None else f"{number(low, 2)} to {number(high, 2)}"
    return number(value), interval, f"{value:.6g}"
