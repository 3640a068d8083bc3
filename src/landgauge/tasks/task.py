"""MERGED: rewrite this docstring.

Finding and reading a task's table.

A task, opened: its samples, their frames and their labels.
"""

import datetime as dt
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from landgauge import parsing
from landgauge.archive.archive import Archive, evenly_spaced
from landgauge.archive.catalog import read_table
from landgauge.archive.cells import Cell, CellGrid
from landgauge.archive.released import find_table
from landgauge.errors import LandgaugeError
from landgauge.tasks.classes import change_between, class_indexes
from landgauge.tasks.definition import DESCRIPTION_FILE, IGNORE, TaskDefinition, in_order, read_definition
from landgauge.tasks.labels import read_label
from landgauge.tasks.published_tasks import EnmapImages, find_masks, read_released_task, read_spectral_earth

_NEEDED = ("uid", "split", "sample", "date", "path", "label_date")


def read_task(path: Path) -> tuple[Path, TaskDefinition, pa.Table]:
    """The task's folder, its description, and one row for each frame of each sample."""
    if not path.exists():
        raise LandgaugeError(f"{path} does not exist. Check the path.")
    folder = path if path.is_dir() else path.parent
    if not (folder / DESCRIPTION_FILE).is_file():
        return _read_others(path)
    description = read_definition(folder / DESCRIPTION_FILE)
    file = path if path.suffix == ".parquet" and path.is_file() else folder / description.table_name
    table = _read_parquet(file)
    if missing := [name for name in _NEEDED if name not in table.column_names or table[name].null_count]:
        raise LandgaugeError(f"{file} lacks values of {', '.join(missing)}. Run `landgauge task` again.")
    try:  # pandas and Polars save these in types of their own
        kinds = {"uid": pa.string(), "split": pa.string(), "date": pa.date32(), "label_date": pa.date32()}
        table = table.cast(pa.schema({field.name: kinds.get(field.name, field.type) for field in table.schema}))
    except pa.ArrowException as error:
        raise LandgaugeError(f"{file} has a column of the wrong type ({error}). Run `landgauge task` again.") from error
    return folder, description, table


def _read_others(path: Path) -> tuple[Path, TaskDefinition, pa.Table]:
    if masks := find_masks(path):
        return masks, *read_spectral_earth(masks)
    tables = sorted(path.glob("[!.]*.parquet")) if path.is_dir() else [path]
    if len(tables) > 1:
        raise LandgaugeError(f"{path} holds several tables. Name one, as in {tables[0]}.")
    if not tables or tables[0].suffix != ".parquet" or tables[0].name == "metadata.parquet":
        raise LandgaugeError(f"{path} is not a task. Give the folder that `landgauge task` wrote.")
    return tables[0].parent, *read_released_task(tables[0], _read_parquet(tables[0]))


