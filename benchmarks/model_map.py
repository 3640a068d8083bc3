"""`map --model`: memory at two sizes, and speed beside a U-Net run our way and the Open-Canopy way.

python -m benchmarks.model_map MODEL UNET TEXTURE_SCENE

UNET is from `train --baseline unet`. How long it trained does not change its speed.
"""

import sys
from pathlib import Path

from benchmarks.measure import LANDGAUGE, WORK, in_python, median_cost, show
from benchmarks.scenes import repeated

model, unet, texture = sys.argv[1], sys.argv[2], Path(sys.argv[3])
output = WORK / "model-map.tif"
for side in (2000, 6500):
    scene = repeated(texture, side)
    ours = median_cost([*LANDGAUGE, "map", scene, "--model", model, "-o", output], output=output)
    show(f"landgauge map --model, {side} pixels square", ours)
    call = in_python(f"map({str(scene)!r}, {str(output)!r}, model={model!r})")
    show("  landgauge.map()", median_cost(call, output=output, repeats=1), ours)
for label, command in {
    "  the U-Net in our windows": [*LANDGAUGE, "map", scene, "--model", unet, "-o", output],
    "  the U-Net the Open-Canopy way": [sys.executable, "-m", "benchmarks.open_canopy_way", unet, scene, output],
}.items():
    show(label, median_cost(command, output=output, repeats=1), ours)
output.unlink()
