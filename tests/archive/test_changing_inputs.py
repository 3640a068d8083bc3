"""A scene that changes while it is ingested fails alone, and nothing of it is committed."""

import shutil

import numpy as np
import pytest
import rasterio
import rasterio.shutil

import landgauge
from landgauge import LandgaugeError
from landgauge.archive import ingest as runs
from landgauge.archive.staging import Revision
from tests.archive.scenes import ingest, scene
from tests.archive.test_resilience import cluster, visible  # noqa: F401


def after_cutting(monkeypatch, name, change):
    """Make a change once the scene of this name has been read, and before it is committed."""
    stage = Revision.stage

    def stage_and_change(revision, own, *arguments):
        stage(revision, own, *arguments)
        if own.name == name:
            change()

    monkeypatch.setattr(Revision, "stage", stage_and_change)


@pytest.mark.parametrize("kind", ["rewritten", "replaced", "zip", "source of a VRT", "mask"])
def test_a_scene_that_changes_as_it_is_cut_fails_alone(tmp_path, monkeypatch, kind):
    (folder := tmp_path / "in").mkdir()
    good, root = scene(tmp_path, "b_2020-06-01", col=8, value=2000), tmp_path / "archive"
    source = changing = scene(folder, nodata=None)
    if kind == "zip":
        source = changing = tmp_path / shutil.make_archive(folder, "zip", folder)
    elif kind == "source of a VRT":
        rasterio.shutil.copy(changing, source := changing.with_suffix(".vrt"), driver="VRT")
    elif kind == "mask":
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(source, "r+") as file:
            file.write_mask(np.ones((32, 32), bool))
        changing = source.with_suffix(".tif.msk")

    def change():
        if kind == "replaced":
            scene(tmp_path, "new", value=3000).replace(changing)
        else:
            changing.write_bytes(changing.read_bytes())

    with monkeypatch.context() as patched:
        after_cutting(patched, "a_2020-06-01", change)
        result = landgauge.ingest([source, good], root, size=16)
    (failure,) = result["failed"]
    assert f"{changing.name} was changed" in failure
    assert visible(root) == visible(ingest(good, tmp_path / "fresh").root)
    assert len(list(root.glob(".ingest/days/*/*.json"))) == 1
    assert landgauge.ingest([source, good], root)["scenes"] == 1


def test_a_correction_that_changes_again_leaves_the_earlier_version(tmp_path, monkeypatch):
    root = ingest(scene(tmp_path), tmp_path / "archive").root
    before = visible(root)
    after_cutting(monkeypatch, "a_2020-06-01", lambda: scene(tmp_path, value=3000))
    with pytest.raises(LandgaugeError, match="was changed"):
        ingest(scene(tmp_path, value=2000), root)
    assert visible(root) == before


def test_a_scene_may_be_deleted_while_the_next_is_cut(tmp_path, monkeypatch):
    scenes = [scene(tmp_path), scene(tmp_path, "b_2020-06-01", col=8)]
    after_cutting(monkeypatch, "b_2020-06-01", scenes[0].unlink)
    result = landgauge.ingest(scenes, tmp_path / "archive", size=16)
    assert (result["scenes"], result["failed"]) == (2, [])


@pytest.mark.parametrize("step", ["require_one_day", "repair"])
@pytest.mark.parametrize("on_workers", [False, True])
def test_a_scene_that_is_replaced_before_its_turn_fails(tmp_path, monkeypatch, request, on_workers, step):
    """Its new pixels would otherwise be put where its old header says."""
    scenes = [scene(tmp_path), scene(tmp_path, "b_2020-07-01")]
    options = {"scheduler": request.getfixturevalue("cluster").scheduler.address} if on_workers else {}
    monkeypatch.setattr(runs, step, lambda *_: [] if scene(tmp_path, "b_2020-07-01", col=64, value=2000) else None)
    (failure,) = landgauge.ingest(scenes, tmp_path / "archive", size=16, **options)["failed"]
    assert "b_2020-07-01.tif was changed" in failure
    assert landgauge.Archive(tmp_path / "archive").catalog["scenes"].to_pylist() == [["a_2020-06-01"]] * 4


def test_a_scene_that_changes_as_a_worker_cuts_it_fails(tmp_path, request):
    def rewrite_after_cutting():
        from landgauge.archive.staging import Revision

        stage = Revision.stage

        def stage_and_rewrite(revision, own, *arguments):
            stage(revision, own, *arguments)
            if own.name == "changing_2020-07-01":
                Revision.stage = stage
                own.cutter.scene.path.write_bytes(own.cutter.scene.path.read_bytes())

        Revision.stage = stage_and_rewrite

    client = request.getfixturevalue("cluster")
    client.run(rewrite_after_cutting)
    scenes = [scene(tmp_path), scene(tmp_path, "changing_2020-07-01")]
    (failure,) = landgauge.ingest(scenes, tmp_path / "archive", size=16, scheduler=client.scheduler.address)["failed"]
    assert "changing_2020-07-01.tif was changed" in failure
    assert len(landgauge.Archive(tmp_path / "archive")) == 4
