"""Outputs appear whole or not at all, and never replace an input."""

import errno
import os
import platform
import re
import shutil
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path

from landgauge.claims import Snapshot, hold, remove_abandoned_locks, require_ready
from landgauge.errors import LandgaugeError
from landgauge.host import OBJECT_MARK, THREAD_NAME, is_out_of_files, name_objects, open_file_limit, out_of_files_error

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TEXT_SUFFIXES = (".html", ".htm", ".json", ".csv")
_FLUSHING_THREADS = 16
_FLUSH_INTERVAL_SECONDS = 0.1
_CANNOT_FLUSH = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)  # what some network and FUSE file systems answer
_MACHINE = f"{zlib.crc32(platform.node().encode()):08x}"


def check_output(
    path: Path,
    *,
    overwrite: bool,
    inputs: Iterable[Path] = (),
    rasters: Iterable[Path] = (),
    data_sets: Iterable[Path] = (),
) -> None:
    """Refuse, before any work is done, an output that could not or must not be written.

    Every file in the folder of one of the `data_sets` is an input too, unless it is a model. The running command
    claims the output, and fails if one of `inputs` changes before the output is in place. `rasters` are inputs that are
    watched as they are opened, so they are listed only if the output exists.
    """
    inputs = list(inputs)
    Snapshot(inputs).watch()
    with explained(path):
        if path.is_dir():
            raise LandgaugeError(f"{path} is a folder. Give -o a file name.")
        if path.exists():
            in_data_set = any(path.resolve().is_relative_to(folder.resolve()) for folder in data_sets)
            is_data = in_data_set and path.suffix != ".safetensors"
            if is_data or any(source.exists() and path.samefile(source) for source in chain(inputs, rasters)):
                raise LandgaugeError(f"{path} is one of the inputs. Give -o another name.")
            if not path.is_file():
                raise LandgaugeError(f"{path} is not a regular file. Give -o a file name.")
            if not overwrite:
                raise LandgaugeError(f"{path} already exists. Pass --overwrite to replace it, or choose another name.")
    with scratch_beside(path) as probe:
        probe.touch()
        hold(path, overwrite=overwrite)


def check_folder(
    path: Path,
    *,
    overwrite: bool,
    inputs: Iterable[Path],
    what: str,
    is_ours: Callable[[Path], bool],
    strays: Callable[[Path], Iterable[str]] | None = None,
) -> None:
    """Refuse an output folder that must not be replaced. Only an earlier output of the same kind ever is.

    `is_ours` recognises such an output, and `what` names it, as in "a task". `strays` lists the files that someone
    has added to one.
    """
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if any(source.resolve().is_relative_to(path.resolve()) for source in inputs):
        raise LandgaugeError(f"{path} holds one of the inputs. Give -o another folder.")
    if not path.is_dir() or not is_ours(path):
        raise LandgaugeError(f"{path} exists and is not {what}. Give -o the name of a new folder.")
    if not overwrite:
        raise LandgaugeError(f"{path} already exists. Pass --overwrite to replace it, or choose another name.")
    stray = min(strays(path), default=None) if strays else None
    if stray:
        raise LandgaugeError(f"{path} also holds {stray}, which --overwrite would delete. Move it out first.")


