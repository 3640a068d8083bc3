"""A small convolutional encoder with a token for every pixel. On little data it learns sooner than a transformer."""

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from landgauge.errors import LandgaugeError
from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Autoencoder, Encoder, Reconstruction, Tokens
from landgauge.models.encoders.interpolation import across_ground
from landgauge.models.encoders.masking import flags, shares, weighted_squares
from landgauge.models.encoders.spec import EncoderSpec, Settings

_MASKED_SIDE, _VISIBLE_SHARE = 4, 0.25


class ConvolutionalSettings(Settings):
    width: PositiveInt
    depth: NonNegativeInt


SIZES = {"nano": ConvolutionalSettings(width=32, depth=2), "small": ConvolutionalSettings(width=64, depth=4)}


class ConvolutionalEncoder(Encoder):
    """It has no normalisation layer, so no pixel depends on the rest of its window or batch."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        settings = spec.settings(SIZES)
        self.width, self.patch = settings.width, 1
        self.spectra = nn.Conv2d(spec.bands, self.width, 1)
        self.blocks = nn.ModuleList(_block(self.width, kernel) for kernel in (1, *[3] * settings.depth))

    def forward(self, image: Tensor) -> Tokens:
        self.grid_shape(image)
        features = self.spectra(image.contiguous(memory_format=torch.channels_last))
        for block in self.blocks:
            features = features + block(features)
        grid = features.permute(0, 2, 3, 1)
        return Tokens(grid, grid.mean((1, 2)))

    def autoencoder(self, *, paper: bool) -> Autoencoder:
        return _Inpainter(self)

    def transferable(self, other: Encoder) -> tuple[dict[str, Tensor], list[str]]:
        weights, old, new = other.state_dict(), other.spec.wavelengths_nm, self.spec.wavelengths_nm
        if (other.spec.bands, old) == (self.spec.bands, new):
            return weights, []
        if old is None or new is None:
            raise LandgaugeError(
                f"This encoder learned on {other.spec.bands} bands and cannot be matched to these {self.spec.bands} "
                "without the wavelengths of both. Ingest with --wavelengths, or use an encoder of these bands."
            )
        nearest = (torch.tensor(old)[:, None] - torch.tensor(new)).abs().argmin(1)
        moved = torch.zeros_like(self.spectra.weight).index_add_(1, nearest, weights["spectra.weight"])
        return weights | {"spectra.weight": moved}, ["Each pretrained band went to the band nearest in wavelength."]


def _block(width: int, kernel: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(width, width, kernel, padding=kernel // 2), nn.ReLU(inplace=True), nn.Conv2d(width, width, 1)
    )


class _Inpainter(Autoencoder):
    """A convolution cannot skip the hidden squares, so it sees them interpolated and corrects that."""

    def __init__(self, encoder: ConvolutionalEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.where = nn.Conv2d(1, encoder.width, 1)
        self.blocks = nn.ModuleList(_block(encoder.width, 3) for _ in range(2))
        self.correction = nn.Conv2d(encoder.width, encoder.spec.bands, 1)
        nn.init.zeros_(self.correction.weight)

    def forward(self, image: Tensor, valid: Tensor) -> Tensor:
        rebuilt, hidden = self.reconstruct(image, valid)
        errors = (rebuilt - image.where(valid, 0)).permute(0, 2, 3, 1)
        return weighted_squares(errors, shares(valid & hidden).permute(0, 2, 3, 1) / image.shape[1])

    def reconstruct(self, image: Tensor, valid: Tensor) -> Reconstruction:
        if image.shape[2] % _MASKED_SIDE or image.shape[3] % _MASKED_SIDE:
            raise LandgaugeError(f"Masking needs cells of a size that {_MASKED_SIDE} divides. Ingest with one.")
        shape = image.shape[2] // _MASKED_SIDE, image.shape[3] // _MASKED_SIDE
        patches, usable = (layers.patchify(part, _MASKED_SIDE) for part in (image.where(valid, 0), valid))
        count = patches.shape[1]
        order = torch.rand(len(image), count).argsort().to(image.device)
        covered = flags(order[:, max(int(count * _VISIBLE_SHARE), 1) :], count)[..., None, None].expand_as(usable)
        hidden = layers.unpatchify(covered, shape)
        guess = layers.unpatchify(across_ground(patches, usable & ~covered, shape), shape)
        filled = guess.where(hidden | ~valid, image)
        features = self.encoder(filled).grid.permute(0, 3, 1, 2) + self.where(hidden.float())
        for block in self.blocks:
            features = features + block(features)
        return Reconstruction(filled + self.correction(features) * hidden, hidden)
