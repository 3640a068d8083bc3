"""MERGED: rewrite this docstring.

Rewrites of a trained network that give the same numbers sooner.

A network over an image larger than one window, with no seams.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.fx.proxy import TraceError

from landgauge.models.backbones import Backbone, CompactBackbone
from landgauge.models.calculator import Calculator
from landgauge.models.device import autocast, within_device_memory
from landgauge.models.spec import Tiling

_WINDOW = 1024
_CPU_BATCH_PIXELS = 1 << 19
_GPU_BATCH_PIXELS = 1 << 23


def accelerate(network: Calculator, device: torch.device, precision: torch.dtype) -> Calculator:
    """Prepare a network, in place, for inference only."""
    network.eval().requires_grad_(False)
    if isinstance(network.backbone, Backbone) and any(
        type(part) is nn.BatchNorm2d for part in network.backbone.modules()
    ):
        with suppress(TraceError, TypeError):  # a backbone that branches on its input keeps its normalisation layers
            network.backbone.body = fuse(network.backbone.body, inplace=True)
    if is_compact := isinstance(network.backbone, CompactBackbone):
        _fold_sequences(network.backbone)
    _fold_sequences(network.tokeniser)
    with within_device_memory(device):
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    # The compact backbone is too narrow to repay the changes of layout.
    if device.type == "cpu" and precision == torch.float32 and not is_compact and _winograd_pays():
        _use_winograd(network)
    return network


def _fold_sequences(module: nn.Module) -> None:
    """Fold batch normalisation without tracing, which fails on a baseline's decoder."""
    for part in list(module.modules()):
        if isinstance(part, nn.Sequential) and [type(layer) for layer in part][:2] == [nn.Conv2d, nn.BatchNorm2d]:
            part[0], part[1] = nn.utils.fuse_conv_bn_eval(*list[Any](part)[:2]), nn.Identity()


def _use_winograd(network: Calculator) -> None:
    """NNPACK takes channels-first tensors, so from its first layer on the whole backbone keeps that layout."""
    reached = False
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Conv2d and _suits_winograd(layer):
            network.set_submodule(name, _WinogradConvolution(layer))
            reached = True
        elif reached and name.startswith("backbone."):
            layer.to(memory_format=torch.contiguous_format)
        elif isinstance(layer, nn.MaxPool2d):
            layer.register_forward_hook(lambda _layer, _inputs, pooled: _channels_first(pooled))


def _channels_first(features: torch.Tensor) -> torch.Tensor:
    """As `contiguous`, but through torch's blocked transpose of a matrix, which is twice as fast."""
    if len(features) > 1 or not features.is_contiguous(memory_format=torch.channels_last):
        return features.contiguous()
    return features.permute(0, 2, 3, 1).flatten(0, 2).t().contiguous().view(features.shape)


def _winograd_pays() -> bool:
    # NNPACK's kernels stop at AVX2; the gain has been measured there, and nowhere else.
    return torch.backends.cpu.get_cpu_capability() == "AVX2" and torch.backends.nnpack.is_available()


def _suits_winograd(layer: nn.Conv2d) -> bool:
    shape = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
    return shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros") and layer.in_channels >= 64


class _WinogradConvolution(nn.Module):
    """A 3 x 3 convolution by Winograd's method, which needs about a fifth of the multiplications."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight.contiguous(), layer.bias

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        # With more than one image NNPACK would pick its slower training kernels.
        images = [
            torch._nnpack_spatial_convolution(image, self.weight, self.bias, [1, 1])
            for image in _channels_first(features).split(1)
        ]
        return images[0] if len(images) == 1 else torch.cat(images)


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
