"""The command that builds an archive, and the text that describes one."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from landgauge.cli import options as shared
from landgauge.cli.app import command, run
from landgauge.cli.options import option
from landgauge.cli.printing import Result, table


@command
def ingest(
    output: Annotated[Path, option("The archive to make, or to add to.", "ARCHIVE", "--output", "-o")],
    scenes: Annotated[list[Path] | None, typer.Argument(metavar="[SCENE...]")] = None,
    size: Annotated[int | None, option("Pixels along a cell's side (default 128).", "N")] = None,
    resolution: Annotated[float | None, option("A pixel's side (default 30).", "METRES")] = None,
    max_nodata: Annotated[float | None, option("Share of a patch that may be missing (default 0.1).", "SHARE")] = None,
    dates: shared.Dates = None,
    bands: shared.Bands = None,
    wavelengths: shared.Wavelengths = None,
    scale: shared.Scale = None,
    offset: shared.Offset = None,
    date: shared.Date = None,
    remove: Annotated[bool, option("Take these scenes out. Their files need not exist.", None, "--remove")] = False,
    scheduler: shared.Scheduler = None,
    as_json: shared.Json = False,
) -> None:
    """Cut scenes into a gridded, multi-date archive. With no scenes, rebuild its catalog."""
    scenes = scenes or []
    if failed := run("ingest", _show_ingest, locals())["failed"]:
        sys.exit("\n".join(f"Error: {failure}" for failure in failed))


def _show_ingest(result: Result) -> str:
    deleted = f", and deleted {result['deleted_patches']:,}" if result["deleted_patches"] else ""
    removed = f"{result['removed']:,} removed, " if result["removed"] else ""
    return (
        f"Wrote {result['patches']:,} patches ({result['merged']:,} merged) to {result['output']}{deleted}. Scenes: "
        f"{result['scenes']:,} added, {removed}{result['skipped']:,} already there, {len(result['failed']):,} failed."
    )


def show_info(result: Result) -> str:
    rows = [{"region": code, **counts} for code, counts in result["regions"].items()]
    lines = [
        f"{result['path']}: {result['sensor']}, {len(result['bands'])} bands, {result['unit']}; cells of "
        f"{result['size']} pixels at {result['resolution']:g} m; {result['first_date']} to {result['last_date']}.",
        table([*rows, {"region": "total", "locations": result["locations"], "patches": result["patches"]}]),
        f"{result['with_two_dates']:,} locations have two or more dates, {result['with_three_dates']:,} three or more.",
    ]
    return "\n".join([*lines, *([f"Drew {result['picture']}."] if result["picture"] else [])])
