"""Sharing a process with the program that calls the library: its settings, its warnings and its open files.

GDAL's cache and BLAS's threads are set for a whole process, and Python's warning filters are too. What is here lets a
call change them without affecting the host's other threads, and put them back however calls overlap.
"""

import errno
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Protocol, cast
from weakref import WeakSet

from landgauge.errors import LandgaugeError

THREAD_NAME = "landgauge"
"""The start of the names of the library's own threads."""
STAGING_PREFIX = "landgauge-objects-"
"""The start of the name of the temporary folder that holds a call's objects as files."""

_AMPLE_FILES = 1 << 16
OBJECT_MARK = " given as "
"""The words in the name of every temporary file that stands for one of the host's objects."""
_OBJECT_NAME = rf"the \w+{OBJECT_MARK}[\w\[\]]+(?: at [-\dT]+)?"


class SharedSetting[Value]:
    """A process-wide setting that overlapping calls share. The last call to leave restores it.

    `read` and `write` get and set it, and `combine` chooses one value from those that the calls ask for.
    """

    def __init__(
        self, read: Callable[[], Value], write: Callable[[Value], object], combine: Callable[[list[Value]], Value]
    ) -> None:
        self._read = read
        self._write = write
        self._combine = combine
        self._lock = threading.Lock()
        self._requests: list[Value] = []
        self._original: Value

    @contextmanager
    def held(self, value: Value) -> Iterator[None]:
        """Ask for a value for the length of the block."""
        with self._lock:
            if not self._requests:
                self._original = self._read()
            self._write(self._combine([*self._requests, value]))
            self._requests.append(value)
        try:
            yield
        finally:
            with self._lock:
                self._requests.remove(value)
                self._write(self._combine(self._requests) if self._requests else self._original)


_is_worker: ContextVar[bool] = ContextVar("is_worker", default=False)


def has_process_to_itself() -> bool:
    """Say whether a process-wide setting can be changed with no thread of the host's there to notice.

    Daemon threads do not count, since they are the likes of a notebook's heartbeat.
    """
    if _is_worker.get():
        return True
    threads = [thread for thread in threading.enumerate() if not thread.name.startswith(THREAD_NAME)]
    caller = threading.current_thread()
    return sum(thread is caller or not thread.daemon for thread in threads) <= 1


def as_worker() -> AbstractContextManager[object]:
    """Treat the process as the library's own for the length of a block, as a cluster's worker is."""
    return _is_worker.set(True)


class _QuietPattern:
    """Stands for the pattern of messages in a warning filter, and matches only in one thread."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return self.thread == threading.get_ident()


@contextmanager
def ignoring_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore this thread's warnings of a category for the length of the block.

    `warnings.catch_warnings` would silence every thread, and for good if two threads leave it out of order.
    """
    if sys.flags.context_aware_warnings:
        with warnings.catch_warnings(action="ignore", category=category):
            yield
        return
    pattern = _QuietPattern()
    entry = ("ignore", pattern, category, None, 0)
    filters = cast("list[object]", warnings.filters)
    filters.insert(0, entry)
    try:
        yield
    finally:
        pattern.thread = None
        for copy in (filters, cast("list[object]", warnings.filters)):  # another thread may have swapped the list
            with suppress(ValueError):
                copy.remove(entry)


class Closable(Protocol):
    """Anything that holds files open."""

    def close(self) -> None:
        """Close the files."""


_opened: ContextVar[tuple[WeakSet[Closable], ...]] = ContextVar("opened", default=())


@contextmanager
def closing_files() -> Iterator[None]:
    """Close, when the block ends, what was passed to `close_later` inside it. Other calls' files stay open."""
    opened: WeakSet[Closable] = WeakSet()
    try:
        with _opened.set((*_opened.get(), opened)):
            yield
    finally:
        for resource in list(opened):
            resource.close()


def close_later(resource: Closable) -> None:
    """Have every enclosing `closing_files` block close a resource that has just opened a file."""
    for opened in _opened.get():
        opened.add(resource)


def open_file_limit() -> int:
    """Return how many files this process may have open at once."""
    if sys.platform == "win32":
        return _AMPLE_FILES
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _AMPLE_FILES if soft == resource.RLIM_INFINITY else soft


def is_out_of_files(error: BaseException | None) -> bool:
    """Tell whether the limit on open files caused an error. GDAL and Arrow say so only in their messages."""
    if error is None:
        return False
    return os.strerror(errno.EMFILE) in str(error) or is_out_of_files(error.__cause__)


def out_of_files_error() -> LandgaugeError:
    """Return the error that explains the limit on open files."""
    return LandgaugeError(
        f"Too many open files: the system allows this process {open_file_limit()}. "
        "Raise the limit, as with `ulimit -n 1024`, and run again."
    )


def name_objects(text: str) -> str:
    """Replace the temporary files that stand for the host's objects by what they stand for.

    `objects` names each file after its object, so this only takes away the folder and the suffix.
    """
    if OBJECT_MARK not in text:
        return text
    import html
    import json
    import tempfile

    # JSON doubles the backslashes of a Windows path, and GDAL is given forward slashes.
    separator = r"[/\\]+"
    roots = {tempfile.gettempdir(), os.path.realpath(tempfile.gettempdir())}
    spellings = []
    for root in roots:
        for escape in (str, html.escape, lambda part: json.dumps(part)[1:-1]):
            parts = [re.escape(escape(part)) for part in re.split(separator, root)]
            spellings.append(separator.join(parts))
    folder = rf"(?:{'|'.join(spellings)}){separator}{STAGING_PREFIX}\w+{separator}"
    return re.sub(rf"(?:{folder})?({_OBJECT_NAME})\.(?:tif|parquet)", r"\1", text)
