"""GPUs that cannot be used or run out of memory. The GPU is a mock, with the words of CUDA's own errors."""

import warnings
from pathlib import Path

import pytest
import torch

import landgauge
from landgauge import LandgaugeError
from landgauge.models import device
from landgauge.models.calculator import Calculator
from landgauge.models.temporal_networks import TaskNetwork

SAMPLES = Path(__file__).parents[1] / "stored/format-1"
HEIGHT, COVER, TASK = SAMPLES / "height.safetensors", SAMPLES / "cover.safetensors", SAMPLES / "task"
HEIGHTS = {"image": SAMPLES / "scene.tif", "height": SAMPLES / "heights.tif"}
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be late."
COMMANDS = {
    "map": lambda **more: landgauge.map(SAMPLES / "scene.tif", "out.tif", model=HEIGHT, **more),
    "class map": lambda **more: landgauge.map(SAMPLES / "scenes", "out.tif", model=COVER, **more),
    "evaluate": lambda **more: landgauge.evaluate(HEIGHT, **HEIGHTS, include_training=True, **more),
    "evaluate --task": lambda **more: landgauge.evaluate(COVER, task=TASK, **more),
    "train": lambda **more: landgauge.train(**HEIGHTS, from_=HEIGHT, output="out", steps=1, batch_size=2, **more),
    "train --task": lambda **more: landgauge.train(task=TASK, output="out", steps=1, **more),
    "pretrain": lambda **more: landgauge.pretrain(SAMPLES / "archive", "out", steps=1, **more),
}


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture
def old_card(monkeypatch, tmp_path):
    launch = device._launch_kernels

    def launch_on_cpu_only(name):
        if name != "cpu":
            raise torch.AcceleratorError(NO_KERNEL)
        launch(name)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(device, "_launch_kernels", launch_on_cpu_only)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])


@pytest.mark.usefixtures("old_card")
@pytest.mark.parametrize("command", COMMANDS)
def test_an_old_card_is_refused_if_stated_and_otherwise_gives_way_to_the_cpu(command):
    with pytest.raises(LandgaugeError, match=r"'cuda' here: .*no kernels for the card, only for sm_75.*--device cpu"):
        COMMANDS[command](device="cuda")
    (note,) = [note for note in COMMANDS[command]()["notes"] if "GPU" in note]
    assert "The CPU was used" in note and "sm_75" in note


def test_an_old_driver_is_noted_and_no_gpu_is_not(monkeypatch):
    def too_old():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old. Please update.", stacklevel=1)
        return False

    notes = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (device.choose_device(None, notes).type, notes) == ("cpu", [])
    monkeypatch.setattr(torch.cuda, "is_available", too_old)
    assert device.choose_device(None, notes).type == "cpu"
    assert notes[0].endswith("driver on your system is too old.")


def test_a_working_card_is_taken(monkeypatch):
    notes = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(device, "_launch_kernels", lambda _: None)
    assert (device.choose_device(None, notes).type, notes) == ("cuda", [])


@pytest.mark.parametrize("command", ["map", "class map", "evaluate", "evaluate --task"])
def test_running_out_of_memory_is_a_message_and_leaves_nothing(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for network in (Calculator, TaskNetwork):
        monkeypatch.setattr(network, "forward", raising(RuntimeError("DefaultCPUAllocator: can't allocate memory")))
    with pytest.raises(LandgaugeError, match=r"not enough memory\. Close other programs"):
        COMMANDS[command](device="cpu")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    ],
)
def test_each_way_that_a_gpu_runs_out_has_the_same_remedy(error):
    with (
        pytest.raises(LandgaugeError, match=r"on the GPU\..*--device cpu"),
        device.within_device_memory(torch.device("cuda")),
    ):
        raise error


def test_other_errors_are_not_blamed_on_memory():
    with pytest.raises(RuntimeError, match="shapes"), device.within_device_memory(torch.device("cuda")):
        raise RuntimeError("mat1 and mat2 shapes cannot be multiplied")
