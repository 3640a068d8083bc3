"""MERGED: rewrite this docstring.

One scene into an archive: whether it belongs there, is there already, and which others share its cells.

One run of ingest: every scene that the paths hold is added or removed, and then the catalog is written.

`landgauge ingest`.
"""

import errno
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from landgauge import parsing
from landgauge.archive.catalog import cell_of
from landgauge.archive.cells import CellGrid, zone_of
from landgauge.archive.cutting import PatchCutter, archived_bands
from landgauge.archive.ledger import (
    Day,
    Entry,
    day_name,
    digest,
    file_version,
    first_file,
    is_product,
    origin,
    scene_files,
    scene_identity,
    scene_name,
    scene_stamp,
)
from landgauge.archive.manifest import ArchiveBand, ArchiveManifest, read_manifest
from landgauge.archive.staging import Contributor, Revision
from landgauge.archive.store import Store, repair
from landgauge.errors import LandgaugeError
from landgauge.options.per_command import IngestOptions
from landgauge.outputs import NO_ROOM
from landgauge.outputs.claims import ChangedInputError, Snapshot, require_unchanged_inputs, watching_inputs
from landgauge.parsing import Period
from landgauge.progress import progress_bar
from landgauge.raster.file import reading
from landgauge.raster.grid import Grid
from landgauge.raster.header import require_georeferencing
from landgauge.raster.parallel import block_executor, run_blocks
from landgauge.sensors.checks import require_stated_scaling
from landgauge.sensors.composite import solar_day
from landgauge.sensors.opening import SceneBatch, named_paths, open_scenes, require_one_day
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.scene import Scene

_MAX_CELLS = 1_000_000
_MAX_ENLARGED = 20  # times along a pixel's side
_DEFAULTS = {"size": CellGrid.size, "resolution": CellGrid.resolution, "max_nodata": 0.1}
_SIZES = range(8, 1025)
_LONGEST_SIDE_M = 500_000


@dataclass
class IngestOutcome:
    ingested: int = 0
    skipped: int = 0
    """Already in the archive."""
    patches: int = 0
    merged: int = 0
    removed: int = 0
    """Scenes that were taken out."""
    deleted: int = 0
    """Patches that no scene fills any longer."""
    stamps: list[tuple[str, str]] = field(default_factory=list)
    """The day and the stamp of each scene that is now in the archive."""
    empty: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, other: IngestOutcome) -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value


@dataclass(frozen=True)
class SentScene:
    """A scene for another machine, with the size and time that each of its files had when its header was read."""

    scene: Scene
    versions: dict[Path, tuple[int, int]]

    @classmethod
    def of(cls, scene: Scene) -> SentScene:
        """Record the files as they are now, and refuse them if they have changed since the scene was opened."""
        with watching_inputs():
            versions = {path.absolute(): file_version(path) for path in scene.paths if path.is_file()}
            for file in {band.file for band in scene.bands[: 1 if scene.detectors else None]}:
                with file.dataset():  # this brings the file's first state under the watch
                    pass
            require_unchanged_inputs()
        return cls(scene, versions)

    def received(self) -> Scene:
        """Give the scene, unless its header may be out of date."""
        Snapshot(self.versions).watch()
        for path, version in self.versions.items():
            if file_version(path) != version:
                raise ChangedInputError(
                    f"{path} was changed, replaced or removed after it was opened, or a worker cannot see it. "
                    "Run again when nothing is writing to it, with the same paths on every machine."
                )
        return self.scene


