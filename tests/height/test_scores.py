import numpy as np
import pytest
import shapely
import torch
from sklearn import metrics

import landgauge
from landgauge import LandgaugeError
from landgauge.carbon.biomass import Biomass
from landgauge.height.metrics import RegressionScores
from landgauge.height.training_job import quantile_loss
from landgauge.models.spec import OutputSpec, read_spec
from landgauge.options.groups import BiomassOptions
from tests.rasters import placed, read, write, write_shapes


def test_metrics_agree_with_scikit_learn_and_pool_over_blocks():
    random = np.random.default_rng(0)
    true = random.uniform(0, 70, 1000) * (random.random(1000) < 0.7)
    guess = abs(true + random.normal(0.5, 3, 1000))
    scores = RegressionScores()
    for part in np.split(np.arange(1000), [100]):
        scores.add({"height": guess[part]}, {"height": true[part]}, np.ones(len(part), bool))
    true, guess = true[true < 60], guess[true < 60]
    rmse, trees = metrics.root_mean_squared_error(true, guess), true >= 2
    assert scores.metrics(Biomass.from_options(BiomassOptions()))["height"] == pytest.approx(
        {
            "mae": metrics.mean_absolute_error(true, guess),
            "rmse": rmse,
            "bias": (guess - true).mean(),
            "r2": metrics.r2_score(true, guess),
            "psnr": 10 * np.log10(60**2 / rmse**2),
            "nmae": 100 * metrics.mean_absolute_percentage_error(1 + true[trees], 1 + guess[trees]),
            "iou": 100 * (trees & (guess >= 2)).sum() / ((trees | (guess >= 2)).sum() + 1),
        }
    )


@pytest.mark.parametrize("level", [0.05, 0.5])
def test_unlabelled_pixels_add_nothing_to_the_loss(level):
    predicted = torch.tensor([[[[1.0, 5.0, 99.0]]]], requires_grad=True)
    output = OutputSpec(name="height", quantiles=(level,), mean=0, deviation=4)
    loss = quantile_loss(
        {"height": predicted}, {"height": torch.tensor([[[2.0, 2.0, np.nan]]])}, [output], {"height": 0.5}
    )
    loss.backward()
    assert loss.item() == pytest.approx(0.5 * 2 * metrics.mean_pinball_loss([2, 2], [1, 5], alpha=level) / 4)
    assert predicted.grad[0, 0, 0, 2] == 0


def test_evaluate_scores_the_map_and_beats_the_median(site, model, tmp_path):
    landgauge.map(site / "scene.tif", tmp_path / "map.tif", model=model)
    mapped, true = read(tmp_path / "map.tif")["height"][:, 208:], read(site / "east.tif")["height"]
    classes = np.repeat(np.uint8([6, 7, 9, 0]), 80)[:, None].repeat(320, 1)
    mask = write(tmp_path / "mask.tif", classes, crs="EPSG:32632", transform=placed(1, y=5_200_000))
    # The polygon reaches into row 100, but not to its pixels' centres.
    north = write_shapes(tmp_path / "north.gpkg", [shapely.box(499_000, 5_199_899.7, 501_000, 5_200_100)], "EPSG:32632")
    cases = [({}, 320), ({"mask": mask}, 240), ({"mask": mask, "classes": "6,7"}, 160), ({"mask": north}, 100)]
    for options, rows in cases:
        result = landgauge.evaluate(model, image=site / "scene.tif", height=site / "east.tif", **options)
        errors = (mapped - true)[:rows]
        assert result["pixels"] == np.isfinite(errors).sum()
        assert result["metrics"]["height"]["mae"] == pytest.approx(np.nanmean(abs(errors)), rel=0.01)
        baseline = abs(true[:rows] - read_spec(model).medians["height"])[np.isfinite(errors)].mean()
        assert result["baseline"]["height"]["mae"] == pytest.approx(baseline, rel=1e-5)
        assert result["metrics"]["height"]["mae"] < 0.7 * baseline


def test_training_ground_is_left_out_of_a_score(site, model):
    description = read_spec(model)
    pair = {"image": site / "scene.tif", "height": site / "west.tif"}
    result = landgauge.evaluate(model, **pair)
    assert result["training_pixels"] == pytest.approx(description.training["pixels"], abs=5)
    assert result["pixels"] == result["validation_pixels"]
    assert result["metrics"]["height"]["mae"] == pytest.approx(description.validation["height"]["mae"], rel=0.01)
    everything = landgauge.evaluate(model, **pair, include_training=True)
    assert everything["pixels"] == result["pixels"] + result["training_pixels"]


def test_a_mask_that_selects_nothing(site, model):
    with pytest.raises(LandgaugeError, match="--classes"):
        landgauge.evaluate(
            model, image=site / "scene.tif", height=site / "east.tif", mask=site / "east.tif", classes=999
        )
