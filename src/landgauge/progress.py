"""What long work tells the user: its progress, as a bar or in the log, and its notes.

Everything is logged below the logger `landgauge`. The library adds no handler, so Python shows warnings by itself,
and progress once the caller asks for INFO.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from landgauge.errors import for_caller

SECONDS_BETWEEN_LINES = 15.0

logger = logging.getLogger("landgauge")


@contextmanager
def progress_bar(label: str | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the fraction done, from 0 to 1. With no label, nothing is shown.

    A terminal gets a bar. Anything else gets a line in the log every so often, as does work on another thread, whose
    bars would overwrite each other.
    """
    if label is None:
        yield lambda fraction: None
    elif _stderr_is_terminal() and threading.current_thread() is threading.main_thread():
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        with Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
            task = bar.add_task(label, total=1.0)
            yield lambda fraction: bar.update(task, completed=fraction)
    else:
        yield _ProgressLog(label).update


def log_notes(notes: Iterable[str]) -> None:
    """Log each note as a warning, in the caller's spelling."""
    for note in notes:
        logger.warning("%s", for_caller(note))


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Show the log as the command line does: progress only for work that lasts, and only where there is no bar."""
    quiet_until = time.monotonic() + SECONDS_BETWEEN_LINES
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.levelno > logging.INFO or time.monotonic() >= quiet_until)
    earlier_level = logger.level
    earlier_propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if _stderr_is_terminal() else logging.INFO)
    logger.propagate = False  # another library may have given the root logger a handler
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier_level)
        logger.propagate = earlier_propagate


def _stderr_is_terminal() -> bool:
    """Tell whether a person is watching standard error, which a program with no console does not have."""
    return sys.stderr is not None and sys.stderr.isatty()


class _ProgressLog:
    """Logs the fraction done, at most once in each interval, so that short work logs nothing."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._started = time.monotonic()
        self._last_logged = self._started

    def update(self, fraction: float) -> None:
        now = time.monotonic()
        if now - self._last_logged >= SECONDS_BETWEEN_LINES:
            self._last_logged = now
            elapsed = timedelta(seconds=round(now - self._started))
            logger.info("%s: %.0f%% after %s", self._label, 100 * fraction, elapsed)