@dataclass(frozen=True)
class Ingestion:
    store: Store
    cells: CellGrid
    max_nodata: float
    overrides: Overrides
    period: Period | None = None
    threads: int | None = None
    required: ArchiveManifest | None = None
    """The bands and unit that scenes must have, if not the first scene's."""
    ground: Grid | None = None
    """Cut only the cells around this grid, and all in its zone."""
    _bundle: dict[object, dict[str, Contributor]] = field(default_factory=dict, init=False, compare=False, repr=False)
    """The scenes of the last zip or tar in which a neighbour was sought, since it may hold thousands of tiles."""

    def __call__(self, source: Path | Scene | SentScene) -> IngestOutcome:
        """Ingest a scene, or all those in a zip or tar."""
        with reading():
            return self._tried(partial(self._source, source))

    def _source(self, source: Path | Scene | SentScene) -> IngestOutcome:
        if isinstance(source, Path):
            return self._packed(source)
        return self._scene(self.overrides.apply(source.received() if isinstance(source, SentScene) else source))

    def _tried(self, work: Callable[[], IngestOutcome], bundle: Snapshot | None = None) -> IngestOutcome:
        """A bad or changing scene is reported, but an archive that cannot be written ends the run."""
        try:
            with watching_inputs():
                if bundle:
                    bundle.watch()
                return work()
        except LandgaugeError as error:
            cause = error.__cause__
            refused = isinstance(cause, PermissionError) and Path(cause.filename or "").is_relative_to(self.store.root)
            if refused or getattr(cause, "errno", None) in (*NO_ROOM, errno.EROFS):
                raise
            return IngestOutcome(failures=[str(error)])

    def remove(self, day: Day, entries: Sequence[Entry]) -> IngestOutcome:
        """Take scenes out of a day whose lock is held."""
        description = read_manifest(self.store.root)
        if description is None:  # so far there are only parts of cells
            parts = [day.part_path(entry.identity, path) for entry in entries for path in entry.parts]
            day.commit(entries, [], deleted=parts)
            return IngestOutcome(removed=len(entries))
        revision = Revision(day, description, entries, partial(self._reopen, description, day.epsg))
        revision.stage()
        require_unchanged_inputs()
        revision.commit()
        return _outcome_of(revision, removed=len(entries))

    def _packed(self, path: Path) -> IngestOutcome:
        bundle = Snapshot([path])
        bundle.watch()
        # This only spares opening the file, so nothing is lost when the text of the overrides changes.
        signature = digest(str(path.resolve()), file_version(path), self.overrides)
        known = self.store.bundle_contents(signature)
        if known and all(self._is_intact(day, stamp) for day, stamp in known):
            return IngestOutcome(skipped=1)
        outcome = IngestOutcome()
        scenes = open_scenes(path, self.overrides)
        for scene in scenes:
            outcome.add(self._tried(partial(self._scene, scene), bundle))
        if len(outcome.stamps) == len(scenes) and read_manifest(self.store.root):
            self.store.note_bundle(signature, outcome.stamps)
        return outcome

    def _is_intact(self, name: str, stamp: str) -> bool:
        with self.store.day(name) as day:
            return any(stamp in entry.stamps and day.holds_intact(entry) for entry in day.entries)

    def _scene(self, scene: Scene) -> IngestOutcome:
        require_georeferencing(scene.grid, scene)
        if (date := scene.named_day or solar_day(scene)) is None:
            raise LandgaugeError(f"{scene} has no date. Put it in the file's name as YYYY-MM-DD, or pass --date.")
        if self.period and not self.period[0] <= date <= self.period[1]:
            return IngestOutcome()
        description = read_manifest(self.store.root) or self.required or self._describe(scene)
        epsg = zone_of(self.ground or scene.grid)
        own = self._contributor(scene, description, epsg)
        if (covering := self._covering(scene, epsg)) is None:
            return IngestOutcome()
        entry = Entry(
            identity=own.identity,
            source=str(scene.path.absolute()),
            bounds=covering.bounds,
            name=own.name,
            file=first_file(scene),
            file_version=file_version(Path(first_file(scene))),
            footprint=self.cells.footprint(scene.grid, epsg),
            product=digest(origin(scene)) if is_product(scene) else "",
            stamps=(own.stamp,),
            layout=description.layout,
            # Most cells of a narrow swath are partial, and keeping them would double the archive.
            is_complete=not scene.detectors,
        )
        with self.store.day(day_name(date, epsg)) as day:
            outcome = self._put(scene, own, entry, covering, day, description)
        if outcome is None:
            return self._scene(scene)
        outcome.stamps.append((day.name, own.stamp))
        if not self.ground:
            outcome.add(self._leave_other_days(entry, day.name))
        return outcome

    def _put(
        self, scene: Scene, own: Contributor, entry: Entry, covering: Grid, day: Day, description: ArchiveManifest
    ) -> IngestOutcome | None:
        """Add or replace a scene. Give None if another process has just made the archive from a different one."""
        versions = [each for each in day.entries if each.is_version_of(entry)]
        if len(versions) == 1 and versions[0].layout == entry.layout:
            known = versions[0]
            # An adopted swath would gain no parts from being cut again, and a mission takes days.
            is_trusted = known.is_adopted and known.identity == entry.identity and not entry.is_complete
            if (own.stamp in known.stamps or is_trusted) and day.holds_intact(known):
                if own.stamp not in known.stamps:
                    day.commit([known], [known.model_copy(update={"stamps": entry.stamps})])
                elif known.source != entry.source and not Path(known.source).exists() and not known.is_adopted:
                    self.store.note_day(entry.file, day.name)
                    day.commit([known], [known.model_copy(update={"source": entry.source, "file": entry.file})])
                return IngestOutcome(skipped=1)
        require_stated_scaling(scene, [band.name for band in own.cutter.bands], self.overrides)
        notes: list[str] = []
        if not versions and not self.ground:
            versions = _version_before_a_move(own, entry, covering, day, notes)
        revision = Revision(day, description, versions, partial(self._reopen, description, day.epsg))
        revision.stage(own, entry, covering)
        require_unchanged_inputs()
        stated = self.store.claim(description) if revision.rows else read_manifest(self.store.root)
        if stated not in (None, description):
            return None
        self.store.note_day(entry.file, day.name)
        revision.commit()
        if not revision.rows and [each.identity for each in versions] == [entry.identity]:
            return _outcome_of(revision, skipped=1)
        outcome = _outcome_of(revision, ingested=1)
        outcome.notes += [*notes, *scene.notes]
        if not revision.fills_a_cell:
            outcome.empty.append(str(scene))
        return outcome

    def _leave_other_days(self, entry: Entry, current: str) -> IngestOutcome:
        """Remove the versions of a scene that had another date or zone."""
        outcome = IngestOutcome()
        if not (others := self.store.days_of([entry.file, entry.source]) - {current}):
            return outcome
        # Two processes that give one file different dates must not remove each other's.
        with self.store.locked("moves"):
            with self.store.day(current) as day:
                if not any(each.identity == entry.identity for each in day.entries):
                    return outcome
            for name in sorted(others):
                with self.store.day(name) as day:
                    if versions := [each for each in day.entries if each.shares_file_with(entry)]:
                        outcome.add(self.remove(day, versions))
                        outcome.notes.append(f"{entry.source} replaces its earlier version of {day.date}.")
        outcome.removed = 0
        return outcome

    def _covering(self, scene: Scene, epsg: int) -> Grid | None:
        if (pixel := scene.grid.pixel_side_m) > _MAX_ENLARGED * self.cells.resolution:
            raise LandgaugeError(
                f"{scene} has {pixel:.4g} m pixels, over {_MAX_ENLARGED} times the {self.cells.resolution:g} m of "
                f"the archive. Make one with --resolution {pixel:.3g}."
            )
        covering = self.cells.covering(scene.grid, epsg, scene)
        if self.ground and (wanted := covering.window_of(self.ground)):
            if not (near := wanted.snapped(self.cells.size).padded(self.cells.size).intersection(covering.window)):
                return None
            covering = covering[near]
        if covering.window.area > _MAX_CELLS * self.cells.size**2:
            raise LandgaugeError(f"{scene} would make over {_MAX_CELLS:,} cells. Raise --size or --resolution.")
        return covering

    def _describe(self, scene: Scene) -> ArchiveManifest:
        return ArchiveManifest(
            sensor=scene.sensor,
            unit=scene.unit,
            bands=_stated_bands(scene),
            size=self.cells.size,
            resolution=self.cells.resolution,
            max_nodata=self.max_nodata,
        )

    def _contributor(self, scene: Scene, description: ArchiveManifest, epsg: int) -> Contributor:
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
        cutter = PatchCutter(scene, [bands[position] for position in positions], self.cells, epsg, self.threads)
        files = scene_files(scene, cutter.bands)
        # A viewer may add statistics or overviews to a file at any time.
        Snapshot(path for path in files if not path.name.endswith((".aux.xml", ".ovr"))).watch()
        identity = scene_identity(scene, cutter.calibration, self.cells, self.max_nodata)
        return Contributor(scene_name(scene), identity, scene_stamp(scene, cutter.bands, files, identity), cutter)

    def _reopen(self, description: ArchiveManifest, epsg: int, entry: Entry) -> Contributor | None:
        """Open an earlier scene again, if it is still there as it was."""
        key = entry.source, file_version(Path(entry.source)), description, epsg
        if (found := self._bundle.get(key)) is None:
            found = {each.identity: each for each in self._reopened(entry.source, description, epsg)}
            if len(found) > 1:
                self._bundle.clear()
                self._bundle[key] = found
        return found.get(entry.identity)

    def _reopened(self, source: str, description: ArchiveManifest, epsg: int) -> Iterator[Contributor]:
        with suppress(LandgaugeError):
            for scene in open_scenes(source, self.overrides) if source else ():
                with suppress(LandgaugeError):
                    yield self._contributor(scene, description, epsg)


