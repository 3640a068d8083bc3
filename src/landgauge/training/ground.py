"""The labelled ground, cut into cells, and a survey of it that does not grow with its size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.mapping.biomass import Biomass
from landgauge.mapping.fit import grid_at
from landgauge.mapping.frames import with_frames
from landgauge.models.description import BANDS, Encoding, Split
from landgauge.raster.blocks import ground_positions
from landgauge.raster.grid import Grid, Window
from landgauge.raster.loop import run_blocks
from landgauge.raster.resample import read_mirrored, resample
from landgauge.training.footprints import Footprints
from landgauge.training.pairs import Pair
from landgauge.training.target_raster import TargetRaster

CELL = 256
_MOST_SURVEYED_PIXELS = 1 << 21
_LEAST_SURVEYED_PER_CELL = 4
_FEWEST_POINTS = 100


@dataclass(frozen=True)
class Cell:
    """A window of one pair, on a grid with the model's pixel size."""

    pair: Pair
    grid: Grid
    window: Window

    def read(self, window: Window, biomass: Biomass, encoding: Encoding | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The network's input, mirrored beyond its edges, and the measured variables, NaN unless both are valid."""

        def read_input(part: Window) -> np.ndarray:
            imagery, grid = self.pair.imagery, self.grid[part]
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
class Survey:
    """A random sample of the labelled pixels: all of them, up to two million. The last axis runs over pixels."""

    cells: Sequence[Cell]
    owners: np.ndarray
    """The position in `cells` of each pixel's cell."""
    weights: np.ndarray
    """How many labelled pixels each one stands for."""
    positions: np.ndarray
    image: np.ndarray
    measured: np.ndarray


def kept_apart(cells: Sequence[Cell], split: Split) -> list[Cell]:
    """The same cells, in which no point's footprint labels both training and validation ground."""
    pairs = {id(cell.pair): cell.pair for cell in cells}
    for key, pair in pairs.items():
        if isinstance(pair.heights, Footprints):
            pairs[key] = replace(pair, heights=replace(pair.heights, split=split))
    return [replace(cell, pair=pairs[id(cell.pair)]) for cell in cells]


def footprint(pair: Pair, pixel_size_m: float) -> tuple[Grid, Window]:
    grid = grid_at(pair.imagery.grid, pixel_size_m)
    return grid, grid.overlap(pair.extent) or grid.window


def survey(pairs: Sequence[Pair], pixel_size_m: float, biomass: Biomass) -> Survey:
    """Read every pair once, which also finds damaged files and wrong units before any training."""
    scattered = [len(pair.heights.shapes) for pair in pairs if isinstance(pair.heights, Footprints)]
    if scattered and sum(scattered) < _FEWEST_POINTS:
        raise LandgaugeError(
            f"{pairs[0].heights} has {sum(scattered)} usable heights on the imagery, too few to both train a model and "
            f"measure its errors. Give {_FEWEST_POINTS} or more."
        )
    cells = []
    for pair in pairs:
        grid, shared = footprint(pair, pixel_size_m)
        cells += [Cell(pair, grid, window) for window in shared.split(CELL, CELL)]
    quota = max(_MOST_SURVEYED_PIXELS // len(cells), _LEAST_SURVEYED_PER_CELL)

    def sample(position: int) -> tuple[np.ndarray, ...]:
        cell = cells[position]
        image, measured = cell.read(cell.window, biomass)
        labelled = np.flatnonzero(~np.isnan(measured[0]))
        chosen = np.random.default_rng(position).permutation(labelled)[:quota]
        layers = (ground_positions(cell.grid[cell.window]), image, measured)
        weights = np.full(len(chosen), len(labelled) / max(len(chosen), 1))
        return np.full(len(chosen), position), weights, *(part.reshape(len(part), -1)[:, chosen] for part in layers)

    samples = list(run_blocks(sample, range(len(cells)), label="Reading"))
    for pair in pairs:
        pair.heights.verify()
    found = Survey(cells, *(np.concatenate(parts, axis=-1) for parts in zip(*samples, strict=True)))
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
