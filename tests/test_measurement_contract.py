"""Every command treats the fill, codes, unit and date of a one-band raster alike."""

from shutil import copy

import numpy as np
import pytest
import shapely
from rasterio.transform import array_bounds

import landgauge
from landgauge import LandgaugeError
from landgauge.models.spec import read_spec
from tests.conftest import TINY
from tests.mosaics import write_vrt
from tests.rasters import flat, placed, read, write, write_scene, write_shapes
from tests.tasks.sites import COL, ROW, SIDE, everything, swath, write_archive

SIZE = 96
GRID = placed(30, COL * SIDE, ROW * SIDE)
VALID = SIZE * SIZE // 2


def stands(code, dtype="uint8"):
    """Stripes of 30 and 10 on half of the ground, so with a mean of 20, and `code` on the rest."""
    return np.tile(np.array([30, 10, code, code], dtype), (SIZE, SIZE // 4))


@pytest.fixture(scope="module")
def ground(tmp_path_factory):
    """A scene of 2015, an archive of its cells, and a model of two steps."""
    folder = tmp_path_factory.mktemp("ground")
    noise = np.random.default_rng(0).integers(0, 200, (4, SIZE, SIZE), "uint16")
    scene = write_scene(
        folder / "2015-06-01.tif", flat(500, 800, 1000, 4000, shape=(SIZE, SIZE)) + noise, transform=GRID
    )
    heights = write(folder / "heights.tif", stands(20), transform=GRID)
    landgauge.train(image=scene, height=heights, output=folder / "model", steps=2, **TINY)
    write_archive(folder / "archive", swath(width=SIZE // 8, height=SIZE // 8))
    return folder


# Each command returns the mean that it read, whether it used exactly the valid half
# of the ground, and its notes.


def by_map(ground, raster, out, **options):
    notes = landgauge.map(ground / "2015-06-01.tif", out / "map.tif", height=raster, **options)["notes"]
    heights = read(out / "map.tif")["height"]
    return np.nanmean(heights), np.isfinite(heights).sum() == VALID, notes


def by_pairs(ground, raster, out, **options):
    result = landgauge.pairs(image=ground / "2015-06-01.tif", height=raster, output=out / "set", size=SIZE, **options)
    heights = read(next(out.glob("set/targets/*")))["height"]
    return np.nanmean(heights), np.isfinite(heights).sum() == VALID, result["notes"]


def by_train(ground, raster, out, **options):
    image = ground / "2015-06-01.tif"
    result = landgauge.train(image=image, height=raster, output=out / "model", steps=1, **TINY, **options)
    return read_spec(out / "model").outputs[0].mean, result["training_pixels"] <= VALID, result["notes"]


def by_evaluate(ground, raster, out, **options):
    image = ground / "2015-06-01.tif"
    result = landgauge.evaluate(ground / "model", image=image, height=raster, include_training=True, **options)
    median = read_spec(ground / "model").medians["height"]
    return median - result["baseline"]["height"]["bias"], result["pixels"] == VALID, result["notes"]


def by_target(ground, raster, out):
    image = ground / "2015-06-01.tif"
    result = landgauge.train(from_=ground / "model", image=image, target={"a": raster}, output=out / "model", steps=1)
    return read_spec(out / "model").outputs[-1].mean, True, result["notes"]


def by_task(ground, raster, out, kind="regression"):
    notes = landgauge.task(ground / "archive", raster, out / "task", kind=kind, buffer=0)["notes"]
    task = landgauge.Task(out / "task")
    labels = np.array([task.label(sample) for sample in everything(task)], float)
    if kind == "segmentation":
        codes = np.array([each.code for each in task.description.classes])
        labels = np.where(labels == 255, np.nan, codes.take(labels.astype(int), mode="clip"))
    return np.nanmean(labels), np.isfinite(labels).mean() == 0.5, notes


def by_classes(ground, raster, out):
    return by_task(ground, raster, out, "segmentation")


OF_HEIGHTS = [by_map, by_pairs, by_train, by_evaluate]
EVERY = [*OF_HEIGHTS, by_target, by_task, by_classes]


def assert_read_rightly(found, note):
    mean, used_the_valid_half, notes = found
    assert mean == pytest.approx(20, abs=0.2)
    assert used_the_valid_half
    assert note is None or any(note in each for each in notes)


@pytest.mark.parametrize("command", EVERY)
@pytest.mark.parametrize(("code", "dtype"), [(255, "uint8"), (255, "float32"), (-9999, "int16")])
def test_undeclared_fill(ground, tmp_path, command, code, dtype):
    raster = write(tmp_path / "a.tif", stands(code, dtype), transform=GRID)
    assert_read_rightly(command(ground, raster, tmp_path), f"holds {code}, taken as fill")


@pytest.mark.parametrize("command", EVERY)
def test_transparent_ground(ground, tmp_path, command):
    grey = stands(50)
    alpha = np.where(grey == 50, 0, 255).astype("uint8")
    raster = write(tmp_path / "a.tif", [grey, alpha], transform=GRID, alpha="YES")
    assert_read_rightly(command(ground, raster, tmp_path), None)


@pytest.mark.parametrize("command", OF_HEIGHTS)
def test_class_codes(ground, tmp_path, command):
    raster = write(tmp_path / "a.tif", stands(101), transform=GRID)
    assert_read_rightly(command(ground, raster, tmp_path), "holds 101")


@pytest.mark.parametrize("command", OF_HEIGHTS)
def test_feet_that_only_a_vrts_source_declares(ground, tmp_path, command):
    tile = write(tmp_path / "a.tif", stands(np.nan, "float32") / 0.3048, transform=GRID, unit="ft")
    found = command(ground, write_vrt(tmp_path / "a.vrt", [tile]), tmp_path, height_unit="m")
    assert_read_rightly(found, "states its own unit, ft")


@pytest.mark.parametrize("command", EVERY[1:])
def test_a_date_in_the_name(ground, tmp_path, command):
    raster = write(tmp_path / "survey_20090714.tif", stands(255), transform=GRID)
    with pytest.raises(LandgaugeError, match="2009-07-14"):
        command(ground, raster, tmp_path)


def as_forest_type(ground, raster, out):
    return by_map(ground, ground / "heights.tif", out, forest_type=raster, forest_codes="30=conifer")[2]


def as_mask_of_scores(ground, raster, out):
    _, used_the_valid_half, notes = by_evaluate(ground, ground / "heights.tif", out, mask=raster)
    assert used_the_valid_half
    return notes


def as_mask_of_report(ground, raster, out, option="mask"):
    by_map(ground, ground / "heights.tif", out)
    zones = write_shapes(out / "zones.gpkg", [shapely.box(*array_bounds(SIZE, SIZE, GRID))])
    options = (
        {"mask": raster} if option == "mask" else {"stable": raster, "since": copy(out / "map.tif", out / "b.tif")}
    )
    result = landgauge.report(out / "map.tif", zones=zones, output=out / "report.html", **options)
    assert result["total"]["excluded_ha"] == pytest.approx(result["total"]["area_ha"] / 2, rel=1e-3)
    return result["notes"]


def as_stable_ground(ground, raster, out):
    return as_mask_of_report(ground, raster, out, "stable")


OF_CLASSES = [as_forest_type, as_mask_of_scores, as_mask_of_report]


@pytest.mark.parametrize("command", OF_CLASSES)
def test_undeclared_fill_in_a_paletted_mask(ground, tmp_path, command):
    raster = write(tmp_path / "a.tif", stands(255), transform=GRID, photometric="palette")
    assert any("holds 255, taken as fill" in note for note in command(ground, raster, tmp_path))


@pytest.mark.parametrize("command", [*EVERY, *OF_CLASSES, as_stable_ground])
def test_a_colour_picture_is_refused(ground, tmp_path, command):
    picture = write(tmp_path / "a.tif", [stands(0), stands(90), stands(0)], transform=GRID, photometric="RGB")
    with pytest.raises(LandgaugeError, match=r"a\.tif is a colour picture"):
        command(ground, picture, tmp_path)
