"""How a height model learns: its training and validation data, its first weights, and its loss."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from landgauge import parsing
from landgauge.carbon.biomass import Biomass
from landgauge.errors import LandgaugeError
from landgauge.height.configure import BaseModelFile, describe_model, design_network, plan_encoder, survey_pairs
from landgauge.height.metrics import TALLEST_SCORED_M, Metrics
from landgauge.height.pairs import Pair
from landgauge.height.predict import Predictor
from landgauge.height.samples import CropBatch, CropSampler
from landgauge.height.validation import measure_uncertainty, score_windows, validation_windows
from landgauge.models.backbones import EncoderBackbone
from landgauge.models.calculator import Calculator
from landgauge.models.device import choose_precision
from landgauge.models.inference import WindowedNetwork
from landgauge.models.presets import min_batch_size
from landgauge.models.spec import HeightModelSpec, OutputSpec, read_seen_cells
from landgauge.options.per_command import TrainOptions
from landgauge.training import distributed
from landgauge.training.augment import random_flip_rotate
from landgauge.training.encoder_setup import SpectralStatistics, load_initial_weights
from landgauge.training.recipes import COMPACT, Recipe, names_an_encoder
from landgauge.training.trainer import Tensors, TrainingJob, seed_generators

_MIN_EPOCH_STEPS = 4
_MIN_PLATEAU_STEPS = 50  # a plateau cannot be judged on a handful of steps
_INITIAL_BATCHES = 4
_VALIDATIONS_FOR_INTERVALS = 3  # measuring them takes about as long as this many validations


class HeightJob(TrainingJob[HeightModelSpec]):
    """The training of one height model, anew or from a `base` model. `notes` tell of its data and first weights."""

    network: Calculator
    batches: CropSampler
    records_circumstances = False

    def __init__(
        self,
        pairs: Sequence[Pair],
        biomass: Biomass,
        recipe: Recipe,
        base: BaseModelFile | None,
        options: TrainOptions,
        device: torch.device,
    ) -> None:
        self._labels = pairs[0].heights
        self._biomass = biomass
        self._base = base
        self._device = device
        survey = survey_pairs(pairs, biomass, recipe, base)
        self._pixels = round(survey.label_counts.sum())
        self.notes = list(survey.notes)

        spectra = None
        if base:
            plan = base.plan(recipe)
        elif names_an_encoder(options):
            plan, spectra = plan_encoder(recipe, options, survey)
        else:
            plan = design_network(recipe, max(max(pair.imagery.grid.shape) for pair in pairs))
        self._recipe = recipe = plan.recipe
        distributed.require_batch_size(recipe.batch_size, min_batch_size(plan.architecture.baseline))
        self.description = describe_model(plan, survey, pairs, biomass)
        if base:
            self.description = base.continued(self.description)

        pretrained = self._build_network(options, spectra)
        self.settings = {"recipe": asdict(recipe), "pretrained": pretrained, "seed": options.seed}
        if base:
            self.settings |= base.record()
        source = options.from_ or options.encoder
        self.seen_cells = read_seen_cells(parsing.path(source)) if source else {}

        self._validation = validation_windows(survey.validation_cells, self._predictor(self.network))
        self.batches = CropSampler(
            survey.training_cells, survey.label_counts, self.description, biomass, recipe, options.seed
        )
        self.schedule = recipe.schedule
        self.epoch_steps = _epoch_steps(recipe, self.batches.covered_pixels)
        self.further_validations = _VALIDATIONS_FOR_INTERVALS if self.description.has_quantiles else 0

        self._initial_losses = self._measure_initial_losses() if recipe.balances else None
        self._loss_weights = balanced_weights(self._initial_losses) if self._initial_losses else recipe.loss_weights

    def _build_network(self, options: TrainOptions, spectra: SpectralStatistics | None) -> str | bool:
        """Make the network. Return the name of the file of its backbone's weights, or whether it is pretrained."""
        spec = self.description
        weights = parsing.path(options.weights) if options.weights else None
        is_pretrained = options.pretrained and self._recipe.backbone != COMPACT.backbone
        seed_generators(options.seed, self._device)
        if self._base:
            self.network = self._base.network(spec)
        else:
            self.network = Calculator(spec.architecture, spec.inputs, spec.outputs, weights or options.pretrained)
        backbone = self.network.backbone
        if spectra and isinstance(backbone, EncoderBackbone):
            spectra.init_encoder(backbone)
            start, notes = load_initial_weights(backbone, backbone.encoding.temporal, options)
            self.notes += notes
            is_pretrained = is_pretrained and start != "scratch"
        if self._recipe.freeze:
            self.network.freeze_backbone()
        return weights.name if weights else is_pretrained

    @torch.no_grad()
    def _measure_initial_losses(self) -> dict[str, float]:
        """Return each variable's loss before any training."""
        network = self.network.to(self._device).eval()
        batches = [self._predictions_and_targets(network, self.batches[step]) for step in range(_INITIAL_BATCHES)]
        return {
            output.name: fmean(float(quantile_loss(*batch, [output], {output.name: 1})) for batch in batches)
            for output in self.description.outputs
        }

    def _predictions_and_targets(self, network: nn.Module, batch: CropBatch) -> tuple[Tensors, Tensors]:
        own = distributed.shard()
        targets = {name: values[own].to(self._device) for name, values in batch.targets.items()}
        return network(batch.image[own].to(self._device)), targets

    def _predictor(self, network: nn.Module) -> Predictor:
        assert isinstance(network, Calculator)
        windowed = WindowedNetwork(network, self.description.tiling, self._device, choose_precision(self._device))
        return Predictor(windowed, self.description, self._biomass)

    def augment(self, batch: CropBatch, fraction_done: float) -> CropBatch:
        """Flip and rotate the crops, in the first part of the run."""
        if fraction_done >= self._recipe.tumbling:
            return batch
        image, *targets = random_flip_rotate([batch.image, *batch.targets.values()])
        return CropBatch(image, dict(zip(batch.targets, targets, strict=True)))

    def loss(self, network: nn.Module, batch: CropBatch) -> Tensor:
        """Return the `quantile_loss` of a batch."""
        predictions, targets = self._predictions_and_targets(network, batch)
        return quantile_loss(predictions, targets, self.description.outputs, self._loss_weights)

    def scores(self, network: nn.Module) -> Metrics:
        """Score the validation blocks, predicted exactly as a map would be."""
        return score_windows(self._validation, self._predictor(network)).metrics(self._biomass)

    def monitor(self, scores: Metrics) -> float:
        """Return the variables' MAEs, in standard deviations and weighted as in the loss."""
        if not scores:
            raise LandgaugeError(
                f"No validation pixel of {self._labels} could be scored: its heights are above "
                f"{TALLEST_SCORED_M:g} m, or training diverged. Check --height-unit and --learning-rate."
            )
        return sum(
            self._loss_weights[output.name] * (scores[output.name]["mae"] or 0.0) / output.deviation
            for output in self.description.outputs
            if output.name in scores
        )

    def describe(self, record: dict[str, Any]) -> HeightModelSpec:
        """Describe the trained model, with intervals calibrated on the validation blocks."""
        record = record | {"timm": version("timm"), "pixels": self._pixels}
        if self._initial_losses:
            record |= {"initial_losses": self._initial_losses, "loss_weights": self._loss_weights}
        if self.description.has_quantiles:
            uncertainty = measure_uncertainty(self._predictor(self.network), self._validation, self.batches)
            self.description = self.description.model_copy(update={"uncertainty": uncertainty})
        return super().describe(record)

    def complete(self, trained: HeightModelSpec) -> HeightModelSpec:
        """Give the network back any heads of the base model that were left alone."""
        return self._base.completed(self.network, trained) if self._base else trained


