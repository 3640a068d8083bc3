"""MERGED: rewrite this docstring.

A model's scores on image and height pairs, beside those of always predicting the training median.

`landgauge evaluate`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.height.block_split import SeenPixels
from landgauge.height.open_pairs import open_pairs, require_pairs_fit
from landgauge.height.pairs import Pair
from landgauge.height.predict import PredictedHeights, Predictor
from landgauge.height.samples import scored_values
from landgauge.inputs import find_rasters
from landgauge.measurements.rasters import TargetRaster
from landgauge.models.spec import BANDS, read_height_spec, read_seen_cells
from landgauge.options.per_command import EvaluateOptions
from landgauge.outputs import guarded
from landgauge.raster.file import reading
from landgauge.raster.grid import Grid, Window
from landgauge.raster.parallel import run_blocks
from landgauge.raster.single_band import ClassRaster, notes_of_tiles
from landgauge.training.leakage import SeenCells
from landgauge.training.metrics import HEIGHT_CLASSES_M, RegressionScores
from landgauge.vector.mask import parse_classes, select_classes

_CACHE_BYTES = 128 << 20
_OF_A_CLASS = ("mae", "nmae", "rmse", "bias")


@dataclass(frozen=True)
class Mask:
    files: Sequence[ClassRaster]
    classes: Sequence[float]

    def read(self, grid: Grid) -> np.ndarray:
        inside = np.zeros(grid.shape, bool)
        for file in self.files:
            inside |= select_classes(file.read_onto(grid), self.classes)
        return inside


@dataclass
class Evaluation:
    model: RegressionScores = field(default_factory=RegressionScores)
    baseline: RegressionScores = field(default_factory=RegressionScores)
    by_height: list[RegressionScores] = field(default_factory=lambda: [RegressionScores() for _ in HEIGHT_CLASSES_M])
    training_pixels: int = 0
    validation_pixels: int = 0
    pretraining_pixels: int = 0


def evaluate_pairs(
    predictor: Predictor,
    pairs: Sequence[Pair],
    mask: Mask | None,
    pretrained_on: SeenCells | None,
    *,
    include_training: bool,
) -> Evaluation:
    """Ground that the model trained on is left out unless it is asked for."""
    description = predictor.description
    label = pairs[0].measured[0]
    seen = [SeenPixels(split) for split in description.ground_of(label)]
    medians = {name: description.medians[name] for name in predictor.variables}

    def score(block: tuple[Pair, PredictedHeights, Window]) -> Evaluation:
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
        source = PredictedHeights(predictor.for_imagery(pair.imagery), pair.imagery)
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


@guarded
def evaluate_height_model(options: EvaluateOptions) -> dict[str, Any]:
    """Score a model against measured heights, beside always predicting the training median; or on a task."""
    given = vars(options)
    path = parsing.path(options.model)
    description = read_height_spec(path)
    codes = parse_classes(given["classes"], has_mask=bool(options.mask))

    with reading(_CACHE_BYTES):
        pairs, notes = open_pairs(given, ("test",))
        require_pairs_fit(pairs, description, path)
        if options.target and (name := pairs[0].measured[0]) not in description.learned:
            raise LandgaugeError(f"{path} has not learned {name}. Add it with `train --from --target`.")
        for raster in (pair.heights for pair in pairs if isinstance(pair.heights, TargetRaster)):
            if raster.unit and (learned_in := description.unit_of(raster.name)) not in ("", raster.unit):
                raise LandgaugeError(f"{raster} is in {raster.unit}, and {path} learned {learned_in}. Convert it.")
        masks = [ClassRaster(file, "a --mask", codes) for file in find_rasters(given["mask"] or ())]

        from landgauge.height.predict import Predictor
        from landgauge.models.device import choose_device
        from landgauge.training.leakage import SeenCells

        predictor = Predictor.load(path, None, str(choose_device(options.device, notes)), options.precision)
        earlier = list(read_seen_cells(path).values())
        found = evaluate_pairs(
            predictor,
            pairs,
            Mask(masks, codes) if masks else None,
            SeenCells(np.concatenate(earlier)) if earlier else None,
            include_training=options.include_training,
        )
        notes += notes_of_tiles(masks)

    if not found.model.pixels:
        if found.training_pixels:
            raise LandgaugeError(
                f"{path} was trained on all of the ground under {pairs[0].heights}, so a score there says nothing "
                "about new ground. Give other heights, or pass --include-training."
            )
        raise LandgaugeError(
            f"No pixel can be scored: none is valid in {pairs[0].imagery} and {pairs[0].heights}"
            + (" and selected by --mask. Check it and --classes." if masks else ". Give heights under clear imagery.")
        )
    if found.training_pixels:
        fate = "are included, which flatters the scores" if options.include_training else "were left out"
        notes.append(f"{found.training_pixels:,} pixels lie on the model's training ground and {fate}.")
    learned, given_kind = description.heights, pairs[0].kind
    size_m = description.inputs.pixel_size_m
    if (
        not options.target
        and learned != given_kind
        and not (learned.is_of_pixels(size_m) and given_kind.is_of_pixels(size_m))
    ):
        notes.append(f"The model learned {learned} and is scored on {given_kind}; some error is their difference.")
    if found.validation_pixels:
        notes.append(f"{found.validation_pixels:,} scored pixels lie in the validation blocks that chose this model.")
    if found.pretraining_pixels:
        notes.append(f"{found.pretraining_pixels:,} scored pixels lie on ground whose imagery the encoder had seen.")
    return {
        "metrics": found.model.metrics(predictor.biomass),
        "baseline": found.baseline.metrics(predictor.biomass),
        "height_classes": [
            {"from_m": low, "to_m": high, "pixels": scores.pixels, **{key: metrics[key] for key in _OF_A_CLASS}}
            for (low, high), scores in zip(HEIGHT_CLASSES_M, found.by_height, strict=True)
            if (metrics := scores.metrics(predictor.biomass).get("height"))
        ],
        "pixels": found.model.pixels,
        "training_pixels": found.training_pixels,
        "validation_pixels": found.validation_pixels,
        "pretraining_pixels": found.pretraining_pixels,
        "notes": notes,
    }
