"""`landgauge train`."""

import time
from pathlib import Path
from typing import Any

from landgauge import parsing
from landgauge.api.inputs import (
    MAX_YEARS,
    Dates,
    arguments,
    files_of,
    open_pairs,
    refuse_options,
    require_one_subject,
    require_pairs_fit,
)
from landgauge.errors import LandgaugeError
from landgauge.mapping.biomass import BiomassOptions
from landgauge.models.description import read_description
from landgauge.outputs import check_output, command
from landgauge.raster.file import reading
from landgauge.sensors.composite import CLOUD_BUFFER_M
from landgauge.training.choices import chosen_recipe
from landgauge.training.options import Options
from landgauge.training.recipes import RECIPES
from landgauge.training.target_raster import SomeTargets, TargetRaster

_CACHE_BYTES = 256 << 20
_OF_AN_ENCODER = ("encoder", "temporal", "frames")
_SET_BY_A_MODEL = (
    *_OF_AN_ENCODER,
    "preset",
    "backbone",
    "pretrained",
    "weights",
    "baseline",
    "decoder",
    "decoder_depth",
    "variables",
)


@command
def train(
    *,
    output: parsing.SomePath,
    image: parsing.SomePaths | None = None,
    height: parsing.SomePaths | None = None,
    open_canopy: parsing.SomePath | None = None,
    from_: parsing.SomePath | None = None,
    target: SomeTargets | None = None,
    task: parsing.SomePath | None = None,
    archive: parsing.SomePath | None = None,
    encoder: parsing.SomePath | None = None,
    temporal: str | None = None,
    frames: int | None = None,
    preset: str = "default",
    backbone: str | None = None,
    baseline: str | None = None,
    decoder: str | None = None,
    decoder_depth: int | None = None,
    variables: parsing.SomeWords | None = None,
    loss_weights: str | None = None,
    pretrained: bool = True,
    weights: parsing.SomePath | None = None,
    freeze: bool | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    seed: int = 0,
    learning_rate: float | None = None,
    batch_size: int | None = None,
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
    device: str | None = None,
    devices: int = 1,
    nodes: int = 1,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Learn canopy height from imagery and heights, or learn a task. Repeat the call to resume a killed run.

    `from_` is a model to adapt to these heights, or to add the variable of `target` to.
    """
    given = arguments(locals())
    options = Options.parse(given)
    require_one_subject(train, given, with_task=("archive",))
    if task:
        return _train_on_task(given, options)
    if target and not from_:
        raise LandgaugeError("--target adds a variable to a trained model. Pass that model as --from.")
    if from_:
        refuse_options(train, given, _SET_BY_A_MODEL, "--from")
    if options.names_an_encoder:
        refuse_options(train, given, ("baseline",), "an encoder")
    elif temporal or frames is not None:
        raise LandgaugeError(
            "--temporal and --frames need an encoder as the backbone. Pass --encoder, or --backbone conv."
        )
    earlier = read_description(parsing.path(from_)) if from_ else None
    if weights and not (parsing.path(weights).suffix == ".safetensors" and parsing.path(weights).is_file()):
        raise LandgaugeError(f"--weights is {weights}. Give an existing .safetensors file; pickles are not loaded.")

    with reading(_CACHE_BYTES):
        biomass = BiomassOptions(forest_type, None, agb_a, agb_b, carbon_fraction).resolve(
            earlier.coefficients if earlier else None
        )
        if biomass.types:
            raise LandgaugeError(f"`train` takes one forest type by name. Pass {forest_type} to `map` instead.")
        pairs, notes = open_pairs(given, ("train", "val"))
        named = [parsing.path(path) for path in (weights, wavelengths, from_, encoder) if path]
        check_output(
            options.output,
            overwrite=overwrite,
            inputs=named,
            rasters=files_of(pairs),
            data_sets=parsing.paths(open_canopy or ()),
        )

        from landgauge.training import team
        from landgauge.training.calculator import train_calculator
        from landgauge.training.origin import Origin

        origin = None
        if from_ and earlier:
            require_pairs_fit(pairs, earlier, from_)
            labels = pairs[0].heights
            origin = Origin(parsing.path(from_), earlier, labels if isinstance(labels, TargetRaster) else None)
            if earlier.added and not target:
                notes.append(f"Only the heads were adapted, so that {earlier.added[0].name} stays as it was.")
        recipe = chosen_recipe(origin.recipe() if origin else RECIPES[options.preset], options)
        with team.joined("train", given, notes) as where:
            description, of_run = train_calculator(pairs, biomass, recipe, options, where, origin)

    notes += of_run
    if description.inputs.nominal_scale:
        notes.append("The images are 8-bit display values: SAVI and EVI were learned with a nominal scale of 1/255.")
    return {
        "output": str(options.output),
        "pairs": len(pairs),
        "training_pixels": description.training["pixels"],
        "steps": description.training["steps"],
        "best_step": description.training["best_step"],
        "seconds": time.monotonic() - options.started,
        "validation": description.validation,
        "notes": notes,
    }


def _train_on_task(given: dict[str, Any], options: Options) -> dict[str, Any]:
    from landgauge.tasks.task import Task

    task = Task(given["task"], given["archive"])
    inputs = [Path(path) for path in (options.encoder, options.weights) if path]
    check_output(options.output, overwrite=options.overwrite, inputs=inputs, data_sets=[task.folder, task.archive.root])

    from landgauge.training import team
    from landgauge.training.finetuning import fine_tune

    notes: list[str] = []
    with team.joined("train", given, notes) as where:
        description, of_run = fine_tune(task, options, where)
    notes += of_run
    return {
        "output": str(options.output),
        "backbone": description.encoder.name,
        "temporal": description.temporal and description.temporal.name,
        **{key: description.training[key] for key in ("start", "samples", "steps", "best_step", "loading_share")},
        "seconds": time.monotonic() - options.started,
        "validation": {task.description.name: description.validation},
        "notes": notes + ["The run was resumed from its checkpoint."] * description.training["resumed"],
    }
