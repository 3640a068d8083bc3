"""The `map` command: its inputs are opened and checked, a source and variables are chosen, and the map is written.

`Model.predict` takes the same steps, through `open_inputs` and `open_mapper`. torch loads only in the second.
"""

import datetime as dt
import difflib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from landgauge import parsing
from landgauge.carbon.biomass import Biomass, require_overlap, sets_coefficients
from landgauge.claims import guarded
from landgauge.errors import LandgaugeError
from landgauge.inputs import find_raster
from landgauge.mapping.mapper import Mapper, MapSource, MeasuredHeights
from landgauge.measurements.rasters import HeightRaster
from landgauge.options.declaration import names_in
from landgauge.options.groups import BiomassOptions
from landgauge.options.per_command import MapOptions
from landgauge.outputs import check_output
from landgauge.physics.variables import RATIO_INDICES, STRUCTURE, VARIABLES, Unit, Variable, parse_index
from landgauge.raster.file import reading
from landgauge.raster.geotiff import Statistics
from landgauge.raster.grid import Grid, PixelWindow, crs_name
from landgauge.raster.parallel import usable_cores
from landgauge.results import MapBandStatistics, MapResult
from landgauge.sensors.checks import require_valid_scaling
from landgauge.sensors.composite import Composite, Imagery, combine_scenes, scene_notes, scenes_of, select_scenes
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.scene import Scene

if TYPE_CHECKING:
    from landgauge.models.spec import HeightModelSpec, ModelSpec, TemporalSpec
    from landgauge.vector.aoi import AreaOfInterest, Outline

MAX_PIXELS = 100_000_000_000
_FOR_INTERVALS = ("height", "agb_sd", "unfamiliar", "remoteness")
_NOT_FOR_TASKS = {"variables", "index", "height_unit", "forest_codes", "allometry", "cloud_buffer"}
_OTHER_FORMATS = (".png", ".jpg", ".jpeg", ".jp2", ".vrt", ".nc", ".gpkg", ".img", ".html", ".csv")
_NOTABLY_UNFAMILIAR = 0.3
_ANY_DATES = parsing.period("..")


@guarded
def map_scenes(options: MapOptions) -> MapResult:
    """Write one GeoTIFF of indices and, given a `model` or a `height` raster, of height, biomass and carbon.

    The model of a task gives its classes or values instead. It takes the scenes and the day that are most like its
    training's, unless `dates` or `target_date` (a day or a year) says otherwise.
    """
    output = parsing.path(options.output)
    picture = output.parent / f"{output.stem}.png" if options.preview else None
    if output.suffix.lower() in _OTHER_FORMATS:
        raise LandgaugeError(f"{output} would be a GeoTIFF. End its name in .tif; --preview adds a picture.")
    description = _read_description(options)

    with reading():
        inputs = open_inputs(options, description)
        check_output(output, overwrite=options.overwrite, inputs=inputs.files)
        if picture:
            check_output(picture, overwrite=options.overwrite, inputs=inputs.files)
        with open_mapper(inputs, beside=output) as mapper:
            statistics = mapper.write(output, cog=options.cog, scheduler=options.scheduler)
        notes = [*inputs.notes, *notes_on_values(inputs, statistics)]
        if picture:
            from landgauge.raster.preview import draw_map

            draw_map(output, picture, output.name)

    grid = inputs.grid
    summaries = {name: band.summary(grid.window.area) for name, band in statistics.items()}
    return {
        "output": str(output),
        "preview": str(picture) if picture else None,
        "variables": list(statistics),
        "width": grid.width,
        "height": grid.height,
        "crs": crs_name(grid.crs),
        "statistics": cast("dict[str, MapBandStatistics]", summaries),
        "notes": notes,
    }


@dataclass(frozen=True)
class MapInputs:
    """Everything that a map is made from, opened and checked, but for the model's weights."""

    options: MapOptions
    description: ModelSpec | None
    imagery: Imagery
    outline: Outline | None
    day: dt.date | None
    """The day that a task's model is asked about."""
    indices: list[Variable]
    """The user's own."""
    heights: HeightRaster | None
    biomass: Biomass
    files: list[Path]
    """Those that no output may replace."""
    notes: list[str]
    """Later steps add to them."""

    @property
    def grid(self) -> Grid:
        """The map's own grid."""
        return self.imagery.grid[self.outline.window] if self.outline else self.imagery.grid


class LoadedNetwork(NamedTuple):
    """A model's torch module, which a map may rewrite for speed, and the name and checksum of its file."""

    module: Any
    file_tags: Mapping[str, str]


