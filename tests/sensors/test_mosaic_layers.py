import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from landgauge.raster.grid import PixelWindow
from landgauge.sensors.composite import MosaicLayers

windows = st.builds(PixelWindow, *[st.integers(0, 6)] * 2, *[st.integers(1, 6)] * 2)


@given(st.lists(windows, min_size=1, max_size=12), windows)
def test_each_pixel_gets_every_rectangle_over_it_once(rectangles, window):
    filled = list(MosaicLayers(rectangles).fill(lambda at, part: np.full((1, *part.shape), 2.0**at), window, 1))
    expected = np.zeros((12, 12))
    for at, (row, col, height, width) in enumerate(rectangles):
        expected[row : row + height, col : col + width] += 2**at
    np.testing.assert_array_equal(np.nansum(filled, axis=0)[0], window.view(expected, PixelWindow(0, 0, 12, 12)))


def test_a_hundred_tiles_that_overlap_at_their_edges_need_four_sheets():
    assert len(MosaicLayers([PixelWindow(10 * row, 10 * col, 12, 12) for row, col in np.ndindex(10, 10)])) == 4
