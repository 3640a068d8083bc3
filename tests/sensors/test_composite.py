import datetime as dt
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import landgauge
from landgauge import LandgaugeError
from landgauge.raster.file import RasterFile
from landgauge.sensors.composite import combine_scenes, median
from landgauge.sensors.quality import Flagged, QualityBand
from tests.rasters import flat, placed, read, write, write_scene
from tests.sensors import products


@pytest.fixture
def scene(tmp_path):
    def make(name, nir, shape=(8, 8), **options):
        return write_scene(tmp_path / f"{name}.tif", flat(500, 800, 1000, nir, shape=shape), **options)

    return make


@pytest.mark.filterwarnings("ignore:All-NaN")
@given(
    arrays(
        np.float32,
        st.tuples(st.integers(1, 7), st.just(2), st.just(5)),
        elements=st.sampled_from([np.nan, 1, 2, 5, -3]),
    )
)
def test_median_agrees_with_numpy(looks):
    np.testing.assert_array_equal(median(list(looks)), np.nanmedian(looks, axis=0))


def test_a_mosaic_with_a_median_where_scenes_overlap(scene, tmp_path):
    east = {"transform": placed(x=500_040)}
    scenes = [scene("a_2021-06-01", 3000), scene("b_2021-06-11", 4000, **east), scene("c_2021-06-21", 9000, **east)]
    landgauge.map([*scenes, scenes[0]], tmp_path / "map.tif", variables="ndvi")
    bands = read(tmp_path / "map.tif")
    np.testing.assert_allclose(bands["ndvi"][0], np.repeat([2 / 4, 3 / 5, 5.5 / 7.5], 4), rtol=1e-6)
    assert bands["clear_count"][0].tolist() == [1] * 4 + [3] * 4 + [2] * 4


def test_fill_never_covers_another_scenes_data(tmp_path):
    first, second = flat(500, 800, 1000, 3000), flat(500, 800, 1000, 4000)
    first[3, :, 4:], second[:, :, :4] = 0, 0
    scenes = [write_scene(tmp_path / "a.tif", first), write_scene(tmp_path / "b.tif", second)]
    landgauge.map(scenes, tmp_path / "map.tif")
    np.testing.assert_allclose(read(tmp_path / "map.tif")["ndvi"][0], [0.5] * 4 + [0.6] * 4, rtol=1e-6)


def test_each_scene_brings_its_own_mask_to_a_mosaic(tmp_path):
    """Landsat's mask has fill 1, not 0. The last pixel is fill in one scene and cloud in the other."""
    products.landsat(tmp_path / "a", flags=products.row(21824, 1, 1, rest=21824))
    products.landsat(tmp_path / "b", flags=products.row(1, 21824, 22280, rest=21824), satellite="LE07")
    composite = combine_scenes([landgauge.open_scene(tmp_path / name) for name in "ab"], cloud_buffer_m=0)
    red, count = composite.read_counted(["red"], composite.grid.window)[:, 0, :3]
    np.testing.assert_allclose([red, count], [[0.35, 0.2125, np.nan], [1, 1, 0]], rtol=1e-6)


def test_scenes_too_far_apart_for_one_map_still_combine(scene, tmp_path):
    here, near, far = (
        landgauge.open_scene(scene(f"at{metres}", 4000, transform=placed(1, 500_000 + metres, 5_000_000 + metres)))
        for metres in (0, 19_900, 20_000)
    )
    combine_scenes([here, near]).require_compact()
    assert combine_scenes([here, far]).grid.shape == (20_008, 20_008)
    with pytest.raises(LandgaugeError, match=r"20,008 x 20,008 pixels would be over 99% empty"):
        landgauge.map([here.path, far.path], tmp_path / "map.tif")


def test_scenes_in_two_utm_zones_share_a_map(scene, tmp_path):
    # Both corners lie near 6 degrees east, 45.1 north.
    scenes = [
        scene("a", 4000, (60, 60), transform=placed(10, 735_700, 4_998_700)),
        scene("b", 4000, (60, 60), transform=placed(10, 264_000, 4_998_700), crs="EPSG:32632"),
    ]
    landgauge.map(scenes, tmp_path / "map.tif")
    bands = read(tmp_path / "map.tif")
    np.testing.assert_allclose(bands["ndvi"][bands["clear_count"] > 0], 0.6, rtol=1e-5)
    assert bands["clear_count"].sum() == pytest.approx(2 * 60 * 60, rel=0.01)


def test_clouds_are_buffered_and_fill_is_not(scene, tmp_path):
    flags = np.zeros((40, 40), np.uint8)
    flags[10, 10], flags[30, 30] = 9, 1
    mask = QualityBand(RasterFile(write(tmp_path / "mask.tif", flags)), missing=Flagged((1,)), cloud=Flagged((9,)))
    cloudy = replace(landgauge.open_scene(scene("a", 3000, (40, 40))), quality=(mask,))
    composite = combine_scenes([cloudy, landgauge.open_scene(scene("b", 4000, (40, 40)))])
    expected = np.full((40, 40), 2)
    expected[4:17, 4:17] = expected[30, 30] = 1
    for window in composite.grid.window.split(8, 8):
        np.testing.assert_array_equal(
            composite.read_counted(["nir"], window)[1], window.view(expected, composite.grid.window)
        )


def test_one_overpass_across_midnight_counts_once(scene):
    moments = [dt.datetime(2021, 6, 1, 23, 59, 50, tzinfo=dt.UTC), dt.datetime(2021, 6, 2, 0, 0, 15, tzinfo=dt.UTC)]
    tile = landgauge.open_scene(scene("tile", 4000, crs="EPSG:32756"))  # 153 degrees east
    composite = combine_scenes([replace(tile, acquired=moment) for moment in moments])
    assert (composite.read_counted(["nir"], composite.grid.window)[1] == 1).all()


def test_several_years_must_be_asked_for(scene, tmp_path):
    scenes = [scene("a_2018-06-01", 3000), scene("b_2021-06-30", 4000)]
    with pytest.raises(LandgaugeError, match="--dates 2018-06-01/2021-06-30"):
        landgauge.map(scenes, tmp_path / "map.tif")
    with pytest.raises(LandgaugeError, match="No scene lies within"):
        landgauge.map(scenes, tmp_path / "map.tif", dates="2019/2020")
    for dates, ndvi in {"2018": 0.5, "2021-01/2021-06": 0.6, "2018-06-01/": 2.5 / 4.5}.items():
        result = landgauge.map(scenes, tmp_path / "map.tif", dates=dates, overwrite=True)
        assert result["statistics"]["ndvi"]["mean"] == pytest.approx(ndvi)


def test_one_date_is_not_forced_on_a_series(scene, tmp_path):
    with pytest.raises(LandgaugeError, match="pass --dates"):
        landgauge.map(
            [scene("a_2021-01-01", 3000), scene("b_2021-07-01", 4000)], tmp_path / "map.tif", date="2021-07-01"
        )


def test_units_are_not_mixed(scene, tmp_path):
    with pytest.raises(LandgaugeError, match="cannot be mixed"):
        landgauge.map([scene("a", 3000), scene("b", 3000, scale=None)], tmp_path / "map.tif")
