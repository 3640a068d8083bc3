import inspect
import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from rasterio.shutil import copy

import landgauge
from landgauge.api.functions import COMMANDS
from landgauge.cli.app import ClickCommand, app
from tests.rasters import flat, placed, read, write, write_scene


def run(*arguments, before="pass", cwd=None):
    program = f"{before}; from landgauge.cli import main; main()"
    return subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True, cwd=cwd
    )


def assert_one_message(result, *parts):
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.stderr
    assert all(part in result.stderr for part in parts), result.stderr


@pytest.mark.parametrize("name", app.list_commands(None))
def test_each_command_is_a_function_with_the_same_options(name):
    options = {parameter.name for parameter in ClickCommand(name).params}
    assert options - {"as_json"} == set(inspect.signature(getattr(landgauge, name)).parameters)


def test_work_with_no_model_never_loads_torch(tmp_path, model):
    scene, heights = write_scene(tmp_path / "Forêt [1] a.tif"), write(tmp_path / "heights.tif", flat(20))
    no_torch = "import sys; sys.modules['torch'] = None"
    mapped = run("map", scene, "--height", heights, "-o", tmp_path / "map.tif", "--json", before=no_torch)
    assert json.loads(mapped.stdout)["statistics"]["ndvi"]["mean"] == pytest.approx(0.6)
    for path, text in [(scene, "reflectance"), (tmp_path / "map.tif", "t C/ha"), (model, "compact")]:
        assert text in run("info", path, before=no_torch).stdout
    slow_to_load = "import sys; sys.modules.update(dict.fromkeys(['pyogrio', 'scipy', 'matplotlib', 'pyarrow']))"
    assert run("map", scene, "-o", tmp_path / "indices.tif", before=slow_to_load).returncode == 0
    assert "Reading scenes:" in run("map", "--help", before="import sys; sys.modules['numpy'] = None").stdout


def test_info_names_the_options_for_what_it_cannot_know(tmp_path):
    result = landgauge.info(write(tmp_path / "scene.tif", flat(1, 2, 3, 4)))
    assert (result["unit"], result["variables"]) == ("uncalibrated", [])
    assert ["--bands" in result["notes"][-2], "--scale" in result["notes"][-1]] == [True, True]


@pytest.mark.parametrize("kept", [0.0001, 0.6])
def test_a_truncated_file(site, tmp_path, kept):
    copy(site / "scene.tif", tmp_path / "cut.tif", driver="COG")
    whole = (tmp_path / "cut.tif").read_bytes()
    (tmp_path / "cut.tif").write_bytes(whole[: int(len(whole) * kept)])
    assert_one_message(run("map", tmp_path / "cut.tif", "-o", tmp_path / "map.tif"), "cut.tif", "truncated")
    assert [path.name for path in tmp_path.iterdir()] == ["cut.tif"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train --image a b --height c d -o m", {"image": "ab", "height": "cd"}),
        ("evaluate m --image a b --json --height c", {"model": "m", "image": "ab", "height": "c"}),
        ("evaluate --json --image a m", {"model": "m", "image": "a"}),
        ("task -o t r --labels a b", {"archive": "r", "labels": "ab"}),
    ],
)
def test_an_option_takes_all_the_names_from_a_wildcard(line, expected):
    name, *words = line.split()
    given = ClickCommand(name).make_context(name, words).params
    assert {key: "".join(map(str, np.atleast_1d(given[key]))) for key in expected} == expected


@pytest.mark.parametrize(
    "line",
    [
        "map s --height a --height b -o m",
        "map s --height a b -o m",
        "calibrate m --plots a --plots=b -o c",
        "report m --zones a b -o r",
    ],
)
def test_a_second_file_is_never_dropped(line):
    name, *words = line.split()
    with pytest.raises(landgauge.LandgaugeError, match=f"{words[1]} takes one value"):
        ClickCommand(name).make_context(name, words)


def test_what_is_not_one_path_is_refused(tmp_path):
    scene, heights = write_scene(tmp_path / "a.tif"), write(tmp_path / "h.tif", flat(20))
    for given, options, message in [
        (scene, {"model": tmp_path / "m*.safetensors"}, "is a wildcard, where one file"),
        (scene, {"model": [heights, heights]}, r"--model is \[.* Give a value of type str"),
        ([scene, heights], {"height": heights, "variables": "carbon", "scale": 1e-4}, "h.tif has no band known as red"),
    ]:
        with pytest.raises(landgauge.LandgaugeError, match=message):
            landgauge.map(given, tmp_path / "map.tif", **options)


def test_a_wildcard_that_the_shell_left_is_expanded(tmp_path):
    for name, west in (("a [1].tif", 500_000), ("a 2.tif", 500_080)):
        write_scene(tmp_path / name, transform=placed(x=west))
    assert landgauge.map(tmp_path / "a *.tif", tmp_path / "both.tif")["width"] == 16
    assert landgauge.map(tmp_path / "a [1].t*", tmp_path / "one.tif")["width"] == 8


def test_the_demo_runs_offline_and_says_that_it_is_simulated(tmp_path):
    result = run("demo", "--steps", 5, before="import os; os.environ['HF_HUB_OFFLINE'] = '1'", cwd=tmp_path)
    assert "simulated" in result.stdout, result.stderr
    assert len(read(tmp_path / "landgauge-demo" / "map.tif")) == 13
    assert "Stand 1" in (tmp_path / "landgauge-demo" / "report.html").read_text("utf-8")
    assert (tmp_path / "landgauge-demo" / "map.png").stat().st_size > 100_000


def test_a_batch_job_logs_progress_beside_its_json(tmp_path):
    at_once = "import landgauge.progress; landgauge.progress.SECONDS_BETWEEN_LINES = 0"
    done = run("map", write_scene(tmp_path / "a.tif"), "-o", tmp_path / "map.tif", "--json", before=at_once)
    assert json.loads(done.stdout)["width"] == 8
    assert "100% after" in done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Carbon by parcel"),
        ("mop", "Did you mean 'map'?"),
        ("map -o map.tif", "Missing argument 'SCENE...'"),
        ("report map.tif --zones parcels.gpkg", "Missing option '--output'"),
        ("train --steps many", "--steps"),
    ],
)
def test_wrong_usage_exits_with_2(line, message):
    done = CliRunner().invoke(app, line.split())
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("train --no-pretrained", "pretrained", False),
        ("train --freeze", "freeze", True),
        ("train --no-freeze", "freeze", False),
        ("train", "freeze", None),
        ("train --from ~/m", "from_", "~/m"),
        ("map a --aoi -3.5,-2,1,2 --offset -0.1", "aoi", "-3.5,-2,1,2"),
        ("map --offset -0.1 a", "offset", "-0.1"),
        ("report --mask a m --zones z", "map", "m"),
    ],
)
def test_documented_spellings(line, name, value):
    command, *words = line.split()
    assert ClickCommand(command).make_context(command, [*words, "-o", "out"]).params[name] == value


def test_an_interruption_exits_as_a_shell_expects(monkeypatch):
    def interrupt(options):
        raise KeyboardInterrupt

    monkeypatch.setitem(COMMANDS, "audit", COMMANDS["audit"]._replace(run=interrupt))
    assert CliRunner().invoke(app, ["audit", "task"]).exit_code == 130


def test_a_folder_after_demo_gets_a_hint():
    with pytest.raises(landgauge.LandgaugeError, match="a folder goes after -o"):
        CliRunner().invoke(app, ["demo", "my-folder"], catch_exceptions=False)
