"""A small convolutional encoder with a token for every pixel. On little data it learns sooner than a transformer."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from landgauge.errors import LandgaugeError
from landgauge.models.encoders import layers
from landgauge.models.encoders.autoencoding import flags, interpolate_spatial, shares, weighted_squares
from landgauge.models.encoders.base import Autoencoder, Encoder, Reconstruction, Tokens
from landgauge.models.spec import DEEPEST, EncoderSpec, Settings, Width

_MASKED_SIDE, _VISIBLE_SHARE = 4, 0.25
_WHITENING_FLOOR = 1e-4  # of the total variance, so that noise is not enlarged without limit


class ConvolutionalSettings(Settings):
    width: Width
    depth: int = Field(ge=0, le=DEEPEST)
    """3 x 3 blocks. With none, each pixel is encoded alone and the head supplies the context."""


SIZES = {
    "nano": ConvolutionalSettings(width=32, depth=0),
    "tiny": ConvolutionalSettings(width=32, depth=2),
    "small": ConvolutionalSettings(width=64, depth=4),
}


class ConvolutionalEncoder(Encoder):
    """It has no normalisation layer, so no pixel depends on the rest of its window or batch."""

    is_local = True
    band_weights = ("spectra.", "whitening")
    whitening: Tensor

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        settings = spec.settings(SIZES)
        self.width, self.patch = settings.width, 1
        self.spectra = nn.Linear(spec.bands, self.width)
        self.register_buffer("whitening", torch.eye(spec.bands))
        self.blocks = nn.ModuleList(_block(self.width, kernel) for kernel in (1, *[3] * settings.depth))

    def init_from_data(self, spectra: Tensor) -> None:
        """Bands rise and fall together, and what tells classes apart is in their small differences. Enlarge those."""
        variances, axes = torch.linalg.eigh(spectra.double().T.cov().reshape(self.whitening.shape))
        floor = _WHITENING_FLOOR * variances.sum().clamp(min=1e-6)
        gains = (variances + floor).rsqrt()
        self.whitening.copy_(axes * gains * (len(gains) / (variances * gains**2).sum().clamp(min=1)).sqrt() @ axes.T)

    def forward(self, image: Tensor) -> Tokens:
        self.grid_shape(image)
        weight = (self.spectra.weight @ self.whitening)[..., None, None]
        features = functional.conv2d(image.contiguous(memory_format=torch.channels_last), weight, self.spectra.bias)
        for block in self.blocks:
            features = features + block(features)
        grid = features.permute(0, 2, 3, 1)
        return Tokens(grid, grid.mean((1, 2)) + functional.adaptive_max_pool2d(features, 1).flatten(1))

    def autoencoder(self, *, paper: bool) -> Autoencoder:
        return _Inpainter(self)

    def transferable(self, other: Encoder) -> tuple[dict[str, Tensor], list[str]]:
        weights, old, new = other.state_dict(), other.spec.wavelengths_nm, self.spec.wavelengths_nm
        if old is None or new is None or old == new:
            return super().transferable(other)
        nearest = (torch.tensor(old)[:, None] - torch.tensor(new)).abs().argmin(1)
        learned = weights["spectra.weight"] @ weights["whitening"]
        moved = learned.new_zeros(self.width, len(new)).index_add_(1, nearest, learned) @ self.whitening.inverse()
        fitted = {"spectra.weight": moved, "whitening": self.whitening}
        return weights | fitted, ["Each pretrained band went to the band nearest in wavelength."]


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
        guess = layers.unpatchify(interpolate_spatial(patches, usable & ~covered, shape), shape)
        filled = guess.where(hidden | ~valid, image)
        features = self.encoder(filled).grid.permute(0, 3, 1, 2) + self.where(hidden.float())
        for block in self.blocks:
            features = features + block(features)
        return Reconstruction(filled + self.correction(features) * hidden, hidden)
