"""`report` on 10,000 zones over a 10,980-pixel-square map, beside exactextract and rasterstats.

    python -m benchmarks.zonal MAP_FROM_A_MODEL [--peers exactextract,rasterstats]

The map is repeated to size. The peers give plain sums of every band, with the zones shared out over all cores.
"""

import argparse
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from playwright.sync_api import sync_playwright

from benchmarks.measure import LANDGAUGE, WORK, in_python, median_cost, show
from landgauge.raster.file import RasterFile
from landgauge.raster.geotiff import GeoTiffContainer, MapBand, write_map
from landgauge.raster.grid import Grid

SIDE, ZONES = 10_980, 10_000
MAP, PARCELS, PAGE = WORK / "zonal-map.tif", WORK / "zonal-parcels.gpkg", WORK / "zonal-report.html"


def prepare(small: RasterFile) -> None:
    """The parcels are Voronoi cells that tile the map, with about twenty corners each."""
    header, grid = small.header, Grid(small.grid.crs, small.grid.transform, SIDE, SIDE)
    values = small.read([band.index for band in header.bands], small.grid.window)
    bands = [MapBand(band.description, band.unit) for band in header.bands]
    with write_map(MAP, GeoTiffContainer(grid, bands, header.tags)) as writer:
        for block in grid.window.split(512, 2048):
            rows, cols = (np.arange(*ends) for ends in block.ranges)
            writer.write(block, list(values.take(rows, 1, mode="wrap").take(cols, 2, mode="wrap")))
    frame = shapely.box(*grid.bounds)
    sites = shapely.multipoints(grid.coordinates(*np.random.default_rng(0).uniform(0, SIDE, (2, ZONES))).T)
    cells = shapely.intersection(shapely.get_parts(shapely.voronoi_polygons(sites, extend_to=frame)), frame)
    cells = shapely.segmentize(cells, 25 * grid.transform.a)
    cells = cells[np.lexsort((shapely.bounds(cells)[:, :2] // (512 * grid.transform.a)).T)]  # kind to the peers' caches
    pyogrio.raw.write(PARCELS, shapely.to_wkb(cells), [], [], crs=grid.crs.to_wkt(), geometry_type="Polygon")


def page_seconds() -> float:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_context(offline=True).new_page()
        started = time.perf_counter()
        page.goto(PAGE.resolve().as_uri())
        page.screenshot()
        return time.perf_counter() - started


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("map", type=Path)
parser.add_argument("--peers", default="exactextract,rasterstats")
given = parser.parse_args()
if not PARCELS.exists():
    WORK.mkdir(exist_ok=True)
    prepare(RasterFile(given.map))
ours = median_cost([*LANDGAUGE, "report", MAP, "--zones", PARCELS, "-o", PAGE, "--overwrite"], repeats=1)
show("landgauge report", ours)
call = f"report({str(MAP)!r}, zones={str(PARCELS)!r}, output={str(PAGE)!r}, overwrite=True)"
show("landgauge.report()", median_cost(in_python(call), repeats=1), ours)
print(f"The page opens in {page_seconds():.2f} s")
for peer in filter(None, given.peers.split(",")):
    command = [sys.executable, "-m", "benchmarks.peer_zonal", peer, MAP, PARCELS, len(os.sched_getaffinity(0))]
    show(f"{peer} (memory is for each process)", median_cost(command, repeats=1), ours)
