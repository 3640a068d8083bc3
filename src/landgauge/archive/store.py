"""An archive's bookkeeping in `.ingest`, kept so that neither a crash nor a second process loses anything.

A `Store` is an archive opened for writing. It has a ledger for each `Day` and zone, with an `Entry` for each scene.
A day's patches, entries and catalog rows change together, under that day's lock. The change is written to a staging
folder and flushed. It is committed by writing its plan, a list of files to move and to delete, and whoever next holds
the lock carries out a plan that a killed run has left. The rows wait in a journal, which a run folds into the catalog
when it ends. `repair` brings the catalog and the ledgers into line with the patches on the disk.
"""

import ctypes
import datetime as dt
import hashlib
import os
import re
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely
from filelock import BaseFileLock, FileLock, Timeout
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, field_serializer

from landgauge.archive import catalog
from landgauge.archive.manifest import FILE_NAME, FORMAT_VERSION, ArchiveManifest, read_manifest
from landgauge.archive.patches import Patch, is_sound, scenes_in, sound_patch
from landgauge.errors import LandgaugeError
from landgauge.outputs import atomic, explained, flush_all
from landgauge.raster.parallel import run_blocks

type ZoneBounds = tuple[float, float, float, float]

_DAYS = ".ingest/days"
_STAGING = ".ingest/staging"
_PLAN = "plan.json"
_MAX_SINGLE_FLUSHES = 16
_MIN_SAME_FOOTPRINT = 0.9  # as intersection over union
_POLL_SECONDS = 0.05
_PATCH_PATH = re.compile(r"\w+/(32[67]\d\d_-?\d+_-?\d+)/\1_(\d{7})\.TIF")


