"""MERGED: rewrite this docstring.

Which variables a map gets, and why any are left out.

`landgauge map`.
"""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from landgauge import parsing
from landgauge.carbon.biomass import StatedCoefficients, require_overlap
from landgauge.errors import LandgaugeError
from landgauge.height.open_pairs import check_stated_scaling
from landgauge.inputs import find_raster
from landgauge.mapping.mapper import Mapper, MeasuredHeights
from landgauge.measurements.rasters import HeightRaster
from landgauge.options.per_command import MapOptions
from landgauge.outputs import check_output, guarded
from landgauge.physics.variables import RATIO_INDICES, STRUCTURE, VARIABLES, Unit, Variable, parse_index
from landgauge.raster.file import reading
from landgauge.raster.grid import crs_name
from landgauge.raster.map_source import MapSource
from landgauge.sensors.composite import Composite, Imagery, combine_scenes, scene_notes, scenes_of, select_scenes
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.scene import Scene

if TYPE_CHECKING:
    from landgauge.models.spec import TaskModelSpec
    from landgauge.vector.aoi import AreaOfInterest, Outline

_FOR_INTERVALS = ("height", "agb_sd", "unfamiliar", "remoteness")
MAX_PIXELS = 100_000_000_000
_FOR_FORMULAS = ("variables", "index", "height_unit", "forest_type", "forest_codes", "allometry", "agb_a", "agb_b")
_OTHER_FORMATS = (".png", ".jpg", ".jpeg", ".jp2", ".vrt", ".nc", ".gpkg", ".img", ".html", ".csv")
_NOTABLY_UNFAMILIAR = 0.3
_ANY_DATES = parsing.period("..")


def select_variables(
    imagery: Imagery,
    asked: Sequence[str] | None,
    own: Sequence[Variable],
    sourced: Sequence[str],
    added: Sequence[Variable] = (),
) -> tuple[list[Variable], list[str]]:
    """The variables in band order, and notes for the user. `sourced` are those that heights or a model give."""
    for scene in scenes_of(imagery):
        if {"ndvi", "carbon"} & {band.name for band in scene.bands} and not scene.has("nir"):
            raise LandgaugeError(f"{scene} is already a map. Give the imagery, or pass this to `landgauge report`.")
    known = VARIABLES | {variable.name: variable for variable in (*added, *own)}
    if len(known) < len(VARIABLES) + len(added) + len(own):
        raise LandgaugeError("An --index has the same name as another, or as a model's variable. Give each its own.")
    names = list(known) if asked is None else [*(name.lower() for name in asked), *(variable.name for variable in own)]
    notes = []
    if further := _bands_for_intervals(names, sourced):
        names += further
        notes.append(f"The map also has {', '.join(further)}, which a report needs for the intervals of its totals.")
    chosen: list[Variable] = []
    unscaled: list[str] = []
    lacking: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        if name not in known:
            close = difflib.get_close_matches(name, known, 1) or known
            raise LandgaugeError(f"--variables has {name!r}, which is not a variable. Try {', '.join(close)}.")
        variable = known[name]
        if name in sourced:
            chosen.append(variable)
        elif variable.formula is None:
            if asked is not None:
                remedy = "--model or --height" if variable in STRUCTURE else "a --model of the default preset"
                raise LandgaugeError(f"{name} cannot be computed from {imagery} alone. Pass {remedy}.")
        elif asked is None and variable not in own and (absent := _absent_bands(imagery, variable)):
            lacking[name.upper()] = absent
        elif variable.needs_reflectance and not imagery.unit.is_reflectance:
            unscaled.append(name.upper())
        else:
            is_default = asked is None and variable not in own
            imagery.require(variable.bands, f"{name} (one of the default --variables)" if is_default else name)
            chosen.append(variable)

    why = (
        f"the formulas need reflectance, and {imagery} is {imagery.unit}. If you know the factor that turns its "
        "numbers into reflectance, pass --scale (and --offset); it is 1 if they run from 0 to 1 already."
    )
    if unscaled and asked is not None:
        raise LandgaugeError(f"Cannot map {' and '.join(unscaled)}: {why}")
    if unscaled:
        bias = " If they have an offset, as Landsat's own numbers do, NDVI and the rest are biased without it."
        notes.append(f"{_left_out(unscaled)}: {why}{bias if imagery.unit is Unit.UNCALIBRATED else ''}")
    if lacking:
        absent = list(dict.fromkeys(band for bands in lacking.values() for band in bands))
        scene = next(scene for scene in scenes_of(imagery) if not scene.has(absent[0]))
        if not chosen:
            _refuse_bands(scene, absent)
        notes.append(f"{_left_out(list(lacking))}: {scene} has no band known as {' or '.join(absent)}.")
    if not chosen:
        raise LandgaugeError(f"--variables is empty. Choose from {', '.join(known)}.")
    return chosen, notes


