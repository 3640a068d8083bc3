"""The one reader of users' tables, and the writer of CSV.

A text file or a workbook is split into headings, rows and numbers as people really save them: with any separator or
decimal mark, titles above the headings, a row of units below them, and totals at the end.
"""

import codecs
import csv
import io
import itertools
import math
import re
import statistics
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

from landgauge.errors import LandgaugeError
from landgauge.inputs import WORKBOOK_SUFFIXES, FileOrMember, decode, located, size_of

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".psv", "")
MAX_ROWS = 200_000
MAX_MEGABYTES = 100
MAX_TITLE_ROWS = 100
CellValue = str | float
IsHeader = Callable[[list[str]], bool]
_MISSING = re.compile(r"|#?n[/.]?[ad]\.?|nan|null|<null>|<na>|none|no ?data|missing|\\n|[-\u2013\u2014.?]+", re.I)
# A plot may be named #12, and a spreadsheet writes its errors as #N/A, #DIV/0! and #NAME?.
_COMMENT = re.compile(r"#(?!\d|N/A|[A-Z][A-Z/0]+[!?]$)")
_UNIT = re.compile(r"[(\[]?(\w+[/ ._·]+(per )?)?(ha|c?m|ft|ac|acre|kg|t|deg|degrees)(\W?[12¹²])?[)\]]?")
_SPELLINGS = {  # by decimal mark; the other mark, a space or an apostrophe may group thousands
    mark: re.compile(rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}' ]\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?", re.I)
    for mark, other in (".,", ",.")
}
_SUMMARY_LABEL = re.compile(
    r"((grand |sub-?)?totals?|mean|average|median|st(andar)?d?\.? ?dev(iation)?\.?):?", re.IGNORECASE
)
# These are also states, countries, sites and surveyors, so the row's numbers decide.
_DOUBTFUL_LABEL = re.compile(r"(sd|std|se|sem|min|minimum|max|maximum|sum|avg)[.:]?", re.IGNORECASE)
TableRecord = dict[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@")
_CSV_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


class Row(NamedTuple):
    """The cells of one row, and what messages call it."""

    place: str  # "line 7", or "feature 7"
    cells: list[CellValue]

    def cell(self, column: int) -> CellValue:
        """Return a cell, which is empty if the row ends before it."""
        return self.cells[column] if column < len(self.cells) else ""

    def text(self, column: int) -> str:
        """Return a cell as the user would write it."""
        return as_text(self.cell(column))


@dataclass(frozen=True)
class Table:
    """The headings and rows of one text file or sheet."""

    source: str
    headings: list[str]
    rows: list[Row]
    separator: str = ""

    def numbers(self, column: int) -> list[float]:
        """Return a column's numbers, NaN where missing. `1,234` follows the column's decimal mark, or the table's."""
        column_readings = [readings(row.cell(column)) for row in self.rows]
        column_marks = _marks(column_readings)
        values = []
        for row, by_mark in zip(self.rows, column_readings, strict=True):
            if not by_mark and not is_missing(row.cell(column)):
                raise self.error(row, column, "which is not a number. Write a plain decimal number, or leave it empty")
            if len(set(by_mark.values())) < 2:
                values.append(next(iter(by_mark.values()), math.nan))
                continue
            marks = column_marks or self._table_marks
            if len(marks) != 1:
                low, high = sorted(by_mark.values(), key=abs)
                remedy = f"Write it as {row.text(column)}0 if it has decimals, or else as {high:.0f}"
                raise self.error(row, column, f"which could be {low:g} or {high:.0f}. {remedy}")
            (mark,) = marks
            values.append(by_mark[mark])
        return values

    def columns_named(self, name: str) -> list[int]:
        """Return the columns with exactly this heading, or else those that differ only in case and punctuation."""
        exact = [column for column, heading in enumerate(self.headings) if heading == name]
        return exact or matching_columns(self.headings, re.escape(normalise_heading(name).replace(" ", "")))

    def only_column(self, columns: list[int], meaning: str, remedy: str = "Rename or remove all but one") -> int:
        """Return the one column among these that holds `meaning`, and refuse to choose among several."""
        if len(columns) > 1:
            named = " and ".join(repr(self.headings[column]) for column in columns)
            raise LandgaugeError(f"{self.source}: {named} could each be {meaning}. {remedy}.")
        return columns[0]

    def missing_column_error(self, name: str | None, example: str, remedy: str) -> LandgaugeError:
        """Return the error for a table that lacks the column `name`, or else any column like `example`."""
        wanted = f"named {name!r}" if name else f"of {example}"
        listed = ", ".join(heading for heading in self.headings[:40] if heading) or "none"
        return LandgaugeError(f"{self.source} has no column {wanted} (it has {listed}). Name the column of {remedy}.")

    def error(self, row: Row, column: int, problem: str) -> LandgaugeError:
        """Return the error for one cell, which names its place, its heading and its value."""
        value = row.text(column)[:40]
        return LandgaugeError(f"{self.source}, {row.place}: {self.headings[column]} is {value!r}, {problem}.")

    @cached_property
    def _table_marks(self) -> set[str]:
        marks = _marks(readings(cell) for row in self.rows for cell in row.cells)
        if not marks and self.separator == ",":
            return {"."}
        return marks


def readings(cell: CellValue) -> dict[str, float]:
    """Return the number that a cell holds under each decimal mark with which it can be read."""
    if not isinstance(cell, str):
        return dict.fromkeys(".,", cell) if math.isfinite(cell) else {}
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").replace("\u2019", "'").strip("'° ")
    values = {
        mark: float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
        for mark, spelling in _SPELLINGS.items()
        if spelling.fullmatch(text)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}


def is_missing(cell: CellValue) -> bool:
    """Return whether a cell is empty, or holds one of the usual marks for no value, such as NA."""
    return bool(_MISSING.fullmatch(str(cell)))


def matching_columns(headings: Sequence[str], pattern: str) -> list[int]:
    """Return the columns whose headings match a pattern, which is written in lower case and with no spaces."""
    squeezed = [normalise_heading(heading).replace(" ", "") for heading in headings]
    return [column for column, heading in enumerate(squeezed) if re.fullmatch(pattern, heading)]


def normalise_heading(heading: str) -> str:
    """Return a heading's letters and digits in lower case, with one space for whatever lay between them."""
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", heading[:200]).lower()))


def as_cell(value: object) -> CellValue:
    """Return a value as a cell. Integers become text, which keeps every digit of a long identifier."""
    if isinstance(value, float):
        return value
    return "" if value is None else str(value).strip()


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
    """Refuse a table of more than `MAX_ROWS` rows."""
    if rows > MAX_ROWS:
        raise LandgaugeError(f"{source} has more than {MAX_ROWS:,} rows. Keep only those in the mapped area.")


def _marks(found: Iterable[dict[str, float]]) -> set[str]:
    """Return the decimal marks of the numbers that can be read in only one way."""
    return {mark for each in found if len(each) == 1 for mark in each}


def _text(path: FileOrMember, is_header: IsHeader) -> dict[str, Table]:
    text = re.sub(r"\r\n?", "\n", decode(path.read_bytes()))
    if "\0" in text:
        raise LandgaugeError(
            f"{path} is not UTF-8 text, nor UTF-16 with a byte-order mark. "
            "Save it as CSV UTF-8, or as a workbook named .xlsx."
        )
    check_length(path, text.count("\n") - 1)
    for separator in "\t;,| ":
        table = _table(str(path), split_records(text, separator), is_header, separator)
        if table:
            for row in table.rows:
                _check_alignment(table, row)
            return {"": table}
    return {}


def split_records(text: str, separator: str) -> Iterator[Row]:
    """Yield the rows of a text whose lines end in a newline. A space as the separator stands for any run of them."""
    lines: Iterable[str] = io.StringIO(text)
    if separator == " ":  # a unit in brackets stays with its heading
        lines = (re.sub(r" (?=[(\[])", "", " ".join(line.split())).removeprefix("# ") for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 1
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


def _sheets(path: FileOrMember, is_header: IsHeader) -> dict[str, Table]:
    from python_calamine import CalamineError, CalamineWorkbook

    tables = {}
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes())) as book:
            for name in book.sheet_names:
                sheet = book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False, nrows=MAX_ROWS + 2
                )
                rows = (Row(f"line {line}", [as_cell(each) for each in cells]) for line, cells in enumerate(sheet, 1))
                table = _table(f"{path} (sheet {name})", rows, is_header)
                if table:
                    check_length(table.source, len(sheet) - 1)
                    tables[name] = table
    except CalamineError as error:
        raise LandgaugeError(
            f"Cannot read {path} as a workbook ({error}). Save it again as .xlsx with no password, or as CSV."
        ) from error
    return tables


