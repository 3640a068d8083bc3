"""Loose option values, as typed in a shell or passed from Python, turned into exact ones."""

import calendar
import datetime as dt
import glob
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path

from landgauge.errors import LandgaugeError

SomePath = str | os.PathLike[str]
SomePaths = SomePath | Iterable[SomePath]
SomeWords = str | Iterable[str]
SomeNumbers = float | str | Iterable[float]
SomeDate = str | dt.date
Period = tuple[dt.date, dt.date]
JOIN_FILES = "Join rasters with gdalbuildvrt, and vector files with ogrmerge."


def path(value: object) -> Path:
    """Return the path of one file or folder, and refuse a wildcard."""
    named = pattern(value)
    if "*" in str(named) and not os.path.lexists(named):
        raise LandgaugeError(f"{named} is a wildcard, where one file is taken. Name the file. {JOIN_FILES}")
    return named


def paths(value: object) -> list[Path]:
    """Return one path or several as a list, with their wildcards unmatched."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [pattern(each) for each in value]
    return [pattern(value)]


def pattern(value: object) -> Path:
    """Return a path with `~` expanded. It may hold a wildcard, for `expanded` to match later."""
    if not isinstance(value, str | os.PathLike):
        raise LandgaugeError(f"A {type(value).__name__} was given in place of a path. Give one file or folder's name.")
    return Path(value).expanduser()


def expanded(value: object) -> list[Path]:
    """Return paths that exist, matching the wildcards that Python and a Windows shell leave to the program."""
    return [match for each in paths(value) for match in _matches(each)]


def _matches(named: Path) -> list[Path]:
    if os.path.lexists(named):
        return [named]
    if re.match(r"[a-z][a-z0-9]+:[/\\]|[/\\]vsi", str(named)):
        raise LandgaugeError(f"{named} is not a local path. Download it, and name the file or folder.")
    # Brackets are more often part of a name than a wildcard, so they are tried as written first.
    for spelling in (str(named).replace("[", "[[]"), str(named)):
        matches = sorted(glob.glob(spelling, recursive=True))  # noqa: PTH207
        if matches:
            return [Path(match) for match in matches]
    raise LandgaugeError(f"{named} does not exist. Check the path.")


def words(value: SomeWords) -> list[str]:
    """Return `"a, b"` or `["a", "b"]` as a list of words."""
    values = value.replace(";", ",").split(",") if isinstance(value, str) else value
    values = list(values) if isinstance(values, Iterable) else [values]
    if not all(isinstance(word, str) for word in values):
        raise LandgaugeError(f"{value!r} was given in place of names. Give text, such as 'red,nir'.")
    return [word.strip() for word in values if word.strip()]


def numbers(value: SomeNumbers, option: str) -> list[float]:
    """Return `1`, `"1, 2"` or `[1, 2]` as a list of finite numbers. `option` names the value in an error."""
    values: Iterable[str | float]
    if isinstance(value, str):
        values = words(value)
    elif isinstance(value, Iterable):
        values = value
    else:
        values = [value]
    try:
        parsed = [float(number) for number in values]
    except TypeError, ValueError:
        parsed = []
    if not parsed or not all(math.isfinite(number) for number in parsed):
        raise LandgaugeError(f"{option} is {value!r}. Give numbers with a decimal point, separated by commas.")
    return parsed


def date(value: SomeDate, option: str) -> dt.date:
    """Return the day of a date, a time or ISO text. `option` names the value in an error."""
    if isinstance(value, dt.date):
        return dt.date(value.year, value.month, value.day)
    try:
        return dt.datetime.fromisoformat(str(value).strip()).date()
    except ValueError:
        raise LandgaugeError(f"{option} is {value!r}. Write the date as YYYY-MM-DD.") from None


def period(value: str | int | tuple[SomeDate, SomeDate] | None) -> Period | None:
    """Return the first and the last day of `FROM/TO`.

    Each end is a day, a month, a year or left open. One alone means the whole of it.
    """
    if value is None:
        return None
    ends = str(value).split("/") if isinstance(value, str | int) else [str(end) for end in value]
    if len(ends) not in (1, 2):
        raise LandgaugeError(f"--dates is {value!r}. Write it as YYYY-MM-DD/YYYY-MM-DD.")
    start, _ = _days(ends[0])
    _, end = _days(ends[-1])
    if start > end:
        raise LandgaugeError(f"--dates is {value!r}, which ends before it starts. Write the earlier date first.")
    return start, end


def _days(text: str) -> Period:
    """Return the first and the last day of a day, a month or a year."""
    text = text.strip()
    if text in ("", ".."):
        return dt.date.min, dt.date.max
    if re.fullmatch(r"\d{4}", text):
        return date(f"{text}-01-01", "--dates"), date(f"{text}-12-31", "--dates")
    if re.fullmatch(r"\d{4}-\d\d", text):
        first = date(f"{text}-01", "--dates")
        return first, first.replace(day=calendar.monthrange(first.year, first.month)[1])
    return date(text, "--dates"), date(text, "--dates")
