import numpy as np
import pytest

import landgauge
from landgauge import LandgaugeError
from landgauge.raster.file import RasterFile
from landgauge.raster.grid import PixelWindow
from tests.rasters import flat, placed, square, write, write_scene, write_shapes

pytestmark = pytest.mark.usefixtures("no_page")
CARBON_AT_20_M = 0.47 * 0.067 * 20**2.58 / 0.9996**2


@pytest.fixture
def measured(tmp_path):
    def make(date, heights, **options):
        scene = write_scene(tmp_path / f"scene_{date}.tif", shape=heights.shape)
        raster = write(tmp_path / "heights.tif", heights.astype(np.float32))
        return landgauge.map(scene, tmp_path / f"{date}.tif", height=raster, **options)["output"]

    return make


def test_gain_and_loss_over_the_ground_valid_in_both(measured, report):
    then, now = np.full((2, 100, 100), 20.0)
    now[:10, :10], then[10:15, :10], then[15:20, :10] = 0, 0, np.nan
    rows = report(
        measured("2024-06-01", now), [square(0, 0, 20), square(50, 50, 20)], since=measured("2020-06-01", then)
    )["zones"]
    found = [rows[0][key] for key in ("loss_t", "gain_t", "change_t")]
    assert found == pytest.approx(CARBON_AT_20_M * np.array([1, 0.5, -0.5]), rel=1e-5)
    assert rows[0]["compared_ha"] == pytest.approx(3.5, rel=1e-3)
    assert [row["change_significant"] for row in rows] == ["yes", "no"]


def test_even_growth_needs_ground_known_to_be_stable(measured, report, tmp_path):
    random = np.random.default_rng(0)
    then, now = 20 + random.normal(0, 0.5, (2, 100, 100))
    now[:, 20:] *= 1.05
    maps = {"source": measured("2024-06-01", now), "since": measured("2020-06-01", then), "shapes": [square(30, 0, 60)]}
    assert report(**maps)["total"]["change_significant"] == "no"
    total = report(**maps, stable=write_shapes(tmp_path / "stable.gpkg", [square(0, 0, 20, 100)]))["total"]
    assert total["change_significant"] == "yes"
    assert total["change_t_low"] < 36 * CARBON_AT_20_M * (1.05**2.58 - 1) < total["change_t_high"]


def test_two_images_of_one_forest_show_only_the_felling(site, train_tiny, tmp_path, report):
    train_tiny(model := tmp_path / "model.safetensors", steps=150, learning_rate=5e-3)
    numbers = RasterFile(site / "scene.tif").read([1, 2, 3, 4], PixelWindow(0, 0, 320, 320))
    heights = RasterFile(site / "west.tif").read([1], PixelWindow(0, 0, 320, 192))[0]
    tallest = int(heights.reshape(5, 64, 3, 64).mean(axis=(1, 3)).argmax())
    row, col = divmod(tallest, 3)
    random = np.random.default_rng(0)
    again = numbers * np.reshape([1.06, 1.04, 1.05, 0.97], (4, 1, 1)) * random.normal(1, 0.03, numbers.shape)
    felled = again.copy()
    PixelWindow(64 * row + 4, 64 * col + 4, 56, 56).view(felled, PixelWindow(0, 0, 320, 320))[:] = flat(
        1000, 1400, 1800, 2700, shape=(56, 56)
    )
    for name, values in {"then": numbers, "again": again, "felled": felled}.items():
        scene = write_scene(
            tmp_path / "scene.tif", values.astype(np.uint16), crs="EPSG:32632", transform=placed(1, y=5_200_000)
        )
        landgauge.map(scene, tmp_path / f"{name}.tif", model=model)

    zones = [square(64 * col, 64 * row - 200_000, 64, size=1) for row, col in np.ndindex(5, 3)]
    unchanged, changed = (
        report(tmp_path / f"{name}.tif", zones, "EPSG:32632", since=tmp_path / "then.tif")
        for name in ("again", "felled")
    )
    assert {row["change_significant"] for row in [*unchanged["zones"], unchanged["total"]]} == {"no"}
    assert changed["zones"][tallest]["change_significant"] == "yes"
    assert changed["zones"][tallest]["change_t_high"] < 0


def test_maps_that_cannot_be_compared(measured, report, site, model, tmp_path):
    heights, zones = np.full((20, 20), 20), [square(0, 0, 10)]
    summer, winter = measured("2020-06-01", heights), measured("2024-01-01", heights)
    assert "different seasons" in report(winter, zones, since=summer)["notes"][-1]
    landgauge.map(site / "scene.tif", tmp_path / "modelled.tif", model=model)
    cases = {
        winter: "Swap",
        tmp_path / "modelled.tif": "same model",
        measured("2019-06-01", heights, forest_type="conifer"): "coefficients",
    }
    for earlier, message in cases.items():
        with pytest.raises(LandgaugeError, match=message):
            report(summer, zones, since=earlier)
