"""Every command that writes, with awkward paths, an interruption, and an output that cannot be replaced."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import landgauge
from landgauge import LandgaugeError
from tests.rasters import write_scene
from tests.stored.samples import STORED, add_plots_and_parcels

COMMANDS = {
    "map": ("out.tif", lambda at: {"scenes": at / "scene.tif", "model": at / "height.safetensors"}),
    "train": (
        "out.safetensors",
        lambda at: {"image": at / "scene.tif", "height": at / "heights.tif", "steps": 1, "backbone": "compact"},
    ),
    "pairs": ("out", lambda at: {"image": at / "scene.tif", "height": at / "heights.tif"}),
    "calibrate": ("out.json", lambda at: {"map": at / "map.tif", "plots": at / "plots.csv"}),
    "report": ("out.html", lambda at: {"map": at / "map.tif", "zones": at / "parcels.gpkg"}),
    "task": ("out", lambda at: {"archive": at / "archive", "labels": at / "cover_2004.tif", "buffer": 0}),
    "pretrain": ("out.safetensors", lambda at: {"archive": at / "archive", "steps": 1}),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):

    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("in") / "Forêt [1] é")
    landgauge.map(folder / "scene.tif", folder / "map.tif", height=folder / "heights.tif")
    add_plots_and_parcels(folder)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refuse_once(monkeypatch, target, error):
    """The first rename to or from `target` fails."""
    errors = [error]

    def guarded(rename):
        def attempt(source, destination):
            if errors and target in (Path(source), Path(destination)):
                raise errors.pop()
            return rename(source, destination)

        return attempt

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_run_that_fails_at_its_last_step_leaves_the_earlier_output_as_it_was(inputs, tmp_path, monkeypatch, command):
    name, options = COMMANDS[command]
    output, run = tmp_path / "Résultats [2] a" / name, getattr(landgauge, command)
    run(**options(inputs), output=output)
    last = output.with_suffix(".gpkg") if command == "report" else output
    if command == "report":
        output.write_text("the earlier page")
    before = contents(tmp_path)
    with pytest.raises(LandgaugeError, match="--overwrite"):
        run(**options(inputs), output=output)

    held = PermissionError(errno.EACCES, "Access is denied", "new", None, str(last))
    for error, raised in ((KeyboardInterrupt(), KeyboardInterrupt), (held, LandgaugeError)):
        with monkeypatch.context() as patch, pytest.raises(raised) as caught:
            refuse_once(patch, last, error)
            run(**options(inputs), output=output, overwrite=True)
        assert {path: held for path, held in contents(tmp_path).items() if path.suffix != ".checkpoint"} == before
    assert f"{last}: Access is denied. Close it" in str(caught.value)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_full_disk_gives_a_message_and_leaves_nothing(inputs, tmp_path, command):
    resource = pytest.importorskip("resource")
    (name, options), limits = COMMANDS[command], resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(LandgaugeError, match=r"Cannot write .*out.* Free some disk space"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            getattr(landgauge, command)(**options(inputs), output=tmp_path / name)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_a_class_map_is_not_taken_for_carbon(inputs, tmp_path):
    landgauge.map(inputs / "scenes", tmp_path / "cover.tif", model=inputs / "cover.safetensors")
    with pytest.raises(LandgaugeError, match="a task's map, with no carbon"):
        landgauge.report(tmp_path / "cover.tif", zones=inputs / "parcels.gpkg", output=tmp_path / "a.html")


def test_a_wildcard_of_labels_passes_over_their_sidecars(inputs, tmp_path):
    shutil.copy(inputs / "cover_2004.tif", tmp_path)
    (tmp_path / "cover_2004.tif.xml").write_text("<metadata/>")
    assert landgauge.task(inputs / "archive", tmp_path / "cover*", tmp_path / "task", buffer=0)["splits"]["train"]


def test_other_commands_spare_their_inputs_too(inputs):
    before, model, archive = contents(inputs), inputs / "height.safetensors", inputs / "archive"
    for attempt in (
        lambda: landgauge.export(model, model, overwrite=True),
        lambda: landgauge.info(archive, picture=archive / "metadata.parquet", overwrite=True),
        lambda: landgauge.ingest(inputs / "scenes", inputs / "scene.tif"),
    ):
        with pytest.raises(LandgaugeError):
            attempt()
    assert contents(inputs) == before


@pytest.mark.parametrize("command", COMMANDS)
def test_no_input_can_be_the_output(inputs, command):
    before, options = contents(inputs), COMMANDS[command][1](inputs)
    paths = [path for path in options.values() if isinstance(path, Path)]
    inner = [file for folder in paths for file in [*folder.glob("*.*"), *sorted(folder.rglob("*.TIF"))[:1]]]
    for path in paths + inner:
        with pytest.raises(LandgaugeError):
            getattr(landgauge, command)(**options, output=path, overwrite=True)
    assert contents(inputs) == before


@pytest.mark.parametrize("variable", ["PROJ_LIB", "PROJ_DATA"])
def test_another_programs_proj_database_is_not_used(tmp_path, variable):
    """PostGIS and ArcGIS set it for the whole of a Windows machine."""
    (tmp_path / "proj.db").write_text("of another version")
    command = [sys.executable, "-m", "landgauge", "map", write_scene(tmp_path / "a.tif"), "-o", tmp_path / "map.tif"]
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PROJ_")}
    done = subprocess.run(
        [*command, "--aoi", "2,45,4,46"], env=clean | {variable: str(tmp_path)}, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "") and "EPSG:32631" in done.stdout
