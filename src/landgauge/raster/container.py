"""The GeoTIFF around a map's tiles. GDAL words the geographic tags and tifffile lays out the directories."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import tifffile
from rasterio.io import MemoryFile

from landgauge.raster.checksums import EMPTY_SEAL
from landgauge.raster.grid import Grid
from landgauge.raster.tiles import TILE

_GDAL_METADATA, _GDAL_NODATA = 42112, 42113
_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, _GDAL_METADATA, _GDAL_NODATA)
_CODE_TYPES = ("uint8", "uint16", "int32", "uint32", "int64")
_PALETTE_TYPES = _CODE_TYPES[:2]
_CLASSIC_TIFF_BYTES = 4_000_000_000
GeoTags = dict[int, tuple[int, int, int, Any, bool]]


@dataclass(frozen=True)
class MapBand:
    name: str
    unit: str = ""
    tags: Mapping[str, object] = field(default_factory=dict)
    scale: float = 1.0
    offset: float = 0.0


class MapClass(NamedTuple):
    code: int
    name: str
    colour: tuple[int, int, int]


@dataclass(frozen=True)
class Container:
    """A tiled GeoTIFF with overviews, whose tiles are appended in any order and indexed at the end."""

    grid: Grid
    bands: Sequence[MapBand]
    tags: Mapping[str, object]
    classes: Sequence[MapClass] = ()
    """Those of a class map, whose one band is given to the writer as positions in this list."""

    @property
    def dtype(self) -> str:
        """A class map's is the narrowest that leaves its highest number for nodata."""
        if not (codes := [each.code for each in self.classes]):
            return "float32"
        return next(name for name in _CODE_TYPES if np.iinfo(name).min <= min(codes) <= max(codes) < np.iinfo(name).max)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Rows and columns at full resolution, then of each overview down to one tile."""
        shapes = [self.grid.shape]
        while max(shapes[-1]) > TILE:
            shapes.append((math.ceil(shapes[-1][0] / 2), math.ceil(shapes[-1][1] / 2)))
        return shapes

    def empty_index(self) -> list[np.ndarray]:
        """For each level, (band, tile row, tile column) of (offset, byte count)."""
        return [
            np.zeros((len(self.bands), math.ceil(height / TILE), math.ceil(width / TILE), 2), np.int64)
            for height, width in self.shapes
        ]

    def create(self, path: Path) -> None:
        """Write every directory, with no tiles yet."""
        counts = [level[..., 0].size for level in self.empty_index()]
        tags, colours = self._geo_tags(), self._colours()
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
        with tifffile.TiffFile(path, mode="r+") as tiff:
            for page, level in zip(tiff.pages, index, strict=True):
                tags = page.aspage().tags
                tags["TileOffsets"].overwrite(level[..., 0].ravel().tolist())
                tags["TileByteCounts"].overwrite(level[..., 1].ravel().tolist())

    def write_metadata(self, path: Path) -> None:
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
        """The sidecar in which GDAL and QGIS look for a class map's legend; a GeoTIFF has no place for it."""
        if self.dtype not in _PALETTE_TYPES:
            return None
        names, root = {each.code: each.name for each in self.classes}, Element("PAMDataset")
        listed = SubElement(SubElement(root, "PAMRasterBand", band="1"), "CategoryNames")
        for code in range(max(names) + 1):
            SubElement(listed, "Category").text = names.get(code)
        return tostring(root, "utf-8")


def geo_tags(grid: Grid, bands: Sequence[MapBand], tags: Mapping[str, object], dtype: str, nodata: float) -> GeoTags:
    """The tags that GDAL would write, by code, as tifffile takes them."""
    profile = {"driver": "GTiff", "height": 1, "width": 1, "count": len(bands), "dtype": dtype, "nodata": nodata}
    with MemoryFile() as memory:
        with memory.open(**profile, crs=grid.crs, transform=grid.transform, photometric="minisblack") as sample:
            sample.update_tags(**{key: _encoded_tag(value) for key, value in tags.items()})
            sample.descriptions = [band.name for band in bands]
            sample.units = [band.unit for band in bands]
            sample.scales, sample.offsets = [band.scale for band in bands], [band.offset for band in bands]
            for index, band in enumerate(bands, 1):
                sample.update_tags(index, **band.tags)
        with tifffile.TiffFile(io.BytesIO(memory.read())) as tiff:
            return {
                tag.code: (tag.code, tag.dtype, tag.count, _raw(tag.value), True)
                for tag in tiff.pages.first.tags
                if tag.code in _GEO_TAGS
            }


def decoded_tag(text: str) -> Any:
    """A tag that holds a JSON list or object as that; any other as text."""
    with suppress(ValueError):
        return json.loads(text) if text.startswith(("{", "[")) else text
    return text


def _encoded_tag(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)


def _raw(value: Any) -> Any:
    return value.encode() if isinstance(value, str) else value
