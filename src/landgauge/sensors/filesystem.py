"""MERGED: rewrite this docstring.

Files and folders that look the same on disk and inside an archive, found whatever their letter case.

Zip and tar files as folders. Nothing is unpacked: GDAL reads the rasters in place.
"""

import io
import os
import struct
import tarfile
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile
from rasterio.env import set_gdal_config

from landgauge.errors import LandgaugeError
from landgauge.inputs import is_hidden, is_one_file
from landgauge.raster.file import RasterFile

MAX_BYTES = 64 << 30
MAX_MEMBERS = 100_000
MAX_EXPANSION = 200
"""Times its own size that an archive may expand to, once it passes `_ANY_EXPANSION_BYTES`."""
_ANY_EXPANSION_BYTES = 2 << 30
_ENCRYPTED = 1
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
_DAMAGE = (
    *(OSError, EOFError, RuntimeError, ValueError, struct.error, zlib.error, zipfile.BadZipFile, tarfile.TarError),
    MemoryError,  # tarfile trusts the length that a header gives for a long name
)
_TAR_END_BYTES = 2 * tarfile.BLOCKSIZE


@dataclass(frozen=True, eq=False)
class File:
    folder: Folder
    name: str

    def __str__(self) -> str:
        return str(self.path)

    @property
    def path(self) -> Path:
        return self.folder.path / self.name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix.lower()

    @property
    def origin(self) -> Path:
        """The file on disk that holds this one: itself, or its archive."""
        return self.folder.archive or self.path

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @cached_property
    def raster(self) -> RasterFile:
        return RasterFile(self.path.absolute().as_posix())

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()


class Packed(NamedTuple):
    """An entry in an archive's listing."""

    name: str
    size: int
    extract: Callable[[], bytes]
    uri: str | None = None
    """How GDAL reaches it, if it cannot by its name."""


@dataclass(frozen=True, eq=False)
class Member(File):
    """A file inside an archive."""

    packed: Packed

    @property
    def size(self) -> int:
        return self.packed.size

    @cached_property
    def raster(self) -> RasterFile:
        if self.packed.uri:
            return _LabelledFile(self.packed.uri, str(self))
        uri = self.folder.gdal_prefix + self.path.absolute().as_posix()
        is_zipped_tiff = self.folder.gdal_prefix == "/vsizip/" and self.suffix in (".tif", ".tiff")
        return _ZippedTiff(uri, self.packed.extract) if is_zipped_tiff else RasterFile(uri)

    def read_bytes(self) -> bytes:
        return self.packed.extract()


class _ZippedTiff(RasterFile):
    def __init__(self, uri: str, extract: Callable[[], bytes]) -> None:
        super().__init__(uri)
        self._extract = extract

    def read_whole(self) -> np.ndarray:
        content = self._extract()
        try:
            # Closing the stream frees the band at once; tifffile's own objects wait for the garbage collector.
            with io.BytesIO(content) as stream, tifffile.TiffFile(stream) as tiff:
                page = tiff.pages.first
                if not page.is_final:
                    return page.asarray(maxworkers=1)
                assert page.dtype is not None
                dtype = page.dtype.newbyteorder(tiff.byteorder)
                return np.frombuffer(content, dtype, page.size, page.dataoffsets[0]).reshape(page.shape)
        except (ValueError, RuntimeError, IndexError, struct.error) as error:
            raise self.unreadable(error) from error


class _LabelledFile(RasterFile):
    def __init__(self, uri: str, label: str) -> None:
        super().__init__(uri)
        self._label = label

    def __str__(self) -> str:
        return self._label