@dataclass(frozen=True)
class Store:
    """An archive opened for writing, by any number of threads and processes."""

    root: Path
    durable: bool = True
    """Whether patches are flushed to the disk, which a scratch archive does not need."""
    _days: dict[str, Day] = field(default_factory=dict, compare=False, repr=False)

    def require_usable(self) -> None:
        """Refuse a root that is a file, or an archive that landgauge did not write."""
        with explained(self.root):
            if self.root.exists() and not any((self.root / name).exists() for name in (FILE_NAME, ".ingest")):
                if (self.root / catalog.FILE_NAME).exists():
                    raise LandgaugeError(f"{self.root} is an archive that landgauge did not write. Give -o another.")
                if not self.root.is_dir():
                    raise LandgaugeError(f"{self.root} is a file. Give -o a folder.")

    @contextmanager
    def run(self) -> Iterator[None]:
        """Mark a run as under way, and bring the catalog up to date afterwards.

        Where no cell has been filled yet, another run may hold the other halves, so this one waits for it. If there
        is still no archive then, nothing is left behind.
        """
        with explained(self.root):
            made = [folder for folder in (self.root, *self.root.parents) if not folder.exists()]
        with self.locked("catalog"):
            lock = self._run_lock()
        try:
            self._upgrade()
            for plan in sorted((self.root / _STAGING).glob(f"[0-9]*/{_PLAN}")):
                with self.day(plan.parent.name):  # opening a day finishes what a killed run committed
                    pass
            yield
        finally:
            lock.release()
            self._update_catalog()
        while not self._is_settled(made):
            time.sleep(_POLL_SECONDS)

    def claim(self, manifest: ArchiveManifest) -> ArchiveManifest:
        """Make this the archive's manifest if it has none yet, and return the one that it has."""
        with self.locked("catalog"):
            if existing := read_manifest(self.root):
                return existing
            catalog.begin_catalog(self.root)
            self._write_manifest(manifest)
            return manifest

    def _run_lock(self) -> BaseFileLock:
        """Take the first free one of the locks by which runs tell that another is under way."""
        number = 0
        while (lock := _try_lock(self._locks / f"run{number}")) is None:
            number += 1
        return lock

    def _upgrade(self) -> None:
        """Raise an older archive's version before anything is written that an older landgauge would misread."""
        with self.locked("catalog"):
            existing = read_manifest(self.root)
            if existing and existing.format_version < FORMAT_VERSION:
                self._write_manifest(existing.model_copy(update={"format_version": FORMAT_VERSION}))

    def _write_manifest(self, manifest: ArchiveManifest) -> None:
        with atomic(self.root / FILE_NAME, locked=True) as scratch:
            scratch.write_text(manifest.model_dump_json(indent=1), "utf-8")

    @contextmanager
    def day(self, name: str) -> Iterator[Day]:
        """Lock and open the ledger of a day. Only scenes of one day and zone share patches, so others need not wait."""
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
        """List the days that have a ledger."""
        return sorted(path.name for path in (self.root / _DAYS).glob("[0-9]*/"))

    def bundle_contents(self, signature: str) -> list[tuple[str, str]]:
        """Give the day and the stamp of each scene that a zip or tar held when it was ingested whole."""
        path = self.root / ".ingest/sources" / signature
        with explained(self.root):
            lines = path.read_bytes().decode(errors="replace").splitlines() if path.exists() else []
        contents = [(day, stamp) for day, _, stamp in (line.partition(" ") for line in lines)]
        is_whole = all(day.replace("_", "").isdigit() and (self.root / _DAYS / day).is_dir() for day, _ in contents)
        return contents if is_whole else []

    def note_bundle(self, signature: str, contents: Sequence[tuple[str, str]]) -> None:
        """Record the day and the stamp of each scene in a zip or tar, for `bundle_contents`."""
        with self.locked("bundles"), atomic(self.root / ".ingest/sources" / signature, locked=True) as scratch:
            scratch.write_bytes("\n".join(f"{day} {stamp}" for day, stamp in contents).encode())

    def note_day(self, file: str, day: str) -> None:
        """Record that a scene from this file has been ingested under this day, for `days_of`."""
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

    def _is_settled(self, made: list[Path]) -> bool:
        """Tell whether there is an archive, or else every run has ended without one and its traces are removed."""
        with self.locked("catalog"):
            if any((self.root / name).exists() for name in (FILE_NAME, catalog.FILE_NAME)):
                return True
            for path in self._locks.glob("run*"):
                lock = _try_lock(path)
                if lock is None:
                    return False
                lock.release()
            for path in [*self._locks.parent.iterdir(), *self._locks.iterdir()]:
                if path in (self._locks, self._locks / "catalog"):
                    continue
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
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
        """Hold the archive's lock of this name."""
        with explained(self.root):
            self._locks.mkdir(parents=True, exist_ok=True)
            with FileLock(self._locks / name):
                yield


def _try_lock(path: Path) -> BaseFileLock | None:
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock


