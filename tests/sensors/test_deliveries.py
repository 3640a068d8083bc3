"""Deliveries as people receive them: Copernicus Browser exports, Airbus orders and Planet composites."""

import datetime as dt
import json
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from landgauge.sensors.opening import SceneBatch, open_scene, open_scenes
from landgauge.sensors.overrides import Overrides
from tests.sensors import products
from tests.sensors.products import pack, row, write_gml, write_raster, write_text, xml

REFLECTANCE = [0.04, 0.08, 0.12, 0.40]
BROAD = "blue,green,red,nir"


def pixel(scene, bands=BROAD):
    return scene.read(bands)[:, 5, 5]


def browser(
    folder, *, day="2024-06-15", since=None, dataset="Sentinel-2_L2A", codes="B02 B03 B04 B08", dtype="float32"
):
    """Write raw bands with a dataMask that hides the first column, and two visualised layers."""
    start = f"{since or day}-00_00_{day}-23_59_{dataset}"
    factor = {"float32": 1, "uint16": 65535, "uint8": 255}[dtype]
    for code, value in zip(codes.split(), REFLECTANCE, strict=False):
        stored = value if dtype == "float32" else round(value * factor)
        write_raster(folder / f"{start}_{code}_(Raw).tiff", stored, row(0, rest=1), dtype=dtype)
    for layer in ("True_color", "NDVI"):
        write_raster(folder / f"{start}_{layer}.tiff", 1, 2, 3, dtype=dtype)
    return folder


@pytest.mark.parametrize(("dtype", "step"), [("float32", 1e-7), ("uint16", 1 / 65535), ("uint8", 1 / 255)])
def test_browser_bands_are_reflectance_at_every_depth(tmp_path, dtype, step):
    folder = browser(tmp_path / "export", dtype=dtype)
    for path in (folder, folder / "*", pack(folder, tmp_path / "Browser_images.zip")):
        scene = open_scene(path)
        assert_allclose(pixel(scene), REFLECTANCE, atol=step / 2)
        assert np.isnan(scene.read()[:, :, 0]).all()
        assert (scene.unit, scene.date) == (Unit.SURFACE, dt.date(2024, 6, 15))
        assert any("Clouds are not masked" in note for note in scene.notes)


@pytest.mark.parametrize(
    ("dataset", "codes", "unit"),
    [
        ("Sentinel-2_L1C", "B02 B03 B04 B08", Unit.TOP_OF_ATMOSPHERE),
        ("Landsat_8-9_L2", "B02 B03 B04 B05", Unit.SURFACE),
        ("Landsat_7_ETM+_L1", "B01 B02 B03 B04", Unit.TOP_OF_ATMOSPHERE),
        ("Landsat_4-5_TM_L2", "B01 B02 B03 B04", Unit.SURFACE),
    ],
)
def test_browser_band_numbers_follow_the_sensor(tmp_path, dataset, codes, unit):
    scene = open_scene(browser(tmp_path, dataset=dataset, codes=codes))
    assert_allclose(pixel(scene), REFLECTANCE)
    assert scene.unit is unit


def test_browser_dates_are_separate_scenes_and_pictures_are_none(tmp_path):
    browser(tmp_path)
    browser(tmp_path, day="2024-08-31", since="2024-08-01")
    browser(tmp_path, day="2024-09-05", codes="")
    first, second = open_scenes(tmp_path, Overrides())
    assert (first.date, second.date) == (dt.date(2024, 6, 15), dt.date(2024, 8, 31))
    assert "2024-09-05" in first.notes[-1]
    assert "mosaic from 2024-08-01" in second.notes[-1]


def test_browser_scene_classes_mask_clouds(tmp_path):
    red = next(browser(tmp_path).glob("*B04*"))
    write_raster(red.with_name(red.name.replace("B04", "SCL")), row(4, 9, 3, rest=4), dtype="float32")
    assert np.isnan(open_scene(tmp_path).read("red")[0, :4]).tolist() == [True, True, True, False]


