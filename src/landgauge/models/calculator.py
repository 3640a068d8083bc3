"""MERGED: rewrite this docstring.

SatelliteCalculator: shared tokens, then a prompt, an adapter and a decoder for each task.

The paper's four decoders (its tables A1 to A4), between (batch, row, column, channel) tokens.

Their widths are the paper's when `decoder_width` is 1,024. The layer that ends each is the task's own.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from landgauge.models import backbones
from landgauge.models.backbones import Backbone, EncoderBackbone
from landgauge.models.baselines import BaselineHead, Converted, baseline_backbone, baseline_decoder
from landgauge.models.spec import Architecture, BroadBandInputs, OutputSpec

_HEADS = 4
_DEBLOCKING = 1 / 3  # leaves the step at a border equal to the mean of the steps beside it
_SCORE_LIMIT = 5.0  # keeps the exponential of a score inside float16
_RESIDUAL_BLOCKS = 3
_TRANSFORMER_LAYERS, _TRANSFORMER_HEADS = 2, 8


class Calculator(nn.Module):
    """Takes (batch, band, row, column) in the scene's unit, NaN where missing; an encoder's layers follow the bands.

    Gives, for each task, (batch, quantile, row, column) in that variable's unit.
    """

    mean: torch.Tensor
    deviation: torch.Tensor
    backbone: backbones.CompactBackbone | Backbone | Converted | EncoderBackbone

    def __init__(
        self,
        architecture: Architecture,
        inputs: BroadBandInputs,
        outputs: Sequence[OutputSpec],
        weights: bool | Path = False,
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(inputs.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(inputs.deviation).view(-1, 1, 1), persistent=False)
        if architecture.baseline:
            self.backbone = baseline_backbone(architecture, inputs.pixel_size_m, weights)
            self.tokeniser = baseline_decoder(architecture.baseline, self.backbone)[0]
        elif architecture.backbone == backbones.NAME:
            self.backbone = backbones.CompactBackbone(len(inputs.bands))
            channels = [len(inputs.bands), *self.backbone.channels]
            self.tokeniser = backbones.TopDown(channels, architecture.token_stride, architecture.width)
        else:
            self.backbone = (
                EncoderBackbone(architecture.encoding)
                if architecture.encoding
                else Backbone(architecture.backbone, architecture.stages, architecture.backbone_options, weights)
            )
            self.tokeniser = Tokeniser(
                [len(inputs.bands), *self.backbone.channels], [1, *self.backbone.reductions], architecture
            )
        head = BaselineHead if architecture.baseline else VariableHead
        self.tasks = nn.ModuleDict({output.name: head(architecture, output) for output in outputs})
        self._frozen: list[nn.Module] = []

    def freeze_backbone(self) -> None:
        self._frozen.append(self.backbone.eval())
        self.backbone.freeze() if isinstance(self.backbone, EncoderBackbone) else self.backbone.requires_grad_(False)

    def freeze_features(self) -> None:
        """Leave only the tasks' own layers to train."""
        self._frozen += [part.requires_grad_(False).eval() for part in (self.backbone, self.tokeniser)]

    def train(self, mode: bool = True) -> Calculator:
        super().train(mode)
        for part in self._frozen:
            part.eval()
        return self

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        broad, further = image[:, : len(self.mean)], image[:, len(self.mean) :]
        broad = ((broad - self.mean) / self.deviation).nan_to_num_(0.0).contiguous(memory_format=torch.channels_last)
        tokens = self.tokeniser(
            [broad, *self.backbone(further if isinstance(self.backbone, EncoderBackbone) else broad)]
        )
        return {name: task(tokens) for name, task in self.tasks.items()}


