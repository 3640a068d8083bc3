"""How much polygons cover: the exact fraction of each pixel, and areas in hectares on the WGS 84 ellipsoid.

`Rings` takes shapes in pixel coordinates.
"""

import math
from collections.abc import Iterator

import numpy as np
import shapely
from affine import Affine
from pyproj import Geod
from rasterio.crs import CRS
from rasterio.features import geometry_mask

from landgauge.raster.grid import LONLAT, Grid, PixelWindow, transform_points
from landgauge.vector.features import reproject, subdivided

MAX_CELLS_AT_ONCE = 1 << 20
_ROUNDING = 1e-9
_ELLIPSOID = Geod(ellps="WGS84")
_LATTICE_M = 3000  # a pixel's area is linear over this distance, to a part in ten million


class Rings:
    """Polygons as plain arrays of their rings, for use on one block after another.

    A block is given only the rings that reach it, without their vertices far outside it. Its cost therefore depends on
    the outline that crosses it, and hardly on a polygon's other holes and vertices.
    """

    def __init__(self, shapes: np.ndarray) -> None:
        parts, shape_of_part = shapely.get_parts(shapely.orient_polygons(shapes, exterior_cw=True), return_index=True)
        rings, self._part_of_ring = shapely.get_rings(parts, return_index=True)
        self._shape_of_ring = shape_of_part[self._part_of_ring]
        self._bounds = shapely.bounds(rings)
        self._points = shapely.get_coordinates(rings)
        self._lengths = shapely.get_num_coordinates(rings)
        self._starts = np.cumsum(self._lengths) - self._lengths

    def reaching(self, block: PixelWindow) -> np.ndarray:
        """Return the positions of the shapes that have a ring whose bounding box overlaps the block."""
        return np.unique(self._shape_of_ring[self._rings_near(block)])

    def cover(self, block: PixelWindow) -> Iterator[tuple[int, PixelWindow, np.ndarray]]:
        """For each shape that reaches the block, yield its position, the window it reaches, and its fractions there."""
        rings = self._rings_near(block)
        if not len(rings):
            return
        positions, first_rings = np.unique(self._shape_of_ring[rings], return_index=True)
        block_start = block.bounds[:2]
        block_end = block.bounds[2:]
        minima = np.minimum.reduceat(self._bounds[rings, :2], first_rings)
        maxima = np.maximum.reduceat(self._bounds[rings, 2:], first_rings)
        corners = np.floor(minima).clip(block_start, block_end).astype(np.int64)
        ends = np.ceil(maxima).clip(block_start, block_end).astype(np.int64)
        sizes = np.maximum(ends - corners, 1)
        points, ring_of_point = self._vertices(rings, block)
        owners = np.searchsorted(positions, self._shape_of_ring[ring_of_point])

        cells = (sizes[:, 0] + 1) * sizes[:, 1]
        group_of_shape = np.cumsum(cells) // MAX_CELLS_AT_ONCE
        breaks = np.flatnonzero(np.diff(group_of_shape)) + 1
        for group in np.split(np.arange(len(positions)), breaks):
            own = slice(*np.searchsorted(owners, [group[0], group[-1] + 1]))
            local = points[own] - corners[owners[own]]
            fractions = _fractions(local, ring_of_point[own], owners[own] - group[0], sizes[group])
            for position, (col, row), part in zip(
                positions[group].tolist(), corners[group].tolist(), fractions, strict=True
            ):
                yield position, PixelWindow(row, col, *part.shape), part

    def rasterise(self, block: PixelWindow, *, all_touched: bool) -> np.ndarray:
        """Return which pixels lie in any shape: at least partly if `all_touched`, or else by their centre."""
        points, ring_of_point = self._vertices(self._rings_near(block), block)
        rings, firsts, lengths = np.unique(ring_of_point, return_index=True, return_counts=True)
        polygons: dict[int, list[list[list[float]]]] = {}
        for part, first, length in zip(self._part_of_ring[rings].tolist(), firsts, lengths, strict=True):
            if length >= 4:  # a shorter ring encloses nothing
                polygons.setdefault(part, []).append(points[first : first + length].tolist())
        if not polygons:
            return np.zeros(block.shape, bool)
        geometries = [{"type": "Polygon", "coordinates": each} for each in polygons.values()]
        placed = Affine.translation(block.col, block.row)
        return geometry_mask(geometries, block.shape, placed, all_touched=all_touched, invert=True)

    def _rings_near(self, block: PixelWindow) -> np.ndarray:
        left, top, right, bottom = block.bounds
        min_x, min_y, max_x, max_y = self._bounds.T
        return np.flatnonzero((min_x < right) & (max_x > left) & (min_y < bottom) & (max_y > top))

    def _vertices(self, rings: np.ndarray, block: PixelWindow) -> tuple[np.ndarray, np.ndarray]:
        """Return vertices that enclose the same part of the block as the rings do, and the ring of each."""
        lengths = self._lengths[rings]
        ring_of_point = np.repeat(rings, lengths)
        shifts = self._starts[rings] - (np.cumsum(lengths) - lengths)
        points = self._points.take(np.arange(lengths.sum()) + np.repeat(shifts, lengths), axis=0)
        left, top, right, bottom = block.padded(1).bounds
        # A run of vertices beyond one side can be cut short to its two ends. The sides are taken one at a time, since
        # a short cut from beyond one side to beyond another could cross the block.
        for axis, is_beyond, limit in (
            (1, np.less, top),
            (1, np.greater, bottom),
            (0, np.less, left),
            (0, np.greater, right),
        ):
            beyond = is_beyond(points[:, axis], limit)
            needed = np.ones(len(points), bool)
            in_one_ring = ring_of_point[:-2] == ring_of_point[2:]
            needed[1:-1] = ~(beyond[:-2] & beyond[1:-1] & beyond[2:] & in_one_ring)
            points = points.compress(needed, axis=0)
            ring_of_point = ring_of_point[needed]
        return points, ring_of_point


