import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
from safetensors.torch import save_file
from torchvision.models.swin_transformer import SwinTransformer

import landgauge
from landgauge import LandgaugeError
from landgauge.experiments.plan import read_plan
from landgauge.height.configure import design_network
from landgauge.models.calculator import Calculator, build_decoder
from landgauge.models.inference import accelerate
from landgauge.models.spec import Architecture, BroadBandInputs, OutputSpec, read_spec
from landgauge.options.per_command import TrainOptions
from landgauge.training.recipes import PAPER, RECIPES, chosen_recipe
from tests.rasters import read, write, write_scene

INPUTS = BroadBandInputs(unit="reflectance", mean=(0,) * 4, deviation=(1,) * 4, pixel_size_m=1.5)
CHOICES = ("preset", "backbone", "freeze", "baseline", "decoder", "decoder_depth", "variables", "loss_weights")
HEIGHT = [OutputSpec(name="height", mean=0, deviation=1)]


def train_options(**options):
    return TrainOptions(image="scene.tif", height="heights.tif", output="model", **options)


def baseline(name, weights=False, **options):
    recipe = chosen_recipe(PAPER, train_options(baseline=name, **options))
    return Calculator(design_network(recipe, 1000)[1], INPUTS, HEIGHT, weights)


def count(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.fixture
def plot(tmp_path):
    numbers = np.random.default_rng(0).integers(300, 3000, (4, 24, 40), "uint16")
    return {"image": write_scene(tmp_path / "a.tif", numbers), "height": write(tmp_path / "h.tif", numbers[3] / 100)}


@pytest.mark.parametrize(
    ("name", "millions"),  # as their makers publish them, with classifiers
    [
        *{"unet": 24, "deeplabv3": 40, "vit-b": 87, "hvit": 98, "pcpvt": 44, "swin": 88, "pvtv2": 45}.items(),
        *{"scalemae": 304, "dinov2": 86, "clip": 86, "tolan": 304, "satlas": 88, "unet-resnet18": 14}.items(),
    ],
)
def test_each_baseline_is_its_published_network(name, millions):
    with torch.device("meta"):
        network = baseline(name)
    assert count(network) / 1e6 == pytest.approx(millions, rel=0.04)


@pytest.mark.parametrize(
    ("preset", "options", "rate"),
    [
        ("default", {}, 2.5e-4),
        ("default", {"pretrained": False}, 2e-3),
        ("default", {"learning_rate": 1e-3}, 1e-3),
        ("paper", {}, 1e-4),
    ],
)
def test_a_pretrained_baseline_gets_the_rate_that_validated_best(preset, options, rate):
    recipe = chosen_recipe(RECIPES[preset], train_options(baseline="unet-resnet18", **options))
    assert recipe.optimisation.learning_rate == rate


def test_the_unet_is_that_of_segmentation_models_pytorch():
    ours, theirs = (
        baseline("unet", backbone="test_resnet"),
        smp.Unet("tu-test_resnet", encoder_weights=None, in_channels=4),
    )
    image = torch.randn(2, 4, 64, 64)
    with torch.no_grad():
        theirs(image)  # moves the normalisation statistics off their defaults
        ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
        fast = accelerate(copy.deepcopy(ours), torch.device("cpu"))
        torch.testing.assert_close(fast(image)["height"], theirs.eval()(image), atol=1e-4, rtol=0)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in fast.tokeniser.modules())


def test_pickled_weights_must_be_converted_and_must_match(tmp_path, monkeypatch):
    def narrow():
        return SwinTransformer([4, 4], 8, [1] * 4, [1] * 4, [7, 7])

    monkeypatch.setattr("torchgeo.models.swin_v2_b", narrow)
    with pytest.raises(LandgaugeError, match="only as pickles"):
        baseline("satlas", True)
    published = narrow().state_dict()
    save_file(published, tmp_path / "whole.safetensors")
    backbone = baseline("satlas", tmp_path / "whole.safetensors").backbone
    torch.testing.assert_close(
        backbone.body.features[0][0].weight, published["features.0.0.weight"][:, [0, 1, 2, 0]] * 0.75
    )
    assert backbone(torch.zeros(1, 4, 224, 224))[0].shape == (1, 64, 7, 7)
    save_file({key: value for key, value in published.items() if key != "norm.bias"}, tmp_path / "part.safetensors")
    with pytest.raises(LandgaugeError, match=r"such as norm\.bias"):
        baseline("satlas", tmp_path / "part.safetensors")