def test_spot_masks_name_their_crs_by_a_leading_code(tmp_path):
    products.dimap(tmp_path, mission="SPOT7")
    system = "32631 WGS84/UTM 31N (N. hemisphere - 0E to 6E)"
    write_gml(next(tmp_path.rglob("CLD_*")), (0, 0, 4, 2), system=system)
    write_gml(next(tmp_path.rglob("ROI_*")), (0, 0, 24, 22), system=system)
    expected = np.zeros((12, 12), bool)
    expected[0, :2] = expected[11] = True
    assert_array_equal(np.isnan(open_scene(tmp_path).read("red")), expected)


NEO_COUNTS = {"DB": 100, "B": 200, "G": 300, "R": 400, "RE": 500, "NIR": 600}


@pytest.mark.parametrize(
    "files",
    [
        {"RGB": {"R": 1, "G": 2, "B": 3}, "NED": {"NIR": 1, "RE": 2, "DB": 3}},
        {"RGB": {"R": 1, "G": 2, "B": 3}, "NED": {"NIR": 4, "RE": 2, "DB": 3}},  # as in GDAL's sample
        {"RGBN": {"NIR": 4, "B": 3, "G": 2, "R": 1}},
    ],
)
def test_pleiades_neo_joins_its_files_and_tiles(tmp_path, files):
    name = "PNEO4_202301041030000_MS-FS_ORT_PWOI_000071864_1_1_F_1"
    stored_order = {"RGB": ["R", "G", "B"], "NED": ["NIR", "RE", "DB"], "RGBN": ["R", "G", "B", "NIR"]}
    groups = []
    for kind, indexes in files.items():
        tiles = []
        for column in (1, 0):  # real products list their tiles in no order
            tile = tmp_path / f"IMG_{name}_{kind}_R1C{column + 1}.TIF"
            counts = [NEO_COUNTS[code] + 10 * column for code in stored_order[kind]]
            write_raster(tile, *counts, pixel=2, shape=(12, 6), west=products.WEST + 12 * column)
            tiles.append(f'<DATA_FILE_PATH href="{tile.name}"/>')
        entries = [{"BAND_ID": code, "BAND_INDEX": index} for code, index in indexes.items()]
        groups.append({"Data_File": tiles, "Raster_Display": {"Raster_Index_List": {"Raster_Index": entries}}})
    content = {
        "RADIOMETRIC_PROCESSING": "BASIC",
        "Data_Files": groups,
        "Band_Radiance": [{"BAND_ID": code, "GAIN": 8, "BIAS": 0} for code in NEO_COUNTS],
        "Band_Solar_Irradiance": [{"BAND_ID": code, "VALUE": 2000 - count} for code, count in NEO_COUNTS.items()],
        "Located_Geometric_Values": {"LOCATION_TYPE": "Center", "SUN_ELEVATION": 30},
        "Strip_Source": {"IMAGING_DATE": "2023-01-04", "IMAGING_TIME": "10:30:00.1"},
    }
    write_text(tmp_path / f"DIM_{name}.XML", xml(Dimap_Document=content))
    write_gml(tmp_path / "MASKS" / f"CLD_{name}.GML", (0, 0, 4, 2), system="GDLIB:32631")

    counts = np.array([[200], [300], [400], [600]])
    expected = math.pi * 0.98328**2 * (counts + np.array([0, 10])) / 8 / ((2000 - counts) * 0.5)
    for path in (tmp_path, tile):
        scene = open_scene(path)
        assert_allclose(scene.read(window=(5, 5, 1, 2))[:, 0], expected, rtol=1e-5)
        assert np.isnan(scene.read("nir")[0, :3]).tolist() == [True, True, False]


