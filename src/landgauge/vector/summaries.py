"""Which rows of a table of plots are totals, means and other statistics of the rest."""

import math
import re
from collections.abc import Callable

import numpy as np

from landgauge.vector.tables import Row, Table, readings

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
