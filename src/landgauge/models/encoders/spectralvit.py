"""SpectralViT, a small network along each pixel's spectrum and then a vision transformer, and its autoencoders."""

import math
from itertools import pairwise
from typing import Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Autoencoder, Encoder, PatchSize, Reconstruction, Tokens, TransformerSettings
from landgauge.models.encoders.layers import MaskedPatches
from landgauge.models.spec import Depth, EncoderSpec, Width

_KERNELS = (7, 7, 5)
_STRIDES = (5, 5, 3)


class SpectralSettings(TransformerSettings):
    """The sizes and switches of SpectralViT and its decoders."""

    patch: PatchSize = 4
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


class SpectralViT(Encoder):
    """An encoder whose weights suit any number of bands, which it knows only by their order."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        settings = spec.settings(SIZES)
        self.settings = settings
        self.width = settings.width
        self.patch = settings.patch
        self.side = max(spec.image_size // self.patch, 1)
        self.adapter = SpectralAdapter(settings.adapter_width)
        self.embedding = nn.Linear(self.patch**2 * settings.adapter_width, self.width)
        self.class_token = layers.learned_tokens(self.width)
        self.positions = None if settings.local else layers.learned_tokens(self.side**2, self.width)
        self.blocks = layers.transformer_blocks(self.width, settings.depth, settings.heads, settings.dropout)
        self.norm = layers.layer_norm(self.width)

    def forward(self, image: Tensor) -> Tokens:
        """Encode a batch of normalised images."""
        shape = self.grid_shape(image)
        everywhere = torch.arange(math.prod(shape), device=image.device)[None]
        tokens = self.encode(layers.patchify(image, self.patch), everywhere, shape)
        return Tokens(tokens[:, 1:].unflatten(1, shape), tokens[:, 0])

    def encode(self, patches: Tensor, index: Tensor, shape: tuple[int, int]) -> Tensor:
        """Return the class token, then a token for each of `patches`, which lie at `index` in a grid of `shape`."""
        pixel_features = self.adapter(patches.flatten(0, 2))
        tokens = self.embedding(pixel_features.view(*patches.shape[:2], -1))
        bias = None
        if self.positions is None:
            bias = _distance_bias(layers.grid_positions(shape, index.device)[index], self.settings.heads)
        else:
            tokens = tokens + functional.embedding(index, layers.resize_table(self.positions, shape))
        tokens = torch.cat([self.class_token.expand(len(tokens), 1, -1), tokens], 1)
        for block in self.blocks:
            tokens = block(tokens, attn_mask=bias)
        return self.norm(tokens)

    def autoencoder(self, *, paper: bool) -> Autoencoder:
        """Give this encoder the published decoder, or the one that corrects an interpolation."""
        return PaperMAE(self) if paper else ResidualMAE(self)

    def transferable(self, other: Encoder) -> tuple[dict[str, Tensor], list[str]]:
        """Keep every weight, with the table of positions resized."""
        weights = other.state_dict()
        notes = []
        if "positions" in weights:
            weights["positions"] = layers.resize_table(weights["positions"], (self.side, self.side))
        if other.spec.bands != self.spec.bands:
            notes.append(
                f"The spectral adapter learned on {other.spec.bands} bands and now gets {self.spec.bands}. "
                "It knows their order and not their wavelengths, so fine-tune it rather than freeze it."
            )
        return weights, notes


def _distance_bias(places: Tensor, heads: int) -> Tensor:
    """Return (batch, head, token, token) attention scores to add. Each head reaches twice as far as the one before."""
    slopes = 2.0 ** (1 - torch.arange(heads, device=places.device))
    return functional.pad(layers.distances(places), (1, 0, 1, 0))[:, None] * -slopes[:, None, None]


class SpectralAdapter(nn.Module):
    """Three convolutions along the spectrum, whose end is padded until the strides skip no band."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = (1, width // 4, width // 2, width)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(before, after, kernel, stride)
            for (before, after), kernel, stride in zip(pairwise(widths), _KERNELS, _STRIDES, strict=True)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(after) for after in widths[1:])

    def forward(self, spectra: Tensor) -> Tensor:
        """Turn (pixel, band) into (pixel, width)."""
        features = spectra[..., None]
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            features = _convolve(features, convolution)  # type: ignore[arg-type]
            features = norm(features.flatten(0, 1)).relu_().view_as(features)
        return features.mean(1)


def _convolve(features: Tensor, convolution: nn.Conv1d) -> Tensor:
    """Convolve along axis 1 of (pixel, place, feature), as one matrix product."""
    length = features.shape[1]
    kernel = convolution.kernel_size[0]
    stride = convolution.stride[0]
    weight = convolution.weight.mT
    if length < kernel:  # one window: leave out the taps that would see only padding
        return functional.linear(features.flatten(1), weight[:, 1 : length + 1].flatten(1), convolution.bias)[:, None]
    padded = functional.pad(features, (0, 0, 1, (kernel - length - 1) % stride))
    windows = padded.unfold(1, kernel, stride).mT.flatten(2)
    return functional.linear(windows, weight.flatten(1), convolution.bias)


