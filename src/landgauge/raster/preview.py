"""Pictures of maps: their bands side by side in one PNG, with colour bars and units.

A picture that is drawn unasked is signed, so that it replaces only an untouched one of its own kind.
"""

import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from landgauge.host import name_objects
from landgauge.outputs import atomic, scratch_beside, write_whole
from landgauge.physics.variables import CLEAR_COUNT, UNCERTAINTY, VARIABLES, Variable
from landgauge.raster.file import RasterFile
from landgauge.raster.geotiff import decoded_tag
from landgauge.raster.grid import Grid, PixelWindow

_PANEL_PIXELS = 700
_NO_DATA_COLOUR = "0.75"
_END_BYTES = 12  # the IEND chunk that closes every PNG


def draw_map(source: Path, target: Path, title: str) -> None:
    """Draw a map as a PNG. The bands that describe uncertainty are drawn only if it has no others."""
    file = RasterFile(source)
    grid = file.grid
    uncertainty = {variable.name for variable in UNCERTAINTY}
    bands = [band for band in file.header.bands if band.description not in uncertainty] or list(file.header.bands)
    layers, _ = read_overview(file, [band.index for band in bands], grid.window)

    rows = math.ceil(len(bands) / 4)
    cols = math.ceil(len(bands) / rows)
    width_km, height_km = np.multiply(grid.pixel_size_m, (grid.width, grid.height)) / 1000
    aspect = min(max(height_km / width_km, 0.4), 2)
    width_inches = max(3.6 * cols, 6)
    height_inches = (2.8 * aspect + 0.4) * rows + 0.7
    figure = Figure(figsize=(width_inches, height_inches), layout="constrained")
    figure.suptitle(name_objects(title), parse_math=False)
    figure.supxlabel(f"{width_km:.3g} km by {height_km:.3g} km. Grey: no data, or masked as cloud.", fontsize="small")
    known = VARIABLES | {CLEAR_COUNT.name: CLEAR_COUNT}
    for position, (band, layer) in enumerate(zip(bands, layers, strict=True), 1):
        if "classes" in file.header.tags:
            _draw_classes(figure.add_subplot(), layer, file)
            break
        variable = known.get(band.description) or Variable(band.description, band.description)
        draw_layer(figure.add_subplot(rows, cols, position), layer, variable, grid, grid.window)
    with atomic(target) as scratch:
        figure.savefig(scratch, format="png", dpi=100, bbox_inches="tight")


def _draw_classes(axes: Axes, layer: np.ndarray, file: RasterFile) -> None:
    names = {int(code): name for code, name in decoded_tag(file.header.tags["classes"]).items()}
    with file.dataset() as dataset:
        table = dataset.colormap(1) if dataset.colorinterp[0].name == "palette" else {}
    picture = np.full((*layer.shape, 3), float(_NO_DATA_COLOUR))
    patches = []
    labels = []
    for position, (code, name) in enumerate(names.items()):
        colour = np.divide(table[code][:3], 255) if table else colormaps["tab20"](position % 20)[:3]
        picture[layer == np.float32(code)] = colour
        patches.append(Patch(color=to_hex((colour[0], colour[1], colour[2]))))
        labels.append(name.replace("$", r"\$"))
    axes.imshow(picture, interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    axes.legend(patches, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")


def read_overview(file: RasterFile, indexes: Sequence[int], window: PixelWindow) -> tuple[np.ndarray, Grid]:
    """Read a window at no more pixels than a picture shows, and return also the grid of those pixels."""
    shrink = max(*window.shape, _PANEL_PIXELS) / _PANEL_PIXELS
    height, width = (math.ceil(side / shrink) for side in window.shape)
    with file.dataset() as dataset:
        layers = dataset.read(list(indexes), window=window.ranges, out_shape=(len(indexes), height, width), masked=True)
    grid = file.grid[window].rescaled(window.width / width, window.height / height)
    return layers.astype(np.float32).filled(np.nan), grid


def draw_layer(
    axes: Axes, layer: np.ndarray, variable: Variable, grid: Grid, window: PixelWindow, *, centred: bool = False
) -> None:
    """Draw one band with its colour bar. The axes take the grid's pixel coordinates, for outlines drawn over it."""
    valid = layer[np.isfinite(layer)]
    low, high = np.percentile(valid, [1, 99]) if valid.size else (0, 1)
    if variable.unit:
        high = max(high, -low, 1e-3)
        low = -high if centred else 0
    elif variable.name in VARIABLES:
        # Zero keeps its neutral colour, so that forest is never drawn as bare or as water.
        high = max(high, -low, 0.1)
        low = -high
    shown = axes.imshow(
        layer,
        colormaps[variable.colours].with_extremes(bad=_NO_DATA_COLOUR),
        vmin=low,
        vmax=high,
        aspect=grid.pixel_size_m[1] / grid.pixel_size_m[0],
        extent=(window.col, window.col + window.width, window.row + window.height, window.row),
    )
    axes.set(title=variable.title, xticks=[], yticks=[])
    axes.figure.colorbar(shown, cax=axes.inset_axes((1.03, 0, 0.05, 1)), label=variable.unit or "index")


def is_replaceable(path: Path) -> bool:
    """Tell whether nothing is at `path`, or a picture from `signed_picture` that nobody has edited."""
    if path.is_symlink() or not path.is_file():
        return not path.exists(follow_symlinks=False)
    try:
        content = path.read_bytes()
    except OSError:
        return False
    signature_and_end = len(_signed(bytes(_END_BYTES)))
    unsigned = content[:-signature_and_end] + content[-_END_BYTES:]
    return content == _signed(unsigned)


@contextmanager
def signed_picture(path: Path) -> Iterator[Path]:
    """Yield a name to draw a PNG to. It becomes `path`, with a checksum by which `is_replaceable` knows it."""
    with scratch_beside(path) as scratch:
        yield scratch
        if scratch.exists():
            write_whole(path, _signed(scratch.read_bytes()))


def _signed(png: bytes) -> bytes:
    body = png[:-_END_BYTES]
    end = png[-_END_BYTES:]
    text = f"landgauge\0{zlib.crc32(body):08x}".encode()
    chunk = b"tEXt" + text
    return body + struct.pack(">I", len(text)) + chunk + struct.pack(">I", zlib.crc32(chunk)) + end
