"""MERGED: rewrite this docstring.

Writing into an archive so that neither a crash nor a second process loses anything.

A day's patches, ledger and rows change together, under that day's lock. The rows wait in a journal, which a run folds
into the catalog when it ends.

Bringing the catalog and the ledgers into line with the patches that are on the disk.
"""

import datetime as dt
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import BaseFileLock, FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from landgauge.archive import catalog
from landgauge.archive.ledger import DAYS, PLAN, STAGING, Bounds, Day, Entry, day_name, digest
from landgauge.archive.manifest import FILE_NAME, FORMAT_VERSION, ArchiveManifest, read_manifest
from landgauge.archive.patches import scenes_in, sound_patch
from landgauge.errors import LandgaugeError
from landgauge.outputs import atomic, explained
from landgauge.raster.parallel import run_blocks

_POLL_SECONDS = 0.05
_PATCH_PATH = re.compile(r"\w+/(32[67]\d\d_-?\d+_-?\d+)/\1_(\d{7})\.TIF")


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

    def claim(self, description: ArchiveManifest) -> ArchiveManifest:
        """The archive's description: this one, if it is the first."""
        with self.locked("catalog"):
            if stated := read_manifest(self.root):
                return stated
            catalog.begin_catalog(self.root)
            self._write_description(description)
            return description

    def _upgrade(self) -> None:
        """Raise an older archive's version before anything is written that an older landgauge would misread."""
        with self.locked("catalog"):
            if (stated := read_manifest(self.root)) and stated.format_version < FORMAT_VERSION:
                self._write_description(stated.model_copy(update={"format_version": FORMAT_VERSION}))

    def _write_description(self, description: ArchiveManifest) -> None:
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


def repair(store: Store, *, always: bool = False) -> list[str]:
    """Rebuild a catalog that is lost, damaged or out of date, and adopt patches that no ledger knows. Give notes."""
    with store.locked("repair"):
        if (description := read_manifest(store.root)) is None:
            return []
        has_checksum = (store.root / catalog.CHECKSUMS).exists()
        is_ledger_lost = not has_checksum and not (store.root / DAYS).exists()
        unreadable: set[str] = set()
        if always or not has_checksum or _ledger_lists(store.root):
            unreadable = _adopt(store, description)
        with store.locked("catalog"):
            if not always and catalog.is_current(store.root):
                return []
            notes = _rebuild_catalog(store.root, description, unreadable, trusts_rows=not always and not has_checksum)
        if is_ledger_lost:
            notes.append(
                f"{store.root / '.ingest'} was lost, and with it the cells that a scene filled only in part. "
                "Ingest the earlier scenes again before others of their days."
            )
        return notes


def _rebuild_catalog(root: Path, description: ArchiveManifest, unreadable: set[str], *, trusts_rows: bool) -> list[str]:
    """Read each patch for its row. A catalog that has no checksum keeps the rows of the patches that still open."""
    journal = catalog.journal_files(root)  # what it says is on the disk already
    known = catalog.table_of([])
    if trusts_rows:
        with suppress(LandgaugeError):
            known = catalog.read_catalog(root, journal)
    paths = set(_patch_paths(root))
    listed = known["path"].to_pylist()
    lost = sorted(set(listed) - paths)
    trusted = paths.intersection(listed) - unreadable
    known = catalog.take(known, np.flatnonzero([path in trusted for path in listed]))
    unlisted = sorted(paths - trusted)

    def row_of(path: str) -> catalog.CatalogRow:
        region = path.partition("/")[0]
        (place,) = catalog.places([catalog.cell_of(path)], _date_of(path), description.cells, [region])
        return catalog.row_of(place, sound_patch(root / path))

    rows = list(run_blocks(row_of, unlisted))
    found = catalog.table_of([row for row in rows if row["valid"]])
    table = catalog.ordered(pa.concat_tables([known, found]))
    catalog.write_catalog(root, table)
    for path in journal:
        path.unlink()
    notes = []
    if unlisted or lost or not trusts_rows:
        notes.append(f"Rebuilt the catalog, which lists {len(table):,} patches.")
    if faulty := lost + [row["path"] for row in rows if not row["valid"]]:
        notes.append(
            f"{len(faulty):,} patches are lost or damaged, such as {root / faulty[0]}. The catalog lists each again "
            "once its scene is ingested again."
        )
    return notes


def _adopt(store: Store, description: ArchiveManifest) -> set[str]:
    """Give an entry to each scene that only its patches or a format-1 ledger name. Return the unreadable patches."""
    paths_of_day: dict[str, list[str]] = {path.stem: [] for path in _ledger_lists(store.root)}
    paths = set(_patch_paths(store.root))
    with suppress(LandgaugeError):  # the catalog also names the patches that have been lost
        paths.update(filter(_PATCH_PATH.fullmatch, catalog.read_catalog(store.root)["path"].to_pylist()))
    for path in sorted(paths):
        name = day_name(_date_of(path), catalog.cell_of(path).epsg)
        paths_of_day.setdefault(name, []).append(path)
    unreadable: set[str] = set()
    for name, of_day in paths_of_day.items():
        with store.day(name) as day:
            unreadable |= _adopt_day(store, day, of_day, description)
    return unreadable


def _adopt_day(store: Store, day: Day, paths: Sequence[str], description: ArchiveManifest) -> set[str]:
    ledger_list = f"{DAYS}/{day.name}.json"
    listed = {entry.identity: entry for entry in _read_ledger_list(store.root / ledger_list)}
    names: dict[str, str] = {}
    patches: dict[str, list[str]] = defaultdict(list)
    unreadable = set()
    for path in paths:
        try:
            scenes = scenes_in(store.root / path)
        except LandgaugeError:
            unreadable.add(path)
            continue
        for scene, identity in scenes:
            names[identity] = scene
            patches[identity].append(path)
    entries = []
    for identity in sorted({*listed, *names} - {entry.identity for entry in day.entries}):
        known = listed.get(identity)
        entries.append(
            Entry(
                identity=identity,
                source=known.source if known else "",
                bounds=known.bounds if known else _bounds_of(patches[identity], description),
                name=names.get(identity, ""),
                layout=description.layout,
                patches=frozenset(patches[identity]),
                # Without its ledger, nothing says which of a scene's patches have been lost.
                is_lacking=bool(unreadable) or known is None,
            )
        )
        if known:
            store.note_day(known.source, day.name)
    if entries or (store.root / ledger_list).exists():
        day.commit([], entries, deleted=[ledger_list])
    return unreadable


def _ledger_lists(root: Path) -> list[Path]:
    return sorted((root / DAYS).glob("[0-9]*.json"))


def _read_ledger_list(path: Path) -> list[Entry]:
    """Read a ledger in the form of a single list. The patches say most of what a damaged one did."""
    with suppress(FileNotFoundError, ValidationError):
        return TypeAdapter(list[Entry]).validate_json(path.read_bytes())
    return []


def _patch_paths(root: Path) -> list[str]:
    paths = (path.relative_to(root).as_posix() for path in root.glob("[!.]*/32*/32*.TIF"))
    return sorted(filter(_PATCH_PATH.fullmatch, paths))


def _date_of(path: str) -> dt.date:
    return dt.datetime.strptime(Path(path).stem[-7:], "%Y%j").date()


def _bounds_of(paths: Sequence[str], description: ArchiveManifest) -> Bounds:
    cells = [catalog.cell_of(path) for path in paths]
    cols = [cell.col for cell in cells]
    rows = [cell.row for cell in cells]
    side = description.cells.side_m
    return min(cols) * side, (min(rows) - 1) * side, (max(cols) + 1) * side, max(rows) * side
