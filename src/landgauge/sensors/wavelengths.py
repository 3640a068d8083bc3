"""Band centres from a user's list or table."""

import csv
import re
import unicodedata
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from landgauge.errors import LandgaugeError
from landgauge.inputs import decode
from landgauge.sensors.plain import nanometres
from landgauge.tables import readings

_RANGE_NM = (200, 20_000)
MAX_BYTES = 1_000_000
_MAX_HEADINGS_TRIED = 10
_WORD = r"wave ?lengths?|wvl|wl|lambda|cent(?:re|er|ral)|nm|[uμ]m|nanomet(?:re|er)s?|micro(?:met(?:re|er)|n)s?"
_OTHER_QUANTITY = r"fwhm|\w*width|min|max|start|end|uncertainty|error|esun|irradiance|resolution"


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def number(self, column: int) -> float | None:
        return _number(self.cells[column]) if column < len(self.cells) else None

    @property
    def has_number(self) -> bool:
        return any(_number(cell) is not None for cell in self.cells)

    @property
    def is_units(self) -> bool:
        return all(_words(cell) in ("", "nm", "um", "μm") for cell in self.cells)


def read_wavelengths(path: Path) -> list[float]:
    """Nanometres, in band order."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it has over {MAX_BYTES:,} bytes")
        text = unicodedata.normalize("NFKC", decode(content))
        wavelengths = [nanometres(value) for value in _values(_rows(text))]
        low, high = _RANGE_NM
        if odd := [value for value in wavelengths if not low <= value <= high]:
            raise ValueError(f"{odd[0]:g} nm is not a wavelength of light")
    except (OSError, ValueError, csv.Error) as error:
        raise LandgaugeError(
            f"Cannot read wavelengths from {path}: {getattr(error, 'strerror', error)}. Save text with one "
            "wavelength on each line, or a table with one column headed wavelength."
        ) from error
    return wavelengths


def _rows(text: str) -> list[_Row]:
    if listed := re.search(r"(?:\A\s*|^[ \t]*wavelength\s*=\s*)[{[]([^]}]*)", text, re.I | re.M):  # JSON, or ENVI
        return [_Row(1, listed[1].replace(",", " ").split())]
    lines = [
        re.sub(r"(?<! ) +(?=[(\[]|(?<=\d )(nm|[uμ]m)\b)", "", line) for line in text.splitlines()
    ]  # units join their value
    numeric = [line for line in lines if re.search(r"\d", line)]
    common = (mark for mark in "\t;|, " if 2 * sum(mark in line.strip(" ") for line in numeric) > len(numeric))
    separator = next(common, "\t")
    heading = next((line for line in lines if _is_only_heading(line.strip(' "'))), None)
    if heading and len(numeric) > 1 and separator in ", " and separator not in heading.strip():
        separator = "\t"  # one column, so its commas and spaces are inside the numbers
    rows = []
    for number, line in enumerate(lines, 1):
        cells = next(csv.reader([line.strip("# ")], delimiter=separator, skipinitialspace=True), [])
        row = _Row(number, [cell.strip().lstrip("'") for cell in cells])
        if any(row.cells) and not (line.startswith("#") and row.has_number):
            rows.append(row)
    return rows


def _values(rows: list[_Row]) -> list[float]:
    numeric = [row for row in rows if row.has_number]
    if not numeric:
        raise ValueError("it holds no numbers")
    header = _header(rows)
    if len(numeric) == 1 and not (header and len(header.cells) > 1):
        row = numeric[0]
        return [_cell(row, column) for column, cell in enumerate(row.cells) if cell]
    if header:
        column = _named_column(header)
        body = [row for row in rows if row.line > header.line and row.cells != header.cells and not row.is_units]
    else:
        column = _likely_column([row for row in numeric if len(row.cells) == len(numeric[-1].cells)])
        first = next(row for row in rows if row.number(column) is not None)
        body = [row for row in rows if row.line >= first.line]
    body = [row for row in body if row.line <= numeric[-1].line]  # less a footer
    if _counts_bands(body, 0) and column:
        body.sort(key=lambda row: _cell(row, 0))
    return [_cell(row, column) for row in body]


def _header(rows: list[_Row]) -> _Row | None:
    """The row that heads a column of wavelengths, as opposed to a title that mentions them."""
    headed = ((position, row) for position, row in enumerate(rows[:-1]) if not row.has_number and _headed_columns(row))
    for position, row in islice(headed, _MAX_HEADINGS_TRIED):
        columns = _headed_columns(row)
        below = [later for later in rows[position + 1 :] if not later.is_units]
        is_title = not below or (not below[0].has_number and _headed_columns(below[0]))
        if not is_title and any(_is_likely(later.number(columns[0])) for later in below):
            return row
    return None


def _headed_columns(row: _Row) -> list[int]:
    return [
        column
        for column, cell in enumerate(row.cells)
        if re.search(rf"\b({_WORD})\b", _words(cell)) and not re.search(rf"\b({_OTHER_QUANTITY})\b", _words(cell))
    ]


def _named_column(header: _Row) -> int:
    columns = _headed_columns(header)
    plain = [column for column in columns if _is_only_heading(header.cells[column])] or columns
    if len(plain) > 1:
        raise ValueError(f"{' and '.join(header.cells[column] for column in plain)} could each be the wavelength")
    return plain[0]


def _likely_column(rows: list[_Row]) -> int:
    width = len(rows[0].cells)
    if width == 1:
        return 0
    if width == 2 and all("".join(row.cells).isdigit() for row in rows) and not _counts_bands(rows, 0):
        raise ValueError(f"line {rows[0].line} is either two numbers or one with a decimal comma")
    columns = [
        column
        for column in range(width)
        if 2 * sum(_is_likely(row.number(column)) for row in rows) > len(rows) and not _counts_bands(rows, column)
    ]
    if len(columns) != 1:
        raise ValueError(f"{len(columns)} of its {width} columns could be the wavelength, and no header says which")
    return columns[0]


def _counts_bands(rows: list[_Row], column: int) -> bool:
    numbers = {row.number(column) for row in rows}
    return any(numbers == set(range(first, first + len(rows))) for first in (0, 1))


def _is_likely(number: float | None) -> bool:
    """Reflected light, in either unit."""
    return number is not None and 300 <= nanometres(number) <= 3000


def _is_only_heading(cell: str) -> bool:
    return bool(re.fullmatch(rf"(band )?({_WORD})( (in )?({_WORD}))*", _words(cell)))


def _words(cell: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell).lower()))


def _cell(row: _Row, column: int) -> float:
    number = row.number(column)
    if number is None:
        raise ValueError(f"line {row.line} has {''.join(row.cells[column : column + 1])[:30]!r} for a wavelength")
    return number


def _number(cell: str) -> float | None:
    """`1,650` needs no decision: as 1650 nm and as 1.650 micrometres it is the same wavelength."""
    found = readings(re.sub(r"(?<=\d) ?(nm|[uμ]m)$", "", cell)).values()
    return min((number for number in found if number >= 0), default=None)
