"""What holds for the whole of a command: its outputs are its own, and its inputs stay as they were.

An output is claimed by a lock on its name, which ends with its process and leaves no file behind. The lock is not
`filelock`'s, because importing that would add a tenth of a second to every map.
"""

import os
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path

from landgauge.errors import LandgaugeError
from landgauge.host import closing_files, is_out_of_files, out_of_files_error

_LOCK_SUFFIX = ".landgauge-lock"
_ATTEMPTS = 5
_RETRY_SECONDS = 0.02
_lock_descriptors: set[int] = set()


@dataclass
class _Command:
    """A running command, and the outputs that it has claimed."""

    caller: _Command | None
    is_writer: bool
    locks: ExitStack = field(default_factory=ExitStack)
    may_replace: dict[Path, bool] = field(default_factory=dict)
    """Each claimed output, and whether a file that is found in its place may be replaced."""

    def holds(self, path: Path) -> bool:
        """Say whether this command, or one that called it, has claimed an output."""
        return path in self.may_replace or (self.caller is not None and self.caller.holds(path))


_running: ContextVar[_Command | None] = ContextVar("command", default=None)


def guarded[**Options, Result](function: Callable[Options, Result]) -> Callable[Options, Result]:
    """Make a function a command: it keeps the outputs that it claims until it ends, and fails if an input changes."""

    @wraps(function)
    def run(*arguments: Options.args, **options: Options.kwargs) -> Result:
        nodes = getattr(arguments[0], "nodes", None) if arguments else None
        running = _Command(_running.get(), _is_writer(nodes))
        try:
            with _running.set(running), running.locks, closing_files(), watching_inputs():
                result = function(*arguments, **options)
                if not running.may_replace:  # otherwise they were checked as each output was put in place
                    require_unchanged_inputs()
                return result
        except Exception as error:
            if is_out_of_files(error):
                raise out_of_files_error() from error
            raise

    return run


def node_rank() -> str:
    """Return this machine's place in a run on several, as its launcher states it, or an empty string."""
    return os.environ.get("NODE_RANK") or os.environ.get("SLURM_NODEID") or ""


def launcher_rank() -> int | None:
    """Return this process's rank if torchrun, or a launcher like it, started it."""
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys() and os.environ["RANK"].isdecimal():
        return int(os.environ["RANK"])
    return None


def _is_writer(nodes: int | None) -> bool:
    """Say whether this process writes. Every process of a distributed run makes the same call, and only the first does.

    `nodes` is None for a command that is never distributed.
    """
    if nodes is None:
        return True
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    rank = launcher_rank()
    if rank is not None:
        return rank == 0
    return nodes == 1 or not node_rank().strip("0")


def hold(path: Path, *, overwrite: bool) -> None:
    """Lock an output, whose folder exists, until the running command ends."""
    running = _running.get()
    place = _place(path)
    if running is not None and running.is_writer:
        if not running.holds(place):
            running.locks.enter_context(exclusive(place))
        running.may_replace[place] = overwrite


def require_ready(path: Path) -> None:
    """Make the last checks before a claimed output is put in place."""
    running = _running.get()
    place = _place(path)
    if running is None or place not in running.may_replace:
        return
    require_unchanged_inputs()
    is_taken = any(path.iterdir()) if path.is_dir() else path.exists()
    if is_taken and not running.may_replace[place]:
        raise LandgaugeError(
            f"{path} appeared while this command ran, and was left as it is. "
            "Pass --overwrite to replace it, or choose another name."
        )
    running.may_replace[place] = True  # from now on the file is this command's own


def _place(path: Path) -> Path:
    """Return one spelling for an output. A link in its place is replaced, not followed."""
    return path.parent.resolve() / path.name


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
        """Record the state of those of these files that are not recorded yet."""
        for path in paths:
            name = str(path.absolute())
            state = None if name in self._states else _state(name)
            if state:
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
        """Refuse to go on if one of the files is no longer as it was."""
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
    inputs = _inputs.get()
    if inputs is not None:
        inputs.require_unchanged()


def _state(name: str) -> _State | None:
    """Return what git compares too. The change time shows a rewrite that restored the modification time."""
    try:
        found = os.stat(name)  # noqa: PTH116  (a mosaic has thousands of sources, and paths are slow to make)
    except OSError, ValueError:
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold the lock on `path` for the length of the block, or refuse if another process or thread holds it."""
    rest_of_name = zlib.crc32(path.name[50:].encode(errors="replace"))
    lock = path.with_name(f".{path.name[:50]}.{rest_of_name:x}{_LOCK_SUFFIX}")
    for _ in range(_ATTEMPTS):  # a command that clears abandoned locks holds each for an instant
        descriptor = _acquire(lock)
        if descriptor is not None:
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
    for lock in folder.glob(f".*{_LOCK_SUFFIX}"):
        with suppress(OSError):
            descriptor = _acquire(lock)
            if descriptor is not None:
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
                _lock_descriptors.add(descriptor)
                return descriptor
        os.close(descriptor)
        return None

    def _release(lock: Path, descriptor: int) -> None:
        if descriptor in _lock_descriptors:
            _lock_descriptors.remove(descriptor)
            with suppress(OSError):
                lock.unlink()
            os.close(descriptor)

    def _close_in_child() -> None:
        """Keep a forked worker that outlives a killed command from holding its locks."""
        while _lock_descriptors:
            os.close(_lock_descriptors.pop())

    os.register_at_fork(after_in_child=_close_in_child)
