import errno
import json

import numpy as np
import onnxruntime
import pytest

import landgauge
from landgauge import LandgaugeError
from tests.rasters import placed, read, write

RGBN = ["red", "green", "blue", "nir"]


def opened(model, folder):
    landgauge.export(model, folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [output.name for output in session.get_outputs()]

    def run(images):
        return dict(zip(names, session.run(None, {"image": images}), strict=True))

    return run, session.get_modelmeta().custom_metadata_map


def mapped(model, folder, image, grid):
    scene = write(folder / "scene.tif", image, names=RGBN, crs=grid.crs, transform=grid.transform)
    landgauge.map(scene, folder / "map.tif", model=model, precision="float32", scale=1, overwrite=True)
    return read(folder / "map.tif")


@pytest.fixture(scope="module")
def clear(site):
    """The scene with its clouds filled, and its grid."""
    scene = landgauge.open_scene(site / "scene.tif")
    return np.nan_to_num(scene.read(RGBN), nan=0.1), scene.grid


def test_onnx_agrees_with_map_at_any_size(model, clear, tmp_path):
    (run, metadata), (image, grid) = opened(model, tmp_path), clear
    assert (json.loads(metadata["bands"]), metadata["unit"], metadata["pixel_size_m"]) == (RGBN, "reflectance", "1.0")
    assert json.loads(metadata["tiling"])["window"] is None
    units = {"height": "m", "agb": "t/ha", "carbon": "t C/ha", "height_low": "m", "height_high": "m"}
    assert json.loads(metadata["outputs"]) == units
    for rows, cols in [(9, 21), (201, 150)]:
        found, expected = run(image[None, :, :rows, :cols]), mapped(model, tmp_path, image[:, :rows, :cols], grid)
        for name in ("height", "agb", "carbon"):
            np.testing.assert_allclose(found[name][0], expected[name], atol=2e-3, rtol=1e-3)
    at_home = (expected["unfamiliar"] == 0) & (expected["remoteness"] == 0)
    assert at_home.mean() > 0.5
    for name in ("height_low", "height_high"):
        np.testing.assert_allclose(found[name][0][at_home], expected[name][at_home], atol=2e-3)

    holed = image[:, :201, :150].copy()
    holed[2, :10, :10] = np.nan
    both = run(np.stack([holed, image[:, :201, :150]]))["height"]
    np.testing.assert_array_equal(np.isnan(both[0]), np.isnan(holed[2]))
    np.testing.assert_allclose(both[0, 100:], mapped(model, tmp_path, holed, grid)["height"][100:], atol=2e-3)
    np.testing.assert_allclose(both[1], expected["height"], atol=2e-3)


def test_a_network_of_one_window_size_says_how_to_tile(train_tiny, clear, tmp_path):
    train_tiny(tmp_path / "model", baseline="swin", steps=1, batch_size=1)
    (run, metadata), (image, grid) = opened(tmp_path / "model", tmp_path), clear
    assert json.loads(metadata["tiling"]) == {"window": 224, "stride": 112, "margin": 56}
    expected = mapped(tmp_path / "model", tmp_path, image, grid)["height"]
    found = run(image[None, :, 56:280, 56:280])["height"][0]
    np.testing.assert_allclose(found[56:168, 56:168], expected[112:224, 112:224], atol=2e-3)


def test_export_refuses_bad_input(model, tmp_path):
    scene = write(tmp_path / "scene.tif", np.ones((2, 2)), transform=placed())
    for source, target, message in [(model, model, "one of the inputs"), (scene, "a.onnx", "not a landgauge model")]:
        with pytest.raises(LandgaugeError, match=message):
            landgauge.export(source, tmp_path / target, overwrite=True)


def test_export_explains_a_full_disk(model, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("landgauge.height.export_onnx.to_onnx", lambda *_: (b"graph", {}))
    monkeypatch.setattr("pathlib.Path.write_bytes", full)
    with pytest.raises(LandgaugeError, match=r"Cannot write .*a\.onnx: No space left on device\. Free"):
        landgauge.export(model, tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())
