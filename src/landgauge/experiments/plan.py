"""MERGED: rewrite this docstring.

Reading a plan. Its settings are the options of `train` and `evaluate`, so it knows any that they gain.

A plan spread out into trials, all of them checked before any is run.
"""

import difflib
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import entry_points
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

import timm
from pydantic import Field, TypeAdapter, ValidationError

from landgauge import parsing
from landgauge.archive.archive import Archive
from landgauge.errors import LandgaugeError
from landgauge.models.encoders.registry import build_encoder
from landgauge.models.fusion import BUILT_IN, ENTRY_POINTS
from landgauge.models.spec import InputSpec, PretrainedEncoderSpec, read_seen_cells, read_temporal_spec
from landgauge.tasks.audit import find_leaks
from landgauge.tasks.task import Task
from landgauge.temporal.datasets import frames_of
from landgauge.training.encoder_setup import encoder_for, load_any_published
from landgauge.training.leakage import require_unseen_future
from landgauge.training.recipes import COMPACT, PAPER, RECIPES, TrainingSettings, chosen_recipe

Settings = dict[str, Any]
Command = Callable[..., dict[str, Any]]
MAX_FRAMES, MAX_RUNS = 8, 2000
SWEPT = {
    "seeds": Annotated[int, Field(ge=0, lt=2**32)],
    "learning_rate": Annotated[float, Field(gt=0, allow_inf_nan=False)],
    "frames": Annotated[int, Field(ge=1, le=MAX_FRAMES)],
    "temporal": str,
}
"""Each takes one value or a list."""
_HeightMetric = Literal[
    "mae", "nmae", "rmse", "bias", "iou", "r2", "psnr", "parameters", "seconds", "inference_seconds", "memory_mb"
]
_MAX_LISTED = 50
_NOT_PLANNED = ("_", "output", "model", "seed", "overwrite", "device", "devices", "nodes", "target")
_TEST_DATA = {"test_image": "image", "test_height": "height"}
HEIGHT_DATA = (*_TEST_DATA.values(), *_TEST_DATA)
PAPER_RATES = [1e-5, 3e-5, 5e-5, 8e-5, 1e-4]  # appendix G
_HUB_NAME = re.compile(r"(\w[\w-]*)/(?![\w.-]+\.(safetensors|pth?|bin|ckpt)$)[\w.-]+(/.+\.safetensors)?")


@dataclass(frozen=True)
class Plan:
    path: Path
    title: str
    shared: Settings
    tasks: dict[str, Settings]
    models: dict[str, Settings]
    path_keys: frozenset[str]
    """The settings that name files."""


def read_plan(path: Path, commands: Iterable[type]) -> Plan:
    """Checks the spelling and the type of every setting, and opens no other file."""
    try:
        stated = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise LandgaugeError(f"Cannot read {path}: {error.strerror}. Give a plan, as in docs/benchmark.md.") from error
    except (ValueError, RecursionError) as error:
        raise LandgaugeError(f"{path} is not TOML in UTF-8: {error}. Correct it.") from error
    kinds = {key: kind for each in commands for key, kind in get_type_hints(each).items() if key not in _NOT_PLANNED}
    kinds |= {key: kinds[like] for key, like in _TEST_DATA.items()} | SWEPT
    path_keys = frozenset(key for key, kind in kinds.items() if "PathLike" in str(kind))
    data = {key: kinds.pop(key) for key in ("task", "open_canopy", *HEIGHT_DATA)}

    kinds |= {"metrics": list[_HeightMetric], "scored": list[str]}

    with error_context(path):
        shared = _settings(stated, kinds | {"title": str, "tasks": dict, "models": dict})
    tasks = _sections(path, "tasks", shared.pop("tasks", {}), kinds | data | {"table": str})
    models = _sections(path, "models", shared.pop("models", {}), kinds | {"tasks": list[str]})
    for name, settings in tasks.items():
        if settings.keys() & data.keys() not in ({"task"}, {"open_canopy"}, set(HEIGHT_DATA)):
            raise LandgaugeError(
                f"{path}, tasks.{name}: Give either task, open_canopy, or all of {', '.join(HEIGHT_DATA)}."
            )
    for name, settings in models.items():
        with error_context(path, f"models.{name}"):
            for task in settings.get("tasks", ()):
                require_known(task, tasks, "task")
    return Plan(path, shared.pop("title", path.stem), shared, tasks, models, path_keys)


@contextmanager
def error_context(*place: object) -> Iterator[None]:
    """Say in an error which part of the plan it is about."""
    try:
        yield
    except LandgaugeError as error:
        raise LandgaugeError(f"{', '.join(map(str, place))}: {error}") from error


def require_known(name: str, known: Iterable[str], noun: str) -> None:
    if name not in (known := list(known)):
        by_lower = {each.lower(): each for each in known}
        close = [by_lower[each] for each in difflib.get_close_matches(name.lower(), by_lower, 2)]
        listed = ", ".join(known[:_MAX_LISTED]) + " and others" * (len(known) > _MAX_LISTED)
        remedy = f"Did you mean {' or '.join(close)}?" if close else f"Choose from {listed}."
        raise LandgaugeError(f"There is no {noun} {name!r}. {remedy}")


