import math

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import landgauge
from landgauge import LandgaugeError
from landgauge.carbon.calibrate import EXPONENTS, PlotHeights, fit_allometry
from landgauge.physics.uncertainty import correlation_of_points
from tests.rasters import placed, read, square, write, write_scene, write_shapes

pytestmark = pytest.mark.usefixtures("no_page")
A, B = 1.3, 1.6


@pytest.fixture
def surveyed(tmp_path):
    """A hundred square plots of 5 x 5 pixels, each with heights from 0 to its own top."""
    random = np.random.default_rng(0)
    heights = (np.kron(random.uniform(5, 40, (10, 10)), np.ones((5, 5))) * random.random((50, 50))).astype(np.float32)
    inputs = {
        "scenes": write_scene(tmp_path / "scene.tif", shape=(50, 50)),
        "height": write(tmp_path / "heights.tif", heights),
    }
    landgauge.map(**inputs, output=tmp_path / "map.tif")
    shapes = [square(5 * col, 5 * row, 5) for row, col in np.ndindex(10, 10)]
    return inputs, shapes, (A * heights**B).reshape(10, 5, 10, 5).mean(axis=(1, 3)).ravel()


def test_exact_plots_give_the_exact_coefficients_and_dropped_ones_are_named(surveyed, tmp_path):
    _, shapes, agb = surveyed
    fields = {"id": [*map(str, range(100)), "edge"], "agb": [*agb, 5]}
    plots = write_shapes(tmp_path / "plots.gpkg", [*shapes, square(47, 0, 5)], fields=fields)
    result = landgauge.calibrate(tmp_path / "map.tif", plots=plots, output=tmp_path / "fit.json")
    assert (result["a"], result["b"]) == pytest.approx((A, B), rel=1e-4)
    assert result["dropped"] == [{"plot": "edge", "reason": "only 60% of it is mapped"}]
    assert result["cross_validation"]["rmse_t_ha"] < 0.01


def test_the_covariance_is_the_spread_of_repeated_surveys():
    random = np.random.default_rng(0)
    heights = random.uniform(3, 35, 60)
    footprints = [
        PlotHeights(height**EXPONENTS, height, height, 0.05, (50 * place, 0)) for place, height in enumerate(heights)
    ]
    fits = [fit_allometry(footprints, A * heights**B * random.gamma(25, 1 / 25, 60), "plots") for _ in range(400)]
    estimates = np.array([[math.log(fit.a), fit.b] for fit in fits])
    np.testing.assert_allclose(estimates.mean(axis=0), [math.log(A), B], atol=0.04)
    mean, design = A * heights**B, np.column_stack([np.ones(60), np.log(heights)])
    inverse = np.linalg.inv(design.T @ (design * mean[:, None]))
    exact = inverse @ design.T @ (design * (mean**2 / 25)[:, None]) @ inverse
    np.testing.assert_allclose(np.mean([fit.covariance for fit in fits], axis=0), exact, rtol=0.08)
    np.testing.assert_allclose(np.cov(estimates.T), exact, rtol=0.3)


def test_a_fitted_allometry_labels_the_report_and_gives_it_an_interval(surveyed, tmp_path, report):
    inputs, shapes, agb = surveyed
    noisy = agb * np.random.default_rng(1).gamma(25, 1 / 25, 100)
    plots = write_shapes(tmp_path / "plots.gpkg", shapes, fields={"agb": noisy})
    landgauge.calibrate(tmp_path / "map.tif", plots=plots, output=tmp_path / "fit.json")
    landgauge.map(**inputs, output=tmp_path / "fitted.tif", allometry=tmp_path / "fit.json")
    total = report(tmp_path / "fitted.tif", [square(0, 0, 50)])["total"]
    assert (total["allometry"], total["interval_covers"]) == ("calibrated on 100 field plots", "allometry error only")
    assert total["agb_t"] == pytest.approx(noisy.mean() * total["area_ha"], rel=1e-4)
    # The survey's mean has a known standard error, and the ground's own scatter about the curve adds as much again.
    expected = 1.645 * math.sqrt(2) * 0.2 * np.linalg.norm(agb) / agb.sum()
    assert total["agb_t_high"] / total["agb_t"] - 1 == pytest.approx(expected, rel=0.25)


