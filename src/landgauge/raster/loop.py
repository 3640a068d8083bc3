"""The one threaded loop over blocks."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from itertools import islice

import numpy as np
from threadpoolctl import threadpool_limits

from landgauge.outputs.limits import open_file_limit
from landgauge.progress import progress_bar

_REUSED_BYTES = 30 << 20
_FILES_PER_THREAD = 12  # of the limit on open files; most of these go to the handles that stay open


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_blocks[Block, Result](
    work: Callable[[Block], Result], blocks: Sequence[Block], *, label: str | None = None, threads: int | None = None
) -> Iterator[Result]:
    """Yield `work(block)` in order. Only a few blocks are in flight, so memory does not grow with their number.

    Each thread reads, computes and writes its own block, so one thread's I/O overlaps another's arithmetic.
    """
    threads = threads or usable_cores() + 1  # the spare one works while another waits for a file
    threads = min(threads, max(open_file_limit() // _FILES_PER_THREAD, 1))
    np.empty(_REUSED_BYTES, np.uint8)  # once this is freed, glibc reuses smaller arrays' memory instead of remapping it
    waiting = iter(blocks)
    pool = ThreadPoolExecutor(threads)

    def start(block: Block) -> Future[Result]:
        return pool.submit(copy_context().run, work, block)  # the files that it opens are the command's inputs too

    try:
        # BLAS would start threads of its own for small products, and they would spin on the blocks' cores.
        with progress_bar(label) as report, threadpool_limits(1, "blas"):
            running = deque(map(start, islice(waiting, 3 * threads)))
            for done in range(1, len(blocks) + 1):
                result = running.popleft().result()
                running.extend(map(start, islice(waiting, 1)))
                report(done / len(blocks))
                yield result
    finally:
        pool.shutdown(cancel_futures=True)
