"""Large scenes with real texture, made by repeating a small one."""

from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from rasterio.shutil import copy

import landgauge
from benchmarks.measure import WORK

BANDS = ("blue", "green", "red", "nir")
LAYOUTS = {
    "tiled": {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": "deflate", "predictor": 2, "zlevel": 1},
    "striped": {"blockysize": 16, "compress": "deflate", "predictor": 2, "zlevel": 1},
    "uncompressed": {},
}


def repeated(texture: Path, side: int, layout: str = "tiled") -> Path:
    """Reflectance is stored as uint16 times 10,000, with the texture's clouds as nodata; other values as uint8."""
    path = WORK / f"{texture.stem}-{side}-{layout}.{'jp2' if layout == 'jpeg2000' else 'tif'}"
    if path.exists():
        return path
    if layout == "jpeg2000":
        copy(repeated(texture, side), path, driver="JP2OpenJPEG", quality=100, reversible=True)
        return path

    scene = landgauge.open_scene(texture)
    values, calibrated = np.nan_to_num(scene.read(BANDS)), scene.unit.is_reflectance
    numbers = np.round(values * 10_000).clip(0).astype(np.uint16) if calibrated else values.astype(np.uint8)
    size = round(scene.grid.pixel_size_m[0])
    profile = {"count": 4, "height": side, "width": side, "dtype": numbers.dtype, "photometric": "minisblack"}
    place = {"crs": "EPSG:32631", "transform": Affine(size, 0, 300_000, 0, -size, 5_000_000)}
    WORK.mkdir(exist_ok=True)
    with rasterio.open(
        path, "w", "GTiff", **profile, **place, **LAYOUTS[layout], bigtiff="yes", num_threads=2
    ) as target:
        target.descriptions = BANDS
        if calibrated:
            target.nodata, target.scales = 0, (0.0001,) * 4
        for top in range(0, side, 512):
            rows = np.arange(top, min(top + 512, side))
            stripe = numbers.take(rows, 1, mode="wrap").take(np.arange(side), 2, mode="wrap")
            target.write(stripe, window=((top, top + len(rows)), (0, side)))
    return path
