"""An object gives what the same data gives as a file, and is named wherever the file would be."""

import subprocess
import sys
import tempfile

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rioxarray
import shapely
import xarray as xr

import landgauge
from landgauge import LandgaugeError
from landgauge.host import STAGING_PREFIX
from tests.conftest import TINY
from tests.rasters import BGRN, UTM, flat, placed, read, write, write_scene
from tests.tasks.sites import COL, ROW, SIDE, box, everything, places, swath, write_archive

SIZE = 96
GRID = placed(30, COL * SIDE, ROW * SIDE)
PARCELS = [box(0.3, 0.4, 4, 5), box(6, 2.5, 3.2, 7)]
LONG_IDS = [2**60 + 1, 2**60 + 2]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    random = np.random.default_rng(0)
    numbers = flat(500, 800, 1000, 4000, shape=(SIZE, SIZE)) + random.integers(0, 400, (4, SIZE, SIZE), "uint16")
    numbers[:, :3] = 0
    write_scene(folder / "scene.tif", numbers, transform=GRID, tags={"date": "2015-06-01"})
    tenths_of_feet = random.integers(100, 150, (SIZE, SIZE), "uint16") + 8 * np.arange(SIZE, dtype="uint16")
    tenths_of_feet[:, :5] = 77
    write(folder / "heights.tif", tenths_of_feet, transform=GRID, scale=0.1, unit="ft", nodata=77)
    write(folder / "cover.tif", random.integers(0, 3, (SIZE, SIZE), "uint8"), transform=GRID)
    landgauge.map(folder / "scene.tif", folder / "map.tif", height=folder / "heights.tif")
    landgauge.map(folder / "scene.tif", folder / "earlier.tif", height=folder / "heights.tif", date="2010-06-01")
    parcels().to_file(folder / "parcels.gpkg")
    plots().to_csv(folder / "plots.csv", index=False)
    write_archive(folder / "archive", swath(width=SIZE // 8, height=SIZE // 8))
    return folder


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, tmp_path_factory, monkeypatch):
    """No temporary file outlives a call, and no output names one."""
    temporary = tmp_path_factory.mktemp("José and his files")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    yield
    assert not list(temporary.glob(f"{STAGING_PREFIX}*"))
    for path in tmp_path.rglob("*.*"):
        is_ledger = ".ingest" in path.parts
        assert path.is_dir() or is_ledger or STAGING_PREFIX.encode() not in path.read_bytes(), path


def parcels():
    return gpd.GeoDataFrame({"name": ["west", "east"], "code": [1, 2]}, geometry=PARCELS, crs=UTM)


def plots():
    random = np.random.default_rng(1)
    cols, rows = random.uniform(8, SIZE - 8, (2, 400))
    xs, ys = GRID @ (cols, rows)
    return pd.DataFrame({"x": xs, "y": ys, "agb": 2 * cols + random.uniform(0, 20, 400), "height": cols / 4})


def points():
    table = plots()
    return gpd.GeoDataFrame(table[["agb", "height"]], geometry=gpd.points_from_xy(table.x, table.y), crs=UTM)


def opened(path, **options):
    with rioxarray.open_rasterio(path, **options) as data:
        return data if "chunks" in options else data.load()


def without_rioxarray(path):
    data = opened(path, mask_and_scale=True)
    coords = {"band": list(BGRN), "y": data.y.to_numpy(), "x": data.x.to_numpy(), "time": np.datetime64("2015-06-01")}
    return xr.DataArray(data.to_numpy(), coords, data.dims, attrs={"crs": UTM, "units": "reflectance"})


def assert_same_map(path, expected):
    found, wanted = read(path), read(expected)
    assert list(found) == list(wanted)
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-5, atol=1e-6)


SCENES = {
    "stored": opened,
    "decoded": lambda path: opened(path, mask_and_scale=True),
    "lazy": lambda path: opened(path, chunks=40),
    "reordered": lambda path: opened(path).sel(band=[4, 1, 3, 2]).transpose("x", "y", "band"),
    "south up": lambda path: opened(path).sortby("y"),
    "plain": without_rioxarray,
    "dataset": lambda path: without_rioxarray(path).to_dataset("band"),
    "numbered dataset": lambda path: opened(path).to_dataset("band"),
    "ours": lambda path: landgauge.open_scene(path).to_xarray(),
    "list": lambda path: [opened(path)],
}


