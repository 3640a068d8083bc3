import math

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import landgauge
from landgauge.carbon.zonal_sums import CorrelatedSum
from landgauge.physics.uncertainty import Correlation, ErrorPatch, Stretch, fit_errors
from landgauge.raster.file import RasterFile
from landgauge.raster.geotiff import GeoTiffContainer, MapBand, write_map
from landgauge.raster.grid import PixelWindow
from tests.rasters import flat, placed, read, square, write, write_scene

pytestmark = pytest.mark.usefixtures("no_page")


def correlated_noise(side, range_pixels, random):
    """Unit variance and exponential correlation, by circulant embedding."""
    lags = np.abs(np.fft.fftfreq(2 * side, 1 / (2 * side)))
    spectrum = np.fft.rfft2(np.exp(-np.hypot(lags[:, None], lags) / range_pixels)).real.clip(0)
    return np.fft.irfft2(np.fft.rfft2(random.normal(size=(2 * side,) * 2)) * np.sqrt(spectrum))[:side, :side]


def deviation(errors, correlation, pixel_size_m):
    whole = PixelWindow(3, 5, *errors.shape)
    total = CorrelatedSum(whole, correlation, pixel_size_m)
    for part in whole.split(23, 41):
        total.add(part, part.view(errors, whole))
    return math.sqrt(total.variance())


@pytest.mark.parametrize(
    ("correlation", "expected"),
    [(Correlation(), 500), (Correlation((300,), (1,)), 2463.7), (Correlation((1e12,), (1,)), 5000)],
)
def test_the_variance_of_a_hundred_hectares(correlation, expected):
    assert deviation(np.full((10, 10), 50.0), correlation, (100, 100)) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("range_m", [5, 30, 300])
def test_binning_a_large_zone_stays_near_the_exact_double_sum(range_m):
    errors = np.exp(0.5 * correlated_noise(70, 5, np.random.default_rng(0)))[:50]
    centres = np.indices(errors.shape).reshape(2, -1).T * (10, 12)
    correlation = Correlation((range_m,), (0.7,))
    exact = math.sqrt(errors.ravel() @ correlation(cdist(centres, centres)) @ errors.ravel())
    assert deviation(errors, correlation, (12, 10)) == pytest.approx(exact, rel=0.03)


def test_known_correlation_and_bias_are_recovered():
    random, mapped = np.random.default_rng(0), np.full((96, 96), 100.0)
    patches = [ErrorPatch(mapped, 1.2 * mapped + 15 * correlated_noise(96, 6, random), mapped / 10) for _ in range(30)]
    errors = fit_errors(patches, (10, 10))
    assert (errors.factor, errors.bias) == pytest.approx((1.5, math.log(1.2)), rel=0.05)
    distances = np.array([10, 60, 120, 400])
    np.testing.assert_allclose(errors.correlation(distances), np.exp(-distances / 60), atol=0.04)


def test_stretching_restores_the_coverage_of_narrow_quantiles():
    true = np.random.default_rng(0).normal(20, 3, 20_000)
    quantiles = np.repeat([[19.0], [20], [22]], len(true), axis=1)
    stretch = Stretch.fit(quantiles, true, true > 0)
    low, high = stretch.apply(quantiles)
    assert (low[0], high[0]) == pytest.approx((20 - 1.645 * 3, 20 + 1.645 * 3), abs=0.1)
    np.testing.assert_allclose(stretch.undo(np.stack([low, quantiles[1], high])), quantiles)


def test_intervals_cover_under_known_correlation_and_bias(tmp_path, report):
    side, sigma, bias, random = 400, 40, 0.05, np.random.default_rng(0)
    stretch = {"low": 1, "high": 1}
    errors = {"factor": 1, "correlation": {"ranges_m": [80], "weights": [1]}, "bias": bias}
    uncertainty = {
        "distribution": stretch,
        "interval": stretch,
        "biomass": errors,
        "scatter_top_m": 1,
        "scatter": [[1]],
    }
    grid = RasterFile(write(tmp_path / "grid.tif", flat(0, shape=(side, side)))).grid
    bands = [MapBand(name) for name in ("agb", "agb_sd", "unfamiliar", "remoteness")]
    layout = GeoTiffContainer(grid, bands, {"model_uncertainty": uncertainty})
    with write_map(tmp_path / "map.tif", layout) as writer:
        writer.write(grid.window, list(flat(200, sigma, 0, 0, shape=grid.shape)))
    windows = [
        PixelWindow(*random.integers(side - size, size=2).tolist(), size, size) for size in [3, 10, 30, 90, 300] * 8
    ]
    rows = report(tmp_path / "map.tif", [square(window.col, window.row, window.width) for window in windows])["zones"]
    low, high, area = (np.array([row[key] for row in rows]) for key in ("agb_t_low", "agb_t_high", "area_ha"))

    fields = (200 * math.exp(random.normal(0, bias)) + sigma * correlated_noise(side, 8, random) for _ in range(200))
    true = area * np.array([[window.view(field, grid.window).mean() for window in windows] for field in fields])
    by_size = ((low <= true) & (true <= high)).reshape(-1, 5).mean(axis=0)
    np.testing.assert_allclose(by_size, 0.9, atol=0.045)
    independent = 1.645 * sigma * area / [window.width for window in windows]
    assert (abs(true - 200 * area) <= independent).mean() < 0.3


def test_a_models_intervals_cover_and_widen_where_it_has_not_been(site, model, tmp_path, report):
    numbers = RasterFile(site / "scene.tif").read([1, 2, 3, 4], PixelWindow(0, 0, 320, 320))
    odd = numbers.copy()
    odd[:, 96:160, 224:288] = flat(3000, 600, 3000, 900, shape=(64, 64))  # purple roofs
    found = {}
    for name, values, east in [("home", numbers, 500_000), ("odd", odd, 500_000), ("far", numbers, 520_000)]:
        scene = write_scene(tmp_path / f"{name}.tif", values, crs="EPSG:32632", transform=placed(1, east, 5_200_000))
        landgauge.map(scene, tmp_path / "map.tif", model=model, overwrite=True)
        zone = square(east / 10 - 50_000 + 5, -20_000, 10, 32)
        found[name] = read(tmp_path / "map.tif"), report(tmp_path / "map.tif", [zone], "EPSG:32632")["total"]

    (home, near), (far, distant), (odd, _) = found["home"], found["far"], found["odd"]
    true = read(site / "east.tif")["height"]
    covered = (home["height_low"][:, 208:] <= true) & (true <= home["height_high"][:, 208:])
    assert covered[(true >= 2) & np.isfinite(home["height"][:, 208:])].mean() > 0.8
    assert np.nanmean(home["unfamiliar"]) < 0.05
    assert odd["unfamiliar"][96:160, 224:288].all()
    assert np.nanmin(far["remoteness"]) == 1
    assert np.nanmean(far["height_high"] - far["height"]) > 1.1 * np.nanmean(home["height_high"] - home["height"])
    assert distant["carbon_t"] == pytest.approx(near["carbon_t"], rel=1e-3)
    assert distant["carbon_t_high"] > 1.3 * near["carbon_t_high"]
    assert near["interval_covers"] == "height error only"
