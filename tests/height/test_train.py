import errno
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import landgauge
from landgauge import LandgaugeError
from landgauge.height import samples, training_job
from landgauge.height.validation import SeenPixels
from landgauge.models.spec import read_spec
from landgauge.training import recipes
from landgauge.training import trainer as loop
from tests.rasters import BGRN, SHARED, flat, needs_shared, placed, read, write, write_scene


@pytest.fixture
def small_paper(monkeypatch):
    """The paper's preset with crops and decoders small enough for a test."""
    monkeypatch.setitem(recipes.RECIPES, "paper", replace(recipes.PAPER, crop=64, decoder_width=32))
    monkeypatch.setattr(training_job, "_MIN_PLATEAU_STEPS", 1)


@pytest.mark.parametrize("chosen", [{"backbone": "compact"}, {"preset": "paper"}])
def test_a_killed_run_resumes_to_the_same_model(train_tiny, tmp_path, monkeypatch, small_paper, chosen):
    options = {"steps": 12, "seed": 3, "batch_size": 2, **chosen}
    train_tiny(tmp_path / "whole", **options)
    seen, draw = [], samples.CropSampler.__getitem__

    def interrupted(self, step):
        seen.append(step)
        if len(seen) == 8:
            raise KeyboardInterrupt
        return draw(self, step)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(samples.CropSampler, "__getitem__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(tmp_path / "resumed", **options)
    assert not (tmp_path / "resumed").exists()
    with pytest.raises(LandgaugeError, match="other data or settings"):
        train_tiny(tmp_path / "resumed", **{**options, "seed": 4})
    train_tiny(tmp_path / "resumed", **options)
    assert seen[:13] == [*range(8), *range(7, 12)]
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "whole"]


def test_validation_labels_never_reach_training(tmp_path, monkeypatch):
    """Each pixel's height encodes its position, so the batches reveal which ground they came from."""
    codes = np.arange(200 * 200, dtype=np.float32).reshape(200, 200) / 1024
    scene = write_scene(tmp_path / "scene.tif", shape=(200, 200), transform=placed(1))
    datasets = []
    monkeypatch.setattr(
        training_job, "CropSampler", lambda *given: datasets.append(samples.CropSampler(*given)) or datasets[0]
    )
    heights = write(tmp_path / "heights.tif", codes, transform=placed(1))
    landgauge.train(
        image=scene, height=heights, output=tmp_path / "model", steps=1, backbone="test_resnet", pretrained=False
    )

    copy = pickle.loads(pickle.dumps(datasets[0]))  # as a spawned loader would get it
    labels = torch.cat([copy[step].targets["height"] for step in range(12)])
    used = np.isin(codes, labels[~labels.isnan()])
    trained, validated = SeenPixels(read_spec(tmp_path / "model").split).masks(landgauge.open_scene(scene).grid)
    assert not (used & validated).any()
    assert used.sum() > 0.95 * trained.sum()
    assert 0.08 < validated.mean() < 0.25
    assert (validated[:, 1:] != validated[:, :-1]).mean() < 0.02  # whole blocks, not scattered pixels


def test_fill_stays_out_of_the_statistics(tmp_path, train_tiny):
    numbers = flat(100, 100, 100, 100, shape=(64, 64))
    numbers[:, ::4], numbers[:, 1::4], numbers[:, 2::4] = 0, 0, 300
    heights = np.where(numbers[0] == 0, 40, 5).astype(np.float32)
    scene = write_scene(tmp_path / "scene.tif", numbers, scale=None)
    train_tiny(tmp_path / "model", image=scene, height=write(tmp_path / "heights.tif", heights), steps=1)
    description = read_spec(tmp_path / "model")
    assert description.inputs.mean == pytest.approx((200,) * 4, rel=0.02)
    assert (description.outputs[0].mean, description.medians["height"]) == (5, 5)


