"""Writing into an archive so that neither a crash nor a second process loses anything.

A scene's patches are staged, then moved into place, then its rows go into the journal, and only then is it noted
as done. Every step can be repeated, so a run that is killed anywhere is finished by the next.
"""

import datetime as dt
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import BaseFileLock, FileLock, Timeout
from pydantic import BaseModel, TypeAdapter, ValidationError

from landgauge.archive import catalog
from landgauge.archive.description import FILE_NAME, ArchiveDescription, read_description
from landgauge.errors import LandgaugeError
from landgauge.outputs import atomic, explained


class Entry(BaseModel):
    """A scene that is in the archive, and where to find it if another of the same day shares its cells."""

    identity: str
    source: str
    bounds: tuple[float, float, float, float]


_ENTRIES = TypeAdapter(list[Entry])
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Store:
    root: Path
    _days: dict[str, Day] = field(default_factory=dict, compare=False, repr=False)

    def require_usable(self) -> None:
        with explained(self.root):
            if self.root.exists() and not any((self.root / name).exists() for name in (FILE_NAME, ".ingest")):
                if (self.root / catalog.FILE_NAME).exists():
                    raise LandgaugeError(f"{self.root} is an archive that landgauge did not write. Give -o another.")
                if not self.root.is_dir():
                    raise LandgaugeError(f"{self.root} is a file. Give -o a folder.")

    @contextmanager
    def run(self) -> Iterator[None]:
        """Brings the catalog up to date afterwards.

        Where no cell has been filled yet, another run may hold the other halves, so this one waits for it. If there
        is still no archive then, nothing is left behind.
        """
        with explained(self.root):
            made = [folder for folder in (self.root, *self.root.parents) if not folder.exists()]
        with self._locked("catalog"):
            lock = next(filter(None, (_taken(self._locks / f"run{number}") for number in count())))
        try:
            yield
        finally:
            lock.release()
            self._update_catalog()
        while not self._settled(made):
            time.sleep(_POLL_SECONDS)

    def claim(self, description: ArchiveDescription) -> ArchiveDescription:
        """The archive's description: this one, if it is the first."""
        with self._locked("catalog"):
            if stated := read_description(self.root):
                return stated
            with atomic(self.root / FILE_NAME, locked=True) as scratch:
                scratch.write_text(description.model_dump_json(indent=1), "utf-8")
            return description

    @contextmanager
    def day(self, day: dt.date, epsg: int) -> Iterator[Day]:
        """Only scenes of one day and zone can share a patch, so others need not wait."""
        new = Day(self.root, day, epsg)
        opened = self._days.setdefault(new.name, new)
        with self._locked(opened.name):
            opened.catch_up()
            opened.staging.mkdir(parents=True, exist_ok=True)
            try:
                yield opened
            finally:
                shutil.rmtree(opened.staging, ignore_errors=True)

    def has_finished(self, source: str) -> bool:
        return (self.root / ".ingest/sources" / source).exists()

    def note_finished(self, source: str) -> None:
        with explained(self.root):
            (self.root / ".ingest/sources").mkdir(parents=True, exist_ok=True)
            (self.root / ".ingest/sources" / source).touch()

    def note_day(self, scene: str, day: dt.date) -> list[str]:
        """Gives the other days under which this scene has been ingested."""
        folder = self.root / ".ingest/scenes" / scene
        folder.mkdir(parents=True, exist_ok=True)
        (folder / day.isoformat()).touch()
        return sorted({path.name for path in folder.glob("[0-9]*")} - {day.isoformat()})

    def _update_catalog(self) -> None:
        if not (self.root / FILE_NAME).exists():
            return
        with self._locked("catalog"):
            journal = catalog.journal_files(self.root)
            if journal or not (self.root / catalog.FILE_NAME).exists():
                with atomic(self.root / catalog.FILE_NAME, locked=True) as scratch:
                    catalog.write_table(scratch, catalog.read_catalog(self.root, journal))
            for path in journal:  # oldest first, so that a crash never leaves an old row without its successor
                path.unlink()

    def _settled(self, made: list[Path]) -> bool:
        """Whether there is an archive, or else every run has ended without one and its traces are removed."""
        with self._locked("catalog"):
            if any((self.root / name).exists() for name in (FILE_NAME, catalog.FILE_NAME)):
                return True
            for path in self._locks.glob("run*"):
                if not (lock := _taken(path)):
                    return False
                lock.release()
            for path in [*self._locks.parent.iterdir(), *self._locks.iterdir()]:
                if path not in (self._locks, self._locks / "catalog"):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
        with suppress(OSError):  # a run has just begun
            (self._locks / "catalog").unlink(missing_ok=True)
            for folder in (self._locks, self._locks.parent, *made):
                folder.rmdir()
        return True

    @property
    def _locks(self) -> Path:
        return self.root / ".ingest/locks"

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        with explained(self.root):
            self._locks.mkdir(parents=True, exist_ok=True)
            with FileLock(self._locks / name):
                yield


class Day:
    """The ledger of one day and zone. It only grows, so a run parses each entry once, however many tiles there are."""

    _opening: bytes
    _bounds: np.ndarray

    def __init__(self, root: Path, date: dt.date, epsg: int) -> None:
        self.root, self.date, self.name = root, date, f"{date:%Y%j}_{epsg}"
        self._forget()

    @property
    def staging(self) -> Path:
        return self.root / ".ingest/staging" / self.name

    def catch_up(self) -> None:
        text = self._ledger.read_bytes().rstrip() if self._ledger.exists() else b"[]"
        if not text.startswith(self._opening):
            self._forget()
        try:
            new = _ENTRIES.validate_json(b"[" + text[len(self._opening) :].removeprefix(b","))
        except ValidationError as error:
            raise LandgaugeError(
                f"{self._ledger} is damaged. Delete it, and ingest that day's scenes again."
            ) from error
        self._opening = text[:-1]
        self._entries += new
        self.identities.update(entry.identity for entry in new)
        self._bounds = np.vstack([self._bounds, np.reshape([entry.bounds for entry in new], (-1, 4))])

    def overlapping(self, bounds: tuple[float, float, float, float]) -> list[Entry]:
        overlaps = ((self._bounds[:, :2] < bounds[2:]) & (self._bounds[:, 2:] > bounds[:2])).all(axis=1)
        return [self._entries[at] for at in np.flatnonzero(overlaps)]

    def staged(self, path: str) -> Path:
        return self.staging / Path(path).name

    def commit(self, entry: Entry, rows: pa.Table) -> None:
        for path in rows["path"].to_pylist():
            (target := self.root / path).parent.mkdir(parents=True, exist_ok=True)
            self.staged(path).replace(target)
        if len(rows):
            journal = self.root / catalog.JOURNAL / f"{self.name}_{len(self._entries):06}_{entry.identity}.parquet"
            with atomic(journal, locked=True) as scratch:
                catalog.write_table(scratch, rows)
        with atomic(self._ledger, locked=True) as scratch:
            scratch.write_bytes(self._opening + b"," * bool(self._entries) + entry.model_dump_json().encode() + b"]")

    @property
    def _ledger(self) -> Path:
        return self.root / ".ingest/days" / f"{self.name}.json"

    def _forget(self) -> None:
        self._opening = b"["  # the text that has been parsed: all but the closing bracket
        self._entries: list[Entry] = []
        self.identities: set[str] = set()
        self._bounds = np.empty((0, 4))


def _taken(path: Path) -> BaseFileLock | None:
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock
