"""A small GeoTIFF as bytes. It is built in memory, since GDAL only logs a full disk when it closes a file."""

from collections.abc import Mapping

import numpy as np
from rasterio.io import MemoryFile

from landgauge.raster.grid import Grid


def geotiff_bytes(
    layers: np.ndarray, grid: Grid, options: Mapping[str, object], tags: Mapping[str, str], **properties: object
) -> bytes:
    """`options` are rasterio's for creating a file, and `properties` its dataset's, such as `descriptions`."""
    with MemoryFile() as memory:
        with memory.open(
            "GTiff", grid.width, grid.height, len(layers), grid.crs, grid.transform, layers.dtype, **options
        ) as file:
            file.write(layers)
            file.update_tags(**tags)
            for name, value in properties.items():
                setattr(file, name, value)
        return memory.read()
