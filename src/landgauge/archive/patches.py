"""One cell on one day: the sensor's own numbers in a GeoTIFF, with what turns them into physical values."""

import datetime as dt
import io
import json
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
from landgauge.raster.geotiff import GeoTags, MapBand, geo_tags

_TIEPOINT = 33922
_SOFTWARE = "landgauge"
_CHECKSUM_LABEL = b"landgauge-crc32:"
_BLANK_CHECKSUM = b"00000000"
_NODATA = {"int16": -32768, "uint16": 0, "float32": np.nan}


@dataclass(frozen=True)
class Calibration:
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    radiance_scales: tuple[float, ...] = ()


@dataclass(frozen=True)
class Patch:
    numbers: np.ndarray
    """(band, row, column). Nodata is the lowest number of an integer type, or NaN."""
    calibration: Calibration
    scenes: tuple[tuple[str, str], ...] = ()
    """The name and the identity of each scene in it."""

    @classmethod
    def rounded(cls, values: np.ndarray, dtype: str, calibration: Calibration) -> Patch:
        """From floats with NaN, which are used up."""
        if dtype != "float32":
            limits = np.iinfo(dtype)
            np.clip(np.rint(values, out=values), limits.min + 1, limits.max, out=values)
            np.fmax(values, np.full(values.shape[-1], limits.min, values.dtype), out=values)
        return cls(values.astype(dtype, copy=False), calibration)

    @property
    def missing(self) -> np.ndarray:
        nodata = _NODATA[self.numbers.dtype.name]
        return np.isnan(self.numbers) if np.isnan(nodata) else self.numbers == nodata

    @property
    def valid(self) -> np.ndarray:
        return ~np.logical_and.reduce(self.missing)

    @cached_property
    def valid_fraction(self) -> float:
        return np.count_nonzero(self.valid) / self.numbers[0].size

    def values(self, *, radiance: bool = False) -> np.ndarray:
        """As float32, NaN at nodata."""
        scales = self.calibration.radiance_scales if radiance else self.calibration.scales
        values = self.numbers.astype(np.float32)
        values *= _per_band(scales)
        if not radiance and any(self.calibration.offsets):
            values += _per_band(self.calibration.offsets)
        if self.numbers.min() == _NODATA[self.numbers.dtype.name]:
            np.copyto(values, np.nan, where=self.missing)
        return values

    def equals(self, other: Patch | None) -> bool:
        return (
            other is not None
            and (self.calibration, self.scenes) == (other.calibration, other.scenes)
            and self.numbers.dtype == other.numbers.dtype
            and np.array_equal(self.numbers, other.numbers, equal_nan=True)
        )

    def filled_from(self, other: Patch) -> Patch:
        """This patch with its gaps taken, all bands together, from the other."""
        numbers, own = other.numbers, self.calibration
        if (other.calibration, numbers.dtype) != (own, self.numbers.dtype):
            counts = (other.values() - _per_band(own.offsets)) / _per_band(own.scales)
            numbers = Patch.rounded(counts, self.numbers.dtype.name, own).numbers
        scenes = tuple(dict.fromkeys(self.scenes + other.scenes))
        return replace(self, numbers=np.where(self.valid, self.numbers, numbers), scenes=scenes)


def stored_type(dtypes: set[str]) -> str:
    """The narrowest type that holds a sensor's numbers and a code for nodata."""
    if dtypes <= {"uint8", "int8", "int16"}:
        return "int16"
    return "uint16" if dtypes <= {"uint8", "uint16"} else "float32"