def quantile_loss(
    predictions: Mapping[str, Tensor],
    targets: Mapping[str, Tensor],
    outputs: Sequence[OutputSpec],
    weights: Mapping[str, float],
) -> Tensor:
    """Return twice the pinball loss over labelled pixels, in standard deviations so that no unit outweighs another.

    With the median as the only quantile, this is the paper's weighted L1 loss.
    """
    losses = []
    for output in outputs:
        predicted = predictions[output.name]
        target = targets[output.name][:, None]
        labelled = ~target.isnan()
        errors = (target.nan_to_num() - predicted) * labelled
        levels = predicted.new_tensor(output.quantiles).view(-1, 1, 1)
        summed = distributed.all_reduce_sum(torch.maximum(levels * errors, (levels - 1) * errors).sum())
        pixels = distributed.all_reduce_sum(labelled.sum()).clamp(min=1)
        pinball = summed / (pixels * len(levels))
        losses.append(weights[output.name] * 2 * pinball / output.deviation)
    return torch.stack(losses).sum()


def balanced_weights(initial_losses: Mapping[str, float]) -> dict[str, float]:
    """Return weights that sum to 1, under which every variable starts with the same fraction of the loss."""
    inverses = {name: 1 / loss if loss else 0.0 for name, loss in initial_losses.items()}  # 0: it had no labels
    total = sum(inverses.values()) or 1
    return {name: inverse / total for name, inverse in inverses.items()}


def _epoch_steps(recipe: Recipe, area_pixels: float) -> int:
    """Return the steps of an epoch, whose crops would cover the training area once."""
    covering = math.ceil(area_pixels / (recipe.batch_size * recipe.crop**2))
    return max(covering, _MIN_EPOCH_STEPS if recipe.optimisation.anneals else _MIN_PLATEAU_STEPS)
