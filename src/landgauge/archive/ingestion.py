"""One scene into an archive, merged with any other that saw the same cells on the same day."""

import datetime as dt
import errno
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio.env
import shapely

from landgauge.archive import catalog
from landgauge.archive.cells import Cell, CellGrid, zone_of
from landgauge.archive.cutting import Cut, Cutter, archived_bands
from landgauge.archive.description import ArchiveBand, ArchiveDescription, read_description
from landgauge.archive.identity import digest, file_version, origin, scene_name
from landgauge.archive.patches import Patch, read_patch, write_patch
from landgauge.archive.store import Day, Entry, Store
from landgauge.errors import LandgaugeError
from landgauge.parsing import Period
from landgauge.raster.file import reading, require_georeferencing
from landgauge.raster.grid import Grid
from landgauge.raster.loop import run_blocks
from landgauge.sensors.composite import solar_day
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.sampling import require_stated_scaling
from landgauge.sensors.scene import Scene
from landgauge.vector.regions import regions_at

MOST_CELLS = 1_000_000
_BATCH_VALUES = 800_000_000  # a swath fills about a quarter of its cells, so some 400 MB are held at once
_MOST_BATCH_CELLS = 4096
_LEAST_THREADED_VALUES = 40_000
_FATAL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@dataclass
class Outcome:
    ingested: int = 0
    skipped: int = 0
    """Already in the archive."""
    patches: int = 0
    merged: int = 0
    empty: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, other: "Outcome") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)
        self.notes = list(dict.fromkeys(self.notes))


class _Contributor(NamedTuple):
    name: str
    identity: str
    cutter: Cutter


