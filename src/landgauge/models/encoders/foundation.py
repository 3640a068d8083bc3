"""The published foundation models as encoders: DINOv3, DOFA, SatMAE and HyperSIGMA.

They are fine-tuned from their makers' weights, so their attributes follow the keys of those checkpoints.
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
from landgauge.models.encoders.base import MAX_PATCH, Encoder, PatchSize, Tokens, TransformerSettings
from landgauge.models.encoders.weights import import_optional, read_weights
from landgauge.models.spec import MAX_DEPTH, EncoderSpec, Width

SENTINEL2_NM = (492, 560, 665, 704, 740, 783, 833, 865, 1614, 2202)
_PUBLISHED_WIDTH = 768

# DINOv3

DINOV3_SIZES = {
    "base": TransformerSettings(width=768, depth=12, heads=12, patch=16),
    "small": TransformerSettings(width=384, depth=12, heads=6, patch=16),
    "nano": TransformerSettings(width=64, depth=2, heads=2, patch=8),
}
_DINOV3_HUB_NAMES = {768: "timm/vit_base_patch16_dinov3.lvd1689m", 384: "timm/vit_small_patch16_dinov3.lvd1689m"}


class DINOv3(Encoder):
    """DINOv3 from timm, with a patch embedding for the bands at hand."""

    band_weights = ("body.patch_embed.",)

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        settings = spec.settings(DINOV3_SIZES)
        self.settings = settings
        self.width = settings.width
        self.patch = settings.patch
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
        """Encode a batch of normalised images."""
        shape = self.grid_shape(image)
        tokens = self.body.forward_features(image)
        return Tokens(tokens[:, self.body.num_prefix_tokens :].unflatten(1, shape), tokens[:, 0])

    def load_published(self, source: str | Path | None) -> list[str]:
        """Load timm's weights. Their patch embedding is kept only for red, green and blue."""
        weights = read_weights(self.spec.name, source or _DINOV3_HUB_NAMES.get(self.width))
        if not self.spec.has_bands((665, 560, 490), within_nm=50):
            weights = {key: value for key, value in weights.items() if not key.startswith("patch_embed.")}
        return self.load_matching(self.body, weights, ("patch_embed.",))


# DOFA

_DOFA_TABLE_SIDE = 14


class DofaSettings(TransformerSettings):
    """The sizes of DOFA."""

    # Its convolution pads by a pixel, which would add tokens to smaller patches.
    patch: int = Field(default=16, ge=3, le=MAX_PATCH)


DOFA_SIZES = {
    "base": DofaSettings(width=768, depth=12, heads=12),
    "nano": DofaSettings(width=64, depth=2, heads=2, patch=8),
}


class DOFA(Encoder):
    """DOFA from TorchGeo: a vision transformer whose patch filters are generated from the bands' wavelengths."""

    wavelengths_um: Tensor

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        settings = spec.settings(DOFA_SIZES)
        self.settings = settings
        self.width = settings.width
        self.patch = settings.patch
        self.register_buffer("wavelengths_um", torch.tensor(spec.known_wavelengths()) / 1000, persistent=False)
        self.body = import_optional("torchgeo.models", spec.name, "backbones").DOFA(
            img_size=_DOFA_TABLE_SIDE * self.patch,
            patch_size=self.patch,
            embed_dim=self.width,
            depth=settings.depth,
            num_heads=settings.heads,
            num_classes=0,
        )
        # TorchGeo leaves this fixed table at 0 for a checkpoint to fill.
        table = self.body.pos_embed
        table[0, 1:] = layers.grid_sinusoids((_DOFA_TABLE_SIDE, _DOFA_TABLE_SIDE), self.width, table.device)

    def forward(self, image: Tensor) -> Tokens:
        """Encode a batch of normalised images."""
        shape = self.grid_shape(image)
        body = self.body
        tokens = body.patch_embed(image, self.wavelengths_um)[0] + layers.resize_table(body.pos_embed[0, 1:], shape)
        class_token = (body.cls_token + body.pos_embed[:, :1]).expand(len(image), -1, -1)
        tokens = torch.cat([class_token, tokens], 1)
        for block in body.blocks:
            tokens = block(tokens)
        return Tokens(body.fc_norm(tokens[:, 1:]).unflatten(1, shape), body.fc_norm(tokens[:, 1:].mean(1)))

    def load_published(self, source: str | Path | None) -> list[str]:
        """Load TorchGeo's checkpoint, converted to safetensors. It has no final norm."""
        home = "dofa_base_patch16_224-a0275954.pth at huggingface.co/torchgeo/dofa"
        weights = read_weights(self.spec.name, source, pickled_at=home if self.width == _PUBLISHED_WIDTH else None)
        return self.load_matching(self.body, weights, ("fc_norm",))


