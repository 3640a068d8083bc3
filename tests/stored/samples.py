"""The newest stored sample, as input for other tests."""

from pathlib import Path

import numpy as np
import shapely

import landgauge
from tests.rasters import read_band, write_shapes

STORED = sorted(Path(__file__).parent.glob("format-*"))[-1]


def add_plots_and_parcels(folder):
    grid, agb = landgauge.open_scene(STORED / "scene.tif").grid, 5 * read_band(STORED / "heights.tif") ** 1.3
    rows, cols = np.mgrid[8:128:16, 8:128:16].reshape(2, -1)
    means = [agb[row - 4 : row + 4, col - 4 : col + 4].mean() for row, col in zip(rows, cols, strict=True)]
    table = np.column_stack([*grid.coordinates(cols, rows), means, np.full(len(rows), 4)])
    np.savetxt(folder / "plots.csv", table, "%.2f", ",", header="x,y,agb,radius", comments="")
    write_shapes(folder / "parcels.gpkg", [shapely.box(*grid.bounds)], grid.crs.to_wkt())
