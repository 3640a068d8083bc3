"""A model's scores on image and height pairs, beside those of always predicting the training median."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from landgauge.mapping.biomass import read_classes
from landgauge.mapping.classes import selected
from landgauge.mapping.prediction import Predictions, Predictor
from landgauge.models.description import BANDS
from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Grid, Window
from landgauge.raster.loop import run_blocks
from landgauge.training.metrics import Scores
from landgauge.training.pairs import Pair
from landgauge.training.split import SeenGround
from landgauge.training.targets import true_values


@dataclass(frozen=True)
class Mask:
    files: Sequence[RasterFile]
    classes: Sequence[float]

    def read(self, grid: Grid) -> np.ndarray:
        inside = np.zeros(grid.shape, bool)
        for file in self.files:
            inside |= selected(read_classes(file, grid), self.classes)
        return inside


@dataclass
class Evaluation:
    model: Scores = field(default_factory=Scores)
    baseline: Scores = field(default_factory=Scores)
    training_pixels: int = 0
    validation_pixels: int = 0


def evaluate_pairs(
    predictor: Predictor, pairs: Sequence[Pair], mask: Mask | None, *, include_training: bool
) -> Evaluation:
    """Ground that the model trained on is left out unless it is asked for."""
    description = predictor.description
    seen = SeenGround(description.split)

    def score(block: tuple[Pair, Predictions, Window]) -> Evaluation:
        pair, source, window = block
        grid = source.grid[window]
        measured = pair.heights.read_onto(grid, predictor.biomass)
        scored = ~np.isnan(measured["height"])
        if not scored.any():
            return Evaluation()
        held = source.reach(window)
        surroundings = pair.imagery.read_window(BANDS, held)
        image = window.view(surroundings, held)
        scored &= ~np.isnan(image).any(axis=0)
        if mask:
            scored &= mask.read(grid)
        trained, validated = seen.masks(grid)
        result = Evaluation(
            training_pixels=int((scored & trained).sum()), validation_pixels=int((scored & validated).sum())
        )
        if not include_training:
            scored &= ~trained
        if scored.any():
            true = true_values(predictor.variables, image, measured, description.inputs.nominal_scale)
            result.model.add(source.layers(window, lambda part: part.view(surroundings, held)), true, scored)
            result.baseline.add(description.medians, true, scored)
        return result

    blocks = []
    for pair in pairs:
        source = Predictions(predictor.for_imagery(pair.imagery), pair.imagery.grid)
        shared = source.grid.overlap(pair.heights.file.grid) or source.grid.window
        blocks += [(pair, source, window) for window in shared.split(*source.block_shape)]
    total = Evaluation()
    with source.running() as threads:
        for part in run_blocks(score, blocks, label="Evaluating", threads=threads):
            total.model.merge(part.model)
            total.baseline.merge(part.baseline)
            total.training_pixels += part.training_pixels
            total.validation_pixels += part.validation_pixels
    for pair in pairs:
        pair.heights.verify()
    return total
