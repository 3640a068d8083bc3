"""`landgauge map`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from landgauge import parsing
from landgauge.api.inputs import Dates, check_stated_scaling, refuse_options, scene_notes
from landgauge.errors import LandgaugeError
from landgauge.inputs import find_raster
from landgauge.mapping.biomass import BiomassOptions, require_overlap
from landgauge.mapping.heights import HeightRaster
from landgauge.mapping.mapper import Mapper
from landgauge.mapping.selection import select_variables
from landgauge.mapping.sources import MeasuredHeights, Source
from landgauge.outputs import check_output, command
from landgauge.physics.formula import parse_index
from landgauge.physics.variables import RATIO_INDICES
from landgauge.raster.file import reading
from landgauge.raster.grid import crs_name
from landgauge.sensors.composite import CLOUD_BUFFER_M, Composite, Imagery, combine, scenes_of, select
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.scene import Scene

if TYPE_CHECKING:
    from landgauge.models.series_description import TaskModelDescription
    from landgauge.vector.aoi import Area, Outline

MOST_PIXELS = 100_000_000_000
_FOR_FORMULAS = ("variables", "index", "height_unit", "forest_type", "forest_codes", "allometry", "agb_a", "agb_b")
_OTHER_FORMATS = (".png", ".jpg", ".jpeg", ".jp2", ".vrt", ".nc", ".gpkg", ".img", ".html", ".csv")
_NOTABLY_UNFAMILIAR = 0.3
_ANY_DATES = parsing.period("..")


@command
def map(
    scenes: parsing.SomePaths | Scene,
    output: parsing.SomePath,
    *,
    variables: parsing.SomeWords | None = None,
    index: str | Sequence[str] | Mapping[str, str] | None = None,
    model: parsing.SomePath | None = None,
    height: parsing.SomePath | None = None,
    height_unit: str | None = None,
    forest_type: parsing.SomePath | None = None,
    forest_codes: parsing.SomeWords | Mapping[int, str] | None = None,
    allometry: parsing.SomePath | None = None,
    agb_a: float | None = None,
    agb_b: float | None = None,
    carbon_fraction: float | None = None,
    aoi: parsing.SomePath | Sequence[float] | None = None,
    dates: Dates | None = None,
    target_date: parsing.SomeDate | int | None = None,
    cloud_buffer: float = CLOUD_BUFFER_M,
    bands: parsing.SomeWords | None = None,
    wavelengths: parsing.SomePath | None = None,
    scale: parsing.SomeNumbers | None = None,
    offset: parsing.SomeNumbers | None = None,
    date: parsing.SomeDate | None = None,
    cog: bool = False,
    preview: bool = False,
    device: str | None = None,
    precision: str | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write one GeoTIFF of indices and, given a `model` or a `height` raster, of height, biomass and carbon.

    The model of a task gives its classes or values instead. It takes the scenes and the day that are most like its
    training's, unless `dates` or `target_date` (a day or a year) says otherwise.
    """
    given, target = dict(locals()), parsing.path(output)
    picture = target.parent / f"{target.stem}.png"
    if target.suffix.lower() in _OTHER_FORMATS:
        raise LandgaugeError(f"{target} would be a GeoTIFF. End its name in .tif; --preview adds a picture.")
    if model and height:
        raise LandgaugeError("--model and --height both give heights. Pass one of them.")
    if isinstance(forest_codes, Mapping):
        forest_codes = [f"{code}={name}" for code, name in forest_codes.items()]
    coefficients = BiomassOptions(forest_type, forest_codes, agb_a, agb_b, carbon_fraction, allometry)
    if coefficients and not (model or height):
        raise LandgaugeError("Biomass and carbon need heights. Pass --model or --height too.")
    if isinstance(index, Mapping):
        index = [f"{name}={formula}" for name, formula in index.items()]
    own = [parse_index(definition) for definition in ([index] if isinstance(index, str) else index or ())]
    overrides = Overrides.parse(bands, wavelengths, scale, offset, date)
    period = parsing.period(dates)
    task_model = _task_description(model)
    if target_date is not None and not task_model:
        raise LandgaugeError("--target-date is for the model of a task. Choose other maps' scenes with --dates.")
    if task_model:
        refuse_options(map, given, (*_FOR_FORMULAS, "carbon_fraction", "cloud_buffer"), "the model of a task")

    with reading():
        opened = [overrides.apply(scenes)] if isinstance(scenes, Scene) else open_scenes(scenes, overrides)
        inputs = [path for scene in opened for path in scene.paths]
        selected, area = _scenes_on(select(opened, period), aoi)
        if model and task_model:
            from landgauge.mapping.timing import choose_dates, parse_target_date

            asked_date = parse_target_date(target_date)
            timing = choose_dates(selected, parsing.path(model), task_model, asked_date, keep_all=bool(period))
            selected = timing.scenes
            if task_model.target.horizon != "static":
                period = _ANY_DATES
        imagery, outline = _cut(selected, area, period, cloud_buffer)
        whole = outline.window if outline else imagery.grid.window
        if isinstance(imagery, Composite) and not outline:
            imagery.require_compact()
        if whole.area > MOST_PIXELS:
            raise LandgaugeError(
                f"A map of {imagery} would be {whole.width} x {whole.height} pixels; the limit is "
                f"{MOST_PIXELS:.0e}. Map distant scenes one by one, or pass --aoi."
            )
        biomass = coefficients.resolve()
        biomass.require_overlap(imagery.grid, imagery)
        notes = scene_notes(imagery)
        if area:
            notes += area.notes
        source: Source | None = None
        if height:
            heights = HeightRaster(find_raster(height), height_unit)
            require_overlap(heights.file, imagery.grid[outline.window] if outline else imagery.grid, imagery)
            source = MeasuredHeights(heights, biomass, imagery.grid)
            inputs += heights.file.paths
        inputs += [
            Path(path) for path in (model, wavelengths, forest_type, allometry, aoi) if isinstance(path, str | Path)
        ]
        for path in [target, picture] if preview else [target]:
            check_output(path, overwrite=overwrite, inputs=inputs)
        if model and task_model:
            from landgauge.mapping.task_map import map_task
            from landgauge.models.hardware import choose_device

            notes += timing.notes
            how: dict[str, Any] = {name: given[name] for name in ("precision", "cog", "scheduler")}
            how |= {"day": timing.day, "device": str(choose_device(device, notes))}
            statistics = map_task(scenes_of(imagery), imagery.grid, outline, parsing.path(model), target, **how)
        else:
            if model:
                source = _model_source(parsing.path(model), imagery, coefficients, device, precision, notes)
            if biomass.fitted and source:
                biomass.fitted.require_same_heights(source.tags, imagery.grid, allometry)
            asked = None if variables is None else parsing.words(variables)
            chosen, left_out = select_variables(
                imagery, asked, own, *((source.names, source.added) if source else ((), ()))
            )
            notes += left_out
            if source and not any(variable.name in source.names for variable in chosen):
                source = None
            mapper = Mapper(imagery, chosen, source, outline)
            ratios_only = all(variable in RATIO_INDICES for variable in chosen)
            check_stated_scaling(imagery, mapper.bands, overrides, ratios_only=ratios_only)
            statistics = mapper.write(target, cog=cog, scheduler=scheduler)
            # Only now is all of the fill in these rasters known.
            if height:
                notes += heights.notes
            if biomass.types:
                notes += biomass.types.notes
        if preview:
            from landgauge.mapping.picture import draw_map

            draw_map(target, picture, target.name)

    grid = imagery.grid[whole]
    if empty := [name for name, found in statistics.items() if not found.count]:
        notes.append(f"{', '.join(empty)}: no pixel is valid. The inputs are all cloud or nodata on this ground.")
    if source and statistics.keys() & {"agb", "carbon"} and not (biomass.fitted or agb_a):
        notes.append("Biomass and carbon rest on an uncalibrated formula. `landgauge calibrate` fits one to plots.")
    if (flags := statistics.get("unfamiliar")) and flags.total > _NOTABLY_UNFAMILIAR * flags.count:
        notes.append(
            f"{flags.total / flags.count:.0%} of the scene is unlike the model's training imagery (band unfamiliar). "
            "Check --bands, or train on imagery like this."
        )
    return {
        "output": str(target),
        "preview": str(picture) if preview else None,
        "variables": list(statistics),
        "width": grid.width,
        "height": grid.height,
        "crs": crs_name(grid.crs),
        "statistics": {name: found.summary(grid.window.area) for name, found in statistics.items()},
        "notes": notes,
    }


