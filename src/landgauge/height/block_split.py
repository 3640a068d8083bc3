"""The split of the ground into training and validation blocks, and where it lies on any other grid."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.height.pairs import lonlat_box
from landgauge.models.spec import BlockSplit, TrainingFootprint
from landgauge.raster.earth_blocks import block_ids, ground_positions
from landgauge.raster.grid import Grid

_BLOCK_PIXELS, _MIN_BLOCK_PIXELS = 128, 16
_MIN_BLOCKS, _MAX_BLOCKS = 30, 4000
_ONE_IN = 7


def split_blocks(
    positions: np.ndarray,
    heights: np.ndarray,
    pixel_size_m: float,
    grids: list[Grid],
    name: object,
    avoided: np.ndarray | None = None,
) -> BlockSplit:
    """Hold out one block in seven, spread evenly from the lowest vegetation to the tallest. No seed enters it.

    Blocks that hold an `avoided` pixel are held out only if all do.
    """
    block_m = _block_size_m(positions, pixel_size_m)
    ids, owners, sizes = np.unique(block_ids(positions, block_m), return_inverse=True, return_counts=True)
    if len(ids) < 2:
        raise LandgaugeError(f"{name} has too little valid ground to both train and validate on. Give more heights.")
    by_height = np.argsort(np.bincount(owners, heights) / sizes, kind="stable")
    eligible = by_height[sizes[by_height] >= np.median(sizes) / 2]  # a sliver is all edge, and tests nothing
    count = max(round(len(eligible) / _ONE_IN), 1)
    if avoided is not None and len(unseen := eligible[np.bincount(owners, avoided)[eligible] == 0]):
        eligible, count = unseen, min(count, len(unseen))
    held_out = ids[eligible[((np.arange(count) + 0.5) * len(eligible) / count).astype(int)]]
    return _split(block_m, np.setdiff1d(ids, held_out), held_out, grids, [None] * len(grids))


def split_as_published(
    positions: np.ndarray,
    in_training: np.ndarray,
    pixel_size_m: float,
    grids: list[Grid],
    held_out: Sequence[bool],
    name: object,
) -> BlockSplit:
    """Each grid is wholly on one side. A block may be on both, so the footprints tell the sides apart."""
    if in_training.all() or not in_training.any():
        raise LandgaugeError(f"{name} has no valid pixel in its training or its validation tiles. Download it again.")
    ids = block_ids(positions, block_m := _block_size_m(positions, pixel_size_m))
    return _split(block_m, ids[in_training], ids[~in_training], grids, held_out)


def _block_size_m(positions: np.ndarray, pixel_size_m: float) -> float:
    block_m = _BLOCK_PIXELS * pixel_size_m
    while len(np.unique(block_ids(positions, block_m))) > _MAX_BLOCKS:
        block_m *= 2
    while block_m > _MIN_BLOCK_PIXELS * pixel_size_m and len(np.unique(block_ids(positions, block_m))) < _MIN_BLOCKS:
        block_m /= 2
    return block_m


def _split(
    block_m: float, training: np.ndarray, validation: np.ndarray, grids: list[Grid], held_out: Sequence[bool | None]
) -> BlockSplit:
    crss = list(dict.fromkeys(grid.crs for grid in grids if grid.crs))
    return BlockSplit(
        block_m=block_m,
        training=tuple(np.unique(training).tolist()),
        validation=tuple(np.unique(validation).tolist()),
        crss=tuple(crs.to_wkt() for crs in crss),
        footprints=tuple(
            TrainingFootprint(crs=crss.index(grid.crs), transform=grid.transform[:6], shape=grid.shape, held_out=side)
            for grid, side in zip(grids, held_out, strict=True)
        ),
    )


class SeenPixels:
    """Which pixels of any grid a model was trained or validated on."""

    def __init__(self, split: BlockSplit) -> None:
        self._split = split

    def masks(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        covered = np.zeros((2, *grid.shape), bool)
        for position in self._index.query(lonlat_box(grid)):
            if shared := grid.overlap(self._footprints[position]):
                held_out = self._split.footprints[position].held_out
                shared.view(covered, grid.window)[slice(None) if held_out is None else int(held_out)] = True
        if not covered.any():
            return covered[0], covered[1]
        ids = block_ids(ground_positions(grid), self._split.block_m)
        return covered[0] & np.isin(ids, self._split.training), covered[1] & np.isin(ids, self._split.validation)

    @cached_property
    def _footprints(self) -> list[Grid]:
        crss = [CRS.from_wkt(text) for text in self._split.crss]
        return [Grid(crss[part.crs], Affine(*part.transform), *part.shape) for part in self._split.footprints]

    @cached_property
    def _index(self) -> shapely.STRtree:
        return shapely.STRtree([lonlat_box(grid) for grid in self._footprints])
