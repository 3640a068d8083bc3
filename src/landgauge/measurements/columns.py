"""MERGED: rewrite this docstring.

Which column of a table of plots or points holds what, and in which unit.

Which rows of a table of plots are totals, means and other statistics of the rest.
"""

import math
import re
from collections.abc import Callable

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.measurements.height_values import LENGTHS_M
from landgauge.tables import Row, Table, normalise_heading, readings

_HECTARES_IN_ACRE = 0.40468564224
_TONNES = {"t|mg|tonnes?|(metric )?tons?": 1.0, "kg": 1e-3, "g": 1e-6, "lbs?": 0.45359237e-3}
_HECTARES = {"ha|hectares?|hm ?2": 1.0, "m ?2|sq ?m": 1e-4, "ac|acres?": _HECTARES_IN_ACRE}
_METRES = {"": 1.0, **LENGTHS_M}
_BIOMASS = r"(total )?agbd?|(above ?ground ?|ag )?((live|dry|tree|woody) )*biomass[ea]?"
_QUALIFIER = r"plot|field|measured|observed|mean|live|dry|density|dm|in|(19|20)\d\d"
_DENSITY = rf"\b(?P<mass>{'|'.join(_TONNES)}) ?(dm )?(per )?(?P<area>{'|'.join(_HECTARES)})( ?1)?\b"
_CARBON = r"\b(carbon\w*|agcd?|acd|(t|mg|kg|g)?c(ha|m2)?|\w*co2\w*)\b"
_OTHER_UNIT = rf"\b({'|'.join([*_TONNES, *_HECTARES])}|[kc]?m ?\d?|ft ?\d?|kt|gg|yr|year|10+|per)\b"
_HEIGHT = r"((canopy|tree|top|mean|max|dominant|vegetation|veg) ?)*(height|hauteur|ht|hgt|h)|chm|rh ?\d{1,3}"
_BEFORE = r"(plot|gps|cent(re|er)|decimal|point|utm|coord)*"
_AFTER = r"(dd|dms|ddm|dm|deg|(decimal)?(degrees?)?|wgs(84)?|lowestmode|coord(inate)?|m|utm\d*[ns]?|l93|[en])"
_AXES = {
    "lon": "lon|long|lng|longitude?",
    "lat": "lat|latitude?",
    "x": "x|east|easting|(?<=utm)e",
    "y": "y|north|northing|(?<=utm)n",
}
_NAMES = ("plot(id|name|no|nr|number|code)?|idplot", "shotnumber?", "id", "name", "(site|point|sample)(id|name)?")
_ALWAYS = re.compile(r"((grand |sub-?)?totals?|mean|average|median|st(andar)?d?\.? ?dev(iation)?\.?):?", re.I)
# These are also states, countries, sites and surveyors, so the row's numbers decide.
_STATISTICS: dict[str, Callable[[np.ndarray], list[float]]] = {
    "sd|std": lambda values: [values.std(), values.std(ddof=min(len(values) - 1, 1))],
    "se|sem": lambda values: [values.std(ddof=min(len(values) - 1, 1)) / math.sqrt(len(values))],
    "min|minimum": lambda values: [values.min()],
    "max|maximum": lambda values: [values.max()],
    "sum": lambda values: [values.sum()],
    "avg": lambda values: [values.mean()],
}
_SOMETIMES = re.compile(rf"({'|'.join(_STATISTICS)})[.:]?", re.I)


def coordinate_columns(headings: list[str], *axes: str) -> list[list[int]]:
    """The candidates for each axis, or nothing unless every axis has one."""
    columns = [matching(headings, rf"{_BEFORE}({_AXES[axis]}){_AFTER}{{0,3}}") for axis in axes]
    return columns if all(columns) else []


def angle_columns(headings: list[str], axis: str) -> list[list[int]]:
    """Return the column, if any, of minutes, of seconds and of the hemisphere for `lon` or `lat`."""
    parts = ("min|minutes?", "sec|seconds?", "dir|direction|hem|hemi|hemisphere|ref|ns|ew")
    minutes, seconds, hemisphere = (matching(headings, rf"{_BEFORE}({_AXES[axis]})({part})")[:1] for part in parts)
    return [minutes, seconds, hemisphere or matching(headings, "ew" if axis == "lon" else "ns")[:1]]


