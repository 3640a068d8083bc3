"""One raster file: its header, and stored numbers read safely from any thread."""

import atexit
import math
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from landgauge.errors import LandgaugeError
from landgauge.raster.grid import Grid, Window
from landgauge.raster.header import Header, read_header

RASTER_SUFFIXES = (".tif", ".tiff", ".vrt", ".jp2", ".img", ".asc")
UNDECLARED_FILL = (-9999, -99999, -32768, -32767, 9999, 32767, 65535)
"""What rasters of measurements use for no data without saying so."""
_HUGE = 1e30
_SHARED_LANE = 0
_OPENING = threading.Lock()
_OPEN_FILES = 128  # below macOS's default limit of 256
_LEAST_CACHE_BYTES = 16 << 20
_MOST_CACHE_BYTES = 1 << 30


class RasterFile:
    """A raster by its GDAL name. It holds no open handle, so it can be pickled and shared by threads."""

    def __init__(self, uri: str | os.PathLike[str]) -> None:
        self.uri = os.fspath(uri)

    def __str__(self) -> str:
        return self.uri.removeprefix("/vsizip/").removeprefix("/vsitar/")

    def __getstate__(self) -> dict[str, object]:
        """Another process may work in another folder."""
        return vars(self) | {"uri": self.uri if self.uri.startswith("/vsi") else str(Path(self.uri).absolute())}

    @cached_property
    def header(self) -> Header:
        with self.dataset() as source:
            return read_header(source, self)

    @property
    def grid(self) -> Grid:
        return self.header.grid

    @property
    def paths(self) -> list[Path]:
        """Every file that reading this one touches, such as a VRT's sources."""
        return [Path(name) for name in self.header.files]

    def read(self, indexes: Sequence[int], window: Window) -> np.ndarray:
        """Stored numbers as (band, row, column). The window must lie inside the file."""
        with self.dataset(threading.get_ident() if self._on_whole_blocks(window) else _SHARED_LANE) as source:
            dtypes = {self.header.bands[index - 1].dtype for index in indexes}
            if len(dtypes) == 1:
                return source.read(list(indexes), window=window.ranges)
            return np.stack([source.read(index, window=window.ranges) for index in indexes])

    def read_whole(self) -> np.ndarray:
        """The stored numbers of a file that has one band."""
        with self.dataset() as source:
            return source.read(1)

    def read_values(self, indexes: Sequence[int], window: Window, fill: Iterable[float] = ()) -> np.ndarray:
        """Stored numbers as floats, NaN at nodata, at `fill`, under the mask band and where not finite."""
        stored = self.read(indexes, window)
        with np.errstate(over="ignore"):
            values = stored.astype(np.float32, copy=False)
        for layer, numbers, index in zip(values, stored, indexes, strict=True):
            nodata = self.header.bands[index - 1].nodata
            for code in {*fill, *([] if nodata is None or math.isnan(nodata) else [nodata])}:
                # A whole code is compared as an integer, which spares widening the band.
                with np.errstate(over="ignore"):
                    np.copyto(layer, np.nan, where=numbers == (int(code) if _is_small_whole(code) else code))
            # Infinities, and fill that nobody declared.
            if stored.dtype.kind == "f" and max(np.fmax.reduce(layer, None), -np.fmin.reduce(layer, None)) > _HUGE:
                np.copyto(layer, np.nan, where=np.abs(layer) > _HUGE)
        if self.header.has_mask_band:
            with self.dataset() as source:
                np.copyto(values, np.nan, where=source.read_masks(1, window=window.ranges) == 0)
        return values

    @property
    def is_striped(self) -> bool:
        return self.header.block_shape[1] == self.grid.width

    def row_bytes(self, rows: int) -> int:
        """Decoded size of the stored blocks that a full-width stripe of this many rows can touch."""
        pixel_bytes = sum(np.dtype(band.dtype).itemsize for band in self.header.bands)
        return (rows + self.header.block_shape[0]) * self.grid.width * pixel_bytes

    @contextmanager
    def dataset(self, lane: int | None = None) -> Iterator[rasterio.DatasetReader]:
        """An open dataset for this thread alone, for the length of the block. One with a `lane` is only for pixels.

        GDAL caches decoded blocks per handle. Reads that share blocks therefore take turns in one lane,
        and only reads of whole blocks get a lane of their own and decode in parallel.
        """
        try:
            with _OPENING if lane == _SHARED_LANE else nullcontext():  # or each thread would open its own
                source, lock = _open(self, lane if lane != _SHARED_LANE or self.header.driver == "GTiff" else None)
            with lock:
                yield source
        except (RasterioError, CPLE_BaseError, UnicodeDecodeError) as error:
            if not self.uri.startswith("/vsi") and not Path(self.uri).exists():
                raise LandgaugeError(f"{self} does not exist. Check the path.") from error
            if Path(self.uri).is_dir():
                raise LandgaugeError(f"{self} is a folder. Name one raster, or join them (gdalbuildvrt).") from error
            raise self.unreadable(error) from error

    def unreadable(self, error: Exception) -> LandgaugeError:
        return LandgaugeError(
            f"Cannot read {self}: it is truncated, damaged or not a raster "
            f"({str(error.__cause__ or error).rstrip('.')}). Download or export it again."
        )

    def _on_whole_blocks(self, window: Window) -> bool:
        edges = zip(window[:2], window.shape, self.header.block_shape, self.grid.shape, strict=True)
        return self.header.driver != "VRT" and all(
            start % block == 0 and (length % block == 0 or start + length == size)
            for start, length, block, size in edges
        )


@contextmanager
def reading(cache_bytes: int = 0) -> Iterator[None]:
    """Bound GDAL's block cache, unless the user has set it, and close every file afterwards."""
    size = min(_LEAST_CACHE_BYTES + cache_bytes, _MOST_CACHE_BYTES)
    try:
        with rasterio.Env(**({} if "GDAL_CACHEMAX" in os.environ else {"GDAL_CACHEMAX": size})):
            yield
    finally:
        close_files()


def close_files() -> None:
    _open.cache_clear()


@lru_cache(maxsize=_OPEN_FILES)
def _open(file: RasterFile, lane: int | None) -> tuple[rasterio.DatasetReader, threading.Lock]:
    # A missing CRS is an error where it matters. `catch_warnings` is not safe in threads, and callers reset filters.
    if not warnings.filters or warnings.filters[0][:3] != ("ignore", None, NotGeoreferencedWarning):
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
    unplaced = lane is not None and file.header.driver == "GTiff"  # looking up its CRS is most of opening a file
    options = {"driver": "GTiff", "GEOREF_SOURCES": "NONE"} if unplaced else {}
    return rasterio.open(file.uri, **options), threading.Lock()


def _is_small_whole(code: float) -> bool:
    return float(code).is_integer() and abs(code) < 2**32


atexit.register(close_files)  # closing needs modules that are gone when the cache itself is
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_OPENING.acquire, after_in_parent=_OPENING.release, after_in_child=_OPENING.release)
    os.register_at_fork(after_in_child=close_files)  # a forked handle shares its file position with the parent
