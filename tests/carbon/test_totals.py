import copy
import csv
import json
import shutil

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from exactextract import exact_extract
from pyproj import Geod, Transformer
from rasterio.warp import transform_bounds

import landgauge
from landgauge import LandgaugeError
from landgauge.vector.features import read_polygons
from tests.rasters import SHARED, UTM, flat, needs_shared, placed, square, write, write_scene, write_shapes

pytestmark = pytest.mark.usefixtures("no_page")
EQUAL_AREA = "EPSG:6933"
UTM_HECTARE = 1 / 0.9996**2  # on the ground, at a central meridian


def carbon_map(path, values, **options):
    return write(path, np.asarray(values, np.float32), names=["carbon"], **options)


def moved(shapes, crs):
    to = Transformer.from_crs(UTM, crs, always_xy=True)
    return [shapely.transform(shapely.segmentize(shape, 200), to.transform, interleaved=False) for shape in shapes]


@pytest.fixture
def parcels():
    """A ring, two parts, a sliver inside one pixel, a triangle, and one that spans several blocks."""
    triangle = shapely.Polygon(square(40.3, 7.7, 90.1).exterior.coords[:3])
    return [
        square(3.3, 4.4, 50.5) - square(10.1, 12.2, 9.9),
        square(70.5, 500.5, 30) | square(1010.2, 80.8, 25.25),
        square(5.1, 5.1, 0.2, 0.7),
        triangle,
        square(20.2, 30.3, 1060.6, 555.5),
    ]


@pytest.fixture
def rough():
    values = np.random.default_rng(0).gamma(2, 40, (600, 1100))
    values[20:30, 20:300] = np.nan
    return values


def test_sums_agree_with_exactextract(tmp_path, report, parcels, rough):
    source = carbon_map(tmp_path / "map.tif", rough, crs=EQUAL_AREA, nodata=np.nan)
    rows = report(source, parcels, EQUAL_AREA)["zones"]
    features = [{"type": "Feature", "properties": {}, "geometry": shapely.geometry.mapping(shape)} for shape in parcels]
    with rasterio.open(source) as raster:
        expected = [found["properties"] for found in exact_extract(raster, features, ["sum", "count"])]
    assert [row["carbon_t"] for row in rows] == pytest.approx([each["sum"] / 100 for each in expected], rel=1e-6)
    assert [row["mapped_ha"] for row in rows] == pytest.approx([each["count"] / 100 for each in expected], rel=1e-6)


@pytest.mark.parametrize(("name", "crs"), [("z.geojson", "EPSG:4326"), ("z.kml", "EPSG:4326"), ("z.shp", "EPSG:3857")])
def test_the_zones_format_and_crs_do_not_matter(tmp_path, report, parcels, rough, name, crs):
    source = carbon_map(tmp_path / "map.tif", rough)
    expected = [row["carbon_t"] for row in report(source, parcels)["zones"]]
    assert [row["carbon_t"] for row in report(source, moved(parcels, crs), crs, name=name)["zones"]] == pytest.approx(
        expected, rel=1e-3
    )


