"""Find damage in a map that GDAL would read as data.

Each tile of a map is a ZSTD frame with a checksum, and GDAL verifies it when it decodes the whole tile. That leaves
three gaps, which are closed here. GDAL stops short of the checksum in the bottom row of tiles, it takes a zeroed entry
of the index for an empty tile, and nothing covers the tags.

So each directory has a seal: a private tag with the directory's own offset and the CRC-32 of its other tags. GDAL does
not copy that tag to a new file, and moves any directory that it edits in place, so neither is taken for damage.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tifffile

from landgauge.errors import LandgaugeError

_SEAL = 65211
_LONG = 4
EMPTY_SEAL = (_SEAL, _LONG, 2, (0, 0), True)
_SEAL_ENTRY = struct.pack("<HHI", _SEAL, _LONG, 2)  # how its entry in a directory starts, in BigTIFF too
_FIRST_DIRECTORY_BYTES = 1024
_UNSEALED_TAGS = (_SEAL, 324, 325)  # GDAL updates the offsets and byte counts of tiles where they stand


def seal(path: Path) -> None:
    """Fill in the seals of a finished map."""
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for frame in tiff.pages:
            page = frame.aspage()
            page.tags[_SEAL].overwrite((page.offset % 2**32, _checksum_of_tags(page)))


def verify_map(path: Path, *, every_tile: bool = False) -> None:
    """Refuse a damaged map. Any other file passes, and so does a map without checksums.

    Only the tiles that GDAL does not verify are decoded, unless `every_tile` is set.
    """
    if not _is_sealed(path):
        return
    with _refusing_damage(path), tifffile.TiffFile(path) as tiff:
        for frame in tiff.pages:
            page = frame.aspage()
            if _SEAL not in page.tags:
                continue
            offset, checksum = page.tags[_SEAL].value
            if offset == page.offset % 2**32 and checksum != _checksum_of_tags(page):
                raise ValueError("its tags fail their checksum")
            _verify_tiles(page, every_tile=every_tile)


def _is_sealed(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb", buffering=0) as file:
        return _SEAL_ENTRY in file.read(_FIRST_DIRECTORY_BYTES)


def _checksum_of_tags(page: tifffile.TiffPage) -> int:
    file = page.parent.filehandle
    checksum = 0
    for tag in page.tags:
        if tag.code not in _UNSEALED_TAGS:
            file.seek(tag.valueoffset)
            entry = struct.pack("<HH", tag.code, tag.dtype) + file.read(tag.valuebytecount)
            checksum = zlib.crc32(entry, checksum)
    return checksum


def _verify_tiles(page: tifffile.TiffPage, *, every_tile: bool) -> None:
    index = np.column_stack([page.dataoffsets, page.databytecounts])
    file = page.parent.filehandle
    if not index.all() or index.sum(axis=1).max() > file.size:
        raise ValueError("a tile is missing")
    if not every_tile:
        if page.imagelength % page.tilelength == 0:
            return
        tile_rows = math.ceil(page.imagelength / page.tilelength)
        by_row = index.reshape(page.samplesperpixel, tile_rows, -1, 2)
        index = by_row[:, -1].reshape(-1, 2)
    tile_bytes = page.tilelength * page.tilewidth * page.bitspersample // 8
    for offset, count in index.tolist():
        file.seek(offset)
        decoder = zstd.ZstdDecompressor()
        if len(decoder.decompress(file.read(count), tile_bytes + 1)) != tile_bytes or not decoder.eof:
            raise ValueError("a tile has the wrong length")


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (zstd.ZstdError, ValueError, TypeError, LookupError, ArithmeticError, struct.error) as error:
        cause = "a tile fails its checksum" if isinstance(error, zstd.ZstdError) else error
        raise LandgaugeError(
            f"Cannot read {path}: it is truncated or damaged ({cause}). Restore it from a copy, or make the map again."
        ) from error
