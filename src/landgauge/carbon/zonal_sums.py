"""Zonal statistics: area-weighted sums of any layers over a user's zones, in one pass over the map.

Besides each sum, the pass gives the variance that spatially correlated pixel errors add up to, and the top height.
"""

import ctypes
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import shapely
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.physics.uncertainty import Correlation
from landgauge.raster.grid import Grid, PixelWindow, crs_name
from landgauge.raster.parallel import run_blocks
from landgauge.tables import as_text
from landgauge.vector.coverage import Rings, pixel_areas_ha, shape_areas_ha
from landgauge.vector.features import MAX_EXACT_FLOAT, Features, clipped, in_pixels, read_polygons

MAX_ZONES = 200_000
_NAME_FIELDS = ("zone", "name", "parcel", "parcel_id", "stand", "stand_id", "id")
_CELLS = 32
_LAG_SAMPLES = 8
_MAX_LAGS = 1024
BLOCK_SHAPE = (512, 1024)
_TOP_FRACTION = 0.05
_HEIGHT_STEP_M = 0.25
_HEIGHT_BINS = 512


@dataclass(frozen=True)
class Zones:
    """A user's zones: their names, their shapes as given, and their outlines on a map."""

    source: str
    names: list[str]
    shapes: np.ndarray
    crs: CRS
    outlines: np.ndarray
    """In the map's pixels: each zone, and last their union."""
    off_map_ha: np.ndarray
    """For each of `outlines`, the area that lies beyond the map's edges."""
    notes: list[str]


def read_zones(source: str, id_field: str | None, grid: Grid, map_name: object) -> Zones:
    """Read zones and place them on the grid of a map, which messages call `map_name`."""
    features = read_polygons(source, with_fields=True)
    if len(features.shapes) > MAX_ZONES:
        raise LandgaugeError(f"{source} has {len(features.shapes):,} zones; the limit is {MAX_ZONES:,}. Split it.")
    everything = np.append(features.shapes, shapely.disjoint_subset_union_all(features.shapes))
    outlines = in_pixels(everything, features.crs, grid)
    on_map = clipped(outlines, grid.window.bounds)
    if not on_map[-1].area:
        west, south, east, north = shapely.total_bounds(features.shapes)
        raise LandgaugeError(
            f"No zone of {source} (x {west:.9g} to {east:.9g}, y {south:.9g} to {north:.9g} in "
            f"{crs_name(features.crs)}) lies on {map_name} ({grid.describe()}). Check the CRS of each."
        )

    off_map = np.zeros(len(outlines))
    bounds = shapely.bounds(outlines)
    starts_inside = (bounds[:, :2] >= -1e-6).all(axis=1)
    ends_inside = (bounds[:, 2:] <= (grid.width + 1e-6, grid.height + 1e-6)).all(axis=1)
    leaves = ~(starts_inside & ends_inside)
    if leaves.any():
        assert grid.crs is not None
        inside = shapely.transform(on_map[leaves], lambda points: grid.coordinates(*points.T).T)
        whole = shape_areas_ha(everything[leaves], features.crs)
        off_map[leaves] = np.maximum(whole - shape_areas_ha(inside, grid.crs), 0)
    return Zones(
        source,
        _names(features, id_field, source),
        features.shapes,
        features.crs,
        outlines,
        off_map,
        features.notes,
    )


def _names(features: Features, id_field: str | None, source: str) -> list[str]:
    """Name zones by the chosen field, else the first usual one that is filled in, the primary key, or position."""
    fields = features.key | features.fields
    lowered = {name.lower(): values for name, values in fields.items()}
    if id_field and id_field.lower() not in lowered:
        raise LandgaugeError(
            f"{source} has no field {id_field!r} for --id-field. It has {', '.join(fields) or 'none'}."
        )
    for field in [id_field] if id_field else [*_NAME_FIELDS, *features.key]:
        values = lowered[field.lower()].tolist() if field.lower() in lowered else []
        if any(isinstance(value, float) and abs(value) > MAX_EXACT_FLOAT for value in values):
            raise LandgaugeError(
                f"The field {field!r} of {source} holds numbers too long to keep their last digits. "
                "Store the ids as text, or choose another field with --id-field."
            )
        names = [as_text(value) for value in values]
        if id_field or any(names):
            return [name or f"(feature {position})" for position, name in enumerate(names, 1)]
    return [str(position) for position in range(1, len(features.shapes) + 1)]


class BlockLayers(NamedTuple):
    """One block's values for each hectare, 0 where unmapped. Blocks need not all have the same keys."""

    summed: Mapping[str, np.ndarray]
    errors: Mapping[str, np.ndarray]
    heights: np.ndarray | None = None


