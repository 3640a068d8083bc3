"""MERGED: rewrite this docstring.

DINOv3, from timm, with a patch embedding for the bands at hand.

DOFA, from TorchGeo: a vision transformer whose patch filters are generated from the bands' wavelengths.

SatMAE: a patch embedding for each group of bands, all in one sequence. Attributes follow its checkpoint's keys.

HyperSIGMA: a spatial transformer whose features a spectral one gates. Attributes follow its checkpoints' keys.
"""

import re
from pathlib import Path
from typing import Any

import timm
import torch
from pydantic import Field
from timm.layers import PatchEmbed
from torch import Tensor, nn
from torch.nn import functional

from landgauge.models.encoders import layers
from landgauge.models.encoders.autoencoding import band_groups
from landgauge.models.encoders.base import Encoder, Tokens
from landgauge.models.encoders.weights import import_optional, read_weights
from landgauge.models.spec import DEEPEST, LARGEST_PATCH, EncoderSpec, Patch, TransformerSettings, Width

DINOV3_SIZES = {
    "base": TransformerSettings(width=768, depth=12, heads=12, patch=16),
    "small": TransformerSettings(width=384, depth=12, heads=6, patch=16),
    "nano": TransformerSettings(width=64, depth=2, heads=2, patch=8),
}
HUB_NAMES = {768: "timm/vit_base_patch16_dinov3.lvd1689m", 384: "timm/vit_small_patch16_dinov3.lvd1689m"}
_TABLE_SIDE = 14
SATMAE_SIZES = {
    "base": TransformerSettings(width=768, depth=12, heads=12, patch=8),
    "nano": TransformerSettings(width=96, depth=2, heads=2, patch=8),
}
SENTINEL2_NM = (492, 560, 665, 704, 740, 783, 833, 865, 1614, 2202)
SENTINEL2_GROUPS = [[0, 1, 2, 6], [3, 4, 5, 7], [8, 9]]
_POINTS = 8
_SPECTRAL_GRID = (10, 10)
_HYPERSIGMA_TABLE_SIDE = 8
"""Patches along the images that it was pretrained on."""


class DINOv3(Encoder):
    band_weights = ("body.patch_embed.",)

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        self.settings = settings = spec.settings(DINOV3_SIZES)
        self.width, self.patch = settings.width, settings.patch
        self.body: Any = timm.create_model(
            "vit_base_patch16_dinov3",
            in_chans=spec.bands,
            patch_size=self.patch,
            embed_dim=self.width,
            depth=settings.depth,
            num_heads=settings.heads,
            num_classes=0,
            init_values=1.0,  # timm's 1e-5 would leave the blocks idle through a short run from scratch
        )

    def forward(self, image: Tensor) -> Tokens:
        shape, tokens = self.grid_shape(image), self.body.forward_features(image)
        return Tokens(tokens[:, self.body.num_prefix_tokens :].unflatten(1, shape), tokens[:, 0])

    def load_published(self, source: str | Path | None) -> list[str]:
        weights = read_weights(self.spec.name, source or HUB_NAMES.get(self.width))
        if not self.spec.has_bands((665, 560, 490), within_nm=50):
            weights = {key: value for key, value in weights.items() if not key.startswith("patch_embed.")}
        return self.load_matching(self.body, weights, ("patch_embed.",))


class DofaSettings(TransformerSettings):
    # Its convolution pads by a pixel, which would add tokens to smaller patches.
    patch: int = Field(default=16, ge=3, le=LARGEST_PATCH)


DOFA_SIZES = {
    "base": DofaSettings(width=768, depth=12, heads=12),
    "nano": DofaSettings(width=64, depth=2, heads=2, patch=8),
}


