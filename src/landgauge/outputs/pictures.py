"""A picture that is drawn unasked replaces only an untouched one of its own kind."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from landgauge.outputs import scratch_beside, write_whole

_END_BYTES = 12  # the IEND chunk that closes every PNG


def is_replaceable(path: Path) -> bool:
    """Tell whether nothing is at `path`, or a picture from `signed_picture` that nobody has edited."""
    if path.is_symlink() or not path.is_file():
        return not path.exists(follow_symlinks=False)
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return content == _signed(content[: -len(_signed(bytes(_END_BYTES)))] + content[-_END_BYTES:])


@contextmanager
def signed_picture(path: Path) -> Iterator[Path]:
    """Yield a name to draw a PNG to. It becomes `path`, with a checksum by which `is_replaceable` knows it."""
    with scratch_beside(path) as scratch:
        yield scratch
        if scratch.exists():
            write_whole(path, _signed(scratch.read_bytes()))


def _signed(png: bytes) -> bytes:
    body, end = png[:-_END_BYTES], png[-_END_BYTES:]
    text = f"landgauge\0{zlib.crc32(body):08x}".encode()
    chunk = b"tEXt" + text
    return body + struct.pack(">I", len(text)) + chunk + struct.pack(">I", zlib.crc32(chunk)) + end