@dataclass(frozen=True)
class ZonalSums:
    """What a pass over the map found, as arrays with one value for each zone."""

    sums: Mapping[str, np.ndarray]
    """`area`, and the sum of each layer times hectares."""
    variances: Mapping[str, np.ndarray]
    top_height_m: np.ndarray
    """The height that 5% of the mapped area exceeds."""


def zonal_sums(
    outlines: np.ndarray,
    grid: Grid,
    read: Callable[[PixelWindow], BlockLayers],
    correlations: Mapping[str, Correlation],
) -> ZonalSums:
    """Add up what `read` gives over outlines in the grid's pixels. Blocks that no zone touches are not read."""
    rings = Rings(outlines)
    blocks: list[PixelWindow] = []
    block_counts = np.zeros(len(outlines), int)
    for block in grid.window.split(*BLOCK_SHAPE):
        reached = rings.reaching(block)
        if len(reached):
            blocks.append(block)
            block_counts[reached] += 1
    bounds = np.nan_to_num(shapely.bounds(outlines))
    corners = np.floor(bounds).clip(-1, (grid.width, grid.height, grid.width, grid.height)).astype(int)
    pixel_size_m = grid.pixel_size_m
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(outlines)))
    variances = {name: np.zeros(len(outlines)) for name in correlations}
    tops = np.full(len(outlines), np.nan)

    def finish(zone: int, distributions: _ZoneDistributions) -> None:
        tops[zone] = _top_height_m(distributions.histogram)
        for name, errors in distributions.errors.items():
            variances[name][zone] = errors.variance()

    def work(block: PixelWindow) -> tuple[list[int], dict[str, np.ndarray], dict[int, _ZoneDistributions]]:
        """Return the block's zones, their sums, and the distributions of those that go on in other blocks."""
        layers = read(block)
        areas = pixel_areas_ha(grid[block])
        stack = np.stack(list(layers.summed.values()))
        bins = None
        if layers.heights is not None:
            bins = np.minimum(layers.heights / _HEIGHT_STEP_M, _HEIGHT_BINS - 1).clip(0).astype(np.intp)
        zones = []
        zone_areas = []
        sums = []
        unfinished_here = {}
        for zone, window, fractions in rings.cover(block):
            hectares = fractions * window.view(areas, block)
            zones.append(zone)
            zone_areas.append(hectares.sum(dtype=np.float64))
            # Rows add up in float32 and the rest in float64, which keeps seven digits at any size.
            sums.append(np.vecdot(window.view(stack, block), hectares).sum(axis=1, dtype=np.float64))
            left, top, right, bottom = corners[zone].tolist()
            extent = PixelWindow(top, left, bottom - top + 1, right - left + 1)
            distributions = _ZoneDistributions(extent, correlations, pixel_size_m)
            for name, layer in layers.errors.items():
                distributions.errors[name].add(window, hectares * window.view(layer, block))
            if bins is not None:
                mapped = hectares * window.view(layers.summed["mapped"], block)
                distributions.add_heights(np.bincount(window.view(bins, block).ravel(), mapped.ravel()))
            # A zone that lies in one block is finished here, so that only a few numbers are kept of it.
            if block_counts[zone] == 1:
                finish(zone, distributions)
            else:
                unfinished_here[zone] = distributions
        columns = dict(zip(layers.summed, np.transpose(sums), strict=True))
        return zones, {"area": np.array(zone_areas), **columns}, unfinished_here

    unfinished: dict[int, _ZoneDistributions] = {}
    blocks_left = block_counts.copy()
    for zones, columns, unfinished_here in run_blocks(work, blocks, label="Adding up zones"):
        for name, column in columns.items():
            totals[name][zones] += column
        for zone, distributions in unfinished_here.items():
            if zone in unfinished:
                distributions.merge(unfinished.pop(zone))
            blocks_left[zone] -= 1
            if blocks_left[zone]:
                unfinished[zone] = distributions
            else:
                finish(zone, distributions)
    _release_freed_memory()
    return ZonalSums(totals, variances, tops)


class _ZoneDistributions:
    """What is gathered of one zone beyond plain sums: where its errors lie, and how its heights are distributed."""

    def __init__(
        self, window: PixelWindow, correlations: Mapping[str, Correlation], pixel_size_m: tuple[float, float]
    ) -> None:
        self.errors = {name: CorrelatedSum(window, model, pixel_size_m) for name, model in correlations.items()}
        self.histogram = np.zeros(1)

    def add_heights(self, histogram: np.ndarray) -> None:
        """Add a histogram. Each ends at its tallest bin, since thousands of zones may be unfinished at once."""
        shorter, longer = sorted([self.histogram, histogram], key=len)
        longer[: len(shorter)] += shorter
        self.histogram = longer

    def merge(self, other: _ZoneDistributions) -> None:
        self.add_heights(other.histogram)
        for name, errors in self.errors.items():
            errors.merge(other.errors[name])


