import datetime as dt
import subprocess
import sys

import numpy as np
import pytest
import rasterio
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal

import landgauge
from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from landgauge.sensors.dates import find_date
from landgauge.sensors.opening import open_scene
from tests.sensors.products import naip, write_raster, write_text


def test_each_band_has_its_own_declared_scale(tmp_path):
    scene = open_scene(write_raster(tmp_path / "a.tif", 1000, 1000, scales=(0.001, 0.0001)))
    assert_allclose(scene.read()[:, 0, 0], [1.0, 0.1], rtol=1e-6)
    assert scene.unit is Unit.REFLECTANCE


def test_a_fourth_band_flagged_alpha_is_data(tmp_path):
    nir = [0, 50, 200, 255]
    path = write_raster(tmp_path / "a.tif", 100, 1, 1, nir, dtype="uint8", shape=(1, 4), photometric="RGB", alpha="YES")
    assert_array_equal(open_scene(path, bands="r,g,b,n").read("red,nir")[:, 0], [[100] * 4, nir])


@pytest.mark.parametrize(
    "labels", [("Red", "Green", "Blue", "NIR"), ("B04", "B03", "B02", "B08"), ("B4", "B3", "B2", "B8A", "B12")]
)
def test_bands_are_matched_by_name(tmp_path, labels):
    numbers = [3, 2, 1, 4, 5][: len(labels)]
    described = open_scene(write_raster(tmp_path / "a.tif", *numbers, descriptions=labels))
    stated = open_scene(write_raster(tmp_path / "b.tif", *numbers), bands=labels)
    for scene in (described, stated):
        assert scene.read("blue,green,red,nir")[:, 0, 0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("labels", [("", "", "", ""), ("B2", "B3", "B4", "B5")])
def test_band_order_and_units_are_never_guessed(tmp_path, labels):
    scene = open_scene(write_raster(tmp_path / "a.tif", 1, 2, 3, 4, descriptions=labels))
    assert scene.unit is Unit.UNCALIBRATED
    with pytest.raises(LandgaugeError, match="--bands"):
        scene.read("red")


@pytest.mark.parametrize(
    ("fill", "nodata"), [(np.nan, None), (np.nan, np.nan), (np.nan, -9999), (-9999, -9999), (-3.4e38, -3.4e38)]
)
def test_float_fill_is_never_a_value(tmp_path, fill, nodata):
    path = write_raster(tmp_path / "a.tif", [1, 3, fill], dtype="float32", shape=(1, 3), nodata=nodata)
    assert_array_equal(open_scene(path).read("band1"), [[1, 3, np.nan]])


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_fill_that_nobody_declared_is_not_mapped(tmp_path, dtype):
    bands = [1000, -9999], [3000, 3000]
    scene = write_raster(tmp_path / "a.tif", *bands, dtype=dtype, shape=(1, 2), descriptions=("red", "nir"))
    found = landgauge.map(scene, tmp_path / "map.tif", variables="ndvi", index="both=nir+red")["statistics"]["both"]
    assert (found["valid_percent"], found["mean"]) == (50, 4000)


def test_a_south_up_raster_is_turned_north_up(tmp_path):
    path = write_raster(tmp_path / "a.tif", [[1, 2], [3, 4]], shape=(2, 2), transform=Affine.scale(10, 10))
    scene = open_scene(path)
    assert scene.read("band1").tolist() == [[3, 4], [1, 2]]
    assert scene.grid.transform == Affine(10, 0, 0, 0, -10, 20)


def test_integers_do_not_wrap_on_their_way_to_a_map(tmp_path):
    scene = write_raster(tmp_path / "a.tif", 3000, 1000, descriptions=("red", "nir"))
    assert landgauge.map(scene, tmp_path / "map.tif", variables="ndvi")["statistics"]["ndvi"]["mean"] == -0.5


def test_options_describe_a_bare_raster(tmp_path):
    path = write_raster(tmp_path / "a.tif", 1500, 9, 5000)
    wavelengths = write_text(tmp_path / "bands.txt", "0.66\n0.7\n0.84\n")
    for naming in ({"bands": "red,-,nir"}, {"wavelengths": wavelengths}):
        scene = open_scene(path, **naming, scale=0.0001, offset="-0.1", date="2022-04-13")
        assert_allclose(scene.read("red,nir")[:, 0, 0], [0.05, 0.4], rtol=1e-6)
        assert (scene.unit, scene.date) == (Unit.REFLECTANCE, dt.date(2022, 4, 13))


def test_a_wavelength_after_a_control_character(tmp_path):
    with rasterio.open(path := write_raster(tmp_path / "a.tif", 1500), "r+") as file:
        file.update_tags(1, wavelength="\x1d0.66")
    assert open_scene(path).bands[0].wavelength_nm == 660


def test_bands_corrects_a_vendors_order(tmp_path):
    scene = open_scene(naip(tmp_path), bands="nir,red,green,-")
    assert scene.read("nir,red")[:, 0, 0].tolist() == [100, 80]
    assert not scene.has("blue")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bands": "blue,red,nir"}, "has 2 bands, but --bands gives 3"),
        ({"bands": "red,Red"}, "names red twice"),
        ({"bands": "-,-"}, "skips every band"),
        ({"scale": 0}, "above 0"),
        ({"scale": 0.0001, "offset": -1000}, "--offset -0.1"),
    ],
)
def test_options_that_cannot_be_right(tmp_path, options, message):
    with pytest.raises(LandgaugeError, match=message):
        open_scene(write_raster(tmp_path / "a.tif", 1, 2), **options)


@pytest.mark.parametrize(
    ("name", "tags", "expected"),
    [
        ("site_2015-05-10.tif", {}, dt.date(2015, 5, 10)),
        ("MOD09.A2020060.tif", {}, dt.date(2020, 2, 29)),
        ("20010101.tif", {"ACQUISITION_DATE": "1992-06-12"}, dt.date(1992, 6, 12)),
        ("a.tif", {"SENSING_TIME": "2021-09-07T01:00:00+02:00"}, dt.datetime(2021, 9, 6, 23, tzinfo=dt.UTC)),
        ("tile_500000_2010200_01-02-2020.tif", {"TIFFTAG_DATETIME": "2024:01:01 00:00:00"}, None),
    ],
)
def test_dates(name, tags, expected):
    assert find_date(name, tags) == expected


def test_a_plain_raster_imports_no_heavy_library(tmp_path):
    script = (
        "import sys; from landgauge.sensors.opening import open_scene; open_scene(sys.argv[1]); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, write_raster(tmp_path / "a.tif", 1, 2)]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not {"pydantic", "shapely", "pyogrio", "pyproj", "torch"} & set(modules)
