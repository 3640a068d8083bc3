"""How often a model's 90% intervals hold the truth, for pixels, wooded zones and the whole ground.

    python -m benchmarks.intervals MODEL FOLDER [--sites a,b] [--validation]

FOLDER has image/ and height/ with equal file names. Zones are random squares 16 to 160 pixels wide in which at
least 30% of the measured ground is trees. Their true totals are the allometry applied to the measured heights.
"""

import argparse
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely

import landgauge
from benchmarks.measure import WORK
from landgauge.height.validation import SeenPixels
from landgauge.models.spec import read_spec
from landgauge.physics.uncertainty import TREE_M, Z90
from landgauge.raster.grid import Grid, PixelWindow

ZONES_EACH = 70
SCRATCH = WORK / f"intervals-{os.getpid()}"


def wooded_squares(true: np.ndarray) -> list[PixelWindow]:
    random, whole, squares = np.random.default_rng(0), PixelWindow(0, 0, *true.shape), []
    for _ in range(20_000):
        side = min(round(math.exp(random.uniform(math.log(16), math.log(160)))), min(true.shape) - 1)
        square = PixelWindow(*(int(random.integers(length - side)) for length in true.shape), side, side)
        heights = square.view(true, whole)
        if np.isfinite(heights).mean() >= 0.5 and (heights >= TREE_M).sum() >= 0.3 * np.isfinite(heights).sum():
            squares.append(square)
    return squares[:ZONES_EACH]


def score_site(model: Path, image: Path, validation: bool) -> dict[str, np.ndarray]:
    heights = image.parent.parent / "height" / image.name
    with rasterio.open(heights) as source:
        true, profile = source.read(1, masked=True).filled(np.nan), source.profile
        grid = Grid(source.crs, source.transform, *source.shape)
    if validation:
        true[~SeenPixels(read_spec(model).split).masks(grid)[1]] = np.nan
    with rasterio.open(
        SCRATCH / "measured.tif", "w", **profile | {"dtype": "uint8", "nodata": None, "predictor": 1}
    ) as mask:
        mask.write(np.isfinite(true).astype(np.uint8), 1)
    squares = [*wooded_squares(true), grid.window]
    boxes = shapely.to_wkb([shapely.box(*grid[square].bounds) for square in squares])
    (SCRATCH / "zones.gpkg").unlink(missing_ok=True)
    pyogrio.raw.write(SCRATCH / "zones.gpkg", boxes, [], [], crs=grid.crs.to_wkt(), geometry_type="Polygon")

    rows = {}
    for name, heights_from in {"true": {"height": heights}, "mapped": {"model": model}}.items():
        landgauge.map(image, SCRATCH / "map.tif", **heights_from, overwrite=True)
        given = {"zones": SCRATCH / "zones.gpkg", "mask": SCRATCH / "measured.tif", "output": SCRATCH / "report.html"}
        rows[name] = landgauge.report(SCRATCH / "map.tif", **given, overwrite=True)["zones"]
    with rasterio.open(SCRATCH / "map.tif") as source:
        bands = dict(zip(source.descriptions, source.read(), strict=True))
    known = np.isfinite(true)
    squared_t = np.where(known, bands["agb_sd"] * math.prod(grid.pixel_size_m) / 1e4, 0) ** 2
    found = {key: np.array([row[key] for row in rows["mapped"]], float) for key in ("agb_t", "agb_t_low", "agb_t_high")}
    return found | {
        "true_t": np.array([row["agb_t"] for row in rows["true"]], float),
        "independent_t": np.array([math.sqrt(square.view(squared_t, grid.window).sum()) for square in squares]),
        "is_site": np.arange(len(squares)) == len(squares) - 1,
        "covered": ((bands["height_low"] <= true) & (true <= bands["height_high"]))[known],
        "tree": true[known] >= TREE_M,
        "unfamiliar": bands["unfamiliar"][known],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sites", default="")
    parser.add_argument("--validation", action="store_true", help="score only the model's validation blocks")
    given = parser.parse_args()
    SCRATCH.mkdir(parents=True, exist_ok=True)
    images = [
        path
        for path in sorted(given.folder.glob("image/*.tif"))
        if any(site in path.name for site in given.sites.split(","))
    ]
    sites = [score_site(given.model, image, given.validation) for image in images]
    found = {key: np.concatenate([site[key] for site in sites]) for key in sites[0]}
    mapped, low, high, true, is_site = (found[key] for key in ("agb_t", "agb_t_low", "agb_t_high", "true_t", "is_site"))
    print(
        f"Pixels: {found['covered'].mean():.1%} of all, {found['covered'][found['tree']].mean():.1%} of trees;", end=" "
    )
    print(f"{found['unfamiliar'].mean():.1%} unfamiliar")
    independent = abs(mapped - true) <= Z90 * found["independent_t"]
    print(
        f"{(~is_site).sum()} zones: {((low <= true) & (true <= high))[~is_site].mean():.1%}"
        f" ({(true < low)[~is_site].mean():.1%} below); with independent pixels {independent[~is_site].mean():.1%}"
    )
    for name, at in zip((image.stem for image in images), np.flatnonzero(is_site), strict=True):
        print(f"{name}: true {true[at]:.1f} t, mapped {mapped[at]:.1f} ({low[at]:.1f} to {high[at]:.1f})")
    total, truth = np.nansum(mapped[is_site]), np.nansum(true[is_site])
    print(f"All sites: true {truth:.1f} t, mapped {total:.1f} ({total / truth - 1:+.1%});", end=" ")
    print(f"the sites' bounds add up to {np.nansum(low[is_site]):.1f} to {np.nansum(high[is_site]):.1f}")
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
