"""Thin height rasters to a table of random pixels: HEIGHT_FOLDER OUTPUT.csv [SHARE]."""

import sys
from pathlib import Path

import numpy as np
import rasterio

share, random, rows = float(sys.argv[3]) if sys.argv[3:] else 0.02, np.random.default_rng(0), []
for path in sorted(Path(sys.argv[1]).glob("*.tif")):
    with rasterio.open(path) as source:
        heights = source.read(1, masked=True)
        down, across = np.nonzero(~np.ma.getmaskarray(heights) & (random.random(heights.shape) < share))
        rows.append(np.column_stack([*source.xy(down, across), heights[down, across]]))
np.savetxt(sys.argv[2], np.concatenate(rows), "%.2f", ",", header="x,y,height_m", comments="")
