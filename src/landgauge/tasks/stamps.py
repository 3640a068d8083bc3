"""The time that a label describes, from its name or its tags."""

import datetime as dt
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from landgauge.parsing import Period
from landgauge.sensors.dates import date_in_text, find_date
from landgauge.tasks.products import Product

Stamp = tuple[Period, ...]
"""Empty if unknown; one day or one year; or two of them, before and after a change."""

_YEAR = re.compile(r"(?<!\d)(19[7-9]\d|20[0-3]\d)(?!\d|m(?![a-z]))")
_DAY = re.compile(r"(?<!\d)\d{4}([-_.]?)\d\d\1\d\d(?!\d)")


def whole_year(year: int) -> Period:
    return dt.date(year, 1, 1), dt.date(year, 12, 31)


def stamp_of(path: Path, product: Product | None, tags: Mapping[str, str], descriptions: Sequence[str] = ()) -> Stamp:
    """A full date in a product's name is its release, so only years count there."""
    for name, year in product.years_by_name.items() if product else ():
        if name in path.name.lower():
            return (whole_year(year),)
    if product and product.year_pattern and (found := re.search(product.year_pattern, path.name, re.I)):
        return (whole_year(int(found[1])),)
    if product and product.timeless:
        return ()
    if not product:
        days = sorted({day for found in _DAY.finditer(path.name) if (day := date_in_text(found[0]))})
        if len(days) == 2:
            return tuple((day, day) for day in days)
        if day := find_date(path.name, tags):
            return (_day(day),)
    folder = path.absolute().parent.name
    if not product and _DAY.fullmatch(folder) and not _YEAR.search(path.name) and (day := date_in_text(folder)):
        return (_day(day),)
    for text in (path.name, *descriptions, folder if _YEAR.fullmatch(folder) else ""):
        if years := sorted(set(_YEAR.findall(text))):
            return tuple(whole_year(int(year)) for year in years) if len(years) <= 2 else ()
    return ()


def stamp_in_field(text: str) -> Stamp:
    if day := date_in_text(text):
        return (_day(day),)
    return (whole_year(int(text)),) if _YEAR.fullmatch(text) else ()


def spelled(stamp: Stamp) -> str:
    return "_".join(str(start if start == end else start.year) for start, end in stamp) or "all"


def _day(moment: dt.date) -> Period:
    day = dt.date(moment.year, moment.month, moment.day)
    return day, day
