"""`landgauge ingest`: add scenes to an archive, replace those that have changed, or take them out.

`ingest` runs an `Ingestion` on each scene. That decides whether the scene belongs in the archive, whether it is there
already and which earlier version it replaces, by the codes at the end of this file. `staging` then makes the patches.
"""

import datetime as dt
import errno
import hashlib
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path

from landgauge import parsing
from landgauge.archive.catalog import cell_of
from landgauge.archive.cells import CellGrid, zone_of
from landgauge.archive.cutting import PatchCutter, archived_bands
from landgauge.archive.manifest import DEFAULT_MAX_NODATA, ArchiveBand, ArchiveManifest, read_manifest
from landgauge.archive.patches import Calibration
from landgauge.archive.staging import Contributor, Revision
from landgauge.archive.store import Day, Entry, Store, day_name, digest, file_version, repair, version_on_disk
from landgauge.claims import ChangedInputError, Snapshot, require_unchanged_inputs, watching_inputs
from landgauge.errors import LandgaugeError, for_caller
from landgauge.options.per_command import IngestOptions
from landgauge.outputs import NO_ROOM
from landgauge.parsing import Period
from landgauge.progress import progress_bar
from landgauge.raster.file import RasterFile, reading, require_georeferencing
from landgauge.raster.grid import Grid
from landgauge.raster.parallel import block_executor, run_blocks
from landgauge.results import IngestResult
from landgauge.sensors.checks import require_valid_scaling
from landgauge.sensors.composite import solar_day
from landgauge.sensors.filesystem import file_name
from landgauge.sensors.opening import SceneBatch, named_sources, open_scenes, require_one_day
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.quality import PolygonQuality
from landgauge.sensors.scene import Band, Scene

_MAX_CELLS = 1_000_000
_MAX_ENLARGEMENT = 20  # times along a pixel's side
_MAX_CELL_SIDE_M = 500_000


def ingest(options: IngestOptions) -> IngestResult:
    """Cut scenes into an archive, new or not. Scenes that fail are listed under `failed`, unless all do.

    A scene that has changed replaces its earlier version. With `remove`, the scenes are taken out instead, and their
    files need not exist. With no scenes, the catalog is rebuilt from the patches.
    """
    job = _plan(options)
    names_nothing = isinstance(options.scenes, list | tuple) and not options.scenes
    if options.remove:
        named = _paths_to_remove(options)
        _require_removable(options, named, job.store)
        outcome = _remove_all(job, named)
    elif names_nothing and read_manifest(job.store.root):
        with job.store.run():
            outcome = IngestOutcome(notes=repair(job.store, always=True))
    else:
        paths = named_sources(options.scenes)
        outcome = _ingest_all(job, paths, options.scheduler)
        _require_success(outcome, job, paths)
        if outcome.empty:
            outcome.notes.append(f"{len(outcome.empty)} of the scenes filled no cell, such as {outcome.empty[0]}.")
    return {
        "output": str(options.output),
        "scenes": outcome.ingested,
        "skipped": outcome.skipped,
        "patches": outcome.patches,
        "merged": outcome.merged,
        "removed": outcome.removed,
        "deleted_patches": outcome.deleted,
        "failed": [for_caller(failure) for failure in outcome.failures],
        "notes": list(dict.fromkeys(outcome.notes)),
    }


def _plan(options: IngestOptions) -> Ingestion:
    """Settle the options of a run. An archive keeps the size, resolution and limit that it was made with."""
    store = Store(parsing.path(options.output).absolute())
    store.require_usable()
    manifest = read_manifest(store.root)

    def settle(flag: str, given: float | None, kept: float) -> float:
        if manifest and given not in (None, kept):
            raise LandgaugeError(f"{store.root} was made with {flag} {kept:g}. Leave that out, or give -o another.")
        return kept if given is None else given

    cells = manifest.cells if manifest else CellGrid()
    size = settle("--size", options.size, cells.size)
    resolution = settle("--resolution", options.resolution, cells.resolution)
    max_nodata = settle("--max-nodata", options.max_nodata, manifest.max_nodata if manifest else DEFAULT_MAX_NODATA)
    if size * resolution > _MAX_CELL_SIDE_M:
        raise LandgaugeError(
            f"Cells of {size} pixels of {resolution:g} m would be over {_MAX_CELL_SIDE_M // 1000} km wide, too much "
            "for a UTM zone. Lower --size or --resolution."
        )
    cells = CellGrid(int(size), float(resolution))
    return Ingestion(store, cells, max_nodata, Overrides.parse(options), parsing.period(options.dates))


