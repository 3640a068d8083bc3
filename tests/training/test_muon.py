import pytest
import torch

from landgauge.training.muon import Muon


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_steps_are_those_of_torchs_own(shape):
    torch.manual_seed(0)
    start, gradients = torch.randn(shape), torch.randn(3, *shape)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    optimisers = [Muon([ours], 0.1, 0.2), torch.optim.Muon([theirs], 0.1, 0.2, adjust_lr_fn="match_rms_adamw")]
    for gradient in gradients:
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (ours - theirs).norm() < 0.05 * (theirs - start).norm()  # torch's works in bfloat16
