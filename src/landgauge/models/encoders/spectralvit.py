"""SpectralViT: a small network along each pixel's spectrum, then a vision transformer."""

import math
from itertools import pairwise
from typing import Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Autoencoder, Encoder, Tokens
from landgauge.models.encoders.spec import EncoderSpec, Patch, TransformerSettings
from landgauge.models.records import Depth, Width

KERNELS, STRIDES = (7, 7, 5), (5, 5, 3)


class SpectralSettings(TransformerSettings):
    patch: Patch = 4
    adapter_width: int = Field(default=128, ge=4, le=1024)
    local: bool = False
    """Heads favour nearby patches, in place of a table of positions. It learns sooner and suits any image size."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    decoder_width: Width = 512
    decoder_depth: Depth = 1
    decoder_heads: PositiveInt = 16
    mask_ratio: float = Field(default=0.75, gt=0, lt=1)

    @model_validator(mode="after")
    def _decoder_heads_fit(self) -> Self:
        if self.decoder_width % (4 * self.decoder_heads):
            raise ValueError("decoder_width must be a multiple of 4 x decoder_heads")
        return self


SIZES = {
    "nano": SpectralSettings(
        width=96, depth=3, heads=4, adapter_width=32, local=True, decoder_width=64, decoder_heads=4
    ),
    "tiny": SpectralSettings(width=192, depth=12, heads=3, decoder_width=128, decoder_heads=4),
    "small": SpectralSettings(width=384, depth=12, heads=6, decoder_width=256, decoder_heads=8),
    "base": SpectralSettings(width=768, depth=12, heads=12),
    "large": SpectralSettings(width=1024, depth=24, heads=16),
}


class SpectralAdapter(nn.Module):
    """(pixel, band) to (pixel, width). The spectrum's end is padded until the strides skip no band."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = (1, width // 4, width // 2, width)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(before, after, kernel, stride)
            for (before, after), kernel, stride in zip(pairwise(widths), KERNELS, STRIDES, strict=True)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(after) for after in widths[1:])

    def forward(self, spectra: Tensor) -> Tensor:
        features = spectra[..., None]
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            features = _convolve(features, convolution)  # type: ignore[arg-type]
            features = norm(features.flatten(0, 1)).relu_().view_as(features)
        return features.mean(1)


def _convolve(features: Tensor, convolution: nn.Conv1d) -> Tensor:
    """Along axis 1 of (pixel, place, feature), as one matrix product."""
    length, (kernel,), (stride,) = features.shape[1], convolution.kernel_size, convolution.stride
    weight = convolution.weight.mT
    if length < kernel:  # one window: leave out the taps that would see only padding
        return functional.linear(features.flatten(1), weight[:, 1 : length + 1].flatten(1), convolution.bias)[:, None]
    padded = functional.pad(features, (0, 0, 1, (kernel - length - 1) % stride))
    return functional.linear(padded.unfold(1, kernel, stride).mT.flatten(2), weight.flatten(1), convolution.bias)


class SpectralViT(Encoder):
    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        self.settings = settings = spec.settings(SIZES)
        self.width, self.patch = settings.width, settings.patch
        self.side = max(spec.image_size // self.patch, 1)
        self.adapter = SpectralAdapter(settings.adapter_width)
        self.embedding = nn.Linear(self.patch**2 * settings.adapter_width, self.width)
        self.class_token = layers.learned_tokens(self.width)
        self.positions = None if settings.local else layers.learned_tokens(self.side**2, self.width)
        self.blocks = layers.transformer_blocks(self.width, settings.depth, settings.heads, settings.dropout)
        self.norm = layers.layer_norm(self.width)

    def forward(self, image: Tensor) -> Tokens:
        shape = self.grid_shape(image)
        everywhere = torch.arange(math.prod(shape), device=image.device)[None]
        tokens = self.encode(layers.patchify(image, self.patch), everywhere, shape)
        return Tokens(tokens[:, 1:].unflatten(1, shape), tokens[:, 0])

    def encode(self, patches: Tensor, index: Tensor, shape: tuple[int, int]) -> Tensor:
        """The class token, then a token for each of `patches`, which lie at `index` in a grid of `shape`."""
        tokens = self.embedding(self.adapter(patches.flatten(0, 2)).view(*patches.shape[:2], -1))
        bias = None
        if self.positions is None:
            bias = _nearness(layers.grid_places(shape, index.device)[index], self.settings.heads)
        else:
            tokens = tokens + functional.embedding(index, layers.resize_table(self.positions, shape))
        tokens = torch.cat([self.class_token.expand(len(tokens), 1, -1), tokens], 1)
        for block in self.blocks:
            tokens = block(tokens, attn_mask=bias)
        return self.norm(tokens)

    def autoencoder(self, *, paper: bool) -> Autoencoder:
        from landgauge.models.encoders.mae import PaperMAE, ResidualMAE

        return PaperMAE(self) if paper else ResidualMAE(self)

    def transferable(self, other: Encoder) -> tuple[dict[str, Tensor], list[str]]:
        weights, notes = other.state_dict(), []
        if "positions" in weights:
            weights["positions"] = layers.resize_table(weights["positions"], (self.side, self.side))
        if other.spec.bands != self.spec.bands:
            notes.append(
                f"The spectral adapter learned on {other.spec.bands} bands and now gets {self.spec.bands}. "
                "It knows their order and not their wavelengths, so fine-tune it rather than freeze it."
            )
        return weights, notes


def _nearness(places: Tensor, heads: int) -> Tensor:
    """Attention scores to add, (batch, head, token, token): each head reaches twice as far as the one before."""
    slopes = 2.0 ** (1 - torch.arange(heads, device=places.device))
    return functional.pad(layers.distances(places), (1, 0, 1, 0))[:, None] * -slopes[:, None, None]
