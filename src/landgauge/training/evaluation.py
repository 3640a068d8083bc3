"""A model's scores on image and height pairs, beside those of always predicting the training median."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from landgauge.mapping.classes import selected
from landgauge.mapping.prediction import Predictions, Predictor
from landgauge.models.description import BANDS
from landgauge.raster.grid import Grid, Window
from landgauge.raster.loop import run_blocks
from landgauge.raster.single_band import ClassRaster
from landgauge.training.metrics import HEIGHT_CLASSES_M, Scores
from landgauge.training.pairs import Pair
from landgauge.training.seen import Seen
from landgauge.training.split import SeenGround
from landgauge.training.targets import scored_values


@dataclass(frozen=True)
class Mask:
    files: Sequence[ClassRaster]
    classes: Sequence[float]

    def read(self, grid: Grid) -> np.ndarray:
        inside = np.zeros(grid.shape, bool)
        for file in self.files:
            inside |= selected(file.read_onto(grid), self.classes)
        return inside


@dataclass
class Evaluation:
    model: Scores = field(default_factory=Scores)
    baseline: Scores = field(default_factory=Scores)
    by_height: list[Scores] = field(default_factory=lambda: [Scores() for _ in HEIGHT_CLASSES_M])
    training_pixels: int = 0
    validation_pixels: int = 0
    pretraining_pixels: int = 0


def evaluate_pairs(
    predictor: Predictor,
    pairs: Sequence[Pair],
    mask: Mask | None,
    pretrained_on: Seen | None,
    *,
    include_training: bool,
) -> Evaluation:
    """Ground that the model trained on is left out unless it is asked for."""
    description = predictor.description
    label = pairs[0].measured[0]
    seen = [SeenGround(split) for split in description.ground_of(label)]
    medians = {name: description.medians[name] for name in predictor.variables}

    def score(block: tuple[Pair, Predictions, Window]) -> Evaluation:
        pair, source, window = block
        grid = source.grid[window]
        measured = pair.heights.read_onto(grid, predictor.biomass)
        scored = ~np.isnan(measured[label])
        if not scored.any():
            return Evaluation()
        held = source.reach(window)
        surroundings = pair.imagery.read_window(BANDS, held)
        image = window.view(surroundings, held)
        scored &= ~np.isnan(image).any(axis=0)
        if mask:
            scored &= mask.read(grid)
        if pair.tile and pair.tile.scored:
            scored &= pair.tile.scored(grid)
        trained, validated = np.any([ground.masks(grid) for ground in seen], axis=0)
        validated &= ~trained
        result = Evaluation(
            training_pixels=int((scored & trained).sum()), validation_pixels=int((scored & validated).sum())
        )
        if not include_training:
            scored &= ~trained
        if scored.any():
            if pretrained_on:
                result.pretraining_pixels = int((scored & pretrained_on.covers(grid)).sum())
            true = scored_values(predictor.variables, image, measured, description.inputs.nominal_scale)
            predicted = source.layers(window, lambda part: part.view(surroundings, held))
            result.model.add(predicted, true, scored)
            result.baseline.add(medians, true, scored)
            for scores, (low, high) in (
                zip(result.by_height, HEIGHT_CLASSES_M, strict=True) if label == "height" else ()
            ):
                scores.add(predicted, {label: true[label]}, scored & (low <= true[label]) & (true[label] < high))
        return result

    blocks = []
    for pair in pairs:
        source = Predictions(predictor.for_imagery(pair.imagery), pair.imagery)
        shared = source.grid.overlap(pair.extent) or source.grid.window
        blocks += [(pair, source, window) for window in shared.split(*source.block_shape)]
    total = Evaluation()
    with source.running() as threads:
        for part in run_blocks(score, blocks, label="Evaluating", threads=threads):
            total.model.merge(part.model)
            total.baseline.merge(part.baseline)
            for scores, more in zip(total.by_height, part.by_height, strict=True):
                scores.merge(more)
            total.training_pixels += part.training_pixels
            total.validation_pixels += part.validation_pixels
            total.pretraining_pixels += part.pretraining_pixels
    for pair in pairs:
        pair.heights.verify()
    return total
