"""Scoring a model of a task, or a pretrained encoder, on a task's held-out ground."""

from pathlib import Path
from typing import Any

import torch

from landgauge.errors import LandgaugeError
from landgauge.models.series_description import Target, TaskModelDescription, read_ground
from landgauge.models.storage import load_series_model
from landgauge.tasks.task import Task
from landgauge.training.datasets import Patches, TaskDataset
from landgauge.training.pretext import Pretext
from landgauge.training.seen import overlaps, require_unseen_future
from landgauge.training.series_run import is_same_input
from landgauge.training.task_scores import score_split

_CACHE_BYTES = 256 << 20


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
    ground = read_ground(path)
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
        if isinstance(description, TaskModelDescription):
            _require_same_target(description.target, task, path)
            if not description.temporal and frames not in (None, description.target.frames):
                raise LandgaugeError(f"{path} takes {description.target.frames} frames only. Leave --frames out.")
            dataset = TaskDataset(task, split, frames or description.target.frames, cache_bytes=_CACHE_BYTES)
            name, scores = task.description.name, score_split(network, dataset, description.target, device)
        else:
            cells = task.archive.select(uids={sample.uid for sample in task.samples(split)})
            name = "next_frame" if description.temporal else "reconstruction"
            scores = Pretext(Patches(cells, _CACHE_BYTES), device).scores(network)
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
