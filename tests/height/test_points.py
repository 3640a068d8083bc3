import datetime as dt
import zipfile

import h5py
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Transformer
from rasterio.features import rasterize

import landgauge
from landgauge.carbon.biomass import Biomass
from landgauge.errors import LandgaugeError
from landgauge.height.pairs import pair_with_points
from landgauge.height.point_labels import PointLabels
from landgauge.models.spec import BlockSplit, HeightKind, read_spec
from landgauge.options.groups import BiomassOptions, PairOptions
from landgauge.raster.earth_blocks import block_ids, ground_positions
from landgauge.raster.grid import PixelWindow
from tests.rasters import SHARED, UTM, needs_shared, placed, read_band, square, write_scene, write_shapes

BIOMASS = Biomass.from_options(BiomassOptions())
TO_LONLAT = Transformer.from_crs(UTM, 4326, always_xy=True)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return landgauge.open_scene(write_scene(tmp_path_factory.mktemp("points") / "2020-06-01.tif", shape=(20, 20)))


def laid(scene, path, max_years=2, **options):
    (pair,), notes = pair_with_points([scene], [str(path)], PairOptions(**options, max_years=max_years))
    return pair.heights.read_onto(scene.grid, BIOMASS), pair.kind, " ".join(notes)


def labels(heights):
    return {tuple(at): pytest.approx(float(heights[tuple(at)])) for at in np.argwhere(heights == heights).tolist()}


def write_l2a(path, flag="quality_flag"):
    """Along row 10, a good shot, three with one fault each, and a good one taken three years later."""
    lon, lat = TO_LONLAT.transform(*(placed() @ (np.array([2.5, 6.5, 10.5, 13.5, 17.5]), np.full(5, 10.5))))
    days = [(dt.date(year, 6, 1) - dt.date(2018, 1, 1)).days for year in (2020, 2020, 2020, 2020, 2023)]
    datasets = {
        "shot_number": np.arange(5, dtype="uint64") + 2**60,
        "lon_lowestmode": lon,
        "lat_lowestmode": lat,
        "delta_time": np.multiply(days, 86_400.0),
        "rh": np.tile(np.arange(101) / 4, (5, 1)),
        flag: np.uint8([1, 0, 1, 1, 1]),
        "degrade_flag": np.uint8([0, 0, 3, 0, 0]),
        "sensitivity": np.float32([0.96, 1, 1, 0.9, 1]),
    }
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file[f"BEAM0101/{name}"] = values
    return path


@pytest.mark.parametrize("flag", ["quality_flag", "l2a_quality_flag_rel3"])
def test_a_gedi_shot_labels_its_footprint_if_it_passes_the_filters(scene, tmp_path, flag):
    layers, kind, notes = laid(scene, write_l2a(tmp_path / "GEDI02_A_x.h5", flag))
    assert labels(layers["height"]) == dict.fromkeys([(9, 2), (10, 1), (10, 2), (10, 3), (11, 2)], 98 / 4)
    assert kind == HeightKind(source="GEDI L2A", measure="rh98", radius_m=12.5)
    assert "2 usable" in notes and "1 heights are more than 2 years" in notes


def test_gedi_options(scene, tmp_path):
    write_l2a(tmp_path / "a.h5")
    layers, kind, _ = laid(scene, tmp_path / "a.h5", max_years=4, height_field="RH50", radius=1)
    assert (labels(layers["height"]), kind.measure) == ({(10, 2): 12.5, (10, 17): 12.5}, "rh50")
    with pytest.raises(LandgaugeError, match="rh0 to rh100"):
        laid(scene, tmp_path / "a.h5", height_field="rh101")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("x,y,height\n500015,4999975,10\n500012,4999971,20\n500105,4999895,3\n9,9,\n", {}),
        ("Survey\n\nX;Y;Canopy Height (cm)\n500015;4999975;1000\n500012;4999971;2000,0\n500105;4999895;300\n", {}),
        (
            "easting\tnorthing\tz\n500015\t4999975\t100\n500012\t4999971\t200\n500105\t4999895\t30\n",
            {"height_field": "z", "height_unit": "dm"},
        ),
    ],
)
def test_points_in_one_pixel_are_averaged_after_the_allometry(scene, tmp_path, text, options):
    (tmp_path / "a.csv").write_text(text)
    layers, kind, _ = laid(scene, tmp_path / "a.csv", **options)
    assert labels(layers["height"]) == {(2, 1): 15, (10, 10): 3}
    assert layers["agb"][2, 1] == pytest.approx(0.067 * (10**2.58 + 20**2.58) / 2, rel=1e-5)
    assert kind.is_of_pixels(10)


def test_a_table_of_shots_is_filtered_by_its_flags_and_dates(scene, tmp_path):
    faults = ["1,0,0.99,2020-01-31", "0,0,0.99,2020", "1,9,0.99,2020", "1,0,0.5,2020", "1,0,0.99,31/01/2011"]
    rows = [f"{500_005 + 30 * at},4999975,7,{fault}" for at, fault in enumerate(faults)]
    (tmp_path / "a.csv").write_text("\n".join(["x,y,rh98,quality_flag,degrade_flag,sensitivity,Date", *rows]))
    assert labels(laid(scene, tmp_path / "a.csv", radius=1)[0]["height"]) == {(2, 0): 7}


