"""A checksum inside a safetensors file, which shows damage that keeps the file's length.

The metadata holds the CRC-32 of the whole file, taken while that entry reads 00000000. It thus covers the description,
the tensors' shapes and their values, and any safetensors reader still opens the file.
"""

import json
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


def write_with_checksum(path: Path, content: bytes, metadata: Mapping[str, str]) -> None:
    """Write serialised tensors with this metadata and their checksum.

    The metadata is added here because safetensors writes its keys in a random order, and equal models should be equal
    files.
    """
    start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    entries = {"__metadata__": {**metadata, _KEY: _BLANK}, **json.loads(content[_LENGTH_BYTES:start])}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)  # so that the tensors are aligned
    length = len(header).to_bytes(_LENGTH_BYTES, "little")
    tensors = memoryview(content)[start:]  # a slice of bytes would copy the weights
    crc = zlib.crc32(tensors, zlib.crc32(length + header))
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.writelines([length, header.replace(_entry(_BLANK), _entry(f"{crc:08x}"), 1), tensors])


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
