"""The five indices. Each formula takes NumPy arrays, xarray DataArrays (lazy ones stay lazy) or torch tensors.

An index is NaN where its denominator is not positive, or is so near zero that the index passes `LIMIT`.
That happens only where reflectance is negative or, for EVI, over snow and haze.
"""

from typing import Any

import numpy as np

LIMIT = 2.0
_LEAST_EVI_DENOMINATOR = 0.1  # land gives 1 or more


def ndvi(*, red: Any, nir: Any) -> Any:
    """Normalised difference vegetation index."""
    return _normalised_difference(nir, red)


def gndvi(*, green: Any, nir: Any) -> Any:
    """Green NDVI."""
    return _normalised_difference(nir, green)


def ndwi(*, green: Any, nir: Any) -> Any:
    """McFeeters' water index, which is the negative of GNDVI."""
    return _normalised_difference(green, nir)


def savi(*, red: Any, nir: Any) -> Any:
    """Soil-adjusted vegetation index with L = 0.5. It needs reflectance from 0 to 1."""
    red, nir = _floats(red), _floats(nir)
    return _ratio(1.5 * (nir - red), nir + red + 0.5)


def evi(*, blue: Any, red: Any, nir: Any) -> Any:
    """Enhanced vegetation index. It needs reflectance from 0 to 1."""
    blue, red, nir = _floats(blue), _floats(red), _floats(nir)
    return _ratio(2.5 * (nir - red), nir + 6 * red - 7.5 * blue + 1, _LEAST_EVI_DENOMINATOR)


def _normalised_difference(first: Any, second: Any) -> Any:
    first, second = _floats(first), _floats(second)
    return _ratio(first - second, first + second)


def _floats(values: Any) -> Any:
    """Integers as floats, since unsigned ones wrap when subtracted."""
    if isinstance(values, np.ma.MaskedArray):
        return _floats(values.data) * np.where(values.mask, np.float32("nan"), np.float32(1))
    if not hasattr(values, "dtype"):
        return np.asarray(values, float)
    return values if "float" in str(values.dtype) else values * 1.0


def _ratio(numerator: Any, denominator: Any, least_denominator: float = 0.0) -> Any:
    if hasattr(denominator, "where"):  # xarray and torch
        quotient = numerator / denominator.where(denominator > least_denominator, np.nan)
        return quotient.where(abs(quotient) <= LIMIT, np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        quotient = np.asarray(numerator / denominator)
    np.copyto(quotient, np.nan, where=(denominator <= least_denominator) | (quotient > LIMIT) | (quotient < -LIMIT))
    return quotient[()]
