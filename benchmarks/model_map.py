"""`map --model`: speed beside the Open-Canopy way, and memory at two sizes.

python -m benchmarks.model_map MODEL TEXTURE_SCENE
"""

import sys
from pathlib import Path

from benchmarks.measure import LANDGAUGE, WORK, in_python, median_cost, show
from benchmarks.scenes import repeated

model, texture = sys.argv[1], Path(sys.argv[2])
output = WORK / "model-map.tif"
for side in (2000, 6500):
    scene = repeated(texture, side)
    ours = median_cost([*LANDGAUGE, "map", scene, "--model", model, "-o", output], output=output)
    show(f"landgauge map --model, {side} pixels square", ours)
    call = in_python(f"map({str(scene)!r}, {str(output)!r}, model={model!r})")
    show("  landgauge.map()", median_cost(call, output=output, repeats=1), ours)
    theirs = [sys.executable, "-m", "benchmarks.open_canopy_way", model, scene, output]
    show("  the Open-Canopy way", median_cost(theirs, output=output, repeats=1), ours)
output.unlink()
