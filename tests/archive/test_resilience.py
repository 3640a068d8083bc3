import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

import landgauge
from landgauge import LandgaugeError
from landgauge.archive import ingest as ingestion
from landgauge.archive import store
from tests.archive.scenes import contents, ingest, scene
from tests.rasters import flat, read, write, write_scene


def overlapping(folder, days):
    folder.mkdir()
    return [
        scene(folder, f"{name}_2020-06-{day:02}", shape=(16, 24), col=col, value=1000 + day + col)
        for day in range(1, days + 1)
        for name, col in (("a", 0), ("b", 20))
    ]


class Killed(BaseException):
    pass


def finished_before_a_kill(work, last_step, monkeypatch):
    steps = count()

    def dying(method):
        def step(*arguments, **options):
            if next(steps) >= last_step:  # from then on nothing is tidied up either
                raise Killed
            return method(*arguments, **options)

        return step

    with monkeypatch.context() as patched:
        for name in ("replace", "unlink"):
            patched.setattr(Path, name, dying(getattr(Path, name)))
        patched.setattr("shutil.rmtree", dying(shutil.rmtree))
        try:
            work()
        except Killed:
            return False
    return True


def test_a_run_that_stops_at_any_step_is_finished_by_the_next(tmp_path, monkeypatch):
    scenes = overlapping(tmp_path / "in", 2)
    expected = contents(ingest(scenes, tmp_path / "whole").root)
    for last in count():
        if finished_before_a_kill(partial(ingest, scenes, tmp_path / str(last)), last, monkeypatch):
            break
        assert contents(ingest(scenes, tmp_path / str(last)).root) == expected, last
    assert last > 20


def test_a_correction_that_stops_at_any_step_can_be_taken_back(tmp_path, monkeypatch):
    scenes = overlapping(tmp_path / "in", 1)
    expected = visible(ingest(scenes, tmp_path / "before").root)
    for last in count():
        root = shutil.copytree(tmp_path / "before", tmp_path / str(last))
        if finished_before_a_kill(partial(ingest, scenes[0], root, date="2021-01-01"), last, monkeypatch):
            break
        assert visible(ingest(scenes[0], root).root) == expected, last
    assert last > 20


def test_two_processes_lose_nothing(tmp_path):
    scenes = overlapping(tmp_path / "in", 12)
    # No "b" fills a cell alone, and a process with only those could end before the other begins.
    scenes[-2:] = scenes[-1], scenes[-2]
    command = [sys.executable, "-m", "landgauge", "ingest", "--size", "16", "-o", tmp_path / "archive"]
    processes = [subprocess.Popen([*command, *part], stdout=subprocess.DEVNULL) for part in (scenes[::2], scenes[1::2])]
    assert [process.wait() for process in processes] == [0, 0]
    assert visible(tmp_path / "archive") == visible(ingest(scenes, tmp_path / "alone").root)


def test_a_first_run_that_fills_no_cell_waits_for_one_that_may(tmp_path, monkeypatch):
    first, second = (
        scene(tmp_path, "a_2020-06-01", shape=(16, 8)),
        scene(tmp_path, "b_2020-06-01", shape=(16, 8), col=8),
    )
    waiting = threading.Event()
    monkeypatch.setattr(store, "time", SimpleNamespace(sleep=lambda _: waiting.set()))
    with ThreadPoolExecutor() as pool, store.Store(tmp_path / "archive").run():
        early = pool.submit(ingest, first, tmp_path / "archive")
        early.add_done_callback(lambda _: waiting.set())
        waiting.wait()
        ingest(second, tmp_path / "archive")
    early.result()
    assert landgauge.Archive(tmp_path / "archive").catalog["scenes"].to_pylist() == [[first.stem, second.stem]]


def test_each_tile_of_a_day_costs_the_same(tmp_path, monkeypatch):
    (folder := tmp_path / "in").mkdir()
    for tile in range(8):
        scene(folder, f"t{tile}_2020-06-01", shape=(16, 16), col=8 + 16 * tile)
    opened, parsed, read_entry = [], [], store._read_entry
    open_scenes = ingestion.open_scenes
    monkeypatch.setattr(ingestion, "open_scenes", lambda *given: opened.append(given) or open_scenes(*given))
    monkeypatch.setattr(store, "_read_entry", lambda path: parsed.append(path) or read_entry(path))
    assert len(ingest(shutil.make_archive(folder, "zip", folder), tmp_path / "archive")) == 7
    assert len(opened) == 1
    assert len(parsed) <= 2 * 8  # each tile, and then its neighbour's change to it


