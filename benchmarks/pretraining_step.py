"""A pretraining step (forward, backward, AdamW) against a plain transcription of the same model, in float32.

python -m benchmarks.pretraining_step [BACKBONE ...]
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.plain_autoencoders import lessvit_loss, spectralvit_loss
from landgauge.models.encoders import build_encoder
from landgauge.models.spec import EncoderSpec

HYPERION_GROUPS = (
    (447.17, 925.41, 48),
    (952.82, 1114.19, 17),
    (1154.58, 1336.15, 19),
    (1487.53, 1790.19, 31),
    (1971.76, 2365.20, 40),
)
HYPERION_NM = tuple(torch.cat([torch.linspace(*group) for group in HYPERION_GROUPS]).tolist())
PLAIN = {"spectralvit": spectralvit_loss, "lessvit": lessvit_loss}
BATCH_AND_SIDE = {"nano": (8, 64), "tiny": (2, 128), "small": (1, 128), "base": (1, 128), "large": (1, 128)}
ROUNDS = 7
Loss = Callable[[Tensor, Tensor], Tensor]


def assert_equal(model: nn.Module, plain: Callable[..., Tensor], image: Tensor, valid: Tensor) -> None:
    """The same loss and the same gradient of every weight."""
    results = []
    for loss_of in (model, partial(plain, model)):
        torch.manual_seed(0)
        loss = loss_of(image, valid)
        results.append((loss, *torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-5)


def step_seconds(runs: list[tuple[nn.Module, Loss]], image: Tensor, valid: Tensor) -> list[float]:
    """Medians. The runs take turns, so that a busy machine slows them alike."""
    optimisers = [torch.optim.AdamW(model.parameters(), 1e-4, fused=True) for model, _ in runs]
    seconds: list[list[float]] = [[] for _ in runs]
    for seed in range(ROUNDS + 1):
        for (_, loss_of), optimiser, taken in zip(runs, optimisers, seconds, strict=True):
            torch.manual_seed(seed)
            started = time.perf_counter()
            loss_of(image, valid).backward()
            optimiser.step()
            optimiser.zero_grad()
            taken.append(time.perf_counter() - started)
    return [statistics.median(taken[1:]) for taken in seconds]


def main(names: list[str]) -> None:
    print(
        "| Backbone | Batch | Plain (ms) | Same model (ms) | Ratio | Default decoder (ms) |",
        "| --- " * 6 + "|",
        sep="\n",
    )
    for name in names:
        family, size = name.split("-")
        batch, side = BATCH_AND_SIDE[size]
        spec = EncoderSpec(name=name, bands=155, wavelengths_nm=HYPERION_NM, image_size=side, pixel_size_m=30)
        image, valid = torch.randn(batch, 155, side, side), torch.rand(batch, 1, side, side) > 0.05
        ours, default = (build_encoder(spec).autoencoder(paper=paper) for paper in (True, False))
        assert_equal(ours.train(family == "lessvit"), PLAIN[family], image, valid)
        twin = copy.deepcopy(ours.train())
        runs = [(twin, partial(PLAIN[family], twin)), (ours, ours), (default, default)]
        plain, same, light = (1000 * seconds for seconds in step_seconds(runs, image, valid))
        row = f"{plain:.0f} | {same:.0f} | {plain / same:.2f} | {light:.0f}"
        print(f"| {name} | {batch} x 155 x {side} x {side} | {row} |")


if __name__ == "__main__":
    main(sys.argv[1:] or ["spectralvit-nano", "lessvit-nano"])
