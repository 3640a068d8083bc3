"""MERGED: rewrite this docstring.

The loss. With the median as the only quantile, it is the paper's weighted L1.

Training the calculator on image and height pairs, from survey to saved model.

`landgauge train`.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn

from landgauge import __version__, parsing
from landgauge.carbon.biomass import Biomass, StatedCoefficients
from landgauge.errors import LandgaugeError
from landgauge.height.block_split import split_as_published, split_blocks
from landgauge.height.configure import BaseModelFile, describe, design_network, plan_encoder
from landgauge.height.open_pairs import files_of, open_pairs, require_pairs_fit
from landgauge.height.pairs import Pair
from landgauge.height.predict import Predictor
from landgauge.height.samples import (
    CropBatch,
    CropSampler,
    LabelSample,
    nominal_scale,
    pair_footprint,
    random_flip_rotate,
    sample_labels,
    separate_footprints,
)
from landgauge.height.validation import measure_uncertainty, score_windows, validation_windows
from landgauge.measurements.rasters import TargetRaster
from landgauge.models.backbones import EncoderBackbone
from landgauge.models.calculator import Calculator
from landgauge.models.device import choose_precision
from landgauge.models.inference import WindowedNetwork
from landgauge.models.spec import (
    BlockSplit,
    HeightModelSpec,
    OutputSpec,
    checksum,
    least_share,
    read_height_spec,
    read_seen_cells,
)
from landgauge.options.per_command import TrainOptions
from landgauge.outputs import check_output, guarded
from landgauge.raster.earth_blocks import block_ids
from landgauge.raster.file import reading
from landgauge.raster.grid import Grid
from landgauge.sensors.composite import scenes_of
from landgauge.training import distributed
from landgauge.training.metrics import TALLEST_SCORED_M, Metrics
from landgauge.training.recipes import COMPACT, RECIPES, Recipe, TrainingSettings, chosen_recipe
from landgauge.training.trainer import Budget, Checkpoint, Tensors, Trainer

_MIN_EPOCH_STEPS = {True: 4, False: 50}  # a plateau cannot be judged on a handful of steps
_INITIAL_BATCHES = 4
_PASSES_FOR_INTERVALS = 3  # measuring them takes about as long as this many validations
_CACHE_BYTES = 256 << 20
_OF_AN_ENCODER = ("encoder", "temporal", "frames")
_SET_BY_A_MODEL = (
    *_OF_AN_ENCODER,
    "preset",
    "backbone",
    "pretrained",
    "weights",
    "baseline",
    "decoder",
    "decoder_depth",
    "variables",
)


def balanced_weights(initial_losses: Mapping[str, float]) -> dict[str, float]:
    """Weights that sum to 1, under which every task starts with the same share of the loss."""
    inverses = {name: 1 / loss if loss else 0.0 for name, loss in initial_losses.items()}  # 0: it had no labels
    return {name: inverse / (sum(inverses.values()) or 1) for name, inverse in inverses.items()}


def quantile_loss(
    predictions: Mapping[str, torch.Tensor],
    targets: Mapping[str, torch.Tensor],
    outputs: Sequence[OutputSpec],
    weights: Mapping[str, float],
) -> torch.Tensor:
    """Twice the pinball loss over labelled pixels, in standard deviations so that no task's unit outweighs another."""
    losses = []
    for output in outputs:
        predicted, target = predictions[output.name], targets[output.name][:, None]
        labelled = ~target.isnan()
        errors = (target.nan_to_num() - predicted) * labelled
        levels = predicted.new_tensor(output.quantiles).view(-1, 1, 1)
        summed = torch.maximum(levels * errors, (levels - 1) * errors).sum()
        pinball = distributed.all_reduce_sum(summed) / (
            distributed.all_reduce_sum(labelled.sum()).clamp(min=1) * len(levels)
        )
        losses.append(weights[output.name] * 2 * pinball / output.deviation)
    return torch.stack(losses).sum()


