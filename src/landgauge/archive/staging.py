"""A change to the scenes of one day: the patches that it makes and unmakes, written aside until it is committed.

A patch is made from the parts that the day's scenes have of its cell. Each part is kept, so that the patch can be made
again when a scene is added, corrected or removed and the others' files are gone. A part needs no file of its own where
the patch holds the same pixels, which is so for nearly all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import batched
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from rasterio.env import ensure_env

from landgauge.archive import catalog
from landgauge.archive.catalog import CatalogRow
from landgauge.archive.cells import Cell
from landgauge.archive.cutting import Cut, PatchCutter
from landgauge.archive.manifest import ArchiveManifest
from landgauge.archive.patches import Patch, sound_patch, write_patch
from landgauge.archive.store import Day, Entry
from landgauge.errors import LandgaugeError
from landgauge.raster.file import reading
from landgauge.raster.grid import Grid
from landgauge.raster.parallel import run_blocks, usable_cores

_BATCH_VALUES = 800_000_000  # a swath fills about a quarter of its cells, so some 400 MB are held at once
_MAX_BATCH_CELLS = 4096
_MAX_STAMPS = 4


class Contributor(NamedTuple):
    """A scene that is open for cutting, with the codes by which the archive knows it."""

    name: str
    identity: str
    stamp: str
    cutter: PatchCutter

    def patch(self, cut: Cut | None) -> Patch | None:
        """Make the patch of a cut, marked as this scene's. Return None if it has no valid pixel."""
        patch = cut() if cut else None
        if patch is None:
            return None
        return replace(patch, scenes=((self.name, self.identity),))


@dataclass
class _CellChange:
    """What one cell needs, and what becomes of it."""

    cell: Cell
    place: CatalogRow
    neighbours: list[Entry]
    """The scenes that stay and may have pixels here."""
    cut: Cut | None = None
    recut: dict[str, tuple[Contributor, Cut | None]] = field(default_factory=dict)
    """By identity, the neighbours whose pixels must come from their files."""
    row: CatalogRow | None = None
    """The catalog's new row, if the patch changes."""
    shown: set[str] = field(default_factory=set)
    """The identities of the scenes in the patch."""
    kept: set[str] = field(default_factory=set)
    """The identities of the scenes whose part has a file of its own."""
    lost: set[str] = field(default_factory=set)
    """The identities of the scenes whose pixels were needed and could not be had."""
    written: list[str] = field(default_factory=list)

    @property
    def path(self) -> str:
        return str(self.place["path"])


