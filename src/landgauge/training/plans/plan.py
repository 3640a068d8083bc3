"""Reading a plan. Its settings are the options of `train` and `evaluate`, so it knows any that they gain."""

import difflib
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from landgauge import parsing
from landgauge.errors import LandgaugeError

Settings = dict[str, Any]
Command = Callable[..., dict[str, Any]]
MOST_FRAMES, MOST_RUNS = 8, 2000
SWEPT = {
    "seeds": Annotated[int, Field(ge=0, lt=2**32)],
    "learning_rate": Annotated[float, Field(gt=0, allow_inf_nan=False)],
    "frames": Annotated[int, Field(ge=1, le=MOST_FRAMES)],
    "temporal": str,
}
"""Each takes one value or a list."""
_HeightMetric = Literal[
    "mae", "nmae", "rmse", "bias", "iou", "r2", "psnr", "parameters", "seconds", "inference_seconds", "memory_mb"
]
_MOST_LISTED = 50
_NOT_PLANNED = ("return", "output", "model", "seed", "overwrite", "device", "devices", "nodes", "target")
_TEST_DATA = {"test_image": "image", "test_height": "height"}
HEIGHT_DATA = (*_TEST_DATA.values(), *_TEST_DATA)


@dataclass(frozen=True)
class Plan:
    path: Path
    title: str
    shared: Settings
    tasks: dict[str, Settings]
    models: dict[str, Settings]
    path_keys: frozenset[str]
    """The settings that name files."""


def read_plan(path: Path, commands: Iterable[Command]) -> Plan:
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

    with within(path):
        shared = _settings(stated, kinds | {"title": str, "tasks": dict, "models": dict})
    tasks = _sections(path, "tasks", shared.pop("tasks", {}), kinds | data | {"table": str})
    models = _sections(path, "models", shared.pop("models", {}), kinds | {"tasks": list[str]})
    for name, settings in tasks.items():
        if settings.keys() & data.keys() not in ({"task"}, {"open_canopy"}, set(HEIGHT_DATA)):
            raise LandgaugeError(
                f"{path}, tasks.{name}: Give either task, open_canopy, or all of {', '.join(HEIGHT_DATA)}."
            )
    for name, settings in models.items():
        with within(path, f"models.{name}"):
            for task in settings.get("tasks", ()):
                require_known(task, tasks, "task")
    return Plan(path, shared.pop("title", path.stem), shared, tasks, models, path_keys)


@contextmanager
def within(*place: object) -> Iterator[None]:
    """Say in an error which part of the plan it is about."""
    try:
        yield
    except LandgaugeError as error:
        raise LandgaugeError(f"{', '.join(map(str, place))}: {error}") from error


def require_known(name: str, known: Iterable[str], noun: str) -> None:
    if name not in (known := list(known)):
        by_lower = {each.lower(): each for each in known}
        close = [by_lower[each] for each in difflib.get_close_matches(name.lower(), by_lower, 2)]
        listed = ", ".join(known[:_MOST_LISTED]) + " and others" * (len(known) > _MOST_LISTED)
        remedy = f"Did you mean {' or '.join(close)}?" if close else f"Choose from {listed}."
        raise LandgaugeError(f"There is no {noun} {name!r}. {remedy}")


def located(value: str, folder: Path) -> list[Path]:
    """The files that a name or a wildcard in a plan stands for."""
    path = folder / parsing.pattern(value)
    try:
        return parsing.expanded(path)
    except LandgaugeError:
        wrong = next(each for each in [*reversed(path.parents), path] if not each.exists())
        close = difflib.get_close_matches(wrong.name, [each.name for each in wrong.parent.glob("*")], 1)
        remedy = f"Did you mean {wrong.with_name(close[0])}?" if close else "Give its path from the plan's folder."
        raise LandgaugeError(f"{path} does not exist. {remedy}") from None


def require_few(runs: int, cause: str) -> None:
    if runs > MOST_RUNS:
        raise LandgaugeError(f"{cause}, which takes the plan past {MOST_RUNS} runs. Shorten its lists, or split it.")


def _sections(path: Path, group: str, sections: Settings, kinds: Mapping[str, Any]) -> dict[str, Settings]:
    if not sections or not all(isinstance(section, dict) for section in sections.values()):
        raise LandgaugeError(f"{path} does not list its {group}. Give each a section, as in [{group}.NAME].")
    require_few(len(sections), f"{path} has {len(sections)} {group}")
    checked = {}
    for name, section in sections.items():
        with within(path, f"{group}.{name}"):
            checked[name] = _settings(section, kinds)
    return checked


def _settings(section: Settings, kinds: Mapping[str, Any]) -> Settings:
    checked = {}
    for key, value in section.items():
        require_known(key, kinds, "setting")
        values = value if key in SWEPT and isinstance(value, list) else [value]
        require_few(len(values), f"{key} has {len(values)} values")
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
