"""Scoring a model of a task against a split's labels, and an encoder on what it was pretrained to do.

Every score is pooled over the whole split, and each sample is scored once, by one process.
"""

from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from landgauge import parsing
from landgauge.archive.archive import evenly_spaced
from landgauge.errors import LandgaugeError
from landgauge.models.device import autocast, choose_precision
from landgauge.models.spec import Target, TaskModelSpec, read_seen_cells
from landgauge.models.storage import load_network
from landgauge.models.temporal_networks import Forecaster, MaskedModel
from landgauge.options.per_command import EvaluateOptions
from landgauge.physics.metrics import ErrorSums
from landgauge.raster.grid import PixelWindow
from landgauge.results import TaskEvaluateResult
from landgauge.tasks.task import IGNORE, Task
from landgauge.temporal.datasets import (
    CONTEXT_FRAMES,
    BatchSampler,
    ForecastSample,
    LabelledBatch,
    PatchCache,
    SequenceBatches,
    TaskDataset,
)
from landgauge.training import distributed
from landgauge.training.encoder_setup import is_same_input
from landgauge.training.leakage import overlap_fractions, require_unseen_future

Scores = dict[str, Any]
_MAX_BATCH_VALUES = 1 << 24
_MAX_BATCH_PIXELS = 1 << 17
_CACHE_BYTES = 256 << 20
_SPLITS_IN_TRAINING_AREA = ("train", "ood_temp_test")  # the paper's tests of a later period return there on purpose


def evaluate_on_task(
    task: Task, splits: list[str], options: EvaluateOptions, device: torch.device
) -> TaskEvaluateResult:
    """Score the options' model on each split, and say how much of each it has already seen."""
    path = parsing.path(options.model)
    network, spec = load_network(path, "temporal")
    network.to(device)
    if not is_same_input(spec.sensing, task.archive) or spec.sensing.resolution != task.archive.cells.resolution:
        raise LandgaugeError(
            f"{path} was trained on other bands, units or pixels than those of {task.path}. "
            f"Fine-tune it first: landgauge train --task {task.path} --encoder {path}"
        )
    seen = read_seen_cells(path)
    require_unseen_future(seen, task, path)

    metrics: dict[str, Any] = {}
    overlap: dict[str, Any] = {}
    notes = []
    for split in splits:
        overlap[split] = overlap_fractions(seen, task, split)
        trained_on = overlap[split].get("training")
        if trained_on and split not in _SPLITS_IN_TRAINING_AREA and not options.include_training:
            raise LandgaugeError(
                f"{path} was trained on the ground of {trained_on:.0%} of the {split} samples of {task.path}. "
                "Score it on its own task, check that with `landgauge audit`, or pass --include-training."
            )
        for stage, fraction in overlap[split].items():
            if fraction:
                notes.append(f"{fraction:.0%} of the {split} samples lie on ground that the model saw in {stage}.")

        if isinstance(spec, TaskModelSpec):
            _require_same_target(spec, task, options.frames, path)
            dataset = TaskDataset(task, split, options.frames or spec.target.frames, cache_bytes=_CACHE_BYTES)
            name = task.description.name
            scores = score_split(network, dataset, spec.target, device)
        else:
            assert isinstance(network, MaskedModel | Forecaster)
            cells = task.archive.select(uids={sample.uid for sample in task.samples(split)})
            name = "next_frame" if spec.temporal else "reconstruction"
            scores = PretrainingScorer(PatchCache(cells, _CACHE_BYTES), device).scores(network)
        metrics[name if split == splits[0] else f"{name}/{split}"] = scores
    return {"metrics": metrics, "splits": splits, "overlap": overlap, "notes": notes}


def _require_same_target(spec: TaskModelSpec, task: Task, frames: int | None, path: Path) -> None:
    target = spec.target
    model_classes = [(each.code, each.name) for each in target.classes]
    task_classes = [(each.code, each.name) for each in task.description.classes]
    if target.kind != task.description.kind or model_classes != task_classes:
        raise LandgaugeError(
            f"{path} was trained for {target.kind} with {len(target.classes)} classes that are not those of "
            f"{task.path}. Train a model on this task."
        )
    if not spec.temporal and frames not in (None, target.frames):
        raise LandgaugeError(f"{path} takes {target.frames} frames only. Leave --frames out.")