def _table(source: str, rows: Iterator[Row], is_header: IsHeader, separator: str = "") -> Table | None:
    """Return the table under the first header, without empty rows, comments and repeats of the header."""
    for header in itertools.islice(rows, MAX_TITLE_ROWS + 1):
        headings = [" ".join(str(cell).split()) for cell in header.cells]
        if is_header(headings):
            break
    else:
        return None
    body = [
        row
        for row in rows
        if any(cell != "" for cell in row.cells) and row.cells != header.cells and not _COMMENT.match(row.text(0))
    ]
    below = body[0].cells if body else []
    if not any(map(readings, below)) and any(_UNIT.fullmatch(str(cell)) for cell in below):
        units = body.pop(0)
        headings = [_with_unit(heading, units.text(column)) for column, heading in enumerate(headings)]
    return Table(source, headings, body, separator)


def _with_unit(heading: str, unit: str) -> str:
    if f" {normalise_heading(heading)}".endswith(f" {normalise_heading(unit)}"):
        return heading
    return f"{heading} {unit}".strip()


def summary_rows(table: Table, label_columns: list[int], number_columns: list[int]) -> set[str]:
    """Return the places of the rows that are totals, means and other statistics of the rest.

    A row labelled SD, Max or the like is one only if its numbers are that statistic, either of all the data rows or
    of the group of them just above it.
    """
    summaries = set()
    doubtful = []
    data_rows: list[Row] = []
    group = (0, 0)
    for row in table.rows:
        labels = [row.text(column) for column in label_columns]
        is_summary = any(map(_SUMMARY_LABEL.fullmatch, labels))
        doubtful_label = next(filter(None, map(_DOUBTFUL_LABEL.fullmatch, labels)), None)
        if not (is_summary or doubtful_label):
            data_rows.append(row)
            continue
        if len(data_rows) > group[1]:
            group = (group[1], len(data_rows))
        if is_summary:
            summaries.add(row.place)
        elif doubtful_label:
            doubtful.append((row, doubtful_label[1].lower(), group))

    @cache
    def expected(label: str, start: int, end: int) -> list[list[float]]:
        rows = data_rows[start:end]
        return [_statistic(label, [_smallest_reading(row, column) for row in rows]) for column in number_columns]

    for row, label, group in doubtful:
        for start, end in {group, (0, len(data_rows))}:
            if end > start and _agrees(row, number_columns, expected(label, start, end)):
                summaries.add(row.place)
    return summaries


