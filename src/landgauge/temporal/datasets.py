"""Archives and tasks as torch datasets, and the random batches that training draws from them.

The datasets hold no open file, so they are safe in worker processes. A batch depends only on the seed and its step,
however it is divided between processes.
"""

import datetime as dt
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache, cachedmethod
from torch.utils.data import Dataset, default_collate

from landgauge.archive.archive import Archive, evenly_spaced, missing_pixels, unseen_pixels
from landgauge.archive.catalog import EPOCH, column
from landgauge.archive.patches import Patch
from landgauge.errors import LandgaugeError
from landgauge.models.fusion import FrameDates
from landgauge.models.spec import MAX_FRAMES
from landgauge.models.temporal_networks import FrameBatch
from landgauge.parsing import SomePath
from landgauge.raster.grid import PixelWindow
from landgauge.tasks.task import IGNORE, Sample, Task
from landgauge.training import distributed
from landgauge.training.augment import FlipRotate, random_gains

Item = dict[str, Any]
"""`image` (frame, band, row, column), `present` and `day` (frame); for a task also `label` and `target_day`."""
CACHE_BYTES = 1 << 30
CONTEXT_FRAMES = 7
_TOKEN_CACHE_BYTES = 4 << 30
_WHOLE_PATCH = PixelWindow(0, 0, 0, 0)  # `PixelWindow.view` needs only its corner
_CACHE_LOCK = threading.Lock()  # one for all, since a dataset with a lock of its own could not be pickled


class ArchiveDataset(Dataset[Item]):
    """An archive as a torch dataset, with one item for each patch or for each location.

    An item is a dict of tensors. `image` is (band, row, column) in the archive's unit, with 0 at nodata; `valid` is
    (row, column), and False there; `day` counts from 1970-01-01. With `frames`, each gains a first axis of dates, and
    `present` is False for the padding that follows the real ones.

    Parameters
    ----------
    archive
        An `Archive`, or its folder.
    frames
        If given, an item is a location, whose dates are evenly thinned or padded to this many.

    Examples
    --------
    >>> dataset = landgauge.ArchiveDataset("archive", frames=4)
    >>> batch = next(iter(torch.utils.data.DataLoader(dataset, batch_size=8)))
    >>> batch["image"].shape
    torch.Size([8, 4, 155, 128, 128])
    """

    def __init__(self, archive: Archive | SomePath, frames: int | None = None) -> None:
        archive = archive if isinstance(archive, Archive) else Archive(archive)
        self.patches = PatchCache(archive)
        self.frames = frames
        self._days = column(archive.catalog, "date")
        self._sequences = list(archive.sequences.values()) if frames else []

    def __len__(self) -> int:
        return len(self._sequences if self.frames else self._days)

    def __getitem__(self, position: int) -> Item:
        if not self.frames:
            row = range(len(self))[position]  # which counts a negative position from the end
            return _as_tensors({"image": self.patches.read(row), "day": self._days[row]})
        sequence = self._sequences[position]
        rows = [sequence[at] for at in evenly_spaced(len(sequence), self.frames)]
        return _as_tensors(self.patches.read_padded(rows, self._days[rows].tolist(), self.frames))


