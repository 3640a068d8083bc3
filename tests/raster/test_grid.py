import numpy as np
import pytest
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Geod
from rasterio.crs import CRS

from landgauge.raster.grid import LONLAT, Grid, PixelWindow
from tests.rasters import UTM, placed

windows = st.builds(PixelWindow, st.integers(-50, 50), st.integers(-50, 50), st.integers(1, 70), st.integers(1, 70))


@given(windows, st.integers(1, 30), st.integers(1, 30))
def test_blocks_cover_a_window_exactly_once(window, height, width):
    covered = np.zeros(window.shape, int)
    for block in window.split(height, width):
        block.view(covered, window)[:] += 1
    assert (covered == 1).all()


@given(windows, st.integers(1, 32))
def test_snapping_keeps_the_window_and_adds_less_than_two_strides(window, stride):
    snapped = window.snapped(stride)
    assert snapped.intersection(window) == window
    assert all(value % stride == 0 for value in snapped)
    assert snapped.height < window.height + 2 * stride


@given(windows)
def test_a_window_is_found_again_from_its_grid(window):
    grid = Grid(LONLAT, Affine(0.1, 0, 1.1, 0, -0.1, 1.9), 8, 8)  # 0.8 / 0.1 falls short of 8 in floating point
    assert grid.window_of(grid[window]) == grid.aligned_window(grid[window]) == window


def test_bounds_of_a_rotated_grid():
    grid = Grid(CRS.from_string(UTM), Affine.translation(100, 200) @ Affine.rotation(45) @ Affine.scale(10, -10), 2, 2)
    assert grid.bounds == pytest.approx((100, 185.86, 128.28, 214.14), abs=0.01)


def test_pixel_sizes_are_ground_metres():
    geod = Geod(ellps="WGS84")
    degrees = Grid(LONLAT, Affine(0.001, 0, 10, 0, -0.001, 60.001), 2, 2)
    assert degrees.pixel_size_m == pytest.approx(
        (geod.inv(10, 60, 10.001, 60)[2], geod.inv(10, 60, 10, 59.999)[2]), rel=1e-4
    )
    mercator = Grid(CRS.from_epsg(3857), placed(100, 0, 8_399_738), 2, 2)  # 60 degrees north
    assert np.prod(mercator.pixel_size_m) / 1e4 == pytest.approx(0.251, abs=0.001)
    feet = Grid(CRS.from_epsg(2263), placed(100, 1_000_000, 200_000), 2, 2)
    assert np.prod(feet.pixel_size_m) / 1e4 == pytest.approx(0.0929, abs=0.0001)
