"""Tasks as ChronoEarth's and SpectralEarth's authors distribute them."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import landgauge
from landgauge import LandgaugeError, Task
from tests.rasters import write
from tests.tasks.sites import stripes

UIDS = {"train": "32614:130:1100", "val": "32614:130:1200", "test": "32615:130:1100"}


def folder_of(uid, stamp):
    return f"EO1H{uid}/EO1H{uid}_{stamp}"


def frame(split, stamp, year=2012, uid=None, **more):
    uid = uid or UIDS[split]
    names = {"split": split, "location_uid": uid, "image_dir": folder_of(uid, stamp), "timestamp": stamp}
    return names | {"label_path": f"{uid}/CDL_{year}.tif", "label_timestamp": year * 1000 + 1, **more}


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def save_label(path, *codes):
    path.parent.mkdir(parents=True, exist_ok=True)
    write(path, stripes(*codes))


def test_a_released_task_finds_its_frames_and_labels(tmp_path):
    rows = [frame(split, stamp) for split in UIDS for stamp in (2012200, 2012060)] + [frame("test", 2013001, 2013)]
    table = save(tmp_path / "labels" / "CDL" / "CDL_metadata_sh.parquet", rows)
    for uid in UIDS.values():
        save_label(table.parent / "land_cover" / uid.replace(":", "_") / "CDL_2012.tif", 75, 0, 176, 1)
    images = [row | {"region": "NA", "image_path": f"NA/{row['image_dir']}/image.TIF"} for row in rows]
    save(tmp_path / "images" / "EO1H" / "metadata.parquet", images)
    task = Task(table, archive=tmp_path / "images")
    (sample,) = task.samples("test")
    assert sample.dates == (dt.date(2012, 2, 29), dt.date(2012, 7, 18))
    assert sample.paths[0] == f"NA/{folder_of(UIDS['test'], 2012060)}/image.TIF"
    assert task.label(sample)[0, ::2].tolist() == [0, 255, 255, 10]
    assert landgauge.audit(table)["passed"]
    with pytest.raises(LandgaugeError, match="--archive"):
        Task(table).samples("test")


@pytest.mark.parametrize(
    ("name", "planted", "leak"),
    [
        ("CDL_static", frame("test", 2013001, uid=UIDS["train"]), "share 1 cell"),
        ("CDL_static", frame("test", 2011100, uid="32614:130:1101"), "share 1 scene"),
        ("CDL_metadata_lh", frame("train", 2012001), "1 frame(s) are from the year"),
        ("CORINE_metadata_static_v2", frame("ood_temp_test", 2010001, uid="32614:1:1"), "no later than"),
    ],
)
def test_released_tables_are_audited_without_imagery_or_labels(tmp_path, name, planted, leak):
    rows = [frame(split, stamp) for split in UIDS for stamp in (2010100, 2011100)]
    assert landgauge.audit(save(tmp_path / f"{name}.parquet", rows))["passed"]
    assert leak in landgauge.audit(save(tmp_path / f"{name}.parquet", [*rows, planted]))["leaks"][0]


def test_released_soil_fractions_start_with_the_background(tmp_path):
    rows = [frame("train", 2012001, fraction_labels=[0.5, 0.001, 0.002, 0, 0, 0, 0, 0, 0.497])]
    task = Task(save(tmp_path / "ISDASoil_metadata_static.parquet", rows))
    assert task.label(task.listed_samples("train")[0]).tolist() == [0, 1, 0, 0, 0, 0, 0, 1]


def test_released_forest_loss_keeps_the_authors_rule(tmp_path):
    uid = UIDS["train"]
    row = {"split": "train", "region": "EU", "label_path": f"{uid}/GFC.tif", "label_timestamp": 0}
    for end, stamp in (("start", 2005100), ("end", 2008100)):
        row |= {f"image_dir_{end}": folder_of(uid, stamp), f"timestamp_{end}": 1234}
    save_label(tmp_path / "land_cover" / "EU" / uid.replace(":", "_") / "GFC.tif", 0, 5, 6, 8)
    task = Task(save(tmp_path / "GFC_metadata_seasonal.parquet", [row]))
    assert task.label(task.listed_samples("train")[0])[0, ::2].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("stamp", [4500, 2012000, 2013366])
def test_a_timestamp_in_another_encoding_is_refused(tmp_path, stamp):
    with pytest.raises(LandgaugeError, match=f"{stamp} is not YYYYDDD"):
        Task(save(tmp_path / "CDL_sh.parquet", [frame("train", stamp)]))


@pytest.mark.parametrize(
    ("name", "codes", "expected"),
    [
        ("bdforet", (0, 6, 7, 16), [255, 255, 5, 11]),
        ("bnetd", (0, 4, 6, 21), [255, 255, 3, 9]),
        ("eurocrops", (0, 3301090205, 3301010600, 3301029900), [255, 0, 1, 14]),
        ("cdl", (0, 1, 176, 210), [255, 0, 255, 13]),
        ("corine", (1, 112, 335, 523), [1, *[0] * 17, 1]),
    ],
)
def test_spectral_earth_tasks(tmp_path, name, codes, expected):
    image = np.full((202, 8, 8), 2500, "int16")
    image[:, 0, 0] = -32768
    (lists := tmp_path / "data" / "splits" / f"enmap_{name}").mkdir(parents=True)
    for number, split in enumerate(UIDS):
        (lists / f"{split}.txt").write_text(f"000000{number}/11906.tif\n")
        for folder, values in (("enmap", image), (name, stripes(*codes, dtype="int64"))):
            (tmp_path / folder / f"000000{number}").mkdir(parents=True)
            write(tmp_path / folder / f"000000{number}" / "11906.tif", values)
    task = Task(tmp_path)
    (sample,) = task.samples("val")
    label = task.label(sample)
    assert (label if name == "corine" else label[0, ::2]).tolist() == expected
    np.testing.assert_allclose(task.archive.read(sample.paths[0])[201, 0, :2], [np.nan, 0.25], rtol=1e-6)
    assert landgauge.TaskDataset(task, "val")[0]["image"][0, 201, 0, :2].tolist() == [0, 0.25]
    assert [task.archive.description.bands[at].wavelength_nm for at in (0, 100, 126, 201)] == [418, 993, 1531, 2446]
