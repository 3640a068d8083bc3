import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from benchmarks.plain_autoencoders import lessvit_loss, spectralvit_loss
from benchmarks.pretraining_step import HYPERION_NM, assert_equal
from landgauge.errors import LandgaugeError
from landgauge.models.encoders import build_encoder, encoder_names, layers
from landgauge.models.encoders.foundation import SENTINEL2_NM, SampledAttention
from landgauge.models.encoders.lessvit import source_lines, spread
from landgauge.models.encoders.spectralvit import SpectralAdapter
from landgauge.models.spec import EncoderSpec

LANDSAT_NM = (482.0, 561.0, 655.0, 865.0, 1609.0, 2201.0)
ENMAP_NM = tuple(torch.linspace(420, 2445, 202).tolist())
NANO = [name for name in encoder_names() if name.endswith("-nano")]
every_autoencoder = pytest.mark.parametrize(
    ("name", "paper"), [(name, paper) for name in ("spectralvit", "lessvit") for paper in (True, False)]
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def encoder(name, bands=LANDSAT_NM, size=16, **options):
    if name.startswith("dofa"):
        pytest.importorskip("torchgeo")
    count, wavelengths = (bands, None) if isinstance(bands, int) else (len(bands), bands)
    return build_encoder(
        EncoderSpec(
            name=name, bands=count, wavelengths_nm=wavelengths, image_size=size, pixel_size_m=30, options=options
        )
    )


def autoencoder(name, paper, bands=HYPERION_NM, **options):
    """With no weight left at 0, where it could hide a leak."""
    model = encoder(name, bands, **options).autoencoder(paper=paper)
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return model


def scene(bands=155):
    valid = torch.rand(2, 1, 16, 16) > 0.2
    return torch.randn(2, bands, 16, 16) * valid, valid


def seeded(call, *arguments):
    torch.manual_seed(1)
    return call(*arguments)


def millions(module):
    return round(sum(weight.numel() for weight in module.parameters()) / 1e6, 1)


@pytest.mark.parametrize("name", NANO)
def test_any_size_gives_tokens_that_train_every_weight(name):
    model = encoder(name)
    grid, summary = model(torch.randn(2, 6, 8, 24))
    assert grid.shape == (2, 8 // model.patch, 24 // model.patch, model.width)
    assert summary.shape == (2, model.width)
    (grid.sum() + summary.sum()).backward()
    assert [key for key, weight in model.named_parameters() if weight.requires_grad and weight.grad is None] == []


def test_base_sizes_are_the_published_ones():
    with torch.device("meta"):
        spectral, less = (encoder(f"{name}-base", 155 * (500.0,), 128) for name in ("spectralvit", "lessvit"))
        four = encoder("lessvit-base", spectral_share=4)
    assert sum(weight.numel() for weight in spectral.adapter.parameters()) == 56_192
    assert (millions(spectral), millions(less), millions(four)) == (87.5, 81.6, 70.9)


@pytest.mark.parametrize("bands", [1, 6, 7, 35, 119, 120, 155, 202])
def test_the_spectral_adapter_sees_every_band(bands):
    spectra = torch.randn(8, bands, requires_grad=True)
    SpectralAdapter(32).eval()(spectra).sum().backward()
    assert spectra.grad.any(0).all()


def test_patches_go_row_by_row_and_back():
    image = torch.arange(48.0).view(1, 2, 4, 6)
    patches = layers.patchify(image, 2)
    assert patches[0, 4].tolist() == [[14, 38], [15, 39], [20, 44], [21, 45]]
    assert torch.equal(layers.unpatchify(patches, (2, 3)), image)


def test_lessvit_knows_bands_by_wavelength_alone():
    order, image = [3, 0, 5, 1, 4, 2], torch.randn(1, 6, 16, 16)
    model, shuffled = encoder("lessvit"), encoder("lessvit", tuple(LANDSAT_NM[band] for band in order))
    shuffled.load_pretrained(model)
    torch.testing.assert_close(shuffled(image[:, order]), model(image), atol=1e-4, rtol=0)
    assert not torch.allclose(model(image[:, order]).grid, model(image).grid, atol=1e-3)


def test_640_m_reaches_the_four_edge_neighbours():
    layout = encoder("lessvit", patch=16, radius_m=640).layout(torch.arange(6)[None], torch.arange(9)[None], (3, 3))
    assert layout.near[0, 4].tolist() == [0, 1, 0, 1, 1, 1, 0, 1, 0]


def test_hyperion_has_five_groups_of_which_37_bands_stay_visible():
    groups = layers.band_groups(HYPERION_NM)
    assert [len(group) for group in groups] == [48, 17, 19, 31, 40]
    for shown in layers.visible_bands(groups, 3, 0.75):
        assert [int(torch.isin(group, shown).sum()) for group in groups] == [12, 4, 4, 7, 10]


def test_every_visible_token_returns_to_its_own_cell():
    shown, visible = (
        layers.visible_bands(layers.band_groups(HYPERION_NM), 2, 0.75),
        torch.tensor([[5, 2], [0, 7]]),
    )
    rows, columns = (functional.pad(index + 1, (1, 0)) for index in (shown, visible))
    addresses = functional.pad(10 * rows[:, :, None] + columns[:, None], (0, 1, 0, 1), value=-1)
    cells = spread(addresses, source_lines(shown, 155), source_lines(visible, 8))
    assert ((cells == 10 * torch.arange(156)[:, None] + torch.arange(9)) | (cells == -1)).all()
    assert (cells >= 0).sum() == 2 * 38 * 3


@every_autoencoder
@pytest.mark.parametrize("bands", [LANDSAT_NM, HYPERION_NM], ids=["few", "many"])
def test_hidden_values_change_nothing_even_in_training(name, paper, bands):
    model, (image, valid) = autoencoder(name, paper, bands).train(), scene(len(bands))
    rebuilt, hidden = seeded(model.reconstruct, image, valid)
    assert hidden.all(1).float().mean() == 0.75
    assert torch.equal(seeded(model.reconstruct, image + 9 * hidden * torch.randn_like(image), valid).rebuilt, rebuilt)
    assert not torch.equal(seeded(model.reconstruct, image + ~hidden, valid).rebuilt * hidden, rebuilt * hidden)


@every_autoencoder
def test_nodata_adds_nothing(name, paper):
    model, (image, valid) = autoencoder(name, paper), scene()
    loss = seeded(model, image, valid)
    assert seeded(model, image.where(valid, torch.nan), valid) == loss
    empty = model(image, torch.zeros_like(valid))
    empty.backward()
    assert empty == 0
    assert not any(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("name", ["spectralvit", "lessvit"])
def test_the_default_loss_is_the_squared_error_of_what_is_rebuilt(name):
    model, (image, valid) = autoencoder(name, False), scene()
    rebuilt, hidden = seeded(model.reconstruct, image, valid)
    terms = [hidden.all(1, keepdim=True), *[hidden.all((2, 3), keepdim=True)] * (name == "lessvit")]
    expected = sum((rebuilt - image)[(term & valid).expand_as(image)].square().mean() for term in terms)
    torch.testing.assert_close(seeded(model, image, valid), expected)


@pytest.mark.parametrize(
    ("name", "plain", "bands", "options"),
    [
        ("spectralvit", spectralvit_loss, HYPERION_NM, {}),
        ("spectralvit", spectralvit_loss, LANDSAT_NM, {"local": False}),
        ("lessvit", lessvit_loss, HYPERION_NM, {"spectral_share": 2, "decoder_depth": 2, "radius_m": 150}),
        ("lessvit", lessvit_loss, LANDSAT_NM[:2], {"wavelength_codes": False}),
    ],
)
def test_loss_and_gradients_equal_a_plain_transcription(name, plain, bands, options):
    assert_equal(autoencoder(name, True, bands, **options).train(name == "lessvit"), plain, *scene(len(bands)))


@every_autoencoder
def test_mixed_precision_and_dropout_give_finite_gradients(name, paper):
    model = autoencoder(name, paper, LANDSAT_NM, dropout=0.1)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(*scene(6))
    loss.backward()
    assert loss.dtype == torch.float32
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_hidden_bands_are_guessed_on_straight_lines():
    wavelengths, visible = torch.tensor([400.0, 500, 600, 900, 1000]), torch.tensor([[3, 1]])
    guess = torch.tensor([[9.0, 5.0]]) @ layers.interpolate_spectral(wavelengths, visible)[0]
    torch.testing.assert_close(guess[0], torch.tensor([5.0, 5, 6, 9, 9]))


def test_dofa_agrees_with_torchgeo_given_micrometres():
    model, image = encoder("dofa-nano").eval(), torch.randn(1, 6, 112, 112)
    expected = model.body.forward_features(image, [wavelength / 1000 for wavelength in LANDSAT_NM])
    torch.testing.assert_close(model(image).summary, expected, atol=1e-4, rtol=0)


def test_sampled_attention_reads_where_its_offsets_point():
    attention, grid = SampledAttention(8, 2), torch.randn(1, 3, 5, 8)
    attention.sampling_offsets.weight.data.zero_()
    attention.sampling_offsets.bias.data = torch.tensor([1.0, 0.0]).repeat(16)  # one column to the right
    expected = attention.proj(attention.qkv(grid)[..., 16:])
    torch.testing.assert_close(attention(grid)[:, :, :-1], expected[:, :, 1:])


@pytest.mark.parametrize("name", NANO)
def test_weights_move_to_other_bands_and_sizes(name):
    options = {"local": False} if name.startswith("spectral") else {}
    source, image = encoder(name, HYPERION_NM, **options).eval(), torch.randn(1, 155, 16, 16)
    twin = encoder(name, HYPERION_NM, **options).eval()
    assert twin.load_pretrained(source) == []
    torch.testing.assert_close(twin(image), source(image))
    for bands in (LANDSAT_NM[:4], ENMAP_NM):
        target = encoder(name, bands, 32, **options)
        notes = " ".join(target.load_pretrained(source))
        assert ("afresh" in notes) == name.startswith(("satmae", "dinov3", "hypersigma"))
        blocks = {key: value for key, value in source.state_dict().items() if "blocks." in key}
        assert all(torch.equal(target.state_dict()[key], value) for key, value in blocks.items())
        assert target(torch.randn(1, len(bands), 16, 16)).grid.isfinite().all()


def test_filters_are_not_kept_for_as_many_other_bands():
    assert "input layer" in encoder("dinov3-nano", LANDSAT_NM[::-1]).load_pretrained(encoder("dinov3-nano"))[0]


def test_a_layer_that_starts_afresh_is_explained_and_never_frozen():
    model = encoder("conv", 3)
    (note,) = model.load_pretrained(encoder("conv", 5))
    assert "pretrained on other bands" in note and "whitening" not in note
    model.freeze()
    assert [key for key, weight in model.named_parameters() if weight.requires_grad] == [
        "spectra.weight",
        "spectra.bias",
    ]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: encoder("lesvit-nano"), "Try lessvit-nano"),
        (lambda: encoder("lessvit", 6), "these 6 bands have none"),
        (lambda: encoder("dofa-nano", 6), "these 6 bands have none"),
        (lambda: encoder("lessvit", (0.48, 0.56)), "in nanometres"),
        (lambda: encoder("spectralvit", pach=2), "pach: there is no such option"),
        (lambda: encoder("lessvit", heads=3), "multiple of"),
        (lambda: encoder("conv", width=8193), "less than or equal to 8192"),
        (lambda: encoder("satmae", patch=65), "less than or equal to 64"),
        (lambda: encoder("spectralvit", width=8192, patch=64), "over a billion weights"),
        (lambda: encoder("spectralvit")(torch.zeros(1, 7, 16, 16)), "built for 6 bands and was given 7"),
        (lambda: encoder("spectralvit")(torch.zeros(1, 6, 16, 18)), "size that 4 divides"),
        (lambda: autoencoder("lessvit", False, patch=16)(*scene()), "too small to mask"),
        (lambda: encoder("satmae-nano").autoencoder(paper=False), "cannot be pretrained"),
        (lambda: encoder("lessvit").load_pretrained(encoder("spectralvit")), "do not fit"),
        (lambda: encoder("lessvit", depth=3).load_pretrained(encoder("lessvit")), "do not fit"),
        (lambda: encoder("spectralvit", heads=2).load_pretrained(encoder("spectralvit")), "do not fit"),
        (lambda: encoder("lessvit", (10_900.0, 12_000.0)).load_pretrained(encoder("lessvit")), "None of these bands"),
        (lambda: encoder("spectralvit").load_published(None), "no published weights"),
        (lambda: encoder("dinov3-nano").load_published(None), "no published weights"),
        (lambda: encoder("satmae", depth=1).load_published(None), "only as pickles"),
        (lambda: encoder("satmae-nano").load_published("weights.pth"), "is a pickle"),
        (lambda: encoder("satmae-nano").load_published("some/weights.safetensors"), "no weights at"),
        (lambda: encoder("satmae-nano").load_published(__file__), "not a safetensors file"),
    ],
)
def test_bad_input_is_explained(attempt, message):
    with pytest.raises(LandgaugeError, match=message):
        attempt()


