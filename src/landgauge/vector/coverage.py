"""The exact share of each pixel that a polygon covers. Shapes are in pixel coordinates."""

from collections.abc import Iterator

import numpy as np
import shapely

from landgauge.raster.grid import Window

_MOST_CELLS_AT_ONCE = 1 << 20
_ROUNDING = 1e-9


def cover(shapes: np.ndarray, block: Window) -> Iterator[tuple[int, Window, np.ndarray]]:
    """For each shape that reaches the block: its position, the window it reaches, and its fractions there."""
    bounds = np.nan_to_num(shapely.bounds(shapes))
    first, last = np.array([block.col, block.row]), np.array([block.col + block.width, block.row + block.height])
    corners = np.floor(bounds[:, :2]).clip(first, last).astype(np.int64)
    sizes = np.ceil(bounds[:, 2:]).clip(first, last).astype(np.int64) - corners
    present = np.flatnonzero(sizes.all(axis=1))
    cells = (sizes[present, 0] + 1) * sizes[present, 1]
    for group in np.split(present, np.flatnonzero(np.diff(np.cumsum(cells) // _MOST_CELLS_AT_ONCE)) + 1):
        if len(group):
            fractions = _fractions(shapes[group], corners[group], sizes[group])
            for position, (col, row), shares in zip(group.tolist(), corners[group].tolist(), fractions, strict=True):
                yield position, Window(row, col, *shares.shape), shares


def _fractions(shapes: np.ndarray, corners: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Cut the edges at every pixel boundary. Each piece adds its signed height to all pixels on its right, and a
    part of that to its own pixel; a running sum along the rows then gives the areas. All shapes go at once."""
    parts, part_owners = shapely.get_parts(shapely.orient_polygons(shapes, exterior_cw=True), return_index=True)
    rings, ring_parts = shapely.get_rings(parts, return_index=True)
    points, point_rings = shapely.get_coordinates(rings, return_index=True)
    owners = part_owners[ring_parts[point_rings]]
    points -= corners[owners]
    starts, ends, heights = points[:-1], points[1:], sizes[owners[:-1], 1]
    crosses = (np.maximum(starts[:, 1], ends[:, 1]) > 0) & (np.minimum(starts[:, 1], ends[:, 1]) < heights)
    edges = np.flatnonzero((point_rings[:-1] == point_rings[1:]) & crosses)
    starts, ends, owners = starts[edges], ends[edges], owners[edges]
    for axis in (1, 0):
        starts, ends, owners = _cut(starts, ends, owners, sizes[owners, axis], axis)

    widths, heights = sizes.T
    offsets = np.r_[0, np.cumsum((widths + 1) * heights)]
    xs, ys = ((starts + ends) / 2).T
    rise = (ends[:, 1] - starts[:, 1]) * ((ys > 0) & (ys < heights[owners]))
    xs = xs.clip(0, widths[owners])
    cols, rows = np.minimum(xs.astype(np.int64), widths[owners] - 1), ys.clip(0, heights[owners] - 1).astype(np.int64)
    cells, passed = offsets[owners] + rows * (widths[owners] + 1) + cols, rise * (xs - cols)
    areas = np.bincount(np.r_[cells, cells + 1], np.r_[rise - passed, passed], offsets[-1]).astype(float, copy=False)
    np.cumsum(areas, out=areas)
    shares = areas.astype(np.float32)
    shares *= shares > _ROUNDING
    return [
        part.reshape(height, -1)[:, :-1] for part, height in zip(np.split(shares, offsets[1:-1]), heights, strict=True)
    ]


def _cut(
    starts: np.ndarray, ends: np.ndarray, owners: np.ndarray, limits: np.ndarray, axis: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split segments wherever one coordinate passes a whole number from 0 to its limit."""
    origin, span = starts[:, axis], ends[:, axis] - starts[:, axis]
    lowest = np.maximum(np.floor(np.minimum(origin, ends[:, axis])) + 1, 0)
    highest = np.minimum(np.ceil(np.maximum(origin, ends[:, axis])) - 1, limits)
    counts = np.maximum(highest - lowest + 1, 0).astype(np.int64) + 1
    edges = np.repeat(np.arange(len(counts)), counts)
    nth = np.arange(len(edges)) - (np.cumsum(counts) - counts)[edges]
    lines = np.where(span[edges] > 0, lowest[edges] + nth, highest[edges] - nth)
    is_last = nth == counts[edges] - 1
    along = (lines - origin[edges]) / np.where(is_last, 1, span[edges])
    new_ends = np.where(is_last[:, None], ends[edges], starts[edges] + along[:, None] * (ends - starts)[edges])
    new_starts = np.where((nth == 0)[:, None], starts[edges], np.roll(new_ends, 1, axis=0))
    return new_starts, new_ends, owners[edges]
