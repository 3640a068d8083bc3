"""Training a model of a task, from scratch, on published weights or on a pretrained encoder, and the loss for it."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from landgauge import parsing
from landgauge.archive.archive import evenly_spaced
from landgauge.errors import LandgaugeError
from landgauge.models.spec import Target, TaskModelSpec, TemporalSpec, Timing, read_seen_cells, read_spec
from landgauge.models.temporal_networks import TaskNetwork
from landgauge.options.per_command import TrainOptions
from landgauge.tasks.task import IGNORE, Task
from landgauge.temporal.datasets import CACHE_BYTES, BatchSampler, LabelledBatch, TaskBatches, TaskDataset, target_date
from landgauge.temporal.map_dates import summarise_timings
from landgauge.temporal.scoring import Scores, score_split
from landgauge.training import distributed
from landgauge.training.encoder_setup import (
    SURVEYED_PATCHES,
    SpectralStatistics,
    encoder_for,
    fusion_for,
    is_same_input,
    load_initial_weights,
)
from landgauge.training.leakage import SeenCells, require_unseen_future
from landgauge.training.recipes import TEMPORAL_RECIPES, TemporalRecipe
from landgauge.training.trainer import TrainingJob, seed_generators

_CROP = 64
_SURVEYED_LABELS = 1000


class FinetuneJob(TrainingJob[TaskModelSpec]):
    """The training of one task's model. `notes` tell of the weights that it starts from."""

    def __init__(self, task: Task, options: TrainOptions, device: torch.device) -> None:
        self._task = task
        self._device = device
        self._recipe = TEMPORAL_RECIPES[options.preset]
        self._training = TaskDataset(task, "train", options.frames, cache_bytes=CACHE_BYTES)
        self._validation = TaskDataset(task, "val", options.frames, cache_bytes=CACHE_BYTES)
        target, class_fractions = _survey_labels(self._training)
        self._class_fractions = torch.tensor(class_fractions, dtype=torch.float32, device=device)

        source = None
        cells = SeenCells.of_samples(task, self._training.samples)
        self.seen_cells = {"training": cells.rows}
        if options.encoder:
            encoder = parsing.path(options.encoder)
            source = read_spec(encoder, "temporal")
            earlier = read_seen_cells(encoder)
            require_unseen_future(earlier, task, encoder)
            self.seen_cells = cells.added_to(earlier, "training")
        spectra = SpectralStatistics.of(_example_patches(self._training))
        description = _describe_model(task, spectra, target, source, options)

        seed_generators(options.seed, device)
        self.network = network = TaskNetwork(description)
        spectra.init_encoder(network)
        start, self.notes = load_initial_weights(network, description.temporal, options)
        if options.freeze:
            network.freeze_encoder()

        record = {"task": task.description.name, "start": start, "class_shares": class_fractions.round(6).tolist()}
        self.description = description.model_copy(update={"training": record, "timings": _timings(self._training)})
        self._plan_batches(options, network.encoder.width)
        self.settings = {"schedule": asdict(self.schedule), "seed": options.seed, "freeze": bool(options.freeze)}
        self.settings |= record

    def _plan_batches(self, options: TrainOptions, encoder_width: int) -> None:
        recipe = self._recipe
        target = self.description.target
        epochs = recipe.task_epochs.get((self._task.description.product, target.horizon), recipe.finetuning.epochs)
        self.schedule = replace(recipe.finetuning, epochs=epochs).with_options(options, encoder_width)
        self.epoch_steps = math.ceil(len(self._training) / self.schedule.batch_size)

        size = self.description.sensing.size
        is_cropped = target.kind != "multilabel" and encoder_width <= recipe.max_cropped_width
        crop = min(size, _CROP) if is_cropped else size
        sampler = BatchSampler(options.seed, self.schedule.batch_size, size, crop, jitter=recipe.jitter)
        self.batches = TaskBatches(self._training, sampler)

    def loss(self, network: nn.Module, batch: LabelledBatch) -> Tensor:
        """Return the `task_loss` of a batch."""
        predicted = network(batch.frames.to(self._device))
        label = batch.label.to(self._device)
        return task_loss(predicted, label, self.description.target, self._class_fractions, self._recipe)

    def scores(self, network: nn.Module) -> Scores:
        """Score the task's val split."""
        return score_split(network, self._validation, self.description.target, self._device)

    def monitor(self, scores: Scores) -> float:
        """Return a regression's MAE, or the negative of the recipe's metric for classes."""
        kind = self.description.target.kind
        score = scores.get(self._recipe.monitored_metric(kind))
        if score is None:
            raise LandgaugeError(
                f"The val split of {self._task.path} cannot be scored: its labels are missing or all the same. "
                "Make the task again with another --seed, or with more labelled ground."
            )
        return score if kind == "regression" else -score

    def describe(self, record: dict[str, Any]) -> TaskModelSpec:
        """Describe the trained model, with the number of its training samples."""
        return super().describe(record | {"samples": len(self._training)})


