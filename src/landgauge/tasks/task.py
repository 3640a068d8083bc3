"""A task opened for reading: its samples, their frames and their labels."""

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
from landgauge.archive.archive import Archive, evenly_spaced, find_table
from landgauge.archive.catalog import read_table
from landgauge.archive.cells import Cell, CellGrid
from landgauge.errors import LandgaugeError
from landgauge.tasks.classes import change_between, class_indexes
from landgauge.tasks.definition import DESCRIPTION_FILE, IGNORE, TaskContents, in_order, read_definition
from landgauge.tasks.labels import read_label
from landgauge.tasks.published_tasks import find_masks, read_released_task, read_spectral_earth

__all__ = ["IGNORE", "Sample", "Task"]

_NEEDED = ("uid", "split", "sample", "date", "path", "label_date")


@dataclass(frozen=True, slots=True)
class Sample:
    """One location's frames and the label that goes with them.

    Attributes
    ----------
    uid : str
        The location's cell.
    split : str
        The split that it is in.
    paths : tuple of str
        Every frame that the sample may use, in date order, as `Archive.read` takes them.
    dates : tuple of datetime.date
        The day of each frame.
    label_date : datetime.date
        The day that the label describes.
    label_path : str or None
        The label's raster, from the task's folder. `Task.label` reads it.
    present : tuple of float or None
        For a multi-label sample, 1 for each class that it has and 0 for the others.
    """

    uid: str
    split: str
    paths: tuple[str, ...]
    dates: tuple[dt.date, ...]
    label_date: dt.date
    label_path: str | None = None
    present: tuple[float, ...] | None = None


