"""The height network, SatelliteCalculator: shared tokens, then a prompt, an adapter and a decoder for each variable.

The four decoders are those of the paper's tables A1 to A4, and have its widths when `decoder_width` is 1,024.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from landgauge.models.backbones import COMPACT_NAME, Backbone, CompactBackbone, CompactTokeniser, EncoderBackbone
from landgauge.models.baselines import BaselineHead, ConvertedBackbone, baseline_backbone, baseline_decoder
from landgauge.models.spec import Architecture, BroadBandInputs, OutputSpec

_ADAPTER_HEADS = 4
_DEBLOCKING = 1 / 3  # leaves the step at a border equal to the mean of the steps beside it
_SCORE_LIMIT = 5.0  # keeps the exponential of a score inside float16
_RESIDUAL_BLOCKS = 3
_TRANSFORMER_LAYERS = 2
_TRANSFORMER_HEADS = 8


class Calculator(nn.Module):
    """The network of a height model, or of a baseline that stands in for one.

    Its backbone starts from published weights if `weights` is True, and from a safetensors file if it is a path.
    """

    mean: Tensor
    std: Tensor
    backbone: CompactBackbone | Backbone | ConvertedBackbone | EncoderBackbone
    tokeniser: nn.Module

    def __init__(
        self,
        architecture: Architecture,
        inputs: BroadBandInputs,
        outputs: Sequence[OutputSpec],
        weights: bool | Path = False,
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(inputs.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(inputs.deviation).view(-1, 1, 1), persistent=False)
        bands = len(inputs.bands)
        if architecture.baseline:
            self.backbone = baseline_backbone(architecture, inputs.pixel_size_m, weights)
            self.tokeniser, _, _ = baseline_decoder(architecture.baseline, self.backbone)
        elif architecture.backbone == COMPACT_NAME:
            self.backbone = CompactBackbone(bands)
            channels = [bands, *self.backbone.channels]
            self.tokeniser = CompactTokeniser(channels, architecture.token_stride, architecture.width)
        else:
            if architecture.encoding:
                self.backbone = EncoderBackbone(architecture.encoding)
            else:
                self.backbone = Backbone(
                    architecture.backbone, architecture.stages, architecture.backbone_options, weights
                )
            self.tokeniser = Tokeniser([bands, *self.backbone.channels], [1, *self.backbone.reductions], architecture)
        head = BaselineHead if architecture.baseline else VariableHead
        self.tasks = nn.ModuleDict({output.name: head(architecture, output) for output in outputs})
        self._frozen: list[nn.Module] = []

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        """Predict each variable as (batch, quantile, row, column), in its own unit.

        The image is (batch, band, row, column) in the scene's unit, with NaN where it is missing. An encoder's layers
        follow the four broad bands.
        """
        broad = (image[:, : len(self.mean)] - self.mean) / self.std
        broad = broad.nan_to_num_(0.0).contiguous(memory_format=torch.channels_last)
        if isinstance(self.backbone, EncoderBackbone):
            stages = self.backbone(image[:, len(self.mean) :])
        else:
            stages = self.backbone(broad)
        tokens = self.tokeniser([broad, *stages])
        return {name: task(tokens) for name, task in self.tasks.items()}

    def freeze_backbone(self) -> None:
        """Stop the backbone's pretrained weights and its batch statistics from changing."""
        if isinstance(self.backbone, EncoderBackbone):
            self.backbone.freeze()
        else:
            self.backbone.requires_grad_(False)
        self.backbone.eval()
        self._frozen.append(self.backbone)

    def freeze_features(self) -> None:
        """Leave only the variables' own layers to train."""
        for part in (self.backbone, self.tokeniser):
            part.requires_grad_(False).eval()
            self._frozen.append(part)

    def train(self, mode: bool = True) -> Self:
        """Set the mode as torch does, except that frozen parts stay in evaluation mode."""
        super().train(mode)
        for part in self._frozen:
            part.eval()
        return self


