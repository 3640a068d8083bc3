"""The `evaluate` command for height models: scores on pairs, beside those of always predicting the training median."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from landgauge import parsing
from landgauge.carbon.biomass import Biomass
from landgauge.claims import guarded
from landgauge.errors import LandgaugeError
from landgauge.height.metrics import HEIGHT_CLASSES_M, RegressionScores
from landgauge.height.pairs import Pair, open_pairs, require_pairs_fit
from landgauge.height.predict import PredictedHeights, Predictor
from landgauge.height.samples import scored_values
from landgauge.height.validation import SeenPixels
from landgauge.measurements.rasters import TargetRaster
from landgauge.models.spec import BANDS, HeightModelSpec, read_seen_cells, read_spec
from landgauge.options.per_command import EvaluateOptions
from landgauge.raster.file import reading
from landgauge.raster.grid import PixelWindow
from landgauge.raster.parallel import run_blocks
from landgauge.results import HeightClassScores, HeightEvaluateResult
from landgauge.training.leakage import SeenCells
from landgauge.vector.mask import Mask, MaskOnGrid, open_mask

_CACHE_BYTES = 128 << 20


@guarded
def evaluate_height_model(options: EvaluateOptions) -> HeightEvaluateResult:
    """Score a model against measured heights, or against the raster of a variable that was added to it."""
    path = parsing.path(options.model)
    description = read_spec(path, "height")
    with reading(_CACHE_BYTES):
        mask = open_mask(options.mask, options.classes)
        pairs, notes = open_pairs(options, ("test",), options.target)
        require_pairs_fit(pairs, description, path)
        _require_learned_targets(pairs, description, path)

        from landgauge.models.device import choose_device  # only now, so that bad input is refused without torch

        predictor = Predictor.load(path, None, str(choose_device(options.device, notes)), options.precision)
        pretraining = list(read_seen_cells(path).values())
        pretrained_on = SeenCells(np.concatenate(pretraining)) if pretraining else None
        evaluation = evaluate_pairs(predictor, pairs, mask, pretrained_on, include_training=options.include_training)
        if mask:
            notes += mask.notes

    _require_scored_pixels(evaluation, pairs[0], path, has_mask=mask is not None)
    notes += _notes(evaluation, pairs[0], description, options)
    return {
        "metrics": evaluation.model.metrics(predictor.biomass),
        "baseline": evaluation.baseline.metrics(predictor.biomass),
        "height_classes": list(_height_classes(evaluation, predictor.biomass)),
        "pixels": evaluation.model.pixels,
        "training_pixels": evaluation.training_pixels,
        "validation_pixels": evaluation.validation_pixels,
        "pretraining_pixels": evaluation.pretraining_pixels,
        "notes": notes,
    }


@dataclass
class Evaluation:
    """The sums of errors over some blocks, and how many of their pixels the model had met before."""

    model: RegressionScores = field(default_factory=RegressionScores)
    baseline: RegressionScores = field(default_factory=RegressionScores)
    by_height: list[RegressionScores] = field(default_factory=lambda: [RegressionScores() for _ in HEIGHT_CLASSES_M])
    training_pixels: int = 0
    validation_pixels: int = 0
    pretraining_pixels: int = 0

    def merge(self, other: Evaluation) -> None:
        """Add the sums of other blocks to these."""
        self.model.merge(other.model)
        self.baseline.merge(other.baseline)
        for scores, more in zip(self.by_height, other.by_height, strict=True):
            scores.merge(more)
        self.training_pixels += other.training_pixels
        self.validation_pixels += other.validation_pixels
        self.pretraining_pixels += other.pretraining_pixels


class _ScoredBlock(NamedTuple):
    """One window of a pair's imagery, with the model and the mask as they lie on that imagery."""

    pair: Pair
    source: PredictedHeights
    mask: MaskOnGrid | None
    window: PixelWindow


