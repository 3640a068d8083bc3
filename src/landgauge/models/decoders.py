"""The paper's four decoders (its tables A1 to A4), between (batch, row, column, channel) tokens.

Their widths are the paper's when `decoder_width` is 1,024. The layer that ends each is the task's own.
"""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from landgauge.models.description import Architecture

_RESIDUAL_BLOCKS = 3
_TRANSFORMER_LAYERS, _TRANSFORMER_HEADS = 2, 8


def build_decoder(architecture: Architecture) -> tuple[nn.Module, int]:
    """The decoder, and the width of what it gives."""
    width, full = architecture.width, architecture.decoder_width
    match architecture.decoder:
        case "unet":
            return _UNet(width, full), full // 8
        case "resnet":
            return _ResNet(width, full), full
        case "transformer":
            return _Transformer(width, full, architecture.window_tokens or 1), full
    widths = [width, *[full] * (architecture.decoder_depth - 1)]
    layers = (layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU(inplace=True)))
    return nn.Sequential(*layers), widths[-1]


def _two_convolutions(before: int, after: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.Conv2d(after, after, 3, padding=1), nn.ReLU()
    )


class _UNet(nn.Module):
    def __init__(self, width: int, full: int) -> None:
        super().__init__()
        down, up = [width, full // 4, full // 2, full, full], [full, full // 2, full // 4, full // 8]
        self.down = nn.ModuleList(_two_convolutions(*sizes) for sizes in pairwise(down))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*sizes, 2, 2) for sizes in pairwise(up))
        self.up = nn.ModuleList(
            _two_convolutions(after + skip, after) for after, skip in zip(up[1:], down[3:0:-1], strict=True)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        first, *deeper = self.down
        levels = [first(tokens.permute(0, 3, 1, 2))]
        for block in deeper:  # rounding up lets a grid of 7 tokens be halved three times
            levels.append(block(functional.max_pool2d(levels[-1], 2, ceil_mode=True)))
        features = levels.pop()
        for enlarge, block, skip in zip(self.enlarge, self.up, reversed(levels), strict=True):
            features = block(torch.cat([enlarge(features)[..., : skip.shape[-2], : skip.shape[-1]], skip], 1))
        return features.permute(0, 2, 3, 1)


class _ResNet(nn.Module):
    def __init__(self, width: int, full: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(width, full, 1)
        self.blocks = nn.ModuleList(_two_convolutions(full, full)[:-1] for _ in range(_RESIDUAL_BLOCKS))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        features = self.projection(tokens.permute(0, 3, 1, 2))
        for block in self.blocks:
            features = (features + block(features)).relu()
        return features.permute(0, 2, 3, 1)


class _Transformer(nn.Module):
    def __init__(self, width: int, full: int, side: int) -> None:
        super().__init__()
        inner = full * 3 // 4
        self.projection = nn.Linear(width, inner)
        self.positions = nn.Parameter(0.02 * torch.randn(side * side, inner))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(inner, _TRANSFORMER_HEADS, 2 * full, batch_first=True)
                for _ in range(_TRANSFORMER_LAYERS)
            ),
            nn.Linear(inner, full),
            nn.ReLU(),
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.layers(self.projection(tokens.flatten(1, 2)) + self.positions).unflatten(1, tokens.shape[1:3])
