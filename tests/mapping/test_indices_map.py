import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
from affine import Affine
from matplotlib.image import imread
from rasterio.shutil import copy

import landgauge
from landgauge import LandgaugeError
from tests.rasters import BGRN, SHARED, flat, needs_shared, placed, read, write, write_scene


@pytest.mark.parametrize("shape", [(300, 1300), (24, 4)])
def test_indices_match_float64_on_the_scenes_grid(tmp_path, shape):
    numbers = np.random.default_rng(0).integers(1001, 3000, (4, *shape), np.uint16)
    numbers[:, :3, :2] = 0
    landgauge.map(write_scene(tmp_path / "scene.tif", numbers), tmp_path / "map.tif", offset=-0.1)
    blue, green, red, nir = np.where(numbers == 0, np.nan, (numbers - 1000.0) / 10000)
    denominator = nir + 6 * red - 7.5 * blue + 1
    evi = 2.5 * (nir - red) / np.where(denominator > 0.1, denominator, np.nan)
    expected = {
        "ndvi": (nir - red) / (nir + red),
        "gndvi": (nir - green) / (nir + green),
        "savi": 1.5 * (nir - red) / (nir + red + 0.5),
        "evi": np.where(abs(evi) <= 2, evi, np.nan),
        "ndwi": (green - nir) / (green + nir),
    }
    bands = read(tmp_path / "map.tif")
    assert list(bands) == list(expected)
    for name, values in expected.items():
        both = ~np.isnan(values + bands[name])
        assert (np.isnan(values) != np.isnan(bands[name])).mean() < 1e-4  # rounding decides at EVI's limits
        np.testing.assert_allclose(bands[name][both], values[both], atol=1e-5)
    with rasterio.open(tmp_path / "map.tif") as result:
        assert (result.transform, result.shape) == (placed(), shape)


@needs_shared
@pytest.mark.parametrize(
    ("folder", "row", "col", "ndvi"),
    [
        ("naip", 123, 81, 0.4455),
        ("planetscope", 93, 168, 0.4501),
        ("landsat8-c2-l2", 223, 313, 0.7886),
        ("sentinel2-l2a-safe", 1761, 78, 0.8499),
        ("hls", 558, 207, 0.7905),
        ("sentinel2-l2a-stac", 281, 580, 0.1086),
    ],
)
def test_worked_pixels_of_real_products(tmp_path, folder, row, col, ndvi):
    landgauge.map(SHARED / "scenes" / folder, tmp_path / "map.tif")
    assert read(tmp_path / "map.tif")["ndvi"][row, col] == pytest.approx(ndvi, abs=5e-5)


def test_counts_give_the_ratios_and_say_why_not_the_rest(tmp_path):
    scene = write_scene(tmp_path / "scene.tif", scale=None)
    result = landgauge.map(scene, tmp_path / "map.tif")
    assert result["variables"] == ["ndvi", "gndvi", "ndwi"]
    assert "--scale" in result["notes"][-1]
    with pytest.raises(LandgaugeError, match=r"EVI.*--scale"):
        landgauge.map(scene, tmp_path / "evi.tif", variables="evi")


@pytest.mark.parametrize("options", [{"scale": 1}, {"scale": 0.0001, "offset": -1}, {"scale": 0.0001, "offset": -0.15}])
def test_a_scale_that_cannot_give_reflectance_is_refused(tmp_path, options):
    with pytest.raises(LandgaugeError, match="reflectance runs from 0 to 1"):
        landgauge.map(write_scene(tmp_path / "scene.tif", scale=None), tmp_path / "map.tif", **options)


def test_band_order_is_never_guessed(tmp_path):
    scene = write(tmp_path / "scene.tif", flat(1000, 800, 500, 4000))
    with pytest.raises(LandgaugeError, match=r"scene\.tif.*--bands"):
        landgauge.map(scene, tmp_path / "map.tif")
    landgauge.map(scene, tmp_path / "map.tif", bands="Red, Green, Blue, NIR")
    np.testing.assert_allclose(read(tmp_path / "map.tif")["ndvi"], 0.6)