def _paths_to_remove(options: IngestOptions) -> list[Path]:
    given = options.scenes if isinstance(options.scenes, list | tuple) else [options.scenes]
    return parsing.paths([each.path if isinstance(each, Scene) else each for each in given])


def _require_removable(options: IngestOptions, named: Sequence[Path], store: Store) -> None:
    if not named:
        raise LandgaugeError("No scene was given. Name those to remove.")
    if options.dates is not None:
        raise LandgaugeError("--remove takes out every scene that is named, of any date. Leave --dates out.")
    if read_manifest(store.root) is None:
        raise LandgaugeError(f"{options.output} is not an archive. Give -o the folder that `landgauge ingest` wrote.")


def _require_success(outcome: IngestOutcome, job: Ingestion, paths: Sequence[Path | Scene]) -> None:
    """Refuse a run in which every scene failed, or after which there is still no archive."""
    has_scenes = outcome.ingested or outcome.skipped
    if outcome.failures and not has_scenes:
        more = f" {len(outcome.failures) - 1} more failed too." if len(outcome.failures) > 1 else ""
        raise LandgaugeError(outcome.failures[0] + more)
    if read_manifest(job.store.root):
        return
    if not has_scenes:
        raise LandgaugeError(f"No scene of {paths[0]} lies within --dates. Widen the period.")
    sources = f"{paths[0]} or the rest" if len(paths) > 1 else str(paths[0])
    raise LandgaugeError(
        f"No scene of {sources} fills a cell of {job.cells.size} x {job.cells.size} pixels at "
        f"{job.cells.resolution:g} m to {1 - job.max_nodata:.0%}. Lower --size or --resolution, or raise --max-nodata."
    )


def _ingest_all(job: Ingestion, paths: Sequence[Path | Scene], scheduler: str | None = None) -> IngestOutcome:
    """Ingest one scene at a time on every core, or on a cluster one scene on each worker's thread."""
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
                outcome.failures.append(error.message)
    return sent


def _remove_all(job: Ingestion, paths: Sequence[Path]) -> IngestOutcome:
    """Remove the scenes that came from these files or folders, which need not exist, or that have these names."""
    outcome = IngestOutcome()
    with reading(), job.store.run():
        outcome.notes += repair(job.store)
        days: dict[str, set[Path]] = {}
        real_paths = {path: Path(os.path.realpath(path)) for path in paths}

        def paths_naming(entry: Entry) -> set[Path]:
            origins = [Path(os.path.realpath(origin)) for origin in (entry.source, entry.file) if origin]
            holders = {holder for origin in origins for holder in (origin, *origin.parents)}
            return {
                path
                for path, real in real_paths.items()
                if str(path) == entry.name or real in holders or any(origin.full_match(real) for origin in origins)
            }

        for name in job.store.day_names():
            with job.store.day(name) as day:
                days[name] = {path for entry in day.entries for path in paths_naming(entry)}
        found = set[Path]().union(*days.values())
        if unknown := [path for path in paths if path not in found]:
            raise LandgaugeError(
                f"{job.store.root} holds no scene from {unknown[0]}. Give the path that it was ingested from, or its "
                "name in the catalog's `scenes`."
            )
        for name in [name for name, matches in days.items() if matches]:
            with job.store.day(name) as day, watching_inputs():
                outcome.add(job.remove(day, [entry for entry in day.entries if paths_naming(entry)]))
    return outcome


