"""MERGED: rewrite this docstring.

A task's loss, and its scores pooled over a whole split.

Scoring a model of a task, or a pretrained encoder, on a task's held-out ground.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.models.device import autocast, choose_precision
from landgauge.models.spec import Target, TaskModelSpec, read_seen_cells
from landgauge.models.storage import load_series_model
from landgauge.options.per_command import EvaluateOptions
from landgauge.outputs import guarded
from landgauge.tasks.task import IGNORE, Task
from landgauge.temporal.datasets import LabelledBatch, PatchCache, TaskDataset
from landgauge.temporal.pretext import Pretext
from landgauge.temporal.run import is_same_input
from landgauge.training import distributed
from landgauge.training.leakage import overlaps, require_unseen_future

HEADLINE = {"segmentation": "miou", "change": "f1", "multilabel": "map", "regression": "mae"}
_BATCH_VALUES, _BATCH_PIXELS = 1 << 24, 1 << 17
_PAPER_CHANGE_WEIGHT = 10.0
Scores = dict[str, Any]
_CACHE_BYTES = 256 << 20


def deciding_score(kind: str, *, paper: bool) -> str:
    """The one that chooses a checkpoint or a learning rate."""
    return "micro_map" if paper and kind == "multilabel" else HEADLINE.get(kind, "mae")


def task_loss(predicted: Tensor, label: Tensor, target: Target, shares: Tensor, *, paper: bool) -> Tensor:
    """Over the labelled pixels of the whole batch. `shares` are the classes' in the training split."""
    if target.kind == "multilabel":
        summed = functional.binary_cross_entropy_with_logits(predicted, label, reduction="sum")
        return _mean(summed, summed.new_tensor(label.numel()))
    if target.kind == "regression":
        errors = (predicted[:, 0] - label.nan_to_num()).abs() * ~label.isnan()
        return _mean(errors.sum() / target.deviation, (~label.isnan()).sum())
    if not paper:
        weights = shares.clamp(min=1e-3) ** -0.5  # every class counts the same in mIoU, however rare
    elif target.kind == "change":
        weights = shares.new_tensor([1, _PAPER_CHANGE_WEIGHT])
    else:
        weights = torch.ones_like(shares)
    labelled = label != IGNORE
    logs, truth = predicted.permute(0, 2, 3, 1)[labelled].log_softmax(1), label[labelled]
    entropy = _mean(functional.nll_loss(logs, truth, weights, reduction="sum"), weights[truth].sum())
    if paper:
        return entropy
    chances, hot = logs.exp(), functional.one_hot(truth, len(shares)).float()
    both, either, true = distributed.all_reduce_sum(
        torch.stack([(chances * hot).sum(0), (chances + hot).sum(0), hot.sum(0)])
    )
    return entropy + ((1 - both / (either - both + 1)) * (true > 0)).sum() / (true > 0).sum().clamp(min=1)


def _mean(summed: Tensor, count: Tensor) -> Tensor:
    return distributed.all_reduce_sum(summed) / distributed.all_reduce_sum(count).clamp(min=1e-9)