def _fractions(points: np.ndarray, point_rings: np.ndarray, owners: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Return the covered fractions of each shape's window, given points that are measured from its corner.

    The edges are cut at every pixel boundary. Each piece adds its signed height to all pixels on its right, and a part
    of that to its own pixel; a running sum along the rows then gives the areas. All the shapes go at once.
    """
    widths, heights = sizes.T
    starts = points[:-1]
    ends = points[1:]
    is_edge = point_rings[:-1] == point_rings[1:]
    below_top = np.maximum(starts[:, 1], ends[:, 1]) > 0
    above_bottom = np.minimum(starts[:, 1], ends[:, 1]) < heights[owners[:-1]]
    edges = np.flatnonzero(is_edge & below_top & above_bottom)
    starts, ends, owners = starts[edges], ends[edges], owners[edges]
    for axis in (1, 0):
        starts, ends, owners = _cut(starts, ends, owners, sizes[owners, axis], axis)

    xs, ys = ((starts + ends) / 2).T
    in_rows = (ys > 0) & (ys < heights[owners])
    rise = ends[:, 1] - starts[:, 1]
    rise = np.where(in_rows, rise, 0)
    xs = xs.clip(0, widths[owners])
    cols = np.minimum(xs.astype(np.int64), widths[owners] - 1)
    rows = ys.clip(0, heights[owners] - 1).astype(np.int64)
    # The windows lie end to end in one array, each with a spare column in which its rows return to 0.
    offsets = np.r_[0, np.cumsum((widths + 1) * heights)]
    cells = offsets[owners] + rows * (widths[owners] + 1) + cols
    passed = rise * (xs - cols)
    steps = np.bincount(np.r_[cells, cells + 1], np.r_[rise - passed, passed], offsets[-1]).astype(float, copy=False)
    fractions = np.cumsum(steps, out=steps).astype(np.float32)
    np.copyto(fractions, 0, where=fractions <= _ROUNDING)
    windows = np.split(fractions, offsets[1:-1])
    return [window.reshape(height, -1)[:, :-1] for window, height in zip(windows, heights, strict=True)]


def _cut(
    starts: np.ndarray, ends: np.ndarray, owners: np.ndarray, limits: np.ndarray, axis: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split segments wherever one coordinate passes a whole number from 0 to its limit."""
    origin = starts[:, axis]
    span = ends[:, axis] - origin
    lowest = np.floor(np.minimum(origin, ends[:, axis])) + 1
    highest = np.ceil(np.maximum(origin, ends[:, axis])) - 1
    lowest = np.maximum(lowest, 0)
    highest = np.minimum(highest, limits)
    counts = np.maximum(highest - lowest + 1, 0).astype(np.int64) + 1
    edges = np.repeat(np.arange(len(counts)), counts)
    nth = np.arange(len(edges)) - (np.cumsum(counts) - counts)[edges]
    lines = np.where(span[edges] > 0, lowest[edges] + nth, highest[edges] - nth)
    is_last = nth == counts[edges] - 1
    along = (lines - origin[edges]) / np.where(is_last, 1, span[edges])
    new_ends = np.where(is_last[:, None], ends[edges], starts[edges] + along[:, None] * (ends - starts)[edges])
    new_starts = np.where((nth == 0)[:, None], starts[edges], np.roll(new_ends, 1, axis=0))
    return new_starts, new_ends, owners[edges]


def shape_areas_ha(shapes: np.ndarray, crs: CRS) -> np.ndarray:
    """Return the area of each polygon in hectares."""
    # Rings are turned and subdivided in their own CRS, since in degrees one may jump at the antimeridian.
    outlines = reproject(subdivided(shapely.orient_polygons(shapes), crs), crs, LONLAT)
    areas_m2 = [0.0 if shape.is_empty else _ELLIPSOID.geometry_area_perimeter(shape)[0] for shape in outlines]
    return np.abs(areas_m2) / 1e4


def pixel_areas_ha(grid: Grid) -> np.ndarray:
    """Return the area of each pixel in hectares: exact on a lattice, and interpolated between its nodes."""
    row_nodes = _lattice_nodes(grid.height, max(grid.pixel_size_m))
    col_nodes = _lattice_nodes(grid.width, max(grid.pixel_size_m))
    rows, cols = np.meshgrid(row_nodes, col_nodes, indexing="ij")
    step = max(20 / min(grid.pixel_size_m), 0.5)  # differences over a shorter distance lose digits
    col_steps = np.array([[step], [-step], [0], [0]])
    row_steps = np.array([[0], [0], [step], [-step]])
    xs, ys = grid.coordinates((cols.ravel() + col_steps).ravel(), (rows.ravel() + row_steps).ravel())
    lons, lats = np.radians(transform_points(grid.crs, LONLAT, xs, ys)).reshape(2, 4, -1)
    lons = np.unwrap(lons, axis=0)
    jacobian = np.abs((lons[0] - lons[1]) * (lats[2] - lats[3]) - (lons[2] - lons[3]) * (lats[0] - lats[1]))
    lat = lats.mean(axis=0)
    ha_per_square_radian = _ELLIPSOID.b**2 * np.cos(lat) / (1 - _ELLIPSOID.es * np.sin(lat) ** 2) ** 2 / 1e4
    lattice = (jacobian / (2 * step) ** 2 * ha_per_square_radian).reshape(rows.shape)
    row_weights = _interpolation_weights(grid.height, row_nodes)
    col_weights = _interpolation_weights(grid.width, col_nodes)
    return (row_weights @ lattice).astype(np.float32) @ col_weights.T.astype(np.float32)


def _lattice_nodes(pixels: int, pixel_m: float) -> np.ndarray:
    intervals = min(math.ceil(pixels * pixel_m / _LATTICE_M), pixels)
    return np.linspace(0, pixels, intervals + 1)


def _interpolation_weights(pixels: int, nodes: np.ndarray) -> np.ndarray:
    """Return the weight of each of the evenly spaced nodes at each pixel's centre."""
    centres = np.arange(pixels)[:, None] + 0.5
    return np.maximum(1 - np.abs(centres - nodes) / nodes[1], 0)