class CorrelatedSum:
    """Gathers w, each pixel's standard error times its area, and gives the double sum of w w rho.

    A zone is binned into at most 32 x 32 cells. Up to 32 pixels across, the result is exact. Beyond that, pairs in
    two cells take those cells' mean correlation, and pairs in one cell an upper bound that is exact for even w.
    """

    def __init__(self, window: PixelWindow, correlation: Correlation, pixel_size_m: tuple[float, float]) -> None:
        self._window = window
        self._correlation = correlation
        self._pixel_size_m = pixel_size_m
        doublings = math.ceil(math.log2(max(window.shape) / _CELLS))
        self._cell = 1 << max(doublings, 0)
        self._sums = np.zeros((2, math.ceil(window.height / self._cell), math.ceil(window.width / self._cell)))

    def add(self, window: PixelWindow, errors: np.ndarray) -> None:
        """Add the pixels of one window of the zone."""
        row, row_offset = divmod(window.row - self._window.row, self._cell)
        col, col_offset = divmod(window.col - self._window.col, self._cell)
        binned = np.stack([errors, errors * errors])
        if self._cell > 1:
            down = _bins(row_offset, window.height, self._cell)
            binned = down.T @ binned @ _bins(col_offset, window.width, self._cell)
        self._sums[:, row : row + binned.shape[1], col : col + binned.shape[2]] += binned

    def merge(self, other: CorrelatedSum) -> None:
        """Add what another sum has gathered of the same zone."""
        self._sums += other._sums

    def variance(self) -> float:
        """Return the variance of the sum of the errors."""
        sums, squares = self._sums
        spectrum, within_cell, adjacent = _kernel(self._correlation, self._pixel_size_m, self._cell)
        transformed = np.fft.rfft2(sums, (2 * _CELLS, 2 * _CELLS))
        between = ((transformed.real**2 + transformed.imag**2) * spectrum).sum()
        within = np.minimum(squares * within_cell, squares + (sums**2 - squares) * adjacent).sum()
        return max(float(between + within), 0.0)


def _bins(offset: int, length: int, cell: int) -> np.ndarray:
    """Return the matrix that adds up a run of pixels by the cell that each lies in."""
    cells = np.arange(offset, offset + length) // cell
    return (cells[:, None] == np.arange(cells[-1] + 1)).astype(np.float32)


@cache
def _kernel(correlation: Correlation, pixel_size_m: tuple[float, float], cell: int) -> tuple[np.ndarray, float, float]:
    """Return what a variance needs for cells of this many pixels a side.

    That is the spectrum of the mean correlation between two different cells, the sum of a pixel's correlations within
    its own cell, and the correlation of adjacent pixels.
    """

    def at(down: np.ndarray, across: np.ndarray) -> np.ndarray:
        return correlation(np.hypot(down[:, None] * pixel_size_m[1], across * pixel_size_m[0]))

    steps = min(cell, _LAG_SAMPLES)
    shifts = np.arange(1 - steps, steps)
    likelihood = (steps - np.abs(shifts)) / steps**2
    cell_lags = np.fft.fftfreq(2 * _CELLS, 1 / (2 * _CELLS))
    lags = ((cell_lags[:, None] + shifts / steps) * cell).ravel()
    sampled = at(lags, lags).reshape(2 * _CELLS, len(shifts), 2 * _CELLS, -1)
    between = np.einsum("aibj,i,j->ab", sampled, likelihood, likelihood)
    between[0, 0] = 0
    spectrum = np.fft.rfft2(between).real / between.size
    spectrum[:, 1:-1] *= 2  # the half of the spectrum that a real transform leaves out

    inner = np.arange(min(cell, _MAX_LAGS))
    pairs = (1 - inner / cell) * np.where(inner, 2, 1)
    within_cell = float(pairs @ at(inner, inner) @ pairs)
    adjacent = float(correlation(np.array(min(pixel_size_m))))
    return spectrum, within_cell, adjacent


def _release_freed_memory() -> None:
    """Give back the 60 MB or so that glibc keeps for each thread, which the tables built next could not reuse."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)


def _top_height_m(histogram: np.ndarray) -> float:
    """Return the top height as the lower edge of its bin, so that bare ground reads 0."""
    below = np.cumsum(histogram)
    return float(np.searchsorted(below, (1 - _TOP_FRACTION) * below[-1])) * _HEIGHT_STEP_M if below[-1] else np.nan