class Entry(BaseModel):
    """The version of a scene that is in the archive, and where its pixels are."""

    model_config = ConfigDict(frozen=True)

    identity: str
    source: str
    """The path that the scene was opened from, or nothing if that is not known."""
    bounds: ZoneBounds
    name: str = ""
    file: str = ""
    """The real path of its first band."""
    file_version: tuple[int, int] | None = None
    """The size and modification time of that file, which stay the same when it is renamed."""
    footprint: ZoneBounds | None = None
    """The scene's own extent, to the nearest pixel of the archive. `bounds` are those of its cells."""
    product: str = ""
    """A code for a vendor's product that is the same wherever the product is."""
    stamps: tuple[str, ...] = ()
    """Codes for the states of its files that are known to give these pixels."""
    layout: str = ""
    """A code for the cells and bands that it was cut to. Scenes that fill no cell do not settle the archive's."""
    is_complete: bool = False
    """Whether `patches` and `parts` name every cell in which it has a pixel."""
    is_lacking: bool = False
    """Whether pixels of it were needed and could not be had, so that it must be cut again."""
    patches: frozenset[str] = frozenset()
    """The paths of the patches that it is in."""
    parts: frozenset[str] = frozenset()
    """The paths, whether or not there is a patch, for which its own pixels are kept in a separate file."""

    @field_serializer("patches", "parts")
    def _in_order(self, paths: frozenset[str]) -> list[str]:
        return sorted(paths)

    @property
    def is_adopted(self) -> bool:
        """Whether it was made from patches that were found, which keep no record of whose each pixel is."""
        return not self.file

    def lists(self, path: str) -> bool:
        """Tell whether the scene is known to have pixels in the patch of this path."""
        return path in self.patches or path in self.parts

    def overlaps(self, bounds: ZoneBounds) -> bool:
        """Tell whether the scene's cells reach into these bounds."""
        west, south, east, north = self.bounds
        return west < bounds[2] and south < bounds[3] and east > bounds[0] and north > bounds[1]

    def contains(self, x: float, y: float) -> bool:
        """Tell whether a point of the zone lies in one of the scene's cells."""
        return self.overlaps((x, y, x, y))

    def resembles(self, new: Entry) -> bool:
        """Tell whether this is a plain raster at another path with the name of a new one, and most of its area."""
        if self.is_adopted or self.product or new.product or self.file == new.file:
            return False
        has_same_name = self.name == new.name or Path(self.file).name == Path(new.file).name
        is_renamed = self.file_version == new.file_version and self.has_gone()
        one, other = self._extents_with(new)
        return (has_same_name or is_renamed) and one.intersection(other).area > min(one.area, other.area) / 2

    def has_footprint_of(self, new: Entry) -> bool:
        """Tell whether two scenes cover the same area, but for a small shift."""
        one, other = self._extents_with(new)
        return one.intersection(other).area >= _MIN_SAME_FOOTPRINT * one.union(other).area

    def has_gone(self) -> bool:
        """Tell whether the scene is no longer at the path that it was ingested from."""
        return not Path(self.source).exists() or version_on_disk(Path(self.file)) == (0, 0)

    def _extents_with(self, new: Entry) -> tuple[shapely.Polygon, shapely.Polygon]:
        if self.footprint and new.footprint:
            return shapely.box(*self.footprint), shapely.box(*new.footprint)
        return shapely.box(*self.bounds), shapely.box(*new.bounds)

    def shares_file_with(self, new: Entry) -> bool:
        """Tell whether a new scene comes from the same path as this one."""
        if self.is_adopted:
            return self.name in ("", new.name) and os.path.realpath(self.source) == os.path.realpath(new.source)
        return self.file == new.file

    def is_version_of(self, new: Entry) -> bool:
        """Tell whether this is the same scene as another of its day."""
        if self.identity == new.identity or self.shares_file_with(new):
            return True
        if not self.is_adopted:
            return bool(self.product) and self.product == new.product
        # Its path is unknown or has changed, which leaves its name and its ground.
        if self.name != new.name:
            return False
        if self.source:
            return self.bounds == new.bounds and not Path(self.source).exists()
        west, south, east, north = self.bounds
        return new.contains((west + east) / 2, (south + north) / 2)


class _CommitPlan(BaseModel):
    """The files that a committed change moves and deletes."""

    moves: list[str]
    """Paths in the archive, in order. Each is staged under its last name."""
    deletions: list[str]