def checkpoint(name, bands):
    """Random weights under the makers' keys."""
    weights = {key.removeprefix("body."): value for key, value in encoder(name, bands).state_dict().items()}
    if name.startswith("hypersigma"):
        weights = {re.sub("^spat_map", "spec_encoder.spat_map", key): value for key, value in weights.items()}
        weights["spec_encoder.blocks.2.norm1.weight"] = torch.ones(32)
    return weights | {"decoder_blocks.0.norm1.weight": torch.ones(8), "mask_token": torch.ones(8)}


@pytest.mark.parametrize(
    ("name", "bands"),
    [("dofa-nano", SENTINEL2_NM), ("satmae-nano", SENTINEL2_NM), ("dinov3-nano", 3), ("hypersigma-nano", 100)],
)
def test_published_weights_load_whole_or_not_at_all(name, bands, tmp_path):
    weights, path, model = checkpoint(name, bands), tmp_path / "weights.safetensors", encoder(name)
    save_file(weights, path)
    assert bool(model.load_published(path)) == (name != "dofa-nano")
    model.freeze()
    assert any(weight.requires_grad for key, weight in model.named_parameters() if "patch_embed" in key) == (
        name != "dofa-nano"
    )
    own = {key.removeprefix("body."): value for key, value in model.state_dict().items() if "blocks." in key}
    assert all(torch.equal(value, weights[key]) for key, value in own.items())
    if name != "hypersigma-nano":
        assert encoder(name, bands).load_published(str(path)) == []
    lost = next(key for key in own if key.endswith("fc1.weight"))
    for wrong in ({key: weights[key] for key in weights if key != lost}, weights | {"blocks.9.x": torch.ones(1)}):
        save_file(wrong, path)
        with pytest.raises(LandgaugeError, match="These are not weights of"):
            model.load_published(path)


