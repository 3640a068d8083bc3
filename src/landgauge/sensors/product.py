"""What the vendors' readers share in turning a product's files into a scene.

A `ProductReader` is given a `VendorProduct`, makes a band from each `Channel`, and returns `assemble(...)`. On the way
it may read XML, JSON or ODL as `Metadata`, join an image's tiles as a `TiledFile`, and read GML masks.
"""

import datetime as dt
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError, SubElement

import defusedxml.ElementTree
import numpy as np
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from landgauge.raster.file import Header, RasterFile
from landgauge.raster.grid import Grid, PixelWindow, transform_points
from landgauge.sensors.dates import utc
from landgauge.sensors.filesystem import File, Folder
from landgauge.sensors.quality import PolygonQuality, QualityLayer
from landgauge.sensors.scene import BROAD_BANDS_NM, Band, Scene, bands_for, finest_grid

MAX_BYTES = 32 << 20


@dataclass(frozen=True)
class ProductReader:
    """How one kind of product is recognised by its files' names, and opened."""

    pattern: str
    """Matches the whole name, in any case, of each file of a product. Its group `id` tells products apart."""
    open: Callable[[VendorProduct], Scene]
    owns_subfolders: bool = False
    claims: Callable[[VendorProduct], bool] | None = None
    """Says whether files with such names are really this vendor's. If not, they are plain rasters."""


class NoImageError(LandgaugeError):
    """A product holds only pictures or metadata. Among other scenes it is left out, with a note."""


@dataclass(eq=False)
class VendorProduct:
    """The files in one folder that a reader's pattern gives the same id."""

    reader: ProductReader
    folder: Folder
    id: str
    files: list[File] = field(default_factory=list)
    named: list[File] = field(default_factory=list)
    """Those that the user named one by one."""
    acquired: dt.datetime | None = None
    """From a STAC item that lists the files."""

    def find(self, ending: str) -> File | None:
        """Return a file whose name ends with this pattern, preferring one that the user named."""
        pattern = re.compile(f"(?:{ending})$", re.I)
        return next((file for file in self.named + self.files if pattern.search(file.name)), None)

    def need(self, ending: str, expected: str) -> File:
        """Return the file that `find` does, or refuse the product for lacking the one called `expected`."""
        if file := self.find(ending):
            return file
        raise missing_file_error(self.folder, expected)

    def open(self) -> Scene:
        """Open the product with its reader."""
        scene = self.reader.open(self)
        knows_time = isinstance(scene.acquired, dt.datetime)
        return replace(scene, acquired=self.acquired) if self.acquired and not knows_time else scene


class Channel(NamedTuple):
    """A sensor's band, by its common name."""

    name: str
    wavelength_nm: float | None = None
    width_nm: float | None = None

    def band(
        self, file: File | str, index: int = 1, *, scale: float = 1, offset: float = 0, fill: tuple[float, ...] = ()
    ) -> Band:
        """Return this channel as a band of `file`. A string is the name of a file that the product lacks."""
        raster = file.raster if isinstance(file, File) else AbsentFile(file)
        return Band(self.name, raster, index, self.wavelength_nm, self.width_nm, scale, offset, fill)


class AbsentFile(RasterFile):
    """A stand-in for a band's file, until `assemble` records that file as missing."""


def assemble(
    source: File | Folder,
    sensor: str,
    unit: Unit,
    bands: Sequence[Band],
    acquired: dt.date | None,
    *,
    quality: Sequence[QualityLayer] = (),
    absent_mask: str | None = None,
    notes: Sequence[str] = (),
) -> Scene:
    """Make a scene of the bands that are present, on the finest grid of its blue, green, red and near-infrared.

    `absent_mask` names a cloud mask that the product always ships and that is not there.
    """
    present = [band for band in bands if not isinstance(band.file, AbsentFile)]
    if not present:
        raise missing_file_error(source, str((bands_for("red", bands) or bands)[0].file), "and every other band")
    missing = {band.name: str(band.file) for band in bands if isinstance(band.file, AbsentFile)}
    notes = list(notes)
    for name in BROAD_BANDS_NM:
        others = bands_for(name, present)
        gaps = [band for band in bands_for(name, bands) if band.name in missing]
        if name in missing and others:
            notes.append(f"{name} is read from {others[0].name}, because {missing.pop(name)} is not here.")
        elif gaps:
            missing[name] = str(gaps[0].file)
    broad = [band for name in BROAD_BANDS_NM for band in bands_for(name, present)[:1]]
    if absent_mask and len(broad) == len(BROAD_BANDS_NM):
        raise missing_file_error(source, absent_mask, "without which clouds would be mapped as ground")
    if absent_mask:  # so few bands were picked on purpose
        notes.append(f"Clouds are not masked, because {absent_mask} is not here.")
    grids = [band.file.grid for band in broad or present[:1]]
    return Scene(
        source.origin if isinstance(source, File) else source.archive or source.path,
        sensor,
        finest_grid(grids).north_up(),
        tuple(present),
        unit,
        acquired,
        tuple(quality),
        notes=tuple(notes),
        missing_files=tuple(missing.items()),
    )


