"""The parts that the encoders and their masked autoencoders share.

They cut images into patches, code positions, draw masks, weigh errors, and guess hidden values from visible ones.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from landgauge.errors import LandgaugeError
from landgauge.models.encoders.base import Encoder

_MIN_GROUP_BANDS = 4
_FINE_REACH = 0.6  # pixels; it carries what the first pass missed just past the edge of each visible patch
_SPECTRAL_RANK = 16

layer_norm = partial(nn.LayerNorm, eps=1e-6)


# Patches


def patchify(image: Tensor, patch: int) -> Tensor:
    """Cut (batch, band, row, column) into (batch, patch, pixel, band). Patches and their pixels go row by row."""
    blocks = image.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))
    return blocks.permute(0, 2, 4, 3, 5, 1).flatten(3, 4).flatten(1, 2)


def unpatchify(patches: Tensor, shape: tuple[int, int]) -> Tensor:
    """Undo `patchify`, for a grid of `shape` patches."""
    patch = round(patches.shape[2] ** 0.5)
    blocks = patches.unflatten(2, (patch, patch)).unflatten(1, shape)
    return blocks.permute(0, 5, 1, 3, 2, 4).flatten(4, 5).flatten(2, 3)


def take(items: Tensor, index: Tensor) -> Tensor:
    """Take each sample's own choice of items: (batch, item, ...) and (batch, chosen) give (batch, chosen, ...)."""
    offsets = torch.arange(len(items), device=index.device)[:, None] * items.shape[1]
    chosen = items.flatten(0, 1).index_select(0, (index + offsets).flatten())
    return chosen.unflatten(0, index.shape)


def put(items: Tensor, index: Tensor, chosen: Tensor) -> Tensor:
    """Return a copy of `items` with `chosen` where `take` would have found it."""
    samples = torch.arange(len(items), device=index.device)[:, None]
    return items.index_put((samples, index), chosen.to(items.dtype))


# Positions and transformer blocks


def sinusoids(values: Tensor, width: int) -> Tensor:
    """Add an axis of `width` / 2 sines and then as many cosines, of falling frequency."""
    angles = values[..., None] * 10000 ** (-torch.arange(0, width, 2, device=values.device) / width)
    return torch.cat([angles.sin(), angles.cos()], -1)


def grid_positions(shape: tuple[int, int], device: torch.device) -> Tensor:
    """Return the row and column of each patch of a grid, as (patch, 2)."""
    rows, columns = (torch.arange(side, device=device, dtype=torch.float32) for side in shape)
    return torch.cartesian_prod(rows, columns)


def distances(places: Tensor) -> Tensor:
    """Return the distances between all pairs of (batch, patch, 2) places."""
    rows, columns = places.unbind(-1)
    return (rows[:, None] - rows[..., None]).hypot_(columns[:, None] - columns[..., None])


