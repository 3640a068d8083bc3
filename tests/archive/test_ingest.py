import datetime as dt
import math
import os
import shutil
import zipfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import rasterio
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from rasterio.vrt import WarpedVRT

import landgauge
from landgauge import LandgaugeError
from landgauge.archive import cutting
from landgauge.archive.cells import Cell, CellGrid, zone_of
from landgauge.raster.grid import Grid
from landgauge.sensors.scene import Scene
from landgauge.simulation.time_series import pack, product_grid
from tests.archive.scenes import NORTH, WEST, contents, ingest, scene
from tests.cli.test_commands import assert_one_message, run
from tests.rasters import SHARED, needs_shared, placed, write
from tests.sensors import products as vendors

KEPT = [*range(10, 58), *range(81, 98), *range(101, 120), *range(134, 165), *range(182, 222)]


def warped(source, patch):
    """GDAL would otherwise size its kernel by the shape of the block that it happens to warp."""
    with rasterio.open(source) as opened:
        grid = {"crs": patch.crs, "transform": patch.transform, "width": patch.width, "height": patch.height}
        with WarpedVRT(opened, **grid, resampling=1, tolerance=1e-6, dtype="float32", XSCALE=1, YSCALE=1) as view:
            return view.read()


def repacked(product, folder, layer_of, grid=None):
    name = product.name.removesuffix("_1T.ZIP")
    metadata = zipfile.ZipFile(product).read(f"{name}_MTL_L1T.TXT").decode()
    pack(folder / product.name, name, grid or product_grid((40, 40)), map(layer_of, range(1, 243)), metadata)
    return folder / product.name


def test_the_cell_that_the_authors_give_as_an_example():
    cells = CellGrid()
    assert cells.grid(Cell.parse("32658:134:1931")).transform == Affine(30, 0, 514_560, 0, -30, 7_415_040)
    assert cells.centres(*np.array([[32658], [134], [1931]])).ravel() == pytest.approx([165.375, 66.836], abs=1e-3)


@given(st.floats(2e5, 8e5), st.floats(-9e6, 9e6))
def test_a_point_lies_in_the_cell_that_the_formula_names(x, y):
    cells, pixel = CellGrid(), Grid(rasterio.CRS.from_epsg(32631), placed(30, x - 15, y + 15), 1, 1)
    assert Cell(32631, math.floor(x / 3840), math.ceil(y / 3840)) in cells.within(
        cells.covering(pixel, 32631, ""), 32631
    )


def test_hyperion_keeps_its_155_bands_as_stored_numbers_with_their_scales(products, tmp_path):
    archive = ingest(products[0], tmp_path / "archive")
    row = pq.read_table(tmp_path / "archive/metadata.parquet").to_pylist()[0]
    name = row["uid"].replace(":", "_")
    assert (row["date"], row["path"]) == (dt.date(2004, 5, 9), f"EU/{name}/{name}_2004130.TIF")
    assert row["scenes"] == ["EO1H1940262004130110KZ"]
    whole = archive.catalog["valid"].to_pylist().index(1)
    with rasterio.open(archive.root / archive.catalog["path"][whole].as_py()) as patch:
        assert (patch.dtypes[0], patch.descriptions) == ("int16", tuple(f"band{number}" for number in KEPT))
        assert [float(patch.tags(band)["wavelength"]) for band in (1, 155)] == [447.17, 2365.20]
        numbers = patch.read()
        for band in (0, 47, 48, 154):
            source = f"/vsizip/{products[0]}/EO1H1940262004130110KZ_B{KEPT[band]:03}_L1T.TIF"
            assert np.abs(numbers[band] - warped(source, patch)[0]).max() <= 0.501
        assert archive.read(whole) == pytest.approx(numbers * np.reshape(patch.scales, (-1, 1, 1)))
    divisors = np.where(np.array(KEPT) < 71, 40, 80)[:, None, None]
    assert archive.read(whole, radiance=True) == pytest.approx(numbers / divisors)


