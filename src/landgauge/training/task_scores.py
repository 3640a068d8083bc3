"""A task's loss, and its scores pooled over a whole split."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from landgauge.models.hardware import autocast, choose_precision
from landgauge.models.series_description import Target
from landgauge.tasks.task import IGNORE
from landgauge.training import team
from landgauge.training.datasets import TaskDataset
from landgauge.training.draws import Labelled

HEADLINE = {"segmentation": "miou", "change": "f1", "multilabel": "map", "regression": "mae"}
_BATCH_VALUES, _BATCH_PIXELS = 1 << 24, 1 << 17
_PAPER_CHANGE_WEIGHT = 10.0
Scores = dict[str, Any]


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
    both, either, true = team.total(torch.stack([(chances * hot).sum(0), (chances + hot).sum(0), hot.sum(0)]))
    return entropy + ((1 - both / (either - both + 1)) * (true > 0)).sum() / (true > 0).sum().clamp(min=1)


def _mean(summed: Tensor, count: Tensor) -> Tensor:
    return team.total(summed) / team.total(count).clamp(min=1e-9)


@torch.no_grad()
def score_split(network: nn.Module, dataset: TaskDataset, target: Target, device: torch.device) -> Scores:
    """Each sample is scored once, by one process."""
    pixels = dataset.frames * dataset.task.description.size**2
    step = max(
        min(_BATCH_PIXELS // pixels, _BATCH_VALUES // (pixels * len(dataset.patches.archive.description.bands))), 1
    )
    own, classes = range(len(dataset))[team.part()], len(target.classes)
    tally = np.zeros(
        {"multilabel": (2, len(dataset), classes), "regression": (6,)}.get(target.kind, (classes, classes))
    )
    for first in range(0, len(own), step):
        positions = list(own[first : first + step])
        frames, label = Labelled.of([dataset.item(position) for position in positions])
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
    tally, names = team.summed(tally), [each.name for each in target.classes]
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
