"""UPerNet on one grid of tokens: a pyramid made from it, pooled context at its top, and top-down fusion."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_STRIDES = (1, 2, 4, 8)
_PAPER_WIDTHS, _PAPER_BINS = (256, 512, 1024, 2048), (1, 2, 3, 6)
_REACHES = (3, 5)


class UPerNet(nn.Module):
    """The compact one pools over a fixed reach and has no group norm, so its map does not depend on the window."""

    def __init__(self, channels: int, outputs: int, patch: int, *, paper: bool) -> None:
        super().__init__()
        self.paper = paper
        width = 256 if paper else 32 if channels <= 128 else 96
        widths = _PAPER_WIDTHS if paper else (width,) * len(_STRIDES)
        self.stride = _STRIDES[-1] if paper else min(patch, _STRIDES[-1])
        self.branches = nn.ModuleList(
            self._branch(channels, count, self.stride // stride) for count, stride in zip(widths, _STRIDES, strict=True)
        )
        pools = [nn.AdaptiveAvgPool2d(n) for n in _PAPER_BINS] if paper else [_local_pool(n) for n in _REACHES]
        self.pools = nn.ModuleList(nn.Sequential(pool, self._layer(widths[-1], width, 1)) for pool in pools)
        self.context = self._layer(widths[-1] + len(pools) * width, width, 3)
        self.laterals = nn.ModuleList(self._layer(count, width, 1) for count in widths[:-1])
        self.smoothing = nn.ModuleList(self._layer(width, width, 3) for _ in widths[:-1])
        self.fuse = self._layer(len(widths) * width, width, 3 if paper else 1)
        self.classes = nn.Sequential(nn.Dropout2d(0.5 if paper else 0), nn.Conv2d(width, outputs, 3, padding=1))

    def forward(self, grid: Tensor, shape: tuple[int, int]) -> Tensor:
        """From (batch, row, column, channel) to (batch, output, *shape)."""
        tokens = _resized(grid.permute(0, 3, 1, 2), tuple(-(-side // self.stride) for side in shape))
        levels = [
            branch(
                functional.avg_pool2d(tokens, stride // self.stride, ceil_mode=True) if stride > self.stride else tokens
            )
            for branch, stride in zip(self.branches, _STRIDES, strict=True)
        ]
        top = levels.pop()
        above = self.context(torch.cat([top, *(_resized(pool(top), top.shape[2:]) for pool in self.pools)], 1))
        pyramid = [above]
        for level, lateral, smoothing in zip(reversed(levels), self.laterals[::-1], self.smoothing[::-1], strict=True):
            above = lateral(level) + _resized(above, level.shape[2:])
            pyramid.append(smoothing(above))
        fused = self.fuse(torch.cat([_resized(level, above.shape[2:]) for level in pyramid], 1))
        return self.classes(fused)[..., : shape[0], : shape[1]]

    def _branch(self, channels: int, width: int, enlargement: int) -> nn.Module:
        enlarge = [nn.ConvTranspose2d(width, width, enlargement, enlargement)] if enlargement > 1 else []
        return nn.Sequential(nn.Conv2d(channels, width, 1), *enlarge)

    def _layer(self, channels: int, width: int, kernel: int) -> nn.Module:
        convolution = nn.Conv2d(channels, width, kernel, padding=kernel // 2)
        if self.paper:
            return nn.Sequential(convolution, nn.GroupNorm(32, width), nn.GELU())
        nn.init.kaiming_normal_(convolution.weight)
        return nn.Sequential(convolution, nn.ReLU(inplace=True))


def _local_pool(side: int) -> nn.Module:
    return nn.AvgPool2d(side, 1, side // 2, count_include_pad=False)


def _resized(features: Tensor, shape: tuple[int, ...]) -> Tensor:
    return features if features.shape[2:] == shape else functional.interpolate(features, shape, mode="bilinear")
