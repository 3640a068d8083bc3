"""Files and folders that look the same on disk and inside a zip or tar, and are found whatever their letter case.

Nothing is unpacked: GDAL reads the rasters in place.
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
import rasterio
import tifffile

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
    """A file in a listed folder."""

    folder: Folder
    name: str

    def __str__(self) -> str:
        return str(self.path)

    @property
    def path(self) -> Path:
        """The file's path. Inside an archive, the archive stands as a folder in it."""
        return self.folder.path / self.name

    @property
    def suffix(self) -> str:
        """The suffix, in lower case."""
        return PurePosixPath(self.name).suffix.lower()

    @property
    def origin(self) -> Path:
        """The file on disk that holds this one: itself, or its archive."""
        return self.folder.archive or self.path

    @property
    def size(self) -> int:
        """The size in bytes."""
        return self.path.stat().st_size

    @cached_property
    def raster(self) -> RasterFile:
        """The file as a raster, which is opened when it is first read."""
        return RasterFile(self.path.absolute().as_posix())

    def read_bytes(self) -> bytes:
        """Return the file's content."""
        return self.path.read_bytes()


class ArchiveEntry(NamedTuple):
    """An entry in an archive's listing."""

    name: str
    size: int
    extract: Callable[[], bytes]
    uri: str | None = None
    """How GDAL reaches it, if it cannot by its name."""


@dataclass(frozen=True, eq=False)
class Member(File):
    """A file inside an archive."""

    packed: ArchiveEntry

    @property
    def size(self) -> int:
        return self.packed.size

    @cached_property
    def raster(self) -> RasterFile:
        uri = self.packed.uri or self.folder.gdal_prefix + self.path.absolute().as_posix()
        if self.folder.gdal_prefix == "/vsitar/":
            return _TarRaster(uri, str(self) if self.packed.uri else "")
        return _ZippedTiff(uri, self.packed.extract) if self.suffix in (".tif", ".tiff") else RasterFile(uri)

    def read_bytes(self) -> bytes:
        return self.packed.extract()


class _ZippedTiff(RasterFile):
    """A TIFF in a zip. Inflating a whole band at once is several times as fast as reading it through GDAL."""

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


class _TarRaster(RasterFile):
    """A raster in a tar. Messages call it `label` if GDAL has to reach it by its offset."""

    def __init__(self, uri: str, label: str) -> None:
        super().__init__(uri)
        self._label = label

    def __str__(self) -> str:
        return self._label or super().__str__()

    @contextmanager
    def dataset(self, lane: int | None = None) -> Iterator[rasterio.DatasetReader]:
        # GDAL would leave an index file beside a .tar.gz.
        with rasterio.Env(CPL_VSIL_GZIP_WRITE_PROPERTIES="NO"), super().dataset(lane) as source:
            yield source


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
        """The files directly in the folder, in order of name."""
        return [entry for _, entry in sorted(self._entries.items()) if isinstance(entry, File)]

    @property
    def folders(self) -> list[Folder]:
        """The folders directly in the folder, in order of name."""
        return [entry for _, entry in sorted(self._entries.items()) if isinstance(entry, Folder)]

    @property
    def parent(self) -> Folder:
        """The folder above. An archive's top folder is its own parent."""
        if self._parent is None:
            self._parent = self if self.archive else self.at(self.path.resolve().parent)
        return self._parent

    def at(self, path: Path) -> Folder:
        """Return any folder on disk. Folders reached from one another share their listings, so each is made once."""
        key = path.absolute()
        if key not in self._on_disk:
            self._on_disk[key] = Folder(path)
            self._on_disk[key]._on_disk = self._on_disk
        return self._on_disk[key]

    def find(self, relative: str) -> File | None:
        """Return the file at a relative path, in any letter case, or None."""
        entry = self._entry(relative)
        return entry if isinstance(entry, File) else None

    def subfolder(self, relative: str) -> Folder | None:
        """Return the folder at a relative path, in any letter case, or None."""
        entry = self._entry(relative)
        return entry if isinstance(entry, Folder) else None

    def starting_with(self, start: str) -> list[File]:
        """Return the files whose names start with this text, in any letter case."""
        first = bisect_left(self._ordered, start.lower())
        last = bisect_left(self._ordered, start.lower() + "\U0010ffff")
        entries = [self._folded[name] for name in self._ordered[first:last]]
        return [entry for entry in entries if isinstance(entry, File)]

    def walk(self, depth: int) -> Iterator[File]:
        """Yield the files here and in folders down to `depth` levels below."""
        yield from self.files
        for folder in self.folders if depth else ():
            yield from folder.walk(depth - 1)

    def add(self, packed: ArchiveEntry) -> None:
        """Add an archive's entry, with the folders that lead to it."""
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
                child = folder._child(part)
                folder._entries[part] = child
            folder = child
        folder._entries[parts[-1]] = Member(folder, parts[-1], packed)

    def _entry(self, relative: str) -> File | Folder | None:
        entry: File | Folder | None = self
        for part in PurePosixPath(relative).parts:
            if not isinstance(entry, Folder):
                return None
            if part == "..":
                entry = entry.parent
                continue
            entry = entry._entries.get(part) or entry._folded.get(part.lower())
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
        entries: dict[str, File | Folder] = {}
        try:
            with os.scandir(self.path) as listing:
                for entry in listing:
                    if not is_hidden(entry.name):
                        is_folder = entry.is_dir() and not is_one_file(entry.name)
                        entries[entry.name] = self._child(entry.name) if is_folder else File(self, entry.name)
        except OSError as error:
            raise LandgaugeError(f"Cannot list {self}: {error.strerror}. Check its permissions.") from error
        return entries

    @cached_property
    def _folded(self) -> dict[str, File | Folder]:
        return {name.lower(): entry for name, entry in self._entries.items()}

    @cached_property
    def _ordered(self) -> list[str]:
        return sorted(self._folded)


def file_name(raster: RasterFile) -> str:
    """Return a raster's name without its folder or archive."""
    return Path(str(raster)).name


def is_archive(name: str) -> bool:
    """Say whether a name is that of a zip or a tar."""
    return name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz"))


def open_archive(path: Path) -> Folder:
    """List a zip or tar as a folder, refusing one that is damaged or expands beyond reason."""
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


def _zip_members(path: Path) -> Iterator[ArchiveEntry]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield ArchiveEntry(member.filename, member.file_size, partial(_from_zip, path.absolute(), member))


def _tar_members(path: Path) -> Iterator[ArchiveEntry]:
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile():
                yield ArchiveEntry(member.name, member.size, partial(_from_tar, path, member), _by_offset(path, member))
        # tarfile takes a cut between two members for the end. It has read the first of the closing blocks.
        if len(archive.fileobj.read(_TAR_END_BYTES)) < tarfile.BLOCKSIZE:
            raise EOFError("it has no end marker")


def _by_offset(path: Path, member: tarfile.TarInfo) -> str | None:
    """Return GDAL's name for a member whose long or accented name, in a POSIX extended header, it cannot see."""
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
    """Inflate a member with libdeflate, which is several times as fast as the zlib of zipfile and GDAL."""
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
        reason = str(error).splitlines()[0].rstrip(".:") if str(error) else "it ends early"
        raise LandgaugeError(
            f"Cannot read the archive {path}: it is truncated, damaged or encrypted ({reason}). Download it again."
        ) from error
