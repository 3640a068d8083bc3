"""The same work as a user of the usual libraries would script it, or the least that it could take: NAME ARGUMENT...

Each writes into `out`. They check nothing, and give no intervals, pictures or metadata.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

_CREATION = {"tiled": True, "compress": "zstd", "zstd_level": 1, "num_threads": "all_cpus", "interleave": "band"}
OUT = Path("out")


def _files(name: str) -> list[Path]:
    return sorted(path for path in [Path(name), *Path(name).rglob("*")] if path.suffix.lower() == ".tif")


def _read(path: Path | str) -> tuple[np.ndarray, dict[str, Any]]:
    with rasterio.open(path, num_threads="all_cpus") as source:
        numbers = source.read(out_dtype="float32")
        return np.where(numbers == 0, np.nan, numbers * 1e-4), {"crs": source.crs, "transform": source.transform}


def _variables(bands: np.ndarray, heights: np.ndarray | None = None) -> np.ndarray:
    blue, green, red, nir = bands
    gndvi = (nir - green) / (nir + green)
    layers = [(nir - red) / (nir + red), gndvi, 1.5 * (nir - red) / (nir + red + 0.5)]
    layers += [2.5 * (nir - red) / (nir + 6 * red - 7.5 * blue + 1), -gndvi]
    if heights is not None:
        agb = 0.067 * heights**2.58
        layers += [heights, agb, 0.47 * agb]
    return np.stack(layers)


def _write(layers: np.ndarray, place: dict[str, Any], name: str = "map.tif") -> None:
    count, height, width = layers.shape
    options = _CREATION | place | {"predictor": 3 if layers.dtype.kind == "f" else 2}
    with rasterio.open(OUT / name, "w", "GTiff", width, height, count, dtype=layers.dtype, **options) as target:
        target.write(layers)
        if factors := [2**level for level in range(1, 9) if max(height, width) > 128 * 2**level]:
            target.build_overviews(factors, Resampling.average)


def indices(scene: str, heights: str = "") -> None:
    bands, place = _read(scene)
    resampled = None
    if heights:
        like = place | {"height": bands.shape[1], "width": bands.shape[2], "resampling": Resampling.bilinear}
        with rasterio.open(heights) as source, WarpedVRT(source, **like) as warped:
            resampled = warped.read(1)
    _write(_variables(bands, resampled), place)


def landsat(folder: str) -> None:
    read = [_read(next(Path(folder).glob(f"*_B{number}.TIF"))) for number in (2, 3, 4, 5)]
    with rasterio.open(next(Path(folder).glob("*QA_PIXEL.TIF"))) as flags:
        bands = np.where(flags.read() & 31, np.nan, np.concatenate([band for band, _ in read]) * 0.275 - 0.2)
    _write(_variables(bands), read[0][1])


def mosaic(folder: str) -> None:
    from rasterio.merge import merge

    numbers, transform = merge(_files(folder), dtype="float32")
    place = _read(_files(folder)[0])[1] | {"transform": transform}
    _write(_variables(np.where(numbers == 0, np.nan, numbers * 1e-4)), place)


def median(folder: str) -> None:
    read = [_read(path) for path in _files(folder)]
    _write(_variables(np.nanmedian([bands for bands, _ in read], axis=0)), read[0][1])


def headers(folder: str) -> None:
    for path in _files(folder):
        with rasterio.open(path) as source:
            print(source.profile, source.descriptions, source.scales, source.tags(), source.crs.to_epsg())


def zonal(source: str, zones: str) -> None:
    import geopandas
    from exactextract import exact_extract

    parcels = geopandas.read_file(zones)
    with rasterio.open(source) as raster:
        sums = exact_extract(raster, parcels, "sum", output="pandas", strategy="raster-sequential")
    sums.to_csv(OUT / "report.csv")
    parcels.join(sums).to_file(OUT / "report.gpkg")


def curve(source: str, plots: str) -> None:
    import geopandas
    from exactextract import exact_extract
    from exactextract.raster import RasterioRasterSource
    from scipy.optimize import curve_fit

    xs, ys, agb = np.loadtxt(plots, delimiter=",", skiprows=1).T
    with rasterio.open(source) as raster:
        circles = geopandas.GeoDataFrame(geometry=geopandas.points_from_xy(xs, ys).buffer(12.5), crs=raster.crs)
        means = exact_extract(RasterioRasterSource(raster, 6), circles, "mean", output="pandas")["mean"]
    print(curve_fit(lambda height, a, b: a * height**b, means[means > 0], agb[means > 0]))


def pairs(scene: str, heights: str) -> None:
    bands, place = _read(scene)
    with rasterio.open(heights) as source:
        targets = _variables(bands, source.read(1))
    for row, col in np.mgrid[: bands.shape[1] : 224, : bands.shape[2] : 224].reshape(2, -1).T:
        for name, layers in (("image", bands), ("target", targets)):
            _write(layers[:, row : row + 224, col : col + 224], place, f"{name}{row}_{col}.tif")


def patches(folder: str) -> None:
    """Each scene is warped onto whole multiples of 30 m, and cut into 32-pixel cells."""
    for path in _files(folder):
        with rasterio.open(path) as source:
            corner = rasterio.Affine(30, 0, source.bounds.left // 30 * 30, 0, -30, source.bounds.top // 30 * 30)
            like = {"transform": corner, "height": source.height, "width": source.width}
            with WarpedVRT(source, resampling=Resampling.bilinear, **like) as warped:
                numbers = warped.read()
        for row, col in np.ndindex(numbers.shape[1] // 32, numbers.shape[2] // 32):
            place = {"crs": source.crs, "transform": corner @ rasterio.Affine.translation(32 * col, 32 * row)}
            cell = numbers[:, 32 * row : 32 * row + 32, 32 * col : 32 * col + 32]
            _write(cell, place | {"tiled": False}, f"{path.stem}_{row}_{col}.tif")


def authors(folder: str) -> None:
    from benchmarks.authors_ingest import main

    for product in Path(folder).iterdir():
        main(product, OUT / product.stem)


def labels(archive: str, raster: str) -> None:
    import pandas

    catalog = pandas.read_parquet(Path(archive, "metadata.parquet")).drop_duplicates("uid")
    with rasterio.open(raster) as source:
        for number, path in enumerate(catalog["path"]):
            with rasterio.open(Path(archive, path)) as patch:
                place = {"crs": patch.crs, "transform": patch.transform}
            with WarpedVRT(source, height=32, width=32, **place) as warped:
                _write(warped.read(), place | {"tiled": False}, f"{number}.tif")
    catalog.to_parquet(OUT / "task.parquet")


def tables(folder: str) -> None:
    from pyarrow import parquet

    print([parquet.read_table(path).num_rows for path in Path(folder).glob("*.parquet")])


def fetch(listing: str) -> None:
    """It is given the addresses, so it does not search."""
    import httpx

    with httpx.Client() as client, ThreadPoolExecutor(4) as pool:
        urls = json.loads(Path(listing).read_text())
        list(pool.map(lambda at: (OUT / str(at)).write_bytes(client.get(urls[at]).content), range(len(urls))))


def torch_and(*inputs: str) -> None:
    """The floor of any work with a network: load torch, and decode the inputs once."""
    import torch

    for name in inputs:
        for path in _files(name):
            torch.from_numpy(_read(path)[0])


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    globals()[sys.argv[1]](*sys.argv[2:])
