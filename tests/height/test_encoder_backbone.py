import datetime as dt
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import landgauge
from landgauge.errors import LandgaugeError
from landgauge.height.compatibility import with_frames
from landgauge.models.backbones import EncoderBackbone
from landgauge.models.spec import EncoderBackboneSpec, EncoderSpec, FusionSpec, InputSpec, read_spec
from landgauge.sensors.composite import combine_scenes
from tests.rasters import flat, placed, read, write, write_scene

EIGHT = ["ndvi", "gndvi", "savi", "evi", "ndwi", "height", "agb", "carbon"]
NANOMETRES = [490, 560, 665, 840, 1650, 2200]


def encoding(frames, fusion="attention"):
    stated = {"sensor": "any", "unit": "reflectance", "size": 16, "resolution": 10, "clipped": False}
    sensing = InputSpec(**stated, bands=[{"name": "nir"}], mean=[0], deviation=[1])
    spec = EncoderSpec(name="conv", bands=1, wavelengths_nm=None, image_size=16, pixel_size_m=10)
    return EncoderBackboneSpec(sensing=sensing, encoder=spec, temporal=FusionSpec(name=fusion), frames=frames)


def test_each_frame_is_the_first_clear_date_of_its_run(tmp_path):
    scenes = []
    for day in (3, 1, 2):
        values = flat(500, 800, 1000, 1000 * day)
        values[:, 0] *= day != 1
        scenes.append(landgauge.open_scene(write_scene(tmp_path / f"2020-01-0{day}.tif", values)))
    stack, first = combine_scenes(scenes), (dt.date(2020, 1, 1) - dt.date(1970, 1, 1)).days
    two, four = (with_frames(np.zeros((0, 8, 8), "f4"), stack, encoding(count), stack.grid) for count in (2, 4))
    assert two[:, 0, 0].tolist() == pytest.approx([0.2, 0.3, first + 1, first + 2], abs=1e-6)
    assert two[:, 1, 0].tolist() == pytest.approx([0.1, 0.3, first, first + 2], abs=1e-6)
    assert np.isnan(four[:, 0, 0]).tolist() == [True, False, False, True] * 2


@pytest.mark.parametrize("fusion", ["max", "attention", "random"])
def test_a_missing_date_has_no_say(fusion):
    torch.manual_seed(0)
    two, three = EncoderBackbone(encoding(2, fusion)), EncoderBackbone(encoding(3, fusion))
    three.load_state_dict(two.state_dict())
    layers = torch.cat(
        [torch.rand(1, 2, 4, 4), torch.tensor([18_000.0, 18_100.0]).view(1, 2, 1, 1).expand(1, 2, 4, 4)], 1
    )
    padded = torch.full((1, 6, 4, 4), torch.nan)
    padded[:, [0, 2, 3, 5]] = layers
    torch.testing.assert_close(three(padded), two(layers))


@pytest.fixture(scope="module")
def land(tmp_path_factory):
    """Simulated: height shows only in the change of a short-wave band from date to date."""
    folder, random = tmp_path_factory.mktemp("land"), np.random.default_rng(0)
    heights, level = (random.uniform(0, top, (12, 12)).repeat(8, 0).repeat(8, 1) for top in (20, 1000))
    (folder / "scenes").mkdir()
    for day, sign in (("2020-04-01", -1), ("2020-06-01", 0), ("2020-08-01", 1)):
        values = flat(500, 800, 1000, 4000, 0, 1000, shape=(96, 96))
        values[4] = 2000 + level + sign * 30 * heights
        write_scene(folder / f"scenes/{day}.tif", values.astype("uint16"), names=None)
    write(folder / "west.tif", heights[:, :64].astype("f4"), unit="m")
    write(folder / "east.tif", heights[:, 64:].astype("f4"), unit="m", transform=placed(x=500_640))
    (folder / "nanometres.txt").write_text("\n".join(map(str, NANOMETRES)))
    landgauge.ingest(
        folder / "scenes", folder / "archive", size=16, resolution=10, wavelengths=folder / "nanometres.txt"
    )
    return folder


