import dask.array
import numpy as np
import pytest
import torch
import xarray
from hypothesis import given
from hypothesis import strategies as st

import landgauge
from landgauge.physics.variables import INDICES

PIXEL = {"blue": 0.05, "green": 0.08, "red": 0.1, "nir": 0.4}
EXPECTED = {"ndvi": 0.6, "gndvi": 0.32 / 0.48, "savi": 0.45, "evi": 0.75 / 1.625, "ndwi": -0.32 / 0.48}
KINDS = {
    "numpy": lambda value: np.full(3, value, np.float32),
    "xarray": lambda value: xarray.DataArray(np.full(3, value)),
    "torch": lambda value: torch.full((3,), value),
    "number": float,
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("index", INDICES, ids=lambda index: index.name)
def test_each_index_has_its_own_constants(index, kind):
    bands = {name: kind(value) for name, value in PIXEL.items()}
    np.testing.assert_allclose(index.compute(bands), EXPECTED[index.name], rtol=1e-6)
    impossible = {name: kind(-2.0 if name == "nir" else 0.1) for name in PIXEL}
    assert np.isnan(np.asarray(index.compute(impossible))).all()


@pytest.mark.parametrize("wrap", [np.asarray, xarray.DataArray, torch.from_numpy])
def test_unsigned_integers_do_not_wrap(wrap):
    red, nir = (wrap(np.array([number], np.uint16)) for number in (3000, 1000))
    assert float(landgauge.ndvi(red=red, nir=nir)[0]) == -0.5


def test_dask_stays_lazy():
    red, nir = (xarray.DataArray(dask.array.full(4, number, dtype="uint16", chunks=2)) for number in (1000, 4000))
    result = landgauge.ndvi(red=red, nir=nir)
    assert isinstance(result.data, dask.array.Array)
    np.testing.assert_allclose(result.compute(), 0.6)


def test_gradients_flow_through_tensors():
    nir = torch.tensor(0.4, requires_grad=True)
    landgauge.ndvi(red=torch.tensor(0.1), nir=nir).backward()
    assert float(nir.grad) == pytest.approx(2 * 0.1 / 0.5**2)


def test_masked_pixels_are_nan():
    red = np.ma.masked_equal(np.array([0, 1000], np.uint16), 0)
    np.testing.assert_allclose(landgauge.ndvi(red=red, nir=np.array([4000, 4000])), [np.nan, 0.6])


def test_empty_pixels_and_vanishing_denominators_are_nan():
    assert np.isnan(landgauge.ndvi(red=0, nir=0))
    assert np.isnan(landgauge.evi(blue=0.4, red=0.28, nir=0.33))  # the denominator is 0.01
    assert landgauge.ndwi(green=0.05, nir=-0.001) == pytest.approx(0.051 / 0.049)  # dark water stays mapped


@given(st.integers(1, 65535), st.integers(1, 65535))
def test_normalised_differences_are_bounded_and_antisymmetric(green, nir):
    bands = {"green": np.uint16(green), "nir": np.uint16(nir)}
    assert landgauge.gndvi(**bands) == -landgauge.ndwi(**bands) == pytest.approx((nir - green) / (nir + green))
