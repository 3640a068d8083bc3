"""The one loop over blocks. Its work runs on threads, or through them on the workers of a Dask cluster."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from landgauge import host
from landgauge.errors import LandgaugeError
from landgauge.progress import progress_bar

_REUSED_BYTES = 30 << 20
_FILES_PER_THREAD = 12  # of the limit on open files; most of these go to the handles that stay open
_CONNECT_SECONDS = 10


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_blocks[Block, Result](
    work: Callable[[Block], Result], blocks: Sequence[Block], *, label: str | None = None, threads: int | None = None
) -> Iterator[Result]:
    """Yield `work(block)` in order. Only a few blocks are in flight, so memory does not grow with their number.

    Each thread reads, computes and writes its own block, so one thread's I/O overlaps another's arithmetic.
    """
    threads = threads or usable_cores() + 1  # the spare one works while another waits for a file
    threads = min(threads, max(host.open_file_limit() // _FILES_PER_THREAD, 1))
    np.empty(_REUSED_BYTES, np.uint8)  # once this is freed, glibc reuses smaller arrays' memory instead of remapping it
    waiting = iter(blocks)
    pool = ThreadPoolExecutor(threads, host.THREAD_NAME)

    def start(block: Block) -> Future[Result]:
        return pool.submit(copy_context().run, work, block)  # the files that it opens are the command's inputs too

    try:
        with progress_bar(label) as report, _one_blas_thread():
            running = deque(map(start, islice(waiting, 3 * threads)))
            for done in range(1, len(blocks) + 1):
                result = running.popleft().result()
                running.extend(map(start, islice(waiting, 1)))
                report(done / len(blocks))
                yield result
    finally:
        pool.shutdown(cancel_futures=True)


def _read_blas_threads() -> list[tuple[Any, int]]:
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [(library, library.num_threads) for library in libraries]


def _write_blas_threads(counts: list[tuple[Any, int]]) -> None:
    for library, threads in counts:
        library.set_num_threads(threads)


_blas_threads = host.SharedSetting(_read_blas_threads, _write_blas_threads, itemgetter(0))


def _one_blas_thread() -> AbstractContextManager[object]:
    """Keep BLAS from starting threads for small products, since they would spin on the blocks' cores.

    The limit holds for the whole process, so a program that has other threads goes without it.
    """
    if not host.has_process_to_itself():
        return nullcontext()
    return _blas_threads.held([(library, 1) for library, _ in _read_blas_threads()])


@dataclass(frozen=True)
class BlockExecutor[Block, Result]:
    """The function that `run_blocks` calls for each block, wherever that then does the work."""

    work: Callable[[Block], Result]
    threads: int | None = None
    """How many blocks to keep in flight, if not the loop's usual number."""


@contextmanager
def block_executor[Block, Result](
    work: Callable[[Block], Result], scheduler: str | None
) -> Iterator[BlockExecutor[Block, Result]]:
    """Yield `work` as it is, or with a scheduler a function that hands each block to a worker and waits for it.

    The work goes to the cluster once, as a task's result and not as data, so Dask remakes it if a worker dies.
    """
    if scheduler is None:
        yield BlockExecutor(work)
        return
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise LandgaugeError("--scheduler needs Dask. Install it with: pip install 'landgauge[cluster]'") from None
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise LandgaugeError(
            f"No Dask scheduler answers at {scheduler}. Start one (dask scheduler), and give its tcp:// address."
        ) from error
    with client:
        client.wait_for_workers(1)
        shared = client.submit(_unwrapped, _Opaque(work), pure=False)

        def remotely(block: Block) -> Result:
            try:
                return client.submit(_call, shared, _Opaque(block), pure=False).result()
            except KilledWorker as error:
                raise LandgaugeError(f"Workers keep dying on {block}. Give each more memory.") from error

        yield BlockExecutor(remotely, 2 * sum(client.nthreads().values()))


class _Opaque:
    """A wrapper that keeps Dask from looking inside a value for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _unwrapped(wrapped: _Opaque) -> Any:
    return wrapped.value


def _call[Block, Result](work: Callable[[Block], Result], block: _Opaque) -> Result:
    with host.as_worker():
        return work(block.value)
