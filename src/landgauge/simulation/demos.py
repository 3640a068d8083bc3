"""The `demo` command: each journey from start to end, on simulated data, with no download."""

import datetime as dt
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from landgauge import parsing
from landgauge.archive.cells import Cell
from landgauge.archive.ingest import ingest
from landgauge.carbon.report import write_report
from landgauge.claims import guarded
from landgauge.errors import LandgaugeError
from landgauge.experiments.benchmark import run_benchmark
from landgauge.height.evaluate import evaluate_height_model
from landgauge.height.train import train_height_model
from landgauge.mapping.map_scenes import map_scenes
from landgauge.options.per_command import (
    AuditOptions,
    BenchmarkOptions,
    DemoOptions,
    EvaluateOptions,
    IngestOptions,
    MapOptions,
    PretrainOptions,
    ReportOptions,
    TaskOptions,
    TrainOptions,
)
from landgauge.outputs import check_output, write_whole
from landgauge.raster.file import reading
from landgauge.raster.geotiff import geotiff_bytes
from landgauge.raster.grid import Grid
from landgauge.raster.preview import draw_map
from landgauge.results import CarbonDemoResult, DemoResult, TemporalDemoResult
from landgauge.simulation.landscape import SIMULATED, save_heights, save_image, save_parcels, simulate
from landgauge.simulation.time_series import COVERS, SimulatedLand, product_grid, save_product
from landgauge.tasks.audit import audit_task
from landgauge.tasks.build import build_task
from landgauge.tasks.task import Task
from landgauge.temporal.commands import pretrain

_SWATHS = 5
_YEARS = (2004, 2005)
_DAYS = (95, 135, 180, 225)
_SHAPE = (130, 140)  # of a swath, in pixels
_SPACING = 192
_CELL = 32
_WEST = 480_000
_PIXEL_M = 30
_BACKBONE = "conv"  # the one that learns most in seconds
_TEMPORAL_STEPS = 300  # or these minutes, whichever comes first
_PRETRAINING_MINUTES = 0.3
_TUNING_MINUTES = 0.18
_TEMPORAL_FILES = {
    "plan": "plan.toml",
    "encoder": "encoder.safetensors",
    "temporal_encoder": "temporal.safetensors",
    "map": "map.tif",
}
_TEMPORAL_FOLDERS = ("scenes", "labels", "archive", "task", "benchmark")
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

_DEFAULT_FOLDER = "landgauge-demo"
_SIZE = 640
_SURVEYED_COLUMNS = 416
_PARCELS = 14
_CARBON_STEPS = 600
_CARBON_MINUTES = 1.0  # the clock ends it first only on a slow machine
_CARBON_FILES = {
    "scene": "scene.tif",
    "training_heights": "heights-west.tif",
    "test_heights": "heights-east.tif",
    "model": "model.safetensors",
    "map": "map.tif",
    "picture": "map.png",
    "parcels": "simulated-parcels.geojson",
    "report": "report.html",
    "csv": "report.csv",
    "geopackage": "report.gpkg",
}


@guarded
def run_demo(options: DemoOptions) -> DemoResult:
    """Run the carbon demo, or the one named chronoearth."""
    if options.name is None:
        folder = parsing.path(options.output or _DEFAULT_FOLDER)
        return _carbon_demo(folder, options.steps or _CARBON_STEPS, overwrite=options.overwrite)
    folder = parsing.path(options.output or f"{_DEFAULT_FOLDER}/chronoearth")
    return _temporal_demo(folder, options.steps or _TEMPORAL_STEPS, overwrite=options.overwrite)


