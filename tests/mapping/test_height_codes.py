"""GLAD's map of forest height holds 0 to 60 m, then 101 for water, 102 for snow and ice and 103 for no data."""

import numpy as np
import pytest
from rasterio.warp import Resampling, reproject

from landgauge import LandgaugeError
from landgauge.carbon.biomass import Biomass
from landgauge.measurements.rasters import HeightRaster
from landgauge.options.groups import BiomassOptions
from tests.mosaics import write_vrt
from tests.rasters import UTM, flat, placed, write

US_FOOT = 1200 / 3937
IN_FEET = "EPSG:6430+6360"


def heights_of(path, unit=None):
    raster = HeightRaster(path, unit)
    heights = raster.read_onto(raster.grid, Biomass.from_options(BiomassOptions()))["height"]
    raster.verify()
    return heights


def forest(size=60):
    return np.random.default_rng(0).integers(0, 36, (size, size)).astype("uint8")


@pytest.mark.parametrize("code", [101, 102, 103, 250, 254, 255])
@pytest.mark.parametrize("pixels", [1, 360, 3500])
@pytest.mark.parametrize(("dtype", "unit", "nodata"), [("uint8", None, None), ("float32", "m", -9999)])
def test_codes_are_not_trees(tmp_path, code, pixels, dtype, unit, nodata):
    stored = forest().astype(dtype)
    stored.flat[:pixels] = code
    path = write(tmp_path / "glad.tif", stored, transform=placed(30), nodata=nodata)
    np.testing.assert_array_equal(heights_of(path, unit), np.where(stored == code, np.nan, stored))
    assert f"holds {code}" in HeightRaster(path, unit).notes[-1]


@pytest.mark.parametrize("method", [Resampling.bilinear, Resampling.cubic, Resampling.average])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(("water", "pixel_m"), [(np.s_[20:30, 20:30], 10), (np.s_[:30], 40), (np.s_[:, 31], 33)])
def test_codes_blended_into_the_heights_are_refused(tmp_path, method, dtype, water, pixel_m):
    stored = forest()
    stored[water] = 101
    moved = np.zeros((1700 // pixel_m,) * 2, dtype)
    onto = placed(pixel_m, 500_007, 4_999_993)
    reproject(stored, moved, placed(30), src_crs=UTM, dst_transform=onto, dst_crs=UTM, resampling=method)
    with pytest.raises(LandgaugeError, match=r"glad.tif.*101.*Give the original"):
        heights_of(write(tmp_path / "glad.tif", moved, transform=onto))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("pixel_m", [1, 30])
def test_redwoods_are_trees(tmp_path, dtype, pixel_m):
    stored = np.random.default_rng(0).normal(70, 20, (200, 200)).clip(0, 115).astype(dtype)
    assert np.isin([101, 102, 103], stored.astype(int)).all()
    np.testing.assert_array_equal(heights_of(write(tmp_path / "a.tif", stored, transform=placed(pixel_m))), stored)


def test_101_decimetres_is_a_height(tmp_path):
    stored = np.uint8([[20, 101], [250, 255]])
    np.testing.assert_allclose(heights_of(write(tmp_path / "a.tif", stored), "dm"), stored / 10, rtol=1e-6)


@pytest.mark.parametrize("declared", [None, "metre"])
def test_a_stated_unit_admits_forest_that_is_tall_everywhere(tmp_path, declared):
    path = write(tmp_path / "a.tif", flat(70), unit=declared)
    with pytest.raises(LandgaugeError, match="confirm it with --height-unit m"):
        heights_of(path)
    assert (heights_of(path, "m") == 70).all()


def test_a_stated_unit_admits_no_impossible_heights(tmp_path):
    with pytest.raises(LandgaugeError, match="above 120 m"):
        heights_of(write(tmp_path / "a.tif", flat(400)), "m")


@pytest.mark.parametrize(
    ("tile", "mosaic_crs"),
    [({"crs": IN_FEET}, IN_FEET), ({}, IN_FEET), ({"crs": IN_FEET}, "EPSG:6430"), ({"unit": "ftUS"}, UTM)],
)
def test_feet_survive_a_vrt_and_a_vrt_of_it(tmp_path, tile, mosaic_crs):
    mosaic = write_vrt(tmp_path / "a.vrt", [write(tmp_path / "a.tif", flat(40), **tile)], mosaic_crs)
    for path in (mosaic, write_vrt(tmp_path / "b.vrt", [mosaic])):
        np.testing.assert_allclose(heights_of(path), 40 * US_FOOT, rtol=1e-6)


@pytest.mark.parametrize(
    ("second", "unit", "message"),
    [
        ({"unit": "m"}, None, "mixes units.*a.tif is in ft.*b.tif in m"),
        ({"unit": "m"}, "ft", "mixes units"),
        ({}, None, "b.tif states none"),
        ({}, "m", "b.tif states none"),
        ({"unit": "ft", "scale": 0.1}, None, "scale of 0.1"),
    ],
)
def test_a_vrt_of_mixed_units_is_refused(tmp_path, second, unit, message):
    tiles = [write(tmp_path / "a.tif", flat(40), unit="ft"), write(tmp_path / "b.tif", flat(40), **second)]
    with pytest.raises(LandgaugeError, match=message):
        heights_of(write_vrt(tmp_path / "a.vrt", tiles), unit)


def test_a_stated_unit_settles_the_tiles_that_declare_none(tmp_path):
    tiles = [write(tmp_path / "a.tif", flat(40), unit="ft"), write(tmp_path / "b.tif", flat(40))]
    np.testing.assert_allclose(heights_of(write_vrt(tmp_path / "a.vrt", tiles), "ft"), 12.192, rtol=1e-6)


def test_a_vrt_that_converts_its_sources_is_not_converted_again(tmp_path):
    mosaic = write_vrt(tmp_path / "a.vrt", [write(tmp_path / "a.tif", flat(40), unit="ft")], ratio=0.3048)
    with pytest.raises(LandgaugeError, match=r"rescales.*--height-unit"):
        heights_of(mosaic)
    np.testing.assert_allclose(heights_of(mosaic, "m"), 12.192, rtol=1e-6)


def test_metres_are_not_assumed_on_a_grid_in_feet(tmp_path):
    path = write(tmp_path / "a.tif", flat(40), crs="EPSG:6430")
    with pytest.raises(LandgaugeError, match=r"coordinates are in feet.*--height-unit"):
        heights_of(path)
    assert (heights_of(path, "m") == 40).all()


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        (-1, "float32"),
        (-1, "int16"),
        (-9, "float32"),
        (99, "uint8"),
        (88, "float32"),
        (99.9, "float32"),
        (-9.99, "float32"),
    ],
)
@pytest.mark.parametrize("pixels", [20, 2900])
def test_one_value_in_bulk_and_apart_from_the_rest_is_fill(tmp_path, code, dtype, pixels):
    stored = np.random.default_rng(0).uniform(-0.3, 36, (60, 60)).astype(dtype)
    stored.flat[:pixels] = code
    path = write(tmp_path / "chm.tif", stored)
    np.testing.assert_array_equal(heights_of(path, "m"), np.where(stored == code, np.nan, stored.clip(0)))
    assert f"holds {code}, taken as fill" in HeightRaster(path, "m").notes[-1]


