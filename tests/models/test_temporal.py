import pytest
import torch

from landgauge.models.fusion import FrameDates, build_fusion
from landgauge.models.spec import EncoderSpec, FusionSpec, InputSpec, Target, TaskModelSpec
from landgauge.models.temporal_networks import FrameBatch, TaskNetwork

DAYS = torch.tensor([[12_000, 12_040, 12_400, 12_500]])


def dates(present=(True,) * 4, days=DAYS, target=12_800):
    return FrameDates(torch.tensor([present]), days, torch.tensor([target]))


def network(backbone, fusion, *, kind="segmentation", paper=False):
    bands, classes = [{"name": str(n)} for n in range(5)], [{"name": n, "code": 1, "colour": (0, 0, 0)} for n in "abc"]
    sensing = {"sensor": "", "unit": "radiance", "bands": bands, "size": 16, "resolution": 30, "clipped": paper}
    torch.manual_seed(0)
    return TaskNetwork(
        TaskModelSpec(
            preset="paper" if paper else "default",
            sensing=InputSpec(**sensing, mean=(1,) * 5, deviation=(2,) * 5),
            encoder=EncoderSpec(name=backbone, bands=5, wavelengths_nm=None, image_size=16, pixel_size_m=30),
            temporal=FusionSpec(name=fusion, paper=paper),
            target=Target(name="t", kind=kind, horizon="short", frames=4, classes=classes),
        )
    )


@pytest.mark.parametrize("paper", [False, True])
def test_a_later_frame_changes_no_earlier_state(paper):
    module, tokens = build_fusion(FusionSpec(name="random", paper=paper), 32), torch.randn(1, 4, 3, 32)
    changed = tokens.clone()
    changed[:, 2] = torch.randn(3, 32)
    before, after = (module.states(each, dates(), last=5) for each in (tokens, changed))
    assert [torch.allclose(before[:, n], after[:, n], atol=1e-6) for n in range(5)] == [True, True, False, False, False]
    assert torch.allclose(module(tokens, dates()), before[:, -1], atol=1e-5)


@pytest.mark.parametrize("kind", ["segmentation", "multilabel"])
@pytest.mark.parametrize("fusion", ["max", "attention", "random"])
def test_padding_changes_nothing_even_through_batch_norm(fusion, kind):
    model, images = network("spectralvit", fusion, kind=kind).train(), torch.randn(1, 4, 5, 16, 16)
    alone = model(FrameBatch(images[:, [1, 3]], dates((True, True), DAYS[:, [1, 3]])))
    assert torch.allclose(model(FrameBatch(images, dates((False, True, False, True)))), alone, atol=1e-5)
    assert not torch.allclose(model(FrameBatch(images, dates())), alone, atol=1e-5)


@pytest.mark.parametrize("paper", [False, True])
@pytest.mark.parametrize("name", ["attention", "random"])
def test_the_dates_of_the_frames_and_of_the_target_count(name, paper):
    module, tokens = build_fusion(FusionSpec(name=name, paper=paper), 32), torch.randn(1, 4, 3, 32)
    usual = module(tokens, dates())
    assert not torch.allclose(module(tokens, dates(target=12_900)), usual, atol=1e-5)
    assert not torch.allclose(module(tokens, dates(days=DAYS + 90)), usual, atol=1e-5)


@pytest.mark.parametrize(("backbone", "paper"), [("conv", False), ("spectralvit", False), ("spectralvit", True)])
def test_any_size_with_nodata_gives_a_finite_map_of_that_size(backbone, paper):
    images = torch.randn(1, 4, 5, 18, 27)
    images[..., :3] = torch.nan
    predicted = network(backbone, "max", paper=paper)(FrameBatch(images, dates()))
    assert (predicted.shape, bool(predicted.isfinite().all())) == ((1, 3, 18, 27), True)


def test_the_convolutional_autoencoder_never_sees_what_is_hidden():
    autoencoder = network("conv", "max").encoder.autoencoder(paper=False)
    image, valid = torch.randn(2, 5, 16, 16), torch.ones(2, 1, 16, 16, dtype=torch.bool)
    torch.nn.init.normal_(autoencoder.correction.weight)
    torch.manual_seed(1)
    rebuilt, hidden = autoencoder.reconstruct(image, valid)
    torch.manual_seed(1)
    assert torch.equal(autoencoder.reconstruct(image + 9 * hidden, valid).rebuilt, rebuilt)
    assert hidden.float().mean() == 0.75
