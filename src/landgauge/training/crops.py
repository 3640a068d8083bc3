"""Training batches of random crops. A batch depends only on the seed and its step, so a run can be resumed."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import Dataset

from landgauge.mapping.biomass import Biomass
from landgauge.models.description import BANDS, Description
from landgauge.raster.blocks import block_ids, ground_positions
from landgauge.raster.grid import Window
from landgauge.raster.resample import mirror_into_gaps
from landgauge.training.gains import random_gains
from landgauge.training.ground import CELL, Cell
from landgauge.training.recent import Recent
from landgauge.training.recipes import Recipe
from landgauge.training.targets import true_values

_CACHE_BYTES = 512 << 20
_CROPS_PER_NEW_CELL = 8


class Batch(NamedTuple):
    image: torch.Tensor
    targets: dict[str, torch.Tensor]
    """(batch, row, column) for each task, NaN where there is no label."""


def tumbled(batch: Batch) -> Batch:
    """Each crop turned and flipped at random, by torch's generator."""
    moves = torch.randint(8, (len(batch.image),)).tolist()

    def move(crops: torch.Tensor) -> torch.Tensor:
        return torch.stack(
            [(crop.mT if by > 3 else crop).rot90(by, (-2, -1)) for crop, by in zip(crops, moves, strict=True)]
        )

    return Batch(move(batch.image), {name: move(values) for name, values in batch.targets.items()})


class _Loaded(NamedTuple):
    layers: np.ndarray
    held: Window
    centres: np.ndarray
    """Flat positions, within the cell, of its training pixels."""


@dataclass
class Crops(Dataset[Batch]):
    cells: list[Cell]
    weights: np.ndarray
    description: Description
    biomass: Biomass
    recipe: Recipe
    seed: int

    def __post_init__(self) -> None:
        self._measured = self.cells[0].pair.measured
        self._layers, self._encoding = (
            self.description.architecture.input_layers,
            self.description.architecture.encoding,
        )
        self._margin = int(self.recipe.crop * self.recipe.zoom) // 2 + 1
        side = min(CELL, max(max(cell.window.shape) for cell in self.cells)) + 2 * self._margin
        self._capacity = max(_CACHE_BYTES // (side**2 * 4 * (self._layers + len(self._measured))), 4)
        self._cache: Recent[int, _Loaded] = Recent(self._capacity)
        self._order = np.random.default_rng(self.seed).permutation(len(self.cells))

    @property
    def ground_pixels(self) -> float:
        """How much ground the crops must cover to meet every label. Scattered ones are spread over whole cells."""
        if self.description.heights.source == "raster":
            return float(self.weights.sum())
        return sum(
            min(cell.window.area, count * self.recipe.crop**2)
            for cell, count in zip(self.cells, self.weights, strict=True)
        )

    def __getitem__(self, step: int) -> Batch:
        random = np.random.default_rng([self.seed, step])
        pool = self._pool(step)
        chosen = random.choice(pool, self.recipe.batch_size, p=self.weights[pool] / self.weights[pool].sum())
        crops = np.stack([self._crop(position, random) for position in chosen], axis=1)
        image, measured = crops[: self._layers], dict(zip(self._measured, crops[self._layers :], strict=True))
        broad, scale = image[: len(BANDS)], self.description.inputs.nominal_scale
        targets = true_values(self.description.learned, broad, measured, scale)
        if self.recipe.jitter:
            shared, each = random_gains(random, self.recipe.jitter, broad.shape[:2], band_axis=0)
            broad *= each
            if self._encoding:
                image[len(BANDS) :][: self._encoding.band_layers] *= shared
        return Batch(torch.from_numpy(image).transpose(0, 1), {k: torch.from_numpy(v) for k, v in targets.items()})

    def _pool(self, step: int) -> np.ndarray:
        """The cells that this step draws from. When they do not all fit in memory, the pool rolls through them."""
        if len(self.cells) <= self._capacity:
            return self._order
        start = step * self.recipe.batch_size // _CROPS_PER_NEW_CELL
        return self._order.take(range(start, start + self._capacity * 3 // 4), mode="wrap")

    def _crop(self, position: int, random: np.random.Generator) -> np.ndarray:
        cell, loaded, size = self.cells[position], self._cache.get(position, self._load, lambda _: 1), self.recipe.crop
        row, col = divmod(int(random.choice(loaded.centres)), cell.window.width)
        zooms = self.recipe.zoom > 1 and random.random() < 0.5
        side = round(size * self.recipe.zoom ** random.uniform(-1, 1)) if zooms else size
        window = Window(cell.window.row + row - side // 2, cell.window.col + col - side // 2, side, side)
        crop = window.view(loaded.layers, loaded.held)
        if side != size:
            crop = functional.interpolate(torch.from_numpy(crop)[None], size, mode="bilinear")[0].numpy()
        return np.rot90(crop, int(random.integers(4)), (1, 2)) if self.recipe.turns else crop

    def _load(self, position: int) -> _Loaded:
        cell, split = self.cells[position], self.description.split
        held = cell.window.padded(self._margin)
        image, measured = cell.read(held, self.biomass, self._encoding)
        in_training = np.isin(block_ids(ground_positions(cell.grid[held]), split.block_m), split.training)
        np.copyto(measured, np.nan, where=~in_training)
        centres = np.flatnonzero(~np.isnan(cell.window.view(measured[0], held))).astype(np.int32)
        layers = np.concatenate([mirror_into_gaps(image, len(BANDS)), measured])
        return _Loaded(layers, held, centres if len(centres) else np.zeros(1))