# SatMAE

SATMAE_SIZES = {
    "base": TransformerSettings(width=768, depth=12, heads=12, patch=8),
    "nano": TransformerSettings(width=96, depth=2, heads=2, patch=8),
}
_SENTINEL2_GROUPS = [[0, 1, 2, 6], [3, 4, 5, 7], [8, 9]]


class SatMAE(Encoder):
    """A vision transformer with a patch embedding for each group of bands, all in one sequence."""

    band_weights = ("patch_embed.",)

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        settings = spec.settings(SATMAE_SIZES)
        self.settings = settings
        self.width = settings.width
        self.patch = settings.patch
        self.groups = _satmae_groups(spec)
        self.patch_embed = nn.ModuleList(PatchEmbed(None, self.patch, len(group), self.width) for group in self.groups)
        self.cls_token = layers.learned_tokens(1, 1, self.width)
        self.blocks = layers.transformer_blocks(self.width, settings.depth, settings.heads)
        self.norm = layers.layer_norm(self.width)

    def forward(self, image: Tensor) -> Tokens:
        """Encode a batch of normalised images."""
        shape = self.grid_shape(image)
        count = len(self.groups)
        group_width = self.width // 12 * 4
        positions = layers.grid_sinusoids(shape, self.width - group_width, image.device)
        groups = layers.sinusoids(torch.arange(count, device=image.device), group_width)
        codes = torch.cat([positions.repeat(count, 1), groups.repeat_interleave(len(positions), 0)], 1)
        embedded = [embed(image[:, group]) for embed, group in zip(self.patch_embed, self.groups, strict=True)]
        tokens = torch.cat(embedded, 1) + codes
        tokens = torch.cat([self.cls_token.expand(len(image), -1, -1), tokens], 1)
        for block in self.blocks:
            tokens = block(tokens)
        tokens = self.norm(tokens)
        return Tokens(tokens[:, 1:].unflatten(1, (count, *shape)).mean(1), tokens[:, 0])

    def load_published(self, source: str | Path | None) -> list[str]:
        """Load the converted checkpoint. Its patch embeddings are kept only for Sentinel-2's ten bands."""
        home = "pretrain-vit-base-e199.pth at zenodo.org/record/7338613"
        weights = read_weights(self.spec.name, source, pickled_at=home if self.width == _PUBLISHED_WIDTH else None)
        if self.groups != _SENTINEL2_GROUPS:
            weights = {key: value for key, value in weights.items() if not key.startswith(self.band_weights)}
        return self.load_matching(self, weights, self.band_weights)


def _satmae_groups(spec: EncoderSpec) -> list[list[int]]:
    if spec.has_bands(SENTINEL2_NM, within_nm=20):
        return _SENTINEL2_GROUPS
    if spec.wavelengths_nm is None:
        return [list(range(spec.bands))]
    return [group.tolist() for group in layers.band_groups(spec.known_wavelengths())]


# HyperSIGMA

_SAMPLED_POINTS = 8
_SPECTRAL_GRID = (10, 10)
_HYPERSIGMA_TABLE_SIDE = 8  # patches along the images that it was pretrained on


class SigmaSettings(TransformerSettings):
    """The sizes of HyperSIGMA."""

    depth: int = Field(default=12, ge=3, le=MAX_DEPTH)
    patch: PatchSize = 8
    reduced_width: Width = 128


HYPERSIGMA_SIZES = {
    "base": SigmaSettings(width=768, heads=12),
    "nano": SigmaSettings(width=32, depth=3, heads=2, patch=4, reduced_width=16),
}


