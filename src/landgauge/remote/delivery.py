"""Scenes into a folder, a few at a time. Each is put together under a hidden name, where no search sees it."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from landgauge.errors import LandgaugeError
from landgauge.outputs import explained
from landgauge.progress import progress_bar
from landgauge.remote.web import RemoteError, UnreachableError, Web

_STAGING = ".partial"
_TRANSFERS = 4
_MOST_UNREACHABLE_IN_A_ROW = 20


class Job(NamedTuple):
    scene: str
    work: Callable[[Path], int] | RemoteError
    """Puts the scene in place by way of a folder of its own, and gives its bytes; or why it cannot be had."""


@dataclass
class Plan:
    """What a search found, and how to get what the folder lacks."""

    scenes: list[str]
    missing: list[str]
    measure: Callable[[], int | None]
    """The bytes still to fetch."""
    jobs: Iterable[Sequence[Job]]
    """In batches, each made only when the one before is done."""
    notes: list[str]


@dataclass
class Delivery:
    done: int = 0
    bytes: int = 0
    failed: dict[str, str] = field(default_factory=dict)


def deliver(web: Web, plan: Plan, folder: Path) -> Delivery:
    def carry_out(job: Job) -> tuple[str, int | RemoteError]:
        if isinstance(job.work, RemoteError):
            return job.scene, job.work
        staging = folder / _STAGING / job.scene
        try:
            with explained(folder):
                staging.mkdir(exist_ok=True)
                size = job.work(staging)
        except RemoteError as error:
            return job.scene, error
        shutil.rmtree(staging, ignore_errors=True)
        return job.scene, size

    delivery, in_a_row = Delivery(), 0
    with _alone_in(folder), progress_bar("Downloading") as report:
        for batch in plan.jobs:
            with in_parallel(web, carry_out, batch) as outcomes:
                for scene, outcome in outcomes:
                    if isinstance(outcome, int):
                        delivery.done, delivery.bytes, in_a_row = delivery.done + 1, delivery.bytes + outcome, 0
                    else:
                        delivery.failed[scene] = str(outcome)
                        in_a_row += isinstance(outcome, UnreachableError)
                    report((delivery.done + len(delivery.failed)) / len(plan.missing))
                    if in_a_row == _MOST_UNREACHABLE_IN_A_ROW:
                        raise LandgaugeError(f"Stopped after {in_a_row} scenes in a row failed. The last: {outcome}")
    return delivery


@contextmanager
def in_parallel[Task, Result](
    web: Web, work: Callable[[Task], Result], tasks: Sequence[Task]
) -> Iterator[Iterator[Result]]:
    """Unlike the loop over blocks, this breaks off running work when interrupted: a transfer can take an hour."""
    pool = ThreadPoolExecutor(_TRANSFERS)
    try:
        yield pool.map(work, tasks)
    except BaseException:
        web.stop()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / _STAGING / ".lock", timeout=0)
    with explained(folder):
        (folder / _STAGING).mkdir(parents=True, exist_ok=True)
        (probe := folder / f".{os.urandom(4).hex()}").touch()  # an earlier run may have made the hidden folder
        probe.unlink()
        try:
            lock.acquire()
        except Timeout:
            raise LandgaugeError(f"Another download is writing to {folder}. Wait for it, or use another -o.") from None
    try:
        yield
    finally:
        lock.release()
