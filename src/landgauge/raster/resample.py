"""Moving values from one grid to another, with NaN for missing ones. Fill never leaks into a result.

Averaging goes through GDAL's warper. Bilinear interpolation does not, since the warper takes longer to set up than
the interpolation here takes to finish.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import rasterio
from rasterio import warp
from rasterio.enums import Resampling
from rasterio.errors import NotGeoreferencedWarning
from rasterio.io import DatasetWriter

from landgauge.host import ignoring_warnings
from landgauge.raster.grid import Grid, PixelWindow

_CACHED_VALUES = 1 << 17
_LATTICE = 16  # pixels between exactly projected points
_NUDGE = 1e-6  # settles centres that fall exactly on an edge the same way in every block
Reader = Callable[[PixelWindow], np.ndarray]
"""Gives float (layer, row, column) values of a window that lies inside the source grid."""
_MAX_SOURCE_PIXELS = 1 << 22  # read at once, however much finer the source is
_MIN_VALID_FRACTION = 0.5


def resample(
    read: Reader, layers: int, source: Grid, target: Grid, method: Literal["nearest", "smooth"] = "smooth"
) -> np.ndarray:
    """Return values on `target`, reading only the part of `source` that it covers.

    `nearest` is for classes and flags. `smooth` averages a finer source by area, where at least half of a pixel
    is valid, and interpolates a coarser one bilinearly, where the pixel under the centre is valid.
    """
    aligned = source.aligned_window(target)
    if aligned:
        return read_padded(read, layers, source, aligned)
    needed = source.window_of(target)
    inside = needed.padded(1).intersection(source.window) if needed else None
    if needed is None or inside is None:
        return np.full((layers, *target.shape), np.nan, np.float32)
    if needed.area > _MAX_SOURCE_PIXELS and target.window.area > 1:
        values = np.empty((layers, *target.shape), np.float32)
        for part in target.window.split(math.ceil(target.height / 2), math.ceil(target.width / 2)):
            part.view(values, target.window)[:] = resample(read, layers, source, target[part], method)
        return values

    if method == "nearest":
        return _nearest(read(inside), source[inside], target)
    padded = needed.padded(2)
    values = read_padded(read, layers, source, padded)
    valid = ~np.logical_or.reduce(np.isnan(values))
    return smooth(values, valid, source[padded], target, finer=is_finer(source, target))[0]


def is_finer(source: Grid, target: Grid) -> bool:
    """Say whether the source's pixels are so much smaller than the target's that they should be averaged."""
    return math.prod(source.pixel_size_m) < 0.8 * math.prod(target.pixel_size_m)


def smooth(
    values: np.ndarray, valid: np.ndarray, source: Grid, target: Grid, *, finer: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return values of any type as floats on `target`, and where they are valid.

    The values must reach two pixels past `target` on every side.
    """
    interpolation = None if finer else Interpolation(source, target)
    move = interpolation or partial(_warp, source=source, target=target, resampling=Resampling.average)
    if valid.all():
        return move(values), np.ones(target.shape, bool)
    cover = move(valid[None])[0]
    usable = interpolation.under_centres(valid) if interpolation else cover >= _MIN_VALID_FRACTION - 1e-4
    moved = move(np.where(valid, values, 0))
    moved /= np.where(usable, cover, np.nan)
    return moved, usable


def read_padded(read: Reader, layers: int, source: Grid, window: PixelWindow) -> np.ndarray:
    """Read a window that may reach outside the grid, with NaN there."""
    inside = window.intersection(source.window)
    if inside == window:
        return read(window)
    values = np.full((layers, *window.shape), np.nan, np.float32)
    if inside:
        inside.view(values, window)[:] = read(inside)
    return values


def read_mirrored(read: Reader, source: Grid, window: PixelWindow) -> np.ndarray:
    """Read a window that may reach outside the grid, mirroring the pixels at its edges."""
    inside = window.intersection(source.window)
    assert inside is not None
    values = read(inside)
    if inside == window:
        return values
    top = inside.row - window.row
    left = inside.col - window.col
    bottom = window.height - inside.height - top
    right = window.width - inside.width - left
    return np.pad(values, ((0, 0), (top, bottom), (left, right)), mode="symmetric")


def mirror_into_gaps(values: np.ndarray, deciding: int | None = None) -> np.ndarray:
    """Fill clouds and nodata with the pixels beside them, mirrored at their edge.

    A network takes a blank for bare ground, and would lower the trees around it. Only the first `deciding` layers
    say where the gaps are.
    """
    missing = np.isnan(values[:deciding].sum(axis=0))
    if not missing.any() or missing.all():
        return values
    from scipy.ndimage import distance_transform_edt

    gaps = np.array(np.nonzero(missing))
    nearest = distance_transform_edt(missing, return_distances=False, return_indices=True)[:, gaps[0], gaps[1]]
    beyond = np.clip(2 * nearest - gaps, 0, np.array(missing.shape)[:, None] - 1)
    rows, cols = np.where(missing[beyond[0], beyond[1]], nearest, beyond)
    filled = values.copy()
    filled[:, gaps[0], gaps[1]] = values[:, rows, cols]
    return filled


