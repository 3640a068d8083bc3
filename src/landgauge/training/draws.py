"""Random batches from an archive or a task. A batch depends only on the seed and its step, however it is shared out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from landgauge.archive.catalog import column
from landgauge.models.series import Frames
from landgauge.models.temporal import Dates
from landgauge.raster.grid import Window
from landgauge.training import team
from landgauge.training.datasets import Item, Patches, TaskDataset
from landgauge.training.gains import random_gains
from landgauge.training.recent import Recent

CACHE_BYTES = 1 << 30
CONTEXT_FRAMES = 7
WIDEST_CROPPED = 128  # wider encoders have a table of positions, made for the whole cell
_TOKEN_CACHE_BYTES = 4 << 30


@dataclass(frozen=True)
class Drawing:
    seed: int
    batch_size: int
    size: int
    crop: int
    turns: bool = True
    jitter: float = 0.0
    """Standard deviation of the logarithm of each frame's random gain."""
    repeats: int = 1
    """Crops taken from each patch that is read."""
    part: slice = field(default_factory=team.part)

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


class Labelled(NamedTuple):
    frames: Frames
    label: torch.Tensor

    @classmethod
    def of(cls, items: Sequence[Item]) -> Labelled:
        batch = default_collate(list(items))
        longest = int(batch["present"].sum(1).max())
        dates = Dates(batch["present"][:, :longest], batch["day"][:, :longest], batch["target_day"])
        return cls(Frames(batch["image"][:, :longest], dates), batch["label"])


@dataclass
class TaskDraws(Dataset[Labelled]):
    dataset: TaskDataset
    drawing: Drawing

    def __getitem__(self, step: int) -> Labelled:
        items = []
        for position, random in self.drawing(step, len(self.dataset)):
            item, turn = self.dataset.item(position, random, self.drawing.window(random)), self.drawing.turn(random)
            if self.drawing.jitter:
                item["image"] *= random_gains(random, self.drawing.jitter, item["image"].shape[:2], band_axis=1)[1]
            items.append(item | {name: turn(item[name]) for name in ("image", "label")})
        return Labelled.of(items)


@dataclass
class PatchDraws(Dataset[torch.Tensor]):
    patches: Patches
    drawing: Drawing

    def __getitem__(self, step: int) -> torch.Tensor:
        drawn = self.drawing(step, len(self.patches.archive))
        crops = [(self.patches.read(row, self.drawing.window(random)), random) for row, random in drawn]
        return torch.stack([self.drawing.turn(random)(crop) for crop, random in crops])


class Forecast(NamedTuple):
    tokens: torch.Tensor
    dates: Dates
    truth: torch.Tensor


@dataclass
class SequenceDraws(Dataset[Forecast]):
    """Each frame goes through the frozen encoder once, whole. Crops are then cut from its tokens."""

    patches: Patches
    drawing: Drawing
    encode: Callable[[torch.Tensor], torch.Tensor]
    device: torch.device

    def __post_init__(self) -> None:
        self._tokens: Recent[int, torch.Tensor] = Recent(_TOKEN_CACHE_BYTES)
        self.sequences = list(self.patches.archive.sequences.values())
        self.days = column(self.patches.archive.catalog, "date")

    def __getitem__(self, step: int) -> Forecast:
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

    def batch(self, chosen: Sequence[tuple[Sequence[int], int, Window]]) -> Forecast:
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
        return Forecast(tokens, Dates(*(part.to(self.device) for part in dates)), truth.to(self.device))

    def tokens(self, row: int) -> torch.Tensor:
        return self._tokens.get(row, self._encoded, lambda grid: grid.nbytes)

    def _encoded(self, row: int) -> torch.Tensor:
        return self.encode(torch.from_numpy(self.patches.read(row))[None].to(self.device))[0].cpu().contiguous()
