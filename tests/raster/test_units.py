"""The unit and scale of heights, wherever a file keeps them."""

import numpy as np
import pytest

import landgauge
from landgauge import LandgaugeError
from tests.mosaics import write_vrt
from tests.rasters import read, write, write_scene

FOOT = 0.3048


@pytest.fixture
def mapped(tmp_path):
    def run(heights, **options):
        scene = write_scene(tmp_path / "scene.tif")
        result = landgauge.map(scene, tmp_path / "map.tif", height=heights, overwrite=True, **options)
        return pytest.approx(read(tmp_path / "map.tif")["height"][0, 0], rel=1e-5), " ".join(result["notes"])

    return run


def heights(folder, value, dtype="float32", **options):
    return write(folder / "heights.tif", np.full((8, 8), value, dtype), **options)


def vrt_with(source, elements):
    path = write_vrt(source.with_suffix(".vrt"), [source])
    path.write_text(path.read_text().replace("<ComplexSource>", f"{elements}<ComplexSource>"))
    return path


def test_a_vrt_that_scales_feet_is_not_converted_again(tmp_path, mapped):
    feet = heights(tmp_path, 60, unit="ft")
    vrt = vrt_with(feet, f"<Scale>{FOOT}</Scale>")
    with pytest.raises(LandgaugeError, match="rescales its sources"):
        mapped(vrt)
    assert mapped(vrt, height_unit="m")[0] == 60 * FOOT
    assert mapped(vrt_with(feet, f"<Scale>{FOOT}</Scale><UnitType>ft</UnitType>"))[0] == 60 * FOOT


@pytest.mark.parametrize(("stored", "scale", "unit"), [(60, FOOT, "ft"), (600, FOOT / 10, "ft"), (1800, 0.01, "cm")])
def test_a_scale_to_metres_beside_the_old_unit_converts_once(tmp_path, mapped, stored, scale, unit):
    height, notes = mapped(heights(tmp_path, stored, scale=scale, unit=unit))
    assert height == stored * scale
    assert "only once" in notes


def test_a_scale_that_packs_feet_still_needs_converting(tmp_path, mapped):
    assert mapped(heights(tmp_path, 600, scale=0.1, unit="ft"))[0] == 60 * FOOT


def test_a_scale_in_the_tags_is_applied_once(tmp_path, mapped):
    tags = {"scale_factor": "0.2", "add_offset": "1"}
    height, notes = mapped(heights(tmp_path, 150, "uint8", tags=tags))
    assert height == 31
    assert "by its tags" in notes
    assert mapped(heights(tmp_path, 30.4, tags=tags))[0] == 30.4
    assert mapped(heights(tmp_path, 150, "uint8", tags=tags, scale=0.2))[0] == 30
    assert mapped(heights(tmp_path, 150, "uint8", tags={"scale_factor": "0.1"}), height_unit="dm")[0] == 15


def test_a_tagged_scale_that_is_doubtful_or_lost_is_refused(tmp_path, mapped):
    with pytest.raises(LandgaugeError, match="others divide by"):
        mapped(heights(tmp_path, 3, "uint8", tags={"scale_factor": "10"}))
    with pytest.raises(LandgaugeError, match=r"with a scale of 0\.2"):
        mapped(vrt_with(heights(tmp_path, 30, "uint8", tags={"scale_factor": "0.2"}), ""))


@pytest.mark.parametrize(
    ("description", "metres"),
    [
        ("Canopy height (ft)", FOOT),
        ("CHM [US survey feet] 2020", 1200 / 3937),
        ("height_2020_ft", FOOT),
        ("rh98_dm", 0.1),
        ("height in feet", FOOT),
        ("chm_3ft", 1),
        ("CHM (50 cm)", 1),
        ("ndsm", 1),
        ("Bancroft", 1),
    ],
)
def test_a_unit_in_the_description(tmp_path, mapped, description, metres):
    assert mapped(heights(tmp_path, 30, names=[description]))[0] == 30 * metres


def test_a_description_is_reported_reaches_a_vrt_and_loses_to_the_option(tmp_path, mapped):
    path = heights(tmp_path, 30, names=["Canopy height (ft)"])
    assert "description" in mapped(path)[1]
    assert mapped(vrt_with(path, ""))[0] == 30 * FOOT
    assert mapped(path, height_unit="m")[0] == 30
