"""The table of an archive's patches, ordered by cell and date, with its journal and its checksum.

Arrow imports pandas for every conversion from lists or NumPy, and for `to_numpy`. That import takes longer than
ingesting a small scene, so `table_of`, `take` and `column` convert by Arrow's JSON reader and by DLPack.
"""

import datetime as dt
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import json as arrow_json

from landgauge.archive.cells import Cell, CellGrid
from landgauge.archive.patches import Patch
from landgauge.errors import LandgaugeError
from landgauge.outputs import atomic
from landgauge.parsing import Period
from landgauge.vector.regions import regions_at

CatalogRow = dict[str, Any]

FILE_NAME = "metadata.parquet"
JOURNAL = ".ingest/journal"
"""Holds a small table for each change that is not yet in the catalog's file. A row with nothing valid is a removal."""
CHECKSUMS = ".ingest/catalog.crc32"
"""Holds the checksum of the catalog's file, and while that is being replaced, the next one's as well."""
_NO_FILE = "none"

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
        # Parquet calls the items "element". With another name, equal catalogs could differ in their bytes.
        "scenes": pa.list_(pa.field("element", pa.string())),
    }
)
EPOCH = dt.date(1970, 1, 1)
_EMPTY = pa.Table.from_batches([], SCHEMA)


def patch_path(region: str, cell: Cell, day: dt.date) -> str:
    """Return where a patch lies, from the archive's folder."""
    return f"{region}/{cell.name}/{cell.name}_{day:%Y%j}.TIF"


def cell_of(path: str) -> Cell:
    """Return the cell that a patch's path names."""
    return Cell.parse(path.split("/")[1])


def places(cells: Sequence[Cell], day: dt.date, grid: CellGrid, regions: Sequence[str] = ()) -> list[CatalogRow]:
    """Give the columns of each cell's row that do not depend on its pixels."""
    lons, lats = grid.centres(*np.array(cells).T)
    return [
        {"uid": cell.uid, "date": day, "path": patch_path(region, cell, day), "region": region}
        | {**cell._asdict(), "lon": lon, "lat": lat}
        for cell, region, lon, lat in zip(cells, regions or regions_at(lons, lats).tolist(), lons, lats, strict=True)
    ]


def row_of(place: CatalogRow, patch: Patch | None) -> CatalogRow:
    """Give the row of a patch, or with no patch the row that removes one."""
    if patch is None:
        return place | {"valid": 0, "scenes": []}
    return place | {"valid": patch.valid_fraction, "scenes": list(dict.fromkeys(name for name, _ in patch.scenes))}


def table_of(rows: Sequence[CatalogRow]) -> pa.Table:
    """Return rows as a table, as `Table.from_pylist` would but without importing pandas."""
    if not rows:
        return _EMPTY
    lines = [json.dumps(row | {"date": (row["date"] - EPOCH).days}, default=float) for row in rows]
    with_day_numbers = SCHEMA.set(SCHEMA.get_field_index("date"), pa.field("date", pa.int32()))
    options = arrow_json.ParseOptions(explicit_schema=with_day_numbers)
    table = arrow_json.read_json(pa.BufferReader("\n".join(lines).encode()), parse_options=options)
    dates = pa.chunked_array([chunk.view(pa.date32()) for chunk in table["date"].chunks])
    return table.set_column(SCHEMA.get_field_index("date"), SCHEMA.field("date"), dates)


def _in_schema(table: pa.Table) -> pa.Table:
    """Return a table with the catalog's columns. A cast loads Arrow's compute module, so it is made only if needed."""
    table = table.select(SCHEMA.names)
    return table.replace_schema_metadata(SCHEMA.metadata) if table.schema.equals(SCHEMA) else table.cast(SCHEMA)


def journal_files(root: Path) -> list[Path]:
    """List the changes that are not yet in the catalog's file, oldest first within each day."""
    return sorted((root / JOURNAL).glob("[0-9]*.parquet"))  # not the ._ files that macOS puts beside them


def read_catalog(root: Path, journal: Sequence[Path] | None = None) -> pa.Table:
    """Read the catalog with the changes of a run that was killed or is still going. Refuse one that is not current."""
    remedy = f"Rebuild the catalog with `landgauge ingest -o {root}`."
    waiting = []
    for path in journal_files(root) if journal is None else journal:
        try:
            waiting.append(read_table(path, remedy))
        except LandgaugeError:
            if path.exists():  # or else another process has just moved its rows into the file, read below
                raise
    content = _current_content(root, remedy, may_be_missing=bool(waiting))
    stored = [] if content is None else [read_table(root / FILE_NAME, remedy, content)]
    try:
        tables = [_in_schema(table) for table in [*stored, *waiting, _EMPTY]]
        table = ordered(pa.concat_tables(tables))
    except (KeyError, pa.ArrowException) as error:
        raise LandgaugeError(f"{root / FILE_NAME} lacks columns of a catalog. {remedy}") from error
    if not waiting:
        return table
    return take(table, np.flatnonzero(column(table, "valid") > 0))


