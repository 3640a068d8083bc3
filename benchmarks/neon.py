"""Train on 65 of the NEON plots and test on the 19 eastern ones: PLOTS_FOLDER SEED..."""

import sys
from pathlib import Path

import landgauge
from benchmarks.measure import WORK

EASTERN = [f"MLBS_{plot}" for plot in (2, 3, 10, 11, 14, 16, 22, 25, 26, 29)]
EASTERN += [f"OSBS_{plot}" for plot in (9, 11, 16, 26, 27, 28, 31, 32, 36)]
folder, model = Path(sys.argv[1]), WORK / "neon.safetensors"


def plots(*, test: bool) -> dict[str, list[Path]]:
    return {
        kind: [path for path in sorted(folder.glob(f"{kind}/*.tif")) if (path.stem in EASTERN) == test]
        for kind in ("image", "height")
    }


for seed in map(int, sys.argv[2:]):
    run = landgauge.train(**plots(test=False), scale=0.0001, output=model, seed=seed, overwrite=True)
    scores = landgauge.evaluate(model, **plots(test=True), scale=0.0001)
    found, baseline = (scores[key]["height"]["mae"] for key in ("metrics", "baseline"))
    print(
        f"Seed {seed}, {run['steps']} steps: MAE {found:.2f} m on {scores['pixels']} pixels; median's {baseline:.2f} m",
        flush=True,
    )
