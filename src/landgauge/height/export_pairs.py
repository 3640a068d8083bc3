"""The `pairs` command: the paper's data set of square images, each beside its eight targets."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from landgauge import parsing
from landgauge.carbon.biomass import Biomass
from landgauge.claims import guarded
from landgauge.errors import LandgaugeError
from landgauge.height.pairs import Pair, files_of, open_pairs
from landgauge.height.samples import TrainingWindow, nominal_scale, true_values
from landgauge.host import name_objects
from landgauge.models.spec import BANDS
from landgauge.options.per_command import ExportPairsOptions
from landgauge.outputs import atomic_folder, check_folder, claim_folder
from landgauge.physics.variables import INDICES, STRUCTURE
from landgauge.raster.file import reading
from landgauge.raster.geotiff import geotiff_bytes
from landgauge.raster.grid import Grid, PixelWindow, crs_name
from landgauge.raster.parallel import run_blocks
from landgauge.results import PairsResult
from landgauge.tables import as_csv
from landgauge.training.recipes import PAPER

_TARGET_UNITS = {variable.name: variable.unit for variable in (*INDICES, *STRUCTURE)}
_IMAGES = "images"
_TARGETS = "targets"
_TABLE = "samples.csv"
_RECORD = "dataset.json"
_CACHE_BYTES = 256 << 20


@guarded
def export_pairs(options: ExportPairsOptions) -> PairsResult:
    """Write a folder of four-band images, each beside its five indices, height, biomass and carbon."""
    folder = parsing.path(options.output)
    with reading(_CACHE_BYTES):
        biomass = Biomass.from_options(options)
        pairs, notes = open_pairs(options, ("train", "val", "test"))
        imagery = pairs[0].imagery
        biomass.require_overlap(imagery.grid, imagery)
        inputs = list(files_of(pairs))
        if biomass.types:
            inputs += biomass.types.paths
        check_folder(
            folder, overwrite=options.overwrite, inputs=inputs, what="a data set from `pairs`", is_ours=_is_data_set
        )
        claim_folder(folder, overwrite=options.overwrite, inputs=inputs)

        scale = nominal_scale(pairs, PAPER)
        result: PairsResult = {
            "output": str(folder),
            "samples": 0,
            "size": options.size,
            "unit": str(imagery.unit),
            "targets": dict(_TARGET_UNITS),
            "nominal_scale": scale,
            "coefficients": biomass.record(),
            "notes": notes,
        }
        with atomic_folder(folder) as scratch:
            rows = _write_samples(pairs, scratch, options.size, biomass, scale)
            if not rows:
                raise LandgaugeError(
                    f"No pixel is valid in both {imagery} and {pairs[0].heights}. Give heights under clear imagery."
                )
            record = {key: value for key, value in result.items() if key not in ("output", "samples", "notes")}
            (scratch / _TABLE).write_bytes(as_csv(rows))
            (scratch / _RECORD).write_text(name_objects(json.dumps(record, indent=1)))
        if biomass.types:
            notes += biomass.types.notes
    if scale:
        notes.append("The images are 8-bit display values: SAVI and EVI have a nominal scale of 1/255.")
    result["samples"] = len(rows)
    return result


def _is_data_set(folder: Path) -> bool:
    return {path.name for path in folder.iterdir()} == {_IMAGES, _TARGETS, _TABLE, _RECORD}


def _write_samples(
    pairs: Sequence[Pair], folder: Path, size: int, biomass: Biomass, scale: float | None
) -> list[dict[str, Any]]:
    """Write the samples, and return a row for each. Those at an edge are filled out with NaN, so that none overlap."""
    cells = []
    for pair in pairs:
        grid = pair.imagery.grid
        labelled = grid.overlap(pair.extent) or grid.window
        cells += [TrainingWindow(pair, grid, window) for window in labelled.split(size, size)]
    (folder / _IMAGES).mkdir()
    (folder / _TARGETS).mkdir()

    def write(position: int) -> dict[str, Any] | None:
        cell = cells[position]
        image, measured = cell.read(cell.window, biomass)
        labelled_pixels = np.count_nonzero(~np.isnan(measured[0]))
        if not labelled_pixels:
            return None
        true = true_values(list(_TARGET_UNITS), image, dict(zip(cell.pair.measured, measured, strict=True)), scale)
        square = cell.grid[PixelWindow(cell.window.row, cell.window.col, size, size)]
        image_file = f"{_IMAGES}/{position:07}.tif"
        targets_file = f"{_TARGETS}/{position:07}.tif"
        _write_geotiff(folder / image_file, image, square, dict.fromkeys(BANDS, str(cell.pair.imagery.unit)))
        _write_geotiff(folder / targets_file, np.stack(list(true.values())), square, _TARGET_UNITS)
        row: dict[str, Any] = {
            "image": image_file,
            "targets": targets_file,
            "split": cell.pair.tile.split if cell.pair.tile else None,
            "labelled_share": float(labelled_pixels / size**2),
            "crs": crs_name(square.crs),
        }
        for side, edge in zip(("west", "south", "east", "north"), square.bounds, strict=True):
            row[side] = f"{edge:.12g}"
        return row

    rows = [row for row in run_blocks(write, range(len(cells)), label="Writing") if row]
    for pair in pairs:
        pair.heights.verify()
    return rows


def _write_geotiff(path: Path, layers: np.ndarray, grid: Grid, units: Mapping[str, str]) -> None:
    padding = [(0, 0), (0, grid.height - layers.shape[1]), (0, grid.width - layers.shape[2])]
    padded = np.pad(layers, padding, constant_values=np.nan).astype(np.float32, copy=False)
    options = {"nodata": np.nan, "compress": "zstd", "zstd_level": 1, "predictor": 3}
    path.write_bytes(geotiff_bytes(padded, grid, options, {}, descriptions=tuple(units), units=tuple(units.values())))
