"""From a network's three quantiles of height to a calibrated distribution and a 90% interval."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from landgauge.physics.allometry import QUANTILES

Z90 = NormalDist().inv_cdf(0.95)
TREE_M = 2.0
_LEAST_REACH_M = 0.1
_FEWEST_PIXELS = 50

# What a model gets wrong on ground unlike its own cannot be measured on its own ground. These two were set by
# leaving sites and strips out of training (docs/uncertainty.md).
TRANSFER_WIDENING = 0.5
"""The share by which a pixel's interval grows on wholly new ground."""
TRANSFER_BIAS = 0.75
"""The standard error of the logarithm of a total there."""


@dataclass(frozen=True)
class Stretch:
    """Factors on the distance from the median to the low and to the high quantile."""

    low: float = 1.0
    high: float = 1.0

    def apply(self, quantiles: Any, widening: np.ndarray | float = 1.0) -> tuple[Any, Any]:
        """Of arrays or tensors."""
        below, above = _reaches(quantiles)
        return (quantiles[1] - self.low * widening * below).clip(0), quantiles[1] + self.high * widening * above

    def undo(self, stretched: np.ndarray, widening: np.ndarray | float = 1.0) -> np.ndarray:
        """The network's quantiles again. A low bound that was cut off at 0 comes back a little high."""
        low, median, high = stretched
        below, above = (median - low) / (self.low * widening), (high - median) / (self.high * widening)
        return np.stack([median - below + _LEAST_REACH_M, median, median + above - _LEAST_REACH_M])

    @classmethod
    def fit(cls, quantiles: np.ndarray, true: np.ndarray, *groups: np.ndarray) -> Stretch:
        """The least factors that leave at most 5% of each group of pixels beyond each bound."""
        below, above = _reaches(quantiles)
        usable = [group for group in groups if group.sum() >= _FEWEST_PIXELS] or [np.ones(true.shape, bool)]
        needed = (quantiles[1] - true) / below, (true - quantiles[1]) / above
        return cls(
            *(max(0.1, *(float(np.quantile(side[group], QUANTILES[-1])) for group in usable)) for side in needed)
        )


def novelty(unfamiliar: np.ndarray, remoteness: np.ndarray) -> np.ndarray:
    """From 0 on ground like the training ground and beside it, to 1 on ground unlike it or far from it."""
    return np.maximum(unfamiliar, remoteness)


def widening(novel: np.ndarray) -> np.ndarray:
    return 1 + TRANSFER_WIDENING * novel


def _reaches(quantiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The quantiles are learned separately, and can cross."""
    low, median, high = quantiles
    return (median - low).clip(0) + _LEAST_REACH_M, (high - median).clip(0) + _LEAST_REACH_M