class Folder:
    """A folder on disk, listed when first asked, or one inside `archive`, filled by `add`."""

    def __init__(self, path: Path, archive: Path | None = None, gdal_prefix: str = "") -> None:
        self.path = path
        self.archive = archive
        self.gdal_prefix = gdal_prefix
        self._parent: Folder | None = None
        self._on_disk: dict[Path, Folder] = {}

    def __str__(self) -> str:
        return str(self.path)

    @property
    def files(self) -> list[File]:
        return [entry for _, entry in sorted(self._entries.items()) if isinstance(entry, File)]

    @property
    def folders(self) -> list[Folder]:
        return [entry for _, entry in sorted(self._entries.items()) if isinstance(entry, Folder)]

    @property
    def parent(self) -> Folder:
        if self._parent is None:
            self._parent = self if self.archive else self.at(self.path.resolve().parent)
        return self._parent

    def at(self, path: Path) -> Folder:
        """Any folder on disk. Folders reached from one another share their listings, so each is made once."""
        if (key := path.absolute()) not in self._on_disk:
            self._on_disk[key] = Folder(path)
            self._on_disk[key]._on_disk = self._on_disk
        return self._on_disk[key]

    def find(self, relative: str) -> File | None:
        return entry if isinstance(entry := self._entry(relative), File) else None

    def subfolder(self, relative: str) -> Folder | None:
        return entry if isinstance(entry := self._entry(relative), Folder) else None

    def starting_with(self, start: str) -> list[File]:
        first, last = (bisect_left(self._ordered, start.lower() + end) for end in ("", "\U0010ffff"))
        return [entry for name in self._ordered[first:last] if isinstance(entry := self._folded[name], File)]

    def walk(self, depth: int) -> Iterator[File]:
        """The files here and in folders down to `depth` levels below."""
        yield from self.files
        for folder in self.folders if depth else ():
            yield from folder.walk(depth - 1)

    def add(self, packed: Packed) -> None:
        parts = PurePosixPath(packed.name.replace("\\", "/").lstrip("/")).parts
        if not parts or any(map(is_hidden, parts)):
            return
        folder = self
        for part in parts[:-1]:
            if is_one_file(part):
                folder._entries[part] = Member(folder, part, packed._replace(uri=None))
                return
            child = folder._entries.get(part)
            if not isinstance(child, Folder):
                child = folder._entries[part] = folder._child(part)
            folder = child
        folder._entries[parts[-1]] = Member(folder, parts[-1], packed)

    def _entry(self, relative: str) -> File | Folder | None:
        entry: File | Folder | None = self
        for part in PurePosixPath(relative).parts:
            if not isinstance(entry, Folder):
                return None
            entry = entry.parent if part == ".." else entry._entries.get(part) or entry._folded.get(part.lower())
        return entry

    def _child(self, name: str) -> Folder:
        child = Folder(self.path / name, self.archive, self.gdal_prefix) if self.archive else self.at(self.path / name)
        child._on_disk = self._on_disk
        child._parent = self
        return child

    @cached_property
    def _entries(self) -> dict[str, File | Folder]:
        if self.archive:
            return {}
        try:
            with os.scandir(self.path) as listing:
                return {
                    entry.name: self._child(entry.name)
                    if entry.is_dir() and not is_one_file(entry.name)
                    else File(self, entry.name)
                    for entry in listing
                    if not is_hidden(entry.name)
                }
        except OSError as error:
            raise LandgaugeError(f"Cannot list {self}: {error.strerror}. Check its permissions.") from error

    @cached_property
    def _folded(self) -> dict[str, File | Folder]:
        return {name.lower(): entry for name, entry in self._entries.items()}

    @cached_property
    def _ordered(self) -> list[str]:
        return sorted(self._folded)


def file_name(raster: RasterFile) -> str:
    return Path(str(raster)).name


def is_archive(name: str) -> bool:
    return name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz"))


def open_archive(path: Path) -> Folder:
    is_zip = path.suffix.lower() == ".zip"
    folder = Folder(path, path, "/vsizip/" if is_zip else "/vsitar/")
    total = 0
    with _refusing_damage(path):
        limit = min(MAX_BYTES, max(_ANY_EXPANSION_BYTES, MAX_EXPANSION * path.stat().st_size))
        for count, packed in enumerate(_zip_members(path) if is_zip else _tar_members(path), 1):
            total += packed.size
            if total > limit or count > MAX_MEMBERS:
                excess = f"{limit / 2**30:.0f} GiB" if total > limit else f"{MAX_MEMBERS:,} files"
                raise LandgaugeError(
                    f"{path} expands past the limit of {excess} for this archive, at {packed.name}. "
                    "If you trust it, unpack it and name the folder."
                )
            folder.add(packed)
    return folder


def _zip_members(path: Path) -> Iterator[Packed]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield Packed(member.filename, member.file_size, partial(_from_zip, path.absolute(), member))


def _tar_members(path: Path) -> Iterator[Packed]:
    set_gdal_config("CPL_VSIL_GZIP_WRITE_PROPERTIES", "NO")  # GDAL would leave an index file beside a .tar.gz
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile():
                yield Packed(member.name, member.size, partial(_from_tar, path, member), _by_offset(path, member))
        # tarfile takes a cut between two members for the end. It has read the first of the closing blocks.
        if len(archive.fileobj.read(_TAR_END_BYTES)) < tarfile.BLOCKSIZE:
            raise EOFError("it has no end marker")


def _by_offset(path: Path, member: tarfile.TarInfo) -> str | None:
    """GDAL does not see the long or accented names that a POSIX tar keeps in extended headers."""
    if "path" not in member.pax_headers:
        return None
    unzip = "" if path.suffix.lower() == ".tar" else "/vsigzip/"
    return f"/vsisubfile/{member.offset_data}_{member.size},{unzip}{path.absolute().as_posix()}"


def _from_zip(path: Path, member: zipfile.ZipInfo) -> bytes:
    with _refusing_damage(path):
        if member.compress_type == zipfile.ZIP_DEFLATED and not member.flag_bits & _ENCRYPTED and member.file_size:
            return _inflated(path, member)
        with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            return stream.read(member.file_size)


def _inflated(path: Path, member: zipfile.ZipInfo) -> bytes:
    """Through libdeflate, which is several times as fast as the zlib that zipfile and GDAL use."""
    with path.open("rb") as file:
        file.seek(member.header_offset)
        file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
        content = imagecodecs.deflate_decode(file.read(member.compress_size), raw=True, out=member.file_size)
    if imagecodecs.deflate_crc32(content) != member.CRC:
        raise zipfile.BadZipFile(f"{member.filename} fails its checksum")
    return bytes(content)


def _from_tar(path: Path, member: tarfile.TarInfo) -> bytes:
    with _refusing_damage(path), tarfile.open(path) as archive:
        stream = archive.extractfile(member)
        assert stream is not None
        return stream.read()


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise LandgaugeError(
            f"Cannot read the archive {path}: it is truncated, damaged or encrypted "
            f"({str(error).splitlines()[0].rstrip('.:') if str(error) else 'it ends early'}). Download it again."
        ) from error