class TaskDataset(Dataset[Item]):
    """One split of a task as a torch dataset, with the frames that evaluation uses.

    An item is a dict of tensors. `image` is (frame, band, row, column), with 0 at nodata; `valid` is (frame, row,
    column), and False there; `present` is False for frames that are padding; `day` and `target_day` count from
    1970-01-01. `label` holds each pixel's position among the classes (255 for none), each pixel's value (NaN for
    none), or one flag for each class of a multilabel task.

    Parameters
    ----------
    task
        A `Task`, or its folder or table.
    split
        The name of one of the task's splits.
    frames
        The dates in each item of a short or long task. By default, as many as the task says.
    cache_bytes
        The memory in which to keep decoded patches. By default none are kept.

    Examples
    --------
    >>> dataset = landgauge.TaskDataset("tasks/cover", "val")
    >>> dataset[0]["label"].shape
    torch.Size([128, 128])
    """

    def __init__(
        self, task: Task | SomePath, split: str = "train", frames: int | None = None, *, cache_bytes: int = 0
    ) -> None:
        self.task = task if isinstance(task, Task) else Task(task)
        self.samples = self.task.samples(split)
        self.frames = frames_of(self.task, frames)
        self.patches = PatchCache(self.task.archive, cache_bytes)
        self._labels: LRUCache[Any, np.ndarray] = LRUCache(cache_bytes // (16 * self.task.description.size**2))

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, position: int) -> Item:
        return _as_tensors(self.item(position))

    @cachedmethod(attrgetter("_labels"), lock=lambda _: _CACHE_LOCK)
    def label(self, position: int) -> np.ndarray:
        """Read a sample's label, without its imagery.

        Parameters
        ----------
        position
            The sample's position in the split.

        Returns
        -------
        numpy.ndarray
            The label as the task stores it.

        Examples
        --------
        >>> dataset.label(0).shape
        (128, 128)
        """
        return self.task.label(self.samples[position])

    def item(self, position: int, random: np.random.Generator | None = None, window: PixelWindow | None = None) -> Item:
        """Read a sample as NumPy arrays, with NaN at nodata. Where the imagery has no data, the label is left out.

        Parameters
        ----------
        position
            The sample's position in the split.
        random
            A generator with which to draw the frames, as training does. By default they are those of evaluation.
        window
            The part of the cell to read. By default, all of it.

        Returns
        -------
        dict
            The arrays `image`, `present`, `day`, `label` and `target_day`.

        Examples
        --------
        >>> dataset.item(0, np.random.default_rng(0))["image"].shape
        (4, 155, 128, 128)
        """
        sample = self.samples[position]
        description = self.task.description
        chosen = self.task.frames(sample, self.frames, random)
        days = [_day(sample.dates[at]) for at in chosen]
        item = self.patches.read_padded([sample.paths[at] for at in chosen], days, self.frames, window)
        label = self.label(position)
        if label.ndim == 2:
            if window:
                label = window.view(label, _WHOLE_PATCH)
            unseen = unseen_pixels(item["image"][: len(chosen)], description.horizon)
            if description.kind == "regression":
                label = np.where(unseen, np.nan, label)
            else:
                label = np.where(unseen, IGNORE, label).astype(np.int64)
        target = target_date(self.task, sample, sample.dates[chosen[-1]])
        return item | {"label": label, "target_day": np.int64(_day(target))}


def target_date(task: Task, sample: Sample, last_frame: dt.date) -> dt.date:
    """Return the day that a model is asked about. For labels of a whole year it is the last frame's."""
    if task.description.dated or task.description.horizon == "long":
        return sample.label_date
    return last_frame


def frames_of(task: Task, requested: int | None) -> int:
    """Return the number of frames in a task's samples: the requested one if the task allows it, or else its own."""
    description = task.description
    if requested is None:
        return description.frames
    is_fixed = description.horizon in ("static", "change")
    if not 1 <= requested <= MAX_FRAMES or (is_fixed and requested != description.frames):
        allowed = description.frames if is_fixed else f"1 to {MAX_FRAMES}"
        raise LandgaugeError(
            f"--frames is {requested}, and {task.path} is a {description.horizon} task. Give {allowed}."
        )
    return requested


def _day(date: dt.date) -> int:
    return (date - EPOCH).days


def _as_tensors(item: Item) -> Item:
    """Convert an item for users, to whom nodata is 0 with a mask beside it."""
    valid = ~missing_pixels(item["image"])
    arrays = item | {"valid": valid, "image": np.nan_to_num(item["image"], copy=False)}
    return {name: torch.as_tensor(np.array(value, copy=name != "image")) for name, value in arrays.items()}