def resolve_paths(value: str, folder: Path) -> list[Path]:
    """The files that a name or a wildcard in a plan stands for."""
    path = folder / parsing.pattern(value)
    try:
        return parsing.expanded(path)
    except LandgaugeError:
        wrong = next(each for each in [*reversed(path.parents), path] if not each.exists())
        close = difflib.get_close_matches(wrong.name, [each.name for each in wrong.parent.glob("*")], 1)
        remedy = f"Did you mean {wrong.with_name(close[0])}?" if close else "Give its path from the plan's folder."
        raise LandgaugeError(f"{path} does not exist. {remedy}") from None


def require_run_limit(runs: int, cause: str) -> None:
    if runs > MAX_RUNS:
        raise LandgaugeError(f"{cause}, which takes the plan past {MAX_RUNS} runs. Shorten its lists, or split it.")


def _sections(path: Path, group: str, sections: Settings, kinds: Mapping[str, Any]) -> dict[str, Settings]:
    if not sections or not all(isinstance(section, dict) for section in sections.values()):
        raise LandgaugeError(f"{path} does not list its {group}. Give each a section, as in [{group}.NAME].")
    require_run_limit(len(sections), f"{path} has {len(sections)} {group}")
    checked = {}
    for name, section in sections.items():
        with error_context(path, f"{group}.{name}"):
            checked[name] = _settings(section, kinds)
    return checked


def _settings(section: Settings, kinds: Mapping[str, Any]) -> Settings:
    checked = {}
    for key, value in section.items():
        require_known(key, kinds, "setting")
        values = value if key in SWEPT and isinstance(value, list) else [value]
        require_run_limit(len(values), f"{key} has {len(values)} values")
        if value == [] or any(values.count(each) > 1 for each in values):
            raise LandgaugeError(f"{key} is {value!r}. Give at least one value, and each only once.")
        try:
            adapter = TypeAdapter(kinds[key])
            for each in values:
                adapter.validate_python(each, strict=True)
        except ValidationError as error:
            raise LandgaugeError(f"{key} is {value!r}. {error.errors()[0]['msg']}.") from error
        checked[key] = values if key in SWEPT else value
    return checked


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


def expand_trials(plan: Plan) -> list[Trial]:
    """A task's settings override the plan's, and a model's override both."""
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
            table, swept = settings.pop("table", ""), {key: settings.pop(key, None) for key in SWEPT}
            shown = {key: settings.pop(key) for key in ("metrics", "scored") if key in settings}
            task = None
            if "task" in settings:
                place = settings["task"], settings.get("archive")
                task = opened[place] = opened.get(place) or _audited(Task(*place))
            rates = swept["learning_rate"] or (PAPER_RATES if task and settings["preset"] == "paper" else [None])
            seeds, variants = swept["seeds"] or [0], _over_time(task, swept, of_task)
            runs += len(variants) * (len(rates) + len(seeds) - 1)
            require_run_limit(runs, f"This makes {runs} so far")
        trials += [
            Trial(task_name, model_name, table, task, settings | each, list(rates), seeds, **shown) for each in variants
        ]
    if twice := _repeated(trials):
        raise LandgaugeError(f"{plan.path} runs {twice} twice. Rename one of the models.")
    built: set[tuple[str, ...]] = set()
    for trial in trials:  # only once the plan is known to be of a sane size, since this builds networks
        with error_context(plan.path, f"{trial.model_name} on {trial.task_name}"):
            _check(trial, TrainingSettings.parse(trial.settings | {"output": plan.path}), built)
    return trials


def _check(trial: Trial, options: TrainingSettings, built: set[tuple[str, ...]]) -> None:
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
            path
            for each in (value if isinstance(value, list) else [value])
            for path in resolve_paths(str(each), folder)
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


def _check_start(task: Task, options: TrainingSettings, built: set[tuple[str, ...]]) -> None:
    source = read_temporal_spec(options.encoder) if options.encoder else None
    if options.temporal == "pretrained" and not (isinstance(source, PretrainedEncoderSpec) and source.temporal):
        raise LandgaugeError("temporal is pretrained. Give this model an encoder from `pretrain --stage temporal`.")
    spec = encoder_for(_sensing(task.archive), source, options)
    if options.encoder:
        require_unseen_future(read_seen_cells(options.encoder), task, options.encoder)
    if (start := (spec.model_dump_json(), f"{options.weights} {options.pretrained} {bool(source)}")) not in built:
        built.add(start)
        encoder = build_encoder(spec)
        if not source:
            load_any_published(encoder, options)


def _sensing(archive: Archive) -> InputSpec:
    return InputSpec(**archive.description.model_dump(), mean=(), deviation=(), clipped=False)


def _check_height_model(options: TrainingSettings, scored: Sequence[str]) -> None:
    chosen_recipe(RECIPES[options.preset], options)
    for name in scored:
        require_known(name, PAPER.loss_weights, "variable")
    if (
        options.backbone not in (None, COMPACT.backbone)
        and not options.names_an_encoder
        and not timm.is_model(str(options.backbone))
    ):
        require_known(options.backbone, timm.list_models(), "backbone")
