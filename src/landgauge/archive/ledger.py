"""MERGED: rewrite this docstring.

How an archive names a scene, and knows it again.

The scenes of one day and zone, and changes to their patches that happen whole or not at all.

A change is written to a staging folder and flushed. It is committed by writing its plan, a list of files to move and
to delete. Whoever next holds the day's lock carries out a plan that a killed run has left.
"""

import ctypes
import datetime as dt
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import shapely
from pydantic import BaseModel, ConfigDict, ValidationError, field_serializer

from landgauge.archive import catalog
from landgauge.archive.cells import CellGrid
from landgauge.archive.patches import Calibration, Patch, is_sound, sound_patch
from landgauge.errors import LandgaugeError
from landgauge.outputs import flush_all
from landgauge.raster.file import RasterFile
from landgauge.sensors.filesystem import file_name
from landgauge.sensors.plain import PLAIN
from landgauge.sensors.scene import Band, Scene
from landgauge.sensors.vendors.dimap import PolygonQuality
from landgauge.sensors.vendors.envi import ENVI

DAYS = ".ingest/days"
STAGING = ".ingest/staging"
PLAN = "plan.json"
_MAX_SINGLE_FLUSHES = 16
_MIN_SAME_FOOTPRINT = 0.9  # as intersection over union


def scene_name(scene: Scene) -> str:
    """What the names of its bands' files have in common, which for a vendor's product is its id."""
    names = sorted({Path(file_name(band.file)).stem for band in scene.bands})
    if len(names) == 1:
        return names[0]
    shared = os.path.commonprefix(names)  # noqa: RUF071
    return re.sub(r"[_.]?(SR_)?B\d*$|[_.]$", "", shared) or scene.path.stem


def is_product(scene: Scene) -> bool:
    return scene.sensor not in (PLAIN, ENVI)


def first_file(scene: Scene) -> str:
    """Give the real path of the first band. Whatever is ingested from there later is a new version of the scene."""
    return os.path.realpath(str(scene.bands[0].file))


def origin(scene: Scene) -> object:
    """A vendor's names are unique, so a product is known again wherever it is moved. A plain raster's are not."""
    first = scene.bands[0].file
    if is_product(scene):
        # A catalogue calls every date's file B04.tif, so the item's own time tells them apart.
        taken = scene.acquired if isinstance(scene.acquired, dt.datetime) else None
        return scene.sensor, scene.grid.transform[:6], file_name(first).lower(), taken
    return first_file(scene), file_version(Path(str(first)))


def scene_identity(scene: Scene, calibration: Calibration, cells: CellGrid, max_nodata: float) -> str:
    """The code by which patches name the scene. Archives store it, so this text must never change."""
    text = (
        f"({origin(scene)!r}, {scene.acquired!r}, "
        f"Calibration(scales={calibration.scales!r}, offsets={calibration.offsets!r}, "
        f"radiance_scales={calibration.radiance_scales!r}), "
        f"(CellGrid(size={cells.size!r}, resolution={cells.resolution!r}), {float(max_nodata)!r}))"
    )
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def scene_files(scene: Scene, bands: Sequence[Band]) -> set[Path]:
    """Find every file that the pixels of these bands depend on."""
    rasters = {band.file for band in bands} | {file for layer in scene.quality for file in layer.files}
    paths = {Path(str(raster)) for raster in rasters}
    if not scene.detectors:  # whose hundreds of files are read without GDAL, and so without sidecars
        paths |= _files_behind(rasters)
    return paths


def scene_stamp(scene: Scene, bands: Sequence[Band], files: set[Path], identity: str) -> str:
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
        sorted((path.name, _version_on_disk(path)) for path in files),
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


def _version_on_disk(path: Path) -> tuple[int, int]:
    """Give the version of a file, or of the zip or tar that holds it."""
    path = Path(re.sub(r"^([/\\]vsi[a-z0-9]+[/\\])+", "/" if os.name == "posix" else "", str(path)))
    return next((file_version(holder) for holder in (path, *path.parents) if holder.is_file()), (0, 0))


def file_version(path: Path) -> tuple[int, int]:
    with suppress(OSError):
        return path.stat().st_size, path.stat().st_mtime_ns
    return 0, 0


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


type Bounds = tuple[float, float, float, float]