def test_a_south_up_scene_is_mapped_north_up(tmp_path):
    numbers = np.array([[[1, 1], [1, 1]], [[3, 7], [9, 19]]], np.uint16)
    scene = write(tmp_path / "scene.tif", numbers, names=("red", "nir"), transform=Affine(10, 0, 0, 0, 10, 0))
    landgauge.map(scene, tmp_path / "map.tif", variables="ndvi")
    with rasterio.open(tmp_path / "map.tif") as result:
        assert result.transform == Affine(10, 0, 0, 0, -10, 20)
        np.testing.assert_allclose(result.read(1), [[0.8, 0.9], [0.5, 0.75]])


@pytest.mark.filterwarnings("error")
def test_a_sound_scene_raises_no_warning(tmp_path):
    assert landgauge.map(write_scene(tmp_path / "a.tif"), tmp_path / "map.tif")["notes"] == []


def test_a_rotated_scene_keeps_its_grid(tmp_path):
    turned = placed() @ Affine.rotation(45)
    landgauge.map(write_scene(tmp_path / "scene.tif", transform=turned), tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as result:
        assert result.transform.almost_equals(turned)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_a_scene_with_no_place_is_refused(tmp_path):
    with pytest.raises(LandgaugeError, match="not on a map grid"):
        landgauge.map(write_scene(tmp_path / "scene.tif", crs=None, transform=Affine.identity()), tmp_path / "map.tif")


def test_an_own_index_and_a_preview(tmp_path):
    scene = write_scene(tmp_path / "scene.tif")
    landgauge.map(scene, tmp_path / "map.tif", variables="ndvi", index={"ratio": "nir / red"}, preview=True)
    assert {name: band[0, 0] for name, band in read(tmp_path / "map.tif").items()} == pytest.approx(
        {"ndvi": 0.6, "ratio": 4}
    )
    assert imread(tmp_path / "map.png").std() > 0.05
    with pytest.raises(LandgaugeError, match="swir16"):
        landgauge.map(scene, tmp_path / "other.tif", index="ndmi=nir-swir16")


def test_outputs_never_replace_inputs_or_earlier_work(tmp_path):
    scene = write_scene(tmp_path / "scene.tif")
    with pytest.raises(LandgaugeError, match="one of the inputs"):
        landgauge.map(scene, scene, overwrite=True)
    landgauge.map(scene, tmp_path / "map.tif")
    with pytest.raises(LandgaugeError, match="--overwrite"):
        landgauge.map(scene, tmp_path / "map.tif")


@pytest.mark.skipif(sys.platform != "linux", reason="counts the bytes read through /proc")
@pytest.mark.parametrize(
    "layout",
    [
        {"compress": "deflate", "blockysize": 7},
        {"compress": "deflate", "tiled": True, "blockxsize": 400, "blockysize": 400},
        {"compress": "deflate", "tiled": True, "blockxsize": 512, "blockysize": 512},
        {"driver": "JP2OpenJPEG", "blockxsize": 640, "blockysize": 640, "quality": 100, "reversible": True},
    ],
    ids=["striped", "odd tiles", "tiles", "jpeg 2000"],
)
@pytest.mark.parametrize("through_vrt", [False, True])
def test_each_stored_block_is_read_once(tmp_path, layout, through_vrt):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    numbers = np.random.default_rng(0).integers(1, 4000, (4, 900, 4200), np.uint16)
    scene = write(tmp_path / ("scene.jp2" if "driver" in layout else "scene.tif"), numbers, **layout)
    landgauge.map(write_scene(tmp_path / "warm.tif"), tmp_path / "warm-map.tif")  # imports read files too
    copy(scene, tmp_path / "scene.vrt", driver="VRT")
    before = bytes_read()
    landgauge.map(tmp_path / "scene.vrt" if through_vrt else scene, tmp_path / "map.tif", bands=BGRN)
    assert bytes_read() - before < 1.15 * scene.stat().st_size
