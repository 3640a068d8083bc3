"""A map's bands side by side in one PNG, with colour bars and units."""

import math
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from landgauge.outputs import atomic
from landgauge.physics.variables import CLEAR_COUNT, VARIABLES, Variable
from landgauge.raster.file import RasterFile

_PANEL_PIXELS = 600
_NO_DATA_COLOUR = "0.75"


def draw_map(source: Path, target: Path, title: str) -> None:
    file = RasterFile(source)
    bands, grid = file.header.bands, file.grid
    shrink = max(*grid.shape, _PANEL_PIXELS) / _PANEL_PIXELS
    with file.dataset() as dataset:
        layers = dataset.read(out_shape=(len(bands), *(math.ceil(side / shrink) for side in grid.shape)))

    rows = math.ceil(len(bands) / 4)
    cols = math.ceil(len(bands) / rows)
    across_m, down_m = grid.pixel_size_m
    tallness = min(max(grid.height * down_m / (grid.width * across_m), 0.4), 2)
    figure = Figure(figsize=(max(3.6 * cols, 6), (2.8 * tallness + 0.4) * rows + 0.7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    figure.supxlabel(
        f"{grid.width * across_m / 1000:.3g} km by {grid.height * down_m / 1000:.3g} km. Grey: no data or cloud.",
        fontsize="small",
    )
    known = VARIABLES | {CLEAR_COUNT.name: CLEAR_COUNT}
    for position, (band, layer) in enumerate(zip(bands, layers, strict=True), 1):
        variable = known.get(band.description) or Variable(band.description, band.description)
        valid = layer[np.isfinite(layer)]
        low, high = np.percentile(valid, [1, 99]) if valid.size else (0, 1)
        axes = figure.add_subplot(rows, cols, position, title=variable.title, xticks=[], yticks=[])
        shown = axes.imshow(
            layer,
            colormaps[variable.colours].with_extremes(bad=_NO_DATA_COLOUR),
            vmin=0 if variable.unit else low,
            vmax=max(high, 1e-3) if variable.unit else high,
            aspect=down_m / across_m,
        )
        figure.colorbar(shown, cax=axes.inset_axes((1.03, 0, 0.05, 1)), label=variable.unit or "index")
    with atomic(target) as scratch:
        figure.savefig(scratch, format="png", dpi=100)
