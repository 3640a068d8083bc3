"""The one threaded loop over blocks."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from landgauge.progress import progress_bar

Block = TypeVar("Block")
Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_blocks(
    work: Callable[[Block], Result], blocks: Sequence[Block], *, label: str | None = None, threads: int | None = None
) -> Iterator[Result]:
    """Yield `work(block)` in order. Only a few blocks are in flight, so memory does not grow with their number.

    Each thread reads, computes and writes its own block, so one thread's I/O overlaps another's arithmetic.
    """
    threads = threads or usable_cores()
    waiting = iter(blocks)
    pool = ThreadPoolExecutor(threads)
    try:
        with progress_bar(label) as report:
            running: deque[Future[Result]] = deque(pool.submit(work, block) for block in islice(waiting, 3 * threads))
            for done in range(1, len(blocks) + 1):
                result = running.popleft().result()
                running.extend(pool.submit(work, block) for block in islice(waiting, 1))
                report(done / len(blocks))
                yield result
    finally:
        pool.shutdown(cancel_futures=True)
