"""One cell on one day: the sensor's own numbers in a GeoTIFF, with what turns them into physical values.

The TIFF tag Software holds two checksums. One is of the whole file. The other is of its numbers and their calibration
alone, so it still holds when GDAL has recompressed the file and copied the tag.
"""

import datetime as dt
import io
import json
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile

from landgauge.archive.cells import Cell, CellGrid
from landgauge.archive.manifest import ArchiveManifest
from landgauge.errors import LandgaugeError
from landgauge.outputs import flush
from landgauge.raster.geotiff import GeoTags, MapBand, geo_tags, small_geotiff

_MIN_EARLY_FLUSH_BYTES = 1 << 18
_TIEPOINT = 33922
_SOFTWARE = "landgauge"
_CHECKSUM_LABEL = b"landgauge-crc32:"
_BLANK_CHECKSUM = b"00000000"
CHECKSUM_TAG = (_CHECKSUM_LABEL + _BLANK_CHECKSUM).decode()
"""The text of the tag Software that `write_with_checksum` fills in."""
_CONTENT_TAG = b" bytes:%010d content:%08x"
_CONTENT_PATTERN = re.compile(r" bytes:(\d{10}) content:([0-9a-f]{8})$")
_NODATA = {"int16": -32768, "uint16": 0, "float32": np.nan}


@dataclass(frozen=True)
class Calibration:
    """Each band's scale and offset to the archive's unit, and for Hyperion its scale to radiance."""

    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    radiance_scales: tuple[float, ...] = ()


@dataclass(frozen=True)
class Patch:
    """The stored numbers of one cell on one day, with their calibration."""

    numbers: np.ndarray
    """(band, row, column). Nodata is the lowest number of an integer type, or NaN."""
    calibration: Calibration
    scenes: tuple[tuple[str, str], ...] = ()
    """The name and the identity of each scene in it."""

    @classmethod
    def rounded(cls, values: np.ndarray, dtype: str, calibration: Calibration) -> Patch:
        """Make a patch from floats that are NaN at nodata. The array is overwritten."""
        if dtype != "float32":
            limits = np.iinfo(dtype)
            np.clip(np.rint(values, out=values), limits.min + 1, limits.max, out=values)
            np.fmax(values, np.full(values.shape[-1], limits.min, values.dtype), out=values)
        return cls(values.astype(dtype, copy=False), calibration)

    @property
    def missing(self) -> np.ndarray:
        """Where each band is nodata."""
        nodata = _NODATA[self.numbers.dtype.name]
        return np.isnan(self.numbers) if np.isnan(nodata) else self.numbers == nodata

    @property
    def valid(self) -> np.ndarray:
        """The pixels at which any band has a value."""
        return ~np.logical_and.reduce(self.missing)

    @cached_property
    def valid_fraction(self) -> float:
        """The fraction of the pixels that are valid."""
        return np.count_nonzero(self.valid) / self.numbers[0].size

    def values(self, *, radiance: bool = False) -> np.ndarray:
        """Return the physical values, or with `radiance` the radiances, as float32 with NaN at nodata."""
        scales = self.calibration.radiance_scales if radiance else self.calibration.scales
        values = self.numbers.astype(np.float32)
        values *= _per_band(scales)
        if not radiance and any(self.calibration.offsets):
            values += _per_band(self.calibration.offsets)
        if self.numbers.min() == _NODATA[self.numbers.dtype.name]:
            np.copyto(values, np.nan, where=self.missing)
        return values

    def equals(self, other: Patch | None) -> bool:
        """Tell whether another patch has the same numbers, calibration and scenes."""
        return (
            other is not None
            and (self.calibration, self.scenes) == (other.calibration, other.scenes)
            and self.numbers.dtype == other.numbers.dtype
            and np.array_equal(self.numbers, other.numbers, equal_nan=True)
        )

    def filled_from(self, other: Patch) -> Patch:
        """Return this patch with its gaps taken, all bands together, from the other."""
        numbers = other.numbers
        own = self.calibration
        if (other.calibration, numbers.dtype) != (own, self.numbers.dtype):
            counts = (other.values() - _per_band(own.offsets)) / _per_band(own.scales)
            numbers = Patch.rounded(counts, self.numbers.dtype.name, own).numbers
        scenes = tuple(dict.fromkeys(self.scenes + other.scenes))
        return replace(self, numbers=np.where(self.valid, self.numbers, numbers), scenes=scenes)