def score_split(network: nn.Module, dataset: TaskDataset, target: Target, device: torch.device) -> Scores:
    """Score a task's model on a split, by the metrics of the task's kind."""
    names = [each.name for each in target.classes]
    batches = _predictions(network, dataset, device)

    if target.kind == "multilabel":
        logits_and_truth = np.zeros((2, len(dataset), len(names)))
        for positions, predicted, truth in batches:
            logits_and_truth[:, positions] = predicted, truth
        logits, truth = distributed.all_reduce_array(logits_and_truth)
        return multilabel_scores(logits, truth > 0.5, names)

    if target.kind == "regression":
        sums = ErrorSums()
        for _, predicted, truth in batches:
            labelled = ~np.isnan(truth)
            sums += ErrorSums.of(predicted[:, 0][labelled], truth[labelled], centre=target.mean)
        sums = ErrorSums(*distributed.all_reduce_array(astuple(sums)).tolist())
        metrics = sums.metrics() if sums.count else {"mae": None}
        return {**metrics, "pixels": int(sums.count)}

    confusion = np.zeros(len(names) ** 2)
    for _, predicted, truth in batches:
        pairs = truth * len(names) + predicted.argmax(1)
        confusion += np.bincount(pairs[truth != IGNORE], minlength=len(confusion))
    return class_scores(distributed.all_reduce_array(confusion).reshape(len(names), -1), names, target.kind)