def test_folders_pair_by_ground_and_overlapping_dates_composite(tmp_path, train_tiny):
    for folder in ("images", "heights"):
        (tmp_path / folder).mkdir()
    for day, nir in [(1, 3000), (2, 4000), (3, 9000)]:
        write_scene(tmp_path / f"images/a_2021-06-0{day}.tif", flat(500, 800, 1000, nir, shape=(40, 40)))
    write_scene(tmp_path / "images/b.tif", shape=(40, 40), transform=placed(x=510_000))
    write_scene(tmp_path / "images/unpaired.tif", transform=placed(x=520_000))
    write(tmp_path / "heights/1.TIF", flat(50, shape=(80, 80)), transform=placed(5, x=510_000), unit="dm")
    write(tmp_path / "heights/2.tif", flat(5, shape=(99, 99)), crs="EPSG:4326", transform=placed(0.0001, 2.999, 45.155))
    result = train_tiny(tmp_path / "model", image=tmp_path / "images", height=tmp_path / "heights", steps=1)
    description = read_spec(tmp_path / "model")
    assert (result["pairs"], description.medians["height"]) == (2, pytest.approx(5))
    assert dict(zip(description.inputs.bands, description.inputs.mean, strict=True))["nir"] == pytest.approx(0.4)
    assert "unpaired.tif" in result["notes"][-1]


def test_the_paper_preset_learns_eight_on_a_frozen_backbone(site, train_tiny, tmp_path, small_paper):
    display = np.clip(np.nan_to_num(landgauge.open_scene(site / "scene.tif").read()) * 500, 0, 255).astype(np.uint8)
    scene = write(tmp_path / "scene.tif", display, names=BGRN, crs="EPSG:32632", transform=placed(1, y=5_200_000))
    for steps in (1, 3):
        train_tiny(tmp_path / f"model{steps}", image=scene, preset="paper", steps=steps)
    early, late = load_file(tmp_path / "model1"), load_file(tmp_path / "model3")
    changed = {name.split(".")[0] for name in early if not torch.equal(early[name], late[name])}
    assert changed == {"tokeniser", "tasks"}
    assert landgauge.info(tmp_path / "model3")["nominal_scale"] == 1 / 255
    landgauge.map(scene, tmp_path / "map.tif", model=tmp_path / "model3")
    assert [np.nanstd(band) > 0 for band in read(tmp_path / "map.tif").values()] == [True] * 8
    scores = landgauge.evaluate(tmp_path / "model3", image=scene, height=site / "east.tif")
    assert list(scores["metrics"]) == list(scores["baseline"]) == list(recipes.PAPER.loss_weights)


def test_a_plateau_halves_the_rate_and_a_longer_one_stops_the_run(tmp_path):
    scores, rates = iter([5.0, 4.0, 4.5, 4.5, 4.5, 1.0]), []

    def validate(network):
        rates.append(trainer.progress.learning_rate)
        return next(scores)

    trainer = loop.Trainer(
        torch.nn.Linear(1, 1), [torch.ones(1)] * 99, lambda net, batch: net(batch).sum(), validate,
        recipes.PAPER.optimisation, torch.device("cpu"), 0,
    )  # fmt: skip
    progress = trainer.run(loop.Budget(99, 2, np.inf, 0), loop.Checkpoint(tmp_path / "model", ""), resume=False)
    assert (progress.step, progress.best_step) == (10, 4)
    assert rates == [1e-4, 1e-4, 1e-4, 1e-4, 5e-5]


@pytest.mark.parametrize(("options", "passes"), [({}, 5), ({"preset": "paper"}, 2)])
def test_time_is_kept_back_only_for_what_is_measured(train_tiny, tmp_path, monkeypatch, small_paper, options, passes):
    def run(trainer, budget, *_, **__):
        trainer.progress.validation_seconds, trainer.progress.seconds = 10, 30
        raise KeyboardInterrupt(trainer._fraction_done(budget, 0))

    monkeypatch.setattr(loop.Trainer, "run", run)
    with pytest.raises(KeyboardInterrupt) as stopped:
        train_tiny(tmp_path / "model", minutes=2, **options)
    assert stopped.value.args[0] == pytest.approx(30 / (120 - 1.5 - 10 * passes))