def composite(folder, *, counts=(400, 800, 1200, 4000), bundle=None, coefficients=(2e-5, 2e-5)):
    """Write an order of two scenes, whose first column is cloud."""
    files = folder / "PSScene"
    stem = "AnalyticMS_8b" if len(counts) == 8 else "AnalyticMS"
    write_raster(files / "composite.tif", *counts, pixel=3)
    marks = [row(0, rest=1), 0, 0, 0, 0, row(1, rest=0), 90, 0]
    write_raster(files / "composite_udm2.tif", *marks, dtype="uint8", pixel=3)
    write_text(files / "composite_metadata.json", json.dumps({"properties": {"acquired": "2023-08-23T10:17:32Z"}}))
    for second, coefficient in enumerate(coefficients):
        name = f"20230823_10173{second}_60_24b5"
        entries = [{"bandNumber": n + 1, "reflectanceCoefficient": coefficient} for n in range(len(counts))]
        write_text(
            files / f"{name}_3B_{stem}_metadata_clip.xml", xml(EarthObservation={"bandSpecificMetadata": entries})
        )
        write_text(files / f"{name}_metadata.json", "{}")
    write_text(folder / "manifest.json", json.dumps({"files": [{"annotations": {"planet/bundle_type": bundle}}]}))
    return folder


@pytest.mark.parametrize("bundle", ["analytic_sr_udm2", None])
def test_a_planet_composite_opens_with_its_clouds_masked(tmp_path, bundle):
    order = composite(tmp_path / "order", bundle=bundle)
    files = order / "PSScene"
    for path in (order, order / "*", files / "*", files / "composite.tif", pack(order, tmp_path / "order.zip")):
        scene = open_scene(path)
        assert_allclose(pixel(scene), REFLECTANCE, rtol=1e-6)
        assert np.isnan(scene.read("red")[0, :2]).tolist() == [True, False]
        assert (scene.unit, scene.date) == (Unit.SURFACE, dt.date(2023, 8, 23))
        assert len(scene.notes) == (0 if bundle else 1)
    batch = SceneBatch([order])
    assert (len(batch.opened), batch.failures) == (1, [])


@pytest.mark.parametrize(
    ("bundle", "coefficients", "unit", "red"),
    [
        ("analytic_8b_udm2", (2e-5, 2.02e-5), Unit.TOP_OF_ATMOSPHERE, 6000 * 2.01e-5),
        ("analytic_8b_udm2", (2e-5, 3e-5), Unit.RADIANCE, 60),
        (None, (2e-5, 2e-5), Unit.UNCALIBRATED, 6000),
    ],
)
def test_a_composite_that_may_be_radiance_is_not_taken_for_reflectance(tmp_path, bundle, coefficients, unit, red):
    composite(tmp_path, counts=range(1000, 9000, 1000), bundle=bundle, coefficients=coefficients)
    scene = open_scene(tmp_path)
    assert scene.unit is unit
    assert_allclose(pixel(scene, ["red"]), red, rtol=1e-6)


def test_a_composite_without_its_mask_is_refused_and_anyone_elses_is_plain(tmp_path):
    (composite(tmp_path / "order") / "PSScene" / "composite_udm2.tif").unlink()
    with pytest.raises(LandgaugeError, match=r"lacks the file composite_udm2\.tif"):
        open_scene(tmp_path / "order")
    assert open_scene(write_raster(tmp_path / "mine" / "composite.tif", 1, 2, 3, 4, 5)).sensor == "raster"


def test_a_visual_scene_does_not_stop_its_folder(tmp_path):
    products.planetscope(tmp_path)
    visual = write_raster(tmp_path / "20230824_101732_60_24b5_3B_Visual_clip.tif", 1, 2, 3, dtype="uint8")
    batch = SceneBatch([tmp_path])
    assert not batch.failures
    for scene in (open_scene(tmp_path), open_scene(tmp_path / "*"), *batch.opened):
        assert scene.date == dt.date(2023, 8, 23)
        assert "left out" in scene.notes[-1]
    with pytest.raises(LandgaugeError, match="only a picture"):
        open_scene(visual)
