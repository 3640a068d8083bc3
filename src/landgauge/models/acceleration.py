"""Rewrites of a trained network that give the same numbers sooner."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.fx.proxy import TraceError

from landgauge.models.backbone import Backbone
from landgauge.models.calculator import Calculator
from landgauge.models.compact import CompactBackbone
from landgauge.models.hardware import within_device_memory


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
