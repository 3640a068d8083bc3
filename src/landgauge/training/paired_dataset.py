"""The paper's data set: square images, each beside its eight targets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from landgauge.mapping.biomass import Biomass
from landgauge.models.description import BANDS
from landgauge.physics.variables import INDICES, STRUCTURE
from landgauge.raster.encoding import geotiff_bytes
from landgauge.raster.grid import Grid, Window, crs_name
from landgauge.raster.loop import run_blocks
from landgauge.training.ground import Cell
from landgauge.training.pairs import Pair
from landgauge.training.targets import true_values

TARGETS = {variable.name: variable.unit for variable in (*INDICES, *STRUCTURE)}
FOLDERS = {"image": "images", "targets": "targets"}


def write_samples(
    pairs: Sequence[Pair], folder: Path, size: int, biomass: Biomass, nominal_scale: float | None
) -> list[dict[str, Any]]:
    """A row for each sample. Those at an edge are filled out with NaN, so that no ground is in two."""
    cells = [
        Cell(pair, pair.imagery.grid, window)
        for pair in pairs
        for window in (pair.imagery.grid.overlap(pair.extent) or pair.imagery.grid.window).split(size, size)
    ]
    for name in FOLDERS.values():
        (folder / name).mkdir()

    def write(position: int) -> dict[str, Any] | None:
        cell = cells[position]
        pair, whole = cell.pair, Window(cell.window.row, cell.window.col, size, size)
        image, measured = cell.read(cell.window, biomass)
        if not (labelled := np.count_nonzero(~np.isnan(measured[0]))):
            return None
        true = true_values(list(TARGETS), image, dict(zip(pair.measured, measured, strict=True)), nominal_scale)
        grid, files = cell.grid[whole], {role: f"{name}/{position:07}.tif" for role, name in FOLDERS.items()}
        _write(folder / files["image"], image, grid, dict.fromkeys(BANDS, str(pair.imagery.unit)))
        _write(folder / files["targets"], np.stack(list(true.values())), grid, TARGETS)
        place = dict(zip(("west", "south", "east", "north"), (f"{edge:.12g}" for edge in grid.bounds), strict=True))
        split = pair.tile.split if pair.tile else None
        return files | {"split": split, "labelled_share": float(labelled / size**2), "crs": crs_name(grid.crs)} | place

    rows = [row for row in run_blocks(write, range(len(cells)), label="Writing") if row]
    for pair in pairs:
        pair.heights.verify()
    return sorted(rows, key=lambda row: row["image"])


def _write(path: Path, layers: np.ndarray, grid: Grid, units: Mapping[str, str]) -> None:
    missing = [(0, full - length) for full, length in zip(grid.shape, layers.shape[1:], strict=True)]
    padded = np.pad(layers, [(0, 0), *missing], constant_values=np.nan).astype(np.float32, copy=False)
    options = {"nodata": np.nan, "compress": "zstd", "zstd_level": 1, "predictor": 3}
    path.write_bytes(geotiff_bytes(padded, grid, options, {}, descriptions=tuple(units), units=tuple(units.values())))
