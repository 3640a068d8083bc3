"""One scene into an archive: whether it belongs there, is there already, and which others share its cells."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from landgauge.archive.cells import CellGrid, zone_of
from landgauge.archive.cutting import Cutter, archived_bands
from landgauge.archive.description import ArchiveBand, ArchiveDescription, read_description
from landgauge.archive.identity import (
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
from landgauge.archive.ledger import Day, Entry, day_name
from landgauge.archive.staging import Contributor, Revision
from landgauge.archive.store import Store
from landgauge.errors import LandgaugeError
from landgauge.outputs import NO_ROOM
from landgauge.outputs.watch import ChangedInputError, Snapshot, require_unchanged_inputs, watching_inputs
from landgauge.parsing import Period
from landgauge.raster.file import reading
from landgauge.raster.grid import Grid
from landgauge.raster.header import require_georeferencing
from landgauge.sensors.composite import solar_day
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.sampling import require_stated_scaling
from landgauge.sensors.scene import Scene

_MOST_CELLS = 1_000_000
_MOST_ENLARGED = 20  # times along a pixel's side


@dataclass
class Outcome:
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

    def add(self, other: Outcome) -> None:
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
    required: ArchiveDescription | None = None
    """The bands and unit that scenes must have, if not the first scene's."""
    ground: Grid | None = None
    """Cut only the cells around this grid, and all in its zone."""
    _bundle: dict[object, dict[str, Contributor]] = field(default_factory=dict, init=False, compare=False, repr=False)
    """The scenes of the last zip or tar in which a neighbour was sought, since it may hold thousands of tiles."""

    def __call__(self, source: Path | Scene | SentScene) -> Outcome:
        """Ingest a scene, or all those in a zip or tar."""
        with reading():
            return self._tried(partial(self._source, source))

    def _source(self, source: Path | Scene | SentScene) -> Outcome:
        if isinstance(source, Path):
            return self._packed(source)
        return self._scene(self.overrides.apply(source.received() if isinstance(source, SentScene) else source))

    def _tried(self, work: Callable[[], Outcome], bundle: Snapshot | None = None) -> Outcome:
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
            return Outcome(failures=[str(error)])

    def remove(self, day: Day, entries: Sequence[Entry]) -> Outcome:
        """Take scenes out of a day whose lock is held."""
        description = read_description(self.store.root)
        if description is None:  # so far there are only parts of cells
            parts = [day.part_path(entry.identity, path) for entry in entries for path in entry.parts]
            day.commit(entries, [], deleted=parts)
            return Outcome(removed=len(entries))
        revision = Revision(day, description, entries, partial(self._reopen, description, day.epsg))
        revision.stage()
        require_unchanged_inputs()
        revision.commit()
        return _outcome_of(revision, removed=len(entries))

    def _packed(self, path: Path) -> Outcome:
        bundle = Snapshot([path])
        bundle.watch()
        # This only spares opening the file, so nothing is lost when the text of the overrides changes.
        signature = digest(str(path.resolve()), file_version(path), self.overrides)
        known = self.store.bundle_contents(signature)
        if known and all(self._is_intact(day, stamp) for day, stamp in known):
            return Outcome(skipped=1)
        outcome = Outcome()
        scenes = open_scenes(path, self.overrides)
        for scene in scenes:
            outcome.add(self._tried(partial(self._scene, scene), bundle))
        if len(outcome.stamps) == len(scenes) and read_description(self.store.root):
            self.store.note_bundle(signature, outcome.stamps)
        return outcome

    def _is_intact(self, name: str, stamp: str) -> bool:
        with self.store.day(name) as day:
            return any(stamp in entry.stamps and day.holds_intact(entry) for entry in day.entries)

    def _scene(self, scene: Scene) -> Outcome:
        require_georeferencing(scene.grid, scene)
        if (date := scene.named_day or solar_day(scene)) is None:
            raise LandgaugeError(f"{scene} has no date. Put it in the file's name as YYYY-MM-DD, or pass --date.")
        if self.period and not self.period[0] <= date <= self.period[1]:
            return Outcome()
        description = read_description(self.store.root) or self.required or self._describe(scene)
        epsg = zone_of(self.ground or scene.grid)
        own = self._contributor(scene, description, epsg)
        if (covering := self._covering(scene, epsg)) is None:
            return Outcome()
        entry = Entry(
            identity=own.identity,
            source=str(scene.path.absolute()),
            bounds=covering.bounds,
            name=own.name,
            file=first_file(scene),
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
        self, scene: Scene, own: Contributor, entry: Entry, covering: Grid, day: Day, description: ArchiveDescription
    ) -> Outcome | None:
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
                return Outcome(skipped=1)
        require_stated_scaling(scene, [band.name for band in own.cutter.bands], self.overrides)
        revision = Revision(day, description, versions, partial(self._reopen, description, day.epsg))
        revision.stage(own, entry, covering)
        require_unchanged_inputs()
        stated = self.store.claim(description) if revision.rows else read_description(self.store.root)
        if stated not in (None, description):
            return None
        self.store.note_day(entry.file, day.name)
        revision.commit()
        if not revision.rows and [each.identity for each in versions] == [entry.identity]:
            return _outcome_of(revision, skipped=1)
        outcome = _outcome_of(revision, ingested=1)
        outcome.notes += scene.notes
        if not revision.fills_a_cell:
            outcome.empty.append(str(scene))
        return outcome

    def _leave_other_days(self, entry: Entry, current: str) -> Outcome:
        """Remove the versions of a scene that had another date or zone."""
        outcome = Outcome()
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
        if (pixel := scene.grid.pixel_side_m) > _MOST_ENLARGED * self.cells.resolution:
            raise LandgaugeError(
                f"{scene} has {pixel:.4g} m pixels, over {_MOST_ENLARGED} times the {self.cells.resolution:g} m of "
                f"the archive. Make one with --resolution {pixel:.3g}."
            )
        covering = self.cells.covering(scene.grid, epsg, scene)
        if self.ground and (wanted := covering.window_of(self.ground)):
            if not (near := wanted.snapped(self.cells.size).padded(self.cells.size).intersection(covering.window)):
                return None
            covering = covering[near]
        if covering.window.area > _MOST_CELLS * self.cells.size**2:
            raise LandgaugeError(f"{scene} would make over {_MOST_CELLS:,} cells. Raise --size or --resolution.")
        return covering

    def _describe(self, scene: Scene) -> ArchiveDescription:
        return ArchiveDescription(
            sensor=scene.sensor,
            unit=scene.unit,
            bands=_stated_bands(scene),
            size=self.cells.size,
            resolution=self.cells.resolution,
            max_nodata=self.max_nodata,
        )

    def _contributor(self, scene: Scene, description: ArchiveDescription, epsg: int) -> Contributor:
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
        cutter = Cutter(scene, [bands[position] for position in positions], self.cells, epsg, self.threads)
        files = scene_files(scene, cutter.bands)
        # A viewer may add statistics or overviews to a file at any time.
        Snapshot(path for path in files if not path.name.endswith((".aux.xml", ".ovr"))).watch()
        identity = scene_identity(scene, cutter.calibration, self.cells, self.max_nodata)
        return Contributor(scene_name(scene), identity, scene_stamp(scene, cutter.bands, files, identity), cutter)

    def _reopen(self, description: ArchiveDescription, epsg: int, entry: Entry) -> Contributor | None:
        """Open an earlier scene again, if it is still there as it was."""
        key = entry.source, file_version(Path(entry.source)), description, epsg
        if (found := self._bundle.get(key)) is None:
            found = {each.identity: each for each in self._reopened(entry.source, description, epsg)}
            if len(found) > 1:
                self._bundle.clear()
                self._bundle[key] = found
        return found.get(entry.identity)

    def _reopened(self, source: str, description: ArchiveDescription, epsg: int) -> Iterator[Contributor]:
        with suppress(LandgaugeError):
            for scene in open_scenes(source, self.overrides) if source else ():
                with suppress(LandgaugeError):
                    yield self._contributor(scene, description, epsg)


def _outcome_of(revision: Revision, *, ingested: int = 0, skipped: int = 0, removed: int = 0) -> Outcome:
    written = [row for row in revision.rows if row["valid"]]
    return Outcome(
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
