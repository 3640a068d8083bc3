"""Outputs appear whole or not at all, and never replace an input."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from landgauge.errors import LandgaugeError


def check_output(path: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work is done, an output that could not or must not be written."""
    with explained(path):
        if path.is_dir():
            raise LandgaugeError(f"{path} is a folder. Give -o a file name.")
        if path.exists():
            if any(source.exists() and path.samefile(source) for source in inputs):
                raise LandgaugeError(f"{path} is one of the inputs. Give -o another name.")
            if not path.is_file():
                raise LandgaugeError(f"{path} is not a regular file. Give -o a file name.")
            if not overwrite:
                raise LandgaugeError(f"{path} already exists. Pass --overwrite to replace it, or choose another name.")
    with scratch_beside(path) as probe:
        probe.touch()


@contextmanager
def scratch_beside(path: Path, *, locked: bool = False) -> Iterator[Path]:
    """A hidden temporary name on the same disk as `path`, removed afterwards.

    Under a lock the name is always the same, so what a killed run leaves is taken over by the next.
    """
    scratch = path.with_name(f".{path.name[:80]}.{'next' if locked else os.urandom(4).hex()}.partial")
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
        finally:
            with suppress(OSError):
                scratch.unlink()


@contextmanager
def atomic(path: Path, *, locked: bool = False) -> Iterator[Path]:
    """Yield a name to write to; it becomes `path` only if the block succeeds."""
    with scratch_beside(path, locked=locked) as scratch:
        yield scratch
        scratch.replace(path)


def write_whole(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill; it replaces `path`, and all that is in it, only if the block succeeds."""
    path = path.resolve()
    with scratch_beside(path) as new, scratch_beside(path) as old:
        try:
            new.mkdir()
            yield new
            if path.exists():
                path.rename(old)
            new.rename(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)
            for scratch in (new, old):
                shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn a failure to write into a message."""
    try:
        yield
    except OSError as error:
        in_the_way = isinstance(error, FileExistsError | NotADirectoryError)
        cause = "a file stands where its folder should be" if in_the_way else error.strerror or error
        lacks_room = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)
        remedy = "Free some disk space, or write" if lacks_room else "Write"
        raise LandgaugeError(f"Cannot write {path}: {cause}. {remedy} to another folder.") from error
