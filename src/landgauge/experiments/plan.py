"""Reading a plan. Its settings are the options of `train` and `evaluate`, so it knows any that they gain."""

import difflib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from landgauge.errors import LandgaugeError
from landgauge.options.declaration import parameters
from landgauge.options.per_command import EvaluateOptions, TrainOptions

PlanSettings = dict[str, Any]
MAX_PLANNED_FRAMES = 8
MAX_RUNS = 2000
SWEPT = {
    "seeds": Annotated[int, Field(ge=0, lt=2**32)],
    "learning_rate": Annotated[float, Field(gt=0, allow_inf_nan=False)],
    "frames": Annotated[int, Field(ge=1, le=MAX_PLANNED_FRAMES)],
    "temporal": str,
}
"""Each takes one value or a list."""
_HeightMetric = Literal[
    "mae", "nmae", "rmse", "bias", "iou", "r2", "psnr", "parameters", "seconds", "inference_seconds", "memory_mb"
]
_MAX_LISTED = 50
_NOT_PLANNED = ("output", "model", "seed", "overwrite", "device", "devices", "nodes", "target")
_TEST_DATA = {"test_image": "image", "test_height": "height"}
HEIGHT_DATA = (*_TEST_DATA.values(), *_TEST_DATA)


@dataclass(frozen=True)
class Plan:
    """A plan's settings: those that all trials share, and those of each task and each model."""

    path: Path
    title: str
    shared: PlanSettings
    tasks: dict[str, PlanSettings]
    models: dict[str, PlanSettings]
    path_keys: frozenset[str]
    """The settings that name files."""


def read_plan(path: Path) -> Plan:
    """Read a plan, checking the spelling and the type of every setting. No other file is opened."""
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise LandgaugeError(f"Cannot read {path}: {error.strerror}. Give a plan, as in docs/benchmark.md.") from error
    except (ValueError, RecursionError) as error:
        raise LandgaugeError(f"{path} is not TOML in UTF-8: {error}. Correct it.") from error
    declared = {each.name: each for group in (TrainOptions, EvaluateOptions) for each in parameters(group)}
    declared = {name: each for name, each in declared.items() if name not in _NOT_PLANNED}
    declared |= {name: declared[like] for name, like in _TEST_DATA.items()}
    # The options check their own choices, in any letter case.
    types = {name: str if each.choices else each.plain_type for name, each in declared.items()} | SWEPT
    path_keys = frozenset(name for name, each in declared.items() if each.is_path)
    data = {key: types.pop(key) for key in ("task", "open_canopy", *HEIGHT_DATA)}

    types |= {"metrics": list[_HeightMetric], "scored": list[str]}

    with error_context(path):
        shared = _settings(document, types | {"title": str, "tasks": dict, "models": dict})
    tasks = _sections(path, "tasks", shared.pop("tasks", {}), types | data | {"table": str})
    models = _sections(path, "models", shared.pop("models", {}), types | {"tasks": list[str]})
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
        raise LandgaugeError(f"{', '.join(map(str, place))}: {error.message}") from error


def require_known(name: str, known: Iterable[str], noun: str) -> None:
    """Refuse a name that is not among the known ones, and suggest the closest."""
    known = list(known)
    if name in known:
        return
    by_lower = {each.lower(): each for each in known}
    close = [by_lower[each] for each in difflib.get_close_matches(name.lower(), by_lower, 2)]
    listed = ", ".join(known[:_MAX_LISTED])
    if len(known) > _MAX_LISTED:
        listed += " and others"
    remedy = f"Did you mean {' or '.join(close)}?" if close else f"Choose from {listed}."
    raise LandgaugeError(f"There is no {noun} {name!r}. {remedy}")


def require_run_limit(runs: int, cause: str) -> None:
    """Refuse a plan that would make too many runs."""
    if runs > MAX_RUNS:
        raise LandgaugeError(f"{cause}, which takes the plan past {MAX_RUNS} runs. Shorten its lists, or split it.")


def _sections(path: Path, group: str, sections: PlanSettings, types: Mapping[str, Any]) -> dict[str, PlanSettings]:
    if not sections or not all(isinstance(section, dict) for section in sections.values()):
        raise LandgaugeError(f"{path} does not list its {group}. Give each a section, as in [{group}.NAME].")
    require_run_limit(len(sections), f"{path} has {len(sections)} {group}")
    checked = {}
    for name, section in sections.items():
        with error_context(path, f"{group}.{name}"):
            checked[name] = _settings(section, types)
    return checked


def _settings(section: PlanSettings, types: Mapping[str, Any]) -> PlanSettings:
    checked = {}
    for key, value in section.items():
        require_known(key, types, "setting")
        values = value if key in SWEPT and isinstance(value, list) else [value]
        require_run_limit(len(values), f"{key} has {len(values)} values")
        if value == [] or any(values.count(each) > 1 for each in values):
            raise LandgaugeError(f"{key} is {value!r}. Give at least one value, and each only once.")
        try:
            adapter = TypeAdapter(types[key])
            for each in values:
                adapter.validate_python(each, strict=True)
        except ValidationError as error:
            raise LandgaugeError(f"{key} is {value!r}. {error.errors()[0]['msg']}.") from error
        checked[key] = values if key in SWEPT else value
    return checked
