"""Finding and reading a task's table."""

from pathlib import Path

import pyarrow as pa

from landgauge.archive.catalog import read_table
from landgauge.errors import LandgaugeError
from landgauge.tasks.description import DESCRIPTION_FILE, TaskDescription, read_description
from landgauge.tasks.released import read_released
from landgauge.tasks.spectral_earth import find_masks, read_spectral_earth

_NEEDED = ("uid", "split", "sample", "date", "path", "label_date")


def read_task(path: Path) -> tuple[Path, TaskDescription, pa.Table]:
    """The task's folder, its description, and one row for each frame of each sample."""
    if not path.exists():
        raise LandgaugeError(f"{path} does not exist. Check the path.")
    folder = path if path.is_dir() else path.parent
    if not (folder / DESCRIPTION_FILE).is_file():
        return _read_others(path)
    description = read_description(folder / DESCRIPTION_FILE)
    file = path if path.suffix == ".parquet" and path.is_file() else folder / description.table_name
    table = _read_parquet(file)
    if missing := [name for name in _NEEDED if name not in table.column_names or table[name].null_count]:
        raise LandgaugeError(f"{file} lacks values of {', '.join(missing)}. Run `landgauge task` again.")
    try:  # pandas and Polars save these in types of their own
        kinds = {"uid": pa.string(), "split": pa.string(), "date": pa.date32(), "label_date": pa.date32()}
        table = table.cast(pa.schema({field.name: kinds.get(field.name, field.type) for field in table.schema}))
    except pa.ArrowException as error:
        raise LandgaugeError(f"{file} has a column of the wrong type ({error}). Run `landgauge task` again.") from error
    return folder, description, table


def _read_others(path: Path) -> tuple[Path, TaskDescription, pa.Table]:
    if masks := find_masks(path):
        return masks, *read_spectral_earth(masks)
    tables = sorted(path.glob("[!.]*.parquet")) if path.is_dir() else [path]
    if len(tables) > 1:
        raise LandgaugeError(f"{path} holds several tables. Name one, as in {tables[0]}.")
    if not tables or tables[0].suffix != ".parquet" or tables[0].name == "metadata.parquet":
        raise LandgaugeError(f"{path} is not a task. Give the folder that `landgauge task` wrote.")
    return tables[0].parent, *read_released(tables[0], _read_parquet(tables[0]))


def _read_parquet(path: Path) -> pa.Table:
    table = read_table(path, "Make or download the task again.")
    if not table.num_rows:
        raise LandgaugeError(f"{path} holds no samples. Make or download the task again.")
    return table
