import numpy as np
import pytest
from rasterio.crs import CRS
from rasterio.warp import transform

from landgauge.raster import resample as resampling
from landgauge.raster.grid import LONLAT, Grid
from landgauge.raster.resample import resample
from tests.rasters import UTM, placed


def grid(size, side, **corner):
    return Grid(CRS.from_string(UTM), placed(size, **corner), side, side)


def moved(values, source, target, method="smooth"):
    values = np.asarray(values, np.float32)[None]
    return resample(lambda window: window.view(values, source.window).copy(), 1, source, target, method)[0]


def test_fill_does_not_leak_into_an_average():
    assert moved([[10, 10], [10, np.nan]], grid(10, 2), grid(20, 1)) == pytest.approx(10)
    assert np.isnan(moved([[10, np.nan], [np.nan, np.nan]], grid(10, 2), grid(20, 1)))


def test_classes_are_never_interpolated():
    assert moved([[41, 81], [41, 81]], grid(10, 2), grid(5, 4), "nearest").tolist() == [[41, 41, 81, 81]] * 4


def test_there_is_no_half_pixel_shift():
    centres = 50_210 + 20 * np.arange(6)
    result = moved(np.tile(centres - 50_000, (6, 1)), grid(20, 6, x=50_200), grid(10, 12, x=50_200))
    np.testing.assert_allclose(result[5, 1:-1], 215 + 10 * np.arange(10), atol=1e-3)


@pytest.mark.parametrize("degrees", [0.00005, 0.0004])
def test_another_crs_gives_the_right_values_whatever_the_blocks(degrees, monkeypatch):
    source = grid(10, 900)
    ramp = np.tile(10 * (np.arange(900) + 0.5), (900, 1))  # metres east of the corner
    target = Grid(LONLAT, placed(degrees, 3.01, 45.145), 150, 150)
    whole = moved(ramp, source, target)
    lons, lats = target.coordinates(*(np.indices(target.shape)[::-1].reshape(2, -1) + 0.5))
    np.testing.assert_allclose(whole.ravel(), np.array(transform(LONLAT, UTM, lons, lats)[0]) - 500_000, atol=0.5)

    monkeypatch.setattr(resampling, "_MAX_SOURCE_PIXELS", 4000)
    for block in target.window.split(64, 64):
        np.testing.assert_allclose(moved(ramp, source, target[block]), block.view(whole, target.window), atol=0.05)
