import errno
import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from matplotlib.image import imread

import landgauge
from landgauge import LandgaugeError, Task
from landgauge.tasks.summary import summarise_task
from tests.archive.scenes import contents
from tests.cli.test_commands import run
from tests.rasters import SHARED, needs_shared, placed, write_scene
from tests.tasks.sites import COL, ROW, SIDE, places, stripes, three_swaths, write_archive, write_labels

NO_TORCH = "import sys; sys.modules['torch'] = None"


def test_a_task_is_made_audited_and_failed_from_the_command_line(tmp_path):
    archive, output = write_archive(tmp_path / "archive", three_swaths()), tmp_path / "Forêt [1]"
    tiles = [write_labels(tmp_path / f"{at}_2015.tif", stripes(1, 2), (2, 5), at) for at in (0, 5)]
    made = run("task", archive, "--labels", *tiles, "-o", output, "--json", before=NO_TORCH)
    assert [each["samples"] for each in json.loads(made.stdout)["splits"].values()] == [4, 4, 4], made.stderr
    passed = run("audit", output)
    assert (passed.returncode, "Passed" in passed.stdout) == (0, True)

    (file,) = output.glob("*_static.parquet")
    table = pq.read_table(file)
    leaky = table.take([0, *range(12)]).drop_columns("split")
    pq.write_table(leaky.append_column("split", [["ood_test", *table["split"].to_pylist()[:1], *["train"] * 11]]), file)
    failed = run("audit", output, "--json")
    assert (failed.returncode, json.loads(failed.stdout)["passed"]) == (1, False)


def test_a_task_moves_with_its_archive_and_is_drawn(tmp_path):
    (site := tmp_path / "site").mkdir()
    image = np.tile(stripes(500, 900, dtype="uint16"), (4, 6, 6))
    scene = write_scene(site / "scene_2015-06-01.tif", image, transform=placed(30, COL * SIDE, ROW * SIDE))
    (site / "classes.csv").write_text("value,name,colour\n1,$\\frac{ 林,#fa0a64\n2,b,\n", "utf-8")
    landgauge.ingest(scene, site / "archive", size=8)
    labels = write_labels(site / "labels.tif", stripes(1, 2, 2, 2), (6, 6))
    landgauge.task(site / "archive", labels, site / "tasks" / "a", classes=site / "classes.csv")
    moved = site.rename(tmp_path / "moved")
    task = pickle.loads(pickle.dumps(Task(moved / "tasks" / "a" / "a_static.parquet")))
    np.testing.assert_allclose(
        task.archive.read(task.samples("val")[0].paths[0])[0], stripes(0.05, 0.09, dtype=float), 1e-6
    )
    summary = summarise_task(task, tmp_path / "a.png")
    assert summary["classes"][0]["shares"] == {"train": 0.25, "val": 0.25, "test": 0.25}
    assert (np.rint(imread(tmp_path / "a.png")[..., :3] * 255) == (250, 10, 100)).all(axis=-1).mean() > 0.01


def test_only_a_task_is_replaced_and_only_by_a_whole_one(tmp_path):
    archive, output = write_archive(tmp_path / "archive", three_swaths()), tmp_path / "task"
    good, bad = write_labels(tmp_path / "good.tif", stripes(1, 2)), write_labels(tmp_path / "bad.tif", stripes(1))
    landgauge.task(archive, good, output)
    before = places(Task(output))
    for labels, target, overwrite, message in [
        (good, output, False, "--overwrite"),
        (good, archive, True, "one of the inputs"),
        (good, output / "labels", True, "not a task"),
        (output / "labels", output, True, "one of the inputs"),
        (bad, output, True, "one class"),
    ]:
        with pytest.raises(LandgaugeError, match=message):
            landgauge.task(archive, labels, target, overwrite=overwrite)
    assert places(Task(output)) == before
    for name in (".DS_Store", "labels/Thumbs.db"):
        (output / name).touch()
    landgauge.task(archive, write_labels(bad, stripes(7, 8)), output, overwrite=True)
    assert [each.code for each in Task(output).description.classes] == [7, 8]
    assert not list(tmp_path.glob(".*"))
    (output / "model.safetensors").touch()
    with pytest.raises(LandgaugeError, match=r"model.safetensors, which --overwrite would delete"):
        landgauge.task(archive, good, output, overwrite=True)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("task.json", '{"format": 2}', "Upgrade"),
        ("task.json", "{", "damaged"),
        ("task0_static.parquet", "PAR1", "damaged"),
    ],
)
def test_a_damaged_task(tmp_path, make, name, text, message):
    task = make(write_labels(tmp_path / "a.tif", stripes(1, 2)))
    (task.path / name).write_text(text)
    with pytest.raises(LandgaugeError, match=f"{name}.*{message}"):
        Task(task.path)


