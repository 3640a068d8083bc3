import datetime as dt
from functools import cache

import numpy as np
import pytest
from hypothesis import settings

import landgauge
from landgauge.simulation.landscape import save_heights, save_image, simulate
from landgauge.simulation.time_series import SimulatedLand, product_grid, save_product
from tests.rasters import placed, read_band, write, write_scene

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Tests match messages as the source spells them. tests/api/test_messages.py checks Python's spelling.
landgauge.LandgaugeError.shows_flags = True

TINY = {"backbone": "test_resnet", "pretrained": False, "batch_size": 4}


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A simulated scene, with heights for training in its west and for testing in its east."""
    folder = tmp_path_factory.mktemp("site")
    landscape = simulate(320, seed=1)
    save_image(landscape, folder / "scene.tif")
    save_heights(landscape, folder / "west.tif", slice(0, 208))
    save_heights(landscape, folder / "east.tif", slice(208, 320))
    return folder


@pytest.fixture(scope="session")
def train_tiny(site):
    def train(output, **options):
        return landgauge.train(
            **{"image": site / "scene.tif", "height": site / "west.tif", **TINY, **options}, output=output
        )

    return train


@pytest.fixture(scope="session")
def model(site, train_tiny):
    train_tiny(site / "model.safetensors", steps=150, backbone="compact")
    return site / "model.safetensors"


@pytest.fixture(scope="session")
def products(tmp_path_factory):
    """Three dates of one simulated Hyperion swath."""
    folder, grid = tmp_path_factory.mktemp("products"), product_grid((100, 100))
    land = SimulatedLand.simulate(grid.shape, seed=0)
    return [save_product(land, grid, dt.date(*day), folder) for day in ((2004, 5, 9), (2004, 8, 1), (2007, 6, 2))]


@pytest.fixture(scope="session")
def series(tmp_path_factory):
    """Six dates of simulated land in four bands, their archive, and each year's cover."""
    folder, land = tmp_path_factory.mktemp("series"), SimulatedLand.simulate((128, 128), seed=2)
    grid, nanometres = placed(30, 480_000, 4_800_000), np.array([490, 560, 665, 840])
    for name in ("scenes", "labels"):
        (folder / name).mkdir()
    for year in (2003, 2004, 2005):
        write(folder / f"labels/cover_{year}.tif", land.cover(year), transform=grid)
        for day in (dt.date(year, 5, 10), dt.date(year, 8, 8)):
            numbers = (land.reflectance(day, nanometres) * 1e4).clip(1).astype("uint16")
            write_scene(folder / f"scenes/{day}.tif", numbers, transform=grid)
    (folder / "nanometres.txt").write_text("\n".join(map(str, nanometres)))
    landgauge.ingest(folder / "scenes", folder / "archive", size=16, wavelengths=folder / "nanometres.txt")
    return folder


@pytest.fixture(scope="session")
def task_of(series):
    @cache
    def make(horizon):
        labels = series / "labels"
        if horizon == "change":
            before, after = (read_band(labels / f"cover_{year}.tif") for year in (2003, 2004))
            changed = (before != after).astype("uint8")
            labels = write(series / "2003-08-08_2004-08-08.tif", changed, transform=placed(30, 480_000, 4_800_000))
        landgauge.task(series / "archive", labels=labels, output=series / horizon, horizon=horizon)
        return series / horizon

    return make
