"""LESSViT: a token for every band of every patch. No weight depends on the bands, which it knows by wavelength."""

import math
from typing import Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from landgauge.errors import LandgaugeError
from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Autoencoder, Encoder, Tokens
from landgauge.models.encoders.less_block import Layout, LessBlock
from landgauge.models.encoders.spec import EncoderSpec, Patch, TransformerSettings
from landgauge.models.records import Depth, Width

HYPERION_NM = (447.17, 2365.20)


class LessSettings(TransformerSettings):
    spectral_share: PositiveInt = 2
    """A head's width is this times its spatial share."""
    patch: Patch = 16
    radius_m: PositiveFloat = 640.0
    wavelength_codes: bool = False
    """Add sinusoids of wavelength to the tokens. With rotation alone, a small model is slow to tell bands apart."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    decoder_width: Width = 512
    decoder_depth: Depth = 8
    decoder_heads: PositiveInt = 16
    mask_ratio: float = Field(default=0.75, gt=0, lt=1)

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        share = self.spectral_share
        if share % 2 or self.width % (4 * share * self.heads) or self.decoder_width % (4 * share * self.decoder_heads):
            raise ValueError("spectral_share must be even, and each width a multiple of 4 x spectral_share x its heads")
        return self


SIZES = {
    "nano": LessSettings(
        width=64,
        depth=2,
        heads=2,
        spectral_share=4,
        patch=4,
        radius_m=360,
        wavelength_codes=True,
        decoder_width=32,
        decoder_depth=1,
        decoder_heads=2,
    ),
    "tiny": LessSettings(width=192, depth=12, heads=3, decoder_width=128, decoder_depth=2, decoder_heads=4),
    "small": LessSettings(width=384, depth=12, heads=6, decoder_width=256, decoder_depth=4, decoder_heads=8),
    "base": LessSettings(width=768, depth=12, heads=12),
}


class LESSViT(Encoder):
    wavelengths: Tensor
    side: Tensor
    """Patches along the image that set the scale of positions. It stays with the weights, so crops keep it."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        self.settings = settings = spec.settings(SIZES)
        self.width, self.patch = width, patch = settings.width, settings.patch
        self.register_buffer("wavelengths", torch.tensor(spec.known_wavelengths()), persistent=False)
        self.register_buffer("side", torch.tensor(max(spec.image_size / patch, 1.0)))
        self.embedding = nn.Sequential(nn.Linear(patch**2, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.embedding.apply(layers.initialise)
        self.class_token, self.position_token, self.band_token = (layers.learned_tokens(width) for _ in range(3))
        self.blocks = nn.ModuleList(
            LessBlock(width, settings.heads, settings.spectral_share, settings.dropout) for _ in range(settings.depth)
        )
        self.norm = layers.layer_norm(width)

    def forward(self, image: Tensor) -> Tokens:
        shape = self.grid_shape(image)
        bands, positions = (torch.arange(n, device=image.device)[None] for n in (self.spec.bands, math.prod(shape)))
        cells = layers.patchify(image, self.patch).permute(0, 3, 1, 2)
        tokens = self.encode(cells, bands, positions, shape, slice(1))[:, 0]
        return Tokens(tokens[:, 1:].unflatten(1, shape), tokens[:, 0])

    def encode(self, pixels: Tensor, bands: Tensor, positions: Tensor, shape: tuple[int, int], rows: slice) -> Tensor:
        """The `rows` of cells for (batch, band, position, pixel), given the indices of those bands and positions."""
        batch, band_count, position_count, _ = pixels.shape
        cells = torch.cat([self.band_token.expand(batch, band_count, 1, -1), self.embedding(pixels)], 2)
        if self.settings.wavelength_codes:
            cells += layers.sinusoids(self.wavelengths / 10, self.width)[bands][:, :, None] / 2
        top = torch.cat([self.class_token[None], self.position_token.expand(position_count, -1)])
        cells = torch.cat([top.expand(batch, 1, -1, -1), cells], 1)
        layout = self.layout(bands, positions, shape)
        for block in self.blocks[:-1]:
            cells = block(cells, layout)
        return self.norm(self.blocks[-1](cells, layout, rows))

    def layout(self, bands: Tensor, positions: Tensor, shape: tuple[int, int]) -> Layout:
        places, (low, high) = layers.grid_places(shape, positions.device)[positions], HYPERION_NM
        reach = self.settings.radius_m / (self.patch * self.spec.pixel_size_m)
        near = layers.distances(places) <= reach + 1e-4
        return Layout(
            2 * (self.wavelengths[bands, None] - low) / (high - low) - 1, (2 * places + 1) / self.side - 1, near
        )

    def autoencoder(self, *, paper: bool) -> Autoencoder:
        from landgauge.models.encoders.hyper_mae import PaperHyperMAE, ResidualHyperMAE

        return PaperHyperMAE(self) if paper else ResidualHyperMAE(self)

    def transferable(self, other: Encoder) -> tuple[dict[str, Tensor], list[str]]:
        known = other.spec.known_wavelengths()
        strange = [own for own in self.spec.known_wavelengths() if not min(known) - 100 <= own <= max(known) + 100]
        span = f"the {min(known):.0f} to {max(known):.0f} nm that the encoder was pretrained on"
        if len(strange) == self.spec.bands:
            raise LandgaugeError(f"None of these bands is near {span}. Pretrain on imagery with bands like these.")
        return other.state_dict(), [f"{len(strange)} of these bands lie outside {span}."] if strange else []
