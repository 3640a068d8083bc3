"""The fastest backbone and its tokeniser: a small residual network, and a path back down to the finest stage."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

NAME = "compact"
# Saved models rely on these sizes. Another size is another backbone, with its own name.
STEM, WIDTHS, REDUCTIONS = 16, (32, 64, 96), (4, 8, 16)
_RESIDUAL_GAIN = 0.2  # at the start, so that each block begins near the identity


def _layer(before: int, after: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True)
    )


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = _layer(width, width), _layer(width, width)[:-1]
        nn.init.constant_(self.second.get_parameter("1.weight"), _RESIDUAL_GAIN)

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features)).add_(features).relu_()


class CompactBackbone(nn.Module):
    def __init__(self, bands: int) -> None:
        super().__init__()
        self.channels, self.reductions = list(WIDTHS), list(REDUCTIONS)
        self.stem = _layer(bands, STEM, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_layer(before, after, 2), _Residual(after)) for before, after in pairwise((STEM, *WIDTHS))
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        features = self.stem(image)
        return [features := stage(features) for stage in self.stages]


class TopDown(nn.Module):
    """From the coarsest stage to the finest, adding each and refining the sum. The image joins at the last step."""

    def __init__(self, channels: Sequence[int], stride: int, width: int) -> None:
        super().__init__()
        bands, *stages = channels
        widths = [width, *(min(count, 2 * width) for count in stages[1:])]
        self.image = nn.Conv2d(bands, width, stride, stride)
        self.laterals = nn.ModuleList(nn.Conv2d(count, own, 1) for count, own in zip(stages, widths, strict=True))
        self.narrowings = nn.ModuleList(
            nn.Conv2d(coarse, fine, 1) if coarse != fine else nn.Identity() for fine, coarse in pairwise(widths)
        )
        self.mixes = nn.ModuleList(_layer(own, own) for own in widths[:-1])

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        """Tokens as (batch, row, column, channel)."""
        image, *stages = (stage.contiguous(memory_format=torch.channels_last) for stage in stages)
        tokens = self.laterals[-1](stages[-1])
        for level in reversed(range(len(self.mixes))):
            coarse = functional.interpolate(self.narrowings[level](tokens), scale_factor=2, mode="bilinear")
            tokens = self.laterals[level](stages[level]).add_(coarse)
            if not level:
                tokens += self.image(image)
            tokens = tokens + self.mixes[level](tokens)
        return tokens.permute(0, 2, 3, 1).contiguous()
