"""What a task says about itself in `task.json`, and what its reader gives to `Task`."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, ValidationError

from landgauge.archive.archive import ArchiveContents
from landgauge.errors import LandgaugeError
from landgauge.options.per_command import Horizon, TaskKind

Colour = tuple[int, int, int]

IGNORE = 255
DESCRIPTION_FILE = "task.json"
TABLE_SUFFIXES: dict[Horizon, str] = {"static": "static", "short": "sh", "long": "lh", "change": "change"}
DEFAULT_FRAMES: dict[Horizon, int] = {"static": 1, "short": 4, "long": 4, "change": 2}
SPLITS = ("train", "val", "test", "ood_temp_test", "ood_space_test", "ood_all_test", "ood_test")


class _TaskRecord(BaseModel):
    """A part of `task.json`, which does not change once it is read."""

    model_config = ConfigDict(frozen=True)


class LabelClass(_TaskRecord):
    """One class that a model learns."""

    name: str
    code: int
    """What a class map shows for it."""
    colour: Colour
    members: tuple[int, ...]
    """Every code in the label rasters that counts as this class."""


class Separation(_TaskRecord):
    """What the splitter promises, and the audit holds it to."""

    method: str = "components"
    buffer_m: float = 0
    """The least distance between the cells of different splits."""
    cut: tuple[str, ...] = ()
    """Splits that were cut out of swaths, and so share scenes with the others."""
    margin: int = 0
    """Where cells of two splits touch, the pixels of label left out on the side that is trained on."""
    seed: int = 0


class TaskDefinition(_TaskRecord):
    """A task's kind, horizon, classes, cells and split, and how it was made."""

    format: Literal[1] = 1
    origin: Literal["landgauge", "chronoearth", "spectralearth"] = "landgauge"
    name: str
    kind: TaskKind
    horizon: Horizon
    frames: int
    classes: tuple[LabelClass, ...] = ()
    unit: str | None = None
    product: str | None = None
    dated: bool = False
    """Whether labels are of a day, rather than of a year or of all time."""
    event_epoch: int | None = None
    """Set where a label raster holds the year of a change, counted from this one."""
    size: int = 128
    resolution: float = 30
    archive: tuple[str, ...] = ()
    """Where to look for it: relative to the task, then where it was when the task was made."""
    separation: Separation | None = None
    """None for a task that was split elsewhere."""
    dropped: dict[str, int] = {}
    notes: tuple[str, ...] = ()

    @property
    def table_name(self) -> str:
        """The name of the Parquet file that lies beside `task.json`."""
        return f"{self.name}_{TABLE_SUFFIXES[self.horizon]}.parquet"


class TaskContents(NamedTuple):
    """What a reader finds in a task's folder. The fields with defaults are the ways in which published tasks differ."""

    folder: Path
    description: TaskDefinition
    table: pa.Table
    """One row for each frame of each sample."""
    stored_table: pa.Table
    """The same, with any rows that the file lists and no sample may use."""
    read_images: Callable[[Path], ArchiveContents] | None = None
    """Opens imagery that is not an archive on the cell grid."""
    has_image_paths: bool = True
    """Whether the table's paths are the archive's. If not, frames are found by their cell and date."""
    label_of_image_years: int = IGNORE
    """What a change counts as when it fell in the year of one of the two images."""


def read_definition(path: Path) -> TaskDefinition:
    """Read a `task.json`, and refuse one that is damaged or of a newer format."""
    try:
        return TaskDefinition.model_validate_json(path.read_bytes())
    except ValidationError as error:
        if error.errors()[0]["loc"] == ("format",):
            raise LandgaugeError(f"{path} is in a newer format than this version reads. Upgrade landgauge.") from error
        raise LandgaugeError(f"{path} is damaged ({error.errors()[0]['msg']}). Run `landgauge task` again.") from error


def in_order(splits: set[str]) -> tuple[str, ...]:
    """Sort the names of splits: the known ones from train onward, and then any others."""
    return (*(name for name in SPLITS if name in splits), *sorted(splits - set(SPLITS)))
