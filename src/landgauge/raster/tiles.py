"""What happens to one square tile of a map: compression, halving for overviews, and statistics."""

import math
from compression import zstd
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

TILE = 256
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


type Encoded = bytes | bytearray | memoryview


def encode(tile: np.ndarray) -> Encoded:
    words = tile.view(np.uint32)
    if words[0, 0] == words[-1, -1] == words[0, -1] and words.min() == words.max():
        return _encode_constant(int(words[0, 0]))
    return _encode_words(words)


@lru_cache(maxsize=256)
def _encode_constant(word: int) -> Encoded:
    return _encode_words(np.full((TILE, TILE), word, np.uint32))


def _encode_words(words: np.ndarray) -> Encoded:
    """ZSTD after TIFF's floating-point predictor, which NumPy applies several times as fast as imagecodecs."""
    padded = np.zeros(TILE * TILE + 1, np.uint32)
    padded[:-1].reshape(TILE, TILE)[:] = words
    planes = np.empty((TILE, 4, TILE), np.uint8)
    for byte in range(4):
        # Narrowing words that start at this byte picks it out with vector instructions; a strided copy has none.
        shifted = padded.view(np.uint8)[byte : byte + words.nbytes].view(np.uint32)
        planes[:, 3 - byte] = shifted.astype(np.uint8).reshape(TILE, TILE)
    rows = planes.reshape(TILE, -1)
    differences = np.empty_like(rows)
    np.subtract(rows.ravel()[1:], rows.ravel()[:-1], out=differences.ravel()[1:])
    differences[:, 0] = rows[:, 0]
    return _compress(differences)


def encode_codes(tile: np.ndarray, codes: np.ndarray) -> Encoded:
    """From positions in `codes`, whose last is for nodata."""
    return _compress(codes[np.nan_to_num(tile, nan=-1).astype(np.intp)])


def _compress(values: np.ndarray) -> Encoded:
    """Return a ZSTD frame that ends in a checksum, which any reader's decoder verifies."""
    return zstd.compress(values.data, options=_ZSTD_OPTIONS)


def thin(layer: np.ndarray) -> np.ndarray:
    """Every other pixel, since classes cannot be averaged."""
    return layer[::2, ::2]


def halve(layer: np.ndarray) -> np.ndarray:
    """The mean of each 2 x 2 square, down and then across, skipping missing pixels at each step."""
    pairs = _twice_the_mean(layer[0::2], layer[1::2])
    means = _twice_the_mean(pairs[:, 0::2].copy(), pairs[:, 1::2].copy())
    means *= 0.25
    return means


def _twice_the_mean(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """fmin and fmax skip NaN without a branch, so clouds cost nothing."""
    total = np.fmin(first, second)
    total += np.fmax(first, second)
    return total


@dataclass(frozen=True)
class Statistics:
    """Moments of the valid pixels; those of separate blocks add up."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    least: float = math.inf
    most: float = -math.inf
    of_classes: bool = False
    """Classes have no mean or range."""

    @classmethod
    def of(cls, layer: np.ndarray) -> Statistics:
        values = layer.ravel()
        least, most = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        if math.isnan(least):
            return cls()
        count = np.count_nonzero(values == values)
        # Measured from the minimum, which keeps float32 from cancelling and lets fmax turn NaN into 0.
        above = values - least
        rows = above.reshape(len(layer), -1)
        np.fmax(rows, np.zeros_like(rows[0]), out=rows)
        drift, spread = (float(np.vecdot(rows, other).sum(dtype=float)) for other in (np.ones_like(rows[0]), rows))
        return cls(int(count), least * count + drift, spread + 2 * least * drift + least**2 * count, least, most)

    def __add__(self, other: Statistics) -> Statistics:
        return Statistics(
            self.count + other.count,
            self.total + other.total,
            self.squares + other.squares,
            min(self.least, other.least),
            max(self.most, other.most),
            self.of_classes,
        )

    def summary(self, pixels: int) -> dict[str, float]:
        """Under GDAL's names for them."""
        found = {"valid_percent": 100 * self.count / pixels}
        if self.count and not self.of_classes:
            mean = self.total / self.count
            deviation = math.sqrt(max(self.squares / self.count - mean**2, 0))
            found |= {"minimum": self.least, "maximum": self.most, "mean": mean, "stddev": deviation}
        return found
