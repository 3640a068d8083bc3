import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
from rasterio.warp import transform

import landgauge
from landgauge import LandgaugeError
from tests.rasters import UTM, placed, read, write_scene, write_shapes

# Metres east and south of the scene's corner: an L that leaves out the south-east quarter of its box.
CORNERS = np.array([(102, 102), (298, 102), (298, 198), (198, 198), (198, 298), (102, 298)])


def save_shape(path, shape, crs, **options):
    return write_shapes(path, [shape], crs, **options)


@pytest.mark.parametrize(("name", "crs"), [("a.gpkg", UTM), ("a.geojson", "EPSG:4326"), ("a.shp", "EPSG:3857")])
def test_a_vector_file_crops_and_masks(tmp_path, name, crs):
    points = np.column_stack(transform(UTM, crs, 500_000 + CORNERS[:, 0], 5_000_000 - CORNERS[:, 1]))
    area = save_shape(tmp_path / name, shapely.Polygon(points), crs)
    landgauge.map(write_scene(tmp_path / "scene.tif", shape=(50, 50)), tmp_path / "map.tif", aoi=area)
    with rasterio.open(tmp_path / "map.tif") as result:
        assert result.transform == placed(10, 500_100, 4_999_900)
        np.testing.assert_allclose(result.read(1), np.kron([[0.6, 0.6], [0.6, np.nan]], np.ones((10, 10))), rtol=1e-6)


def test_only_the_box_is_read(tmp_path):
    scene = write_scene(tmp_path / "scene.tif", shape=(1200, 300), scale=None)
    scene.write_bytes(_without_southern_rows(scene))
    landgauge.map(scene, tmp_path / "map.tif", aoi="500100,4999700,500400,4999900")
    assert read(tmp_path / "map.tif")["ndvi"].shape == (20, 30)


def _without_southern_rows(scene):
    rasterio.shutil.copy(scene, scene.with_name("ordered.tif"), copy_src_overviews=True)  # puts the directory first
    whole = scene.with_name("ordered.tif").read_bytes()
    return whole[: len(whole) // 2]


@pytest.mark.parametrize(
    ("crs", "corner"), [("EPSG:32760", placed(200, 790_000, 8_140_000)), ("EPSG:4326", placed(0.002, 179.7, -16.7))]
)
def test_a_box_across_the_antimeridian(tmp_path, crs, corner):
    scene = write_scene(tmp_path / "scene.tif", shape=(300, 300), crs=crs, transform=corner)
    result = landgauge.map(scene, tmp_path / "map.tif", aoi=(179.9, -17.05, -179.9, -16.95))
    assert 100 <= result["width"] <= 110  # 0.2 degrees is 21.3 km here
    assert result["statistics"]["ndvi"]["valid_percent"] > 90


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_unusable_areas(tmp_path):
    scene, square = write_scene(tmp_path / "scene.tif"), shapely.box(500_000, 4_999_950, 500_050, 5_000_000)
    save_shape(tmp_path / "two.gpkg", square, UTM, layer="a")
    cases = {
        "10,10,11,11": "does not overlap",
        "1,2,3": "west,south,east,north",
        save_shape(tmp_path / "bare.shp", square, None): "no CRS",
        save_shape(tmp_path / "points.gpkg", square.centroid, UTM): "no polygons",
        save_shape(tmp_path / "two.gpkg", square, UTM, layer="b"): "several layers",
        scene: "as a vector file",
    }
    for area, message in cases.items():
        with pytest.raises(LandgaugeError, match=message):
            landgauge.map(scene, tmp_path / "map.tif", aoi=area)
    assert landgauge.map(scene, tmp_path / "map.tif", aoi=f"{tmp_path}/two.gpkg|layername=b")["width"] == 5


def test_a_scene_past_the_limit_of_pixels_is_refused(tmp_path):
    layout = {"count": 4, "dtype": "uint8", "tiled": True, "blockxsize": 4096, "blockysize": 4096, "sparse_ok": True}
    rasterio.open(tmp_path / "a.tif", "w", "GTiff", 316_228, 316_228, crs=UTM, transform=placed(1), **layout).close()
    with pytest.raises(LandgaugeError, match=r"316228 x 316228 pixels; the limit is 1e\+11"):
        landgauge.map(tmp_path / "a.tif", tmp_path / "map.tif", bands="blue,green,red,nir")
