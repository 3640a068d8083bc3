"""`landgauge demo chronoearth`."""

import datetime as dt
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from landgauge.api.audit import audit
from landgauge.api.benchmark import benchmark
from landgauge.api.ingest import ingest
from landgauge.api.map import map
from landgauge.api.pretrain import pretrain
from landgauge.api.task import task
from landgauge.archive.cells import Cell
from landgauge.errors import LandgaugeError
from landgauge.outputs import check_output, write_whole
from landgauge.raster.encoding import geotiff_bytes
from landgauge.raster.grid import Grid
from landgauge.simulation.files import SIMULATED
from landgauge.simulation.hyperion import product_grid, save_product
from landgauge.simulation.seasons import COVERS, Land
from landgauge.tasks.task import Task

_SWATHS, _YEARS, _DAYS = 5, (2004, 2005), (95, 135, 180, 225)
_SHAPE, _SPACING, _CELL = (130, 140), 192, 32  # in pixels
_WEST, _PIXEL_M = 480_000, 30
_BACKBONE = "conv"  # the one that learns most in seconds
_STEPS, _PRETRAINING_MINUTES, _TUNING_MINUTES = 300, 0.3, 0.18  # whichever comes first
_FILES = {
    "plan": "plan.toml",
    "encoder": "encoder.safetensors",
    "temporal_encoder": "temporal.safetensors",
    "map": "map.tif",
}
_FOLDERS = ("scenes", "labels", "archive", "task", "benchmark")
_PLAN = """\
title = "Land cover from simulated Hyperion imagery"
seeds = [0, 1]
steps = {steps}
minutes = {minutes}
frames = 4

[tasks."Land cover"]
task = "task"

[models."From scratch"]
backbone = "{backbone}"
temporal = "max"

[models."Stage one"]
encoder = "encoder.safetensors"
temporal = "max"
frames = [1, 4]

[models."Stage one attention"]
encoder = "encoder.safetensors"
temporal = "attention"

[models."Stage two"]
encoder = "temporal.safetensors"
temporal = "pretrained"
"""


def demo_chronoearth(folder: Path, steps: int | None, *, overwrite: bool) -> dict[str, Any]:
    """From simulated Hyperion products to an archive, a task, both pretraining stages, a table and a class map."""
    files = {role: folder / name for role, name in _FILES.items()}
    for path in files.values():
        check_output(path, overwrite=overwrite)
    files |= {name: folder / name for name in _FOLDERS}
    if not overwrite and (taken := [files[name] for name in _FOLDERS if files[name].exists()]):
        raise LandgaugeError(f"{taken[0]} already exists. Pass --overwrite to replace it, or choose another folder.")

    scenes = _simulate(files["scenes"], files["labels"])
    ingest([path for swath in scenes for path in swath], files["archive"], size=_CELL)
    labels = sorted(files["labels"].glob("cover_*.tif"))
    classes = files["labels"] / "classes.csv"
    task(files["archive"], labels, files["task"], horizon="short", classes=classes, overwrite=True)
    passed = audit(files["task"])["passed"]

    budget: dict[str, Any] = {"steps": steps or _STEPS, "minutes": _PRETRAINING_MINUTES}
    budget |= {"exclude": files["task"], "overwrite": True}
    first = pretrain(files["archive"], files["encoder"], backbone=_BACKBONE, **budget)
    second = pretrain(files["archive"], files["temporal_encoder"], stage="temporal", encoder=files["encoder"], **budget)
    write_whole(
        files["plan"], _PLAN.format(steps=budget["steps"], minutes=_TUNING_MINUTES, backbone=_BACKBONE).encode()
    )
    compared = benchmark(files["plan"], files["benchmark"])
    if compared["failed"]:
        raise LandgaugeError(f"{files['plan']}, {compared['failed'][0]}")

    model = files["benchmark"] / max(compared["runs"], key=lambda run: run["validation"])["file"]
    tested = Cell.parse(Task(files["task"]).samples("test")[0].uid)
    swath = scenes[((2 * tested.col + 1) * _CELL // 2 - _WEST // _PIXEL_M) // _SPACING]
    map(swath[-len(_DAYS) :], files["map"], model=model, overwrite=True)
    return {
        "simulated": True,
        **{role: str(path) for role, path in files.items()},
        "model": str(model),
        "products": sum(len(swath) for swath in scenes),
        "patches": first["patches"] + first["left_out"],
        "audit_passed": passed,
        "pretraining": {each["stage"]: each["validation"] for each in (first, second)},
        **{key: compared[key] for key in ("markdown", "tables", "results")},
        "notes": [
            "The imagery and the labels are simulated. These scores say nothing about real land.",
            "Each model trained for seconds, and the lighter ones took more steps, so the table ranks no methods.",
        ],
    }


def _simulate(scenes: Path, labels: Path) -> list[list[Path]]:
    """Each swath's products, in date order. The swaths lie side by side, with a gap."""
    whole = product_grid((_SHAPE[0], _SWATHS * _SPACING), _WEST)
    land = Land.simulate(whole.shape, seed=0)
    for year in _YEARS:
        _save_cover(land.cover(year), whole, labels / f"cover_{year}.tif")
    classes = "".join(f"{number},{each.name}\n" for number, each in enumerate(COVERS, 1))
    write_whole(labels / "classes.csv", f"value,name\n{classes}".encode())
    swaths = []
    for number in range(_SWATHS):
        columns = slice(number * _SPACING, number * _SPACING + _SHAPE[1])
        seen = replace(land, fields=land.fields[:, columns], brightness=land.brightness[:, columns])
        grid = product_grid(_SHAPE, _WEST + columns.start * _PIXEL_M)
        days = [dt.date(year, 1, 1) + dt.timedelta(day + 2 * number) for year in _YEARS for day in _DAYS]
        swaths.append([save_product(seen, grid, day, scenes, row=20 + 2 * number) for day in days])
    return swaths


def _save_cover(codes: np.ndarray, grid: Grid, path: Path) -> None:
    write_whole(path, geotiff_bytes(codes[None], grid, {"nodata": 0, "compress": "deflate"}, SIMULATED))
