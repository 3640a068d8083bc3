"""Models leave torch as they found it, and work from several threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from timm.models.resnet import BasicBlock
from torch import nn

import landgauge
from landgauge import LandgaugeError
from landgauge.models.backbones import inspect_backbone
from landgauge.models.calculator import Calculator
from landgauge.models.device import PrivateGenerator, torch_threads, weight_limit
from landgauge.models.encoders import build_encoder, encoder_names
from landgauge.models.spec import EncoderSpec, read_spec
from landgauge.models.storage import load_network, save_model
from tests.rasters import read

SAMPLES = Path(__file__).parents[1] / "stored/format-1"


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.fixture(scope="module")
def resnet_model(tmp_path_factory):
    """The stored height model with a timm backbone, whose batch norms are folded when it maps."""
    spec = read_spec(SAMPLES / "height.safetensors")
    architecture = spec.architecture.model_copy(update={"backbone": "test_resnet", "stages": (1, 2)})
    torch.manual_seed(0)
    network = Calculator(architecture, spec.inputs, spec.outputs)
    path = tmp_path_factory.mktemp("resnet") / "model.safetensors"
    save_model(path, network, spec.model_copy(update={"architecture": architecture}))
    return path


def test_sixteen_maps_on_four_threads_equal_one_alone(resnet_model, tmp_path):
    def mapped(name):
        landgauge.map(SAMPLES / "scene.tif", tmp_path / f"{name}.tif", model=resnet_model, device="cpu")
        return read(tmp_path / f"{name}.tif")

    threads_before = torch.get_num_threads(), in_new_thread(torch.get_num_threads)
    alone = mapped("alone")
    with ThreadPoolExecutor(4) as pool:
        for together in pool.map(mapped, range(16)):
            np.testing.assert_equal(together, alone)
    assert np.nanstd(alone["height"]) > 0
    assert (torch.get_num_threads(), in_new_thread(torch.get_num_threads)) == threads_before


def test_mapping_never_patches_the_modules_of_other_threads(resnet_model, tmp_path, monkeypatch):
    """A tracer would run the backbone with `nn.Module.__call__` replaced, which breaks every other thread."""
    call, forward, untouched = nn.Module.__call__, BasicBlock.forward, []

    def watched(block, features):
        untouched.append(nn.Module.__call__ is call)
        return forward(block, features)

    monkeypatch.setattr(BasicBlock, "forward", watched)
    landgauge.map(SAMPLES / "scene.tif", tmp_path / "map.tif", model=resnet_model, device="cpu")
    assert set(untouched) == {True}


def test_loading_and_inspecting_draw_nothing_from_the_global_generator(resnet_model):
    before = torch.get_rng_state()
    for path in (resnet_model, *SAMPLES.glob("*.safetensors")):
        load_network(path)
    inspect_backbone("test_vit", 16)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", [name for name in encoder_names() if name.endswith("-nano")])
def test_every_encoder_can_be_built_from_a_private_generator(name):
    if name.startswith("dofa"):
        pytest.importorskip("torchgeo")
    before = torch.get_rng_state()
    with PrivateGenerator():
        build_encoder(EncoderSpec(name=name, bands=2, wavelengths_nm=(500, 800), image_size=16, pixel_size_m=30))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_limit_on_weights_holds_in_its_own_thread_only():
    with weight_limit(110, "Too many."):
        assert in_new_thread(lambda: nn.Linear(100, 100)).weight.shape == (100, 100)
        nn.Linear(10, 10)  # 100 weights and 10 biases
        with pytest.raises(LandgaugeError, match="Too many"):
            nn.Linear(1, 1)
    nn.Linear(100, 100)


def test_a_thread_count_holds_in_its_own_thread_only():
    own, default = torch.get_num_threads(), in_new_thread(torch.get_num_threads)
    entered, checked = threading.Event(), threading.Event()

    def capped():
        with torch_threads(default + 1):
            entered.set()
            checked.wait()
            inside = torch.get_num_threads()
        return inside, torch.get_num_threads()

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(capped)
        entered.wait(60)
        meanwhile = torch.get_num_threads(), in_new_thread(torch.get_num_threads)
        checked.set()
    assert meanwhile == (own, default)
    assert result.result() == (default + 1, default)
