import pytest
from rasterio.crs import CRS

from landgauge.measurements.coordinates import Extent
from landgauge.measurements.height_points import read_height_points
from landgauge.options.groups import PairOptions


@pytest.mark.parametrize("code", [-1, -9, 99, 999])
def test_codes_for_a_missing_height(tmp_path, code):
    heights = [12.5, code, 30.1, code, 0, 22]
    table = tmp_path / "trees.csv"
    table.write_text("lon,lat,height_m\n" + "".join(f"3.{row},45,{value}\n" for row, value in enumerate(heights)))
    (points,) = read_height_points([str(table)], Extent({CRS.from_epsg(4326): (2, 44, 4, 46)}), PairOptions())
    assert points.heights_m.tolist() == [12.5, 30.1, 0, 22]
    assert any(f"height_m is {code} in 2 of 6 rows" in note for note in points.notes)
