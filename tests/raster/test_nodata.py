import numpy as np
import pytest

from landgauge import LandgaugeError
from landgauge.raster.single_band import ClassRaster, MeasurementRaster, undeclared_fill
from tests.rasters import write


@pytest.mark.parametrize(
    ("values", "nodata", "among_measurements", "among_classes"),
    [
        ((1, 2, -9999), None, {-9999}, {-9999}),
        ((1, 2, -9999), 0, {-9999}, {-9999}),
        ((0, 1, 255), None, {255}, {255}),
        ((0, 1, 255), np.nan, {255}, {255}),
        ((1, 2, 255), 0, set(), set()),
        ((0, 255), None, {255}, set()),
        ((0, 127, 255), None, set(), set()),
        ((10, 240, 255), None, set(), set()),
        ((*range(201), 255), None, {255}, {255}),
        (range(256), None, set(), set()),
        ((10, 255, 300), None, set(), set()),
        ((0, 100, 254, 255), None, {254, 255}, set()),
        ((0, 100, 254), 255, {254}, set()),
        ((3, 40, -99, 999), None, {-99, 999}, {-99, 999}),
        (range(-120, 50), None, set(), set()),
    ],
)
def test_which_codes_are_fill(values, nodata, among_measurements, among_classes):
    assert undeclared_fill(values, nodata, are_classes=False) & set(values) == among_measurements
    assert undeclared_fill(values, nodata, are_classes=True) & set(values) == among_classes


def test_fill_that_the_sample_misses_is_still_left_out_and_reported(tmp_path):
    cover = np.full((1500, 1500), 40, "uint8")
    cover[150, 150] = 255
    raster = MeasurementRaster(write(tmp_path / "cover.tif", cover), "cover")
    assert raster.notes == []
    assert np.nanmax(raster.read_band(raster.grid.window)) == 40
    assert "holds 255" in raster.notes[0]


def test_a_measurement_that_looks_like_fill_beside_declared_nodata_is_asked_about(tmp_path):
    raster = MeasurementRaster(write(tmp_path / "cover.tif", np.uint8([[10, 30, 0, 255]]), nodata=0), "cover")
    with pytest.raises(LandgaugeError, match="declares 0 as nodata, but also holds 255"):
        raster.read_band(raster.grid.window)


def test_a_stated_class_is_never_fill(tmp_path):
    path = write(tmp_path / "mask.tif", np.uint8([[0, 1, 255]]))
    guessed = ClassRaster(path, "a mask")
    np.testing.assert_array_equal(guessed.read_onto(guessed.grid), [[0, 1, np.nan]])
    np.testing.assert_array_equal(ClassRaster(path, "a mask", [255]).read_onto(guessed.grid), [[0, 1, 255]])
