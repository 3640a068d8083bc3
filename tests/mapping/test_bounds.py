"""Whatever a network says, its map stays within reach of the heights that it learned from."""

from pathlib import Path

import numpy as np
import pytest
import shapely
import torch

import landgauge
from landgauge.height.export_onnx import variables_from
from landgauge.height.predict import Predictor
from landgauge.models.spec import read_spec
from landgauge.physics.uncertainty import BoundedHeights, Stretch
from tests.rasters import read, write_shapes

RELEASED = Path(__file__).parents[1] / "stored/format-1"
SCENE, MODEL = RELEASED / "scene.tif", RELEASED / "height.safetensors"
CEILING_M = 15.0


def test_heights_under_the_ceiling_are_kept_and_others_are_brought_under_it():
    bounded = BoundedHeights(Stretch(), Stretch(2, 2), ceiling_m=30)
    quantiles = np.array([[8, 0, 90], [10, 0, 120], [13, 150, 150]], float)
    np.testing.assert_allclose(bounded.spread(quantiles), [[7.9, 0, 22.4], [10, 0, 30], [13.1, 30, 30]])
    np.testing.assert_allclose(bounded.bounds(quantiles), [[5.8, 0, 14.8], [16.2, 30, 30]])
    np.testing.assert_allclose(bounded.bounds(quantiles, 1.5)[1], [19.3, 45, 45])


def test_a_wild_high_quantile_is_bounded_alike_in_a_map_and_an_export():
    quantiles = np.array([[[0, 4]], [[0, 500]], [[150, 900]]], np.float32)
    familiar = np.zeros((1, 2), np.float32)
    layers = dict(zip(("height_low", "height", "height_high"), quantiles, strict=True))
    layers |= {"unfamiliar": familiar, "remoteness": familiar}
    mapped = Predictor.load(MODEL).finish(layers, landgauge.open_scene(SCENE).grid)
    tallest = np.nanmax(next(iter(read(RELEASED / "heights.tif").values())))
    assert mapped["height_high"].max() < 2 * tallest
    assert mapped["agb"][0, 0] < 0.185 * 0.067 * (2 * tallest) ** 2.58
    exported = variables_from({"height": torch.tensor(quantiles[None])}, read_spec(MODEL))
    for name, values in exported.items():
        np.testing.assert_allclose(values[0], mapped[name], rtol=1e-5)


def test_intervals_that_reach_the_ceiling_still_calibrate_to_the_maps_own_allometry(tmp_path, monkeypatch):
    monkeypatch.setattr("landgauge.models.spec.height_ceiling_m", lambda *_: CEILING_M)
    landgauge.map(SCENE, tmp_path / "map.tif", model=MODEL, agb_a=1.3, agb_b=1.6)
    bands, grid = read(tmp_path / "map.tif"), landgauge.open_scene(SCENE).grid
    assert (bands["height_high"] >= CEILING_M).mean() > 0.05
    windows = [
        window for window in grid.window.split(8, 8) if np.isfinite(window.view(bands["agb"], grid.window)).all()
    ]
    shapes = [shapely.box(*grid[window].bounds) for window in windows]
    agb = [window.view(bands["agb"], grid.window).mean() for window in windows]
    plots = write_shapes(tmp_path / "plots.gpkg", shapes, grid.crs.to_wkt(), {"agb": agb})
    result = landgauge.calibrate(tmp_path / "map.tif", plots=plots, output=tmp_path / "fit.json")
    assert (result["a"], result["b"]) == pytest.approx((1.3, 1.6), rel=0.02)


def test_a_map_of_carbon_alone_has_the_interval_of_the_whole_map(tmp_path, monkeypatch):
    monkeypatch.setattr("landgauge.carbon.page.render_page", lambda *_: b"")
    grid = landgauge.open_scene(SCENE).grid
    zones = write_shapes(tmp_path / "zones.gpkg", [shapely.box(*grid.bounds)], grid.crs.to_wkt())
    for allometry in (None, RELEASED / "carbon/allometry.json"):
        intervals = []
        for variables in (None, "carbon"):
            options = {"model": MODEL, "allometry": allometry, "variables": variables, "overwrite": True}
            mapped = landgauge.map(SCENE, tmp_path / "map.tif", **options)
            total = landgauge.report(mapped["output"], zones=zones, output=tmp_path / "r.html", overwrite=True)["total"]
            intervals.append((total["carbon_t_low"], total["carbon_t_high"]))
        assert mapped["variables"][0] == "carbon"
        assert intervals[1] == pytest.approx(intervals[0], rel=1e-5)
