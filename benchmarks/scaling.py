"""Whether time and memory grow faster than the input: each case at one size, and at ten times that.

    python -m benchmarks.scaling [CASE ...] [--repeats 3]

The inputs are simulated, and are kept in benchmarks/work. Each figure is of a whole process.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyogrio
import rasterio
import shapely
from affine import Affine

import landgauge
from benchmarks.measure import LANDGAUGE, WORK, Command, median_cost
from landgauge.raster.file import RasterFile
from landgauge.raster.geotiff import GeoTiffContainer, MapBand, write_map
from landgauge.raster.grid import Grid

FOLDER = WORK / "scaling"
SAMPLES = Path(__file__).parents[1] / "tests" / "stored" / "format-1"
TILE_PIXELS, MAP_PIXELS = 10_980, 4096


class Case(NamedTuple):
    counted: str
    size: int
    """The smaller of the two sizes."""
    arguments: Callable[[int], Command]
    """Writes the inputs of a size, and returns the command's arguments."""


def tile() -> Path:
    """A scene the size of a Sentinel-2 tile, of one colour."""
    path = FOLDER / "tile.tif"
    if not path.exists():
        profile = {"count": 4, "height": TILE_PIXELS, "width": TILE_PIXELS, "dtype": "uint16", "compress": "zstd"}
        place = {"crs": "EPSG:32631", "transform": Affine(10, 0, 300_000, 0, -10, 5_000_000)}
        with rasterio.open(path, "w", "GTiff", **profile, **place, tiled=True, blockxsize=512, blockysize=512) as file:
            file.descriptions = ("blue", "green", "red", "nir")
            file.scales = (0.0001,) * 4
            counts = np.array([500, 800, 1000, 4000], np.uint16).reshape(4, 1, 1)
            for _, window in file.block_windows():
                file.write(np.broadcast_to(counts, (4, window.height, window.width)), window=window)
    return path


def carbon_map() -> Path:
    """A model's map, which has the errors that intervals need, repeated to size."""
    path = FOLDER / "carbon.tif"
    if not path.exists():
        landgauge.map(SAMPLES / "scene.tif", FOLDER / "small.tif", model=SAMPLES / "height.safetensors", overwrite=True)
        small = RasterFile(FOLDER / "small.tif")
        values = small.read([band.index for band in small.header.bands], small.grid.window)
        bands = [MapBand(band.description, band.unit) for band in small.header.bands]
        grid = Grid(small.grid.crs, small.grid.transform, MAP_PIXELS, MAP_PIXELS)
        with write_map(path, GeoTiffContainer(grid, bands, small.header.tags)) as writer:
            for block in grid.window.split(512, 2048):
                rows, cols = (np.arange(*ends) for ends in block.ranges)
                writer.write(block, list(values.take(rows, 1, mode="wrap").take(cols, 2, mode="wrap")))
    return path


def write_shapes(name: str, shapes: np.ndarray, raster: Path) -> Path:
    """Save shapes that were drawn in a unit square, stretched over a raster."""
    path = FOLDER / f"{name}.gpkg"
    if not path.exists():
        grid = RasterFile(raster).grid
        placed = shapely.transform(shapes, lambda points: grid.coordinates(*(points * grid.width).T).T)
        pyogrio.raw.write(path, shapely.to_wkb(placed), [], [], crs=grid.crs.to_wkt(), geometry_type="Polygon")
    return path


def coastline(vertices: int, raster: Path) -> Path:
    """One polygon with bays, whose every vertex is also moved at random by up to 0.1% of the raster's width."""
    angles = np.linspace(0, 2 * np.pi, vertices, endpoint=False)
    radii = 0.45 + 0.03 * np.sin(40 * angles) + np.random.default_rng(0).uniform(-0.001, 0.001, vertices)
    ring = 0.5 + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    return write_shapes(f"coastline-{vertices}-{raster.stem}", np.array([shapely.Polygon(ring)]), raster)


