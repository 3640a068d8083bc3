"""Pairs of imagery and measured heights, matched by their overlap. `train`, `evaluate` and `pairs` start here."""

import datetime as dt
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.height.compatibility import require_compatible
from landgauge.height.point_labels import PointLabels, point_labels_on
from landgauge.inputs import find_points, find_rasters
from landgauge.measurements.coordinates import Extent
from landgauge.measurements.height_points import read_height_points
from landgauge.measurements.rasters import HeightRaster, TargetRaster, parse_target
from landgauge.models.spec import BANDS, HeightKind, HeightModelSpec
from landgauge.options.declaration import flag, parameters
from landgauge.options.groups import PairOptions, PointOptions, SomeTargets
from landgauge.physics.variables import STRUCTURE_NAMES
from landgauge.raster.grid import LONLAT, Grid, transform_points
from landgauge.raster.single_band import notes_of_tiles
from landgauge.sensors.checks import require_valid_scaling
from landgauge.sensors.composite import Imagery, combine_scenes, require_one_unit, scenes_of, select_scenes
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.scene import Scene

if TYPE_CHECKING:
    from landgauge.height.open_canopy import PublishedTile

_MIN_OVERLAP_PIXELS = 2  # each way; tiles that merely touch stay apart


@dataclass(frozen=True)
class Pair:
    """One image or composite, with labels that overlap it."""

    imagery: Imagery
    heights: HeightRaster | TargetRaster | PointLabels
    tile: PublishedTile | None = None

    @property
    def extent(self) -> Grid:
        """The area in which the labels count."""
        return self.tile.grid if self.tile else self.heights.grid

    @property
    def kind(self) -> HeightKind:
        """How the heights were measured."""
        return self.heights.kind if isinstance(self.heights, PointLabels) else HeightKind()

    @property
    def held_out(self) -> bool:
        """Whether a published data set keeps this pair for validation or testing."""
        return self.tile is not None and self.tile.split != "train"

    @property
    def measured(self) -> tuple[str, ...]:
        """The variables that it has labels for. All are valid where the first is."""
        return (self.heights.name,) if isinstance(self.heights, TargetRaster) else STRUCTURE_NAMES


def open_pairs(
    options: PairOptions, splits: Sequence[str], target: SomeTargets | None = None
) -> tuple[list[Pair], list[str]]:
    """Open and pair the imagery and labels that the options name, and return the pairs with notes on the rest.

    `splits` are those to take from Open-Canopy. A `target` is a variable that takes the place of heights.
    """
    overrides = Overrides.parse(options)
    if options.open_canopy:
        from landgauge.height.open_canopy import open_tiles

        tiles, notes = open_tiles(parsing.path(options.open_canopy), splits, overrides)
        return [Pair(tile.scene, tile.heights, tile) for tile in tiles], notes

    period = parsing.period(options.dates)
    height_date = _height_date(options)
    points = find_points(options.height or ())
    rasters = [] if points else _open_rasters(options, target, height_date)
    scenes = select_scenes(open_scenes(options.image or (), overrides), period)
    require_one_unit(scenes)
    images = [combine_scenes(group, period, options.cloud_buffer) for group in _overlapping_groups(scenes)]

    if points:
        pairs, notes = pair_with_points(images, points, options)
    else:
        pairs = pair_with_rasters(images, rasters, options.max_years)
        paired = {id(pair.heights) for pair in pairs}
        notes = notes_of_tiles(raster for raster in rasters if id(raster) in paired)
    for imagery in _distinct_imagery(pairs):
        imagery.require(BANDS, "a height model")
        require_valid_scaling(imagery, BANDS)
        for scene in scenes_of(imagery):
            notes += scene.notes

    undated = [scene for scene in scenes if not scene.date]
    if height_date and undated:
        notes.append(f"{undated[0]} has no date to check --height-date against. Pass --date.")
    notes += _notes_on_unpaired(pairs, scenes, rasters)
    return pairs, list(dict.fromkeys(notes))


def require_pairs_fit(pairs: Sequence[Pair], description: HeightModelSpec, model: object) -> None:
    """Raise unless the model can be given the imagery of every pair."""
    for imagery in _distinct_imagery(pairs):
        require_compatible(imagery, description, model)


def files_of(pairs: Sequence[Pair]) -> Iterator[Path]:
    """Yield the files that the pairs read. They are listed only on demand, since a mosaic has thousands."""
    sources = {id(source): source for pair in pairs for source in (pair.imagery, pair.heights)}
    for source in sources.values():
        yield from source.paths


def pair_with_points(
    images: Sequence[Imagery], sources: Sequence[str], options: PairOptions
) -> tuple[list[Pair], list[str]]:
    """Pair each image with the scattered heights that lie on it, and return the pairs with notes on the points."""
    boxes = defaultdict(list)
    for image in images:
        boxes[image.grid.crs].append(shapely.box(*image.grid.bounds))
    extent = Extent({crs: tuple(shapely.total_bounds(each)) for crs, each in boxes.items()}, "points", "the imagery")
    point_sets = read_height_points(sources, extent, options)
    labels, notes = point_labels_on(images, point_sets, _height_date(options), options.max_years)
    return [Pair(images[position], labels[position]) for position in sorted(labels)], notes