def test_pixels_that_are_not_quite_30_m_are_warped_and_not_sliced(products, tmp_path):
    layer = np.random.default_rng(0).integers(1, 9000, (40, 40), "int16")
    grid = Grid(rasterio.CRS.from_epsg(32732), Affine(29.97, 0, 479_900, 0, -29.99, 5_400_100), 40, 40)
    archive = ingest(repacked(products[0], tmp_path, lambda _: layer, grid), tmp_path / "archive")
    with rasterio.open(archive.root / archive.catalog["path"][0].as_py()) as patch:
        source = write(tmp_path / "band.tif", layer, crs=grid.crs, transform=grid.transform)
        assert np.abs(patch.read(1) - warped(source, patch)[0]).max() <= 0.501


def test_fill_never_bleeds_and_a_weak_band_is_not_fill(products, tmp_path):
    def layer(number):
        values = np.full((40, 40), 0 if number == 200 else 2000, "int16")
        values[:, : 5 if number < 71 else 7] = 0  # the detectors' strips differ
        return values

    archive = ingest(repacked(products[0], tmp_path, layer), tmp_path / "archive", max_nodata=0.9)
    numbers = np.stack([archive.patch(row).numbers for row in range(len(archive))], axis=1)
    assert set(np.unique(np.delete(numbers, KEPT.index(200), 0))) == {-32768, 2000}
    assert set(np.unique(numbers[KEPT.index(200)])) == {-32768, 0}


@pytest.mark.parametrize(("missing", "patches"), [(25, 4), (26, 3)])
def test_a_tenth_may_be_missing_even_where_fill_is_not_declared(tmp_path, missing, patches):
    values = np.full((4, 32, 32), 1000, "uint16")
    values[:, :16, :16] *= (np.arange(256) >= missing).reshape(16, 16)
    assert len(ingest(scene(tmp_path, values=values, nodata=None), tmp_path / "archive")) == patches


def test_a_scene_in_degrees_lands_on_its_zone(tmp_path):
    values = np.random.default_rng(0).integers(1, 9000, (4, 60, 60), "uint16")
    source = scene(tmp_path, values=values, crs="EPSG:4326", transform=Affine(3e-4, 0, 179.97, 0, -3e-4, -17))
    archive = ingest(source, tmp_path / "archive")
    row = archive.catalog.to_pylist()[archive.catalog["valid"].to_pylist().index(1)]
    assert (row["epsg"], row["region"]) == (32760, "OC")
    with rasterio.open(archive.root / row["path"]) as patch:
        assert np.abs(patch.read() - warped(source, patch)).max() < 5  # of up to 9,000 a pixel


@pytest.mark.parametrize("order", ["together", "ab", "ba"])
def test_two_halves_of_a_cell_make_one_patch_in_any_order(tmp_path, order):
    halves = {
        "a": scene(tmp_path, "a_2020-06-01", shape=(16, 10), value=1000),
        "b": scene(tmp_path, "b_2020-06-01", shape=(16, 24), col=8, value=1000, scale=2e-4),
    }
    ingest(scene(tmp_path, "other_2019-01-01"), tmp_path / "archive")
    for scenes in [list(halves.values())] if order == "together" else [halves[name] for name in order]:
        archive = ingest(scenes, tmp_path / "archive").select(dates="2020")
    assert archive.catalog["scenes"].to_pylist() == [["a_2020-06-01", "b_2020-06-01"], ["b_2020-06-01"]]
    assert archive.read(0)[0, 0] == pytest.approx([0.1] * 10 + [0.2] * 6)


def test_a_patch_that_is_all_that_is_left_of_its_scene_is_filled_in_and_never_overwritten(tmp_path):
    halves = [scene(tmp_path, f"{name}_2020-06-01", shape=(16, 8), col=col) for name, col in (("y", 0), ("z", 7))]
    ingest(halves, tmp_path / "archive")
    shutil.rmtree(tmp_path / "archive/.ingest")
    archive = ingest(scene(tmp_path, "a_2020-06-01", shape=(16, 16), value=3000), tmp_path / "archive")
    assert (len(archive), archive.read(0)[0, 0]) == (1, pytest.approx([0.1] * 15 + [0.3]))


