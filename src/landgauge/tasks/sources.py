"""What raster and polygon labels have in common, and which files are labels."""

import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.raster.file import RASTER_SUFFIXES
from landgauge.tasks.description import Colour, Kind
from landgauge.tasks.products import Product
from landgauge.tasks.stamps import Stamp
from landgauge.vector.features import split_layer

_VECTOR_SUFFIXES = (".gpkg", ".shp", ".geojson", ".json", ".kml", ".kmz", ".fgb", ".gml", ".zip", ".gdb")
_PROBED_CELLS = 24


class Label(NamedTuple):
    """One cell's label at one time."""

    values: np.ndarray | None
    """The labels' own codes, or numbers. None where classes overlap, which one raster cannot hold."""
    counts: dict[int, int]
    """Pixels of each code."""
    labelled: int


class Source(Protocol):
    """Labels in parts (files, or polygons of one date). Parts of one time are read together, as tiles."""

    name: str
    stamps: list[Stamp]
    reach: list[np.ndarray]
    """The cells that each part may label."""
    names: Mapping[int, str]
    colours: Mapping[int, Colour]
    kind: Kind
    fill: float
    unit: str | None

    def read(self, cell: int, layers: Sequence[Sequence[int]]) -> Iterator[Label]:
        """A label for each group of parts."""

    def extent(self) -> str: ...


def counted(values: np.ndarray, fill: float) -> Label:
    if values.dtype.kind == "f":
        return Label(values, {}, int(np.isfinite(values).sum()))
    if values.dtype == np.uint8:
        codes = np.flatnonzero(pixels := np.bincount(values.ravel()))
        pixels = pixels[codes]
    else:
        codes, pixels = np.unique(values, return_counts=True)
    counts = dict(zip(codes.tolist(), pixels.tolist(), strict=True))
    return Label(values, counts, values.size - counts.pop(int(fill), 0))


def probes(reach: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """A few parts and cells, well spread, from which to tell what kind of labels these are."""
    pairs = [(part, int(cell)) for part, cells in enumerate(reach) for cell in cells[:: len(cells) // 100 + 1]]
    return pairs[:: len(pairs) // _PROBED_CELLS + 1]


def named(files: Sequence[object]) -> str:
    return f"{files[0]}{f' (and {len(files) - 1} more)' * (len(files) > 1)}"


def is_vector(path: Path) -> bool:
    return split_layer(str(path))[0].suffix.lower() in _VECTOR_SUFFIXES


def find_labels(labels: parsing.SomePaths, product: Product | None) -> list[Path]:
    """A folder stands for the rasters in it, or failing those for its vector files."""
    files: list[Path] = []
    for given in parsing.paths(labels):
        for path in [given] if split_layer(str(given))[1] else parsing.expanded(given):
            for file in _inside(path) if path.is_dir() and not is_vector(path) else [path]:
                files += _zipped_rasters(file) or [file]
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
    except zipfile.BadZipFile as error:
        raise LandgaugeError(f"{path} is truncated or is not a zip. Download it again.") from error
    rasters = [each for each in members if each.suffix.lower() in RASTER_SUFFIXES and not each.name.startswith(".")]
    return [Path(f"/vsizip/{{{path.absolute()}}}", each) for each in rasters]