def is_header(headings: list[str]) -> bool:
    return bool(coordinate_columns(headings, "lon", "lat") or coordinate_columns(headings, "x", "y"))


def only(table: Table, columns: list[int], meaning: str, remedy: str = "Rename or remove all but one") -> int:
    if len(columns) > 1:
        named = " and ".join(repr(table.headings[column]) for column in columns)
        raise LandgaugeError(f"{table.source}: {named} could each be {meaning}. {remedy}.")
    return columns[0]


def name_column(table: Table) -> int | None:
    return next((column for pattern in _NAMES for column in matching(table.headings, pattern)), None)


def biomass_column(table: Table, field: str | None) -> tuple[int, float | None]:
    """The column, and its factor to t/ha if the heading states a unit."""
    worded = [
        re.sub(r"\b(agbd?+|biomass[ea]?+)(?=\w)", r"\1 ", normalise_heading(heading)) for heading in table.headings
    ]
    if field:
        columns = _named(table, field)
    else:
        bare = [" ".join(re.sub(rf"{_DENSITY}|\b({_QUALIFIER})\b", "", each).split()) for each in worded]
        columns = [column for column, each in enumerate(bare) if re.fullmatch(rf"({_BIOMASS})( (per )?ha)?", each)]
    if not columns:
        for column, each in enumerate(worded):  # a near miss explains more than a list of columns
            if not field and re.match(rf"({_BIOMASS}|carbon|agc)\b", each):
                _biomass_factor(table, column, each)
        raise _no_column(table, field, "biomass, such as agb_t_ha", "above-ground biomass per area with --agb-field")
    column = only(table, columns, "the biomass", "Give them different names, and choose one with --agb-field")
    return column, _biomass_factor(table, column, worded[column])


def height_column(table: Table, field: str | None) -> tuple[int, str | None]:
    """The column, and the unit that its heading ends in."""
    units = "|".join(LENGTHS_M)
    columns = _named(table, field) if field else matching(table.headings, rf"({_HEIGHT})(in)?({units})?")
    if not field and len(columns) > 1:  # a table of GEDI shots has many
        columns = matching(table.headings, "rh0?98m?") or columns
    if not columns:
        raise _no_column(table, field, "heights, such as height_m", "canopy heights with --height-field")
    column = only(table, columns, "the height", "Choose one with --height-field")
    heading = normalise_heading(table.headings[column])
    unit = re.fullmatch(rf"({_HEIGHT})(in)?(?P<unit>{units})", heading.replace(" ", ""))
    unit = unit or re.fullmatch(rf".* (?P<unit>{units})", heading)
    return column, unit and unit["unit"]


def size_column(table: Table) -> tuple[int, float, bool] | None:
    """The column of plot sizes, its factor to metres or square metres, and whether it is an area."""
    sizes = (("radius|rayon", _METRES, 1.0), ("(?<=plot)diameter", _METRES, 0.5), ("area|size", _HECTARES, 1e4))
    for name, units, scale in sizes:
        start = rf"(plot)?({name})(in)?"
        columns = matching(table.headings, start + r"\w{0,8}")
        columns = [column for column in columns if any(re.match(r"\W*\d", row.text(column)) for row in table.rows)]
        factors = {
            column: factor
            for column in columns
            if (factor := _factor(units, re.sub(start, "", normalise_heading(table.headings[column]).replace(" ", ""))))
        }
        if factors:
            column = only(table, list(factors), "the plot size", "Remove all but one, or give --radius")
            return column, factors[column] * scale, units is _HECTARES
        if columns:
            raise LandgaugeError(
                f"{table.source}: the unit of {table.headings[columns[0]]!r} is not known. "
                "Head the column radius_m, area_m2 or area_ha, or give --radius."
            )
    return None