def test_a_second_run_does_only_what_is_new(products, tmp_path):
    ingest(products[:2], tmp_path / "archive")
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "archive").rglob("*.TIF")}
    shutil.unpack_archive(products[0], tmp_path / "unpacked", "zip")
    result = landgauge.ingest([products[0].parent, tmp_path / "unpacked"], tmp_path / "archive")
    assert (result["scenes"], result["skipped"]) == (1, 3)
    assert written == {path: path.stat().st_mtime_ns for path in written}


def test_an_archive_inside_the_input_folder_is_not_input(tmp_path):
    scene(tmp_path)
    before = contents(ingest(tmp_path, tmp_path / "archive").root)
    assert contents(ingest(tmp_path, tmp_path / "archive").root) == before


def test_bad_scenes_are_reported_and_the_rest_go_on(products, tmp_path):
    (folder := tmp_path / "in").mkdir()
    shutil.copy(products[0], folder)
    (folder / "cut.zip").write_bytes(products[1].read_bytes()[:5000])
    damaged = bytearray(products[2].read_bytes())
    start = zipfile.ZipFile(products[2]).infolist()[100].header_offset + 2000
    damaged[start : start + 8] = bytes(8)
    (folder / "flipped.zip").write_bytes(damaged)
    (folder / "junk.tif").write_text("no raster")
    result = run("ingest", folder, "-o", tmp_path / "archive", "--size", 16)
    assert (result.returncode, result.stderr.count("Error:")) == (1, 3)
    assert all(name in result.stderr for name in ("cut.zip", "flipped.zip", "junk.tif"))
    archive = landgauge.Archive(tmp_path / "archive")
    assert len(set(archive.catalog["date"].to_pylist())) == 1
    assert len(list(archive.root.rglob("*.TIF"))) == len(archive)


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        ({"names": ("blue", "green", "red", "swir1")}, {}, "holds the band nir"),
        ({"scale": None}, {}, "is uncalibrated"),
        ({}, {"size": 32}, "made with --size 16"),
        ({"name": "undated"}, {}, "has no date"),
        ({"crs": None}, {}, "no CRS"),
    ],
)
def test_what_does_not_belong_is_refused(tmp_path, other, options, message):
    before = contents(ingest(scene(tmp_path), tmp_path / "archive").root)
    with pytest.raises(LandgaugeError, match=message):
        ingest(scene(tmp_path, **{"name": "b_2021-01-01", **other}), tmp_path / "archive", **options)
    assert contents(tmp_path / "archive") == before


def test_a_utm_zone_is_kept_however_its_crs_is_spelled():
    esri = rasterio.CRS.from_wkt(rasterio.CRS.from_epsg(32651).to_wkt(version="WKT1_ESRI"))
    west_of_the_zone = placed(30, 200_000, 3_600_000)
    crss = esri, rasterio.CRS.from_epsg(26911), rasterio.CRS.from_epsg(32751)
    assert [zone_of(Grid(crs, west_of_the_zone, 9, 9)) for crs in crss] == [32651, 32611, 32751]


def test_a_scene_that_is_given_another_date_leaves_the_first(tmp_path):
    ingest(source := scene(tmp_path), tmp_path / "archive")
    assert "version of 2020-06-01" in landgauge.ingest(source, tmp_path / "archive", date="2021-01-01")["notes"][0]
    assert landgauge.Archive(tmp_path / "archive").catalog["date"].to_pylist() == [dt.date(2021, 1, 1)] * 4


def test_bands_are_matched_by_name(tmp_path):
    values = np.arange(1, 5, dtype="uint16")[:, None, None] * np.full((16, 16), 1000, "uint16")
    turned = scene(tmp_path, "b_2021-01-01", values[::-1], names=("nir", "red", "green", "blue"))
    series = ingest([scene(tmp_path, values=values), turned], tmp_path / "archive").sequence("32631:1000:10000")
    assert series.values[:, :, 0, 0] == pytest.approx(np.array([[0.1, 0.2, 0.3, 0.4]] * 2))


def test_a_band_that_is_all_fill_does_not_empty_a_hyperspectral_patch(tmp_path):
    values = np.full((50, 16, 16), 1000, "uint16")
    values[7] = 0
    read = ingest(scene(tmp_path, values=values, names=None), tmp_path / "archive").read(0)
    assert np.isnan(read).sum(axis=(1, 2)).tolist() == [256 * (band == 7) for band in range(50)]


