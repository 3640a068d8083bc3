"""What the masked autoencoders hide, and the error on it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from landgauge.errors import LandgaugeError
from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Encoder

_SMALLEST_GROUP = 4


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
