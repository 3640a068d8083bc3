import numpy as np
import pytest
import rasterio
from click.testing import CliRunner

import landgauge
from landgauge.cli.app import app
from landgauge.simulation import demos


def test_the_demo_goes_from_products_to_a_table_and_a_map(tmp_path, monkeypatch):
    for name, value in {"_SWATHS": 3, "_YEARS": (2004,), "_DAYS": (95, 135, 225), "_SHAPE": (68, 84)}.items():
        monkeypatch.setattr(demos, name, value)
    monkeypatch.setattr(demos, "_PLAN", demos._PLAN.replace("[0, 1]", "[0]\nbatch_size = 2"))
    result = CliRunner().invoke(
        app, ["demo", "chronoearth", "-o", str(tmp_path), "--steps", "1"], catch_exceptions=False
    )
    assert "simulated" in result.stderr and "passed its audit" in result.stdout
    assert all(row in result.stdout for row in ("From scratch max", "Stage one attention", "Stage two pretrained"))
    page = (tmp_path / "benchmark" / "results.md").read_text("utf-8")
    assert "temporal.safetensors (SHA-256" in page and page.count("test 0%") == 4
    with rasterio.open(tmp_path / "map.tif") as file:
        codes = set(np.unique(file.read(masked=True).compressed()))
    assert codes and codes <= set(range(1, 7))
    with pytest.raises(landgauge.LandgaugeError, match="--overwrite"):
        landgauge.demo(tmp_path, name="chronoearth")


def test_an_unknown_demo_is_refused(tmp_path):
    with pytest.raises(landgauge.LandgaugeError, match="Name chronoearth"):
        landgauge.demo(tmp_path, name="chrono")
