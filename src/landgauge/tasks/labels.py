"""Files of labels: finding them, the time that each describes, and one cell's label as a GeoTIFF.

`LabelSource` is what a task needs of them. `label_readers` has one for rasters and one for polygons.
"""

import datetime as dt
import io
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import tifffile

from landgauge import parsing
from landgauge.archive.cells import Cell, CellGrid
from landgauge.archive.patches import CHECKSUM_TAG, is_altered, tags_at, write_with_checksum
from landgauge.errors import LandgaugeError
from landgauge.inputs import RASTER_SUFFIXES, VECTOR_SUFFIXES, find_files, is_vector
from landgauge.options.per_command import TaskKind
from landgauge.parsing import Period
from landgauge.raster.geotiff import GeoTags, MapBand, geo_tags, small_geotiff
from landgauge.sensors.dates import date_in_text, dates_in_text, find_date, years_in_text
from landgauge.tasks.definition import Colour
from landgauge.tasks.products import PRODUCTS, LabelProduct

Stamp = tuple[Period, ...]
"""Empty if unknown; one day or one year; or several, such as those before and after a change."""
# The layer of tree cover bears its own year beside that of its release, as in GFC-2023-v1.11_treecover2000.
_LAYER_PATTERN = r"treecover_?(\d{4})(?!\d)"
_PROBED_CELLS = 24


class Label(NamedTuple):
    """One cell's label at one time."""

    values: np.ndarray | None
    """The labels' own codes, or numbers. None where classes overlap, which one raster cannot hold."""
    counts: dict[int, int]
    """Pixels of each code."""
    labelled: int


class LabelSource(Protocol):
    """Labels in parts (files, or polygons of one date). Parts of one time are read together, as tiles."""

    name: str
    stamps: list[Stamp]
    reach: list[np.ndarray]
    """The cells that each part may label."""
    names: Mapping[int, str]
    colours: Mapping[int, Colour]
    kind: TaskKind
    fill: float
    unit: str | None
    dated_by_field: bool
    """Whether the times are in the data, and not guessed from the files' names."""
    nodata: float | None
    """What the files declare."""

    @property
    def notes(self) -> list[str]:
        """The guesses made in reading them."""

    def overlap(self, first: int, second: int) -> bool:
        """Return whether two parts overlap, as two maps do and two tiles of one map do not."""

    def read(self, cell: int, layers: Sequence[Sequence[int]]) -> Iterator[Label]:
        """Put a cell's label together from each group of parts."""

    def extent(self) -> str:
        """Say where the labels lie, for a message."""


def find_labels(labels: parsing.SomePaths, product: LabelProduct | None) -> list[Path]:
    """List the label files. A folder stands for the rasters in it, or failing those for its vector files."""
    files = find_files(labels, (RASTER_SUFFIXES, VECTOR_SUFFIXES, (".zip",)), "label raster or vector file")
    if not files:
        raise LandgaugeError("--labels names no file. Give label rasters or polygons.")
    if product and product.other_layers:
        wanted = [path for path in files if not re.search(product.other_layers, path.name, re.I)]
        if not wanted:
            raise LandgaugeError(
                f"{describe_files(files)} is another layer of {product.name}, not its labels. Give the layer of "
                f"{'loss years' if product.event_epoch else 'classes'}."
            )
        files = wanted
    if len({is_vector(path) for path in files}) > 1:
        raise LandgaugeError(f"{describe_files(files)}: --labels mixes rasters and polygons. Give one or the other.")
    return files


def whole_year(year: int) -> Period:
    """Return the first and the last day of a year."""
    return dt.date(year, 1, 1), dt.date(year, 12, 31)


def stamp_of(
    path: Path,
    product: LabelProduct | None,
    tags: Mapping[str, str],
    descriptions: Sequence[str] = (),
    *,
    is_change: bool = False,
) -> Stamp:
    """Return the time of a file of labels. A full date in a product's name is its release, so only years count."""
    if year := _year_in_product_name(path.name, product, is_change=is_change):
        return (whole_year(year),)
    if product and product.timeless:
        return ()
    folder = path.absolute().parent.name
    if not product:
        days = sorted(set(dates_in_text(path.name)))
        if len(days) == 2:
            return tuple(map(_day, days))
        if day := find_date(path.name, tags):
            return (_day(day),)
        is_named_for_a_day = not any(map(str.isalpha, folder))
        if is_named_for_a_day and not years_in_text(path.name) and (day := date_in_text(folder)):
            return (_day(day),)
    for text in (path.name, *descriptions, folder if folder.isdecimal() else ""):
        if years := years_in_text(text):
            return tuple(map(whole_year, years))
    return ()