def _bands_for_intervals(names: Sequence[str], sourced: Sequence[str]) -> list[str]:
    """Return the further bands that a report needs to give a model's biomass or carbon its interval."""
    if "agb_sd" not in sourced or not {"agb", "carbon"} & set(names):
        return []
    return [name for name in _FOR_INTERVALS if name not in names]


def _absent_bands(imagery: Imagery, variable: Variable) -> list[str]:
    """Return the variable's bands that the camera lacks. A product that has lost a band's file is refused later."""
    return [
        band
        for band in variable.bands
        if any(not scene.has(band) and band not in dict(scene.missing_files) for scene in scenes_of(imagery))
    ]


def _refuse_bands(scene: Scene, absent: Sequence[str]) -> None:
    if len(scene.bands) == 3 and all(map(scene.has, ("red", "green", "blue"))):
        raise LandgaugeError(
            f"{scene} has only red, green and blue, and the default --variables need a band known as nir. Pass "
            '--height for carbon, or an index such as --index "gli=(2*green-red-blue)/(2*green+red+blue)". '
            "If it is a false-colour image, name its bands, as in --bands nir,red,green."
        )
    scene.require([band for band in absent if band in ("red", "nir")], "ndvi (one of the default --variables)")


def _left_out(names: Sequence[str]) -> str:
    if len(names) == 1:
        return f"{names[0]} is left out"
    return f"{', '.join(names[:-1])} and {names[-1]} are left out"


