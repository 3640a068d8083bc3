"""The commands that hand a model or a data set to other software."""

from pathlib import Path
from typing import Annotated

import typer

from landgauge.cli import options as shared
from landgauge.cli.app import command, run
from landgauge.cli.options import option
from landgauge.cli.printing import Result


@command
def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL")],
    output: shared.Output,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Write a height model as ONNX."""
    run("export", _show_export, locals())


@command
def pairs(
    output: Annotated[Path, option("The folder to write.", "DIR", "--output", "-o")],
    image: shared.Images = None,
    height: shared.Heights = None,
    open_canopy: shared.OpenCanopy = None,
    size: Annotated[int | None, option("The side of each sample (default 224).", "PIXELS")] = None,
    height_unit: shared.HeightUnit = None,
    height_date: shared.HeightDate = None,
    height_field: shared.HeightField = None,
    radius: shared.Radius = None,
    crs: shared.Crs = None,
    max_years: shared.MaxYears = None,
    forest_type: Annotated[
        str | None, option("general, conifer, broadleaf, mixed, or a raster of them.", "TYPE")
    ] = None,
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
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Write a data set of images, each beside its eight targets."""
    run("pairs", lambda result: f"Wrote {result['samples']:,} samples to {result['output']}.", locals())


def _show_export(result: Result) -> str:
    side = result["tiling"]["window"]
    return (
        f"Wrote {result['output']}. It takes {', '.join(result['bands'])} as {result['unit']} values, in "
        f"{result['pixel_size_m']:g} m pixels and windows of {f'{side} x {side}' if side else 'any size'}.\n"
        f"It gives {', '.join(result['outputs'])}."
    )