def test_a_product_that_lacks_a_kept_band(tmp_path):
    with pytest.raises(LandgaugeError, match="B057"):
        ingest(vendors.hyperion(tmp_path), tmp_path / "archive")


def test_a_scene_smaller_than_a_cell_can_be_tried_again_with_smaller_ones(tmp_path):
    assert_one_message(run("ingest", scene(tmp_path), "-o", tmp_path / "archive"), "a_2020-06-01.tif", "--size")
    assert not (tmp_path / "archive").exists()
    assert len(ingest(scene(tmp_path), tmp_path / "archive")) == 4


def test_a_full_disk_ends_the_run_and_loses_nothing(products, tmp_path):
    before = ingest(products[0], tmp_path / "archive").catalog
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    assert_one_message(run("ingest", *products, "-o", tmp_path / "archive", before=limit), "disk space")
    assert landgauge.Archive(tmp_path / "archive").catalog == before


@pytest.mark.parametrize(
    ("metres", "options", "message"),
    [
        (30, {"size": 7}, "from 8 to 1024"),
        (30, {"size": 1025}, "from 8 to 1024"),
        (30, {"resolution": math.nan}, "resolution is nan. Give a number above 0"),
        (30, {"resolution": 1.49}, "over 20 times.*--resolution 30"),
        (30, {"size": 1000, "resolution": 500.1}, "over 500 km"),
        (30, {"max_nodata": 1.01}, "from 0 to 1"),
        (30, {"size": 8, "resolution": 1.6}, "over 1,000,000 cells"),  # 13.2 km by 12.8 m is 1,031 cells a side
        (3456, {"resolution": 200}, "too wide for one UTM zone"),  # to 1,500.64 km east of the meridian
    ],
)
def test_just_past_each_limit(tmp_path, metres, options, message):
    source = scene(tmp_path, shape=(440, 440), transform=placed(metres, WEST, NORTH))
    with pytest.raises(LandgaugeError, match=message):
        ingest(source, tmp_path / "new/archive", **options)
    assert not (tmp_path / "new").exists()


def test_a_cell_that_would_hold_too_much_of_a_swath(products, tmp_path):
    with pytest.raises(LandgaugeError, match="over 1,000,000,000 numbers"):  # 155 bands of 2,564 pixels a side
        ingest(products[0], tmp_path / "archive", size=128, resolution=600, max_nodata=1)


