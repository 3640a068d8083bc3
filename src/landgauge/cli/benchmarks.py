"""The commands that run other commands: the demos, and plans of comparisons."""

from pathlib import Path
from typing import Annotated

from landgauge.cli import options as shared
from landgauge.cli import printing
from landgauge.cli.app import app, run
from landgauge.cli.options import option


@app.command()
def demo(
    output: Annotated[
        Path | None, option("The folder to write (default landgauge-demo).", "DIR", "--output", "-o")
    ] = None,
    steps: Annotated[int | None, option("Training steps (default 600).", "N")] = None,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Train, evaluate and map on a simulated landscape."""
    run("demo", printing.demo, locals())