def open_inputs(options: MapOptions, description: ModelSpec | None) -> MapInputs:
    """Open the scenes, heights and coefficients that the options name. `description` is that of any model."""
    _check_options(options, description)
    indices = _parse_indices(options.index)
    period = parsing.period(options.dates)
    opened = open_scenes(options.scenes, Overrides.parse(options))
    scenes, area = _scenes_on(select_scenes(opened, period), options.aoi)

    day = None
    date_notes: list[str] = []
    if options.model and description and description.kind == "task":
        from landgauge.temporal.map_dates import choose_dates, parse_target_date

        asked = parse_target_date(options.target_date)
        choice = choose_dates(scenes, parsing.path(options.model), description, asked, keep_all=bool(period))
        scenes = choice.scenes
        day = choice.day
        date_notes = choice.notes
        if description.target.horizon != "static":
            period = _ANY_DATES
    imagery = combine_scenes(scenes, period, options.cloud_buffer)
    outline = _outline_on(imagery, area)
    _require_mappable_size(imagery, outline)

    recorded = description.coefficients if description and description.kind == "calculator" else None
    biomass = Biomass.from_options(options, recorded)
    biomass.require_overlap(imagery.grid, imagery)
    named = (options.model, options.wavelengths, options.forest_type, options.allometry, options.aoi)
    files = [path for scene in opened for path in scene.paths]
    files += [Path(path) for path in named if isinstance(path, str | Path)]
    heights = None
    if options.height:
        heights = HeightRaster(find_raster(options.height), options.height_unit)
        require_overlap(heights.file, imagery.grid[outline.window] if outline else imagery.grid, imagery)
        files += heights.file.paths
    notes = [*scene_notes(imagery), *(area.notes if area else ()), *date_notes]
    return MapInputs(options, description, imagery, outline, day, indices, heights, biomass, files, notes)


@contextmanager
def open_mapper(
    inputs: MapInputs,
    network: LoadedNetwork | None = None,
    *,
    beside: Path | None = None,
    window: PixelWindow | None = None,
) -> Iterator[Mapper]:
    """Yield the mapper of these inputs, with its source and its variables.

    A model is loaded from its file unless its `network` is given. A task's model or an encoder needs temporary files,
    which go `beside` an output if there is one, and cover only the `window` that will be read if there is one.
    """
    description = inputs.description
    if description and description.kind != "calculator":
        with _task_source(inputs, description, network, beside, window) as task:
            yield Mapper(inputs.imagery, task.added, task, inputs.outline)
        return
    source: MapSource | None = None
    if description and description.kind == "calculator":
        source = _height_model_source(inputs, description, network)
    elif inputs.heights:
        source = MeasuredHeights(inputs.heights, inputs.biomass, inputs.imagery.grid)
    yield _mapper_with_indices(inputs, source)


def notes_on_values(inputs: MapInputs, statistics: Mapping[str, Statistics]) -> Iterator[str]:
    """Yield the notes that can be given only once a map has been computed, such as those on a raster's fill."""
    if inputs.heights:
        yield from inputs.heights.notes
    if inputs.biomass.types:
        yield from inputs.biomass.types.notes
    empty = [name for name, band in statistics.items() if not band.count]
    if empty:
        yield f"{', '.join(empty)}: no pixel is valid. The inputs are all cloud or nodata on this ground."
    if inputs.description and inputs.description.kind != "calculator":
        return
    if statistics.keys() & {"agb", "carbon"} and not (inputs.biomass.fitted or inputs.options.agb_a):
        yield "Biomass and carbon rest on an uncalibrated formula. `landgauge calibrate` fits one to plots."
    flags = statistics.get("unfamiliar")
    if flags and flags.total > _NOTABLY_UNFAMILIAR * flags.count:
        yield (
            f"{flags.total / flags.count:.0%} of the scene is unlike the model's training imagery (band unfamiliar). "
            "Check --bands, or train on imagery like this."
        )


def _read_description(options: MapOptions) -> ModelSpec | None:
    if not options.model:
        return None
    if options.height:
        raise LandgaugeError("--model and --height both give heights. Pass one of them.")
    from landgauge.models.spec import read_spec

    description = read_spec(parsing.path(options.model))
    if description.kind == "encoder":
        raise LandgaugeError(
            f"{options.model} is a pretrained encoder, which maps nothing. Fine-tune it with `train --task`."
        )
    return description


def _check_options(options: MapOptions, description: ModelSpec | None) -> None:
    """Refuse the options that have no meaning with this kind of model, or with none."""
    kind = description.kind if description else None
    if sets_coefficients(options) and not (description or options.height):
        raise LandgaugeError("Biomass and carbon need heights. Pass --model or --height too.")
    if options.target_date is not None and kind != "task":
        raise LandgaugeError("--target-date is for the model of a task. Choose other maps' scenes with --dates.")
    if kind in ("task", "encoder"):
        model = "the model of a task" if kind == "task" else "an encoder"
        options.refuse(_NOT_FOR_TASKS | names_in(BiomassOptions), model)


