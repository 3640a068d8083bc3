"""Area-weighted sums of any layers over any zones, in one pass over the map."""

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
from landgauge.vector.coverage import cover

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


class _Open:
    """A zone that the pass has begun and not finished."""

    def __init__(
        self, window: Window, correlations: Mapping[str, Correlation], pixel_size_m: tuple[float, float]
    ) -> None:
        self.errors = {name: CorrelatedSum(window, model, pixel_size_m) for name, model in correlations.items()}
        self.histogram = np.zeros(_HEIGHT_BINS)


def zonal_sums(
    outlines: np.ndarray, grid: Grid, read: Callable[[Window], Layers], correlations: Mapping[str, Correlation]
) -> ZonalSums:
    """`outlines` are in the grid's pixels. Blocks that no zone touches are not read."""
    parts, owners = shapely.get_parts(outlines, return_index=True)
    blocks = grid.window.split(*BLOCK)
    boxes = [shapely.box(*block.bounds) for block in blocks]
    members: dict[int, list[int]] = defaultdict(list)
    for block, part in shapely.STRtree(parts).query(boxes).T.tolist():
        members[block].append(part)
    last_block = {owner: block for block in sorted(members) for owner in owners[members[block]].tolist()}
    corners = np.floor(np.nan_to_num(shapely.bounds(outlines))).clip(-1, (grid.width, grid.height) * 2).astype(int)
    open_zones: dict[int, _Open] = {}

    def state(zone: int) -> _Open:
        if zone in open_zones:
            return open_zones[zone]
        left, top, right, bottom = corners[zone].tolist()
        window = Window(top, left, bottom - top + 1, right - left + 1)
        return open_zones.setdefault(zone, _Open(window, correlations, grid.pixel_size_m))

    def work(position: int) -> tuple[int, list[str], list[tuple]]:
        block, chosen = blocks[position], np.sort(members[position])
        zones, slots = np.unique(owners[chosen], return_inverse=True)
        shapes = shapely.multipolygons(parts[chosen], indices=slots)
        layers, areas = read(block), pixel_areas_ha(grid[block])
        stack = np.stack(list(layers.summed.values()))
        heights = layers.heights
        bins = (
            None if heights is None else np.minimum(heights / _HEIGHT_STEP_M, _HEIGHT_BINS - 1).clip(0).astype(np.intp)
        )
        pieces = []
        for slot, window, shares in cover(shapes, block):
            zone, hectares = int(zones[slot]), shares * window.view(areas, block)
            # Rows add up in float32 and the rest in float64, which keeps seven digits at any size.
            sums = np.vecdot(window.view(stack, block), hectares).sum(axis=1, dtype=np.float64)
            binned = {
                name: state(zone).errors[name].bin(window, hectares * window.view(layer, block))
                for name, layer in layers.errors.items()
            }
            histogram = None
            if bins is not None:
                mapped = hectares * window.view(layers.summed["mapped"], block)
                histogram = np.bincount(window.view(bins, block).ravel(), mapped.ravel(), _HEIGHT_BINS)
            pieces.append((zone, hectares.sum(dtype=np.float64), sums, binned, histogram))
        return position, list(layers.summed), pieces

    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(outlines)))
    variances = {name: np.zeros(len(outlines)) for name in correlations}
    tops = np.full(len(outlines), np.nan)
    for position, names, pieces in run_blocks(work, sorted(members), label="Adding up zones"):
        for zone, _, _, binned, histogram in pieces:
            for name, part in binned.items():
                state(zone).errors[name].add(*part)
            if histogram is not None:
                state(zone).histogram += histogram
        if pieces:
            zones, areas, sums, _, _ = zip(*pieces, strict=True)
            for name, column in zip(["area", *names], [areas, *np.transpose(sums)], strict=True):
                totals[name][list(zones)] += column
        for zone in set(owners[members[position]].tolist()):
            if last_block[zone] == position and (done := open_zones.pop(zone, None)):
                tops[zone] = _top(done.histogram)
                for name, errors in done.errors.items():
                    variances[name][zone] = errors.variance()
    return ZonalSums(totals, variances, tops)


def _top(histogram: np.ndarray) -> float:
    """The lower edge of the bin, so that bare ground reads 0."""
    below = np.cumsum(histogram)
    return float(np.searchsorted(below, (1 - TOP_SHARE) * below[-1])) * _HEIGHT_STEP_M if below[-1] else np.nan