def _nearest(values: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    step = ~source.transform @ target.transform
    if step.b or step.d or source.crs != target.crs:
        return _warp(values, source, target, Resampling.nearest)
    rows = np.floor(step.f + step.e * (np.arange(target.height) + 0.5) + _NUDGE).astype(np.intp)
    cols = np.floor(step.c + step.a * (np.arange(target.width) + 0.5) + _NUDGE).astype(np.intp)
    taken = values.take(cols, axis=2, mode="clip").take(rows, axis=1, mode="clip")
    taken[:, (rows < 0) | (rows >= source.height)] = np.nan
    taken[:, :, (cols < 0) | (cols >= source.width)] = np.nan
    return taken


def _warp(values: np.ndarray, source: Grid, target: Grid, resampling: Resampling) -> np.ndarray:
    """Run GDAL's warper.

    It is given datasets, since rasterio wraps arrays inside `warnings.catch_warnings`, by which two threads can leave
    the host's filters changed.
    """
    values = values if values.dtype.kind == "f" else values.astype(np.float32)
    warped = np.full((len(values), *target.shape), np.nan, values.dtype)
    with _in_memory(values, source) as old, _in_memory(warped, target) as new:
        warp.reproject(
            rasterio.band(old, old.indexes),
            rasterio.band(new, new.indexes),
            resampling=resampling,
            init_dest_nodata=False,
            XSCALE=1,  # GDAL otherwise sizes its kernel block by block
            YSCALE=1,
        )
        new.read(out=warped)
    return warped


def _in_memory(values: np.ndarray, grid: Grid) -> DatasetWriter:
    with ignoring_warnings(NotGeoreferencedWarning):
        dataset = rasterio.open(
            "", "w+", "MEM", grid.width, grid.height, len(values), grid.crs, grid.transform, values.dtype
        )
    dataset.write(values)
    return dataset


class Interpolation:
    """Bilinear interpolation onto a target grid, from a source that reaches past it on every side."""

    def __init__(self, source: Grid, target: Grid) -> None:
        self._shape = target.shape
        self._source = source
        step = ~source.transform @ target.transform
        self._keeps_rows = not (step.b or step.d) and source.crs == target.crs
        down = np.arange(target.height) + 0.5
        across = np.arange(target.width) + 0.5
        if self._keeps_rows:
            self._rows = step.f + step.e * down[:, None]
            self._cols = step.c + step.a * across
        else:
            knots = [np.linspace(0, length, length // _LATTICE + 2) for length in target.shape]
            rows, cols = np.meshgrid(*knots, indexing="ij")
            xs, ys = target.coordinates(cols.ravel(), rows.ravel())
            exact = source.pixels_of(xs, ys, target.crs)
            exact = np.nan_to_num(exact, posinf=0, neginf=0).reshape(2, *rows.shape)
            self._cols, self._rows = _knot_weights(down, knots[0]) @ exact @ _knot_weights(across, knots[1]).T

    def under_centres(self, layer: np.ndarray) -> np.ndarray:
        """Return the source's pixel under the centre of each of the target's."""
        rows = (self._rows + _NUDGE).astype(np.intp)
        cols = (self._cols + _NUDGE).astype(np.intp)
        return layer.take(rows * self._source.width + cols, mode="clip")

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Interpolate (layer, row, column) values of the source."""
        above, down = _before(self._rows)
        left, across = _before(self._cols)
        moved = np.empty((len(values), *self._shape), np.float32)
        width = self._source.width
        group = max(_CACHED_VALUES // self._source.window.area, 1)
        for first in range(0, len(values), group):
            layers = values[first : first + group].astype(np.float32, copy=False)
            if self._keeps_rows:
                upper, lower = _runs(above[:, 0])
                rows = _blend(layers[:, upper], layers[:, lower], down)
                sides = [rows[..., run] for run in _runs(left)]
            else:
                flat = layers.reshape(len(layers), -1)
                corner = above * width + left
                near = [flat.take(corner + step, axis=1, mode="clip") for step in (0, 1, width, width + 1)]
                sides = [_blend(near[side], near[side + 2], down) for side in (0, 1)]
            _blend(sides[0], sides[1], across, moved[first : first + group])
        return moved


def _knot_weights(positions: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return the weight of each of these evenly spaced knots at each position."""
    return np.maximum(1 - np.abs(positions[:, None] - knots) / knots[1], 0)


def _before(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixel whose centre comes before each position, and the weight of the one after."""
    before = np.floor(positions - 0.5)
    return before.astype(np.intp), (positions - 0.5 - before).astype(np.float32)


def _runs(before: np.ndarray) -> tuple[slice, slice] | tuple[np.ndarray, np.ndarray]:
    """Return indexes of these pixels and of those after them. Consecutive ones are slices, which spare a copy."""
    if (np.diff(before) == 1).all():
        return slice(before[0], before[-1] + 1), slice(before[0] + 1, before[-1] + 2)
    return before, before + 1


def _blend(first: np.ndarray, second: np.ndarray, weights: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    blended = np.subtract(second, first, out=out)
    blended *= weights
    blended += first
    return blended