def _year_in_product_name(name: str, product: LabelProduct | None, *, is_change: bool) -> int | None:
    """Return the year of a file that is named as its provider names it, even where no product is stated."""
    patterns: list[str | None] = []
    if product:
        for release, year in product.years_by_name.items():
            if release in name.lower():
                return year
        patterns = [product.year_pattern]
    elif not is_change:
        patterns = [_LAYER_PATTERN, *(each.year_pattern for each in PRODUCTS.values() if not each.timeless)]
    for pattern in patterns:
        if pattern and (found := re.search(pattern, name, re.IGNORECASE)):
            if len(found[1]) == 2:
                return dt.date.strptime(found[1], "%y").year
            if years_in_text(found[1]):
                return int(found[1])
    return None


def stamp_in_field(text: str) -> Stamp:
    """Return the day or the year that a polygon's field holds, or nothing if it is neither."""
    if day := date_in_text(text):
        return (_day(day),)
    return (whole_year(int(text)),) if text.isdecimal() and years_in_text(text) else ()


def format_stamp(stamp: Stamp) -> str:
    """Return a time as it is written in the names of label files."""
    return "_".join(str(start if start == end else start.year) for start, end in stamp) or "all"


def _day(moment: dt.date) -> Period:
    day = dt.date(moment.year, moment.month, moment.day)
    return day, day


def count_codes(values: np.ndarray, fill: float) -> Label:
    """Count the pixels of each code in a cell's label. Measurements have no codes to count."""
    if values.dtype.kind == "f":
        return Label(values, {}, int(np.isfinite(values).sum()))
    if values.dtype == np.uint8:
        pixels = np.bincount(values.ravel())
        codes = np.flatnonzero(pixels)
        pixels = pixels[codes]
    else:
        codes, pixels = np.unique(values, return_counts=True)
    counts = dict(zip(codes.tolist(), pixels.tolist(), strict=True))
    unlabelled = counts.pop(int(fill), 0)
    return Label(values, counts, values.size - unlabelled)


def probes(reach: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """Choose a few parts and cells, well spread, from which to tell what kind of labels these are."""
    pairs = [(part, int(cell)) for part, cells in enumerate(reach) for cell in cells[:: len(cells) // 100 + 1]]
    return pairs[:: len(pairs) // _PROBED_CELLS + 1]


def describe_files(files: Sequence[object]) -> str:
    """Name the first of some files, and count the rest."""
    return f"{files[0]} (and {len(files) - 1} more)" if len(files) > 1 else str(files[0])


def write_label(path: Path, values: np.ndarray, fill: float, cell: Cell, cells: CellGrid) -> None:
    """Write one cell's label, with a checksum."""
    tags = tags_at(_zone_tags(cells, cell.epsg, values.dtype.name, fill), cell, cells)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_with_checksum(path, small_geotiff(values, tags, software=CHECKSUM_TAG, compression="deflate", predict=False))


def read_label(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return a label's stored numbers, and where they are fill. One that fails its checksum is refused."""
    try:
        content = path.read_bytes()
        if is_altered(content):
            raise ValueError("its checksum differs")
        with io.BytesIO(content) as stream, tifffile.TiffFile(stream) as file:
            page = file.pages.first
            values = page.asarray().reshape(page.imagelength, page.imagewidth)
            return values, values == float(page.tags.valueof("GDAL_NODATA", "nan"))
    except (OSError, ValueError, RuntimeError, IndexError, struct.error) as error:
        cause = getattr(error, "strerror", None) or "it is damaged or has been altered"
        raise LandgaugeError(f"Cannot read the label {path}: {cause}. Make or download the task again.") from error


@lru_cache(maxsize=128)
def _zone_tags(cells: CellGrid, epsg: int, dtype: str, fill: float) -> GeoTags:
    return geo_tags(cells.grid(Cell(epsg, 1, 1)), [MapBand("")], {}, dtype, fill)
