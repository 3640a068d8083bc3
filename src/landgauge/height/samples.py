"""What a height model learns from: its pairs cut into cells, a sample of their labels, and batches of random crops.

The sample does not grow with the labelled area. A batch depends only on the seed and its step, so a run can be
resumed. Only batches need torch, which `landgauge pairs` therefore never loads.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from cachetools import LRUCache, cachedmethod

from landgauge.carbon.biomass import Biomass
from landgauge.errors import LandgaugeError
from landgauge.height.compatibility import grid_at, with_frames
from landgauge.height.pairs import Pair
from landgauge.height.point_labels import PointLabels
from landgauge.measurements.rasters import TargetRaster
from landgauge.models.spec import BANDS, BlockSplit, EncoderBackboneSpec, HeightModelSpec
from landgauge.physics.variables import VARIABLES
from landgauge.raster.earth_blocks import block_ids, ground_positions
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.raster.parallel import run_blocks
from landgauge.raster.resample import mirror_into_gaps, read_mirrored, resample
from landgauge.sensors.composite import scenes_of
from landgauge.training.augment import random_gains
from landgauge.training.recipes import Recipe

if TYPE_CHECKING:
    import torch

_DISPLAY_SCALE = 1 / 255
_CELL = 256
_MAX_SURVEYED_PIXELS = 1 << 21
_MIN_SURVEYED_PER_CELL = 4
_MIN_POINTS = 100
_CACHE_BYTES = 512 << 20
_CACHE_LOCK = threading.Lock()  # shared, since a sampler with a lock of its own could not be pickled
_CROPS_PER_NEW_CELL = 8


def nominal_scale(pairs: Sequence[Pair], recipe: Recipe) -> float | None:
    """Return the scale that gives SAVI and EVI targets from 8-bit display values, or None if none is needed."""
    learns_scaled = any(VARIABLES[name].needs_reflectance for name in recipe.loss_weights)
    if not learns_scaled or pairs[0].imagery.unit.is_reflectance:
        return None
    for scene in (scene for pair in pairs for scene in scenes_of(pair.imagery)):
        band = scene.bands[0]
        if band.file.header.bands[band.index - 1].dtype != "uint8":
            raise LandgaugeError(
                f"SAVI and EVI are among the targets and need reflectance, and {scene} is {scene.unit}. "
                "Pass the --scale (and --offset) that turn its numbers into reflectance."
            )
    return _DISPLAY_SCALE


def scored_values(
    variables: Sequence[str], image: np.ndarray, measured: Mapping[str, np.ndarray], nominal_scale: float | None
) -> dict[str, np.ndarray]:
    """Return the true values of the variables that these labels can judge, with the labels themselves.

    The labels come too because height decides which pixels count.
    """
    known = [name for name in variables if name in measured or (name in VARIABLES and "height" in measured)]
    return true_values(known, image, measured, nominal_scale) | dict(measured)


def true_values(
    names: Sequence[str], image: np.ndarray, measured: Mapping[str, np.ndarray], nominal_scale: float | None
) -> dict[str, np.ndarray]:
    """Return each variable's true values. Indices are computed only where there is a height, to share its split."""
    if all(name in measured for name in names):
        return {name: measured[name] for name in names}
    scaled = np.where(np.isnan(measured["height"]), np.nan, image * (nominal_scale or 1))
    bands = dict(zip(BANDS, scaled, strict=True))
    return {name: measured[name] if name in measured else VARIABLES[name].compute(bands) for name in names}


