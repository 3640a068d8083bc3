"""How an option is declared, and how its value is checked.

A command's options are the fields of one frozen dataclass, each annotated with an `Option`. The Python function's
signature and docstring, the command's `--help` and the reference of commands are all made from those fields.
"""

import math
import os
import reprlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from numbers import Real
from types import NoneType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from landgauge.errors import LandgaugeError


class Topic(Enum):
    """The headings of a command's `--help`, in order."""

    INPUT = "Input"
    CONTENT = "What to make"
    HEIGHTS = "Reading heights"
    POINTS = "Reading plots and points"
    BIOMASS = "Biomass and carbon"
    SCENES = "Reading scenes"
    LABELS = "Reading labels"
    FILTERS = "Filters"
    SPLIT = "Split"
    NETWORK = "Network"
    TRAINING = "Training"
    HARDWARE = "Hardware"
    OUTPUT = "Output"


class LazyClass(type):
    """A stand-in for a class in an annotation, which spares importing its library. `isinstance` works with it."""

    def __instancecheck__(cls, value: object) -> bool:
        library = sys.modules.get(cls.__module__)
        return library is not None and isinstance(value, getattr(library, cls.__name__))


def lazy_class(module: str, name: str) -> LazyClass:
    """Return a stand-in for the class of this name in a module."""
    return LazyClass(name, (), {"__module__": module})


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
    minimum: float | None = None
    """The lowest number allowed."""
    above: float | None = None
    """A number that the value must exceed."""
    maximum: float | None = None
    """The highest number allowed. Infinity is refused unless it is stated here."""
    required_in_shell: bool = False
    """Whether the command line requires the option, though Python does not."""


class Parameter(NamedTuple):
    """One declared option."""

    name: str
    type: Any
    default: Any
    option: Option
    keyword_only: bool

    @property
    def required(self) -> bool:
        """Whether the option has no default."""
        return self.default is MISSING

    @property
    def alternatives(self) -> tuple[Any, ...]:
        """The types that the option takes, other than None."""
        return tuple(member for member in _members(self.type) if member is not NoneType)

    @property
    def choices(self) -> tuple[str, ...]:
        """The words that the option takes, if it takes nothing else."""
        if len(self.alternatives) == 1 and get_origin(self.alternatives[0]) is Literal:
            return get_args(self.alternatives[0])
        return ()

    @property
    def is_path(self) -> bool:
        """Whether the option's value can name a file or a folder."""
        return os.PathLike in _leaves(self.type)

    @property
    def plain_type(self) -> Any:
        """The option's type without objects such as a GeoDataFrame, which is what a text file can state."""
        return _without_objects(self.type)

    @property
    def type_text(self) -> str:
        """The option's type, as a docstring or a message states it."""
        names = [_type_name(member) for member in self.alternatives]
        singly = " | ".join(names[:-1])
        if len(names) > 2 and names[-1] == f"Iterable[{singly}]":
            return f"{singly}, or a list of them"
        return " | ".join(names)

    @property
    def label(self) -> str:
        """What a message calls the option."""
        return f"The argument {self.name}" if self.option.argument else flag(self.name)


@dataclass(frozen=True, eq=False, repr=False)
class Options:
    """The base of every group of options. It checks types, choices and ranges, and reads None as the default.

    The groups leave `eq` and `repr` out, because generating them for every group would slow each command's start.
    """

    def __post_init__(self) -> None:
        for parameter in parameters(type(self)):
            object.__setattr__(self, parameter.name, _checked(parameter, getattr(self, parameter.name)))

    def refuse(self, names: Iterable[str], other: str) -> None:
        """Raise if one of the named options was given, since it has no meaning together with `other`."""
        names = set(names)
        for parameter in parameters(type(self)):
            value = getattr(self, parameter.name)
            is_default = value is None or (type(value) in (str, int, float, bool) and value == parameter.default)
            if parameter.name in names and not is_default:
                raise LandgaugeError(f"{flag(parameter.name)} has no meaning with {other}. Leave it out.")


def parameters(group: type[Options]) -> tuple[Parameter, ...]:
    """Return the options of a group: first those that Python takes by position, then the rest by topic."""
    found = []
    for field in fields(group):
        kind, option = get_args(field.type)
        found.append(Parameter(field.name, kind, field.default, option, field.kw_only is True))
    topics = list(Topic)
    positional = [parameter for parameter in found if not parameter.keyword_only]
    keywords = [parameter for parameter in found if parameter.keyword_only]
    keywords.sort(key=lambda parameter: topics.index(parameter.option.topic))
    return (*positional, *keywords)


def names_in(*groups: type[Options]) -> set[str]:
    """Return the names of the options in these groups."""
    return {parameter.name for group in groups for parameter in parameters(group)}


def flag(name: str) -> str:
    """Return the command line's spelling of a Python parameter."""
    return "--" + name.rstrip("_").replace("_", "-")


