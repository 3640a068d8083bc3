import json
import shutil
import signal
import sys
from collections import Counter

import numpy as np
import pytest
import rasterio
import rasterio.warp
import torch
from affine import Affine
from safetensors.torch import load_file
from sklearn.metrics import jaccard_score
from torch.utils.data import ConcatDataset, DataLoader, Subset

import landgauge
from landgauge import LandgaugeError
from landgauge.models.storage import load_network
from landgauge.raster.geotiff import GeoTiffContainer, MapBand, MapClass, write_map
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.temporal.class_map import SeriesPredictor, scratch_archive
from landgauge.temporal.datasets import BatchSampler, TaskBatches, TaskDataset
from tests.cli.test_commands import run
from tests.rasters import placed, read, read_band, write, write_scene

GRID = placed(30, 480_000, 4_800_000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def encoders(series, task_of, folder):
    common = {"exclude": f"{task_of('long')}*", "batch_size": 4}  # a Windows shell leaves the wildcard as it is
    landgauge.pretrain(series / "archive", folder / "one.safetensors", backbone="conv", steps=5, **common)
    second = {"stage": "temporal", "encoder": folder / "one.safetensors", "steps": 60}
    landgauge.pretrain(series / "archive", folder / "two.safetensors", **second, **common)
    return folder / "one.safetensors", folder / "two.safetensors"


@pytest.fixture(scope="module")
def cover(task_of, folder):
    landgauge.train(task=task_of("short"), output=folder / "cover.safetensors", steps=120, batch_size=4)
    return folder / "cover.safetensors"


def test_two_dates_tell_wheat_from_maize(cover, task_of):
    classes = landgauge.evaluate(cover, task=task_of("short"))["metrics"]["short"]["classes"]
    assert min(classes[code]["iou"] for code in ("3", "4")) > 0.6


def test_stage_two_beats_the_last_frame_and_keeps_the_encoder(encoders, task_of):
    result = landgauge.evaluate(encoders[1], task=task_of("long"))
    assert result["metrics"]["next_frame"]["ratio"] < 0.75
    assert result["overlap"] == {"test": {"pretraining": 0}}
    first, second = map(load_file, encoders)
    assert all(
        torch.equal(value, first[f"autoencoder.{key}"]) for key, value in second.items() if key.startswith("enc")
    )
    assert all(path.with_suffix(".png").stat().st_size > 20_000 for path in encoders)


def test_a_frozen_encoder_and_the_pretrained_module_are_the_ones_loaded(encoders, task_of, tmp_path):
    options = {"task": task_of("long"), "encoder": encoders[1], "freeze": True, "steps": 1, "learning_rate": 1e-9}
    source = load_file(encoders[1])
    for temporal in ("pretrained", "random"):
        landgauge.train(output=tmp_path / temporal, temporal=temporal, **options)
        tuned = load_file(tmp_path / temporal)
        same = {
            key.split(".")[0] for key in source if key in tuned and torch.allclose(source[key], tuned[key], atol=1e-6)
        }
        assert same - {"ground"} == {"encoder"} | ({"temporal"} if temporal == "pretrained" else set())


def test_overlap_is_stated_and_a_seen_future_is_refused(series, task_of, tmp_path):
    landgauge.pretrain(series / "archive", tmp_path / "all", steps=1)
    assert landgauge.evaluate(tmp_path / "all", task=task_of("static"))["overlap"]["test"] == {"pretraining": 1}
    with pytest.raises(LandgaugeError, match="seen their future"):
        landgauge.train(task=task_of("long"), encoder=tmp_path / "all", output=tmp_path / "model", steps=1)
    with pytest.raises(LandgaugeError, match="already seen"):
        landgauge.pretrain(
            series / "archive", tmp_path / "two", stage="temporal", encoder=tmp_path / "all", exclude=task_of("long")
        )
    landgauge.pretrain(series / "archive", tmp_path / "past", steps=1, dates="2003/2004")
    landgauge.train(task=task_of("long"), encoder=tmp_path / "past", output=tmp_path / "model", steps=1)


def test_a_model_is_not_scored_on_its_training_ground(series, cover, tmp_path):
    area = ",".join(
        map(str, rasterio.warp.transform_bounds("EPSG:32631", "EPSG:4326", 480_000, 4_798_000, 483_000, 4_800_000))
    )
    landgauge.task(series / "archive", labels=series / "labels", output=tmp_path / "t", horizon="short", test_area=area)
    with pytest.raises(LandgaugeError, match="trained on the ground"):
        landgauge.evaluate(cover, task=tmp_path / "t")


def test_images_and_labels_are_turned_together(task_of):
    dataset = TaskDataset(landgauge.Task(task_of("static")))
    water = [each.code for each in dataset.task.description.classes].index(1)
    frames, label = TaskBatches(dataset, BatchSampler(0, 64, 16, 12))[0]
    assert (label == water).any()
    assert torch.equal(frames.images[:, 0, 3] < 0.03, label == water)


def test_a_class_map_has_the_labels_codes_colours_and_names(series, cover, tmp_path):
    landgauge.map(series / "scenes", tmp_path / "map.tif", model=cover, dates="2004", preview=True, cog=True)
    with rasterio.open(tmp_path / "map.tif") as mapped:
        assert (mapped.transform, mapped.dtypes, mapped.nodata) == (GRID, ("uint8",), 255)
        assert len({mapped.colormap(1)[code] for code in range(1, 7)}) == 6
        assert list(json.loads(mapped.tags()["classes"])) == list("123456")
    truth = read_band(series / "labels/cover_2004.tif").ravel()
    assert jaccard_score(truth, read_band(tmp_path / "map.tif").ravel(), average="micro") > 0.8
    assert sorted(path.name for path in tmp_path.iterdir()) == ["map.png", "map.tif", "map.tif.aux.xml"]


def test_a_scene_reaches_the_model_as_its_archive_does(series, cover, tmp_path):
    values = np.random.default_rng(0).integers(1, 3000, (4, 40, 40), "uint16")
    path = write_scene(tmp_path / "2004-05-10.tif", values, transform=placed(29, 479_900, 4_800_100))
    landgauge.ingest(path, tmp_path / "archive", size=16)
    (network, description), scene = load_network(cover), landgauge.open_scene(path)
    with scratch_archive([scene], description, scene.grid, tmp_path / "map.tif") as archive:
        predictor = SeriesPredictor(network, archive, scene.grid, torch.device("cpu"), torch.float32)
        given = predictor.frames(PixelWindow(-10_000 * 16, 1000 * 16, 16, 16)).images[0]
    np.testing.assert_array_equal(given, landgauge.Archive(tmp_path / "archive").sequence("32631:1000:10000").values)


@pytest.mark.parametrize("code", [300, -2, 3_301_010_101])
def test_any_code_is_exact_in_a_class_map(tmp_path, code):
    classes = [MapClass(1, "a", (0, 0, 0)), MapClass(code, "<b>", (9, 9, 9))]
    container = GeoTiffContainer(Grid(rasterio.CRS.from_epsg(32631), GRID, 1, 3), [MapBand("class")], {}, classes)
    with write_map(tmp_path / "map.tif", container) as writer:
        writer.write(PixelWindow(0, 0, 1, 3), [np.array([[1, 0, np.nan]])])
    with rasterio.open(tmp_path / "map.tif") as mapped:
        assert mapped.read(1, masked=True).tolist() == [[code, 1, None]]


def test_exactly_the_valid_pixels_of_a_turned_scene_are_mapped(cover, tmp_path):
    values = np.full((4, 40, 40), 900, "uint16")
    values[:, 10:20, 13:21] = 0
    scene = write_scene(tmp_path / "2004-05-10.tif", values, transform=GRID @ Affine.rotation(7))
    landgauge.map(scene, tmp_path / "map.tif", model=cover)
    assert np.array_equal(read_band(tmp_path / "map.tif") == 255, values[0] == 0)


def test_change_takes_exactly_two_dates(series, task_of, tmp_path):
    result = landgauge.train(task=task_of("change"), output=tmp_path / "model", steps=80, batch_size=4)
    assert result["validation"]["change"]["f1"] > 0.5
    scenes = sorted((series / "scenes").iterdir())
    landgauge.map(scenes[1:4:2], tmp_path / "map.tif", model=tmp_path / "model")
    assert set(np.unique(read_band(tmp_path / "map.tif"))) == {0, 1}
    with pytest.raises(LandgaugeError, match="two dates"):
        landgauge.map(scenes[::2], tmp_path / "more.tif", model=tmp_path / "model")  # every May; it learned Augusts


@pytest.mark.parametrize("kind", ["regression", "multilabel"])
def test_other_kinds_train_score_and_map(series, tmp_path, kind):
    scene = series / "scenes/2004-08-08.tif"
    values = (
        read(scene)["nir"] / np.float32(10) if kind == "regression" else read_band(series / "labels/cover_2004.tif")
    )
    labels = write(tmp_path / "2004-08-08.tif", values, transform=GRID)
    landgauge.task(series / "archive", labels=labels, output=tmp_path / "t", kind=kind)
    landgauge.train(task=tmp_path / "t", output=tmp_path / "model", steps=130)
    scores = landgauge.evaluate(tmp_path / "model", task=tmp_path / "t")["metrics"]["t"]
    assert scores["r2"] > 0.9 if kind == "regression" else scores["map"] > 0.75
    landgauge.map(scene, tmp_path / "map.tif", model=tmp_path / "model")
    mapped = read(tmp_path / "map.tif")
    assert np.abs(mapped["t"] - values).mean() < 25 if kind == "regression" else list(mapped) == list("123456")


@pytest.mark.parametrize("backbone", ["spectralvit", "lessvit:patch=4", "conv"])
def test_an_encoder_moves_to_another_sensor(series, products, task_of, tmp_path, backbone):
    landgauge.ingest(products[0], tmp_path / "hyperion", size=16)
    landgauge.pretrain(tmp_path / "hyperion", tmp_path / "encoder", backbone=backbone, steps=1, batch_size=2)
    result = landgauge.train(task=task_of("static"), encoder=tmp_path / "encoder", output=tmp_path / "model", steps=1)
    assert (result["start"], len(landgauge.info(tmp_path / "model")["bands"])) == ("encoder", 4)
    with pytest.raises(LandgaugeError, match="other bands"):
        landgauge.evaluate(tmp_path / "encoder", task=task_of("static"))


def test_the_papers_recipe_runs_through_both_stages_and_fine_tuning(series, task_of, tmp_path):
    paper = {"preset": "paper", "steps": 1, "batch_size": 2}
    small = "spectralvit-nano:depth=1,patch=8"
    landgauge.pretrain(series / "archive", tmp_path / "one", backbone=small, dates="2003/2004", **paper)
    stage_two = {"stage": "temporal", "encoder": tmp_path / "one", "dates": "2003/2004"}
    landgauge.pretrain(series / "archive", tmp_path / "two", **stage_two, **paper)
    landgauge.train(task=task_of("long"), encoder=tmp_path / "two", output=tmp_path / "model", **paper)
    described = landgauge.info(tmp_path / "model")
    assert described["temporal"] == {"name": "pretrained", "depth": 4, "paper": True}
    assert described["training"]["schedule"]["optimisation"]["warm_up"] == 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temporal": "pretrained"}, "needs an --encoder"),
        ({"temporal": "maximum"}, "Choose from max"),
        ({"backbone": "spectralvti"}, "spectralvit"),
        ({"backbone": "satmae-nano"}, "weights"),
        ({"frames": 0}, "--frames"),
        ({"frames": 65}, "1 to 64"),
        ({"agb_a": 1.0}, "no meaning with --task"),
        ({"learning_rate": 1e12, "steps": 30}, "diverged"),
    ],
)
def test_what_cannot_work_stops_early(task_of, tmp_path, options, message):
    with pytest.raises(LandgaugeError, match=message):
        landgauge.train(**{"task": task_of("short"), "output": tmp_path / "model", "steps": 1, **options})
    assert not list(tmp_path.iterdir())