def test_threads_that_read_ahead_for_a_gpu_give_the_same_model(tmp_path, train_tiny, monkeypatch):
    """Four threads share compressed files that are already open, and a cache too small for the cells."""
    numbers = np.random.default_rng(0).integers(300, 3000, (4, 40, 1500), "uint16")
    scene = write_scene(tmp_path / "scene.tif", numbers, compress="deflate")
    heights = write(tmp_path / "heights.tif", numbers[3] / 100, compress="deflate")
    monkeypatch.setattr(samples, "_CACHE_BYTES", 0)
    monkeypatch.setattr(training_job, "measure_uncertainty", lambda *_: None)
    for threads in (0, 4):
        monkeypatch.setattr(loop, "_reader_threads", lambda _, threads=threads: threads)
        train_tiny(tmp_path / f"model{threads}", image=scene, height=heights, steps=8)
    assert (tmp_path / "model0").read_bytes() == (tmp_path / "model4").read_bytes()


def test_a_full_disk_is_one_message_and_costs_no_training(train_tiny, tmp_path, monkeypatch):
    open_file, full = Path.open, [".model.checkpoint."]

    def fill_up(path, *arguments, **options):
        if path.name.startswith(tuple(full)) and ("checkpoint" in path.name) == ("checkpoint" in full[0]):
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_file(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", fill_up)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(training_job, "measure_uncertainty", lambda *_: None)
    for name, left in (("model.checkpoint", []), ("model", ["model.checkpoint"])):
        full[:] = [f".{name}."]
        with pytest.raises(LandgaugeError, match=f"Cannot write .*{name}: No space left on device. Free some"):
            train_tiny(tmp_path / "model", steps=2)
        assert [path.name for path in tmp_path.iterdir()] == left
    full.clear()
    assert "resumed" in train_tiny(tmp_path / "model", steps=2)["notes"][-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": np.nan}, "--minutes is nan"),
        ({"learning_rate": np.inf}, "--learning-rate is inf"),
        ({"steps": 10**9 + 1}, "up to 1,000,000,000"),
        ({"epochs": 2.5}, "whole number"),
        ({"batch_size": 1025}, "up to 1,024"),
        ({"seed": 2**32}, "--seed"),
        ({"max_years": np.nan}, "--max-years is nan"),
        ({"devices": 0}, "--devices is 0"),
        ({"devices": 10**4}, "--devices is 10000"),
        ({"nodes": 2}, "from 0 to 1"),
        ({"device": "meta"}, "cannot use the device"),
        ({"baseline": "deeplabv3", "batch_size": 1}, "--batch-size of 2 or more"),
        ({"backbone": "conv:depth=65"}, "depth: Input should be less than or equal to 64"),
    ],
)
def test_absurd_options_are_refused(train_tiny, tmp_path, monkeypatch, options, message):
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "NODE_RANK": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(LandgaugeError, match=message):
        train_tiny(tmp_path / "model", **{"steps": 1, **options})