@dataclass
class IngestOutcome:
    """What became of one scene, or of all those of a run."""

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
        """Add the counts and the lists of another outcome to this one."""
        for each in fields(self):
            setattr(self, each.name, getattr(self, each.name) + getattr(other, each.name))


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
            bands = scene.bands[:1] if scene.detectors else scene.bands
            for file in {band.file for band in bands}:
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
    """The settings of a run. Calling it ingests one scene, in this process or on a worker."""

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
            return self._guarded(partial(self._ingest_source, source))

    def _ingest_source(self, source: Path | Scene | SentScene) -> IngestOutcome:
        if isinstance(source, Path):
            return self._ingest_bundle(source)
        scene = source.received() if isinstance(source, SentScene) else source
        return self._ingest_scene(self.overrides.apply(scene))

    def _guarded(self, work: Callable[[], IngestOutcome], bundle: Snapshot | None = None) -> IngestOutcome:
        """Report a bad or changing scene as a failure. An archive that cannot be written ends the run."""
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
            return IngestOutcome(failures=[error.message])

    def remove(self, day: Day, entries: Sequence[Entry]) -> IngestOutcome:
        """Take scenes out of a day whose lock is held."""
        manifest = read_manifest(self.store.root)
        if manifest is None:  # so far there are only parts of cells
            parts = [day.part_path(entry.identity, path) for entry in entries for path in entry.parts]
            day.commit(entries, [], deleted=parts)
            return IngestOutcome(removed=len(entries))
        revision = Revision(day, manifest, entries, partial(self._reopen, manifest, day.epsg))
        revision.stage()
        require_unchanged_inputs()
        revision.commit()
        return _outcome_of(revision, removed=len(entries))

    def _ingest_bundle(self, path: Path) -> IngestOutcome:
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
            outcome.add(self._guarded(partial(self._ingest_scene, scene), bundle))
        if len(outcome.stamps) == len(scenes) and read_manifest(self.store.root):
            self.store.note_bundle(signature, outcome.stamps)
        return outcome

    def _is_intact(self, name: str, stamp: str) -> bool:
        with self.store.day(name) as day:
            return any(stamp in entry.stamps and day.holds_intact(entry) for entry in day.entries)

    def _ingest_scene(self, scene: Scene) -> IngestOutcome:
        require_georeferencing(scene.grid, scene)
        date = scene.named_day or solar_day(scene)
        if date is None:
            raise LandgaugeError(f"{scene} has no date. Put it in the file's name as YYYY-MM-DD, or pass --date.")
        if self.period and not self.period[0] <= date <= self.period[1]:
            return IngestOutcome()
        manifest = read_manifest(self.store.root) or self.required or self._manifest_for(scene)
        epsg = zone_of(self.ground or scene.grid)
        own = self._contributor(scene, manifest, epsg)
        covering = self._cells_covering(scene, epsg)
        if covering is None:
            return IngestOutcome()
        entry = Entry(
            identity=own.identity,
            source=str(scene.path.absolute()),
            bounds=covering.bounds,
            name=own.name,
            file=_first_file(scene),
            file_version=file_version(Path(_first_file(scene))),
            footprint=self.cells.footprint(scene.grid, epsg),
            product=digest(_origin(scene)) if scene.is_product else "",
            stamps=(own.stamp,),
            layout=manifest.layout,
            # Most cells of a narrow swath are partial, and keeping them would cost 70% more space and time.
            is_complete=not scene.detectors,
        )
        with self.store.day(day_name(date, epsg)) as day:
            outcome = self._put(scene, own, entry, covering, day, manifest)
        if outcome is None:
            return self._ingest_scene(scene)
        outcome.stamps.append((day.name, own.stamp))
        if not self.ground:
            outcome.add(self._leave_other_days(entry, day.name))
        return outcome

    def _put(
        self, scene: Scene, own: Contributor, entry: Entry, covering: Grid, day: Day, manifest: ArchiveManifest
    ) -> IngestOutcome | None:
        """Add or replace a scene. Give None if another process has just made the archive from a different one."""
        versions = [each for each in day.entries if each.is_version_of(entry)]
        if len(versions) == 1 and self._keep_if_current(versions[0], entry, day):
            return IngestOutcome(skipped=1)
        require_valid_scaling(scene, [band.name for band in own.cutter.bands])
        notes: list[str] = []
        if not versions and not self.ground:
            versions = _version_before_a_move(own, entry, covering, day, notes)
        revision = Revision(day, manifest, versions, partial(self._reopen, manifest, day.epsg))
        revision.stage(own, entry, covering)
        require_unchanged_inputs()
        existing = self.store.claim(manifest) if revision.rows else read_manifest(self.store.root)
        if existing not in (None, manifest):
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

    def _keep_if_current(self, known: Entry, entry: Entry, day: Day) -> bool:
        """Tell whether a scene is already there as it is now. If so, bring the record of its files up to date."""
        has_same_files = entry.stamps[0] in known.stamps
        # An adopted swath would gain no parts from being cut again, and a mission takes days.
        is_trusted = known.is_adopted and known.identity == entry.identity and not entry.is_complete
        if known.layout != entry.layout or not (has_same_files or is_trusted) or not day.holds_intact(known):
            return False
        if not has_same_files:
            day.commit([known], [known.model_copy(update={"stamps": entry.stamps})])
        elif known.source != entry.source and not Path(known.source).exists() and not known.is_adopted:
            self.store.note_day(entry.file, day.name)
            day.commit([known], [known.model_copy(update={"source": entry.source, "file": entry.file})])
        return True

    def _leave_other_days(self, entry: Entry, current: str) -> IngestOutcome:
        """Remove the versions of a scene that had another date or zone."""
        outcome = IngestOutcome()
        others = self.store.days_of([entry.file, entry.source]) - {current}
        if not others:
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

    def _cells_covering(self, scene: Scene, epsg: int) -> Grid | None:
        pixel = scene.grid.pixel_side_m
        if pixel > _MAX_ENLARGEMENT * self.cells.resolution:
            raise LandgaugeError(
                f"{scene} has {pixel:.4g} m pixels, over {_MAX_ENLARGEMENT} times the {self.cells.resolution:g} m of "
                f"the archive. Make one with --resolution {pixel:.3g}."
            )
        covering = self.cells.covering(scene.grid, epsg, scene)
        wanted = covering.window_of(self.ground) if self.ground else None
        if wanted:
            near = wanted.snapped(self.cells.size).padded(self.cells.size).intersection(covering.window)
            if not near:
                return None
            covering = covering[near]
        if covering.window.area > _MAX_CELLS * self.cells.size**2:
            raise LandgaugeError(f"{scene} would make over {_MAX_CELLS:,} cells. Raise --size or --resolution.")
        return covering

    def _manifest_for(self, scene: Scene) -> ArchiveManifest:
        return ArchiveManifest(
            sensor=scene.sensor,
            unit=scene.unit,
            bands=_band_records(scene),
            size=self.cells.size,
            resolution=self.cells.resolution,
            max_nodata=self.max_nodata,
        )

    def _contributor(self, scene: Scene, manifest: ArchiveManifest, epsg: int) -> Contributor:
        if manifest.cells != self.cells:
            raise LandgaugeError(f"{self.store.root} has just been made with another --size or --resolution.")
        holder = "the model" if self.required else f"the archive {self.store.root}"
        positions = manifest.positions_in(_band_records(scene), scene.unit, scene, holder)
        bands = archived_bands(scene)
        if len(bands) > len(positions) and (scene.detectors or not self.required):
            raise LandgaugeError(
                f"{scene} has {len(bands)} bands, but {holder} holds {len(positions)}. Use scenes with the same bands, "
                "or ingest into a new archive."
            )
        cutter = PatchCutter(scene, [bands[position] for position in positions], self.cells, epsg, self.threads)
        files = _scene_files(scene, cutter.bands)
        # A viewer may add statistics or overviews to a file at any time.
        Snapshot(path for path in files if not path.name.endswith((".aux.xml", ".ovr"))).watch()
        identity = _scene_identity(scene, cutter.calibration, self.cells, self.max_nodata)
        return Contributor(_scene_name(scene), identity, _scene_stamp(scene, cutter.bands, files, identity), cutter)

    def _reopen(self, manifest: ArchiveManifest, epsg: int, entry: Entry) -> Contributor | None:
        """Open an earlier scene again, if it is still there as it was."""
        key = entry.source, file_version(Path(entry.source)), manifest, epsg
        found = self._bundle.get(key)
        if found is None:
            found = {each.identity: each for each in self._reopened(entry.source, manifest, epsg)}
            if len(found) > 1:
                self._bundle.clear()
                self._bundle[key] = found
        return found.get(entry.identity)

    def _reopened(self, source: str, manifest: ArchiveManifest, epsg: int) -> Iterator[Contributor]:
        if not source:
            return
        with suppress(LandgaugeError):
            for scene in open_scenes(source, self.overrides):
                with suppress(LandgaugeError):
                    yield self._contributor(scene, manifest, epsg)


