"""The report's pictures, as data URIs."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import shapely
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from landgauge.errors import LandgaugeError
from landgauge.mapping.fitted import FittedAllometry
from landgauge.mapping.picture import draw_layer, read_overview
from landgauge.models.description import Uncertainty
from landgauge.physics.variables import VARIABLES, Variable
from landgauge.raster.grid import Grid, Window
from landgauge.raster.resample import resample
from landgauge.reporting.maps import MapFile
from landgauge.reporting.mask import Masking
from landgauge.reporting.zones import Zones

_MAPPED = ("carbon", "height", "ndvi")
_CHANGE = Variable("change", "Change in carbon", "t C/ha", colours="BrBG")
_LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
_RINGS_PER_LINE = 100
_MOST_LABELS, _MOST_LABEL_CHARACTERS = 30, 18


def map_pictures(
    source: MapFile, zones: Zones, earlier: MapFile | None, masking: Masking | None
) -> list[tuple[str, str]]:
    """A title and a picture for each main variable, framed on the zones."""
    left, top, right, bottom = zones.outlines[-1].bounds
    framed = Window(int(top), int(left), int(bottom - top) + 1, int(right - left) + 1)
    window = framed.padded(max(framed.shape) // 25 + 2).intersection(source.grid.window) or source.grid.window
    names = [name for name in _MAPPED if name in source.bands] or list(source.bands)[:1]
    layers, grid = read_overview(source.file, [source.bands[name].index for name in names], window)
    if masking:
        with suppress(LandgaugeError):  # the mask may miss the zones' frame, and the table then says so
            layers[:, ~(masking.on(grid, source).kept(grid.window) >= 0.5)] = np.nan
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
    few = len(zones.names) <= _MOST_LABELS
    is_bold = few and len(lines) < 10  # bold outlines of a thousand holes would hide the map
    halo = [patheffects.withStroke(linewidth=2.2, foreground="white")] if is_bold else []
    axes.add_collection(
        LineCollection(lines, colors="black", linewidths=0.9 if is_bold else 0.2, path_effects=halo), autolim=False
    )
    for name, outline in zip(zones.names if few else (), zones.outlines, strict=False):
        # The bundled font has Latin, Greek and Cyrillic letters; other names are in the table only.
        if not outline.is_empty and name.isprintable() and max(map(ord, name)) < 0x530:
            label = name if len(name) <= _MOST_LABEL_CHARACTERS else name[: _MOST_LABEL_CHARACTERS - 1] + "…"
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
