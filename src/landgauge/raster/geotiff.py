"""Writing GeoTIFFs: maps of any size through `write_map`, and small files as bytes.

A map is tiled, with overviews and statistics. The thread that computed a block also compresses it and builds its
overviews, which GDAL's writer cannot do. GDAL only encodes the geographic tags, and tifffile lays out the directories.
"""

import io
import json
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from compression import zstd
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import repeat
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import tifffile
from rasterio.io import MemoryFile

from landgauge.host import name_objects
from landgauge.outputs import atomic, flushing, scratch_beside, write_whole
from landgauge.raster.checksums import EMPTY_SEAL, seal
from landgauge.raster.grid import Grid, PixelWindow, round_up

TILE = 256
_HALF = TILE // 2
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}
_GDAL_METADATA = 42112
_GDAL_NODATA = 42113
_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, _GDAL_METADATA, _GDAL_NODATA)
_CODE_TYPES = ("uint8", "uint16", "int32", "uint32", "int64")
_PALETTE_TYPES = _CODE_TYPES[:2]
_CLASSIC_TIFF_BYTES = 4_000_000_000
GeoTags = dict[int, tuple[int, int, int, Any, bool]]
_Quarters = dict[tuple[int, int], list[np.ndarray]]
type _TileBytes = bytes | bytearray | memoryview


@dataclass(frozen=True)
class MapBand:
    """What a file that is written says about one of its bands."""

    name: str
    unit: str = ""
    tags: Mapping[str, object] = field(default_factory=dict)
    scale: float = 1.0
    offset: float = 0.0


class MapClass(NamedTuple):
    """One entry in a class map's legend."""

    code: int
    name: str
    colour: tuple[int, int, int]


@contextmanager
def write_map(path: Path, container: GeoTiffContainer, *, cog: bool = False) -> Iterator[MapWriter]:
    """Yield a writer. The map, with its statistics, appears at `path` only if the block succeeds."""
    with atomic(path) as finished, scratch_beside(path) as unordered:
        first = unordered if cog else finished
        container.create(first)
        with first.open("ab") as file, nullcontext() if cog else flushing(finished):
            writer = MapWriter(container, file)
            yield writer
        container = _with_statistics(container, writer.statistics)
        if cog:
            container.create(finished)
            with flushing(finished):
                _copy_smallest_first(unordered, finished, writer.index)
        else:
            container.write_metadata(finished)
        container.write_index(finished, writer.index)
        seal(finished)
    # QGIS would lay the old map's statistics and overviews over this one.
    path.with_name(f"{path.name}.ovr").unlink(missing_ok=True)
    sidecar = path.with_name(f"{path.name}.aux.xml")
    legend = container.category_names()
    if legend:
        write_whole(sidecar, legend)
    else:
        sidecar.unlink(missing_ok=True)