@needs_shared
def test_the_real_crop_map_becomes_a_task(tmp_path):
    data = SHARED / "landsat-cdl"
    landgauge.ingest(data / "image.tif", tmp_path / "archive", date="2015-09-02")
    summary = landgauge.task(tmp_path / "archive", data / "labels.tif", tmp_path / "task", classes=data / "classes.csv")
    grass = next(each for each in summary["classes"] if each["name"] == "Grassland/Pasture")
    assert grass["shares"] == pytest.approx(dict.fromkeys(("train", "val", "test"), 0.47), abs=0.12)
    assert landgauge.audit(tmp_path / "task")["passed"]


@pytest.mark.parametrize("column", ["path", "label_path", "date"])
def test_the_audit_catches_a_row_that_names_another_rows_file(task_of, tmp_path, column):
    shutil.copytree(task_of("long"), tmp_path / "t")
    rows = pq.read_table(file := next((tmp_path / "t").glob("*.parquet"))).to_pylist()
    other = next(row for row in rows if row["split"] != rows[0]["split"] and row["date"] != rows[0]["date"])
    pq.write_table(pa.Table.from_pylist([rows[0] | {column: other[column]}, *rows[1:]]), file)
    assert landgauge.audit(tmp_path / "t")["leaks"] == ["1 row(s) name a file of another cell or day than their own."]


def test_overwriting_a_task_spares_files_put_among_its_labels(series, task_of, tmp_path):
    shutil.copytree(task_of("static"), tmp_path / "t")
    (tmp_path / "t/labels/mine.tif").touch()
    with pytest.raises(LandgaugeError, match="labels/mine"):
        landgauge.task(series / "archive", series / "labels", tmp_path / "t", overwrite=True)


def test_undeclared_fill_is_no_measurement(make, tmp_path):
    task = make(write_labels(tmp_path / "biomass.tif", stripes(1.5, -9999, dtype="float32")))
    np.testing.assert_array_equal(task.label(task.samples("test")[0])[0], [1.5] * 4 + [np.nan] * 4)


@pytest.mark.parametrize(
    ("step", "code", "remedy"),
    [
        ("tifffile.imwrite", errno.ENOSPC, "Free some disk space"),
        ("pyarrow.parquet.write_table", errno.ENOSPC, "Free some disk space"),
        ("os.mkdir", errno.EACCES, "Write to another folder"),
    ],
)
def test_a_full_disk_or_a_locked_folder_leaves_the_earlier_task(make, tmp_path, monkeypatch, step, code, remedy):
    task = make(labels := write_labels(tmp_path / "a.tif", stripes(1, 2)))
    before = contents(tmp_path)

    def refuse(*_, **__):
        raise OSError(code, "No")

    with monkeypatch.context() as patched, pytest.raises(LandgaugeError, match=f"Cannot write .*task0: No. {remedy}"):
        patched.setattr(step, refuse)
        landgauge.task(task.archive.root, labels, task.path, overwrite=True)
    assert contents(tmp_path) == before


def test_a_label_whose_header_is_damaged_is_refused(make, tmp_path):
    task = make(write_labels(tmp_path / "a.tif", stripes(1, 2)))
    sample = task.samples("train")[0]
    path = task.folder / sample.label_path
    content = path.read_bytes()
    assert b"-32768\0" in content
    path.write_bytes(content.replace(b"-32768\0", b"+00001\0"))  # class 1 would now be nodata
    with pytest.raises(LandgaugeError, match=f"{path.name}: it is damaged"):
        task.label(sample)
