"""What the stored samples give, kept so that no result changes unnoticed.

`python -m tests.stored.cases NAME...` writes those golden files again. Do that only for a change that the changelog
explains.
"""

import json
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import shapely

import landgauge
from tests.rasters import read, write_shapes

GOLDEN = Path(__file__).parent / "golden"
SAMPLES = Path(__file__).parent / "format-1"
FLOAT32 = {"device": "cpu", "precision": "float32"}  # half precision differs between processors
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def bands_of(path):
    """Return each band's mean and every fifth pixel, which show any change and keep the files small."""
    found = {}
    for name, values in read(path).items():
        found[name] = {"mean": np.nanmean(values, dtype=float), "pixels": values[2::5, 2::5].astype(float)}
    return found


def quarters(folder):
    grid = landgauge.open_scene(folder / "scene.tif").grid
    west, south, east, north = grid.bounds
    x, y = west + 0.41 * (east - west), south + 0.57 * (north - south)
    boxes = [(west, y, x, north), (x, y, east, north), (west, south, x, y), (x, south, east, y)]
    return write_shapes(folder / "zones.gpkg", [shapely.box(*box) for box in boxes], grid.crs.to_wkt())


def report_on(folder, name, **options):
    result = landgauge.report(folder / name, zones=quarters(folder), output=folder / "report.html", **options)
    return {"total": result["total"], "zones": result["zones"]}


@case
def measured_map(folder):
    landgauge.map(folder / "scene.tif", folder / "new.tif", height=folder / "heights.tif")
    return bands_of(folder / "new.tif")


@case
def predicted_map(folder):
    landgauge.map(folder / "scene.tif", folder / "new.tif", model=folder / "height.safetensors", **FLOAT32)
    return bands_of(folder / "new.tif")


@case
def calibrated_map(folder):
    model, allometry = folder / "height.safetensors", folder / "carbon/allometry.json"
    landgauge.map(folder / "scene.tif", folder / "new.tif", model=model, allometry=allometry, **FLOAT32)
    return {name: band for name, band in bands_of(folder / "new.tif").items() if name.startswith(("agb", "carbon"))}


@case
def class_map(folder):
    landgauge.map(folder / "scenes", folder / "new.tif", model=folder / "cover.safetensors", **FLOAT32)
    return bands_of(folder / "new.tif")


@case
def height_scores(folder):
    data = {"image": folder / "scene.tif", "height": folder / "heights.tif"}
    result = landgauge.evaluate(folder / "height.safetensors", **data, include_training=True, **FLOAT32)
    return {key: result[key] for key in ("metrics", "baseline", "height_classes", "pixels")}


@case
def task_scores(folder):
    with mock.patch("torch.autocast", return_value=nullcontext()):  # a task takes no precision
        return landgauge.evaluate(folder / "cover.safetensors", task=folder / "task", device="cpu")["metrics"]


@case
def encoder_scores(folder):
    encoder, task = folder / "encoder.safetensors", folder / "task"
    return landgauge.evaluate(encoder, task=task, include_training=True, device="cpu")["metrics"]


@case
def calibration(folder):
    result = landgauge.calibrate(
        folder / "carbon/map.tif", plots=folder / "carbon/plots.csv", output=folder / "new.json"
    )
    return {key: result[key] for key in ("a", "b", "covariance", "scatter_t", "cross_validation")}


@case
def report(folder):
    return report_on(folder, "carbon/map.tif", roots=0.25)


@case
def calibrated_report(folder):
    return report_on(folder, "carbon/calibrated.tif")


@case
def change_report(folder):
    return report_on(folder, "carbon/map.tif", since=folder / "carbon/earlier.tif")


def flatten(value, path=""):
    """Return nested results as one mapping from a dotted path to a number, a text or a list of numbers."""
    if isinstance(value, np.ndarray):
        return {path: [float(f"{number:.6g}") for number in value.ravel()]}
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    flat = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        flat |= flatten(item, f"{path}.{key}".lstrip("."))
    return flat


def run(name, folder):
    return flatten(CASES[name](shutil.copytree(SAMPLES, folder / "samples")))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with TemporaryDirectory() as scratch:
            lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in run(name, Path(scratch)).items()]
        (GOLDEN / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
