"""Bringing the catalog and the ledgers into line with the patches that are on the disk."""

import datetime as dt
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from landgauge.archive import catalog
from landgauge.archive.description import ArchiveDescription, read_description
from landgauge.archive.ledger import DAYS, Bounds, Entry, day_name
from landgauge.archive.patches import scenes_in, sound_patch
from landgauge.archive.store import Store
from landgauge.errors import LandgaugeError
from landgauge.raster.loop import run_blocks

_PATCH_PATH = re.compile(r"\w+/(32[67]\d\d_-?\d+_-?\d+)/\1_(\d{7})\.TIF")


def repair(store: Store, *, always: bool = False) -> list[str]:
    """Rebuild a catalog that is lost, damaged or out of date, and adopt patches that no ledger knows. Give notes."""
    with store.locked("repair"):
        if (description := read_description(store.root)) is None:
            return []
        has_checksum = (store.root / catalog.CHECKSUMS).exists()
        if always or not has_checksum or _ledger_lists(store.root):
            _adopt(store, description)
        with store.locked("catalog"):
            if not always and catalog.is_current(store.root):
                return []
            return _rebuild_catalog(store.root, description, trusts_rows=not always and not has_checksum)


def _rebuild_catalog(root: Path, description: ArchiveDescription, *, trusts_rows: bool) -> list[str]:
    """Read each patch for its row. An archive from before checksums keeps its rows, and only gains those it lacks."""
    journal = catalog.journal_files(root)  # what it says is on the disk already
    known = catalog.of([])
    if trusts_rows:
        with suppress(LandgaugeError):
            known = catalog.read_catalog(root, journal)
    paths = _patch_paths(root)
    listed = set(known["path"].to_pylist()) if paths else set()
    unlisted = [path for path in paths if path not in listed]

    def row_of(path: str) -> catalog.Row:
        (place,) = catalog.places([catalog.cell_of(path)], _date_of(path), description.cells, path.split("/")[:1])
        return catalog.row_of(place, sound_patch(root / path))

    rows = list(run_blocks(row_of, unlisted))
    table = catalog.ordered(pa.concat_tables([known, catalog.of([row for row in rows if row["valid"]])]))
    catalog.write_catalog(root, table)
    for path in journal:
        path.unlink()
    notes = [f"Rebuilt the catalog, which lists {len(table):,} patches."] if unlisted or not trusts_rows else []
    if damaged := [row["path"] for row in rows if not row["valid"]]:
        notes.append(
            f"{len(damaged):,} patches are damaged, such as {root / damaged[0]}. The catalog lists each again once "
            "its scene is ingested again."
        )
    return notes


def _adopt(store: Store, description: ArchiveDescription) -> None:
    """Give an entry to each scene that only its patches name, or a ledger in the form of a single list."""
    paths: dict[str, list[str]] = {path.stem: [] for path in _ledger_lists(store.root)}
    known_paths = set(_patch_paths(store.root))
    if paths:  # the catalog also names the patches that have been lost
        with suppress(LandgaugeError):
            known_paths.update(filter(_PATCH_PATH.fullmatch, catalog.read_catalog(store.root)["path"].to_pylist()))
    for path in sorted(known_paths):
        paths.setdefault(day_name(_date_of(path), catalog.cell_of(path).epsg), []).append(path)
    for name, of_day in paths.items():
        with store.day(name) as day:
            ledger_list = f"{DAYS}/{name}.json"
            listed = {entry.identity: entry for entry in _read_ledger_list(store.root / ledger_list)}
            names: dict[str, str] = {}
            patches: dict[str, list[str]] = defaultdict(list)
            is_lacking = False
            for path in of_day:
                try:
                    scenes = scenes_in(store.root / path)
                except LandgaugeError:
                    is_lacking = True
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
                        is_lacking=is_lacking or known is None,
                    )
                )
                if known:
                    store.note_day(known.source, name)
            if entries or (store.root / ledger_list).exists():
                day.commit([], entries, deleted=[ledger_list])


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


def _bounds_of(paths: Sequence[str], description: ArchiveDescription) -> Bounds:
    cells = [catalog.cell_of(path) for path in paths]
    cols = [cell.col for cell in cells]
    rows = [cell.row for cell in cells]
    side = description.cells.side_m
    return min(cols) * side, (min(rows) - 1) * side, (max(cols) + 1) * side, max(rows) * side