@pytest.mark.parametrize("to_whole", [np.round, np.floor])
def test_rounded_errors_about_zero_are_ground(tmp_path, to_whole):
    random = np.random.default_rng(0)
    stored = to_whole(np.hstack([random.normal(0, 0.4, (60, 45)), random.uniform(10, 30, (60, 15))])).astype("int16")
    np.testing.assert_array_equal(heights_of(write(tmp_path / "chm.tif", stored)), stored.clip(0))


@pytest.mark.parametrize(("stand", "unit", "metres"), [(65, "m", 1), (255, "dm", 0.1)])
def test_a_stated_unit_admits_a_stand_of_one_height(tmp_path, stand, unit, metres):
    stored = forest().astype("uint16")
    stored[:8, :8] = stand
    np.testing.assert_allclose(heights_of(write(tmp_path / "chm.tif", stored), unit), stored * metres, rtol=1e-6)


def test_several_codes_are_all_fill(tmp_path):
    stored = np.random.default_rng(0).uniform(0, 36, (60, 60)).astype("float32")
    codes = (-2, -1, 98, 99)
    stored[:4] = np.array(codes)[:, None]
    heights = heights_of(write(tmp_path / "chm.tif", stored))
    np.testing.assert_array_equal(heights, np.where(np.isin(stored, codes), np.nan, stored))


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_the_errors_of_a_terrain_model_are_ground(tmp_path, dtype):
    stored = np.random.default_rng(0).normal(0, 0.8, (60, 60)).clip(-2 if dtype == "int16" else -1)
    stored = (stored.round() if dtype == "int16" else stored).astype(dtype)
    assert (stored == -1).sum() > 300
    np.testing.assert_array_equal(heights_of(write(tmp_path / "chm.tif", stored)), stored.clip(0))
