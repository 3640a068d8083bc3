"""The variance of a sum of correlated pixel errors, in memory and time that do not grow with the zone."""

import math
from functools import cache

import numpy as np

from landgauge.physics.correlation import Correlation
from landgauge.raster.grid import Window

_CELLS = 32
_LAG_SAMPLES = 8
_MOST_LAGS = 1024


class CorrelatedSum:
    """Gathers w, each pixel's standard error times its area, and gives the double sum of w w rho.

    A zone is binned into at most 32 x 32 cells. Up to 32 pixels across, the result is exact. Beyond that, pairs in
    two cells take those cells' mean correlation, and pairs in one cell an upper bound that is exact for even w.
    """

    def __init__(self, window: Window, correlation: Correlation, pixel_size_m: tuple[float, float]) -> None:
        self._window, self._model = window, (correlation, pixel_size_m)
        self._cell = 1 << max(math.ceil(math.log2(max(window.shape) / _CELLS)), 0)
        self._sums = np.zeros((2, math.ceil(window.height / self._cell), math.ceil(window.width / self._cell)))

    def add(self, window: Window, errors: np.ndarray) -> None:
        """Add the pixels of one window of the zone."""
        row, row_offset = divmod(window.row - self._window.row, self._cell)
        col, col_offset = divmod(window.col - self._window.col, self._cell)
        binned = np.stack([errors, errors * errors])
        if self._cell > 1:
            down = _bins(row_offset, window.height, self._cell)
            binned = down.T @ binned @ _bins(col_offset, window.width, self._cell)
        self._sums[:, row : row + binned.shape[1], col : col + binned.shape[2]] += binned

    def merge(self, other: CorrelatedSum) -> None:
        """Add what another sum has gathered of the same zone."""
        self._sums += other._sums

    def variance(self) -> float:
        sums, squares = self._sums
        spectrum, reach, closest = _kernel(*self._model, self._cell)
        transformed = np.fft.rfft2(sums, (2 * _CELLS,) * 2)
        between = ((transformed.real**2 + transformed.imag**2) * spectrum).sum()
        within = np.minimum(squares * reach, squares + (sums**2 - squares) * closest).sum()
        return max(float(between + within), 0.0)


def _bins(offset: int, length: int, cell: int) -> np.ndarray:
    cells = np.arange(offset, offset + length) // cell
    return (cells[:, None] == np.arange(cells[-1] + 1)).astype(np.float32)


@cache
def _kernel(correlation: Correlation, pixel_size_m: tuple[float, float], cell: int) -> tuple[np.ndarray, float, float]:
    """The spectrum of the mean correlation between two different cells; the sum of a pixel's correlations within
    its own cell; and the correlation of neighbouring pixels."""

    def at(down: np.ndarray, across: np.ndarray) -> np.ndarray:
        return correlation(np.hypot(down[:, None] * pixel_size_m[1], across * pixel_size_m[0]))

    steps = min(cell, _LAG_SAMPLES)
    shifts = np.arange(1 - steps, steps)
    likelihood = (steps - np.abs(shifts)) / steps**2
    lags = ((np.fft.fftfreq(2 * _CELLS, 1 / (2 * _CELLS))[:, None] + shifts / steps) * cell).ravel()
    between = np.einsum(
        "aibj,i,j->ab", at(lags, lags).reshape(2 * _CELLS, len(shifts), 2 * _CELLS, -1), likelihood, likelihood
    )
    between[0, 0] = 0
    spectrum = np.fft.rfft2(between).real / between.size
    spectrum[:, 1:-1] *= 2  # the half of the spectrum that a real transform leaves out

    inner = np.arange(min(cell, _MOST_LAGS))
    pairs = (1 - inner / cell) * np.where(inner, 2, 1)
    return spectrum, float(pairs @ at(inner, inner) @ pairs), float(correlation(np.array(min(pixel_size_m))))
