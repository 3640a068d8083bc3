"""A task's model maps from dates like its training's, so that its map agrees with its scores. The land is simulated."""

import datetime as dt
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import rasterio

import landgauge
from landgauge import LandgaugeError
from landgauge.archive.cells import Cell
from landgauge.models.spec import Timing, read_spec
from landgauge.simulation.time_series import SimulatedLand
from landgauge.tasks.task import IGNORE
from landgauge.temporal.map_dates import choose_dates, parse_target_date
from tests.rasters import placed, read_band, write, write_scene

SAMPLES = Path(__file__).parents[1] / "stored/format-1"
RELEASED = SAMPLES / "cover.safetensors"
GRID = placed(30, 480_000, 4_800_000)
day = dt.date.fromisoformat


@pytest.fixture(scope="module")
def years(series, tmp_path_factory):
    """The series, and two later years with winter scenes, which no archive or model has seen."""
    folder = shutil.copytree(series / "scenes", tmp_path_factory.mktemp("years") / "scenes")
    land = SimulatedLand.simulate((128, 128), seed=7)
    for date in map(day, ("2006-01-20", "2006-05-10", "2006-08-08", "2007-03-01", "2007-12-06")):
        numbers = (land.reflectance(date, np.array([490, 560, 665, 840])) * 1e4).clip(1).astype("uint16")
        write_scene(folder / f"{date}.tif", numbers, transform=GRID)
    return folder


def accuracy_on_test_ground(path, task):
    codes = np.array([each.code for each in task.description.classes])
    right = []
    with rasterio.open(path) as mapped:
        for sample in task.samples("test"):
            cell = task.archive.cells.grid(Cell.parse(sample.uid))
            label = task.label(sample)
            values = mapped.read(1, window=mapped.window(*cell.bounds).round())
            right.append(values[label != IGNORE] == codes[label[label != IGNORE]])
    return np.concatenate(right).mean()


@pytest.mark.parametrize(
    ("horizon", "label", "scenes", "describes"),
    [
        ("static", "2004-08-08", 1, None),
        ("short", "2004-05-10", 2, "2004-05-10"),
        ("long", "2005-08-08", 4, "2005-08-08"),
        ("change", "2003-08-08_2004-08-08", 2, "2004-08-08"),
    ],
)
def test_a_map_agrees_with_evaluate_among_other_years(series, years, tmp_path, horizon, label, scenes, describes):
    covers = [read_band(series / f"labels/cover_{date[:4]}.tif") for date in label.split("_")]
    values = (covers[0] != covers[1]).astype("uint8") if horizon == "change" else covers[0]
    labels = write(tmp_path / f"{label}.tif", values, transform=GRID)
    task, model = tmp_path / "task", tmp_path / "model"
    landgauge.task(series / "archive", labels=labels, output=task, horizon=horizon)
    landgauge.train(task=task, output=model, steps=160, batch_size=4)
    scored = landgauge.evaluate(model, task=task)["metrics"]["task"]["accuracy"]
    result = landgauge.map(years, tmp_path / "map.tif", model=model)
    assert scored > 0.6
    assert accuracy_on_test_ground(tmp_path / "map.tif", landgauge.Task(task)) == pytest.approx(scored, abs=0.03)
    assert [note for note in result["notes"] if f"from {scenes} of 11 scenes" in note]
    assert not [note for note in result["notes"] if "may not hold" in note]
    with rasterio.open(tmp_path / "map.tif") as mapped:
        assert mapped.tags().get("describes") == describes


def choose(horizon, trained, dates, asked=None, keep_all=False, dated=True):
    """Return the dates and the day chosen for a model that learned from (first, last, target), and the notes."""
    description = read_spec(RELEASED)
    target = description.target.model_copy(update={"horizon": horizon, "dated": dated})
    timings = tuple(Timing(first=first, last=last, target=aim) for first, last, aim in trained)
    description = description.model_copy(update={"target": target, "timings": timings})
    scene = landgauge.open_scene(SAMPLES / "scenes/2004-05-10.tif")
    scenes = [replace(scene, acquired=day(date)) for date in dates.split()]
    choice = choose_dates(scenes, RELEASED, description, parse_target_date(asked), keep_all=keep_all)
    return " ".join(str(each.date) for each in choice.scenes), choice.day and str(choice.day), " ".join(choice.notes)


SUMMER = [("2015-05-10", "2015-10-17", "2015-09-15")]
ONE_DAY = [("2015-09-15",) * 3]
FORECAST = [("2013-05-10", "2014-10-17", "2015-09-15")]
PAIR = [("2013-08-08", "2015-08-08", "2015-08-08")]
OWN, NEXT, LATER = "2015-05-10 2015-10-17", "2016-05-01 2016-10-30", "2019-05-20 2019-10-02"


