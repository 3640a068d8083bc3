"""A small convolutional encoder with a token for every pixel. On little data it learns sooner than a transformer."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from landgauge.errors import LandgaugeError
from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Autoencoder, Encoder, EncoderSettings, Reconstruction, Tokens
from landgauge.models.spec import MAX_DEPTH, EncoderSpec, Width

_MASKED_SIDE = 4
_VISIBLE_FRACTION = 0.25
_WHITENING_FLOOR = 1e-4  # of the total variance, so that noise is not enlarged without limit


class ConvolutionalSettings(EncoderSettings):
    """The sizes of the convolutional encoder."""

    width: Width
    depth: int = Field(ge=0, le=MAX_DEPTH)
    """The number of 3 x 3 blocks. With none, each pixel is encoded alone and the head supplies the context."""


SIZES = {
    "nano": ConvolutionalSettings(width=32, depth=0),
    "tiny": ConvolutionalSettings(width=32, depth=2),
    "small": ConvolutionalSettings(width=64, depth=4),
}


class ConvolutionalEncoder(Encoder):
    """An encoder of whitened spectra. It has no norm layer, so no pixel depends on the rest of its window or batch."""

    is_local = True
    band_weights = ("spectra.", "whitening")
    whitening: Tensor

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        settings = spec.settings(SIZES)
        self.width = settings.width
        self.patch = 1
        self.spectra = nn.Linear(spec.bands, self.width)
        self.register_buffer("whitening", torch.eye(spec.bands))
        self.blocks = nn.ModuleList([_block(self.width, 1)])
        self.blocks.extend(_block(self.width, 3) for _ in range(settings.depth))

    def init_from_data(self, spectra: Tensor) -> None:
        """Fit the whitening. Bands rise and fall together, and it enlarges the small differences that tell classes."""
        covariance = spectra.double().T.cov().reshape(self.whitening.shape)
        variances, axes = torch.linalg.eigh(covariance)
        floor = _WHITENING_FLOOR * variances.sum().clamp(min=1e-6)
        gains = (variances + floor).rsqrt()
        total_variance = (variances * gains**2).sum().clamp(min=1)
        scale = (len(gains) / total_variance).sqrt()
        self.whitening.copy_(axes * gains * scale @ axes.T)

    def forward(self, image: Tensor) -> Tokens:
        """Encode a batch of normalised images."""
        self.grid_shape(image)
        weight = (self.spectra.weight @ self.whitening)[..., None, None]
        features = functional.conv2d(image.contiguous(memory_format=torch.channels_last), weight, self.spectra.bias)
        for block in self.blocks:
            features = features + block(features)
        grid = features.permute(0, 2, 3, 1)
        return Tokens(grid, grid.mean((1, 2)) + functional.adaptive_max_pool2d(features, 1).flatten(1))

    def autoencoder(self, *, paper: bool) -> Autoencoder:
        """Give this encoder its one decoder, whatever the preset."""
        return _Inpainter(self)

    def transferable(self, other: Encoder) -> tuple[dict[str, Tensor], list[str]]:
        """Move each pretrained band's weights to the band nearest in wavelength."""
        old = other.spec.wavelengths_nm
        new = self.spec.wavelengths_nm
        if old is None or new is None or old == new:
            return super().transferable(other)
        weights = other.state_dict()
        nearest = (torch.tensor(old)[:, None] - torch.tensor(new)).abs().argmin(1)
        learned = weights["spectra.weight"] @ weights["whitening"]
        moved = learned.new_zeros(self.width, len(new)).index_add_(1, nearest, learned)
        fitted = {"spectra.weight": moved @ self.whitening.inverse(), "whitening": self.whitening}
        return weights | fitted, ["Each pretrained band went to the band nearest in wavelength."]


def _block(width: int, kernel: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(width, width, kernel, padding=kernel // 2), nn.ReLU(inplace=True), nn.Conv2d(width, width, 1)
    )


class _Inpainter(Autoencoder):
    """The autoencoder of a convolution, which cannot skip hidden squares and so corrects an interpolation of them."""

    def __init__(self, encoder: ConvolutionalEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.where = nn.Conv2d(1, encoder.width, 1)
        self.blocks = nn.ModuleList(_block(encoder.width, 3) for _ in range(2))
        self.correction = nn.Conv2d(encoder.width, encoder.spec.bands, 1)
        nn.init.zeros_(self.correction.weight)

    def forward(self, image: Tensor, valid: Tensor) -> Tensor:
        """Return the mean squared error on what a random mask hides."""
        rebuilt, hidden = self.reconstruct(image, valid)
        errors = (rebuilt - image.where(valid, 0)).permute(0, 2, 3, 1)
        weights = layers.mean_weights(valid & hidden).permute(0, 2, 3, 1) / image.shape[1]
        return layers.weighted_squares(errors, weights)

    def reconstruct(self, image: Tensor, valid: Tensor) -> Reconstruction:
        """Hide a random part of the images, and rebuild it."""
        if image.shape[2] % _MASKED_SIDE or image.shape[3] % _MASKED_SIDE:
            raise LandgaugeError(f"Masking needs cells of a size that {_MASKED_SIDE} divides. Ingest with one.")
        shape = (image.shape[2] // _MASKED_SIDE, image.shape[3] // _MASKED_SIDE)
        patches = layers.patchify(image.where(valid, 0), _MASKED_SIDE)
        usable = layers.patchify(valid, _MASKED_SIDE)
        count = patches.shape[1]
        order = torch.rand(len(image), count).argsort().to(image.device)
        kept = max(int(count * _VISIBLE_FRACTION), 1)
        covered = layers.index_mask(order[:, kept:], count)[..., None, None].expand_as(usable)
        hidden = layers.unpatchify(covered, shape)
        guess = layers.unpatchify(layers.interpolate_spatial(patches, usable & ~covered, shape), shape)
        filled = guess.where(hidden | ~valid, image)
        features = self.encoder(filled).grid.permute(0, 3, 1, 2) + self.where(hidden.float())
        for block in self.blocks:
            features = features + block(features)
        return Reconstruction(filled + self.correction(features) * hidden, hidden)