def _version_before_a_move(own: Contributor, entry: Entry, covering: Grid, day: Day, notes: list[str]) -> list[Entry]:
    """Find the entry that a plain raster had before it was moved or renamed, and perhaps corrected.

    Its file has gone, and it has the same name and footprint. So may another scene that was deleted after it was
    ingested, which is told apart by having its pixels elsewhere in that footprint.
    """
    similar = [each for each in day.entries if each.resembles(entry)]
    if not similar:
        return []
    moved = [each for each in similar if each.has_gone() and each.has_footprint_of(entry)]
    moved = [each for each in moved if not _complement(own, covering, each, day)]
    if not moved:
        notes.append(
            f"{entry.source} has the name, day and area of {similar[0].source}, and both are kept. If it is a "
            "correction, take the earlier one out with --remove."
        )
        return []

    def likeness(old: Entry) -> tuple[bool, int]:
        shared_ending = os.path.commonprefix([old.file[::-1], entry.file[::-1]])  # noqa: RUF071
        return old.file_version == entry.file_version, len(shared_ending)

    earlier = max(moved, key=likeness)
    notes.append(f"{entry.source} replaces {earlier.source}, which had the same day and footprint and has gone.")
    return [earlier]


def _complement(own: Contributor, covering: Grid, old: Entry, day: Day) -> bool:
    """Tell whether a new scene has valid pixels, but none where an earlier one has."""
    paths = {cell_of(path): path for path in old.patches | old.parts}
    cells = own.cutter.in_order(own.cutter.cells.within(covering, day.epsg))
    has_pixels = False
    for cell, cut in zip(cells, own.cutter.cuts(cells, [0] * len(cells)), strict=True):
        patch = own.patch(cut)
        if patch is None:
            continue
        has_pixels = True
        if cell in paths:
            part = day.part_of(old, paths[cell])
            if part is None or part.numbers.shape != patch.numbers.shape or (part.valid & patch.valid).any():
                return False
    return has_pixels


