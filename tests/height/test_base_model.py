from contextlib import nullcontext

import numpy as np
import pytest
from safetensors.torch import load_file

import landgauge
from landgauge import LandgaugeError
from landgauge.height.validation import SeenPixels
from landgauge.measurements.rasters import TargetRaster
from landgauge.models.spec import read_spec
from tests.rasters import BGRN, flat, placed, read, read_band, write, write_scene


@pytest.fixture(scope="module")
def extended(site, model, tmp_path_factory):
    """A folder with a model that also maps near-infrared in percent, learned on the north half of the scene."""
    folder, scene = tmp_path_factory.mktemp("extended"), landgauge.open_scene(site / "scene.tif")
    percent, where = scene.read("nir") * 100, {"crs": scene.grid.crs, "transform": scene.grid.transform}
    write(folder / "north.tif", percent[:160], unit="%", **where)
    write(folder / "all.tif", percent, **where)
    landgauge.train(
        from_=model, image=site / "scene.tif", target=f"glow={folder / 'north.tif'}", output=folder / "model",
        steps=50, batch_size=2, learning_rate=1e-2,
    )  # fmt: skip
    return folder


@pytest.mark.parametrize("pixel_m", [1, 0.7])
def test_a_new_variable_leaves_every_old_band_bit_for_bit(site, model, extended, tmp_path, pixel_m):
    scene = landgauge.open_scene(site / "scene.tif")
    image = write(
        tmp_path / "scene.tif", scene.read(BGRN), names=BGRN, crs=scene.grid.crs, transform=placed(pixel_m, y=5_200_000)
    )
    for name, file in (("old", model), ("new", extended / "model")):
        landgauge.map(image, tmp_path / f"{name}.tif", model=file, scale=1)
    old, new = read(tmp_path / "old.tif"), read(tmp_path / "new.tif")
    assert list(new) == [*old, "glow"] and len(old) == 13
    assert all(old[name].tobytes() == new[name].tobytes() for name in old)
    assert landgauge.info(tmp_path / "new.tif")["bands"][-1]["unit"] == "%"


def test_the_new_variable_is_learned_and_scored_on_unseen_ground(site, model, extended):
    scene = site / "scene.tif"
    scores = landgauge.evaluate(extended / "model", image=scene, target={"glow": extended / "all.tif"})
    assert list(scores["metrics"]) == ["glow"]
    assert scores["metrics"]["glow"]["mae"] < 0.7 * scores["baseline"]["glow"]["mae"]
    before, after = (landgauge.evaluate(f, image=scene, height=site / "east.tif") for f in (model, extended / "model"))
    assert before == after
    assert scores["training_pixels"] > 320 * 208  # more than all the ground that height was learned on


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("uint8", 255), ("float32", 255), ("int16", -999), ("int16", -9999), ("uint16", 65535), ("float32", -9999)],
)
def test_an_undeclared_fill_is_not_learned(tmp_path, dtype, fill):
    cover = np.tile(np.array([10, 30, fill, fill], dtype), (8, 2))
    raster = TargetRaster(write(tmp_path / "cover.tif", cover), "cover")
    found = raster.read_onto(raster.grid, None)["cover"]
    raster.verify()
    assert (np.nanmean(found), np.isnan(found).mean()) == (20, 0.5)


@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        ((0, 0, 255), "uint8", "store a mask as 0 and 1"),
        ((10, 240, 255), "int16", None),
    ],
)
def test_what_may_be_fill_or_a_value_is_judged_by_the_other_values(site, model, tmp_path, values, dtype, message):
    where = {"crs": "EPSG:32632", "transform": placed(1, y=5_200_000)}
    raster = write(tmp_path / "cover.tif", np.tile(np.array(values, dtype), (48, 16)), **where)
    with pytest.raises(LandgaugeError, match=message) if message else nullcontext():
        landgauge.train(from_=model, image=site / "scene.tif", target={"a": raster}, output=tmp_path / "m", steps=1)
        assert read_spec(tmp_path / "m").outputs[-1].mean == pytest.approx(np.mean(values), rel=0.05)


