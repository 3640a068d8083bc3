"""Every command that reads imagery treats the same fill, scale, unit and date alike.

The imagery is the stored samples'. A command's result on an awkward copy must equal its result on a copy that
declares everything, and what one command refuses they all refuse.
"""

import datetime as dt
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from safetensors.numpy import load_file

import landgauge
from landgauge.errors import LandgaugeError
from tests.conftest import TINY
from tests.rasters import BGRN, read, write

SAMPLES = Path(__file__).parent / "stored" / "format-1"
HEIGHTS = SAMPLES / "heights.tif"
MODEL = SAMPLES / "height.safetensors"
CPU = {"device": "cpu", "precision": "float32"}
DAY = "2004-07-10"
COMMANDS = {}


def command(function):
    """Register a function that runs a command on a scene, and returns what it made of it and its notes."""
    COMMANDS[function.__name__] = function
    return function


def mapped(scenes, folder, **options):
    notes = landgauge.map(scenes, folder / "map.tif", **options)["notes"]
    return read(folder / "map.tif"), notes


def rasters_in(folder):
    found = {}
    for number, path in enumerate(sorted(folder.rglob("*.tif", case_sensitive=False))):
        with rasterio.open(path) as source:
            found[number] = source.read(masked=True).astype(float).filled(np.nan) * source.scales[0]
    assert found
    return found


@command
def open_scene(scene, folder, **options):
    opened = landgauge.open_scene(scene, **options)
    return {"values": opened.read(BGRN), "day": opened.date.toordinal()}, opened.notes


@command
def info(scene, folder, **options):
    result = landgauge.info(scene, **options)
    # It describes even a scene that the others refuse, and gives their reason as a note.
    if reasons := [note for note in result["notes"] if "reflectance runs from 0 to 1" in note or "bias" in note]:
        raise LandgaugeError(reasons[0])
    scales = [band["scale"] for band in result["bands"]]
    return {"scales": scales, "day": dt.date.fromisoformat(result["date"]).toordinal()}, result["notes"]


@command
def indices(scene, folder, **options):
    return mapped(scene, folder, dates=f"{DAY}/{DAY}", **options)


@command
def composite(scene, folder, **options):
    return mapped([scene, shutil.copy(scene, folder)], folder, dates=f"{DAY}/{DAY}", **options)


@command
def height_map(scene, folder, **options):
    return mapped(scene, folder, model=MODEL, dates=f"{DAY}/{DAY}", **CPU, **options)


@command
def task_map(scene, folder, **options):
    return mapped(scene, folder, model=SAMPLES / "cover.safetensors", dates=f"{DAY}/{DAY}", **CPU, **options)


@command
def train(scene, folder, **options):
    output = folder / "model.safetensors"
    given = {"image": scene, "height": HEIGHTS, "dates": f"{DAY}/{DAY}", "steps": 1, "device": "cpu"}
    notes = landgauge.train(output=output, **given, **TINY, **options)["notes"]
    return load_file(output), notes


@command
def evaluate(scene, folder, **options):
    given = {"image": scene, "height": HEIGHTS, "dates": f"{DAY}/{DAY}", "include_training": True}
    result = landgauge.evaluate(MODEL, **given, **CPU, **options)
    return {"pixels": result["pixels"], "mae": result["metrics"]["height"]["mae"]}, result["notes"]


@command
def pairs(scene, folder, **options):
    given = {"image": scene, "height": HEIGHTS, "dates": f"{DAY}/{DAY}", "size": 64}
    notes = landgauge.pairs(output=folder / "pairs", **given, **options)["notes"]
    return rasters_in(folder / "pairs"), notes


@command
def ingest(scene, folder, **options):
    given = {"size": 32, "resolution": 2, "max_nodata": 0.9, "dates": f"{DAY}/{DAY}"}
    notes = landgauge.ingest(scene, folder / "archive", **given, **options)["notes"]
    return rasters_in(folder / "archive"), notes


@pytest.fixture(params=COMMANDS)
def run(request, tmp_path):
    """Return a function that saves a changed copy of the command's sample scene, and runs the command on it."""
    sample = SAMPLES / (f"scenes/{DAY}.tif" if request.param == "task_map" else "scene.tif")
    with rasterio.open(sample) as source:
        counts = source.read().clip(1)
        place = {"crs": source.crs, "transform": source.transform}
    counts[:, :, :12] = 0  # fill
    counts[2, 30, 30] = 0  # a real 0 in the red band alone

    def run(change=lambda counts: counts, options=None, name=f"{DAY}.tif", **profile):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        (folder / "out").mkdir(parents=True)
        scene = write(folder / name, change(counts), **{"names": BGRN, **place, **profile})
        return COMMANDS[request.param](scene, folder / "out", **(options or {}))

    return run


def is_fill(counts):
    return ~counts.any(axis=0)


def with_band(counts, fill, ground):
    """Return the counts with a fifth band that marks the fill, which is painted white."""
    band = np.where(is_fill(counts), fill, ground).astype(counts.dtype)
    return np.concatenate([np.where(is_fill(counts), 9000, counts), band[None]])


def assert_same(found, expected, case):
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-6, err_msg=f"{key}, with {case}")


def test_fill_scale_and_date_mean_the_same_however_they_are_given(run):
    expected, _ = run(lambda counts: np.where(is_fill(counts), 60000, counts), nodata=60000, scale=1e-4)
    stated = {"scale": 1e-4, "date": DAY}
    awkward = {
        "0 in every band": run(options=stated, name="1999-01-01.tif", scale=0.01, unit="W/m2/sr/um"),
        "masked by the band ALPHA": run(lambda counts: with_band(counts, 0, 65535), names=(*BGRN, "alpha"), scale=1e-4),
        "Sentinel-2": run(lambda counts: with_band(counts, 0, 4), names=("B2", "B3", "B4", "B8", "SCL")),
        "saturated in all": run(lambda counts: np.where(is_fill(counts), 65535, counts), scale=1e-4),
    }
    for reported, (found, notes) in awkward.items():
        assert reported in " ".join(notes)
        assert_same(found, expected, reported)


def test_an_export_that_was_divided_whole_keeps_its_clouds_masked(run):
    def divided(cloud, clear):
        return lambda counts: with_band((counts / 10000).astype("float32"), cloud, clear)

    expected, _ = run(divided(9, 4), names=(*BGRN, "SCL"))
    names = [f"T31TCH_{name}" for name in ("B2", "B3", "B4", "B8", "SCL")]  # as from toBands()
    assert_same(run(divided(9e-4, 4e-4), names=names)[0], expected, "SCL / 10000")


def test_a_wrong_scale_is_refused(run):
    with pytest.raises(LandgaugeError, match=r"typical values.*--scale"):
        run(lambda counts: (counts * 1e-4).astype("float32"), {"scale": 1e-4})
    with pytest.raises(LandgaugeError, match=r"typical values.*--scale"):
        run(options={"scale": 1e-3})


def test_an_offset_that_was_left_in_is_never_mapped(run):
    def landsat_counts(counts):
        return with_band(np.rint((counts * 1e-4 + 0.2) / 2.75e-5).astype("uint16"), 1, 21824)

    with pytest.raises(LandgaugeError, match=r"offset would bias every index.*-0\.2"):
        run(landsat_counts, {"scale": 2.75e-5}, names=(*BGRN, "QA_PIXEL"))
