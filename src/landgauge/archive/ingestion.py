"""One scene into an archive: whether it belongs there, is there already, and which others share its cells."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from landgauge.archive import catalog
from landgauge.archive.cells import CellGrid, zone_of
from landgauge.archive.cutting import Cutter, archived_bands
from landgauge.archive.description import ArchiveBand, ArchiveDescription, read_description
from landgauge.archive.identity import digest, file_version, origin, scene_identity, scene_name
from landgauge.archive.staging import Contributor, Staging
from landgauge.archive.store import Entry, Store
from landgauge.errors import LandgaugeError
from landgauge.outputs import NO_ROOM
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
    empty: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, other: Outcome) -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value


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

    def __call__(self, source: Path | Scene) -> Outcome:
        """A scene, or all those in a zip or tar."""
        with reading():
            return self._tried(
                lambda: self._packed(source) if isinstance(source, Path) else self._scene(self.overrides.apply(source))
            )

    def _tried(self, work: Callable[[], Outcome]) -> Outcome:
        """A bad scene is reported, but an archive that cannot be written ends the run."""
        try:
            return work()
        except LandgaugeError as error:
            cause = error.__cause__
            refused = isinstance(cause, PermissionError) and Path(cause.filename or "").is_relative_to(self.store.root)
            if refused or getattr(cause, "errno", None) in (*NO_ROOM, errno.EROFS):
                raise
            return Outcome(failures=[str(error)])

    def _packed(self, path: Path) -> Outcome:
        signature = digest(str(path.resolve()), file_version(path), self.overrides, self._cutting)
        if self.store.has_finished(signature):
            return Outcome(skipped=1)
        outcome = Outcome()
        scenes = open_scenes(path, self.overrides)
        for scene in scenes:
            outcome.add(self._tried(partial(self._scene, scene)))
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
        epsg = zone_of(self.ground or scene.grid)
        own = self._contributor(scene, description, epsg)
        if (covering := self._covering(scene, epsg)) is None:
            return Outcome()
        entry = Entry(identity=own.identity, source=str(scene.path.absolute()), bounds=covering.bounds)
        with self.store.day(day, epsg) as ledger:
            if own.identity in ledger.identities:
                return Outcome(skipped=1)
            require_stated_scaling(scene, [band.name for band in own.cutter.bands], self.overrides)
            earlier = ledger.overlapping(entry.bounds)
            others = list(self._siblings(earlier, description, epsg))
            outdated = {each.identity for each in earlier if each.source == entry.source}
            rows = Staging(own, others, outdated, ledger, description).rows(covering)
            # Another process may just have made the archive from a different first scene.
            is_current = not rows or self.store.claim(description) == description
            if is_current:
                other_days = self.store.note_day(digest(origin(scene)), day) if rows else []
                ledger.commit(entry, catalog.of(rows))
        if not is_current:
            return self._scene(scene)
        merged = sum(len(row["scenes"]) > 1 for row in rows)
        twice = [
            f"{scene} is also in the archive as of {other}. If that is wrong, make a new archive."
            for other in other_days
        ]
        return Outcome(1, 0, len(rows), merged, [] if rows else [str(scene)], [], [*scene.notes, *twice])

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
        identity = scene_identity(scene, cutter.calibration, self.cells, self.max_nodata)
        return Contributor(scene_name(scene), identity, cutter)

    def _siblings(self, entries: Sequence[Entry], description: ArchiveDescription, epsg: int) -> Iterator[Contributor]:
        """Earlier scenes of the day, where they can still be read. Two halves of a cell may make a whole."""
        for entry in entries:
            key = entry.source, file_version(Path(entry.source)), description, epsg
            if (found := self._bundle.get(key)) is None:
                found = {each.identity: each for each in self._reopened(entry.source, description, epsg)}
                if len(found) > 1:
                    self._bundle.clear()
                    self._bundle[key] = found
            if entry.identity in found:
                yield found[entry.identity]

    def _reopened(self, source: str, description: ArchiveDescription, epsg: int) -> Iterator[Contributor]:
        with suppress(LandgaugeError):
            for scene in open_scenes(source, self.overrides):
                with suppress(LandgaugeError):
                    yield self._contributor(scene, description, epsg)


def _stated_bands(scene: Scene) -> tuple[ArchiveBand, ...]:
    return tuple(
        ArchiveBand(name=band.name, wavelength_nm=band.wavelength_nm, width_nm=band.width_nm)
        for band in archived_bands(scene)
    )
