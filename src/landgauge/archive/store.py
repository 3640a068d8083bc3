"""Writing into an archive so that neither a crash nor a second process loses anything.

A day's patches, ledger and rows change together, under that day's lock. The rows wait in a journal, which a run folds
into the catalog when it ends.
"""

import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from landgauge.archive import catalog
from landgauge.archive.description import FILE_NAME, FORMAT_VERSION, ArchiveDescription, read_description
from landgauge.archive.identity import digest
from landgauge.archive.ledger import DAYS, PLAN, STAGING, Day
from landgauge.errors import LandgaugeError
from landgauge.outputs import atomic, explained

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Store:
    root: Path
    durable: bool = True
    """Whether patches are flushed to the disk, which a scratch archive does not need."""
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
        with self.locked("catalog"):
            lock = next(filter(None, (_taken(self._locks / f"run{number}") for number in count())))
        try:
            self._upgrade()
            for plan in sorted((self.root / STAGING).glob(f"[0-9]*/{PLAN}")):
                with self.day(plan.parent.name):  # opening a day finishes what a killed run committed
                    pass
            yield
        finally:
            lock.release()
            self._update_catalog()
        while not self._settled(made):
            time.sleep(_POLL_SECONDS)

    def claim(self, description: ArchiveDescription) -> ArchiveDescription:
        """The archive's description: this one, if it is the first."""
        with self.locked("catalog"):
            if stated := read_description(self.root):
                return stated
            catalog.begin_catalog(self.root)
            self._write_description(description)
            return description

    def _upgrade(self) -> None:
        """Raise an older archive's version before anything is written that an older landgauge would misread."""
        with self.locked("catalog"):
            if (stated := read_description(self.root)) and stated.format_version < FORMAT_VERSION:
                self._write_description(stated.model_copy(update={"format_version": FORMAT_VERSION}))

    def _write_description(self, description: ArchiveDescription) -> None:
        with atomic(self.root / FILE_NAME, locked=True) as scratch:
            scratch.write_text(description.model_dump_json(indent=1), "utf-8")

    @contextmanager
    def day(self, name: str) -> Iterator[Day]:
        """Only scenes of one day and zone can share a patch, so others need not wait."""
        if name not in self._days:
            self._days.clear()  # the ledgers of a whole mission would not fit in memory
        opened = self._days.get(name) or Day(self.root, name, durable=self.durable)
        self._days[name] = opened
        with self.locked(name):
            try:
                opened.begin()
                yield opened
            finally:
                opened.discard_staged()

    def day_names(self) -> list[str]:
        return sorted(path.name for path in (self.root / DAYS).glob("[0-9]*/"))

    def bundle_contents(self, signature: str) -> list[tuple[str, str]]:
        """Give the day and the stamp of each scene that a zip or tar held when it was ingested whole."""
        path = self.root / ".ingest/sources" / signature
        with explained(self.root):
            lines = path.read_bytes().decode(errors="replace").splitlines() if path.exists() else []
        contents = [line.partition(" ")[::2] for line in lines]
        is_whole = all(day.replace("_", "").isdigit() and (self.root / DAYS / day).is_dir() for day, _ in contents)
        return contents if is_whole else []

    def note_bundle(self, signature: str, contents: Sequence[tuple[str, str]]) -> None:
        with self.locked("bundles"), atomic(self.root / ".ingest/sources" / signature, locked=True) as scratch:
            scratch.write_bytes("\n".join(f"{day} {stamp}" for day, stamp in contents).encode())

    def note_day(self, file: str, day: str) -> None:
        folder = self._days_folder(file)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / day).touch()

    def days_of(self, files: Iterable[str]) -> set[str]:
        """Give the days under which a scene from any of these files has ever been ingested."""
        return {path.name for file in files for path in self._days_folder(file).glob("[0-9]*")}

    def _days_folder(self, file: str) -> Path:
        return self.root / ".ingest/files" / digest(os.path.realpath(file))

    def _update_catalog(self) -> None:
        if not (self.root / FILE_NAME).exists():
            return
        with self.locked("catalog"):
            if journal := catalog.journal_files(self.root):
                catalog.write_catalog(self.root, catalog.read_catalog(self.root, journal))
            for path in journal:  # oldest first, so that a crash never leaves an old row without its successor
                path.unlink()

    def _settled(self, made: list[Path]) -> bool:
        """Whether there is an archive, or else every run has ended without one and its traces are removed."""
        with self.locked("catalog"):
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
    def locked(self, name: str) -> Iterator[None]:
        with explained(self.root):
            self._locks.mkdir(parents=True, exist_ok=True)
            with FileLock(self._locks / name):
                yield


def _taken(path: Path) -> BaseFileLock | None:
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock
