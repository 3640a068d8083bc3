"""MERGED: rewrite this docstring.

From a network's three quantiles of height to a calibrated distribution and a 90% interval.

A model's heights, held within reach of those that it learned from.

How map errors hang together in space, and how to estimate that from patches of known errors.
"""

import datetime as dt
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from landgauge.physics.allometry import QUANTILES

Z90 = NormalDist().inv_cdf(0.95)
TREE_M = 2.0
SAME_SEASON = dt.timedelta(days=45)
"""Dates no further apart in the year than this count as one season."""
_MIN_REACH_M = 0.1
_MIN_PIXELS = 50
# What a model gets wrong on ground unlike its own cannot be measured on its own ground. These two were set by
# leaving sites and strips out of training (docs/uncertainty.md).
TRANSFER_WIDENING = 0.5
"""The share by which a pixel's interval grows on wholly new ground."""
TRANSFER_BIAS = 0.75
"""The standard error of the logarithm of a total there."""
HEIGHT_MARGIN = 1.5
"""No prediction exceeds the top of the measured heights by more than this factor."""
_MIN_CEILING_STDS = 4
_RANGES_PIXELS = (1, 2, 4, 8, 16, 32, 64)
_MAX_POINTS, _MIN_PAIRS = 2000, 8
_LAG_EDGES_PIXELS = (0.5, 1.2, 2.2, 3.2, 4.5, 6.5, 9, 13, 18, 25, 35, 50, 70, 100)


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
        return np.stack([median - below + _MIN_REACH_M, median, median + above - _MIN_REACH_M])

    @classmethod
    def fit(cls, quantiles: np.ndarray, true: np.ndarray, *groups: np.ndarray) -> Stretch:
        """The least factors that leave at most 5% of each group of pixels beyond each bound."""
        below, above = _reaches(quantiles)
        usable = [group for group in groups if group.sum() >= _MIN_PIXELS] or [np.ones(true.shape, bool)]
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
    return (median - low).clip(0) + _MIN_REACH_M, (high - median).clip(0) + _MIN_REACH_M


@dataclass(frozen=True)
class BoundedHeights:
    """Turns a network's low, median and high quantile, as arrays or tensors, into the heights of a map.

    A network extrapolates without limit on imagery unlike its own, and biomass is a power of the result.
    """

    distribution: Stretch
    interval: Stretch
    ceiling_m: float

    def spread(self, quantiles: Any) -> tuple[Any, Any, Any]:
        """Return the three heights over which biomass is averaged. The middle one is the map's height."""
        quantiles = self._lowered(quantiles)
        low, high = self.distribution.apply(quantiles)
        return low, quantiles[1], high.clip(max=self.ceiling_m)

    def bounds(self, quantiles: Any, widening: Any = 1.0) -> tuple[Any, Any]:
        """Return the 90% interval. New ground may have taller trees, so its ceiling widens with the interval."""
        low, high = self.interval.apply(self._lowered(quantiles), widening)
        return low, high.clip(max=self.ceiling_m * widening)

    def _lowered(self, quantiles: Any) -> list[Any]:
        """Scale down the pixels whose median passes the ceiling, so that they keep an interval below it."""
        excess = (quantiles[1] / self.ceiling_m).clip(min=1)
        return [quantile / excess for quantile in quantiles]


def height_ceiling_m(top_m: float, mean_m: float = 0.0, std_m: float = 0.0) -> float:
    """Return the greatest height that a model may predict.

    Older models took `top_m` from their validation blocks alone. The mean and standard deviation of the training
    heights keep the ceiling up where those blocks had no tall trees.
    """
    return max(HEIGHT_MARGIN * top_m, mean_m + _MIN_CEILING_STDS * std_m)


@dataclass(frozen=True)
class Correlation:
    """A sum of exponentials of distance. What the weights leave of 1 is independent from pixel to pixel."""

    ranges_m: tuple[float, ...] = ()
    weights: tuple[float, ...] = ()

    def __call__(self, distance_m: np.ndarray) -> np.ndarray:
        total = np.zeros(np.shape(distance_m))
        for range_m, weight in zip(self.ranges_m, self.weights, strict=True):
            total += weight * np.exp(-distance_m / range_m)
        return np.where(distance_m == 0, 1.0, total)


@dataclass(frozen=True)
class ErrorModel:
    factor: float
    """Turns a pixel's nominal error into its standard deviation."""
    correlation: Correlation
    bias: float
    """The relative standard error that every pixel shares, and that no amount of area averages away."""