class Entry(BaseModel):
    """The version of a scene that is in the archive, and where its pixels are."""

    model_config = ConfigDict(frozen=True)

    identity: str
    source: str
    """The path that the scene was opened from, or nothing if that is not known."""
    bounds: Bounds
    name: str = ""
    file: str = ""
    """The real path of its first band."""
    file_version: tuple[int, int] | None = None
    """The size and modification time of that file, which stay the same when it is renamed."""
    footprint: Bounds | None = None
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
        return path in self.patches or path in self.parts

    def overlaps(self, bounds: Bounds) -> bool:
        west, south, east, north = self.bounds
        return west < bounds[2] and south < bounds[3] and east > bounds[0] and north > bounds[1]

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
        return not Path(self.source).exists() or _version_on_disk(Path(self.file)) == (0, 0)

    def _extents_with(self, new: Entry) -> tuple[shapely.Polygon, shapely.Polygon]:
        if self.footprint and new.footprint:
            return shapely.box(*self.footprint), shapely.box(*new.footprint)
        return shapely.box(*self.bounds), shapely.box(*new.bounds)

    def shares_file_with(self, new: Entry) -> bool:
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
        return new.overlaps(((west + east) / 2, (south + north) / 2) * 2)


class _Plan(BaseModel):
    moves: list[str]
    """Paths in the archive, in order. Each is staged under its last name."""
    deletions: list[str]


def day_name(date: dt.date, epsg: int) -> str:
    return f"{date:%Y%j}_{epsg}"


class Day:
    """The ledger of one day and zone. Each entry is a file named by its checksum, so a run parses it only once."""

    def __init__(self, root: Path, name: str, *, durable: bool) -> None:
        self.root = root
        self.name = name
        self.date = dt.datetime.strptime(name[:7], "%Y%j").date()
        self.epsg = int(name[8:])
        self._durable = durable
        self._staging = root / STAGING / name
        self._entries: dict[str, Entry] = {}

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def begin(self) -> None:
        """Catch up with other processes, living or killed. The caller holds the day's lock."""
        if (self._staging / PLAN).exists():
            try:
                plan = _Plan.model_validate_json((self._staging / PLAN).read_bytes())
            except ValidationError as error:
                raise LandgaugeError(
                    f"{self._staging / PLAN} is damaged. Delete it, and ingest that day's scenes again."
                ) from error
            self._carry_out(plan)
        self.discard_staged()
        self._staging.mkdir(parents=True, exist_ok=True)
        folder = self.root / DAYS / self.name
        names = sorted(os.listdir(folder)) if folder.exists() else []  # noqa: PTH208
        self._entries = {
            name: self._entries.get(name) or _read_entry(folder / name)
            for name in names
            if name.endswith(".json") and not name.startswith(".")
        }

    def discard_staged(self) -> None:
        if not (self._staging / PLAN).exists():
            shutil.rmtree(self._staging, ignore_errors=True)

    def staged(self, path: str) -> Path:
        return self._staging / path.rpartition("/")[2]

    def part_path(self, identity: str, path: str) -> str:
        """Give the place in the archive for one scene's own pixels of a patch."""
        return f".ingest/parts/{self.name}/{identity}_{path.rpartition('/')[2]}"

    def part_of(self, entry: Entry, path: str) -> Patch | None:
        """Read one scene's own pixels of a patch, or give None if they are not kept."""
        if path in entry.parts:
            return sound_patch(self.root / self.part_path(entry.identity, path))
        if path not in entry.patches or (patch := sound_patch(self.root / path)) is None:
            return None
        if patch.scenes[0][1] != entry.identity or (entry.is_adopted and len(patch.scenes) > 1):
            return None
        return replace(patch, scenes=patch.scenes[:1])

    def holds_intact(self, entry: Entry) -> bool:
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
        folder = f"{DAYS}/{self.name}"
        moves = list(written)
        if rows:
            # The journal's files are applied in the order of their names.
            counter = self.root / folder / "commits"
            number = int.from_bytes(counter.read_bytes()) + 1 if counter.exists() else 0
            moves += [f"{catalog.JOURNAL}/{self.name}_{number:09}.parquet", f"{folder}/commits"]
            catalog.write_table(self.staged(moves[-2]), rows)
            self.staged(moves[-1]).write_bytes(number.to_bytes(8))
        outgoing = {entry.identity for entry in old}
        deletions = [f"{folder}/{name}" for name, entry in self._entries.items() if entry.identity in outgoing]
        for entry in new:
            text = entry.model_dump_json()
            moves.append(f"{folder}/{digest(text)}.json")
            self.staged(moves[-1]).write_bytes(text.encode())
        plan = _Plan(moves=moves, deletions=sorted({*deleted, *deletions} - set(moves)))
        draft = self._staging / "draft"
        draft.write_bytes(plan.model_dump_json().encode())
        self._flush([draft, *map(self.staged, moves)])
        draft.replace(self._staging / PLAN)
        self._flush([self._staging])
        self._carry_out(plan)

    def _carry_out(self, plan: _Plan) -> None:
        for path in plan.moves:
            _move(self.staged(path), self.root / path)
        self._flush({path.rpartition("/")[0] for path in plan.moves})
        for path in plan.deletions:
            (self.root / path).unlink(missing_ok=True)
            with suppress(OSError):  # a folder that holds anything else stays
                for folder in Path(path).parents[:-1]:
                    (self.root / folder).rmdir()
        (self._staging / PLAN).unlink()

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
