import datetime as dt

import numpy as np
import pytest

from landgauge import LandgaugeError
from tests.tasks.sites import everything, sample_at, stripes, swath, three_swaths, write_labels

MONTHS = tuple(f"2015-{month:02}-01" for month in range(1, 11))


def write_times(folder, *times):
    """The first label is class 0 in the first column of each cell, the second in the second, and so on."""
    return [
        write_labels(folder / f"a_{time}.tif", stripes(*np.where(np.arange(8) == at, 1, 2)))
        for at, time in enumerate(times)
    ]


def pairings(task):
    return {(*map(str, each.dates), int(task.label(each)[0].argmin())) for each in everything(task)}


def test_an_image_takes_the_label_of_its_year(tmp_path, make):
    task = make(write_times(tmp_path, 2014, 2015), three_swaths(dates=("2013-06-01", "2014-12-31", "2015-01-01")))
    assert pairings(task) == {("2014-12-31", 0), ("2015-01-01", 1)}
    assert task.description.dropped["no label of its time"] == 12


def test_dated_labels_go_to_their_own_images_or_else_to_the_nearest(tmp_path, make):
    labels, rows = write_times(tmp_path, "2015-01-01", "20150401"), three_swaths(dates=MONTHS[:4])
    own = {("2015-01-01", 0), ("2015-04-01", 1)}
    assert pairings(make(labels, rows)) == own
    assert pairings(make(labels, rows, match="year")) == own | {("2015-02-01", 0), ("2015-03-01", 1)}


@pytest.mark.parametrize("name", ["U2018_CLC{}_V2020.tif", "CLC2018_CLC{}_V2018_20.tif"])
def test_corine_labels_the_six_years_up_to_its_own(tmp_path, make, name):
    labels = [write_labels(tmp_path / name.format(year), stripes(code, 44)) for year, code in ((2006, 1), (2012, 3))]
    task = make(labels, three_swaths(dates=("2001-06-01", "2006-06-01", "2007-06-01", "2013-06-01")), product="corine")
    assert {(each.dates[0].year, task.label(each).argmax()) for each in everything(task)} == {
        (2001, 0),
        (2006, 0),
        (2007, 1),
    }


def test_a_short_sample_holds_the_frames_of_its_year(tmp_path, make):
    labels, dates = write_times(tmp_path, 2014, 2015), ("2014-06-01", *MONTHS[:2])
    task = make(labels, three_swaths(dates=dates), horizon="short")
    assert (pairings(task), task.description.dropped["one observation"]) == ({(*MONTHS[:2], 1)}, 12)
    assert pairings(make(labels[0], three_swaths(dates=dates), horizon="short", match="any")) == {(*dates, 0)}


def test_short_frames_are_even_for_scoring_and_drawn_for_training(tmp_path, make):
    task = make(write_times(tmp_path, 2015), three_swaths(dates=MONTHS), horizon="short")
    sample, rng = sample_at(task, 0), np.random.default_rng(0)
    assert [task.frames(sample, count) for count in (1, 3, 12)] == [[4], [0, 4, 9], list(range(10))]
    drawn = [task.frames(sample, 3, rng) for _ in range(30)]
    assert all(a < b < c for a, b, c in drawn)
    assert set(np.ravel(drawn)) == set(range(10))


def test_the_frame_of_a_dated_label_is_always_scored(tmp_path, make):
    task = make(write_times(tmp_path, "2015-07-01"), three_swaths(dates=MONTHS), horizon="short")
    assert [task.frames(sample_at(task, 0), count) for count in (1, 3)] == [[6], [0, 6, 9]]


def test_a_forecast_sees_only_earlier_years(tmp_path, make):
    dates = ("2011-06-01", "2012-06-01", "2014-12-31", "2015-01-01")
    rows = three_swaths(dates=dates) + swath(2, 0, 1, 1, dates=dates[2:])
    task = make(write_times(tmp_path, 2013, 2015, 2018), rows, horizon="long")
    sample = sample_at(task, 0)
    assert (pairings(task), sample.label_date.year) == ({(*dates[:3], 1)}, 2015)
    assert task.frames(sample, 2) == task.frames(sample, 2, np.random.default_rng(0)) == [1, 2]


def test_crop_forecasts_count_almonds_among_other_crops(tmp_path, make):
    labels = write_labels(tmp_path / "2016_30m_cdls.tif", stripes(75, 3))
    task = make(labels, three_swaths(dates=MONTHS[:2]), product="cdl", horizon="long")
    assert (len(task.description.classes), task.label(sample_at(task, 0))[0, ::4].tolist()) == (11, [10, 0])


def test_a_change_mask_must_say_which_dates_it_compares(tmp_path, make):
    rows = three_swaths(dates=MONTHS[:3])
    with pytest.raises(LandgaugeError, match=r"which two dates.*mask.tif"):
        make(write_labels(tmp_path / "mask.tif", stripes(0, 1)), rows, horizon="change")
    named = write_labels(tmp_path / "mask_2015-02-01_2015-03-01.tif", stripes(0, 1))
    surveyed = write_labels(tmp_path / "mask_20150210_20150220.tif", stripes(0, 1))
    assert {each.dates[1].month for each in everything(make(surveyed, rows, horizon="change"))} == {3}
    for labels, dates in ((named, None), (tmp_path / "mask.tif", "2015-02/")):
        task = make(labels, rows, horizon="change", dates=dates)
        assert {each.dates for each in everything(task)} == {(dt.date(2015, 2, 1), dt.date(2015, 3, 1))}


@pytest.mark.parametrize(
    ("name", "year", "latest"),
    [
        ("Hansen_GFC-2015-v1.3_lossyear.tif", None, 2016),
        ("Hansen_GFC2015_lossyear.tif", None, 2015),  # version 1.2, which ends with 2014
        ("lossyear.tif", 2014, 2015),
    ],
)
def test_forest_loss_says_nothing_of_the_years_after_its_map(tmp_path, make, name, year, latest):
    rows = three_swaths(dates=[f"{each}-06-01" for each in (2005, 2015, 2016, 2017)])
    task = make(write_labels(tmp_path / name, stripes(0, 7)), rows, product="gfc", year=year)
    assert max(each.dates[1].year for each in everything(task)) == latest


def test_a_map_of_forest_loss_must_tell_its_last_year_where_that_matters(tmp_path, make):
    rows = three_swaths(dates=("2005-06-01", "2014-06-01"))  # the first release ends with 2012
    with pytest.raises(LandgaugeError, match=r"last year.*lossyear.tif.*--year"):
        make(write_labels(tmp_path / "lossyear.tif", stripes(0, 7)), rows, product="gfc")


def test_too_many_pairs_of_images(tmp_path, make, monkeypatch):
    monkeypatch.setattr("landgauge.tasks.build._MAX_PAIRS", 12 * 3 - 1)
    rows = three_swaths(dates=("2005-06-01", "2010-06-01", "2015-06-01"))
    with pytest.raises(LandgaugeError, match=r"pairs of images.*--dates"):
        make(write_labels(tmp_path / "lossyear.tif", stripes(0, 7)), rows, product="gfc", year=2020)
