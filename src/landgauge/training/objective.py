"""The loss. With the median as the only quantile, it is the paper's weighted L1."""

from collections.abc import Mapping, Sequence

import torch

from landgauge.models.description import Output
from landgauge.training import team


def balanced_weights(initial_losses: Mapping[str, float]) -> dict[str, float]:
    """Weights that sum to 1, under which every task starts with the same share of the loss."""
    inverses = {name: 1 / loss if loss else 0.0 for name, loss in initial_losses.items()}  # 0: it had no labels
    return {name: inverse / (sum(inverses.values()) or 1) for name, inverse in inverses.items()}


def quantile_loss(
    predictions: Mapping[str, torch.Tensor],
    targets: Mapping[str, torch.Tensor],
    outputs: Sequence[Output],
    weights: Mapping[str, float],
) -> torch.Tensor:
    """Twice the pinball loss over labelled pixels, in standard deviations so that no task's unit outweighs another."""
    losses = []
    for output in outputs:
        predicted, target = predictions[output.name], targets[output.name][:, None]
        labelled = ~target.isnan()
        errors = (target.nan_to_num() - predicted) * labelled
        levels = predicted.new_tensor(output.quantiles).view(-1, 1, 1)
        summed = torch.maximum(levels * errors, (levels - 1) * errors).sum()
        pinball = team.total(summed) / (team.total(labelled.sum()).clamp(min=1) * len(levels))
        losses.append(weights[output.name] * 2 * pinball / output.deviation)
    return torch.stack(losses).sum()