def _type_name(kind: Any) -> str:
    """Return a type as a docstring spells it, with no module before a name."""
    origin = get_origin(kind)
    if origin is Union:
        return " | ".join(_type_name(member) for member in get_args(kind))
    if origin is Literal:
        return "{" + ", ".join(f'"{word}"' for word in get_args(kind)) + "}"
    if origin is None or origin is os.PathLike:
        return "None" if kind is NoneType else str((origin or kind).__name__)
    return f"{origin.__name__}[{', '.join(_type_name(argument) for argument in get_args(kind))}]"


def _checked(parameter: Parameter, value: Any) -> object:
    """Return a value in the form that the commands use, or raise if the option does not take it."""
    if value is None and not parameter.required:
        return parameter.default
    if isinstance(value, Iterator | Set):  # such as what `Path.glob` returns, which can be read only once
        value = list(value)
    elif getattr(value, "ndim", None) == 1 and hasattr(value, "tolist"):  # a NumPy array, or a pandas Series
        value = value.tolist()
    if parameter.choices:
        return _checked_choice(parameter, value)
    if parameter.alternatives in ((int,), (float,)):
        return _checked_number(parameter, value)
    if not _is_of_type(value, parameter.type):
        shown = reprlib.repr(value) if type(value).__module__ == "builtins" else f"of type {type(value).__name__}"
        raise LandgaugeError(f"{parameter.label} is {shown}. Give a value of type {parameter.type_text}.")
    return value


def _checked_choice(parameter: Parameter, value: object) -> str:
    typed = str(value).strip().lower().replace("-", "")
    for choice in parameter.choices:
        if typed == choice.replace("-", ""):
            return choice
    raise LandgaugeError(f"{parameter.label} is {value!r}. Choose from {', '.join(parameter.choices)}.")


def _checked_number(parameter: Parameter, value: Any) -> Any:
    option = parameter.option
    is_whole = parameter.alternatives == (int,)
    wanted = f"Give a {'whole number' if is_whole else 'number'}{_range_in_words(option)}."
    if isinstance(value, bool) or not isinstance(value, Real):
        raise LandgaugeError(f"{parameter.label} is {reprlib.repr(value)}. {wanted}")
    number: Any = value
    if not _is_in_range(number, option) or (is_whole and number != int(number)):
        raise LandgaugeError(f"{parameter.label} is {number}. {wanted}")
    return int(number) if is_whole else number


def _is_in_range(number: float, option: Option) -> bool:
    if option.minimum is not None and number < option.minimum:
        return False
    if option.above is not None and number <= option.above:
        return False
    if option.maximum is not None:
        return -math.inf < number <= option.maximum
    return -math.inf < number < math.inf


def _range_in_words(option: Option) -> str:
    highest = None if option.maximum == math.inf else option.maximum
    if option.minimum is not None:
        return f" from {option.minimum} up" if highest is None else f" from {option.minimum} to {highest}"
    if option.above is not None:
        return f" above {option.above}" if highest is None else f" above {option.above}, up to {highest:,}"
    return ""


def _is_of_type(value: Any, kind: Any) -> bool:
    """Tell whether a value fits an annotation. NumPy's scalars count as numbers, and any collection as a sequence."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin is Union:
        return any(_is_of_type(value, member) for member in arguments)
    if origin is Literal:
        return isinstance(value, str)  # beside other types, the words are examples that the command looks up
    if kind is bool:
        return type(value).__name__ in ("bool", "int") and value in (0, 1)
    if kind in (int, float):
        return isinstance(value, Real) and not isinstance(value, bool)
    if origin is None or origin is os.PathLike:
        return isinstance(value, origin or kind)
    if origin is tuple:  # the ends of a period, which are read as text
        return isinstance(value, tuple | list)
    if origin is Mapping:
        return isinstance(value, Mapping) and all(_is_of_type(item, arguments[1]) for item in value.values())
    if isinstance(value, str | bytes | Iterator) or not isinstance(value, Iterable):
        return False
    if getattr(value, "ndim", 1) != 1:  # a table would give its headings
        return False
    return all(_is_of_type(item, arguments[0]) for item in value)


def _members(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) is Union else (kind,)


def _leaves(kind: Any) -> list[Any]:
    """Return every class that an annotation mentions, at any depth."""
    inner = [leaf for argument in get_args(kind) for leaf in _leaves(argument)]
    return [get_origin(kind) or kind, *inner]


def _without_objects(kind: Any) -> Any:
    origin = get_origin(kind)
    if origin in (None, Literal):
        return kind
    kept = tuple(_without_objects(member) for member in get_args(kind) if not _is_object(member))
    return origin[kept]


def _is_object(kind: Any) -> bool:
    """Tell whether a type is a `LazyClass`, or a collection of nothing else."""
    arguments = get_args(kind)
    return all(_is_object(argument) for argument in arguments) if arguments else isinstance(kind, LazyClass)
