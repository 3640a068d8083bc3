"""One raster file: its header, and its stored numbers, read safely from any thread."""

import math
import os
import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import rasterio
from rasterio import env
from rasterio.crs import CRS
from rasterio.enums import MaskFlags
from rasterio.errors import CRSError, NotGeoreferencedWarning

from landgauge import host
from landgauge.claims import Snapshot
from landgauge.errors import LandgaugeError
from landgauge.raster.checksums import verify_map
from landgauge.raster.grid import GDAL_ERRORS, Grid, PixelWindow

SOURCE_NAME_TAG = "source_file_name"
"""The tag of an array that names the file which it was opened from, since that name may hold its date."""
_READ_ERRORS: tuple[type[Exception], ...] = (*GDAL_ERRORS, UnicodeDecodeError)
_MAX_MAGNITUDE = 1e30
_SHARED_LANE = 0
_OPENING = threading.Lock()
_MAX_HANDLES = 128
_MAX_VRT_SOURCES = 100  # GDAL's own default for the sources that it keeps open
_VSI_PREFIXES = re.compile(r"^(/vsi(zip|tar|gzip)/|/vsisubfile/\w+,)+")
_SUBDATASET = re.compile(r'\w+:"(.+)":.*')
_MIN_CACHE_BYTES = 16 << 20
_MAX_CACHE_BYTES = 1 << 30

type _Handle = tuple[rasterio.DatasetReader, threading.Lock]
_handles: OrderedDict[tuple[int, int | None], _Handle] = OrderedDict()
"""The open datasets by their file's `id` and their lane, least recently used first.

One that is dropped closes when its last reader lets go of it, so no thread can close a dataset under another.
"""
_watched_files: weakref.WeakSet[RasterFile] = weakref.WeakSet()
_gdal_cache = host.SharedSetting[int](
    partial(env.get_gdal_config, "GDAL_CACHEMAX"), partial(env.set_gdal_config, "GDAL_CACHEMAX"), max
)


@dataclass(frozen=True)
class BandHeader:
    """What a file says about one of its bands."""

    index: int
    description: str
    dtype: str
    nodata: float | None
    scale: float
    offset: float
    unit: str
    tags: dict[str, str]
    colour: str
    """GDAL's colour interpretation in lower case, such as `red`, `alpha`, `palette`, `gray` or `undefined`."""

    @property
    def is_alpha(self) -> bool:
        """Whether the band is transparency."""
        return self.colour == "alpha"


@dataclass(frozen=True)
class Header:
    """What a raster file says about itself, short of its pixels."""

    driver: str
    grid: Grid
    bands: tuple[BandHeader, ...]
    tags: dict[str, str]
    block_shape: tuple[int, int]
    has_mask_band: bool
    files: tuple[str, ...]


