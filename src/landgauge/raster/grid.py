"""A pixel grid on the Earth, and windows of whole pixels into it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from affine import Affine
from rasterio import warp
from rasterio.crs import CRS
from rasterio.errors import RasterioError

GDAL_ERRORS: tuple[type[Exception], ...]
"""What rasterio raises when GDAL fails."""
try:
    from rasterio._err import CPLE_BaseError

    GDAL_ERRORS = (RasterioError, CPLE_BaseError)
except ImportError:  # rasterio lets these errors through, but gives their class no public name
    GDAL_ERRORS = (Exception,)

LONLAT = CRS.from_epsg(4326)
METRES_PER_DEGREE = 111_319.49  # along WGS 84's equator
_ECCENTRICITY_SQUARED = 0.00669438
_SAME_PIXEL = 1e-3  # in pixels: closer positions differ by rounding only
_OUTLINE_POINTS = 9  # on each side, because straight edges bend in another CRS


class PixelWindow(NamedTuple):
    """A rectangle of pixels, which may reach outside its grid. Rows come first, whereas rasterio puts columns first.

    Attributes
    ----------
    row, col : int
        The position of its first pixel.
    height, width : int
        Its numbers of rows and of columns.

    Examples
    --------
    >>> scene = landgauge.open_scene("scene.tif")
    >>> for window in scene.grid.window.split(512, 512):
    ...     red = scene.read("red", window)
    """

    row: int
    col: int
    height: int
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width."""
        return self.height, self.width

    @property
    def area(self) -> int:
        """The number of pixels."""
        return self.height * self.width

    @property
    def ranges(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The ranges of rows and of columns, as rasterio takes a window."""
        return (self.row, self.row + self.height), (self.col, self.col + self.width)

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        """The left, top, right and bottom, as shapely takes a box in pixel coordinates."""
        return self.col, self.row, self.col + self.width, self.row + self.height

    def padded(self, margin: int) -> PixelWindow:
        """Add a margin.

        Parameters
        ----------
        margin : int
            The number of pixels to add on every side.

        Returns
        -------
        PixelWindow
            The larger window.
        """
        return PixelWindow(self.row - margin, self.col - margin, self.height + 2 * margin, self.width + 2 * margin)

    def snapped(self, stride: int) -> PixelWindow:
        """Move the edges outward to a lattice.

        Parameters
        ----------
        stride : int
            The spacing of the lattice, in pixels.

        Returns
        -------
        PixelWindow
            The smallest window that holds this one and has its edges on multiples of `stride`.
        """
        row = self.row // stride * stride
        col = self.col // stride * stride
        bottom = round_up(self.row + self.height, stride)
        right = round_up(self.col + self.width, stride)
        return PixelWindow(row, col, bottom - row, right - col)

    def intersection(self, other: PixelWindow) -> PixelWindow | None:
        """Find the pixels that two windows share.

        Parameters
        ----------
        other : PixelWindow
            Another window of the same grid.

        Returns
        -------
        PixelWindow or None
            Those pixels, or None if there are none.
        """
        row = max(self.row, other.row)
        col = max(self.col, other.col)
        height = min(self.row + self.height, other.row + other.height) - row
        width = min(self.col + self.width, other.col + other.width) - col
        return PixelWindow(row, col, height, width) if height > 0 and width > 0 else None

    def union(self, other: PixelWindow) -> PixelWindow:
        """Join two windows.

        Parameters
        ----------
        other : PixelWindow
            Another window of the same grid.

        Returns
        -------
        PixelWindow
            The smallest window that holds both.
        """
        row = min(self.row, other.row)
        col = min(self.col, other.col)
        bottom = max(self.row + self.height, other.row + other.height)
        right = max(self.col + self.width, other.col + other.width)
        return PixelWindow(row, col, bottom - row, right - col)

    def view(self, array: np.ndarray, outer: PixelWindow) -> np.ndarray:
        """Take this window's part of an array, without copying it.

        Parameters
        ----------
        array : numpy.ndarray
            Values whose last two axes are rows and columns.
        outer : PixelWindow
            The window that the array covers, which holds this one.

        Returns
        -------
        numpy.ndarray
            A view of the array.
        """
        row = self.row - outer.row
        col = self.col - outer.col
        return array[..., row : row + self.height, col : col + self.width]

    def split(self, height: int, width: int) -> list[PixelWindow]:
        """Cut the window into blocks.

        Parameters
        ----------
        height, width : int
            The size of a block. Those at the bottom and the right may be smaller.

        Returns
        -------
        list of PixelWindow
            The blocks, row by row.
        """
        return [
            PixelWindow(self.row + row, self.col + col, min(height, self.height - row), min(width, self.width - col))
            for row in range(0, self.height, height)
            for col in range(0, self.width, width)
        ]


def round_up(value: int, step: int) -> int:
    """Return the least multiple of `step` that is no less than `value`."""
    return -(-value // step) * step


def transform_points(
    source: CRS | None, target: CRS | None, xs: np.ndarray, ys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return coordinates in another CRS. They are not finite where that CRS cannot express them."""
    if source is target or source == target:
        return xs, ys
    try:
        new_xs, new_ys = warp.transform(source, target, xs, ys)
    except GDAL_ERRORS:
        return np.full(len(xs), np.nan), np.full(len(ys), np.nan)
    return np.asarray(new_xs), np.asarray(new_ys)


@dataclass(frozen=True)
class Grid:
    """Where a raster's pixels lie on the Earth.

    Attributes
    ----------
    crs : rasterio.crs.CRS or None
        The coordinate reference system, or None for a raster that is not georeferenced.
    transform : affine.Affine
        Takes the (column, row) of a pixel's outer corner to (x, y).
    height, width : int
        The numbers of rows and of columns.

    Examples
    --------
    >>> grid = landgauge.open_scene("scene.tif").grid
    >>> west, south, east, north = grid.bounds
    """

    crs: CRS | None
    transform: Affine
    height: int
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width, in pixels."""
        return self.height, self.width

    @property
    def window(self) -> PixelWindow:
        """The window of the whole grid."""
        return PixelWindow(0, 0, self.height, self.width)

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """The west, south, east and north, in the grid's CRS."""
        xs, ys = self.outline()
        return float(xs.min()), float(ys.min()), float(xs.max()), float(ys.max())

    def __getitem__(self, window: PixelWindow) -> Grid:
        """Return the grid of a window of this one."""
        return Grid(self.crs, self.transform @ Affine.translation(window.col, window.row), *window.shape)

    def north_up(self) -> Grid:
        """Reverse the rows if they run from south to north.

        Returns
        -------
        Grid
            A grid of the same pixels whose first row is the northernmost.
        """
        if self.crs is None or self.transform.e <= 0 or self.transform.b or self.transform.d:
            return self
        return replace(self, transform=self.transform @ Affine(1, 0, 0, 0, -1, self.height))

    def rescaled(self, across: float, down: float) -> Grid:
        """Change the size of the pixels.

        Parameters
        ----------
        across, down : float
            How many times as wide and as tall the new pixels are.

        Returns
        -------
        Grid
            A grid that covers the same area from the same corner.
        """
        height = math.ceil(self.height / down - _SAME_PIXEL)
        width = math.ceil(self.width / across - _SAME_PIXEL)
        return Grid(self.crs, self.transform @ Affine.scale(across, down), max(height, 1), max(width, 1))

    def coordinates(self, cols: Sequence[float] | np.ndarray, rows: Sequence[float] | np.ndarray) -> np.ndarray:
        """Locate positions in the grid's CRS.

        Parameters
        ----------
        cols, rows : array_like
            Positions in pixels, counted from the grid's outer corner.

        Returns
        -------
        numpy.ndarray
            Their x and y, stacked.
        """
        return apply_affine(self.transform, np.asarray(cols, float), np.asarray(rows, float))

    def lonlat(self, cols: Sequence[float], rows: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        """Locate nearby positions in degrees.

        Parameters
        ----------
        cols, rows : array_like
            Positions in pixels, counted from the grid's outer corner.

        Returns
        -------
        tuple of numpy.ndarray
            Their longitudes, with no jump at the antimeridian, and their latitudes.
        """
        lons, lats = transform_points(self.crs, LONLAT, *self.coordinates(cols, rows))
        return np.unwrap(lons, period=360), lats

    def outline(self) -> np.ndarray:
        """Trace the grid's edge, with enough points to follow its bends in another CRS.

        Returns
        -------
        numpy.ndarray
            The x and y of the points, stacked.
        """
        ramp = np.linspace(0, 1, _OUTLINE_POINTS)
        zeros = np.zeros(_OUTLINE_POINTS)
        across = np.concatenate([ramp, zeros + 1, 1 - ramp, zeros])
        down = np.concatenate([zeros, ramp, zeros + 1, 1 - ramp])
        return self.coordinates(across * self.width, down * self.height)

    @cached_property
    def pixel_size_m(self) -> tuple[float, float]:
        """The width and height in metres of the central pixel, whatever the unit of the CRS."""
        assert self.crs is not None
        if not (self.crs.is_projected or self.crs.is_geographic):
            return math.hypot(self.transform.a, self.transform.d), math.hypot(self.transform.b, self.transform.e)
        col = self.width / 2
        row = self.height / 2
        lons, lats = self.lonlat([col, col + 1, col], [row, row, row + 1])
        flatness = 1 - _ECCENTRICITY_SQUARED * math.sin(math.radians(lats[0])) ** 2
        east = (lons[1:] - lons[0]) * math.cos(math.radians(lats[0])) / flatness**0.5
        north = (lats[1:] - lats[0]) * (1 - _ECCENTRICITY_SQUARED) / flatness**1.5
        across, down = np.hypot(east, north) * METRES_PER_DEGREE
        return float(across), float(down)

    @property
    def pixel_side_m(self) -> float:
        """The side in metres of a square with the central pixel's area."""
        return math.sqrt(math.prod(self.pixel_size_m))

    def pixels_of(self, xs: np.ndarray, ys: np.ndarray, crs: CRS | None) -> np.ndarray:
        """Find where points lie on the grid.

        Parameters
        ----------
        xs, ys : numpy.ndarray
            The coordinates of the points.
        crs : rasterio.crs.CRS or None
            Their CRS.

        Returns
        -------
        numpy.ndarray
            Their columns and rows, stacked, with fractions of a pixel.
        """
        xs, ys = transform_points(crs, self.crs, xs, ys)
        with np.errstate(invalid="ignore"):
            if self.crs is not None and self.crs.is_geographic:
                centre = self.coordinates([self.width / 2], [self.height / 2])[0, 0]
                xs = xs - 360 * np.round((xs - centre) / 360)
            return apply_affine(~self.transform, xs, ys)

    def window_around(self, xs: np.ndarray, ys: np.ndarray, crs: CRS | None) -> PixelWindow | None:
        """Find the smallest window that holds some points.

        Parameters
        ----------
        xs, ys : numpy.ndarray
            The coordinates of the points.
        crs : rasterio.crs.CRS or None
            Their CRS.

        Returns
        -------
        PixelWindow or None
            The window, or None if this grid's CRS cannot express the points.
        """
        cols, rows = self.pixels_of(xs, ys, crs)
        if not (np.isfinite(cols).all() and np.isfinite(rows).all()):
            return None
        row = math.floor(rows.min() + _SAME_PIXEL)
        col = math.floor(cols.min() + _SAME_PIXEL)
        bottom = math.ceil(rows.max() - _SAME_PIXEL)
        right = math.ceil(cols.max() - _SAME_PIXEL)
        return PixelWindow(row, col, max(bottom - row, 1), max(right - col, 1))

    def window_of(self, other: Grid) -> PixelWindow | None:
        """Find the smallest window that holds another grid.

        Parameters
        ----------
        other : Grid
            Another grid, in any CRS.

        Returns
        -------
        PixelWindow or None
            The window, which may reach outside this grid, or None if this grid's CRS cannot express the other.
        """
        xs, ys = other.outline()
        return self.window_around(xs, ys, other.crs)

    def overlap(self, other: Grid) -> PixelWindow | None:
        """Find the part of this grid that another reaches.

        Parameters
        ----------
        other : Grid
            Another grid, in any CRS.

        Returns
        -------
        PixelWindow or None
            That part, or None if the grids do not meet.
        """
        window = self.window_of(other)
        if window is not None:
            return window.intersection(self.window)
        # `other` may be a continent that this CRS cannot express, and still hold this grid.
        back = other.window_of(self)
        return self.window if back and back.intersection(other.window) else None

    def aligned_window(self, other: Grid) -> PixelWindow | None:
        """Express another grid as a window of this one.

        Parameters
        ----------
        other : Grid
            Another grid, in any CRS.

        Returns
        -------
        PixelWindow or None
            The window, or None unless the pixels of the two grids coincide.
        """
        if other.crs is not self.crs and other.crs != self.crs:
            return None
        step = ~self.transform @ other.transform
        row = round(step.f)
        col = round(step.c)
        drift = max(abs(step.a - 1), abs(step.e - 1), abs(step.b), abs(step.d)) * max(other.shape)
        if max(drift, abs(step.f - row), abs(step.c - col)) > _SAME_PIXEL:
            return None
        return PixelWindow(row, col, *other.shape)

    def describe(self) -> str:
        """Put the bounds and the CRS into words.

        Returns
        -------
        str
            A phrase for a message.
        """
        west, south, east, north = self.bounds
        return f"x {west:.9g} to {east:.9g}, y {south:.9g} to {north:.9g} in {crs_name(self.crs)}"


@lru_cache
def crs_name(crs: CRS | None) -> str:
    """Return a CRS's code, or failing that a short description."""
    if crs is None:
        return "no CRS"
    authority = crs.to_authority()
    return ":".join(authority) if authority else f"a custom CRS ({crs.to_dict().get('proj', 'local')})"


def apply_affine(transform: Affine, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Return the x and y, stacked, of points under an affine transform."""
    new_xs = transform.a * xs + transform.b * ys + transform.c
    new_ys = transform.d * xs + transform.e * ys + transform.f
    return np.stack([new_xs, new_ys])