class Revision:
    """A change that takes the `outgoing` scenes out of a day and, if `stage` is given one, puts another in."""

    def __init__(
        self,
        day: Day,
        manifest: ArchiveManifest,
        outgoing: Sequence[Entry],
        reopen: Callable[[Entry], Contributor | None],
    ) -> None:
        self.rows: list[CatalogRow] = []
        self.notes: list[str] = []
        self._day = day
        self._manifest = manifest
        self._outgoing = outgoing
        self._vacated = {path for entry in outgoing for path in entry.patches | entry.parts}
        self._reopen = reopen
        self._reopened: dict[str, Contributor | None] = {}
        self._own: Contributor | None = None
        self._entry: Entry | None = None
        self._neighbours: list[Entry] = []
        self._changes: list[_CellChange] = []

    @property
    def fills_a_cell(self) -> bool:
        """Whether the new scene shows in any patch."""
        return any(self._entry and self._entry.identity in change.shown for change in self._changes)

    def stage(self, own: Contributor | None = None, entry: Entry | None = None, covering: Grid | None = None) -> None:
        """Write aside every file that changes. A new scene comes with its entry, and the cells to cut as one grid."""
        self._own = own
        self._entry = entry
        changed = [*self._outgoing, entry] if entry else self._outgoing
        gone = {each.identity for each in changed}
        self._neighbours = [
            other
            for other in self._day.entries
            if other.identity not in gone and any(other.overlaps(each.bounds) for each in changed)
        ]
        grid = self._manifest.cells
        cells = own.cutter.in_order(grid.within(covering, self._day.epsg)) if own and covering else []
        vacated = {catalog.cell_of(path) for path in self._vacated} - set(cells)
        cell_values = grid.size**2 * len(self._manifest.bands)
        step = min(max(_BATCH_VALUES // cell_values, 1), _MAX_BATCH_CELLS)
        with reading(own.cutter.cache_bytes(cells[0]) if own else 0):
            for batch in batched([*cells, *sorted(vacated)], step, strict=False):
                self._changes += self._stage_batch(batch)
        self.rows = [change.row for change in self._changes if change.row]

    def commit(self) -> None:
        """Put the staged files in place, together with the entries and the catalog's rows that they change."""
        old = [*self._outgoing]
        new = [self._updated(self._with_stamps(self._entry))] if self._entry else []
        for neighbour in self._neighbours:
            updated = self._updated(neighbour)
            if updated != neighbour:
                old.append(neighbour)
                new.append(updated)
            if lost := sum(neighbour.identity in change.lost for change in self._changes):
                self.notes.append(
                    f"Up to {lost:,} cell(s) of {self._day.date} are missing or have gaps. They need pixels of "
                    f"{_label(neighbour)} that the archive did not keep, and that scene has changed or gone. "
                    "Ingest it again to complete them, and delete a day's scenes only when all are ingested."
                )
        deleted = sorted(self._part_files(old) - self._part_files(new))
        deleted += [row["path"] for row in self.rows if not row["valid"]]
        written = [path for change in self._changes for path in change.written]
        rows = sorted(self.rows, key=itemgetter(*Cell._fields))  # as in the catalog, which then may need no sorting
        self._day.commit(old, new, written=written, deleted=deleted, rows=catalog.table_of(rows))

    def _stage_batch(self, cells: Sequence[Cell]) -> list[_CellChange]:
        changes = []
        for cell, place in zip(cells, catalog.places(cells, self._day.date, self._manifest.cells), strict=True):
            neighbours = [other for other in self._neighbours if self._may_hold(other, cell, place["path"])]
            changes.append(_CellChange(cell, place, neighbours))
        if self._own:
            needed = [0 if change.neighbours else 1 - self._manifest.max_nodata for change in changes]
            for change, cut in zip(changes, self._own.cutter.cuts(cells, needed), strict=True):
                change.cut = cut
        changes = [change for change in changes if change.cut or change.path in self._vacated]
        for neighbour in self._neighbours:
            self._cut_again(neighbour, changes)
        # The time for a small patch goes on Python, where threads only get in each other's way.
        if self._own is None or self._own.cutter.is_small:
            return list(filter(None, map(self._stage_cell, changes)))
        threads = self._own.cutter.threads or usable_cores() + 2  # the spare ones work while others flush patches
        return list(filter(None, run_blocks(ensure_env(self._stage_cell), changes, threads=threads)))

    def _may_hold(self, entry: Entry, cell: Cell, path: str) -> bool:
        if entry.is_complete and entry.layout == self._manifest.layout:
            return entry.lists(path)
        side = self._manifest.cells.side_m
        return entry.contains((cell.col + 0.5) * side, (cell.row - 0.5) * side)

    def _cut_again(self, entry: Entry, changes: Sequence[_CellChange]) -> None:
        """Arrange to read a neighbour's files for the cells in which its pixels are not kept."""
        lacking = [
            change
            for change in changes
            if any(other is entry for other in change.neighbours) and self._kept_part(entry, change.path) is None
        ]
        if not lacking:
            return
        if entry.identity not in self._reopened:
            self._reopened[entry.identity] = self._reopen(entry)
        if other := self._reopened[entry.identity]:
            cuts = other.cutter.cuts([change.cell for change in lacking], [0] * len(lacking))
            for change, cut in zip(lacking, cuts, strict=True):
                change.recut[entry.identity] = other, cut

    def _kept_part(self, entry: Entry, path: str) -> Patch | None:
        return self._day.part_of(entry, path) if entry.layout == self._manifest.layout else None

    def _stage_cell(self, change: _CellChange) -> _CellChange | None:
        """Make a cell's patch from its parts, and stage what differs. Return None if the cell is not touched."""
        own = self._own.patch(change.cut) if self._own else None
        change.cut = None  # it may hold a swath's pixels
        if own is None and change.path not in self._vacated:
            change.recut.clear()
            return None
        target = self._day.root / change.path
        has_file = target.exists()
        stored = sound_patch(target) if has_file else None
        parts = self._neighbours_parts(change)
        if own:
            parts.append(own)
        parts.sort(key=lambda part: part.scenes)  # by the scenes' names, not their arrival
        is_base = stored is not None and self._must_build_on(stored, parts, change)
        sources = [stored, *parts] if stored and is_base else parts
        patch = reduce(Patch.filled_from, sources) if sources else None
        if patch and patch.valid_fraction < 1 - self._manifest.max_nodata - 1e-9:
            patch = None

        if patch is None:
            if has_file or any(change.path in entry.patches for entry in (*self._outgoing, *change.neighbours)):
                change.row = catalog.row_of(change.place, None)
        else:
            change.shown = {identity for _, identity in patch.scenes}
            if not patch.equals(stored):
                self._write(change, change.path, patch)
                change.row = catalog.row_of(change.place, patch)
        is_full = patch is not None and patch.valid_fraction == 1
        for entry in change.neighbours:
            # A scene is not missed where the stored patch keeps it, or where it never showed and others fill the cell.
            if (is_base and entry.identity in change.shown) or (is_full and not entry.lists(change.path)):
                change.lost.discard(entry.identity)
                if change.path in entry.parts:
                    change.kept.add(entry.identity)  # as a file that is known to be damaged
        self._keep_parts(change, parts, None if is_base else patch)
        return change

    def _neighbours_parts(self, change: _CellChange) -> list[Patch]:
        parts = []
        for entry in change.neighbours:
            if entry.identity in change.recut:
                other, cut = change.recut.pop(entry.identity)
                part = other.patch(cut)
            else:
                part = self._kept_part(entry, change.path)
                if part is None:
                    change.lost.add(entry.identity)
            if part:
                parts.append(part)
        return parts

    def _must_build_on(self, stored: Patch, parts: Sequence[Patch], change: _CellChange) -> bool:
        """Tell whether a stored patch has the only copy of some scene's pixels, so that only its gaps may be filled."""
        outgoing = {entry.identity for entry in self._outgoing}
        at_hand = {part.scenes[0][1] for part in parts}
        absent = [(name, identity) for name, identity in stored.scenes if identity not in at_hand | outgoing]
        if not absent:
            return False
        outdated = {entry.identity for entry in self._outgoing if not self._is_unchanged(entry)}
        if not any(identity in outdated for _, identity in stored.scenes):
            return True
        sources = {entry.identity: entry.source for entry in change.neighbours}
        for name, identity in absent:
            if not (sources.get(identity) and Path(sources[identity]).exists()):
                raise LandgaugeError(
                    f"{self._day.root / change.path} mixes the old pixels of {_label(self._outgoing[0])} with those "
                    f"of {name}, whose file has gone. Put that file back, or take both scenes out with --remove."
                )
        return False

    def _is_unchanged(self, old: Entry) -> bool:
        """Tell whether there is no reason to think that the new scene's pixels differ from those of its old entry."""
        if self._own is None or self._entry is None:
            return False
        if old.is_adopted:
            return old.identity == self._own.identity or not old.shares_file_with(self._entry)
        return self._own.stamp in old.stamps

    def _keep_parts(self, change: _CellChange, parts: Sequence[Patch], patch: Patch | None) -> None:
        """Stage a file for each part that the patch does not hold whole."""
        if patch is None and not change.neighbours and self._entry and not self._entry.is_complete:
            return
        adopted = {entry.identity for entry in change.neighbours if entry.is_adopted}
        for part in parts:
            identity = part.scenes[0][1]
            is_whole_patch = patch is not None and part is parts[0] and part.valid_fraction == patch.valid_fraction
            if is_whole_patch and (len(parts) == 1 or identity not in adopted):
                continue
            change.kept.add(identity)
            path = self._day.part_path(identity, change.path)
            if not ((self._day.root / path).exists() and part.equals(sound_patch(self._day.root / path))):
                self._write(change, path, part)

    def _write(self, change: _CellChange, path: str, patch: Patch) -> None:
        write_patch(self._day.staged(path), patch, change.cell, self._day.date, self._manifest)
        change.written.append(path)

    def _with_stamps(self, entry: Entry) -> Entry:
        """Remember the earlier states of the files too if nothing changed, so that two copies do not take turns."""
        same = [old for old in self._outgoing if old.identity == entry.identity]
        if not same or self.rows or any(change.written for change in self._changes):
            return entry
        if self._updated(entry).parts != same[0].parts:
            return entry
        stamps = tuple(dict.fromkeys(entry.stamps + same[0].stamps))
        return entry.model_copy(update={"stamps": stamps[:_MAX_STAMPS]})

    def _updated(self, entry: Entry) -> Entry:
        changed = {change.path for change in self._changes}
        shown = {change.path for change in self._changes if entry.identity in change.shown}
        kept = {change.path for change in self._changes if entry.identity in change.kept}
        is_lacking = entry.is_lacking or any(entry.identity in change.lost for change in self._changes)
        return entry.model_copy(
            update={
                "patches": (entry.patches - changed) | shown,
                "parts": (entry.parts - changed) | kept,
                "is_lacking": is_lacking,
            }
        )

    def _part_files(self, entries: Sequence[Entry]) -> set[str]:
        return {self._day.part_path(entry.identity, path) for entry in entries for path in entry.parts}


def _label(entry: Entry) -> str:
    return entry.source or entry.name