def _version_before_a_move(own: Contributor, entry: Entry, covering: Grid, day: Day, notes: list[str]) -> list[Entry]:
    """Find the entry that a plain raster had before it was moved or renamed, and perhaps corrected.

    Its file has gone, and it has the same name and footprint. So may another scene that was deleted after it was
    ingested, which is told apart by having its pixels elsewhere in that footprint.
    """
    similar = [each for each in day.entries if each.resembles(entry)]
    if not similar:
        return []
    moved = [each for each in similar if each.has_gone() and each.has_footprint_of(entry)]
    moved = [each for each in moved if not _is_complementary(own, covering, each, day)]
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


def _is_complementary(own: Contributor, covering: Grid, old: Entry, day: Day) -> bool:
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


def _band_records(scene: Scene) -> tuple[ArchiveBand, ...]:
    return tuple(
        ArchiveBand(name=band.name, wavelength_nm=band.wavelength_nm, width_nm=band.width_nm)
        for band in archived_bands(scene)
    )


def _scene_name(scene: Scene) -> str:
    """Return what the names of the bands' files have in common, which for a vendor's product is its id."""
    names = sorted({Path(file_name(band.file)).stem for band in scene.bands})
    if len(names) == 1:
        return names[0]
    shared = os.path.commonprefix(names)  # noqa: RUF071
    return re.sub(r"[_.]?(SR_)?B\d*$|[_.]$", "", shared) or scene.path.stem


