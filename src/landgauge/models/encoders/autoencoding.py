"""MERGED: rewrite this docstring.

What the masked autoencoders hide, and the error on it.

First guesses at hidden values from the visible ones around them. Nothing here is learned.

The decoder that learns fastest: it corrects an interpolation, in a few spectral components.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from landgauge.errors import LandgaugeError
from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Encoder

_SMALLEST_GROUP = 4
FINE_REACH = 0.6
"""In pixels. The second pass carries what the first missed just past the edge of each visible patch."""
_SPECTRAL_RANK = 16


class Masked(NamedTuple):
    patches: Tensor
    """(batch, patch, pixel, band), 0 at nodata."""
    valid: Tensor
    """(batch, patch, pixel, 1)"""
    shape: tuple[int, int]
    visible: Tensor
    """(batch, patch): indices into the grid, as are the hidden ones."""
    hidden: Tensor

    @property
    def covered(self) -> Tensor:
        """(batch, patch, 1, 1): True for the hidden patches."""
        return flags(self.hidden, math.prod(self.shape))[..., None, None]


def mask_patches(encoder: Encoder, image: Tensor, valid: Tensor, ratio: float, bands: Tensor | None = None) -> Masked:
    """Keeps only `bands`, a sorted choice of the image's, if they are given."""
    shape, patch = encoder.grid_shape(image), encoder.patch
    if (count := math.prod(shape)) < 4:
        raise LandgaugeError(f"These images are too small to mask. Use at least {2 * patch} pixels a side.")
    kept = max(int(count * (1 - ratio)), 1)
    order = torch.rand(len(image), count).argsort().to(image.device)
    if bands is not None and len(bands) < image.shape[1]:
        image = image.index_select(1, bands)
    patches = layers.patchify(image.where(valid, 0), patch).contiguous()
    return Masked(patches, layers.patchify(valid, patch), shape, order[:, :kept], order[:, kept:])


def flags(index: Tensor, count: int) -> Tensor:
    """(batch, count): True at each sample's `index`."""
    return torch.zeros(len(index), count, dtype=torch.bool, device=index.device).scatter_(1, index, True)


def band_groups(wavelengths_nm: tuple[float, ...]) -> list[Tensor]:
    """Indices of the runs of bands that gaps of over twice the usual spacing set apart: five for Hyperion."""
    ordered, order = torch.tensor(wavelengths_nm).sort(stable=True)
    gaps, starts = ordered.diff(), [0]
    for start in ((gaps > 2 * gaps.median()).nonzero().flatten() + 1).tolist():
        if min(start - starts[-1], len(order) - start) >= _SMALLEST_GROUP:
            starts.append(start)
    return list(order.tensor_split(starts[1:]))


def sample_bands(groups: list[Tensor], keep: tuple[float, float]) -> list[Tensor]:
    """Between two shares of each group, and enough that one band can still be hidden."""
    sampled = []
    for group in groups:
        fewest, most = (max(int(len(group) * share), 3) for share in keep)
        count = int(torch.randint(fewest, most + 1, ()))
        sampled.append(group[torch.randperm(len(group))[:count].sort().values])
    return sampled


def visible_bands(groups: list[Tensor], batch: int, ratio: float) -> Tensor:
    """(batch, band): each sample's own draw from every group, as the indices that the groups hold."""
    counts = [max(int(len(group) * (1 - ratio)), 2) for group in groups]
    draws = [
        group[torch.rand(batch, len(group)).argsort()[:, :count]] for group, count in zip(groups, counts, strict=True)
    ]
    return torch.cat(draws, 1)


def weighted_squares(errors: Tensor, weights: Tensor) -> Tensor:
    """The sum of `weights` * `errors` ** 2, in three passes over the errors with its gradient."""
    return _WeightedSquares.apply(errors.float(), weights)


class _WeightedSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, errors: Tensor, weights: Tensor) -> Tensor:
        weighted = errors * weights
        ctx.save_for_backward(weighted)
        with torch.autocast(errors.device.type, enabled=False):
            return weighted.flatten() @ errors.flatten()

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * (2 * gradient), None  # type: ignore[attr-defined]


