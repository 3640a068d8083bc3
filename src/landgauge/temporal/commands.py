"""The commands `pretrain`, `train --task` and `evaluate --task`: their checks, their processes and their results.

Each imports torch only once its input has passed, so that a mistake is refused at once.
"""

import time
from typing import cast

from landgauge import parsing
from landgauge.archive.archive import Archive
from landgauge.claims import guarded
from landgauge.errors import LandgaugeError
from landgauge.models.spec import read_seen_cells, read_spec
from landgauge.options.per_command import EvaluateOptions, PretrainOptions, TrainOptions
from landgauge.outputs import check_output
from landgauge.results import PretrainingScores, PretrainResult, TaskEvaluateResult, TaskScores, TaskTrainResult
from landgauge.tasks.task import Task
from landgauge.training.leakage import require_excluded, without_held_out
from landgauge.training.recipes import check_run_options


@guarded
def pretrain(options: PretrainOptions) -> PretrainResult:
    """Pretrain an encoder without labels, or add a temporal module to one. Repeat the call to resume."""
    started = time.monotonic()
    check_run_options(options)
    if (options.stage == "temporal") != bool(options.encoder):
        raise LandgaugeError("--stage temporal and --encoder go together. Pass both, or neither for stage one.")
    output = parsing.path(options.output)
    picture = output.with_suffix(".png")
    if picture == output:
        raise LandgaugeError(f"{output} would be a model, with its picture beside it. End its name in .safetensors.")
    encoder = parsing.path(options.encoder) if options.encoder else None
    whole = Archive(options.archive)
    excluded = [Task(path) for path in parsing.expanded(options.exclude)]
    inputs = [encoder] if encoder else []
    data_sets = [whole.root, *(task.folder for task in excluded)]
    check_output(output, overwrite=options.overwrite, inputs=inputs, data_sets=data_sets)
    check_output(picture, overwrite=options.overwrite, inputs=inputs)
    selected = without_held_out(whole.select(dates=options.dates), excluded)
    if encoder:
        read_spec(encoder, "temporal")
        require_excluded(read_seen_cells(encoder), excluded, encoder)

    from landgauge.temporal.pretrain import ForecastJob, MaskedJob
    from landgauge.training import distributed
    from landgauge.training.trainer import fit

    notes = [] if excluded else ["No ground was left out. For test scores on unseen ground, pass --exclude TASK."]
    with distributed.launch(pretrain, options, notes, "Lower --batch-size, or choose a smaller --backbone.") as device:
        job = ForecastJob(selected, encoder, options, device) if encoder else MaskedJob(selected, options, device)
        trained, run_notes = fit(job, options, device, started)
        if distributed.rank() == 0:
            job.draw(picture)
    return {
        "output": str(output),
        "picture": str(picture),
        "stage": options.stage,
        "backbone": trained.encoder.name,
        "patches": len(selected),
        "left_out": len(whole) - len(selected),
        "steps": trained.training["steps"],
        "best_step": trained.training["best_step"],
        "loading_share": trained.training["loading_share"],
        "seconds": time.monotonic() - started,
        "validation": cast("PretrainingScores", trained.validation),
        "notes": notes + run_notes,
    }


@guarded
def train_on_task(options: TrainOptions) -> TaskTrainResult:
    """Train a model of a task. Repeat the call to resume."""
    started = time.monotonic()
    assert options.task is not None
    check_run_options(options)
    output = parsing.path(options.output)
    task = Task(options.task, options.archive)
    inputs = [parsing.path(path) for path in (options.encoder, options.weights) if path]
    check_output(output, overwrite=options.overwrite, inputs=inputs, data_sets=[task.folder, task.archive.root])

    from landgauge.temporal.finetune import FinetuneJob
    from landgauge.training import distributed
    from landgauge.training.trainer import fit

    notes: list[str] = []
    remedy = "Lower --batch-size or --frames, or choose a smaller --backbone."
    with distributed.launch(train_on_task, options, notes, remedy) as device:
        job = FinetuneJob(task, options, device)
        trained, run_notes = fit(job, options, device, started)
    return {
        "output": str(output),
        "backbone": trained.encoder.name,
        "temporal": trained.temporal.name if trained.temporal else None,
        "start": trained.training["start"],
        "samples": trained.training["samples"],
        "steps": trained.training["steps"],
        "best_step": trained.training["best_step"],
        "loading_share": trained.training["loading_share"],
        "seconds": time.monotonic() - started,
        "validation": {task.description.name: cast("TaskScores", trained.validation)},
        "notes": notes + job.notes + run_notes,
    }


@guarded
def evaluate_task_model(options: EvaluateOptions) -> TaskEvaluateResult:
    """Score a model of a task, or a pretrained encoder, on a task's splits. By default they are its test splits."""
    assert options.task is not None
    task = Task(options.task, options.archive)
    test_splits = [name for name in task.splits if name not in ("train", "val")]
    splits = parsing.words(options.split or ()) or test_splits or ["test"]

    from landgauge.temporal.scoring import evaluate_on_task
    from landgauge.training import distributed

    notes: list[str] = []
    with distributed.launch(evaluate_task_model, options, notes) as device:
        result = evaluate_on_task(task, splits, options, device)
    result["notes"] = notes + result["notes"]
    return result
