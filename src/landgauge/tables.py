"""A user's table, as text or as a workbook, split into headings, rows and numbers."""

import codecs
import csv
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from landgauge.errors import LandgaugeError
from landgauge.inputs import WORKBOOK_SUFFIXES, File, decode, located, size_of

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".psv", "")
MAX_ROWS, MAX_MEGABYTES, MAX_TITLE_ROWS = 200_000, 100, 100
Cell = str | float
IsHeader = Callable[[list[str]], bool]
_MISSING = re.compile(r"|#?n[/.]?[ad]\.?|nan|null|<null>|<na>|none|no ?data|missing|\\n|[-\u2013\u2014.?]+", re.I)
_UNIT = re.compile(r"[(\[]?(\w+[/ ._·]+(per )?)?(ha|c?m|ft|ac|acre|kg|t|deg|degrees)(\W?[12¹²])?[)\]]?")
_SPELLINGS = {  # by decimal mark; the other mark, a space or an apostrophe may group thousands
    mark: re.compile(rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}' ]\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?", re.I)
    for mark, other in (".,", ",.")
}
TableRecord = dict[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@")
_CSV_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


class Row(NamedTuple):
    place: str  # "line 7", or "feature 7"
    cells: list[Cell]

    def cell(self, column: int) -> Cell:
        return self.cells[column] if column < len(self.cells) else ""

    def text(self, column: int) -> str:
        cell = self.cell(column)
        return as_text(cell)


@dataclass(frozen=True)
class Table:
    source: str
    headings: list[str]
    rows: list[Row]
    separator: str = ""

    def numbers(self, column: int) -> list[float]:
        """NaN where missing. `1,234` follows the decimal mark of its column, or else of the table."""
        found = [readings(row.cell(column)) for row in self.rows]
        marks = _marks(found)
        values = []
        for row, each in zip(self.rows, found, strict=True):
            if len(set(each.values())) > 1:
                if len(marks := marks or self._table_marks) != 1:
                    low, high = sorted(each.values(), key=abs)
                    remedy = f"Write it as {row.text(column)}0 if it has decimals, or else as {high:.0f}"
                    raise self.error(row, column, f"which could be {low:g} or {high:.0f}. {remedy}")
                each = {mark: each[mark] for mark in marks}
            if not each and not is_missing(row.cell(column)):
                raise self.error(row, column, "which is not a number. Write a plain decimal number, or leave it empty")
            values.append(next(iter(each.values()), math.nan))
        return values

    def error(self, row: Row, column: int, problem: str) -> LandgaugeError:
        value = row.text(column)[:40]
        return LandgaugeError(f"{self.source}, {row.place}: {self.headings[column]} is {value!r}, {problem}.")

    @cached_property
    def _table_marks(self) -> set[str]:
        return _marks(readings(cell) for row in self.rows for cell in row.cells) or set("." * (self.separator == ","))


def readings(cell: Cell) -> dict[str, float]:
    """The number that a cell holds under each decimal mark with which it can be read."""
    if not isinstance(cell, str):
        return dict.fromkeys(".,", cell) if math.isfinite(cell) else {}
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").replace("\u2019", "'").strip("'° ")
    values = {
        mark: float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
        for mark, spelling in _SPELLINGS.items()
        if spelling.fullmatch(text)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}


def is_missing(cell: Cell) -> bool:
    return bool(_MISSING.fullmatch(str(cell)))


def normalise_heading(heading: str) -> str:
    """Lower-case letters and digits, with one space for whatever lay between them."""
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", heading[:200]).lower()))


def as_cell(value: object) -> Cell:
    """Integers become text, which keeps every digit of a long identifier."""
    return value if isinstance(value, float) else "" if value is None else str(value).strip()


def as_text(value: object) -> str:
    """Return a value as a user would write it: empty if it is missing, and a whole number with all its digits."""
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e20 else f"{value:.15g}"
    return "" if value is None else str(value)


def read_tables(source: object, is_header: IsHeader) -> dict[str, Table]:
    """Return what lies under the first row that `is_header` accepts, for each sheet that has one.

    Text is one sheet, named "". The file may be zipped, and `source` may choose a sheet.
    """
    with located(str(source)) as (file, sheet):
        try:
            if size_of(file) > MAX_MEGABYTES * 1e6:
                raise LandgaugeError(
                    f"{file} is larger than {MAX_MEGABYTES} MB. Keep only the rows and columns needed."
                )
            if file.suffix.lower() not in WORKBOOK_SUFFIXES:
                return _text(file, is_header)
            return {name: table for name, table in _sheets(file, is_header).items() if sheet in (None, name)}
        except (OSError, csv.Error) as error:
            reason = getattr(error, "strerror", None) or error
            raise LandgaugeError(f"Cannot read {file} ({reason}). Check the file, and save it again.") from error


def check_length(source: object, rows: int) -> None:
    if rows > MAX_ROWS:
        raise LandgaugeError(f"{source} has more than {MAX_ROWS:,} rows. Keep only those in the mapped area.")


def _marks(found: Iterable[dict[str, float]]) -> set[str]:
    return {mark for each in found if len(each) == 1 for mark in each}


def _text(path: File, is_header: IsHeader) -> dict[str, Table]:
    text = re.sub(r"\r\n?", "\n", decode(path.read_bytes()))
    if "\0" in text:
        raise LandgaugeError(
            f"{path} is not UTF-8 text, nor UTF-16 with a byte-order mark. "
            "Save it as CSV UTF-8, or as a workbook named .xlsx."
        )
    check_length(path, text.count("\n") - 1)
    for separator in "\t;,| ":
        if table := _table(str(path), split_records(text, separator), is_header, separator):
            for row in table.rows:
                _check_alignment(table, row)
            return {"": table}
    return {}


def split_records(text: str, separator: str) -> Iterator[Row]:
    """Yield the rows of a text whose lines end in a newline. A space as the separator stands for any run of them."""
    lines: Iterable[str] = io.StringIO(text)
    if separator == " ":  # a unit in brackets stays with its heading
        lines = (re.sub(r" (?=[(\[])", "", " ".join(line.split())).removeprefix("# ") for line in lines)
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    for cells in reader:
        yield Row(f"line {start}", [cell.strip() for cell in cells])
        start = reader.line_num + 1


def _check_alignment(table: Table, row: Row) -> None:
    """Refuse what would move values into another column, or hide rows inside a cell."""
    inner = (line for cell in row.cells for line in str(cell).split("\n")[1:])
    if any(sum(bool(readings(part)) for part in line.split(table.separator)) > 2 for line in inner):
        raise LandgaugeError(f"{table.source}, {row.place}: a quotation mark is not closed. Close or remove it.")
    width = len(table.headings)
    is_uneven = any(row.cells[width:]) or (table.separator == " " and len(row.cells) < width)
    if is_uneven and sum(bool(readings(cell)) for cell in row.cells) > 1:
        raise LandgaugeError(
            f"{table.source}, {row.place}: {len(row.cells)} values lie under {width} headings. Give each heading "
            f"one value, and put quotes around a value that contains {table.separator!r}."
        )


def _sheets(path: File, is_header: IsHeader) -> dict[str, Table]:
    from python_calamine import CalamineError, CalamineWorkbook

    tables = {}
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes())) as book:
            for name in book.sheet_names:
                sheet = book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False, nrows=MAX_ROWS + 2
                )
                rows = (Row(f"line {line}", [as_cell(each) for each in cells]) for line, cells in enumerate(sheet, 1))
                if table := _table(f"{path} (sheet {name})", rows, is_header):
                    check_length(table.source, len(sheet) - 1)
                    tables[name] = table
    except CalamineError as error:
        raise LandgaugeError(
            f"Cannot read {path} as a workbook ({error}). Save it again as .xlsx with no password, or as CSV."
        ) from error
    return tables