def test_a_folder_that_cannot_be_written_ends_the_run_and_loses_nothing(tmp_path, monkeypatch):
    before, tried = visible(ingest(scene(tmp_path), tmp_path / "archive").root), []
    scenes = [scene(tmp_path, f"b_{year}-06-01") for year in (2021, 2022)]

    def refuse(source, target):
        tried.append(target)
        raise PermissionError(errno.EACCES, "Permission denied", str(source))

    with monkeypatch.context() as patched, pytest.raises(LandgaugeError, match=r"Cannot write .*archive: Permission"):
        patched.setattr(os, "replace", refuse)
        ingest(scenes, tmp_path / "archive")
    assert (visible(tmp_path / "archive"), len(tried)) == (before, 1)
    assert len(ingest(scenes, tmp_path / "archive")) == 12


def test_a_damaged_ledger_is_named_and_the_files_of_macos_are_passed_over(tmp_path):
    root = ingest(scene(tmp_path), tmp_path / "archive").root
    (root / ".ingest/journal/._2020153_32631.parquet").write_text("AppleDouble")
    (entry,) = root.glob(".ingest/days/2020153_32631/*.json")
    entry.write_text(entry.read_text().replace("480000", "480001"))
    with pytest.raises(LandgaugeError, match=f"{entry.name} is damaged"):
        ingest(scene(tmp_path, "b_2020-06-01"), root)
    assert len(landgauge.Archive(root)) == 4


def visible(folder):
    return {name: content for name, content in contents(folder).items() if not name.startswith(".")}


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as started,
        Client(started, set_as_default=False) as client,
    ):
        yield client


def kill_a_worker_once(cluster, started):
    def watch():
        while not started():
            time.sleep(0.005)
        psutil.Process(victim).kill()
        killed.set()

    victim, killed = min(cluster.run(os.getpid).values()), threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    return killed


def test_ingest_on_a_cluster_that_loses_a_worker(tmp_path, cluster):
    scenes = overlapping(tmp_path / "in", 20)
    killed = kill_a_worker_once(cluster, lambda: len(list(tmp_path.glob("archive/.ingest/days/*"))) > 3)
    ingest(scenes, tmp_path / "archive", scheduler=cluster.scheduler.address)
    assert killed.is_set()
    assert visible(tmp_path / "archive") == visible(ingest(scenes, tmp_path / "alone").root)


def test_map_on_a_cluster_that_loses_a_worker(tmp_path, cluster):
    values = np.random.default_rng(0).integers(1, 5000, (4, 1500, 1500), "uint16")
    source = write_scene(tmp_path / "scene.tif", values, tiled=True)
    landgauge.map(source, tmp_path / "here.tif", variables="ndvi")
    cluster.wait_for_workers(2)
    killed = kill_a_worker_once(cluster, lambda: any(tmp_path.glob(".there*")))
    landgauge.map(source, tmp_path / "there.tif", variables="ndvi", scheduler=cluster.scheduler.address)
    assert killed.is_set()
    np.testing.assert_array_equal(read(tmp_path / "there.tif")["ndvi"], read(tmp_path / "here.tif")["ndvi"])


def test_a_tasks_model_works_on_a_cluster(tmp_path, cluster, series, task_of):
    landgauge.train(task=task_of("short"), output=tmp_path / "model", steps=10)
    for name, scheduler in (("here", None), ("there", cluster.scheduler.address)):
        landgauge.map(series / "scenes", tmp_path / f"{name}.tif", model=tmp_path / "model", scheduler=scheduler)
    assert (read(tmp_path / "there.tif")["class"] == read(tmp_path / "here.tif")["class"]).mean() > 0.999


def test_a_model_and_the_check_of_heights_work_on_a_cluster(tmp_path, cluster, site, model):
    for name, scheduler in (("here", None), ("there", cluster.scheduler.address)):
        landgauge.map(site / "scene.tif", tmp_path / f"{name}.tif", model=model, scheduler=scheduler)
    np.testing.assert_allclose(read(tmp_path / "there.tif")["height"], read(tmp_path / "here.tif")["height"], atol=1e-3)
    centimetres = write(tmp_path / "heights.tif", flat(2000))
    with pytest.raises(LandgaugeError, match="cannot be canopy heights"):
        landgauge.map(write_scene(tmp_path / "a.tif"), tmp_path / "b.tif", height=centimetres, scheduler=scheduler)
