"""Outputs appear whole or not at all, and never replace an input."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from landgauge.errors import LandgaugeError


def check_output(path: Path, *, overwrite: bool, inputs: Iterable[Path] = (), data_sets: Iterable[Path] = ()) -> None:
    """Refuse, before any work is done, an output that could not or must not be written.

    Every file in the folder of one of the `data_sets` is an input too, unless it is a model.
    """
    with explained(path):
        if path.is_dir():
            raise LandgaugeError(f"{path} is a folder. Give -o a file name.")
        if path.exists():
            is_data = path.suffix != ".safetensors" and any(
                path.resolve().is_relative_to(f.resolve()) for f in data_sets
            )
            if is_data or any(source.exists() and path.samefile(source) for source in inputs):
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


def write_together(contents: Mapping[Path, bytes]) -> None:
    """All of the files or none, even if one cannot be replaced, as a table that is open in Excel cannot."""
    with ExitStack() as scratches, ExitStack() as undoing:
        written = {path: scratches.enter_context(scratch_beside(path)) for path in contents}
        for path, new in written.items():
            with explained(path):
                new.write_bytes(contents[path])
        for path, new in written.items():
            old = scratches.enter_context(scratch_beside(path))
            with explained(path):
                if path.exists():
                    path.replace(old)
                undoing.callback(_put_back, old, path)
                new.replace(path)
        undoing.pop_all()


def _put_back(old: Path, path: Path) -> None:
    with explained(path):
        old.replace(path) if old.exists() else path.unlink(missing_ok=True)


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
        is_held = isinstance(error, PermissionError) and error.filename2 is not None  # a refused rename
        remedy = "Close it in other programs, or write" if is_held else "Write"
        remedy = "Free some disk space, or write" if lacks_room else remedy
        raise LandgaugeError(f"Cannot write {path}: {cause}. {remedy} to another folder.") from error
