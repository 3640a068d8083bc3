"""Which files are labels."""

import os
import re
import zipfile
from pathlib import Path

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.raster.file import RASTER_SUFFIXES
from landgauge.tasks.products import Product
from landgauge.tasks.sources import named
from landgauge.vector.features import split_layer

_VECTOR_SUFFIXES = (".gpkg", ".shp", ".geojson", ".json", ".kml", ".kmz", ".fgb", ".gml", ".zip", ".gdb")
_SIDECARS = (".xml", ".ovr", ".msk", ".prj", ".tfw", ".dbf", ".shx", ".cpg", ".md", ".txt", ".pdf", ".qml", ".clr")


def is_vector(path: Path) -> bool:
    return split_layer(str(path))[0].suffix.lower() in _VECTOR_SUFFIXES


def find_labels(labels: parsing.SomePaths, product: Product | None) -> list[Path]:
    """A folder stands for the rasters in it, or failing those for its vector files."""
    files: list[Path] = []
    for given in parsing.paths(labels):
        for path in [given] if split_layer(str(given))[1] else parsing.expanded(given):
            for file in _inside(path) if path.is_dir() and not is_vector(path) else [path]:
                files += _zipped_rasters(file) or [file]
    files = [path for path in files if not path.name.lower().endswith(_SIDECARS)] or files  # as `folder/*` names
    if not files:
        raise LandgaugeError("--labels names no file. Give label rasters or polygons.")
    if product and product.other_layers:
        wanted = [path for path in files if not re.search(product.other_layers, path.name, re.I)]
        if not wanted:
            raise LandgaugeError(
                f"{named(files)} is another layer of {product.name}, not its labels. Give the layer of "
                f"{'loss years' if product.event_epoch else 'classes'}."
            )
        files = wanted
    if len({is_vector(path) for path in files}) > 1:
        raise LandgaugeError(f"{named(files)}: --labels mixes rasters and polygons. Give one or the other.")
    return list({os.path.normpath(path): path for path in files}.values())


def _inside(folder: Path) -> list[Path]:
    visible = [
        path for path in sorted(folder.rglob("*")) if not any(part[0] == "." for part in path.relative_to(folder).parts)
    ]
    for suffixes in (RASTER_SUFFIXES, set(_VECTOR_SUFFIXES) - {".json", ".zip"}, (".zip",)):
        if found := [path for path in visible if path.suffix.lower() in suffixes]:
            return found
    raise LandgaugeError(f"{folder} holds no label raster or vector file. Check the path.")


def _zipped_rasters(path: Path) -> list[Path]:
    if path.suffix.lower() != ".zip":
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            members = [Path(name) for name in sorted(archive.namelist())]
    except (zipfile.BadZipFile, OSError) as error:
        raise LandgaugeError(f"Cannot read {path}: it is truncated, locked or not a zip. Download it again.") from error
    rasters = [each for each in members if each.suffix.lower() in RASTER_SUFFIXES and not each.name.startswith(".")]
    return [Path(f"/vsizip/{{{path.absolute()}}}", each) for each in rasters]