@guarded
def map_scenes(options: MapOptions) -> dict[str, Any]:
    """Write one GeoTIFF of indices and, given a `model` or a `height` raster, of height, biomass and carbon.

    The model of a task gives its classes or values instead. It takes the scenes and the day that are most like its
    training's, unless `dates` or `target_date` (a day or a year) says otherwise.
    """
    forest_codes = options.forest_codes
    index = options.index
    given, target = vars(options), parsing.path(options.output)
    picture = target.parent / f"{target.stem}.png"
    if target.suffix.lower() in _OTHER_FORMATS:
        raise LandgaugeError(f"{target} would be a GeoTIFF. End its name in .tif; --preview adds a picture.")
    if options.model and options.height:
        raise LandgaugeError("--model and --height both give heights. Pass one of them.")
    if isinstance(forest_codes, Mapping):
        forest_codes = [f"{code}={name}" for code, name in forest_codes.items()]
    coefficients = StatedCoefficients(
        options.forest_type, forest_codes, options.agb_a, options.agb_b, options.carbon_fraction, options.allometry
    )
    if coefficients and not (options.model or options.height):
        raise LandgaugeError("Biomass and carbon need heights. Pass --model or --height too.")
    if isinstance(index, Mapping):
        index = [f"{name}={formula}" for name, formula in index.items()]
    own = [parse_index(definition) for definition in ([index] if isinstance(index, str) else index or ())]
    overrides = Overrides.parse(options.bands, options.wavelengths, options.scale, options.offset, options.date)
    period = parsing.period(options.dates)
    task_model = _task_description(options.model)
    if options.target_date is not None and not task_model:
        raise LandgaugeError("--target-date is for the model of a task. Choose other maps' scenes with --dates.")
    if task_model:
        options.refuse((*_FOR_FORMULAS, "carbon_fraction", "cloud_buffer"), "the model of a task")

    with reading():
        opened = (
            [overrides.apply(options.scenes)]
            if isinstance(options.scenes, Scene)
            else open_scenes(options.scenes, overrides)
        )
        inputs = [path for scene in opened for path in scene.paths]
        selected, area = _scenes_on(select_scenes(opened, period), options.aoi)
        if options.model and task_model:
            from landgauge.temporal.map_dates import choose_dates, parse_target_date

            asked_date = parse_target_date(options.target_date)
            timing = choose_dates(selected, parsing.path(options.model), task_model, asked_date, keep_all=bool(period))
            selected = timing.scenes
            if task_model.target.horizon != "static":
                period = _ANY_DATES
        imagery, outline = _cut(selected, area, period, options.cloud_buffer)
        whole = outline.window if outline else imagery.grid.window
        if isinstance(imagery, Composite) and not outline:
            imagery.require_compact()
        if whole.area > MAX_PIXELS:
            raise LandgaugeError(
                f"A map of {imagery} would be {whole.width} x {whole.height} pixels; the limit is "
                f"{MAX_PIXELS:.0e}. Map distant scenes one by one, or pass --aoi."
            )
        biomass = coefficients.resolve()
        biomass.require_overlap(imagery.grid, imagery)
        notes = scene_notes(imagery)
        if area:
            notes += area.notes
        source: MapSource | None = None
        if options.height:
            heights = HeightRaster(find_raster(options.height), options.height_unit)
            require_overlap(heights.file, imagery.grid[outline.window] if outline else imagery.grid, imagery)
            source = MeasuredHeights(heights, biomass, imagery.grid)
            inputs += heights.file.paths
        inputs += [
            Path(path)
            for path in (options.model, options.wavelengths, options.forest_type, options.allometry, options.aoi)
            if isinstance(path, str | Path)
        ]
        for path in [target, picture] if options.preview else [target]:
            check_output(path, overwrite=options.overwrite, inputs=inputs)
        if options.model and task_model:
            from landgauge.models.device import choose_device
            from landgauge.temporal.class_map import map_task

            notes += timing.notes
            how: dict[str, Any] = {name: given[name] for name in ("precision", "cog", "scheduler")}
            how |= {"day": timing.day, "device": str(choose_device(options.device, notes))}
            statistics = map_task(scenes_of(imagery), imagery.grid, outline, parsing.path(options.model), target, **how)
        else:
            if options.model:
                source = _model_source(
                    parsing.path(options.model), imagery, coefficients, options.device, options.precision, notes
                )
            if biomass.fitted and source:
                biomass.fitted.require_same_heights(source.tags, imagery.grid, options.allometry)
            asked = None if options.variables is None else parsing.words(options.variables)
            chosen, left_out = select_variables(
                imagery, asked, own, *((source.names, source.added) if source else ((), ()))
            )
            notes += left_out
            if source and not any(variable.name in source.names for variable in chosen):
                source = None
            mapper = Mapper(imagery, chosen, source, outline)
            ratios_only = all(variable in RATIO_INDICES for variable in chosen)
            check_stated_scaling(imagery, mapper.bands, overrides, ratios_only=ratios_only)
            statistics = mapper.write(target, cog=options.cog, scheduler=options.scheduler)
            # Only now is all of the fill in these rasters known.
            if options.height:
                notes += heights.notes
            if biomass.types:
                notes += biomass.types.notes
        if options.preview:
            from landgauge.raster.preview import draw_map

            draw_map(target, picture, target.name)

    grid = imagery.grid[whole]
    if empty := [name for name, found in statistics.items() if not found.count]:
        notes.append(f"{', '.join(empty)}: no pixel is valid. The inputs are all cloud or nodata on this ground.")
    if source and statistics.keys() & {"agb", "carbon"} and not (biomass.fitted or options.agb_a):
        notes.append("Biomass and carbon rest on an uncalibrated formula. `landgauge calibrate` fits one to plots.")
    if (flags := statistics.get("unfamiliar")) and flags.total > _NOTABLY_UNFAMILIAR * flags.count:
        notes.append(
            f"{flags.total / flags.count:.0%} of the scene is unlike the model's training imagery (band unfamiliar). "
            "Check --bands, or train on imagery like this."
        )
    return {
        "output": str(target),
        "preview": str(picture) if options.preview else None,
        "variables": list(statistics),
        "width": grid.width,
        "height": grid.height,
        "crs": crs_name(grid.crs),
        "statistics": {name: found.summary(grid.window.area) for name, found in statistics.items()},
        "notes": notes,
    }


