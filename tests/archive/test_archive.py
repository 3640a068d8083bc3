import datetime as dt
import json
import multiprocessing

import geopandas
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import shapely
import tifffile
import torch
from torch.utils.data import DataLoader

import landgauge
from landgauge import LandgaugeError
from landgauge.raster.file import RasterFile, reading
from landgauge.raster.grid import PixelWindow
from tests.archive.scenes import NORTH, WEST, ingest, scene
from tests.archive.test_ingest import KEPT
from tests.rasters import placed, write, write_shapes


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Four cells in France, one of them on three dates; and one by the antimeridian with a missing row."""
    folder = tmp_path_factory.mktemp("archive")
    scene(folder, "a_2020-06-01", value=1000)
    scene(folder, "b_2020-06-21", value=2000, shape=(16, 16))
    scene(folder, "c_2023-06-01", value=3000, shape=(16, 16))
    scene(
        folder, "d_2021-01-01", value=4000, shape=(15, 16), crs="EPSG:32701", transform=placed(30, 240_000, 5_760_000)
    )
    return ingest(folder, folder / "archive")


@pytest.mark.parametrize(
    ("conditions", "patches"),
    [
        ({"region": "europe"}, 6),
        ({"region": ["OC", "NA"]}, 1),
        ({"dates": "2020"}, 5),
        ({"min_observations": 3}, 3),
        ({"min_observations": 3, "dates": "2020"}, 0),
        ({"area": (179, -40, -179, -37)}, 1),
        ({"area": "2,43,3,44", "dates": ("2020-06-21", "2030")}, 2),
        ({"uids": ["32631_1001_9999"]}, 1),
    ],
)
def test_selecting(archive, conditions, patches):
    assert len(archive.select(**conditions)) == patches


@pytest.mark.parametrize("side", [40, 480])
def test_an_area_selects_the_cells_that_it_touches_and_not_their_neighbours(archive, tmp_path, side):
    area = write_shapes(tmp_path / "area.gpkg", [shapely.box(WEST, NORTH - side, WEST + side, NORTH)])
    assert list(archive.select(area=area).sequences) == ["32631:1000:10000"]


def test_a_sequence_is_in_date_order(archive):
    dates, values = archive.sequence("32631:1000:10000")
    assert dates == [dt.date(2020, 6, 1), dt.date(2020, 6, 21), dt.date(2023, 6, 1)]
    assert values[:, 0, 0, 0] == pytest.approx([0.1, 0.2, 0.3])


def test_statistics_leave_fill_out(archive):
    pixels = np.repeat([0.1, 0.2, 0.3, 0.4], [1024, 256, 256, 240])
    assert [found[0] for found in archive.statistics()] == pytest.approx([pixels.mean(), pixels.std(), len(pixels)])


def test_info_counts_and_draws(archive, tmp_path):
    result = json.loads(json.dumps(landgauge.info(archive.root, picture=tmp_path / "a.png")))
    assert result["regions"] == {"OC": {"locations": 1, "patches": 1}, "EU": {"locations": 4, "patches": 6}}
    counted = [{key: n for key, n in result[name].items() if n} for name in ("observations", "gaps", "spans")]
    assert counted == [{"1": 4, "3": 1}, {"<1 mo": 1, "2-5 y": 1}, {"one date": 4, "2-5 y": 1}]
    assert (tmp_path / "a.png").stat().st_size > 20_000


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_give_the_same_batches(archive, context):
    dataset = landgauge.ArchiveDataset(archive)
    (alone,), (shared,) = DataLoader(dataset, 8), DataLoader(dataset, 8, num_workers=1, multiprocessing_context=context)
    assert all(torch.equal(alone[key], shared[key]) for key in alone)
    assert alone["image"][:, 0, 0, 0].tolist() == pytest.approx([0.1, 0.1, 0.2, 0.3, 0.1, 0.1, 0.4])
    assert alone["valid"][-1].sum() == 240


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
def test_a_forked_worker_does_not_move_its_parents_place_in_a_file(tmp_path):
    values = np.random.default_rng(0).integers(1, 9000, (1, 64, 1000), "uint16")
    file = RasterFile(write(tmp_path / "a.tif", values, compress="deflate", blockysize=8))
    with reading():
        file.read([1], PixelWindow(0, 0, 1, 9))
        worker = multiprocessing.get_context("fork").Process(target=file.read, args=([1], PixelWindow(40, 0, 1, 9)))
        worker.start()
        worker.join()
        assert worker.exitcode == 0
        np.testing.assert_array_equal(file.read([1], PixelWindow(8, 0, 50, 9)), values[:, 8:58, :9])


def test_sequences_are_padded_and_say_where(archive):
    sample = landgauge.ArchiveDataset(archive.select(min_observations=2), frames=4)[0]
    assert (sample["present"].tolist(), sample["day"].tolist()) == ([True] * 3 + [False], [18414, 18434, 19509, 0])
    assert not sample["valid"][3].any()


@pytest.mark.parametrize("layout", ["paper", "readme", "loaders", "patcher"])
def test_the_authors_layouts_open_as_they_are(tmp_path, layout):
    uid, cube = "32611:80:1100", np.full((128, 128, 155), 800, "float32")
    cube[0], cube[1, :, 100] = 0, 0
    nested = f"NA/EO1H{uid}/EO1H{uid}_2016268/EO1H{uid}_2016268"
    folder, stem, table = {
        "paper": ("dataset", f"NA/{uid}/{uid}_2016268", "dataset/metadata.parquet"),
        "readme": ("dataset", f"32611/{uid}/{uid}_2016268", "metadata.parquet"),
        "loaders": ("EO1H", nested, "EO1H/metadata.csv"),
        "patcher": ("EO1H", nested, "EO1H/metadata.parquet"),
    }[layout]
    (tmp_path / folder / stem).parent.mkdir(parents=True)
    if layout == "patcher":
        for position, number in enumerate(KEPT):
            tifffile.imwrite(tmp_path / folder / f"{stem}_B{number:03}_L1T.TIF", cube[..., position])
    else:
        tifffile.imwrite(tmp_path / folder / f"{stem}.TIF", cube, planarconfig="contig", compression="zlib")
    path = stem + ("_{BAND}_L1T.TIF" if folder == "EO1H" else ".TIF")
    region = pa.array([None if layout == "readme" else "NA"], pa.string())
    rows = pa.table({"location_uid": [uid], "region": region, "timestamp": [2016268], "image_path": [path]})
    (pa.csv.write_csv if table.endswith("csv") else pq.write_table)(rows, tmp_path / table)

    dates, values = landgauge.Archive(tmp_path).select(region="NA").sequence(uid)
    assert (dates, values[0, [0, 154], 5, 5].tolist()) == ([dt.date(2016, 9, 24)], [20, 10])
    assert np.isnan(values).sum() == 155 * 128


def test_damage_and_newer_formats_are_named(tmp_path):
    archive = ingest(scene(tmp_path), tmp_path / "archive")
    patch = archive.root / archive.catalog["path"][0].as_py()
    patch.write_bytes(patch.read_bytes()[:-10])
    with pytest.raises(LandgaugeError, match=patch.name):
        archive.read(0)
    (archive.root / "archive.json").write_text('{"format_version": 99}')
    with pytest.raises(LandgaugeError, match="Upgrade"):
        landgauge.Archive(archive.root)
    with pytest.raises(LandgaugeError, match="not an archive"):
        landgauge.Archive(tmp_path)


def test_an_area_may_be_shapes_or_a_geodataframe(tmp_path):
    archive = ingest(scene(tmp_path), tmp_path / "archive")
    box = shapely.box(WEST + 100, NORTH - 200, WEST + 200, NORTH - 100)
    frame = geopandas.GeoDataFrame(geometry=[box], crs=32631)
    for area in (box, [box], frame, frame.to_crs(3857).geometry, frame.to_crs(4326).geometry[0]):
        assert list(archive.select(area=area).sequences) == ["32631:1000:10000"]