@dataclass(frozen=True)
class GeoTiffContainer:
    """A tiled GeoTIFF with overviews, whose tiles are appended in any order and indexed at the end."""

    grid: Grid
    bands: Sequence[MapBand]
    tags: Mapping[str, object]
    classes: Sequence[MapClass] = ()
    """Those of a class map, whose one band is given to the writer as positions in this list."""

    @property
    def dtype(self) -> str:
        """The type of the pixels. A class map's is the narrowest that leaves its highest number for nodata."""
        codes = [each.code for each in self.classes]
        if not codes:
            return "float32"
        return next(name for name in _CODE_TYPES if np.iinfo(name).min <= min(codes) <= max(codes) < np.iinfo(name).max)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The rows and columns at full resolution, and then of each overview down to one tile."""
        shapes = [self.grid.shape]
        while max(shapes[-1]) > TILE:
            shapes.append((math.ceil(shapes[-1][0] / 2), math.ceil(shapes[-1][1] / 2)))
        return shapes

    def empty_index(self) -> list[np.ndarray]:
        """Return for each level an array (band, tile row, tile column) of (offset, byte count), all zero."""
        return [
            np.zeros((len(self.bands), math.ceil(height / TILE), math.ceil(width / TILE), 2), np.int64)
            for height, width in self.shapes
        ]

    def create(self, path: Path) -> None:
        """Write every directory, with no tiles yet."""
        counts = [level[..., 0].size for level in self.empty_index()]
        tags = self._geo_tags()
        colours = self._colours()
        with tifffile.TiffWriter(path, bigtiff=sum(counts) * TILE * TILE * 4 > _CLASSIC_TIFF_BYTES) as tiff:
            for level, (shape, count) in enumerate(zip(self.shapes, counts, strict=True)):
                tiff.write(
                    repeat(b"", count),
                    shape=(len(self.bands), *shape) if len(self.bands) > 1 else shape,
                    dtype=self.dtype,
                    tile=(TILE, TILE),
                    photometric="minisblack" if colours is None else "palette",
                    colormap=colours,
                    planarconfig="separate" if len(self.bands) > 1 else None,
                    compression="zstd",
                    predictor=None if self.classes else 3,
                    subfiletype=1 if level else 0,
                    extratags=[*(tag for code, tag in tags.items() if not level or code == _GDAL_NODATA), EMPTY_SEAL],
                    metadata=None,
                    software="landgauge",
                )

    def write_index(self, path: Path, index: Sequence[np.ndarray]) -> None:
        """Record where each tile lies in the file."""
        with tifffile.TiffFile(path, mode="r+") as tiff:
            for page, level in zip(tiff.pages, index, strict=True):
                tags = page.aspage().tags
                tags["TileOffsets"].overwrite(level[..., 0].ravel().tolist())
                tags["TileByteCounts"].overwrite(level[..., 1].ravel().tolist())

    def write_metadata(self, path: Path) -> None:
        """Replace the file's GDAL tags with those of this container."""
        with tifffile.TiffFile(path, mode="r+") as tiff:
            tiff.pages.first.tags[_GDAL_METADATA].overwrite(self._geo_tags()[_GDAL_METADATA][3])

    def _geo_tags(self) -> GeoTags:
        names = {"classes": {each.code: each.name for each in self.classes}} if self.classes else {}
        nodata = np.iinfo(self.dtype).max if self.classes else np.nan
        return geo_tags(self.grid, self.bands, {**self.tags, **names}, self.dtype, nodata)

    def _colours(self) -> np.ndarray | None:
        if self.dtype not in _PALETTE_TYPES:
            return None
        colours = np.zeros((3, np.iinfo(self.dtype).max + 1), np.uint16)
        for each in self.classes:
            colours[:, each.code] = np.multiply(each.colour, 257)
        return colours

    def category_names(self) -> bytes | None:
        """Return the sidecar in which GDAL and QGIS look for a class map's legend. A GeoTIFF has no place for it."""
        if self.dtype not in _PALETTE_TYPES:
            return None
        names = {each.code: each.name for each in self.classes}
        root = Element("PAMDataset")
        listed = SubElement(SubElement(root, "PAMRasterBand", band="1"), "CategoryNames")
        for code in range(max(names) + 1):
            SubElement(listed, "Category").text = names.get(code)
        return tostring(root, "utf-8")


