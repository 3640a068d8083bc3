"""SpectralViT's masked autoencoders. Only visible patches enter the encoder, its batch norm included."""

import torch
from torch import Tensor, nn

from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Autoencoder, Reconstruction
from landgauge.models.encoders.interpolation import across_ground
from landgauge.models.encoders.masking import Masked, mask_patches, shares, weighted_squares
from landgauge.models.encoders.residual import ResidualDecoder
from landgauge.models.encoders.spectralvit import SpectralViT


class MAE(Autoencoder):
    encoder: SpectralViT

    def __init__(self, encoder: SpectralViT) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, image: Tensor, valid: Tensor) -> Tensor:
        masked = mask_patches(self.encoder, image, valid, self.encoder.settings.mask_ratio)
        weights = shares(layers.take(masked.valid, masked.hidden)) / image.shape[1]
        return weighted_squares(self._errors(masked), weights)

    def reconstruct(self, image: Tensor, valid: Tensor) -> Reconstruction:
        masked = mask_patches(self.encoder, image, valid, self.encoder.settings.mask_ratio)
        rebuilt = layers.put(masked.patches, masked.hidden, self._rebuild(masked))
        hidden = masked.covered.expand_as(masked.valid)
        return Reconstruction(layers.unpatchify(rebuilt, masked.shape), layers.unpatchify(hidden, masked.shape))

    def _errors(self, masked: Masked) -> Tensor:
        return self._rebuild(masked).sub_(layers.take(masked.patches, masked.hidden))

    def _rebuild(self, masked: Masked) -> Tensor:
        """The hidden patches, in the input's units."""
        raise NotImplementedError

    def _encode(self, masked: Masked) -> Tensor:
        return self.encoder.encode(layers.take(masked.patches, masked.visible), masked.visible, masked.shape)


def _guess(masked: Masked) -> Tensor:
    return across_ground(masked.patches, masked.valid & ~masked.covered, masked.shape)


class ResidualMAE(MAE):
    def __init__(self, encoder: SpectralViT) -> None:
        super().__init__(encoder)
        self.decoder = ResidualDecoder(encoder.width, encoder.settings.decoder_width, encoder.patch, encoder.spec.bands)

    def _rebuild(self, masked: Masked) -> Tensor:
        guess = _guess(masked)
        components = layers.take(self.decoder(self._encode(masked), masked.visible, guess, masked.shape), masked.hidden)
        return layers.take(guess, masked.hidden) + self.decoder.spectra(components)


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

    def _errors(self, masked: Masked) -> Tensor:
        truth = layers.take(masked.patches, masked.hidden)
        _, deviation = _centre(truth, layers.take(masked.valid, masked.hidden))
        return self._decode(masked).addcdiv(truth, deviation, value=-1)

    def _rebuild(self, masked: Masked) -> Tensor:
        # The true mean and deviation of a hidden patch would give part of the answer away.
        guess = layers.take(_guess(masked), masked.hidden)
        mean, deviation = _centre(guess, torch.ones_like(guess[..., :1]))
        return self._decode(masked) * deviation + mean

    def _decode(self, masked: Masked) -> Tensor:
        encoded = self.projection(self._encode(masked))
        positions = layers.grid_sinusoids(masked.shape, len(self.mask_token), encoded.device)
        visible, hidden = encoded[:, 1:] + positions[masked.visible], self.mask_token + positions[masked.hidden]
        tokens = torch.cat([encoded[:, :1], visible, hidden], 1)
        for block in self.blocks:
            tokens = block(tokens)
        return self.output(self.norm(tokens[:, encoded.shape[1] :])).unflatten(-1, masked.patches.shape[2:])


def _centre(patches: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Take each patch's mean off it in place. Gives the mean and deviation of its valid values; the rest are 0."""
    count = (valid.sum((2, 3), keepdim=True) * patches.shape[3]).clamp_min(2)
    mean = patches.sum((2, 3), keepdim=True) / count
    squares = torch.linalg.vector_norm(patches.sub_(mean), dim=3, keepdim=True).square()
    return mean, ((squares * valid).sum(2, keepdim=True) / (count - 1) + 1e-6).sqrt()
