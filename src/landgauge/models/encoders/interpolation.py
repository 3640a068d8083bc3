"""A first guess at hidden pixels from the visible ones around them."""

import torch
from torch import Tensor


@torch.no_grad()
def interpolate(image: Tensor, seen: Tensor, patch: int) -> Tensor:
    """A mean of the `seen` pixels around each pixel, weighted by a sum of Gaussians that falls like a power."""
    seen = seen.float()
    stacked = torch.cat([image * seen, seen], 1)
    total = stacked.mean((2, 3), keepdim=True) * 1e-4
    for spread, share in ((0.25, 1.0), (0.7, 0.15), (2.0, 0.01)):
        down, across = (_blur(side, spread * patch, image.device) for side in image.shape[2:])
        total = total + share * (down @ stacked @ across)
    return total[:, :-1] / total[:, -1:].clamp_min(1e-12)


def _blur(side: int, spread: float, device: torch.device) -> Tensor:
    places = torch.arange(side, device=device) / spread
    weights = (-0.5 * (places - places[:, None]) ** 2).exp() / spread
    return weights * (weights > 1e-6)