class Task:
    """Samples of an archive, with their labels and their split.

    Parameters
    ----------
    path : str or path
        The folder that `task` wrote or its table, a table of the ChronoEarth authors, or a folder of SpectralEarth.
    archive : str or path, optional
        Where the imagery is, if it has been moved or the task does not say.

    Attributes
    ----------
    description : TaskDefinition
        The task's `name`, `kind`, `horizon`, `frames`, `classes` and `unit`, and the `separation` of its splits.
    splits : tuple of str
        The names of the splits, from "train" onward.
    table : pyarrow.Table
        One row for each frame of each sample.
    folder : pathlib.Path
        The folder that the labels' paths start from.
    is_on_cells : bool
        Whether the samples lie on the grid of cells. SpectralEarth's do not.

    Examples
    --------
    >>> task = landgauge.Task("tasks/cdl")
    >>> sample = task.samples("train")[0]
    >>> images = [task.archive.read(sample.paths[frame]) for frame in task.frames(sample, 4)]
    >>> label = task.label(sample)
    """

    def __init__(self, path: parsing.SomePath, archive: parsing.SomePath | None = None) -> None:
        self.path = parsing.path(path).absolute()
        self._given_archive = parsing.path(archive).absolute() if archive else None
        self._contents = _read_task(self.path)
        self.folder = self._contents.folder
        self.description = self._contents.description
        self.table = self._contents.table
        self.stored_table = self._contents.stored_table
        self.is_on_cells = self._contents.read_images is None
        self.splits = in_order(set(pc.unique(self.table["split"]).to_pylist()))

    def __repr__(self) -> str:
        description = self.description
        return f"<Task {str(self.path)!r}: {description.horizon} {description.kind}; {', '.join(self.splits)}>"

    @cached_property
    def archive(self) -> Archive:
        """The imagery, which is opened when it is first needed."""
        description = self.description
        places = [(self.folder / way).resolve() for way in description.archive]
        if self._contents.read_images:
            return Archive(self._contents.read_images(self._given_archive or places[0]))
        root = self._given_archive or next(filter(find_table, places), None)
        if root is None:
            raise LandgaugeError(
                f"Cannot find the imagery of {self.path}. Put its archive at {description.archive[0]} from the "
                "task's folder, or say where it is with --archive."
            )
        archive = Archive(root)
        if archive.cells != CellGrid(description.size, description.resolution):
            raise LandgaugeError(
                f"{self.path} has cells of {description.size} pixels of {description.resolution:g} m, and {archive} "
                "has others. Give the archive that the task was made from."
            )
        return archive

    def samples(self, split: str) -> list[Sample]:
        """List the samples of a split.

        Parameters
        ----------
        split : str
            One of `splits`.

        Returns
        -------
        list of Sample
            The samples, always in the same order.

        Examples
        --------
        >>> task.samples("train")[0].dates
        (datetime.date(2015, 6, 1),)
        """
        samples = self.listed_samples(split)
        if self._contents.has_image_paths:
            return samples
        try:
            return [replace(each, paths=tuple(self._paths[each.uid, day] for day in each.dates)) for each in samples]
        except KeyError as error:
            uid, day = error.args[0]
            raise LandgaugeError(
                f"{self.path} needs {uid} on {day}, which {self.archive} lacks. Download the rest of the imagery."
            ) from error

    def listed_samples(self, split: str) -> list[Sample]:
        """List the samples of a split with no look at the archive, so that labels can be read without the imagery.

        The paths of a ChronoEarth table's frames are then only names, which `Archive.read` does not take.

        Parameters
        ----------
        split : str
            One of `splits`.

        Returns
        -------
        list of Sample
            The samples, always in the same order.

        Examples
        --------
        >>> labels = [task.label(sample) for sample in task.listed_samples("test")]
        """
        if split not in self.splits:
            raise LandgaugeError(f"{self.path} has no split {split!r}. Choose from {', '.join(self.splits)}.")
        rows = self.table.filter(pc.equal(self.table["split"], split))
        rows = rows.sort_by([("sample", "ascending"), ("date", "ascending")])
        unused = [name for name in ("scenes", "region", "class_pixels") if name in rows.column_names]
        groups = groupby(rows.drop_columns(unused).to_pylist(), lambda row: row["sample"])
        return [_sample(list(frames)) for _, frames in groups]

    def label(self, sample: Sample) -> np.ndarray:
        """Read the label of a sample.

        Parameters
        ----------
        sample : Sample
            One of this task's samples.

        Returns
        -------
        numpy.ndarray
            For segmentation and change, uint8 (row, column) indexes into `description.classes`, with 255 for pixels
            to ignore. For multi-label, float32 with 0 or 1 for each class. For regression, float32 (row, column) with
            NaN where there is no measurement.

        Examples
        --------
        >>> task.label(task.samples("train")[0]).shape
        (128, 128)
        """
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
            unsure = self._contents.label_of_image_years
            label = change_between(values, description.event_epoch, sample.dates, unsure=unsure)
        else:
            label = class_indexes(values, description.classes)
        label[missing] = IGNORE
        if description.kind == "multilabel":
            return np.isin(np.arange(len(description.classes)), label).astype(np.float32)
        return label

    def frames(self, sample: Sample, count: int, rng: np.random.Generator | None = None) -> list[int]:
        """Choose which of a sample's frames a model sees.

        A forecast takes the latest. Otherwise they are evenly spaced, and include the frame that a dated label was
        made for.

        Parameters
        ----------
        sample : Sample
            One of this task's samples.
        count : int
            The most frames to choose.
        rng : numpy.random.Generator, optional
            Draw the frames at random with this, as training does. A forecast still takes the latest.

        Returns
        -------
        list of int
            Positions in `sample.paths` and `sample.dates`, in date order.

        Examples
        --------
        >>> [sample.dates[frame] for frame in task.frames(sample, 4)]
        """
        total = len(sample.paths)
        if total <= count or self.description.horizon == "long":
            return list(range(max(total - count, 0), total))
        if rng is not None:
            return sorted(rng.choice(total, count, replace=False).tolist())
        chosen = evenly_spaced(total, count)
        if self.description.dated and sample.label_date in sample.dates:
            own = sample.dates.index(sample.label_date)
            nearest = min(range(count), key=lambda place: abs(chosen[place] - own))
            chosen[nearest] = own
        return chosen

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
        """Return the pixels beside cells of a split that is held out from this one."""
        epsg, col, row = Cell.parse(sample.uid)
        size = self.description.size
        edges = {-1: slice(width), 0: slice(None), 1: slice(size - width, None)}
        margins = np.zeros((size, size), bool)
        for down, across in product(edges, edges):
            if self._ranks.get(Cell(epsg, col + across, row - down), 0) > self.splits.index(sample.split):
                margins[edges[down], edges[across]] = True
        return margins


def _sample(frames: list[dict[str, Any]]) -> Sample:
    last = frames[-1]
    paths = tuple(frame["path"] for frame in frames)
    dates = tuple(frame["date"] for frame in frames)
    present = tuple(last["label"]) if "label" in last else None
    return Sample(last["uid"], last["split"], paths, dates, last["label_date"], last.get("label_path"), present)


def _read_task(path: Path) -> TaskContents:
    if not path.exists():
        raise LandgaugeError(f"{path} does not exist. Check the path.")
    folder = path if path.is_dir() else path.parent
    if not (folder / DESCRIPTION_FILE).is_file():
        return _read_published_task(path)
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
    return TaskContents(folder, description, table, table)


def _read_published_task(path: Path) -> TaskContents:
    if masks := find_masks(path):
        return read_spectral_earth(masks)
    tables = sorted(path.glob("[!.]*.parquet")) if path.is_dir() else [path]
    if len(tables) > 1:
        raise LandgaugeError(f"{path} holds several tables. Name one, as in {tables[0]}.")
    if not tables or tables[0].suffix != ".parquet" or tables[0].name == "metadata.parquet":
        raise LandgaugeError(f"{path} is not a task. Give the folder that `landgauge task` wrote.")
    return read_released_task(tables[0], _read_parquet(tables[0]))


def _read_parquet(path: Path) -> pa.Table:
    table = read_table(path, "Make or download the task again.")
    if not table.num_rows:
        raise LandgaugeError(f"{path} holds no samples. Make or download the task again.")
    return table
