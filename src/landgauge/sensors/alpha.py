"""Whether a file's last band is transparency. GDAL flags the last of four 8-bit bands as alpha whatever it holds."""

import numpy as np

from landgauge.raster.file import RasterFile
from landgauge.sensors.bands import BROAD_BANDS_NM, common_name
from landgauge.sensors.quality import MASK_BANDS, QualityBand
from landgauge.sensors.sampling import ENOUGH_SPOTS, MAX_SWEPT_PIXELS, spot_windows

_OPAQUE = (255, 65535)
_MIN_OPAQUE_FRACTION = 0.8  # of the pixels that are not 0; the rest may be a feathered edge


def alpha_mask(file: RasterFile) -> QualityBand | None:
    """Return the last band as a mask if it is nearly all transparent or opaque, and None if it holds data."""
    bands = file.header.bands
    last = bands[-1]
    # Many programs drop the flag when they copy an RGBA picture.
    may_have_lost_flag = len(bands) == 4 and last.dtype == "uint8" and not last.description
    if len(bands) == 1 or not (last.is_alpha or may_have_lost_flag) or common_name(last.description) in BROAD_BANDS_NM:
        return None
    opaque = (*_OPAQUE, 1) if last.is_alpha else _OPAQUE
    fractions = []
    for window in spot_windows(file.grid, exhaustive=True):
        numbers = file.read([last.index], window)
        if (visible := numbers[numbers > 0]).size:
            fractions.append(np.isin(visible, opaque).mean())
        if len(fractions) == ENOUGH_SPOTS:
            break
    needed = _MIN_OPAQUE_FRACTION if last.is_alpha else 1
    is_wholly_transparent = last.is_alpha and file.grid.window.area <= MAX_SWEPT_PIXELS
    is_mask = np.mean(fractions) >= needed if fractions else is_wholly_transparent
    return QualityBand(file, last.index, *MASK_BANDS["alpha"]) if is_mask else None
