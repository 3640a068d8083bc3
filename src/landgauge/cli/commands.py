"""The commands that map, train and report."""

from pathlib import Path
from typing import Annotated

import typer

from landgauge.cli import archives, encoders, printing, tasks
from landgauge.cli import options as shared
from landgauge.cli.app import command, run
from landgauge.cli.options import option


@command
def info(
    path: Annotated[Path, typer.Argument(metavar="PATH")],
    picture: Annotated[
        Path | None, option("Where to draw an archive or a task (default: overview.png inside it).", "FILE")
    ] = None,
    archive: shared.TaskArchive = None,
    bands: shared.Bands = None,
    wavelengths: shared.Wavelengths = None,
    scale: shared.Scale = None,
    offset: shared.Offset = None,
    date: shared.Date = None,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Say what is understood of a scene, a map, a model, an archive or a task."""
    run("info", _show_info, locals())


def _show_info(result: printing.Result) -> str:
    if "role" in result:
        return encoders.show_info(result)
    return {"archive": archives.show_info, "task": tasks.show_info}.get(result["kind"], printing.info)(result)


@command
def map(
    scenes: Annotated[list[Path], typer.Argument(metavar="SCENE...")],
    output: shared.Output,
    variables: Annotated[str | None, option("Any of ndvi,gndvi,savi,evi,ndwi,height,agb,carbon.", "NAMES")] = None,
    index: Annotated[
        list[str] | None, option("Your own index, as in 'ratio=nir/red'. May be repeated.", "NAME=FORMULA")
    ] = None,
    model: Annotated[Path | None, option("Predict heights with a model from `train`.", "FILE")] = None,
    height: Annotated[Path | None, option("Take heights from a raster, in any CRS and pixel size.", "RASTER")] = None,
    height_unit: shared.HeightUnit = None,
    forest_type: Annotated[
        str | None, option("general, conifer, broadleaf, mixed, or a raster of them.", "TYPE")
    ] = None,
    forest_codes: Annotated[
        str | None, option("That raster's codes (default 1=conifer,2=broadleaf,3=mixed).", "CODES")
    ] = None,
    allometry: Annotated[Path | None, option("An allometry from `calibrate`.", "FILE")] = None,
    agb_a: shared.AgbA = None,
    agb_b: shared.AgbB = None,
    carbon_fraction: shared.CarbonFraction = None,
    aoi: Annotated[str | None, option("Map only this: a vector file, or west,south,east,north.", "AREA")] = None,
    dates: shared.Dates = None,
    target_date: Annotated[
        str | None, option("The day or year that a task's model maps (default: like its training's).", "DATE")
    ] = None,
    cloud_buffer: shared.CloudBuffer = None,
    bands: shared.Bands = None,
    wavelengths: shared.Wavelengths = None,
    scale: shared.Scale = None,
    offset: shared.Offset = None,
    date: shared.Date = None,
    cog: Annotated[bool, option("Write a cloud-optimised GeoTIFF.", None, "--cog")] = False,
    preview: Annotated[bool, option("Also draw the map as a PNG beside it.", None, "--preview")] = False,
    device: shared.Device = None,
    precision: shared.Precision = None,
    scheduler: shared.Scheduler = None,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Map indices, and with --model or --height also height, biomass and carbon."""
    run("map", printing.map, locals())


@command
def train(
    output: shared.Output,
    image: shared.Images = None,
    height: shared.Heights = None,
    open_canopy: shared.OpenCanopy = None,
    from_: Annotated[
        Path | None, option("Adapt this model to --height, or add --target to it.", "MODEL", "--from")
    ] = None,
    target: shared.Target = None,
    task: shared.Task = None,
    archive: shared.TaskArchive = None,
    encoder: Annotated[Path | None, option("Take this pretrained encoder as the backbone.", "FILE")] = None,
    temporal: Annotated[
        str | None, option("Over an encoder's dates: max, attention, pretrained or random.", "NAME")
    ] = None,
    frames: shared.Frames = None,
    preset: shared.Preset = None,
    backbone: Annotated[str | None, option("An encoder's name or, for height, any timm extractor.", "NAME")] = None,
    baseline: Annotated[str | None, option("Train a single-task baseline, such as unet-resnet18.", "NAME")] = None,
    decoder: Annotated[str | None, option("mlp (default), unet, resnet or transformer.", "NAME")] = None,
    decoder_depth: Annotated[int | None, option("Layers of the MLP, 1 to 10 (default 4).", "N")] = None,
    variables: Annotated[
        str | None, option("Learn these of ndvi,gndvi,savi,evi,ndwi,height,agb,carbon.", "NAMES")
    ] = None,
    loss_weights: Annotated[
        str | None, option("paper (default), or initial to balance initial losses.", "NAME")
    ] = None,
    pretrained: Annotated[bool, option("Start the backbone from its published weights.")] = True,
    weights: Annotated[
        Path | None, option("Those weights as a safetensors file, or a task's by hub name.", "FILE")
    ] = None,
    freeze: Annotated[bool | None, option("Keep the backbone fixed (default: only the paper's height model).")] = None,
    minutes: shared.Minutes = None,
    steps: shared.Steps = None,
    epochs: shared.Epochs = None,
    seed: shared.Seed = None,
    learning_rate: shared.LearningRate = None,
    batch_size: shared.BatchSize = None,
    height_unit: shared.HeightUnit = None,
    height_date: shared.HeightDate = None,
    height_field: shared.HeightField = None,
    radius: shared.Radius = None,
    crs: shared.Crs = None,
    max_years: shared.MaxYears = None,
    forest_type: Annotated[str | None, option("general, conifer, broadleaf or mixed.", "TYPE")] = None,
    agb_a: shared.AgbA = None,
    agb_b: shared.AgbB = None,
    carbon_fraction: shared.CarbonFraction = None,
    dates: shared.Dates = None,
    cloud_buffer: shared.CloudBuffer = None,
    bands: shared.Bands = None,
    wavelengths: shared.Wavelengths = None,
    scale: shared.Scale = None,
    offset: shared.Offset = None,
    date: shared.Date = None,
    device: shared.Device = None,
    devices: shared.Devices = None,
    nodes: shared.Nodes = None,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Learn canopy height from imagery and measured heights, or learn a task."""
    run("train", encoders.show_training if task else printing.train, locals())


@command
def evaluate(
    model: Annotated[Path, typer.Argument(metavar="MODEL")],
    image: shared.Images = None,
    height: shared.Heights = None,
    open_canopy: shared.OpenCanopy = None,
    target: shared.Target = None,
    task: shared.Task = None,
    archive: shared.TaskArchive = None,
    split: Annotated[str | None, option("The task's splits to score (default: every test split).", "NAMES")] = None,
    frames: shared.Frames = None,
    mask: Annotated[
        list[Path] | None, option("Score only where this raster, or folder of them, is not 0.", "PATH")
    ] = None,
    classes: shared.Classes = None,
    include_training: Annotated[
        bool, option("Also score ground that the model trained on.", None, "--include-training")
    ] = False,
    height_unit: shared.HeightUnit = None,
    height_date: shared.HeightDate = None,
    height_field: shared.HeightField = None,
    radius: shared.Radius = None,
    crs: shared.Crs = None,
    max_years: shared.MaxYears = None,
    dates: shared.Dates = None,
    cloud_buffer: shared.CloudBuffer = None,
    bands: shared.Bands = None,
    wavelengths: shared.Wavelengths = None,
    scale: shared.Scale = None,
    offset: shared.Offset = None,
    date: shared.Date = None,
    device: shared.Device = None,
    devices: shared.Devices = None,
    nodes: shared.Nodes = None,
    precision: shared.Precision = None,
    as_json: shared.Json = False,
) -> None:
    """Score a model against measured heights, or on a task."""
    run("evaluate", encoders.show_scores if task else printing.evaluate, locals())


@command
def calibrate(
    map: Annotated[Path, typer.Argument(metavar="MAP")],
    plots: Annotated[str, option("Measured biomass: a CSV, Excel or vector file, or GEDI L4A.", "FILE")],
    output: shared.Output,
    crs: shared.Crs = None,
    radius: Annotated[float | None, option("Of plots that state none (default 12.5).", "METRES")] = None,
    agb_field: Annotated[str | None, option("The column of biomass in t/ha, if its name is unusual.", "NAME")] = None,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Fit an allometry to field plots, for `map --allometry`."""
    run("calibrate", printing.calibrate, locals())


@command
def report(
    map: Annotated[Path, typer.Argument(metavar="MAP")],
    zones: Annotated[str, option("Parcels as GeoPackage, Shapefile, GeoJSON or KML, in any CRS.", "VECTOR")],
    output: shared.Output,
    id_field: Annotated[str | None, option("The field that names each zone.", "NAME")] = None,
    mask: Annotated[
        str | None, option("Count only ground in these polygons, or where this raster is not 0.", "PATH")
    ] = None,
    classes: shared.Classes = None,
    roots: Annotated[
        str | None, option("Add roots: a ratio such as 0.24, or a forest such as boreal.", "RATIO")
    ] = None,
    since: Annotated[Path | None, option("Add the change since this map.", "EARLIER_MAP")] = None,
    stable: Annotated[
        str | None, option("Forest known not to have changed (default: found from the maps).", "PATH")
    ] = None,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Total carbon by zone, with intervals, as a page, a CSV and a GeoPackage."""
    run("report", printing.report, locals())