def _predictions(
    network: nn.Module, dataset: TaskDataset, device: torch.device
) -> Iterator[tuple[list[int], np.ndarray, np.ndarray]]:
    """Yield the positions, the network's outputs and the labels of this process's samples, a batch at a time."""
    pixels = dataset.frames * dataset.task.description.size**2
    values = pixels * len(dataset.patches.archive.description.bands)
    batch_size = max(min(_MAX_BATCH_PIXELS // pixels, _MAX_BATCH_VALUES // values), 1)
    own = range(len(dataset))[distributed.shard()]
    for first in range(0, len(own), batch_size):
        positions = list(own[first : first + batch_size])
        frames, label = LabelledBatch.of([dataset.item(position) for position in positions])
        with torch.no_grad(), autocast(device, choose_precision(device)):
            predicted = network(frames.to(device))
        yield positions, predicted.cpu().numpy(), label.numpy()


def class_scores(confusion: np.ndarray, names: list[str], kind: str = "segmentation") -> Scores:
    """Return IoU, F1 and accuracy from a confusion matrix whose rows are the true classes.

    Means are over the classes that occur in the truth. Those of a change task are of the changed class alone.
    """
    correct = np.diag(confusion)
    true = confusion.sum(1)
    predicted = confusion.sum(0)
    averaged = [1] if kind == "change" else np.flatnonzero(true).tolist()
    if not true[averaged].any():
        return {"miou": None, "f1": None, "pixels": int(true.sum())}
    iou = correct / np.maximum(true + predicted - correct, 1)
    f1 = 2 * correct / np.maximum(true + predicted, 1)
    return {
        "miou": float(iou[averaged].mean()),
        "f1": float(f1[averaged].mean()),
        "accuracy": float(correct.sum() / true.sum()),
        "pixels": int(true.sum()),
        "classes": {
            names[at]: {"iou": float(iou[at]), "f1": float(f1[at]), "pixels": int(true[at])}
            for at in np.flatnonzero(true)
        },
    }


def multilabel_scores(logits: np.ndarray, truth: np.ndarray, names: list[str]) -> Scores:
    """Return mAP and F1 from arrays of (sample, class). A class that all samples have, or none, is left out."""
    varied = np.flatnonzero(truth.any(0) & ~truth.all(0))
    if not len(varied):
        return {"map": None, "f1": None, "samples": len(truth)}
    predicted = logits > 0
    f1 = 2 * (predicted & truth).sum(0) / np.maximum(predicted.sum(0) + truth.sum(0), 1)
    precisions = [_average_precision(logits[:, at], truth[:, at]) for at in varied]
    return {
        "map": float(np.mean(precisions)),
        "micro_map": _average_precision(logits[:, varied].ravel(), truth[:, varied].ravel()),
        "f1": float(f1[varied].mean()),
        "samples": len(truth),
        "classes": {
            names[at]: {"ap": precision, "f1": float(f1[at]), "samples": int(truth[:, at].sum())}
            for at, precision in zip(varied, precisions, strict=True)
        },
    }


def _average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    """Return the mean, over the true samples, of the precision among all that score at least as high."""
    ranked = np.sort(scores)
    hits = np.sort(scores[truth])
    true_above = len(hits) - hits.searchsorted(hits)
    all_above = len(ranked) - ranked.searchsorted(hits)
    return float(np.mean(true_above / all_above))


class PretrainingExample(NamedTuple):
    """One rebuilt or predicted patch, as normalised images of (band, row, column)."""

    shown: Tensor
    baseline: Tensor
    """A guess that needs no model: the mean of the visible spectra, or the last frame."""
    predicted: Tensor
    truth: Tensor
    scored: Tensor


class PretrainingScorer:
    """How well an encoder rebuilds masked patches, or predicts the next frame, beside a guess that needs no model."""

    def __init__(self, patches: PatchCache, device: torch.device) -> None:
        self.patches = patches
        self._device = device
        self._sequences: SequenceBatches | None = None  # kept, with its tokens, from one validation to the next

    def scores(self, network: MaskedModel | Forecaster, limit: int | None = None) -> Scores:
        """Return mean squared errors in normalised units, over at most `limit` examples."""
        sums = np.zeros(3)
        for example in self.examples(network, limit, distributed.shard()):
            model_error = ((example.predicted - example.truth).square() * example.scored).sum()
            baseline_error = ((example.baseline - example.truth).square() * example.scored).sum()
            sums += torch.stack([model_error, baseline_error, example.scored.expand_as(example.truth).sum()]).tolist()
        model, baseline, count = distributed.all_reduce_array(sums).tolist()
        if not count:
            raise LandgaugeError(f"No patch of {self.patches.archive} can be scored. Give ground with more dates.")
        return {"mse": model / count, "baseline_mse": baseline / count, "ratio": model / baseline if baseline else None}

    def examples(
        self, network: MaskedModel | Forecaster, limit: int | None, shard: slice = slice(None)
    ) -> Iterator[PretrainingExample]:
        """Yield one shard of at most `limit` examples, which are spread evenly over the archive."""
        archive = self.patches.archive
        if isinstance(network, Forecaster):
            histories = [rows[: end + 1] for rows in archive.sequences.values() for end in range(2, len(rows))]
            for at in evenly_spaced(len(histories), limit or len(histories))[shard]:
                yield self._forecast(network, histories[at])
        else:
            for row in evenly_spaced(len(archive), limit or len(archive))[shard]:
                yield self._reconstruct(network, int(row))

    def _read(self, row: int) -> Tensor:
        return torch.from_numpy(self.patches.read(row))[None].to(self._device)

    @torch.no_grad()
    def _reconstruct(self, network: MaskedModel, row: int) -> PretrainingExample:
        image = self._read(row)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(row)  # every model meets the same masks
            (rebuilt,), (hidden,) = network.reconstruct(image)
        truth, valid = network.normaliser(image[0])
        # Where bands are hidden too, the baseline is still given all of them at the visible places.
        visible = valid & ~hidden.all(0, keepdim=True)
        baseline = (truth * visible).sum((1, 2), keepdim=True) / visible.sum().clamp(min=1)
        shown = truth.masked_fill(~visible, torch.nan)
        return PretrainingExample(shown, baseline, rebuilt.float(), truth, valid & hidden)

    @torch.no_grad()
    def _forecast(self, network: Forecaster, rows: range) -> PretrainingExample:
        size = self.patches.archive.cells.size
        if self._sequences is None:
            sampler = BatchSampler(seed=0, batch_size=1, size=size, crop=size)
            self._sequences = SequenceBatches(self.patches, sampler, network.encode, self._device)
        batch = self._sequences.batch(
            [ForecastSample(rows[:-1][-CONTEXT_FRAMES:], rows[-1], PixelWindow(0, 0, size, size))]
        )
        truth, valid = network.normaliser(batch.truth)
        last, last_valid = network.normaliser(self._read(rows[-2]))
        predicted = network(batch.tokens, batch.dates).float()
        if network.standardises_patches:  # it predicts each patch's pattern, so the last frame supplies the brightness
            mean, std = patch_moments(last, last_valid, network.encoder.patch)
            predicted = predicted * std + mean
        return PretrainingExample(last[0], last[0], predicted[0], truth[0], (valid & last_valid)[0])


def patch_moments(image: Tensor, valid: Tensor, patch: int) -> tuple[Tensor, Tensor]:
    """Return, at each pixel, the mean and standard deviation over the valid pixels and all bands of its patch."""
    layers = torch.cat([image.mean(1, keepdim=True), image.square().mean(1, keepdim=True), valid], 1)
    pooled = functional.interpolate(functional.avg_pool2d(layers, patch), scale_factor=patch)
    mean, mean_square = (pooled[:, :2] / pooled[:, 2:].clamp(min=1e-6)).split(1, 1)
    variance = (mean_square - mean**2).clamp(min=0)
    return mean, (variance + 1e-6).sqrt()
