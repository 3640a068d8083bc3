"""One cell's label as a GeoTIFF."""

from pathlib import Path

import numpy as np
import tifffile

from landgauge.archive.cells import Cell, CellGrid
from landgauge.errors import LandgaugeError

_PIXEL_SCALE, _TIE_POINT, _GEO_KEYS, _NODATA = 33550, 33922, 34735, 42113


def write_label(path: Path, values: np.ndarray, fill: float, cell: Cell, cells: CellGrid) -> None:
    keys = (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, cell.epsg)  # projected, pixel is area, this CRS
    tags = [
        (_PIXEL_SCALE, "d", 3, (cells.resolution, cells.resolution, 0), True),
        (_TIE_POINT, "d", 6, (0, 0, 0, cell.col * cells.side_m, cell.row * cells.side_m, 0), True),
        (_GEO_KEYS, "H", len(keys), keys, True),
        (_NODATA, "s", 0, str(fill), True),
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, compression="zlib", compressionargs={"level": 1}, metadata=None, extratags=tags)


def read_label(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Stored numbers, and where they are fill."""
    try:
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            values = page.asarray().reshape(page.imagelength, page.imagewidth)
            return values, values == float(page.tags.valueof(_NODATA, "nan"))
    except (OSError, ValueError, RuntimeError, IndexError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged"
        raise LandgaugeError(f"Cannot read the label {path}: {cause}. Make or download the task again.") from error
