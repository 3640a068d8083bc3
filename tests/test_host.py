"""The library leaves the program that calls it alone: after a call, and for its other threads during one."""

import importlib.util
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import rasterio
from rasterio.env import get_gdal_config
from threadpoolctl import threadpool_info, threadpool_limits

import landgauge
from landgauge import LandgaugeError, host
from landgauge.raster.file import RasterFile, reading
from landgauge.raster.parallel import run_blocks
from tests.rasters import placed, read, square, write, write_scene, write_shapes


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_scene(folder / "scene.tif", shape=(600, 600))
    heights = np.random.default_rng(0).uniform(0, 30, (1200, 1200)).astype("float32")
    write(folder / "heights.tif", heights, transform=placed(5))
    write_shapes(folder / "zones.gpkg", [square(1, 1, 50)])
    use(folder, folder)  # libraries add filters of their own as they are imported
    return folder


@pytest.fixture
def two_blas_threads():
    with threadpool_limits(2, "blas"):
        yield


def use(inputs, folder, name="map.tif"):
    landgauge.map(inputs / "scene.tif", folder / name, height=inputs / "heights.tif")
    landgauge.info(folder / name)
    landgauge.report(folder / name, zones=inputs / "zones.gpkg")


def settings():
    blas = [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]
    return get_gdal_config("GDAL_CACHEMAX"), blas


def open_rasters():
    return sorted(file.path for file in psutil.Process().open_files() if file.path.endswith(".tif"))


def state(*folders):
    still_open = [path for path in open_rasters() if Path(path).parent in folders]
    threads = [thread for thread in threading.enumerate() if thread.name.startswith(host.THREAD_NAME)]
    return settings(), list(warnings.filters), still_open, threads


@pytest.mark.usefixtures("two_blas_threads")
def test_a_call_leaves_nothing_changed_even_if_it_fails(inputs, tmp_path):
    elevations = write(tmp_path / "elevations.tif", np.full((600, 600), 700, "float32"))
    before = state(inputs, tmp_path)
    use(inputs, tmp_path)
    assert state(inputs, tmp_path) == before
    with pytest.raises(LandgaugeError) as kept_traceback:
        landgauge.map(inputs / "scene.tif", tmp_path / "other.tif", height=elevations)
    assert state(inputs, tmp_path) == before, kept_traceback


@pytest.mark.usefixtures("two_blas_threads")
def test_concurrent_calls_agree_and_leave_nothing_changed(inputs, tmp_path):
    before = state(inputs, tmp_path)
    names = [f"{number}.tif" for number in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # so that the calls interleave in every way
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: use(inputs, tmp_path, name), names))
    finally:
        sys.setswitchinterval(interval)
    assert state(inputs, tmp_path) == before
    for name in names:
        np.testing.assert_array_equal(read(tmp_path / name)["agb"], read(inputs / "map.tif")["agb"])


def test_no_call_swaps_the_warning_filters(inputs, tmp_path, monkeypatch):
    """Two threads that leave `catch_warnings` out of order keep its filters for good, so nothing may use it."""
    callers = []
    enter = warnings.catch_warnings.__enter__

    def spy(self):
        callers.append(sys._getframe(1).f_code.co_filename)
        return enter(self)

    monkeypatch.setattr(warnings.catch_warnings, "__enter__", spy)
    use(inputs, tmp_path)
    assert not callers


def settings_in_a_block():
    with reading():
        return next(run_blocks(lambda _: settings(), [0]))


@pytest.mark.usefixtures("two_blas_threads")
def test_limits_are_set_only_where_no_other_thread_would_notice(monkeypatch):
    monkeypatch.delenv("GDAL_CACHEMAX", raising=False)
    before = settings()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(settings_in_a_block).result() == before
    with host.as_worker():
        cache, blas = settings_in_a_block()
        assert cache == 16 << 20
        assert set(blas) == {1}
    assert settings() == before


def test_the_cache_of_the_callers_own_environment_is_kept():
    with rasterio.Env(GDAL_CACHEMAX=99 << 20), host.as_worker():
        assert settings_in_a_block()[0] == 99 << 20


def test_the_last_call_to_leave_restores_a_setting():
    values = [1]
    setting = host.SharedSetting(lambda: values[-1], values.append, max)
    first = setting.held(30)
    first.__enter__()
    with setting.held(20):
        first.__exit__(None, None, None)
    assert values == [1, 30, 30, 20, 1]


def test_a_call_closes_only_the_files_that_it_opened(inputs, tmp_path):
    path = write(tmp_path / "own.tif", np.ones((4, 4), "uint8"))
    file = RasterFile(path)
    file.read_whole()
    use(inputs, tmp_path)
    assert str(path.resolve()) in open_rasters()
    file.close()
    assert str(path.resolve()) not in open_rasters()
    assert file.read_whole().sum() == 16
    del file
    assert str(path.resolve()) not in open_rasters()


def test_warnings_are_ignored_in_one_thread_only():
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(1) as pool:
        with host.ignoring_warnings(UserWarning):
            warnings.warn("ours", UserWarning, stacklevel=1)
            with pytest.raises(UserWarning, match="theirs"):
                pool.submit(warnings.warn, "theirs", UserWarning).result()
        with pytest.raises(UserWarning, match="ours"):
            warnings.warn("ours", UserWarning, stacklevel=1)


def test_rasterio_need_not_keep_its_private_errors(monkeypatch):
    monkeypatch.setitem(sys.modules, "rasterio._err", None)
    spec = importlib.util.find_spec("landgauge.raster.grid")
    grid = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(grid)
    xs, _ = grid.transform_points(grid.LONLAT, rasterio.CRS.from_epsg(32631), np.array([3.0]), np.array([200.0]))
    assert not np.isfinite(xs).any()
