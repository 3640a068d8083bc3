import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Geod
from rasterio.crs import CRS

from landgauge.raster.grid import LONLAT, Grid, PixelWindow
from landgauge.vector import coverage
from landgauge.vector.coverage import Rings, pixel_areas_ha, shape_areas_ha
from landgauge.vector.features import repaired
from tests.rasters import placed

# Quarters land on pixel edges and corners often, which is where such code goes wrong.
points = st.tuples(*[st.integers(-20, 60).map(lambda quarters: quarters / 4) | st.floats(-5, 15, width=32)] * 2)
polygons = st.lists(points, min_size=4, max_size=9).map(shapely.Polygon)


@given(st.lists(polygons, min_size=1, max_size=3))
def test_fractions_are_the_areas_that_geos_finds(drawn):
    shapes, block = repaired(np.array(drawn)), PixelWindow(2, 1, 7, 8)
    rows, cols = np.indices(block.shape) + np.reshape(block[:2], (2, 1, 1))
    found = np.zeros((len(shapes), *block.shape))
    for position, window, shares in Rings(shapes).cover(block):
        window.view(found[position], block)[:] = shares
    expected = shapely.area(shapely.intersection(shapes[:, None, None], shapely.box(cols, rows, cols + 1, rows + 1)))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("crs", "corner", "hectares"),
    [
        (LONLAT, placed(0.001, 10, 0.001), 1.231),
        (LONLAT, placed(0.001, 10, 60), 0.622),
        (CRS.from_epsg(3857), placed(100, 0, 8_399_738), 0.251),
        (CRS.from_epsg(2263), placed(100, 1_000_000, 200_000), 0.0929),
    ],
)
def test_areas_are_ground_areas(crs, corner, hectares):
    grid = Grid(crs, corner, 300, 200)
    areas = pixel_areas_ha(grid)
    assert areas[0, 0] == pytest.approx(hectares, rel=2e-3)
    outline = shapely.segmentize(shapely.box(*grid.bounds), corner.a)
    assert areas.sum(dtype=float) == pytest.approx(shape_areas_ha(np.array([outline]), crs)[0], rel=1e-6)


def test_holes_are_not_area():
    outer, hole = shapely.box(0, 0, 0.01, 0.01), shapely.box(0.002, 0.002, 0.004, 0.004)
    expected = Geod(ellps="WGS84").geometry_area_perimeter(outer)[0] * 0.96 / 1e4
    assert shape_areas_ha(np.array([outer - hole]), LONLAT)[0] == pytest.approx(expected)


@given(st.lists(polygons, min_size=1, max_size=3))
def test_a_small_block_of_dense_outlines_is_that_part_of_the_whole(drawn):
    shapes, block = shapely.segmentize(repaired(np.array(drawn)), 0.3), PixelWindow(4, 5, 3, 2)
    rows, cols = np.indices(block.shape) + np.reshape(block[:2], (2, 1, 1))
    pixels = shapely.box(cols, rows, cols + 1, rows + 1)
    shapes = repaired(shapes)
    rings, found = Rings(shapes), np.zeros((len(shapes), *block.shape))
    for position, window, fractions in rings.cover(block):
        window.view(found[position], block)[:] = fractions
    expected = shapely.area(shapely.intersection(shapes[:, None, None], pixels))
    np.testing.assert_allclose(found, expected, atol=1e-6)
    touched = rings.rasterise(block, all_touched=True)
    assert touched[expected.max(axis=0) > 0.02].all()
    assert shapely.dwithin(shapes[:, None], pixels[touched], 0.02).any(axis=0).all()


def test_a_block_gets_few_of_a_long_outlines_vertices_and_holes(monkeypatch):
    holes = shapely.buffer(shapely.points(np.arange(-900, 900, 10), 5), 1)
    shape = shapely.Polygon(shapely.Point(0, 0).buffer(1000, quad_segs=5000).exterior, shapely.get_exterior_ring(holes))
    given_points = []
    monkeypatch.setattr(
        coverage, "geometry_mask", lambda shapes, *_, **__: given_points.extend(shapes[0]["coordinates"])
    )
    Rings(np.array([shape])).rasterise(PixelWindow(0, -5, 10, 10), all_touched=True)
    assert len(given_points) == 2
    assert sum(map(len, given_points)) < 100
