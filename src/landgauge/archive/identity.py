"""How an archive names a scene, and knows it again."""

import datetime as dt
import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from landgauge.archive.cells import CellGrid
from landgauge.archive.patches import Calibration
from landgauge.errors import LandgaugeError
from landgauge.raster.file import RasterFile
from landgauge.sensors.bands import Band
from landgauge.sensors.folders import file_name
from landgauge.sensors.outlines import Outlines
from landgauge.sensors.plain import PLAIN
from landgauge.sensors.scene import Scene
from landgauge.sensors.vendors.envi import ENVI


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
        if isinstance(layer, Outlines)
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
