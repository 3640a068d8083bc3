"""A folder with one file for each band is one scene, and a folder of separate scenes is not."""

import datetime as dt

import numpy as np
import pytest
import rasterio.shutil
from numpy.testing import assert_allclose

from landgauge.physics.variables import Unit
from landgauge.sensors.opening import SceneBatch, open_scene, open_scenes
from landgauge.sensors.overrides import Overrides
from tests.sensors.products import WEST, pack, row, write_raster

VALUES = [0.08, 0.10, 0.25, 0.40]


def flight(folder, pattern="{}.tif", labels="Green,Red,RedEdge,NIR", values=VALUES, **options):
    options = {"dtype": "float32"} | options
    pairs = zip(labels.split(","), values, strict=True)
    return [write_raster(folder / pattern.format(label), value, **options) for label, value in pairs]


def pixel(scene, bands):
    return scene.read(bands)[:, 5, 5]


@pytest.mark.parametrize(
    ("pattern", "labels"),
    [
        ("farm_transparent_reflectance_{}.tif", "green,red,red edge,nir"),
        ("red_farm_B1_transparent_reflectance_{}.tif", "green,red,red_edge,nir"),
        ("result_{}.tif", "Green,Red,RedEdge,NIR"),
        ("{}.TIF", "Green,Red,RedEdge,NIR"),
        ("odm_orthophoto-{}-5cm.tiff", "GRE,RED,REG,NIR"),
        ("ortho_MS_{}.tif", "G,R,RE,NIR"),
    ],
)
def test_one_file_for_each_band_is_one_scene(tmp_path, pattern, labels):
    folder = tmp_path / "2024-06-15"
    files = flight(folder, pattern, labels)
    write_raster(folder / "dsm.tif", 312, dtype="float32")
    found = [
        open_scene(folder),
        open_scene(pack(folder, tmp_path / "2024-06-15.zip")),
        *open_scenes(files, Overrides()),
    ]
    found += SceneBatch(files).opened
    assert len(found) == 4
    for scene in found:
        assert_allclose(pixel(scene, "green,red,rededge,nir"), VALUES)
        assert scene.date == dt.date(2024, 6, 15)
        assert scene.unit is (Unit.REFLECTANCE if "reflectance" in pattern else Unit.UNCALIBRATED)


def test_stated_bands_follow_the_order_in_which_files_are_named(tmp_path):
    files = flight(tmp_path, labels="band2,band1", values=[0.4, 0.1])
    (scene,) = open_scenes(files, Overrides(bands=("nir", "red")))
    assert_allclose(pixel(scene, "red,nir"), [0.1, 0.4])


def test_flights_and_tiles_stay_apart(tmp_path):
    flight(tmp_path, "20240615_{}.tif")
    flight(tmp_path, "20240715_{}.tif", values=[0.1, 0.2, 0.3, 0.5])
    june, july = open_scenes(tmp_path, Overrides())
    assert_allclose([*pixel(june, ["red"]), *pixel(july, ["red"])], [0.1, 0.2])


@pytest.mark.parametrize(("layers", "step"), [((1, 2, 3, 4), 0), ((1,), 120)])
def test_scenes_named_like_bands_are_not_joined(tmp_path, layers, step):
    files = [write_raster(tmp_path / f"block_B{n}.tif", *layers, west=WEST + step * n) for n in (1, 2, 3)]
    assert [len(scene.bands) for scene in open_scenes(files, Overrides())] == [len(layers)] * 3


def test_bands_whose_edges_differ_are_read_in_place(tmp_path):
    write_raster(tmp_path / "red.tif", np.arange(1, 13))
    write_raster(tmp_path / "nir.tif", np.arange(102, 114), west=WEST + 10)
    red, nir = open_scene(tmp_path).read("red,nir")[:, 0]
    assert np.isnan(nir[0])
    assert_allclose(nir[1:] - red[1:], 100)


def test_a_drone_project_gives_its_bands_and_not_its_pictures(tmp_path):
    flight(tmp_path / "pix4d/4_index/reflectance", "farm_transparent_reflectance_{}.tif", "green,red,red edge,nir")
    mosaics = tmp_path / "pix4d/3_dsm_ortho/2_mosaic"
    flight(mosaics, "farm_transparent_mosaic_{}.tif", values=[1, 2, 3, 4], dtype="uint16")
    write_raster(mosaics / "farm_transparent_mosaic_group1.tif", 1, 2, 3, dtype="uint8")
    flight(tmp_path / "terra", "result_{}.tif")
    write_raster(tmp_path / "terra/result.tif", 1, 2, 3, dtype="uint8")
    for path in (tmp_path / "pix4d", tmp_path / "terra", tmp_path / "terra/*"):
        assert_allclose(pixel(open_scene(path), "red,nir"), [0.1, 0.4])


def test_each_bands_alpha_is_a_mask(tmp_path):
    for name, value in (("red", 1000), ("nir", 4000)):
        write_raster(tmp_path / f"mosaic_{name}.tif", value, row(0, rest=65535), alpha="YES")
    assert_allclose(open_scene(tmp_path).read("red,nir")[:, 0, :2], [[np.nan, 1000], [np.nan, 4000]])


@pytest.mark.parametrize(
    ("labels", "counts", "mask", "flags"),
    [
        ("B2,B3,B4,B8", [500, 800, 1000, 4000], "SCL", row(9, rest=4)),
        ("SR_B2,SR_B3,SR_B4,SR_B5", [9091, 10182, 10909, 21818], "QA_PIXEL", row(22280, rest=21824)),
    ],
)
def test_earth_engine_zips_follow_the_rules_of_its_stacks(tmp_path, labels, counts, mask, flags):
    flight(tmp_path / "bands", "download.{}.tif", f"{labels},{mask}", [*counts, flags], dtype="uint16")
    scene = open_scene(pack(tmp_path / "bands", tmp_path / "download.zip"))
    assert_allclose(pixel(scene, "blue,green,red,nir"), [0.05, 0.08, 0.10, 0.40], atol=2e-5)
    assert np.isnan(scene.read()[:, :, 0]).all()


def test_a_vrt_of_the_bands_is_not_a_second_scene(tmp_path):
    red, nir = flight(tmp_path, labels="red,nir", values=[0.1, 0.4])
    rasterio.shutil.copy(red, tmp_path / "stack.vrt", driver="VRT")
    text = (tmp_path / "stack.vrt").read_text()
    band = text[text.index("<VRTRasterBand") : text.index("</VRTDataset>")]
    second = band.replace('band="1"', 'band="2"').replace(red.name, nir.name)
    (tmp_path / "stack.vrt").write_text(text.replace(band, band + second))
    assert len(open_scenes(tmp_path, Overrides())) == 1
