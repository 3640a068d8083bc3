"""A task, opened: its samples, their frames and their labels."""

import datetime as dt
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from landgauge import parsing
from landgauge.archive.archive import Archive
from landgauge.archive.cells import Cell
from landgauge.errors import LandgaugeError
from landgauge.tasks.description import IGNORE, SPLITS, in_order
from landgauge.tasks.label_files import read_label
from landgauge.tasks.legend import change_between, indexed
from landgauge.tasks.tables import read_task

__all__ = ["IGNORE", "Sample", "Task"]


@dataclass(frozen=True, slots=True)
class Sample:
    uid: str
    split: str
    paths: tuple[str, ...]
    """Every frame that the sample may use, in date order, as `Archive.read` takes them."""
    dates: tuple[dt.date, ...]
    label_date: dt.date
    label_path: str | None = None
    present: tuple[float, ...] | None = None
    """The classes of a multi-label sample."""


class Task:
    """A task's folder or table. `archive` says where the imagery is, if the task does not know."""

    def __init__(self, path: parsing.SomePath, archive: parsing.SomePath | None = None) -> None:
        self.path = parsing.path(path).absolute()
        self._given_archive = parsing.path(archive).absolute() if archive else None
        self.folder, self.description, self.table = read_task(self.path)
        self.splits = in_order(set(pc.unique(self.table["split"]).to_pylist()))

    def __repr__(self) -> str:
        return f"Task({str(self.path)!r})"

    @cached_property
    def archive(self) -> Archive:
        if self._given_archive:
            return Archive(self._given_archive)
        for place in (self.folder.resolve() / way for way in self.description.archive):
            if (place / "metadata.parquet").is_file():
                return Archive(place.resolve())
        raise LandgaugeError(
            f"Cannot find the imagery of {self.path}. Put its archive back at {self.description.archive[0]} from the "
            "task's folder, or say where it is with --archive."
        )

    def samples(self, split: str) -> list[Sample]:
        if split not in self.splits:
            raise LandgaugeError(f"{self.path} has no split {split!r}. Choose from {', '.join(self.splits)}.")
        rows = self.table.filter(pc.equal(self.table["split"], split))
        rows = rows.sort_by([("sample", "ascending"), ("date", "ascending")])
        unused = [name for name in ("scenes", "region", "class_pixels") if name in rows.column_names]
        groups = groupby(rows.drop_columns(unused).to_pylist(), lambda row: row["sample"])
        return [_sample(list(frames)) for _, frames in groups]

    def label(self, sample: Sample) -> np.ndarray:
        """Class indexes with IGNORE, a multi-hot vector, or numbers with NaN, by the task's kind."""
        description = self.description
        if description.kind == "multilabel":
            return np.array(sample.present, np.float32)
        values, missing = read_label(self.folder / str(sample.label_path))
        if description.separation and description.separation.margin:
            missing |= self._margins(sample, description.separation.margin)
        if description.kind == "regression":
            return np.where(missing, np.nan, values).astype(np.float32)
        if description.event_epoch:
            # The authors' tables count the images' own years as no change, and their scores rest on that.
            unsure = IGNORE if description.separation else 0
            label = change_between(values, description.event_epoch, sample.dates, unsure=unsure)
        else:
            label = indexed(values, description.classes)
        label[missing] = IGNORE
        return label

    def frames(self, sample: Sample, count: int, rng: np.random.Generator | None = None) -> list[int]:
        """At most `count` positions in `sample.paths`, in date order: fixed, or drawn with `rng`.

        A forecast takes the latest. Otherwise they are evenly spaced, and include the frame that a dated label was
        made for.
        """
        held = len(sample.paths)
        if held <= count or self.description.horizon == "long":
            return list(range(max(held - count, 0), held))
        if rng is not None:
            return sorted(rng.choice(held, count, replace=False).tolist())
        chosen = [(held - 1) // 2] if count == 1 else [step * (held - 1) // (count - 1) for step in range(count)]
        if self.description.dated and sample.label_date in sample.dates:
            own = sample.dates.index(sample.label_date)
            chosen[min(range(count), key=lambda place: abs(chosen[place] - own))] = own
        return chosen

    @cached_property
    def _ranks(self) -> dict[Cell, int]:
        places: pa.Table = self.table.group_by(["uid", "split"]).aggregate([])
        return {Cell.parse(row["uid"]): SPLITS.index(row["split"]) for row in places.to_pylist()}

    def _margins(self, sample: Sample, width: int) -> np.ndarray:
        """The pixels beside cells of a split that is held out from this one."""
        (epsg, col, row), size = Cell.parse(sample.uid), self.description.size
        edges = {-1: slice(width), 0: slice(None), 1: slice(size - width, None)}
        margins = np.zeros((size, size), bool)
        for down, across in product(edges, edges):
            if self._ranks.get(Cell(epsg, col + across, row - down), 0) > SPLITS.index(sample.split):
                margins[edges[down], edges[across]] = True
        return margins


def _sample(frames: list[dict[str, Any]]) -> Sample:
    last = frames[-1]
    paths, dates = (tuple(frame[key] for frame in frames) for key in ("path", "date"))
    present = tuple(last["label"]) if "label" in last else None
    return Sample(last["uid"], last["split"], paths, dates, last["label_date"], last.get("label_path"), present)
