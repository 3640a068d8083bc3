"""Pieces that the transformers share."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

layer_norm = partial(nn.LayerNorm, eps=1e-6)


def patchify(image: Tensor, patch: int) -> Tensor:
    """(batch, band, row, column) to (batch, patch, pixel, band). Patches and their pixels go row by row."""
    blocks = image.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))
    return blocks.permute(0, 2, 4, 3, 5, 1).flatten(3, 4).flatten(1, 2)


def unpatchify(patches: Tensor, shape: tuple[int, int]) -> Tensor:
    """Undoes `patchify`, for a grid of `shape` patches."""
    patch = round(patches.shape[2] ** 0.5)
    blocks = patches.unflatten(2, (patch, patch)).unflatten(1, shape)
    return blocks.permute(0, 5, 1, 3, 2, 4).flatten(4, 5).flatten(2, 3)


def take(items: Tensor, index: Tensor) -> Tensor:
    """Each sample's own choice along axis 1: (batch, item, ...) and (batch, chosen) give (batch, chosen, ...)."""
    offsets = torch.arange(len(items), device=index.device)[:, None] * items.shape[1]
    return items.flatten(0, 1).index_select(0, (index + offsets).flatten()).unflatten(0, index.shape)


def put(items: Tensor, index: Tensor, chosen: Tensor) -> Tensor:
    """A copy of `items` with `chosen` where `take` would have found it."""
    return items.index_put((torch.arange(len(items), device=index.device)[:, None], index), chosen.to(items.dtype))


def sinusoids(values: Tensor, width: int) -> Tensor:
    """Adds an axis of `width` / 2 sines and then as many cosines, of falling frequency."""
    angles = values[..., None] * 10000 ** (-torch.arange(0, width, 2, device=values.device) / width)
    return torch.cat([angles.sin(), angles.cos()], -1)


def grid_positions(shape: tuple[int, int], device: torch.device) -> Tensor:
    """(patch, 2): the row and column of each."""
    return torch.cartesian_prod(*(torch.arange(side, device=device, dtype=torch.float32) for side in shape))


def distances(places: Tensor) -> Tensor:
    """Between all pairs of (batch, patch, 2)."""
    rows, columns = places.unbind(-1)
    return (rows[:, None] - rows[..., None]).hypot_(columns[:, None] - columns[..., None])


def grid_sinusoids(shape: tuple[int, int], width: int, device: torch.device) -> Tensor:
    """(patch, width): half for the column, then half for the row."""
    return sinusoids(grid_positions(shape, device).flip(-1), width // 2).flatten(1)


def resize_table(table: Tensor, shape: tuple[int, int]) -> Tensor:
    """A square table of positions, (patch, width), stretched over a grid of `shape`."""
    side = round(len(table) ** 0.5)
    if shape == (side, side):
        return table
    return functional.interpolate(table.T.reshape(1, -1, side, side), shape, mode="bicubic").flatten(2)[0].T


def transformer_blocks(width: int, depth: int, heads: int, dropout: float = 0.0) -> nn.ModuleList:
    """Pre-norm blocks, each called as `block(tokens, attn_mask=None)`."""
    from timm.models.vision_transformer import Block  # takes seconds, and only transformers need it

    blocks = nn.ModuleList(
        Block(width, heads, qkv_bias=True, norm_layer=layer_norm, proj_drop=dropout, drop_path=dropout)  # type: ignore[arg-type]
        for _ in range(depth)
    )
    return blocks.apply(initialise)


def initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def learned_tokens(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * 0.02)