def test_a_temporal_encoder_finds_what_a_composite_of_four_bands_cannot(land, tmp_path):
    told = {"wavelengths": land / "nanometres.txt"}
    encoder, model = tmp_path / "e.safetensors", tmp_path / "m.safetensors"
    landgauge.pretrain(land / "archive", encoder, steps=2)
    given = {"image": land / "scenes", "height": land / "west.tif", "encoder": encoder, **told}
    # The changes cancel in a mean, which is where attention starts, so it needs luck or many more steps.
    landgauge.train(**given, output=model, temporal="max", steps=120, batch_size=1)
    scores = landgauge.evaluate(model, image=land / "scenes", height=land / "east.tif", **told)
    assert scores["metrics"]["height"]["mae"] < 0.6 * scores["baseline"]["height"]["mae"]
    assert 0.4 * scores["pixels"] < scores["pretraining_pixels"] <= scores["pixels"]
    notes = landgauge.map(land / "scenes/2020-04-01.tif", tmp_path / "map.tif", model=model, **told)["notes"]
    assert any("learned from 3 dates" in note for note in notes)
    assert all(np.isfinite(read(tmp_path / "map.tif")[name]).all() for name in EIGHT)
    with pytest.raises(LandgaugeError, match="has no such band"):
        landgauge.map(write_scene(tmp_path / "2020-04-01.tif"), tmp_path / "other.tif", model=model)


@pytest.mark.parametrize("image", ["scenes", "scenes/2020-04-01.tif"])
def test_a_band_that_only_the_encoder_reads_cannot_be_missing_or_rescaled_in_silence(land, tmp_path, image):
    told, model = {"wavelengths": land / "nanometres.txt"}, tmp_path / "m.safetensors"
    given = {"image": land / image, "height": land / "west.tif", "backbone": "conv", "output": model, **told}
    with pytest.raises(LandgaugeError, match="--frames is 0"):
        landgauge.train(**given, frames=0)
    landgauge.train(**given, steps=1, batch_size=2)
    values = flat(500, 800, 1000, 4000, 2500, 1000, shape=(32, 32))
    values[4, :10] = 0
    landgauge.map(
        write_scene(tmp_path / "2020-04-01.tif", values, names=None), tmp_path / "map.tif", model=model, **told
    )
    bands = read(tmp_path / "map.tif")
    assert np.array_equal(np.isnan(bands["carbon"]), values[4] == 0) and np.isfinite(bands["ndvi"]).all()
    values[4] = 1
    with pytest.raises(LandgaugeError, match=r"typical values of 0\.0001"):
        landgauge.map(
            write_scene(tmp_path / "2020-04-02.tif", values, names=None), tmp_path / "b.tif", model=model, **told
        )


def test_a_frozen_transformer_keeps_its_pretrained_weights(land, tmp_path):
    told = {"wavelengths": land / "nanometres.txt"}
    first, second, model = (tmp_path / f"{name}.safetensors" for name in "abm")
    landgauge.pretrain(land / "archive", first, backbone="spectralvit-nano", steps=1)
    landgauge.pretrain(land / "archive", second, stage="temporal", encoder=first, steps=1)
    landgauge.train(
        image=land / "scenes",
        height=land / "west.tif",
        encoder=second,
        freeze=True,
        output=model,
        steps=2,
        batch_size=1,
        **told,
    )
    description, trained, pretrained = read_spec(model), load_file(model), load_file(second)
    assert description.architecture.encoding.temporal.name == "pretrained" and description.tiling.fixed
    kept = [name for name in pretrained if name.startswith(("encoder.", "temporal."))]
    assert len(kept) > 20 and all(torch.equal(trained[f"backbone.{name}"], pretrained[name]) for name in kept)


def test_undated_scenes_are_not_blended_into_one_frame(land, tmp_path):
    scenes = [
        shutil.copy(path, tmp_path / f"{name}.tif") for name, path in zip("ab", land.glob("scenes/*"), strict=False)
    ]
    given = {"image": scenes, "height": land / "west.tif", "wavelengths": land / "nanometres.txt", "backbone": "conv"}
    with pytest.raises(LandgaugeError, match=r"a\.tif has no date and overlaps"):
        landgauge.train(**given, output=tmp_path / "model", steps=1)
    with pytest.raises(LandgaugeError, match="--frames is 65"):
        landgauge.train(**given, output=tmp_path / "model", date="2020-04-01", frames=65)


def test_freezing_leaves_a_new_temporal_module_to_learn():
    backbone = EncoderBackbone(encoding(2))
    backbone.freeze()
    learning = {name.split(".")[0] for name, weight in backbone.named_parameters() if weight.requires_grad}
    assert learning == {"temporal"}