@dataclass(frozen=True)
class Ingestion:
    store: Store
    cells: CellGrid
    max_nodata: float
    overrides: Overrides
    period: Period | None = None
    threads: int | None = None
    required: ArchiveDescription | None = None
    """The bands and unit that scenes must have, if not the first scene's."""
    ground: Grid | None = None
    """Cut only the cells around this grid, and all in its zone."""

    def __call__(self, source: Path | Scene) -> Outcome:
        """A scene, or all those in a zip or tar. A bad one is reported, but a full disk ends the run."""
        try:
            with reading():
                return self._packed(source) if isinstance(source, Path) else self._scene(self.overrides.apply(source))
        except LandgaugeError as error:
            if getattr(error.__cause__, "errno", None) in _FATAL:
                raise
            return Outcome(failures=[str(error)])

    def _packed(self, path: Path) -> Outcome:
        signature = digest(path.name, file_version(path), self.overrides, self._cutting)
        if self.store.has_finished(signature):
            return Outcome(skipped=1)
        outcome = Outcome()
        scenes = open_scenes(path, self.overrides)
        for scene in scenes:
            outcome.add(self._scene(scene))
        if outcome.ingested + outcome.skipped == len(scenes):
            self.store.note_finished(signature)
        return outcome

    def _scene(self, scene: Scene) -> Outcome:
        require_georeferencing(scene.grid, scene)
        if (day := scene.named_day or solar_day(scene)) is None:
            raise LandgaugeError(f"{scene} has no date. Put it in the file's name as YYYY-MM-DD, or pass --date.")
        if self.period and not self.period[0] <= day <= self.period[1]:
            return Outcome()
        description = read_description(self.store.root) or self.required or self._describe(scene)
        own = self._contributor(scene, description)
        epsg = zone_of(self.ground or scene.grid)
        covering = self.cells.covering(scene.grid, epsg, scene)
        if self.ground and (wanted := covering.window_of(self.ground)):
            if not (near := wanted.snapped(self.cells.size).padded(self.cells.size).intersection(covering.window)):
                return Outcome()
            covering = covering[near]
        if covering.window.area > MOST_CELLS * self.cells.size**2:
            raise LandgaugeError(f"{scene} would make over {MOST_CELLS:,} cells. Raise --size or --resolution.")
        with self.store.day(day, epsg) as ledger:
            entries = ledger.entries()
            if own.identity in {entry.identity for entry in entries}:
                return Outcome(skipped=1)
            require_stated_scaling(scene, [band.name for band in own.cutter.bands], self.overrides)
            others = list(self._siblings(entries, covering, description))
            cells = list(self.cells.cells(covering, epsg))
            step = min(max(_BATCH_VALUES // (self.cells.size**2 * len(description.bands)), 1), _MOST_BATCH_CELLS)
            with reading(own.cutter.cache_bytes(self.cells.grid(cells[0]))):
                rows = [
                    row
                    for first in range(0, len(cells), step)
                    for row in self._stage(cells[first : first + step], own, others, day, ledger, description)
                ]
            # Another process may just have made the archive from a different first scene.
            is_current = not rows or self.store.claim(description) == description
            if is_current:
                other_days = self.store.note_day(digest(origin(scene)), day) if rows else []
                entry = Entry(identity=own.identity, source=str(scene.path.absolute()), bounds=covering.bounds)
                ledger.commit(entry, catalog.of(rows))
        if not is_current:
            return self._scene(scene)
        merged = sum(len(row["scenes"]) > 1 for row in rows)
        twice = [
            f"{scene} is also in the archive as of {other}. If that is wrong, make a new archive."
            for other in other_days
        ]
        return Outcome(1, 0, len(rows), merged, [] if rows else [str(scene)], [], [*scene.notes, *twice])

    @property
    def _cutting(self) -> tuple[CellGrid, float]:
        """A scene that filled no cell is tried again when these change."""
        return self.cells, float(self.max_nodata)

    def _describe(self, scene: Scene) -> ArchiveDescription:
        return ArchiveDescription(
            sensor=scene.sensor,
            unit=scene.unit,
            bands=_stated_bands(scene),
            size=self.cells.size,
            resolution=self.cells.resolution,
            max_nodata=self.max_nodata,
        )

    def _contributor(self, scene: Scene, description: ArchiveDescription) -> _Contributor:
        if description.cells != self.cells:
            raise LandgaugeError(f"{self.store.root} has just been made with another --size or --resolution.")
        holder = "the model" if self.required else f"the archive {self.store.root}"
        positions, bands = (
            description.positions_in(_stated_bands(scene), scene.unit, scene, holder),
            archived_bands(scene),
        )
        if len(bands) > len(positions) and (scene.detectors or not self.required):
            raise LandgaugeError(
                f"{scene} has {len(bands)} bands, but {holder} holds {len(positions)}. Use scenes with the same bands, "
                "or ingest into a new archive."
            )
        cutter = Cutter(scene, [bands[position] for position in positions], self.threads)
        identity = digest(origin(scene), scene.acquired, cutter.calibration, self._cutting)
        return _Contributor(scene_name(scene), identity, cutter)

    def _siblings(
        self, entries: Sequence[Entry], covering: Grid, description: ArchiveDescription
    ) -> Iterator[_Contributor]:
        """Earlier scenes of the day, where they can still be read. Two halves of a cell may make a whole."""
        for entry in entries:
            if (shapely.box(*entry.bounds) & shapely.box(*covering.bounds)).area:
                with suppress(LandgaugeError):
                    found = (self._contributor(s, description) for s in open_scenes(entry.source, self.overrides))
                    yield from (each for each in found if each.identity == entry.identity)

    def _stage(
        self,
        cells: Sequence[Cell],
        own: _Contributor,
        others: Sequence[_Contributor],
        day: dt.date,
        ledger: Day,
        description: ArchiveDescription,
    ) -> list[dict[str, Any]]:
        """Write the patches of these cells aside, and give their rows of the catalog."""
        lons, lats = self.cells.centres(*np.array(cells).T)
        rows = [
            {"uid": cell.uid, "date": day, "path": catalog.patch_path(region, cell, day), "region": region}
            | {**cell._asdict(), "lon": lon, "lat": lat}
            for cell, region, lon, lat in zip(cells, regions_at(lons, lats).tolist(), lons, lats, strict=True)
        ]
        grids = [self.cells.grid(cell) for cell in cells]
        shared = [bool(others) or (self.store.root / row["path"]).exists() for row in rows]
        cuts = own.cutter.cuts(grids, [0 if is_shared else 1 - self.max_nodata for is_shared in shared])
        touched = [position for position, cut in enumerate(cuts) if cut]
        further = [other.cutter.cuts([grids[at] for at in touched], [0] * len(touched)) for other in others]

        def work(turn: int) -> dict[str, Any] | None:
            at = touched[turn]
            if (patch := _labelled(cuts[at], own)) is None:
                return None
            row = rows[at]
            if shared[at]:
                parts = [_labelled(their[turn], other) for their, other in zip(further, others, strict=True)]
                patch = _merged([patch, *filter(None, parts)], self.store.root / row["path"])
            if (valid := patch.valid.mean()) < 1 - self.max_nodata - 1e-9:
                return None
            write_patch(ledger.staged(row["path"]), patch, cells[at], day, description)
            return row | {"valid": valid, "scenes": list(dict.fromkeys(name for name, _ in patch.scenes))}

        # The time for a small patch goes on Python, where threads only get in each other's way.
        threads = 1 if self.cells.size**2 * len(description.bands) < _LEAST_THREADED_VALUES else self.threads
        return list(filter(None, run_blocks(rasterio.env.ensure_env(work), range(len(touched)), threads=threads)))


def _labelled(cut: Cut | None, contributor: _Contributor) -> Patch | None:
    patch = cut() if cut else None
    return patch and replace(patch, scenes=((contributor.name, contributor.identity),))


def _merged(parts: list[Patch], path: Path) -> Patch:
    """In the order of the scenes' names, not of their arrival. A stored patch that cannot be remade comes first."""
    parts.sort(key=lambda part: part.scenes)
    if path.exists() and not set((stored := read_patch(path)).scenes) <= {part.scenes[0] for part in parts}:
        parts.insert(0, stored)
    return reduce(Patch.filled_from, parts)


def _stated_bands(scene: Scene) -> tuple[ArchiveBand, ...]:
    return tuple(
        ArchiveBand(name=band.name, wavelength_nm=band.wavelength_nm, width_nm=band.width_nm)
        for band in archived_bands(scene)
    )
