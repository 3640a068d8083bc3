import zipfile

import numpy as np
import pytest
import shapely
from affine import Affine
from pyproj import Geod, Transformer
from rasterio.crs import CRS

import landgauge
from landgauge.errors import LandgaugeError
from landgauge.raster.grid import LONLAT, Grid
from landgauge.vector import features
from landgauge.vector.coverage import pixel_areas_ha, shape_areas_ha
from landgauge.vector.features import read_polygons, reproject
from tests.rasters import UTM, placed, read, square, write, write_scene, write_shapes

NEAR = shapely.box(3, 45.15, 3.001, 45.16)  # over the north-west of `write_scene`'s ground


def test_a_parcel_that_the_maps_crs_cannot_express_spoils_no_other(tmp_path):
    parcels = write_shapes(tmp_path / "world.gpkg", [NEAR, shapely.box(93, 0, 93.001, 0.001)], "EPSG:4326")
    near, far = reproject(read_polygons(str(parcels)).shapes, LONLAT, CRS.from_string(UTM))
    on_the_ground = Geod(ellps="WGS84").geometry_area_perimeter(NEAR)[0]
    assert (near.area, far.is_empty) == (pytest.approx(on_the_ground * 0.9996**2), True)
    landgauge.map(write_scene(tmp_path / "a.tif"), tmp_path / "map.tif", aoi=parcels, variables="ndvi")
    assert np.nanmean(read(tmp_path / "map.tif")["ndvi"]) == pytest.approx(0.6)


def test_a_total_past_the_range_of_32_bits(tmp_path, monkeypatch):
    """Each pixel is one hectare."""
    monkeypatch.setattr("landgauge.carbon.page.render_page", lambda *_: b"")
    cells = np.full((300, 300), 30_000, "int16")
    carbon = write(tmp_path / "map.tif", cells, names=["carbon"], crs="EPSG:6933", transform=placed(100))
    zones = write_shapes(tmp_path / "zones.gpkg", [square(0, 0, 300, size=100)], "EPSG:6933")
    (zone,) = landgauge.report(carbon, zones=zones, output=tmp_path / "report.html")["zones"]
    assert zone["carbon_t"] == pytest.approx(2_700_000_000, rel=1e-6)


def test_the_area_of_a_parcel_across_the_antimeridian():
    box = shapely.box(179.9, -17.1, 180.1, -16.9)
    to_utm = Transformer.from_crs(4326, 32760, always_xy=True).transform
    dense = shapely.segmentize(box, 0.01)
    expected = Geod(ellps="WGS84").geometry_area_perimeter(dense)[0] / 1e4
    for shape, crs in ((box, LONLAT), (shapely.transform(dense, to_utm, interleaved=False), CRS.from_epsg(32760))):
        assert shape_areas_ha(np.array([shape]), crs)[0] == pytest.approx(expected, rel=1e-6)


def test_a_turned_pixel_has_its_whole_area():
    turned = Affine.translation(100, 200) @ Affine.rotation(45) @ Affine.scale(10, -10)
    np.testing.assert_allclose(pixel_areas_ha(Grid(CRS.from_epsg(6933), turned, 2, 2)), 0.01, rtol=1e-5)


@pytest.mark.parametrize("name", ["a.shp", "a.gpkg", "a.geojson"])
def test_awkward_paths_and_zipped_folders(tmp_path, name):
    (tmp_path / "plain").mkdir()
    write_shapes(tmp_path / "plain" / name, [square(0, 0, 2)], fields={"name": ["é"]})
    folder = (tmp_path / "plain").rename(tmp_path / "!Forêt 50%20 & a+b")
    with zipfile.ZipFile(tmp_path / "new!.zip", "w") as archive:
        for file in list(folder.iterdir()):
            archive.write(file, f"parcels/{file.name}")
            file.rename(file.with_stem("a;1"))
    for path in ((folder / name).with_stem("a;1"), tmp_path / "new!.zip"):
        found = read_polygons(str(path), with_fields=True)
        assert (found.shapes[0].area, found.crs.to_string(), found.fields["name"][0]) == (400, UTM, "é")


def test_a_zip_of_several_files_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.gpkg", ""), archive.writestr("b.gpkg", "")
    with pytest.raises(LandgaugeError, match=r"a\.zip holds several vector files"):
        read_polygons(str(tmp_path / "a.zip"))


@pytest.mark.parametrize(
    ("crs", "east", "message"), [(UTM, 1.1e9, "off the Earth"), ("EPSG:4326", 541, "declared in degrees")]
)
def test_coordinates_off_the_earth_are_refused(tmp_path, crs, east, message):
    with pytest.raises(LandgaugeError, match=rf"a\.gpkg.*{message}"):
        read_polygons(str(write_shapes(tmp_path / "a.gpkg", [shapely.box(0, 0, east, 1)], crs)))


def test_long_outlines_get_a_bounded_number_of_points(monkeypatch):
    monkeypatch.setattr(features, "_MAX_ADDED_POINTS", 1000)
    moved = reproject(np.array([shapely.box(-10, 0, 10, 60)] * 5), LONLAT, CRS.from_string(UTM))
    assert 1000 <= shapely.get_num_coordinates(moved).sum() <= 1000 + 5 * 5


@pytest.mark.parametrize(
    ("others", "area_m2"),
    [
        ([square(0, 0, 10).exterior], 10_000),
        ([square(0, 0, 10).exterior.reverse()], 10_000),
        ([square(0, 0, 10).exterior.segmentize(7)], 10_000),
        ([square(0.1, 0.1, 10).exterior], 20_000 - 99**2),  # walked twice
        ([square(2, 2, 5).exterior, square(2, 2, 5).exterior, square(3, 3, 1).exterior], 10_000 - 2500 + 100),
    ],
)
def test_a_ring_that_is_drawn_twice_counts_once(tmp_path, others, area_m2):
    lines = shapely.MultiLineString([ring.coords for ring in (square(0, 0, 10).exterior, *others)])
    (shape,) = read_polygons(str(write_shapes(tmp_path / "walk.gpkg", [lines]))).shapes
    assert shape.area == pytest.approx(area_m2)
