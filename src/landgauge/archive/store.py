"""Writing into an archive so that neither a crash nor a second process loses anything.

A scene's patches are staged, then moved into place, then its rows go into the journal, and only then is it noted
as done. Every step can be repeated, so a run that is killed anywhere is finished by the next.
"""

import datetime as dt
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from filelock import FileLock
from pydantic import BaseModel, TypeAdapter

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


@dataclass(frozen=True)
class Store:
    root: Path

    def require_usable(self) -> None:
        with explained(self.root):
            if self.root.exists() and not any((self.root / name).exists() for name in (FILE_NAME, ".ingest")):
                if (self.root / catalog.FILE_NAME).exists():
                    raise LandgaugeError(f"{self.root} is an archive that landgauge did not write. Give -o another.")
                if not self.root.is_dir():
                    raise LandgaugeError(f"{self.root} is a file. Give -o a folder.")

    def claim(self, description: ArchiveDescription) -> ArchiveDescription:
        """The archive's description: this one, if it is the first."""
        with self._locked("catalog"):
            if stated := read_description(self.root):
                return stated
            with atomic(self.root / FILE_NAME, locked=True) as scratch:
                scratch.write_text(description.model_dump_json(indent=1))
            return description

    @contextmanager
    def day(self, day: dt.date, epsg: int) -> Iterator["Day"]:
        """Only scenes of one day and zone can share a patch, so others need not wait."""
        opened = Day(self.root, f"{day:%Y%j}_{epsg}")
        with self._locked(opened.name):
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
        return sorted({path.name for path in folder.iterdir()} - {day.isoformat()})

    def update_catalog(self) -> None:
        if not (self.root / FILE_NAME).exists():
            return
        with self._locked("catalog"):
            journal = catalog.journal_files(self.root)
            if journal or not (self.root / catalog.FILE_NAME).exists():
                with atomic(self.root / catalog.FILE_NAME, locked=True) as scratch:
                    catalog.write_table(scratch, catalog.read_catalog(self.root, journal))
            for path in journal:  # oldest first, so that a crash never leaves an old row without its successor
                path.unlink()

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        with explained(self.root):
            (self.root / ".ingest/locks").mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / ".ingest/locks" / name):
                yield


@dataclass(frozen=True)
class Day:
    root: Path
    name: str

    @property
    def staging(self) -> Path:
        return self.root / ".ingest/staging" / self.name

    def entries(self) -> list[Entry]:
        return _ENTRIES.validate_json(self._ledger.read_bytes()) if self._ledger.exists() else []

    def staged(self, path: str) -> Path:
        return self.staging / Path(path).name

    def commit(self, entry: Entry, rows: pa.Table) -> None:
        for path in rows["path"].to_pylist():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            self.staged(path).replace(self.root / path)
        entries = self.entries()
        journal = self.root / catalog.JOURNAL / f"{self.name}_{len(entries):06}_{entry.identity}.parquet"
        with atomic(journal, locked=True) as scratch:
            catalog.write_table(scratch, rows)
        with atomic(self._ledger, locked=True) as scratch:
            scratch.write_bytes(_ENTRIES.dump_json([*entries, entry]))

    @property
    def _ledger(self) -> Path:
        return self.root / ".ingest/days" / f"{self.name}.json"
