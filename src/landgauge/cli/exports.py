"""The commands that hand a model or a data set to other software."""

from pathlib import Path
from typing import Annotated

import typer

from landgauge.cli import options as shared
from landgauge.cli.app import app, run
from landgauge.cli.printing import Result


@app.command()
def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL")],
    output: shared.Output,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Write a height model as ONNX."""
    run("export", _show_export, locals())


def _show_export(result: Result) -> str:
    side = result["tiling"]["window"]
    return (
        f"Wrote {result['output']}. It takes {', '.join(result['bands'])} as {result['unit']} values, in "
        f"{result['pixel_size_m']:g} m pixels and windows of {f'{side} x {side}' if side else 'any size'}.\n"
        f"It gives {', '.join(result['outputs'])}."
    )
