"""What holds for the whole of a command: its outputs are its own, and its inputs stay as they were."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path

from landgauge.errors import LandgaugeError
from landgauge.outputs.limits import is_out_of_files, out_of_files_error
from landgauge.outputs.locks import exclusive
from landgauge.outputs.watch import require_unchanged_inputs, watching_inputs

LOCAL_RANK_VARIABLE = "LANDGAUGE_LOCAL_RANK"


@dataclass
class _Command:
    caller: _Command | None
    is_writer: bool
    locks: ExitStack = field(default_factory=ExitStack)
    may_replace: dict[Path, bool] = field(default_factory=dict)
    """Each claimed output, and whether a file that is found in its place may be replaced."""

    def holds(self, path: Path) -> bool:
        return path in self.may_replace or (self.caller is not None and self.caller.holds(path))


_running: ContextVar[_Command | None] = ContextVar("command", default=None)


def command[**Options, Result](function: Callable[Options, Result]) -> Callable[Options, Result]:
    """Make a function a command: it keeps the outputs that it claims until it ends, and fails if an input changes."""

    @wraps(function)
    def run(*arguments: Options.args, **options: Options.kwargs) -> Result:
        running = _Command(_running.get(), _is_first_process(options.get("nodes", 1)))
        try:
            with _running.set(running), running.locks, watching_inputs():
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


def _is_first_process(nodes: object) -> bool:
    """Every process of a distributed run makes the same call, and only the first writes."""
    is_first_node = nodes == 1 or not node_rank().strip("0")
    return is_first_node and os.environ.get(LOCAL_RANK_VARIABLE, "0") == "0"


def hold(path: Path, *, overwrite: bool) -> None:
    """Lock an output, whose folder exists, until the running command ends."""
    running, place = _running.get(), _place(path)
    if running is not None and running.is_writer:
        if not running.holds(place):
            running.locks.enter_context(exclusive(place))
        running.may_replace[place] = overwrite


def require_ready(path: Path) -> None:
    """Make the last checks before a claimed output is put in place."""
    running, place = _running.get(), _place(path)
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
