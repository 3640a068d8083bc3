"""`landgauge train`."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from landgauge import parsing
from landgauge.api.inputs import MAX_YEARS, Dates, open_pairs
from landgauge.errors import LandgaugeError
from landgauge.mapping.biomass import BiomassOptions
from landgauge.outputs import check_output
from landgauge.raster.file import reading
from landgauge.sensors.composite import CLOUD_BUFFER_M
from landgauge.sensors.overrides import Overrides
from landgauge.training.recipes import RECIPES

_CACHE_BYTES = 256 << 20


def train(
    *,
    image: parsing.SomePaths,
    height: parsing.SomePaths,
    output: parsing.SomePath,
    preset: str = "default",
    backbone: str | None = None,
    pretrained: bool = True,
    weights: parsing.SomePath | None = None,
    freeze: bool | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    height_unit: str | None = None,
    height_date: parsing.SomeDate | None = None,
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
    device: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Learn canopy height from imagery and measured heights. Repeat the call to resume a run that was killed."""
    started = time.monotonic()
    target = parsing.path(output)
    if preset.lower() not in RECIPES:
        raise LandgaugeError(f"--preset is {preset!r}. Choose from {', '.join(RECIPES)}.")
    amounts = {"--minutes": minutes, "--steps": steps, "--learning-rate": learning_rate, "--batch-size": batch_size}
    for option, amount in amounts.items():
        if amount is not None and not 0 < amount < math.inf:
            raise LandgaugeError(f"{option} is {amount}. Give a number above 0.")
    if not 0 <= seed < 2**32:
        raise LandgaugeError(f"--seed is {seed}. Give a whole number from 0 to {2**32 - 1}.")
    if weights and not (Path(weights).suffix == ".safetensors" and Path(weights).is_file()):
        raise LandgaugeError(f"--weights is {weights}. Give an existing .safetensors file; pickles are not loaded.")
    recipe = RECIPES[preset.lower()]
    recipe = replace(
        recipe,
        backbone=backbone or recipe.backbone,
        freeze=recipe.freeze if freeze is None else freeze,
        batch_size=batch_size or recipe.batch_size,
        optimisation=replace(recipe.optimisation, learning_rate=learning_rate or recipe.optimisation.learning_rate),
    )

    with reading(_CACHE_BYTES):
        biomass = BiomassOptions(forest_type, None, agb_a, agb_b, carbon_fraction).resolve()
        if biomass.types:
            raise LandgaugeError(f"`train` takes one forest type by name. Pass {forest_type} to `map` instead.")
        pairs, notes = open_pairs(
            image,
            height,
            Overrides.parse(bands, wavelengths, scale, offset, date),
            height_unit=height_unit,
            height_date=height_date,
            max_years=max_years,
            dates=dates,
            cloud_buffer=cloud_buffer,
        )
        inputs = [path for pair in pairs for path in (*pair.imagery.paths, *pair.heights.file.paths)]
        check_output(target, overwrite=overwrite, inputs=[*inputs, *(Path(p) for p in (weights, wavelengths) if p)])

        from landgauge.training.calculator import Run, train_calculator

        run = Run(recipe, Path(weights) if weights else pretrained, minutes, steps, seed, device, started)
        description, resumed = train_calculator(pairs, biomass, run, target, overwrite=overwrite)

    if resumed:
        notes.append("The run was resumed from its checkpoint.")
    if description.inputs.nominal_scale:
        notes.append("The images are 8-bit display values: SAVI and EVI were learned with a nominal scale of 1/255.")
    return {
        "output": str(target),
        "pairs": len(pairs),
        "training_pixels": description.training["pixels"],
        "steps": description.training["steps"],
        "best_step": description.training["best_step"],
        "seconds": time.monotonic() - started,
        "validation": description.validation,
        "notes": notes,
    }