def test_polygons_in_another_crs_are_their_own_footprints(scene, tmp_path):
    shapes = [shapely.transform(square(3, 4, 2, 1), TO_LONLAT.transform, interleaved=False)]
    layers, kind, _ = laid(scene, write_shapes(tmp_path / "a.gpkg", shapes, "EPSG:4326", {"height_ft": [100.0]}))
    assert labels(layers["height"]) == {(4, 3): 30.48, (4, 4): 30.48}
    assert not kind.is_of_pixels(10)


@given(st.floats(-30, 230), st.floats(-30, 230), st.floats(8, 60), st.integers(0, 15))
def test_a_footprint_is_the_pixels_that_gdal_burns_in_any_window(scene, across, down, radius, start):
    centre = shapely.points([across], [down])
    footprints = PointLabels("a", [], HeightKind(), scene.grid, centre, np.array([radius]), np.ones(1))
    window = PixelWindow(start, 2, 5, 17)
    found = footprints.read_onto(scene.grid[window], BIOMASS)["height"] == 1
    inner, outer = (
        window.view(
            rasterize([shapely.buffer(centre[0], size, quad_segs=64)], (20, 20), transform=placed(1, 0, 0).scale(10)),
            scene.grid.window,
        )
        for size in (radius - 0.05, radius + 0.05)
    )
    assert (inner <= found).all() and (found <= outer).all()


def test_no_footprint_labels_both_sides_of_the_split(scene):
    ids = block_ids(ground_positions(scene.grid), 80)
    split = BlockSplit(block_m=80, training=(), validation=(ids[10, 10],), crss=(), footprints=())
    footprint = ("a", [], HeightKind(), scene.grid, shapely.points([105], [105]), np.array([500.0]), np.ones(1))
    labelled = PointLabels(*footprint, split).read_onto(scene.grid, BIOMASS)["height"] == 1
    assert np.array_equal(labelled, ids == ids[10, 10]) and not labelled.all()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "x,y,elevation\n500015,4999975,10\n", "--height-field"),
        ("a.csv", "x,y,height\n500015,4999975,812\n", "cannot be canopy heights"),
        ("a.csv", "x,y,height\n" + "500015,4999975,8\n" * 30 + "500015,4999975,812", "line 32"),
        ("a.csv", "x,y,height,h\n500015,4999975,8,9\n", "could each be the height"),
        ("a.csv", "lon,lat,height\n10,10,8\n", "no points on the imagery"),
        ("a.csv", "x,y,height\n500015,4999975,\n", "0 usable heights"),
        ("2011-06-01.csv", "x,y,height\n500015,4999975,8\n", "9.0 years"),
    ],
)
def test_refusals(scene, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(LandgaugeError, match=cause):
        laid(scene, tmp_path / name)


def test_a_model_learns_from_points_and_says_so(site, train_tiny, tmp_path):
    grid, heights = landgauge.open_scene(site / "scene.tif").grid, read_band(site / "west.tif")
    rows, cols = np.nonzero((np.random.default_rng(0).random(heights.shape) < 0.02) & (heights >= 0))
    table = np.column_stack([*grid.coordinates(cols + 0.5, rows + 0.5), heights[rows, cols]])
    np.savetxt(points := tmp_path / "points.csv", table, "%.2f", ",", header="x,y,height_m", comments="")
    train_tiny(model := tmp_path / "m.safetensors", height=points, steps=100, learning_rate=5e-3)
    assert read_spec(model).heights == HeightKind(source="points")
    scores = landgauge.evaluate(model, image=site / "scene.tif", height=site / "east.tif")
    assert scores["metrics"]["height"]["mae"] < 0.7 * scores["baseline"]["height"]["mae"]
    wide = landgauge.evaluate(model, image=site / "scene.tif", height=points, radius=50)
    assert any("their difference" in note for note in wide["notes"])
    (few := tmp_path / "few.csv").write_text("\n".join(points.read_text().split()[:50]))
    with pytest.raises(LandgaugeError, match="49 usable heights"):
        train_tiny(tmp_path / "n.safetensors", height=few)
    with pytest.raises(LandgaugeError, match="different kinds"):
        train_tiny(tmp_path / "n.safetensors", height=[points, site / "west.tif"])
    with pytest.raises(LandgaugeError, match="one of the inputs"):
        train_tiny(points, height=points, overwrite=True)


@needs_shared
def test_the_real_granule_gives_its_worked_shot(tmp_path):
    granule = next((SHARED / "gedi").glob("*.zip"))
    corner = placed(1e-4, -44.14, -13.71)
    scene = landgauge.open_scene(write_scene(tmp_path / "a.tif", shape=(450, 350), crs="EPSG:4326", transform=corner))
    layers, _, notes = laid(scene, granule)
    col, row = ~corner @ (-44.136611, -13.749980)
    assert layers["height"][int(row), int(col)] == pytest.approx(3.22, abs=0.005)
    with zipfile.ZipFile(granule) as archive, h5py.File(archive.extract(archive.namelist()[0], tmp_path)) as file:
        sensitive = sum((file[beam]["sensitivity"][:] >= 0.95).sum() for beam in file if beam.startswith("BEAM"))
    assert f"has {sensitive} usable" in notes