def train_calculator(
    pairs: Sequence[Pair],
    biomass: Biomass,
    recipe: Recipe,
    run: TrainingSettings,
    device: torch.device,
    origin: BaseModelFile | None = None,
) -> tuple[HeightModelSpec, list[str]]:
    """The description of what was trained, and notes on the run."""
    weights = Path(run.weights) if run.weights else run.pretrained
    if origin:
        scale, size_m = origin.description.inputs.nominal_scale, origin.description.inputs.pixel_size_m
    else:
        scale = nominal_scale(pairs, recipe)
        size_m = float(f"{max(pair.imagery.grid.pixel_side_m for pair in pairs):.3g}")
    footprints = [grid[window] for grid, window in (pair_footprint(pair, size_m) for pair in pairs)]

    ground = sample_labels(pairs, size_m, biomass)
    known = origin.trained_on(ground.positions) if origin else None
    split, in_training = _split(pairs, ground, size_m, footprints, known)
    cells, held_out = separate_footprints(ground.cells, split), np.unique(ground.owners[~in_training])
    labels = np.bincount(ground.owners, ground.weights * in_training, len(cells))
    training_cells, encoder = [cell for cell, count in zip(cells, labels, strict=True) if count], None
    if origin:
        architecture, tiling = origin.description.architecture, origin.description.tiling
    elif run.names_an_encoder:
        encoder = plan_encoder(recipe, run, training_cells, split, size_m)
        recipe, architecture, tiling = encoder.recipe, encoder.architecture, encoder.tiling
    else:
        recipe, architecture, tiling = design_network(recipe, max(max(pair.imagery.grid.shape) for pair in pairs))
    distributed.require_batch_size(recipe.batch_size, least_share(architecture.baseline))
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

    def beside_truth(candidate: nn.Module, batch: CropBatch) -> tuple[Tensors, Tensors]:
        targets = {name: values[distributed.shard()].to(device) for name, values in batch.targets.items()}
        return candidate(batch.image[distributed.shard()].to(device)), targets

    def loss(candidate: nn.Module, batch: CropBatch) -> torch.Tensor:
        batch = random_flip_rotate(batch) if trainer.share < recipe.tumbling else batch
        return quantile_loss(*beside_truth(candidate, batch), description.outputs, loss_weights)

    def validation_metrics(candidate: nn.Module) -> Metrics:
        return score_windows(pieces, predictor(candidate)).metrics(biomass)

    def validate(candidate: nn.Module) -> float:
        metrics = validation_metrics(candidate)
        if not metrics:
            raise LandgaugeError(
                f"No validation pixel of {pairs[0].heights} could be scored: its heights are above "
                f"{TALLEST_SCORED_M:g} m, or training diverged. Check --height-unit and --learning-rate."
            )
        scored = [output for output in description.outputs if output.name in metrics]
        return sum(loss_weights[o.name] * (metrics[o.name]["mae"] or 0.0) / o.deviation for o in scored)

    pieces = validation_windows([cells[position] for position in held_out], predictor(network))
    crops = CropSampler(training_cells, labels[labels > 0], description, biomass, recipe, run.seed)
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
    checkpoint.finish(network, whole, read_seen_cells(earlier) if earlier else {})
    return trained, notes + ["The run was resumed from its checkpoint."] * resume


def _split(
    pairs: Sequence[Pair], ground: LabelSample, size_m: float, footprints: list[Grid], known: np.ndarray | None
) -> tuple[BlockSplit, np.ndarray]:
    """With which of the surveyed pixels are for training."""
    if not pairs[0].tile:
        split = split_blocks(ground.positions, ground.measured[0], size_m, footprints, pairs[0].heights, known)
        return split, np.isin(block_ids(ground.positions, split.block_m), split.training)
    in_training = ~np.array([cell.pair.held_out for cell in ground.cells])[ground.owners]
    sides = [pair.held_out for pair in pairs]
    return split_as_published(ground.positions, in_training, size_m, footprints, sides, pairs[0].heights), in_training


