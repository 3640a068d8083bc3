"""`Scene` as a user of rasterio or xarray meets it. rasterio and rioxarray give the expected values."""

import datetime as dt
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rioxarray
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal
from rasterio import windows

import landgauge
from landgauge import LandgaugeError, Scene, open_scene
from tests.rasters import BGRN, flat, read, write, write_scene
from tests.sensors import products


@pytest.fixture
def path(tmp_path):
    counts = np.random.default_rng(0).integers(200, 4000, (4, 24, 40), "uint16")
    counts[:, 0, 0] = 0
    return write_scene(tmp_path / "2022-04-13.tif", counts)


def open_files(folder):
    targets = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [target for target in targets if target.startswith(str(folder))]


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="only Linux lists a process's open files")
@pytest.mark.parametrize("kind", ["product", "tiles", "netcdf"])
def test_no_file_stays_open(tmp_path, path, kind):
    folder = tmp_path / kind
    folder.mkdir()
    if kind == "netcdf":
        open_scene(path).to_xarray().to_netcdf(folder / "a.nc", engine="h5netcdf")
    else:
        {"product": products.landsat, "tiles": products.dimap}[kind](folder)
    with open_scene(folder) as scene:
        assert not open_files(folder)
        values = scene.read()
        assert open_files(folder)
    assert not open_files(folder)
    with scene.to_xarray(BGRN) as data:
        assert_array_equal(data, values)
    assert not open_files(folder)


def test_the_repr_is_one_line(path):
    assert (
        repr(open_scene(path)) == "<Scene 2022-04-13.tif: raster, 2022-04-13, 4 bands of 24 x 40 pixels, reflectance>"
    )


def test_a_rasterio_window_reads_what_rasterio_reads(path):
    scene = open_scene(path)
    with rasterio.open(path) as source:
        window = windows.from_bounds(500_050, 4_999_900, 500_200, 4_999_980, source.transform)
        expected = source.read(window=window) * 1e-4
    assert_allclose(scene.read(window=window), expected, rtol=1e-6)
    assert_allclose(scene.read(window=(2, 5, 8, 15)), expected, rtol=1e-6)
    with pytest.raises(LandgaugeError, match="at least one pixel"):
        scene.read(window=windows.Window(0, 0, 0, 4))


@pytest.mark.parametrize("chunks", [None, {"x": 16}])
def test_the_array_is_the_one_that_rioxarray_opens(path, chunks):
    data = open_scene(path).to_xarray(chunks=chunks)
    with rioxarray.open_rasterio(path, mask_and_scale=True) as expected:
        assert (data.rio.crs, data.rio.transform()) == (expected.rio.crs, expected.rio.transform())
        for selection in ({}, {"x": 3}, {"band": [3, 1], "y": slice(None, None, -5), "x": [7, 2]}, {"y": slice(0)}):
            assert_allclose(data.isel(selection), expected.isel(selection), rtol=1e-6)
        assert_array_equal(data.x, expected.x)
        assert_array_equal(data.y, expected.y)
    assert data.band.values.tolist() == list(BGRN)
    assert (data.units, data.time) == ("reflectance", np.datetime64("2022-04-13"))
    assert (data.chunks is None) == (chunks is None)
    assert_array_equal(pickle.loads(pickle.dumps(data)), data)


def test_the_array_reads_only_what_is_selected(path, monkeypatch):
    scene = open_scene(path)
    reads = []
    read_window = Scene.read_window

    def spy(self, names, window):
        reads.append((names, window))
        return read_window(self, names, window)

    monkeypatch.setattr(Scene, "read_window", spy)
    part = scene.to_xarray().sel(band=["blue", "nir"]).isel(y=slice(2, 5), x=slice(10, 14))
    assert not reads
    part.load()
    assert reads == [(["blue", "nir"], (2, 10, 3, 4))]


@pytest.mark.parametrize("writer", [products.landsat, products.hyperion, products.naip])
def test_an_array_opens_as_the_scene_that_it_came_from(tmp_path, writer):
    writer(tmp_path)
    scene = open_scene(tmp_path)
    again = open_scene(scene.to_xarray())
    assert (again.unit, again.grid, again.date) == (scene.unit, scene.grid, scene.date)
    assert [(band.name, band.wavelength_nm) for band in again.bands] == [
        (band.name, band.wavelength_nm) for band in scene.bands
    ]
    assert_array_equal(again.read(), scene.read())


def test_a_rotated_grid_keeps_its_transform(tmp_path):
    transform = Affine(10, 2, 500_000, 2, -10, 5_000_000)
    data = open_scene(write_scene(tmp_path / "a.tif", transform=transform)).to_xarray()
    assert "x" not in data.coords
    assert open_scene(data).grid.transform == transform


def test_scenes_and_arrays_map_as_their_paths_do(tmp_path, path):
    other = write_scene(tmp_path / "2022-04-20.tif", shape=(24, 40))
    landgauge.map([path, other], tmp_path / "paths.tif")
    expected = read(tmp_path / "paths.tif")
    first = open_scene(path)
    arrays = [first.to_xarray(), open_scene(other).to_xarray()]
    for scenes in ([first, other], arrays, [open_scene(data) for data in arrays]):
        landgauge.map(scenes, tmp_path / "objects.tif", overwrite=True)
        for name, values in read(tmp_path / "objects.tif").items():
            assert_allclose(values, expected[name], rtol=1e-5, atol=1e-6)


def test_a_scene_keeps_its_options_in_other_commands(tmp_path):
    path = write(tmp_path / "a.tif", flat(1000, 4000, shape=(32, 32)))
    scene = open_scene(path, bands="red,nir", scale=1e-4, date=dt.date(2022, 4, 13))
    assert landgauge.info(scene)["date"] == "2022-04-13"
    assert landgauge.ingest(scene, tmp_path / "archive", size=16, resolution=10)["patches"] > 0
    with pytest.raises(LandgaugeError, match="knows a scene by its files"):
        landgauge.ingest(open_scene(scene.to_xarray()), tmp_path / "archive")
    with pytest.raises(LandgaugeError, match="input"):
        landgauge.map(scene, path, overwrite=True)
