"""Packages that only some models need."""

from importlib import import_module
from typing import Any

import torch

from landgauge.errors import LandgaugeError


def optional(module: str, purpose: str, extra: str) -> Any:
    try:
        with torch.device("cpu"):  # the constants that it makes must be real, even while only shapes are tried
            return import_module(module)
    except ImportError as error:
        raise LandgaugeError(
            f"{purpose} needs {module.partition('.')[0]}. Run: pip install 'landgauge[{extra}]'"
        ) from error