def _budget(run: TrainingSettings, recipe: Recipe, ground_pixels: float, description: HeightModelSpec) -> Budget:
    """An epoch is as many crops as would cover the training ground once."""
    settings = recipe.optimisation
    covering = math.ceil(ground_pixels / (recipe.batch_size * recipe.crop**2))
    epoch_steps = max(covering, _MIN_EPOCH_STEPS[settings.anneals])
    minutes = run.minutes or (None if run.steps or run.epochs else settings.default_minutes)
    return Budget(
        run.steps or (run.epochs or settings.most_epochs) * epoch_steps,
        epoch_steps,
        60 * (minutes or math.inf),
        run.started,
        _PASSES_FOR_INTERVALS * description.has_quantiles,
    )


@guarded
def train_height_model(options: TrainOptions) -> dict[str, Any]:
    """Learn canopy height from imagery and heights, or learn a task. Repeat the call to resume a killed run.

    `from_` is a model to adapt to these heights, or to add the variable of `target` to.
    """
    given = vars(options)
    settings = TrainingSettings.parse(given)
    if options.target and not options.from_:
        raise LandgaugeError("--target adds a variable to a trained model. Pass that model as --from.")
    if options.from_:
        options.refuse(_SET_BY_A_MODEL, "--from")
    if settings.names_an_encoder:
        options.refuse(("baseline",), "an encoder")
    elif options.temporal or options.frames is not None:
        raise LandgaugeError(
            "--temporal and --frames need an encoder as the backbone. Pass --encoder, or --backbone conv."
        )
    earlier = read_height_spec(parsing.path(options.from_)) if options.from_ else None
    if options.weights and not (
        parsing.path(options.weights).suffix == ".safetensors" and parsing.path(options.weights).is_file()
    ):
        raise LandgaugeError(
            f"--weights is {options.weights}. Give an existing .safetensors file; pickles are not loaded."
        )

    with reading(_CACHE_BYTES):
        biomass = StatedCoefficients(
            options.forest_type, None, options.agb_a, options.agb_b, options.carbon_fraction
        ).resolve(earlier.coefficients if earlier else None)
        if biomass.types:
            raise LandgaugeError(f"`train` takes one forest type by name. Pass {options.forest_type} to `map` instead.")
        pairs, notes = open_pairs(given, ("train", "val"))
        named = [
            parsing.path(path)
            for path in (options.weights, options.wavelengths, options.from_, options.encoder)
            if path
        ]
        check_output(
            settings.output,
            overwrite=options.overwrite,
            inputs=named,
            rasters=files_of(pairs),
            data_sets=parsing.paths(options.open_canopy or ()),
        )

        from landgauge.height.configure import BaseModelFile
        from landgauge.training import distributed

        origin = None
        if options.from_ and earlier:
            require_pairs_fit(pairs, earlier, options.from_)
            labels = pairs[0].heights
            origin = BaseModelFile(
                parsing.path(options.from_), earlier, labels if isinstance(labels, TargetRaster) else None
            )
            if earlier.added and not options.target:
                notes.append(f"Only the heads were adapted, so that {earlier.added[0].name} stays as it was.")
        recipe = chosen_recipe(origin.recipe() if origin else RECIPES[settings.preset], settings)
        with distributed.launch("train", given, notes) as where:
            description, of_run = train_calculator(pairs, biomass, recipe, settings, where, origin)

    notes += of_run
    if description.inputs.nominal_scale:
        notes.append("The images are 8-bit display values: SAVI and EVI were learned with a nominal scale of 1/255.")
    return {
        "output": str(settings.output),
        "pairs": len(pairs),
        "training_pixels": description.training["pixels"],
        "steps": description.training["steps"],
        "best_step": description.training["best_step"],
        "seconds": time.monotonic() - settings.started,
        "validation": description.validation,
        "notes": notes,
    }