def pair_with_rasters(
    images: Sequence[Imagery], rasters: Sequence[HeightRaster | TargetRaster], max_years: float
) -> list[Pair]:
    """Pair each image with every raster of labels that it overlaps."""
    pairs = []
    for first, second in _candidates([image.grid for image in images], [raster.grid for raster in rasters]):
        image = images[first]
        raster = rasters[second]
        if image.grid.overlap(raster.grid):
            for scene in scenes_of(image):
                _require_close_dates(scene, raster, max_years)
            pairs.append(Pair(image, raster))
    if not pairs:
        raise LandgaugeError(
            f"No image overlaps any heights: {images[0]} covers {images[0].grid.describe()}, and {rasters[0]} covers "
            f"{rasters[0].grid.describe()}. Give rasters of the same ground, and check the CRS of each."
        )
    return pairs


def _height_date(options: PairOptions) -> dt.date | None:
    return None if options.height_date is None else parsing.date(options.height_date, "--height-date")


def _open_rasters(
    options: PairOptions, target: SomeTargets | None, height_date: dt.date | None
) -> Sequence[HeightRaster | TargetRaster]:
    for parameter in parameters(PointOptions):
        if getattr(options, parameter.name) is not None:
            raise LandgaugeError(
                f"{flag(parameter.name)} is for points, and has no meaning with rasters. Leave it out."
            )
    if target:
        name, paths = parse_target(target)
        return [TargetRaster(path, name) for path in find_rasters(paths)]
    return [HeightRaster(path, options.height_unit, height_date) for path in find_rasters(options.height or ())]


def _distinct_imagery(pairs: Sequence[Pair]) -> list[Imagery]:
    return list({id(pair.imagery): pair.imagery for pair in pairs}.values())


def _notes_on_unpaired(
    pairs: Sequence[Pair], scenes: Sequence[Scene], rasters: Sequence[HeightRaster | TargetRaster]
) -> Iterator[str]:
    used = {id(scene) for pair in pairs for scene in scenes_of(pair.imagery)}
    used |= {id(pair.heights) for pair in pairs}
    for kind, other, offered in (("images", "heights", scenes), ("height rasters", "image", rasters)):
        unused = [item for item in offered if id(item) not in used]
        if unused:
            yield f"{len(unused)} of {len(offered)} {kind} overlap no {other} and were not used, such as {unused[0]}."


def _require_close_dates(scene: Scene, heights: HeightRaster | TargetRaster, max_years: float) -> None:
    if scene.date and heights.date and scene.grid.overlap(heights.grid):
        years = abs(scene.date - heights.date) / dt.timedelta(days=365.25)
        if years > max_years:
            raise LandgaugeError(
                f"{heights} ({heights.date}) is {years:.1f} years from {scene} ({scene.date}), and trees grow and are "
                f"felled in that time. Use closer dates, or accept the gap with --max-years {int(years) + 1}."
            )


def _overlapping_groups(scenes: Sequence[Scene]) -> list[list[Scene]]:
    """Group the scenes that overlap, by union-find, so that they are composited as `map` would composite them."""
    grids = [scene.grid for scene in scenes]
    parents = list(range(len(scenes)))

    def root(position: int) -> int:
        while parents[position] != position:
            parents[position] = parents[parents[position]]
            position = parents[position]
        return position

    for first, second in _candidates(grids, grids):
        if root(first) != root(second):
            overlap = grids[first].overlap(grids[second])
            if overlap and min(overlap.shape) > _MIN_OVERLAP_PIXELS:
                parents[root(second)] = root(first)
    groups = defaultdict(list)
    for position, scene in enumerate(scenes):
        groups[root(position)].append(scene)
    return list(groups.values())


def _candidates(first: Sequence[Grid], second: Sequence[Grid]) -> Iterator[tuple[int, int]]:
    """Yield the positions of grids that may overlap, without comparing every one with every other."""
    found = shapely.STRtree([lonlat_box(grid) for grid in second]).query([lonlat_box(grid) for grid in first])
    yield from sorted(zip(*found.tolist(), strict=True))


def lonlat_box(grid: Grid) -> shapely.Polygon:
    """Return a box in degrees that holds the grid. Across the antimeridian it circles the globe, which is slower."""
    lons, lats = transform_points(grid.crs, LONLAT, *grid.outline())
    if not np.isfinite(np.stack([lons, lats])).all():
        return shapely.box(-180, -90, 180, 90)
    if np.ptp(lons) > 180 or lons.max() > 180:
        return shapely.box(-180, lats.min(), 180, lats.max())
    return shapely.box(lons.min(), lats.min(), lons.max(), lats.max())
