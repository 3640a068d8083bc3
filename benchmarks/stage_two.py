"""A step of stage two against a plain one, which encodes its frames every time and works out every slot.

Both use the same encoder and weights, in float32. The frames are random numbers, already in memory.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.pretraining_step import HYPERION_NM
from landgauge.models.fusion import CausalTransformer, FrameDates
from landgauge.models.spec import InputSpec, PretrainedEncoderSpec
from landgauge.models.temporal_networks import Forecaster
from landgauge.temporal.datasets import CONTEXT_FRAMES
from landgauge.training.encoder_setup import parse_backbone
from landgauge.training.recipes import TEMPORAL_RECIPES

CASES = {"spectralvit-nano": ("default", 8, 32), "lessvit-nano": ("default", 8, 32), "conv": ("default", 8, 32)}
CASES["spectralvit-base"] = ("paper", 1, 64)


class Plain(nn.Module):
    def __init__(self, module: CausalTransformer) -> None:
        super().__init__()
        self.module = module

    def forward(self, tokens: Tensor, dates: FrameDates) -> Tensor:
        frames, target = self.module.dates(tokens, self.module.mask_token, dates)
        lines = torch.cat([frames, target.expand_as(frames[:, :1])], 1).transpose(1, 2).flatten(0, 1)
        for block in self.module.blocks:
            attention, normed = block.attention, block.norm(lines)
            parts = (layer(normed) for layer in (attention.query, attention.key, attention.value))
            heads = [part.unflatten(-1, (attention.heads, -1)).transpose(1, 2) for part in parts]
            attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
            lines = lines + attention.output(attended.transpose(1, 2).flatten(2))
            lines = lines + block.mlp(lines)
        return self.module.norm(lines)[:, -1].unflatten(0, (len(tokens), -1))


def compare(backbone: str) -> None:
    preset, batch, side = CASES[backbone]
    bands = [{"name": str(nm), "wavelength_nm": nm} for nm in HYPERION_NM]
    stated = {"sensor": "", "unit": "radiance", "bands": bands, "size": side, "resolution": 30, "clipped": False}
    sensing = InputSpec(**stated, mean=(0,) * 155, deviation=(1,) * 155)
    recipe = TEMPORAL_RECIPES[preset]
    spec = parse_backbone(backbone, sensing, recipe)
    network = Forecaster(
        PretrainedEncoderSpec(preset=preset, sensing=sensing, encoder=spec, temporal=recipe.temporal_module)
    )
    images, truth = torch.randn(batch * CONTEXT_FRAMES, 155, side, side), torch.randn(batch, 155, side, side)
    days = torch.arange(CONTEXT_FRAMES).expand(batch, -1) * 40 + 12_000
    dates, ours = FrameDates(days > 0, days, days[:, -1] + 40), network.train().temporal
    kept = list(network.encode(images))
    optimiser = torch.optim.AdamW([each for each in network.parameters() if each.requires_grad], 0.0, fused=True)

    def step(module: nn.Module, tokens: Callable[[], Tensor]) -> tuple[float, float]:
        started, network.temporal = time.perf_counter(), module
        loss = functional.mse_loss(network(tokens().unflatten(0, (batch, -1)), dates), truth)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return time.perf_counter() - started, loss.item()

    ways = (Plain(ours), lambda: network.encode(images)), (ours, lambda: torch.stack(kept))
    rounds = [[step(*way) for way in ways] for _ in range(4)]
    torch.testing.assert_close(rounds[0][0][1], rounds[0][1][1], rtol=1e-5, atol=0)
    plain, cached = (1000 * statistics.median(each[way][0] for each in rounds[1:]) for way in (0, 1))
    case = f"{backbone}, {preset}, {batch} x 7 x 155 x {side} x {side}"
    print(f"{case}: {plain:.0f} ms against {cached:.0f}, {plain / cached:.1f}x")


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        compare(name)
