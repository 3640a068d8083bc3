"""Which of a location's dates stand for it when a model takes fewer, and which pixels they leave unseen."""

import numpy as np


def evenly_spaced(held: int, count: int) -> list[int]:
    """Positions from the first to the last, rounded down as in the paper; one alone is the middle one."""
    if held <= count:
        return list(range(held))
    return [(held - 1) // 2] if count == 1 else [step * (held - 1) // (count - 1) for step in range(count)]


def missing_pixels(images: np.ndarray) -> np.ndarray:
    """Where no band of (..., band, row, column) has a value."""
    return np.isnan(np.fmax.reduce(images, axis=-3))


def unseen_pixels(frames: np.ndarray, horizon: str) -> np.ndarray:
    """Where nothing can be told: a change needs both its frames, and any other task one."""
    missing = missing_pixels(frames)
    return np.asarray(missing.any(axis=0) if horizon == "change" else missing.all(axis=0))
