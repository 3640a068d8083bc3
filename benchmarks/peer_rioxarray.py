"""The five indices as a rioxarray and Dask user would write them: SCENE OUTPUT."""

import sys
import threading

import rasterio
import rioxarray
import xarray
from rasterio.enums import Resampling

from benchmarks.indices import CREATION, FACTORS

scene = rioxarray.open_rasterio(sys.argv[1], chunks={"band": -1, "y": 2048, "x": 2048}, lock=False)
values = scene.astype("float32").where(scene != 0) * 1e-4
blue, green, red, nir = (values.isel(band=position, drop=True) for position in range(4))
layers = [
    (nir - red) / (nir + red),
    (nir - green) / (nir + green),
    1.5 * (nir - red) / (nir + red + 0.5),
    2.5 * (nir - red) / (nir + 6 * red - 7.5 * blue + 1),
    (green - nir) / (green + nir),
]
stack = xarray.concat(layers, "band").drop_attrs(deep=False).rio.write_nodata(float("nan"))
stack.rio.to_raster(sys.argv[2], lock=threading.Lock(), **{key.lower(): value for key, value in CREATION.items()})
with rasterio.open(sys.argv[2], "r+") as result:
    result.build_overviews(FACTORS, Resampling.average)