def _first_file(scene: Scene) -> str:
    """Give the real path of the first band. Whatever is ingested from there later is a new version of the scene."""
    return os.path.realpath(str(scene.bands[0].file))


def _origin(scene: Scene) -> object:
    """Return what tells a scene from others: a product's unique name wherever it lies, or a plain raster's file."""
    first = scene.bands[0].file
    if scene.is_product:
        # A catalogue calls every date's file B04.tif, so the item's own time tells them apart.
        taken = scene.acquired if isinstance(scene.acquired, dt.datetime) else None
        return scene.sensor, scene.grid.transform[:6], file_name(first).lower(), taken
    return _first_file(scene), file_version(Path(str(first)))


def _scene_identity(scene: Scene, calibration: Calibration, cells: CellGrid, max_nodata: float) -> str:
    """Return the code by which patches name the scene. Archives store it, so this text must never change."""
    text = (
        f"({_origin(scene)!r}, {scene.acquired!r}, "
        f"Calibration(scales={calibration.scales!r}, offsets={calibration.offsets!r}, "
        f"radiance_scales={calibration.radiance_scales!r}), "
        f"(CellGrid(size={cells.size!r}, resolution={cells.resolution!r}), {float(max_nodata)!r}))"
    )
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _scene_files(scene: Scene, bands: Sequence[Band]) -> set[Path]:
    """Find every file that the pixels of these bands depend on."""
    rasters = {band.file for band in bands} | {file for layer in scene.quality for file in layer.files}
    paths = {Path(str(raster)) for raster in rasters}
    if not scene.detectors:  # whose hundreds of files are read without GDAL, and so without sidecars
        paths |= _files_behind(rasters)
    return paths


def _scene_stamp(scene: Scene, bands: Sequence[Band], files: set[Path], identity: str) -> str:
    """Give a code that changes with any file or setting that the pixels depend on, but not when the files are moved.

    A change for no reason is harmless: the scene is cut again, and patches that come out the same are left alone.
    """
    outlines = [
        hashlib.sha256(ring.tobytes()).hexdigest()
        for layer in scene.quality
        if isinstance(layer, PolygonQuality)
        for polygon in layer.polygons
        for ring in polygon
    ]
    return digest(
        identity,
        sorted((path.name, version_on_disk(path)) for path in files),
        [(band.name, file_name(band.file), band.index, band.fill) for band in bands],
        (str(scene.grid.crs), scene.grid.transform[:6], tuple(scene.grid.shape)),
        (len(scene.quality), outlines),
    )


def _files_behind(rasters: set[RasterFile]) -> set[Path]:
    """Find the sidecars and headers of rasters, and the sources of VRTs with their own, to any depth."""
    found: set[Path] = set()
    waiting = list(rasters)
    while waiting:
        raster = waiting.pop()
        with suppress(LandgaugeError):  # a source that cannot be opened fails when its pixels are read
            new = set(raster.paths) - found
            found |= new
            if raster.header.driver == "VRT":
                waiting += [RasterFile(path) for path in new]
    return found | {file for path in found if path.is_dir() for file in path.rglob("*")}