class RasterFile:
    """A raster by its GDAL name. It holds no open handle, so it can be pickled and shared by threads."""

    _snapshot: Snapshot | None = None
    """The files behind this raster, as they were when it was first opened."""

    def __init__(self, uri: str | os.PathLike[str]) -> None:
        self.uri = os.fspath(uri)

    def __str__(self) -> str:
        return self.uri.removeprefix("/vsizip/").removeprefix("/vsitar/")

    def __getstate__(self) -> dict[str, object]:
        """Pickle by absolute name, since another process may work in another folder or on another machine."""
        uri = self.uri if self.uri.startswith("/vsi") else str(Path(self.uri).absolute())
        return vars(self) | {"uri": uri, "_snapshot": None}

    @cached_property
    def header(self) -> Header:
        """What the file says about itself and its bands."""
        with self.dataset() as source, host.ignoring_warnings(NotGeoreferencedWarning):
            return _read_header(source, self)

    @property
    def grid(self) -> Grid:
        """Where its pixels lie."""
        return self.header.grid

    @property
    def paths(self) -> list[Path]:
        """Every file that reading this one touches, such as a VRT's sources."""
        return [Path(name) for name in self.header.files]

    def read(self, indexes: Sequence[int], window: PixelWindow) -> np.ndarray:
        """Return stored numbers as (band, row, column). The window must lie inside the file."""
        lane = threading.get_ident() if self._on_whole_blocks(window) else _SHARED_LANE
        with self.dataset(lane) as source:
            dtypes = {self.header.bands[index - 1].dtype for index in indexes}
            if len(dtypes) == 1:
                return source.read(list(indexes), window=window.ranges)
            return np.stack([source.read(index, window=window.ranges) for index in indexes])

    def read_whole(self) -> np.ndarray:
        """Return the stored numbers of a file that has one band."""
        with self.dataset() as source:
            return source.read(1)

    def read_values(self, indexes: Sequence[int], window: PixelWindow, fill: Iterable[float] = ()) -> np.ndarray:
        """Return stored numbers as floats, NaN at nodata, at `fill`, under the mask band and where not finite."""
        stored = self.read(indexes, window)
        with np.errstate(over="ignore"):
            values = stored.astype(np.float32, copy=False)
        for layer, numbers, index in zip(values, stored, indexes, strict=True):
            nodata = self.header.bands[index - 1].nodata
            codes = set(fill)
            if nodata is not None and not math.isnan(nodata):
                codes.add(nodata)
            for code in codes:
                # A whole code is compared as an integer, which spares widening the band.
                with np.errstate(over="ignore"):
                    np.copyto(layer, np.nan, where=numbers == (int(code) if _is_small_whole(code) else code))
            # Infinities, and fill that nobody declared.
            if (
                stored.dtype.kind == "f"
                and max(np.fmax.reduce(layer, None), -np.fmin.reduce(layer, None)) > _MAX_MAGNITUDE
            ):
                np.copyto(layer, np.nan, where=np.abs(layer) > _MAX_MAGNITUDE)
        if self.header.has_mask_band:
            with self.dataset() as source:
                np.copyto(values, np.nan, where=source.read_masks(1, window=window.ranges) == 0)
        return values

    @property
    def is_striped(self) -> bool:
        """Whether the file is stored in strips of its full width."""
        return self.header.block_shape[1] == self.grid.width

    def row_bytes(self, rows: int) -> int:
        """Return the decoded size of the stored blocks that a full-width stripe of this many rows can touch."""
        pixel_bytes = sum(np.dtype(band.dtype).itemsize for band in self.header.bands)
        return (rows + self.header.block_shape[0]) * self.grid.width * pixel_bytes

    @contextmanager
    def dataset(self, lane: int | None = None) -> Iterator[rasterio.DatasetReader]:
        """Yield an open dataset for this thread alone. One with a `lane` is only for reading pixels.

        GDAL caches decoded blocks per handle. Reads that share blocks therefore take turns in one lane,
        and only reads of whole blocks get a lane of their own and decode in parallel.
        """
        try:
            if lane == _SHARED_LANE:
                with _OPENING:  # or each thread would open its own
                    source, lock = _open(self, lane if self.header.driver == "GTiff" else None)
            else:
                source, lock = _open(self, lane)
            if self._snapshot:
                self._snapshot.watch()
            with lock:
                yield source
        except _READ_ERRORS as error:
            if self._snapshot:
                self._snapshot.require_unchanged()
            if not self.uri.startswith("/vsi") and not Path(self.uri).exists():
                raise LandgaugeError(f"{self} does not exist. Check the path.") from error
            if Path(self.uri).is_dir():
                raise LandgaugeError(f"{self} is a folder. Name one raster, or join them (gdalbuildvrt).") from error
            raise self.unreadable(error) from error

    def close(self) -> None:
        """Close this file's datasets. A read that is under way finishes, and a later one opens the file again."""
        _drop_handles(id(self))

    def unreadable(self, error: Exception) -> LandgaugeError:
        """Return the error that explains a failure to read the file."""
        if host.is_out_of_files(error):
            return host.out_of_files_error()
        return LandgaugeError(
            f"Cannot read {self}: it is truncated, damaged or not a raster "
            f"({str(error.__cause__ or error).rstrip('.')}). Download or export it again."
        )

    def _open_dataset(self, options: dict[str, str]) -> rasterio.DatasetReader:
        """Open the file, which must be the one that any earlier handle read."""
        if self._snapshot:
            source = rasterio.open(self.uri, **options)
            if source.driver != "VRT":  # its sources are many, and the command checks them at its end
                self._snapshot.require_unchanged()
            return source
        snapshot = Snapshot(_files_on_disk(self.uri))
        snapshot.watch()
        source = rasterio.open(self.uri, **options)
        names = [self.uri] if source.driver in ("GTiff", "Zarr") else list(_parts(source, {self.uri}))
        for name in names:
            snapshot.add(Path(name).rglob("*") if source.driver == "Zarr" else _files_on_disk(name))
            if source.driver == "GTiff" or name.lower().endswith((".tif", ".tiff")):
                verify_map(Path(name))
        self._snapshot = snapshot
        return source

    def _on_whole_blocks(self, window: PixelWindow) -> bool:
        edges = zip(window[:2], window.shape, self.header.block_shape, self.grid.shape, strict=True)
        return self.header.driver != "VRT" and all(
            start % block == 0 and (length % block == 0 or start + length == size)
            for start, length, block, size in edges
        )


