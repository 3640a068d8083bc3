"""Moved to `geotiff`."""

from landgauge.raster.geotiff import write_map as write_map