@torch.no_grad()
def score_split(network: nn.Module, dataset: TaskDataset, target: Target, device: torch.device) -> Scores:
    """Each sample is scored once, by one process."""
    pixels = dataset.frames * dataset.task.description.size**2
    step = max(
        min(_BATCH_PIXELS // pixels, _BATCH_VALUES // (pixels * len(dataset.patches.archive.description.bands))), 1
    )
    own, classes = range(len(dataset))[distributed.shard()], len(target.classes)
    tally = np.zeros(
        {"multilabel": (2, len(dataset), classes), "regression": (6,)}.get(target.kind, (classes, classes))
    )
    for first in range(0, len(own), step):
        positions = list(own[first : first + step])
        frames, label = LabelledBatch.of([dataset.item(position) for position in positions])
        with autocast(device, choose_precision(device)):
            predicted, truth = network(frames.to(device)).cpu().numpy(), label.numpy()
        if target.kind == "multilabel":
            tally[:, positions] = predicted, truth
        elif target.kind == "regression":
            true = truth[~np.isnan(truth)].astype(float)
            errors, centred = predicted[:, 0][~np.isnan(truth)] - true, true - target.mean
            tally += len(true), errors.sum(), np.abs(errors).sum(), errors @ errors, centred.sum(), centred @ centred
        else:
            pairs = (truth * classes + predicted.argmax(1))[truth != IGNORE]
            tally += np.bincount(pairs, minlength=classes**2).reshape(classes, classes)
    tally, names = distributed.all_reduce_array(tally), [each.name for each in target.classes]
    if target.kind == "multilabel":
        return multilabel_scores(tally[0], tally[1] > 0.5, names)
    return _regression_scores(tally) if target.kind == "regression" else class_scores(tally, names, target.kind)


def class_scores(confusion: np.ndarray, names: list[str], kind: str = "segmentation") -> Scores:
    """Rows are true classes. Means are over the classes in the truth; for change, of the changed class alone."""
    right, true, given = np.diag(confusion), confusion.sum(1), confusion.sum(0)
    if not (true[1] if kind == "change" else true.any()):
        return {"miou": None, "f1": None, "pixels": int(true.sum())}
    iou, f1 = right / np.maximum(true + given - right, 1), 2 * right / np.maximum(true + given, 1)
    counted = [1] if kind == "change" else np.flatnonzero(true)
    return {
        "miou": float(iou[counted].mean()),
        "f1": float(f1[counted].mean()),
        "accuracy": float(right.sum() / true.sum()),
        "pixels": int(true.sum()),
        "classes": {
            names[at]: {"iou": float(iou[at]), "f1": float(f1[at]), "pixels": int(true[at])}
            for at in np.flatnonzero(true)
        },
    }


def multilabel_scores(logits: np.ndarray, truth: np.ndarray, names: list[str]) -> Scores:
    """A class that every sample has, or none, cannot be ranked and is left out."""
    varied = np.flatnonzero(truth.any(0) & ~truth.all(0))
    if not len(varied):
        return {"map": None, "f1": None, "samples": len(truth)}
    f1 = 2 * ((logits > 0) & truth).sum(0) / np.maximum((logits > 0).sum(0) + truth.sum(0), 1)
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
    """The mean, over the true samples, of the precision among all that score at least as high."""
    ranked, hits = np.sort(scores), np.sort(scores[truth])
    return float(np.mean((len(hits) - hits.searchsorted(hits)) / (len(ranked) - ranked.searchsorted(hits))))


def _regression_scores(tally: np.ndarray) -> Scores:
    if not tally[0]:
        return {"mae": None, "pixels": 0}
    _, bias, absolute, squared, mean, squares = (tally / tally[0]).tolist()
    r2 = 1 - squared / (squares - mean**2) if squares > mean**2 else None
    return {"mae": absolute, "rmse": squared**0.5, "bias": bias, "r2": r2, "pixels": int(tally[0])}


def evaluate_on_task(
    path: Path, task: Task, splits: list[str], frames: int | None, device: torch.device, *, include_training: bool
) -> dict[str, Any]:
    network, description = load_series_model(path)
    network.to(device)
    if (
        not is_same_input(description.sensing, task.archive)
        or description.sensing.resolution != task.archive.cells.resolution
    ):
        raise LandgaugeError(
            f"{path} was trained on other bands, units or pixels than those of {task.path}. "
            f"Fine-tune it first: landgauge train --task {task.path} --encoder {path}"
        )
    ground = read_seen_cells(path)
    require_unseen_future(ground, task, path)
    metrics, overlap, notes = {}, {}, []
    for split in splits:
        overlap[split] = overlaps(ground, task, split)
        # The paper's tests of a later period return to the training ground on purpose.
        if overlap[split].get("training") and split not in ("train", "ood_temp_test") and not include_training:
            raise LandgaugeError(
                f"{path} was trained on the ground of {overlap[split]['training']:.0%} of the {split} samples of "
                f"{task.path}. Score it on its own task, check that with `landgauge audit`, "
                "or pass --include-training."
            )
        notes += [
            f"{share:.0%} of the {split} samples lie on ground that the model saw in {stage}."
            for stage, share in overlap[split].items()
            if share
        ]
        if isinstance(description, TaskModelSpec):
            _require_same_target(description.target, task, path)
            if not description.temporal and frames not in (None, description.target.frames):
                raise LandgaugeError(f"{path} takes {description.target.frames} frames only. Leave --frames out.")
            dataset = TaskDataset(task, split, frames or description.target.frames, cache_bytes=_CACHE_BYTES)
            name, scores = task.description.name, score_split(network, dataset, description.target, device)
        else:
            cells = task.archive.select(uids={sample.uid for sample in task.samples(split)})
            name = "next_frame" if description.temporal else "reconstruction"
            scores = Pretext(PatchCache(cells, _CACHE_BYTES), device).scores(network)
        metrics[name if split == splits[0] else f"{name}/{split}"] = scores
    return {"metrics": metrics, "splits": splits, "overlap": overlap, "notes": notes}


def _require_same_target(target: Target, task: Task, path: Path) -> None:
    stated = task.description
    own, theirs = ((each.kind, [(c.code, c.name) for c in each.classes]) for each in (target, stated))
    if own != theirs:
        raise LandgaugeError(
            f"{path} was trained for {target.kind} with {len(target.classes)} classes that are not those of "
            f"{task.path}. Train a model on this task."
        )


@guarded
def evaluate_task_model(options: EvaluateOptions) -> dict[str, Any]:
    given = vars(options)
    from landgauge.training import distributed

    task = Task(given["task"], given["archive"])
    splits = parsing.words(given["split"] or ()) or [name for name in task.splits if name not in ("train", "val")]
    notes: list[str] = []
    with distributed.launch("evaluate", given, notes) as where:
        path, include = parsing.path(given["model"]), given["include_training"]
        result = evaluate_on_task(path, task, splits or ["test"], given["frames"], where, include_training=include)
    return result | {"notes": notes + result["notes"]}
