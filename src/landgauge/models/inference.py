"""A network over an image larger than one window, with no seams."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from landgauge.models.calculator import Calculator
from landgauge.models.description import Tiling
from landgauge.models.hardware import autocast, within_device_memory

_WINDOW = 1024
_CPU_BATCH_PIXELS = 1 << 19
_GPU_BATCH_PIXELS = 1 << 23


@dataclass(frozen=True)
class WindowedNetwork:
    network: Calculator
    tiling: Tiling
    device: torch.device
    precision: torch.dtype

    def core_length(self, length: int) -> int:
        """The least length, from `length` up, that splits into equal windows."""
        step = self._step(length)
        return math.ceil(length / step) * step

    @torch.inference_mode()
    def __call__(self, image: np.ndarray) -> dict[str, np.ndarray]:
        """Each task's (quantile, row, column), for the core of an image that has a margin on every side."""
        with within_device_memory(self.device):
            return self._predict(image)

    def _predict(self, image: np.ndarray) -> dict[str, np.ndarray]:
        margin = self.tiling.margin
        down, across = (self._step(length - 2 * margin) for length in image.shape[1:])
        windows = torch.from_numpy(image).to(self.device)
        windows = windows.unfold(1, down + 2 * margin, down).unfold(2, across + 2 * margin, across)
        rows, cols = windows.shape[1:3]
        budget = _CPU_BATCH_PIXELS if self.device.type == "cpu" else _GPU_BATCH_PIXELS
        batches = windows.permute(1, 2, 0, 3, 4).flatten(0, 1).split(max(budget // windows[0, 0, 0].numel(), 1))
        with autocast(self.device, self.precision):
            results = [self.network(batch) for batch in batches]
        joined = {}
        for name in results[0]:
            cores = torch.cat(
                [result[name][..., margin : margin + down, margin : margin + across] for result in results]
            )
            cores = cores.unflatten(0, (rows, cols)).permute(2, 0, 3, 1, 4)
            joined[name] = cores.reshape(-1, rows * down, cols * across).cpu().numpy()
        return joined

    def _step(self, length: int) -> int:
        stride = self.tiling.stride
        if self.tiling.fixed:
            return stride
        windows = max(round(length / _WINDOW), 1)
        return math.ceil(length / windows / stride) * stride
