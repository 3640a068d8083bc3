"""LESSViT, which has a token for every band of every patch, and its autoencoders, which hide bands and patches.

Its tokens, or cells, are (batch, 1 + band, 1 + position, width). Row 0 sums up each position, and column 0 each band.
"""

import math
from typing import Any, NamedTuple, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from timm.layers import DropPath, Mlp
from torch import Tensor, nn
from torch.nn import functional

from landgauge.errors import LandgaugeError
from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Autoencoder, Encoder, PatchSize, Reconstruction, Tokens, TransformerSettings
from landgauge.models.encoders.layers import MaskedPatches
from landgauge.models.spec import Depth, EncoderSpec, Width

_CACHED_CELLS = 2048
"""On a CPU the MLP takes this many cells at a time, so that its wide middle stays in cache."""
_HYPERION_RANGE_NM = (447.17, 2365.20)
SAMPLED_FRACTION = (0.2, 0.3)


class LessSettings(TransformerSettings):
    """The sizes and switches of LESSViT and its decoders."""

    spectral_share: PositiveInt = 2
    """A head's spectral factor. Its width is this times its spatial factor."""
    patch: PatchSize = 16
    radius_m: PositiveFloat = 640.0
    wavelength_codes: bool = False
    """Add sinusoids of wavelength to the tokens. With rotation alone, a small model is slow to tell bands apart."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    decoder_width: Width = 512
    decoder_depth: Depth = 8
    decoder_heads: PositiveInt = 16
    mask_ratio: float = Field(default=0.75, gt=0, lt=1)

    @model_validator(mode="after")
    def _factors_fit(self) -> Self:
        step = 4 * self.spectral_share
        encoder_fits = self.width % (step * self.heads) == 0
        decoder_fits = self.decoder_width % (step * self.decoder_heads) == 0
        if self.spectral_share % 2 or not encoder_fits or not decoder_fits:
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
    """An encoder none of whose weights depends on the bands, which it knows by wavelength."""

    wavelengths: Tensor
    side: Tensor
    """The patches along the image that set the scale of positions. It stays with the weights, so crops keep it."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        settings = spec.settings(SIZES)
        self.settings = settings
        self.width = settings.width
        self.patch = settings.patch
        width = self.width
        self.register_buffer("wavelengths", torch.tensor(spec.known_wavelengths()), persistent=False)
        self.register_buffer("side", torch.tensor(max(spec.image_size / self.patch, 1.0)))
        self.embedding = nn.Sequential(nn.Linear(self.patch**2, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.embedding.apply(layers.initialise)
        self.class_token = layers.learned_tokens(width)
        self.position_token = layers.learned_tokens(width)
        self.band_token = layers.learned_tokens(width)
        self.blocks = nn.ModuleList(
            LessBlock(width, settings.heads, settings.spectral_share, settings.dropout) for _ in range(settings.depth)
        )
        self.norm = layers.layer_norm(width)

    def forward(self, image: Tensor) -> Tokens:
        """Encode a batch of normalised images."""
        shape = self.grid_shape(image)
        bands = torch.arange(self.spec.bands, device=image.device)[None]
        positions = torch.arange(math.prod(shape), device=image.device)[None]
        cells = layers.patchify(image, self.patch).permute(0, 3, 1, 2)
        tokens = self.encode(cells, bands, positions, shape, slice(1))[:, 0]
        return Tokens(tokens[:, 1:].unflatten(1, shape), tokens[:, 0])

    def encode(self, pixels: Tensor, bands: Tensor, positions: Tensor, shape: tuple[int, int], rows: slice) -> Tensor:
        """Encode (batch, band, position, pixel), at these indices of bands and positions, into the `rows` of cells."""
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

    def layout(self, bands: Tensor, positions: Tensor, shape: tuple[int, int]) -> CellLayout:
        """Work out where the cells of these bands and positions lie, and which positions are within reach."""
        places = layers.grid_positions(shape, positions.device)[positions]
        reach = self.settings.radius_m / (self.patch * self.spec.pixel_size_m)
        near = layers.distances(places) <= reach + 1e-4
        low, high = _HYPERION_RANGE_NM
        spectral = 2 * (self.wavelengths[bands, None] - low) / (high - low) - 1
        spatial = (2 * places + 1) / self.side - 1
        return CellLayout(spectral, spatial, near)

    def autoencoder(self, *, paper: bool) -> Autoencoder:
        """Give this encoder the published decoder, or the one that corrects an interpolation."""
        return PaperHyperMAE(self) if paper else ResidualHyperMAE(self)

    def transferable(self, other: Encoder) -> tuple[dict[str, Tensor], list[str]]:
        """Keep every weight, unless all of these bands lie far from the pretrained ones."""
        known = other.spec.known_wavelengths()
        outside = [own for own in self.spec.known_wavelengths() if not min(known) - 100 <= own <= max(known) + 100]
        span = f"the {min(known):.0f} to {max(known):.0f} nm that the encoder was pretrained on"
        if len(outside) == self.spec.bands:
            raise LandgaugeError(f"None of these bands is near {span}. Pretrain on imagery with bands like these.")
        notes = [f"{len(outside)} of these bands lie outside {span}."] if outside else []
        return other.state_dict(), notes


class CellLayout(NamedTuple):
    """Where the cells lie, class row and column left out. A batch of 1 serves every sample."""

    spectral: Tensor
    """(batch, band, 1): wavelength, from -1 to 1 over Hyperion's range."""
    spatial: Tensor
    """(batch, position, 2): row and column, from -1 to 1 over an image."""
    near: Tensor
    """(batch, position, position): which may attend to which."""


class AttentionSummary(nn.Module):
    """A layer that sums up each line of (batch, line, cell, width) by attention from its first cell."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.before = layers.layer_norm(width)
        self.after = layers.layer_norm(width)
        self.query = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)  # a bias would cancel in the softmax

    def forward(self, cells: Tensor, repeats: int = 1) -> Tensor:
        """Return (batch, line, width). The last cell of each line stands for `repeats` equal ones."""
        # With one query, it is cheaper to project the query back than to make a key and value for every cell.
        normed = self.before(cells)
        key = self.key.weight.unflatten(0, (self.heads, -1))
        value = self.value.weight.unflatten(0, (self.heads, -1))
        query = self.query(self.before(cells[:, :, 0])).unflatten(-1, (self.heads, -1))
        scores = torch.einsum("blhe,hed->blhd", query, key * key.shape[1] ** -0.5) @ normed.mT
        if repeats > 1:
            scores[..., -1] += math.log(repeats)
        pooled = torch.einsum("blhd,hed->blhe", scores.softmax(-1) @ normed, value).flatten(2) + self.value.bias
        return self.after(cells[:, :, 0] + self.output(pooled))


class RotaryAttention(nn.Module):
    """Attention whose queries and keys are rotated by angles that depend on their places."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, tokens: Tensor, places: Tensor, near: Tensor | None = None) -> Tensor:
        """Return (batch, token, head, feature). Token 0 has no place: it is not rotated, and is near to all."""
        parts = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query_and_key = parts[:2]
        value = parts[2]
        count = value.shape[-1] // (2 * places.shape[-1])
        periods = 100 ** (torch.arange(count, device=places.device) / count)
        angles = (2 * math.pi * places[..., None] / periods).flatten(2)
        angles = functional.pad(angles, (0, 0, 1, 0))[:, None]
        cosines = angles.cos().repeat(1, 1, 1, 2)
        sines = torch.cat([-angles.sin(), angles.sin()], -1)
        rotated = query_and_key * cosines + query_and_key.roll(angles.shape[-1], -1) * sines
        query, key = rotated.to(value.dtype)
        mask = None if near is None else functional.pad(near, (1, 0, 1, 0), value=True)[:, None]
        dropout = self.dropout if self.training else 0.0
        return functional.scaled_dot_product_attention(query, key, value, mask, dropout).transpose(1, 2)


class LessBlock(nn.Module):
    """LESSViT's block: attention along bands and along positions, joined by an outer product."""

    def __init__(self, width: int, heads: int, spectral_share: int, dropout: float) -> None:
        super().__init__()
        spectral = heads * spectral_share
        spatial = width // spectral_share
        self.norm = layers.layer_norm(width)
        self.mlp_norm = layers.layer_norm(width)
        self.to_spectral = nn.Linear(width, spectral)
        self.to_spatial = nn.Linear(width, spatial)
        self.band_pool = AttentionSummary(spectral, heads)
        self.position_pool = AttentionSummary(spatial, heads)
        self.band_attention = RotaryAttention(spectral, heads, dropout)
        self.position_attention = RotaryAttention(spatial, heads, dropout)
        self.output = nn.Linear(width, width)
        self.mlp = Mlp(width, 4 * width, drop=dropout)
        self.output_scale = nn.Parameter(torch.ones(width))
        self.mlp_scale = nn.Parameter(torch.ones(width))
        self.dropout = nn.Dropout(dropout)
        self.drop_path = DropPath(dropout)
        self.apply(layers.initialise)

    def forward(self, cells: Tensor, layout: CellLayout, rows: slice = slice(None)) -> Tensor:
        """Update the cells. Only the `rows` asked for are worked out."""
        by_band, by_position = self.attend(*self.summarise(cells), layout)
        return self.update(cells[:, rows], by_band[:, rows], by_position)

    def summarise(self, cells: Tensor, repeats: tuple[int, int] = (1, 1)) -> tuple[Tensor, Tensor]:
        """Return a vector for each row and each column. The last of each stands for `repeats` equal ones."""
        normed = self.norm(cells)
        bands = self.band_pool(self.to_spectral(normed), repeats[1])
        positions = self.position_pool(self.to_spatial(normed).transpose(1, 2), repeats[0])
        return bands, positions

    def attend(self, bands: Tensor, positions: Tensor, layout: CellLayout) -> tuple[Tensor, Tensor]:
        """Let the rows' summaries attend to each other, and likewise the columns'."""
        by_band = self.band_attention(bands, layout.spectral)
        by_position = self.position_attention(positions, layout.spatial, layout.near)
        return by_band, by_position

    def update(self, cells: Tensor, by_band: Tensor, by_position: Tensor) -> Tensor:
        """Add to each cell the mapped product of its band's and its position's results, and then the MLP's."""
        # The output map meets each position's factor once, so the outer product is never formed.
        weight = (self.output.weight * self.output_scale[:, None]).unflatten(1, (*by_band.shape[2:], -1))
        mapped = torch.einsum("bnhs,dhas->bhand", by_position, weight).flatten(3).flatten(1, 2)
        bias = (self.output.bias * self.output_scale).repeat(cells.shape[2])
        mixed = torch.baddbmm(bias, by_band.flatten(2), mapped).view_as(cells)
        cells = cells + self.drop_path(self.dropout(mixed))
        return cells + self.drop_path(self._mlp(cells.flatten(0, 2)).view_as(cells))

    def _mlp(self, cells: Tensor) -> Tensor:
        mlp: Any = self.mlp
        weight = mlp.fc2.weight * self.mlp_scale[:, None]
        bias = mlp.fc2.bias * self.mlp_scale
        changes = []
        for chunk in cells.split(_CACHED_CELLS if cells.is_cpu else len(cells)):
            hidden = mlp.act(mlp.fc1(self.mlp_norm(chunk)))
            changes.append(functional.linear(mlp.drop1(hidden), weight, bias))
        return mlp.drop2(torch.cat(changes) if len(changes) > 1 else changes[0])


class HyperMAE(Autoencoder):
    """A masked autoencoder of LESSViT.

    Here `bands` are the indices of the bands in play, and `shown` each sample's visible ones, as indices into those.
    """

    encoder: LESSViT

    def __init__(self, encoder: LESSViT) -> None:
        super().__init__()
        self.encoder = encoder
        self.groups = layers.band_groups(encoder.spec.known_wavelengths())

    def forward(self, image: Tensor, valid: Tensor) -> Tensor:
        """Return the mean squared error on what a random mask hides."""
        masked, bands, shown = self._mask(image, valid, self._training_groups())
        hidden_bands = ~layers.index_mask(shown, len(bands))[:, None, None]
        by_position = layers.mean_weights(masked.valid & masked.is_hidden) / len(bands)
        by_band = layers.mean_weights(masked.valid) * hidden_bands / max(len(bands) - shown.shape[1], 1)
        return layers.weighted_squares(self._rebuild(masked, bands, shown) - masked.patches, by_position + by_band)

    def reconstruct(self, image: Tensor, valid: Tensor) -> Reconstruction:
        """Hide a random part of the images, and rebuild it."""
        masked, bands, shown = self._mask(image, valid, self.groups)
        hidden = (masked.is_hidden | ~layers.index_mask(shown, len(bands))[:, None, None]).expand_as(masked.patches)
        rebuilt = self._rebuild(masked, bands, shown).where(hidden, masked.patches)
        return Reconstruction(layers.unpatchify(rebuilt, masked.shape), layers.unpatchify(hidden, masked.shape))

    def _mask(self, image: Tensor, valid: Tensor, groups: list[Tensor]) -> tuple[MaskedPatches, Tensor, Tensor]:
        ratio = self.encoder.settings.mask_ratio
        bands = torch.cat(groups).sort().values
        shown = torch.searchsorted(bands, layers.visible_bands(groups, len(image), ratio)).to(image.device)
        bands = bands.to(image.device)
        return layers.mask_patches(self.encoder, image, valid, ratio, bands), bands, shown

    def _training_groups(self) -> list[Tensor]:
        return self.groups

    def _rebuild(self, masked: MaskedPatches, bands: Tensor, shown: Tensor) -> Tensor:
        """Return every value of the bands in play, as (batch, patch, pixel, band)."""
        raise NotImplementedError

    def _encode(self, masked: MaskedPatches, bands: Tensor, shown: Tensor, rows: slice) -> Tensor:
        by_band = layers.take(masked.patches, masked.visible).permute(0, 3, 1, 2)
        pixels = layers.take(by_band, shown)
        return self.encoder.encode(pixels, bands[shown], masked.visible, masked.shape, rows)


class ResidualHyperMAE(HyperMAE):
    """The default autoencoder. It decodes from row 0 alone, which is all that a task's head will get."""

    def __init__(self, encoder: LESSViT) -> None:
        super().__init__(encoder)
        self.decoder = layers.ResidualDecoder(encoder.width, encoder.width, encoder.patch, encoder.spec.bands)

    def _rebuild(self, masked: MaskedPatches, bands: Tensor, shown: Tensor) -> Tensor:
        patches = masked.patches.gather(3, shown[:, None, None].expand(*masked.patches.shape[:3], -1))
        guess = layers.interpolate_spatial(patches, masked.valid & ~masked.is_hidden, masked.shape)
        guess = guess.where(masked.is_hidden, patches).flatten(1, 2)
        to_all_bands = layers.interpolate_spectral(self.encoder.wavelengths, shown)
        guess = (guess @ to_all_bands).view_as(masked.patches)
        tokens = self._encode(masked, bands, shown, slice(1))[:, 0]
        return guess + self.decoder.spectra(self.decoder(tokens, masked.visible, guess, masked.shape))


class PaperHyperMAE(HyperMAE):
    """The published autoencoder, with a decoder of LESSViT blocks. Each training step samples each group of bands."""

    def __init__(self, encoder: LESSViT) -> None:
        super().__init__(encoder)
        settings = encoder.settings
        width = settings.decoder_width
        self.projection = nn.Linear(encoder.width, width)
        self.position_mask = layers.learned_tokens(width)
        self.band_mask = layers.learned_tokens(width)
        self.cell_mask = layers.learned_tokens(width)
        self.blocks = nn.ModuleList(
            LessBlock(width, settings.decoder_heads, settings.spectral_share, settings.dropout)
            for _ in range(settings.decoder_depth)
        )
        self.norm = layers.layer_norm(width)
        self.output = nn.Linear(width, encoder.patch**2)

    def _training_groups(self) -> list[Tensor]:
        return layers.sample_bands(self.groups, SAMPLED_FRACTION) if self.training else self.groups

    def _rebuild(self, masked: MaskedPatches, bands: Tensor, shown: Tensor) -> Tensor:
        count = math.prod(masked.shape)
        rows = source_lines(shown, len(bands))
        columns = source_lines(masked.visible, count)
        repeats = (len(bands) - shown.shape[1], masked.hidden.shape[1])
        encoded = self._encode(masked, bands, shown, slice(None))
        distinct = self._with_masks(self.projection(encoded))
        if not repeats[0]:
            distinct = distinct[:, :-1]
        layout = self.encoder.layout(bands[None], torch.arange(count, device=bands.device)[None], masked.shape)
        # Hidden rows are all alike until the first attention, as are hidden columns, so one of each is summed up.
        first: LessBlock = self.blocks[0]  # type: ignore[assignment]
        by_row, by_column = first.summarise(distinct, repeats)
        attended = first.attend(layers.take(by_row, rows), layers.take(by_column, columns), layout)
        cells = first.update(spread(distinct, rows, columns), *attended)
        for block in self.blocks[1:]:
            cells = block(cells, layout)
        return self.output(self.norm(cells))[:, 1:, 1:].permute(0, 2, 3, 1)

    def _with_masks(self, cells: Tensor) -> Tensor:
        """Add one more column, for any hidden position, and one more row, for any hidden band."""
        batch, rows, columns, _ = cells.shape
        column = torch.cat([self.position_mask[None], self.cell_mask.expand(rows - 1, -1)])
        row = torch.cat([self.band_mask[None], self.cell_mask.expand(columns, -1)])
        cells = torch.cat([cells, column[:, None].expand(batch, -1, -1, -1)], 2)
        return torch.cat([cells, row.expand(batch, 1, -1, -1)], 1)


def source_lines(visible: Tensor, count: int) -> Tensor:
    """Return which encoded line the class line and each of `count` others is, or one past them if it is hidden."""
    batch, kept = visible.shape
    order = torch.arange(1, kept + 1, device=visible.device).expand(batch, -1)
    lines = visible.new_full((batch, count), kept + 1).scatter_(1, visible, order)
    return functional.pad(lines, (1, 0))


def spread(cells: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Take each sample's cells at its own `rows` and `columns`."""
    index = rows[:, :, None] * cells.shape[2] + columns[:, None]
    return layers.take(cells.flatten(1, 2), index.flatten(1)).unflatten(1, index.shape[1:])
