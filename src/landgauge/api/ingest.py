"""`landgauge ingest`."""

import math
from pathlib import Path
from typing import Any

from landgauge import parsing
from landgauge.archive.cells import CellGrid
from landgauge.archive.description import read_description
from landgauge.archive.ingestion import Ingestion, Outcome
from landgauge.archive.runs import ingest_all, remove_all, repair_all
from landgauge.archive.store import Store
from landgauge.errors import LandgaugeError
from landgauge.sensors.opening import named_paths
from landgauge.sensors.overrides import Overrides

_DEFAULTS = {"size": CellGrid.size, "resolution": CellGrid.resolution, "max_nodata": 0.1}
_SIZES = range(8, 1025)
_LONGEST_SIDE_M = 500_000


def ingest(
    scenes: parsing.SomePaths,
    output: parsing.SomePath,
    *,
    size: int | None = None,
    resolution: float | None = None,
    max_nodata: float | None = None,
    dates: str | tuple[parsing.SomeDate, parsing.SomeDate] | None = None,
    bands: parsing.SomeWords | None = None,
    wavelengths: parsing.SomePath | None = None,
    scale: parsing.SomeNumbers | None = None,
    offset: parsing.SomeNumbers | None = None,
    date: parsing.SomeDate | None = None,
    remove: bool = False,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Cut scenes into an archive, new or not. Scenes that fail are listed under `failed`, unless all do.

    A scene that has changed replaces its earlier version. With `remove`, the scenes are taken out instead, and their
    files need not exist. With no scenes, the catalog is rebuilt from the patches.
    """
    store = Store(parsing.path(output).absolute())
    store.require_usable()
    size, resolution, max_nodata = _settings(store.root, size=size, resolution=resolution, max_nodata=max_nodata)
    if size not in _SIZES:
        raise LandgaugeError(f"--size is {size}. Give a number of pixels from {_SIZES[0]} to {_SIZES[-1]}.")
    if not 0 < resolution < math.inf:
        raise LandgaugeError(f"--resolution is {resolution}. Give a pixel's side in metres.")
    if size * resolution > _LONGEST_SIDE_M:
        raise LandgaugeError(
            f"Cells of {size} pixels of {resolution:g} m would be over {_LONGEST_SIDE_M // 1000} km wide, too much for "
            "a UTM zone. Lower --size or --resolution."
        )
    if not 0 <= max_nodata <= 1:
        raise LandgaugeError(f"--max-nodata is {max_nodata}. Give a share from 0 to 1, such as 0.1.")
    overrides = Overrides.parse(bands, wavelengths, scale, offset, date)
    job = Ingestion(store, CellGrid(int(size), float(resolution)), max_nodata, overrides, parsing.period(dates))
    named = parsing.paths(scenes)
    if remove and not named:
        raise LandgaugeError("No scene was given. Name those to remove.")
    if remove and dates is not None:
        raise LandgaugeError("--remove takes out every scene that is named, of any date. Leave --dates out.")
    if read_description(store.root):
        if remove:
            return _result(output, remove_all(job, named))
        if not named:
            return _result(output, repair_all(job))
    elif remove:
        raise LandgaugeError(f"{output} is not an archive. Give -o the folder that `landgauge ingest` wrote.")
    paths = named_paths(scenes)
    outcome = ingest_all(job, paths, scheduler)

    if outcome.failures and not (outcome.ingested or outcome.skipped):
        more = f" {len(outcome.failures) - 1} more failed too." if outcome.failures[1:] else ""
        raise LandgaugeError(outcome.failures[0] + more)
    if read_description(store.root) is None:
        if not (outcome.ingested or outcome.skipped):
            raise LandgaugeError(f"No scene of {paths[0]} lies within --dates. Widen the period.")
        raise LandgaugeError(
            f"No scene of {paths[0]}{' or the rest' * (len(paths) > 1)} fills a cell of {size} x {size} pixels at "
            f"{resolution:g} m to {1 - max_nodata:.0%}. Lower --size or --resolution, or raise --max-nodata."
        )
    if outcome.empty:
        outcome.notes.append(f"{len(outcome.empty)} of the scenes filled no cell, such as {outcome.empty[0]}.")
    return _result(output, outcome)


def _result(output: parsing.SomePath, outcome: Outcome) -> dict[str, Any]:
    return {
        "output": str(output),
        "scenes": outcome.ingested,
        "skipped": outcome.skipped,
        "patches": outcome.patches,
        "merged": outcome.merged,
        "removed": outcome.removed,
        "deleted_patches": outcome.deleted,
        "failed": outcome.failures,
        "notes": list(dict.fromkeys(outcome.notes)),
    }


def _settings(root: Path, **given: float | None) -> list[Any]:
    """An archive keeps those that it was made with."""
    description = read_description(root)
    kept = description.model_dump() if description else _DEFAULTS
    for name, value in given.items():
        if description and value not in (None, kept[name]):
            option = f"--{name.replace('_', '-')}"
            raise LandgaugeError(f"{root} was made with {option} {kept[name]:g}. Leave that out, or give -o another.")
    return [kept[name] if value is None else value for name, value in given.items()]
