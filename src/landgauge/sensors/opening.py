"""From a path to scenes."""

from pathlib import Path

from landgauge import parsing
from landgauge.raster.file import RASTER_SUFFIXES, RasterFile
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.plain import open_plain
from landgauge.sensors.scene import Scene


def open_scenes(paths: parsing.SomePaths, overrides: Overrides) -> list[Scene]:
    """Every scene in these files, folders and archives."""
    files: list[Path] = []
    for path in parsing.paths(paths):
        files += sorted(f for f in path.iterdir() if f.suffix.lower() in RASTER_SUFFIXES) if path.is_dir() else [path]
    return [overrides.apply(open_plain(RasterFile(file), file)) for file in files]
