"""Muon (Jordan and others, 2024): momentum whose singular values are all brought near 1.

torch's own takes no convolution kernels, and works in bfloat16, which most processors only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_ITERATIONS, _POLYNOMIAL = 5, (3.4445, -4.775, 2.0315)
_ADAMS_STEP = 0.2  # its usual root mean square, so that both optimisers take one learning rate
_MIN_INPUTS = 5


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state = self.state[weight] = self.state[weight] or {"momentum": torch.zeros_like(weight)}
            ahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
            size = group["lr"] * _ADAMS_STEP * max(ahead.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                orthogonalised(ahead).reshape(weight.shape), alpha=size
            )


def hidden_weights(network: nn.Module) -> list[Tensor]:
    """Those that suit Muon: not the layers that read the image's few bands or give the outputs."""
    return [
        weight
        for name, weight in network.named_parameters()
        if weight.requires_grad and weight.ndim > 1 and weight.shape[1] >= _MIN_INPUTS and ".last." not in name
    ]


def orthogonalised(matrix: Tensor) -> Tensor:
    """By Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
