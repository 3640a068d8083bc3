"""Cut the Herault training sites into a part to train on and a strip beyond a 100 m gap.

    python -m benchmarks.strips TRAIN_FOLDER OUTPUT_FOLDER

The strips show how errors grow away from the training ground, without touching the test split.
"""

import sys
from pathlib import Path

import rasterio
from rasterio.windows import Window

STRIPS = {
    "airport": {"strip": Window(0, 0, 150, 512), "train": Window(250, 0, 774, 512)},
    "town": {"strip": Window(0, 774, 512, 250), "train": Window(0, 0, 512, 674)},
    "vineyard": {"strip": Window(774, 0, 250, 512), "train": Window(0, 0, 674, 512)},
    "woodland": {"strip": Window(0, 0, 170, 512), "train": Window(270, 0, 856, 512)},
}

for path in [*Path(sys.argv[1]).glob("image/*.tif"), *Path(sys.argv[1]).glob("height/*.tif")]:
    for part, window in STRIPS[path.stem.split("_")[0]].items():
        target = Path(sys.argv[2], part, path.parent.name, path.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        with rasterio.open(path) as source:
            place = {"height": window.height, "width": window.width, "transform": source.window_transform(window)}
            with rasterio.open(target, "w", **source.profile | place, photometric="minisblack") as cut:
                cut.write(source.read(window=window))
                cut.descriptions = source.descriptions
