"""Test scores of trained models on the Herault pairs, and a picture of the first beside the truth.

python -m benchmarks.accuracy TEST_FOLDER MODEL...
"""

import sys
from pathlib import Path

import numpy as np
import rasterio
from matplotlib.figure import Figure

import landgauge
from benchmarks.measure import WORK

folder, models = Path(sys.argv[1]), sys.argv[2:]
pairs = {"image": folder / "image", "height": folder / "height"}
for model in models:
    for label, mask in {"all": {}, "trees": {"mask": folder / "landcover", "classes": "6,7"}}.items():
        result = landgauge.evaluate(model, **pairs, **mask)
        scores = ", ".join(f"{name} {value:.3f}" for name, value in result["metrics"]["height"].items())
        print(f"{Path(model).name}, {label} ({result['pixels']} pixels): {scores};", end=" ")
        print(f"training median's MAE {result['baseline']['height']['mae']:.3f}")
        for row in result["height_classes"] if not mask else ():
            print(f"  {row['from_m']}-{row['to_m']} m ({row['pixels']}): MAE {row['mae']:.2f}, bias {row['bias']:+.2f}")

images = sorted(pairs["image"].glob("*.tif"))
figure = Figure(figsize=(15, 4.6 * len(images)), layout="constrained")
for image, row in zip(images, figure.subplots(len(images), 3, squeeze=False), strict=True):
    landgauge.map(image, WORK / "accuracy.tif", model=models[0], variables="height", overwrite=True)
    row[0].imshow(np.moveaxis(landgauge.open_scene(image).read("red,green,blue"), 0, -1) / 255)
    for axes, path in zip(row[1:], (pairs["height"] / image.name, WORK / "accuracy.tif"), strict=True):
        with rasterio.open(path) as source:
            axes.imshow(source.read(1, masked=True), vmin=0, vmax=15)
figure.savefig(WORK / "accuracy.png", dpi=90)