class PatchCache:
    """An archive's patches, of which the latest are kept decoded."""

    def __init__(self, archive: Archive, cache_bytes: int = 0) -> None:
        self.archive = archive
        self._patches: LRUCache[Any, Patch] = LRUCache(cache_bytes, attrgetter("numbers.nbytes"))

    def read(self, name: int | str, window: PixelWindow | None = None) -> np.ndarray:
        """Return the values of the patch with this row or path, with NaN at nodata."""
        patch = self._patch(name)
        if window:
            patch = replace(patch, numbers=window.view(patch.numbers, _WHOLE_PATCH))
        return patch.values()

    def read_padded(
        self, names: Sequence[int | str], days: Sequence[int], count: int, window: PixelWindow | None = None
    ) -> Item:
        """Return `count` frames. Padding follows the real ones, and is all NaN."""
        padding = count - len(names)
        images = [self.read(name, window) for name in names]
        images += [np.full_like(images[0], np.nan)] * padding
        return {
            "image": np.stack(images),
            "present": np.arange(count) < len(names),
            "day": np.array([*days, *[0] * padding], np.int64),
        }

    @cachedmethod(attrgetter("_patches"), lock=lambda _: _CACHE_LOCK)
    def _patch(self, name: int | str) -> Patch:
        return self.archive.patch(name)


