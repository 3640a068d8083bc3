"""One cell's label as a GeoTIFF."""

import struct
from functools import lru_cache
from pathlib import Path

import numpy as np
import tifffile

from landgauge.archive.cells import Cell, CellGrid
from landgauge.archive.patches import tags_at
from landgauge.errors import LandgaugeError
from landgauge.raster.container import GeoTags, MapBand, geo_tags


def write_label(path: Path, values: np.ndarray, fill: float, cell: Cell, cells: CellGrid) -> None:
    tags = tags_at(_zone_tags(cells, cell.epsg, values.dtype.name, fill), cell, cells)
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, compression="zlib", compressionargs={"level": 1}, metadata=None, extratags=tags)


def read_label(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Stored numbers, and where they are fill."""
    try:
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            values = page.asarray().reshape(page.imagelength, page.imagewidth)
            return values, values == float(page.tags.valueof("GDAL_NODATA", "nan"))
    except (OSError, ValueError, RuntimeError, IndexError, struct.error) as error:
        cause = getattr(error, "strerror", None) or "it is damaged"
        raise LandgaugeError(f"Cannot read the label {path}: {cause}. Make or download the task again.") from error


@lru_cache(maxsize=128)
def _zone_tags(cells: CellGrid, epsg: int, dtype: str, fill: float) -> GeoTags:
    return geo_tags(cells.grid(Cell(epsg, 1, 1)), [MapBand("")], {}, dtype, fill)
