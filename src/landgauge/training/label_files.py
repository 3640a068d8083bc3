"""Former names of the finders in `landgauge.inputs`."""

from landgauge.inputs import find_points as point_sources
from landgauge.inputs import find_rasters as raster_paths

__all__ = ["point_sources", "raster_paths"]
