import datetime as dt

import pytest
from hypothesis import settings

import landgauge
from landgauge.simulation.files import save_heights, save_image
from landgauge.simulation.hyperion import product_grid, save_product
from landgauge.simulation.landscape import simulate
from landgauge.simulation.seasons import Land

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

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
    train_tiny(site / "model.safetensors", steps=150, learning_rate=5e-3)
    return site / "model.safetensors"


@pytest.fixture(scope="session")
def products(tmp_path_factory):
    """Three dates of one simulated Hyperion swath."""
    folder, grid = tmp_path_factory.mktemp("products"), product_grid((100, 100))
    land = Land.simulate(grid.shape, seed=0)
    return [save_product(land, grid, dt.date(*day), folder) for day in ((2004, 5, 9), (2004, 8, 1), (2007, 6, 2))]
