"""Training a model of a task: from scratch, on published weights, or on a pretrained encoder."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from landgauge.archive.archive import Archive, evenly_spaced
from landgauge.errors import LandgaugeError
from landgauge.models.spec import (
    FusionSpec,
    PretrainedEncoderSpec,
    Target,
    TaskModelSpec,
    Timing,
    read_seen_cells,
    read_temporal_spec,
)
from landgauge.models.temporal_networks import TaskNetwork
from landgauge.options.per_command import TrainOptions
from landgauge.outputs import check_output, guarded
from landgauge.tasks.task import IGNORE, Task
from landgauge.temporal.datasets import (
    CACHE_BYTES,
    WIDEST_CROPPED,
    BatchSampler,
    LabelledBatch,
    TaskBatches,
    TaskDataset,
)
from landgauge.temporal.map_dates import summarise_timings
from landgauge.temporal.run import Schedule, TrainingJob, fit, is_same_input
from landgauge.temporal.scoring import Scores, deciding_score, score_split, task_loss
from landgauge.training.encoder_setup import SURVEYED_PATCHES, SpectralStatistics, encoder_for, fusion_from, start_from
from landgauge.training.leakage import SeenCells, require_unseen_future
from landgauge.training.recipes import Optimisation, TrainingSettings

_DEFAULT = Schedule(Optimisation(0, 0.05, anneals=True, averages_weights=True, default_minutes=3, clip=1.0), 4)
_PAPER = Schedule(Optimisation(5e-5, 0.05, anneals=True, averages_weights=False, warm_up=0.05, clip=1.0), 32, 50)
_TEN_EPOCHS = {("clcd", "static"), ("nlcd", "static"), ("nlcd", "short"), ("isdasoil", "static")}  # table 10
_TEN_EPOCHS |= {("corine", "static"), ("gfc", "change")}
_CROP = 64
_JITTER = 0.03
_SURVEYED_LABELS = 1000


def fine_tune(task: Task, options: TrainingSettings, device: torch.device) -> tuple[TaskModelSpec, list[str]]:
    """The saved model's description, and notes."""
    training, validation = (TaskDataset(task, s, options.frames, cache_bytes=CACHE_BYTES) for s in ("train", "val"))
    target, shares = _survey(training)
    ground = {"training": SeenCells.of_samples(task, training.samples).rows}
    source = read_temporal_spec(options.encoder) if options.encoder else None
    if options.encoder:
        earlier = read_seen_cells(options.encoder)
        require_unseen_future(earlier, task, options.encoder)
        ground = earlier | {
            "training": (SeenCells(ground["training"]) + SeenCells(earlier.get("training", ground["training"]))).rows
        }
    spectra = SpectralStatistics.of(_examples(training))
    description = _describe(task.archive, spectra, target, source, options)

    torch.manual_seed(options.seed)
    network = TaskNetwork(description)
    spectra.introduce(network)
    notes, start = start_from(network, description.temporal, options)
    if options.freeze:
        network.freeze_encoder()
    schedule = (_PAPER if options.paper else _DEFAULT).adjusted(options, network.encoder.width)
    if options.paper and (task.description.product, target.horizon) in _TEN_EPOCHS:
        schedule = replace(schedule, epochs=10)
    size = description.sensing.size
    is_cropped = not options.paper and target.kind != "multilabel" and network.encoder.width <= WIDEST_CROPPED
    crop = min(size, _CROP) if is_cropped else size
    drawing = BatchSampler(options.seed, schedule.batch_size, size, crop, jitter=0 if options.paper else _JITTER)
    weights = torch.tensor(shares, dtype=torch.float32, device=device)

    def loss(candidate: nn.Module, batch: LabelledBatch) -> torch.Tensor:
        predicted = candidate(batch.frames.to(device))
        return task_loss(predicted, batch.label.to(device), target, weights, paper=options.paper)

    def badness(scores: Scores) -> float:
        headline = scores.get(deciding_score(target.kind, paper=options.paper))
        if headline is None:
            raise LandgaugeError(
                f"The val split of {task.path} cannot be scored: its labels are missing or all the same. "
                "Make the task again with another --seed, or with more labelled ground."
            )
        return headline if target.kind == "regression" else -headline

    job = TrainingJob(
        network,
        TaskBatches(training, drawing),
        loss,
        lambda candidate: score_split(candidate, validation, target, device),
        badness,
        len(training),
        ground,
    )
    record = {"task": task.description.name, "start": start, "class_shares": shares.round(6).tolist()}
    description = description.model_copy(update={"training": record, "timings": _timings(training)})
    return fit(job, description, schedule, options, device), notes


