"""The ground and dates that a model has seen, and where they meet a task's."""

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


@dataclass(frozen=True)
class SeenCells:
    rows: np.ndarray
    """(patch, 6): the cell's EPSG code, column and row; its size; its pixel's side in millimetres; the day."""

    @classmethod
    def of(cls, cells: CellGrid, places: np.ndarray, days: np.ndarray) -> SeenCells:
        sizes = np.tile([cells.size, round(cells.resolution * 1000)], (len(days), 1))
        return cls(np.column_stack([places.reshape(-1, 3), sizes, days]).astype(np.int32))

    @classmethod
    def of_archive(cls, archive: Archive) -> SeenCells:
        places = np.column_stack([column(archive.catalog, name) for name in Cell._fields])
        return cls.of(archive.cells, places, column(archive.catalog, "date"))

    @classmethod
    def of_samples(cls, task: Task, samples: Iterable[Sample]) -> SeenCells:
        """Each with the day of its last frame. Samples that are not cells of a grid are left out."""
        rows = [(*Cell.parse(s.uid), (s.dates[-1] - EPOCH).days) for s in samples if s.uid.count(":") == 2]
        table = np.array(rows, np.int64).reshape(-1, 4)
        return cls.of(CellGrid(task.description.size, task.description.resolution), table[:, :3], table[:, 3])

    def __add__(self, other: SeenCells) -> SeenCells:
        return SeenCells(np.unique(np.concatenate([self.rows, other.rows]), axis=0))

    def latest_on(self, other: SeenCells) -> np.ndarray:
        """For each of the other's rows, the last day seen on any of its ground, in any zone or cell size; else -1."""
        if not (len(self.rows) and len(other.rows)):
            return np.full(len(other.rows), _NEVER)
        (own, own_of), (theirs, their_of) = self._footprints(), other._footprints()
        last, found, tree = np.full(len(own), _NEVER), np.full(len(theirs), _NEVER), shapely.STRtree(own)
        np.maximum.at(last, own_of, self.rows[:, 5])
        for turn in (-360, 0, 360):
            asked, met = tree.query(
                shapely.transform(theirs, lambda xy, east=turn: xy + np.array([east, 0])), "intersects"
            )
            np.maximum.at(found, asked, last[met])
        return found[their_of]

    def covers(self, grid: Grid) -> np.ndarray:
        """Which pixels lie on any of these cells."""
        lon, lat = pixel_lonlats(grid)
        covered = np.zeros(grid.shape, bool)
        for turn in (-360, 0, 360):
            near = self._index.query(shapely.box(lon.min() + turn, lat.min(), lon.max() + turn, lat.max()))
            covered |= shapely.intersects_xy(shapely.union_all(self._index.geometries[near]), lon + turn, lat)
        return covered

    @cached_property
    def _index(self) -> shapely.STRtree:
        return shapely.STRtree(self._footprints()[0])

    def _footprints(self) -> tuple[np.ndarray, np.ndarray]:
        places, owners = np.unique(self.rows[:, :5], axis=0, return_inverse=True)
        shapes = np.empty(len(places), object)
        for size, millimetres in np.unique(places[:, 3:], axis=0).tolist():
            alike = (places[:, 3:] == (size, millimetres)).all(axis=1)
            shapes[alike] = CellGrid(size, millimetres / 1000).footprints(*places[alike, :3].T)
        return shapes, owners.ravel()


def held_out(task: Task) -> SeenCells:
    return SeenCells.of_samples(task, (s for split in task.splits if split != "train" for s in task.samples(split)))


def without_held_out(archive: Archive, tasks: Iterable[Task]) -> Archive:
    for task in tasks:
        archive = archive.with_catalog(
            archive.catalog.filter(held_out(task).latest_on(SeenCells.of_archive(archive)) < 0)
        )
    return archive


def require_excluded(ground: Mapping[str, np.ndarray], tasks: Iterable[Task], model: object) -> None:
    for task in tasks:
        if any((SeenCells(rows).latest_on(held_out(task)) >= 0).any() for rows in ground.values()):
            raise LandgaugeError(
                f"{model} has already seen ground that {task.path} holds out. Pretrain it with this --exclude too."
            )


def overlaps(ground: Mapping[str, np.ndarray], task: Task, split: str) -> dict[str, float | None]:
    """The share of a split's samples on ground seen in each stage; None where the samples' places are unknown."""
    samples = SeenCells.of_samples(task, task.samples(split))
    if not len(samples.rows):
        return dict.fromkeys(ground)
    return {stage: float((SeenCells(rows).latest_on(samples) >= 0).mean()) for stage, rows in ground.items()}


def require_unseen_future(ground: Mapping[str, np.ndarray], task: Task, model: object) -> None:
    if task.description.horizon != "long" or "pretraining" not in ground:
        return
    samples = held_out(task)
    if later := int((SeenCells(ground["pretraining"]).latest_on(samples) > samples.rows[:, 5]).sum()):
        raise LandgaugeError(
            f"{model} was pretrained on later images of {later} held-out samples of the forecast task {task.path}, "
            f"so it has seen their future. Pretrain again with --exclude {task.path}."
        )
