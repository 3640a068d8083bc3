import datetime as dt

import numpy as np
import pytest
from numpy.testing import assert_allclose

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit, ndvi
from landgauge.sensors.opening import open_scene
from landgauge.sensors.quality import CLEAR, CLOUD, MISSING
from tests.sensors.products import row, sentinel2, sentinel2_item

DECLARED = {"raster:bands": [{"scale": 0.0001, "offset": -0.1, "nodata": 0}]}
REMOVED = {"red": 500, "nir": 4000}


@pytest.mark.parametrize("level", ["L1C", "L2A"])
@pytest.mark.parametrize(
    ("options", "offset"),
    [({}, -0.1), ({"baseline": "05.00", "day": "20180413"}, -0.1), ({"baseline": "03.01", **REMOVED}, 0)],
)
def test_the_offset_follows_the_baseline_and_not_the_date(tmp_path, level, options, offset):
    scene = open_scene(sentinel2(tmp_path, level=level, **options))
    red, nir = scene.read("red,nir")[:, -1, -1]
    assert_allclose([red, ndvi(red=red, nir=nir)], [0.05, 0.35 / 0.45], rtol=1e-6)
    assert f"offset is {offset} " in scene.notes[0]
    assert scene.sensor == f"Sentinel-2 {level}"
    assert scene.unit is (Unit.SURFACE if level == "L2A" else Unit.TOP_OF_ATMOSPHERE)


@pytest.mark.parametrize(
    "catalogue",
    [
        pytest.param({"fields": DECLARED}, id="Earth Search, collection 1"),
        pytest.param({"fields": DECLARED, "earthsearch:boa_offset_applied": True, **REMOVED}, id="Earth Search"),
        pytest.param({"keys": ("B04", "B08", "SCL")}, id="Planetary Computer"),
        pytest.param({"keys": ("B04", "B08", "SCL"), "baseline": "02.12", **REMOVED}, id="Planetary Computer, old"),
        pytest.param(
            {"keys": ("B04_10m", "B08_10m", "SCL_20m"), "baseline": None, "fields": {"raster:offset": -0.1}},
            id="Copernicus",
        ),
        pytest.param({"baseline": None, "processing:version": "05.11"}, id="only a version"),
    ],
)
def test_every_catalogue_gives_the_same_reflectance(tmp_path, catalogue):
    scene = open_scene(sentinel2_item(tmp_path, **catalogue))
    assert_allclose(scene.read("red,nir")[:, 0, :2], [[np.nan, 0.05], [np.nan, 0.4]], rtol=1e-6)
    assert scene.acquired == dt.datetime(2022, 4, 13, 10, 49, tzinfo=dt.UTC)
    assert len(scene.notes) == 1


@pytest.mark.parametrize(
    ("flag", "red", "expected"),
    [
        (None, 500, 0.05),
        (False, 500, 0.05),
        (False, row(1500, 300, rest=1500), 0.15),  # bright ground beside a little forest
        (None, row(1500, 300, rest=1500), 0.05),
        (False, row(0, 0, 0, 0, 850, 850, rest=1500), 0.05),  # fill, and water that is slightly negative
    ],
)
def test_an_offset_removed_in_silence_is_not_taken_off_again(tmp_path, flag, red, expected):
    item = sentinel2_item(tmp_path, fields=DECLARED, red=red, **{"earthsearch:boa_offset_applied": flag})
    assert_allclose(open_scene(item).read("red")[0, -1], expected, rtol=1e-6)


def test_an_item_with_no_offset_and_no_baseline_is_refused(tmp_path):
    with pytest.raises(LandgaugeError, match=r"item\.json gives neither an offset nor a processing baseline"):
        open_scene(sentinel2_item(tmp_path, baseline=None))


def test_coarse_bands_are_repeated_onto_the_finest_grid(tmp_path):
    scene = open_scene(sentinel2(tmp_path))
    assert scene.grid.shape == (12, 12)
    assert [band.name for band in scene.bands] == ["coastal", "blue", "green", "red", "nir", "nir08", "swir16"]
    assert_allclose(scene.read("swir16")[0], row(0.1, 0.1, rest=0.2), rtol=1e-6)


def test_fill_and_saturation_are_masked_before_the_offset(tmp_path):
    scene = open_scene(sentinel2(tmp_path, red=row(0, 65535, 900, rest=1500)))
    assert_allclose(scene.read("red")[0, :3], [np.nan, np.nan, -0.01], rtol=1e-6)


def test_scene_classes_separate_missing_from_cloud(tmp_path):
    scene = open_scene(sentinel2(tmp_path, scl=np.arange(36).reshape(6, 6) % 12))
    states = scene.quality[0].states(scene.grid)[::2, ::2].ravel()[:12]
    assert states.tolist() == [MISSING, MISSING, CLEAR, CLOUD, *[CLEAR] * 4, CLOUD, CLOUD, CLOUD, CLEAR]


@pytest.mark.parametrize(
    ("options", "masked"),
    [
        ({"classes": ([[1, 0], [0, 0]], [[0, 1], [0, 0]], [[0, 0], [1, 0]])}, [[True, True], [False, False]]),
        ({"baseline": "02.09"}, [[True, False], [False, False]]),
    ],
)
def test_l1c_masks_cloud_and_cirrus_but_not_snow(tmp_path, options, masked):
    scene = open_scene(sentinel2(tmp_path, level="L1C", **options))
    assert (np.isnan(scene.read("red")) == np.kron(masked, np.ones((6, 6)))).all()


def test_nir_falls_back_to_b8a_and_says_so(tmp_path):
    sentinel2(tmp_path)
    next(tmp_path.rglob("*B08_10m.jp2")).unlink()
    scene = open_scene(tmp_path)
    assert_allclose(scene.read("nir"), 0.42, rtol=1e-6)
    assert "nir is read from nir08" in scene.notes[1]


def test_a_band_file_opens_its_product(tmp_path):
    sentinel2(tmp_path / "safe")
    sentinel2_item(tmp_path / "stac")
    for file in (next(tmp_path.rglob("*B04_10m.jp2")), tmp_path / "stac" / "B04.tif"):
        assert open_scene(file).sensor == "Sentinel-2 L2A"
