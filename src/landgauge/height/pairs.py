"""Imagery and heights, paired by their overlap on the ground."""

import datetime as dt
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.height.point_labels import PointLabels, point_labels_on
from landgauge.measurements import height_points
from landgauge.measurements.coordinates import Extent
from landgauge.measurements.rasters import HeightRaster, TargetRaster
from landgauge.models.spec import HeightKind
from landgauge.physics.variables import STRUCTURE_NAMES
from landgauge.raster.grid import LONLAT, Grid, transform_points
from landgauge.sensors.composite import Imagery, combine_scenes, require_one_unit, scenes_of
from landgauge.sensors.scene import Scene

_MIN_SHARED = 2  # pixels each way; tiles that merely touch stay apart


@dataclass(frozen=True)
class PublishedTile:
    """The part of a pair that a published data set gives to one split."""

    grid: Grid
    split: str
    scored: Callable[[Grid], np.ndarray] | None = None


@dataclass(frozen=True)
class Pair:
    imagery: Imagery
    heights: HeightRaster | TargetRaster | PointLabels
    tile: PublishedTile | None = None

    @property
    def extent(self) -> Grid:
        """Labels count only on this ground."""
        return self.tile.grid if self.tile else self.heights.grid

    @property
    def kind(self) -> HeightKind:
        return self.heights.kind if isinstance(self.heights, PointLabels) else HeightKind()

    @property
    def held_out(self) -> bool:
        return self.tile is not None and self.tile.split != "train"

    @property
    def measured(self) -> tuple[str, ...]:
        """The variables that it has labels for. All are valid where the first is."""
        return (self.heights.name,) if isinstance(self.heights, TargetRaster) else STRUCTURE_NAMES


def composite_overlapping(
    scenes: Sequence[Scene], period: parsing.Period | None, cloud_buffer_m: float
) -> list[Imagery]:
    """Scenes that overlap each other are composited, as `map` would."""
    require_one_unit(scenes)
    return [combine_scenes(group, period, cloud_buffer_m) for group in _overlapping_groups(scenes)]


def pair_with_points(
    stacks: Sequence[Imagery], sources: Sequence[str], options: height_points.HeightOptions, max_years: float
) -> tuple[list[Pair], list[str]]:
    """The pairs, and notes on the points."""
    boxes = defaultdict(list)
    for stack in stacks:
        boxes[stack.grid.crs].append(shapely.box(*stack.grid.bounds))
    extent = Extent({crs: tuple(shapely.total_bounds(each)) for crs, each in boxes.items()}, "points", "the imagery")
    sets = height_points.read_height_points(sources, extent, options)
    found, notes = point_labels_on(stacks, sets, options.date, max_years)
    return [Pair(stacks[position], found[position]) for position in sorted(found)], notes


def pair_with_rasters(
    stacks: Sequence[Imagery], heights: Sequence[HeightRaster | TargetRaster], max_years: float
) -> list[Pair]:
    pairs = [
        Pair(stacks[first], heights[second])
        for first, second in _candidates([stack.grid for stack in stacks], [raster.grid for raster in heights])
        if stacks[first].grid.overlap(heights[second].grid)
    ]
    if not pairs:
        raise LandgaugeError(
            f"No image overlaps any heights: {stacks[0]} covers {stacks[0].grid.describe()}, and {heights[0]} covers "
            f"{heights[0].grid.describe()}. Give rasters of the same ground, and check the CRS of each."
        )
    for pair in pairs:
        assert not isinstance(pair.heights, PointLabels)
        for scene in scenes_of(pair.imagery):
            _require_close_dates(scene, pair.heights, max_years)
    return pairs


def _require_close_dates(scene: Scene, heights: HeightRaster | TargetRaster, max_years: float) -> None:
    if scene.date and heights.date and scene.grid.overlap(heights.grid):
        years = abs(scene.date - heights.date) / dt.timedelta(days=365.25)
        if years > max_years:
            raise LandgaugeError(
                f"{heights} ({heights.date}) is {years:.1f} years from {scene} ({scene.date}), and trees grow and are "
                f"felled in that time. Use closer dates, or accept the gap with --max-years {int(years) + 1}."
            )


def _overlapping_groups(scenes: Sequence[Scene]) -> list[list[Scene]]:
    grids = [scene.grid for scene in scenes]
    leaders = list(range(len(scenes)))

    def leader(position: int) -> int:
        while leaders[position] != position:
            leaders[position] = leaders[leaders[position]]
            position = leaders[position]
        return position

    for first, second in _candidates(grids, grids):
        if leader(first) != leader(second):
            shared = grids[first].overlap(grids[second])
            if shared and min(shared.shape) > _MIN_SHARED:
                leaders[leader(second)] = leader(first)
    groups = defaultdict(list)
    for position, scene in enumerate(scenes):
        groups[leader(position)].append(scene)
    return list(groups.values())


def _candidates(first: Sequence[Grid], second: Sequence[Grid]) -> Iterator[tuple[int, int]]:
    """Positions of grids that may overlap, found without comparing every one with every other."""
    found = shapely.STRtree([lonlat_box(grid) for grid in second]).query([lonlat_box(grid) for grid in first])
    yield from sorted(zip(*found.tolist(), strict=True))


def lonlat_box(grid: Grid) -> shapely.Polygon:
    """A box that holds the grid. One across the antimeridian circles the globe, which is merely slower."""
    lons, lats = transform_points(grid.crs, LONLAT, *grid.outline())
    if not np.isfinite(np.stack([lons, lats])).all():
        return shapely.box(-180, -90, 180, 90)
    wraps = np.ptp(lons) > 180 or lons.max() > 180
    return shapely.box(-180 if wraps else lons.min(), lats.min(), 180 if wraps else lons.max(), lats.max())
