"""How an option is declared.

A command's options are the fields of one frozen dataclass, each annotated with an `Option`. The Python function's
signature and docstring, the command's `--help` and the reference of commands are all made from those fields.
"""

from collections.abc import Iterable, Iterator, Set
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from functools import cache
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from landgauge.errors import LandgaugeError


class Topic(Enum):
    """The headings of a command's `--help`, in order."""

    INPUT = "Input"
    CONTENT = "What to make"
    HEIGHTS = "Reading heights"
    BIOMASS = "Biomass and carbon"
    SCENES = "Reading scenes"
    LABELS = "Reading labels"
    FILTERS = "Filters"
    SPLIT = "Split"
    NETWORK = "Network"
    TRAINING = "Training"
    HARDWARE = "Hardware"
    OUTPUT = "Output"


class Option(NamedTuple):
    """What a field says of itself beyond its name, type and default."""

    topic: Topic
    metavar: str | None
    """The word that stands for the value in `--help`; None for a flag."""
    help: str
    many: bool = False
    """Whether the command line takes several values."""
    argument: bool = False
    """Whether the command line takes the value with no flag before it."""


class Parameter(NamedTuple):
    """One declared option."""

    name: str
    type: Any
    default: Any
    option: Option
    keyword_only: bool

    @property
    def required(self) -> bool:
        return self.default is MISSING

    @property
    def alternatives(self) -> tuple[Any, ...]:
        """The types that the option takes, other than None."""
        members = get_args(self.type) if get_origin(self.type) is Union else (self.type,)
        return tuple(member for member in members if member is not type(None))

    @property
    def choices(self) -> tuple[str, ...]:
        """The words that the option takes, if it takes nothing else."""
        if len(self.alternatives) == 1 and get_origin(self.alternatives[0]) is Literal:
            return get_args(self.alternatives[0])
        return ()


@dataclass(frozen=True)
class Options:
    """The base of every group of options. It checks choices, and makes every value safe to read twice."""

    def __post_init__(self) -> None:
        for parameter in parameters(type(self)):
            value = getattr(self, parameter.name)
            if isinstance(value, Iterator | Set):  # such as what `Path.glob` returns
                object.__setattr__(self, parameter.name, list(value))
            elif parameter.choices and value is not None:
                object.__setattr__(self, parameter.name, _match_choice(parameter, value))

    def refuse(self, names: Iterable[str], other: str) -> None:
        """Raise if one of the named options was given, since it has no meaning together with `other`."""
        names = set(names)
        for parameter in parameters(type(self)):
            value = getattr(self, parameter.name)
            is_default = value is None or (type(value) in (str, int, float, bool) and value == parameter.default)
            if parameter.name in names and not is_default:
                raise LandgaugeError(f"{flag(parameter.name)} has no meaning with {other}. Leave it out.")


@cache
def parameters(group: type[Options]) -> tuple[Parameter, ...]:
    """Return the options of a group: first those that Python takes by position, then the rest by topic."""
    found = []
    for field in fields(group):
        kind, option = get_args(field.type)
        found.append(Parameter(field.name, kind, field.default, option, field.kw_only is True))
    positional = [parameter for parameter in found if not parameter.keyword_only]
    by_topic = [each for topic in Topic for each in found if each.keyword_only and each.option.topic is topic]
    return (*positional, *by_topic)


def names_in(*groups: type[Options]) -> set[str]:
    """Return the names of the options in these groups."""
    return {parameter.name for group in groups for parameter in parameters(group)}


def flag(name: str) -> str:
    """Return the command line's spelling of a Python parameter."""
    return "--" + name.rstrip("_").replace("_", "-")


def _match_choice(parameter: Parameter, value: object) -> str:
    word = str(value).strip().lower().replace("-", "")
    if word not in parameter.choices:
        name = f"The {parameter.name}" if parameter.option.argument else flag(parameter.name)
        raise LandgaugeError(f"{name} is {value!r}. Choose from {', '.join(parameter.choices)}.")
    return word
