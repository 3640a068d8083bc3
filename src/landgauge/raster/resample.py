"""Moving values from one grid to another, with NaN for missing ones. Fill never leaks into a result."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
from rasterio import warp
from rasterio.enums import Resampling

from landgauge.raster.grid import Grid, Window
from landgauge.raster.interpolation import Interpolation

Reader = Callable[[Window], np.ndarray]
"""Gives float (layer, row, column) values of a window that lies inside the source grid."""

_MOST_SOURCE_PIXELS = 1 << 22  # read at once, however much finer the source is
_LEAST_COVER = 0.5


def resample(
    read: Reader, layers: int, source: Grid, target: Grid, method: Literal["nearest", "smooth"] = "smooth"
) -> np.ndarray:
    """Values on `target`, reading only the part of `source` that it covers.

    `nearest` is for classes and flags. `smooth` averages a finer source by area, where at least half of a pixel
    is valid, and interpolates a coarser one bilinearly, where the pixel under the centre is valid.
    """
    if aligned := source.aligned_window(target):
        return read_padded(read, layers, source, aligned)
    needed = source.window_of(target)
    inside = needed.padded(1).intersection(source.window) if needed else None
    if needed is None or inside is None:
        return np.full((layers, *target.shape), np.nan, np.float32)
    if needed.area > _MOST_SOURCE_PIXELS and target.window.area > 1:
        values = np.empty((layers, *target.shape), np.float32)
        for part in target.window.split(math.ceil(target.height / 2), math.ceil(target.width / 2)):
            part.view(values, target.window)[:] = resample(read, layers, source, target[part], method)
        return values

    if method == "nearest":
        return _nearest(read(inside), source[inside], target)
    held = needed.padded(2)
    values = read_padded(read, layers, source, held)
    valid = ~np.logical_or.reduce(np.isnan(values))
    return smooth(values, valid, source[held], target, finer=is_finer(source, target))[0]


def is_finer(source: Grid, target: Grid) -> bool:
    return math.prod(source.pixel_size_m) < 0.8 * math.prod(target.pixel_size_m)


def smooth(
    values: np.ndarray, valid: np.ndarray, source: Grid, target: Grid, *, finer: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Values of any type, held two pixels past `target` on every side, as floats on it; and where they are valid."""
    interpolation = None if finer else Interpolation(source, target)
    move = interpolation or partial(_warp, source=source, target=target, resampling=Resampling.average)
    if valid.all():
        return move(values), np.ones(target.shape, bool)
    cover = move(valid[None])[0]
    usable = interpolation.under_centres(valid) if interpolation else cover >= _LEAST_COVER - 1e-4
    moved = move(np.where(valid, values, 0))
    moved /= np.where(usable, cover, np.nan)
    return moved, usable


def read_padded(read: Reader, layers: int, source: Grid, window: Window) -> np.ndarray:
    """Read a window that may reach outside the grid; NaN there."""
    inside = window.intersection(source.window)
    if inside == window:
        return read(window)
    values = np.full((layers, *window.shape), np.nan, np.float32)
    if inside:
        inside.view(values, window)[:] = read(inside)
    return values


def read_mirrored(read: Reader, source: Grid, window: Window) -> np.ndarray:
    """Read a window that may reach outside the grid, mirroring the ground at its edges."""
    inside = window.intersection(source.window)
    assert inside is not None
    values = read(inside)
    if inside == window:
        return values
    top, left = inside.row - window.row, inside.col - window.col
    padding = (top, window.height - inside.height - top), (left, window.width - inside.width - left)
    return np.pad(values, ((0, 0), *padding), mode="symmetric")


def mirror_into_gaps(values: np.ndarray, deciding: int | None = None) -> np.ndarray:
    """Fill clouds and nodata with the ground beside them, mirrored at their edge.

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
    # The nudge settles centres that fall exactly on an edge the same way in every block.
    rows = np.floor(step.f + step.e * (np.arange(target.height) + 0.5) + 1e-6).astype(np.intp)
    cols = np.floor(step.c + step.a * (np.arange(target.width) + 0.5) + 1e-6).astype(np.intp)
    taken = values.take(cols, axis=2, mode="clip").take(rows, axis=1, mode="clip")
    taken[:, (rows < 0) | (rows >= source.height)] = np.nan
    taken[:, :, (cols < 0) | (cols >= source.width)] = np.nan
    return taken


def _warp(values: np.ndarray, source: Grid, target: Grid, resampling: Resampling) -> np.ndarray:
    values = values if values.dtype.kind == "f" else values.astype(np.float32)
    warped = np.full((len(values), *target.shape), np.nan, values.dtype)
    warp.reproject(
        values,
        warped,
        src_transform=source.transform,
        src_crs=source.crs,
        dst_transform=target.transform,
        dst_crs=target.crs,
        resampling=resampling,
        init_dest_nodata=False,
        XSCALE=1,  # GDAL otherwise sizes its kernel block by block
        YSCALE=1,
    )
    return warped