def test_coarser_pixels_keep_the_total(tmp_path, report, parcels):
    heights = np.random.default_rng(0).uniform(0, 30, (600, 1100)).astype(np.float32)
    totals = []
    for size in (10, 50):
        scene = write_scene(tmp_path / "scene.tif", shape=(6000 // size, 11000 // size), transform=placed(size))
        landgauge.map(scene, tmp_path / "map.tif", height=write(tmp_path / "heights.tif", heights), overwrite=True)
        totals.append(report(tmp_path / "map.tif", parcels)["total"]["carbon_t"])
    assert totals[1] == pytest.approx(totals[0], rel=1e-3)


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_maps_in_degrees_or_mercator_use_ground_area(tmp_path, report, crs):
    zone = square(100, 100, 100)
    west, _, east, north = transform_bounds(UTM, crs, *zone.buffer(500).bounds)
    source = carbon_map(
        tmp_path / "map.tif", flat(5, shape=(90, 90)), crs=crs, transform=placed((east - west) / 80, west, north)
    )
    hectares = abs(Geod(ellps="WGS84").geometry_area_perimeter(moved([zone], "EPSG:4326")[0])[0]) / 1e4
    row = report(source, [zone])["zones"][0]
    assert (row["area_ha"], row["carbon_t"]) == pytest.approx((hectares, 5 * hectares), rel=1e-5)


def test_small_partial_overlapping_and_invalid_zones(tmp_path, report):
    values = flat(100, shape=(20, 20), dtype="float32")
    values[0, 10:, :5] = np.nan
    source = carbon_map(tmp_path / "map.tif", values, transform=placed(30))
    bow_tie = shapely.Polygon([square(30, 30, 10).exterior.coords[corner] for corner in (0, 2, 1, 3)])
    zones = [square(0, 0, 1), square(-10, 0, 20, 10), square(10, 40, 10), square(0, 45, 5), square(900, 0, 10), bow_tie]
    result = report(source, zones)
    found = np.array([(row["area_ha"], row["mapped_share"], row["carbon_t"]) for row in result["zones"]], float)
    expected = [(0.01, 1, 1), (2, 0.5, 100), (1, 0.5, 50), (0.25, 0, np.nan), (1, 0, np.nan), (0.5, 1, 50)]
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    assert [row["coverage"] for row in result["zones"]] == ["whole", "partial", "partial", "none", "none", "whole"]
    assert (result["total"]["area_ha"], result["total"]["carbon_t"]) == pytest.approx((4.75, 200), rel=1e-3)
    assert [row["zone"] for row in result["zones"]] == list("123456")


@pytest.fixture
def stand(tmp_path):
    """One hectare: its north half 20 m tall, with two rows of 30 m, and its south half bare."""
    heights = np.repeat(np.float32([30, 30, 20, 20, 20, 0, 0, 0, 0, 0]), 10).reshape(10, 10)
    scene = write_scene(tmp_path / "scene.tif", shape=(10, 10))
    landgauge.map(scene, tmp_path / "map.tif", height=write(tmp_path / "heights.tif", heights))
    return tmp_path / "map.tif"


def test_every_column_of_a_stand(stand, report, tmp_path):
    report(stand, [square(0, 0, 10)], roots="temperate-conifer")
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    agb = 0.067 * (0.2 * 30**2.58 + 0.3 * 20**2.58) * UTM_HECTARE
    expected = {"tree_cover": 0.5, "height_mean_m": 12, "height_top_m": 30, "ndvi_mean": 0.6, "savi_mean": 0.45}
    expected |= {
        "agb_t": agb,
        "carbon_t": 0.47 * agb,
        "co2e_t": 0.47 * agb * 44 / 12,
        "carbon_with_roots_t": 0.47 * 1.29 * agb,
    }
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected, rel=1e-5)
    assert (row["carbon_t_low"], row["carbon_t_high"]) == ("", "")
    assert row["allometry"].startswith("uncalibrated")
    assert pyogrio.read_info(tmp_path / "report.gpkg")["fields"].tolist() == list(row)


@pytest.mark.parametrize("kind", ["raster", "classes", "finer", "vector"])
def test_a_mask_keeps_ground_out(stand, report, tmp_path, kind):
    codes = np.repeat(np.uint8([0, 0, 6, 6, 7, 7, 7, 7, 7, 7]), 10).reshape(10, 10)
    options = {
        "raster": lambda: {"mask": write(tmp_path / "mask.tif", codes, nodata=0)},
        "classes": lambda: {"mask": write(tmp_path / "mask.tif", codes | (codes == 0)), "classes": "6,7"},
        "finer": lambda: {"mask": write(tmp_path / "mask.tif", codes.repeat(4, 0).repeat(4, 1), transform=placed(2.5))},
        "vector": lambda: {"mask": write_shapes(tmp_path / "mask.gpkg", [square(0, 2, 10, 5), square(0, 4, 10, 6)])},
    }
    row = report(stand, [square(0, 0, 10)], **options[kind]())["zones"][0]
    assert (row["excluded_ha"], row["agb_t"]) == pytest.approx(
        (0.2 * UTM_HECTARE, 0.067 * 0.3 * 20**2.58 * UTM_HECTARE), rel=1e-5
    )
    assert (row["coverage"], row["height_top_m"]) == ("whole", 20)


def test_a_table_that_no_report_wrote_is_never_replaced(stand, report, tmp_path):
    (tmp_path / "report.csv").write_text("plot,agb")
    with pytest.raises(LandgaugeError, match="not part of an earlier report"):
        report(stand, [square(0, 0, 10)])
    assert (tmp_path / "report.csv").read_text() == "plot,agb"


def test_a_mask_that_keeps_nothing_is_refused(stand, report, tmp_path):
    with pytest.raises(LandgaugeError, match="keeps no ground"):
        report(stand, [square(0, 0, 8)], mask=write(tmp_path / "mask.tif", flat(6)), classes=66)


def test_a_zipped_folder_of_shapefiles(stand, tmp_path):
    (tmp_path / "sent" / "parcels").mkdir(parents=True)
    write_shapes(tmp_path / "sent" / "parcels" / "p.shp", [square(0, 0, 10)], fields={"Code": [12]})
    archive = shutil.make_archive(tmp_path / "sent", "zip", tmp_path / "sent")
    assert (
        landgauge.report(stand, zones=archive, output=tmp_path / "r.html", id_field="code")["zones"][0]["zone"] == "12"
    )


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([square(0, 0, 5)], {"crs": None}, "has no CRS"),
        ([square(5000, 0, 5)], {}, "No zone of .* lies on"),
        ([], {}, "holds no features"),
        ([square(0, 0, 5)], {"id_field": "owner"}, "no field 'owner'"),
        ([square(0, 0, 5)], {"name": "report.gpkg"}, "one of the inputs"),
    ],
)
def test_unusable_zones_leave_no_report(stand, report, tmp_path, shapes, options, message):
    with pytest.raises(LandgaugeError, match=message):
        report(stand, shapes, **options)
    assert not [*tmp_path.glob("report.html"), *tmp_path.glob("report.csv")]