@pytest.mark.parametrize("form", SCENES)
def test_arrays_as_scenes(files, tmp_path, form):
    scene = SCENES[form](files / "scene.tif")
    result = landgauge.map(scene, tmp_path / "map.tif", height=files / "heights.tif")
    assert_same_map(tmp_path / "map.tif", files / "map.tif")
    assert STAGING_PREFIX not in str(result)
    assert "2015-06-01" in str(landgauge.info(tmp_path / "map.tif"))


@pytest.mark.parametrize("options", [{}, {"masked": True}, {"mask_and_scale": True}, {"chunks": 40}])
def test_arrays_as_heights(files, tmp_path, options):
    landgauge.map(files / "scene.tif", tmp_path / "map.tif", height=opened(files / "heights.tif", **options).squeeze())
    assert_same_map(tmp_path / "map.tif", files / "map.tif")
    assert b"the DataArray given as height" in (tmp_path / "map.tif").read_bytes()


def test_a_slice_is_placed_by_its_coordinates(files, tmp_path):
    landgauge.map(opened(files / "scene.tif")[:, 10:50:2, 20:], tmp_path / "map.tif")
    assert landgauge.open_scene(tmp_path / "map.tif").grid.transform @ (0.5, 0.5) == GRID @ (20.5, 10.5)
    np.testing.assert_array_equal(read(tmp_path / "map.tif")["ndvi"], read(files / "map.tif")["ndvi"][10:50:2, 20:])


@pytest.mark.parametrize("form", ["stored", "ours"])
def test_a_slice_of_a_rotated_grid_stays_in_place(tmp_path, form):
    rotated = GRID @ GRID.rotation(20)
    scene = SCENES[form](write_scene(tmp_path / "scene.tif", transform=rotated))
    landgauge.map(scene[:, 2::2, 3:], tmp_path / "map.tif")
    transform = landgauge.open_scene(tmp_path / "map.tif").grid.transform
    assert transform @ (1.5, 1.5) == pytest.approx(rotated @ (4.5, 4.5), abs=1e-6)


def test_a_lazy_array_is_computed_in_blocks(tmp_path):
    import dask.array

    shapes = []

    def compute(block):
        shapes.append(block.shape)
        return block

    values = dask.array.full((2, 512, 768), 0.2, chunks=(2, 256, 256)).map_blocks(compute, meta=np.empty((0, 0, 0)))
    attributes = {"crs": UTM, "transform": GRID}
    scene = xr.DataArray(values, {"band": ["red", "nir"]}, ("band", "y", "x"), attrs=attributes)
    landgauge.map(scene, tmp_path / "map.tif", variables="ndvi")
    assert shapes == [(2, 256, 256)] * 6


def test_several_times_are_several_scenes(files, tmp_path):
    first = without_rioxarray(files / "scene.tif")
    dates = [first.where(first.x < first.x[50]), first.assign_coords(time=np.datetime64("2015-07-01"))]
    stack = xr.concat(dates, "time")
    landgauge.map(stack, tmp_path / "map.tif", variables="ndvi")
    assert read(tmp_path / "map.tif")["clear_count"][10, [0, -1]].tolist() == [2, 1]

    landgauge.ingest(stack.fillna(0.1), tmp_path / "archive", size=48)
    for day in ("2016-01-01", "2016-01-02"):  # later calls must not be taken for corrections of earlier ones
        later = stack.isel(time=1).assign_coords(time=np.datetime64(day))
        landgauge.ingest(later, tmp_path / "archive")
    assert len(set(landgauge.Archive(tmp_path / "archive").catalog["date"].to_pylist())) == 4


def test_arrays_as_forest_types(files, tmp_path):
    for name, types in (("a.tif", files / "cover.tif"), ("b.tif", opened(files / "cover.tif"))):
        landgauge.map(files / "scene.tif", tmp_path / name, height=files / "heights.tif", forest_type=types)
    assert_same_map(tmp_path / "b.tif", tmp_path / "a.tif")


SHAPES = {
    "frame": parcels,
    "series": lambda: parcels().geometry,
    "array": lambda: parcels().geometry.array,
    "list": lambda: PARCELS,
    "numpy": lambda: np.array(PARCELS),
    "one": lambda: shapely.union_all(PARCELS),
    "degrees": lambda: list(parcels().segmentize(10).to_crs(4326).geometry),
}


