"""Bilinear interpolation from one grid to another. GDAL's warper takes longer to set up than this takes to finish."""

import numpy as np

from landgauge.raster.grid import Grid

_CACHED_VALUES = 1 << 17
_LATTICE = 16  # pixels between exactly projected points
_NUDGE = 1e-6  # settles centres that fall exactly on an edge the same way in every block


class Interpolation:
    """The source reaches past the target on every side."""

    def __init__(self, source: Grid, target: Grid) -> None:
        self._shape, self._source = target.shape, source
        step = ~source.transform @ target.transform
        self._keeps_rows = not (step.b or step.d) and source.crs == target.crs
        down, across = (np.arange(length) + 0.5 for length in target.shape)
        if self._keeps_rows:
            self._rows, self._cols = step.f + step.e * down[:, None], step.c + step.a * across
        else:
            knots = [np.linspace(0, length, length // _LATTICE + 2) for length in target.shape]
            rows, cols = np.meshgrid(*knots, indexing="ij")
            xs, ys = target.coordinates(cols.ravel(), rows.ravel())
            exact = source.pixels_of(xs, ys, target.crs)
            exact = np.nan_to_num(exact, posinf=0, neginf=0).reshape(2, *rows.shape)
            self._cols, self._rows = _hats(down, knots[0]) @ exact @ _hats(across, knots[1]).T

    def under_centres(self, layer: np.ndarray) -> np.ndarray:
        rows, cols = ((at + _NUDGE).astype(np.intp) for at in (self._rows, self._cols))
        return layer.take(rows * self._source.width + cols, mode="clip")

    def __call__(self, values: np.ndarray) -> np.ndarray:
        (above, down), (left, across) = _before(self._rows), _before(self._cols)
        moved = np.empty((len(values), *self._shape), np.float32)
        width, group = self._source.width, max(_CACHED_VALUES // self._source.window.area, 1)
        for first in range(0, len(values), group):
            layers = values[first : first + group].astype(np.float32, copy=False)
            if self._keeps_rows:
                upper, lower = _runs(above[:, 0])
                rows = _blend(layers[:, upper], layers[:, lower], down)
                sides = [rows[..., run] for run in _runs(left)]
            else:
                flat, corner = layers.reshape(len(layers), -1), above * width + left
                near = [flat.take(corner + step, axis=1, mode="clip") for step in (0, 1, width, width + 1)]
                sides = [_blend(near[side], near[side + 2], down) for side in (0, 1)]
            _blend(sides[0], sides[1], across, moved[first : first + group])
        return moved


def _hats(positions: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """The weight of each of these evenly spaced knots at each position."""
    return np.maximum(1 - np.abs(positions[:, None] - knots) / knots[1], 0)


def _before(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pixel whose centre comes before each position, and the weight of the one after."""
    before = np.floor(positions - 0.5)
    return before.astype(np.intp), (positions - 0.5 - before).astype(np.float32)


def _runs(before: np.ndarray) -> tuple[slice, slice] | tuple[np.ndarray, np.ndarray]:
    """Consecutive pixels are taken as a view, with no copy."""
    if (np.diff(before) == 1).all():
        return slice(before[0], before[-1] + 1), slice(before[0] + 1, before[-1] + 2)
    return before, before + 1


def _blend(first: np.ndarray, second: np.ndarray, weights: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    blended = np.subtract(second, first, out=out)
    blended *= weights
    blended += first
    return blended
