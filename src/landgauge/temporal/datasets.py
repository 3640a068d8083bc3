"""MERGED: rewrite this docstring.

Archives and tasks as torch datasets. They hold no open file, so they are safe in worker processes.

Random batches from an archive or a task. A batch depends only on the seed and its step, however it is shared out.
"""

import datetime as dt
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from landgauge.archive.archive import Archive, evenly_spaced, missing_pixels, unseen_pixels
from landgauge.archive.catalog import EPOCH, column
from landgauge.archive.patches import Patch
from landgauge.errors import LandgaugeError
from landgauge.models.fusion import FrameDates
from landgauge.models.spec import MAX_FRAMES
from landgauge.models.temporal_networks import FrameBatch
from landgauge.parsing import SomePath
from landgauge.raster.grid import Window
from landgauge.tasks.task import IGNORE, Sample, Task
from landgauge.training import distributed
from landgauge.training.augment import random_gains
from landgauge.training.cache import Recent

Item = dict[str, Any]
"""`image` (frame, band, row, column), `present` and `day` (frame); for a task also `label` and `target_day`."""
CACHE_BYTES = 1 << 30
CONTEXT_FRAMES = 7
WIDEST_CROPPED = 128  # wider encoders have a table of positions, made for the whole cell
_TOKEN_CACHE_BYTES = 4 << 30


class PatchCache:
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
        self.patches, self.frames, self.days = PatchCache(archive), frames, column(archive.catalog, "date")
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
        self.patches = PatchCache(task.archive, cache_bytes)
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
        not 1 <= asked <= MAX_FRAMES or (stated.horizon in ("static", "change") and asked != stated.frames)
    ):
        allowed = stated.frames if stated.horizon in ("static", "change") else f"1 to {MAX_FRAMES}"
        raise LandgaugeError(f"--frames is {asked}, and {task.path} is a {stated.horizon} task. Give {allowed}.")
    return asked or stated.frames


def _day(date: dt.date) -> int:
    return (date - EPOCH).days


def _as_tensors(item: Item) -> Item:
    """For users, nodata is 0 with a mask beside it."""
    item = item | {"valid": ~missing_pixels(item["image"]), "image": np.nan_to_num(item["image"], copy=False)}
    return {name: torch.as_tensor(np.array(value, copy=name != "image")) for name, value in item.items()}


