"""Damage that keeps the length of a model, an encoder or a checkpoint is never read as data."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

import landgauge
from landgauge import LandgaugeError
from landgauge.models.integrity import is_damaged
from landgauge.models.spec import read_seen_cells
from landgauge.models.storage import load_network, save_model, save_tensors
from landgauge.training.trainer import Checkpoint, Trainer

SAMPLES = Path(__file__).parents[1] / "stored/format-1"


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """The stored samples as the working folder, with each model saved again so that it has a checksum."""
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    for name in ("height", "encoder", "cover"):
        source = SAMPLES / f"{name}.safetensors"
        ground = {f"ground.{stage}": torch.from_numpy(rows) for stage, rows in read_seen_cells(source).items()}
        save_model(Path(name), *load_network(source), ground)


def test_no_flipped_bit_changes_what_is_read(tmp_path):
    sound = tmp_path / "sound"
    save_tensors(sound, {"weights": torch.arange(6.0).view(2, 3)}, {"landgauge": '{"mean": 12.5}'})
    assert not is_damaged(sound)
    assert load_file(sound)["weights"].tolist() == [[0, 1, 2], [3, 4, 5]]
    content = sound.read_bytes()
    passed = []
    for position in range(len(content)):
        flip(path := shutil.copy(sound, tmp_path / str(position)), position)
        try:
            if not is_damaged(path):
                passed.append(position)
        except SafetensorError:
            pass
    # Only damage to the checksum's own name passes, and that leaves all else as it was.
    assert passed == list(range(content.index(b"crc32"), content.index(b"crc32") + 5))


HEIGHTS = {"image": "scene.tif", "height": "heights.tif"}
READERS = {
    "info": ("height", lambda: landgauge.info("height")),
    "info of an encoder": ("encoder", lambda: landgauge.info("encoder")),
    "map": ("height", lambda: landgauge.map("scene.tif", "out.tif", model="height")),
    "class map": ("cover", lambda: landgauge.map("scenes", "out.tif", model="cover")),
    "evaluate": ("height", lambda: landgauge.evaluate("height", **HEIGHTS)),
    "evaluate --task": ("cover", lambda: landgauge.evaluate("cover", task="task")),
    "export": ("height", lambda: landgauge.export("height", "out.onnx")),
    "train --from": ("height", lambda: landgauge.train(from_="height", output="out", steps=1, **HEIGHTS)),
    "train --encoder": ("encoder", lambda: landgauge.train(task="task", encoder="encoder", output="out", steps=1)),
    "pretrain": ("encoder", lambda: landgauge.pretrain("archive", "out", stage="temporal", encoder="encoder", steps=1)),
}


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize("reader", READERS)
def test_every_reader_refuses_damaged_weights(reader):
    name, read = READERS[reader]
    flip(Path(name), -1000)
    with pytest.raises(LandgaugeError, match=f"{name} is damaged"):
        read()
    assert not list(Path().glob("out*"))


@pytest.mark.usefixtures("saved")
def test_a_changed_digit_of_the_description_is_refused():
    assert landgauge.info("height")["kind"] == "model"
    key = b'pixel_size_m\\":'
    flip(Path("height"), Path("height").read_bytes().index(key) + len(key) + 2)
    with pytest.raises(LandgaugeError, match=r"height is (truncated, )?damaged"):
        landgauge.info("height")


def test_a_damaged_checkpoint_is_named_and_overwrite_starts_again(tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    options = {"task": SAMPLES / "task", "output": tmp_path / "model", "steps": 2}
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "finish", stop)
        patch.setattr("landgauge.training.trainer.CHECKPOINT_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            landgauge.train(**options)
    flip(tmp_path / "model.checkpoint", -1000)
    with pytest.raises(LandgaugeError, match=r"model\.checkpoint is damaged.*--overwrite"):
        landgauge.train(**options)
    monkeypatch.setattr(Trainer, "_restore", lambda *_: pytest.fail("The damaged checkpoint was read."))
    assert landgauge.train(**options, overwrite=True)["steps"] == 2
