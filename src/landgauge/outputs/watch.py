"""Notice an input that is replaced or rewritten while a command reads it."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from landgauge.errors import LandgaugeError

type _State = tuple[int, int, int, int]


class ChangedInputError(LandgaugeError):
    """An input is no longer the file that was opened."""


class Snapshot:
    """The state of some files, each as it was when it was added. Folders and missing files are ignored."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._states: dict[str, _State] = {}
        self._watcher: Snapshot | None = None
        self.add(paths)

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            name = str(path.absolute())
            if name not in self._states and (state := _state(name)):
                self._states[name] = state
                self._watcher = None

    def watch(self) -> None:
        """Count these files among the inputs of the running command, if there is one."""
        watcher = _inputs.get()
        if watcher is not None and watcher is not self._watcher:
            for name, state in self._states.items():
                watcher._states.setdefault(name, state)
            self._watcher = watcher

    def require_unchanged(self) -> None:
        for name, state in self._states.copy().items():
            if _state(name) != state:
                raise ChangedInputError(
                    f"{name} was changed, replaced or removed after it was opened, so the result could mix two "
                    "versions of it. Run again when nothing is writing to it."
                )


_inputs: ContextVar[Snapshot | None] = ContextVar("inputs", default=None)


@contextmanager
def watching_inputs() -> Iterator[None]:
    """Record the inputs that the block opens. If the block fails after one has changed, that is given as the cause."""
    inputs = Snapshot()
    with _inputs.set(inputs):
        try:
            yield
        except ChangedInputError:
            raise
        except Exception:
            inputs.require_unchanged()
            raise


def require_unchanged_inputs() -> None:
    """Refuse to go on if an input that the enclosing `watching_inputs` recorded has changed."""
    if (inputs := _inputs.get()) is not None:
        inputs.require_unchanged()


def _state(name: str) -> _State | None:
    """Return what git compares too. The change time shows a rewrite that restored the modification time."""
    try:
        found = os.stat(name)  # noqa: PTH116  (a mosaic has thousands of sources, and paths are slow to make)
    except OSError, ValueError:
        return None
    return (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns) if stat.S_ISREG(found.st_mode) else None
