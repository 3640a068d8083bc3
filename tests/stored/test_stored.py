"""What each format version wrote still opens, whole, wherever it has been moved to."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio

import landgauge
from landgauge.archive import manifest as archives
from landgauge.models import spec as models
from landgauge.tasks import definition as tasks
from tests.rasters import read, read_band

VERSIONS = sorted(Path(__file__).parent.glob("format-*"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "moved")


def test_every_format_version_has_a_sample():
    newest = max(archives.FORMAT_VERSION, models.FORMAT_VERSION, tasks.TaskDefinition.model_fields["format"].default)
    assert {path.name for path in VERSIONS} == {f"format-{version}" for version in range(1, newest + 1)}


def under(patch, path):
    with rasterio.open(patch) as cell, rasterio.open(path) as whole:
        return whole.read(window=whole.window(*cell.bounds).round())


def test_the_archive_holds_its_scenes(stored):
    archive = landgauge.Archive(stored / "archive")
    assert len(archive) == 3 * 16
    for row in archive.catalog.to_pylist():
        numbers = under(stored / "archive" / row["path"], stored / f"scenes/{row['date']}.tif")
        np.testing.assert_allclose(archive.patch(row["path"]).values(), numbers * 1e-4, rtol=1e-6)


def test_the_task_passes_its_audit_and_its_model_finds_the_cover(stored):
    assert landgauge.audit(stored / "task")["passed"]
    landgauge.map(stored / "scenes", stored / "map.tif", model=stored / "cover.safetensors")
    true = read_band(stored / "cover_2004.tif")
    assert (read_band(stored / "map.tif") == true).mean() > 1.5 * np.bincount(true.ravel()).max() / true.size


def test_the_encoder_can_be_fine_tuned(stored):
    result = landgauge.train(task=stored / "task", encoder=stored / "encoder.safetensors", output=stored / "m", steps=1)
    assert (result["start"], result["temporal"]) == ("encoder", "pretrained")


def test_the_height_model_finds_the_trees(stored):
    landgauge.map(stored / "scene.tif", stored / "map.tif", model=stored / "height.safetensors")
    true, mapped = read_band(stored / "heights.tif"), read(stored / "map.tif")
    assert np.nanmean(abs(mapped["height"] - true)) < 0.5 * np.mean(abs(true - np.median(true)))
    assert np.mean((mapped["height_low"] <= true) & (true <= mapped["height_high"])) > 0.8