class Tokeniser(nn.Module):
    """The sum of the image and the backbone's stages on one token grid. A deep stage alone holds no pixel detail."""

    def __init__(self, channels: Sequence[int], reductions: Sequence[int], architecture: Architecture) -> None:
        super().__init__()
        stride = architecture.token_stride
        width = architecture.width
        patches = [max(stride // reduction, 1) for reduction in reductions]
        self.projections = nn.ModuleList(
            nn.Conv2d(count, width, patch, patch) for count, patch in zip(channels, patches, strict=True)
        )
        # Upsampled stages are smooth; a convolution lets the fine ones sharpen them.
        upsamples = max(reductions) > stride
        self.mix = nn.Conv2d(width, width, 3, padding=1) if upsamples else None

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        """Return the tokens as (batch, row, column, channel)."""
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


class VariableHead(nn.Module):
    """One variable's prompt, adapter and decoder. Its last layer unfolds each token into its block of pixels."""

    def __init__(self, architecture: Architecture, output: OutputSpec) -> None:
        super().__init__()
        self.output = output
        self.stride = architecture.token_stride
        self.deblocks = architecture.attention_radius is not None
        self.prompt = nn.Parameter(torch.randn(architecture.width))
        self.adapter = Adapter(architecture.width, architecture.attention_radius)
        self.hidden, width = build_decoder(architecture)
        self.last = nn.Linear(width, len(output.quantiles) * self.stride**2)

    def forward(self, tokens: Tensor) -> Tensor:
        """Turn tokens into the variable's (batch, quantile, row, column)."""
        hidden = self.hidden(self.adapter(tokens, self.prompt))
        with torch.autocast(hidden.device.type, enabled=False):  # bfloat16 would round a 40 m tree to 0.25 m
            blocks = self.last(hidden.float())
        pixels = functional.pixel_shuffle(blocks.permute(0, 3, 1, 2).contiguous(), self.stride)
        if not self.training and self.deblocks:
            _deblock(pixels, self.stride)
            _deblock(pixels.mT, self.stride)
        return pixels * self.output.deviation + self.output.mean


def _deblock(pixels: Tensor, stride: int) -> None:
    """Even out, in place, the steps between the blocks that neighbouring tokens draw along the last axis."""
    blocks = pixels.unflatten(-1, (-1, stride))
    before_last = blocks[..., :-1, -2]
    last = blocks[..., :-1, -1]
    first = blocks[..., 1:, 0]
    after_first = blocks[..., 1:, 1]
    excess = (first - last) - (last - before_last + after_first - first) / 2
    last += _DEBLOCKING * excess
    first -= _DEBLOCKING * excess


class Adapter(nn.Module):
    """The paper's adapter: G = F + Attention(prompt, F, F), then G + MLP(LayerNorm(G)).

    Without the residuals, one query would give every token the same output. With a radius, each token gets
    the same attention over its own neighbourhood, so the result does not depend on where a window ends.
    """

    def __init__(self, width: int, radius: int | None) -> None:
        super().__init__()
        self.radius = radius
        self.key_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(inplace=True), nn.Linear(width, width))

    def forward(self, tokens: Tensor, prompt: Tensor) -> Tensor:
        """Adapt tokens of (batch, row, column, channel) to the prompt's variable."""
        normed = self.key_norm(tokens)
        # With one query, it is cheaper to project the query back than to make a key for every token.
        queries = (prompt[:, None] * self.key.weight).unflatten(0, (_ADAPTER_HEADS, -1)).sum(1)
        scores = functional.linear(normed, queries * (len(prompt) / _ADAPTER_HEADS) ** -0.5)
        weights = (_SCORE_LIMIT * torch.tanh(scores / _SCORE_LIMIT)).exp().to(normed.dtype)
        values = self.value(normed).unflatten(-1, (_ADAPTER_HEADS, -1)) * weights[..., None]
        pooled = self._pool(values.flatten(-2)).unflatten(-1, (_ADAPTER_HEADS, -1))
        attended = pooled / self._pool(weights)[..., None]
        tokens = tokens + attended.flatten(-2)
        return tokens + self.mlp(self.mlp_norm(tokens))

    def _pool(self, tokens: Tensor) -> Tensor:
        if self.radius is None:
            return tokens.mean((1, 2), keepdim=True)
        channels = tokens.shape[-1]
        side = 2 * self.radius + 1
        box = tokens.new_full((channels, 1, side, side), 1 / side**2)
        pooled = functional.conv2d(tokens.permute(0, 3, 1, 2), box, padding=self.radius, groups=channels)
        return pooled.permute(0, 2, 3, 1)


def build_decoder(architecture: Architecture) -> tuple[nn.Module, int]:
    """Build a decoder of (batch, row, column, channel) tokens, and return it with the width of its output."""
    token_width = architecture.width
    width = architecture.decoder_width
    match architecture.decoder:
        case "unet":
            return _UNetDecoder(token_width, width), width // 8
        case "resnet":
            return _ResNetDecoder(token_width, width), width
        case "transformer":
            return _TransformerDecoder(token_width, width, architecture.window_tokens or 1), width
    mlp = nn.Sequential()
    last_width = token_width
    for _ in range(architecture.decoder_depth - 1):
        mlp.append(nn.Linear(last_width, width))
        mlp.append(nn.ReLU(inplace=True))
        last_width = width
    return mlp, last_width


def _two_convolutions(before: int, after: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.Conv2d(after, after, 3, padding=1), nn.ReLU()
    )


class _UNetDecoder(nn.Module):
    """A U-Net of four levels over the tokens."""

    def __init__(self, token_width: int, width: int) -> None:
        super().__init__()
        down = [token_width, width // 4, width // 2, width, width]
        up = [width, width // 2, width // 4, width // 8]
        self.down = nn.ModuleList(_two_convolutions(*sizes) for sizes in pairwise(down))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*sizes, 2, 2) for sizes in pairwise(up))
        self.up = nn.ModuleList(
            _two_convolutions(after + skip, after) for after, skip in zip(up[1:], down[3:0:-1], strict=True)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        first, *deeper = self.down
        levels = [first(tokens.permute(0, 3, 1, 2))]
        for block in deeper:  # rounding up lets a grid of 7 tokens be halved three times
            levels.append(block(functional.max_pool2d(levels[-1], 2, ceil_mode=True)))
        features = levels.pop()
        for enlarge, block, skip in zip(self.enlarge, self.up, reversed(levels), strict=True):
            enlarged = enlarge(features)[..., : skip.shape[-2], : skip.shape[-1]]
            features = block(torch.cat([enlarged, skip], 1))
        return features.permute(0, 2, 3, 1)


class _ResNetDecoder(nn.Module):
    """A few residual blocks over the tokens."""

    def __init__(self, token_width: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(token_width, width, 1)
        self.blocks = nn.ModuleList(_two_convolutions(width, width)[:-1] for _ in range(_RESIDUAL_BLOCKS))

    def forward(self, tokens: Tensor) -> Tensor:
        features = self.projection(tokens.permute(0, 3, 1, 2))
        for block in self.blocks:
            features = (features + block(features)).relu()
        return features.permute(0, 2, 3, 1)


class _TransformerDecoder(nn.Module):
    """A transformer over a window of `side` by `side` tokens, whose positions it learns."""

    def __init__(self, token_width: int, width: int, side: int) -> None:
        super().__init__()
        inner = width * 3 // 4
        self.projection = nn.Linear(token_width, inner)
        self.positions = nn.Parameter(0.02 * torch.randn(side * side, inner))
        blocks = [
            nn.TransformerEncoderLayer(inner, _TRANSFORMER_HEADS, 2 * width, batch_first=True)
            for _ in range(_TRANSFORMER_LAYERS)
        ]
        self.layers = nn.Sequential(*blocks, nn.Linear(inner, width), nn.ReLU())

    def forward(self, tokens: Tensor) -> Tensor:
        sequence = self.projection(tokens.flatten(1, 2)) + self.positions
        return self.layers(sequence).unflatten(1, tokens.shape[1:3])