def _parse_indices(index: str | Sequence[str] | Mapping[str, str] | None) -> list[Variable]:
    if isinstance(index, Mapping):
        return [parse_index(f"{name}={formula}") for name, formula in index.items()]
    if isinstance(index, str):
        return [parse_index(index)]
    return [parse_index(definition) for definition in index or ()]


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


def _outline_on(imagery: Imagery, area: AreaOfInterest | None) -> Outline | None:
    if area is None:
        return None
    outline = area.on(imagery.grid)
    if outline is None:
        raise LandgaugeError(
            f"--aoi ({area.name}) does not overlap {imagery} ({imagery.grid.describe()}). Check its CRS; "
            "a box is west,south,east,north, longitude first."
        )
    return outline


def _require_mappable_size(imagery: Imagery, outline: Outline | None) -> None:
    if isinstance(imagery, Composite) and not outline:
        imagery.require_compact()
    whole = outline.window if outline else imagery.grid.window
    if whole.area > MAX_PIXELS:
        raise LandgaugeError(
            f"A map of {imagery} would be {whole.width} x {whole.height} pixels; the limit is "
            f"{MAX_PIXELS:.0e}. Map distant scenes one by one, or pass --aoi."
        )


def load_for_mapping(path: Path) -> LoadedNetwork:
    """Load the network of any kind of model, with what a map's metadata says of its file."""
    from landgauge.models.spec import checksum
    from landgauge.models.storage import load_network

    return LoadedNetwork(load_network(path)[0], {"model": path.name, "model_sha256": checksum(path)})


def _height_model_source(inputs: MapInputs, description: HeightModelSpec, network: LoadedNetwork | None) -> MapSource:
    from landgauge.height.compatibility import has_other_dates, require_compatible
    from landgauge.height.predict import PredictedHeights, Predictor

    options = inputs.options
    path = parsing.path(options.model or "")
    require_compatible(inputs.imagery, description, path)
    if {"agb", "carbon"} & set(description.learned) and sets_coefficients(options):
        raise LandgaugeError(
            f"{path} learned biomass and carbon with fixed coefficients, so they cannot be changed now. "
            "Pass them to `train`, or use a model trained without --preset paper."
        )
    notes = inputs.notes
    if has_other_dates(inputs.imagery, description):
        notes.append(
            f"The model learned from {len(description.inputs.dates)} dates and was given another number, so its "
            "intervals are wider. Dates like its own are safest."
        )
    if not description.heights.is_of_pixels(description.inputs.pixel_size_m):
        notes.append(f"Height here is the model's own kind, {description.heights}, and biomass follows from that.")
    if description.inputs.nominal_scale:
        notes.append("The model learned SAVI and EVI from display values scaled by a nominal 1/255, not reflectance.")

    from landgauge.models.device import choose_device  # only now, so that bad input is refused without torch

    device = str(choose_device(options.device, notes))
    network = network or load_for_mapping(path)
    predictor = Predictor.from_network(network.module, description, inputs.biomass, device, options.precision)
    predictor = replace(predictor, file_tags=network.file_tags)
    return PredictedHeights(predictor.for_imagery(inputs.imagery), inputs.imagery)


@contextmanager
def _task_source(
    inputs: MapInputs,
    description: TemporalSpec,
    network: LoadedNetwork | None,
    beside: Path | None,
    window: PixelWindow | None,
) -> Iterator[MapSource]:
    from landgauge.models.device import choose_device, choose_precision, split_cores
    from landgauge.temporal.class_map import EncoderFeatures, PredictedTask, SeriesPredictor, scratch_archive

    device = choose_device(inputs.options.device, inputs.notes)
    precision = choose_precision(device, inputs.options.precision)
    network = network or load_for_mapping(parsing.path(inputs.options.model or ""))
    module = network.module if description.kind == "task" else EncoderFeatures(network.module)
    scenes = scenes_of(inputs.imagery)
    area = inputs.imagery.grid[window] if window else inputs.grid
    blocks_at_once, threads = split_cores(usable_cores())
    with scratch_archive(scenes, description, area, beside) as archive:
        predictor = SeriesPredictor(module, archive, area, device, precision, inputs.day, threads)
        yield PredictedTask(predictor, description, scenes, inputs.imagery.grid, network.file_tags, blocks_at_once)


