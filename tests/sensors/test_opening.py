import cProfile
import multiprocessing
import pickle
import pstats
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import rasterio.shutil
from numpy.testing import assert_array_equal

from landgauge.errors import LandgaugeError
from landgauge.sensors.opening import open_scene, open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.product import VendorProduct
from tests.sensors import products
from tests.sensors.products import pack, write_raster, write_text


def sensors(*paths):
    return sorted(scene.sensor for scene in open_scenes(paths, Overrides()))


def chip(path):
    return write_raster(path, 1000, 3000, descriptions=("red", "nir"))


@pytest.mark.parametrize("write", products.WRITERS)
def test_every_form_of_delivery_gives_the_same_scene(tmp_path, write):
    home = tmp_path / "forêt [2022] (copy) #1"
    folder = home / "product"
    entry = write(folder)
    archives = [
        pack(folder, home / "flat.ZIP"),
        pack(folder, home / "nested.zip", "été 1/"),
        pack(folder, home / "flat.tar", "./"),
        pack(folder, home / "nested.tar.gz", "top/"),
        pack(folder, home / "posix.tar", tar_format=tarfile.PAX_FORMAT),
        pack(folder, home / "posix.tgz", tar_format=tarfile.PAX_FORMAT),
    ]
    before = set(tmp_path.rglob("*"))
    reference = open_scene(folder)
    for path in (entry, *archives):
        scene = pickle.loads(pickle.dumps(open_scene(path)))
        assert_array_equal(scene.read(), reference.read())
        assert (scene.path, scene.grid, scene.acquired) == (path, reference.grid, reference.acquired)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("change", [str.lower, str.upper])
@pytest.mark.parametrize("write", products.WRITERS)
def test_letter_case_does_not_matter(tmp_path, write, change):
    write(tmp_path)
    expected = open_scene(tmp_path).read()
    for path in sorted(tmp_path.rglob("*"), reverse=True):
        path.rename(path.with_name(change(path.name)))
    assert_array_equal(open_scene(tmp_path).read(), expected)


def test_a_folder_of_downloads(tmp_path):
    downloads = tmp_path / "downloads"
    products.hls(downloads, day="2021185")
    products.hls(downloads, day="2021190")
    for day in ("20220413", "20220418"):
        pack(products.sentinel2(tmp_path / day, day=day).parent.parent, downloads / f"{day}.zip")
    shutil.copytree(tmp_path / "20220413", downloads / "unpacked")
    assert sensors(downloads) == ["HLS S30"] * 2 + ["Sentinel-2 L2A"] * 2
    with pytest.raises(LandgaugeError, match="holds 4 scenes"):
        open_scene(downloads)


def test_sidecars_and_earlier_maps_are_not_scenes(tmp_path):
    image = chip(tmp_path / "a.tif")
    write_raster(tmp_path / "a_mask.tif", 1)
    write_raster(tmp_path / "map.tif", 1, 2, tags={"TIFFTAG_SOFTWARE": "landgauge"})
    chip(tmp_path / "old" / "b.tif")
    for name in ("._a.tif", "SOURCE.md", "notes.json", "a.tif.ovr", "__MACOSX/b.tif"):
        write_text(tmp_path / name, "not an image")
    write_text(tmp_path / "a.tif.aux.xml", "<PAMDataset/>")
    assert open_scene(tmp_path).bands[0].file.uri == image.as_posix()


def test_a_vrt_and_its_sources_count_once(tmp_path):
    rasterio.shutil.copy(chip(tmp_path / "a.tif"), tmp_path / "mosaic.vrt", driver="VRT")
    assert open_scene(tmp_path).bands[0].file.uri.endswith("mosaic.vrt")
    assert sensors(tmp_path / "*") == ["raster"]
    rasterio.shutil.copy(products.naip(tmp_path / "naip"), tmp_path / "naip" / "all.vrt", driver="VRT")
    assert sensors(tmp_path / "naip") == ["NAIP"]


def test_a_scene_named_twice_counts_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, mtl = chip(tmp_path / "chips" / "a.tif"), products.landsat(tmp_path / "landsat")
    assert sensors(image, "chips/../chips/a.tif", "chips", mtl, "landsat/*", "landsat") == ["Landsat OLI L2", "raster"]


def test_wildcards_are_expanded_unless_the_file_exists(tmp_path):
    folder = tmp_path / "plots [a]"
    for name in ("1.tif", "2.tif", "[12].tif"):
        chip(folder / name)
    assert len(sensors(folder / "?.tif")) == 2
    assert len(sensors(folder / "[12].tif")) == 1


def test_a_file_derived_from_a_product_is_a_plain_raster(tmp_path):
    mtl = products.landsat(tmp_path)
    assert sensors(chip(mtl.with_name(mtl.name.replace("MTL.txt", "stack.tif")))) == ["raster"]


def loose_item(folder, number):
    """With absolute links, as pystac saves them."""
    assets = {key: {"href": str(write_raster(folder / f"{number}_{key}.tif", 1))} for key in ("red", "nir")}
    products.write_item(folder / f"{number}.json", assets)


def loose_dimap(folder, number):
    source = products.dimap(folder / ".source").parent if not number else next((folder / ".source").glob("*/*"))
    (folder / "MASKS").mkdir(exist_ok=True)
    for file in source.rglob("*.*"):
        content = file.read_bytes().replace(b"123-2", b"%d-2" % number)
        (folder / str(file.relative_to(source)).replace("123-2", f"{number}-2")).write_bytes(content)


@pytest.mark.parametrize("write", [lambda folder, number: chip(folder / f"{number}.tif"), loose_item, loose_dimap])
def test_the_work_for_each_scene_does_not_grow_with_their_number(tmp_path, write):
    calls = {}
    for first, count in ((0, 2), (2, 20)):
        for number in range(first, count):
            write(tmp_path, number)
        for path in (tmp_path, tmp_path / "*.*"):
            assert len(sensors(path)) == count
            (profile := cProfile.Profile()).runcall(sensors, path)
            each = pstats.Stats(profile).total_calls / count
            assert each < 1.03 * calls.setdefault(path, each)


def test_naming_every_band_file_opens_the_product_once(tmp_path, monkeypatch):
    products.landsat(tmp_path)
    opened, original = [], VendorProduct.open
    monkeypatch.setattr(VendorProduct, "open", lambda product: opened.append(product) or original(product))
    assert (sensors(tmp_path / "*"), len(opened)) == (["Landsat OLI L2"], 1)


def test_an_item_saved_on_windows_finds_its_rasters(tmp_path):
    chip(tmp_path / "data" / "a.tif")
    assert sensors(products.write_item(tmp_path / "item.json", {"image": {"href": ".\\data\\a.tif"}})) == ["STAC item"]


def read_row(scene, row):
    return scene.read(window=(row, 0, 1, 12))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
def test_workers_read_what_their_parent_reads(tmp_path):
    ramp = [[1000 + 12 * row + col for col in range(12)] for row in range(12)]
    products.hls(tmp_path / "hls", red=ramp)
    scene = open_scene(pack(tmp_path / "hls", tmp_path / "hls.zip"))
    jobs = [(scene, row) for row in range(12)] * 3
    expected = [read_row(*job) for job in jobs]
    with multiprocessing.get_context("fork").Pool(2) as processes:
        assert_array_equal(processes.starmap(read_row, jobs), expected)
    with ThreadPoolExecutor(4) as threads:
        assert_array_equal(list(threads.map(lambda job: read_row(*job), jobs)), expected)
