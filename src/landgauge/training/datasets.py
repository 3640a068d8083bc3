"""Archives and tasks as torch datasets. They hold no open file, so they are safe in worker processes."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from landgauge.archive.archive import Archive
from landgauge.archive.catalog import EPOCH, column
from landgauge.archive.frames import evenly_spaced, missing_pixels, unseen_pixels
from landgauge.archive.patches import Patch
from landgauge.errors import LandgaugeError
from landgauge.models.records import MOST_FRAMES
from landgauge.parsing import SomePath
from landgauge.raster.grid import Window
from landgauge.tasks.task import IGNORE, Sample, Task
from landgauge.training.recent import Recent

Item = dict[str, Any]
"""`image` (frame, band, row, column), `present` and `day` (frame); for a task also `label` and `target_day`."""


class Patches:
    """An archive's patches, the latest of them kept decoded."""

    def __init__(self, archive: Archive, cache_bytes: int = 0) -> None:
        self.archive = archive
        self._kept: Recent[int | str, Patch] = Recent(cache_bytes)

    def read(self, name: int | str, window: Window | None = None) -> np.ndarray:
        patch = self._kept.get(name, self.archive.patch, lambda patch: patch.numbers.nbytes)
        if window:
            patch = replace(patch, numbers=window.view(patch.numbers, Window(0, 0, 0, 0)))
        return patch.values()

    def padded(self, names: Sequence[int | str], days: Sequence[int], count: int, window: Window | None = None) -> Item:
        """Padding follows the real frames, and is all NaN."""
        images = [self.read(name, window) for name in names]
        images += [np.full_like(images[0], np.nan)] * (count - len(names))
        padded_days = np.array([*days, *[0] * (count - len(names))], np.int64)
        return {"image": np.stack(images), "present": np.arange(count) < len(names), "day": padded_days}


class ArchiveDataset(Dataset[Item]):
    """One item for each patch or, with `frames`, for each location, its dates evenly thinned or padded to that many."""

    def __init__(self, archive: Archive | SomePath, frames: int | None = None) -> None:
        archive = archive if isinstance(archive, Archive) else Archive(archive)
        self.patches, self.frames, self.days = Patches(archive), frames, column(archive.catalog, "date")
        self.rows = list(archive.sequences.values()) if frames else None

    def __len__(self) -> int:
        return len(self.days if self.rows is None else self.rows)

    def __getitem__(self, position: int) -> Item:
        if self.rows is None or not self.frames:
            return _as_tensors({"image": self.patches.read(range(len(self))[position]), "day": self.days[position]})
        rows = [self.rows[position][at] for at in evenly_spaced(len(self.rows[position]), self.frames)]
        return _as_tensors(self.patches.padded(rows, self.days[rows].tolist(), self.frames))


class TaskDataset(Dataset[Item]):
    """One split of a task, with the frames that evaluation uses."""

    def __init__(
        self, task: Task | SomePath, split: str = "train", frames: int | None = None, *, cache_bytes: int = 0
    ) -> None:
        task = task if isinstance(task, Task) else Task(task)
        self.task, self.samples, self.frames = task, task.samples(split), frames_of(task, frames)
        self.patches = Patches(task.archive, cache_bytes)
        self._labels: dict[int, np.ndarray] = {}
        self._most_labels = cache_bytes // (16 * task.description.size**2)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, position: int) -> Item:
        return _as_tensors(self.item(position))

    def label(self, position: int) -> np.ndarray:
        if (label := self._labels.get(position)) is None:
            label = self.task.label(self.samples[position])
            if len(self._labels) < self._most_labels:
                self._labels[position] = label
        return label

    def item(self, position: int, random: np.random.Generator | None = None, window: Window | None = None) -> Item:
        """Arrays, with NaN at nodata. Where the imagery has none, the label is left out."""
        sample, stated = self.samples[position], self.task.description
        chosen = self.task.frames(sample, self.frames, random)
        days = [_day(sample.dates[at]) for at in chosen]
        item = self.patches.padded([sample.paths[at] for at in chosen], days, self.frames, window)
        label = self.label(position)
        if label.ndim == 2:
            label = window.view(label, Window(0, 0, 0, 0)) if window else label
            unseen = unseen_pixels(item["image"][: len(chosen)], stated.horizon)
            label = (
                np.where(unseen, np.nan, label)
                if stated.kind == "regression"
                else np.where(unseen, IGNORE, label).astype(np.int64)
            )
        target = self.target_date(sample, sample.dates[chosen[-1]])
        return item | {"label": label, "target_day": np.int64(_day(target))}

    def target_date(self, sample: Sample, last_frame: dt.date) -> dt.date:
        """Return the day that the model is asked about. For labels of a whole year it is the last frame's."""
        stated = self.task.description
        return sample.label_date if stated.dated or stated.horizon == "long" else last_frame


def frames_of(task: Task, asked: int | None) -> int:
    stated = task.description
    if asked is not None and (
        not 1 <= asked <= MOST_FRAMES or (stated.horizon in ("static", "change") and asked != stated.frames)
    ):
        allowed = stated.frames if stated.horizon in ("static", "change") else f"1 to {MOST_FRAMES}"
        raise LandgaugeError(f"--frames is {asked}, and {task.path} is a {stated.horizon} task. Give {allowed}.")
    return asked or stated.frames


def _day(date: dt.date) -> int:
    return (date - EPOCH).days


def _as_tensors(item: Item) -> Item:
    """For users, nodata is 0 with a mask beside it."""
    item = item | {"valid": ~missing_pixels(item["image"]), "image": np.nan_to_num(item["image"], copy=False)}
    return {name: torch.as_tensor(np.array(value, copy=name != "image")) for name, value in item.items()}
