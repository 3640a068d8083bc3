"""First guesses at hidden values from the visible ones around them. Nothing here is learned."""

import torch
from torch import Tensor

FINE_REACH = 0.6
"""In pixels. The second pass carries what the first missed just past the edge of each visible patch."""


@torch.no_grad()
def across_ground(patches: Tensor, seen: Tensor, shape: tuple[int, int]) -> Tensor:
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


def across_spectrum(wavelengths: Tensor, visible: Tensor) -> Tensor:
    """(batch, visible, band) weights that draw straight lines between the `visible` bands, and level ends."""
    ahead = wavelengths[visible][..., None] - wavelengths
    distances, nearest = torch.stack([ahead.where(ahead >= 0, torch.inf), -ahead.where(ahead <= 0, -torch.inf)], 1).min(
        2
    )
    shares = 1 / distances.clamp_min(1e-6)
    return torch.zeros_like(ahead).scatter_add_(1, nearest, shares / shares.sum(1, keepdim=True))
