"""Scattered heights as labels: each is laid on the pixels of its footprint, and the pixels between have none."""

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
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.sensors.composite import Imagery, scenes_of
from landgauge.sensors.dates import find_date
from landgauge.vector.features import reproject

_YEAR = np.timedelta64(dt.timedelta(days=365.25))


@dataclass(frozen=True)
class PointLabels:
    """The scattered heights on one image. In a pair they are read as a `HeightRaster` is."""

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
        pixels = np.floor(corners / self.imagery_grid.pixel_size_m).astype(int)
        left, top, right, bottom = pixels.ravel().tolist()
        window = PixelWindow(top, left, bottom - top + 1, right - left + 1).intersection(self.imagery_grid.window)
        return self.imagery_grid[window or self.imagery_grid.window]

    def read_onto(self, grid: Grid, biomass: Biomass) -> dict[str, np.ndarray]:
        """Return height, biomass and carbon on a grid, with their mean where footprints overlap.

        The grid is the imagery's, cut or rescaled.
        """
        owners, pixels = self._covered(grid)
        if self.split:
            pixel_positions = ground_positions(grid).reshape(2, -1)[:, pixels]
            centre_held_out = np.isin(block_ids(self._positions[:, owners], self.split.block_m), self.split.validation)
            pixel_held_out = np.isin(block_ids(pixel_positions, self.split.block_m), self.split.validation)
            same_side = centre_held_out == pixel_held_out
            owners = owners[same_side]
            pixels = pixels[same_side]
        counts = np.bincount(pixels, minlength=grid.window.area)
        divisors = np.where(counts, counts, np.nan)

        def mean_by_pixel(values: np.ndarray) -> np.ndarray:
            means = np.bincount(pixels, values, len(counts)) / divisors
            return means.reshape(grid.shape).astype(np.float32)

        heights = self.heights_m[owners]
        height = mean_by_pixel(heights)
        candidates = [mean_by_pixel(values) for values in biomass.candidates(heights)]
        agb = biomass.choose(candidates, grid)
        return {"height": height, "agb": agb, "carbon": agb * biomass.carbon_fraction}

    def verify(self) -> None:
        """Do nothing, since points are checked as they are read."""

    def _covered(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Return footprints, each beside a flat pixel: those whose centres it holds, and the one at its own centre."""
        to_metres = Affine.scale(*self.imagery_grid.pixel_size_m) @ ~self.imagery_grid.transform @ grid.transform
        origin = np.array([to_metres.c, to_metres.f])
        step = np.array([to_metres.a, to_metres.e])
        near = self._index.query(shapely.box(*origin, *(origin + step * grid.shape[::-1])))

        def pixels_at(metres: np.ndarray) -> np.ndarray:
            unclipped = np.floor((metres - origin) / step).astype(int)
            return unclipped.clip(0, [grid.width - 1, grid.height - 1])

        # Every pixel of every footprint's bounding box is a candidate.
        first = pixels_at(self._boxes[near, :2])
        sizes = pixels_at(self._boxes[near, 2:]) - first + 1
        areas = sizes.prod(axis=1)
        box = np.repeat(np.arange(len(near)), areas)
        box_starts = areas.cumsum() - areas
        down, across = np.divmod(np.arange(len(box)) - box_starts[box], sizes[box, 0])
        owners = near[box]
        places = first[box] + np.column_stack([across, down])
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
        cols, rows = (self._centres / self.imagery_grid.pixel_size_m).T
        return positions_of(np.array(self.imagery_grid.lonlat(cols, rows)))

    @cached_property
    def _boxes(self) -> np.ndarray:
        return shapely.bounds(self.shapes) + np.outer(self.radii_m, [-1, -1, 1, 1])

    @cached_property
    def _index(self) -> shapely.STRtree:
        return shapely.STRtree(shapely.box(*self._boxes.T))


def point_labels_on(
    images: Sequence[Imagery], sets: Sequence[HeightPoints], date: dt.date | None, max_years: float
) -> tuple[dict[int, PointLabels], list[str]]:
    """Give each image the heights that are centred on it and near it in time.

    The labels are returned by the position of their image, with notes. `date` is for points that have none.
    """
    kind = _kind_of(sets)
    name = sets[0].source
    paths = [path for each in sets for path in each.paths]
    radii = np.concatenate([each.radii_m for each in sets])
    heights = np.concatenate([each.heights_m for each in sets])
    days = np.concatenate([_days_of(each, date) for each in sets])

    labels = {}
    refused_gaps = []
    for crs in dict.fromkeys(image.grid.crs for image in images):
        shapes = np.concatenate([reproject(each.shapes, each.crs, crs) for each in sets])
        index = shapely.STRtree(shapely.centroid(shapes))
        for position, image in enumerate(images):
            if image.grid.crs != crs:
                continue
            inside = np.sort(index.query(_outline(image.grid), "intersects"))
            acquired = np.array([scene.date for scene in scenes_of(image)], "M8[D]")
            years = np.nan_to_num(abs(days[inside, None] - acquired) / _YEAR).max(axis=1)
            refused_gaps += years[years > max_years].tolist()
            kept = inside[years <= max_years]
            if len(kept):
                local = _in_metres(shapes[kept], image.grid)
                labels[position] = PointLabels(name, paths, kind, image.grid, local, radii[kept], heights[kept])

    if refused_gaps and not labels:
        raise LandgaugeError(
            f"{name} is {min(refused_gaps):.1f} years or more from {images[0]}, and trees grow and are felled in that "
            f"time. Use closer dates, or accept the gap with --max-years {int(max(refused_gaps)) + 1}."
        )
    if not labels:
        raise LandgaugeError(f"No height in {name} lies on {images[0]} or any other image. Check the CRS of each.")
    notes = [note for each in sets for note in each.notes]
    if refused_gaps:
        notes.append(
            f"{len(refused_gaps):,} heights are more than {max_years:g} years from their image and were not used."
        )
    return labels, notes


def _days_of(points: HeightPoints, date: dt.date | None) -> np.ndarray:
    """Return each point's own day, or else the given one, or else the one in the file's name."""
    fallback = np.datetime64(date or find_date(points.paths[0].name, {}), "D")
    return np.where(np.isnat(points.days), fallback, points.days)


def _outline(grid: Grid) -> shapely.Polygon:
    corners = grid.coordinates([0, grid.width, grid.width, 0], [0, 0, grid.height, grid.height])
    return shapely.Polygon(corners.T)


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