def test_too_many_zones_are_refused(stand, report):
    with pytest.raises(LandgaugeError, match="200,001 zones; the limit is 200,000"):
        report(stand, [square(0, 0, 5)] * 200_001)


@needs_shared
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("brpgewaspercelen_definitief_2023.gpkg", 100),
        ("Marker_2026.zip", 100),
        ("stands_cerrado.shp", 8),
        ("zion.gpkg", 1),
    ],
)
def test_real_zone_files_open_as_they_are(tmp_path, name, count):
    features = read_polygons(str(SHARED / "zones" / name))
    west, south, east, north = transform_bounds(features.crs, EQUAL_AREA, *shapely.total_bounds(features.shapes))
    corner = placed(max(east - west, north - south) / 99, west, north)
    source = carbon_map(tmp_path / "map.tif", flat(2, shape=(100, 100)), crs=EQUAL_AREA, transform=corner)
    rows = landgauge.report(source, zones=SHARED / "zones" / name, output=tmp_path / "report.html")["zones"]
    to = Transformer.from_crs(features.crs, EQUAL_AREA, always_xy=True)
    hectares = shapely.area(shapely.transform(features.shapes, to.transform, interleaved=False)) / 1e4
    assert len(rows) == count
    assert [row["carbon_t"] for row in rows] == pytest.approx(2 * hectares, rel=1e-3)


def test_the_table_as_a_geodataframe_with_no_files(tmp_path, monkeypatch):
    source = carbon_map(tmp_path / "map.tif", np.full((10, 10), 50))
    shapes = moved([square(0, 0, 10, 4), square(500, 0, 10)], "EPSG:4326")
    zones = write_shapes(tmp_path / "zones.gpkg", shapes, "EPSG:4326", {"name": ["mapped", "elsewhere"]})
    monkeypatch.chdir(tmp_path)
    result = landgauge.report(source, zones=zones)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["map.tif", "zones.gpkg"]
    assert json.loads(json.dumps(result)) == result
    assert (result["output"], result["csv"], result["geopackage"]) == (None, None, None)

    frame = result.to_geodataframe()
    assert list(frame.columns) == [*result["total"], "geometry"]
    assert (frame.crs.to_epsg(), frame.geometry.tolist()) == (4326, shapes)
    assert frame["zone"].tolist() == ["mapped", "elsewhere"]
    np.testing.assert_allclose(frame["carbon_t"], [50 * 0.4 * UTM_HECTARE, np.nan], rtol=1e-5)
    frame.loc[0, "carbon_t"] = 0
    assert copy.deepcopy(result).to_geodataframe()["carbon_t"][0] == result["zones"][0]["carbon_t"]

    written = landgauge.report(source, zones=zones, output="report.html")
    assert written.to_geodataframe().equals(result.to_geodataframe())