def is_current(root: Path) -> bool:
    """Tell whether the catalog's file is the one that was written last."""
    return _checksum(_content(root / FILE_NAME)) in _checksums(root)


def begin_catalog(root: Path) -> None:
    """Record that a new archive has no catalog yet, so that a lost one can be told from that."""
    _write_checksums(root, [_NO_FILE])


def write_catalog(root: Path, table: pa.Table) -> None:
    """Replace the catalog's file. The caller holds its lock."""
    with atomic(root / FILE_NAME, locked=True) as scratch:
        write_table(scratch, table)
        checksum = _checksum(scratch.read_bytes())
        _write_checksums(root, [*_checksums(root), checksum])
    _write_checksums(root, [checksum])


def _current_content(root: Path, remedy: str, *, may_be_missing: bool) -> bytes | None:
    path = root / FILE_NAME
    while True:
        expected = _checksums(root)
        content = _content(path)
        if _checksum(content) in expected:
            return content
        if not expected and (content is not None or may_be_missing):  # from before checksums, or without `.ingest`
            return content
        if expected == _checksums(root):  # or else it has just been replaced
            fault = "is missing" if content is None else "is damaged, or is not the one that ingest wrote last"
            raise LandgaugeError(f"{path} {fault}. {remedy}")


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise LandgaugeError(f"Cannot read {path}: {error.strerror}. Check its permissions and its disk.") from error


def _checksum(content: bytes | None) -> str:
    return _NO_FILE if content is None else f"{imagecodecs.deflate_crc32(content):08x}"


def _checksums(root: Path) -> list[str]:
    return (_content(root / CHECKSUMS) or b"").decode(errors="replace").split()


def _write_checksums(root: Path, checksums: Sequence[str]) -> None:
    with atomic(root / CHECKSUMS, locked=True) as scratch:
        scratch.write_bytes(" ".join(checksums).encode())


def read_table(path: Path, remedy: str = "Restore it from a copy.", content: bytes | None = None) -> pa.Table:
    """Read a Parquet file, or its `content` if that is in hand, and check the checksums of its pages."""
    try:
        with path.open("rb") if content is None else pa.BufferReader(content) as file:
            # Arrow's threads can outlive a Python file, and then abort the process as it ends.
            return pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True).read(use_threads=False)
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or not a Parquet table"
        raise LandgaugeError(f"Cannot read {path}: {cause}. {remedy}") from error


def write_table(path: Path, table: pa.Table) -> None:
    """Write a catalog or a journal's table as Parquet, with a checksum for each page."""
    with path.open("wb") as file:
        pq.write_table(
            table.combine_chunks(), file, use_dictionary=["region"], write_statistics=False, write_page_checksum=True
        )


def ordered(table: pa.Table) -> pa.Table:
    """Sort a table by cell and date. Of several rows for one cell and day, the last is kept."""
    keys = np.stack([column(table, name) for name in (*Cell._fields, "date")])
    steps = np.sign(np.diff(keys))
    if (steps.T @ (8, 4, 2, 1) > 0).all():  # each key outweighs all that follow it
        return table
    order = np.lexsort(keys[::-1])
    is_last = np.append(np.diff(keys[:, order]).any(axis=0), True)
    return take(table, order[is_last])


def take(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """Return the rows at these positions, as `Table.take` would but without importing pandas."""
    if np.array_equal(rows, np.arange(len(table))):
        return table
    return table.take(pa.Array.from_dlpack(rows.astype(np.int64))) if len(rows) else table.slice(0, 0)


def location_starts(table: pa.Table) -> np.ndarray:
    """Return the first row of each location, and then the number of rows."""
    cells = np.stack([column(table, name) for name in Cell._fields])
    changes = np.diff(cells, prepend=0).any(axis=0)
    return np.append(np.flatnonzero(changes), len(table))


def in_period(table: pa.Table, period: Period | None) -> np.ndarray:
    """Tell whether each row lies within a period. All do if there is none."""
    first, last = period or (dt.date.min, dt.date.max)
    days = column(table, "date")
    return (days >= (first - EPOCH).days) & (days <= (last - EPOCH).days)


def column(table: pa.Table, name: str) -> np.ndarray:
    """Return a column of numbers, with dates as days since 1970, without importing pandas."""
    values = table[name].combine_chunks()
    return np.from_dlpack(values.view(pa.int32()) if name == "date" else values)
