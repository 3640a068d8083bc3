"""A plan expanded into trials, all of them checked before any is run."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from itertools import product
from pathlib import Path
from typing import Any

import timm

from landgauge import parsing
from landgauge.archive.archive import Archive
from landgauge.errors import LandgaugeError
from landgauge.experiments.plan import (
    HEIGHT_DATA,
    SWEPT,
    Plan,
    PlanSettings,
    error_context,
    require_known,
    require_run_limit,
)
from landgauge.models.encoders import build_encoder
from landgauge.models.fusion import BUILT_IN_FUSIONS, FUSION_ENTRY_POINT_GROUP
from landgauge.models.spec import InputSpec, PretrainedEncoderSpec, read_seen_cells, read_spec
from landgauge.options.declaration import names_in
from landgauge.options.per_command import EvaluateOptions, TrainOptions
from landgauge.tasks.audit import find_leaks
from landgauge.tasks.task import Task
from landgauge.temporal.datasets import frames_of
from landgauge.training.encoder_setup import encoder_for, load_any_published
from landgauge.training.leakage import require_unseen_future
from landgauge.training.recipes import COMPACT, PAPER, RECIPES, check_run_options, chosen_recipe, names_an_encoder

TASK_RATES = {"paper": [1e-5, 3e-5, 5e-5, 8e-5, 1e-4]}
"""The learning rates that a preset sweeps on a task. The paper's are in its appendix G."""
_HUB_NAME = re.compile(r"(\w[\w-]*)/(?![\w.-]+\.(safetensors|pth?|bin|ckpt)$)[\w.-]+(/.+\.safetensors)?")


@dataclass(frozen=True, eq=False)
class Trial:
    """One model on one task, with one temporal setting and number of frames: a cell of the table."""

    task_name: str
    model_name: str
    table: str
    task: Task | None
    """None for heights."""
    settings: PlanSettings
    rates: list[float | None]
    seeds: list[int]
    metrics: Sequence[str] = ()
    scored: Sequence[str] = ()
    """What a height model's tables show: these metrics, in a table for each of these variables."""

    @property
    def label(self) -> str:
        temporal = self.settings.get("temporal", "")
        return self.model_name if self.model_name.endswith(temporal) else f"{self.model_name} {temporal}"

    @property
    def kind(self) -> str:
        return self.task.description.kind if self.task else "height"

    @property
    def preset(self) -> str:
        return self.settings["preset"]

    @property
    def sweeps_rates(self) -> bool:
        return len(self.rates) > 1

    def train_options(self, **run: Any) -> TrainOptions:
        """Return the options of `train` for this trial, with those of one run."""
        taken = names_in(TrainOptions)
        return TrainOptions(**{name: value for name, value in self.settings.items() if name in taken} | run)

    def evaluate_options(self, **run: Any) -> EvaluateOptions:
        """Return the options of `evaluate` on this trial's test data, with those of one run."""
        taken = names_in(EvaluateOptions)
        settings = {name: value for name, value in self.settings.items() if name in taken}
        if "test_image" in self.settings:
            settings |= {"image": self.settings["test_image"], "height": self.settings["test_height"]}
        return EvaluateOptions(**settings | run)

    def __str__(self) -> str:
        frames = f", T={self.settings['frames']}" if "frames" in self.settings else ""
        return f"{self.label} on {self.task_name}{frames}"


def expand_trials(plan: Plan) -> list[Trial]:
    """Return every model on every task. A task's settings override the plan's, and a model's override both."""
    trials: list[Trial] = []
    opened: dict[tuple[Path, Path | None], Task] = {}
    runs = 0
    for (task_name, of_task), (model_name, of_model) in product(plan.tasks.items(), plan.models.items()):
        if task_name not in of_model.get("tasks", plan.tasks):
            continue
        with error_context(plan.path, f"{model_name} on {task_name}"):
            settings = _with_paths({"preset": "default"} | plan.shared | of_task | of_model, plan)
            settings["preset"] = settings["preset"].lower()
            settings.pop("tasks", None)
            table = settings.pop("table", "")
            swept = {key: settings.pop(key, None) for key in SWEPT}
            shown = {key: settings.pop(key) for key in ("metrics", "scored") if key in settings}
            task = None
            if "task" in settings:
                place = settings["task"], settings.get("archive")
                if place not in opened:
                    opened[place] = _audited(Task(*place))
                task = opened[place]
            preset_rates = TASK_RATES.get(settings["preset"]) if task else None
            rates = swept["learning_rate"] or preset_rates or [None]
            seeds = swept["seeds"] or [0]
            variants = _temporal_variants(task, swept, of_task)
            runs += len(variants) * (len(rates) + len(seeds) - 1)
            require_run_limit(runs, f"This makes {runs} so far")
        trials += [
            Trial(task_name, model_name, table, task, settings | each, list(rates), seeds, **shown) for each in variants
        ]
    for name, count in Counter(map(str, trials)).items():
        if count > 1:
            raise LandgaugeError(f"{plan.path} runs {name} twice. Rename one of the models.")
    built: set[tuple[str, ...]] = set()
    for trial in trials:  # only once the plan is known to be of a sane size, since this builds networks
        with error_context(plan.path, f"{trial.model_name} on {trial.task_name}"):
            trial.evaluate_options(model=plan.path)
            _check(trial, trial.train_options(output=plan.path), built)
    return trials


