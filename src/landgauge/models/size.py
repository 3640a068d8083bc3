"""A ceiling on the weights of a network, held while it is built."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from landgauge.errors import LandgaugeError
from landgauge.models.device import within_memory
from landgauge.models.spec import EncoderSpec

_MAX_BY_OPTIONS = 10**9
_MIN_COUNTED = 4096  # for each tensor, since a million tiny layers would take as long as large ones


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


def within_reason(spec: EncoderSpec) -> AbstractContextManager[None]:
    """For an encoder or its decoder. A size that has a name is taken as meant."""
    refusal = f"{spec.name} with the options {spec.options} has over a billion weights. Lower its width or depth."
    return at_most(_MAX_BY_OPTIONS, refusal) if spec.options else nullcontext()


def _count(_module: nn.Module, _name: str, weight: nn.Parameter) -> None:
    for ceiling in _CEILINGS.get():
        ceiling.left -= max(weight.numel(), _MIN_COUNTED)
        if ceiling.left < 0:
            raise LandgaugeError(ceiling.refusal)


# Once and for all, since torch's table of hooks must not change while another thread builds a layer.
register_module_parameter_registration_hook(_count)