def _table(source: str, rows: Iterator[Row], is_header: IsHeader, separator: str = "") -> Table | None:
    for header in itertools.islice(rows, MAX_TITLE_ROWS + 1):
        if is_header(headings := [" ".join(str(cell).split()) for cell in header.cells]):
            break
    else:
        return None
    body = [
        row
        for row in rows
        if any(cell != "" for cell in row.cells)
        and row.cells != header.cells
        and not re.match(r"#(?!\d|N/A)", row.text(0))
    ]
    below = body[0].cells if body else []
    if not any(map(readings, below)) and any(_UNIT.fullmatch(str(cell)) for cell in below):
        units = body.pop(0)
        headings = [_with_unit(heading, units.text(column)) for column, heading in enumerate(headings)]
    return Table(source, headings, body, separator)


def _with_unit(heading: str, unit: str) -> str:
    return (
        heading
        if f" {normalise_heading(heading)}".endswith(f" {normalise_heading(unit)}")
        else f"{heading} {unit}".strip()
    )


def format_number(value: float, digits: int = 3) -> str:
    """Write a number with at least this many significant digits, at most four decimals, and never an exponent."""
    if not value:
        return "0"
    magnitude = math.floor(math.log10(abs(value)))
    decimals = min(max(digits - 1 - magnitude, 0), 4)
    return f"{value:,.{decimals}f}" if round(value, decimals) else "0"


def format_percent(fraction: float) -> str:
    """Write a fraction as a percentage, and never as 100% when it is less than all."""
    return f"{min(fraction, 0.999):.1%}" if 0.99 < fraction < 1 else f"{fraction:.0%}"


def as_csv(rows: Sequence[TableRecord]) -> bytes:
    """Return the rows as a CSV file in which numbers stay numbers, and no text can run as a formula."""
    file = io.BytesIO()
    with io.TextIOWrapper(file, "utf-8", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(rows[0])
        writer.writerows([_csv_cell(value) for value in row.values()] for row in rows)
        text.flush()
        content = file.getvalue()
    return content if content.isascii() else codecs.BOM_UTF8 + content  # Excel needs the mark to read accents


def _csv_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.9g}"
    text = "" if value is None else str(value)
    # A leading apostrophe keeps a spreadsheet from running a name as a formula.
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) and not _CSV_NUMBER.fullmatch(text) else text
