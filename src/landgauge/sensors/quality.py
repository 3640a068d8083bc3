"""Quality layers: which pixels of a scene are missing, and which are cloud or its shadow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Grid, Window
from landgauge.raster.resample import resample

CLEAR, MISSING, CLOUD = 0, 1, 2


class QualityLayer(Protocol):
    @property
    def files(self) -> Sequence[RasterFile]: ...

    def states(self, grid: Grid) -> np.ndarray:
        """`CLEAR`, `MISSING` or `CLOUD` for each pixel of `grid`."""


@dataclass(frozen=True)
class Flagged:
    """Stored numbers that equal one of `values`, or have one of `bits` set (0 is the lowest)."""

    values: tuple[int, ...] = ()
    bits: tuple[int, ...] = ()

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        flagged = np.zeros(numbers.shape, bool)
        for value in self.values:
            flagged |= numbers == value
        if self.bits:
            flagged |= numbers.astype(np.int32) & sum(1 << bit for bit in self.bits) != 0
        return flagged


@dataclass(frozen=True)
class QualityBand:
    """A raster of classes or bit flags, on any grid. Ground that it does not cover is missing."""

    file: RasterFile
    index: int = 1
    missing: Flagged = Flagged()
    cloud: Flagged = Flagged()

    @property
    def files(self) -> Sequence[RasterFile]:
        return (self.file,)

    def states(self, grid: Grid) -> np.ndarray:
        states = resample(self._read, 1, self.file.grid, grid, "nearest")[0]
        np.copyto(states, MISSING, where=np.isnan(states))
        return states

    def _read(self, window: Window) -> np.ndarray:
        numbers = self.file.read([self.index], window)
        missing = self.missing(numbers)
        return (missing * np.uint8(MISSING) + (self.cloud(numbers) & ~missing) * np.uint8(CLOUD)).astype(np.float32)


def grow(mask: np.ndarray, radius: int) -> np.ndarray:
    """Widen a mask by `radius` pixels on each side. The result loses that many pixels at each edge."""
    for _ in range(2):
        reach = 1
        while reach < 2 * radius + 1:
            step = min(reach, 2 * radius + 1 - reach)
            mask = mask[:-step] | mask[step:]
            reach += step
        mask = mask.T
    return mask
