"""The readers against real samples, which are not part of the repository."""

import shutil

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose

from landgauge.physics import variables
from landgauge.sensors.opening import open_scene, open_scenes
from landgauge.sensors.overrides import Overrides
from tests.sensors.products import SHARED, hyperion, needs_real_data

pytestmark = needs_real_data
SCENES = SHARED / "scenes"


@pytest.mark.parametrize(
    ("name", "row", "col", "red", "nir", "ndvi", "day"),
    [
        ("hls", 558, 207, 0.0241, 0.2060, 0.7905, "2021-09-07"),
        ("landsat8-c2-l2", 223, 313, 0.04431, 0.37494, 0.7886, "2019-12-01"),
        ("naip", 123, 81, 56, 146, 0.4455, "2020-04-15"),
        ("planetscope", 93, 168, 0.10444, 0.27544, 0.4501, "2017-08-31"),
        ("sentinel2-l2a-safe", 1761, 78, 0.0341, 0.4203, 0.8499, "2022-10-05"),
        ("sentinel2-l2a-stac", 281, 580, 0.3094, 0.3848, 0.1086, "2020-02-19"),
    ],
)
def test_worked_pixel(name, row, col, red, nir, ndvi, day):
    scene = open_scene(SCENES / name)
    found = scene.read("red,nir", (row, col, 1, 1)).ravel()
    assert_allclose(found, [red, nir], atol=1e-5)
    assert_allclose(variables.ndvi(red=found[0], nir=found[1]), ndvi, atol=1e-4)
    assert scene.date.isoformat() == day


def stored(name, pattern, window):
    with rasterio.open(next((SCENES / name).rglob(pattern))) as source:
        return source.read(window=window).astype(np.float64)


def sentinel2_reference(name, nir, offset, classes_step):
    """Reflectance of the top-left 1024 pixels square, in float64."""
    window = ((0, 1024), (0, 1024))
    numbers = np.concatenate([stored(name, f"*{code}*", window) for code in ("B02", "B03", "B04", nir)])
    classes = stored(name, "*SCL*", window)[0].repeat(classes_step, 0).repeat(classes_step, 1)[:1024, :1024]
    return (
        np.where(np.isin(numbers, (0, 65535)) | np.isin(classes, (0, 1, 3, 8, 9, 10)), np.nan, numbers + offset) / 1e4
    )


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("sentinel2-l2a-safe", lambda name: sentinel2_reference(name, "B8A", -1000, 1)),
        ("sentinel2-l2a-stac", lambda name: sentinel2_reference(name, "B08", 0, 2)),
        ("naip", lambda name: stored(name, "*.tif", None)[[2, 1, 0, 3]] / 255),
    ],
)
def test_indices_agree_with_float64(name, reference):
    b, g, r, n = reference(name)
    scene = open_scene(SCENES / name, scale=1 / 255 if name == "naip" else None)
    blue, green, red, nir = scene.read(window=(0, 0, *b.shape))
    for found, numerator, denominator, least in [
        (variables.ndvi(red=red, nir=nir), n - r, n + r, 0),
        (variables.gndvi(green=green, nir=nir), n - g, n + g, 0),
        (variables.ndwi(green=green, nir=nir), g - n, g + n, 0),
        (variables.savi(red=red, nir=nir), 1.5 * (n - r), n + r + 0.5, 0),
        (variables.evi(blue=blue, red=red, nir=nir), 2.5 * (n - r), n + 6 * r - 7.5 * b + 1, 0.101),
    ]:
        assert np.isnan(found[np.isnan(denominator)]).all()
        defined = (denominator > least + 1e-9) & (abs(numerator) < 1.99 * denominator)
        assert defined.sum() > 10_000
        assert_allclose(found[defined], numerator[defined] / denominator[defined], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "clear"), [("hls", 881_918), ("landsat8-c2-l2", 21_334), ("planetscope", 40_635), ("naip", 204 * 266)]
)
def test_clear_pixel_counts(name, clear):
    assert np.isfinite(open_scene(SCENES / name).read("red")).sum() == clear


@pytest.mark.parametrize("pattern", ["*/*.SAFE", "*/*.SAFE/MTD*", "*/*MTL.*", "*/*.json", "*/*AnalyticMS.tif"])
def test_a_products_own_files_open_it(pattern):
    for path in SCENES.glob(pattern):
        scene, whole = open_scene(path), open_scene(SCENES / path.relative_to(SCENES).parts[0])
        assert (scene.sensor, scene.acquired, scene.grid) == (whole.sensor, whole.acquired, whole.grid)
        assert [band.scale for band in scene.bands] == [band.scale for band in whole.bands]


@pytest.mark.parametrize(
    ("name", "time", "elevation"),
    [
        ("EO1H0420342016268110PF_MTL_L1T.TXT", "2016-09-24", 28.8),
        ("EO1H1430452010208110Kt_MTL_L1GST.TXT", "2010-07-27", 64.6),
    ],
)
def test_hyperion_metadata(tmp_path, name, time, elevation):
    hyperion(tmp_path, name=name[:22], level=name[27:-4], numbers=[10])
    scene = open_scene(shutil.copyfile(SHARED / "hyperion-mtl" / name, tmp_path / name))
    distance = 1 - 0.01672 * np.cos(0.017202 * (int(name[14:17]) - 4))
    expected = np.pi * 1000 / 40 * distance**2 / (1994.52 * np.sin(np.radians(elevation)))
    assert_allclose(scene.read("band10")[0, 1], expected, rtol=2e-3)
    assert scene.date.isoformat() == time


def test_envi_images_beside_their_labels():
    first, _ = open_scenes(SHARED / "change-taizhou", Overrides())
    numbers = np.fromfile(SHARED / "change-taizhou" / "2000TM", np.uint8).reshape(6, 400, 400)
    assert (first.read() == numbers[:4]).all()


def test_wavelengths_from_tags_and_from_a_table():
    tagged = open_scene(SHARED / "aviris-indian-pines")
    listed = open_scene(tagged.path, wavelengths=tagged.path / "bands.csv")
    assert [band.wavelength_nm for band in listed.bands] == [band.wavelength_nm for band in tagged.bands]
    ankara = SHARED / "hyperion-ankara"
    assert open_scene(next(ankara.glob("*.tif")), wavelengths=ankara / "bands.csv").bands[0].wavelength_nm == 457


def test_a_folder_of_chips():
    assert len(open_scenes(SHARED / "canopy-neon-plots" / "image", Overrides())) == 84


@needs_real_data
def test_envi_band_names_give_the_date_of_their_landsat_product():
    assert str(open_scene(SHARED / "change-taizhou/2003TM").date) == "2003-02-06"