def _mapper_with_indices(inputs: MapInputs, source: MapSource | None) -> Mapper:
    """Return the mapper of the indices, and of whatever is wanted from a source of heights."""
    options = inputs.options
    if source and inputs.biomass.fitted:
        inputs.biomass.fitted.require_same_heights(source.tags, inputs.imagery.grid, options.allometry)
    asked = None if options.variables is None else parsing.words(options.variables)
    variables, notes = select_variables(inputs.imagery, asked, inputs.indices, source)
    inputs.notes.extend(notes)
    if source and not any(variable.name in source.names for variable in variables):
        source = None
    mapper = Mapper(inputs.imagery, variables, source, inputs.outline)
    ratios_only = all(variable in RATIO_INDICES for variable in variables)
    require_valid_scaling(inputs.imagery, mapper.bands, ratios_only=ratios_only)
    return mapper


def select_variables(
    imagery: Imagery, asked: Sequence[str] | None, own: Sequence[Variable], source: MapSource | None
) -> tuple[list[Variable], list[str]]:
    """Return a map's variables in band order, and notes on any that are added or left out.

    `asked` is None for all that the imagery and the source can give. `own` are the user's indices.
    """
    for scene in scenes_of(imagery):
        if {"ndvi", "carbon"} & {band.name for band in scene.bands} and not scene.has("nir"):
            raise LandgaugeError(f"{scene} is already a map. Give the imagery, or pass this to `landgauge report`.")
    sourced = source.names if source else ()
    further = [*source.added, *own] if source else own
    known = VARIABLES | {variable.name: variable for variable in further}
    if len(known) < len(VARIABLES) + len(further):
        raise LandgaugeError("An --index has the same name as another, or as a model's variable. Give each its own.")
    names = list(known) if asked is None else [*(name.lower() for name in asked), *(variable.name for variable in own)]
    notes = []
    for_intervals = _bands_for_intervals(names, sourced)
    if for_intervals:
        names += for_intervals
        notes.append(
            f"The map also has {', '.join(for_intervals)}, which a report needs for the intervals of its totals."
        )

    chosen: list[Variable] = []
    unscaled: list[str] = []
    lacking: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        if name not in known:
            close = difflib.get_close_matches(name, known, 1) or known
            raise LandgaugeError(f"--variables has {name!r}, which is not a variable. Try {', '.join(close)}.")
        variable = known[name]
        is_default = asked is None and variable not in own
        if name in sourced:
            chosen.append(variable)
        elif variable.formula is None:
            if asked is not None:
                remedy = "--model or --height" if variable in STRUCTURE else "a --model of the default preset"
                raise LandgaugeError(f"{name} cannot be computed from {imagery} alone. Pass {remedy}.")
        elif is_default and _absent_bands(imagery, variable):
            lacking[name.upper()] = _absent_bands(imagery, variable)
        elif variable.needs_reflectance and not imagery.unit.is_reflectance:
            unscaled.append(name.upper())
        else:
            imagery.require(variable.bands, f"{name} (one of the default --variables)" if is_default else name)
            chosen.append(variable)

    if unscaled:
        notes.append(_explain_unscaled(imagery, unscaled, were_asked_for=asked is not None))
    if lacking:
        notes.append(_explain_lacking(imagery, lacking, others_remain=bool(chosen)))
    if not chosen:
        raise LandgaugeError(f"--variables is empty. Choose from {', '.join(known)}.")
    return chosen, notes


def _explain_unscaled(imagery: Imagery, names: Sequence[str], *, were_asked_for: bool) -> str:
    """Return a note on the indices that need reflectance, or raise if the user asked for them."""
    why = (
        f"the formulas need reflectance, and {imagery} is {imagery.unit}. If you know the factor that turns its "
        "numbers into reflectance, pass --scale (and --offset); it is 1 if they run from 0 to 1 already."
    )
    if were_asked_for:
        raise LandgaugeError(f"Cannot map {' and '.join(names)}: {why}")
    if imagery.unit is Unit.UNCALIBRATED:
        why += " If they have an offset, as Landsat's own numbers do, NDVI and the rest are biased without it."
    return f"{_left_out(names)}: {why}"


def _explain_lacking(imagery: Imagery, lacking: Mapping[str, Sequence[str]], *, others_remain: bool) -> str:
    """Return a note on the indices whose bands the camera lacks, or raise if that leaves nothing to map."""
    absent = list(dict.fromkeys(band for bands in lacking.values() for band in bands))
    scene = next(scene for scene in scenes_of(imagery) if not scene.has(absent[0]))
    if not others_remain:
        _refuse_bands(scene, absent)
    return f"{_left_out(list(lacking))}: {scene} has no band known as {' or '.join(absent)}."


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
