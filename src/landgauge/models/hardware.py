"""The device to run on, and the fastest arithmetic that it has."""

from contextlib import AbstractContextManager

import torch

from landgauge.errors import LandgaugeError

_PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str | None = None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise LandgaugeError(f"torch cannot use the device {name!r} here. Leave --device out, or give cpu.") from error


def choose_precision(device: torch.device, name: str | None = None, *, training: bool = False) -> torch.dtype:
    """Half precision only where the hardware has it: emulated, it is many times slower than float32."""
    if name is not None:
        if name not in _PRECISIONS:
            raise LandgaugeError(f"--precision is {name!r}. Choose from {', '.join(_PRECISIONS)}.")
        return _PRECISIONS[name]
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        return torch.float32 if training else torch.float16  # float16 gradients would need loss scaling
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device, precision: torch.dtype) -> AbstractContextManager[object]:
    return torch.autocast(device.type, precision if precision != torch.float32 else None, precision != torch.float32)
