"""Leakage between a model and a task: the cells and dates that a model has seen, and where they meet held-out samples.

A model's file stores the rows of `SeenCells` for each stage, `pretraining` and `training`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from landgauge.archive.archive import Archive
from landgauge.archive.catalog import EPOCH, column
from landgauge.archive.cells import Cell, CellGrid
from landgauge.errors import LandgaugeError
from landgauge.raster.earth_blocks import pixel_lonlats
from landgauge.raster.grid import Grid
from landgauge.tasks.task import Sample, Task

_NEVER = -1
_LONGITUDE_SHIFTS = (-360, 0, 360)  # a footprint may reach across the antimeridian


@dataclass(frozen=True)
class SeenCells:
    """Cells of any grid, each with a day on which it was seen."""

    rows: np.ndarray
    """(patch, 6): the cell's EPSG code, column and row; its size; its pixel's side in millimetres; the day."""

    @classmethod
    def of(cls, grid: CellGrid, cells: np.ndarray, days: np.ndarray) -> SeenCells:
        """List cells of one grid, given as rows of EPSG code, column and row."""
        sizes = np.tile([grid.size, round(grid.resolution * 1000)], (len(days), 1))
        return cls(np.column_stack([cells.reshape(-1, 3), sizes, days]).astype(np.int32))

    @classmethod
    def of_archive(cls, archive: Archive) -> SeenCells:
        """List every patch of an archive."""
        cells = np.column_stack([column(archive.catalog, name) for name in Cell._fields])
        return cls.of(archive.cells, cells, column(archive.catalog, "date"))

    @classmethod
    def of_samples(cls, task: Task, samples: Iterable[Sample]) -> SeenCells:
        """List samples, each with the day of its last frame. Those that are not cells of a grid are left out."""
        rows = [
            (*Cell.parse(sample.uid), (sample.dates[-1] - EPOCH).days)
            for sample in samples
            if sample.uid.count(":") == 2
        ]
        table = np.array(rows, np.int64).reshape(-1, 4)
        return cls.of(CellGrid(task.description.size, task.description.resolution), table[:, :3], table[:, 3])

    @property
    def days(self) -> np.ndarray:
        """The day of each row."""
        return self.rows[:, 5]

    def added_to(self, earlier: Mapping[str, np.ndarray], stage: str) -> dict[str, np.ndarray]:
        """Return the rows that a model has seen in each stage, with these added to one stage."""
        rows = np.concatenate([self.rows, earlier[stage]]) if stage in earlier else self.rows
        return {**earlier, stage: np.unique(rows, axis=0)}

    def latest_on(self, other: SeenCells) -> np.ndarray:
        """For each of the other's rows, return the last day on which any part of it was seen here, or else -1.

        The cells may be of different zones and sizes.
        """
        if not (len(self.rows) and len(other.rows)):
            return np.full(len(other.rows), _NEVER)
        own_shapes, own_shape_of_row = self._footprints()
        other_shapes, other_shape_of_row = other._footprints()
        last_days = np.full(len(own_shapes), _NEVER)
        np.maximum.at(last_days, own_shape_of_row, self.days)

        tree = shapely.STRtree(own_shapes)
        latest = np.full(len(other_shapes), _NEVER)
        for shift in _LONGITUDE_SHIFTS:
            shifted = shapely.transform(other_shapes, lambda xy, east=shift: xy + np.array([east, 0]))
            other_positions, own_positions = tree.query(shifted, "intersects")
            np.maximum.at(latest, other_positions, last_days[own_positions])
        return latest[other_shape_of_row]

    def intersects(self, other: SeenCells) -> np.ndarray:
        """Say which of the other's rows overlap any of these cells, on whatever day."""
        return self.latest_on(other) >= 0

    def covers(self, grid: Grid) -> np.ndarray:
        """Say which pixels of a grid lie on any of these cells."""
        lon, lat = pixel_lonlats(grid)
        covered = np.zeros(grid.shape, bool)
        for shift in _LONGITUDE_SHIFTS:
            near = self._index.query(shapely.box(lon.min() + shift, lat.min(), lon.max() + shift, lat.max()))
            covered |= shapely.intersects_xy(shapely.union_all(self._index.geometries[near]), lon + shift, lat)
        return covered

    @cached_property
    def _index(self) -> shapely.STRtree:
        return shapely.STRtree(self._footprints()[0])

    def _footprints(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the outline of each distinct cell in degrees, and the position among them of each row's."""
        cells, shape_of_row = np.unique(self.rows[:, :5], axis=0, return_inverse=True)
        shapes = np.empty(len(cells), object)
        for size, millimetres in np.unique(cells[:, 3:], axis=0).tolist():
            in_grid = (cells[:, 3:] == (size, millimetres)).all(axis=1)
            shapes[in_grid] = CellGrid(size, millimetres / 1000).footprints(*cells[in_grid, :3].T)
        return shapes, shape_of_row.ravel()


def without_held_out(archive: Archive, tasks: Iterable[Task]) -> Archive:
    """Return an archive without the patches that overlap the validation or test samples of any of the tasks."""
    for task in tasks:
        is_held_out = _held_out(task).intersects(SeenCells.of_archive(archive))
        archive = archive.with_catalog(archive.catalog.filter(~is_held_out))
    return archive


def require_excluded(seen: Mapping[str, np.ndarray], tasks: Iterable[Task], model: object) -> None:
    """Refuse a model that has seen, in any stage, the validation or test samples of one of the tasks."""
    for task in tasks:
        if any(SeenCells(rows).intersects(_held_out(task)).any() for rows in seen.values()):
            raise LandgaugeError(
                f"{model} has already seen ground that {task.path} holds out. Pretrain it with this --exclude too."
            )


def require_unseen_future(seen: Mapping[str, np.ndarray], task: Task, model: object) -> None:
    """Refuse a model that was pretrained on what a forecast task's held-out samples ask it to foresee."""
    if task.description.horizon != "long" or "pretraining" not in seen:
        return
    samples = _held_out(task)
    later = int((SeenCells(seen["pretraining"]).latest_on(samples) > samples.days).sum())
    if later:
        raise LandgaugeError(
            f"{model} was pretrained on later images of {later} held-out samples of the forecast task {task.path}, "
            f"so it has seen their future. Pretrain again with --exclude {task.path}."
        )


def overlap_fractions(seen: Mapping[str, np.ndarray], task: Task, split: str) -> dict[str, float | None]:
    """Return the fraction of a split's samples that each stage saw, or None where the samples' places are unknown."""
    samples = SeenCells.of_samples(task, task.samples(split))
    if not len(samples.rows):
        return dict.fromkeys(seen)
    return {stage: float(SeenCells(rows).intersects(samples).mean()) for stage, rows in seen.items()}


def _held_out(task: Task) -> SeenCells:
    samples = (sample for split in task.splits if split != "train" for sample in task.samples(split))
    return SeenCells.of_samples(task, samples)