def test_circular_plots_on_a_models_map_give_back_its_own_allometry(site, model, tmp_path):
    landgauge.map(site / "scene.tif", tmp_path / "map.tif", model=model, agb_a=A, agb_b=B)
    agb, (rows, cols) = read(tmp_path / "map.tif")["agb"], np.indices((320, 320)) + 0.5
    centres = [(20 + 40 * row, 20 + 40 * col) for row, col in np.ndindex(8, 8)]
    lines = [
        f"{500_000 + col};{5_200_000 - row};{agb[np.hypot(rows - row, cols - col) < 15].mean()}" for row, col in centres
    ]
    (tmp_path / "plots.csv").write_text("\n".join(["x;y;AGB", *lines]).replace("nan", "").replace(".", ","))
    result = landgauge.calibrate(
        tmp_path / "map.tif", plots=tmp_path / "plots.csv", output=tmp_path / "fit.json", radius=15
    )
    assert (result["a"], result["b"], result["heights"]) == (
        pytest.approx(A, rel=0.03),
        pytest.approx(B, abs=0.01),
        "predicted",
    )
    with pytest.raises(LandgaugeError, match="does not hold for measured heights"):
        landgauge.map(
            site / "scene.tif", tmp_path / "other.tif", height=site / "west.tif", allometry=tmp_path / "fit.json"
        )


def test_a_typing_error_is_named_and_tall_trees_beyond_the_plots_widen_the_interval(surveyed, tmp_path, report):
    inputs, shapes, agb = surveyed
    given = {"map": tmp_path / "map.tif", "output": tmp_path / "fit.json"}
    mistyped = np.where(np.arange(100) == 41, 100, 1) * agb
    with pytest.raises(LandgaugeError, match="furthest plot is feature 42"):
        landgauge.calibrate(**given, plots=write_shapes(tmp_path / "typo.gpkg", shapes, fields={"agb": mistyped}))
    low = np.argsort(agb)[:15]
    landgauge.calibrate(
        **given, plots=write_shapes(tmp_path / "low.gpkg", np.array(shapes)[low], fields={"agb": agb[low]})
    )
    landgauge.map(**inputs, output=tmp_path / "fitted.tif", allometry=tmp_path / "fit.json")
    result = report(tmp_path / "fitted.tif", [square(0, 0, 50), shapes[low[0]]])
    assert [row["agb_t_high"] / row["agb_t"] > 1.3 for row in result["zones"]] == [True, False]
    assert "taller than any in the plots" in result["notes"][0]


def test_the_correlation_between_plots_is_found():
    random = np.random.default_rng(0)
    positions = random.uniform(0, 3000, (1500, 2))
    covariance = 0.6 * np.exp(-cdist(positions, positions) / 100) + 0.4 * np.eye(1500)
    found = correlation_of_points(positions, np.linalg.cholesky(covariance) @ random.normal(size=1500), 25)
    distances = np.array([50, 100, 300])
    np.testing.assert_allclose(found(distances), 0.6 * np.exp(-distances / 100), atol=0.1)


def test_unusable_surveys_and_allometries(surveyed, tmp_path):
    inputs, shapes, agb = surveyed
    given = {"map": tmp_path / "map.tif", "output": tmp_path / "fit.json"}
    with pytest.raises(LandgaugeError, match="3 usable plots"):
        landgauge.calibrate(**given, plots=write_shapes(tmp_path / "few.gpkg", shapes[:3], fields={"agb": agb[:3]}))
    with pytest.raises(LandgaugeError, match="does not follow"):
        landgauge.calibrate(**given, plots=write_shapes(tmp_path / "odd.gpkg", shapes, fields={"agb": 300 - agb}))
    steep = write_shapes(tmp_path / "steep.gpkg", shapes, fields={"agb": 500 * (agb / agb.max()) ** 6})
    with pytest.raises(LandgaugeError, match="varies far more than the mapped heights"):
        landgauge.calibrate(**given, plots=steep)
    with pytest.raises(LandgaugeError, match="as an allometry"):
        landgauge.map(**inputs, output=tmp_path / "other.tif", allometry=tmp_path / "few.gpkg")
    landgauge.calibrate(**given, plots=write_shapes(tmp_path / "plots.gpkg", shapes, fields={"agb": agb}))
    coarse = write_scene(tmp_path / "coarse.tif", transform=placed(30))
    with pytest.raises(LandgaugeError, match="fitted to 10 m pixels"):
        landgauge.map(coarse, tmp_path / "other.tif", height=inputs["height"], allometry=tmp_path / "fit.json")
    flattened = write(tmp_path / "flattened.tif", np.full((10, 10), 9, np.float32), transform=placed(50))
    with pytest.raises(LandgaugeError, match="these heights have 50 m"):
        landgauge.map(inputs["scenes"], tmp_path / "other.tif", height=flattened, allometry=tmp_path / "fit.json")
