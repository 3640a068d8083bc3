"""Loose option values, as typed in a shell or passed from Python, turned into exact ones."""

import datetime as dt
import math
import os
from collections.abc import Iterable
from pathlib import Path

from landgauge.errors import LandgaugeError

SomePath = str | os.PathLike[str]
SomePaths = SomePath | Iterable[SomePath]
SomeWords = str | Iterable[str]
SomeNumbers = float | str | Iterable[float]
SomeDate = str | dt.date


def paths(value: SomePaths) -> list[Path]:
    values = [value] if isinstance(value, str | os.PathLike) else value
    return [Path(path).expanduser() for path in values]


def words(value: SomeWords) -> list[str]:
    """`"a, b"` or `["a", "b"]` as a list."""
    values = value.replace(";", ",").split(",") if isinstance(value, str) else value
    return [word.strip() for word in values if word.strip()]


def numbers(value: SomeNumbers, option: str) -> list[float]:
    values = words(value) if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    try:
        parsed = [float(number) for number in values]
    except ValueError:
        parsed = []
    if not parsed or not all(math.isfinite(number) for number in parsed):
        raise LandgaugeError(f"{option} is {value!r}. Give numbers with a decimal point, separated by commas.")
    return parsed


def date(value: SomeDate, option: str) -> dt.date:
    if isinstance(value, dt.date):
        return dt.date(value.year, value.month, value.day)
    try:
        return dt.datetime.fromisoformat(value.strip()).date()
    except ValueError:
        raise LandgaugeError(f"{option} is {value!r}. Write the date as YYYY-MM-DD.") from None
