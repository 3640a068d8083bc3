"""The errors of mapped heights and biomass.

A network's three quantiles of height are calibrated into a distribution and a 90% interval for each pixel. Totals also
need to know how errors are correlated in space, which is estimated from patches or points whose errors are known.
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
_MIN_HALF_WIDTH_M = 0.1
_MIN_PIXELS = 50
# What a model gets wrong on ground unlike its own cannot be measured on its own ground. These two were set by
# leaving sites and strips out of training (docs/uncertainty.md).
TRANSFER_WIDENING = 0.5
"""The fraction by which a pixel's interval grows on wholly new ground."""
TRANSFER_BIAS = 0.75
"""The standard error of the logarithm of a total there."""
HEIGHT_MARGIN = 1.5
"""No prediction exceeds the top of the measured heights by more than this factor."""
_MIN_CEILING_STDS = 4
_RANGES_PIXELS = (1, 2, 4, 8, 16, 32, 64)
_MAX_POINTS = 2000
_MIN_PAIRS = 8
_MIN_STRETCH = 0.1
_LAG_EDGES_PIXELS = (0.5, 1.2, 2.2, 3.2, 4.5, 6.5, 9, 13, 18, 25, 35, 50, 70, 100)


@dataclass(frozen=True)
class Stretch:
    """Factors that calibrate the distances from the median to the low and to the high quantile."""

    low: float = 1.0
    high: float = 1.0

    def apply(self, quantiles: Any, widening: np.ndarray | float = 1.0) -> tuple[Any, Any]:
        """Return the calibrated low and high quantiles, of arrays or tensors."""
        below, above = _half_widths(quantiles)
        low = quantiles[1] - self.low * widening * below
        high = quantiles[1] + self.high * widening * above
        return low.clip(0), high

    def undo(self, stretched: np.ndarray, widening: np.ndarray | float = 1.0) -> np.ndarray:
        """Return the network's quantiles again. A low bound that was cut off at 0 comes back a little high."""
        low, median, high = stretched
        below = (median - low) / (self.low * widening)
        above = (high - median) / (self.high * widening)
        return np.stack([median - below + _MIN_HALF_WIDTH_M, median, median + above - _MIN_HALF_WIDTH_M])

    @classmethod
    def fit(cls, quantiles: np.ndarray, true: np.ndarray, *groups: np.ndarray) -> Stretch:
        """Return the least factors that leave at most 5% of each group of pixels beyond each bound."""
        below, above = _half_widths(quantiles)
        usable = [group for group in groups if group.sum() >= _MIN_PIXELS] or [np.ones(true.shape, bool)]

        def covering(needed: np.ndarray) -> float:
            by_group = [float(np.quantile(needed[group], QUANTILES[-1])) for group in usable]
            return max(_MIN_STRETCH, *by_group)

        return cls(covering((quantiles[1] - true) / below), covering((true - quantiles[1]) / above))


def novelty(unfamiliar: np.ndarray, remoteness: np.ndarray) -> np.ndarray:
    """Return 0 for a place that is like the training area and beside it, up to 1 for one unlike it or far from it."""
    return np.maximum(unfamiliar, remoteness)


def widening(novel: np.ndarray) -> np.ndarray:
    """Return the factor by which an interval grows at this novelty."""
    return 1 + TRANSFER_WIDENING * novel


