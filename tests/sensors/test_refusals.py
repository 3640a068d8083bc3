import re
import tarfile

import pytest
import shapely
from numpy.testing import assert_allclose
from rasterio.control import GroundControlPoint

import landgauge
from landgauge.errors import LandgaugeError
from landgauge.sensors import filesystem, product
from landgauge.sensors.opening import open_scene
from tests.rasters import BGRN, write_shapes
from tests.sensors import products
from tests.sensors.products import pack, write_raster, write_text

WITH_METADATA = [
    products.sentinel2,
    products.sentinel2_item,
    products.landsat,
    products.dimap,
    products.hyperion,
    products.enmap,
    products.envi,
]


def refused(*words):
    return pytest.raises(LandgaugeError, match=".*".join(map(re.escape, words)))


def remove(folder, pattern):
    file = next(folder.rglob(pattern))
    file.unlink()
    return file.name


@pytest.mark.parametrize(
    ("write", "pattern"),
    [
        (products.sentinel2, "*B03_10m.jp2"),
        (products.sentinel2_item, "B08.tif"),
        (products.landsat, "*SR_B4.TIF"),
        (products.hls, "*B04.tif"),
        (products.hyperion, "*B031*"),
    ],
)
def test_a_missing_band_file_is_named_when_the_band_is_asked_for(tmp_path, write, pattern):
    write(tmp_path)
    name = remove(tmp_path, pattern)
    scene = open_scene(tmp_path)
    with refused("lacks the file", name):
        scene.read("green,red,nir")


@pytest.mark.parametrize(
    ("write", "pattern", "name"),
    [
        (products.sentinel2, "*SCL*", "SCL_20m.jp2"),
        (lambda folder: products.sentinel2(folder, level="L1C"), "MSK_CLASSI*", "MSK_CLASSI_B00.jp2"),
        (products.landsat, "*QA_PIXEL*", "QA_PIXEL.TIF"),
        (lambda folder: products.landsat(folder, level="L1TP"), "*MTL*", "MTL.txt"),
        (products.hls, "*Fmask*", "Fmask.tif"),
        (products.planetscope, "*udm2*", "udm2.tif"),
        (products.planetscope, "*SR*", "AnalyticMS_SR.tif"),
        (lambda folder: products.planetscope(folder, surface=False), "*.xml", "metadata.xml"),
        (products.dimap, "*R1C2*", "R1C2.TIF"),
        (products.dimap, "DIM_*", "DIM_PHR1A"),
        (products.hyperion, "*MTL*", "MTL_L1T.TXT"),
        (products.enmap, "*CLOUD_*", "QUALITY_CLOUD.TIF"),
        (products.envi, "*.img", "cube.img"),
    ],
)
def test_a_missing_mask_image_or_calibration_is_refused_at_once(tmp_path, write, pattern, name):
    write(tmp_path)
    remove(tmp_path, pattern)
    with refused("lacks the file", name):
        open_scene(tmp_path)


def test_red_and_near_infrared_alone_still_open(tmp_path):
    products.landsat(tmp_path)
    for file in tmp_path.iterdir():
        if not file.name.endswith(("B4.TIF", "B5.TIF")):
            file.unlink()
    scene = open_scene(tmp_path)
    assert_allclose(scene.read("red,nir")[:, 0, 0], [0.35, 0.4875], rtol=1e-6)
    assert scene.notes[0].startswith("Clouds are not masked")


@pytest.mark.parametrize("write", WITH_METADATA)
def test_metadata_that_is_not_what_it_claims(tmp_path, write):
    file = write(tmp_path)
    whole = file.read_bytes()
    entity = b'<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>'
    for content in (b"", b"<html><body>Sign in</body></html>", bytes(range(256)), entity, whole[:30]):
        file.write_bytes(content)
        for path in (file, tmp_path):
            with refused("cube." if write is products.envi else file.name):
                open_scene(path)


