"""`landgauge pairs`."""

import json
from pathlib import Path
from typing import Any

from landgauge import parsing
from landgauge.api.inputs import MAX_YEARS, Dates, arguments, files_of, open_pairs, require_one_subject
from landgauge.errors import LandgaugeError
from landgauge.mapping.biomass import BiomassOptions
from landgauge.outputs import atomic_folder, claim_folder, command
from landgauge.raster.file import reading
from landgauge.reporting.tables import as_csv
from landgauge.sensors.composite import CLOUD_BUFFER_M
from landgauge.training.paired_dataset import FOLDERS, TARGETS, write_samples
from landgauge.training.recipes import PAPER
from landgauge.training.targets import nominal_scale

_CACHE_BYTES = 256 << 20
_SIZES = range(8, 4097)
_TABLE, _RECORD = "samples.csv", "dataset.json"


@command
def pairs(
    *,
    output: parsing.SomePath,
    image: parsing.SomePaths | None = None,
    height: parsing.SomePaths | None = None,
    open_canopy: parsing.SomePath | None = None,
    size: int = PAPER.crop,
    height_unit: str | None = None,
    height_date: parsing.SomeDate | None = None,
    height_field: str | None = None,
    radius: float | None = None,
    crs: str | None = None,
    max_years: float = MAX_YEARS,
    forest_type: str | None = None,
    agb_a: float | None = None,
    agb_b: float | None = None,
    carbon_fraction: float | None = None,
    dates: Dates | None = None,
    cloud_buffer: float = CLOUD_BUFFER_M,
    bands: parsing.SomeWords | None = None,
    wavelengths: parsing.SomePath | None = None,
    scale: parsing.SomeNumbers | None = None,
    offset: parsing.SomeNumbers | None = None,
    date: parsing.SomeDate | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a folder of four-band images, each beside its five indices, height, biomass and carbon."""
    given, folder = arguments(locals()), parsing.path(output)
    require_one_subject(pairs, given, with_task=())
    if size not in _SIZES:
        raise LandgaugeError(f"--size is {size}. Give {_SIZES[0]} to {_SIZES[-1]} pixels.")
    with reading(_CACHE_BYTES):
        biomass = BiomassOptions(forest_type, None, agb_a, agb_b, carbon_fraction).resolve()
        found, notes = open_pairs(given, ("train", "val", "test"))
        biomass.require_overlap(found[0].imagery.grid, found[0].imagery)
        inputs = [*files_of(found), *(biomass.types.paths if biomass.types else ())]
        _check_folder(folder, inputs, overwrite)
        claim_folder(folder, overwrite=overwrite, inputs=inputs)
        nominal = nominal_scale(found, PAPER)
        record = {"size": size, "unit": str(found[0].imagery.unit), "targets": TARGETS, "nominal_scale": nominal}
        record |= {"coefficients": biomass.record()}
        with atomic_folder(folder) as scratch:
            if not (rows := write_samples(found, scratch, size, biomass, nominal)):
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