def _read_parquet(path: Path) -> pa.Table:
    table = read_table(path, "Make or download the task again.")
    if not table.num_rows:
        raise LandgaugeError(f"{path} holds no samples. Make or download the task again.")
    return table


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
        self.folder, self.description, self.stored_table = read_task(self.path)
        self.table = self.stored_table
        if self.description.origin == "chronoearth" and self.description.horizon in ("short", "long"):
            self._keep_usable_frames()
        self.splits = in_order(set(pc.unique(self.table["split"]).to_pylist()))

    def __repr__(self) -> str:
        return f"Task({str(self.path)!r})"

    @cached_property
    def archive(self) -> Archive:
        description = self.description
        places = (
            [self._given_archive]
            if self._given_archive
            else [(self.folder / way).resolve() for way in description.archive]
        )
        if description.origin == "spectralearth":
            return EnmapImages(places[0])
        if not self._given_archive and not (places := list(filter(find_table, places))):
            raise LandgaugeError(
                f"Cannot find the imagery of {self.path}. Put its archive at {description.archive[0]} from the "
                "task's folder, or say where it is with --archive."
            )
        archive = Archive(places[0])
        if archive.cells != CellGrid(description.size, description.resolution):
            raise LandgaugeError(
                f"{self.path} has cells of {description.size} pixels of {description.resolution:g} m, and {archive} "
                "has others. Give the archive that the task was made from."
            )
        return archive

    def samples(self, split: str) -> list[Sample]:
        samples = self.listed_samples(split)
        if self.description.origin != "chronoearth":
            return samples
        try:  # by cell and date, since the authors' tables and imagery come in several layouts
            return [replace(each, paths=tuple(self._paths[each.uid, day] for day in each.dates)) for each in samples]
        except KeyError as error:
            uid, day = error.args[0]
            raise LandgaugeError(
                f"{self.path} needs {uid} on {day}, which {self.archive} lacks. Download the rest of the imagery."
            ) from error

    def listed_samples(self, split: str) -> list[Sample]:
        """As the table has them, with no look at the archive."""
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
        if sample.present is not None:
            return np.array(sample.present, np.float32)
        if description.kind != "regression" and not description.classes:
            raise LandgaugeError(
                f"Cannot tell which product {self.path} is of. Restore its name, as in CDL_sh.parquet."
            )
        values, missing = read_label(self.folder / str(sample.label_path))
        if description.separation and description.separation.margin:
            missing |= self._margins(sample, description.separation.margin)
        if description.kind == "regression":
            return np.where(missing, np.nan, values).astype(np.float32)
        if description.event_epoch:
            # The authors' tables count the images' own years as no change, and their scores rest on that.
            unsure = 0 if description.origin == "chronoearth" else IGNORE
            label = change_between(values, description.event_epoch, sample.dates, unsure=unsure)
        else:
            label = class_indexes(values, description.classes)
        label[missing] = IGNORE
        if description.kind == "multilabel":
            return np.isin(np.arange(len(description.classes)), label).astype(np.float32)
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
        chosen = evenly_spaced(held, count)
        if self.description.dated and sample.label_date in sample.dates:
            own = sample.dates.index(sample.label_date)
            chosen[min(range(count), key=lambda place: abs(chosen[place] - own))] = own
        return chosen

    def _keep_usable_frames(self) -> None:
        """The paper's rules, which its tables leave to the reader: no frame of a forecast year, and two at least."""
        table = self.table
        if self.description.horizon == "long":
            table = table.filter(pc.less(pc.year(table["date"]), pc.year(table["label_date"])))
        numbers = table["sample"].to_numpy()
        self.table = table.filter(np.bincount(numbers)[numbers] >= 2)
        if left_out := len(self.stored_table) - len(self.table):
            note = f"{left_out} row(s) are left out: they are a sample's only frame, or too late for its forecast."
            self.description = self.description.model_copy(update={"notes": (note,)})

    @cached_property
    def _paths(self) -> dict[tuple[str, dt.date], str]:
        catalog = self.archive.catalog
        rows = catalog.filter(pc.is_in(catalog["uid"], pc.unique(self.table["uid"]))).select(["uid", "date", "path"])
        return {(row["uid"], row["date"]): row["path"] for row in rows.to_pylist()}

    @cached_property
    def _ranks(self) -> dict[Cell, int]:
        places: pa.Table = self.table.group_by(["uid", "split"]).aggregate([])
        return {Cell.parse(row["uid"]): self.splits.index(row["split"]) for row in places.to_pylist()}

    def _margins(self, sample: Sample, width: int) -> np.ndarray:
        """The pixels beside cells of a split that is held out from this one."""
        (epsg, col, row), size = Cell.parse(sample.uid), self.description.size
        edges = {-1: slice(width), 0: slice(None), 1: slice(size - width, None)}
        margins = np.zeros((size, size), bool)
        for down, across in product(edges, edges):
            if self._ranks.get(Cell(epsg, col + across, row - down), 0) > self.splits.index(sample.split):
                margins[edges[down], edges[across]] = True
        return margins


def _sample(frames: list[dict[str, Any]]) -> Sample:
    last = frames[-1]
    paths, dates = (tuple(frame[key] for frame in frames) for key in ("path", "date"))
    present = tuple(last["label"]) if "label" in last else None
    return Sample(last["uid"], last["split"], paths, dates, last["label_date"], last.get("label_path"), present)
