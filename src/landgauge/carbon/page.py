"""MERGED: rewrite this docstring.

The report's pictures, as data URIs.

The report as one self-contained HTML page.
"""

import base64
import datetime as dt
import io
import math
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import jinja2
import numpy as np
import rasterio
import shapely
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from landgauge import __version__
from landgauge.carbon.fitted_allometry import FittedAllometry
from landgauge.carbon.map_file import MapFile
from landgauge.carbon.totals import ReportLayers, basis_of
from landgauge.carbon.zonal_sums import Zones
from landgauge.models.spec import Uncertainty
from landgauge.physics.allometry import Roots
from landgauge.physics.uncertainty import TRANSFER_BIAS
from landgauge.physics.variables import VARIABLES, Variable
from landgauge.raster.grid import Grid, Window, crs_name
from landgauge.raster.preview import draw_layer, read_overview
from landgauge.raster.resample import resample
from landgauge.tables import TableRecord
from landgauge.vector.mask import Mask

_MAPPED = ("carbon", "height", "ndvi")
_CHANGE = Variable("change", "Change in carbon", "t C/ha", colours="BrBG")
_LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
_RINGS_PER_LINE = 100
_MAX_LABELS, _MAX_LABEL_CHARACTERS = 30, 18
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


def map_pictures(source: MapFile, zones: Zones, earlier: MapFile | None, mask: Mask | None) -> list[tuple[str, str]]:
    """A title and a picture for each main variable, framed on the zones."""
    left, top, right, bottom = zones.outlines[-1].bounds
    framed = Window(int(top), int(left), int(bottom - top) + 1, int(right - left) + 1)
    window = framed.padded(max(framed.shape) // 25 + 2).intersection(source.grid.window) or source.grid.window
    names = [name for name in _MAPPED if name in source.bands] or list(source.bands)[:1]
    layers, grid = read_overview(source.file, [source.bands[name].index for name in names], window)
    if mask:
        layers[:, ~(mask.on(grid).fractions(grid.window) >= 0.5)] = np.nan
    shown = [(VARIABLES.get(name) or Variable(name, name), layer) for name, layer in zip(names, layers, strict=True)]
    if (
        earlier
        and "carbon" in names
        and "carbon" in earlier.bands
        and (then := _carbon_onto(earlier, grid)) is not None
    ):
        shown[2:] = [(_CHANGE, layers[0] - then)]

    rings = shapely.get_rings(shapely.get_parts(shapely.simplify(zones.outlines[:-1], max(window.shape) / 2000)))
    points, owners = shapely.get_coordinates(rings, return_index=True)
    # Matplotlib's cost is for each line, so many rings make one line, with a gap of NaN after each.
    points = np.insert(points, np.flatnonzero(np.diff(owners)) + 1, np.nan, axis=0)
    lines = np.split(points, np.flatnonzero(np.isnan(points[:, 0]))[_RINGS_PER_LINE::_RINGS_PER_LINE])
    pictures = []
    for variable, layer in shown:
        figure = Figure(figsize=(5.6, 5 * min(max(window.height / window.width, 0.45), 1.4) + 0.4))
        axes = figure.add_subplot()
        draw_layer(axes, layer, variable, source.grid, window, centred=variable is _CHANGE)
        axes.set_title("")
        _draw_zones(axes, zones, lines)
        _draw_scale(axes, window.width * source.grid.pixel_size_m[0])
        pictures.append((variable.title, _uri(figure)))
    return pictures


def height_scatter(uncertainty: Uncertainty) -> str:
    figure, axes = _comparison_axes("height (m)", uncertainty.scatter_top_m)
    counts = np.ma.masked_equal(np.transpose(uncertainty.scatter), 0)
    shown = axes.imshow(
        counts,
        "viridis",
        LogNorm(1, max(int(counts.max()), 10)),
        origin="lower",
        extent=(0, uncertainty.scatter_top_m) * 2,
    )
    figure.colorbar(shown, label="validation pixels", shrink=0.8)
    return _uri(figure)


def plot_scatter(fitted: FittedAllometry) -> str:
    points = np.array(fitted.points)
    figure, axes = _comparison_axes("biomass (t/ha)", 1.05 * points.max())
    axes.scatter(points[:, 0], points[:, 1], s=14, color="#1d6b45", alpha=0.7)
    return _uri(figure)


def _carbon_onto(earlier: MapFile, grid: Grid) -> np.ndarray | None:
    if (shared := earlier.grid.overlap(grid)) is None:
        return None
    layer, coarse = read_overview(earlier.file, [earlier.bands["carbon"].index], shared)
    return resample(lambda part: part.view(layer, coarse.window), 1, coarse, grid)[0]


def _draw_zones(axes: Axes, zones: Zones, lines: Sequence[np.ndarray]) -> None:
    few = len(zones.names) <= _MAX_LABELS
    is_bold = few and len(lines) < 10  # bold outlines of a thousand holes would hide the map
    halo = [patheffects.withStroke(linewidth=2.2, foreground="white")] if is_bold else []
    axes.add_collection(
        LineCollection(lines, colors="black", linewidths=0.9 if is_bold else 0.2, path_effects=halo), autolim=False
    )
    for name, outline in zip(zones.names if few else (), zones.outlines, strict=False):
        # The bundled font has Latin, Greek and Cyrillic letters; other names are in the table only.
        if not outline.is_empty and name.isprintable() and max(map(ord, name)) < 0x530:
            label = name if len(name) <= _MAX_LABEL_CHARACTERS else name[: _MAX_LABEL_CHARACTERS - 1] + "…"
            spot = outline.representative_point()
            axes.text(
                spot.x,
                spot.y,
                label,
                size=7,
                ha="center",
                va="center",
                bbox=_LABEL_BOX,
                parse_math=False,
                clip_on=True,
            )


def _draw_scale(axes: Axes, width_m: float) -> None:
    step = 10 ** np.floor(np.log10(width_m / 4))
    length = max(multiple * step for multiple in (1, 2, 5) if multiple * step <= width_m / 4)
    axes.plot(
        [0, length / width_m],
        [-0.025] * 2,
        color="black",
        linewidth=2,
        transform=axes.transAxes,
        clip_on=False,
        scalex=False,
        scaley=False,
    )
    label = f"{length / 1000:g} km" if length >= 1000 else f"{length:g} m"
    axes.text(
        length / width_m + 0.015, -0.025, f"{label}    Grey: not counted", size=8, va="center", transform=axes.transAxes
    )


def _comparison_axes(quantity: str, top: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.6, 3.8), layout="constrained")
    axes = figure.add_subplot(
        xlabel=f"Measured {quantity}", ylabel=f"Predicted {quantity}", xlim=(0, top), ylim=(0, top), aspect=1
    )
    axes.axline((0, 0), slope=1, color="0.3", linewidth=0.8, linestyle="--")
    return figure, axes


