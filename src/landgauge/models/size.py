"""A ceiling on the weights of a network, held while it is built."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from landgauge.errors import LandgaugeError
from landgauge.models.hardware import within_memory

_LEAST_COUNTED = 4096  # for each tensor, since a million tiny layers would take as long as large ones


@dataclass
class _Ceiling:
    left: int
    refusal: str


_CEILINGS: ContextVar[tuple[_Ceiling, ...]] = ContextVar("ceilings", default=())


@contextmanager
def at_most(weights: int, refusal: str) -> Iterator[None]:
    """torch's layers register a weight before they fill it, so the one that passes the ceiling takes no memory."""
    before = _CEILINGS.set((*_CEILINGS.get(), _Ceiling(weights, refusal)))
    try:
        with within_memory(refusal):
            yield
    finally:
        _CEILINGS.reset(before)


def _count(_module: nn.Module, _name: str, weight: nn.Parameter) -> None:
    for ceiling in _CEILINGS.get():
        ceiling.left -= max(weight.numel(), _LEAST_COUNTED)
        if ceiling.left < 0:
            raise LandgaugeError(ceiling.refusal)


# Once and for all, since torch's table of hooks must not change while another thread builds a layer.
register_module_parameter_registration_hook(_count)