def _task_description(model: parsing.SomePath | None) -> TaskModelDescription | None:
    """Return the model's description if it learned a task, and otherwise None."""
    if not model:
        return None
    from landgauge.models.description import model_kind
    from landgauge.models.series_description import TaskModelDescription, read_series_description

    if model_kind(parsing.path(model)) == "calculator":
        return None
    if not isinstance(description := read_series_description(parsing.path(model)), TaskModelDescription):
        raise LandgaugeError(f"{model} is a pretrained encoder, which maps nothing. Fine-tune it with `train --task`.")
    return description


def _scenes_on(scenes: list[Scene], aoi: parsing.SomePath | Sequence[float] | None) -> tuple[list[Scene], Area | None]:
    """Return the scenes that the area touches, or else the first one, and that area."""
    if aoi is None:
        return scenes, None
    from landgauge.vector.aoi import Area

    area = Area.parse(aoi)
    touched = scenes if len(scenes) == 1 else [scene for scene in scenes if area.on(scene.grid)]
    return touched or scenes[:1], area


def _cut(
    scenes: list[Scene], area: Area | None, period: parsing.Period | None, buffer_m: float
) -> tuple[Imagery, Outline | None]:
    imagery = combine(scenes, period, buffer_m)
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
    coefficients: BiomassOptions,
    device: str | None,
    precision: str | None,
    notes: list[str],
) -> Source:
    from landgauge.mapping.fit import require_fit
    from landgauge.mapping.frames import has_other_dates
    from landgauge.models.description import read_description

    description = read_description(path)
    require_fit(imagery, description, path)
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
    from landgauge.mapping.prediction import Predictions, Predictor
    from landgauge.models.hardware import choose_device

    device = str(choose_device(device, notes))
    predictor = Predictor.load(path, coefficients.resolve(description.coefficients), device, precision)
    return Predictions(predictor.for_imagery(imagery), imagery)