def claim_folder(path: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Keep other commands from a folder that the running command will write with `atomic_folder`.

    Without `overwrite`, anything that is in the folder by then stops it from being replaced.
    """
    Snapshot(inputs).watch()
    with explained(path):
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        hold(path.resolve(), overwrite=overwrite)


@contextmanager
def scratch_beside(path: Path, *, locked: bool = False) -> Iterator[Path]:
    """Yield a hidden temporary name for a file or a folder, on the same disk as `path`, and then remove it.

    Under a lock the name is always the same, so what a killed run leaves is taken over by the next. Otherwise it
    names its process, so that a later run can tell that it is abandoned.
    """
    owner = "next" if locked else f"{_MACHINE}-{os.getpid()}-{os.urandom(4).hex()}"
    scratch = path.with_name(f".{path.name[:50]}.{owner}.partial")
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not locked:
            _remove_abandoned(path.parent.absolute())
        try:
            yield scratch
        finally:
            _remove(scratch)


@lru_cache  # once for a folder, however many files go into it
def _remove_abandoned(folder: Path) -> None:
    remove_abandoned_locks(folder)
    for left in folder.glob(".*.partial"):
        owner = re.search(rf"\.{_MACHINE}-(\d{{1,9}})-\w{{8}}\.partial$", left.name)
        if owner:
            from psutil import pid_exists

            if not pid_exists(int(owner[1])):
                _remove(left)


def _remove(scratch: Path) -> None:
    with suppress(OSError):
        if scratch.is_dir():
            shutil.rmtree(scratch)
        else:
            scratch.unlink()


def flush(path: Path) -> None:
    """Wait until a file's contents, or a folder's list of names, are on the disk.

    A file that is renamed before it is flushed can be left by a power cut at its full length and full of zeros.
    """
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder or os.name == "posix" else os.O_RDWR)
    except PermissionError:
        if is_folder:  # Windows opens no folder, and a drop folder can be written to but not read
            return
        raise
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_FLUSH:
            raise
    finally:
        os.close(descriptor)


def flush_all(paths: Iterable[Path]) -> None:
    """Flush many files or folders. Requests that wait together share the file system's journal commits.

    To put many files in place, flush them all, rename them all, and then flush their folders.
    """
    threads = min(_FLUSHING_THREADS, max(open_file_limit() // 16, 1))
    with ThreadPoolExecutor(threads, THREAD_NAME) as pool:
        list(pool.map(flush, dict.fromkeys(paths), buffersize=4 * threads))


@contextmanager
def flushing(path: Path) -> Iterator[None]:
    """Flush a growing file in the background, so that little is left to wait for when it is complete."""
    done = threading.Event()

    def keep_flushing() -> None:
        while not done.wait(_FLUSH_INTERVAL_SECONDS):
            flush(path)

    with ThreadPoolExecutor(1, THREAD_NAME) as pool:
        flushed = pool.submit(keep_flushing)
        try:
            yield
        finally:
            done.set()
        flushed.result()


@contextmanager
def atomic(path: Path, *, locked: bool = False) -> Iterator[Path]:
    """Yield a name to write to; it becomes `path` only if the block succeeds."""
    with scratch_beside(path, locked=locked) as scratch:
        yield scratch
        flush(scratch)
        require_ready(path)
        scratch.replace(path)
        flush(path.parent)


def write_whole(path: Path, content: bytes) -> None:
    """Write a file so that it appears whole or not at all."""
    with atomic(path) as scratch:
        scratch.write_bytes(_with_objects_named(path, content))


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Write all of the files or none, even if one cannot be replaced, as a table that is open in Excel cannot."""
    with ExitStack() as scratches, ExitStack() as undoing:
        written = {path: scratches.enter_context(scratch_beside(path)) for path in contents}
        copies = {path: scratches.enter_context(scratch_beside(path)) for path in contents}
        for path, new in written.items():
            with explained(path):
                new.write_bytes(_with_objects_named(path, contents[path]))
                flush(new)
                if path.exists():
                    shutil.copy2(path, copies[path])  # not moved, so that a kill at any moment leaves it in place
        for path in contents:
            require_ready(path)
        for path, new in written.items():
            undoing.callback(_put_back, copies[path], new, path)
            with explained(path):
                new.replace(path)
        undoing.pop_all()
        flush_all(path.parent for path in contents)


def _with_objects_named(path: Path, content: bytes) -> bytes:
    """Keep the temporary files that stand for objects out of a page or a record."""
    if path.suffix.lower() not in _TEXT_SUFFIXES or OBJECT_MARK.encode() not in content:
        return content
    return name_objects(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _put_back(old: Path, new: Path, path: Path) -> None:
    """Undo the move of `new` to `path`, if it was made."""
    if new.exists():
        return
    with explained(path):
        if old.exists():
            old.replace(path)
        else:
            path.unlink()


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill; it replaces `path`, and all that is in it, only if the block succeeds."""
    path = path.resolve()
    # No system swaps two folders portably. A kill between the renames leaves the earlier one in plain sight.
    earlier = path.with_name(f"{path.name[:50]}.earlier-{os.urandom(4).hex()}")
    with scratch_beside(path) as new, scratch_beside(path) as discarded:
        new.mkdir()
        yield new
        flush_all([new, *new.rglob("*")])
        require_ready(path)
        try:
            if path.exists():
                path.rename(earlier)
            new.rename(path)
            flush(path.parent)
        finally:
            if earlier.exists():
                earlier.rename(discarded if path.exists() else path)


@contextmanager
def explained(path: Path, redirect: str | None = None) -> Iterator[None]:
    """Turn a failure to write into a message. `redirect` says how to choose another folder, if not by -o."""
    try:
        yield
    except OSError as error:
        if is_out_of_files(error):
            raise out_of_files_error() from error
        in_the_way = isinstance(error, FileExistsError | NotADirectoryError)
        cause = "a file stands where its folder should be" if in_the_way else error.strerror or error
        if error.errno in (*NO_ROOM, None):
            remedy = "Free some disk space, or write"
        elif isinstance(error, PermissionError) and error.filename2 is not None:  # a refused rename
            remedy = "Close it in other programs, or write"
        else:
            remedy = "Write"
        raise LandgaugeError(f"Cannot write {path}: {cause}. {redirect or remedy} to another folder.") from error
