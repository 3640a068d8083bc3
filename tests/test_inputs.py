"""Scenes, heights, masks and labels are found by the same rules."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.transform import from_origin

from landgauge.errors import LandgaugeError
from landgauge.inputs import find_points, find_raster, find_rasters
from landgauge.raster.file import RasterFile
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.tasks.labels import find_labels

FINDERS = {
    "scenes": lambda paths: [str(scene.bands[0].file) for scene in open_scenes(paths, Overrides())],
    "rasters": find_rasters,
    "labels": lambda paths: find_labels(paths, None),
}
CLUTTER = ["a.tif.aux.xml", "a.tfw", "a.tif.vat.dbf", "a.QML", "README.txt", "Thumbs.db", "._a.tif", "preview.png"]


def raster(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    place = {"crs": "EPSG:32631", "transform": from_origin(500_000, 5_000_000, 10, 10)}
    with rasterio.open(path, "w", driver="GTiff", count=1, height=4, width=4, dtype="uint8", **place) as file:
        file.write(np.full((1, 4, 4), 7, "uint8"))
    return path


def touch(folder: Path, *names: str) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def names(files) -> list[str]:
    return sorted(Path(file).name for file in files)


@pytest.mark.parametrize("finder", FINDERS)
@pytest.mark.parametrize("spelling", ["folder", "wildcard", "shell", "twice", "zip"])
def test_every_spelling_of_a_folder_finds_its_rasters_alone(tmp_path, finder, spelling):
    folder = tmp_path / "data"
    raster(folder / "a.tif")
    raster(folder / "C.TIF")
    touch(folder, *CLUTTER, ".ipynb_checkpoints/old.tif", "__MACOSX/a.tif")
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))
    paths = {
        "folder": folder,
        "wildcard": folder / "*",
        "shell": [file for file in folder.iterdir() if not file.name.startswith(".")],
        "twice": [folder, folder / "a.tif"],
        "zip": tmp_path / "data.zip",
    }[spelling]
    assert names(FINDERS[finder](paths)) == ["C.TIF", "a.tif"]


@pytest.mark.parametrize("finder", FINDERS)
def test_a_vrt_stands_for_its_sources(tmp_path, finder):
    rasterio.shutil.copy(raster(tmp_path / "tile.tif"), tmp_path / "mosaic.vrt", driver="VRT")
    assert names(FINDERS[finder](tmp_path)) == names(FINDERS[finder](tmp_path / "*")) == ["mosaic.vrt"]


@pytest.mark.parametrize("finder", FINDERS)
def test_a_zarr_folder_is_one_raster(tmp_path, finder):
    store = tmp_path / "data" / "cube.zarr"
    store.parent.mkdir()
    rasterio.shutil.copy(raster(tmp_path / "tile.tif"), store, driver="Zarr")
    assert names(FINDERS[finder](store.parent)) == names(FINDERS[finder](store)) == ["cube.zarr"]


def test_a_linked_folder_is_entered_once(tmp_path):
    raster(tmp_path / "elsewhere" / "a.tif")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data" / "loop").symlink_to(tmp_path / "data")
    assert names(find_rasters(tmp_path / "data")) == ["a.tif"]


def test_a_zip_of_rasters_is_read_in_place_and_is_not_points(tmp_path):
    with zipfile.ZipFile(tmp_path / "chm.zip", "w") as archive:
        archive.write(raster(tmp_path / "a.tif"), "tiles/a.tif")
    assert find_points(tmp_path / "chm.zip") == []
    assert (RasterFile(find_raster(tmp_path / "chm.zip")).read_whole() == 7).all()
    raster(tmp_path / "b.tif")
    with pytest.raises(LandgaugeError, match="holds 2 rasters"):
        find_raster(tmp_path)


def test_points_are_found_without_their_sidecars(tmp_path):
    touch(tmp_path, "plots.shp", "plots.dbf", "plots.prj", "more.PARQUET", "README.txt", "~$open.xlsx")
    assert names(find_points(tmp_path)) == ["more.PARQUET", "plots.shp"]
    assert names(find_points([tmp_path / "plots.shp", tmp_path / "README.txt"])) == ["README.txt", "plots.shp"]
    with pytest.raises(LandgaugeError, match="different kinds of height"):
        find_points([tmp_path / "plots.shp", raster(tmp_path / "chm.tif")])
    assert find_points(tmp_path) == []
