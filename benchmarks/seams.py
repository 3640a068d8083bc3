"""Seams and precision of a model on one real pair.

python -m benchmarks.seams MODEL IMAGE HEIGHTS

Windows here are 256 pixels, far smaller than `map`'s, so that a small scene has many edges.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

import landgauge
from landgauge.height.predict import PredictedHeights, Predictor
from landgauge.measurements.rasters import HeightRaster
from landgauge.raster.grid import PixelWindow

WINDOW, EDGE = 256, 4
scene = landgauge.open_scene(sys.argv[2])
whole = scene.grid.window


def heights(side: int, shift: int = 0, precision: str = "float32") -> np.ndarray:
    source = PredictedHeights(Predictor.load(Path(sys.argv[1]), precision=precision), scene)
    result = np.empty(whole.shape, np.float32)
    for block in PixelWindow(-shift, -shift, whole.height + shift, whole.width + shift).split(side, side):
        if inside := block.intersection(whole):
            inside.view(result, whole)[:] = source.layers(inside, partial(scene.read_window, source.bands))["height"]
    return result


true = HeightRaster(Path(sys.argv[3])).read_onto(scene.grid, Predictor.load(Path(sys.argv[1])).biomass)["height"]
tiled, moved = heights(WINDOW), heights(WINDOW, shift=100)
rows, cols = np.indices(whole.shape)
edges = np.zeros(whole.shape, bool)
for along, length in zip((rows, cols), whole.shape, strict=True):
    edges |= ((along + EDGE) % WINDOW < 2 * EDGE) & (along >= EDGE) & (along < length - EDGE)
mae, change = np.nanmean(abs(tiled - true)), np.nanmean(abs(tiled - moved))
print(f"MAE {mae:.4f} m")
print(f"Pixels within {EDGE} of a window's edge: MAE {np.nanmean(abs(tiled - true)[edges]):.4f} m")
print(f"The same pixels with the windows moved off them: MAE {np.nanmean(abs(moved - true)[edges]):.4f} m")
print(f"Moving the windows changes the map by {change:.5f} m, {change / mae:.2%} of the MAE")
print(f"  and those pixels by {np.nanmean(abs(tiled - moved)[edges]) / mae:.2%}")
print(f"bfloat16 differs from float32 by {np.nanmean(abs(heights(WINDOW, precision='bfloat16') - tiled)):.4f} m")
