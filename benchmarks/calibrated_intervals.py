"""How often the 90% intervals of a calibrated map hold the truth, for plots that cover all or part of the ground.

    python -m benchmarks.calibrated_intervals FOLDER [--test] [--draws 10]

FOLDER is the Hérault data set. Its sites are averaged to 2 m and set 600 m apart in one scene, and a model trains
briefly on the airport and the vineyard. True biomass is a formula of the measured heights. Each draw calibrates on 30
random plots in the wooded 1 ha stands, with 15% measurement error, and reports on those stands and on each site. The
scene's new ground is the training split's town and woodland, or with --test the test split's.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import pyogrio
import rasterio
import shapely
from rasterio.transform import from_origin

import landgauge
from benchmarks.measure import WORK
from landgauge.height.predict import Predictor
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.raster.resample import Reader

SCRATCH = WORK / "calibrated-intervals"
CRS = "EPSG:2154"
PIXEL_M = 2
TRANSFORM = from_origin(700_000, 6_300_000, PIXEL_M, PIXEL_M)
SHAPE = (1068, 1375)
CORNERS = {"airport": (0, 0), "vineyard": (256, 0), "town": (0, 812), "woodland": (812, 812)}
TRAINED = ("airport", "vineyard")
DESIGNS = {"training ground": TRAINED, "all sites": tuple(CORNERS), "town only": ("town",)}
PLOTS, PLOT_PIXELS, STAND_PIXELS = 30, 12, 50
PLOT_ERROR = 0.15
MIN_STAND_T_HA = 5


def biomass_of(height_m: np.ndarray) -> np.ndarray:
    return 3 * np.maximum(height_m, 0) ** 1.5


def averaged(path: Path) -> np.ndarray:
    with rasterio.open(path) as source:
        values = source.read(masked=True).astype(np.float32).filled(np.nan)
    rows, cols = (length // PIXEL_M for length in values.shape[1:])
    return values[:, : rows * PIXEL_M, : cols * PIXEL_M].reshape(-1, rows, PIXEL_M, cols, PIXEL_M).mean(axis=(2, 4))


def write_raster(name: str, values: np.ndarray, bands: tuple[str, ...], nodata: float) -> Path:
    profile = {"count": len(values), "height": SHAPE[0], "width": SHAPE[1], "dtype": values.dtype, "nodata": nodata}
    with rasterio.open(SCRATCH / name, "w", crs=CRS, transform=TRANSFORM, tiled=True, **profile) as file:
        file.write(values)
        file.descriptions = bands
    return SCRATCH / name


def make_scene(folder: Path, new_split: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Write the scene, its training heights and its mask. Return all the heights, and where each site is."""
    image = np.zeros((4, *SHAPE), np.uint8)
    heights = np.full(SHAPE, np.nan, np.float32)
    sites = {}
    for site, (row, col) in CORNERS.items():
        split = "train" if site in TRAINED else new_split
        values = averaged(folder / split / "image" / f"{site}_{split}.tif")
        place = np.s_[row : row + values.shape[1], col : col + values.shape[2]]
        image[:, *place] = np.nan_to_num(values).round()
        heights[place] = averaged(folder / split / "height" / f"{site}_{split}.tif")[0]
        sites[site] = np.zeros(SHAPE, bool)
        sites[site][place] = True
    trained = np.any([sites[site] for site in TRAINED], axis=0)
    write_raster("scene.tif", image, ("blue", "green", "red", "nir"), 0)
    write_raster("training.tif", np.where(trained, heights, np.nan)[None], ("height",), np.nan)
    write_raster("measured.tif", np.isfinite(heights).astype(np.uint8)[None], ("measured",), 255)
    return heights, sites


def squares(side: int) -> list[tuple[slice, slice]]:
    rows, cols = (range(0, length - side, side) for length in SHAPE)
    return [np.s_[row : row + side, col : col + side] for row in rows for col in cols]


def write_squares(name: str, places: list[tuple[slice, slice]], **fields: np.ndarray) -> Path:
    boxes = [
        shapely.box(*(TRANSFORM * (cols.start, rows.stop)), *(TRANSFORM * (cols.stop, rows.start)))
        for rows, cols in places
    ]
    path = SCRATCH / name
    path.unlink(missing_ok=True)
    pyogrio.raw.write(
        path, shapely.to_wkb(boxes), list(fields.values()), list(fields), crs=CRS, geometry_type="Polygon"
    )
    return path


