"""The Muon optimiser (Jordan and others, 2024): momentum whose singular values are all brought near 1.

torch's own takes no convolution kernels. Both it and timm's work in bfloat16, which most processors only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_ITERATIONS = 5
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
_ADAM_STEP_RMS = 0.2  # matched, so that both optimisers take one learning rate
_MIN_INPUTS = 5


class Muon(torch.optim.Optimizer):
    """An optimiser for the weights that `hidden_weights` selects."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Move each weight along its orthogonalised Nesterov momentum."""
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            direction = weight.grad.lerp(state["momentum"], _MOMENTUM).flatten(1)
            step_size = group["lr"] * _ADAM_STEP_RMS * max(direction.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(_orthogonalised(direction).reshape(weight.shape), alpha=step_size)


def hidden_weights(network: nn.Module) -> list[Tensor]:
    """Return the weights that suit Muon: not those of layers that read the image's few bands or give the outputs."""
    return [
        weight
        for name, weight in network.named_parameters()
        if weight.requires_grad and weight.ndim > 1 and weight.shape[1] >= _MIN_INPUTS and ".last." not in name
    ]


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Bring a matrix's singular values near 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    linear, cubic, quintic = _POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
