"""A trained model's errors, measured on its validation blocks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from landgauge.mapping.novelty import PATCH, fit_familiarity, looks
from landgauge.mapping.prediction import Predictor, quantiles_of
from landgauge.models.description import Inputs, Uncertainty
from landgauge.physics.correlation import Patch, fit_errors
from landgauge.physics.intervals import TREE_M, Stretch
from landgauge.training.crops import Crops
from landgauge.training.validation import Piece

_FAMILIARITY_PIXELS = 1 << 20
_SCATTER_BINS = 24


def measure_uncertainty(predictor: Predictor, pieces: Sequence[Piece], crops: Crops) -> Uncertainty:
    raw = [predictor.predict(piece.read, piece.grid, piece.window) for piece in pieces]
    labelled = [~np.isnan(piece.true["height"]) for piece in pieces]
    quantiles = np.concatenate([quantiles_of(each)[:, keep] for each, keep in zip(raw, labelled, strict=True)], axis=1)
    true = np.concatenate([piece.true["height"][keep] for piece, keep in zip(pieces, labelled, strict=True)])

    inputs = predictor.description.inputs
    batches = (
        crops[step] for step in range(_FAMILIARITY_PIXELS // (crops.recipe.batch_size * crops.recipe.crop**2) + 1)
    )
    seen, trained = [], []
    for batch in batches:
        for image, heights in zip(batch.image, batch.targets["height"], strict=True):
            seen.append(_labelled_looks(image.numpy(), heights.numpy(), inputs))
            trained.append(heights.numpy().ravel())
    tallest = max(_top_height_m(true), _top_height_m(np.concatenate(trained)))
    scatter = np.histogram2d(true, quantiles[1], _SCATTER_BINS, [[0, tallest]] * 2)[0]
    held_out = [_labelled_looks(piece.read(piece.window), piece.true["height"], inputs) for piece in pieces]
    uncertainty = Uncertainty(
        # Biomass needs a distribution that is right given the prediction; an interval must also hold on the
        # pixels that turn out to be trees, which are the few that matter and the ones a model misses.
        distribution=Stretch.fit(quantiles, true, quantiles[2] >= TREE_M),
        interval=Stretch.fit(quantiles, true, true >= 0, true >= TREE_M),
        biomass=None,
        familiarity=fit_familiarity(np.concatenate(seen), np.concatenate(held_out)),
        scatter_top_m=tallest,
        scatter=scatter.astype(int).tolist(),
    )

    stretched = replace(predictor, description=predictor.description.model_copy(update={"uncertainty": uncertainty}))
    patches = []
    for piece, layers in zip(pieces, raw, strict=True):
        beside = dict.fromkeys(("unfamiliar", "remoteness"), np.zeros(piece.window.shape, np.float32))
        mapped = stretched.finish(layers | beside, piece.grid[piece.window])
        patches.append(Patch(mapped["agb"], piece.true["agb"], mapped["agb_sd"]))
    return uncertainty.model_copy(update={"biomass": fit_errors(patches, (inputs.pixel_size_m,) * 2)})


def _top_height_m(heights: np.ndarray) -> float:
    """Return the height that one tree pixel in a thousand exceeds. It sets the ceiling of the model's maps."""
    trees = heights[heights >= TREE_M]
    return float(np.ceil(np.quantile(trees, 0.999))) if len(trees) else TREE_M


def _labelled_looks(image: np.ndarray, heights: np.ndarray, inputs: Inputs) -> np.ndarray:
    """(patch, feature) of the patches that are well labelled. Roofs that never were stay unfamiliar."""
    rows, cols = (length // PATCH * PATCH for length in heights.shape)
    if not rows or not cols:
        return np.empty((0, 8), np.float32)
    features = looks(image[: len(inputs.bands), :rows, :cols], inputs)
    labels = (~np.isnan(heights[:rows, :cols])).reshape(rows // PATCH, PATCH, -1, PATCH).sum(axis=(1, 3))
    usual = np.median(labels[labels > 0]) if labels.any() else 1  # few pixels of a patch, where heights are points
    return features[(2 * labels >= usual) & ~np.isnan(features.sum(axis=-1))]
