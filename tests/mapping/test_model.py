"""`load_model(...).predict` gives what `map` writes, for every kind of model."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from rasterio.windows import Window
from safetensors.torch import load_file

import landgauge
from landgauge import LandgaugeError
from landgauge.height.predict import PredictedHeights
from tests.rasters import placed, read, write_scene

SAMPLES = Path(__file__).parents[1] / "stored/format-1"
SCENE = SAMPLES / "scene.tif"
HEIGHT = SAMPLES / "height.safetensors"
COVER = SAMPLES / "cover.safetensors"
ENCODER = SAMPLES / "encoder.safetensors"
FLOAT32 = {"device": "cpu", "precision": "float32"}


@pytest.fixture(scope="module")
def height_model():
    return landgauge.load_model(HEIGHT, **FLOAT32)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("written") / "map.tif"
    landgauge.map(SCENE, path, model=HEIGHT, **FLOAT32)
    return read(path)


def test_a_height_model_describes_itself(height_model, written):
    scene = landgauge.open_scene(SCENE)
    assert (height_model.kind, height_model.bands) == ("height", ("red", "green", "blue", "nir"))
    assert height_model.unit == scene.unit
    assert height_model.pixel_size_m == pytest.approx(scene.grid.transform.a, rel=0.01)
    assert height_model.variables == tuple(written)
    assert repr(height_model).startswith("<Model height.safetensors: height, 4 bands")


@pytest.mark.parametrize(
    "given", [str, lambda path: [path], landgauge.open_scene, lambda path: landgauge.open_scene(path).to_xarray()]
)
def test_a_prediction_equals_the_map(height_model, written, given):
    predicted = height_model.predict(given(SCENE))
    assert list(predicted) == list(written)
    for name, values in written.items():
        np.testing.assert_array_equal(predicted[name], values, name, strict=True)


def test_a_window_is_that_part_of_the_whole_map(height_model, monkeypatch):
    monkeypatch.setattr(PredictedHeights, "block_shape", (32, 32))
    whole = height_model.predict(SCENE)["height"]
    for window in [(5, 20, 30, 17), Window(20, 5, 17, 30)]:
        np.testing.assert_array_equal(height_model.predict(SCENE, window)["height"], whole[5:35, 20:37])
    overhanging = height_model.predict(SCENE, (-2, 0, 10, 10))["height"]
    assert np.isnan(overhanging[:2]).all()
    np.testing.assert_array_equal(overhanging[2:], whole[:8, :10])


def test_a_plain_array_is_read_in_its_stated_order(height_model, written):
    array = landgauge.open_scene(SCENE).read("nir,blue,red,green")
    predicted = height_model.predict(array, bands="nir,blue,red,green")
    for name in ("evi", "height", "agb"):
        np.testing.assert_array_equal(predicted[name], written[name])
    assert np.nanmin(predicted["remoteness"]) == 1


def test_the_options_of_map_apply(height_model, written):
    predicted = height_model.predict(SCENE, variables="carbon", carbon_fraction=0.25)
    assert "ndvi" not in predicted
    np.testing.assert_allclose(predicted["carbon"], 0.25 * written["agb"], rtol=1e-6)
    with pytest.raises(TypeError, match="'cog'"):
        height_model.predict(SCENE, cog=True)


def test_what_cannot_be_predicted_is_refused(height_model, tmp_path):
    array = landgauge.open_scene(SCENE).read()
    with rasterio.open(SCENE) as source:
        coarse = write_scene(tmp_path / "coarse.tif", source.read(), transform=placed(5 * source.res[0]))
    for arguments, options, message in [
        ([array], {}, "which band is which"),
        ([array.transpose(1, 2, 0)], {"bands": "blue,green,red,nir"}, r"\(band, row, column\)"),
        ([array * 10_000], {"bands": "blue,green,red,nir"}, "the array"),
        ([coarse], {}, "Train a model at this pixel size"),
        ([SCENE, (9000, 0, 8, 8)], {}, "lies outside"),
    ]:
        with pytest.raises(LandgaugeError, match=message):
            height_model.predict(*arguments, **options)
    with pytest.raises(LandgaugeError, match="says where it lies"):
        landgauge.load_model(COVER).predict(array)
    with pytest.raises(LandgaugeError, match="not a landgauge model"):
        landgauge.load_model(SCENE)


@pytest.mark.parametrize(("path", "scene"), [(HEIGHT, SCENE), (COVER, SAMPLES / "scenes")])
def test_the_module_keeps_its_stored_weights_through_a_prediction(path, scene):
    model = landgauge.load_model(path, **FLOAT32)
    model.predict(scene)
    stored = {name: tensor for name, tensor in load_file(path).items() if not name.startswith("ground.")}
    assert not model.module.training
    torch.testing.assert_close(dict(model.module.state_dict()), stored, rtol=0, atol=0)
    assert all(weight.requires_grad for weight in model.module.parameters())


def test_a_trained_module_changes_the_prediction(written, tmp_path):
    copy = shutil.copy(HEIGHT, tmp_path)
    model = landgauge.load_model(copy, **FLOAT32)
    Path(copy).unlink()
    image = torch.from_numpy(landgauge.open_scene(SCENE).read(model.bands, (0, 0, 32, 32)))[None]
    (-model.module(image)["height"].mean()).backward()
    torch.optim.Adam(model.module.parameters(), 1e-3).step()
    assert np.nanmean(model.predict(SCENE)["height"]) > np.nanmean(written["height"])


def test_threads_share_one_model(height_model, written):
    with ThreadPoolExecutor(4) as pool:
        for predicted in pool.map(height_model.predict, [SCENE] * 4):
            np.testing.assert_array_equal(predicted["height"], written["height"])


def test_a_tasks_model_gives_the_codes_of_its_map(tmp_path):
    landgauge.map(SAMPLES / "scenes", tmp_path / "map.tif", model=COVER, **FLOAT32)
    with rasterio.open(tmp_path / "map.tif") as file:
        codes = file.read(1, masked=True)
    model = landgauge.load_model(COVER, **FLOAT32)
    assert (model.kind, model.variables) == ("task", ("class",))
    scenes = [landgauge.open_scene(path) for path in sorted((SAMPLES / "scenes").iterdir())]
    for given in (scenes, [scene.to_xarray() for scene in scenes]):
        np.testing.assert_array_equal(model.predict(given)["class"].filled(), codes.filled(), strict=True)
    assert set(codes.compressed()) <= set(model.classes)
    part = model.predict(scenes, (-1, 3, 11, 20))["class"]
    assert part.mask[0].all()
    np.testing.assert_array_equal(part[1:], codes[:10, 3:23])


def test_an_encoder_gives_each_pixel_the_features_of_its_patch(tmp_path):
    model = landgauge.load_model(ENCODER, **FLOAT32)
    size = model.description.sensing.size
    patch = model.module.encoder.patch
    with rasterio.open(SAMPLES / "scenes/2004-05-10.tif") as source:
        numbers = source.read()[:, :size, :size]
    side_m = size * model.pixel_size_m
    on_a_cell = placed(model.pixel_size_m, 480_000 // side_m * side_m, 4_800_000 // side_m * side_m)
    scene = landgauge.open_scene(write_scene(tmp_path / "undated.tif", numbers, transform=on_a_cell))
    features = model.predict(scene)["features"]
    assert (model.kind, model.variables) == ("encoder", ("features",))
    assert features.shape == (model.module.encoder.width, size, size)

    with torch.no_grad():
        image, _ = model.module.normaliser(torch.from_numpy(scene.read(model.bands))[None])
        tokens = model.module.encoder(image).grid[0].numpy()
    centre = size // 2  # where the windows that overlap the cell's own have almost no weight
    expected = tokens[centre // patch, centre // patch]
    np.testing.assert_allclose(features[:, centre, centre], expected, atol=0.05 * abs(expected).max())