class ErrorPatch(NamedTuple):
    """Two-dimensional layers of the same ground, NaN where unknown."""

    mapped: np.ndarray
    true: np.ndarray
    nominal_error: np.ndarray


def fit_errors(patches: Sequence[ErrorPatch], pixel_size_m: tuple[float, float]) -> ErrorModel | None:
    """None if the patches hold nothing to measure an error against.

    The bias is the observed offset of the total, with that offset's own jackknife error over the patches.
    """
    known = [ErrorPatch(*np.where(np.isnan(np.sum(patch, axis=0)), 0, np.array(patch, float))) for patch in patches]
    totals = np.array([[patch.mapped.sum(), patch.true.sum()] for patch in known]).reshape(-1, 2)
    mapped, true = totals.sum(axis=0)
    if not (mapped > 0 and true > 0 and any(patch.nominal_error.any() for patch in known)):
        return None
    ratio = true / mapped
    others = np.maximum(totals.sum(axis=0) - totals[totals.any(axis=1)], 1e-3 * totals.sum(axis=0))
    jackknife = (len(others) - 1) * np.var(np.log(others[:, 1] / others[:, 0]))
    bias = math.sqrt(math.log(ratio) ** 2 + jackknife)

    pixel_m = math.sqrt(math.prod(pixel_size_m))
    sums = sum(_lag_sums(patch.true - ratio * patch.mapped, patch.nominal_error, pixel_size_m) for patch in known)
    errors, nominal, lags = np.asarray(sums)
    variance = errors[0] / nominal[0]
    seen = np.flatnonzero(nominal[1:] > 1e-6 * nominal[0]) + 1
    if variance < 1e-12 or not len(seen):
        return ErrorModel(math.sqrt(max(variance, 0)), Correlation(), bias)
    observed, distances = errors[seen] / nominal[seen] / variance, lags[seen] / nominal[seen]
    return ErrorModel(math.sqrt(variance), _fit_exponentials(distances, observed, pixel_m), bias)


def correlation_of_points(positions_m: np.ndarray, errors: np.ndarray, spacing_m: float) -> Correlation:
    """From standardised errors at scattered (x, y) points, none much closer together than `spacing_m`."""
    step = math.ceil(len(errors) / _MAX_POINTS)
    positions_m, errors = positions_m[::step], errors[::step]
    first, second = np.triu_indices(len(errors), 1)
    distances = np.linalg.norm(positions_m[first] - positions_m[second], axis=1)
    bins = np.searchsorted(np.multiply(_LAG_EDGES_PIXELS, spacing_m), distances)
    pairs, products, lags = (
        np.bincount(bins, layer, len(_LAG_EDGES_PIXELS) + 1)[:-1]
        for layer in (None, errors[first] * errors[second], distances)
    )
    seen = pairs >= _MIN_PAIRS
    if not seen.any() or not errors.any():
        return Correlation()
    return _fit_exponentials(lags[seen] / pairs[seen], products[seen] / pairs[seen] / np.mean(errors**2), spacing_m)


def _lag_sums(errors: np.ndarray, nominal: np.ndarray, pixel_size_m: tuple[float, float]) -> np.ndarray:
    """For each band of distances, the sums over pixel pairs of the errors' products, the nominal errors'
    products, and those times the distance. Pixels then count by their error, as they do in a total."""
    shape = tuple(2 * length for length in errors.shape)
    products = [np.fft.irfft2(np.abs(np.fft.rfft2(layer, shape)) ** 2, shape).ravel() for layer in (errors, nominal)]
    down, across = (np.fft.fftfreq(length, 1 / length) for length in shape)
    distance = np.hypot(down[:, None] * pixel_size_m[1], across * pixel_size_m[0]).ravel()
    bins = np.searchsorted(np.multiply(_LAG_EDGES_PIXELS, min(pixel_size_m)), distance)
    layers = (*products, products[1] * distance)
    return np.array([np.bincount(bins, layer, len(_LAG_EDGES_PIXELS) + 1)[:-1] for layer in layers])


def _fit_exponentials(distances_m: np.ndarray, observed: np.ndarray, pixel_m: float) -> Correlation:
    from scipy.optimize import nnls

    ranges = np.multiply(_RANGES_PIXELS, pixel_m)
    ranges = ranges[ranges <= max(distances_m.max(), ranges[0])]
    weights = nnls(np.exp(-distances_m[:, None] / ranges), observed)[0]
    weights /= max(weights.sum(), 1)
    return Correlation(tuple(ranges[weights > 0].tolist()), tuple(weights[weights > 0].tolist()))
