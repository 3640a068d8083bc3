"""Plots narrow the intervals of the ground that they represent, and of no other."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import shapely

import landgauge
from landgauge.carbon.fitted_allometry import read_allometry
from landgauge.raster.file import RasterFile
from landgauge.raster.geotiff import GeoTiffContainer, MapBand, write_map
from tests.rasters import flat, read, square, write, write_scene, write_shapes

pytestmark = pytest.mark.usefixtures("no_page")
RELEASED = Path(__file__).parents[1] / "stored/format-1/carbon"
A, B = 2.0, 1.5
SHAPE = (160, 960)
NEW_GROUND = math.exp(1.645 * 0.75)
"""The factor from a total to each end of its interval, by the new-ground error alone."""
HOME, BESIDE, NEAR_WOOD, FAR_WOOD = 0, 160, 320, 800
"""The first column of four squares of 160 pixels. The model trained on the first, and the rest is new to it."""


class Estate:
    """A simulated model's map of stands 10 to 16 m tall, with exact heights and next to no pixel error."""

    def __init__(self, folder, report):
        self.folder, self._report = folder, report
        self.grid = RasterFile(write(folder / "grid.tif", flat(0, shape=SHAPE))).grid
        stands = np.random.default_rng(0).uniform(10, 16, (SHAPE[0] // 8, SHAPE[1] // 8))
        self.height = np.kron(stands, np.ones((8, 8)))
        self.true = A * self.height**B

    def write(self, name, fitted=None, date="2021-06-01", without=()):
        remoteness = np.broadcast_to(np.arange(SHAPE[1]) >= BESIDE, SHAPE)
        reach = 0.1 * (1 + 0.5 * remoteness)
        a, b = (fitted["a"], fitted["b"]) if fitted else (A, B)
        bands = {
            "agb": a * self.height**b,
            "height": self.height,
            "height_low": self.height - reach,
            "height_high": self.height + reach,
            "agb_sd": np.full(SHAPE, 0.1),
            "unfamiliar": np.zeros(SHAPE),
            "remoteness": remoteness,
        }
        bands = {band: values.astype(np.float32) for band, values in bands.items() if band not in without}
        stretch = {"low": 1, "high": 1}
        errors = {"factor": 1, "correlation": {}, "bias": 0.05}
        tags = {
            "model": "model.safetensors",
            "scenes": [{"name": "scene.tif", "date": date, "bounds": self.grid.bounds, "typical_value": 1}],
            "coefficients": {"allometries": {"own": {"a": a, "b": b}}, "fitted": fitted},
            "model_uncertainty": {
                "distribution": stretch,
                "interval": stretch,
                "biomass": errors,
                "scatter_top_m": 30,
                "scatter": [[1]],
            },
        }
        with write_map(
            self.folder / name, GeoTiffContainer(self.grid, [MapBand(band) for band in bands], tags)
        ) as writer:
            writer.write(self.grid.window, list(bands.values()))
        return self.folder / name

    def calibrate(self, *squares):
        """Fit to 25 evenly spread plots in each of these squares, measured to 5%."""
        corners = [(left + col, row) for left in squares for col in range(16, 160, 32) for row in range(16, 160, 32)]
        agb = np.array([self.true[row, col] for col, row in corners])
        agb *= np.random.default_rng(1).lognormal(0, 0.05, len(agb))
        shapes = [square(col, row, 4) for col, row in corners]
        plots = write_shapes(self.folder / "plots.gpkg", shapes, fields={"agb": agb})
        landgauge.calibrate(self.write("first.tif"), plots=plots, output=self.folder / "fit.json")
        return json.loads((self.folder / "fit.json").read_text())

    def report(self, fitted, **options):
        squares = {"home": HOME, "beside": BESIDE, "near wood": NEAR_WOOD, "far wood": FAR_WOOD}
        shapes = [square(left, 0, 160) for left in squares.values()]
        result = self._report(self.write("map.tif", fitted, **options), shapes, fields={"name": list(squares)})
        return {row["zone"]: row for row in result["zones"]}, " ".join(result["notes"])


@pytest.fixture
def estate(tmp_path, report):
    return Estate(tmp_path, report)


def reach(row):
    return row["agb_t_high"] / row["agb_t"]


def test_plots_on_the_training_ground_leave_new_ground_its_error_however_near(estate):
    zones, notes = estate.report(estate.calibrate(HOME))
    assert zones["home"]["represented_share"] > 0.95
    assert reach(zones["home"]) < 1.1
    for name in ("beside", "near wood", "far wood"):
        assert zones[name]["represented_share"] == 0
        assert reach(zones[name]) == pytest.approx(NEW_GROUND, rel=0.02)
        assert name in notes
    assert "home" not in notes


def test_plots_on_new_ground_narrow_it_and_widen_the_training_ground_that_they_leave_out(estate):
    zones, _ = estate.report(estate.calibrate(NEAR_WOOD))
    assert reach(zones["near wood"]) < 1.1
    assert reach(zones["far wood"]) == pytest.approx(NEW_GROUND, rel=0.02)
    assert reach(zones["home"]) == pytest.approx(NEW_GROUND, rel=0.02)


def test_plots_everywhere_narrow_everything(estate):
    zones, notes = estate.report(estate.calibrate(HOME, BESIDE, NEAR_WOOD, FAR_WOOD))
    assert max(reach(row) for row in zones.values()) < 1.1
    assert notes == ""


def test_an_offset_that_the_plots_found_in_one_wood_is_inside_its_interval(estate):
    estate.true[:, FAR_WOOD:] *= 1.6
    zones, _ = estate.report(estate.calibrate(HOME, BESIDE, NEAR_WOOD, FAR_WOOD))
    wood = zones["far wood"]
    true = estate.true[:, FAR_WOOD:].mean() * wood["area_ha"]
    assert 1.3 * wood["agb_t"] < true < wood["agb_t_high"] < 2 * wood["agb_t"]


def test_plots_in_tall_stands_do_not_represent_the_scrub_between_them(estate, report):
    estate.height[32:48, NEAR_WOOD + 32 : NEAR_WOOD + 48] = 2
    source = estate.write("map.tif", estate.calibrate(NEAR_WOOD))
    scrub, stand = report(source, [square(NEAR_WOOD + 32, 32, 16), square(NEAR_WOOD + 64, 32, 16)])["zones"]
    assert (scrub["represented_share"], stand["represented_share"]) == (0, 1)


def test_plots_represent_no_other_imagery(estate):
    zones, notes = estate.report(estate.calibrate(NEAR_WOOD), date="2024-06-01")
    assert reach(zones["near wood"]) == pytest.approx(NEW_GROUND, rel=0.02)
    assert "other imagery" in notes


def test_a_calibrated_map_of_format_1_claims_no_ground(report):
    grid = RasterFile(RELEASED / "calibrated.tif").grid
    result = report(RELEASED / "calibrated.tif", [shapely.box(*grid.bounds)], grid.crs.to_wkt())
    assert result["total"]["represented_share"] == 0
    assert result["total"]["agb_t_high"] / result["total"]["agb_t_low"] > NEW_GROUND**2
    assert "does not record where its plots are" in " ".join(result["notes"])
    assert read_allometry(RELEASED / "allometry.json").format_version == 1


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_map_that_lacks_bands_has_no_narrower_interval(estate, calibrated):
    fitted = estate.calibrate(HOME) if calibrated else None
    whole, _ = estate.report(fitted)
    for band in ("height", "unfamiliar", "remoteness"):
        zones, _ = estate.report(fitted, without=[band])
        for name, row in zones.items():
            assert reach(row) >= 0.9999 * reach(whole[name])
    zones, notes = estate.report(fitted, without=["agb_sd"])
    assert (zones["home"]["agb_t_high"], zones["home"]["interval_covers"]) == (None, "no interval: error unknown")
    assert "lacks agb_sd" in notes


def test_a_steep_curve_is_not_followed_far_past_its_plots_with_any_variables(tmp_path, report):
    heights = np.kron(np.linspace(2, 8, 25).reshape(5, 5), np.ones((4, 4))).astype(np.float32)
    heights[16:] = 40
    inputs = {
        "scenes": write_scene(tmp_path / "scene.tif", shape=(20, 20)),
        "height": write(tmp_path / "h.tif", heights),
    }
    landgauge.map(**inputs, output=tmp_path / "first.tif")
    shapes = [square(4 * col, 4 * row, 4) for row, col in np.ndindex(4, 5)]
    plots = write_shapes(tmp_path / "plots.gpkg", shapes, fields={"agb": 0.01 * heights[:16:4, ::4].ravel() ** 4})
    landgauge.calibrate(tmp_path / "first.tif", plots=plots, output=tmp_path / "fit.json")
    totals = []
    for name, variables in {"all.tif": None, "carbon.tif": "carbon"}.items():
        landgauge.map(**inputs, output=tmp_path / name, allometry=tmp_path / "fit.json", variables=variables)
        totals.append(report(tmp_path / name, [square(0, 0, 20)])["total"])
    agb = read(tmp_path / "all.tif")["agb"]
    np.testing.assert_allclose(agb[:16], 0.01 * heights[:16] ** 4, rtol=0.01)
    # The curve would give 25,600 t/ha. It ends at three times the tallest plot, 6.75 m, and goes on in proportion.
    assert agb[-1, 0] == pytest.approx(3 * 0.01 * 6.75**4 * 40 / (6.75 * 3**0.25), rel=0.01)
    assert totals[1]["carbon_t_high"] == pytest.approx(totals[0]["carbon_t_high"], rel=1e-4)
    assert reach(totals[0]) > 10
