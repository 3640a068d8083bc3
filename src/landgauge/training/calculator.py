"""Training the calculator on image and height pairs, from survey to saved model."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn

from landgauge import __version__
from landgauge.errors import LandgaugeError
from landgauge.mapping.biomass import Biomass
from landgauge.mapping.prediction import Predictor
from landgauge.models.baseline_table import least_share
from landgauge.models.calculator import Calculator
from landgauge.models.description import Description, Split, checksum
from landgauge.models.encoder_backbone import EncoderBackbone
from landgauge.models.hardware import choose_precision
from landgauge.models.inference import WindowedNetwork
from landgauge.models.series_description import read_ground
from landgauge.raster.blocks import block_ids
from landgauge.raster.grid import Grid
from landgauge.sensors.composite import scenes_of
from landgauge.training import team
from landgauge.training.checkpoint import Checkpoint, Tensors
from landgauge.training.crops import Batch, Crops, tumbled
from landgauge.training.design import describe, design_network
from landgauge.training.encoding import plan_encoder
from landgauge.training.ground import Survey, footprint, kept_apart, survey
from landgauge.training.loop import Budget, Trainer
from landgauge.training.metrics import TALLEST_SCORED_M, Metrics
from landgauge.training.objective import balanced_weights, quantile_loss
from landgauge.training.options import Options
from landgauge.training.origin import Origin
from landgauge.training.pairs import Pair
from landgauge.training.recipes import COMPACT, Recipe
from landgauge.training.split import split_as_published, split_blocks
from landgauge.training.targets import nominal_scale
from landgauge.training.uncertainty import measure_uncertainty
from landgauge.training.validation import score_pieces, validation_pieces

_LEAST_EPOCH_STEPS = {True: 4, False: 50}  # a plateau cannot be judged on a handful of steps
_INITIAL_BATCHES = 4
_PASSES_FOR_INTERVALS = 3  # measuring them takes about as long as this many validations


def train_calculator(
    pairs: Sequence[Pair],
    biomass: Biomass,
    recipe: Recipe,
    run: Options,
    device: torch.device,
    origin: Origin | None = None,
) -> tuple[Description, list[str]]:
    """The description of what was trained, and notes on the run."""
    weights = Path(run.weights) if run.weights else run.pretrained
    if origin:
        scale, size_m = origin.description.inputs.nominal_scale, origin.description.inputs.pixel_size_m
    else:
        scale = nominal_scale(pairs, recipe)
        size_m = float(f"{max(pair.imagery.grid.pixel_side_m for pair in pairs):.3g}")
    footprints = [grid[window] for grid, window in (footprint(pair, size_m) for pair in pairs)]

    ground = survey(pairs, size_m, biomass)
    known = origin.trained_on(ground.positions) if origin else None
    split, in_training = _split(pairs, ground, size_m, footprints, known)
    cells, held_out = kept_apart(ground.cells, split), np.unique(ground.owners[~in_training])
    labels = np.bincount(ground.owners, ground.weights * in_training, len(cells))
    training_cells, encoder = [cell for cell, count in zip(cells, labels, strict=True) if count], None
    if origin:
        architecture, tiling = origin.description.architecture, origin.description.tiling
    elif run.names_an_encoder:
        encoder = plan_encoder(recipe, run, training_cells, split, size_m)
        recipe, architecture, tiling = encoder.recipe, encoder.architecture, encoder.tiling
    else:
        recipe, architecture, tiling = design_network(recipe, max(max(pair.imagery.grid.shape) for pair in pairs))
    team.require_shares(recipe.batch_size, least_share(architecture.baseline))
    dates = sorted({scene.date for pair in pairs for scene in scenes_of(pair.imagery) if scene.date})
    description = describe(
        recipe, architecture, tiling, ground, in_training, split,
        unit=pairs[0].imagery.unit, dates=dates, pixel_size_m=size_m, scale=scale, biomass=biomass,
    )  # fmt: skip
    notes = []
    if known is not None and known[~in_training].any():
        notes.append("Validation blocks overlap the first model's training blocks, so their scores may be optimistic.")
    if origin:
        description = origin.continued(description)
    settings: dict[str, Any] = {
        "recipe": asdict(recipe),
        "pretrained": weights.name if isinstance(weights, Path) else weights and recipe.backbone != COMPACT.backbone,
        "seed": run.seed,
        **(origin.record() if origin else {}),
        **({"encoder": run.encoder.name, "encoder_sha256": checksum(run.encoder)} if run.encoder else {}),
    }
    identity = f"{description.model_dump_json()}{settings}{run.minutes}{run.steps}{run.epochs}"
    checkpoint = Checkpoint.of(run.output, identity.encode())
    resume = checkpoint.is_resumable(overwrite=run.overwrite)

    torch.manual_seed(run.seed)
    if origin:
        network = origin.network(description)
    else:
        network = Calculator(architecture, description.inputs, description.outputs, weights)
    if encoder and isinstance(network.backbone, EncoderBackbone):
        on_weights, start = encoder.start(network.backbone, run)
        notes += on_weights
        settings["pretrained"] = start != "scratch" and settings["pretrained"]
    if recipe.freeze:
        network.freeze_backbone()

    def predictor(candidate: nn.Module) -> Predictor:
        assert isinstance(candidate, Calculator)
        return Predictor(WindowedNetwork(candidate, tiling, device, choose_precision(device)), description, biomass)

    def beside_truth(candidate: nn.Module, batch: Batch) -> tuple[Tensors, Tensors]:
        targets = {name: values[team.part()].to(device) for name, values in batch.targets.items()}
        return candidate(batch.image[team.part()].to(device)), targets

    def loss(candidate: nn.Module, batch: Batch) -> torch.Tensor:
        batch = tumbled(batch) if trainer.share < recipe.tumbling else batch
        return quantile_loss(*beside_truth(candidate, batch), description.outputs, loss_weights)

    def validation_metrics(candidate: nn.Module) -> Metrics:
        return score_pieces(pieces, predictor(candidate)).metrics(biomass)

    def validate(candidate: nn.Module) -> float:
        metrics = validation_metrics(candidate)
        if not metrics:
            raise LandgaugeError(
                f"No validation pixel of {pairs[0].heights} could be scored: its heights are above "
                f"{TALLEST_SCORED_M:g} m, or training diverged. Check --height-unit and --learning-rate."
            )
        scored = [output for output in description.outputs if output.name in metrics]
        return sum(loss_weights[o.name] * (metrics[o.name]["mae"] or 0.0) / o.deviation for o in scored)

    pieces = validation_pieces([cells[position] for position in held_out], predictor(network))
    crops = Crops(training_cells, labels[labels > 0], description, biomass, recipe, run.seed)
    del ground

    loss_weights = recipe.loss_weights
    if recipe.balances:
        with torch.no_grad():
            first = [beside_truth(network.to(device).eval(), crops[step]) for step in range(_INITIAL_BATCHES)]
            settings["initial_losses"] = {
                output.name: fmean(float(quantile_loss(*each, [output], {output.name: 1})) for each in first)
                for output in description.outputs
            }
        settings["loss_weights"] = loss_weights = balanced_weights(settings["initial_losses"])

    trainer = Trainer(network, crops, loss, validate, recipe.optimisation, device, run.seed)
    progress = trainer.run(_budget(run, recipe, crops.ground_pixels, description), checkpoint, resume=resume)
    record = {"landgauge": __version__, "timm": version("timm"), "pixels": round(labels.sum()), **settings}
    record |= {"steps": progress.step, "best_step": progress.best_step}
    if description.has_quantiles:
        uncertainty = measure_uncertainty(predictor(network), pieces, crops)
        description = description.model_copy(update={"uncertainty": uncertainty})
    trained = description.model_copy(update={"training": record, "validation": validation_metrics(network)})
    earlier = origin.path if origin else run.encoder
    whole = origin.completed(network, trained) if origin else trained
    checkpoint.finish(network, whole, read_ground(earlier) if earlier else {})
    return trained, notes + ["The run was resumed from its checkpoint."] * resume


def _split(
    pairs: Sequence[Pair], ground: Survey, size_m: float, footprints: list[Grid], known: np.ndarray | None
) -> tuple[Split, np.ndarray]:
    """With which of the surveyed pixels are for training."""
    if not pairs[0].tile:
        split = split_blocks(ground.positions, ground.measured[0], size_m, footprints, pairs[0].heights, known)
        return split, np.isin(block_ids(ground.positions, split.block_m), split.training)
    in_training = ~np.array([cell.pair.held_out for cell in ground.cells])[ground.owners]
    sides = [pair.held_out for pair in pairs]
    return split_as_published(ground.positions, in_training, size_m, footprints, sides, pairs[0].heights), in_training


def _budget(run: Options, recipe: Recipe, ground_pixels: float, description: Description) -> Budget:
    """An epoch is as many crops as would cover the training ground once."""
    settings = recipe.optimisation
    covering = math.ceil(ground_pixels / (recipe.batch_size * recipe.crop**2))
    epoch_steps = max(covering, _LEAST_EPOCH_STEPS[settings.anneals])
    minutes = run.minutes or (None if run.steps or run.epochs else settings.default_minutes)
    return Budget(
        run.steps or (run.epochs or settings.most_epochs) * epoch_steps,
        epoch_steps,
        60 * (minutes or math.inf),
        run.started,
        _PASSES_FOR_INTERVALS * description.has_quantiles,
    )