def test_adapting_remembers_both_sites_and_measures_intervals_again(site, model, tmp_path):
    scene, adapted = site / "scene.tif", tmp_path / "adapted"
    landgauge.train(from_=model, image=scene, height=site / "east.tif", output=adapted, steps=2, learning_rate=1e-5)
    old, new = read_spec(model), read_spec(adapted)
    assert new.uncertainty.interval != old.uncertainty.interval and new.inputs.mean == old.inputs.mean
    moved = [
        (value - load_file(model)[name]).abs().max() for name, value in load_file(adapted).items() if "stem.0" in name
    ]
    assert 0 < max(moved) < 1e-3
    west = [landgauge.evaluate(file, image=scene, height=site / "west.tif") for file in (model, adapted)]
    assert west[1]["training_pixels"] == west[0]["training_pixels"] > 0
    assert landgauge.evaluate(adapted, image=scene, height=site / "east.tif")["training_pixels"] > 0.7 * 320 * 112
    grid = landgauge.open_scene(scene).grid
    assert not (SeenPixels(old.split).masks(grid)[0] & SeenPixels(new.split).masks(grid)[1]).any()


def test_adapting_keeps_an_added_variable(site, extended, tmp_path):
    scene = site / "scene.tif"
    landgauge.train(from_=extended / "model", image=scene, height=site / "east.tif", output=tmp_path / "model", steps=1)
    for name, folder in (("old", extended), ("new", tmp_path)):
        landgauge.map(scene, tmp_path / f"{name}.tif", model=folder / "model", variables="height,glow")
    old, new = read(tmp_path / "old.tif"), read(tmp_path / "new.tif")
    assert [old[name].tobytes() == new[name].tobytes() for name in ("height", "glow")] == [False, True]


def test_errors_by_height_class(site, model, tmp_path):
    scene = site / "scene.tif"
    landgauge.map(scene, tmp_path / "map.tif", model=model, variables="height")
    true = np.repeat([1.9, 2, 4.9, 30, 60], 64).astype("float32")[:, None].repeat(320, 1)
    heights = write(tmp_path / "true.tif", true, crs="EPSG:32632", transform=placed(1, y=5_200_000))
    classes = landgauge.evaluate(model, image=scene, height=heights, include_training=True)["height_classes"]
    errors = read_band(tmp_path / "map.tif") - true
    assert [(row["from_m"], row["to_m"]) for row in classes] == [(0, 2), (2, 5), (30, 60)]
    for row, part in zip(classes, (errors[:64], errors[64:192], errors[192:256]), strict=True):
        expected = np.isfinite(part).sum(), np.nanmean(np.abs(part)), np.nanmean(part)
        assert (row["pixels"], row["mae"], row["bias"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cover.tif"}, "Write NAME=RASTER"),
        ({"target": "ndvi={}"}, "built-in name"),
        ({"target": "glow={}"}, "already maps glow"),
        ({"target": "a={}.csv"}, "holds points or shapes, and --target takes rasters"),
        ({"target": "type={}"}, "reserves"),
        ({"target": ["a=a.tif", "b=b.tif"]}, "one variable at a time"),
        ({"target": "a={}", "from_": None}, "Pass that model as --from"),
        ({"target": "a={}", "height": "h.tif"}, "--height has no meaning"),
        ({"height": "{}", "backbone": "resnet18"}, "--backbone has no meaning with --from"),
        ({"height": "{}"}, "10 m pixels"),
    ],
)
def test_refusals(extended, tmp_path, options, message):
    raster = write(tmp_path / "a.tif", flat(5), transform=placed(1))
    (tmp_path / "a.tif.csv").write_text("lon,lat,a\n3,45,5\n")
    options = {key: value.format(raster) if isinstance(value, str) else value for key, value in options.items()}
    scene = write_scene(tmp_path / "scene.tif", transform=placed(1 if "target" in options else 10))
    with pytest.raises(LandgaugeError, match=message):
        landgauge.train(**{"from_": extended / "model", **options}, image=scene, output=tmp_path / "model")