def task_loss(
    predicted: Tensor, label: Tensor, target: Target, class_fractions: Tensor, recipe: TemporalRecipe
) -> Tensor:
    """Return the loss over the labelled pixels of the whole batch. `class_fractions` are the training split's."""
    if target.kind == "multilabel":
        summed = functional.binary_cross_entropy_with_logits(predicted, label, reduction="sum")
        return _batch_mean(summed, summed.new_tensor(label.numel()))
    if target.kind == "regression":
        labelled = ~label.isnan()
        errors = (predicted[:, 0] - label.nan_to_num()).abs() * labelled
        return _batch_mean(errors.sum() / target.deviation, labelled.sum())

    if target.kind == "change" and recipe.change_weight is not None:
        weights = class_fractions.new_tensor([1, recipe.change_weight])
    elif recipe.class_weights == "balanced":
        weights = class_fractions.clamp(min=1e-3) ** -0.5
    else:
        weights = torch.ones_like(class_fractions)
    labelled = label != IGNORE
    log_probabilities = predicted.permute(0, 2, 3, 1)[labelled].log_softmax(1)
    truth = label[labelled]
    summed = functional.nll_loss(log_probabilities, truth, weights, reduction="sum")
    cross_entropy = _batch_mean(summed, weights[truth].sum())
    if recipe.adds_iou_loss:
        return cross_entropy + _soft_iou_loss(log_probabilities.exp(), truth)
    return cross_entropy


def _soft_iou_loss(probabilities: Tensor, truth: Tensor) -> Tensor:
    """Return one minus the mean IoU of the classes in the batch, with probabilities in place of decisions."""
    one_hot = functional.one_hot(truth, probabilities.shape[1]).float()
    sums = torch.stack([(probabilities * one_hot).sum(0), (probabilities + one_hot).sum(0), one_hot.sum(0)])
    intersection, both_areas, true_area = distributed.all_reduce_sum(sums)
    iou = intersection / (both_areas - intersection + 1)
    is_present = true_area > 0
    return ((1 - iou) * is_present).sum() / is_present.sum().clamp(min=1)


def _batch_mean(summed: Tensor, count: Tensor) -> Tensor:
    return distributed.all_reduce_sum(summed) / distributed.all_reduce_sum(count).clamp(min=1e-9)


def _survey_labels(dataset: TaskDataset) -> tuple[Target, np.ndarray]:
    """Return the target, and the fraction that each class makes up, from the training labels alone."""
    task = dataset.task
    target = Target.model_validate(task.description.model_dump() | {"frames": dataset.frames})
    labels = np.stack([dataset.label(at) for at in evenly_spaced(len(dataset), _SURVEYED_LABELS)])
    if target.kind == "regression":
        values = labels[~np.isnan(labels)].astype(float)
        if values.size and values.std() > 0:
            scaled = target.model_copy(update={"mean": float(values.mean()), "deviation": float(values.std())})
            return scaled, np.ones(1)
    elif target.kind == "multilabel":
        if labels.std(0).any():
            return target, labels.mean(0, dtype=float)
    else:
        counts = np.bincount(labels[labels != IGNORE], minlength=len(target.classes))
        if np.count_nonzero(counts) > 1:
            return target, counts / counts.sum()
    raise LandgaugeError(
        f"The training labels of {task.path} hold only one class or value, so there is nothing to learn. "
        "Make the task from labels that vary on the training ground."
    )


def _example_patches(dataset: TaskDataset) -> Iterator[np.ndarray]:
    paths = sorted({path for sample in dataset.samples for path in sample.paths})
    return (dataset.patches.read(paths[at]) for at in evenly_spaced(len(paths), SURVEYED_PATCHES))


def _describe_model(
    task: Task, spectra: SpectralStatistics, target: Target, source: TemporalSpec | None, options: TrainOptions
) -> TaskModelSpec:
    """Describe the model to train. An encoder that meets its own bands again keeps its normalisation."""
    clipped = source.sensing.clipped if source else TEMPORAL_RECIPES[options.preset].clips_inputs
    inputs = spectra.input_spec(task.archive, clipped=clipped)
    if source and is_same_input(source.sensing, task.archive):
        inputs = inputs.model_copy(update={"mean": source.sensing.mean, "deviation": source.sensing.deviation})
    encoder = encoder_for(inputs, source, options)
    fusion = None
    if target.horizon in ("short", "long"):
        fusion = fusion_for(source, options)
    elif options.temporal:
        raise LandgaugeError(f"--temporal is for short and long horizons, not a {target.horizon} task. Leave it out.")
    return TaskModelSpec(preset=options.preset, sensing=inputs, encoder=encoder, temporal=fusion, target=target)


def _timings(dataset: TaskDataset) -> tuple[Timing, ...]:
    task = dataset.task
    timings = (
        Timing(first=sample.dates[0], last=sample.dates[-1], target=target_date(task, sample, sample.dates[-1]))
        for sample in dataset.samples
    )
    return summarise_timings(timings, task.description.horizon)
