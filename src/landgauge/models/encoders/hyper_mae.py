"""LESSViT's masked autoencoders, which hide bands as well as patches."""

import math

import torch
from torch import Tensor, nn

from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Autoencoder, Reconstruction
from landgauge.models.encoders.interpolation import across_ground, across_spectrum
from landgauge.models.encoders.less_block import LessBlock
from landgauge.models.encoders.lessvit import LESSViT
from landgauge.models.encoders.masking import (
    Masked,
    band_groups,
    flags,
    mask_patches,
    sample_bands,
    shares,
    visible_bands,
    weighted_squares,
)
from landgauge.models.encoders.residual import ResidualDecoder

SAMPLED_SHARE = (0.2, 0.3)


class HyperMAE(Autoencoder):
    """`bands` are the indices of the bands in play, and `shown` each sample's visible ones, as indices into those."""

    encoder: LESSViT

    def __init__(self, encoder: LESSViT) -> None:
        super().__init__()
        self.encoder = encoder
        self.groups = band_groups(encoder.spec.known_wavelengths())

    def forward(self, image: Tensor, valid: Tensor) -> Tensor:
        masked, bands, shown = self._mask(image, valid, self._training_groups())
        hidden_bands = ~flags(shown, len(bands))[:, None, None]
        by_position = shares(masked.valid & masked.covered) / len(bands)
        by_band = shares(masked.valid) * hidden_bands / max(len(bands) - shown.shape[1], 1)
        return weighted_squares(self._rebuild(masked, bands, shown) - masked.patches, by_position + by_band)

    def reconstruct(self, image: Tensor, valid: Tensor) -> Reconstruction:
        masked, bands, shown = self._mask(image, valid, self.groups)
        hidden = (masked.covered | ~flags(shown, len(bands))[:, None, None]).expand_as(masked.patches)
        rebuilt = self._rebuild(masked, bands, shown).where(hidden, masked.patches)
        return Reconstruction(layers.unpatchify(rebuilt, masked.shape), layers.unpatchify(hidden, masked.shape))

    def _mask(self, image: Tensor, valid: Tensor, groups: list[Tensor]) -> tuple[Masked, Tensor, Tensor]:
        ratio, bands = self.encoder.settings.mask_ratio, torch.cat(groups).sort().values
        shown = torch.searchsorted(bands, visible_bands(groups, len(image), ratio)).to(image.device)
        bands = bands.to(image.device)
        return mask_patches(self.encoder, image, valid, ratio, bands), bands, shown

    def _training_groups(self) -> list[Tensor]:
        return self.groups

    def _rebuild(self, masked: Masked, bands: Tensor, shown: Tensor) -> Tensor:
        """(batch, patch, pixel, band)"""
        raise NotImplementedError

    def _encode(self, masked: Masked, bands: Tensor, shown: Tensor, rows: slice) -> Tensor:
        pixels = layers.take(layers.take(masked.patches, masked.visible).permute(0, 3, 1, 2), shown)
        return self.encoder.encode(pixels, bands[shown], masked.visible, masked.shape, rows)


class ResidualHyperMAE(HyperMAE):
    """Decodes from row 0 alone, which is all that a task's head will get."""

    def __init__(self, encoder: LESSViT) -> None:
        super().__init__(encoder)
        self.decoder = ResidualDecoder(encoder.width, encoder.width, encoder.patch, encoder.spec.bands)

    def _rebuild(self, masked: Masked, bands: Tensor, shown: Tensor) -> Tensor:
        patches = masked.patches.gather(3, shown[:, None, None].expand(*masked.patches.shape[:3], -1))
        guess = across_ground(patches, masked.valid & ~masked.covered, masked.shape)
        guess = guess.where(masked.covered, patches).flatten(1, 2) @ across_spectrum(self.encoder.wavelengths, shown)
        guess = guess.view_as(masked.patches)
        tokens = self._encode(masked, bands, shown, slice(1))[:, 0]
        return guess + self.decoder.spectra(self.decoder(tokens, masked.visible, guess, masked.shape))


class PaperHyperMAE(HyperMAE):
    """A decoder of LESSViT blocks. Each training step takes a sample of each group of bands."""

    def __init__(self, encoder: LESSViT) -> None:
        super().__init__(encoder)
        settings, width = encoder.settings, encoder.settings.decoder_width
        self.projection = nn.Linear(encoder.width, width)
        self.position_mask, self.band_mask, self.cell_mask = (layers.learned_tokens(width) for _ in range(3))
        self.blocks = nn.ModuleList(
            LessBlock(width, settings.decoder_heads, settings.spectral_share, settings.dropout)
            for _ in range(settings.decoder_depth)
        )
        self.norm = layers.layer_norm(width)
        self.output = nn.Linear(width, encoder.patch**2)

    def _training_groups(self) -> list[Tensor]:
        return sample_bands(self.groups, SAMPLED_SHARE) if self.training else self.groups

    def _rebuild(self, masked: Masked, bands: Tensor, shown: Tensor) -> Tensor:
        count = math.prod(masked.shape)
        rows, columns = sources(shown, len(bands)), sources(masked.visible, count)
        repeats = (len(bands) - shown.shape[1], masked.hidden.shape[1])
        distinct = self._with_masks(self.projection(self._encode(masked, bands, shown, slice(None))))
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
        """With one more column, for any hidden position, and one more row, for any hidden band."""
        batch, rows, columns, _ = cells.shape
        column = torch.cat([self.position_mask[None], self.cell_mask.expand(rows - 1, -1)])
        row = torch.cat([self.band_mask[None], self.cell_mask.expand(columns, -1)])
        cells = torch.cat([cells, column[:, None].expand(batch, -1, -1, -1)], 2)
        return torch.cat([cells, row.expand(batch, 1, -1, -1)], 1)


def sources(visible: Tensor, count: int) -> Tensor:
    """For the class line and each of `count` others, which encoded line it is, or one past them if it is hidden."""
    batch, kept = visible.shape
    order = torch.arange(1, kept + 1, device=visible.device).expand(batch, -1)
    return nn.functional.pad(visible.new_full((batch, count), kept + 1).scatter_(1, visible, order), (1, 0))


def spread(cells: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each sample's cells at its own `rows` and `columns`."""
    index = rows[:, :, None] * cells.shape[2] + columns[:, None]
    return layers.take(cells.flatten(1, 2), index.flatten(1)).unflatten(1, index.shape[1:])