def _half_widths(quantiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances from the median to the other quantiles, which are learned separately and can cross."""
    low, median, high = quantiles
    return (median - low).clip(0) + _MIN_HALF_WIDTH_M, (high - median).clip(0) + _MIN_HALF_WIDTH_M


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
    """The correlation of errors, as a sum of exponentials of distance.

    What the weights leave of 1 is independent from pixel to pixel.
    """

    ranges_m: tuple[float, ...] = ()
    weights: tuple[float, ...] = ()

    def __call__(self, distance_m: np.ndarray) -> np.ndarray:
        """Return the correlation of errors this far apart."""
        total = np.zeros(np.shape(distance_m))
        for range_m, weight in zip(self.ranges_m, self.weights, strict=True):
            total += weight * np.exp(-distance_m / range_m)
        return np.where(distance_m == 0, 1.0, total)


@dataclass(frozen=True)
class ErrorModel:
    """What is needed to add up pixels' errors into the error of a total."""

    factor: float
    """Turns a pixel's nominal error into its standard deviation."""
    correlation: Correlation
    bias: float
    """The relative standard error that every pixel shares, and that no amount of area averages away."""


class ErrorPatch(NamedTuple):
    """Two-dimensional layers of the same area, NaN where unknown."""

    mapped: np.ndarray
    true: np.ndarray
    nominal_error: np.ndarray


def fit_errors(patches: Sequence[ErrorPatch], pixel_size_m: tuple[float, float]) -> ErrorModel | None:
    """Fit a model of errors to patches. Return None if they hold nothing to measure an error against.

    The bias is the observed offset of the total, with that offset's own jackknife error over the patches.
    """
    known = [_zero_where_unknown(patch) for patch in patches]
    totals = np.array([[patch.mapped.sum(), patch.true.sum()] for patch in known]).reshape(-1, 2)
    mapped, true = totals.sum(axis=0)
    if not (mapped > 0 and true > 0 and any(patch.nominal_error.any() for patch in known)):
        return None
    ratio = true / mapped
    overall = totals.sum(axis=0)
    others = overall - totals[totals.any(axis=1)]
    others = np.maximum(others, 1e-3 * overall)
    log_ratios = np.log(others[:, 1] / others[:, 0])
    jackknife = (len(others) - 1) * np.var(log_ratios)
    bias = math.sqrt(math.log(ratio) ** 2 + jackknife)

    pixel_m = math.sqrt(math.prod(pixel_size_m))
    sums = sum(_lag_sums(patch.true - ratio * patch.mapped, patch.nominal_error, pixel_size_m) for patch in known)
    errors, nominal, lags = np.asarray(sums)
    variance = errors[0] / nominal[0]
    seen = np.flatnonzero(nominal[1:] > 1e-6 * nominal[0]) + 1
    if variance < 1e-12 or not len(seen):
        return ErrorModel(math.sqrt(max(variance, 0)), Correlation(), bias)
    observed = errors[seen] / nominal[seen] / variance
    distances = lags[seen] / nominal[seen]
    return ErrorModel(math.sqrt(variance), _fit_exponentials(distances, observed, pixel_m), bias)


def correlation_of_points(positions_m: np.ndarray, errors: np.ndarray, spacing_m: float) -> Correlation:
    """Fit a correlation to standardised errors at (x, y) points, none much closer together than `spacing_m`."""
    step = math.ceil(len(errors) / _MAX_POINTS)
    positions_m = positions_m[::step]
    errors = errors[::step]
    first, second = np.triu_indices(len(errors), 1)
    offsets_m = positions_m[first] - positions_m[second]
    distances = np.linalg.norm(offsets_m, axis=1)
    layers = (None, errors[first] * errors[second], distances)
    pairs, products, lags = _sums_by_lag(distances, layers, spacing_m)
    seen = pairs >= _MIN_PAIRS
    if not seen.any() or not errors.any():
        return Correlation()
    observed = products[seen] / pairs[seen] / np.mean(errors**2)
    return _fit_exponentials(lags[seen] / pairs[seen], observed, spacing_m)


def _lag_sums(errors: np.ndarray, nominal: np.ndarray, pixel_size_m: tuple[float, float]) -> np.ndarray:
    """Return three sums over the pairs of pixels in each band of distances.

    They are of the errors' products, of the nominal errors' products, and of those times the distance. Pixels then
    count by their error, as they do in a total.
    """
    shape = tuple(2 * length for length in errors.shape)
    products = []
    for layer in (errors, nominal):
        power = np.abs(np.fft.rfft2(layer, shape)) ** 2
        products.append(np.fft.irfft2(power, shape).ravel())
    down, across = (np.fft.fftfreq(length, 1 / length) for length in shape)
    distance = np.hypot(down[:, None] * pixel_size_m[1], across * pixel_size_m[0]).ravel()
    layers = (*products, products[1] * distance)
    return np.array(_sums_by_lag(distance, layers, min(pixel_size_m)))


def _sums_by_lag(distances_m: np.ndarray, layers: Sequence[np.ndarray | None], pixel_m: float) -> list[np.ndarray]:
    """Sum each layer over the bands of distances. None counts the pairs."""
    edges = np.multiply(_LAG_EDGES_PIXELS, pixel_m)
    bins = np.searchsorted(edges, distances_m)
    return [np.bincount(bins, layer, len(edges) + 1)[:-1] for layer in layers]


def _zero_where_unknown(patch: ErrorPatch) -> ErrorPatch:
    layers = np.array(patch, float)
    layers[:, np.isnan(layers.sum(axis=0))] = 0
    return ErrorPatch(*layers)


def _fit_exponentials(distances_m: np.ndarray, observed: np.ndarray, pixel_m: float) -> Correlation:
    from scipy.optimize import nnls

    ranges = np.multiply(_RANGES_PIXELS, pixel_m)
    ranges = ranges[ranges <= max(distances_m.max(), ranges[0])]
    weights = nnls(np.exp(-distances_m[:, None] / ranges), observed)[0]
    weights /= max(weights.sum(), 1)
    return Correlation(tuple(ranges[weights > 0].tolist()), tuple(weights[weights > 0].tolist()))
