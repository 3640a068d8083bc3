"""Shards that share a folder take turns at each file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from landgauge.outputs import explained


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with ExitStack() as held:
        with explained(path):
            held.enter_context(FileLock(path.with_suffix(".lock")))
        yield
