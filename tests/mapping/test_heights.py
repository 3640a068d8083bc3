import json

import numpy as np
import pytest
import rasterio

import landgauge
from landgauge import LandgaugeError
from tests.rasters import flat, placed, read, write, write_scene


@pytest.fixture
def mapped(tmp_path):
    def run(heights, *, file=None, scene=None, **options):
        raster = write(tmp_path / "heights.tif", heights, **(file or {}))
        landgauge.map(write_scene(tmp_path / "scene.tif", scene), tmp_path / "map.tif", height=raster, **options)
        return read(tmp_path / "map.tif")

    return run


@pytest.mark.parametrize(
    ("options", "a", "b", "fraction"),
    [
        ({}, 0.067, 2.58, 0.47),
        ({"forest_type": "Conifer"}, 0.118, 2.53, 0.47),
        ({"forest_type": "broadleaf"}, 0.052, 2.69, 0.47),
        ({"forest_type": "mixed"}, 0.067, 2.58, 0.47),
        ({"agb_a": 2, "agb_b": 1.5, "carbon_fraction": 0.5}, 2, 1.5, 0.5),
    ],
)
def test_heights_give_all_eight(mapped, tmp_path, options, a, b, fraction):
    bands = mapped(flat(20), **options)
    assert list(bands) == ["ndvi", "gndvi", "savi", "evi", "ndwi", "height", "agb", "carbon"]
    np.testing.assert_allclose([bands["agb"], bands["carbon"] / fraction], a * 20**b, rtol=1e-5)
    with rasterio.open(tmp_path / "map.tif") as result:
        assert result.units[5:] == ("m", "t/ha", "t C/ha")
        assert list(json.loads(result.tags()["coefficients"])["allometries"].values()) == [{"a": a, "b": b}]


def test_biomass_is_worked_out_before_resampling(mapped):
    bands = mapped(np.tile(np.float32([0, 30]), (16, 8)), file={"transform": placed(5)})
    np.testing.assert_allclose(bands["height"], 15, rtol=1e-5)
    np.testing.assert_allclose(bands["agb"], 0.067 * 30**2.58 / 2, rtol=1e-5)


def test_heights_in_another_crs_cover_only_their_own_ground(mapped):
    # The scene's west edge is the meridian of 3 degrees, and 0.0005 degrees there is 39 m.
    bands = mapped(flat(12, shape=(200, 25)), file={"crs": "EPSG:4326", "transform": placed(0.00002, 3, 45.155)})
    np.testing.assert_allclose(bands["height"][:, :4], 12, rtol=1e-5)
    assert np.isnan(bands["height"][:, 4:]).all()
    assert not np.isnan(bands["ndvi"]).any()


@pytest.mark.parametrize(
    ("number", "file", "option"),
    [
        (200, {"unit": "dm"}, None),
        (2000, {}, "cm"),
        (20 / 0.3048, {"unit": "Feet"}, "m"),
        (2000, {"scale": 0.01}, None),
    ],
)
def test_units(mapped, number, file, option):
    bands = mapped(flat(number, dtype="float32"), file=file, height_unit=option)
    np.testing.assert_allclose(bands["height"], 20, rtol=1e-6)


@pytest.mark.parametrize("fill", [-9999, -3.4e38, np.nan])
def test_undeclared_fill_is_missing_and_zero_is_a_height(mapped, fill):
    heights = flat(0, dtype="float32")
    heights[0, :4] = fill
    assert np.isnan(mapped(heights)["agb"]).mean(axis=1).tolist() == [1] * 4 + [0] * 4


def test_every_band_is_missing_where_the_scene_is(mapped):
    scene = flat(500, 800, 1000, 4000)
    scene[:, 0] = 0
    assert all(np.isnan(band).sum() == 8 for band in mapped(flat(20), scene=scene).values())


@pytest.mark.parametrize(
    ("heights", "file", "message"),
    [
        (flat(1500), {}, "cannot be canopy heights in m.*--height-unit"),
        (flat(85), {}, "subtract the terrain"),
        (flat(20), {"transform": placed(x=600_000)}, "does not overlap"),
        (flat(20, 20), {}, "2 bands"),
    ],
)
def test_unusable_heights_leave_no_map(mapped, tmp_path, heights, file, message):
    with pytest.raises(LandgaugeError, match=rf"heights\.tif.*{message}"):
        mapped(heights, file=file)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["heights.tif", "scene.tif"]


@pytest.mark.parametrize(("codes", "legend"), [((1, 2), None), ((42, 41), "42=conifer, 41=Broadleaf")])
def test_a_forest_type_raster(mapped, tmp_path, codes, legend):
    types = write(tmp_path / "types.tif", np.uint8([codes, (0, 255)]), transform=placed(40), nodata=255)
    agb = mapped(flat(20), forest_type=types, forest_codes=legend)["agb"]
    expected = [[0.118 * 20**2.53, 0.052 * 20**2.69], [0.067 * 20**2.58] * 2]
    np.testing.assert_allclose(agb, np.kron(expected, np.ones((4, 4))), rtol=1e-5)


def test_unknown_forest_codes_are_not_guessed(mapped, tmp_path):
    with pytest.raises(LandgaugeError, match=r"code 42.*--forest-codes"):
        mapped(flat(20), forest_type=write(tmp_path / "types.tif", flat(42)))
