"""Where a model has not been: imagery unlike its training imagery, and ground or dates far from its own."""

import datetime as dt
from collections.abc import Iterable, Sequence

import numpy as np

from landgauge.models.spec import BroadBandInputs, Familiarity, HeightModelSpec
from landgauge.raster.earth_blocks import block_lonlats, distance_to_nearest_m, pixel_lonlats
from landgauge.raster.grid import Grid, Window

PATCH = 8
_EXAMPLES = 256
_FAMILIAR_SHARE = 0.99
_REMOTE_CELL = 32
_REMOTE_BLOCKS = 0.25  # validation speaks for ground one block from training; errors 100 m on were a new site's
SAME_SEASON = dt.timedelta(days=45)
OTHER_DATE_REMOTENESS = 0.5


def patch_features(image: np.ndarray, inputs: BroadBandInputs) -> np.ndarray:
    """(row, column, feature) for each patch: band means, two colour ratios and two textures. NaN if any pixel is."""
    means = _patch_means(image)
    red, green, blue, nir = means
    floor = 0.01 * np.array(inputs.deviation, np.float32)[:, None, None]
    outer = image[::3]  # red and near-infrared
    textures = np.log(np.sqrt(np.maximum(_patch_means(outer * outer) - means[::3] ** 2, 0)) + floor[::3])
    ratios = [(a - b) / (np.abs(a) + np.abs(b) + floor[0]) for a, b in ((nir, red), (green, blue))]
    return np.stack([*means, *ratios, *textures], axis=-1)


def fit_familiarity(training: np.ndarray, validation: np.ndarray) -> Familiarity | None:
    """Spread examples over the training patches, each as far as possible from those before it.

    A patch is unfamiliar if it is further from every example than 99% of validation patches, and than any
    training patch.
    """
    if not len(training):
        return None
    scale = np.where(training.std(axis=0) > 1e-6 * np.abs(training).max(axis=0), training.std(axis=0), 1)
    points = training / scale
    chosen, gaps = [], np.full(len(points), np.inf)
    for _ in range(_EXAMPLES):
        chosen.append(points[gaps.argmax()])
        gaps = np.minimum(gaps, np.linalg.norm(points - chosen[-1], axis=1))
    usual = np.quantile(_gaps(validation / scale, np.array(chosen)), _FAMILIAR_SHARE) if len(validation) else 0
    examples = np.round(np.array(chosen, float), 3).tolist()
    return Familiarity(scale=scale.tolist(), examples=examples, reach=max(usual, gaps.max(), 0.1))


def unfamiliar(image: np.ndarray, held: Window, window: Window, description: HeightModelSpec) -> np.ndarray:
    """1 on the pixels of `window` whose patch is unlike the training imagery. `image` holds the window `held`."""
    familiarity = description.uncertainty and description.uncertainty.familiarity
    if not familiarity:
        return np.zeros(window.shape, np.float32)
    patches = window.snapped(PATCH)
    points = patch_features(patches.view(image, held), description.inputs) / np.array(familiarity.scale, np.float32)
    flags = _gaps(points, np.array(familiarity.examples, np.float32)) > familiarity.reach
    return window.view(flags.astype(np.float32).repeat(PATCH, 0).repeat(PATCH, 1), patches)


def remoteness(grid: Grid, window: Window, description: HeightModelSpec, least: float) -> np.ndarray:
    """From 0 beside the training ground towards 1 far from it."""
    cells, split = window.snapped(_REMOTE_CELL), description.split
    lonlats = pixel_lonlats(grid[cells].rescaled(_REMOTE_CELL, _REMOTE_CELL))
    distance_m = distance_to_nearest_m(lonlats, block_lonlats(np.array(split.training), split.block_m))
    share = 1 - np.exp(-np.maximum(distance_m / split.block_m - 1, 0) / _REMOTE_BLOCKS)
    rounded = np.round(np.maximum(share, least) * 64).astype(np.float32) / 64
    return window.view(rounded.repeat(_REMOTE_CELL, 0).repeat(_REMOTE_CELL, 1), cells)


def remoteness_of_dates(dates: Iterable[dt.date | None], trained: Sequence[dt.date]) -> float:
    """Another season or year is partly new ground, even in the same place. Undated imagery cannot be judged."""
    gaps = [abs(date - other) for date in dates if date for other in trained]
    return OTHER_DATE_REMOTENESS if gaps and min(gaps) > SAME_SEASON else 0.0


def _patch_means(layers: np.ndarray) -> np.ndarray:
    count, height, width = layers.shape
    rows = layers.reshape(count, height // PATCH, PATCH, width).sum(axis=2)
    return np.einsum("...k->...", rows.reshape(count, -1, width // PATCH, PATCH)) / PATCH**2


def _gaps(points: np.ndarray, examples: np.ndarray) -> np.ndarray:
    flat, centre = points.reshape(-1, points.shape[-1]), examples.mean(axis=0)
    flat, examples = flat - centre, examples - centre
    closeness = examples @ flat.T
    closeness -= np.square(examples).sum(axis=1, keepdims=True) / 2
    squared = np.square(flat).sum(axis=1) - 2 * closeness.max(axis=0)
    return np.sqrt(np.maximum(squared, 0)).reshape(points.shape[:-1])
