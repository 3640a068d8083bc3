"""A checksum inside a safetensors file, which shows damage that keeps the file's length.

The metadata holds the CRC-32 of the whole file, taken while that entry reads 00000000. It thus covers the description,
the tensors' shapes and their values, and any safetensors reader still opens the file.
"""

import zlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from safetensors import safe_open

from landgauge.outputs import atomic

_KEY = "crc32"
_BLANK = "00000000"
_LENGTH_BYTES = 8  # the format opens with the length of its JSON header
_CHUNK_BYTES = 1 << 20


def with_blank_checksum(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return the metadata with room for the checksum that `write_with_checksum` fills in."""
    return {**metadata, _KEY: _BLANK}


def write_with_checksum(path: Path, content: bytes) -> None:
    """Write a serialised safetensors file, putting its checksum in place of the blank one."""
    entry = _entry(f"{zlib.crc32(content):08x}")
    start = content.index(_entry(_BLANK))
    view = memoryview(content)  # slices of bytes would copy the weights
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.writelines([view[:start], entry, view[start + len(entry) :]])


def is_damaged(path: Path) -> bool:
    """Tell whether the file differs from its checksum. A file that has none passes.

    Raises SafetensorError if the file is truncated or of another format.
    """
    status = path.stat()
    return _is_damaged(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache  # a command opens its model several times, but reads it through only once
def _is_damaged(path: Path, _version: tuple[int, ...]) -> bool:
    with safe_open(path, "numpy") as tensors:
        stored = (tensors.metadata() or {}).get(_KEY)
    if stored is None:
        return False
    with path.open("rb") as file:
        length = file.read(_LENGTH_BYTES)
        header = file.read(int.from_bytes(length, "little"))
        crc = zlib.crc32(length + header.replace(_entry(stored), _entry(_BLANK), 1))
        while chunk := file.read(_CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}" != stored


def _entry(value: str) -> bytes:
    return f'"{_KEY}":"{value}"'.encode()
