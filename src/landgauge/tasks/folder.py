"""Whether a task may be written to a folder."""

import re
from collections.abc import Iterable
from pathlib import Path

from landgauge.errors import LandgaugeError
from landgauge.tasks.description import DESCRIPTION_FILE, TABLE_SUFFIXES

_OWN_LABEL = re.compile(r"labels/\d{5}_-?\d+_-?\d+/[^/]+\.tif(\.aux\.xml)?")
_BROWSER_FILE = re.compile(r"\.DS_Store|\._.+|Thumbs\.db|desktop\.ini")  # left by looking at a folder


def check_folder(path: Path, *, overwrite: bool, inputs: Iterable[Path]) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not (path / DESCRIPTION_FILE).is_file():
        raise LandgaugeError(f"{path} exists and is not a task. Give -o the name of a new folder.")
    if any(source.resolve().is_relative_to(path.resolve()) for source in inputs):
        raise LandgaugeError(f"{path} holds one of the inputs. Give -o another name.")
    if not overwrite:
        raise LandgaugeError(f"{path} already exists. Pass --overwrite to replace it, or choose another name.")
    ours = (DESCRIPTION_FILE, "labels", "overview.png")
    others = [each.name for each in path.iterdir() if each.name not in ours and not _is_table(each)]
    inner = (each.relative_to(path).as_posix() for each in (path / "labels").rglob("*") if each.is_file())
    others += [name for name in inner if not _OWN_LABEL.fullmatch(name)]
    if others := [name for name in others if not _BROWSER_FILE.fullmatch(Path(name).name)]:
        raise LandgaugeError(f"{path} also holds {others[0]}, which --overwrite would delete. Move it out first.")


def _is_table(path: Path) -> bool:
    return path.name.endswith(tuple(f"_{suffix}.parquet" for suffix in TABLE_SUFFIXES.values()))
