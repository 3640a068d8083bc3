"""The command that downloads scenes."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from landgauge.cli import options as shared
from landgauge.cli.app import command, run
from landgauge.cli.options import option
from landgauge.cli.printing import Result

_MOST_FAILURES_LISTED = 20


@command
def download(
    service: Annotated[str, typer.Argument(metavar="hyperion|stac")],
    output: Annotated[Path, option("The folder to fill. A second run resumes.", "DIR", "--output", "-o")],
    dates: shared.Dates = None,
    aoi: Annotated[str | None, option("A vector file, or west,south,east,north in degrees.", "AREA")] = None,
    region: Annotated[str | None, option("Any of AF,NA,SWA,LA,EA,OC,EU,AC,SEA, or all.", "CODES")] = None,
    max_cloud: Annotated[float | None, option("Take scenes with less cloud (default 10; 100: all).", "PERCENT")] = None,
    collection: Annotated[
        str | None, option("For stac: sentinel-2 (default), landsat, hls, or collections' ids.", "NAMES")
    ] = None,
    assets: Annotated[str | None, option("For stac: only these bands, as in red,nir, and the mask.", "KEYS")] = None,
    url: Annotated[str | None, option("The root of another STAC or M2M API.", "URL", "--url")] = None,
    limit: Annotated[int | None, option("Take at most this many scenes.", "N")] = None,
    dry_run: Annotated[bool, option("Count the scenes and bytes, and write nothing.", None, "--dry-run")] = False,
    as_json: shared.Json = False,
) -> None:
    """Fetch Hyperion from USGS, or Sentinel-2, Landsat and HLS from a STAC API.

    For hyperion, set USGS_USERNAME and USGS_TOKEN in the environment.
    """
    result = run("download", _summary, locals())
    if result["failed"]:
        sys.exit(f"Error: {len(result['failed']):,} of {result['count']:,} scenes failed. Run again to retry them.")


def _summary(result: Result) -> str:
    from rich.filesize import decimal

    size = "size unknown" if result["bytes"] is None else decimal(result["bytes"])
    found = f"Scenes: {result['count']:,}, of which {result['present']:,} were already in {result['output']}."
    if result["dry_run"]:
        return f"{found} Would download {result['count'] - result['present']:,} ({size})."
    failed = result["failed"]
    lines = [f"{found} Downloaded {result['downloaded']:,} ({size})."]
    lines += [f"Failed {each['scene']}: {each['reason']}" for each in failed[:_MOST_FAILURES_LISTED]]
    unlisted = len(failed) - _MOST_FAILURES_LISTED
    return "\n".join([*lines, *([f"{unlisted:,} more failed; --json lists them."] if unlisted > 0 else [])])