def stored_type(dtypes: set[str]) -> str:
    """Return the narrowest type that holds a sensor's numbers and a code for nodata."""
    if dtypes <= {"uint8", "int8", "int16"}:
        return "int16"
    return "uint16" if dtypes <= {"uint8", "uint16"} else "float32"


def write_patch(path: Path, patch: Patch, cell: Cell, day: dt.date, manifest: ArchiveManifest) -> None:
    """Write a patch with one ZSTD strip for each band. Integers go through TIFF's horizontal predictor."""
    tags = _shared_tags(manifest, patch.calibration, patch.numbers.dtype.name, cell.epsg, day)
    calibration = json.dumps({**vars(patch.calibration), "scenes": patch.scenes})
    blank = _CONTENT_TAG % (0, 0)
    tags_here = tags_at(tags, cell, manifest.cells)
    encoded = small_geotiff(patch.numbers, tags_here, description=calibration, software=CHECKSUM_TAG + blank.decode())
    # The length tells a rewritten file from a damaged one, so the checksum of the content covers it too.
    filled = _CONTENT_TAG % (len(encoded), _content_checksum(patch.numbers, calibration) ^ len(encoded))
    write_with_checksum(path, encoded.replace(blank, filled, 1))


def write_with_checksum(path: Path, content: bytes) -> None:
    """Write a TIFF that holds `CHECKSUM_TAG`, with the CRC-32 of all its other bytes filled in."""
    place, checksum = _checksum(content)
    with path.open("wb") as file:
        file.writelines([content[: place.start], checksum, memoryview(content)[place.stop :]])
    if len(content) >= _MIN_EARLY_FLUSH_BYTES:
        # Other threads are still making patches now, whereas the flush at the commit would hold everything up.
        flush(path)


def tags_at(tags: GeoTags, cell: Cell, cells: CellGrid) -> list[tuple[int, int, int, Any, bool]]:
    """Move the tags of another cell of the zone to this one. GDAL takes longer to make tags than to write a patch."""
    corner = (0, 0, 0, cell.col * cells.side_m, cell.row * cells.side_m, 0)
    return list((tags | {_TIEPOINT: (*tags[_TIEPOINT][:3], corner, True)}).values())


def read_patch(path: Path) -> Patch:
    """Read a patch, and refuse it if it is damaged or its numbers differ from those that were written."""
    with readable(path):
        content = path.read_bytes()
        with io.BytesIO(content) as stream, tifffile.TiffFile(stream) as tiff:
            page = tiff.pages.first
            is_intact = _CHECKSUM_LABEL in content and _matches_checksum(content)
            if is_intact or (page.software == _SOFTWARE and _has_own_layout(page)):
                numbers = _decode_strips(page, content)
            else:
                numbers = _decode_rewritten(page, len(content))
        fields = json.loads(page.description)
        scenes = tuple(map(tuple, fields.pop("scenes")))
        return Patch(numbers, Calibration(**{key: tuple(values) for key, values in fields.items()}), scenes)


def _has_own_layout(page: tifffile.TiffPage) -> bool:
    """Tell whether a page has one ZSTD strip for each band, and each strip follows the last."""
    ends = np.add(page.dataoffsets, page.databytecounts)
    has_band_strips = not page.is_tiled and (page.planarconfig == 2 or page.samplesperpixel == 1)
    is_zstd = page.compression == tifffile.COMPRESSION.ZSTD and page.predictor != 3 and page.parent.byteorder == "<"
    return has_band_strips and is_zstd and np.array_equal(ends[:-1], page.dataoffsets[1:])


def _decode_strips(page: tifffile.TiffPage, content: bytes) -> np.ndarray:
    """Decode a patch that is as `write_patch` left it. Its strips follow one another, so one call decodes them all."""
    numbers = np.empty((page.samplesperpixel, page.imagelength, page.imagewidth), page.dtype)
    start = page.dataoffsets[0]
    strips = memoryview(content)[start : start + sum(page.databytecounts)]
    target = numbers.reshape(-1).view(np.uint8)
    if len(imagecodecs.zstd_decode(strips, out=target.data)) != numbers.nbytes:
        raise ValueError("it ends early")
    if page.predictor == 2:
        imagecodecs.delta_decode(numbers, axis=-1, out=numbers)
    return numbers