class MapWriter:
    """Takes each block of a map once, from any thread. Blocks start on multiples of `TILE`."""

    def __init__(self, container: GeoTiffContainer, file: BinaryIO) -> None:
        self.index = container.empty_index()
        self.statistics = [Statistics(of_classes=bool(container.classes)) for _ in container.bands]
        self._file = file
        self._encode: Callable[[np.ndarray], _TileBytes] = _encode_tile
        self._halve = _thin if container.classes else _halve
        if container.classes:
            codes = [*(each.code for each in container.classes), np.iinfo(container.dtype).max]
            self._encode = partial(_encode_codes, codes=np.array(codes, container.dtype))
        self._lock = threading.Lock()
        self._waiting: dict[tuple[int, int, int], _Quarters] = {}

    def write(self, window: PixelWindow, layers: Sequence[np.ndarray]) -> None:
        """Compress one block, append its tiles, and pass it on to the overviews."""
        statistics = [Statistics.of(layer) for layer in layers]
        with self._lock:
            self.statistics = [old + new for old, new in zip(self.statistics, statistics, strict=True)]
        self._write_level(0, window.row // TILE, window.col // TILE, [_whole_tiles(layer) for layer in layers])

    def _write_level(self, level: int, top: int, left: int, layers: Sequence[np.ndarray]) -> None:
        places = list(np.ndindex(layers[0].shape[0] // TILE, layers[0].shape[1] // TILE))
        tiles = {
            (band, top + row, left + col): self._encode(_square(layer, row, col, TILE))
            for row, col in places
            for band, layer in enumerate(layers)
        }
        with self._lock:
            offset = self._file.tell()
            for place, tile in tiles.items():
                self.index[level][place] = offset, len(tile)
                offset += len(tile)
            self._file.writelines(tiles.values())
        if level + 1 < len(self.index):
            halves = [self._halve(layer) for layer in layers]
            for row, col in places:
                self._pass_up(level, top + row, left + col, [_square(half, row, col, _HALF) for half in halves])

    def _pass_up(self, level: int, row: int, col: int, quarter: list[np.ndarray]) -> None:
        """Hand a halved tile to its overview tile, and write that one once it has all of its quarters."""
        top = row // 2
        left = col // 2
        siblings = self.index[level][0, 2 * top : 2 * top + 2, 2 * left : 2 * left + 2, 0].size
        with self._lock:
            quarters = self._waiting.setdefault((level, top, left), {})
            quarters[row % 2, col % 2] = quarter
            if len(quarters) < siblings:
                return
            del self._waiting[level, top, left]
        parent = np.full((len(quarter), TILE, TILE), np.nan, np.float32)
        for place, layers in quarters.items():
            for target, layer in zip(parent, layers, strict=True):
                _square(target, *place, _HALF)[:] = layer
        self._write_level(level + 1, top, left, list(parent))


@dataclass(frozen=True)
class Statistics:
    """The moments and range of the valid pixels. Those of separate blocks add up."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    minimum: float = math.inf
    maximum: float = -math.inf
    of_classes: bool = False
    """Classes have no mean or range."""

    @classmethod
    def of(cls, layer: np.ndarray) -> Statistics:
        """Measure one block."""
        values = layer.ravel()
        minimum = float(np.fmin.reduce(values))
        maximum = float(np.fmax.reduce(values))
        if math.isnan(minimum):
            return cls()
        count = np.count_nonzero(values == values)
        # Measured from the minimum, which keeps float32 from cancelling and lets fmax turn NaN into 0.
        above = values - minimum
        rows = above.reshape(len(layer), -1)
        np.fmax(rows, np.zeros_like(rows[0]), out=rows)
        total_above = float(np.vecdot(rows, np.ones_like(rows[0])).sum(dtype=float))
        squares_above = float(np.vecdot(rows, rows).sum(dtype=float))
        total = minimum * count + total_above
        squares = squares_above + 2 * minimum * total_above + minimum**2 * count
        return cls(int(count), total, squares, minimum, maximum)

    def __add__(self, other: Statistics) -> Statistics:
        return Statistics(
            self.count + other.count,
            self.total + other.total,
            self.squares + other.squares,
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.of_classes,
        )

    def summary(self, pixels: int) -> dict[str, float]:
        """Return the statistics of a band of this many pixels, under GDAL's names for them."""
        found = {"valid_percent": 100 * self.count / pixels}
        if self.count and not self.of_classes:
            mean = self.total / self.count
            std = math.sqrt(max(self.squares / self.count - mean**2, 0))
            found |= {"minimum": self.minimum, "maximum": self.maximum, "mean": mean, "stddev": std}
        return found


def _with_statistics(container: GeoTiffContainer, statistics: Sequence[Statistics]) -> GeoTiffContainer:
    bands = []
    for band, found in zip(container.bands, statistics, strict=True):
        summary = found.summary(container.grid.window.area)
        tags = {f"STATISTICS_{name.upper()}": value for name, value in summary.items()}
        bands.append(replace(band, tags={**band.tags, **tags}))
    return replace(container, bands=bands)


def _copy_smallest_first(source: Path, target: Path, index: Sequence[np.ndarray]) -> None:
    """Copy compressed tiles in the order that a cloud-optimised GeoTIFF needs, and update `index`."""
    with source.open("rb") as old, target.open("ab") as new:
        for level in reversed(index):
            for row, col in np.ndindex(level.shape[1:3]):
                for entry in level[:, row, col]:
                    old.seek(entry[0])
                    entry[0] = new.tell()
                    new.write(old.read(entry[1]))


def _square(layer: np.ndarray, row: int, col: int, side: int) -> np.ndarray:
    return layer[row * side : (row + 1) * side, col * side : (col + 1) * side]


def _whole_tiles(layer: np.ndarray) -> np.ndarray:
    layer = np.ascontiguousarray(layer, np.float32)
    padding = [(0, round_up(length, TILE) - length) for length in layer.shape]
    if not any(after for _, after in padding):
        return layer
    return np.pad(layer, padding, constant_values=np.nan)


def _encode_tile(tile: np.ndarray) -> _TileBytes:
    """Compress one square tile of float32."""
    words = tile.view(np.uint32)
    if words[0, 0] == words[-1, -1] == words[0, -1] and words.min() == words.max():
        return _encode_constant(int(words[0, 0]))
    return _encode_words(words)


@lru_cache(maxsize=256)
def _encode_constant(word: int) -> _TileBytes:
    return _encode_words(np.full((TILE, TILE), word, np.uint32))


def _encode_words(words: np.ndarray) -> _TileBytes:
    """Apply TIFF's floating-point predictor, several times as fast as imagecodecs does, and then ZSTD."""
    padded = np.zeros(TILE * TILE + 1, np.uint32)
    padded[:-1].reshape(TILE, TILE)[:] = words
    planes = np.empty((TILE, 4, TILE), np.uint8)
    for byte in range(4):
        # Narrowing words that start at this byte picks it out with vector instructions; a strided copy has none.
        shifted = padded.view(np.uint8)[byte : byte + words.nbytes].view(np.uint32)
        planes[:, 3 - byte] = shifted.astype(np.uint8).reshape(TILE, TILE)
    rows = planes.reshape(TILE, -1)
    differences = np.empty_like(rows)
    np.subtract(rows.ravel()[1:], rows.ravel()[:-1], out=differences.ravel()[1:])
    differences[:, 0] = rows[:, 0]
    return _compress(differences)


def _encode_codes(tile: np.ndarray, codes: np.ndarray) -> _TileBytes:
    """Compress one tile of a class map. It holds positions in `codes`, the last of which is for nodata."""
    positions = np.nan_to_num(tile, nan=-1).astype(np.intp)
    return _compress(codes[positions])


def _compress(values: np.ndarray) -> _TileBytes:
    """Return a ZSTD frame that ends in a checksum, which any reader's decoder verifies."""
    return zstd.compress(values.data, options=_ZSTD_OPTIONS)


def _thin(layer: np.ndarray) -> np.ndarray:
    """Return every other pixel, since classes cannot be averaged."""
    return layer[::2, ::2]


def _halve(layer: np.ndarray) -> np.ndarray:
    """Return the mean of each 2 x 2 square, down and then across, skipping missing pixels at each step."""
    pairs = _twice_the_mean(layer[0::2], layer[1::2])
    means = _twice_the_mean(pairs[:, 0::2].copy(), pairs[:, 1::2].copy())
    means *= 0.25
    return means


def _twice_the_mean(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Add two layers, counting one twice where the other is NaN. fmin and fmax need no branch for that."""
    total = np.fmin(first, second)
    total += np.fmax(first, second)
    return total


def geo_tags(grid: Grid, bands: Sequence[MapBand], tags: Mapping[str, object], dtype: str, nodata: float) -> GeoTags:
    """Return the tags that GDAL would write, by code, as tifffile takes them."""
    profile = {"driver": "GTiff", "height": 1, "width": 1, "count": len(bands), "dtype": dtype, "nodata": nodata}
    with MemoryFile() as memory:
        with memory.open(**profile, crs=grid.crs, transform=grid.transform, photometric="minisblack") as sample:
            sample.update_tags(**{key: _encoded_tag(value) for key, value in tags.items()})
            sample.descriptions = [band.name for band in bands]
            sample.units = [band.unit for band in bands]
            sample.scales = [band.scale for band in bands]
            sample.offsets = [band.offset for band in bands]
            for index, band in enumerate(bands, 1):
                sample.update_tags(index, **band.tags)
        with tifffile.TiffFile(io.BytesIO(memory.read())) as tiff:
            return {
                tag.code: (tag.code, tag.dtype, tag.count, _raw(tag.value), True)
                for tag in tiff.pages.first.tags
                if tag.code in _GEO_TAGS
            }


def decoded_tag(text: str) -> Any:
    """Return the list or object in a tag that holds JSON, and any other tag as text."""
    with suppress(ValueError):
        return json.loads(text) if text.startswith(("{", "[")) else text
    return text


def _encoded_tag(value: object) -> str:
    text = json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)
    return name_objects(text)


def _raw(value: Any) -> Any:
    return value.encode() if isinstance(value, str) else value


def small_geotiff(
    values: np.ndarray,
    tags: Sequence[tuple[int, int, int, Any, bool]],
    *,
    description: str | None = None,
    software: str | None = None,
    compression: Literal["zstd", "deflate"] = "zstd",
    predict: bool = True,
) -> bytes:
    """Return a GeoTIFF of one strip a band, for files so many and so small that GDAL would spend its time opening them.

    `values` are (band, row, column) or (row, column), and `tags` come from `geo_tags`. With `predict`, integers are
    stored as differences along their rows, by TIFF's own predictor.
    """
    import imagecodecs

    layers = values.reshape(-1, *values.shape[-2:])
    has_predictor = predict and layers.dtype.kind != "f"
    stored = np.ascontiguousarray(layers)
    if has_predictor:
        # One subtraction along the whole array is several times as fast as one for each row.
        flat = stored.reshape(-1)
        stored = np.empty_like(stored)
        np.subtract(flat[1:], flat[:-1], out=stored.reshape(-1)[1:])
        stored[..., 0] = layers[..., 0]
    encode = imagecodecs.zstd_encode if compression == "zstd" else imagecodecs.zlib_encode
    with io.BytesIO() as content:
        tifffile.imwrite(
            content,
            (bytes(encode(layer, level=1)) for layer in stored),
            shape=layers.shape if len(layers) > 1 else layers.shape[1:],
            dtype=layers.dtype,
            photometric="minisblack",
            planarconfig="separate" if len(layers) > 1 else None,
            rowsperstrip=layers.shape[1],
            compression="zstd" if compression == "zstd" else "zlib",
            predictor=2 if has_predictor else None,
            description=description,
            extratags=tags,
            metadata=None,
            software=software,
        )
        return content.getvalue()


def geotiff_bytes(
    layers: np.ndarray, grid: Grid, options: Mapping[str, object], tags: Mapping[str, str], **properties: object
) -> bytes:
    """Return a GeoTIFF as GDAL writes it. It is built in memory, since GDAL only logs a disk that fills as it closes.

    `options` are rasterio's for creating a file, and `properties` are its dataset's, such as `descriptions`.
    """
    with MemoryFile() as memory:
        with memory.open(
            "GTiff", grid.width, grid.height, len(layers), grid.crs, grid.transform, layers.dtype, **options
        ) as file:
            file.write(layers)
            file.update_tags(**tags)
            for name, value in properties.items():
                setattr(file, name, value)
        return memory.read()