def _outcome_of(revision: Revision, *, ingested: int = 0, skipped: int = 0, removed: int = 0) -> IngestOutcome:
    written = [row for row in revision.rows if row["valid"]]
    return IngestOutcome(
        ingested=ingested,
        skipped=skipped,
        removed=removed,
        patches=len(written),
        merged=sum(len(row["scenes"]) > 1 for row in written),
        deleted=len(revision.rows) - len(written),
        notes=revision.notes,
    )


def _stated_bands(scene: Scene) -> tuple[ArchiveBand, ...]:
    return tuple(
        ArchiveBand(name=band.name, wavelength_nm=band.wavelength_nm, width_nm=band.width_nm)
        for band in archived_bands(scene)
    )


def ingest_all(job: Ingestion, paths: Sequence[Path], scheduler: str | None = None) -> IngestOutcome:
    """Here, one scene at a time on every core; on a cluster, one scene on each worker's thread."""
    with reading(), watching_inputs():  # a scene that changes fails by itself, and not the command around it
        batch = SceneBatch(paths)
    require_one_day(batch.opened, job.overrides, paths[0])
    outcome = IngestOutcome(failures=batch.failures)
    sources = deque[Path | Scene | SentScene](_for_workers(batch.opened, outcome) if scheduler else batch.opened)
    sources += [path.absolute() for path in dict.fromkeys(batch.packed)]
    total = len(sources)
    with (
        block_executor(replace(job, threads=1) if scheduler else job, scheduler) as where,
        job.store.run(),
        progress_bar("Ingesting") as bar,
    ):
        outcome.notes += repair(job.store)
        # The first scene sets the archive's bands, so it never races the others.
        while sources and not (scheduler and read_manifest(job.store.root)):
            outcome.add(where.work(sources.popleft()))
            bar(1 - len(sources) / total)
        for done, found in enumerate(run_blocks(where.work, sources, threads=where.threads), 1):
            outcome.add(found)
            bar(1 - (len(sources) - done) / total)
    return outcome


