"""How map errors hang together in space, and how to estimate that from patches of known errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_RANGES_PIXELS = (1, 2, 4, 8, 16, 32, 64)
_MOST_POINTS, _FEWEST_PAIRS = 2000, 8
_LAG_EDGES_PIXELS = (0.5, 1.2, 2.2, 3.2, 4.5, 6.5, 9, 13, 18, 25, 35, 50, 70, 100)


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


class Patch(NamedTuple):
    """Two-dimensional layers of the same ground, NaN where unknown."""

    mapped: np.ndarray
    true: np.ndarray
    nominal_error: np.ndarray


def fit_errors(patches: Sequence[Patch], pixel_size_m: tuple[float, float]) -> ErrorModel | None:
    """None if the patches hold nothing to measure an error against.

    The bias is the observed offset of the total, with that offset's own jackknife error over the patches.
    """
    known = [Patch(*np.where(np.isnan(np.sum(patch, axis=0)), 0, np.array(patch, float))) for patch in patches]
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
    step = math.ceil(len(errors) / _MOST_POINTS)
    positions_m, errors = positions_m[::step], errors[::step]
    first, second = np.triu_indices(len(errors), 1)
    distances = np.linalg.norm(positions_m[first] - positions_m[second], axis=1)
    bins = np.searchsorted(np.multiply(_LAG_EDGES_PIXELS, spacing_m), distances)
    pairs, products, lags = (
        np.bincount(bins, layer, len(_LAG_EDGES_PIXELS) + 1)[:-1]
        for layer in (None, errors[first] * errors[second], distances)
    )
    seen = pairs >= _FEWEST_PAIRS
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
