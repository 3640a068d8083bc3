import datetime as dt
import math
from pathlib import Path

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal

from landgauge.physics.variables import Unit
from landgauge.sensors.opening import open_scene
from landgauge.sensors.quality import CLEAR, CLOUD, MISSING
from landgauge.sensors.vendors.hyperion import band_table
from tests.sensors import products
from tests.sensors.products import row

JANUARY_SUN = math.pi * (1 - 0.01672) ** 2 / 0.5  # pi d^2 / sin(30 degrees), at perihelion


def assert_pixel(scene, expected, bands=None):
    assert_allclose(scene.read(bands)[:, 5, 5], expected, rtol=1e-6)


def top_states(scene, count):
    return np.max([layer.states(scene.grid)[0, :count] for layer in scene.quality], axis=0).tolist()


@pytest.mark.parametrize("form", ["txt", "xml", "json"])
def test_landsat_level_2_takes_its_own_group_of_the_metadata(tmp_path, form):
    scene = open_scene(products.landsat(tmp_path, form=form))
    assert_pixel(scene, [0.075, 0.2125, 0.35, 0.4875])
    assert scene.acquired == dt.datetime(2010, 7, 10, 10, 20, 30, 123456, dt.UTC)
    assert (scene.sensor, scene.unit) == ("Landsat OLI L2", Unit.SURFACE)


@pytest.mark.parametrize(
    ("satellite", "unscaled"),
    [
        ("LC08", 2e-5 * 5000 * np.arange(2, 6) - 0.1),
        ("LE07", 2e-3 * 20 * np.arange(1, 5) - 0.005),
        ("LT05", 2e-3 * 20 * np.arange(1, 5) - 0.005),
    ],
)
def test_landsat_level_1_is_divided_by_the_sine_of_the_sun(tmp_path, satellite, unscaled):
    scene = open_scene(products.landsat(tmp_path, satellite=satellite, level="L1TP"))
    assert_pixel(scene, unscaled / 0.5)
    assert scene.unit is Unit.TOP_OF_ATMOSPHERE


def test_landsat_masks_shadow_that_is_flagged_clear(tmp_path):
    scene = open_scene(products.landsat(tmp_path, flags=row(1, 22280, 23888, 21952, 30048, rest=21824)))
    assert top_states(scene, 6) == [MISSING, CLOUD, CLOUD, CLEAR, CLEAR, CLEAR]


def test_a_landsat_item_needs_no_mtl(tmp_path):
    products.landsat(tmp_path).unlink()
    assets = {file.stem: {"href": f"s3://bucket/{file.name}"} for file in tmp_path.iterdir()}
    item = products.write_item(tmp_path / "item.json", assets, datetime="2010-07-10T10:20:30Z")
    for path in (item, tmp_path):
        scene = open_scene(path)
        assert_pixel(scene, [0.35], ["red"])
        assert scene.acquired.hour == 10


@pytest.mark.parametrize(("kind", "nir"), [("S30", 0.4), ("L30", 0.15)])
def test_hls_takes_the_harmonised_near_infrared(tmp_path, kind, nir):
    red, flags = row(-9999, -32768, rest=500), row(64, 64, 255, 66, 68, 0, 72, 96, rest=64)
    scene = open_scene(products.hls(tmp_path, kind=kind, red=red, flags=flags))
    assert_pixel(scene, [0.03, 0.06, 0.05, nir])
    assert np.isnan(scene.read("red")[0, :2]).all()
    assert top_states(scene, 8)[2:] == [MISSING, CLOUD, CLOUD, CLEAR, CLOUD, CLEAR]
    assert scene.acquired == dt.datetime(2021, 7, 4, 10, 49, 19, tzinfo=dt.UTC)


@pytest.mark.parametrize("surface", [True, False])
@pytest.mark.parametrize(("count", "positions"), [(4, np.array([1, 2, 3, 4])), (8, np.array([2, 4, 6, 8]))])
def test_planetscope_coefficients_apply_to_radiance_only(tmp_path, count, positions, surface):
    products.planetscope(tmp_path, count=count, surface=surface)
    scene = open_scene(tmp_path)
    assert_pixel(scene, 1000 * positions * (1e-4 if surface else 1e-5 * positions))
    assert top_states(scene, 4) == [CLOUD, CLOUD, MISSING, CLEAR]


def test_planetscope_prefers_surface_reflectance_unless_radiance_is_named(tmp_path):
    radiance = products.planetscope(tmp_path, surface=False)
    products.planetscope(tmp_path)
    assert (open_scene(tmp_path).unit, open_scene(radiance).unit) == (Unit.SURFACE, Unit.TOP_OF_ATMOSPHERE)