@pytest.mark.parametrize("form", SHAPES)
def test_shapes_as_zones_masks_and_areas(files, tmp_path, form):
    def total(**options):
        result = landgauge.report(files / "map.tif", **options)
        return result["total"]["carbon_t"], " ".join(result["notes"])

    expected, _ = total(zones=files / "parcels.gpkg")
    carbon, notes = total(zones=SHAPES[form]())
    assert carbon == pytest.approx(expected, rel=1e-5)
    assert ("as longitude and latitude" in notes) == (form == "degrees")
    assert ("in the raster's CRS, EPSG:32631" in notes) == (form in ("list", "numpy", "one"))
    assert total(zones=box(0, 0, 12, 12), mask=SHAPES[form]())[0] == pytest.approx(expected, rel=1e-5)

    if form != "degrees":  # whose edges along pixels' edges may touch one more
        landgauge.map(files / "scene.tif", tmp_path / "file.tif", aoi=files / "parcels.gpkg")
        landgauge.map(files / "scene.tif", tmp_path / "object.tif", aoi=SHAPES[form]())
        assert_same_map(tmp_path / "object.tif", tmp_path / "file.tif")


def test_an_index_names_the_zones_and_the_page_names_the_object(files, tmp_path):
    zones = parcels().assign(mixed=[1, "a"], band=pd.cut([1, 2], 2), centre=parcels().centroid)
    zones.index = pd.Index(LONG_IDS, name="parcel")
    landgauge.report(files / "map.tif", zones=zones, id_field="parcel", output=tmp_path / "report.html")
    assert all(str(number) in (tmp_path / "report.csv").read_text() for number in LONG_IDS)
    page = (tmp_path / "report.html").read_text()
    assert "the GeoDataFrame given as zones" in page
    assert ".parquet" not in page


def test_masks_and_stable_forest(files):
    def total(**options):
        return landgauge.report(files / "map.tif", zones=files / "parcels.gpkg", **options)["total"]

    cover = opened(files / "cover.tif")
    assert total(mask=cover, classes=2) == total(mask=cover == 2) == total(mask=files / "cover.tif", classes=2)
    for stable, file in ((cover, "cover.tif"), (parcels(), "parcels.gpkg")):
        assert total(since=files / "earlier.tif", stable=stable) == total(
            since=files / "earlier.tif", stable=files / file
        )


def test_tables_as_plots(files, tmp_path):
    def fit(table):
        result = landgauge.calibrate(files / "map.tif", plots=table, output=tmp_path / "fit.json", overwrite=True)
        return result["a"], result["b"]

    expected = pytest.approx(fit(files / "plots.csv"))
    assert fit(plots().set_index(["x", "y"])) == expected
    assert fit(points()) == expected


def test_training_and_scoring(files, tmp_path):
    scene, heights, cover = (files / f"{name}.tif" for name in ("scene", "heights", "cover"))
    model = tmp_path / "model.safetensors"
    landgauge.train(image=opened(scene), height=opened(heights), output=model, steps=1, **TINY)

    def score(**options):
        return landgauge.evaluate(model, include_training=True, **options)["baseline"]

    assert score(image=opened(scene), height=opened(heights), mask=opened(cover)) == score(
        image=scene, height=heights, mask=cover
    )
    expected = score(image=scene, height=files / "plots.csv")
    assert score(image=scene, height=plots()) == score(image=scene, height=points()) == expected

    adapted = tmp_path / "adapted.safetensors"
    model = landgauge.train(from_=model, image=scene, target=opened(cover).rename("cover"), output=adapted, steps=1)[
        "output"
    ]
    assert score(image=scene, target={"cover": opened(cover)}) == score(image=scene, target={"cover": cover})

    landgauge.pairs(image=opened(scene), height=opened(heights), output=tmp_path / "pairs", size=SIZE)
    target = read(next(tmp_path.glob("pairs/targets/*")))["height"]
    np.testing.assert_allclose(target[3:], read(files / "map.tif")["height"][3:], rtol=1e-6)


def test_labels_and_test_areas(files, tmp_path):
    def made(name, labels, **options):
        landgauge.task(files / "archive", labels, tmp_path / name, buffer=0, **options)
        task = landgauge.Task(tmp_path / name)
        return places(task), [task.label(sample).tolist() for sample in everything(task)]

    expected = made("a", files / "cover.tif", test_area=PARCELS[0].bounds)
    by_year = opened(files / "cover.tif").expand_dims(year=[2015])
    assert made("b", by_year, test_area=PARCELS[0]) == expected
    assert made("c", opened(files / "cover.tif"), test_area=parcels()[:1]) == expected
    assert made("d", parcels(), field="code") == made("e", files / "parcels.gpkg", field="code")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.to_numpy(), "the ndarray given as height does not say where it lies. Give a path"),
        (lambda data: data.drop_vars("spatial_ref"), "the DataArray given as height has no CRS"),
        (lambda data: data.rename(x="col", y="row").drop_vars(["col", "row"]), "no x and y .* it has band, row, col"),
        (lambda data: data.expand_dims(time=pd.date_range("2015", periods=2)), "holds 2 dates, and one is taken"),
        (lambda data: data.isel(x=[0, 1, 5]), "not evenly spaced"),
        (lambda data: (data * 0.1).assign_attrs(scale_factor=0.1), "may have been applied already"),
        (lambda data: data.assign_attrs(scale_factor=10.0), "^the DataArray given as height cannot be canopy heights"),
    ],
)
def test_unusable_arrays(files, tmp_path, change, message):
    with pytest.raises(LandgaugeError, match=message):
        landgauge.map(files / "scene.tif", tmp_path / "map.tif", height=change(opened(files / "heights.tif")))