@dataclass(frozen=True)
class TrainingWindow:
    """A window of one pair, on a grid with the model's pixel size."""

    pair: Pair
    grid: Grid
    window: PixelWindow

    def read(
        self, window: PixelWindow, biomass: Biomass, encoding: EncoderBackboneSpec | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Read the network's input, mirrored beyond its edges, and the labels, which are NaN where it is missing."""
        imagery = self.pair.imagery

        def read_input(part: PixelWindow) -> np.ndarray:
            grid = self.grid[part]
            broad = resample(partial(imagery.read_window, BANDS), len(BANDS), imagery.grid, grid)
            return with_frames(broad, imagery, encoding, grid)

        image = read_mirrored(read_input, self.grid, window)
        measured = np.full((len(self.pair.measured), *window.shape), np.nan, np.float32)
        labelled = self.grid.overlap(self.pair.extent) if self.pair.tile else None
        inside = window.intersection(labelled or self.grid.window)
        assert inside is not None
        layers = self.pair.heights.read_onto(self.grid[inside], biomass)
        inside.view(measured, window)[:] = [layers[name] for name in self.pair.measured]
        np.copyto(measured, np.nan, where=np.isnan(image[: len(BANDS)]).any(axis=0))
        return image, measured


@dataclass(frozen=True)
class LabelSample:
    """A random sample of the labelled pixels: all of them, up to two million. The last axis runs over pixels."""

    cells: Sequence[TrainingWindow]
    owners: np.ndarray
    """The position in `cells` of each pixel's cell."""
    weights: np.ndarray
    """How many labelled pixels each one stands for."""
    positions: np.ndarray
    image: np.ndarray
    measured: np.ndarray


def separate_footprints(cells: Sequence[TrainingWindow], split: BlockSplit) -> list[TrainingWindow]:
    """Return the same cells, such that no point's footprint labels both training and validation pixels."""
    pairs = {id(cell.pair): cell.pair for cell in cells}
    for key, pair in pairs.items():
        if isinstance(pair.heights, PointLabels):
            pairs[key] = replace(pair, heights=replace(pair.heights, split=split))
    return [replace(cell, pair=pairs[id(cell.pair)]) for cell in cells]


def pair_footprint(pair: Pair, pixel_size_m: float) -> tuple[Grid, PixelWindow]:
    """Return the imagery's grid at the model's pixel size, and the window of it that has labels."""
    grid = grid_at(pair.imagery.grid, pixel_size_m)
    return grid, grid.overlap(pair.extent) or grid.window


def sample_labels(pairs: Sequence[Pair], pixel_size_m: float, biomass: Biomass) -> LabelSample:
    """Read every pair once, which also finds damaged files and wrong units before any training."""
    scattered = [len(pair.heights.shapes) for pair in pairs if isinstance(pair.heights, PointLabels)]
    if scattered and sum(scattered) < _MIN_POINTS:
        raise LandgaugeError(
            f"{pairs[0].heights} has {sum(scattered)} usable heights on the imagery, too few to both train a model and "
            f"measure its errors. Give {_MIN_POINTS} or more."
        )
    cells = []
    for pair in pairs:
        grid, footprint = pair_footprint(pair, pixel_size_m)
        cells += [TrainingWindow(pair, grid, window) for window in footprint.split(_CELL, _CELL)]
    quota = max(_MAX_SURVEYED_PIXELS // len(cells), _MIN_SURVEYED_PER_CELL)

    def sample(position: int) -> tuple[np.ndarray, ...]:
        cell = cells[position]
        image, measured = cell.read(cell.window, biomass)
        labelled = np.flatnonzero(~np.isnan(measured[0]))
        chosen = np.random.default_rng(position).permutation(labelled)[:quota]
        layers = (ground_positions(cell.grid[cell.window]), image, measured)
        weights = np.full(len(chosen), len(labelled) / max(len(chosen), 1))
        values = [layer.reshape(len(layer), -1)[:, chosen] for layer in layers]
        return np.full(len(chosen), position), weights, *values

    samples = list(run_blocks(sample, range(len(cells)), label="Reading"))
    for pair in pairs:
        pair.heights.verify()
    found = LabelSample(cells, *(np.concatenate(parts, axis=-1) for parts in zip(*samples, strict=True)))
    if not len(found.owners):
        raise LandgaugeError(
            f"No pixel is valid in both {pairs[0].imagery} and {pairs[0].heights}: where they overlap, one is all "
            "cloud or nodata. Give heights under clear imagery."
        )
    if isinstance(pairs[0].heights, TargetRaster) and not np.ptp(found.measured):
        raise LandgaugeError(
            f"{pairs[0].heights} is {found.measured[0, 0]:g} on all of the imagery, so there is nothing to learn. "
            "Give a raster that varies there. In 8 bits 255 is fill, so store a mask as 0 and 1."
        )
    return found


class CropBatch(NamedTuple):
    """One step's crops of the network's input, with their labels."""

    image: torch.Tensor
    targets: dict[str, torch.Tensor]
    """(batch, row, column) for each variable, NaN where there is no label."""


class _LoadedCell(NamedTuple):
    """A cell in memory, with a margin for the crops at its edges."""

    layers: np.ndarray
    extent: PixelWindow
    centres: np.ndarray
    """Flat positions, within the cell, of its training pixels."""


@dataclass
class CropSampler:
    """The training batches, indexed by step. Crops are centred on labelled pixels of the training blocks."""

    cells: list[TrainingWindow]
    weights: np.ndarray
    """How many training labels each cell has."""
    description: HeightModelSpec
    biomass: Biomass
    recipe: Recipe
    seed: int

    def __post_init__(self) -> None:
        self._measured = self.cells[0].pair.measured
        self._layers = self.description.architecture.input_layers
        self._encoding = self.description.architecture.encoding
        self._margin = int(self.recipe.crop * self.recipe.zoom) // 2 + 1
        side = min(_CELL, max(max(cell.window.shape) for cell in self.cells)) + 2 * self._margin
        cell_bytes = side**2 * 4 * (self._layers + len(self._measured))
        self._capacity = max(_CACHE_BYTES // cell_bytes, 4)
        self._cache: LRUCache[object, _LoadedCell] = LRUCache(self._capacity)
        self._order = np.random.default_rng(self.seed).permutation(len(self.cells))

    @property
    def covered_pixels(self) -> float:
        """The area that the crops must cover to meet every label. Scattered ones are spread over whole cells."""
        if self.description.heights.source == "raster":
            return float(self.weights.sum())
        return sum(
            min(cell.window.area, count * self.recipe.crop**2)
            for cell, count in zip(self.cells, self.weights, strict=True)
        )

    def __getitem__(self, step: int) -> CropBatch:
        import torch

        random = np.random.default_rng([self.seed, step])
        pool = self._pool(step)
        chosen = random.choice(pool, self.recipe.batch_size, p=self.weights[pool] / self.weights[pool].sum())
        crops = np.stack([self._crop(position, random) for position in chosen], axis=1)
        image = crops[: self._layers]
        broad = image[: len(BANDS)]
        measured = dict(zip(self._measured, crops[self._layers :], strict=True))
        targets = true_values(self.description.learned, broad, measured, self.description.inputs.nominal_scale)
        if self.recipe.jitter:
            image_gains, band_gains = random_gains(random, self.recipe.jitter, broad.shape[:2], band_axis=0)
            broad *= band_gains
            if self._encoding:
                image[len(BANDS) : len(BANDS) + self._encoding.band_layers] *= image_gains
        tensors = {name: torch.from_numpy(values) for name, values in targets.items()}
        return CropBatch(torch.from_numpy(image).transpose(0, 1), tensors)

    def _pool(self, step: int) -> np.ndarray:
        """Return the cells that a step draws from. When they do not all fit in memory, the pool rolls through them."""
        if len(self.cells) <= self._capacity:
            return self._order
        start = step * self.recipe.batch_size // _CROPS_PER_NEW_CELL
        return self._order.take(range(start, start + self._capacity * 3 // 4), mode="wrap")

    def _crop(self, position: int, random: np.random.Generator) -> np.ndarray:
        import torch

        cell = self.cells[position]
        loaded = self._load(position)
        row, col = divmod(int(random.choice(loaded.centres)), cell.window.width)
        side = self.recipe.crop
        if self.recipe.zoom > 1 and random.random() < 0.5:
            side = round(side * self.recipe.zoom ** random.uniform(-1, 1))
        window = PixelWindow(cell.window.row + row - side // 2, cell.window.col + col - side // 2, side, side)
        crop = window.view(loaded.layers, loaded.extent)
        if side != self.recipe.crop:
            zoomed = torch.nn.functional.interpolate(torch.from_numpy(crop)[None], self.recipe.crop, mode="bilinear")
            crop = zoomed[0].numpy()
        if self.recipe.turns:
            crop = np.rot90(crop, int(random.integers(4)), (1, 2))
        return crop

    @cachedmethod(attrgetter("_cache"), lock=lambda _: _CACHE_LOCK)
    def _load(self, position: int) -> _LoadedCell:
        cell = self.cells[position]
        split = self.description.split
        extent = cell.window.padded(self._margin)
        image, measured = cell.read(extent, self.biomass, self._encoding)
        ids = block_ids(ground_positions(cell.grid[extent]), split.block_m)
        np.copyto(measured, np.nan, where=~np.isin(ids, split.training))
        labelled = ~np.isnan(cell.window.view(measured[0], extent))
        centres = np.flatnonzero(labelled).astype(np.int32)
        layers = np.concatenate([mirror_into_gaps(image, len(BANDS)), measured])
        return _LoadedCell(layers, extent, centres if len(centres) else np.zeros(1))