def write_patch(path: Path, patch: Patch, cell: Cell, day: dt.date, description: ArchiveManifest) -> None:
    """One ZSTD strip a band. Integers are stored as differences along their rows, by TIFF's own predictor."""
    tags = _shared_tags(description, patch.calibration, patch.numbers.dtype.name, cell.epsg, day)
    stored, differs = np.array(patch.numbers, order="C"), patch.numbers.dtype.kind != "f"
    if differs:
        np.subtract(patch.numbers[..., 1:], patch.numbers[..., :-1], out=stored[..., 1:])
    several = len(patch.numbers) > 1
    content = io.BytesIO()
    tifffile.imwrite(
        content,
        (bytes(imagecodecs.zstd_encode(layer, level=1)) for layer in stored),
        shape=patch.numbers.shape if several else patch.numbers.shape[1:],
        dtype=patch.numbers.dtype,
        photometric="minisblack",
        planarconfig="separate" if several else None,
        rowsperstrip=description.size,
        compression="zstd",
        predictor=2 if differs else None,
        description=json.dumps({**vars(patch.calibration), "scenes": patch.scenes}),
        extratags=tags_at(tags, cell, description.cells),
        metadata=None,
        software=_CHECKSUM_LABEL + _BLANK_CHECKSUM,
    )
    with content:
        unsigned = content.getvalue()
    place, checksum = _checksum(unsigned)
    with path.open("wb") as file:
        file.writelines([unsigned[: place.start], checksum, memoryview(unsigned)[place.stop :]])


def tags_at(tags: GeoTags, cell: Cell, cells: CellGrid) -> list[tuple[int, int, int, Any, bool]]:
    """The tags of another cell of the zone, moved to this one. GDAL takes longer to word them than to write a file."""
    corner = (0, 0, 0, cell.col * cells.side_m, cell.row * cells.side_m, 0)
    return list((tags | {_TIEPOINT: (*tags[_TIEPOINT][:3], corner, True)}).values())


def read_patch(path: Path) -> Patch:
    """Read a patch, and refuse it if it differs from what was written."""
    with readable(path):
        content = path.read_bytes()
        has_checksum = _CHECKSUM_LABEL in content
        if has_checksum and not _matches_checksum(content):
            raise ValueError("its checksum differs")
        with io.BytesIO(content) as stream, tifffile.TiffFile(stream) as tiff:
            page = tiff.pages.first
            if not has_checksum and page.software != _SOFTWARE:  # the bare name marks patches from before checksums
                raise ValueError("its checksum is lost")
        stated = json.loads(page.description)
        scenes = tuple(map(tuple, stated.pop("scenes")))
        numbers = np.empty((page.samplesperpixel, page.imagelength, page.imagewidth), page.dtype)
        # The strips follow one another, so one call decodes them all into place.
        strips = memoryview(content)[page.dataoffsets[0] :][: sum(page.databytecounts)]
        if len(imagecodecs.zstd_decode(strips, out=numbers.reshape(-1).view(np.uint8).data)) != numbers.nbytes:
            raise ValueError("it ends early")
        if page.predictor == 2:
            imagecodecs.delta_decode(numbers, axis=-1, out=numbers)
        return Patch(numbers, Calibration(**{key: tuple(values) for key, values in stated.items()}), scenes)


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
    """Tell whether a patch is there and undamaged. One with a checksum need not be decoded for this."""
    with suppress(FileNotFoundError, ValueError):
        return _matches_checksum(path.read_bytes())
    return sound_patch(path) is not None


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
    try:
        yield
    except (OSError, ValueError, RuntimeError, LookupError, TypeError, ArithmeticError, struct.error) as error:
        cause = getattr(error, "strerror", None) or "it is damaged or has been rewritten"
        raise LandgaugeError(
            f"Cannot read the patch {path}: {cause}. Restore it from a copy, or ingest its scene again."
        ) from error


@lru_cache(maxsize=16)
def _shared_tags(
    description: ArchiveManifest, calibration: Calibration, dtype: str, epsg: int, day: dt.date
) -> GeoTags:
    bands = []
    for position, band in enumerate(description.bands):
        stated = {
            "wavelength": band.wavelength_nm,
            "wavelength_units": band.wavelength_nm and "Nanometers",
            "fwhm": band.width_nm,
            "radiance_scale": calibration.radiance_scales and calibration.radiance_scales[position],
        }
        tags = {key: value for key, value in stated.items() if value}
        bands.append(
            MapBand(band.name, description.unit, tags, calibration.scales[position], calibration.offsets[position])
        )
    return geo_tags(description.cells.grid(Cell(epsg, 1, 1)), bands, {"acquisition_date": day}, dtype, _NODATA[dtype])


def _per_band(values: tuple[float, ...]) -> np.ndarray:
    return np.array(values, np.float32)[:, None, None]
