"""Random gains, which stand for another day's light."""

import numpy as np


def random_gains(
    random: np.random.Generator, jitter: float, shape: tuple[int, int], *, band_axis: int
) -> tuple[np.ndarray, np.ndarray]:
    """For `shape` bands and images: the gain that an image's bands share, and each band's, which is near it."""
    one_band = tuple(1 if axis == band_axis else length for axis, length in enumerate(shape))
    shared, each = (random.normal(size=(*size, 1, 1)) for size in (one_band, shape))
    return np.exp(jitter * shared, dtype=np.float32), np.exp(jitter * (shared + each / 4), dtype=np.float32)