class Tokeniser(nn.Module):
    """Sums the image and the backbone's stages on one token grid. A deep stage alone holds no pixel detail."""

    def __init__(self, channels: Sequence[int], reductions: Sequence[int], architecture: Architecture) -> None:
        super().__init__()
        self.stride, width = architecture.token_stride, architecture.width
        patches = [max(self.stride // reduction, 1) for reduction in reductions]
        self.projections = nn.ModuleList(
            nn.Conv2d(count, width, patch, patch) for count, patch in zip(channels, patches, strict=True)
        )
        # Upsampled stages are smooth; a convolution lets the fine ones sharpen them.
        upsamples = max(reductions) > self.stride
        self.mix = nn.Conv2d(width, width, 3, padding=1) if upsamples else None

    def forward(self, stages: Sequence[torch.Tensor]) -> torch.Tensor:
        """Tokens as (batch, row, column, channel)."""
        projected = [
            projection(stage.contiguous(memory_format=torch.channels_last))
            for projection, stage in zip(self.projections, stages, strict=True)
        ]
        tokens = projected.pop()
        for finer in reversed(projected):
            if tokens.shape != finer.shape:
                tokens = functional.interpolate(tokens, finer.shape[-2:], mode="bilinear")
            tokens = tokens + finer
        if self.mix is not None:
            tokens = tokens + self.mix(tokens.relu()).contiguous(memory_format=torch.channels_last)
        return tokens.permute(0, 2, 3, 1).contiguous()


class Adapter(nn.Module):
    """G = F + Attention(prompt, F, F), then G + MLP(LayerNorm(G)).

    Without the residuals, one query would give every token the same output. With a radius, each token gets
    the same attention over its own neighbourhood, so the result does not depend on where a window ends.
    """

    def __init__(self, width: int, radius: int | None) -> None:
        super().__init__()
        self.radius = radius
        self.key_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(inplace=True), nn.Linear(width, width))

    def forward(self, tokens: torch.Tensor, prompt: torch.Tensor) -> torch.Tensor:
        normed = self.key_norm(tokens)
        # With one query, it is cheaper to project the query back than to make a key for every token.
        queries = (prompt[:, None] * self.key.weight).unflatten(0, (_HEADS, -1)).sum(1)
        scores = functional.linear(normed, queries * (len(prompt) / _HEADS) ** -0.5)
        weights = (_SCORE_LIMIT * torch.tanh(scores / _SCORE_LIMIT)).exp()
        weights = weights.to(normed.dtype)
        values = self.value(normed).unflatten(-1, (_HEADS, -1)) * weights[..., None]
        attended = self._pool(values.flatten(-2)).unflatten(-1, (_HEADS, -1)) / self._pool(weights)[..., None]
        tokens = tokens + attended.flatten(-2)
        return tokens + self.mlp(self.mlp_norm(tokens))

    def _pool(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.radius is None:
            return tokens.mean((1, 2), keepdim=True)
        channels, side = tokens.shape[-1], 2 * self.radius + 1
        box = tokens.new_full((channels, 1, side, side), 1 / side**2)
        pooled = functional.conv2d(tokens.permute(0, 3, 1, 2), box, padding=self.radius, groups=channels)
        return pooled.permute(0, 2, 3, 1)


class VariableHead(nn.Module):
    """One variable's prompt, adapter and decoder. The decoder unfolds each token into its block of pixels."""

    def __init__(self, architecture: Architecture, output: OutputSpec) -> None:
        super().__init__()
        self.output, self.stride = output, architecture.token_stride
        self.deblocks = architecture.attention_radius is not None
        self.prompt = nn.Parameter(torch.randn(architecture.width))
        self.adapter = Adapter(architecture.width, architecture.attention_radius)
        self.hidden, width = build_decoder(architecture)
        self.last = nn.Linear(width, len(output.quantiles) * self.stride**2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.hidden(self.adapter(tokens, self.prompt))
        with torch.autocast(hidden.device.type, enabled=False):  # bfloat16 would round a 40 m tree to 0.25 m
            blocks = self.last(hidden.float())
        pixels = functional.pixel_shuffle(blocks.permute(0, 3, 1, 2).contiguous(), self.stride)
        if not self.training and self.deblocks:
            _deblock(pixels, self.stride)
            _deblock(pixels.mT, self.stride)
        return pixels * self.output.deviation + self.output.mean


def _deblock(pixels: torch.Tensor, stride: int) -> None:
    """Even out, in place, the steps between the blocks that neighbouring tokens draw along the last axis."""
    blocks = pixels.unflatten(-1, (-1, stride))
    inner, last, first, next_inner = blocks[..., :-1, -2], blocks[..., :-1, -1], blocks[..., 1:, 0], blocks[..., 1:, 1]
    excess = (first - last) - (last - inner + next_inner - first) / 2
    last += _DEBLOCKING * excess
    first -= _DEBLOCKING * excess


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