class MAE(Autoencoder):
    """A masked autoencoder of SpectralViT. Only visible patches enter the encoder, its batch norm included."""

    encoder: SpectralViT

    def __init__(self, encoder: SpectralViT) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, image: Tensor, valid: Tensor) -> Tensor:
        """Return the mean squared error on what a random mask hides."""
        masked = layers.mask_patches(self.encoder, image, valid, self.encoder.settings.mask_ratio)
        weights = layers.mean_weights(layers.take(masked.valid, masked.hidden)) / image.shape[1]
        return layers.weighted_squares(self._errors(masked), weights)

    def reconstruct(self, image: Tensor, valid: Tensor) -> Reconstruction:
        """Hide a random part of the images, and rebuild it."""
        masked = layers.mask_patches(self.encoder, image, valid, self.encoder.settings.mask_ratio)
        rebuilt = layers.put(masked.patches, masked.hidden, self._rebuild(masked))
        hidden = masked.is_hidden.expand_as(masked.valid)
        return Reconstruction(layers.unpatchify(rebuilt, masked.shape), layers.unpatchify(hidden, masked.shape))

    def _errors(self, masked: MaskedPatches) -> Tensor:
        return self._rebuild(masked).sub_(layers.take(masked.patches, masked.hidden))

    def _rebuild(self, masked: MaskedPatches) -> Tensor:
        """Return the hidden patches, in the input's units."""
        raise NotImplementedError

    def _encode(self, masked: MaskedPatches) -> Tensor:
        return self.encoder.encode(layers.take(masked.patches, masked.visible), masked.visible, masked.shape)


def _guess(masked: MaskedPatches) -> Tensor:
    return layers.interpolate_spatial(masked.patches, masked.valid & ~masked.is_hidden, masked.shape)


class ResidualMAE(MAE):
    """The default autoencoder, which corrects an interpolation of the visible patches."""

    def __init__(self, encoder: SpectralViT) -> None:
        super().__init__(encoder)
        self.decoder = layers.ResidualDecoder(
            encoder.width, encoder.settings.decoder_width, encoder.patch, encoder.spec.bands
        )

    def _rebuild(self, masked: MaskedPatches) -> Tensor:
        guess = _guess(masked)
        decoded = self.decoder(self._encode(masked), masked.visible, guess, masked.shape)
        components = layers.take(decoded, masked.hidden)
        return layers.take(guess, masked.hidden) + self.decoder.spectra(components)


class PaperMAE(MAE):
    """The published autoencoder, with a transformer decoder and targets standardised per patch."""

    def __init__(self, encoder: SpectralViT) -> None:
        super().__init__(encoder)
        settings = encoder.settings
        width = settings.decoder_width
        self.projection = nn.Linear(encoder.width, width)
        self.mask_token = layers.learned_tokens(width)
        self.blocks = layers.transformer_blocks(width, settings.decoder_depth, settings.decoder_heads)
        self.norm = layers.layer_norm(width)
        self.output = nn.Linear(width, encoder.patch**2 * encoder.spec.bands)

    def _errors(self, masked: MaskedPatches) -> Tensor:
        truth = layers.take(masked.patches, masked.hidden)
        _, std = _centre(truth, layers.take(masked.valid, masked.hidden))
        return self._decode(masked).addcdiv(truth, std, value=-1)

    def _rebuild(self, masked: MaskedPatches) -> Tensor:
        # The true mean and standard deviation of a hidden patch would give part of the answer away.
        guess = layers.take(_guess(masked), masked.hidden)
        mean, std = _centre(guess, torch.ones_like(guess[..., :1]))
        return self._decode(masked) * std + mean

    def _decode(self, masked: MaskedPatches) -> Tensor:
        encoded = self.projection(self._encode(masked))
        positions = layers.grid_sinusoids(masked.shape, len(self.mask_token), encoded.device)
        visible = encoded[:, 1:] + positions[masked.visible]
        hidden = self.mask_token + positions[masked.hidden]
        tokens = torch.cat([encoded[:, :1], visible, hidden], 1)
        for block in self.blocks:
            tokens = block(tokens)
        decoded = self.norm(tokens[:, encoded.shape[1] :])
        return self.output(decoded).unflatten(-1, masked.patches.shape[2:])


def _centre(patches: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Take each patch's mean off it in place, and return the mean and std of its valid values. The rest must be 0."""
    count = (valid.sum((2, 3), keepdim=True) * patches.shape[3]).clamp_min(2)
    mean = patches.sum((2, 3), keepdim=True) / count
    squares = torch.linalg.vector_norm(patches.sub_(mean), dim=3, keepdim=True).square()
    variance = (squares * valid).sum(2, keepdim=True) / (count - 1)
    return mean, (variance + 1e-6).sqrt()