def _statistic(label: str, values: list[float]) -> list[float]:
    """Return the results that a spreadsheet may give for the statistic with this label."""
    values = [value for value in values if not math.isnan(value)]
    if not values:
        return []
    sample_std = statistics.stdev(values) if len(values) > 1 else 0.0
    match label:
        case "sd" | "std":
            return [statistics.pstdev(values), sample_std]
        case "se" | "sem":
            return [sample_std / math.sqrt(len(values))]
        case "min" | "minimum":
            return [min(values)]
        case "max" | "maximum":
            return [max(values)]
        case "sum":
            return [math.fsum(values)]
        case _:
            return [statistics.fmean(values)]


def _agrees(row: Row, columns: list[int], expected: list[list[float]]) -> bool:
    """Say whether each number in the row is one of those expected, to the decimals with which it is written."""
    for column, candidates in zip(columns, expected, strict=True):
        written = _smallest_reading(row, column)
        decimals = re.search(r"[.,](\d+)$", row.text(column))
        places = len(decimals[1]) if decimals else 0
        tolerance = 0.51 * 10.0**-places + 1e-9 * abs(written)
        if not math.isnan(written) and not any(abs(written - value) <= tolerance for value in candidates):
            return False
    return True


def _smallest_reading(row: Row, column: int) -> float:
    return min(readings(row.cell(column)).values(), key=abs, default=math.nan)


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