def _biomass_factor(table: Table, column: int, heading: str) -> float | None:
    start = f"{table.source}: {table.headings[column]!r}"
    if re.search(_CARBON, heading):
        raise LandgaugeError(
            f"{start} is carbon, not biomass. Give dry biomass (carbon divided by its fraction, usually 0.47) "
            "in a column headed agb_t_ha."
        )
    unit = re.search(_DENSITY, heading)
    if re.search(_OTHER_UNIT, re.sub(_DENSITY if unit else r"\b(per )?ha$", "", heading, count=1)):
        raise LandgaugeError(
            f"{start} is not in a known unit of biomass per area. Give t/ha, Mg/ha, kg/ha or kg/m2, "
            "dividing a plot's total by its area."
        )
    if not unit:
        return None
    if unit["area"].startswith("ac") and unit["mass"] in ("t", "ton", "tons"):
        raise LandgaugeError(f"{start} could be in short or metric tons. Convert it to t/ha or lb/acre.")
    return _factor(_TONNES, unit["mass"]) / _factor(_HECTARES, unit["area"])


def _named(table: Table, field: str) -> list[int]:
    columns = [column for column, heading in enumerate(table.headings) if heading == field]
    return columns or matching(table.headings, re.escape(normalise_heading(field).replace(" ", "")))


def _no_column(table: Table, field: str | None, example: str, remedy: str) -> LandgaugeError:
    listed = ", ".join(heading for heading in table.headings[:40] if heading) or "none"
    return LandgaugeError(
        f"{table.source} has no column {f'named {field!r}' if field else f'of {example}'} (it has {listed}). "
        f"Name the column of {remedy}."
    )


def _factor(units: dict[str, float], unit: str) -> float:
    return next((factor for pattern, factor in units.items() if re.fullmatch(pattern, unit)), 0.0)


def matching(headings: list[str], pattern: str) -> list[int]:
    return [
        column
        for column, each in enumerate(headings)
        if re.fullmatch(pattern, normalise_heading(each).replace(" ", ""))
    ]


def summary_rows(table: Table, label_columns: list[int], number_columns: list[int]) -> set[str]:
    """Return the places of the rows that summarise others.

    A row labelled SD, Max or the like is one only if its numbers are that statistic, either of all the plots or of
    the group of plots just above it.
    """
    summaries = set()
    doubtful = []
    plots: list[Row] = []
    group_start = group_end = 0
    for row in table.rows:
        labels = [row.text(column) for column in label_columns]
        short = next(filter(None, map(_SOMETIMES.fullmatch, labels)), None)
        is_summary = any(map(_ALWAYS.fullmatch, labels))
        if not (is_summary or short):
            plots.append(row)
            continue
        if len(plots) > group_end:
            group_start, group_end = group_end, len(plots)
        if is_summary:
            summaries.add(row.place)
        elif short:
            doubtful.append((row, short[1].lower(), (group_start, group_end)))
    if not doubtful:
        return summaries

    numbers = np.array([[_number(row, column) for column in number_columns] for row in plots])
    expected: dict[tuple[str, tuple[int, int]], list[list[float]]] = {}
    for row, label, group in doubtful:
        for start, end in {group, (0, len(plots))}:
            if end > start:
                key = (label, (start, end))
                if key not in expected:
                    expected[key] = [_statistic(label, values) for values in numbers[start:end].T]
                if _agrees(row, number_columns, expected[key]):
                    summaries.add(row.place)
    return summaries


def _statistic(label: str, values: np.ndarray) -> list[float]:
    """Return the values that a spreadsheet may give for this statistic."""
    values = values[~np.isnan(values)]
    compute = next(function for pattern, function in _STATISTICS.items() if re.fullmatch(pattern, label))
    return compute(values) if len(values) else []


def _agrees(row: Row, columns: list[int], expected: list[list[float]]) -> bool:
    """Say whether each number in the row is one of those expected, to the decimals with which it is written."""
    for column, candidates in zip(columns, expected, strict=True):
        stated = _number(row, column)
        decimals = re.search(r"[.,](\d+)$", row.text(column))
        tolerance = 0.51 * 10.0 ** -len(decimals[1] if decimals else "") + 1e-9 * abs(stated)
        if not math.isnan(stated) and not any(abs(stated - value) <= tolerance for value in candidates):
            return False
    return True


def _number(row: Row, column: int) -> float:
    return min(readings(row.cell(column)).values(), key=abs, default=math.nan)