def squares(count: int, fraction: float) -> np.ndarray:
    """Squares in rows, each as wide as this fraction of their spacing."""
    across = math.ceil(math.sqrt(count))
    rows, cols = np.divmod(np.arange(count), across)
    spacing = 0.98 / across
    left, top = 0.01 + cols * spacing, 0.01 + rows * spacing
    return shapely.box(left, top, 0.01 + (cols + fraction) * spacing, 0.01 + (rows + fraction) * spacing)


def report(zones: Path) -> Command:
    return ["report", carbon_map(), "--zones", zones, "-o", FOLDER / "report.html"]


def aoi(vertices: int) -> Command:
    return ["map", tile(), "--aoi", coastline(vertices, tile()), "--variables", "ndvi", "-o", FOLDER / "ndvi.tif"]


def holes(count: int) -> Command:
    zone = shapely.Polygon(shapely.box(0, 0, 1, 1).exterior, shapely.get_exterior_ring(squares(count, 0.4)))
    return report(write_shapes(f"holes-{count}", np.array([zone]), carbon_map()))


def zones(count: int) -> Command:
    """Parcels that share their boundaries."""
    return report(write_shapes(f"zones-{count}", squares(count, 1), carbon_map()))


def separate_zones(count: int) -> Command:
    return report(write_shapes(f"separate-zones-{count}", squares(count, 0.8), carbon_map()))


def mask(vertices: int) -> Command:
    return [*zones(100), "--mask", coastline(vertices, carbon_map())]


def median(count: int) -> Command:
    """Landsat Level 2 dates of 1,024 pixels a side, whose origins differ by a few pixels as real ones do."""
    folders = []
    for position in range(count):
        day = str(np.datetime64("2021-01-01") + np.timedelta64(6 * position, "D")).replace("-", "")
        name = f"LC08_L2SP_199026_{day}_20220101_02_T1"
        folders.append(FOLDER / "landsat" / name)
        if folders[-1].exists():
            continue
        folders[-1].mkdir(parents=True)
        random = np.random.default_rng(position)
        east, north = 300 * random.integers(0, 5, 2)
        place = {"crs": "EPSG:32631", "transform": Affine(30, 0, 300_000 + east, 0, -30, 5_000_000 + north)}
        profile = {"count": 1, "height": 1024, "width": 1024, "dtype": "uint16", "compress": "deflate", "zlevel": 1}
        levels = {"SR_B2": 8500, "SR_B3": 9500, "SR_B4": 9000, "SR_B5": 20_000, "QA_PIXEL": 21_824}
        for band, level in levels.items():
            spread = 1 if band == "QA_PIXEL" else 500
            with rasterio.open(
                folders[-1] / f"{name}_{band}.TIF", "w", "GTiff", **profile, **place, tiled=True
            ) as file:
                file.write(random.integers(level, level + spread, (1, 1024, 1024), np.uint16))
    return ["map", *folders, "-o", FOLDER / "median.tif"]


CASES = {
    "aoi": Case("vertices", 30_000, aoi),
    "holes": Case("holes", 10_000, holes),
    "zones": Case("zones", 10_000, zones),
    "separate-zones": Case("zones", 10_000, separate_zones),
    "mask": Case("vertices", 30_000, mask),
    "median": Case("dates", 6, median),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=list(CASES), help="all of them by default")
    parser.add_argument("--repeats", type=int, default=1)
    given = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in given.cases or CASES:
        case = CASES[name]
        for size in (case.size, 10 * case.size):
            cost = median_cost([*LANDGAUGE, *case.arguments(size), "--overwrite"], repeats=given.repeats)
            print(
                f"{name:<16}{size:>8,} {case.counted:<10}{cost.seconds:7.1f} s wall{cost.cpu_seconds:7.1f} s CPU"
                f"{cost.megabytes:6.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