def shares(counted: Tensor) -> Tensor:
    """Weights that average over what is `counted`, and are all 0 if nothing is."""
    return counted / counted.sum().clamp_min(1)


@torch.no_grad()
def interpolate_spatial(patches: Tensor, seen: Tensor, shape: tuple[int, int]) -> Tensor:
    """Every one of (batch, patch, pixel, band) from the `seen` pixels alone, by two successive corrections.

    The constants were fitted to Hyperion, where the error is within 5% of kriging's at a fraction of its cost.
    """
    patch = round(patches.shape[2] ** 0.5)
    values, weights = (
        part.unflatten(2, (patch, patch)).unflatten(1, shape).transpose(2, 3).flatten(3, 4).flatten(1, 2).float()
        for part in (patches, seen)
    )
    with torch.autocast(patches.device.type, enabled=False):
        missed = values * weights
        guess = missed.sum((1, 2), keepdim=True) / weights.sum((1, 2), keepdim=True).clamp_min(1)
        for reach, gain, doubt in ((patch, 1.5, 0.07), (FINE_REACH, 0.9, 0.01)):
            torch.sub(values, guess, out=missed).mul_(weights)
            guess = _blur(missed, reach).mul_(gain / (_blur(weights, reach) + doubt)).add_(guess)
    return guess.unflatten(2, (-1, patch)).unflatten(1, (-1, patch)).transpose(2, 3).reshape(patches.shape)


def _blur(pixels: Tensor, reach: float) -> Tensor:
    """Of (batch, row, column, band), with weights that fall exponentially along each axis."""
    down, across = (_falling(side, reach, pixels.device) for side in pixels.shape[1:3])
    by_row = torch.bmm(down.expand(len(pixels), -1, -1), pixels.flatten(2)).view_as(pixels).flatten(0, 1)
    return torch.bmm(across.expand(len(by_row), -1, -1), by_row).view_as(pixels)


def _falling(side: int, reach: float, device: torch.device) -> Tensor:
    places = torch.arange(side, device=device) / reach
    weights = (places - places[:, None]).abs().clamp_max(20).neg().exp()  # denormal numbers would be slow
    return weights / weights[side // 2].sum()


def interpolate_spectral(wavelengths: Tensor, visible: Tensor) -> Tensor:
    """(batch, visible, band) weights that draw straight lines between the `visible` bands, and level ends."""
    ahead = wavelengths[visible][..., None] - wavelengths
    distances, nearest = torch.stack([ahead.where(ahead >= 0, torch.inf), -ahead.where(ahead <= 0, -torch.inf)], 1).min(
        2
    )
    shares = 1 / distances.clamp_min(1e-6)
    return torch.zeros_like(ahead).scatter_add_(1, nearest, shares / shares.sum(1, keepdim=True))


class ResidualDecoder(nn.Module):
    def __init__(self, encoder_width: int, width: int, patch: int, bands: int) -> None:
        super().__init__()
        rank = min(_SPECTRAL_RANK, bands)
        self.projection = nn.Linear(encoder_width, width)
        self.mask_token = layers.learned_tokens(width)
        # Told the guess, the decoder can subtract it, which leaves the encoder to describe the ground itself.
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
        """From the class token and the `visible` patches' tokens, (batch, patch, pixel, component).

        `spectra` turns these into what to add to the guess.
        """
        tokens = self.projection(tokens)
        gaps = (self.mask_token + tokens[:, :1]).expand(-1, guess.shape[1], -1)
        grid = (layers.put(gaps, visible, tokens[:, 1:]) + self.guess(guess)).unflatten(1, shape).permute(0, 3, 1, 2)
        for block in self.blocks:
            grid = grid + block(grid)
        return self.components(grid.permute(0, 2, 3, 1).flatten(1, 2)).unflatten(-1, (guess.shape[2], -1))