class DOFA(Encoder):
    wavelengths_um: Tensor

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        self.settings = settings = spec.settings(DOFA_SIZES)
        self.width, self.patch = settings.width, settings.patch
        self.register_buffer("wavelengths_um", torch.tensor(spec.known_wavelengths()) / 1000, persistent=False)
        self.body = import_optional("torchgeo.models", spec.name, "backbones").DOFA(
            img_size=_TABLE_SIDE * self.patch,
            patch_size=self.patch,
            embed_dim=self.width,
            depth=settings.depth,
            num_heads=settings.heads,
            num_classes=0,
        )
        # TorchGeo leaves this fixed table at 0 for a checkpoint to fill.
        self.body.pos_embed[0, 1:] = layers.grid_sinusoids((_TABLE_SIDE,) * 2, self.width, self.body.pos_embed.device)

    def forward(self, image: Tensor) -> Tokens:
        shape, body = self.grid_shape(image), self.body
        tokens = body.patch_embed(image, self.wavelengths_um)[0] + layers.resize_table(body.pos_embed[0, 1:], shape)
        tokens = torch.cat([(body.cls_token + body.pos_embed[:, :1]).expand(len(image), -1, -1), tokens], 1)
        for block in body.blocks:
            tokens = block(tokens)
        return Tokens(body.fc_norm(tokens[:, 1:]).unflatten(1, shape), body.fc_norm(tokens[:, 1:].mean(1)))

    def load_published(self, source: str | Path | None) -> list[str]:
        home = "dofa_base_patch16_224-a0275954.pth at huggingface.co/torchgeo/dofa" if self.width == 768 else None
        weights = read_weights(self.spec.name, source, pickled_at=home)
        return self.load_matching(self.body, weights, ("fc_norm",))


class SatMAE(Encoder):
    band_weights = ("patch_embed.",)

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        self.settings = settings = spec.settings(SATMAE_SIZES)
        self.width, self.patch = settings.width, settings.patch
        self.groups = _groups(spec)
        self.patch_embed = nn.ModuleList(PatchEmbed(None, self.patch, len(group), self.width) for group in self.groups)
        self.cls_token = layers.learned_tokens(1, 1, self.width)
        self.blocks = layers.transformer_blocks(self.width, settings.depth, settings.heads)
        self.norm = layers.layer_norm(self.width)

    def forward(self, image: Tensor) -> Tokens:
        shape, count, group_width = self.grid_shape(image), len(self.groups), self.width // 12 * 4
        positions = layers.grid_sinusoids(shape, self.width - group_width, image.device)
        groups = layers.sinusoids(torch.arange(count, device=image.device), group_width)
        codes = torch.cat([positions.repeat(count, 1), groups.repeat_interleave(len(positions), 0)], 1)
        tokens = torch.cat(
            [embed(image[:, group]) for embed, group in zip(self.patch_embed, self.groups, strict=True)], 1
        )
        tokens = torch.cat([self.cls_token.expand(len(image), -1, -1), tokens + codes], 1)
        for block in self.blocks:
            tokens = block(tokens)
        tokens = self.norm(tokens)
        return Tokens(tokens[:, 1:].unflatten(1, (count, *shape)).mean(1), tokens[:, 0])

    def load_published(self, source: str | Path | None) -> list[str]:
        home = "pretrain-vit-base-e199.pth at zenodo.org/record/7338613" if self.width == 768 else None
        weights = read_weights(self.spec.name, source, pickled_at=home)
        if self.groups != SENTINEL2_GROUPS:
            weights = {key: value for key, value in weights.items() if not key.startswith(self.band_weights)}
        return self.load_matching(self, weights, self.band_weights)


def _groups(spec: EncoderSpec) -> list[list[int]]:
    if spec.has_bands(SENTINEL2_NM, within_nm=20):
        return SENTINEL2_GROUPS
    if spec.wavelengths_nm is None:
        return [list(range(spec.bands))]
    return [group.tolist() for group in band_groups(spec.known_wavelengths())]


class SigmaSettings(TransformerSettings):
    depth: int = Field(default=12, ge=3, le=DEEPEST)
    patch: Patch = 8
    reduced_width: Width = 128


HYPERSIGMA_SIZES = {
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
        centres = layers.grid_positions((rows, columns), grid.device).flip(-1)[:, None] + 0.5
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
        self.settings = settings = spec.settings(HYPERSIGMA_SIZES)
        width, depth, reduced, count = settings.width, settings.depth, settings.reduced_width, _SPECTRAL_GRID[0] ** 2
        self.width, self.patch = 4 * reduced, settings.patch
        self.taps = (depth // 3 - 1, depth // 2 - 1, 2 * depth // 3 - 1, depth - 1)
        self.patch_embed = PatchEmbed(None, self.patch, spec.bands, width)
        self.spat_map = nn.Linear((_HYPERSIGMA_TABLE_SIDE * self.patch) ** 2, width)
        self.spat_encoder = Stack(settings, depth, _HYPERSIGMA_TABLE_SIDE**2)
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
        pixels = functional.adaptive_avg_pool2d(image, _HYPERSIGMA_TABLE_SIDE * self.patch).flatten(2)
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