def grid_sinusoids(shape: tuple[int, int], width: int, device: torch.device) -> Tensor:
    """Return a (patch, width) code of each patch's position: half for its column, then half for its row."""
    return sinusoids(grid_positions(shape, device).flip(-1), width // 2).flatten(1)


def resize_table(table: Tensor, shape: tuple[int, int]) -> Tensor:
    """Stretch a square table of positions, (patch, width), over a grid of `shape`."""
    side = round(len(table) ** 0.5)
    if shape == (side, side):
        return table
    square = table.T.reshape(1, -1, side, side)
    return functional.interpolate(square, shape, mode="bicubic").flatten(2)[0].T


def transformer_blocks(width: int, depth: int, heads: int, dropout: float = 0.0) -> nn.ModuleList:
    """Build pre-norm blocks, each of which is called as `block(tokens, attn_mask=None)`."""
    from timm.models.vision_transformer import Block  # takes seconds, and only transformers need it

    blocks = nn.ModuleList(
        Block(width, heads, qkv_bias=True, norm_layer=layer_norm, proj_drop=dropout, drop_path=dropout)  # type: ignore[arg-type]
        for _ in range(depth)
    )
    return blocks.apply(initialise)


def initialise(module: nn.Module) -> None:
    """Give a linear layer Xavier's weights and no bias. Other layers are left alone."""
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def learned_tokens(*shape: int) -> nn.Parameter:
    """Return a parameter of this shape, with small random values."""
    return nn.Parameter(torch.randn(shape) * 0.02)


# Masking


class MaskedPatches(NamedTuple):
    """A batch of images as patches, with the ones that each sample shows and hides."""

    patches: Tensor
    """(batch, patch, pixel, band), 0 at nodata."""
    valid: Tensor
    """(batch, patch, pixel, 1)"""
    shape: tuple[int, int]
    visible: Tensor
    """(batch, patch): indices into the grid, as are the hidden ones."""
    hidden: Tensor

    @property
    def is_hidden(self) -> Tensor:
        """Return a (batch, patch, 1, 1) mask of the hidden patches."""
        return index_mask(self.hidden, math.prod(self.shape))[..., None, None]


def mask_patches(
    encoder: Encoder, image: Tensor, valid: Tensor, ratio: float, bands: Tensor | None = None
) -> MaskedPatches:
    """Hide this fraction of each image's patches at random. If sorted `bands` are given, keep only those."""
    shape = encoder.grid_shape(image)
    count = math.prod(shape)
    if count < 4:
        raise LandgaugeError(f"These images are too small to mask. Use at least {2 * encoder.patch} pixels a side.")
    kept = max(int(count * (1 - ratio)), 1)
    order = torch.rand(len(image), count).argsort().to(image.device)
    if bands is not None and len(bands) < image.shape[1]:
        image = image.index_select(1, bands)
    patches = patchify(image.where(valid, 0), encoder.patch).contiguous()
    return MaskedPatches(patches, patchify(valid, encoder.patch), shape, order[:, :kept], order[:, kept:])


def index_mask(index: Tensor, count: int) -> Tensor:
    """Return a (batch, count) mask that is True at each sample's `index`."""
    return torch.zeros(len(index), count, dtype=torch.bool, device=index.device).scatter_(1, index, True)


def band_groups(wavelengths_nm: tuple[float, ...]) -> list[Tensor]:
    """Return the indices of the runs of bands that gaps of over twice the usual spacing set apart. Hyperion has 5."""
    ordered, order = torch.tensor(wavelengths_nm).sort(stable=True)
    gaps = ordered.diff()
    after_wide_gaps = (gaps > 2 * gaps.median()).nonzero().flatten() + 1
    starts = [0]
    for start in after_wide_gaps.tolist():
        if min(start - starts[-1], len(order) - start) >= _MIN_GROUP_BANDS:
            starts.append(start)
    return list(order.tensor_split(starts[1:]))


def sample_bands(groups: list[Tensor], keep: tuple[float, float]) -> list[Tensor]:
    """Draw between two fractions of each group's bands, and enough that one of them can still be hidden."""
    sampled = []
    for group in groups:
        fewest, most = (max(int(len(group) * fraction), 3) for fraction in keep)
        count = int(torch.randint(fewest, most + 1, ()))
        chosen = torch.randperm(len(group))[:count]
        sampled.append(group[chosen.sort().values])
    return sampled


def visible_bands(groups: list[Tensor], batch: int, ratio: float) -> Tensor:
    """Draw each sample's own visible bands from every group, as (batch, band) of the indices that the groups hold."""
    draws = []
    for group in groups:
        count = max(int(len(group) * (1 - ratio)), 2)
        order = torch.rand(batch, len(group)).argsort()
        draws.append(group[order[:, :count]])
    return torch.cat(draws, 1)


# The loss


def mean_weights(counted: Tensor) -> Tensor:
    """Return weights that average over what is `counted`, and are all 0 if nothing is."""
    return counted / counted.sum().clamp_min(1)


def weighted_squares(errors: Tensor, weights: Tensor) -> Tensor:
    """Return the sum of `weights` * `errors` ** 2."""
    return _WeightedSquares.apply(errors.float(), weights)


class _WeightedSquares(torch.autograd.Function):
    """The sum and its gradient in three passes over the errors, which is fewer than autograd would take."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, errors: Tensor, weights: Tensor) -> Tensor:
        weighted = errors * weights
        ctx.save_for_backward(weighted)
        with torch.autocast(errors.device.type, enabled=False):
            return weighted.flatten() @ errors.flatten()

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * (2 * gradient), None  # type: ignore[attr-defined]


# First guesses at hidden values, and the decoder that corrects them


@torch.no_grad()
def interpolate_spatial(patches: Tensor, seen: Tensor, shape: tuple[int, int]) -> Tensor:
    """Guess every one of (batch, patch, pixel, band) from the `seen` pixels alone, by two successive corrections.

    The constants were fitted to Hyperion, where the error is within 5% of kriging's at a fraction of its cost.
    """
    patch = round(patches.shape[2] ** 0.5)
    values = _as_pixels(patches, patch, shape)
    weights = _as_pixels(seen, patch, shape)
    with torch.autocast(patches.device.type, enabled=False):
        residuals = values * weights
        guess = residuals.sum((1, 2), keepdim=True) / weights.sum((1, 2), keepdim=True).clamp_min(1)
        for reach, gain, damping in ((patch, 1.5, 0.07), (_FINE_REACH, 0.9, 0.01)):
            torch.sub(values, guess, out=residuals).mul_(weights)
            scale = gain / (_blur(weights, reach) + damping)
            guess = _blur(residuals, reach).mul_(scale).add_(guess)
    blocks = guess.unflatten(2, (-1, patch)).unflatten(1, (-1, patch))
    return blocks.transpose(2, 3).reshape(patches.shape)


def _as_pixels(patches: Tensor, patch: int, shape: tuple[int, int]) -> Tensor:
    """Lay (batch, patch, pixel, band) out as float32 (batch, row, column, band)."""
    blocks = patches.unflatten(2, (patch, patch)).unflatten(1, shape)
    return blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2).float()


def _blur(pixels: Tensor, reach: float) -> Tensor:
    """Blur (batch, row, column, band) with weights that fall exponentially along each axis."""
    down = _blur_matrix(pixels.shape[1], reach, pixels.device)
    across = _blur_matrix(pixels.shape[2], reach, pixels.device)
    by_row = torch.bmm(down.expand(len(pixels), -1, -1), pixels.flatten(2)).view_as(pixels).flatten(0, 1)
    return torch.bmm(across.expand(len(by_row), -1, -1), by_row).view_as(pixels)


def _blur_matrix(side: int, reach: float, device: torch.device) -> Tensor:
    places = torch.arange(side, device=device) / reach
    weights = (places - places[:, None]).abs().clamp_max(20).neg().exp()  # denormal numbers would be slow
    return weights / weights[side // 2].sum()


def interpolate_spectral(wavelengths: Tensor, visible: Tensor) -> Tensor:
    """Return (batch, visible, band) weights that draw straight lines between the `visible` bands, and level ends."""
    offsets = wavelengths[visible][..., None] - wavelengths
    to_longer = offsets.where(offsets >= 0, torch.inf)
    to_shorter = -offsets.where(offsets <= 0, -torch.inf)
    gaps, nearest = torch.stack([to_longer, to_shorter], 1).min(2)
    weights = 1 / gaps.clamp_min(1e-6)
    return torch.zeros_like(offsets).scatter_add_(1, nearest, weights / weights.sum(1, keepdim=True))


class ResidualDecoder(nn.Module):
    """The decoder that learns fastest: it corrects an interpolation, in a few spectral components."""

    def __init__(self, encoder_width: int, width: int, patch: int, bands: int) -> None:
        super().__init__()
        rank = min(_SPECTRAL_RANK, bands)
        self.projection = nn.Linear(encoder_width, width)
        self.mask_token = learned_tokens(width)
        # Given the guess, the decoder can subtract it, which leaves the encoder to describe the land itself.
        self.guess = nn.Sequential(nn.Linear(bands, rank, bias=False), nn.Flatten(2), nn.Linear(patch**2 * rank, width))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GELU(), nn.Conv2d(width, width, 1))
            for _ in range(2)
        )
        self.components = nn.Linear(width, patch**2 * rank)
        self.spectra = nn.Linear(rank, bands, bias=False)
        nn.init.zeros_(self.components.weight)
        nn.init.zeros_(self.components.bias)

    def forward(self, tokens: Tensor, visible: Tensor, guess: Tensor, shape: tuple[int, int]) -> Tensor:
        """Decode the class token and the `visible` patches' tokens into (batch, patch, pixel, component).

        `spectra` turns these into what to add to the guess.
        """
        tokens = self.projection(tokens)
        masks = (self.mask_token + tokens[:, :1]).expand(-1, guess.shape[1], -1)
        filled = put(masks, visible, tokens[:, 1:]) + self.guess(guess)
        grid = filled.unflatten(1, shape).permute(0, 3, 1, 2)
        for block in self.blocks:
            grid = grid + block(grid)
        components = self.components(grid.permute(0, 2, 3, 1).flatten(1, 2))
        return components.unflatten(-1, (guess.shape[2], -1))
