"""The device to run on, and the fastest arithmetic that it has."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from landgauge.errors import LandgaugeError

_PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str | None = None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        (probe := torch.zeros(1, device=name)).cpu()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LandgaugeError(f"torch cannot use the device {name!r} here. Leave --device out, or give cpu.") from error


def choose_precision(device: torch.device, name: str | None = None, *, training: bool = False) -> torch.dtype:
    """Half precision only where the hardware has it: emulated, it is many times slower than float32."""
    if name is not None:
        if name not in _PRECISIONS:
            raise LandgaugeError(f"--precision is {name!r}. Choose from {', '.join(_PRECISIONS)}.")
        return _PRECISIONS[name]
    if device.type == "cuda":
        with torch.cuda.device(device):  # torch asks the current one
            if torch.cuda.is_bf16_supported(including_emulation=False):
                return torch.bfloat16
        return torch.float32 if training else torch.float16  # float16 gradients would need loss scaling
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device, precision: torch.dtype) -> AbstractContextManager[object]:
    return torch.autocast(device.type, precision if precision != torch.float32 else None, precision != torch.float32)


@contextmanager
def within_memory(remedy: str) -> Iterator[None]:
    """Turn a refused allocation into a message. On a CPU, torch has no type of error for one."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise LandgaugeError(f"There is not enough memory. {remedy}") from error
