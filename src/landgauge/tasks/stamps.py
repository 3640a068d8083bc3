"""The time that a label describes, from its name or its tags."""

import datetime as dt
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from landgauge.parsing import Period
from landgauge.sensors.dates import date_in_text, dates_in_text, find_date, years_in_text
from landgauge.tasks.products import PRODUCTS, Product

Stamp = tuple[Period, ...]
"""Empty if unknown; one day or one year; or several, such as those before and after a change."""

# The layer of tree cover bears its own year beside that of its release, as in GFC-2023-v1.11_treecover2000.
_LAYER_PATTERN = r"treecover_?(\d{4})(?!\d)"


def whole_year(year: int) -> Period:
    return dt.date(year, 1, 1), dt.date(year, 12, 31)


def stamp_of(
    path: Path,
    product: Product | None,
    tags: Mapping[str, str],
    descriptions: Sequence[str] = (),
    *,
    is_change: bool = False,
) -> Stamp:
    """Return the time of a file of labels. A full date in a product's name is its release, so only years count."""
    if year := _year_in_product_name(path.name, product, is_change=is_change):
        return (whole_year(year),)
    if product and product.timeless:
        return ()
    folder = path.absolute().parent.name
    if not product:
        days = sorted(set(dates_in_text(path.name)))
        if len(days) == 2:
            return tuple(map(_day, days))
        if day := find_date(path.name, tags):
            return (_day(day),)
        is_named_for_a_day = not any(map(str.isalpha, folder))
        if is_named_for_a_day and not years_in_text(path.name) and (day := date_in_text(folder)):
            return (_day(day),)
    for text in (path.name, *descriptions, folder if folder.isdecimal() else ""):
        if years := years_in_text(text):
            return tuple(map(whole_year, years))
    return ()


def _year_in_product_name(name: str, product: Product | None, *, is_change: bool) -> int | None:
    """Return the year of a file that is named as its provider names it, even where no product is stated."""
    patterns: list[str | None] = []
    if product:
        for release, year in product.years_by_name.items():
            if release in name.lower():
                return year
        patterns = [product.year_pattern]
    elif not is_change:
        patterns = [_LAYER_PATTERN, *(each.year_pattern for each in PRODUCTS.values() if not each.timeless)]
    for pattern in patterns:
        if pattern and (found := re.search(pattern, name, re.IGNORECASE)):
            if len(found[1]) == 2:
                return dt.date.strptime(found[1], "%y").year
            if years_in_text(found[1]):
                return int(found[1])
    return None


def stamp_in_field(text: str) -> Stamp:
    if day := date_in_text(text):
        return (_day(day),)
    return (whole_year(int(text)),) if text.isdecimal() and years_in_text(text) else ()


def spelled(stamp: Stamp) -> str:
    return "_".join(str(start if start == end else start.year) for start, end in stamp) or "all"


def _day(moment: dt.date) -> Period:
    day = dt.date(moment.year, moment.month, moment.day)
    return day, day
