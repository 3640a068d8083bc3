"""A user's table of what each label code means."""

import re
from dataclasses import dataclass
from pathlib import Path

from landgauge.errors import LandgaugeError
from landgauge.tasks.description import Colour
from landgauge.vector.tables import Row, Table, read_tables, words

_CODE = ("value", "code", "class code", "class value", "pixel value", "class id", "gridcode", "dn", "id", "class")
_NAME = ("name", "class name", "class names", "classname", "label", "class", "category", "land cover", "description")
_YES, _NO = ("yes", "y", "true", "1", "x"), ("no", "n", "false", "0", "")
_LEFT_OUT = ("ignore", "ignored", "unlabelled", "unlabeled", "nodata", "no data", "fill")


@dataclass(frozen=True)
class ClassTable:
    source: str
    classes: dict[str, list[int]]
    """Rows that share a name are one class."""
    ignored: dict[str, list[int]]
    colours: dict[int, Colour]


def read_class_table(path: Path) -> ClassTable:
    tables = list(read_tables(path, lambda headings: _columns(headings) is not None).values())
    if len(tables) != 1 or not tables[0].rows:
        raise LandgaugeError(
            f"{path} does not hold one table of classes. Give it the headings value and name, and a row for each code."
        )
    table = tables[0]
    code_column, name_column = _columns(table.headings) or (0, 1)
    names: dict[int, str] = {}
    spellings: dict[str, str] = {}
    colours, left_out = {}, set()
    for row, number in zip(table.rows, table.numbers(code_column), strict=True):
        if not number.is_integer() or abs(number) >= 2**53:
            raise table.error(row, code_column, "which is not a class code. Write a whole number")
        if not (name := " ".join(row.text(name_column).split())):
            raise table.error(row, name_column, "so the class has no name. Name it, or write ignore to leave it out")
        if re.search(r"[\ufffd\x00-\x1f]", name):
            raise table.error(row, name_column, "which is not plain UTF-8 text. Save the table as CSV UTF-8")
        name = spellings.setdefault(name.casefold(), name)
        if names.setdefault(int(number), name) != name:
            raise table.error(row, code_column, f"which is already {names[int(number)]!r}. Give each code one row")
        if is_left_out(name) or _is_marked(table, row):
            left_out.add(name)
        if colour := _colour(table, row):
            colours[int(number)] = colour
    classes: dict[str, list[int]] = {}
    for code, name in sorted(names.items()):
        classes.setdefault(name, []).append(code)
    ignored = {name: classes.pop(name) for name in left_out}
    if not classes:
        raise LandgaugeError(f"{path} leaves out every class. Name those that are to be learned.")
    return ClassTable(str(path), classes, ignored, colours)


def is_left_out(name: str) -> bool:
    return words(name) in _LEFT_OUT


def _column(headings: list[str], names: tuple[str, ...], taken: int | None = None) -> int | None:
    found = [words(heading) if place != taken else "" for place, heading in enumerate(headings)]
    return next((found.index(name) for name in names if name in found), None)


def _columns(headings: list[str]) -> tuple[int, int] | None:
    code = _column(headings, _CODE)
    name = _column(headings, _NAME, code)
    return None if code is None or name is None else (code, name)


def _is_marked(table: Table, row: Row) -> bool:
    if (column := _column(table.headings, ("ignore", "ignored"))) is None:
        return False
    if (mark := row.text(column).lower()) not in (*_YES, *_NO):
        raise table.error(row, column, "which is neither yes nor no. Write yes to leave the class out")
    return mark in _YES


def _colour(table: Table, row: Row) -> Colour | None:
    column = _column(table.headings, ("colour", "color", "hex"))
    if column is None or not row.text(column):
        return None
    if not re.fullmatch(r"#?[0-9a-fA-F]{6}", row.text(column)):
        raise table.error(row, column, "which is not a colour. Write it as #rrggbb, or leave it empty")
    red, green, blue = bytes.fromhex(row.text(column).lstrip("#"))
    return red, green, blue
