"""MERGED: rewrite this docstring.

The paper's data set: square images, each beside its eight targets.

`landgauge pairs`.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from landgauge import parsing
from landgauge.carbon.biomass import Biomass, StatedCoefficients
from landgauge.errors import LandgaugeError
from landgauge.height.open_pairs import files_of, open_pairs
from landgauge.height.pairs import Pair
from landgauge.height.samples import TrainingWindow, nominal_scale, true_values
from landgauge.models.spec import BANDS
from landgauge.options.per_command import ExportPairsOptions
from landgauge.outputs import atomic_folder, claim_folder, guarded
from landgauge.physics.variables import INDICES, STRUCTURE
from landgauge.raster.file import reading
from landgauge.raster.geotiff import geotiff_bytes
from landgauge.raster.grid import Grid, Window, crs_name
from landgauge.raster.parallel import run_blocks
from landgauge.tables import as_csv
from landgauge.training.recipes import PAPER

TARGETS = {variable.name: variable.unit for variable in (*INDICES, *STRUCTURE)}
FOLDERS = {"image": "images", "targets": "targets"}
_CACHE_BYTES = 256 << 20
_SIZES = range(8, 4097)
_TABLE, _RECORD = "samples.csv", "dataset.json"


def write_samples(
    pairs: Sequence[Pair], folder: Path, size: int, biomass: Biomass, nominal_scale: float | None
) -> list[dict[str, Any]]:
    """A row for each sample. Those at an edge are filled out with NaN, so that no ground is in two."""
    cells = [
        TrainingWindow(pair, pair.imagery.grid, window)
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


@guarded
def export_pairs(options: ExportPairsOptions) -> dict[str, Any]:
    """Write a folder of four-band images, each beside its five indices, height, biomass and carbon."""
    given, folder = vars(options), parsing.path(options.output)
    if options.size not in _SIZES:
        raise LandgaugeError(f"--size is {options.size}. Give {_SIZES[0]} to {_SIZES[-1]} pixels.")
    with reading(_CACHE_BYTES):
        biomass = StatedCoefficients(
            options.forest_type, None, options.agb_a, options.agb_b, options.carbon_fraction
        ).resolve()
        found, notes = open_pairs(given, ("train", "val", "test"))
        biomass.require_overlap(found[0].imagery.grid, found[0].imagery)
        inputs = [*files_of(found), *(biomass.types.paths if biomass.types else ())]
        _check_folder(folder, inputs, options.overwrite)
        claim_folder(folder, overwrite=options.overwrite, inputs=inputs)
        nominal = nominal_scale(found, PAPER)
        record = {
            "size": options.size,
            "unit": str(found[0].imagery.unit),
            "targets": TARGETS,
            "nominal_scale": nominal,
        }
        record |= {"coefficients": biomass.record()}
        with atomic_folder(folder) as scratch:
            if not (rows := write_samples(found, scratch, options.size, biomass, nominal)):
                raise LandgaugeError(
                    f"No pixel is valid in both {found[0].imagery} and {found[0].heights}. "
                    "Give heights under clear imagery."
                )
            (scratch / _TABLE).write_bytes(as_csv(rows))
            (scratch / _RECORD).write_text(json.dumps(record, indent=1))
        if biomass.types:
            notes += biomass.types.notes
    if nominal:
        notes.append("The images are 8-bit display values: SAVI and EVI have a nominal scale of 1/255.")
    return {"output": str(folder), "samples": len(rows), **record, "notes": notes}


def _check_folder(folder: Path, inputs: list[Path], overwrite: bool) -> None:
    """Only an earlier data set is ever replaced."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if any(path.resolve().is_relative_to(folder.resolve()) for path in inputs):
        raise LandgaugeError(f"{folder} holds one of the inputs. Give -o another folder.")
    if not folder.is_dir() or {path.name for path in folder.iterdir()} != {*FOLDERS.values(), _TABLE, _RECORD}:
        raise LandgaugeError(f"{folder} holds something other than a data set from `pairs`. Give -o a new folder.")
    if not overwrite:
        raise LandgaugeError(f"{folder} already exists. Pass --overwrite to replace it, or choose another name.")
