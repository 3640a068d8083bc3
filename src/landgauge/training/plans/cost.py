"""What a height model costs to run: the time and memory of one image, as in the paper's table V."""

import statistics
import time
from itertools import accumulate, chain
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from landgauge.mapping.prediction import Predictor
from landgauge.models.hardware import autocast
from landgauge.raster.grid import round_up

_SIDE, _PASSES = 224, 5


def inference_cost(model: Path, device: str | None, precision: str | None) -> dict[str, float]:
    """A network of one window size takes an image of that size. Memory is the weights and the peak of other tensors."""
    predictor = Predictor.load(model, None, device, precision)
    windowed, tiling = predictor.network, predictor.description.tiling
    side = tiling.stride + 2 * tiling.margin if tiling.fixed else round_up(_SIDE, tiling.stride)
    image = torch.zeros(1, predictor.description.architecture.input_layers, side, side, device=windowed.device)

    @torch.inference_mode()
    def timed() -> float:
        started = time.perf_counter()
        with autocast(windowed.device, windowed.precision):
            for layer in windowed.network(image).values():
                layer.cpu()  # waits for a GPU
        return time.perf_counter() - started

    seconds = statistics.median(timed() for _ in range(_PASSES))
    if windowed.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(windowed.device)
        before = torch.cuda.memory_allocated(windowed.device)
        timed()
        peak = torch.cuda.max_memory_allocated(windowed.device) - before
    else:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as recorded:
            timed()
        events = sorted(recorded.events(), key=lambda event: event.time_range.start)
        peak = max(accumulate(event.self_cpu_memory_usage for event in events))
    held = sum(tensor.nbytes for tensor in chain(windowed.network.parameters(), windowed.network.buffers()))
    return {"inference_seconds": seconds, "memory_mb": (held + peak) / 1e6, "image_side": side}