def test_running_out_of_memory_is_one_message(train_tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(loop.Trainer, "_step", lambda *_: torch.empty(1 << 58))
    with pytest.raises(LandgaugeError, match=r"not enough memory\. Lower --batch-size"):
        train_tiny(tmp_path / "model", steps=1)


def test_wildcards_and_iterators_name_the_same_files(tmp_path, train_tiny):
    """A Windows shell leaves the wildcards to the program."""
    for folder in ("images", "lidar"):
        (tmp_path / folder).mkdir()
    for x in (500_000, 510_000):
        write_scene(tmp_path / f"images/{x}.tif", shape=(40, 40), transform=placed(x=x))
        write(tmp_path / f"lidar/{x}.tif", flat(5, shape=(40, 40)), transform=placed(x=x), tfw=True)
    (tmp_path / "lidar/readme.txt").write_text("Flown in June.")
    image = str(tmp_path / "images/*.tif")
    for height in (str(tmp_path / "lidar/*"), (tmp_path / "lidar").glob("*.tif")):
        assert landgauge.pairs(image=image, height=height, output=tmp_path / "set", overwrite=True)["samples"] == 2


def test_bands_and_their_statistics_go_by_name(tmp_path, train_tiny):
    heights = write(tmp_path / "heights.tif", flat(5, shape=(40, 40)))
    scene = write_scene(
        tmp_path / "a.tif", flat(4000, 500, 1000, 800, shape=(40, 40)), names=("nir", "blue", "red", "green")
    )
    train_tiny(tmp_path / "model", image=scene, height=heights, steps=1)
    inputs = read_spec(tmp_path / "model").inputs
    expected = {"red": 0.1, "green": 0.08, "blue": 0.05, "nir": 0.4}
    assert dict(zip(inputs.bands, inputs.mean, strict=True)) == pytest.approx(expected)
    three = write_scene(tmp_path / "b.tif", flat(500, 800, 1000, shape=(40, 40)), names=BGRN[:3])
    with pytest.raises(LandgaugeError, match="no band known as nir"):
        train_tiny(tmp_path / "other", image=three, height=heights, steps=1)


def test_the_ground_around_a_small_label_is_not_learned(tmp_path, train_tiny, monkeypatch):
    """Crops are larger than the image, and the image than its 10 x 10 labels, one of which is NaN."""
    heights = flat(7, shape=(10, 10), dtype="float32")
    heights[0, 5, 5] = np.nan
    scene, made = write_scene(tmp_path / "scene.tif", shape=(20, 20)), []
    monkeypatch.setattr(training_job, "CropSampler", lambda *given: made.append(samples.CropSampler(*given)) or made[0])
    monkeypatch.setattr("landgauge.height.validation._MIN_BLOCK_PIXELS", 2)
    result = train_tiny(tmp_path / "model", image=scene, height=write(tmp_path / "heights.tif", heights), steps=2)
    for labels in made[0][0].targets["height"]:
        assert labels[~labels.isnan()].tolist() == [7] * result["training_pixels"]
    assert 70 < result["training_pixels"] < 99 and np.isfinite(result["validation"]["height"]["mae"])


def test_a_spent_budget_still_gives_a_model(train_tiny, tmp_path):
    assert train_tiny(tmp_path / "model", minutes=1e-6)["steps"] == 1


@pytest.mark.parametrize(
    ("heights", "file", "message"),
    [
        (flat(900, shape=(40, 40)), {}, "cannot be canopy heights"),
        (flat(9), {"transform": placed(x=0)}, "No image overlaps"),
        (flat(9), {"nodata": 9}, "No pixel is valid"),
        (flat(9, shape=(1, 1)), {}, "too little"),
        (flat(9), {"tags": {"ACQUISITION_DATE": "2015-07-01"}}, "5.9 years.*--max-years 6"),
    ],
)
def test_unusable_pairs_leave_nothing_behind(train_tiny, tmp_path, heights, file, message):
    scene = write_scene(tmp_path / "scene_2021-06-01.tif", shape=(40, 40))
    with pytest.raises(LandgaugeError, match=message):
        train_tiny(tmp_path / "model", image=scene, height=write(tmp_path / "heights.tif", heights, **file), steps=1)
    assert len(list(tmp_path.iterdir())) == 2


@needs_shared
def test_twenty_pixel_lidar_plots_train_and_map_to_all_eight(train_tiny, tmp_path):
    plots = SHARED / "canopy-neon-plots"
    data = {"image": plots / "image", "height": plots / "height", "scale": 0.0001}
    train_tiny(tmp_path / "model", **data, steps=150)
    scores = landgauge.evaluate(tmp_path / "model", **data)
    assert scores["metrics"]["height"]["mae"] < scores["baseline"]["height"]["mae"]
    result = landgauge.map(plots / "image" / "OSBS_9.tif", tmp_path / "map.tif", model=tmp_path / "model", scale=0.0001)
    assert [band["valid_percent"] for band in result["statistics"].values()] == [100] * 13
