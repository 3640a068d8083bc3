"""What happens to one square tile of a map: compression, halving for overviews, and statistics."""

import math
from dataclasses import dataclass

import imagecodecs
import numpy as np

TILE = 256


def encode(tile: np.ndarray) -> bytes | bytearray:
    """ZSTD after TIFF's floating-point predictor, which NumPy applies twice as fast as imagecodecs."""
    planes = np.ascontiguousarray(tile.view(np.uint8).reshape(TILE, TILE, 4)[:, :, ::-1].transpose(0, 2, 1))
    rows = planes.reshape(TILE, -1)
    differences = np.empty_like(rows)
    np.subtract(rows.ravel()[1:], rows.ravel()[:-1], out=differences.ravel()[1:])
    differences[:, 0] = rows[:, 0]
    return imagecodecs.zstd_encode(differences, level=1)  # type: ignore[arg-type]


def halve(layer: np.ndarray) -> np.ndarray:
    """The mean of the valid pixels in each 2 x 2 square."""
    means = _sum_squares(layer)
    means *= 0.25
    rows, cols = np.divmod(np.flatnonzero(np.isnan(means)), means.shape[1])
    if len(rows) > means.size // 16:
        valid = ~np.isnan(layer)
        with np.errstate(invalid="ignore"):
            return _sum_squares(np.where(valid, layer, 0)) / _sum_squares(valid.view(np.uint8))
    if len(rows):
        squares = layer.reshape(len(means), 2, -1, 2)[rows, :, cols]
        with np.errstate(invalid="ignore"):
            means[rows, cols] = np.nansum(squares, axis=(1, 2)) / (squares == squares).sum(axis=(1, 2))
    return means


def _sum_squares(layer: np.ndarray) -> np.ndarray:
    pairs = layer[0::2] + layer[1::2]
    return pairs[:, 0::2] + pairs[:, 1::2]


@dataclass(frozen=True)
class Statistics:
    """Moments of the valid pixels; those of separate blocks add up."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    least: float = math.inf
    most: float = -math.inf

    @classmethod
    def of(cls, layer: np.ndarray) -> "Statistics":
        values = layer.ravel()
        if np.isnan(least := values.min()):
            values = values[values == values]
            if not values.size:
                return cls()
            least = values.min()
        # Squares about the block's own mean keep float32 from cancelling.
        mean = float(np.einsum("i->", values)) / values.size
        deviations = values - mean
        drift, spread = float(np.einsum("i->", deviations)), float(np.einsum("i,i->", deviations, deviations))
        total, squares = mean * values.size + drift, spread + 2 * mean * drift + mean**2 * values.size
        return cls(values.size, total, squares, float(least), float(values.max()))

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(
            self.count + other.count,
            self.total + other.total,
            self.squares + other.squares,
            min(self.least, other.least),
            max(self.most, other.most),
        )

    def summary(self, pixels: int) -> dict[str, float]:
        """Under GDAL's names for them."""
        found = {"valid_percent": 100 * self.count / pixels}
        if self.count:
            mean = self.total / self.count
            deviation = math.sqrt(max(self.squares / self.count - mean**2, 0))
            found |= {"minimum": self.least, "maximum": self.most, "mean": mean, "stddev": deviation}
        return found
