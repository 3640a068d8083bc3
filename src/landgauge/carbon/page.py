"""The report as one self-contained HTML page, with its maps and charts drawn into it."""

import base64
import datetime as dt
import io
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
from landgauge.carbon.totals import ReportLayers
from landgauge.carbon.zonal_sums import Zones
from landgauge.models.spec import Uncertainty
from landgauge.physics.allometry import Roots
from landgauge.physics.uncertainty import TRANSFER_BIAS
from landgauge.physics.variables import VARIABLES, Variable
from landgauge.raster.grid import Grid, PixelWindow, crs_name
from landgauge.raster.preview import draw_layer, read_overview
from landgauge.raster.resample import resample
from landgauge.tables import TableRecord, format_number, format_percent
from landgauge.vector.mask import Mask

_MAPPED = ("carbon", "height", "ndvi")
_CHANGE = Variable("change", "Change in carbon", "t C/ha", colours="BrBG")
_LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
_RINGS_PER_LINE = 100
_MAX_LABELS = 30
_MAX_LABEL_CHARACTERS = 18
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
    rows: Sequence[TableRecord],
    total: TableRecord,
    zones: Zones,
    layers: ReportLayers,
    roots: Roots | None,
    mask: Mask | None,
    notes: Sequence[str],
) -> bytes:
    """Return the page of a report whose zones are `rows`."""
    source = layers.source
    earlier = layers.comparison.earlier if layers.comparison else None
    shown = {key: title for key, title in _COLUMNS.items() if key == "zone" or total.get(key) is not None}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("landgauge.carbon"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": format_number, "percent": format_percent}
    versions = {"landgauge": __version__, "GDAL": rasterio.__gdal_version__}
    parts = environment.get_template("report.html").generate(
        total=total,
        columns=shown,
        rows=rows,
        cells_of=lambda row: [_table_cell(row, key) for key in shown],
        rows_shown=_ROWS_SHOWN,
        basis=layers.basis,
        source=source,
        earlier=earlier,
        layers=layers,
        crs=crs_name(source.grid.crs),
        zones_name=Path(zones.source).name,
        mask_name=str(mask) if mask else None,
        roots=roots,
        notes=notes,
        transfer_bias=TRANSFER_BIAS,
        maps=map_pictures(source, zones, earlier, mask),
        height_scatter=_height_scatter(source.uncertainty) if source.uncertainty else None,
        plot_scatter=_plot_scatter(source.fitted) if source.fitted else None,
        versions=versions | {name: metadata.version(name) for name in ("numpy", "shapely")},
        today=dt.date.today(),
    )
    page = io.BytesIO()
    page.writelines(part.encode() for part in parts)  # piece by piece, as 100,000 zones make millions of pieces
    return page.getvalue()


def _table_cell(row: TableRecord, key: str) -> tuple[str, str, str]:
    """Return a cell's text, the line under it, and the number to sort it by."""
    value = row[key]
    if not isinstance(value, float):
        return value or "\N{EN DASH}", "", ""
    sort_key = f"{value:.6g}"
    if key.endswith(("_share", "_cover")):
        coverage = row["coverage"] if key == "mapped_share" and value < 1 else ""
        return format_percent(value), coverage, sort_key
    low = row.get(f"{key}_low")
    high = row.get(f"{key}_high")
    interval = "" if low is None or high is None else f"{format_number(low, 2)} to {format_number(high, 2)}"
    return format_number(value), interval, sort_key


def map_pictures(source: MapFile, zones: Zones, earlier: MapFile | None, mask: Mask | None) -> list[tuple[str, str]]:
    """Return a title and a picture for each main variable, framed on the zones."""
    left, top, right, bottom = zones.outlines[-1].bounds
    framed = PixelWindow(int(top), int(left), int(bottom - top) + 1, int(right - left) + 1)
    window = framed.padded(max(framed.shape) // 25 + 2).intersection(source.grid.window) or source.grid.window
    names = [name for name in _MAPPED if name in source.bands] or list(source.bands)[:1]
    layers, grid = read_overview(source.file, [source.bands[name].index for name in names], window)
    if mask:
        is_counted = mask.on(grid).fractions(grid.window) >= 0.5
        layers[:, ~is_counted] = np.nan
    shown = [(VARIABLES.get(name) or Variable(name, name), layer) for name, layer in zip(names, layers, strict=True)]
    if earlier and "carbon" in names and "carbon" in earlier.bands:
        earlier_carbon = _carbon_onto(earlier, grid)
        if earlier_carbon is not None:
            shown[2:] = [(_CHANGE, layers[0] - earlier_carbon)]

    lines = _zone_lines(zones, tolerance=max(window.shape) / 2000)
    aspect = min(max(window.height / window.width, 0.45), 1.4)
    pictures = []
    for variable, layer in shown:
        figure = Figure(figsize=(5.6, 5 * aspect + 0.4))
        axes = figure.add_subplot()
        draw_layer(axes, layer, variable, source.grid, window, centred=variable is _CHANGE)
        axes.set_title("")
        _draw_zones(axes, zones, lines)
        _draw_scale(axes, window.width * source.grid.pixel_size_m[0])
        pictures.append((variable.title, _as_data_uri(figure)))
    return pictures


def _zone_lines(zones: Zones, tolerance: float) -> list[np.ndarray]:
    """Return the zones' outlines. Matplotlib's cost is for each line, so many rings make one, with NaN between them."""
    simplified = shapely.simplify(zones.outlines[:-1], tolerance)
    rings = shapely.get_rings(shapely.get_parts(simplified))
    points, ring_of_point = shapely.get_coordinates(rings, return_index=True)
    ring_starts = np.flatnonzero(np.diff(ring_of_point)) + 1
    points = np.insert(points, ring_starts, np.nan, axis=0)
    gaps = np.flatnonzero(np.isnan(points[:, 0]))
    return np.split(points, gaps[_RINGS_PER_LINE::_RINGS_PER_LINE])


def _height_scatter(uncertainty: Uncertainty) -> str:
    """Draw a model's predicted heights against those measured in its validation blocks."""
    top_m = uncertainty.scatter_top_m
    figure, axes = _comparison_axes("height (m)", top_m)
    counts = np.ma.masked_equal(np.transpose(uncertainty.scatter), 0)
    shown = axes.imshow(
        counts,
        "viridis",
        LogNorm(1, max(int(counts.max()), 10)),
        origin="lower",
        extent=(0, top_m, 0, top_m),
    )
    figure.colorbar(shown, label="validation pixels", shrink=0.8)
    return _as_data_uri(figure)


def _plot_scatter(fitted: FittedAllometry) -> str:
    """Draw the plots' cross-validated biomass against what was measured."""
    points = np.array(fitted.points)
    figure, axes = _comparison_axes("biomass (t/ha)", 1.05 * points.max())
    axes.scatter(points[:, 0], points[:, 1], s=14, color="#1d6b45", alpha=0.7)
    return _as_data_uri(figure)


def _carbon_onto(earlier: MapFile, grid: Grid) -> np.ndarray | None:
    shared = earlier.grid.overlap(grid)
    if shared is None:
        return None
    layer, coarse = read_overview(earlier.file, [earlier.bands["carbon"].index], shared)
    return resample(lambda part: part.view(layer, coarse.window), 1, coarse, grid)[0]


def _draw_zones(axes: Axes, zones: Zones, lines: Sequence[np.ndarray]) -> None:
    is_labelled = len(zones.names) <= _MAX_LABELS
    is_bold = is_labelled and len(lines) < 10  # bold outlines of a thousand holes would hide the map
    halo = [patheffects.withStroke(linewidth=2.2, foreground="white")] if is_bold else []
    axes.add_collection(
        LineCollection(lines, colors="black", linewidths=0.9 if is_bold else 0.2, path_effects=halo), autolim=False
    )
    if not is_labelled:
        return
    for name, outline in zip(zones.names, zones.outlines[:-1], strict=True):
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
        [-0.025, -0.025],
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


def _as_data_uri(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=120, bbox_inches="tight", pil_kwargs={"compress_level": 3})
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
