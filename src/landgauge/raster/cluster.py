"""Where the block loop's work runs: on its own threads, or on the workers of a Dask cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from landgauge.errors import LandgaugeError

_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Placed[Block, Result]:
    work: Callable[[Block], Result]
    threads: int | None = None
    """How many blocks to keep in flight, if not the loop's usual number."""


@contextmanager
def placed[Block, Result](work: Callable[[Block], Result], scheduler: str | None) -> Iterator[Placed[Block, Result]]:
    """With a scheduler, each of the loop's threads hands its block to a worker and waits for it.

    The work goes to the cluster once, as a task's result and not as data, so Dask remakes it if a worker dies.
    """
    if scheduler is None:
        yield Placed(work)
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

        yield Placed(remotely, 2 * sum(client.nthreads().values()))


class _Opaque:
    """Dask would otherwise look inside a value for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _unwrapped(wrapped: _Opaque) -> Any:
    return wrapped.value


def _call[Block, Result](work: Callable[[Block], Result], block: _Opaque) -> Result:
    return work(block.value)
