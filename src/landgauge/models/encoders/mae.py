"""SpectralViT's masked autoencoders. Only visible patches enter the encoder, its batch norm included."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from landgauge.errors import LandgaugeError
from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Autoencoder, Reconstruction
from landgauge.models.encoders.interpolation import interpolate
from landgauge.models.encoders.spectralvit import SpectralViT

_SPECTRAL_RANK = 16


class Masking(NamedTuple):
    shape: tuple[int, int]
    visible: Tensor
    """(batch, patch): indices into the grid, as are the hidden ones."""
    hidden: Tensor


class MAE(Autoencoder):
    encoder: SpectralViT

    def __init__(self, encoder: SpectralViT) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, image: Tensor, valid: Tensor) -> Tensor:
        masking, patches, valid = self._prepare(image, valid)
        errors = self._errors(patches, valid, masking).float().square().mean(-1, keepdim=True)
        counted = layers.take(valid, masking.hidden)
        return (errors * counted).sum() / counted.sum().clamp_min(1)

    def reconstruct(self, image: Tensor, valid: Tensor) -> Reconstruction:
        masking, patches, valid = self._prepare(image, valid)
        rebuilt = layers.put(patches, masking.hidden, self._rebuild(patches, valid, masking))
        hidden = layers.put(torch.zeros_like(valid), masking.hidden, valid.new_ones(()))
        return Reconstruction(layers.unpatchify(rebuilt, masking.shape), layers.unpatchify(hidden, masking.shape))

    def _errors(self, patches: Tensor, valid: Tensor, masking: Masking) -> Tensor:
        return self._rebuild(patches, valid, masking) - layers.take(patches, masking.hidden)

    def _rebuild(self, patches: Tensor, valid: Tensor, masking: Masking) -> Tensor:
        """The hidden patches, in the input's units."""
        raise NotImplementedError

    def _prepare(self, image: Tensor, valid: Tensor) -> tuple[Masking, Tensor, Tensor]:
        shape, patch = self.encoder.grid_shape(image), self.encoder.patch
        if (count := math.prod(shape)) < 4:
            raise LandgaugeError(f"These images are too small to mask. Use at least {2 * patch} pixels a side.")
        kept = max(int(count * (1 - self.encoder.settings.mask_ratio)), 1)
        order = torch.rand(len(image), count).argsort().to(image.device)
        valid = layers.patchify(valid, patch)
        return Masking(shape, order[:, :kept], order[:, kept:]), layers.patchify(image, patch).where(valid, 0), valid

    def _encode(self, patches: Tensor, masking: Masking) -> Tensor:
        return self.encoder.encode(layers.take(patches, masking.visible), masking.visible, masking.shape)

    def _guess(self, patches: Tensor, valid: Tensor, masking: Masking) -> Tensor:
        """Every patch, interpolated from the visible ones."""
        seen = layers.put(valid, masking.hidden, valid.new_zeros(()))
        image, seen = (layers.unpatchify(part, masking.shape) for part in (patches, seen))
        return layers.patchify(interpolate(image, seen, self.encoder.patch), self.encoder.patch)


class PaperMAE(MAE):
    """A transformer decoder, and targets standardised per patch."""

    def __init__(self, encoder: SpectralViT) -> None:
        super().__init__(encoder)
        settings, width = encoder.settings, encoder.settings.decoder_width
        self.projection = nn.Linear(encoder.width, width)
        self.mask_token = layers.learned_tokens(width)
        self.blocks = layers.transformer_blocks(width, settings.decoder_depth, settings.decoder_heads)
        self.norm = layers.layer_norm(width)
        self.output = nn.Linear(width, encoder.patch**2 * encoder.spec.bands)

    def _errors(self, patches: Tensor, valid: Tensor, masking: Masking) -> Tensor:
        truth = layers.take(patches, masking.hidden)
        mean, deviation = _moments(truth, layers.take(valid, masking.hidden))
        return self._decode(patches, masking) - truth.sub_(mean).div_(deviation)

    def _rebuild(self, patches: Tensor, valid: Tensor, masking: Masking) -> Tensor:
        # The true mean and deviation of a hidden patch would give part of the answer away.
        guess = layers.take(self._guess(patches, valid, masking), masking.hidden)
        mean, deviation = _moments(guess, torch.ones_like(guess[..., :1]))
        return self._decode(patches, masking) * deviation + mean

    def _decode(self, patches: Tensor, masking: Masking) -> Tensor:
        encoded = self.projection(self._encode(patches, masking))
        positions = layers.grid_sinusoids(masking.shape, len(self.mask_token), patches.device)
        visible, hidden = encoded[:, 1:] + positions[masking.visible], self.mask_token + positions[masking.hidden]
        tokens = torch.cat([encoded[:, :1], visible, hidden], 1)
        for block in self.blocks:
            tokens = block(tokens)
        return self.output(self.norm(tokens[:, encoded.shape[1] :])).unflatten(-1, patches.shape[2:])


def _moments(patches: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and deviation of each patch over its valid values. The others must be 0."""
    count = (valid.sum((2, 3), keepdim=True) * patches.shape[3]).clamp_min(2)
    mean = patches.sum((2, 3), keepdim=True) / count
    squares = (torch.linalg.vector_norm(patches - mean, dim=3, keepdim=True).square() * valid).sum(2, keepdim=True)
    return mean, (squares / (count - 1) + 1e-6).sqrt()


class ResidualMAE(MAE):
    """Learns only what interpolation misses, in a few spectral components, with a small convolutional decoder."""

    def __init__(self, encoder: SpectralViT) -> None:
        super().__init__(encoder)
        width, rank = encoder.settings.decoder_width, min(_SPECTRAL_RANK, encoder.spec.bands)
        self.projection = nn.Linear(encoder.width, width)
        self.mask_token = layers.learned_tokens(width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GELU(), nn.Conv2d(width, width, 1))
            for _ in range(2)
        )
        self.components = nn.Linear(width, encoder.patch**2 * rank)
        self.spectra = nn.Linear(rank, encoder.spec.bands, bias=False)
        nn.init.zeros_(self.components.weight)
        nn.init.zeros_(self.components.bias)

    def _rebuild(self, patches: Tensor, valid: Tensor, masking: Masking) -> Tensor:
        encoded = self.projection(self._encode(patches, masking))
        tokens = layers.put(
            self.mask_token + encoded[:, :1].expand(-1, patches.shape[1], -1), masking.visible, encoded[:, 1:]
        )
        grid = tokens.unflatten(1, masking.shape).permute(0, 3, 1, 2)
        for block in self.blocks:
            grid = grid + block(grid)
        hidden = layers.take(grid.permute(0, 2, 3, 1).flatten(1, 2), masking.hidden)
        residual = self.spectra(self.components(hidden).unflatten(-1, (patches.shape[2], -1)))
        return layers.take(self._guess(patches, valid, masking), masking.hidden) + residual
