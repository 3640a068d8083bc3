import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.crs import CRS
from rio_cogeo import cog_validate

from landgauge.raster.geotiff import GeoTiffContainer, MapBand, write_map
from landgauge.raster.grid import Grid
from landgauge.raster.parallel import run_blocks
from tests.rasters import UTM, placed


def container(count, height, width):
    return GeoTiffContainer(
        Grid(CRS.from_string(UTM), placed(), height, width),
        [MapBand(f"b{n}", "m") for n in range(count)],
        {"note": "Forêt <b>"},
    )


def save(path, values, cog=False):
    layout = container(*values.shape)
    whole = layout.grid.window
    with write_map(path, layout, cog=cog) as writer:
        list(
            run_blocks(lambda block: writer.write(block, list(block.view(values, whole))), whole.split(256, 512)[::-1])
        )


def noise(shape, missing):
    random = np.random.default_rng(0)
    return np.where(random.random(shape) < missing, np.nan, random.normal(50, 3, shape)).astype(np.float32)


@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(1, 1100), st.integers(1, 1100), st.booleans())
def test_gdal_reads_back_every_bit(tmp_path_factory, count, height, width, cog):
    path, values = tmp_path_factory.mktemp("map") / "map.tif", noise((count, height, width), 0.1)
    save(path, values, cog)
    with rasterio.open(path) as source:
        np.testing.assert_array_equal(source.read(), values)
        assert (source.crs, source.transform, source.units[0]) == (UTM, placed(), "m")
        assert np.isnan(source.nodata)
        assert source.tags()["note"] == "Forêt <b>"


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("missing", [0, 0.005, 0.6])
def test_overviews_and_statistics_skip_missing_pixels(tmp_path, missing):
    values = noise((2, 600, 1100), missing)
    save(tmp_path / "map.tif", values)
    expected = values
    for level in range(2):
        expected = np.nanmean(expected.reshape(2, expected.shape[1] // 2, 2, -1, 2), axis=2)
        expected = np.nanmean(expected, axis=-1)
        with rasterio.open(tmp_path / "map.tif", overview_level=level) as overview:
            np.testing.assert_allclose(overview.read(), expected, rtol=1e-6)
    with rasterio.open(tmp_path / "map.tif") as source:
        stored = [float(source.tags(2)[f"STATISTICS_{name}"]) for name in ("MINIMUM", "MAXIMUM", "MEAN", "STDDEV")]
    exact = [statistic(values[1].astype(float)) for statistic in (np.nanmin, np.nanmax, np.nanmean, np.nanstd)]
    assert stored == pytest.approx(exact, rel=1e-5)


def test_cog_passes_a_validator(tmp_path):
    save(tmp_path / "map.tif", noise((3, 1300, 900), 0.1), cog=True)
    assert cog_validate(tmp_path / "map.tif", strict=True) == (True, [], [])
    assert [path.name for path in tmp_path.iterdir()] == ["map.tif"]


def test_a_map_that_could_pass_4_gb_is_a_bigtiff(tmp_path):
    container(1, 50_000, 50_000).create(tmp_path / "large.tif")
    with tifffile.TiffFile(tmp_path / "large.tif") as tiff:
        assert tiff.is_bigtiff


def test_a_failed_write_keeps_the_old_map(tmp_path):
    (tmp_path / "map.tif").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_map(tmp_path / "map.tif", container(1, 9, 9)):
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"map.tif": "old"}


def test_statistics_that_qgis_saved_for_the_old_map_are_removed(tmp_path):
    (tmp_path / "map.tif.aux.xml").write_text("<PAMDataset/>")
    save(tmp_path / "map.tif", noise((1, 9, 9), 0))
    assert not (tmp_path / "map.tif.aux.xml").exists()
