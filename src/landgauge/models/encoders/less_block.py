"""LESSViT's block: attention along bands and along positions, joined by an outer product.

Cells are (batch, 1 + band, 1 + position, width). Row 0 sums up each position, and column 0 each band.
"""

import math
from typing import Any, NamedTuple

import torch
from timm.layers import DropPath, Mlp
from torch import Tensor, nn
from torch.nn import functional

from landgauge.models.encoders import layers

_CACHED_CELLS = 2048
"""On a CPU the MLP takes this many cells at a time, so that its wide middle stays in cache."""


class Layout(NamedTuple):
    """Where the cells lie, class row and column left out. A batch of 1 serves every sample."""

    spectral: Tensor
    """(batch, band, 1): wavelength, from -1 to 1 over Hyperion's range."""
    spatial: Tensor
    """(batch, position, 2): row and column, from -1 to 1 over an image."""
    near: Tensor
    """(batch, position, position): which may attend to which."""


class Pool(nn.Module):
    """Sums up each line of (batch, line, cell, width) by attention from its first cell."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.before, self.after = layers.layer_norm(width), layers.layer_norm(width)
        self.query, self.value, self.output = (nn.Linear(width, width) for _ in range(3))
        self.key = nn.Linear(width, width, bias=False)  # a bias would cancel in the softmax

    def forward(self, cells: Tensor, repeats: int = 1) -> Tensor:
        """The last cell of each line stands for `repeats` equal ones."""
        # With one query, it is cheaper to project the query back than to make a key and value for every cell.
        normed = self.before(cells)
        key, value = (part.weight.unflatten(0, (self.heads, -1)) for part in (self.key, self.value))
        query = self.query(self.before(cells[:, :, 0])).unflatten(-1, (self.heads, -1))
        scores = torch.einsum("blhe,hed->blhd", query, key * key.shape[1] ** -0.5) @ normed.mT
        if repeats > 1:
            scores[..., -1] += math.log(repeats)
        pooled = torch.einsum("blhd,hed->blhe", scores.softmax(-1) @ normed, value).flatten(2) + self.value.bias
        return self.after(cells[:, :, 0] + self.output(pooled))


class RotaryAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, tokens: Tensor, places: Tensor, near: Tensor | None = None) -> Tensor:
        """Gives (batch, token, head, share). Token 0 has no place: it is not turned, and is near to all."""
        parts = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        turned, value = parts[:2], parts[2]
        count = value.shape[-1] // (2 * places.shape[-1])
        periods = 100 ** (torch.arange(count, device=places.device) / count)
        angles = functional.pad((2 * math.pi * places[..., None] / periods).flatten(2), (0, 0, 1, 0))[:, None]
        cosines, sines = angles.cos().repeat(1, 1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)
        query, key = (turned * cosines + turned.roll(angles.shape[-1], -1) * sines).to(value.dtype)
        mask = None if near is None else functional.pad(near, (1, 0, 1, 0), value=True)[:, None]
        dropout = self.dropout if self.training else 0.0
        return functional.scaled_dot_product_attention(query, key, value, mask, dropout).transpose(1, 2)


class LessBlock(nn.Module):
    def __init__(self, width: int, heads: int, spectral_share: int, dropout: float) -> None:
        super().__init__()
        spectral, spatial = heads * spectral_share, width // spectral_share
        self.norm, self.mlp_norm = layers.layer_norm(width), layers.layer_norm(width)
        self.to_spectral, self.to_spatial = nn.Linear(width, spectral), nn.Linear(width, spatial)
        self.band_pool, self.position_pool = Pool(spectral, heads), Pool(spatial, heads)
        self.band_attention = RotaryAttention(spectral, heads, dropout)
        self.position_attention = RotaryAttention(spatial, heads, dropout)
        self.output = nn.Linear(width, width)
        self.mlp = Mlp(width, 4 * width, drop=dropout)
        self.output_scale, self.mlp_scale = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))
        self.dropout, self.drop_path = nn.Dropout(dropout), DropPath(dropout)
        self.apply(layers.initialise)

    def forward(self, cells: Tensor, layout: Layout, rows: slice = slice(None)) -> Tensor:
        """Only the `rows` asked for are worked out."""
        by_band, by_position = self.attend(*self.summarise(cells), layout)
        return self.update(cells[:, rows], by_band[:, rows], by_position)

    def summarise(self, cells: Tensor, repeats: tuple[int, int] = (1, 1)) -> tuple[Tensor, Tensor]:
        """A vector for each row and each column. The last of each stands for `repeats` equal ones."""
        normed = self.norm(cells)
        bands = self.band_pool(self.to_spectral(normed), repeats[1])
        return bands, self.position_pool(self.to_spatial(normed).transpose(1, 2), repeats[0])

    def attend(self, bands: Tensor, positions: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        by_band = self.band_attention(bands, layout.spectral)
        return by_band, self.position_attention(positions, layout.spatial, layout.near)

    def update(self, cells: Tensor, by_band: Tensor, by_position: Tensor) -> Tensor:
        # The output map meets each position's factor once, so the outer product is never formed.
        weight = (self.output.weight * self.output_scale[:, None]).unflatten(1, (*by_band.shape[2:], -1))
        mapped = torch.einsum("bnhs,dhas->bhand", by_position, weight).flatten(3).flatten(1, 2)
        bias = (self.output.bias * self.output_scale).repeat(cells.shape[2])
        mixed = torch.baddbmm(bias, by_band.flatten(2), mapped).view_as(cells)
        cells = cells + self.drop_path(self.dropout(mixed))
        return cells + self.drop_path(self._mlp(cells.flatten(0, 2)).view_as(cells))

    def _mlp(self, cells: Tensor) -> Tensor:
        mlp: Any = self.mlp
        weight, bias = mlp.fc2.weight * self.mlp_scale[:, None], mlp.fc2.bias * self.mlp_scale
        changes = [
            functional.linear(mlp.drop1(mlp.act(mlp.fc1(self.mlp_norm(run)))), weight, bias)
            for run in cells.split(_CACHED_CELLS if cells.is_cpu else len(cells))
        ]
        return mlp.drop2(torch.cat(changes) if len(changes) > 1 else changes[0])