def test_decoders_have_the_layers_of_the_papers_tables():
    def widths(decoder, kind, **more):
        sizes = {"token_stride": 32, "width": 1024, "decoder_width": 1024, "attention_radius": None, "window_tokens": 7}
        with torch.device("meta"):
            built, width = build_decoder(Architecture(backbone="", stages=(), decoder=decoder, **sizes, **more))
        return [len(layer.bias) for layer in built.modules() if isinstance(layer, kind)], width

    assert widths("mlp", torch.nn.Linear) == ([1024] * 3, 1024)
    assert [len(widths("mlp", torch.nn.Linear, decoder_depth=depth)[0]) for depth in (1, 10)] == [0, 9]
    assert widths("unet", torch.nn.Conv2d) == ([256, 256, 512, 512, *[1024] * 4, 512, 512, 256, 256, 128, 128], 128)
    assert widths("resnet", torch.nn.Conv2d) == ([1024] * 7, 1024)
    assert widths("transformer", torch.nn.LayerNorm) == ([768] * 4, 1024)


@pytest.mark.parametrize(
    "options",
    [
        {"baseline": "unet"},
        {"baseline": "deeplabv3"},
        {"baseline": "vit-b", "backbone": "test_vit"},
        *({"decoder": name} for name in ("unet", "resnet", "transformer")),
    ],
    ids=str,
)
def test_every_kind_of_network_trains_saves_and_maps(train_tiny, plot, tmp_path, monkeypatch, options):
    monkeypatch.setitem(RECIPES, "paper", replace(PAPER, crop=96, decoder_width=32, zoom=1))
    train_tiny(tmp_path / "model", **plot, **options, preset="paper", variables="height", steps=1, batch_size=2)
    assert landgauge.info(tmp_path / "model").items() >= {k: v for k, v in options.items() if k != "backbone"}.items()
    landgauge.map(plot["image"], tmp_path / "map.tif", model=tmp_path / "model")
    bands = read(tmp_path / "map.tif")
    assert len(bands) == 8 and bands["height"].std() > 0
    np.testing.assert_allclose(bands["agb"], 0.067 * bands["height"] ** 2.58, rtol=1e-4, atol=0.005)


def test_a_subset_of_variables_with_weights_from_initial_losses(train_tiny, plot, tmp_path):
    train_tiny(tmp_path / "model", **plot, variables="agb,NDVI", loss_weights="initial", steps=1)
    record = read_spec(tmp_path / "model").training
    losses, weights = record["initial_losses"], record["loss_weights"]
    assert weights["ndvi"] == pytest.approx(losses["agb"] / sum(losses.values())) != 0.5
    scores = landgauge.evaluate(tmp_path / "model", **plot)
    assert list(scores["metrics"]) == list(scores["baseline"]) == ["ndvi", "agb"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "u-net"}, "Choose from unet"),
        ({"baseline": "unet", "backbone": "test_convnext"}, "cannot use the backbone"),
        ({"baseline": "unet", "decoder": "mlp"}, "its own decoder"),
        ({"decoder_depth": 11}, "1 to 10"),
        ({"variables": "height,lai"}, "Choose from ndvi"),
    ],
)
def test_refusals(train_tiny, plot, tmp_path, options, message):
    with pytest.raises(LandgaugeError, match=message):
        train_tiny(tmp_path / "model", **plot, **options)


def test_a_plan_gives_a_table_for_each_variable_with_costs(plot, tmp_path):
    (tmp_path / "plan.toml").write_text("""
        metrics = ["r2", "parameters", "inference_seconds", "memory_mb"]
        scored = ["ndvi", "height"]
        backbone = "test_resnet"
        pretrained = false
        steps = 1
        tasks.plot = { image = "a.tif", height = "h.tif", test_image = "a.tif", test_height = "h.tif" }
        models.both = { variables = "ndvi,height,agb" }
        models.alone = { variables = "ndvi" }
    """)
    result = landgauge.benchmark(tmp_path / "plan.toml", tmp_path / "out")
    found = {(row["table"], row["model"], row["metric"]): row["mean"] for row in result["results"]}
    assert {key[:2] for key in found} == {("ndvi", "both"), ("height", "both"), ("ndvi", "alone")}, result["failed"]
    scores = landgauge.evaluate(tmp_path / "out" / result["runs"][0]["file"], **plot)["metrics"]
    assert [found[name, "both", "r2"] for name in ("ndvi", "height")] == [scores["ndvi"]["r2"], scores["height"]["r2"]]
    least = 4 * (found["ndvi", "both", "parameters"] + 3 * 224**2) / 1e6  # the weights and the three maps
    assert least < found["ndvi", "both", "memory_mb"] < 100
    assert "## ndvi" in result["tables"] and "seconds an image" in result["tables"]


@pytest.mark.parametrize(("table", "models"), [(1, 13), (3, 9), (4, 4), (5, 4), ("A5", 10)])
def test_the_shipped_plans_name_distinct_models(table, models):
    path = Path(__file__).parents[2] / "plans" / f"calculator-table{table}.toml"
    plan = read_plan(path)
    chosen = [
        train_options(**{key: value for key, value in (plan.shared | each).items() if key in CHOICES})
        for each in plan.models.values()
    ]
    assert len({str(chosen_recipe(PAPER, options)) for options in chosen}) == models