def _task_description(model: parsing.SomePath | None) -> TaskModelSpec | None:
    """Return the model's description if it learned a task, and otherwise None."""
    if not model:
        return None
    from landgauge.models.spec import TaskModelSpec, model_kind, read_temporal_spec

    if model_kind(parsing.path(model)) == "calculator":
        return None
    if not isinstance(description := read_temporal_spec(parsing.path(model)), TaskModelSpec):
        raise LandgaugeError(f"{model} is a pretrained encoder, which maps nothing. Fine-tune it with `train --task`.")
    return description


def _scenes_on(
    scenes: list[Scene], aoi: parsing.SomePath | Sequence[float] | None
) -> tuple[list[Scene], AreaOfInterest | None]:
    """Return the scenes that the area touches, or else the first one, and that area."""
    if aoi is None:
        return scenes, None
    from landgauge.vector.aoi import AreaOfInterest

    area = AreaOfInterest.parse(aoi)
    touched = scenes if len(scenes) == 1 else [scene for scene in scenes if area.on(scene.grid)]
    return touched or scenes[:1], area


def _cut(
    scenes: list[Scene], area: AreaOfInterest | None, period: parsing.Period | None, buffer_m: float
) -> tuple[Imagery, Outline | None]:
    imagery = combine_scenes(scenes, period, buffer_m)
    if area is None:
        return imagery, None
    if (outline := area.on(imagery.grid)) is None:
        raise LandgaugeError(
            f"--aoi ({area.name}) does not overlap {imagery} ({imagery.grid.describe()}). Check its CRS; "
            "a box is west,south,east,north, longitude first."
        )
    return imagery, outline


def _model_source(
    path: Path,
    imagery: Imagery,
    coefficients: StatedCoefficients,
    device: str | None,
    precision: str | None,
    notes: list[str],
) -> MapSource:
    from landgauge.height.compatibility import has_other_dates, require_compatible
    from landgauge.models.spec import read_height_spec

    description = read_height_spec(path)
    require_compatible(imagery, description, path)
    if {"agb", "carbon"} & set(description.learned) and coefficients:
        raise LandgaugeError(
            f"{path} learned biomass and carbon with fixed coefficients, so they cannot be changed now. "
            "Pass them to `train`, or use a model trained without --preset paper."
        )
    if has_other_dates(imagery, description):
        notes.append(
            f"The model learned from {len(description.inputs.dates)} dates and was given another number, so its "
            "intervals are wider. Dates like its own are safest."
        )
    if not description.heights.is_of_pixels(description.inputs.pixel_size_m):
        notes.append(f"Height here is the model's own kind, {description.heights}, and biomass follows from that.")
    if description.inputs.nominal_scale:
        notes.append("The model learned SAVI and EVI from display values scaled by a nominal 1/255, not reflectance.")
    from landgauge.height.predict import PredictedHeights, Predictor
    from landgauge.models.device import choose_device

    device = str(choose_device(device, notes))
    predictor = Predictor.load(path, coefficients.resolve(description.coefficients), device, precision)
    return PredictedHeights(predictor.for_imagery(imagery), imagery)