def _carbon_demo(folder: Path, steps: int, *, overwrite: bool) -> CarbonDemoResult:
    """Simulate a landscape, train on its west, score on its east, then map it and report on it."""
    files = {role: folder / name for role, name in _CARBON_FILES.items()}
    for path in files.values():
        check_output(path, overwrite=overwrite)

    landscape = simulate(_SIZE, seed=0)
    save_image(landscape, files["scene"])
    save_heights(landscape, files["training_heights"], slice(0, _SURVEYED_COLUMNS))
    save_heights(landscape, files["test_heights"], slice(_SURVEYED_COLUMNS, _SIZE))
    save_parcels(landscape, files["parcels"], _PARCELS)
    train_height_model(
        TrainOptions(
            image=files["scene"],
            height=files["training_heights"],
            output=files["model"],
            backbone="compact",  # it downloads nothing
            steps=steps,
            minutes=_CARBON_MINUTES,
            overwrite=True,
        )
    )
    scores = evaluate_height_model(EvaluateOptions(files["model"], image=files["scene"], height=files["test_heights"]))
    map_scenes(MapOptions(files["scene"], files["map"], model=files["model"], overwrite=True))
    with reading():
        draw_map(files["map"], files["picture"], "landgauge demo: a simulated landscape")
    write_report(ReportOptions(files["map"], zones=files["parcels"], output=files["report"], overwrite=True))
    result = {
        "simulated": True,
        **{role: str(path) for role, path in files.items()},
        "metrics": scores["metrics"],
        "baseline": scores["baseline"],
        "pixels": scores["pixels"],
        "notes": ["The landscape is simulated. These scores say nothing about real forests."],
    }
    return cast("CarbonDemoResult", result)


def _temporal_demo(folder: Path, steps: int, *, overwrite: bool) -> TemporalDemoResult:
    """Go from simulated Hyperion products to an archive, a task, both pretraining stages, a table and a class map."""
    files = {role: folder / name for role, name in _TEMPORAL_FILES.items()}
    for path in files.values():
        check_output(path, overwrite=overwrite)
    files |= {name: folder / name for name in _TEMPORAL_FOLDERS}
    taken = [files[name] for name in _TEMPORAL_FOLDERS if files[name].exists()]
    if taken and not overwrite:
        raise LandgaugeError(f"{taken[0]} already exists. Pass --overwrite to replace it, or choose another folder.")

    scenes = _simulate_swaths(files["scenes"], files["labels"])
    ingest(IngestOptions([path for swath in scenes for path in swath], files["archive"], size=_CELL))
    labels = sorted(files["labels"].glob("cover_*.tif"))
    classes = files["labels"] / "classes.csv"
    build_task(TaskOptions(files["archive"], labels, files["task"], horizon="short", classes=classes, overwrite=True))
    passed = audit_task(AuditOptions(files["task"]))["passed"]

    budget: dict[str, Any] = {"steps": steps, "minutes": _PRETRAINING_MINUTES}
    budget |= {"exclude": files["task"], "overwrite": True}
    first = pretrain(PretrainOptions(files["archive"], files["encoder"], backbone=_BACKBONE, **budget))
    second = pretrain(
        PretrainOptions(
            files["archive"], files["temporal_encoder"], stage="temporal", encoder=files["encoder"], **budget
        )
    )
    plan = _PLAN.format(steps=steps, minutes=_TUNING_MINUTES, backbone=_BACKBONE)
    write_whole(files["plan"], plan.encode())
    compared = run_benchmark(BenchmarkOptions(files["plan"], files["benchmark"]))
    if compared["failed"]:
        raise LandgaugeError(f"{files['plan']}, {compared['failed'][0]}")

    model = files["benchmark"] / max(compared["runs"], key=lambda run: run["validation"])["file"]
    tested = Cell.parse(Task(files["task"]).samples("test")[0].uid)
    centre_column = tested.col * _CELL + _CELL // 2 - _WEST // _PIXEL_M
    swath = scenes[centre_column // _SPACING]
    map_scenes(MapOptions(swath[-len(_DAYS) :], files["map"], model=model, overwrite=True))
    result = {
        "simulated": True,
        **{role: str(path) for role, path in files.items()},
        "model": str(model),
        "products": sum(len(swath) for swath in scenes),
        "patches": first["patches"] + first["left_out"],
        "audit_passed": passed,
        "pretraining": {each["stage"]: each["validation"] for each in (first, second)},
        "markdown": compared["markdown"],
        "tables": compared["tables"],
        "results": compared["results"],
        "notes": [
            "The imagery and the labels are simulated. These scores say nothing about real land.",
            "Each model trained for seconds, and the lighter ones took more steps, so the table ranks no methods.",
        ],
    }
    return cast("TemporalDemoResult", result)


def _simulate_swaths(scenes: Path, labels: Path) -> list[list[Path]]:
    """Write products and labels, and return each swath's products by date. The swaths lie side by side, with a gap."""
    whole = product_grid((_SHAPE[0], _SWATHS * _SPACING), _WEST)
    land = SimulatedLand.simulate(whole.shape, seed=0)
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