def test_a_huge_decoder_is_refused(series, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "landgauge.models.encoders.base._MAX_WEIGHTS_BY_OPTIONS", 10**7
    )  # the encoder alone has a tenth of this
    with pytest.raises(LandgaugeError, match="Lower its width or depth"):
        landgauge.pretrain(series / "archive", tmp_path / "e", backbone="spectralvit:decoder_width=8192", steps=1)


def test_labels_of_one_class(task_of, tmp_path):
    shutil.copytree(task_of("static"), tmp_path / "t")
    for path in (tmp_path / "t").rglob("*.tif"):
        write(path, np.full((16, 16), 2, "uint8"))
    with pytest.raises(LandgaugeError, match="only one class"):
        landgauge.train(task=tmp_path / "t", output=tmp_path / "model", steps=1)


def test_a_spawned_worker_gives_the_same_items(series, task_of):
    """As on Windows and macOS. The datasets have already read their files here."""
    task = landgauge.TaskDataset(task_of("short"), cache_bytes=1 << 20)
    datasets = [task, landgauge.ArchiveDataset(series / "archive", frames=3)]
    some = ConcatDataset([Subset(dataset, range(3)) for dataset in datasets])
    alone = list(DataLoader(some, 3))
    torch.testing.assert_close(list(DataLoader(some, 3, num_workers=1, multiprocessing_context="spawn")), alone)