def evaluate_pairs(
    predictor: Predictor,
    pairs: Sequence[Pair],
    mask: Mask | None,
    pretrained_on: SeenCells | None,
    *,
    include_training: bool,
) -> Evaluation:
    """Score the pairs block by block. The model's training area is left out unless it is asked for."""
    description = predictor.description
    label = pairs[0].measured[0]
    splits = [SeenPixels(split) for split in description.splits_of(label)]
    medians = {name: description.medians[name] for name in predictor.variables}

    def score(block: _ScoredBlock) -> Evaluation:
        pair, source, placed_mask, window = block
        result = Evaluation()
        grid = source.grid[window]
        measured = pair.heights.read_onto(grid, predictor.biomass)
        scored = ~np.isnan(measured[label])
        if not scored.any():
            return result
        context = source.reach(window)
        surroundings = pair.imagery.read_window(BANDS, context)
        image = window.view(surroundings, context)
        scored &= ~np.isnan(image).any(axis=0)
        if placed_mask:
            scored &= placed_mask.contains(window)
        if pair.tile and pair.tile.scored:
            scored &= pair.tile.scored(grid)

        trained, validated = np.any([split.masks(grid) for split in splits], axis=0)
        result.training_pixels = int((scored & trained).sum())
        result.validation_pixels = int((scored & validated & ~trained).sum())
        if not include_training:
            scored &= ~trained
        if not scored.any():
            return result
        if pretrained_on:
            result.pretraining_pixels = int((scored & pretrained_on.covers(grid)).sum())

        true = scored_values(predictor.variables, image, measured, description.inputs.nominal_scale)
        predicted = source.layers(window, lambda part: part.view(surroundings, context))
        result.model.add(predicted, true, scored)
        result.baseline.add(medians, true, scored)
        if label == "height":
            heights = true["height"]
            for scores, (low, high) in zip(result.by_height, HEIGHT_CLASSES_M, strict=True):
                scores.add(predicted, {"height": heights}, scored & (low <= heights) & (heights < high))
        return result

    total = Evaluation()
    blocks = list(_blocks(predictor, pairs, mask))
    for part in run_blocks(score, blocks, label="Evaluating", threads=predictor.windows_at_once):
        total.merge(part)
    for pair in pairs:
        pair.heights.verify()
    return total


def _blocks(predictor: Predictor, pairs: Sequence[Pair], mask: Mask | None) -> Iterator[_ScoredBlock]:
    for pair in pairs:
        source = PredictedHeights(predictor.for_imagery(pair.imagery), pair.imagery)
        placed_mask = mask.on(source.grid) if mask else None
        labelled = source.grid.overlap(pair.extent) or source.grid.window
        for window in labelled.split(*source.block_shape):
            yield _ScoredBlock(pair, source, placed_mask, window)


def _require_learned_targets(pairs: Sequence[Pair], description: HeightModelSpec, model: Path) -> None:
    for pair in pairs:
        raster = pair.heights
        if not isinstance(raster, TargetRaster):
            continue
        if raster.name not in description.learned:
            raise LandgaugeError(f"{model} has not learned {raster.name}. Add it with `train --from --target`.")
        learned_unit = description.unit_of(raster.name)
        if raster.unit and learned_unit and raster.unit != learned_unit:
            raise LandgaugeError(f"{raster} is in {raster.unit}, and {model} learned {learned_unit}. Convert it.")


def _require_scored_pixels(evaluation: Evaluation, pair: Pair, model: Path, *, has_mask: bool) -> None:
    if evaluation.model.pixels:
        return
    if evaluation.training_pixels:
        raise LandgaugeError(
            f"{model} was trained on all of the ground under {pair.heights}, so a score there says nothing "
            "about new ground. Give other heights, or pass --include-training."
        )
    cause = f"No pixel can be scored: none is valid in {pair.imagery} and {pair.heights}"
    if has_mask:
        raise LandgaugeError(f"{cause} and selected by --mask. Check it and --classes.")
    raise LandgaugeError(f"{cause}. Give heights under clear imagery.")


def _notes(evaluation: Evaluation, pair: Pair, description: HeightModelSpec, options: EvaluateOptions) -> Iterator[str]:
    if evaluation.training_pixels:
        fate = "are included, which flatters the scores" if options.include_training else "were left out"
        yield f"{evaluation.training_pixels:,} pixels lie on the model's training ground and {fate}."
    learned = description.heights
    size_m = description.inputs.pixel_size_m
    are_alike = learned == pair.kind or (learned.is_of_pixels(size_m) and pair.kind.is_of_pixels(size_m))
    if not options.target and not are_alike:
        yield f"The model learned {learned} and is scored on {pair.kind}; some error is their difference."
    if evaluation.validation_pixels:
        yield f"{evaluation.validation_pixels:,} scored pixels lie in the validation blocks that chose this model."
    if evaluation.pretraining_pixels:
        yield f"{evaluation.pretraining_pixels:,} scored pixels lie on ground whose imagery the encoder had seen."


def _height_classes(evaluation: Evaluation, biomass: Biomass) -> Iterator[HeightClassScores]:
    for (low, high), scores in zip(HEIGHT_CLASSES_M, evaluation.by_height, strict=True):
        metrics = scores.metrics(biomass).get("height")
        if metrics:
            yield {
                "from_m": low,
                "to_m": high,
                "pixels": scores.pixels,
                "mae": metrics["mae"],
                "nmae": metrics["nmae"],
                "rmse": metrics["rmse"],
                "bias": metrics["bias"],
            }