def test_naip_near_infrared_is_not_transparency(tmp_path):
    nir = row(0, 50, 200, 255, rest=0)
    scene = open_scene(products.naip(tmp_path, layers=(row(100, 100, 100, 100, rest=0), 0, 0, nir)))
    assert_array_equal(scene.read("red,nir")[:, 0, :5], [[100, 100, 100, 100, np.nan], [0, 50, 200, 255, np.nan]])
    assert (scene.unit, scene.acquired) == (Unit.UNCALIBRATED, dt.date(2018, 11, 4))


@pytest.mark.parametrize(("mission", "order"), [("PHR1A", "B2 B1 B0 B3"), ("SPOT6", "B0 B1 B2 B3")])
def test_dimap_joins_tiles_and_calibrates_by_band_id(tmp_path, mission, order):
    products.dimap(tmp_path, mission=mission, order=order.split())
    scene, n = open_scene(tmp_path), np.arange(4)[:, None]
    radiance = (100 * (n + 1) + np.array([0, 10])) / (10 + n) + n
    assert_allclose(scene.read(window=(5, 5, 1, 2))[:, 0], radiance * JANUARY_SUN / (1900 - 200 * n), rtol=1e-6)
    assert scene.acquired == dt.datetime(2020, 1, 4, 10, 30, tzinfo=dt.UTC)


def test_dimap_masks_clouds_and_ground_outside_the_order(tmp_path):
    scene = open_scene(products.dimap(tmp_path))
    expected = np.zeros((12, 12), bool)
    expected[0, :2] = expected[11] = True
    assert_array_equal(np.isnan(scene.read("red")), expected)
    assert top_states(scene, 3) == [CLOUD, CLOUD, CLEAR]


@pytest.mark.parametrize(
    ("processing", "red", "unit"), [("REFLECTANCE", 0.03, Unit.REFLECTANCE), ("DISPLAY", 300, Unit.UNCALIBRATED)]
)
def test_dimap_unit_follows_its_processing(tmp_path, processing, red, unit):
    scene = open_scene(products.dimap(tmp_path, processing=processing))
    assert_pixel(scene, [red], ["red"])
    assert scene.unit is unit


@pytest.mark.parametrize("level", ["L1T", "L1GST"])
def test_hyperion_averages_reflectance_over_the_broad_range(tmp_path, level):
    scene = open_scene(products.hyperion(tmp_path, level=level))
    sun = {band.number: band.irradiance for band in band_table()}
    red = np.mean([100 * n / 40 * JANUARY_SUN / sun[n] for n in (30, 31, 32)])  # 650.67, 660.85 and 671.02 nm
    assert_pixel(scene, [red, 15000 / 80 * JANUARY_SUN / sun[150]], "red,band150")
    assert np.isnan(scene.read()[:, :, 0]).all()
    assert scene.acquired == dt.datetime(2010, 1, 4, 10, 15, tzinfo=dt.UTC)


def test_hyperion_opens_only_the_files_that_it_reads(tmp_path, monkeypatch):
    products.hyperion(tmp_path)
    opened, original = set(), rasterio.open
    monkeypatch.setattr(rasterio, "open", lambda uri, **_: opened.add(Path(uri).name[23:27]) or original(uri))
    open_scene(tmp_path).read("red")
    assert opened == {"B012", "B020", "B030", "B031", "B032", "B044"}  # red, and the first of each range for its grid


def test_hyperion_band_table():
    table = band_table()
    assert [band.number for band in table] == list(range(1, 243))
    assert [band.number for band in table if band.calibrated] == [*range(8, 58), *range(77, 225)]
    assert sum(band.kept for band in table) == 155
    assert (table[9].wavelength_nm, table[9].irradiance) == (447.17, 1994.52)


def test_enmap_survives_a_band_that_is_all_fill(tmp_path):
    scene = open_scene(products.enmap(tmp_path))
    assert_pixel(scene, [0.0485, 0.056, 0.0665, 0.084])
    assert top_states(scene, 5) == [MISSING, CLOUD, CLOUD, CLOUD, CLEAR]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data": "cube", "header": "cube.HDR", "wavelength_units": None},
        {"data": "a.b.dat", "header": "a.b.dat.hdr", "wavelength_units": "nm", "wavelength": "{480,560,660,800,860}"},
    ],
)
def test_envi_applies_its_scale_factor_and_leaves_out_bad_bands(tmp_path, options):
    header = products.envi(tmp_path, reflectance_scale_factor=10000, bbl="{1, 1, 1, 0, 1}", **options)
    for path in (header, tmp_path / options.get("data", "cube.img"), tmp_path):
        scene = open_scene(path)
        assert_pixel(scene, [0.1, 0.2, 0.3, 0.5])
    assert np.isnan(scene.read("red")[:, 0]).all()
    assert [band.name for band in scene.bands] == ["band1", "band2", "band3", "band5"]
    assert scene.unit is Unit.REFLECTANCE