class Day:
    """The ledger of one day and zone. Each entry is a file named by its checksum, so a run parses it only once."""

    def __init__(self, root: Path, name: str, *, durable: bool) -> None:
        self.root = root
        self.name = name
        self.date = dt.datetime.strptime(name[:7], "%Y%j").date()
        self.epsg = int(name[8:])
        self._durable = durable
        self._staging = root / _STAGING / name
        self._entries: dict[str, Entry] = {}

    @property
    def entries(self) -> list[Entry]:
        """The scenes of this day that are in the archive."""
        return list(self._entries.values())

    def begin(self) -> None:
        """Catch up with other processes, living or killed. The caller holds the day's lock."""
        if (self._staging / _PLAN).exists():
            try:
                plan = _CommitPlan.model_validate_json((self._staging / _PLAN).read_bytes())
            except ValidationError as error:
                raise LandgaugeError(
                    f"{self._staging / _PLAN} is damaged. Delete it, and ingest that day's scenes again."
                ) from error
            self._carry_out(plan)
        self.discard_staged()
        self._staging.mkdir(parents=True, exist_ok=True)
        folder = self.root / _DAYS / self.name
        names = sorted(os.listdir(folder)) if folder.exists() else []  # noqa: PTH208
        self._entries = {
            name: self._entries.get(name) or _read_entry(folder / name)
            for name in names
            if name.endswith(".json") and not name.startswith(".")
        }

    def discard_staged(self) -> None:
        """Delete what was staged and not committed."""
        if not (self._staging / _PLAN).exists():
            shutil.rmtree(self._staging, ignore_errors=True)

    def staged(self, path: str) -> Path:
        """Return where the file of this path in the archive is written until it is committed."""
        return self._staging / path.rpartition("/")[2]

    def part_path(self, identity: str, path: str) -> str:
        """Give the place in the archive for one scene's own pixels of a patch."""
        return f".ingest/parts/{self.name}/{identity}_{path.rpartition('/')[2]}"

    def part_of(self, entry: Entry, path: str) -> Patch | None:
        """Read one scene's own pixels of a patch, or give None if they are not kept."""
        if path in entry.parts:
            return sound_patch(self.root / self.part_path(entry.identity, path))
        patch = sound_patch(self.root / path) if path in entry.patches else None
        if patch is None:
            return None
        if patch.scenes[0][1] != entry.identity or (entry.is_adopted and len(patch.scenes) > 1):
            return None
        return replace(patch, scenes=patch.scenes[:1])

    def holds_intact(self, entry: Entry) -> bool:
        """Tell whether every patch and part of a scene is there and undamaged."""
        paths = [*entry.patches, *(self.part_path(entry.identity, path) for path in entry.parts)]
        return not entry.is_lacking and all(is_sound(self.root / path) for path in paths)

    def commit(
        self,
        old: Iterable[Entry],
        new: Iterable[Entry],
        *,
        written: Sequence[str] = (),
        deleted: Sequence[str] = (),
        rows: pa.Table | None = None,
    ) -> None:
        """Exchange entries, put the `written` files that are staged in place, and journal the catalog's `rows`."""
        folder = f"{_DAYS}/{self.name}"
        moves = list(written)
        if rows:
            # The journal's files are applied in the order of their names.
            counter = self.root / folder / "commits"
            number = int.from_bytes(counter.read_bytes()) + 1 if counter.exists() else 0
            journal = f"{catalog.JOURNAL}/{self.name}_{number:09}.parquet"
            catalog.write_table(self.staged(journal), rows)
            self.staged("commits").write_bytes(number.to_bytes(8))
            moves += [journal, f"{folder}/commits"]
        outgoing = {entry.identity for entry in old}
        deletions = [f"{folder}/{name}" for name, entry in self._entries.items() if entry.identity in outgoing]
        for entry in new:
            text = entry.model_dump_json()
            moves.append(f"{folder}/{digest(text)}.json")
            self.staged(moves[-1]).write_bytes(text.encode())
        plan = _CommitPlan(moves=moves, deletions=sorted({*deleted, *deletions} - set(moves)))
        draft = self._staging / "draft"
        draft.write_bytes(plan.model_dump_json().encode())
        self._flush([draft, *map(self.staged, moves)])
        draft.replace(self._staging / _PLAN)
        self._flush([self._staging])
        self._carry_out(plan)

    def _carry_out(self, plan: _CommitPlan) -> None:
        for path in plan.moves:
            _move(self.staged(path), self.root / path)
        self._flush({path.rpartition("/")[0] for path in plan.moves})
        for path in plan.deletions:
            (self.root / path).unlink(missing_ok=True)
            with suppress(OSError):  # a folder that holds anything else stays
                for folder in Path(path).parents[:-1]:
                    (self.root / folder).rmdir()
        (self._staging / _PLAN).unlink()

    def _flush(self, paths: Collection[Path | str]) -> None:
        if not self._durable:
            return
        # Flushing a small patch costs more than making it, so Linux is asked once for the whole file system.
        if sys.platform == "linux" and len(paths) > _MAX_SINGLE_FLUSHES:
            descriptor = os.open(self.root, os.O_RDONLY)
            try:
                if ctypes.CDLL(None).syncfs(descriptor) == 0:
                    return
            finally:
                os.close(descriptor)
        flush_all(self.root / path for path in paths)