@pytest.mark.parametrize(
    ("write", "old", "new", "cause"),
    [
        (products.sentinel2, ">10000<", ">0<", "QUANTIFICATION_VALUE is 0"),
        (products.sentinel2, ">-1000<", ">many<", "many"),
        (products.sentinel2, "2022-04-13", "yesterday", "YESTERDAY"),
        (products.sentinel2_item, '"href"', '"link"', "href"),
        (products.landsat, "197029", "197030", "another scene"),
        (products.hyperion, '"30"', '"-5"', "daylight"),
        (products.hyperion, "HYPERION", "ALI", "its sensor is ALI"),
        (products.envi, "0.80, ", "", "4 values for 5 bands"),
        (products.envi, "= bil", "= lines", "its interleave is lines"),
    ],
)
def test_metadata_with_an_impossible_value(tmp_path, write, old, new, cause):
    file = write(tmp_path)
    write_text(file, file.read_text().replace(old, new))
    with refused(file.name, cause):
        open_scene(file)


@pytest.mark.parametrize("write", WITH_METADATA)
def test_oversized_metadata(tmp_path, monkeypatch, write):
    file = write(tmp_path)
    monkeypatch.setattr(product, "MAX_BYTES", 100)
    with refused(file.name, "larger than the limit"):
        open_scene(tmp_path)


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tgz"])
@pytest.mark.parametrize("limits", [{"MAX_BYTES": 999}, {"MAX_MEMBERS": 3}, {"MAX_EXPANSION": 0}])
def test_an_archive_past_a_limit(tmp_path, monkeypatch, name, limits):
    archive = pack(products.hls(tmp_path / "hls").parent, tmp_path / name)
    for limit, value in {"_ANY_EXPANSION_BYTES": 0, **limits}.items():
        monkeypatch.setattr(filesystem, limit, value)
    with refused(name, "expands past the limit"):
        open_scene(archive)


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
@pytest.mark.parametrize("share", [0, 0.3, 0.6])
def test_a_truncated_archive(tmp_path, name, share):
    archive = pack(products.landsat(tmp_path / "landsat").parent, tmp_path / name)
    archive.write_bytes(archive.read_bytes()[: int(share * archive.stat().st_size)])
    with refused(name, "truncated"):
        open_scene(archive)


def test_a_tar_cut_between_two_members(tmp_path):
    archive = pack(products.landsat(tmp_path / "landsat").parent, tmp_path / "a.tar")
    with tarfile.open(archive) as source:
        cut = source.getmembers()[-1].offset
    archive.write_bytes(archive.read_bytes()[:cut])
    with refused("a.tar", "truncated"):
        open_scene(archive)


def test_a_truncated_envi_image(tmp_path):
    header, data = products.envi(tmp_path), tmp_path / "cube.img"
    data.write_bytes(data.read_bytes()[:-2])
    with refused("cube.img is truncated"):
        open_scene(header)


def test_an_item_whose_assets_were_never_downloaded(tmp_path):
    products.write_item(tmp_path / "item.json", {"red": {"href": "https://example.invalid/B04.tif"}})
    for path in (tmp_path, tmp_path / "item.json"):
        with refused("item.json", "B04.tif", "Download"):
            open_scene(path)


def test_two_items_cannot_share_the_same_files(tmp_path):
    item = products.sentinel2_item(tmp_path)
    write_text(tmp_path / "other.json", item.read_text().replace('"item"', '"other"'))
    with refused("could belong to item.json or to other.json"):
        open_scene(tmp_path)


def test_single_bands_with_no_metadata(tmp_path):
    products.sentinel2_item(tmp_path).unlink()
    with refused("--offset 0", "--offset -0.1"):
        open_scene(tmp_path)
    for file in tmp_path.glob("*.tif"):
        file.rename(file.with_suffix(".jp2"))  # as inside a SAFE product, whose metadata calibrates them
    with refused(".jp2", "gdalbuildvrt"):
        open_scene(tmp_path)


def test_products_that_cannot_be_mapped(tmp_path):
    with refused("sensor geometry"):
        open_scene(products.dimap(tmp_path / "raw", geometry="SEN"))
    with refused("Collection 2"):
        open_scene(products.landsat(tmp_path / "mss", satellite="LM05", level="L1TP"))
    with refused("has 5 bands"):
        open_scene(write_raster(products.planetscope(tmp_path / "planet"), 1, 2, 3, 4, 5))