def _for_workers(scenes: Sequence[Scene], outcome: IngestOutcome) -> list[SentScene]:
    sent = []
    with reading():
        for scene in scenes:
            try:
                sent.append(SentScene.of(scene))
            except LandgaugeError as error:
                outcome.failures.append(str(error))
    return sent


def remove_all(job: Ingestion, paths: Sequence[Path]) -> IngestOutcome:
    """Remove the scenes that came from these files or folders, which need not exist, or that have these names."""
    outcome = IngestOutcome()
    with reading(), job.store.run():
        outcome.notes += repair(job.store)
        days: dict[str, set[Path]] = {}
        real_paths = {path: Path(os.path.realpath(path)) for path in paths}

        def naming(entry: Entry) -> set[Path]:
            origins = [Path(os.path.realpath(origin)) for origin in (entry.source, entry.file) if origin]
            holders = {holder for origin in origins for holder in (origin, *origin.parents)}
            return {
                path
                for path, real in real_paths.items()
                if str(path) == entry.name or real in holders or any(origin.full_match(real) for origin in origins)
            }

        for name in job.store.day_names():
            with job.store.day(name) as day:
                days[name] = {path for entry in day.entries for path in naming(entry)}
        found = set[Path]().union(*days.values())
        if unknown := [path for path in paths if path not in found]:
            raise LandgaugeError(
                f"{job.store.root} holds no scene from {unknown[0]}. Give the path that it was ingested from, or its "
                "name in the catalog's `scenes`."
            )
        for name in filter(days.get, days):
            with job.store.day(name) as day, watching_inputs():
                outcome.add(job.remove(day, [entry for entry in day.entries if naming(entry)]))
    return outcome


def repair_all(job: Ingestion) -> IngestOutcome:
    """Rebuild the catalog from the patches, whether or not it seems current."""
    with job.store.run():
        return IngestOutcome(notes=repair(job.store, always=True))


