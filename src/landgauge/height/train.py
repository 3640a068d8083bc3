"""The command `train` for height models: it checks and opens the inputs, and then hands a `HeightJob` to the trainer.

torch is imported only once the inputs have passed, so that a mistake is refused at once.
"""

import time
from typing import cast

from landgauge import parsing
from landgauge.carbon.biomass import Biomass
from landgauge.claims import guarded
from landgauge.errors import LandgaugeError
from landgauge.height.pairs import files_of, open_pairs, require_pairs_fit
from landgauge.measurements.rasters import TargetRaster
from landgauge.models.spec import read_spec
from landgauge.options.per_command import TrainOptions
from landgauge.outputs import check_output
from landgauge.raster.file import reading
from landgauge.results import HeightTrainResult, VariableScores
from landgauge.training.recipes import RECIPES, check_run_options, chosen_recipe, names_an_encoder

_GDAL_CACHE_BYTES = 256 << 20
_MEMORY_REMEDY = "Lower --batch-size or --frames, or choose a smaller --backbone."
_SET_BY_A_BASE_MODEL = (
    "preset",
    "backbone",
    "pretrained",
    "weights",
    "encoder",
    "temporal",
    "frames",
    "baseline",
    "decoder",
    "decoder_depth",
    "variables",
)


@guarded
def train_height_model(options: TrainOptions) -> HeightTrainResult:
    """Learn canopy height from imagery and heights, or adapt or extend the model of --from. Repeat it to resume."""
    started = time.monotonic()
    _require_consistent(options)
    output = parsing.path(options.output)
    base_spec = read_spec(parsing.path(options.from_), "height") if options.from_ else None

    with reading(_GDAL_CACHE_BYTES):
        biomass = Biomass.from_options(options, base_spec.coefficients if base_spec else None)
        if biomass.types:
            raise LandgaugeError(f"`train` takes one forest type by name. Pass {options.forest_type} to `map` instead.")
        pairs, notes = open_pairs(options, ("train", "val"), options.target)
        other_inputs = (options.weights, options.wavelengths, options.from_, options.encoder)
        check_output(
            output,
            overwrite=options.overwrite,
            inputs=[parsing.path(path) for path in other_inputs if path],
            rasters=files_of(pairs),
            data_sets=parsing.paths(options.open_canopy or ()),
        )

        from landgauge.height.configure import BaseModelFile
        from landgauge.height.training_job import HeightJob
        from landgauge.training import distributed
        from landgauge.training.trainer import fit

        base = None
        if options.from_ and base_spec:
            require_pairs_fit(pairs, base_spec, options.from_)
            labels = pairs[0].heights
            target = labels if isinstance(labels, TargetRaster) else None
            base = BaseModelFile(parsing.path(options.from_), base_spec, target)
            if base_spec.added and not target:
                notes.append(f"Only the heads were adapted, so that {base_spec.added[0].name} stays as it was.")
        recipe = chosen_recipe(base.recipe() if base else RECIPES[options.preset], options)
        with distributed.launch(train_height_model, options, notes, _MEMORY_REMEDY) as device:
            job = HeightJob(pairs, biomass, recipe, base, options, device)
            trained, run_notes = fit(job, options, device, started)

    notes += job.notes + run_notes
    if trained.inputs.nominal_scale:
        notes.append("The images are 8-bit display values: SAVI and EVI were learned with a nominal scale of 1/255.")
    return {
        "output": str(output),
        "pairs": len(pairs),
        "training_pixels": trained.training["pixels"],
        "steps": trained.training["steps"],
        "best_step": trained.training["best_step"],
        "seconds": time.monotonic() - started,
        "validation": cast("dict[str, VariableScores]", trained.validation),
        "notes": notes,
    }


def _require_consistent(options: TrainOptions) -> None:
    """Refuse options that contradict each other, and weights that could not be loaded."""
    check_run_options(options)
    if options.target and not options.from_:
        raise LandgaugeError("--target adds a variable to a trained model. Pass that model as --from.")
    if options.from_:
        options.refuse(_SET_BY_A_BASE_MODEL, "--from")
    if names_an_encoder(options):
        options.refuse(["baseline"], "an encoder")
    elif options.temporal or options.frames is not None:
        raise LandgaugeError(
            "--temporal and --frames need an encoder as the backbone. Pass --encoder, or --backbone conv."
        )
    if options.weights:
        weights = parsing.path(options.weights)
        if weights.suffix != ".safetensors" or not weights.is_file():
            raise LandgaugeError(
                f"--weights is {options.weights}. Give an existing .safetensors file; pickles are not loaded."
            )
