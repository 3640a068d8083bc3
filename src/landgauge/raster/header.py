"""Moved to `file`."""

from landgauge.raster.file import BandHeader as BandHeader
from landgauge.raster.file import Header as Header
from landgauge.raster.file import require_georeferencing as require_georeferencing
