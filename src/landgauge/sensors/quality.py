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
            whole = np.nan_to_num(numbers, posinf=0, neginf=0) if numbers.dtype.kind == "f" else numbers
            with np.errstate(invalid="ignore"):  # a float's nodata may not fit
                flagged |= whole.astype(np.int32) & sum(1 << bit for bit in self.bits) != 0
        return flagged


MASK_BANDS = {
    "scl": (Flagged((0, 1)), Flagged((3, 8, 9, 10))),
    "qa60": (Flagged(), Flagged(bits=(10, 11))),
    # The "clear" bit can be set on shadow, so the bits for dilated cloud, cirrus, cloud and shadow decide.
    "qa_pixel": (Flagged(bits=(0,)), Flagged(bits=(1, 2, 3, 4))),
    "fmask": (Flagged((255,)), Flagged(bits=(1, 2, 3))),
    "msk_classi_opaque": (Flagged(), Flagged((1,))),
    "msk_classi_cirrus": (Flagged(), Flagged((1,))),
    "datamask": (Flagged((0,)), Flagged()),
    "alpha": (Flagged((0,)), Flagged()),
}
"""By a quality band's name, the numbers that mean missing and those that mean cloud or shadow."""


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


@dataclass(frozen=True, eq=False)
class PolygonQuality:
    """One state inside the polygons and another outside them."""

    polygons: tuple[tuple[np.ndarray, ...], ...]
    """Each polygon is its rings of (point, x and y), the outer one first."""
    bounds: np.ndarray
    inside: int
    outside: int
    files: Sequence[RasterFile] = ()

    def states(self, grid: Grid) -> np.ndarray:
        from rasterio.features import rasterize

        west, south, east, north = grid.bounds
        near = (self.bounds[:, :2] <= (east, north)).all(axis=1) & (self.bounds[:, 2:] >= (west, south)).all(axis=1)
        states = np.full(grid.shape, self.outside, np.uint8)
        if shapes := [
            ({"type": "Polygon", "coordinates": [ring.tolist() for ring in self.polygons[index]]}, self.inside)
            for index in np.flatnonzero(near)
        ]:
            rasterize(shapes, out=states, transform=grid.transform)
        return states


def dilate(mask: np.ndarray, radius: int) -> np.ndarray:
    """Widen a mask by `radius` pixels on each side. The result loses that many pixels at each edge."""
    for _ in range(2):
        reach = 1
        while reach < 2 * radius + 1:
            step = min(reach, 2 * radius + 1 - reach)
            mask = mask[:-step] | mask[step:]
            reach += step
        mask = mask.T
    return mask