def test_a_fine_scene_of_many_bands_is_read_in_parts(tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(1, 9000, (50, 96, 96), "uint16")
    source = scene(tmp_path, values=values, names=None, scale=None, transform=placed(5, WEST, NORTH))
    areas, read = [], Scene.read_numbers
    monkeypatch.setattr(cutting, "_MAX_READ_VALUES", 50 * 50**2)
    monkeypatch.setattr(Scene, "read_numbers", lambda *given: areas.append(given[2].area) or read(*given))
    numbers = ingest(source, tmp_path / "archive").patch(0).numbers
    assert np.abs(numbers - values.reshape(50, 16, 6, 16, 6).mean(axis=(2, 4))).max() <= 0.501
    assert max(areas) <= 50**2


def test_undeclared_fill_stays_out_of_an_average(tmp_path):
    values = np.tile(np.array([[1000, 1000], [1000, -9999]], "int16"), (4, 16, 16))
    source = scene(tmp_path, values=values, nodata=None, transform=placed(15, WEST, NORTH))
    assert np.unique(ingest(source, tmp_path / "archive").patch(0).numbers).tolist() == [1000]


def test_pixels_of_a_tenth_of_a_metre_fill_their_cell_exactly(tmp_path):
    west, north = 600_001 * 0.8, 6_000_001 * 0.8
    assert (west + 0.8 - west) / 0.1 < 8
    values = np.arange(1, 257, dtype="uint16").reshape(4, 8, 8)
    source = scene(tmp_path, values=values, transform=placed(0.1, west, north))
    archive = ingest(source, tmp_path / "archive", size=8, resolution=0.1, max_nodata=1)
    assert archive.catalog["uid"].to_pylist() == ["32631:600001:6000001"]
    np.testing.assert_array_equal(archive.patch(0).numbers, values)


def test_a_ramp_is_the_same_in_cells_and_blocks_of_any_size(tmp_path, monkeypatch):
    ramp = np.tile(np.arange(90, dtype="float32") + 0.5, (90, 1))  # pixels east of the corner
    corner = Affine.translation(WEST, NORTH) @ Affine.rotation(10) @ Affine.scale(30, -30)
    source = scene(tmp_path, values=ramp, names=None, scale=None, nodata=None, transform=corner)
    monkeypatch.setattr(cutting, "_BLOCK_VALUES", 40**2)
    for size in (16, 32):
        archive = ingest(source, tmp_path / str(size), size=size, max_nodata=0)
        for row in archive.catalog.to_pylist():
            steps = (np.arange(size) + 0.5) * 30
            east = (~corner @ np.meshgrid(row["col"] * size * 30 + steps, row["row"] * size * 30 - steps))[0]
            np.testing.assert_allclose(archive.read(row["path"])[0, 1:-1, 1:-1], east[1:-1, 1:-1], atol=1e-3)


def test_a_scene_that_is_exported_again_replaces_its_old_pixels(tmp_path):
    ingest(scene(tmp_path, value=1000), tmp_path / "archive")
    archive = ingest(scene(tmp_path, shape=(16, 15), value=2000), tmp_path / "archive")
    assert (len(archive), archive.read(0)[0, 0]) == (1, pytest.approx([0.2] * 15 + [np.nan], nan_ok=True))


def test_tars_of_one_name_size_and_time_are_told_apart(tmp_path):
    for year in ("2020", "2021"):
        (tmp_path / year).mkdir()
        scene(tmp_path / year, f"a_{year}-06-01", shape=(16, 16))
        os.utime(shutil.make_archive(tmp_path / "in" / year / "bands", "tar", tmp_path / year), (0, 0))
    assert len(ingest(tmp_path / "in", tmp_path / "archive")) == 2


def test_a_bad_scene_in_a_zip_does_not_stop_the_rest(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name in ("a_2020-06-01", "b_undated", "c_2020-06-02"):
        scene(folder, name)
    result = landgauge.ingest(shutil.make_archive(folder, "zip", folder), tmp_path / "archive", size=16)
    assert (result["scenes"], len(result["failed"])) == (2, 1)


def test_band_names_survive_any_default_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr("io.text_encoding", lambda encoding, *_: encoding or "cp1252")
    source = scene(tmp_path, names=("b1", "b2", "b3", "b4"))
    assert ingest(source, tmp_path / "archive", bands="é,林,c,d").description.bands[1].name == "林"


@needs_shared
def test_the_real_series_matches_gdal(tmp_path):
    sources = sorted(SHARED.glob("series-jiamusi/J1/images/*.tif"))[:2]
    archive = ingest(sources, tmp_path / "archive", size=32)
    assert len(archive.select(min_observations=2).sequences) >= 45
    for row in archive.catalog.to_pylist():
        with rasterio.open(archive.root / row["path"]) as patch:
            if row["valid"] == 1:
                expected = warped(sources[0].with_name(f"J1_{row['date']}.tif"), patch)
                assert np.abs(patch.read() - expected)[:, 1:-1, 1:-1].max() < 1


@needs_shared
@pytest.mark.parametrize(
    ("name", "day"),
    [
        ("EO1H0010492002110110KZ", "2002-04-20"),
        ("EO1H0350252010205110KU", "2010-07-24"),
        ("EO1H0420342016268110PF", "2016-09-24"),
        ("EO1H1430452010208110Kt", "2010-07-27"),
    ],
)
def test_real_metadata_files(tmp_path, name, day):
    metadata = next(SHARED.glob(f"hyperion-mtl/{name}*")).read_text()
    pack(tmp_path / "a.zip", name, product_grid((20, 20)), [np.full((20, 20), 900, "int16")] * 242, metadata)
    row = ingest(tmp_path / "a.zip", tmp_path / "archive").catalog.to_pylist()[0]
    assert (str(row["date"]), row["scenes"]) == (day, [name])