class SampledAttention(nn.Module):
    """Attention in which each token reads a few points, which its query places around it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.sampling_offsets = nn.Linear(width, heads * _SAMPLED_POINTS * 2)

    def forward(self, grid: Tensor) -> Tensor:
        """Attend within a grid of (batch, row, column, width)."""
        batch, rows, columns, _ = grid.shape
        query, key, value = self.qkv(grid).chunk(3, -1)
        offsets = self.sampling_offsets(query).view(batch, rows * columns, self.heads, _SAMPLED_POINTS, 2)
        offsets = offsets.transpose(1, 2).flatten(0, 1)
        centres = layers.grid_positions((rows, columns), grid.device).flip(-1)[:, None] + 0.5
        points = 2 * (centres + offsets) / centres.new_tensor([columns, rows]) - 1
        query, key, value = (
            part.permute(0, 3, 1, 2).reshape(batch * self.heads, -1, rows, columns) for part in (query, key, value)
        )
        key, value = (functional.grid_sample(part, points, align_corners=False) for part in (key, value))
        scores = (query.flatten(2)[..., None] * key).sum(1, keepdim=True) * key.shape[1] ** -0.5
        attended = (scores.softmax(-1) * value).sum(-1)
        return self.proj(attended.reshape(batch, -1, rows, columns).permute(0, 2, 3, 1))


class SigmaBranch(nn.Module):
    """A branch of HyperSIGMA: two blocks of sampled attention, then one of full attention, and so on."""

    def __init__(self, settings: SigmaSettings, depth: int, positions: int) -> None:
        super().__init__()
        self.pos_embed = layers.learned_tokens(1, positions, settings.width)
        self.blocks = layers.transformer_blocks(settings.width, depth, settings.heads)
        for index, block in enumerate(self.blocks, 1):
            if index % 3:
                block.attn = SampledAttention(settings.width, settings.heads)

    def forward(self, tokens: Tensor, shape: tuple[int, int]) -> list[Tensor]:
        """Return the tokens that each block gives."""
        tokens = tokens + layers.resize_table(self.pos_embed[0], shape)
        outputs = []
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
    """A spatial transformer, four of whose feature maps a spectral transformer gates."""

    band_weights = ("patch_embed.",)

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        settings = spec.settings(HYPERSIGMA_SIZES)
        width = settings.width
        depth = settings.depth
        reduced = settings.reduced_width
        count = _SPECTRAL_GRID[0] ** 2
        self.settings = settings
        self.width = 4 * reduced
        self.patch = settings.patch
        self.taps = (depth // 3 - 1, depth // 2 - 1, 2 * depth // 3 - 1, depth - 1)
        self.patch_embed = PatchEmbed(None, self.patch, spec.bands, width)
        self.spat_map = nn.Linear((_HYPERSIGMA_TABLE_SIDE * self.patch) ** 2, width)
        self.spat_encoder = SigmaBranch(settings, depth, _HYPERSIGMA_TABLE_SIDE**2)
        self.spec_encoder = SigmaBranch(settings, depth // 3, count)  # the gates read no later block
        self.spectral_score = nn.Linear(width, 1, bias=False)
        self.gates = nn.ModuleList(
            nn.Sequential(nn.Linear(count, reduced, bias=False), nn.ReLU(), nn.Linear(reduced, width, bias=False))
            for _ in self.taps
        )
        self.reductions = nn.ModuleList(nn.Linear(width, reduced, bias=False) for _ in self.taps)
        self.fused_norm = layers.layer_norm(self.width)

    def forward(self, image: Tensor) -> Tokens:
        """Encode a batch of normalised images."""
        shape = self.grid_shape(image)
        maps = self.spat_encoder(self.patch_embed(image), shape)
        pixels = functional.adaptive_avg_pool2d(image, _HYPERSIGMA_TABLE_SIDE * self.patch).flatten(2)
        spectra = functional.adaptive_avg_pool1d(pixels.mT, _SPECTRAL_GRID[0] ** 2).mT
        spectral_tokens = self.spec_encoder(self.spat_map(spectra), _SPECTRAL_GRID)[-1]
        scores = self.spectral_score(spectral_tokens).mT
        reduced = []
        for tap, gate, reduce in zip(self.taps, self.gates, self.reductions, strict=True):
            gated = maps[tap] * (1 + gate(scores).sigmoid())
            reduced.append(reduce(gated))
        fused = self.fused_norm(torch.cat(reduced, -1))
        return Tokens(fused.unflatten(1, shape), fused.mean(1))

    def load_published(self, source: str | Path | None) -> list[str]:
        """Load one file that holds both checkpoints, their keys prefixed with spat_encoder. and spec_encoder."""
        home = "spat- and spec-vit-base-ultra-checkpoint-1599.pth at huggingface.co/WHU-Sigma/HyperSIGMA"
        is_published = self.settings.width == _PUBLISHED_WIDTH
        stored = read_weights(self.spec.name, source, pickled_at=home if is_published else None)
        weights = {}
        for key, value in stored.items():
            block = re.match(r"spec_encoder\.blocks\.(\d+)", key)
            if not block or int(block[1]) < len(self.spec_encoder.blocks):
                weights[key.replace("spec_encoder.spat_map", "spat_map")] = value
        fusion = ("spectral_score", "gates", "reductions", "fused_norm")
        return self.load_matching(self, weights, ("patch_embed", "spat_map", "pos_embed", "sampling_offsets", *fusion))
