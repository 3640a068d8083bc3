"""The label pixel under the centre of each pixel of a cell, as `gdalwarp -r near -et 0` finds it."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.raster.grid import Grid, Window
from landgauge.raster.single_band import SingleBand
from landgauge.tasks.ground import Ground

_NODES = np.linspace(0, 1, 4)
_MOST_PIXELS_READ = 1 << 22
_WORST_ERROR = 1e-3  # of a cell's pixel
_NUDGE = 1e-6  # a centre exactly on an edge takes the pixel after it


class Picks(NamedTuple):
    """Which pixels of a window of the source go to a part of the cell."""

    part: Window
    window: Window
    places: np.ndarray
    inside: np.ndarray | None


class Projection:
    """Pixel centres of cells in a label's CRS.

    Across one cell a projection is a cubic to well under a millimetre, so only 17 points are projected.
    """

    def __init__(self, ground: Ground, crs: CRS, chosen: np.ndarray) -> None:
        self._ground, self._crs = ground, crs
        self._centres = (np.arange(ground.cells.size) + 0.5) / ground.cells.size
        self._weights = _cubic_weights(self._centres)
        points = ground.points(np.r_[np.tile(_NODES, 4), 0.5], np.r_[np.repeat(_NODES, 4), 0.5], crs, chosen)
        nodes = points[..., :16].reshape(2, -1, 4, 4)
        middle = _cubic_weights(np.array([0.5]))[0]
        pixel = np.hypot(*(nodes[..., 0, 3] - nodes[..., 0, 0])) / ground.cells.size
        smooth = np.hypot(*(nodes @ middle @ middle - points[..., 16])) < _WORST_ERROR * pixel
        self._nodes = dict(zip(chosen[smooth].tolist(), nodes.swapaxes(0, 1)[smooth], strict=True))

    def picks(self, cell: int, grid: Grid) -> list[Picks]:
        size = self._ground.cells.size
        if (nodes := self._nodes.get(cell)) is not None:
            cols, rows = self._weights @ _in_pixels(nodes, grid) @ self._weights.T
        else:  # the projection tears here
            across, down = np.tile(self._centres, size), np.repeat(self._centres, size)
            exact = self._ground.points(across, down, self._crs, np.array([cell])).reshape(2, size, size)
            cols, rows = np.nan_to_num(_in_pixels(exact, grid), nan=-1)
        if self._crs.is_geographic and not grid.transform.b and (cols.min() < 0 or cols.max() >= grid.width):
            cols %= 360 / abs(grid.transform.a)
        return _picks(np.floor(rows), np.floor(cols), grid, Window(0, 0, size, size))


def paint(codes: np.ndarray, fill: float, file: SingleBand, picks: list[Picks], fills: Collection[float]) -> None:
    """Put a file's labels wherever a cell still holds `fill`, so that one tile's fill never covers another's."""
    for part, window, places, inside in picks:
        values = file.read([file.band.index], window).ravel().take(places)
        target = part.view(codes, Window(0, 0, *codes.shape))
        usable = target == fill if inside is None else inside & (target == fill)
        for code in set(fills) - {fill}:
            usable &= values != code
        if values.dtype.kind == "f":
            usable &= np.abs(values) < 2**31
        if file.alpha:
            usable &= file.read([file.alpha.index], window).ravel().take(places) > 0
        if file.header.has_mask_band:
            with file.dataset() as source:
                usable &= source.read_masks(1, window=window.ranges).ravel().take(places) > 0
        if values.dtype.kind == "f" and (values[usable] % 1).any():
            raise LandgaugeError(
                f"{file} holds fractions, which are not class codes. Pass --kind regression, or if these are "
                "classes, resample them again by nearest neighbour."
            )
        np.copyto(target, values, where=usable, casting="unsafe")


def _cubic_weights(places: np.ndarray) -> np.ndarray:
    return np.vander(places, 4) @ np.linalg.inv(np.vander(_NODES, 4))


def _in_pixels(points: np.ndarray, grid: Grid) -> np.ndarray:
    step, (xs, ys) = ~grid.transform, points
    return np.stack([step.a * xs + step.b * ys + step.c, step.d * xs + step.e * ys + step.f]) + _NUDGE


def _picks(rows: np.ndarray, cols: np.ndarray, grid: Grid, part: Window) -> list[Picks]:
    inside = None
    top, bottom, left, right = rows.min(), rows.max(), cols.min(), cols.max()
    if top < 0 or left < 0 or bottom >= grid.height or right >= grid.width:
        inside = (rows >= 0) & (cols >= 0) & (rows < grid.height) & (cols < grid.width)
        if not inside.any():
            return []
        top, bottom, left, right = rows[inside].min(), rows[inside].max(), cols[inside].min(), cols[inside].max()
    window = Window(int(top), int(left), int(bottom - top) + 1, int(right - left) + 1)
    if window.area > _MOST_PIXELS_READ:
        quarters = part.split(-(-part.height // 2), -(-part.width // 2))
        return [
            found for each in quarters for found in _picks(each.view(rows, part), each.view(cols, part), grid, each)
        ]
    places = rows * window.width + cols - (top * window.width + left)
    return [Picks(part, window, (places if inside is None else np.where(inside, places, 0)).astype(np.intp), inside)]
