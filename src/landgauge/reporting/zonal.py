"""Area-weighted sums of any layers over any zones, in one pass over the map."""

import ctypes
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from landgauge.physics.correlation import Correlation
from landgauge.raster.grid import Grid, Window
from landgauge.raster.loop import run_blocks
from landgauge.reporting.variance import CorrelatedSum
from landgauge.vector.areas import pixel_areas_ha
from landgauge.vector.coverage import Rings

BLOCK = (512, 1024)
TOP_SHARE = 0.05
_HEIGHT_STEP_M, _HEIGHT_BINS = 0.25, 512


class Layers(NamedTuple):
    """One block's values for each hectare, 0 where unmapped. Blocks need not all have the same keys."""

    summed: Mapping[str, np.ndarray]
    errors: Mapping[str, np.ndarray]
    heights: np.ndarray | None = None


@dataclass(frozen=True)
class ZonalSums:
    """Arrays with one value for each zone."""

    sums: Mapping[str, np.ndarray]
    """`area`, and the sum of each layer times hectares."""
    variances: Mapping[str, np.ndarray]
    top_height_m: np.ndarray
    """The height that 5% of the mapped area exceeds."""


class _Spread:
    """What is gathered of one zone beyond plain sums: where its errors lie, and how its heights are distributed."""

    def __init__(
        self, window: Window, correlations: Mapping[str, Correlation], pixel_size_m: tuple[float, float]
    ) -> None:
        self.errors = {name: CorrelatedSum(window, model, pixel_size_m) for name, model in correlations.items()}
        self.histogram = np.zeros(1)

    def add_heights(self, histogram: np.ndarray) -> None:
        """Histograms end at their tallest bin, since thousands of zones may be unfinished at once."""
        shorter, longer = sorted([self.histogram, histogram], key=len)
        longer[: len(shorter)] += shorter
        self.histogram = longer

    def merge(self, other: _Spread) -> None:
        self.add_heights(other.histogram)
        for name, errors in self.errors.items():
            errors.merge(other.errors[name])


def zonal_sums(
    outlines: np.ndarray, grid: Grid, read: Callable[[Window], Layers], correlations: Mapping[str, Correlation]
) -> ZonalSums:
    """`outlines` are in the grid's pixels. Blocks that no zone touches are not read."""
    rings = Rings(outlines)
    blocks: list[Window] = []
    block_counts = np.zeros(len(outlines), int)
    for block in grid.window.split(*BLOCK):
        if len(reached := rings.reaching(block)):
            blocks.append(block)
            block_counts[reached] += 1
    corners = np.floor(np.nan_to_num(shapely.bounds(outlines))).clip(-1, (grid.width, grid.height) * 2).astype(int)
    pixel_size_m = grid.pixel_size_m
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(outlines)))
    variances = {name: np.zeros(len(outlines)) for name in correlations}
    tops = np.full(len(outlines), np.nan)

    def finish(zone: int, spread: _Spread) -> None:
        tops[zone] = _top(spread.histogram)
        for name, errors in spread.errors.items():
            variances[name][zone] = errors.variance()

    def work(block: Window) -> tuple[list[int], dict[str, np.ndarray], dict[int, _Spread]]:
        """Return the block's zones, their sums, and the spreads of those that go on in other blocks."""
        layers = read(block)
        areas = pixel_areas_ha(grid[block])
        stack = np.stack(list(layers.summed.values()))
        bins = None
        if layers.heights is not None:
            bins = np.minimum(layers.heights / _HEIGHT_STEP_M, _HEIGHT_BINS - 1).clip(0).astype(np.intp)
        zones, zone_areas, sums, spreads = [], [], [], {}
        for zone, window, fractions in rings.cover(block):
            hectares = fractions * window.view(areas, block)
            zones.append(zone)
            zone_areas.append(hectares.sum(dtype=np.float64))
            # Rows add up in float32 and the rest in float64, which keeps seven digits at any size.
            sums.append(np.vecdot(window.view(stack, block), hectares).sum(axis=1, dtype=np.float64))
            left, top, right, bottom = corners[zone].tolist()
            spread = _Spread(Window(top, left, bottom - top + 1, right - left + 1), correlations, pixel_size_m)
            for name, layer in layers.errors.items():
                spread.errors[name].add(window, hectares * window.view(layer, block))
            if bins is not None:
                mapped = hectares * window.view(layers.summed["mapped"], block)
                spread.add_heights(np.bincount(window.view(bins, block).ravel(), mapped.ravel()))
            # A zone that lies in one block is finished here, so that only a few numbers are kept of it.
            if block_counts[zone] == 1:
                finish(zone, spread)
            else:
                spreads[zone] = spread
        columns = dict(zip(layers.summed, np.transpose(sums), strict=True))
        return zones, {"area": np.array(zone_areas), **columns}, spreads

    unfinished: dict[int, _Spread] = {}
    blocks_left = block_counts.copy()
    for zones, columns, spreads in run_blocks(work, blocks, label="Adding up zones"):
        for name, column in columns.items():
            totals[name][zones] += column
        for zone, spread in spreads.items():
            if zone in unfinished:
                spread.merge(unfinished.pop(zone))
            blocks_left[zone] -= 1
            if blocks_left[zone]:
                unfinished[zone] = spread
            else:
                finish(zone, spread)
    _release_freed_memory()
    return ZonalSums(totals, variances, tops)


def _release_freed_memory() -> None:
    """glibc keeps what each thread has freed, some 60 MB, where the tables that are built next cannot reuse it."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _top(histogram: np.ndarray) -> float:
    """The lower edge of the bin, so that bare ground reads 0."""
    below = np.cumsum(histogram)
    return float(np.searchsorted(below, (1 - TOP_SHARE) * below[-1])) * _HEIGHT_STEP_M if below[-1] else np.nan
