from dataclasses import replace

import numpy as np
import pytest
import rasterio
import torch

import landgauge
from landgauge import LandgaugeError
from landgauge.height.predict import PredictedHeights, Predictor
from landgauge.models.spec import BANDS, Tiling
from tests.rasters import BGRN, placed, read, write, write_scene


@pytest.fixture(scope="module")
def numbers(site):
    with rasterio.open(site / "scene.tif") as source:
        return source.read()


@pytest.fixture(scope="module")
def reference(site, model):
    landgauge.map(site / "scene.tif", site / "reference.tif", model=model)
    return read(site / "reference.tif")


def test_a_model_maps_all_eight_with_one_footprint(reference, numbers):
    assert list(reference)[:8] == ["ndvi", "gndvi", "savi", "evi", "ndwi", "height", "agb", "carbon"]
    for band in reference.values():
        np.testing.assert_array_equal(np.isnan(band), numbers[0] == 0)
    np.testing.assert_allclose(reference["carbon"], 0.47 * reference["agb"], rtol=1e-6)
    assert np.nanmin(reference["height"]) >= 0
    assert np.nansum(reference["agb"]) > np.nansum(0.067 * reference["height"] ** 2.58)  # the formula is convex


def test_the_token_grid_does_not_show(reference):
    for height in (reference["height"], reference["height"].T):
        steps = np.nanmean(abs(np.diff(height))[:, :-3].reshape(-1, 4), axis=0)
        assert steps[3] < 1.1 * steps[:3].max()


def test_bands_are_matched_by_name(reference, numbers, model, tmp_path):
    scene = write_scene(tmp_path / "scene.tif", numbers[::-1], names=BGRN[::-1], transform=placed(1))
    landgauge.map(scene, tmp_path / "map.tif", model=model)
    np.testing.assert_array_equal(read(tmp_path / "map.tif")["height"], reference["height"])


def test_moving_the_windows_leaves_the_map_alone(reference, site, model, tmp_path, monkeypatch):
    monkeypatch.setattr(PredictedHeights, "block_shape", (256, 256))
    landgauge.map(site / "scene.tif", tmp_path / "small.tif", model=model)
    landgauge.map(site / "scene.tif", tmp_path / "part.tif", model=model, aoi="500037,5199800,500200,5199979")
    allowed = 0.05 * landgauge.info(model)["validation"]["height"]["mae"]
    assert np.nanmean(abs(read(tmp_path / "small.tif")["height"] - reference["height"])[:, 252:260]) < allowed
    assert np.nanmean(abs(read(tmp_path / "part.tif")["height"] - reference["height"][21:200, 37:200])) < allowed


@pytest.mark.parametrize(
    "tiling", [Tiling(stride=16, margin=16, fixed=False), Tiling(stride=112, margin=56, fixed=True)]
)
@pytest.mark.parametrize("shape", [(600, 1700), (24, 4)])
def test_tiled_filtering_equals_untiled(model, tmp_path, tiling, shape):
    def mean_filter(image):
        return {"height": torch.nn.functional.avg_pool2d(image[:, :3], 5, 1, 2)}

    loaded = Predictor.load(model, precision="float32")
    network = replace(loaded.network, network=mean_filter, tiling=tiling)
    predictor = replace(loaded, network=network, description=loaded.description.model_copy(update={"tiling": tiling}))
    ramp = np.random.default_rng(0).random(shape, np.float32) + np.arange(shape[1], dtype=np.float32) / 100
    scene = landgauge.open_scene(write(tmp_path / "ramp.tif", [ramp] * 4, names=BGRN))
    result = predictor.predict(lambda window: scene.read(BANDS, window), scene.grid, scene.grid.window)
    expected = np.lib.stride_tricks.sliding_window_view(np.pad(ramp, 2, "symmetric"), (5, 5)).mean(axis=(2, 3))
    np.testing.assert_allclose(result["height"], expected, atol=1e-4)


def test_a_finer_scene_is_resampled_for_the_model(reference, numbers, model, tmp_path, monkeypatch):
    monkeypatch.setattr(PredictedHeights, "block_shape", (256, 512))
    scene = write_scene(tmp_path / "fine.tif", numbers.repeat(3, 1).repeat(3, 2), transform=placed(1 / 3))
    landgauge.map(scene, tmp_path / "map.tif", model=model)
    height = read(tmp_path / "map.tif")["height"]
    assert np.isnan(height).sum() == 9 * (numbers[0] == 0).sum()
    assert np.nanmean(abs(height[1::3, 1::3] - reference["height"])) < 0.1


def test_a_cloud_does_not_lower_the_trees_around_it(reference, numbers, model, tmp_path):
    rows, cols = np.indices(numbers.shape[1:])
    clouded = np.where((rows // 40 + cols // 40) % 3 == 0, 0, numbers).astype(np.uint16)
    landgauge.map(write_scene(tmp_path / "scene.tif", clouded, transform=placed(1)), tmp_path / "map.tif", model=model)
    height = read(tmp_path / "map.tif")["height"]
    clear = ~np.isnan(height)
    assert height[clear].mean() == pytest.approx(reference["height"][clear].mean(), rel=0.04)


def test_bfloat16_stays_near_float32(reference, site, model, tmp_path):
    landgauge.map(
        site / "scene.tif", tmp_path / "map.tif", model=model, precision="bfloat16", aoi="500000,5199904,500096,5200000"
    )
    assert np.nanmean(abs(read(tmp_path / "map.tif")["height"] - reference["height"][:96, :96])) < 0.1


def test_the_allometry_can_change_after_training(reference, site, model, tmp_path):
    landgauge.map(site / "scene.tif", tmp_path / "map.tif", model=model, agb_a=0.134, agb_b=2.58, variables="agb")
    np.testing.assert_allclose(read(tmp_path / "map.tif")["agb"], 2 * reference["agb"], rtol=1e-5)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ({"names": ("blue", "green", "red", "swir16")}, "no band known as nir"),
        ({"scale": None}, "is uncalibrated.*--scale"),
        ({"scale": 1e-8}, "typical values"),
        ({"transform": placed(10)}, "10 m pixels"),
    ],
)
def test_a_scene_that_does_not_fit_is_refused(model, tmp_path, file, message):
    with pytest.raises(LandgaugeError, match=rf"scene\.tif.*{message}"):
        landgauge.map(
            write_scene(tmp_path / "scene.tif", **{"transform": placed(1), **file}), tmp_path / "map.tif", model=model
        )
    assert [path.name for path in tmp_path.iterdir()] == ["scene.tif"]
