"""Finding and reading a task's table."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from landgauge.errors import LandgaugeError
from landgauge.tasks.description import DESCRIPTION_FILE, TaskDescription, read_description

_NEEDED = ("uid", "split", "sample", "date", "path", "label_date")


def read_task(path: Path) -> tuple[Path, TaskDescription, pa.Table]:
    """The task's folder, its description, and one row for each frame of each sample."""
    if not path.exists():
        raise LandgaugeError(f"{path} does not exist. Check the path.")
    folder = path if path.is_dir() else path.parent
    if not (folder / DESCRIPTION_FILE).is_file():
        raise LandgaugeError(f"{path} is not a task. Make one with `landgauge task`.")
    description = read_description(folder / DESCRIPTION_FILE)
    file = path if path.suffix == ".parquet" and path.is_file() else folder / description.table_name
    table = read_parquet(file)
    if missing := [name for name in _NEEDED if name not in table.column_names or table[name].null_count]:
        raise LandgaugeError(f"{file} lacks values of {', '.join(missing)}. Run `landgauge task` again.")
    return folder, description, table


def read_parquet(path: Path) -> pa.Table:
    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file).read()
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or not a Parquet table"
        raise LandgaugeError(f"Cannot read {path}: {cause}. Make or download the task again.") from error
    if not table.num_rows:
        raise LandgaugeError(f"{path} holds no samples. Make or download the task again.")
    return table