@pytest.mark.parametrize(
    ("zones", "message"),
    [
        (gpd.GeoSeries(PARCELS), "the GeoSeries given as zones has no CRS.*set_crs"),
        (plots(), "the DataFrame given as zones has no shapes"),
        (parcels()[:0], "^the GeoDataFrame given as zones holds no features"),
        (points(), "^the GeoDataFrame given as zones holds no polygons"),
        (xr.DataArray([1]), "is the wrong kind of object. Give a path, or a GeoDataFrame"),
    ],
)
def test_unusable_zones(files, zones, message):
    with pytest.raises(LandgaugeError, match=message):
        landgauge.report(files / "map.tif", zones=zones)


def test_a_bare_shape_is_refused_between_two_projections(files, tmp_path):
    other = write_scene(tmp_path / "other.tif", crs="EPSG:32632")
    with pytest.raises(LandgaugeError, match="the Polygon given as aoi has no CRS, is not in degrees"):
        landgauge.map([files / "scene.tif", other], tmp_path / "map.tif", aoi=PARCELS[0])


def test_paths_load_none_of_the_libraries_of_objects():
    program = (
        "import sys; from landgauge import objects; objects.call(dict, {'zones': 'a.gpkg', 'scenes': ['a.tif']});"
        "assert not {'pandas', 'geopandas', 'xarray', 'shapely', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_heights_converted_from_feet_are_not_converted_again(files, tmp_path):
    path = write(tmp_path / "feet.tif", flat(50, shape=(SIZE, SIZE), dtype="float32"), transform=GRID, unit="ft")
    metres = rioxarray.open_rasterio(path) * 0.3048
    with pytest.raises(LandgaugeError, match="may have been converted"):
        landgauge.map(files / "scene.tif", tmp_path / "map.tif", height=metres)
    result = landgauge.map(files / "scene.tif", tmp_path / "map.tif", height=metres, height_unit="m")
    assert result["statistics"]["height"]["mean"] == pytest.approx(15.24)

    in_place = rioxarray.open_rasterio(path).load()
    in_place *= 0.3048
    options = {"height": in_place, "overwrite": True}
    assert "converted from ft" in landgauge.map(files / "scene.tif", tmp_path / "map.tif", **options)["notes"][0]
    result = landgauge.map(files / "scene.tif", tmp_path / "map.tif", height_unit="m", **options)
    assert result["statistics"]["height"]["mean"] == pytest.approx(15.24)


def test_a_report_keeps_the_index_of_its_zones(files):
    zones = parcels().set_axis([7, 3])
    table = landgauge.report(files / "map.tif", zones=zones).to_geodataframe()
    assert table.index.tolist() == [7, 3]
    assert table.geometry.geom_equals(zones.geometry).all()


def test_an_opened_file_keeps_its_band_names_and_the_date_in_its_name(tmp_path):
    path = write_scene(tmp_path / "2021-06-15.tif")
    for options in ({}, {"band_as_variable": True}):
        data = rioxarray.open_rasterio(path, **options)
        assert landgauge.open_scene(data).read("nir").mean() == pytest.approx(0.4)
    result = landgauge.map([rioxarray.open_rasterio(path)], tmp_path / "map.tif", dates="2021-06")
    assert result["statistics"]["ndvi"]["mean"] == pytest.approx(0.6)


def test_band_numbers_and_empty_arrays_are_refused(files):
    scene = landgauge.open_scene(files / "scene.tif")
    for bands in (1, [1, 2]):
        with pytest.raises(LandgaugeError, match="in place of names"):
            scene.read(bands)
    with pytest.raises(LandgaugeError, match="is empty"):
        landgauge.open_scene(scene.to_xarray().isel(y=slice(0)))
