"""Running a trained height network over an image larger than one window, quickly and with no seams."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from landgauge.models.backbones import Backbone
from landgauge.models.calculator import Calculator
from landgauge.models.device import autocast, torch_threads, within_device_memory
from landgauge.models.spec import Tiling

_WINDOW = 1024
_CPU_BATCH_PIXELS = 1 << 19
_GPU_BATCH_PIXELS = 1 << 23


@dataclass(frozen=True)
class WindowedNetwork:
    """A network that cuts an image into overlapping windows, and joins the cores of what it predicts for them."""

    network: Calculator
    tiling: Tiling
    device: torch.device
    precision: torch.dtype
    threads: int | None = None
    """How many of torch's threads each call uses. None leaves the calling thread's count as it is."""

    @torch.inference_mode()
    def __call__(self, image: np.ndarray) -> dict[str, np.ndarray]:
        """Return each variable's (quantile, row, column), for the core of an image that has a margin on every side."""
        with within_device_memory(self.device), torch_threads(self.threads):
            return self._predict(image)

    def core_length(self, length: int) -> int:
        """Return the least length, from `length` up, that splits into equal windows."""
        step = self._step(length)
        return math.ceil(length / step) * step

    def _predict(self, image: np.ndarray) -> dict[str, np.ndarray]:
        margin = self.tiling.margin
        core_height = self._step(image.shape[1] - 2 * margin)
        core_width = self._step(image.shape[2] - 2 * margin)
        windows = torch.from_numpy(image).to(self.device)
        windows = windows.unfold(1, core_height + 2 * margin, core_height)
        windows = windows.unfold(2, core_width + 2 * margin, core_width)
        rows, cols = windows.shape[1:3]

        batch_pixels = _CPU_BATCH_PIXELS if self.device.type == "cpu" else _GPU_BATCH_PIXELS
        batch_size = max(batch_pixels // windows[0, 0, 0].numel(), 1)
        batches = windows.permute(1, 2, 0, 3, 4).flatten(0, 1).split(batch_size)
        with autocast(self.device, self.precision):
            results = [self.network(batch) for batch in batches]

        core = (..., slice(margin, margin + core_height), slice(margin, margin + core_width))
        joined = {}
        for name in results[0]:
            cores = torch.cat([result[name][core] for result in results])
            cores = cores.unflatten(0, (rows, cols)).permute(2, 0, 3, 1, 4)
            joined[name] = cores.reshape(-1, rows * core_height, cols * core_width).cpu().numpy()
        return joined

    def _step(self, length: int) -> int:
        stride = self.tiling.stride
        if self.tiling.fixed:
            return stride
        windows = max(round(length / _WINDOW), 1)
        return math.ceil(length / windows / stride) * stride


def accelerate(network: Calculator, device: torch.device) -> Calculator:
    """Prepare a network, in place, for inference only: fold its batch norms away and move it to the device."""
    network.eval().requires_grad_(False)
    backbone = network.backbone
    if not isinstance(backbone, Backbone):
        _fold_batch_norms(backbone)
    elif hasattr(backbone.body, "return_layers"):  # timm's other extractors hook inner layers, which must stay
        _fold_batch_norms(backbone.body)
    _fold_batch_norms(network.tokeniser)
    with within_device_memory(device):
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def _fold_batch_norms(module: nn.Module) -> None:
    """Fold each batch norm into the convolution that feeds it.

    torch.fx would find more pairs, but while it traces it patches `nn.Module` for every thread.
    """
    for parent in list(module.modules()):
        if not _runs_layers_in_order(parent):
            continue
        for (name, layer), (next_name, next_layer) in pairwise(list(parent.named_children())):
            if type(next_layer) is not nn.BatchNorm2d or name in getattr(parent, "return_layers", ()):
                continue
            if type(layer) is nn.Sequential and len(layer):  # such as a deep stem, which ends in a convolution
                last_name, _ = list(layer.named_children())[-1]
                name = f"{name}.{last_name}"
            convolution = parent.get_submodule(name)
            if type(convolution) is nn.Conv2d:
                parent.set_submodule(name, nn.utils.fuse_conv_bn_eval(convolution, next_layer))
                parent.set_submodule(next_name, nn.Identity())


def _runs_layers_in_order(module: nn.Module) -> bool:
    """Tell whether this is a sequence, timm's list of stages or a block of its ResNets."""
    kind = type(module)
    is_sequence = kind.forward is nn.Sequential.forward
    return is_sequence or hasattr(module, "return_layers") or kind.__module__ == "timm.models.resnet"
