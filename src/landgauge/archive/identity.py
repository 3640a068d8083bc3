"""How an archive names a scene, and knows it again."""

import datetime as dt
import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from landgauge.archive.cells import CellGrid
from landgauge.archive.patches import Calibration
from landgauge.sensors.folders import file_name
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


def origin(scene: Scene) -> object:
    """A vendor's names are unique, so a product is known again wherever it is moved. A plain raster's are not."""
    first = scene.bands[0].file
    if scene.sensor not in (PLAIN, ENVI):
        # A catalogue calls every date's file B04.tif, so the item's own time tells them apart.
        taken = scene.acquired if isinstance(scene.acquired, dt.datetime) else None
        return scene.sensor, scene.grid.transform[:6], file_name(first).lower(), taken
    return os.path.realpath(str(first)), file_version(Path(str(first)))


def scene_identity(scene: Scene, calibration: Calibration, cells: CellGrid, max_nodata: float) -> str:
    """The code by which patches name the scene. Archives store it, so this text must never change."""
    text = (
        f"({origin(scene)!r}, {scene.acquired!r}, "
        f"Calibration(scales={calibration.scales!r}, offsets={calibration.offsets!r}, "
        f"radiance_scales={calibration.radiance_scales!r}), "
        f"(CellGrid(size={cells.size!r}, resolution={cells.resolution!r}), {float(max_nodata)!r}))"
    )
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def file_version(path: Path) -> tuple[int, int]:
    with suppress(OSError):
        return path.stat().st_size, path.stat().st_mtime_ns
    return 0, 0


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