@dataclass(frozen=True)
class BatchSampler:
    """Which samples go into each step's batch, and how each is cropped and augmented."""

    seed: int
    batch_size: int
    size: int
    """The side of a cell, in pixels."""
    crop: int
    rotates: bool = True
    jitter: float = 0.0
    """The standard deviation of the logarithm of each frame's random gain."""
    repeats: int = 1
    """The number of crops that are taken from each patch that is read."""
    shard: slice = field(default_factory=distributed.shard)

    def draw(self, step: int, count: int) -> list[tuple[int, np.random.Generator]]:
        """Return this process's samples, each with its own generator. Every epoch takes each of the `count` once."""
        drawn = []
        for slot in range(step * self.batch_size, (step + 1) * self.batch_size)[self.shard]:
            epoch, place = divmod(slot // self.repeats, count)
            position = int(_shuffled(self.seed, epoch, count)[place])
            drawn.append((position, np.random.default_rng([self.seed, 1, slot])))
        return drawn

    def window(self, random: np.random.Generator, stride: int = 1) -> PixelWindow:
        """Draw a crop whose corner lies on a multiple of `stride`."""
        row, col = random.integers((self.size - self.crop) // stride + 1, size=2) * stride
        return PixelWindow(int(row), int(col), self.crop, self.crop)


@lru_cache(maxsize=4)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


class LabelledBatch(NamedTuple):
    """A batch of a task."""

    frames: FrameBatch
    label: torch.Tensor

    @classmethod
    def of(cls, items: Sequence[Item]) -> LabelledBatch:
        """Stack items, without the frames that are padding in all of them."""
        batch = default_collate(list(items))
        longest = int(batch["present"].sum(1).max())
        dates = FrameDates(batch["present"][:, :longest], batch["day"][:, :longest], batch["target_day"])
        return cls(FrameBatch(batch["image"][:, :longest], dates), batch["label"])


@dataclass
class TaskBatches:
    """Each step's augmented samples of a task."""

    dataset: TaskDataset
    sampler: BatchSampler

    def __getitem__(self, step: int) -> LabelledBatch:
        items = []
        for position, random in self.sampler.draw(step, len(self.dataset)):
            item = self.dataset.item(position, random, self.sampler.window(random))
            reorient = FlipRotate.draw(random, rotates=self.sampler.rotates)
            if self.sampler.jitter:
                _, gains = random_gains(random, self.sampler.jitter, item["image"].shape[:2], band_axis=1)
                item["image"] *= gains
            items.append(item | {name: reorient(torch.from_numpy(item[name])) for name in ("image", "label")})
        return LabelledBatch.of(items)


@dataclass
class PatchBatches:
    """Each step's augmented crops for stage one of pretraining."""

    patches: PatchCache
    sampler: BatchSampler

    def __getitem__(self, step: int) -> torch.Tensor:
        crops = []
        for row, random in self.sampler.draw(step, len(self.patches.archive)):
            crop = self.patches.read(row, self.sampler.window(random))
            reorient = FlipRotate.draw(random, rotates=self.sampler.rotates)
            crops.append(reorient(torch.from_numpy(crop)))
        return torch.stack(crops)


class ForecastSample(NamedTuple):
    """The catalog's rows of some frames of one location and of the later one to predict, and the crop."""

    earlier: Sequence[int]
    target: int
    window: PixelWindow


class ForecastBatch(NamedTuple):
    """The encoded earlier frames of each sample, their dates, and the frame to predict."""

    tokens: torch.Tensor
    dates: FrameDates
    truth: torch.Tensor


class SequenceBatches:
    """Each step's samples for stage two of pretraining.

    Each frame goes through the frozen encoder once, whole. Crops are then cut from its tokens.
    """

    def __init__(
        self,
        patches: PatchCache,
        sampler: BatchSampler,
        encode: Callable[[torch.Tensor], torch.Tensor],
        device: torch.device,
    ) -> None:
        self.patches = patches
        self.sampler = sampler
        self._encode = encode
        self._device = device
        self._sequences = list(patches.archive.sequences.values())
        self._days = column(patches.archive.catalog, "date")
        self._encoded: LRUCache[Any, torch.Tensor] = LRUCache(_TOKEN_CACHE_BYTES, attrgetter("nbytes"))

    def __getitem__(self, step: int) -> ForecastBatch:
        samples = []
        for location, random in self.sampler.draw(step, len(self._sequences)):
            rows = self._sequences[location]
            target = int(random.integers(2, len(rows)))
            earlier = list(rows[:target])
            if random.random() < 0.5:  # otherwise the latest frames, as in use
                earlier = sorted(random.permutation(earlier)[:CONTEXT_FRAMES].tolist())
            token_side = self.sampler.size // len(self._tokens(earlier[-1]))
            window = self.sampler.window(random, token_side)
            samples.append(ForecastSample(earlier[-CONTEXT_FRAMES:], rows[target], window))
        return self.batch(samples)

    def batch(self, samples: Sequence[ForecastSample]) -> ForecastBatch:
        """Stack samples on the device, padded with zeros to the longest."""
        longest = max(len(sample.earlier) for sample in samples)
        present = torch.zeros(len(samples), longest, dtype=torch.bool)
        days = torch.zeros(len(samples), longest, dtype=torch.int64)
        frames = []
        for position, sample in enumerate(samples):
            count = len(sample.earlier)
            present[position, :count] = True
            days[position, :count] = torch.from_numpy(self._days[list(sample.earlier)])
            frames += [self._cropped_tokens(row, sample.window) for row in sample.earlier]
            frames += [torch.zeros_like(frames[-1])] * (longest - count)
        tokens = torch.stack(frames).unflatten(0, present.shape)
        target_days = torch.tensor([int(self._days[sample.target]) for sample in samples])
        truth = torch.stack([torch.from_numpy(self.patches.read(sample.target, sample.window)) for sample in samples])
        dates = FrameDates(present.to(self._device), days.to(self._device), target_days.to(self._device))
        return ForecastBatch(tokens.to(self._device), dates, truth.to(self._device))

    def _cropped_tokens(self, row: int, window: PixelWindow) -> torch.Tensor:
        grid = self._tokens(row)
        top, left, side, _ = (length * len(grid) // self.sampler.size for length in window)
        return grid[top : top + side, left : left + side]

    @cachedmethod(attrgetter("_encoded"), lock=lambda _: _CACHE_LOCK)
    def _tokens(self, row: int) -> torch.Tensor:
        image = torch.from_numpy(self.patches.read(row))[None].to(self._device)
        return self._encode(image)[0].cpu().contiguous()
