import numpy as np
import pytest
from rasterio.crs import CRS

from landgauge import LandgaugeError
from landgauge.raster.grid import Grid
from landgauge.vector.mask import open_mask
from tests.rasters import UTM, flat, placed, square, write, write_shapes

GRID = Grid(CRS.from_string(UTM), placed(), 4, 6)


@pytest.fixture
def codes():
    """Classes 0 to 3 in 2.5 m pixels, over the western five columns of `GRID`."""
    return np.random.default_rng(0).integers(0, 4, (16, 20), np.uint8)


def test_a_folder_of_tiles_is_the_raster_that_they_were_cut_from(tmp_path, codes):
    write(tmp_path / "west.tif", codes[:, :9], transform=placed(2.5))  # the seam runs through the grid's pixels
    write(tmp_path / "east.tif", codes[:, 9:], transform=placed(2.5, 500_000 + 9 * 2.5))
    mask = open_mask(tmp_path, "1,3").on(GRID)
    selected = np.isin(codes, (1, 3))
    fractions = mask.fractions(GRID.window)
    np.testing.assert_allclose(fractions[:, :5], selected.reshape(4, 4, 5, 4).mean(axis=(1, 3)), atol=1e-6)
    assert np.isnan(fractions[:, 5]).all()
    np.testing.assert_array_equal(mask.contains(GRID.window), np.pad(selected[2::4, 2::4], ((0, 0), (0, 1))))


def test_overlapping_rasters_select_their_union(tmp_path, codes):
    files = [write(tmp_path / f"{code}.tif", np.uint8(codes == code), transform=placed(2.5)) for code in (1, 2)]
    expected = np.isin(codes, (1, 2)).reshape(4, 4, 5, 4).mean(axis=(1, 3))
    np.testing.assert_allclose(open_mask(files).on(GRID).fractions(GRID.window)[:, :5], expected, atol=1e-6)


def test_polygons_of_several_files_count_once(tmp_path):
    write_shapes(tmp_path / "a.gpkg", [square(0, 0, 2, 4)])
    write_shapes(tmp_path / "b.shp", [square(1, 0, 2.25, 4), square(100, 0, 1)])
    mask = open_mask(tmp_path).on(GRID)
    np.testing.assert_allclose(mask.fractions(GRID.window), [[1, 1, 1, 0.25, 0, 0]] * 4, atol=1e-6)
    np.testing.assert_array_equal(mask.contains(GRID.window), [[True] * 3 + [False] * 3] * 4)


def test_a_mask_elsewhere_selects_nothing_and_can_be_refused(tmp_path):
    raster = write(tmp_path / "far.tif", flat(1), transform=placed(x=600_000))
    for file in (raster, write_shapes(tmp_path / "far.gpkg", [square(100, 0, 1)])):
        mask = open_mask(file).on(GRID)
        assert not mask.contains(GRID.window).any()
        with pytest.raises(LandgaugeError, match="the CRS of each"):
            mask.require_overlap("the map")
    with pytest.raises(LandgaugeError, match="both polygons"):
        open_mask(tmp_path)


def test_a_geopackage_may_hold_a_raster(tmp_path):
    file = write(tmp_path / "classes.gpkg", flat(6, dtype="int16"), driver="GPKG")
    assert open_mask(file, 6).on(GRID).contains(GRID.window).all()