def missing_file_error(source: object, name: str, consequence: str = "") -> LandgaugeError:
    """Return the error for a product that lacks a file."""
    cause = ", ".join(filter(None, (f"{source} lacks the file {name}", consequence)))
    return LandgaugeError(f"{cause}. Download what is missing into the product's folder.")


def require_band_count(file: File, *counts: int) -> int:
    """Return the number of bands in a file, which must be one of `counts`."""
    count = len(file.raster.header.bands)
    if count not in counts:
        raise LandgaugeError(
            f"{file} has {count} bands, where this product has {' or '.join(map(str, counts))}, so their order is "
            "unknown. Use the vendor's file, or rename this one and give --bands and --scale."
        )
    return count


def sun_sine(metadata: Metadata) -> float:
    """Return the sine of `SUN_ELEVATION`, by which reflectance at the top of the atmosphere is divided."""
    elevation = metadata.number("SUN_ELEVATION")
    if not 0 < elevation <= 90:
        raise LandgaugeError(
            f"{metadata.file} gives a sun elevation of {elevation:g} degrees, so the scene has no reflectance. "
            "Use one taken in daylight."
        )
    return math.sin(math.radians(elevation))


def reflectance_per_radiance(irradiance: float, sun_sine: float, day: dt.date) -> float:
    """Return pi d^2 / (E sin e), for the band's solar irradiance E at 1 AU and that day's Earth-Sun distance d."""
    distance_au = 1 - 0.01672 * math.cos(0.017202 * (day.timetuple().tm_yday - 4))
    return math.pi * distance_au**2 / (irradiance * sun_sine)


@dataclass(frozen=True)
class Metadata:
    """One element of a metadata file, whose errors name the file.

    Paths such as `GROUP/KEY` match at any depth below it, without namespaces.
    """

    file: File
    kind: str
    element: Element

    def all(self, path: str) -> list[Metadata]:
        """Return every element at `path`."""
        return [Metadata(self.file, self.kind, element) for element in self.element.iterfind(f".//{path}")]

    def one(self, path: str) -> Metadata:
        """Return the first element at `path`, which must exist."""
        if found := self.all(path):
            return found[0]
        raise self.invalid(f"it has no {path}")

    def get(self, path: str) -> str:
        """Return the text at `path`, or an empty string."""
        return (self.element.findtext(f".//{path}") or "").strip()

    def text(self, path: str) -> str:
        """Return the text at `path`, which must not be empty."""
        if text := self.get(path):
            return text
        raise self.invalid(f"it has no {path}")

    def number(self, path: str, above: float = -math.inf) -> float:
        """Return the finite number at `path`, which must be greater than `above`."""
        with parsing_as(self.file, self.kind):
            number = float(self.text(path))
        if not above < number < math.inf:
            raise self.invalid(f"its {path} is {number:g}")
        return number

    def time(self, *paths: str) -> dt.datetime:
        """Return the UTC time in one ISO timestamp, or in a date and a time of day."""
        with parsing_as(self.file, self.kind):
            return utc("T".join(map(self.text, paths)))

    def invalid(self, reason: str) -> LandgaugeError:
        """Return the error that says why the file is not of its kind."""
        return wrong_kind_error(self.file, self.kind, reason)


def read_metadata(file: File, kind: str, root: str) -> Metadata:
    """Parse XML, JSON or ODL. `kind` says what the file should be, and `root` how its top element's name ends."""
    with parsing_as(file, kind):
        content = read_bounded(file)
        if file.suffix == ".json":
            top = _from_json(Element("document"), json.loads(content))[0]
        elif file.suffix == ".txt":
            top = _from_odl(content.decode("utf-8-sig"))
        else:
            top = defusedxml.ElementTree.fromstring(content)
            for element in top.iter():
                element.tag = element.tag.rpartition("}")[2]
    if not top.tag.endswith(root):
        raise wrong_kind_error(file, kind, f"it starts with {top.tag[:40]}, not {root}")
    return Metadata(file, kind, top)


def read_bounded(file: File) -> bytes:
    """Return a metadata file's content, unless it is too large to be one."""
    try:
        if file.size > MAX_BYTES:
            raise LandgaugeError(
                f"{file} is larger than the limit of {MAX_BYTES >> 20} MiB for a metadata file, "
                "so it is not the vendor's. Download it again."
            )
        return file.read_bytes()
    except OSError as error:
        raise LandgaugeError(f"Cannot read {file}: {error.strerror}. Check the file and its permissions.") from error


@contextmanager
def parsing_as(file: File, kind: str) -> Iterator[None]:
    """Report a failure to parse or convert as the file not being of this kind."""
    try:
        yield
    except (ValueError, LookupError, ParseError, RecursionError, OverflowError) as error:
        raise wrong_kind_error(file, kind, str(error)[:120]) from error


