"""The published autoencoders as one would first write them in PyTorch, on the weights of landgauge's modules.

Every pixel is embedded and then masked, every cell is decoded, and every product is formed. Attention, norms and
convolutions are torch's own kernels. Masks are drawn in landgauge's order, so that one seed gives both the same.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from landgauge.models.encoders import layers
from landgauge.models.encoders.lessvit import SAMPLED_FRACTION


def spectralvit_loss(model: Any, image: Tensor, valid: Tensor) -> Tensor:
    """In training its batch norm sees hidden pixels, as the published one does; in evaluation the two agree."""
    encoder, patch = model.encoder, model.encoder.patch
    image = image * valid
    features = image[:, None]
    for stage, norm in zip(encoder.adapter.convolutions, encoder.adapter.norms, strict=True):
        (kernel,), (stride,) = stage.kernel_size, stage.stride
        lacking = kernel - features.shape[2] - 1
        features = functional.pad(features, (0, 0, 0, 0, 1, max(lacking, lacking % stride)))
        features = functional.conv3d(features, stage.weight[..., None, None], stage.bias, (stride, 1, 1))
        features = functional.batch_norm(
            features, norm.running_mean, norm.running_var, norm.weight, norm.bias, model.training
        ).relu()
    filters = encoder.embedding.weight.unflatten(1, (patch, patch, -1)).permute(0, 3, 1, 2)
    tokens = functional.conv2d(features.mean(2), filters, encoder.embedding.bias, patch)
    shape, tokens = tokens.shape[2:], tokens.flatten(2).mT
    batch, count, _ = tokens.shape
    order = torch.rand(batch, count).argsort()
    kept, restore = order[:, : count // 4], order.argsort()
    bias = None
    if encoder.positions is None:
        places = layers.grid_positions(shape, image.device)[kept]
        slopes = torch.tensor([2.0 ** (1 - head) for head in range(encoder.settings.heads)])
        bias = -functional.pad(torch.cdist(places, places), (1, 0, 1, 0))[:, None] * slopes[:, None, None]
    else:
        tokens = tokens + encoder.positions
    tokens = torch.cat([encoder.class_token.expand(batch, 1, -1), _gather(tokens, 1, kept)], 1)
    for block in encoder.blocks:
        tokens = block(tokens, attn_mask=bias)
    tokens = model.projection(encoder.norm(tokens))
    grid = _gather(torch.cat([tokens[:, 1:], model.mask_token.expand(batch, count - count // 4, -1)], 1), 1, restore)
    tokens = torch.cat([tokens[:, :1], grid + layers.grid_sinusoids(shape, grid.shape[2], image.device)], 1)
    for block in model.blocks:
        tokens = block(tokens)
    predicted = model.output(model.norm(tokens))[:, 1:]
    target, counted = (layers.patchify(part, patch).flatten(2) for part in (image, valid.expand_as(image).float()))
    size = counted.sum(-1, keepdim=True).clamp_min(2)
    mean = target.sum(-1, keepdim=True) / size
    variance = ((target - mean) ** 2 * counted).sum(-1, keepdim=True) / (size - 1)
    counted = counted * (restore >= count // 4)[..., None]
    return ((predicted - (target - mean) / (variance + 1e-6).sqrt()) ** 2 * counted).sum() / counted.sum()


def lessvit_loss(model: Any, image: Tensor, valid: Tensor) -> Tensor:
    encoder, patch, batch = model.encoder, model.encoder.patch, len(image)
    groups = layers.sample_bands(model.groups, SAMPLED_FRACTION) if model.training else model.groups
    bands = torch.cat(groups).sort().values
    shown = torch.searchsorted(bands, layers.visible_bands(groups, batch, 0.75))
    wavelengths = encoder.wavelengths[bands]
    places = layers.grid_positions((image.shape[2] // patch, image.shape[3] // patch), image.device)
    kept = torch.rand(batch, len(places)).argsort()[:, : len(places) // 4]
    target, counted = (layers.patchify(part, patch).permute(0, 3, 1, 2) for part in (image[:, bands] * valid, valid))

    cells = torch.cat([encoder.band_token.expand(batch, len(bands), 1, -1), encoder.embedding(target)], 2)
    if encoder.settings.wavelength_codes:
        cells = cells + layers.sinusoids(wavelengths / 10, encoder.width)[:, None] / 2
    top = torch.cat([encoder.class_token[None], encoder.position_token.expand(len(places), -1)])
    rows, columns = (functional.pad(index + 1, (1, 0)) for index in (shown, kept))
    cells = _gather(_gather(torch.cat([top.expand(batch, 1, -1, -1), cells], 1), 1, rows), 2, columns)
    for block in encoder.blocks:
        cells = _less_block(block, encoder, cells, wavelengths[shown], places[kept])

    full = model.cell_mask.repeat(batch, len(bands) + 1, len(places) + 1, 1)
    full[:, 0], full[:, :, 0] = model.position_mask, model.band_mask
    full[torch.arange(batch)[:, None, None], rows[..., None], columns[:, None]] = model.projection(encoder.norm(cells))
    for block in model.blocks:
        full = _less_block(block, encoder, full, wavelengths[None], places[None])
    squares = (model.output(model.norm(full))[:, 1:, 1:] - target) ** 2
    hidden_positions = torch.ones(batch, len(places)).scatter(1, kept, 0)[:, None, :, None]
    hidden_bands = torch.ones(batch, len(bands)).scatter(1, shown, 0)[..., None, None]
    weights = [(counted * hidden).expand_as(squares) for hidden in (hidden_positions, hidden_bands)]
    return torch.stack([(squares * weight).sum() / weight.sum().clamp_min(1) for weight in weights]).sum()


def _less_block(block: Any, encoder: Any, cells: Tensor, wavelengths: Tensor, places: Tensor) -> Tensor:
    normed = block.norm(cells)
    bands = _pool(block.band_pool, block.to_spectral(normed))
    positions = _pool(block.position_pool, block.to_spatial(normed).transpose(1, 2))
    a, b = (part.shape[-1] // block.band_pool.heads for part in (bands, positions))
    w = 2 * (wavelengths - 447.17) / (2365.20 - 447.17) - 1
    spectral = 2 * math.pi * w[..., None] / 100 ** (2 * torch.arange(a // 2) / a)
    uv = 2 * (places + 0.5) / encoder.side - 1
    spatial = (2 * math.pi * uv[..., None] / 100 ** (4 * torch.arange(b // 4) / b)).flatten(2)
    metres = (places[:, None] - places[:, :, None]).norm(dim=-1) * encoder.patch * encoder.spec.pixel_size_m
    near = functional.pad(metres <= encoder.settings.radius_m, (1, 0, 1, 0), value=True)[:, None]
    by_band = _attend(block.band_attention, bands, spectral, None)
    by_position = _attend(block.position_attention, positions, spatial, near)
    joined = torch.einsum("bhca,bhns->bcnhas", by_band, by_position).flatten(3)
    cells = cells + block.output_scale * block.output(joined)
    return cells + block.mlp_scale * block.mlp(block.mlp_norm(cells))


def _pool(pool: Any, cells: Tensor) -> Tensor:
    lines = pool.before(cells).flatten(0, 1)
    parts = (pool.query(lines[:, :1]), pool.key(lines), pool.value(lines))
    pooled = functional.scaled_dot_product_attention(*(_heads(part, pool.heads) for part in parts))
    return pool.after(cells[:, :, 0] + pool.output(pooled.reshape(*cells.shape[:2], -1)))


def _attend(attention: Any, tokens: Tensor, angles: Tensor, mask: Tensor | None) -> Tensor:
    query, key, value = (_heads(part, attention.heads) for part in attention.qkv(tokens).chunk(3, -1))
    angles = functional.pad(angles, (0, 0, 1, 0))[:, None]

    def rotate(part: Tensor) -> Tensor:
        x, y = part.chunk(2, -1)
        return torch.cat([x * angles.cos() - y * angles.sin(), y * angles.cos() + x * angles.sin()], -1)

    return functional.scaled_dot_product_attention(rotate(query), rotate(key), value, mask)


def _heads(tokens: Tensor, heads: int) -> Tensor:
    return tokens.unflatten(-1, (heads, -1)).transpose(1, 2)


def _gather(tokens: Tensor, axis: int, index: Tensor) -> Tensor:
    view = [len(index), *(-1 if other == axis else 1 for other in range(1, tokens.ndim))]
    return tokens.gather(axis, index.view(view).expand(*tokens.shape[:axis], -1, *tokens.shape[axis + 1 :]))
