"""A lock on an output's name, which ends with its process and leaves no file behind.

This is not `filelock`, because importing that would add a tenth of a second to every map.
"""

import os
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from landgauge.errors import LandgaugeError

_SUFFIX = ".landgauge-lock"
_ATTEMPTS = 5
_RETRY_SECONDS = 0.02
_held: set[int] = set()


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold the lock on `path` for the length of the block, or refuse if another process or thread holds it."""
    lock = path.with_name(f".{path.name[:50]}.{zlib.crc32(path.name[50:].encode(errors='replace')):x}{_SUFFIX}")
    for _ in range(_ATTEMPTS):  # a command that clears abandoned locks holds each for an instant
        if (descriptor := _acquire(lock)) is not None:
            break
        time.sleep(_RETRY_SECONDS)
    else:
        raise LandgaugeError(f"Another command is writing {path}. Wait for it to finish, or choose another output.")
    try:
        yield
    finally:
        _release(lock, descriptor)


def remove_abandoned_locks(folder: Path) -> None:
    """Remove the lock files that killed commands left in a folder."""
    for lock in folder.glob(f".*{_SUFFIX}"):
        with suppress(OSError):
            if (descriptor := _acquire(lock)) is not None:
                _release(lock, descriptor)


if sys.platform == "win32":

    def _acquire(lock: Path) -> int | None:
        """Create a file that Windows deletes when its process ends, however it ends."""
        with suppress(OSError):
            # Python opens files without sharing deletion, so this fails unless a power cut left the file.
            lock.open("rb").close()
            lock.unlink()
        try:
            return os.open(lock, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        except FileExistsError:
            return None

    def _release(lock: Path, descriptor: int) -> None:
        os.close(descriptor)

else:
    import fcntl

    def _acquire(lock: Path) -> int | None:
        """Return the descriptor of the locked file, or None if the lock is taken."""
        try:
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks only what is open for writing
        except PermissionError:  # the file is another user's
            descriptor = os.open(lock, os.O_RDONLY | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        except OSError:
            pass  # A file system without locks must still be usable.
        with suppress(FileNotFoundError):  # the last holder may have removed the file since it was opened
            if os.path.samestat(os.fstat(descriptor), lock.stat()):
                _held.add(descriptor)
                return descriptor
        os.close(descriptor)
        return None

    def _release(lock: Path, descriptor: int) -> None:
        if descriptor in _held:
            _held.remove(descriptor)
            with suppress(OSError):
                lock.unlink()
            os.close(descriptor)

    def _close_in_child() -> None:
        """Keep a forked worker that outlives a killed command from holding its locks."""
        while _held:
            os.close(_held.pop())

    os.register_at_fork(after_in_child=_close_in_child)
