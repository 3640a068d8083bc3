"""NetCDF and Zarr as xarray, rioxarray and GDAL write them."""

import datetime as dt
import pickle

import numpy as np
import pytest
import rasterio.shutil
import rioxarray
import xarray as xr
from numpy.testing import assert_allclose

import landgauge
from landgauge.errors import LandgaugeError
from tests.rasters import BGRN, placed, read, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr", "ignore::FutureWarning:zarr")

SLOPE = np.arange(24).reshape(4, 6) / 1000  # so that a flipped or transposed image shows
VALUES = np.array([0.05, 0.08, 0.1, 0.4])[:, None, None] + SLOPE
VALUES[:, 0, 1] = np.nan
FORMS = {
    "cube.nc": lambda cube, path: cube.to_netcdf(path, engine="h5netcdf"),
    "classic.nc": lambda cube, path: cube.to_netcdf(path, engine="scipy"),
    "two.zarr": lambda cube, path: cube.to_zarr(path, zarr_format=2),
    "three.zarr": lambda cube, path: cube.to_zarr(path, zarr_format=3, consolidated=False),
}


def dataset():
    coordinates = {"y": 4_999_995.0 - 10 * np.arange(4), "x": 500_005.0 + 10 * np.arange(6)}
    variables = {name: (("y", "x"), layer) for name, layer in zip(BGRN, VALUES, strict=True)}
    return xr.Dataset(variables, coordinates).rio.write_crs(32631)


def saved(cube, folder, name="cube.nc"):
    FORMS[name](cube, folder / name)
    return folder / name


def assert_scene(scene):
    assert (scene.grid.crs.to_epsg(), scene.grid.transform) == (32631, placed())
    assert_allclose(scene.read(BGRN), VALUES, atol=1e-6)


@pytest.mark.parametrize("name", FORMS)
def test_packed_variables_with_one_date(tmp_path, name):
    cube = dataset().expand_dims(time=[np.datetime64("2020-06-01", "s")])
    for band in BGRN:
        cube[band].encoding |= {"dtype": "int16", "scale_factor": 1e-4, "add_offset": -0.1, "_FillValue": -999}
    path = saved(cube, tmp_path, name)
    scene = landgauge.open_scene(path)
    assert_scene(scene)
    assert_scene(pickle.loads(pickle.dumps(scene)))
    assert scene.date == dt.date(2020, 6, 1)
    landgauge.map(path, tmp_path / "map.tif")
    red, nir = VALUES[2:]
    assert_allclose(read(tmp_path / "map.tif")["savi"], 1.5 * (nir - red) / (nir + red + 0.5), atol=1e-5)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("bands", [list(BGRN), ["B02", "B03", "B04", "B08"], [490.0, 560.0, 665.0, 842.0]])
def test_a_band_dimension_in_any_order_of_axes(tmp_path, name, bands):
    cube = dataset().to_dataarray("band").assign_coords(band=bands).transpose("x", "y", "band").sortby("y")
    assert_scene(landgauge.open_scene(saved(cube.to_dataset(name="reflectance"), tmp_path, name)))


def test_a_geotiff_converted_by_gdal_or_rioxarray(tmp_path):
    source = write(tmp_path / "scene.tif", VALUES.astype("float32"), names=BGRN)
    rasterio.shutil.copy(source, tmp_path / "gdal.nc", driver="netCDF")
    assert_scene(landgauge.open_scene(tmp_path / "gdal.nc", bands=BGRN))
    with rioxarray.open_rasterio(source) as array:
        assert_scene(landgauge.open_scene(saved(array.to_dataset(name="image"), tmp_path)))


def test_a_folder_of_dates_is_ingested(tmp_path):
    (tmp_path / "dates").mkdir()
    for day in ("2020-06-01", "2020-07-01"):
        dataset().assign_coords(time=np.datetime64(day, "s")).to_netcdf(tmp_path / f"dates/{day[5:7]}.nc")
    result = landgauge.ingest(tmp_path / "dates", tmp_path / "archive", size=8, resolution=10, max_nodata=0.9)
    assert (result["scenes"], result["failed"]) == (2, [])


def test_cubes_that_are_no_scene(tmp_path):
    dates = np.array(["2020-06-01", "2020-07-01"], "datetime64[s]")
    with pytest.raises(LandgaugeError, match="holds 2 dates"):
        landgauge.open_scene(saved(dataset().expand_dims(time=dates), tmp_path, "two.zarr"))
    with pytest.raises(LandgaugeError, match="not evenly spaced"):
        landgauge.open_scene(saved(dataset().isel(x=[0, 1, 5]), tmp_path, "classic.nc"))
    path = saved(dataset(), tmp_path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(LandgaugeError, match=r"cube\.nc: it is truncated"):
        landgauge.open_scene(path)