def _uri(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=120, bbox_inches="tight", pil_kwargs={"compress_level": 3})
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def render_page(
    rows: Sequence[TableRecord],
    total: TableRecord,
    zones: Zones,
    layers: ReportLayers,
    roots: Roots | None,
    mask: Mask | None,
    notes: Sequence[str],
) -> bytes:
    source, earlier = layers.source, layers.comparison.earlier if layers.comparison else None
    shown = {key: title for key, title in _COLUMNS.items() if key == "zone" or total.get(key) is not None}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("landgauge.carbon"), autoescape=True, trim_blocks=True, lstrip_blocks=True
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
        mask_name=mask and str(mask),
        roots=roots,
        notes=notes,
        transfer_bias=TRANSFER_BIAS,
        maps=map_pictures(source, zones, earlier, mask),
        height_scatter=source.uncertainty and height_scatter(source.uncertainty),
        plot_scatter=source.fitted and plot_scatter(source.fitted),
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


def _cell(row: TableRecord, key: str) -> tuple[str, str, str]:
    """The text, the interval under it, and the number to sort by."""
    value = row[key]
    if not isinstance(value, float):
        return value or "\N{EN DASH}", "", ""
    if key.endswith(("_share", "_cover")):
        return percent(value), row["coverage"] if key == "mapped_share" and value < 1 else "", f"{value:.6g}"
    low, high = row.get(f"{key}_low"), row.get(f"{key}_high")
    interval = "" if low is None or high is None else f"{number(low, 2)} to {number(high, 2)}"
    return number(value), interval, f"{value:.6g}"