def test_each_patch_is_read_once_before_training(series, task_of, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    reads, patch = Counter(), landgauge.Archive.patch
    monkeypatch.setattr(landgauge.Archive, "patch", lambda self, name: reads.update([name]) or patch(self, name))
    monkeypatch.setattr("landgauge.training.trainer.Trainer", stop)
    monkeypatch.setattr("landgauge.temporal.finetune.CACHE_BYTES", 0)
    for command, data in ((landgauge.pretrain, "archive"), (landgauge.train, "task")):
        reads.clear()
        with pytest.raises(KeyboardInterrupt):
            command(**{data: series / "archive" if data == "archive" else task_of("static")}, output=tmp_path / "m")
        assert set(reads.values()) == {1} and len(reads) <= 200


def test_spectral_earths_images_reach_training(tmp_path):
    (lists := tmp_path / "splits/enmap_bdforet").mkdir(parents=True)
    labels = np.repeat([1, 2], 64).astype("uint8")[:, None].repeat(128, 1)
    for number, split in enumerate(("train", "val", "test")):
        (lists / f"{split}.txt").write_text(f"{number}/0.tif\n")
        for folder, values in (("enmap", np.stack([labels * np.int16(1000)] * 202)), ("bdforet", labels)):
            (tmp_path / folder / str(number)).mkdir(parents=True)
            write(tmp_path / folder / str(number) / "0.tif", values)
    landgauge.train(task=tmp_path / "bdforet", output=tmp_path / "model", steps=1, batch_size=1)
    assert load_network(tmp_path / "model")[1].sensing.mean == pytest.approx([0.15] * 202)
    (scores,) = landgauge.evaluate(tmp_path / "model", task=tmp_path / "bdforet")["metrics"].values()
    assert scores["pixels"] == 128**2


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_sigterm_saves_a_checkpoint_from_which_the_run_ends_the_same(task_of, tmp_path):
    arguments = ["train", "--task", task_of("static"), "--steps", "12", "--batch-size", "2", "-o", tmp_path / "model"]
    signalled = """
import os, signal
from landgauge.training.trainer import Trainer
step = Trainer._step
Trainer._step = lambda self, *a: (step(self, *a), self.progress.step == 5 and os.kill(os.getpid(), signal.SIGTERM))"""
    assert run(*arguments, before=signalled).returncode == 128 + signal.SIGTERM
    assert [path.name for path in tmp_path.iterdir()] == ["model.checkpoint"]
    options = {"task": task_of("static"), "steps": 12, "batch_size": 2}
    assert "resumed" in landgauge.train(output=tmp_path / "model", **options)["notes"][-1]
    landgauge.train(output=tmp_path / "whole", **options)
    resumed, whole = (load_file(tmp_path / name) for name in ("model", "whole"))
    assert all(torch.allclose(resumed[key], whole[key], atol=1e-5) for key in whole)