def _timings(dataset: TaskDataset) -> tuple[Timing, ...]:
    samples = (
        Timing(first=sample.dates[0], last=sample.dates[-1], target=dataset.target_date(sample, sample.dates[-1]))
        for sample in dataset.samples
    )
    return summarise_timings(samples, dataset.task.description.horizon)


def _survey(dataset: TaskDataset) -> tuple[Target, np.ndarray]:
    """The target, and the share of each class, from the training labels alone."""
    task = dataset.task
    target = Target.model_validate(task.description.model_dump() | {"frames": dataset.frames})
    labels = np.stack([dataset.label(at) for at in evenly_spaced(len(dataset), _SURVEYED_LABELS)])
    if target.kind == "regression":
        values, shares = labels[~np.isnan(labels)].astype(float), np.ones(1)
        if varies := bool(values.size and values.std() > 0):
            target = target.model_copy(update={"mean": float(values.mean()), "deviation": float(values.std())})
    elif target.kind == "multilabel":
        shares, varies = labels.mean(0, dtype=float), bool(labels.std(0).any())
    else:
        counts = np.bincount(labels[labels != IGNORE], minlength=len(target.classes))
        shares, varies = counts / max(int(counts.sum()), 1), bool(np.count_nonzero(counts) > 1)
    if not varies:
        raise LandgaugeError(
            f"The training labels of {task.path} hold only one class or value, so there is nothing to learn. "
            "Make the task from labels that vary on the training ground."
        )
    return target, shares


def _examples(dataset: TaskDataset) -> Iterator[np.ndarray]:
    paths = sorted({path for sample in dataset.samples for path in sample.paths})
    return (dataset.patches.read(paths[at]) for at in evenly_spaced(len(paths), SURVEYED_PATCHES))


def _describe(
    archive: Archive,
    spectra: SpectralStatistics,
    target: Target,
    source: PretrainedEncoderSpec | TaskModelSpec | None,
    options: TrainingSettings,
) -> TaskModelSpec:
    sensing = spectra.sensing(archive, clipped=source.sensing.clipped if source else options.paper)
    if source and is_same_input(source.sensing, archive):
        sensing = sensing.model_copy(update={"mean": source.sensing.mean, "deviation": source.sensing.deviation})
    spec = encoder_for(sensing, source, options)
    return TaskModelSpec(
        preset=options.preset, sensing=sensing, encoder=spec, temporal=_fusion(target, source, options), target=target
    )


def _fusion(
    target: Target, source: PretrainedEncoderSpec | TaskModelSpec | None, options: TrainingSettings
) -> FusionSpec | None:
    if target.horizon in ("static", "change"):
        if options.temporal:
            raise LandgaugeError(
                f"--temporal is for short and long horizons, not a {target.horizon} task. Leave it out."
            )
        return None
    return fusion_from(source, options)


@guarded
def train_on_task(options: TrainOptions) -> dict[str, Any]:
    given = vars(options)
    settings = TrainingSettings.parse(given)
    task = Task(given["task"], given["archive"])
    inputs = [Path(path) for path in (settings.encoder, settings.weights) if path]
    check_output(
        settings.output, overwrite=settings.overwrite, inputs=inputs, data_sets=[task.folder, task.archive.root]
    )

    from landgauge.training import distributed

    notes: list[str] = []
    with distributed.launch("train", given, notes) as where:
        description, of_run = fine_tune(task, settings, where)
    notes += of_run
    return {
        "output": str(settings.output),
        "backbone": description.encoder.name,
        "temporal": description.temporal and description.temporal.name,
        **{key: description.training[key] for key in ("start", "samples", "steps", "best_step", "loading_share")},
        "seconds": time.monotonic() - settings.started,
        "validation": {task.description.name: description.validation},
        "notes": notes + ["The run was resumed from its checkpoint."] * description.training["resumed"],
    }
