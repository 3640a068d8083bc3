"""HyperSIGMA: a spatial transformer whose features a spectral one gates. Attributes follow its checkpoints' keys."""

import re
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from timm.layers import PatchEmbed
from torch import Tensor, nn
from torch.nn import functional

from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Encoder, Tokens
from landgauge.models.encoders.published import read_weights
from landgauge.models.encoders.spec import EncoderSpec, Patch, TransformerSettings
from landgauge.models.records import DEEPEST, Width

_POINTS = 8
_SPECTRAL_GRID = (10, 10)
_TABLE_SIDE = 8
"""Patches along the images that it was pretrained on."""


class SigmaSettings(TransformerSettings):
    depth: int = Field(default=12, ge=3, le=DEEPEST)
    patch: Patch = 8
    reduced_width: Width = 128


SIZES = {
    "base": SigmaSettings(width=768, heads=12),
    "nano": SigmaSettings(width=32, depth=3, heads=2, patch=4, reduced_width=16),
}


class SampledAttention(nn.Module):
    """Each token of (batch, row, column, width) attends to a few points, which its query places around it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.sampling_offsets = nn.Linear(width, heads * _POINTS * 2)

    def forward(self, grid: Tensor) -> Tensor:
        batch, rows, columns, _ = grid.shape
        query, key, value = self.qkv(grid).chunk(3, -1)
        offsets = self.sampling_offsets(query).view(batch, rows * columns, self.heads, _POINTS, 2).transpose(1, 2)
        centres = layers.grid_places((rows, columns), grid.device).flip(-1)[:, None] + 0.5
        points = 2 * (centres + offsets.flatten(0, 1)) / centres.new_tensor([columns, rows]) - 1
        query, key, value = (
            part.permute(0, 3, 1, 2).reshape(batch * self.heads, -1, rows, columns) for part in (query, key, value)
        )
        key, value = (functional.grid_sample(part, points, align_corners=False) for part in (key, value))
        scores = (query.flatten(2)[..., None] * key).sum(1, keepdim=True) * key.shape[1] ** -0.5
        return self.proj((scores.softmax(-1) * value).sum(-1).reshape(batch, -1, rows, columns).permute(0, 2, 3, 1))


class Stack(nn.Module):
    """Two blocks of sampled attention, then one of full attention, and so on."""

    def __init__(self, settings: SigmaSettings, depth: int, positions: int) -> None:
        super().__init__()
        self.pos_embed = layers.learned_tokens(1, positions, settings.width)
        self.blocks = layers.transformer_blocks(settings.width, depth, settings.heads)
        for index, block in enumerate(self.blocks, 1):
            if index % 3:
                block.attn = SampledAttention(settings.width, settings.heads)

    def forward(self, tokens: Tensor, shape: tuple[int, int]) -> list[Tensor]:
        """What each block gives."""
        tokens, outputs = tokens + layers.resize_table(self.pos_embed[0], shape), []
        block: Any
        for block in self.blocks:
            normed = block.norm1(tokens)
            if isinstance(block.attn, SampledAttention):
                normed = normed.unflatten(1, shape)
            tokens = tokens + block.attn(normed).reshape_as(tokens)
            tokens = tokens + block.mlp(block.norm2(tokens))
            outputs.append(tokens)
        return outputs


class HyperSIGMA(Encoder):
    band_weights = ("patch_embed.",)

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        self.settings = settings = spec.settings(SIZES)
        width, depth, reduced, count = settings.width, settings.depth, settings.reduced_width, _SPECTRAL_GRID[0] ** 2
        self.width, self.patch = 4 * reduced, settings.patch
        self.taps = (depth // 3 - 1, depth // 2 - 1, 2 * depth // 3 - 1, depth - 1)
        self.patch_embed = PatchEmbed(None, self.patch, spec.bands, width)
        self.spat_map = nn.Linear((_TABLE_SIDE * self.patch) ** 2, width)
        self.spat_encoder = Stack(settings, depth, _TABLE_SIDE**2)
        self.spec_encoder = Stack(settings, depth // 3, count)  # the gates read no later block
        self.spectral_score = nn.Linear(width, 1, bias=False)
        self.gates = nn.ModuleList(
            nn.Sequential(nn.Linear(count, reduced, bias=False), nn.ReLU(), nn.Linear(reduced, width, bias=False))
            for _ in self.taps
        )
        self.reductions = nn.ModuleList(nn.Linear(width, reduced, bias=False) for _ in self.taps)
        self.fused_norm = layers.layer_norm(self.width)

    def forward(self, image: Tensor) -> Tokens:
        shape = self.grid_shape(image)
        maps = self.spat_encoder(self.patch_embed(image), shape)
        pixels = functional.adaptive_avg_pool2d(image, _TABLE_SIDE * self.patch).flatten(2)
        spectra = functional.adaptive_avg_pool1d(pixels.mT, _SPECTRAL_GRID[0] ** 2).mT
        scores = self.spectral_score(self.spec_encoder(self.spat_map(spectra), _SPECTRAL_GRID)[-1]).mT
        parts = zip(self.taps, self.gates, self.reductions, strict=True)
        fused = torch.cat([reduce(maps[tap] * (1 + gate(scores).sigmoid())) for tap, gate, reduce in parts], -1)
        fused = self.fused_norm(fused)
        return Tokens(fused.unflatten(1, shape), fused.mean(1))

    def load_published(self, source: str | Path | None) -> list[str]:
        """From one file that holds both checkpoints, their keys prefixed with spat_encoder. and spec_encoder."""
        home = "spat- and spec-vit-base-ultra-checkpoint-1599.pth at huggingface.co/WHU-Sigma/HyperSIGMA"
        weights = {}
        published = self.spat_map.out_features == 768
        for key, value in read_weights(self.spec.name, source, pickled_at=home if published else None).items():
            block = re.match(r"spec_encoder\.blocks\.(\d+)", key)
            if not block or int(block[1]) < len(self.spec_encoder.blocks):
                weights[key.replace("spec_encoder.spat_map", "spat_map")] = value
        fusion = ("spectral_score", "gates", "reductions", "fused_norm")
        return self.load_matching(self, weights, ("patch_embed", "spat_map", "pos_embed", "sampling_offsets", *fusion))