def wrong_kind_error(file: File, kind: str, reason: str) -> LandgaugeError:
    """Return the error for a file that is not what its name says."""
    return LandgaugeError(f"{file} is not {kind}: {reason}. Download it again, unchanged.")


def _from_json(element: Element, value: Any) -> Element:
    if isinstance(value, dict):
        for key, child in value.items():
            _from_json(SubElement(element, key), child)
    else:
        element.text = str(value)
    return element


def _from_odl(text: str) -> Element:
    groups = [Element("document")]
    for line in text.splitlines():
        key, equals, value = (part.strip(' \t"') for part in line.partition("="))
        if key == "GROUP":
            groups.append(SubElement(groups[-1], value))
        elif key == "END_GROUP":
            groups.pop()
        elif equals:
            SubElement(groups[-1], key).text = value
    if len(groups) != 1 or not len(groups[0]):
        raise ValueError("it has no complete GROUP")
    return groups[0][0]


class TiledFile(RasterFile):
    """An image that its vendor cut into several files, read as one."""

    def __init__(self, tiles: Sequence[RasterFile]) -> None:
        super().__init__(tiles[0].uri)
        places = [self._place(tile, tiles[0]) for tile in tiles]
        self._whole = reduce(PixelWindow.union, places)
        self._tiles = [
            (tile, PixelWindow(place.row - self._whole.row, place.col - self._whole.col, *place.shape))
            for tile, place in zip(tiles, places, strict=True)
        ]

    def __str__(self) -> str:
        return str(self._tiles[0][0])

    @cached_property
    def header(self) -> Header:
        """The first tile's header, with the grid of the whole image."""
        first = self._tiles[0][0].header
        files = tuple(tile.uri for tile, _ in self._tiles)
        return replace(first, grid=first.grid[self._whole], files=files, has_mask_band=False)

    def read(self, indexes: Sequence[int], window: PixelWindow) -> np.ndarray:
        """Read stored numbers as (band, row, column), with 0 where there is no tile."""
        numbers = np.zeros((len(indexes), *window.shape), self.header.bands[0].dtype)
        for tile, place in self._tiles:
            if part := window.intersection(place):
                inside = PixelWindow(part.row - place.row, part.col - place.col, *part.shape)
                part.view(numbers, window)[:] = tile.read(indexes, inside)
        return numbers

    def close(self) -> None:
        """Close every tile."""
        for tile, _ in self._tiles:
            tile.close()

    @staticmethod
    def _place(tile: RasterFile, first: RasterFile) -> PixelWindow:
        place = first.grid.aligned_window(tile.grid)
        if place is None or len(tile.header.bands) != len(first.header.bands):
            raise LandgaugeError(f"{tile} differs from {first} in its grid or its bands. Download the product again.")
        return place


def read_outlines(file: File, grid: Grid, *, inside: int, outside: int) -> list[PolygonQuality]:
    """Read a mask of GML polygons as one layer in the CRS of `grid`, or as none if it is empty."""
    mask = read_metadata(file, "a GML mask", "Mask")
    polygons = mask.all("Polygon")
    if not polygons:
        return []
    system = next(filter(None, (element.get("srsName") for element in mask.element.iter())), "")
    # The EPSG code ends a URN, but SPOT writes it first: "32749 WGS84/UTM 49S (S. hemisphere - 108E to 114E)".
    code = re.match(r"\s*(\d{4,5})(?!\S)", system) or re.search(r"[:#/](\d{4,5})$", system)
    if code is None:
        raise mask.invalid(f"its coordinates are in {system or 'no stated system'}, not on a map")
    with parsing_as(file, mask.kind):
        crs = CRS.from_epsg(int(code[1]))
        shapes = tuple(tuple(_ring(ring, crs, grid) for ring in polygon.all("posList")) for polygon in polygons)
        bounds = np.array([[*rings[0].min(axis=0), *rings[0].max(axis=0)] for rings in shapes])
    return [PolygonQuality(shapes, bounds, inside, outside)]


def _ring(positions: Metadata, crs: CRS, grid: Grid) -> np.ndarray:
    numbers = np.array((positions.element.text or "").split(), float)
    xs, ys = numbers.reshape(-1, int(positions.element.get("srsDimension", 2))).T[:2]
    if len(xs) < 4:
        raise ValueError("a ring has fewer than four points")
    if crs.is_geographic:
        # GML writers disagree on which comes first, so take the order that lies nearer to the scene.
        (lon,), (lat,) = grid.lonlat([grid.width / 2], [grid.height / 2])
        if np.hypot(ys[0] - lon, xs[0] - lat) < np.hypot(xs[0] - lon, ys[0] - lat):
            xs, ys = ys, xs
    return np.column_stack(transform_points(crs, grid.crs, xs, ys))