def day_name(date: dt.date, epsg: int) -> str:
    """Return the name of the ledger of a day and zone."""
    return f"{date:%Y%j}_{epsg}"


def digest(*parts: object) -> str:
    """Return a short code for the text of these values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def file_version(path: Path) -> tuple[int, int]:
    """Return a file's size and modification time, or zeros if it cannot be found."""
    with suppress(OSError):
        return path.stat().st_size, path.stat().st_mtime_ns
    return 0, 0


def version_on_disk(path: Path) -> tuple[int, int]:
    """Give the version of a file, or of the zip or tar that holds it."""
    root = "/" if os.name == "posix" else ""
    path = Path(re.sub(r"^([/\\]vsi[a-z0-9]+[/\\])+", root, str(path)))
    for holder in (path, *path.parents):
        if holder.is_file():
            return file_version(holder)
    return 0, 0


def _read_entry(path: Path) -> Entry:
    text = path.read_bytes().decode(errors="replace")
    if digest(text) != path.stem:
        raise LandgaugeError(f"{path} is damaged. Delete it, and ingest that day's scenes again.")
    return Entry.model_validate_json(text)


def _move(staged: Path, target: Path) -> None:
    """Move a file unless that has been done. Another day's change may remove the folder while it is empty."""
    while True:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            staged.replace(target)
        except FileNotFoundError:
            if staged.exists():
                continue
        return


def repair(store: Store, *, always: bool = False) -> list[str]:
    """Rebuild a catalog that is lost, damaged or out of date, and adopt patches that no ledger knows. Give notes."""
    with store.locked("repair"):
        if (manifest := read_manifest(store.root)) is None:
            return []
        has_checksum = (store.root / catalog.CHECKSUMS).exists()
        is_ledger_lost = not has_checksum and not (store.root / _DAYS).exists()
        unreadable: set[str] = set()
        if always or not has_checksum or _ledger_lists(store.root):
            unreadable = _adopt(store, manifest)
        with store.locked("catalog"):
            if not always and catalog.is_current(store.root):
                return []
            notes = _rebuild_catalog(store.root, manifest, unreadable, trusts_rows=not always and not has_checksum)
        if is_ledger_lost:
            notes.append(
                f"{store.root / '.ingest'} was lost, and with it the cells that a scene filled only in part. "
                "Ingest the earlier scenes again before others of their days."
            )
        return notes


def _rebuild_catalog(root: Path, manifest: ArchiveManifest, unreadable: set[str], *, trusts_rows: bool) -> list[str]:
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
        (place,) = catalog.places([catalog.cell_of(path)], _date_of(path), manifest.cells, [region])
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


def _adopt(store: Store, manifest: ArchiveManifest) -> set[str]:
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
            unreadable |= _adopt_day(store, day, of_day, manifest)
    return unreadable


def _adopt_day(store: Store, day: Day, paths: Sequence[str], manifest: ArchiveManifest) -> set[str]:
    ledger_list = f"{_DAYS}/{day.name}.json"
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
                bounds=known.bounds if known else _bounds_of(patches[identity], manifest),
                name=names.get(identity, ""),
                layout=manifest.layout,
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
    return sorted((root / _DAYS).glob("[0-9]*.json"))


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


def _bounds_of(paths: Sequence[str], manifest: ArchiveManifest) -> ZoneBounds:
    cells = [catalog.cell_of(path) for path in paths]
    cols = [cell.col for cell in cells]
    rows = [cell.row for cell in cells]
    side = manifest.cells.side_m
    return min(cols) * side, (min(rows) - 1) * side, (max(cols) + 1) * side, max(rows) * side