def test_envi_gains_give_radiance_and_an_index_is_no_wavelength(tmp_path):
    fields = {"data_gain_values": "{2,2,2,2,2}", "wavelength_units": "Index", "band_names": "{x, y, Red, z, NIR}"}
    scene = open_scene(products.envi(tmp_path, acquisition_time="2020-05-06T07:08:09Z", **fields))
    assert_pixel(scene, [6000, 10000], "red,nir")
    assert (scene.unit, scene.has("blue"), scene.acquired.hour) == (Unit.RADIANCE, False, 7)


def test_options_may_count_the_bad_bands_of_a_file(tmp_path):
    scene = open_scene(products.envi(tmp_path, wavelength=None, bbl="{0,1,1,1,1}"), bands="-,blue,green,red,nir")
    assert_pixel(scene, [2000, 3000, 4000, 5000])


def test_an_item_of_another_sensor_is_taken_at_its_word(tmp_path):
    products.write_raster(tmp_path / "data" / "a b.tif", row(7, rest=4000), 1000)
    asset = {
        "href": "./data/a%20b.tif",
        "eo:bands": [{"common_name": "nir"}, {"name": "x", "center_wavelength": 0.66}],
        "raster:bands": [{"scale": 0.0001, "nodata": 7}, {"scale": 0.0002}],
    }
    products.write_item(tmp_path / "item.json", {"image": asset})
    assert_allclose(open_scene(tmp_path).read("red,nir")[:, 0, :2], [[0.2, 0.2], [np.nan, 0.4]], rtol=1e-6)


def test_an_item_in_radiance_is_not_reflectance(tmp_path):
    fields = {"red": {"scale": 0.01, "unit": "W/m2/sr/um"}, "extra": {"scale": 0.5}}
    for key in fields:
        products.write_raster(tmp_path / f"{key}.tif", 4000)
    assets = {key: {"href": f"{key}.tif", "bands": [{"name": key, **stated}]} for key, stated in fields.items()}
    assert open_scene(products.write_item(tmp_path / "item.json", assets)).unit is Unit.RADIANCE


def test_a_landsat_7_gap_mask_is_not_its_band(tmp_path):
    mtl = products.landsat(tmp_path, satellite="LE07", level="L1TP")
    gaps = products.write_raster(mtl.with_name(mtl.name.replace("MTL.txt", "GM_B3.TIF")), 1, dtype="uint8", pixel=30)
    assert_pixel(open_scene(gaps), [(2e-3 * 60 - 0.005) / 0.5], ["red"])


def test_dimap_reflectance_of_eight_bits_has_no_known_scale(tmp_path):
    document = products.dimap(tmp_path, processing="REFLECTANCE")
    for column, tile in enumerate(sorted(document.parent.glob("*.TIF"))):
        tile.unlink()  # GDAL would delete the metadata with it
        products.write_raster(
            tile, 30, 2, 1, 4, dtype="uint8", pixel=2, shape=(12, 6), west=products.WEST + 12 * column
        )
    scene = open_scene(document)
    assert (scene.unit, scene.read("red")[5, 5]) == (Unit.UNCALIBRATED, 30)


def test_dimap_takes_its_own_numbered_mask(tmp_path):
    document = products.dimap(tmp_path, mission="SPOT6")
    mask = next(tmp_path.rglob("CLD_*"))
    products.write_gml(mask.with_name(mask.name.replace("123-2", "123-20")), (0, 0, 24, 24))
    mask.rename(mask.with_name(mask.name.replace("_MSK", "_1_MSK")))
    assert top_states(open_scene(document), 3) == [CLOUD, CLOUD, CLEAR]


@pytest.mark.parametrize(
    ("unit", "centres"), [("\u00b5m", "{0.48,0.56,0.66,0.8,0.86}"), ("Meters", "{4.8e-7,5.6e-7,6.6e-7,8e-7,8.6e-7}")]
)
def test_envi_wavelength_units(tmp_path, unit, centres):
    scene = open_scene(products.envi(tmp_path, wavelength_units=unit, wavelength=centres))
    assert_allclose([band.wavelength_nm for band in scene.bands], [480, 560, 660, 800, 860])
