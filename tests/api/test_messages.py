"""What a Python user is told: errors, notes and the log."""

import ast
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import shapely

import landgauge
from landgauge import LandgaugeError, errors, progress
from landgauge.api.functions import COMMANDS
from landgauge.options.declaration import parameters
from tests.rasters import flat, write, write_scene, write_shapes

SOURCE = Path(landgauge.__file__).parent
DECLARED = [parameter for command in COMMANDS.values() for parameter in parameters(command.options)]
FLAG = r"(?<![\w-])(--[a-z]|-o\b)"


@pytest.fixture(autouse=True)
def python_spelling(monkeypatch):
    monkeypatch.setattr(LandgaugeError, "shows_flags", False)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Pass --height-unit.", "Pass height_unit=."),
        ("Pass --height-unit ft, or m.", 'Pass height_unit="ft", or m.'),
        ("--max-years is -1. Give more.", "max_years is -1. Give more."),
        ("Give -o another name.", "Give output= another name."),
        ("Pass --overwrite to replace it.", "Pass overwrite=True to replace it."),
        ("Start with --no-pretrained.", "Start with pretrained=False."),
        ("Pass that model as --from.", "Pass that model as from_=."),
        ("Pass --bands blue,green,red,nir.", 'Pass bands="blue,green,red,nir".'),
        ("Pass --scale 0.0000275 --offset -0.2 for it.", "Pass scale=0.0000275, offset=-0.2 for it."),
        ("--kind chooses another.", "kind= chooses another."),
        ("`landgauge calibrate` fits one.", "landgauge.calibrate fits one."),
        ("Use `pretrain --stage temporal`.", 'Use landgauge.pretrain(stage="temporal").'),
        ("Tune it: landgauge train --task a b --encoder c", 'Tune it: landgauge.train(task="a b", encoder="c")'),
    ],
)
def test_flags_become_parameters(written, shown):
    error = LandgaugeError(written)
    assert (str(error), error.message) == (shown, written)
    assert errors.in_python(shown) == shown


@pytest.mark.parametrize(
    "name",
    ["a--scale.tif", "/data/--height/a.tif", "--bands.tif", "/data/my old --height map.tif", "plot --date 1.tif"],
)
def test_the_name_of_a_file_is_untouched(name):
    assert errors.in_python(f"{name} has no unit. Pass --scale.") == f"{name} has no unit. Pass scale=."


def texts_in_source():
    """Yield each string that the library could show, with 1 for every value that is put into it."""
    for path in SOURCE.rglob("*.py"):
        if path.parent.name == "cli" or path.name == "errors.py":
            continue
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        skipped = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}  # docstrings
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                skipped |= {id(part) for part in node.values}
                text = "".join(part.value if isinstance(part, ast.Constant) else "\0" for part in node.values)
                yield re.sub(r"(?<=[a-z])\0", "", text).replace("\0", "1")
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in skipped:
                yield node.value


def test_no_message_keeps_a_flag_or_takes_prose_for_a_value():
    names = {parameter.name for parameter in DECLARED}
    options = (SOURCE / "options/groups.py").read_text("utf-8") + (SOURCE / "options/per_command.py").read_text("utf-8")
    words = {*re.findall(r'"([a-z]+)"', options), "conv", "cpu"}
    messages = [text for text in texts_in_source() if re.search(FLAG, text)]
    assert len(messages) > 150
    for message in messages:
        shown = errors.in_python(message)
        assert not re.search(FLAG, shown), shown
        assert set(re.findall(r"\b([a-z_]+)=", shown)) - set(re.findall(r"\b([a-z_]+)=", message)) <= names, shown
        assert set(re.findall(r'="([a-z]+)"', shown)) <= words, shown


def test_the_spelling_knows_every_command_and_switch():
    assert set(errors.COMMAND_NAMES) == set(COMMANDS)
    assert set(errors.SWITCHES) == {parameter.name for parameter in DECLARED if parameter.alternatives == (bool,)}


def test_errors_name_parameters_from_every_entry_point(tmp_path):
    unnamed = write(tmp_path / "a --b.tif", flat(1, 2, 3, 4))
    with pytest.raises(LandgaugeError, match=r"a --b\.tif.* bands="):
        landgauge.open_scene(unnamed).read("nir")
    with pytest.raises(LandgaugeError, match=r"^scale is 0"):
        landgauge.open_scene(unnamed, scale=0)
    with pytest.raises(LandgaugeError, match=r"landgauge\.ingest"):
        landgauge.Archive(tmp_path)
    with pytest.raises(LandgaugeError, match="overwrite=True"):
        landgauge.map(write_scene(tmp_path / "scene.tif"), unnamed)


def test_notes_are_returned_and_logged_but_files_keep_flags(tmp_path, caplog):
    notes = landgauge.info(write(tmp_path / "scene.tif", flat(1, 2, 3, 4)))["notes"]
    assert "scale= (and offset=) would give SAVI" in notes[-1]
    assert caplog.record_tuples == [("landgauge", logging.WARNING, note) for note in notes]

    carbon = tmp_path / "map.tif"
    landgauge.map(write_scene(tmp_path / "named.tif"), carbon, height=write(tmp_path / "heights.tif", flat(20)))
    zone = landgauge.open_scene(tmp_path / "named.tif").grid
    parcels = write_shapes(tmp_path / "parcels.gpkg", [shapely.box(*zone.bounds)], zone.crs.to_wkt())
    result = landgauge.report(carbon, zones=parcels, output=tmp_path / "report.html")
    assert any("landgauge.calibrate" in note for note in result["notes"])
    assert "landgauge.calibrate" not in (tmp_path / "report.html").read_text("utf-8")


def test_only_work_that_lasts_logs_its_progress(monkeypatch, caplog):
    times = iter([0, 1, 20, 25, 80])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(times)))
    with caplog.at_level(logging.INFO, "landgauge"), progress.progress_bar("Mapping") as advance:
        for fraction in (0.1, 0.25, 0.3, 1):
            advance(fraction)
    assert caplog.messages == ["Mapping: 25% after 0:00:20", "Mapping: 100% after 0:01:20"]
