"""Scattered heights as labels: each is laid on the pixels of its footprint, and the ground between has none."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from affine import Affine

from landgauge.carbon.biomass import Biomass
from landgauge.errors import LandgaugeError
from landgauge.measurements.height_points import HeightPoints
from landgauge.models.spec import BlockSplit, HeightKind
from landgauge.raster.earth_blocks import block_ids, ground_positions, positions_of
from landgauge.raster.grid import Grid, Window
from landgauge.sensors.composite import Imagery, scenes_of
from landgauge.sensors.dates import find_date
from landgauge.vector.features import reproject

_YEAR = np.timedelta64(dt.timedelta(days=365.25))


@dataclass(frozen=True)
class PointLabels:
    """Stands where a `HeightRaster` would in a pair."""

    name: str
    paths: list[Path]
    kind: HeightKind
    imagery_grid: Grid
    shapes: np.ndarray
    """In metres across and down from the imagery's corner."""
    radii_m: np.ndarray
    heights_m: np.ndarray
    split: BlockSplit | None = None
    """With one, a footprint labels only the side that its centre is on, so no measurement is on both."""

    def __str__(self) -> str:
        return self.name

    @cached_property
    def grid(self) -> Grid:
        """The part of the imagery that holds them."""
        corners = np.array([self._boxes[:, :2].min(axis=0), self._boxes[:, 2:].max(axis=0)])
        (left, top), (right, bottom) = np.floor(corners / self.imagery_grid.pixel_size_m).astype(int).tolist()
        window = Window(top, left, bottom - top + 1, right - left + 1).intersection(self.imagery_grid.window)
        return self.imagery_grid[window or self.imagery_grid.window]

    def read_onto(self, grid: Grid, biomass: Biomass) -> dict[str, np.ndarray]:
        """`grid` is the imagery's, cut or rescaled. Where footprints overlap, a pixel has their mean."""
        owners, pixels = self._covered(grid)
        if self.split:
            sides = (
                np.isin(block_ids(positions, self.split.block_m), self.split.validation)
                for positions in (self._positions[:, owners], ground_positions(grid).reshape(2, -1)[:, pixels])
            )
            agree = np.equal(*sides)
            owners, pixels = owners[agree], pixels[agree]
        counts, heights = np.bincount(pixels, minlength=grid.window.area), self.heights_m[owners]
        height, *candidates = (
            (np.bincount(pixels, values, len(counts)) / np.where(counts, counts, np.nan))
            .reshape(grid.shape)
            .astype("f4")
            for values in (heights, *biomass.candidates(heights))
        )
        agb = biomass.choose(candidates, grid)
        return {"height": height, "agb": agb, "carbon": agb * biomass.carbon_fraction}

    def verify(self) -> None:
        """They were checked as they were read."""

    def _covered(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Footprints, each beside a flat pixel: those whose centres it holds, and the one that holds its own."""
        to_metres = Affine.scale(*self.imagery_grid.pixel_size_m) @ ~self.imagery_grid.transform @ grid.transform
        origin, step = np.array([to_metres.c, to_metres.f]), np.array([to_metres.a, to_metres.e])
        near = self._index.query(shapely.box(*origin, *(origin + step * grid.shape[::-1])))
        first, last = (
            np.floor((self._boxes[near, part] - origin) / step).astype(int).clip(0, [grid.width - 1, grid.height - 1])
            for part in (slice(2), slice(2, 4))
        )
        sizes = last - first + 1
        areas = sizes.prod(axis=1)
        box = np.repeat(np.arange(len(near)), areas)
        down, across = np.divmod(np.arange(len(box)) - (areas.cumsum() - areas)[box], sizes[box, 0])
        owners, places = near[box], first[box] + np.column_stack([across, down])
        centres = origin + step * (places + 0.5)
        inside = np.hypot(*(centres - self._centres[owners]).T) <= self.radii_m[owners]
        inside |= (places == np.floor((self._centres[owners] - origin) / step)).all(axis=1)
        is_area = shapely.get_dimensions(self.shapes[near])[box] == 2
        inside[is_area] |= shapely.contains_xy(self.shapes[owners[is_area]], centres[is_area])
        return owners[inside], places[inside] @ [1, grid.width]

    @cached_property
    def _centres(self) -> np.ndarray:
        return shapely.get_coordinates(shapely.point_on_surface(self.shapes))

    @cached_property
    def _positions(self) -> np.ndarray:
        return positions_of(np.array(self.imagery_grid.lonlat(*(self._centres / self.imagery_grid.pixel_size_m).T)))

    @cached_property
    def _boxes(self) -> np.ndarray:
        return shapely.bounds(self.shapes) + np.outer(self.radii_m, [-1, -1, 1, 1])

    @cached_property
    def _index(self) -> shapely.STRtree:
        return shapely.STRtree(shapely.box(*self._boxes.T))


def point_labels_on(
    stacks: Sequence[Imagery], sets: Sequence[HeightPoints], date: dt.date | None, max_years: float
) -> tuple[dict[int, PointLabels], list[str]]:
    """For the position of each imagery that has any, those centred on it and near it in time; and notes."""
    kind, name, paths = _kind_of(sets), sets[0].source, [path for each in sets for path in each.paths]
    radii, heights = np.concatenate([each.radii_m for each in sets]), np.concatenate([each.heights_m for each in sets])
    days = np.concatenate(
        [
            np.where(np.isnat(each.days), np.datetime64(date or find_date(each.paths[0].name, {}), "D"), each.days)
            for each in sets
        ]
    )
    found, gaps = {}, []
    for crs in dict.fromkeys(stack.grid.crs for stack in stacks):
        shapes = np.concatenate([reproject(each.shapes, each.crs, crs) for each in sets])
        index = shapely.STRtree(shapely.centroid(shapes))
        for position, stack in [(at, stack) for at, stack in enumerate(stacks) if stack.grid.crs == crs]:
            inside = np.sort(
                index.query(shapely.Polygon(stack.grid.coordinates(*_corners(stack.grid)).T), "intersects")
            )
            taken = np.array([scene.date for scene in scenes_of(stack)], "M8[D]")
            years = np.nan_to_num(abs(days[inside, None] - taken) / _YEAR).max(axis=1)
            gaps += years[years > max_years].tolist()
            if len(kept := inside[years <= max_years]):
                local = _in_metres(shapes[kept], stack.grid)
                found[position] = PointLabels(name, paths, kind, stack.grid, local, radii[kept], heights[kept])
    if gaps and not found:
        raise LandgaugeError(
            f"{name} is {min(gaps):.1f} years or more from {stacks[0]}, and trees grow and are felled in that time. "
            f"Use closer dates, or accept the gap with --max-years {int(max(gaps)) + 1}."
        )
    if not found:
        raise LandgaugeError(f"No height in {name} lies on {stacks[0]} or any other image. Check the CRS of each.")
    late = f"{len(gaps):,} heights are more than {max_years:g} years from their image and were not used."
    return found, [note for each in sets for note in each.notes] + [late] * bool(gaps)


def _corners(grid: Grid) -> tuple[list[int], list[int]]:
    return [0, grid.width, grid.width, 0], [0, 0, grid.height, grid.height]


def _in_metres(shapes: np.ndarray, grid: Grid) -> np.ndarray:
    return shapely.transform(shapes, lambda xy: grid.pixels_of(xy[:, 0], xy[:, 1], grid.crs).T * grid.pixel_size_m)


def _kind_of(sets: Sequence[HeightPoints]) -> HeightKind:
    for other in sets:
        if other.measure != sets[0].measure:
            raise LandgaugeError(
                f"{sets[0].source} holds {sets[0].measure} and {other.source} holds {other.measure}, which are "
                "different kinds of height. Train on one, then adapt to the other with --from."
            )
    radii = np.concatenate([each.radii_m for each in sets])
    has_polygons = any((shapely.get_dimensions(each.shapes) == 2).any() for each in sets)
    source = "polygons" if has_polygons else sets[0].origin
    return HeightKind(source=source, measure=sets[0].measure, radius_m=round(float(np.median(radii)), 2))
