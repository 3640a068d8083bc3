"""Ingest, patch loading and the catalog, beside the ChronoEarth authors' way.

The scene has a real metadata file's size and swath, filled with real Hyperion spectra from Ankara.
"""

import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import rasterio
import shapely
from affine import Affine
from rasterio import features, warp
from rasterio.crs import CRS

import landgauge
from benchmarks.measure import LANDGAUGE, WORK, Cost, in_python, run, show
from landgauge.archive import catalog
from landgauge.raster.grid import Grid
from landgauge.sensors.vendors.hyperion import band_table
from landgauge.simulation.time_series import pack

DATA = Path(__file__).parents[2] / "shared/data"
NAME = "EO1H0420342016268110PF"
GEOMETRIES = {  # the metadata's corners as the centres of pixels, or as their outer edges
    "centres": Affine(30, 0, 297_285, 0, -30, 4_233_315),
    "edges": Affine(33_900 / 1131, 0, 297_300, 0, -105_300 / 3511, 4_233_300),
}


def scene(geometry: str, length: int = 1) -> Path:
    """`length` swaths end to end."""
    path = WORK / f"{geometry}-{length}" / f"{NAME}_1T.ZIP"
    if path.exists():
        return path
    metadata = (DATA / f"hyperion-mtl/{NAME}_MTL_L1T.TXT").read_text()
    grid = Grid(CRS.from_epsg(32611), GEOMETRIES[geometry], 3511, 1131)
    lons, lats = ([*map(float, re.findall(rf"IMAGE_.._CORNER_{axis} = (\S+)", metadata))] for axis in ("LON", "LAT"))
    hull = shapely.multipoints(np.transpose(warp.transform("EPSG:4326", grid.crs, lons, lats))).convex_hull
    swath = features.geometry_mask([hull], grid.shape, grid.transform, invert=True)
    cube = np.concatenate([read_with_rasterio(part) for part in sorted(DATA.glob("hyperion-ankara/*.tif"))], axis=1)
    numbers = np.loadtxt(DATA / "hyperion-ankara/bands.csv", delimiter=",", skiprows=1, usecols=1)

    def layers() -> Iterator[np.ndarray]:
        for band in band_table():
            # Ankara lacks some bands. Each gets the nearest, a little darker, since no real band repeats another.
            away = np.abs(numbers - band.number)
            real = np.rint(cube[away.argmin()] * 0.97 ** away.min()) * band.calibrated
            tiled = np.pad(real, [(0, full - part) for full, part in zip(grid.shape, real.shape, strict=True)], "wrap")
            yield np.tile(tiled * swath, (length, 1)).astype(np.int16)

    pack(path, NAME, grid, layers(), metadata, level=6)
    return path


def fresh(output: Path, command: Sequence[object], repeats: int = 3) -> Cost:
    costs = []
    for _ in range(repeats):
        shutil.rmtree(output, ignore_errors=True)
        costs.append(run(command))
    return sorted(costs)[repeats // 2]


def rates(*ways: tuple[Callable[[object], object], Sequence[object]]) -> np.ndarray:
    """Items a second on one core: the median of seven passes, in which the ways take turns."""
    passes = np.zeros((7, len(ways)))
    for turn, way in np.ndindex(passes.shape):
        (read, items), started = ways[way], time.perf_counter()
        for item in items:
            read(item)
        passes[turn, way] = len(items) / (time.perf_counter() - started)
    return np.median(passes, axis=0)


def read_with_rasterio(path: object) -> np.ndarray:
    with rasterio.open(path) as source:
        return source.read()


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def compare(geometry: str) -> None:
    product, ours, theirs = scene(geometry), WORK / "archive", WORK / "authors"
    show(f"{geometry}: Python", fresh(ours, in_python(f"ingest({str(product)!r}, {str(ours)!r})")))
    show(f"{geometry}: ingest", cost := fresh(ours, [*LANDGAUGE, "ingest", product, "-o", ours]))
    authors = [sys.executable, "-m", "benchmarks.authors_ingest", product, theirs]
    show(f"{geometry}: authors", fresh(theirs, authors, 1), cost)
    archive, files = landgauge.Archive(ours), sorted(theirs.glob("*.TIF"))
    print(f"  {len(archive)} patches in {megabytes(ours):.0f} MB against {len(files)} in {megabytes(theirs):.0f} MB")
    rows = range(len(archive))
    slow, *faster = rates((read_with_rasterio, files), (archive.patch, rows), (archive.read, rows))
    for label, fast in zip(("stored numbers", "float32 reflectance"), faster, strict=True):
        print(f"  {label}: {fast:.0f} a second against {slow:.1f}, {fast / slow:.1f}x")


def large_catalog(rows: int = 500_000) -> None:
    """The rows are made up, and no patch stands behind them."""
    root, random = WORK / "archive", np.random.default_rng(0)
    cells = np.unique(random.integers((32601, 60, 100), (32661, 200, 2000), (rows // 3, 3)), axis=0)
    epsg, col, row = cells[random.integers(len(cells), size=rows + rows // 100)].T
    lon, lat = landgauge.Archive(root).cells.centres(epsg, col, row)
    uids = [f"{e}:{c}:{r}" for e, c, r in zip(epsg, col, row, strict=True)]
    days = random.integers(11_500, 17_200, len(uids))
    columns = {
        "uid": uids,
        "date": days.astype("datetime64[D]"),
        "region": random.choice(["NA", "EU", "AF"], len(uids)),
    }
    columns["path"] = [f"NA/{uid}/{uid}_{day}.TIF".replace(":", "_") for uid, day in zip(uids, days, strict=True)]
    columns |= {"epsg": epsg, "col": col, "row": row, "lon": lon, "lat": lat, "valid": random.random(len(uids))}
    columns["scenes"] = [[f"EO1H{zone}{day}110KZ"] for zone, day in zip(epsg, days, strict=True)]
    table = catalog.ordered(pa.table(columns).select(catalog.SCHEMA.names).cast(catalog.SCHEMA))[:rows]
    costs = []
    for _ in range(3):
        shutil.rmtree(root / ".ingest")
        shutil.rmtree(root / "NA")
        catalog.write_catalog(root, table)
        costs.append(run([*LANDGAUGE, "ingest", scene("edges"), "-o", root]))
    show(f"edges: ingest beside {rows:,} rows", sorted(costs)[1])
    started = time.perf_counter()
    found = landgauge.Archive(root).select(region="NA", area=(-125, 25, -65, 50), dates="2003/2015", min_observations=2)
    print(f"  opening and selecting {len(found):,} of them: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    for name in GEOMETRIES:
        compare(name)
    large_catalog()
    show(
        "three times as long",
        fresh(WORK / "archive", [*LANDGAUGE, "ingest", scene("centres", 3), "-o", WORK / "archive"], 1),
    )
