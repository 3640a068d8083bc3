import shutil

import numpy as np
import pytest
import rasterio
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st
from pyproj import Transformer

from benchmarks.labels import agreement
from landgauge.archive.cells import CellGeometry, CellGrid
from landgauge.raster.file import RasterFile, reading
from landgauge.tasks import label_readers
from landgauge.tasks.label_readers import RasterLabels
from tests.rasters import SHARED, needs_shared, placed, write
from tests.tasks.sites import COL, ROW, SIDE, everything, sample_at, stripes, write_labels

NUMBERED = np.arange(300 * 300, dtype=np.int32).reshape(300, 300)


def aligned(paths, epsg, x, y):
    """The labels of the cell that holds a point, and its pixels' centres."""
    col, row = int(x // 3840), int(y // 3840) + 1
    with reading():
        labels = RasterLabels(paths, CellGeometry(CellGrid(), *np.array([[epsg], [col], [row]])), "segmentation", None)
        values = next(labels.read(0, [range(len(paths))])).values
    steps = 30 * np.arange(128) + 15
    return values, np.meshgrid(col * 3840 + steps, row * 3840 - steps)


@settings(max_examples=16)
@given(
    place=st.sampled_from(
        [(5070, 32614, -97, 40), (3035, 32633, 17.9, 68), (3857, 32736, 30.1, -20), (4326, 32619, -71, 18)]
    ),
    metres=st.floats(29, 250),
    turn=st.sampled_from([0, 0, 30]),
    south_up=st.booleans(),
)
def test_each_pixel_takes_the_label_under_its_centre(tmp_path_factory, place, metres, turn, south_up):
    crs, epsg, lon, lat = place
    size = metres / 1e5 if crs == 4326 else 1.5 * metres
    middle = Affine.translation(*Transformer.from_crs(4326, crs, always_xy=True).transform(lon, lat))
    transform = (
        middle
        @ Affine.rotation(turn)
        @ Affine.scale(size, size if south_up else -size)
        @ Affine.translation(-150, -150)
    )
    path = write(
        tmp_path_factory.mktemp("labels") / "a.tif", NUMBERED, crs=f"EPSG:{crs}", transform=transform, nodata=-1
    )
    values, centres = aligned([path], epsg, *Transformer.from_crs(4326, epsg, always_xy=True).transform(lon, lat))
    cols, rows = np.floor(~transform @ Transformer.from_crs(epsg, crs, always_xy=True).transform(*centres))
    inside = (np.minimum(cols, rows) >= 0) & (np.maximum(cols, rows) < 300)
    assert (values == np.where(inside, rows * 300 + cols, -1)).mean() > 0.9995


@pytest.mark.parametrize(
    ("crs", "edge", "size", "north"), [(4326, 180, 0.001, -16.9), (3857, 20037508.34, 100, -1.91e6)]
)
def test_a_cell_across_the_antimeridian_takes_both_tiles(tmp_path, crs, edge, size, north):
    tiles = [
        write(
            tmp_path / f"{code}.tif",
            np.full((300, 300), code, "uint8"),
            crs=f"EPSG:{crs}",
            transform=placed(size, west, north),
            nodata=0,
        )
        for code, west in ((1, edge - 300 * size), (2, -edge))
    ]
    values, centres = aligned(tiles, 32760, *Transformer.from_crs(4326, 32760, always_xy=True).transform(180, -17))
    lons, _ = Transformer.from_crs(32760, 4326, always_xy=True).transform(*centres)
    assert set(values.ravel()) == {1, 2}
    np.testing.assert_array_equal(values, np.where(lons > 0, 1, 2))


def test_a_fine_raster_is_read_in_bounded_windows(tmp_path, monkeypatch):
    path = write(tmp_path / "a.tif", NUMBERED, transform=placed(10, 130 * 3840, 1300 * 3840), nodata=-1)
    areas, read = [], RasterFile.read
    monkeypatch.setattr(label_readers, "_MAX_PIXELS_READ", 5000)
    monkeypatch.setattr(
        RasterFile, "read", lambda file, bands, window: areas.append(window.area) or read(file, bands, window)
    )
    values, _ = aligned([path], 32631, 130.5 * 3840, 1299.5 * 3840)
    np.testing.assert_array_equal(values[:100, :100], NUMBERED[1::3, 1::3])
    assert max(areas) <= 5000


def test_one_tiles_fill_never_covers_anothers_labels(tmp_path, make):
    write_labels(tmp_path / "tiles" / "a_2015.tif", stripes(1, 9, 9, 9), nodata=9)
    write_labels(tmp_path / "tiles" / "b_2015.tif", stripes(0, 2, 0, 2), nodata=0)
    task = make(tmp_path / "tiles")
    assert task.label(everything(task)[0])[0].tolist() == [0, 0, 1, 1, 255, 255, 1, 1]


def test_gdal_finds_a_label_on_its_cell_with_its_own_codes(tmp_path, make):
    task = make(write_labels(tmp_path / "a_2015.tif", stripes(41, 81, 0, 0), nodata=0))
    with rasterio.open(task.path / sample_at(task, 4, 1).label_path) as label:
        assert (label.crs.to_epsg(), label.nodata) == (32631, 0)
        assert label.transform == placed(30, (COL + 4) * SIDE, (ROW - 1) * SIDE)
        np.testing.assert_array_equal(label.read(1), stripes(41, 81, 0, 0))


@needs_shared
@pytest.mark.skipif(not shutil.which("gdalwarp"), reason="needs GDAL's programs")
@pytest.mark.parametrize("pattern", ["cdl/*.tif", "gfc/*lossyear*.tif"])
def test_real_products_agree_with_gdalwarp(tmp_path, pattern):
    assert agreement(next((SHARED / "labels").glob(pattern)), tmp_path)[0] >= 0.999


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int64", "float32"])
def test_coarser_classes_keep_their_codes_and_their_place(tmp_path, make, dtype):
    coarse = np.tile(np.array([41, 81, 41, 41], dtype), (8, 10))
    task = make(write(tmp_path / "a.tif", coarse, transform=placed(60, COL * SIDE, ROW * SIDE)))
    assert [each.code for each in task.description.classes] == [41, 81]
    assert task.label(sample_at(task, 0)).tolist() == [[0, 0, 1, 1, 0, 0, 0, 0]] * 8
