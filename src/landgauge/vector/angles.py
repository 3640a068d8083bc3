"""Longitudes and latitudes written as degrees, minutes and seconds, or with a letter for the hemisphere."""

import re
from dataclasses import replace

from landgauge.vector import headings
from landgauge.vector.tables import Cell, Row, Table, is_missing, readings

_NUMBER = r"\d{1,3}(?:[.,]\d+)?"
_HEMISPHERE = r"north|south|east|west|[nsew]"
# Word processors and keyboards offer many look-alikes for the three signs.
_SIGNS = str.maketrans(
    dict.fromkeys("\u00ba\u02da*", "°")
    | dict.fromkeys("\u2032\u2018\u2019\u00b4`\u02b9", "'")
    | dict.fromkeys("\u2033\u201c\u201d\u02ba", '"')
    | dict.fromkeys("\u2212\u2013", "-")
)
_ANGLE = re.compile(
    rf"""(?P<before>{_HEMISPHERE})?\s*(?P<sign>[-+])?\s*(?P<degrees>{_NUMBER})
    (?:
        (?:\s*(?:°|d|deg|:|-)\s*|\s+)(?P<minutes>{_NUMBER})
        (?:
            (?:\s*(?:'|(?P<letters>m)|min|:|-)\s*|\s+)(?P<seconds>{_NUMBER})
            (?(letters)\s*s?)\s*(?:"|''|'|sec)?  # after d and m, an s means seconds and not south
            |\s*(?:'|m|min)?
        )
        |\s*(?:°|d|deg)?
    )\s*(?P<after>{_HEMISPHERE})?""",
    re.IGNORECASE | re.VERBOSE,
)
_AXES = (("longitude", "ew"), ("latitude", "ns"))


def with_decimal_degrees(table: Table, columns: list[int]) -> Table:
    """Return the table with the angles in its columns of longitude and latitude turned into plain numbers."""
    rows = [Row(row.place, list(row.cells)) for row in table.rows]
    for column, (axis, hemispheres) in zip(columns, _AXES, strict=True):
        parts = _further_columns(table, column, axis)
        for row in rows:
            if is_missing(row.cell(column)) or (readings(row.cell(column)) and not parts):
                continue
            text = " ".join(row.text(each) for each in [column, *parts] if not is_missing(row.cell(each)))
            if found := _ANGLE.fullmatch(" ".join(text.translate(_SIGNS).split())):
                try:
                    row.cells[column] = _degrees(found, axis, hemispheres)
                except ValueError as error:
                    row.cells[column] = text
                    raise table.error(row, column, str(error)) from None
            elif parts and readings(row.cell(column)):
                row.cells[column] = text  # so that it is refused, and not read as whole degrees
    return replace(table, rows=rows)


def _further_columns(table: Table, column: int, axis: str) -> list[int]:
    """Return the columns of minutes, seconds and hemispheres that go with a column of degrees."""
    minutes, seconds, hemisphere = headings.angle_columns(table.headings, axis[:3])
    # Beside decimal degrees, lat_min is more likely a minimum.
    is_whole = all(_is_whole(row.cell(column)) for row in table.rows)
    return (minutes + seconds if minutes and is_whole else []) + hemisphere


def _is_whole(cell: Cell) -> bool:
    return all(value.is_integer() for value in readings(cell).values())


def _degrees(found: re.Match[str], axis: str, hemispheres: str) -> float:
    parts = [float(part.replace(",", ".")) for part in found.group("degrees", "minutes", "seconds") if part]
    if any(part > 60 for part in parts[1:]) or not all(part.is_integer() for part in parts[:-1]):
        raise ValueError("which is not in degrees, minutes and seconds. Correct it, or write decimal degrees")
    letters = [word[0].lower() for word in found.group("before", "after") if word]
    if any(letter not in hemispheres for letter in letters):
        raise ValueError(f"which is not a {axis}. Check that the two columns are not swapped")
    is_negative = found["sign"] == "-"
    if len(letters) > 1 or (is_negative and letters and letters[0] in "ne"):
        raise ValueError("which states its hemisphere twice. Keep the sign or one letter")
    degrees = sum(part / 60**position for position, part in enumerate(parts))
    return -degrees if is_negative or (letters and letters[0] in "sw") else degrees