def ingest(options: IngestOptions) -> dict[str, Any]:
    """Cut scenes into an archive, new or not. Scenes that fail are listed under `failed`, unless all do.

    A scene that has changed replaces its earlier version. With `remove`, the scenes are taken out instead, and their
    files need not exist. With no scenes, the catalog is rebuilt from the patches.
    """
    max_nodata = options.max_nodata
    resolution = options.resolution
    size = options.size
    store = Store(parsing.path(options.output).absolute())
    store.require_usable()
    size, resolution, max_nodata = _settings(store.root, size=size, resolution=resolution, max_nodata=max_nodata)
    if size not in _SIZES:
        raise LandgaugeError(f"--size is {size}. Give a number of pixels from {_SIZES[0]} to {_SIZES[-1]}.")
    if not 0 < resolution < math.inf:
        raise LandgaugeError(f"--resolution is {resolution}. Give a pixel's side in metres.")
    if size * resolution > _LONGEST_SIDE_M:
        raise LandgaugeError(
            f"Cells of {size} pixels of {resolution:g} m would be over {_LONGEST_SIDE_M // 1000} km wide, too much for "
            "a UTM zone. Lower --size or --resolution."
        )
    if not 0 <= max_nodata <= 1:
        raise LandgaugeError(f"--max-nodata is {max_nodata}. Give a share from 0 to 1, such as 0.1.")
    overrides = Overrides.parse(options.bands, options.wavelengths, options.scale, options.offset, options.date)
    job = Ingestion(store, CellGrid(int(size), float(resolution)), max_nodata, overrides, parsing.period(options.dates))
    named = parsing.paths(options.scenes)
    if options.remove and not named:
        raise LandgaugeError("No scene was given. Name those to remove.")
    if options.remove and options.dates is not None:
        raise LandgaugeError("--remove takes out every scene that is named, of any date. Leave --dates out.")
    if read_manifest(store.root):
        if options.remove:
            return _result(options.output, remove_all(job, named))
        if not named:
            return _result(options.output, repair_all(job))
    elif options.remove:
        raise LandgaugeError(f"{options.output} is not an archive. Give -o the folder that `landgauge ingest` wrote.")
    paths = named_paths(options.scenes)
    outcome = ingest_all(job, paths, options.scheduler)

    if outcome.failures and not (outcome.ingested or outcome.skipped):
        more = f" {len(outcome.failures) - 1} more failed too." if outcome.failures[1:] else ""
        raise LandgaugeError(outcome.failures[0] + more)
    if read_manifest(store.root) is None:
        if not (outcome.ingested or outcome.skipped):
            raise LandgaugeError(f"No scene of {paths[0]} lies within --dates. Widen the period.")
        raise LandgaugeError(
            f"No scene of {paths[0]}{' or the rest' * (len(paths) > 1)} fills a cell of {size} x {size} pixels at "
            f"{resolution:g} m to {1 - max_nodata:.0%}. Lower --size or --resolution, or raise --max-nodata."
        )
    if outcome.empty:
        outcome.notes.append(f"{len(outcome.empty)} of the scenes filled no cell, such as {outcome.empty[0]}.")
    return _result(options.output, outcome)


def _result(output: parsing.SomePath, outcome: IngestOutcome) -> dict[str, Any]:
    return {
        "output": str(output),
        "scenes": outcome.ingested,
        "skipped": outcome.skipped,
        "patches": outcome.patches,
        "merged": outcome.merged,
        "removed": outcome.removed,
        "deleted_patches": outcome.deleted,
        "failed": outcome.failures,
        "notes": list(dict.fromkeys(outcome.notes)),
    }


def _settings(root: Path, **given: float | None) -> list[Any]:
    """An archive keeps those that it was made with."""
    description = read_manifest(root)
    kept = description.model_dump() if description else _DEFAULTS
    for name, value in given.items():
        if description and value not in (None, kept[name]):
            option = f"--{name.replace('_', '-')}"
            raise LandgaugeError(f"{root} was made with {option} {kept[name]:g}. Leave that out, or give -o another.")
    return [kept[name] if value is None else value for name, value in given.items()]
