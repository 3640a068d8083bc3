"""Zip and tar files as folders. Nothing is unpacked: GDAL reads the rasters in place."""

import os
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import imagecodecs
from rasterio.env import set_gdal_config

from landgauge.errors import LandgaugeError
from landgauge.sensors.folders import Folder, Packed

MOST_BYTES = 64 << 30
MOST_MEMBERS = 100_000
MOST_EXPANSION = 200
"""Times its own size that an archive may expand to, once it passes `_ANY_EXPANSION_BYTES`."""
_ANY_EXPANSION_BYTES = 2 << 30
_ENCRYPTED = 1
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
_DAMAGE = (
    *(OSError, EOFError, RuntimeError, ValueError, struct.error, zlib.error, zipfile.BadZipFile, tarfile.TarError),
    MemoryError,  # tarfile trusts the length that a header gives for a long name
)
_TAR_END_BYTES = 2 * tarfile.BLOCKSIZE


def is_archive(name: str) -> bool:
    return name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz"))


def open_archive(path: Path) -> Folder:
    is_zip = path.suffix.lower() == ".zip"
    folder = Folder(path, path, "/vsizip/" if is_zip else "/vsitar/")
    total = 0
    with _refusing_damage(path):
        limit = min(MOST_BYTES, max(_ANY_EXPANSION_BYTES, MOST_EXPANSION * path.stat().st_size))
        for count, packed in enumerate(_zip_members(path) if is_zip else _tar_members(path), 1):
            total += packed.size
            if total > limit or count > MOST_MEMBERS:
                excess = f"{limit / 2**30:.0f} GiB" if total > limit else f"{MOST_MEMBERS:,} files"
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