@contextmanager
def reading(cache_bytes: int = 0) -> Iterator[None]:
    """Bound GDAL's block cache and its open VRT sources for the block, and then close the files that it opened.

    A bound that the user has set is kept. So is the cache of a program with other threads, which share it.
    """
    set_by_user = {*os.environ, *(env.getenv() if env.hasenv() else ())}
    max_sources = max(host.open_file_limit() // 5, 2)
    settings = {}
    if max_sources < _MAX_VRT_SOURCES and "GDAL_MAX_DATASET_POOL_SIZE" not in set_by_user:
        settings["GDAL_MAX_DATASET_POOL_SIZE"] = max_sources
    with ExitStack() as stack:
        stack.enter_context(rasterio.Env(**settings))
        if "GDAL_CACHEMAX" not in set_by_user and host.has_process_to_itself():
            stack.enter_context(_gdal_cache.held(min(_MIN_CACHE_BYTES + cache_bytes, _MAX_CACHE_BYTES)))
        stack.enter_context(host.closing_files())
        yield


def require_georeferencing(grid: Grid, name: object) -> None:
    """Refuse a raster that does not say where it lies."""
    if grid.crs is None:
        raise LandgaugeError(
            f"{name} is not on a map grid: it has no CRS or no pixel size. Assign them (gdal_edit, or a world file "
            "and a .prj of the same name), or orthorectify it from its control points (gdalwarp)."
        )


def max_handles() -> int:
    """Return how many datasets stay open. Each may hold a mask file too, and the rest of the program needs some."""
    return min(max(host.open_file_limit() // 4 - 4, 1), _MAX_HANDLES)


def _read_header(source: rasterio.DatasetReader, name: object) -> Header:
    """Return the header of an open dataset. `name` is what messages call it."""
    crs = None if source.transform.is_identity else source.crs or _sidecar_crs(source)
    properties = zip(
        source.indexes,
        source.descriptions,
        source.dtypes,
        source.nodatavals,
        source.scales,
        source.offsets,
        source.units,
        source.colorinterp,
        strict=True,
    )
    bands = tuple(
        BandHeader(
            index,
            description or "",
            dtype,
            nodata,
            scale,
            offset,
            unit or "",
            {**source.tags(index, ns="IMAGERY"), **source.tags(index)},
            colour.name.lower(),
        )
        for index, description, dtype, nodata, scale, offset, unit, colour in properties
    )
    if not bands:
        raise LandgaugeError(f"{name} holds no raster bands. Export the bands you want as a GeoTIFF.")
    return Header(
        source.driver,
        Grid(crs, source.transform, source.height, source.width),
        bands,
        source.tags(),
        _stored_block_shape(source),
        source.mask_flag_enums[0] == [MaskFlags.per_dataset],
        tuple(source.files),
    )


def _sidecar_crs(source: rasterio.DatasetReader) -> CRS | None:
    """Return the CRS in the `.prj` beside a raster. GDAL reads a TIFF's world file, but not its `.prj`."""
    stem = os.path.splitext(source.name)[0]  # noqa: PTH122, since Path would fold the // of a name inside a zip
    for sidecar in (f"{stem}.prj", f"{stem}.PRJ", f"{source.name}.prj"):
        if not (sidecar.startswith("/vsi") or Path(sidecar).is_file()):
            continue
        try:
            crs = CRS.from_user_input(sidecar if sidecar.startswith("/vsi") else str(Path(sidecar).absolute()))
        except CRSError as error:
            if sidecar.startswith("/vsi"):
                continue
            raise LandgaugeError(
                f"{sidecar} does not hold a CRS. Export it again, or assign the raster's CRS (gdal_edit -a_srs)."
            ) from error
        # ESRI's wording has no EPSG code, without which it would not equal the same CRS in another file.
        code = crs.to_epsg(confidence_threshold=100)
        return CRS.from_epsg(code) if code else crs
    return None


def _stored_block_shape(source: rasterio.DatasetReader) -> tuple[int, int]:
    """Return the shape of what must be decoded at once. For a VRT, that is its first source's block."""
    sources = [name for name in source.files[1:] if name.lower().endswith((".tif", ".tiff", ".jp2"))]
    if source.driver == "VRT" and sources and Path(sources[0]).is_file():
        with rasterio.open(sources[0]) as first:
            return first.block_shapes[0]
    return source.block_shapes[0]


def _open(file: RasterFile, lane: int | None) -> _Handle:
    """Return the file's dataset in this lane, opening it if need be."""
    key = (id(file), lane)
    with suppress(KeyError):
        _handles.move_to_end(key)
        return _handles[key]
    options = {}
    if lane is not None and file.header.driver == "GTiff":
        options = {"driver": "GTiff", "GEOREF_SOURCES": "NONE"}  # looking up its CRS is most of opening a file
    with host.ignoring_warnings(NotGeoreferencedWarning):  # a missing CRS is an error where it matters
        try:
            source = file._open_dataset(options)
        except OSError as error:
            if not host.is_out_of_files(error):
                raise
            _handles.clear()  # the program around us holds more files than was allowed for
            source = file._open_dataset(options)
    if file not in _watched_files:
        _watched_files.add(file)
        weakref.finalize(file, _drop_handles, id(file))  # also at exit, while the modules that closing needs exist
    host.close_later(file)
    handle = (source, threading.Lock())
    _handles[key] = handle
    with suppress(KeyError):  # another thread may close them meanwhile
        while len(_handles) > max_handles():
            _handles.popitem(last=False)
    return handle


def _drop_handles(file_id: int) -> None:
    for key in list(_handles):
        if key[0] == file_id:
            _handles.pop(key, None)


def _parts(source: rasterio.DatasetReader, seen: set[str]) -> Iterator[str]:
    """Yield the other files that a dataset's pixels come from, through any depth of VRTs."""
    for name in source.files:
        # A viewer may add statistics or overviews to a file at any time.
        if name not in seen and not name.endswith((".aux.xml", ".ovr")):
            seen.add(name)
            yield name
            if name.lower().endswith(".vrt"):
                with rasterio.open(name) as inner:
                    yield from _parts(inner, seen)


def _files_on_disk(name: str) -> list[Path]:
    """Return the file that holds what a GDAL name refers to: itself, its archive, or the file of its subdataset."""
    subdataset = _SUBDATASET.fullmatch(name)
    if subdataset:
        name = subdataset[1]
    if not name.startswith("/vsi"):
        return [Path(name)]
    member = Path(_VSI_PREFIXES.sub("", name))
    return [path for path in (member, *member.parents) if path.is_file()]


def _is_small_whole(code: float) -> bool:
    return float(code).is_integer() and abs(code) < 2**32


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_OPENING.acquire, after_in_parent=_OPENING.release, after_in_child=_OPENING.release)
    os.register_at_fork(after_in_child=_handles.clear)  # a forked handle shares its position with the parent