def remember_predictions() -> None:
    """Run the network once for each window, since only the allometry changes from draw to draw."""
    predict = Predictor.predict
    remembered = {}

    def predict_once(predictor: Predictor, read: Reader, grid: Grid, window: PixelWindow) -> dict[str, np.ndarray]:
        if window not in remembered:
            remembered[window] = predict(predictor, read, grid, window)
        return remembered[window]

    Predictor.predict = predict_once


def report_with(plots: Path, zones: Path) -> list[dict]:
    allometry, calibrated = SCRATCH / "allometry.json", SCRATCH / "calibrated.tif"
    landgauge.calibrate(SCRATCH / "first.tif", plots=plots, output=allometry, overwrite=True)
    landgauge.map(
        SCRATCH / "scene.tif",
        calibrated,
        model=SCRATCH / "model.safetensors",
        allometry=allometry,
        variables="height,agb,agb_sd,unfamiliar,remoteness",
        overwrite=True,
    )
    with mock.patch("landgauge.carbon.page.map_pictures", return_value=[]):  # drawing is most of the time
        options = {"zones": zones, "mask": SCRATCH / "measured.tif", "output": SCRATCH / "report.html"}
        return landgauge.report(calibrated, **options, overwrite=True)["zones"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--test", action="store_true")
    parser.add_argument("--draws", type=int, default=10)
    given = parser.parse_args()
    SCRATCH.mkdir(parents=True, exist_ok=True)
    heights, sites = make_scene(given.folder, "test" if given.test else "train")
    scene, model = SCRATCH / "scene.tif", SCRATCH / "model.safetensors"
    if not model.exists():
        landgauge.train(image=scene, height=SCRATCH / "training.tif", output=model, backbone="compact", steps=700)
    remember_predictions()
    landgauge.map(scene, SCRATCH / "first.tif", model=model, overwrite=True)

    true_t_ha = biomass_of(heights)
    true_t = np.nan_to_num(true_t_ha) * PIXEL_M**2 / 1e4
    stands = [place for place in squares(STAND_PIXELS) if true_t[place].sum() >= MIN_STAND_T_HA]
    places = list(stands)
    groups = {}
    for name, members in {"trained": TRAINED, "town": ("town",), "woodland": ("woodland",)}.items():
        ground = np.any([sites[site] for site in members], axis=0)
        groups[name, "stands"] = [at for at, place in enumerate(stands) if ground[place].any()]
        groups[name, "total"] = [len(places)]
        rows, cols = np.nonzero(ground)
        places.append(np.s_[rows.min() : rows.max() + 1, cols.min() : cols.max() + 1])
    zones = write_squares("zones.gpkg", places)
    truth = np.array([true_t[place].sum() for place in places])

    wooded = np.zeros(SHAPE, bool)
    for place in stands:
        wooded[place] = np.isfinite(heights[place])
    candidates = [place for place in squares(PLOT_PIXELS) if wooded[place].all()]
    for design, members in DESIGNS.items():
        allowed = [place for place in candidates if any(sites[site][place].all() for site in members)]
        found = defaultdict(list)
        for draw in range(given.draws):
            random = np.random.default_rng(draw)
            plots = [allowed[at] for at in random.choice(len(allowed), PLOTS, replace=False)]
            measured = np.array([true_t_ha[place].mean() for place in plots]) * random.lognormal(0, PLOT_ERROR, PLOTS)
            try:
                rows = report_with(write_squares("plots.gpkg", plots, agb_t_ha=measured), zones)
            except landgauge.LandgaugeError as error:
                print(f"  draw {draw} refused: {str(error)[-120:]}")
                continue
            for key in ("agb_t", "agb_t_low", "agb_t_high"):
                found[key].append([row[key] for row in rows])
        if not found:
            continue
        mapped, low, high = (np.array(found[key]) for key in ("agb_t", "agb_t_low", "agb_t_high"))
        print(f"Plots on {design}, {len(mapped)} draws")
        for (name, kind), at in groups.items():
            inside = ((low <= truth) & (truth <= high))[:, at].mean()
            width = np.median((high / low)[:, at])
            print(
                f"  {name} {kind} ({len(at)}): {inside:.0%} inside; median high/low {width:.1f}"
                f", mapped/true {np.median((mapped / truth)[:, at]):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
