"""A plan spread out into trials, all of them checked before any is run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from itertools import product
from pathlib import Path

import timm

from landgauge import parsing
from landgauge.archive.archive import Archive
from landgauge.errors import LandgaugeError
from landgauge.models.encoders.registry import build_encoder
from landgauge.models.records import Sensing
from landgauge.models.series_description import EncoderDescription, read_ground, read_series_description
from landgauge.models.temporal import BUILT_IN, ENTRY_POINTS
from landgauge.tasks.audit import find_leaks
from landgauge.tasks.task import Task
from landgauge.training.choices import chosen_recipe
from landgauge.training.datasets import frames_of
from landgauge.training.options import Options
from landgauge.training.plans.plan import (
    HEIGHT_DATA,
    SWEPT,
    Plan,
    Settings,
    located,
    require_few,
    require_known,
    within,
)
from landgauge.training.recipes import COMPACT, PAPER, RECIPES
from landgauge.training.seen import require_unseen_future
from landgauge.training.starting import encoder_for, load_any_published

PAPER_RATES = [1e-5, 3e-5, 5e-5, 8e-5, 1e-4]  # appendix G
_HUB_NAME = re.compile(r"(\w[\w-]*)/(?![\w.-]+\.(safetensors|pth?|bin|ckpt)$)[\w.-]+(/.+\.safetensors)?")


@dataclass(frozen=True, eq=False)
class Trial:
    """One model on one task, with one temporal setting and number of frames: a cell of the table."""

    task_name: str
    model_name: str
    table: str
    task: Task | None
    """None for heights."""
    settings: Settings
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
    def paper(self) -> bool:
        return self.settings["preset"] == "paper"

    def __str__(self) -> str:
        frames = f", T={self.settings['frames']}" if "frames" in self.settings else ""
        return f"{self.label} on {self.task_name}{frames}"


def spread(plan: Plan) -> list[Trial]:
    """A task's settings override the plan's, and a model's override both."""
    trials: list[Trial] = []
    opened: dict[tuple[Path, Path | None], Task] = {}
    runs = 0
    for (task_name, of_task), (model_name, of_model) in product(plan.tasks.items(), plan.models.items()):
        if task_name not in of_model.get("tasks", plan.tasks):
            continue
        with within(plan.path, f"{model_name} on {task_name}"):
            settings = _with_paths({"preset": "default"} | plan.shared | of_task | of_model, plan)
            settings["preset"] = settings["preset"].lower()
            settings.pop("tasks", None)
            table, swept = settings.pop("table", ""), {key: settings.pop(key, None) for key in SWEPT}
            shown = {key: settings.pop(key) for key in ("metrics", "scored") if key in settings}
            task = None
            if "task" in settings:
                place = settings["task"], settings.get("archive")
                task = opened[place] = opened.get(place) or _audited(Task(*place))
            rates = swept["learning_rate"] or (PAPER_RATES if task and settings["preset"] == "paper" else [None])
            seeds, variants = swept["seeds"] or [0], _over_time(task, swept, of_task)
            runs += len(variants) * (len(rates) + len(seeds) - 1)
            require_few(runs, f"This makes {runs} so far")
        trials += [
            Trial(task_name, model_name, table, task, settings | each, list(rates), seeds, **shown) for each in variants
        ]
    if twice := _repeated(trials):
        raise LandgaugeError(f"{plan.path} runs {twice} twice. Rename one of the models.")
    built: set[tuple[str, ...]] = set()
    for trial in trials:  # only once the plan is known to be of a sane size, since this builds networks
        with within(plan.path, f"{trial.model_name} on {trial.task_name}"):
            _check(trial, Options.parse(trial.settings | {"output": plan.path}), built)
    return trials


def _check(trial: Trial, options: Options, built: set[tuple[str, ...]]) -> None:
    if not trial.task:
        _check_height_model(options, trial.scored)
    elif trial.metrics or trial.scored:
        raise LandgaugeError("metrics and scored are for heights. Move them to those tasks.")
    else:
        _check_task(trial.task, trial.settings)
        _check_start(trial.task, options, built)


def _repeated(trials: list[Trial]) -> str | None:
    names = [str(trial) for trial in trials]
    return next((name for name in names if names.count(name) > 1), None)


def _with_paths(settings: Settings, plan: Plan) -> Settings:
    folder, found = plan.path.absolute().parent, {}
    for key in plan.path_keys & settings.keys():
        value = settings[key]
        if key == "weights" and (hub := _HUB_NAME.fullmatch(value)) and not (folder / hub[1]).exists():
            continue
        paths = [
            path for each in (value if isinstance(value, list) else [value]) for path in located(str(each), folder)
        ]
        if len(paths) > 1 and key not in (*HEIGHT_DATA, "mask"):
            raise LandgaugeError(f"{key} is {value!r}, which is {len(paths)} files. Name one.")
        found[key] = paths if paths[1:] else paths[0]
    return settings | found


def _over_time(task: Task | None, swept: Settings, of_task: Settings) -> list[Settings]:
    """Lists that a whole plan shares pass over the tasks that have no time axis."""
    if not task or task.description.horizon in ("static", "change"):
        if of_task.keys() & {"frames", "temporal"}:
            raise LandgaugeError("frames and temporal are for short and long horizons. Leave them out of this task.")
        return [{}]
    for name in swept["temporal"] or ():
        require_known(name, [*BUILT_IN, *entry_points(group=ENTRY_POINTS).names], "temporal module")
    return [
        {"frames": frames_of(task, frames), **({"temporal": name} if name else {})}
        for name, frames in product(swept["temporal"] or [None], swept["frames"] or [None])
    ]


def _check_task(task: Task, settings: Settings) -> None:
    asked = parsing.words(settings.get("split", ()))
    if {"train", "val"} & set(asked):
        raise LandgaugeError(f"split is {settings['split']!r}, on which the model is chosen. Name test splits only.")
    for split in ("train", "val", *(asked or ["test"])):
        require_known(split, task.splits, "split")


def _audited(task: Task) -> Task:
    """Published tasks are used as they are."""
    if task.description.separation and (leaks := find_leaks(task.description, task.table, task.path)["leaks"]):
        raise LandgaugeError(f"{task.path} leaks: {leaks[0]} Make it again with `landgauge task`.")
    return task


def _check_start(task: Task, options: Options, built: set[tuple[str, ...]]) -> None:
    source = read_series_description(options.encoder) if options.encoder else None
    if options.temporal == "pretrained" and not (isinstance(source, EncoderDescription) and source.temporal):
        raise LandgaugeError("temporal is pretrained. Give this model an encoder from `pretrain --stage temporal`.")
    spec = encoder_for(_sensing(task.archive), source, options)
    if options.encoder:
        require_unseen_future(read_ground(options.encoder), task, options.encoder)
    if (start := (spec.model_dump_json(), f"{options.weights} {options.pretrained} {bool(source)}")) not in built:
        built.add(start)
        encoder = build_encoder(spec)
        if not source:
            load_any_published(encoder, options)


def _sensing(archive: Archive) -> Sensing:
    return Sensing(**archive.description.model_dump(), mean=(), deviation=(), clipped=False)


def _check_height_model(options: Options, scored: Sequence[str]) -> None:
    chosen_recipe(RECIPES[options.preset], options)
    for name in scored:
        require_known(name, PAPER.loss_weights, "variable")
    if (
        options.backbone not in (None, COMPACT.backbone)
        and not options.names_an_encoder
        and not timm.is_model(str(options.backbone))
    ):
        require_known(options.backbone, timm.list_models(), "backbone")