def test_each_documented_size_of_conv_can_be_named():
    assert [len(encoder(f"conv-{size}").blocks) - 1 for size in ("nano", "tiny", "small")] == [0, 2, 4]


def test_a_hub_name_is_fetched_or_is_an_error(tmp_path, monkeypatch):
    save_file(checkpoint("dinov3-nano", 3), tmp_path / "hub")
    hub = {("someone/dino.v3", "model.safetensors"): tmp_path / "hub"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *address: hub[address])
    assert encoder("dinov3-nano", 3).load_published("someone/dino.v3") == []
    with pytest.raises(LandgaugeError, match=r"Cannot get model\.safetensors of timm/vit_small_patch16_dinov3"):
        encoder("dinov3-small", depth=1).load_published(None)


def test_another_package_adds_a_backbone(tmp_path, monkeypatch):
    (tmp_path / "their_lab.py").write_text(
        "from landgauge.models.encoders.base import Encoder\nclass Net(Encoder):\n    width, patch = 5, 1\n"
    )
    (info := tmp_path / "their_lab-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: their-lab\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[landgauge.backbones]\ntheirs = their_lab:Net\nbroken = their_lab:Gone\nwrong = builtins:str\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "theirs" in encoder_names()
    assert encoder("theirs").width == 5
    for name, message in (("broken", "cannot be imported"), ("wrong", "gave a str")):
        with pytest.raises(LandgaugeError, match=message):
            encoder(name)


def test_names_and_specs_need_no_torch():
    code = "import sys, landgauge.models.encoders as r; r.encoder_names(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
