"""Aligning a continent's labels with cells, beside a rasterio WarpedVRT read for each cell and year.

    python -m benchmarks.labels [LABEL_RASTER...]

The continent has the Cropland Data Layer's grid and tiling, with fields only under the cells. Both sides run on one
thread and keep their files open. Each raster that is named is also compared with `gdalwarp -r near -et 0`.
"""

import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from rasterio.vrt import WarpedVRT

from benchmarks.measure import WORK
from landgauge.archive.cells import CellGeometry, CellGrid, zone_of
from landgauge.raster.file import RasterFile, reading
from landgauge.raster.grid import Grid
from landgauge.tasks.label_readers import RasterLabels

CELLS, TILE, CACHE_BYTES = CellGrid(), 512, 128 << 20
CONTINENT = Grid(rasterio.CRS.from_epsg(5070), Affine(30, 0, -2_356_095, 0, -30, 3_172_605), 96_523, 153_811)
YEARS = [WORK / f"{year}_30m_cdls.tif" for year in range(2012, 2017)]


def swaths() -> CellGeometry:
    corners = [(32611 + step % 7, 100 + 7 * (step % 9), 1050 + 9 * step) for step in range(20)]
    cells = [(epsg, col + across, row - down) for epsg, col, row in corners for down in range(25) for across in (0, 1)]
    return CellGeometry(CELLS, *np.array(cells).T)


def prepare(ground: CellGeometry) -> None:
    rng = np.random.default_rng(0)
    windows = [CONTINENT.overlap(CELLS.grid(ground[cell])) for cell in range(len(ground))]
    tiles = {tile for window in windows for tile in window.padded(2).snapped(TILE).split(TILE, TILE)}
    layout = {"tiled": True, "blockxsize": TILE, "blockysize": TILE, "compress": "deflate", "sparse_ok": True}
    for path in YEARS:
        shape = (CONTINENT.width, CONTINENT.height, 1, CONTINENT.crs, CONTINENT.transform, "uint8", 0)
        with rasterio.open(path, "w", "GTiff", *shape, **layout) as target:
            for tile in sorted(tiles):
                fields = rng.integers(1, 40, (TILE // 16,) * 2, np.uint8).repeat(16, 0).repeat(16, 1)
                target.write(np.where(rng.random(tile.shape) < 0.1, 176, fields), 1, window=tile.ranges)


def ours(ground: CellGeometry, paths: Sequence[Path]) -> None:
    labels = RasterLabels(paths, ground, "segmentation", None)
    for cell in range(len(ground)):
        list(labels.read(cell, [[year] for year in range(len(paths))]))


def warped_vrt(ground: CellGeometry, paths: Sequence[Path]) -> None:
    for path in paths:
        with rasterio.open(path) as source:
            for grid in (CELLS.grid(ground[cell]) for cell in range(len(ground))):
                with WarpedVRT(source, crs=grid.crs, transform=grid.transform, width=128, height=128) as view:
                    view.read(1)


def seconds(
    align: Callable[[CellGeometry, Sequence[Path]], None], ground: CellGeometry, paths: Sequence[Path]
) -> float:
    started = time.perf_counter()
    with reading(CACHE_BYTES):
        align(ground, paths)
    return time.perf_counter() - started


def agreement(path: Path, work: Path) -> tuple[float, int]:
    """The share of pixels that equal gdalwarp's, over every cell that the raster reaches, and the number of cells."""
    source = RasterFile(path).grid
    epsg = zone_of(source)
    covering = CELLS.covering(source, epsg, path)
    target = ["-t_srs", f"EPSG:{epsg}", "-te", *map(str, covering.bounds), "-tr", "30", "30", "-ot", "Int32"]
    method = ["-r", "near", "-et", "0", "-dstnodata", "-1", "-overwrite", "-q"]
    subprocess.run(["gdalwarp", *target, *method, path, work / "warped.tif"], check=True, capture_output=True)
    with rasterio.open(work / "warped.tif") as warped, reading():
        expected = warped.read(1)
        windows = dict(zip(CELLS.within(covering, epsg), covering.window.split(CELLS.size, CELLS.size), strict=True))
        labels = RasterLabels([path], CellGeometry(CELLS, *np.array(list(windows)).T), "segmentation", None)
        found = np.full_like(expected, -1)
        for cell in labels.reach[0]:
            values = next(labels.read(cell, [[0]])).values.astype(np.int32)
            list(windows.values())[cell].view(found, covering.window)[:] = np.where(values == labels.fill, -1, values)
    return float((found == expected)[(found >= 0) | (expected >= 0)].mean()), len(labels.reach[0])


def main() -> None:
    WORK.mkdir(exist_ok=True)
    ground = swaths()
    if not YEARS[-1].exists():
        prepare(ground)
    costs = {count: min(seconds(ours, ground, YEARS[:count]) for _ in range(3)) for count in (1, len(YEARS))}
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"Each year is {CONTINENT.window.area / 1e9:.1f} GB unpacked; the peak memory is {megabytes:.0f} MB.")
    for count, cost in costs.items():
        peer = min(seconds(warped_vrt, ground, YEARS[:count]) for _ in range(3 if count == 1 else 1))
        print(
            f"{len(ground)} cells x {count} year(s): {cost:.2f} s; WarpedVRT {peer:.2f} s, {peer / cost:.1f}x our time."
        )
    for path in map(Path, sys.argv[1:]):
        share, cells = agreement(path, WORK)
        print(f"{path.name}: {share:.5%} of the pixels of {cells} cells equal gdalwarp's.")


if __name__ == "__main__":
    main()
