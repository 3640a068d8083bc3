"""The ChronoEarth authors' way: unzip, resample each band with rasterio, and write float32 deflate patches."""

import math
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from rasterio.warp import Resampling, reproject

KEPT = [*range(10, 58), *range(81, 98), *range(101, 120), *range(134, 165), *range(182, 222)]
SIZE, SIDE = 128, 3840


def main(product: Path, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    patches: dict[tuple[int, int], list[np.ndarray]] = {}
    with tempfile.TemporaryDirectory(dir=output) as folder, zipfile.ZipFile(product) as archive:
        archive.extractall(folder)
        for number in KEPT:
            with rasterio.open(next(Path(folder).glob(f"*_B{number:03}_*"))) as source:
                crs, (west, south, east, north) = source.crs, source.bounds
                left, top = math.floor(west / SIDE), math.ceil(north / SIDE)
                rows, cols = top - math.floor(south / SIDE), math.ceil(east / SIDE) - left
                band = np.zeros((rows * SIZE, cols * SIZE), np.float32)
                placed = Affine(30, 0, left * SIDE, 0, -30, top * SIDE)
                reproject(
                    rasterio.band(source, 1), band, dst_transform=placed, dst_crs=crs, resampling=Resampling.bilinear
                )
            cells = band.reshape(rows, SIZE, cols, SIZE).swapaxes(1, 2)
            patches = patches or {place: [] for place in np.ndindex(rows, cols) if (cells[place] == 0).mean() <= 0.1}
            for place, layers in patches.items():
                layers.append(cells[place].copy())
    layout = {"count": len(KEPT), "height": SIZE, "width": SIZE, "dtype": "float32", "compress": "deflate", "crs": crs}
    for (row, col), layers in patches.items():
        corner = placed @ Affine.translation(col * SIZE, row * SIZE)
        with rasterio.open(output / f"{left + col}_{top - row}.TIF", "w", transform=corner, **layout) as target:
            target.write(np.stack(layers))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
