"""The table of an archive's patches, ordered by cell and date."""

import datetime as dt
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import json as arrow_json

from landgauge.archive.cells import Cell
from landgauge.errors import LandgaugeError
from landgauge.parsing import Period

FILE_NAME = "metadata.parquet"
JOURNAL = ".ingest/journal"
"""Holds a small table for each scene whose rows are not yet in the catalog's file."""

SCHEMA = pa.schema(
    {
        "uid": pa.string(),
        "date": pa.date32(),
        "path": pa.string(),
        "region": pa.string(),
        "epsg": pa.int32(),
        "col": pa.int32(),
        "row": pa.int32(),
        "lon": pa.float64(),
        "lat": pa.float64(),
        "valid": pa.float32(),
        "scenes": pa.list_(pa.string()),
    }
)
EPOCH = dt.date(1970, 1, 1)


def patch_path(region: str, cell: Cell, day: dt.date) -> str:
    return f"{region}/{cell.name}/{cell.name}_{day:%Y%j}.TIF"


def of(rows: Sequence[dict[str, Any]]) -> pa.Table:
    """By way of Arrow's JSON reader, because building arrays from lists first imports pandas."""
    if not rows:
        return _EMPTY
    lines = "\n".join(json.dumps(row | {"date": (row["date"] - EPOCH).days}, default=float) for row in rows)
    counted = SCHEMA.set(1, pa.field("date", pa.int32()))
    options = arrow_json.ParseOptions(explicit_schema=counted)
    return arrow_json.read_json(pa.BufferReader(lines.encode()), parse_options=options).cast(SCHEMA)


def journal_files(root: Path) -> list[Path]:
    return sorted((root / JOURNAL).glob("[0-9]*.parquet"))  # not the ._ files that macOS puts beside them


def read_catalog(root: Path, journal: Sequence[Path] | None = None) -> pa.Table:
    """With the rows of a run that was killed or is still going."""
    waiting = []
    for path in journal_files(root) if journal is None else journal:
        try:
            waiting.append(read_table(path))
        except LandgaugeError:
            if path.exists():  # or else another process has just moved its rows into the file, read below
                raise
    stored = [read_table(root / FILE_NAME)] if (root / FILE_NAME).exists() else []
    try:
        return ordered(pa.concat_tables(t.select(SCHEMA.names).cast(SCHEMA) for t in [*stored, *waiting, _EMPTY]))
    except (KeyError, pa.ArrowException) as error:
        raise LandgaugeError(f"{root / FILE_NAME} lacks columns of a catalog. Restore it from a copy.") from error


def read_table(path: Path, remedy: str = "Restore it from a copy.") -> pa.Table:
    try:
        with path.open("rb") as file:
            # Arrow's threads can outlive a Python file, and then abort the process as it ends.
            return pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True).read(use_threads=False)
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or not a Parquet table"
        raise LandgaugeError(f"Cannot read {path}: {cause}. {remedy}") from error


def write_table(path: Path, table: pa.Table) -> None:
    with path.open("wb") as file:
        pq.write_table(
            table.combine_chunks(), file, use_dictionary=["region"], write_statistics=False, write_page_checksum=True
        )


def ordered(table: pa.Table) -> pa.Table:
    """Of rows for one cell and day, the last is kept."""
    keys = np.stack([column(table, name) for name in (*Cell._fields, "date")])
    steps = np.diff(keys)
    if (np.sign(steps).T @ (8, 4, 2, 1) > 0).all():
        return table
    order = np.lexsort(keys[::-1])
    kept = order[np.append(np.diff(keys[:, order]).any(axis=0), True)]
    return table.take(pa.Array.from_buffers(pa.int64(), len(kept), [None, pa.py_buffer(kept.astype(np.int64))]))


def location_starts(table: pa.Table) -> np.ndarray:
    """The first row of each location, and then the number of rows."""
    changes = np.diff(np.stack([column(table, name) for name in Cell._fields]), prepend=0).any(axis=0)
    return np.append(np.flatnonzero(changes), len(table))


def in_period(table: pa.Table, period: Period | None) -> np.ndarray:
    """Whether each row is; all are if there is no period."""
    first, last = ((day - EPOCH).days for day in period or (dt.date.min, dt.date.max))
    return (column(table, "date") >= first) & (column(table, "date") <= last)


def column(table: pa.Table, name: str) -> np.ndarray:
    """Numbers without a null; dates as days since 1970. Arrow's own conversion would first import pandas."""
    values = table[name].combine_chunks()
    return np.from_dlpack(values.view(pa.int32()) if name == "date" else values)


_EMPTY = pa.Table.from_batches([], SCHEMA)