def test_paths_that_hold_no_scene(tmp_path):
    with refused("holds no known product"):
        open_scene(tmp_path)
    with refused("*.tif does not exist"):
        open_scene(tmp_path / "*.tif")
    with refused("not a local path"):
        open_scene("https://example.invalid/a.tif")
    with refused("a.tif", "not a raster"):
        open_scene(write_text(tmp_path / "a.tif", "text"))
    pack(products.hls(tmp_path / "hls").parent, tmp_path / "hls" / "inner.zip")
    for file in (tmp_path / "hls").glob("*.tif"):
        file.unlink()
    with refused("inner.zip", "Unpack the outer one"):
        open_scene(pack(tmp_path / "hls", tmp_path / "outer.tar"))


def test_an_envi_header_in_a_windows_code_page(tmp_path, capfd):
    header = products.envi(tmp_path, description="{Forêt,\n été}")
    text = header.read_text("utf-8")
    header.write_text(text, "cp1252")
    assert landgauge.info(header)["sensor"] == "ENVI"
    header.write_text(text.replace("WGS-84", "Réseau géodésique"), "cp1252")
    with refused("cube.hdr is not UTF-8", "save it as UTF-8"):
        landgauge.info(header)
    assert not capfd.readouterr().err


def test_an_envi_scale_factor_that_cannot_give_reflectance(tmp_path):
    with refused("cube.hdr", "typical values", "--scale"):
        landgauge.map(products.envi(tmp_path, reflectance_scale_factor=1), tmp_path / "map.tif")


def test_a_scene_with_only_control_points_is_not_mapped(tmp_path):
    points = [GroundControlPoint(row, col, 600_000 + 10 * col, 5e6 - 10 * row) for row, col in ((0, 0), (0, 9), (9, 0))]
    scene = write_raster(tmp_path / "a.tif", 1, 2, 3, 4, descriptions=BGRN, transform=None, gcps=points)
    with refused("a.tif is not on a map grid", "control points"):
        landgauge.map(scene, tmp_path / "map.tif")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("plots.csv", ["is a table", "--height", "--plots"]),
        ("plots.gpkg", ["is a vector file", "--zones", "--plots"]),
        ("plots.shp", ["is a vector file", "--aoi"]),
        ("GEDI02_A_2019.h5", ["GEDI L2A", "train --height"]),
        ("GEDI04_A_2019.h5", ["GEDI L4A", "calibrate --plots"]),
    ],
)
def test_what_is_not_imagery_is_sent_to_its_option(tmp_path, name, words):
    file = write_text(tmp_path / "in" / name, "x,y,height\n0,0,1\n1,0,2\n0,1,3\n1,1,4\n")  # to GDAL, a raster
    if name.startswith("plots") and file.suffix != ".csv":
        file.unlink()
        write_shapes(file, [shapely.Point(0, 0)])
    write_text(tmp_path / "in" / "README.txt", "About the data")
    for path in (file, file.parent, pack(file.parent, tmp_path / "order.zip")):
        with refused(file.stem, *words):
            landgauge.info(path)


def test_a_geopackage_may_be_a_scene(tmp_path):
    assert open_scene(write_raster(tmp_path / "a.gpkg", 7, dtype="float32", driver="GPKG")).read()[0, 0, 0] == 7


def test_folders_are_searched_six_deep(tmp_path):
    write_raster(tmp_path.joinpath(*"1234567", "a.tif"), 1, 2)
    assert len(open_scene(tmp_path / "1").bands) == 2
    with refused("holds no known product"):
        open_scene(tmp_path)


def test_a_tar_that_claims_an_endless_name(tmp_path):
    member = tarfile.TarInfo("a.tif")
    member.type, member.size = tarfile.GNUTYPE_LONGNAME, 1 << 60
    (tmp_path / "a.tar").write_bytes(member.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    with refused("a.tar", "damaged"):
        open_scene(tmp_path / "a.tar")
