"""MERGED: rewrite this docstring.

The held-out blocks, kept in memory and predicted exactly as a map would be.

A trained model's errors, measured on its validation blocks.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from landgauge.height.novelty import PATCH, fit_familiarity, patch_features
from landgauge.height.predict import Predictor, quantiles_of
from landgauge.height.samples import CropSampler, TrainingWindow, scored_values
from landgauge.models.spec import BANDS, BroadBandInputs, HeightModelSpec, Uncertainty
from landgauge.physics.uncertainty import TREE_M, ErrorPatch, Stretch, fit_errors
from landgauge.raster.earth_blocks import block_ids, ground_positions
from landgauge.raster.grid import Grid, Window
from landgauge.training.metrics import RegressionScores

_MAX_PIXELS, _MAX_VALUES = 1 << 21, 1 << 28
_FAMILIARITY_PIXELS = 1 << 20
_SCATTER_BINS = 24


class ValidationWindow(NamedTuple):
    grid: Grid
    window: Window
    image: np.ndarray
    held: Window
    true: dict[str, np.ndarray]

    def read(self, window: Window) -> np.ndarray:
        return window.view(self.image, self.held)


def validation_windows(cells: Sequence[TrainingWindow], predictor: Predictor) -> list[ValidationWindow]:
    """Up to two million pixels of the validation blocks, from cells taken in a fixed random order."""
    description: HeightModelSpec = predictor.description
    pieces: list[ValidationWindow] = []
    pixels = 0
    for position in np.random.default_rng(0).permutation(len(cells)).tolist():
        cell = cells[position]
        ids = block_ids(ground_positions(cell.grid[cell.window]), description.split.block_m)
        held_out = np.isin(ids, description.split.validation)
        if not held_out.any():
            continue
        rows, cols = (np.flatnonzero(held_out.any(axis=axis)).tolist() for axis in (1, 0))
        window = Window(
            cell.window.row + rows[0], cell.window.col + cols[0], rows[-1] - rows[0] + 1, cols[-1] - cols[0] + 1
        )
        held = predictor.context(window)
        image, measured = cell.read(held, predictor.biomass, description.architecture.encoding)
        labels = np.where(window.view(held_out, cell.window), window.view(measured, held), np.nan)
        true = scored_values(
            predictor.variables,
            window.view(image[: len(BANDS)], held),
            dict(zip(cell.pair.measured, labels, strict=True)),
            description.inputs.nominal_scale,
        )
        pieces.append(ValidationWindow(cell.grid, window, image, held, true))
        if (pixels := pixels + held.area) > min(_MAX_PIXELS, _MAX_VALUES // len(image)):
            break
    return pieces


def predict_window(piece: ValidationWindow, predictor: Predictor) -> dict[str, np.ndarray]:
    return predictor.finish(predictor.predict(piece.read, piece.grid, piece.window), piece.grid[piece.window])


def score_windows(pieces: Sequence[ValidationWindow], predictor: Predictor) -> RegressionScores:
    scores = RegressionScores()
    for piece in pieces:
        scores.add(predict_window(piece, predictor), piece.true, np.ones(piece.window.shape, bool))
    return scores


def measure_uncertainty(predictor: Predictor, pieces: Sequence[ValidationWindow], crops: CropSampler) -> Uncertainty:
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
        patches.append(ErrorPatch(mapped["agb"], piece.true["agb"], mapped["agb_sd"]))
    return uncertainty.model_copy(update={"biomass": fit_errors(patches, (inputs.pixel_size_m,) * 2)})


def _top_height_m(heights: np.ndarray) -> float:
    """Return the height that one tree pixel in a thousand exceeds. It sets the ceiling of the model's maps."""
    trees = heights[heights >= TREE_M]
    return float(np.ceil(np.quantile(trees, 0.999))) if len(trees) else TREE_M


def _labelled_looks(image: np.ndarray, heights: np.ndarray, inputs: BroadBandInputs) -> np.ndarray:
    """(patch, feature) of the patches that are well labelled. Roofs that never were stay unfamiliar."""
    rows, cols = (length // PATCH * PATCH for length in heights.shape)
    if not rows or not cols:
        return np.empty((0, 8), np.float32)
    features = patch_features(image[: len(inputs.bands), :rows, :cols], inputs)
    labels = (~np.isnan(heights[:rows, :cols])).reshape(rows // PATCH, PATCH, -1, PATCH).sum(axis=(1, 3))
    usual = np.median(labels[labels > 0]) if labels.any() else 1  # few pixels of a patch, where heights are points
    return features[(2 * labels >= usual) & ~np.isnan(features.sum(axis=-1))]
