"""Rival commands, inputs that change, damaged maps, few open files and deep medians."""

import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile

import landgauge
from landgauge import LandgaugeError
from landgauge.claims import guarded
from landgauge.mapping.mapper import Mapper
from landgauge.options.groups import DistributedOptions
from landgauge.outputs import check_output, write_whole
from landgauge.raster.file import RasterFile, reading
from landgauge.raster.geotiff import GeoTiffContainer, MapBand, MapClass, write_map
from landgauge.raster.grid import Grid
from landgauge.raster.preview import is_replaceable, signed_picture
from landgauge.sensors import composite

GRID = Grid(rasterio.CRS.from_epsg(32631), rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000), 300, 300)
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


def scene(path, seed=0):
    values = np.random.default_rng(seed).uniform(0.05, 0.5, (4, 32, 32)).astype(np.float32)
    with rasterio.open(path, "w", "GTiff", 32, 32, 4, GRID.crs, GRID.transform, "float32") as file:
        file.write(values)
        file.descriptions = ("blue", "green", "red", "nir")
    return values


def write(path, meanwhile=lambda: None, *, overwrite=False, nodes=1):
    @guarded
    def command(_options):
        check_output(path, overwrite=overwrite)
        meanwhile()
        write_whole(path, b"ours")

    command(DistributedOptions(nodes=nodes))


def test_a_second_command_is_refused_and_no_lock_is_left(tmp_path):
    def rival():
        with ThreadPoolExecutor() as pool, pytest.raises(LandgaugeError, match="Another command is writing"):
            pool.submit(write, tmp_path / "a", overwrite=True).result()

    write(tmp_path / "a", rival)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.parametrize(
    ("variables", "nodes"), [({"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}, 1), ({"NODE_RANK": "1"}, 2)]
)
def test_other_ranks_are_no_rivals(tmp_path, monkeypatch, variables, nodes):
    def follower():
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with ThreadPoolExecutor() as pool:
            pool.submit(write, tmp_path / "a", nodes=nodes).result()

    write(tmp_path / "a", follower, overwrite=True)


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(LandgaugeError, match="appeared"):
        write(tmp_path / "a", lambda: (tmp_path / "a").write_text("theirs"))
    assert (tmp_path / "a").read_text() == "theirs"


@posix
def test_a_killed_command_blocks_nothing(tmp_path):
    program = "import os, pathlib, landgauge.claims as c, landgauge.outputs as o\n"
    program += "c.guarded(lambda: (o.check_output(pathlib.Path('a'), overwrite=False), os.kill(os.getpid(), 9)))()"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path)
    assert list(tmp_path.iterdir())
    write(tmp_path / "a")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.parametrize("name", ["a.tif", "outer.vrt", "a.zip"])
def test_an_input_rewritten_during_a_map_gives_no_map(tmp_path, monkeypatch, name):
    scene(tmp_path / "a.tif")
    rasterio.shutil.copy(tmp_path / "a.tif", tmp_path / "inner.vrt", driver="VRT")
    (tmp_path / "outer.vrt").write_text((tmp_path / "inner.vrt").read_text().replace("a.tif", "inner.vrt"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "a.tif", "a.tif")
    changed = tmp_path / ("a.zip" if name == "a.zip" else "a.tif")
    compute = Mapper.compute

    def rewriting(self, window):
        layers = compute(self, window)
        changed.write_bytes(changed.read_bytes() + b"\0")
        return layers

    monkeypatch.setattr(Mapper, "compute", rewriting)
    with pytest.raises(LandgaugeError, match=f"{changed.name} was changed"):
        landgauge.map(tmp_path / name, tmp_path / "out/map.tif")
    assert not list((tmp_path / "out").iterdir())


def saved_map(path, *, cog=False, classes=()):
    values = np.random.default_rng(0).integers(0, 2, GRID.shape).astype(np.float32)
    container = GeoTiffContainer(GRID, [MapBand("height")], {"landgauge_version": "0.1.0"}, classes)
    with write_map(path, container, cog=cog) as writer:
        writer.write(GRID.window, [values])
    return values


def read_every_level(path):
    with reading(), RasterFile(path).dataset() as source:
        source.read(1, out_shape=(150, 150))
        return source.read(1)


@pytest.mark.parametrize("cog", [False, True])
@pytest.mark.parametrize("classes", [(), (MapClass(0, "a", (0, 0, 0)), MapClass(1, "b", (9, 9, 9)))])
def test_damage_to_any_tile_the_index_or_the_tags_is_refused(tmp_path, cog, classes):
    path = tmp_path / "map.tif"
    saved_map(path, cog=cog, classes=classes)
    sound = path.read_bytes()
    with tifffile.TiffFile(path) as tiff:
        tiles = [tile for page in tiff.pages for tile in zip(page.dataoffsets, page.databytecounts, strict=True)]
        places = [offset + count // 2 for offset, count in tiles]
        places += [tiff.pages.first.tags["TileByteCounts"].valueoffset, tiff.pages.first.tags[33550].valueoffset + 4]
    for place in places:
        path.write_bytes(sound[:place] + bytes(4) + sound[place + 4 :])
        for read in (read_every_level, landgauge.info):
            with pytest.raises(LandgaugeError, match="damaged"):
                read(path)


def test_a_map_that_gdal_has_copied_or_edited_is_sound(tmp_path):
    values = saved_map(tmp_path / "map.tif")
    rasterio.shutil.copy(tmp_path / "map.tif", tmp_path / "copy.tif", driver="COG", compress="zstd", sparse_ok=True)
    np.testing.assert_array_equal(read_every_level(tmp_path / "copy.tif"), values)
    for tags in ({}, {"owner": "me"}):
        values = values + 1
        with rasterio.open(tmp_path / "map.tif", "r+") as file:
            file.write(values, 1)
            file.update_tags(**tags)
            if tags:
                file.build_overviews([2, 4])
        np.testing.assert_array_equal(read_every_level(tmp_path / "map.tif"), values)
        assert landgauge.info(tmp_path / "map.tif")["kind"] == "map"


@posix
def test_more_files_than_may_be_open_give_the_median(tmp_path):
    days = np.arange("2020-01-01", "2020-03-21", dtype="datetime64[D]")
    stack = [scene(tmp_path / f"{day}.tif", seed) for seed, day in enumerate(days)]
    program = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))\n"
    program += "import landgauge; landgauge.map('2020*.tif', 'out/map.tif', variables='ndvi')"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    red, nir = np.median(stack, axis=0)[2:]
    with rasterio.open(tmp_path / "out/map.tif") as file:
        np.testing.assert_allclose(file.read(1), (nir - red) / (nir + red), atol=1e-6)


def test_a_stack_that_waits_on_disk_has_the_same_median(monkeypatch):
    monkeypatch.setattr(composite, "_MAX_STACKED_VALUES", 10)
    monkeypatch.setattr(composite, "_SORTED_VALUES", 100)
    stack = np.random.default_rng(0).random((12, 2, 7, 9), np.float32)
    stack[stack < 0.2] = np.nan
    found = composite.streamed_median(iter(stack), 12, stack.shape[1:])
    np.testing.assert_allclose(found, np.nanmedian(stack, axis=0), rtol=1e-6)


def test_only_an_untouched_picture_of_ours_is_replaceable(tmp_path):
    from matplotlib import image

    path = tmp_path / "overview.png"
    assert is_replaceable(path)
    with signed_picture(path) as scratch:
        image.imsave(scratch, np.eye(4), format="png")
    assert is_replaceable(path)
    image.imsave(path, image.imread(path))
    assert not is_replaceable(path)