def _check(trial: Trial, options: TrainOptions, built: set[tuple[str, ...]]) -> None:
    check_run_options(options)
    if not trial.task:
        _check_height_model(options, trial.scored)
    elif trial.metrics or trial.scored:
        raise LandgaugeError("metrics and scored are for heights. Move them to those tasks.")
    else:
        _check_task(trial.task, trial.settings)
        _check_start(trial.task, options, built)


def _with_paths(settings: PlanSettings, plan: Plan) -> PlanSettings:
    folder = plan.path.absolute().parent
    found = {}
    for key in plan.path_keys & settings.keys():
        value = settings[key]
        hub_name = _HUB_NAME.fullmatch(value) if key == "weights" else None
        if hub_name and not (folder / hub_name[1]).exists():
            continue
        paths = []
        for name in value if isinstance(value, list) else [value]:
            paths += _resolve_paths(str(name), folder)
        if len(paths) > 1 and key not in (*HEIGHT_DATA, "mask"):
            raise LandgaugeError(f"{key} is {value!r}, which is {len(paths)} files. Name one.")
        found[key] = paths if len(paths) > 1 else paths[0]
    return settings | found


def _temporal_variants(task: Task | None, swept: PlanSettings, of_task: PlanSettings) -> list[PlanSettings]:
    """Return each combination of frames and temporal module. A task with no time axis has one, with neither."""
    if not task or task.description.horizon in ("static", "change"):
        if of_task.keys() & {"frames", "temporal"}:
            raise LandgaugeError("frames and temporal are for short and long horizons. Leave them out of this task.")
        return [{}]
    for name in swept["temporal"] or ():
        require_known(name, [*BUILT_IN_FUSIONS, *entry_points(group=FUSION_ENTRY_POINT_GROUP).names], "temporal module")
    variants = []
    for name, frames in product(swept["temporal"] or [None], swept["frames"] or [None]):
        variant: PlanSettings = {"frames": frames_of(task, frames)}
        if name:
            variant["temporal"] = name
        variants.append(variant)
    return variants


def _check_task(task: Task, settings: PlanSettings) -> None:
    asked = parsing.words(settings.get("split", ()))
    if {"train", "val"} & set(asked):
        raise LandgaugeError(f"split is {settings['split']!r}, on which the model is chosen. Name test splits only.")
    for split in ("train", "val", *(asked or ["test"])):
        require_known(split, task.splits, "split")


def _audited(task: Task) -> Task:
    """Return the task if it has no leak. Published tasks are used as they are."""
    leaks = find_leaks(task.description, task.table, task.path)["leaks"] if task.description.separation else []
    if leaks:
        raise LandgaugeError(f"{task.path} leaks: {leaks[0]} Make it again with `landgauge task`.")
    return task


def _check_start(task: Task, options: TrainOptions, built: set[tuple[str, ...]]) -> None:
    """Check that a trial's encoder can be built, and its weights loaded, once for each distinct start."""
    path = parsing.path(options.encoder) if options.encoder else None
    source = read_spec(path, "temporal") if path else None
    if options.temporal == "pretrained" and not (isinstance(source, PretrainedEncoderSpec) and source.temporal):
        raise LandgaugeError("temporal is pretrained. Give this model an encoder from `pretrain --stage temporal`.")
    spec = encoder_for(_input_spec(task.archive), source, options)
    if path:
        require_unseen_future(read_seen_cells(path), task, path)
    start = (spec.model_dump_json(), f"{options.weights} {options.pretrained} {bool(source)}")
    if start not in built:
        built.add(start)
        encoder = build_encoder(spec)
        if not source:
            load_any_published(encoder, options)


def _input_spec(archive: Archive) -> InputSpec:
    return InputSpec(**archive.description.model_dump(), mean=(), deviation=(), clipped=False)


def _check_height_model(options: TrainOptions, scored: Sequence[str]) -> None:
    chosen_recipe(RECIPES[options.preset], options)
    for name in scored:
        require_known(name, PAPER.loss_weights, "variable")
    if (
        options.backbone not in (None, COMPACT.backbone)
        and not names_an_encoder(options)
        and not timm.is_model(str(options.backbone))
    ):
        require_known(options.backbone, timm.list_models(), "backbone")


def _resolve_paths(value: str, folder: Path) -> list[Path]:
    """Return the files that a name or a wildcard in a plan stands for."""
    path = folder / parsing.pattern(value)
    try:
        return parsing.expanded(path)
    except LandgaugeError:
        wrong = next(each for each in [*reversed(path.parents), path] if not each.exists())
        close = difflib.get_close_matches(wrong.name, [each.name for each in wrong.parent.glob("*")], 1)
        remedy = f"Did you mean {wrong.with_name(close[0])}?" if close else "Give its path from the plan's folder."
        raise LandgaugeError(f"{path} does not exist. {remedy}") from None