def _decode_rewritten(page: tifffile.TiffPage, length: int) -> np.ndarray:
    """Decode a patch that another program has recompressed, and refuse one whose numbers have changed."""
    recorded = _CONTENT_PATTERN.search(page.software)
    is_rewritten = recorded is not None and int(recorded[1]) != length
    if not is_rewritten and page.software != _SOFTWARE:  # the bare name marks patches from before checksums
        raise ValueError("its checksum differs")
    layers = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (plane, row, column, sample), however interleaved
    numbers = np.ascontiguousarray(np.moveaxis(layers, -1, 1)).reshape(-1, page.imagelength, page.imagewidth)
    if recorded and _content_checksum(numbers, page.description) ^ int(recorded[1]) != int(recorded[2], 16):
        raise ValueError("its numbers differ")
    if numbers.dtype.name not in _NODATA:
        raise ValueError("its type differs")
    return numbers


def _content_checksum(numbers: np.ndarray, calibration: str) -> int:
    header = f"{numbers.dtype.name} {numbers.shape} {calibration}".encode()
    flat = np.ascontiguousarray(numbers).reshape(-1)
    return imagecodecs.deflate_crc32(flat.view(np.uint8).data, imagecodecs.deflate_crc32(header))


def scenes_in(path: Path) -> tuple[tuple[str, str], ...]:
    """Read only the name and identity of each scene in a patch."""
    with readable(path), tifffile.TiffFile(path) as tiff:
        return tuple(map(tuple, json.loads(tiff.pages.first.description)["scenes"]))


def sound_patch(path: Path) -> Patch | None:
    """Read a patch, or give None if it is missing or damaged."""
    try:
        return read_patch(path)
    except LandgaugeError as error:
        if isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError):
            raise
        return None


def is_sound(path: Path) -> bool:
    """Tell whether a patch is there and undamaged. One whose checksum holds need not be decoded for this."""
    with suppress(FileNotFoundError, ValueError):
        if _matches_checksum(path.read_bytes()):
            return True
    return sound_patch(path) is not None


def is_altered(content: bytes) -> bool:
    """Tell whether a file from `write_with_checksum` has changed since. A file with no checksum has not."""
    return _CHECKSUM_LABEL in content and not _matches_checksum(content)


def _checksum(content: bytes) -> tuple[slice, bytes]:
    """Give the place of the checksum in a file, and the CRC-32 of all its other bytes in hexadecimal."""
    start = content.index(_CHECKSUM_LABEL) + len(_CHECKSUM_LABEL)
    place = slice(start, start + len(_BLANK_CHECKSUM))
    view = memoryview(content)
    return place, b"%08x" % imagecodecs.deflate_crc32(view[place.stop :], imagecodecs.deflate_crc32(view[:start]))


def _matches_checksum(content: bytes) -> bool:
    place, checksum = _checksum(content)
    return content[place] == checksum


@contextmanager
def readable(path: Path) -> Iterator[None]:
    """Turn any failure to read or decode a patch into one clear error."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, LookupError, TypeError, ArithmeticError, struct.error) as error:
        cause = getattr(error, "strerror", None) or "it is damaged or has been altered"
        raise LandgaugeError(
            f"Cannot read the patch {path}: {cause}. Restore it from a copy, ingest its scene again, or leave it out "
            "with `landgauge ingest -o ARCHIVE`."
        ) from error


@lru_cache(maxsize=16)
def _shared_tags(manifest: ArchiveManifest, calibration: Calibration, dtype: str, epsg: int, day: dt.date) -> GeoTags:
    bands = []
    for position, band in enumerate(manifest.bands):
        optional = {
            "wavelength": band.wavelength_nm,
            "wavelength_units": band.wavelength_nm and "Nanometers",
            "fwhm": band.width_nm,
            "radiance_scale": calibration.radiance_scales and calibration.radiance_scales[position],
        }
        tags = {key: value for key, value in optional.items() if value}
        bands.append(
            MapBand(band.name, manifest.unit, tags, calibration.scales[position], calibration.offsets[position])
        )
    return geo_tags(manifest.cells.grid(Cell(epsg, 1, 1)), bands, {"acquisition_date": day}, dtype, _NODATA[dtype])


def _per_band(values: tuple[float, ...]) -> np.ndarray:
    return np.array(values, np.float32)[:, None, None]
