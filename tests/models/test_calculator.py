import copy
import json
from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional

import landgauge
from landgauge import LandgaugeError
from landgauge.height.configure import design_network
from landgauge.models.backbones import Backbone, inspect_backbone
from landgauge.models.calculator import Adapter, Calculator
from landgauge.models.inference import accelerate
from landgauge.models.spec import Architecture, BroadBandInputs, OutputSpec, read_spec
from landgauge.models.storage import load_network
from landgauge.training.recipes import DEFAULT


def attention_by_torch(adapter, tokens, prompt):
    def heads(values):
        return values.reshape(-1, 4, len(prompt) // 4).transpose(0, 1)

    normed = adapter.key_norm(tokens)
    return functional.scaled_dot_product_attention(
        *map(heads, (prompt, adapter.key(normed), adapter.value(normed)))
    ).flatten()


@pytest.mark.parametrize(("radius", "seen"), [(None, slice(None)), (1, slice(2, 5))])
def test_the_adapter_is_cross_attention_with_residuals(radius, seen):
    torch.manual_seed(0)
    adapter, tokens, prompt = Adapter(16, radius), torch.randn(1, 7, 7, 16), torch.randn(16) / 2
    joined = tokens[0, 3, 3] + attention_by_torch(adapter, tokens[0, seen, seen], prompt)
    expected = joined + adapter.mlp(adapter.mlp_norm(joined))
    torch.testing.assert_close(
        adapter(tokens, prompt)[0, 3, 3], expected, atol=3e-3, rtol=0
    )  # scores are softly capped


@pytest.mark.parametrize(
    ("backbone", "stride", "fixed"),
    [
        ("compact", 16, False),
        ("resnet10t", 16, False),
        ("test_convnext", 16, False),
        ("swin_tiny_patch4_window7_224", 112, False),
        ("mobilenetv3_small_050", 48, True),  # squeeze-and-excitation sees the whole window
        ("test_vit", 48, True),
    ],
)
def test_backbones_of_every_family_give_pixel_maps_and_survive_acceleration(backbone, stride, fixed):
    recipe, architecture, tiling = design_network(replace(DEFAULT, backbone=backbone, crop=96), 1000)
    assert (tiling.stride, tiling.fixed) == (stride, fixed)
    inputs = BroadBandInputs(unit="reflectance", mean=(0,) * 4, deviation=(1,) * 4, pixel_size_m=1)
    network = Calculator(
        architecture, inputs, [OutputSpec(name="height", quantiles=recipe.quantiles, mean=0, deviation=1)]
    )
    image = torch.randn(2, 4, recipe.crop, recipe.crop)
    with torch.no_grad():
        network(image)  # moves the normalisation statistics off their defaults
        plain = network.eval()(image)["height"]
        fast = accelerate(copy.deepcopy(network), torch.device("cpu"))(image)["height"]
    assert plain.shape == (2, 3, recipe.crop, recipe.crop)
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backbone", ["compact", "resnet18", "test_resnet"])
def test_acceleration_folds_every_batch_norm_of_a_resnet(backbone):
    architecture = Architecture(
        backbone=backbone, stages=(1, 2), token_stride=4, width=8, decoder_width=8, attention_radius=2
    )
    inputs = BroadBandInputs(unit="reflectance", mean=(0,) * 4, deviation=(1,) * 4, pixel_size_m=1)
    network = accelerate(Calculator(architecture, inputs, []), torch.device("cpu"))
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules())


def test_three_band_weights_give_near_infrared_the_red_filter(tmp_path):
    published = timm.create_model("test_resnet")
    save_file(published.state_dict(), tmp_path / "weights.safetensors")
    adapted = Backbone("test_resnet", (1, 2), {}, tmp_path / "weights.safetensors").body.conv1[0].weight
    torch.testing.assert_close(adapted, published.conv1[0].weight[:, [0, 1, 2, 0]] * 3 / 4)


def test_weights_under_other_keys_are_never_a_silent_random_start(tmp_path):
    published = timm.create_model("test_resnet").state_dict()
    save_file({key.replace("layer2", "stage2"): value for key, value in published.items()}, tmp_path / "w.safetensors")
    with pytest.raises(LandgaugeError, match=r"w\.safetensors does not hold .* it lacks layer2"):
        Backbone("test_resnet", (1, 2), {}, tmp_path / "w.safetensors")


def test_only_safetensors_are_fetched(tmp_path, monkeypatch):
    """timm would read these weights as a NumPy archive, and those of a model that is not on the hub as a pickle."""
    name, asked = "vit_tiny_patch16_224.augreg_in21k_ft_in1k", []
    published = timm.create_model(name, depth=1)
    save_file(published.state_dict(), tmp_path / "w.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *a: asked.append(a) or tmp_path / "w.safetensors")
    for weights in (True, tmp_path / "w.safetensors"):
        loaded = Backbone(name, (0,), {"depth": 1}, weights).body.model
        assert torch.equal(loaded.blocks[0].attn.qkv.weight, published.blocks[0].attn.qkv.weight)
    assert asked == [(f"timm/{name}", "model.safetensors")]
    stated = replace(timm.get_pretrained_cfg("test_resnet"), hf_hub_id=None, url="file:///weights.pth")
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda _: stated)
    with pytest.raises(LandgaugeError, match="it has none there"):
        Backbone("test_resnet", (1,), {}, True)


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("architecture", {"width": 10**6}, "not a landgauge model"),
        ("tiling", {"margin": 10**6}, "not a landgauge model"),
        ("architecture", {"decoder": "resnet", "decoder_width": 8192}, "far larger than the weights"),
        ("architecture", {"baseline": "unheard-of"}, "cannot be built"),
    ],
)
def test_a_description_cannot_ask_for_a_huge_network(model, tmp_path, part, changes, message):
    stated = read_spec(model).model_dump(mode="json")
    stated[part] |= changes
    save_file({"a": torch.zeros(1)}, tmp_path / "huge", {"landgauge": json.dumps(stated)})
    with pytest.raises(LandgaugeError, match=f"huge .*{message}"):
        load_network(tmp_path / "huge")


def test_missing_weights_and_unknown_names_are_errors(tmp_path):
    (tmp_path / "weights.safetensors").write_text("not weights")
    with pytest.raises(LandgaugeError, match="--no-pretrained"):
        Backbone("test_resnet", (1,), {}, tmp_path / "weights.safetensors")
    with pytest.raises(LandgaugeError, match="Try resnet18"):
        inspect_backbone("resnett18", 16)


def test_damaged_and_newer_models_are_refused(model, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(model.read_bytes()[:-100])
    with pytest.raises(LandgaugeError, match=r"cut\.safetensors is truncated"):
        landgauge.info(tmp_path / "cut.safetensors")
    save_file({"a": torch.zeros(1)}, tmp_path / "new", {"landgauge": json.dumps({"format_version": 99})})
    with pytest.raises(LandgaugeError, match="Upgrade landgauge"):
        landgauge.info(tmp_path / "new")