@pytest.mark.parametrize(
    ("horizon", "trained", "dates", "options", "expected"),
    [
        ("short", SUMMER, f"{OWN} {NEXT}", {}, (OWN, "2015-09-15")),
        ("short", SUMMER, f"{NEXT} 2019-01-05 {LATER} 2019-12-20", {}, (LATER, "2019-09-15")),
        ("short", SUMMER, f"{NEXT} 2017-05-01 2017-05-17", {}, (NEXT, "2016-09-15")),  # 2017 has only begun
        ("short", SUMMER, f"2015-10-17 {NEXT}", {}, (NEXT, "2016-09-15")),
        ("short", SUMMER, f"{OWN} {NEXT}", {"asked": 2016}, (NEXT, "2016-09-15")),
        ("short", SUMMER, f"{OWN} {NEXT}", {"asked": "2016-08-30"}, (NEXT, "2016-08-30")),
        ("short", SUMMER, f"{NEXT} 2016-12-06", {"keep_all": True}, (f"{NEXT} 2016-12-06", "2016-09-15")),
        ("short", SUMMER, f"{OWN} {NEXT}", {"dated": False}, (OWN, None)),
        ("short", [("2016-02-29",) * 3], "2017-02-27", {}, ("2017-02-27", "2017-03-01")),
        ("short", [], "2004-05-10 2004-09-10 2005-05-10 2005-12-06", {}, ("2004-05-10 2004-09-10", "2004-09-10")),
        ("static", ONE_DAY, "2015-09-08 2015-09-15 2016-09-15", {}, ("2015-09-15", None)),
        ("static", ONE_DAY, "2018-09-01 2019-02-01 2019-09-20 2020-01-01", {}, ("2019-09-20", None)),
        ("static", ONE_DAY, f"{OWN} {NEXT}", {"asked": "2016-05-05"}, ("2016-05-01", None)),
        ("long", FORECAST, f"2013-05-10 2014-10-17 {OWN}", {}, ("2013-05-10 2014-10-17", "2015-09-15")),
        ("long", FORECAST, f"{OWN} {NEXT}", {}, (f"{OWN} {NEXT}", "2017-09-15")),
        ("long", FORECAST, f"2013-05-10 2014-10-17 {OWN}", {"asked": 2016}, (f"2014-10-17 {OWN}", "2016-09-15")),
        ("long", FORECAST, f"2014-10-17 {OWN}", {"keep_all": True}, (f"2014-10-17 {OWN}", "2016-09-15")),
        ("change", PAIR, "2017-08-01 2018-08-01 2019-03-01 2019-08-20", {}, ("2017-08-01 2019-08-20", None)),
        ("change", PAIR, LATER, {}, (LATER, None)),
    ],
)
def test_the_dates_chosen(horizon, trained, dates, options, expected):
    assert choose(horizon, trained, dates, **options)[:2] == expected


def test_another_season_is_mapped_with_a_warning():
    dates, _, notes = choose("static", ONE_DAY, "2019-02-01")
    assert dates == "2019-02-01" and "differ in season" in notes


@pytest.mark.parametrize(
    ("asked", "message"),
    [(2021, "no dates like those for --target-date 2021"), ("May", "YYYY-MM-DD"), ("0001", "1900 to 2200")],
)
def test_a_target_that_cannot_be_mapped(asked, message):
    with pytest.raises(LandgaugeError, match=message):
        choose("short", SUMMER, OWN, asked)


def test_a_static_mosaic_keeps_tiles_of_other_days(tmp_path):
    description = read_spec(RELEASED)
    target = description.target.model_copy(update={"horizon": "static"})
    description = description.model_copy(update={"target": target})  # its ground lists 2004-09-10
    scenes = []
    for date, west in (("2004-09-10", 480_000), ("2004-09-20", 480_000), ("2004-09-25", 480_600)):
        values = np.full((4, 20, 20), 900, "uint16")
        path = write_scene(tmp_path / f"{date}.tif", values, transform=placed(30, west, 4_800_000))
        scenes.append(landgauge.open_scene(path))
    kept = choose_dates(scenes, RELEASED, description, None, keep_all=False).scenes
    assert [str(scene.date) for scene in kept] == ["2004-09-10", "2004-09-25"]


def test_a_released_model_leaves_out_other_years(tmp_path):
    scenes = shutil.copytree(SAMPLES / "scenes", tmp_path / "scenes")
    landgauge.map(scenes, tmp_path / "own.tif", model=RELEASED)
    for month, source in (("01", "07"), ("12", "05")):
        with rasterio.open(scenes / f"2004-{source}-10.tif") as file:
            write_scene(scenes / f"2005-{month}-10.tif", file.read(), transform=file.transform)
    landgauge.map(scenes, tmp_path / "more.tif", model=RELEASED)
    np.testing.assert_array_equal(read_band(tmp_path / "more.tif"), read_band(tmp_path / "own.tif"))


def test_a_target_date_needs_the_model_of_a_task(tmp_path):
    with pytest.raises(LandgaugeError, match="--target-date is for the model of a task"):
        landgauge.map(SAMPLES / "scene.tif", tmp_path / "map.tif", target_date=2015)
