"""`landgauge evaluate`."""

from typing import Any

import numpy as np

from landgauge import parsing
from landgauge.api.inputs import MAX_YEARS, Dates, arguments, open_pairs, require_one_subject, require_pairs_fit
from landgauge.errors import LandgaugeError
from landgauge.inputs import find_rasters
from landgauge.mapping.classes import parse_classes
from landgauge.models.description import read_description
from landgauge.models.series_description import read_ground
from landgauge.outputs import command
from landgauge.raster.file import reading
from landgauge.raster.single_band import ClassRaster, notes_of_tiles
from landgauge.sensors.composite import CLOUD_BUFFER_M
from landgauge.training.metrics import HEIGHT_CLASSES_M
from landgauge.training.target_raster import SomeTargets, TargetRaster

_CACHE_BYTES = 128 << 20
_OF_A_CLASS = ("mae", "nmae", "rmse", "bias")


@command
def evaluate(
    model: parsing.SomePath,
    *,
    image: parsing.SomePaths | None = None,
    height: parsing.SomePaths | None = None,
    open_canopy: parsing.SomePath | None = None,
    target: SomeTargets | None = None,
    task: parsing.SomePath | None = None,
    archive: parsing.SomePath | None = None,
    split: parsing.SomeWords | None = None,
    frames: int | None = None,
    mask: parsing.SomePaths | None = None,
    classes: parsing.SomeNumbers | None = None,
    include_training: bool = False,
    height_unit: str | None = None,
    height_date: parsing.SomeDate | None = None,
    height_field: str | None = None,
    radius: float | None = None,
    crs: str | None = None,
    max_years: float = MAX_YEARS,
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
    precision: str | None = None,
) -> dict[str, Any]:
    """Score a model against measured heights, beside always predicting the training median; or on a task."""
    given = arguments(locals())
    require_one_subject(evaluate, given, with_task=("archive", "split", "frames", "devices", "nodes"))
    if task:
        return _evaluate_on_task(given)
    path = parsing.path(model)
    description = read_description(path)
    codes = parse_classes(given["classes"], has_mask=bool(mask))

    with reading(_CACHE_BYTES):
        pairs, notes = open_pairs(given, ("test",))
        require_pairs_fit(pairs, description, path)
        if target and (name := pairs[0].measured[0]) not in description.learned:
            raise LandgaugeError(f"{path} has not learned {name}. Add it with `train --from --target`.")
        for raster in (pair.heights for pair in pairs if isinstance(pair.heights, TargetRaster)):
            if raster.unit and (learned_in := description.unit_of(raster.name)) not in ("", raster.unit):
                raise LandgaugeError(f"{raster} is in {raster.unit}, and {path} learned {learned_in}. Convert it.")
        masks = [ClassRaster(file, "a --mask", codes) for file in find_rasters(given["mask"] or ())]

        from landgauge.mapping.prediction import Predictor
        from landgauge.models.hardware import choose_device
        from landgauge.training.evaluation import Mask, evaluate_pairs
        from landgauge.training.seen import Seen

        predictor = Predictor.load(path, None, str(choose_device(device, notes)), precision)
        earlier = list(read_ground(path).values())
        found = evaluate_pairs(
            predictor,
            pairs,
            Mask(masks, codes) if masks else None,
            Seen(np.concatenate(earlier)) if earlier else None,
            include_training=include_training,
        )
        notes += notes_of_tiles(masks)

    if not found.model.pixels:
        if found.training_pixels:
            raise LandgaugeError(
                f"{path} was trained on all of the ground under {pairs[0].heights}, so a score there says nothing "
                "about new ground. Give other heights, or pass --include-training."
            )
        raise LandgaugeError(
            f"No pixel can be scored: none is valid in {pairs[0].imagery} and {pairs[0].heights}"
            + (" and selected by --mask. Check it and --classes." if masks else ". Give heights under clear imagery.")
        )
    if found.training_pixels:
        fate = "are included, which flatters the scores" if include_training else "were left out"
        notes.append(f"{found.training_pixels:,} pixels lie on the model's training ground and {fate}.")
    learned, given_kind = description.heights, pairs[0].kind
    size_m = description.inputs.pixel_size_m
    if not target and learned != given_kind and not (learned.is_of_pixels(size_m) and given_kind.is_of_pixels(size_m)):
        notes.append(f"The model learned {learned} and is scored on {given_kind}; some error is their difference.")
    if found.validation_pixels:
        notes.append(f"{found.validation_pixels:,} scored pixels lie in the validation blocks that chose this model.")
    if found.pretraining_pixels:
        notes.append(f"{found.pretraining_pixels:,} scored pixels lie on ground whose imagery the encoder had seen.")
    return {
        "metrics": found.model.metrics(predictor.biomass),
        "baseline": found.baseline.metrics(predictor.biomass),
        "height_classes": [
            {"from_m": low, "to_m": high, "pixels": scores.pixels, **{key: metrics[key] for key in _OF_A_CLASS}}
            for (low, high), scores in zip(HEIGHT_CLASSES_M, found.by_height, strict=True)
            if (metrics := scores.metrics(predictor.biomass).get("height"))
        ],
        "pixels": found.model.pixels,
        "training_pixels": found.training_pixels,
        "validation_pixels": found.validation_pixels,
        "pretraining_pixels": found.pretraining_pixels,
        "notes": notes,
    }


def _evaluate_on_task(given: dict[str, Any]) -> dict[str, Any]:
    from landgauge.tasks.task import Task
    from landgauge.training import team
    from landgauge.training.task_evaluation import evaluate_on_task

    task = Task(given["task"], given["archive"])
    splits = parsing.words(given["split"] or ()) or [name for name in task.splits if name not in ("train", "val")]
    notes: list[str] = []
    with team.joined("evaluate", given, notes) as where:
        path, include = parsing.path(given["model"]), given["include_training"]
        result = evaluate_on_task(path, task, splits or ["test"], given["frames"], where, include_training=include)
    return result | {"notes": notes + result["notes"]}
