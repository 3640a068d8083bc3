"""A function that reads windows of a grid, as a lazy xarray DataArray that rioxarray and odc-geo can place.

This is a backend in xarray's sense, so it needs no Dask. Importing it imports xarray.
"""

import datetime as dt
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyproj
import xarray
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing  # as xarray's guide to writing a backend prescribes

from landgauge.errors import LandgaugeError
from landgauge.raster.grid import Grid, PixelWindow

_VARIABLE = "values"


@dataclass(frozen=True)
class LazyRaster:
    """Named bands on a grid, and how to read them."""

    read: Callable[[Sequence[str], PixelWindow], np.ndarray]
    """Returns the named bands of a window, as float32 (band, row, column)."""
    close: Callable[[], None]
    grid: Grid
    names: Sequence[str]
    wavelengths_nm: Sequence[float | None]
    acquired: dt.date | None
    attributes: dict[str, str]

    def to_xarray(self, chunks: Any = None) -> xarray.DataArray:
        """Return the bands as (band, y, x), backed by Dask if `chunks` is given."""
        if chunks is not None and importlib.util.find_spec("dask") is None:
            raise LandgaugeError("chunks needs Dask. Install dask, or leave chunks out: the array is lazy without it.")
        source: Any = self
        data = xarray.open_dataarray(source, engine=_Backend, chunks=chunks, cache=False)
        data.name = None
        return data


class _Backend(BackendEntrypoint):
    def open_dataset(self, filename_or_obj: Any, *, drop_variables: Any = None) -> xarray.Dataset:
        raster: LazyRaster = filename_or_obj
        encoding = {"grid_mapping": "spatial_ref", "_FillValue": np.nan}
        values = indexing.LazilyIndexedArray(_WindowedArray(raster))
        variable = xarray.Variable(("band", "y", "x"), values, raster.attributes, encoding)
        dataset = xarray.Dataset({_VARIABLE: variable}, _band_coordinates(raster) | _grid_coordinates(raster.grid))
        dataset.set_close(raster.close)
        return dataset


class _WindowedArray(BackendArray):
    """Reads only the bands that are selected, in the smallest window that holds the selected pixels."""

    def __init__(self, raster: LazyRaster) -> None:
        self.raster = raster
        self.shape = (len(raster.names), *raster.grid.shape)
        self.dtype = np.dtype(np.float32)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        values = indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)
        return np.asarray(values)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        selected = [np.arange(size)[part] for size, part in zip(self.shape, key, strict=True)]
        shape = [len(positions) for positions in selected if positions.ndim]  # an integer drops its dimension
        if 0 in shape:
            return np.empty(shape, self.dtype)
        bands, rows, cols = (np.atleast_1d(positions) for positions in selected)
        top = int(rows.min())
        left = int(cols.min())
        window = PixelWindow(top, left, int(rows.max()) - top + 1, int(cols.max()) - left + 1)
        values = self.raster.read([self.raster.names[band] for band in bands], window)
        if not np.array_equal(rows - top, np.arange(window.height)):
            values = values[:, rows - top]
        if not np.array_equal(cols - left, np.arange(window.width)):
            values = values[:, :, cols - left]
        return values.reshape(shape)


def _band_coordinates(raster: LazyRaster) -> dict[str, Any]:
    coordinates: dict[str, Any] = {"band": list(raster.names)}
    if any(raster.wavelengths_nm):
        coordinates["wavelength_nm"] = ("band", np.array(raster.wavelengths_nm, float))
    if raster.acquired:
        time = raster.acquired.replace(tzinfo=None) if isinstance(raster.acquired, dt.datetime) else raster.acquired
        coordinates["time"] = np.datetime64(time, "ns")
    return coordinates


def _grid_coordinates(grid: Grid) -> dict[str, Any]:
    """Return the grid mapping of CF and the centres of the pixels, or for a rotated grid their rows and columns."""
    transform = grid.transform
    mapping: dict[str, Any] = {"GeoTransform": " ".join(map(str, transform.to_gdal()))}
    if grid.crs:
        mapping |= pyproj.CRS.from_wkt(grid.crs.to_wkt()).to_cf()
        mapping["spatial_ref"] = mapping["crs_wkt"]  # GDAL's name for it
    coordinates: dict[str, Any] = {"spatial_ref": ((), 0, mapping)}
    if not (transform.b or transform.d):
        coordinates["y"] = transform.f + transform.e * (np.arange(grid.height) + 0.5)
        coordinates["x"] = transform.c + transform.a * (np.arange(grid.width) + 0.5)
    else:
        coordinates["row"] = ("y", np.arange(grid.height))
        coordinates["col"] = ("x", np.arange(grid.width))
    return coordinates