@dataclass(frozen=True)
class BatchSampler:
    seed: int
    batch_size: int
    size: int
    crop: int
    turns: bool = True
    jitter: float = 0.0
    """Standard deviation of the logarithm of each frame's random gain."""
    repeats: int = 1
    """Crops taken from each patch that is read."""
    part: slice = field(default_factory=distributed.shard)

    def __call__(self, step: int, count: int) -> list[tuple[int, np.random.Generator]]:
        """This process's samples, each with its own generator. Every epoch takes each of the `count` once."""
        slots = range(step * self.batch_size, (step + 1) * self.batch_size)
        places = [(divmod(slot // self.repeats, count), slot) for slot in slots[self.part]]
        return [
            (int(_shuffled(self.seed, epoch, count)[at]), np.random.default_rng([self.seed, 1, slot]))
            for (epoch, at), slot in places
        ]

    def window(self, random: np.random.Generator, stride: int = 1) -> Window:
        row, col = random.integers((self.size - self.crop) // stride + 1, size=2) * stride
        return Window(int(row), int(col), self.crop, self.crop)

    def turn(self, random: np.random.Generator) -> Callable[[np.ndarray], torch.Tensor]:
        """One flip and turn, for the images and the label alike."""
        down, across, swap = random.random(3) < 0.5
        flips = [axis for axis, flipped in ((-2, down), (-1, across)) if flipped]

        def turned(array: np.ndarray) -> torch.Tensor:
            tensor = torch.from_numpy(array)
            if array.ndim < 2:
                return tensor
            tensor = tensor.flip(flips) if flips else tensor
            return tensor.mT if swap and self.turns else tensor

        return turned


@lru_cache(maxsize=4)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


class LabelledBatch(NamedTuple):
    frames: FrameBatch
    label: torch.Tensor

    @classmethod
    def of(cls, items: Sequence[Item]) -> LabelledBatch:
        batch = default_collate(list(items))
        longest = int(batch["present"].sum(1).max())
        dates = FrameDates(batch["present"][:, :longest], batch["day"][:, :longest], batch["target_day"])
        return cls(FrameBatch(batch["image"][:, :longest], dates), batch["label"])


@dataclass
class TaskBatches(Dataset[LabelledBatch]):
    dataset: TaskDataset
    drawing: BatchSampler

    def __getitem__(self, step: int) -> LabelledBatch:
        items = []
        for position, random in self.drawing(step, len(self.dataset)):
            item, turn = self.dataset.item(position, random, self.drawing.window(random)), self.drawing.turn(random)
            if self.drawing.jitter:
                item["image"] *= random_gains(random, self.drawing.jitter, item["image"].shape[:2], band_axis=1)[1]
            items.append(item | {name: turn(item[name]) for name in ("image", "label")})
        return LabelledBatch.of(items)


@dataclass
class PatchBatches(Dataset[torch.Tensor]):
    patches: PatchCache
    drawing: BatchSampler

    def __getitem__(self, step: int) -> torch.Tensor:
        drawn = self.drawing(step, len(self.patches.archive))
        crops = [(self.patches.read(row, self.drawing.window(random)), random) for row, random in drawn]
        return torch.stack([self.drawing.turn(random)(crop) for crop, random in crops])


class ForecastBatch(NamedTuple):
    tokens: torch.Tensor
    dates: FrameDates
    truth: torch.Tensor


@dataclass
class SequenceBatches(Dataset[ForecastBatch]):
    """Each frame goes through the frozen encoder once, whole. Crops are then cut from its tokens."""

    patches: PatchCache
    drawing: BatchSampler
    encode: Callable[[torch.Tensor], torch.Tensor]
    device: torch.device

    def __post_init__(self) -> None:
        self._tokens: Recent[int, torch.Tensor] = Recent(_TOKEN_CACHE_BYTES)
        self.sequences = list(self.patches.archive.sequences.values())
        self.days = column(self.patches.archive.catalog, "date")

    def __getitem__(self, step: int) -> ForecastBatch:
        chosen = []
        for location, random in self.drawing(step, len(self.sequences)):
            rows = self.sequences[location]
            target = int(random.integers(2, len(rows)))
            earlier = list(rows[:target])
            if random.random() < 0.5:  # otherwise the latest frames, as in use
                earlier = sorted(random.permutation(earlier)[:CONTEXT_FRAMES].tolist())
            patch = self.drawing.size // len(self.tokens(earlier[-1]))
            chosen.append((earlier[-CONTEXT_FRAMES:], rows[target], self.drawing.window(random, patch)))
        return self.batch(chosen)

    def batch(self, chosen: Sequence[tuple[Sequence[int], int, Window]]) -> ForecastBatch:
        """From the rows of each sample's earlier frames, its target's row, and its window."""
        longest, frames = max(len(earlier) for earlier, _, _ in chosen), []
        days = torch.zeros(len(chosen), longest, dtype=torch.int64)
        for sample, (earlier, _, window) in enumerate(chosen):
            days[sample, : len(earlier)] = torch.from_numpy(self.days[list(earlier)])
            for grid in map(self.tokens, earlier):
                row, col, side, _ = (length * len(grid) // self.drawing.size for length in window)
                frames.append(grid[row : row + side, col : col + side])
            frames += [torch.zeros_like(frames[-1])] * (longest - len(earlier))
        present = torch.arange(longest) < torch.tensor([[len(earlier)] for earlier, _, _ in chosen])
        dates = present, days, torch.tensor([int(self.days[target]) for _, target, _ in chosen])
        truth = torch.stack([torch.from_numpy(self.patches.read(target, window)) for _, target, window in chosen])
        tokens = torch.stack(frames).unflatten(0, present.shape).to(self.device)
        return ForecastBatch(tokens, FrameDates(*(part.to(self.device) for part in dates)), truth.to(self.device))

    def tokens(self, row: int) -> torch.Tensor:
        return self._tokens.get(row, self._encoded, lambda grid: grid.nbytes)

    def _encoded(self, row: int) -> torch.Tensor:
        return self.encode(torch.from_numpy(self.patches.read(row))[None].to(self.device))[0].cpu().contiguous()
