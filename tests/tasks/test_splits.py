import datetime as dt
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyproj import Transformer

import landgauge
from landgauge import LandgaugeError
from landgauge.archive.cells import CellGeometry, CellGrid
from landgauge.tasks.audit import find_leaks
from landgauge.tasks.definition import SPLITS, Separation, TaskDefinition
from landgauge.tasks.split import SplitSamples, SplitSettings, assign_splits, swath_members
from tests.rasters import write_shapes
from tests.tasks.sites import COL, ROW, ZONE, box, everything, places, stripes, swath, three_swaths, write_labels

BORDERS = [(6, 50, 32631, 32632), (180, 66, 32660, 32601), (180, -17, 32760, 32701), (33, 0, 32636, 32736)]
rectangles = st.tuples(st.integers(0, 1), *[st.integers(-9, 9)] * 2, st.integers(1, 3), st.integers(1, 6))


def cell_at(lon, lat, zone):
    x, y = Transformer.from_crs(4326, zone, always_xy=True).transform(lon, lat)
    return int(x // 3840), int(y // 3840) + 1


def audited(rows, separation=None, horizon="static"):
    description = TaskDefinition(name="a", kind="segmentation", horizon=horizon, frames=1, separation=separation)
    return find_leaks(description, pa.Table.from_pylist(rows), "a")


def as_split(split, rows):
    return [row | {"split": split} for row in rows]


@settings(max_examples=12)
@given(st.sampled_from(BORDERS), st.lists(rectangles, max_size=9), st.sampled_from([None, 0, 6000]), st.integers(0, 99))
def test_the_audit_passes_every_split_and_catches_every_planted_leak(border, layout, buffer_m, seed):
    lon, lat, *zones = border
    origins = [cell_at(lon, lat, zone) for zone in zones]
    rows = [
        row
        for day, (side, *shape) in enumerate([(0, -1, -5, 2, 11), *layout], 1)
        for row in swath(*shape, zone=zones[side], origin=origins[side], dates=[f"2015-06-{day:02}"])
    ]
    catalog = pa.Table.from_pylist(rows)
    ground, owners = CellGeometry.of(catalog, CellGrid())
    samples = SplitSamples(owners, np.zeros(len(rows)), np.zeros(len(rows)), np.ones((len(rows), 1)))
    members = np.stack([owners, swath_members(catalog)[1]])
    splits, separation = assign_splits(ground, members, samples, SplitSettings(seed, buffer_m), "a", [])
    rows = [row | {"split": split} for row, split in zip(rows, splits.tolist(), strict=True) if split in SPLITS]
    assert {row["split"] for row in rows} == {"train", "val", "test"}
    assert audited(rows, separation)["leaks"] == []

    trained = [row for row in rows if row["split"] == "train"]
    victim = trained[seed % len(trained)]
    zone, col, row = victim["epsg"], victim["col"], victim["row"]
    other = zones[zone == zones[0]]
    centre = Transformer.from_crs(zone, 4326, always_xy=True).transform((col + 0.5) * 3840, (row - 0.5) * 3840)
    plants = {
        "share 1 cell": {"scenes": ["new"]},
        "overlap on the ground": {"uid": "{}:{}:{}".format(other, *cell_at(*centre, other)), "scenes": ["new"]},
    }
    if "test" not in separation.cut:
        plants["share 1 scene"] = {"uid": "32620:100:100"}
    if separation.buffer_m:
        plants["train and test"] = {"uid": f"{zone}:{col + 1}:{row + 1}", "scenes": ["new"]}
    for leak, plant in plants.items():
        assert leak in " ".join(audited([*rows, victim | plant | {"split": "test"}], separation)["leaks"])


def test_the_audit_measures_between_edges_on_the_ground():
    train, test = (swath(*at, 1, 1, origin=(130, 100)) for at in ((0, 0), (4, 5)))
    (pair,) = audited(as_split("train", train) + as_split("test", test))["pairs"]
    assert pair["distance_m"] == pytest.approx(5 * 3840 / 0.9996, abs=1)  # 3 by 4 cells, on the central meridian


def test_the_audit_finds_frames_that_a_forecast_may_not_see():
    rows = [row | {"label_date": dt.date(2015, 7, 2)} for row in swath(dates=("2014-12-31", "2015-01-01"))]
    result = audited(as_split("train", rows), Separation(), "long")
    assert (result["passed"], result["late_frames"]) == (False, 4)


@pytest.fixture
def labels(tmp_path):
    return write_labels(tmp_path / "a_2015.tif", stripes(1, 2), (14, 80))


def test_whole_swaths_are_split_alike_in_every_task_of_an_archive(tmp_path, make, labels):
    rows = [row for across in range(0, 80, 4) for row in swath(across, dates=("2015-05-01", "2015-06-01"))]
    task = make(labels, rows)
    assert Counter(places(task).values()) == {"train": 56, "val": 8, "test": 16}
    assert task.description.separation == Separation(method="components", buffer_m=240)
    other = make(write_labels(tmp_path / "b_2015.tif", stripes(3, 4, 5, 6), (1, 74)), rows, horizon="short")
    assert places(other).items() < places(task).items()
    assert places(make(labels, rows, seed=1)) != places(task)


def test_one_site_is_cut_into_blocks_that_keep_most_cells_and_every_class(tmp_path, make):
    cells = np.tile(stripes(1, 2), (9, 9))
    cells[:16] = 3  # only along the northern edge
    task = make(write_labels(tmp_path / "b.tif", cells, (1, 1)), swath(0, 0, 9, 9))
    result = landgauge.audit(task.path)
    assert (result["passed"], result["missing_classes"]) == (True, {})
    assert min(pair["distance_m"] for pair in result["pairs"]) >= 240
    assert len(places(task)) > 0.6 * 81
    assert any("spatial blocks" in note for note in task.description.notes)


def test_a_tiny_site_keeps_its_cells_and_parts_its_labels(make, labels):
    task = make(labels, swath(0, 0, 3, 2))
    pixels = {split: [] for split in ("train", "val", "test")}
    for sample in everything(task):
        _, col, row = map(int, sample.uid.split(":"))
        pixels[sample.split] += list(np.argwhere(task.label(sample) != 255) + np.array([-8 * row, 8 * col]))
    assert len(places(task)) == 6
    assert len(pixels["test"]) == 64 * len(task.samples("test"))
    for one, other in (("train", "val"), ("train", "test"), ("val", "test")):
        assert np.abs(np.array(pixels[one])[:, None] - pixels[other]).max(axis=-1).min() >= 2


@pytest.mark.parametrize(("shape", "options"), [((2, 1), {}), ((3, 2), {"buffer": 500})])
def test_no_split_is_ever_empty(make, labels, shape, options):
    with pytest.raises(LandgaugeError, match=r"too few or too close.*--size"):
        make(labels, swath(0, 0, *shape), **options)


def test_the_test_area_is_the_test_and_val_is_cut_from_the_rest(tmp_path, make, labels):
    area = write_shapes(tmp_path / "area.gpkg", [box(19, -1, 9, 9)])
    task = make(labels, swath(0, 0, 7, 7) + swath(20, 0, 7, 7), test_area=area)
    assert {each.uid for each in task.samples("test")} == {row["uid"] for row in swath(20, 0, 7, 7)}
    assert (task.splits, task.description.separation.cut) == (("train", "val", "test"), ("val",))


def test_a_test_area_inside_a_swath_is_buffered(tmp_path, make, labels):
    task = make(labels, swath(0, 0, 12, 6), test_area=write_shapes(tmp_path / "area.gpkg", [box(0, 0, 2.2, 6)]))
    assert [places(task).get(f"{ZONE}:{COL + across}:{ROW}") for across in range(3)] == ["test", "test", None]
    assert landgauge.audit(task.path)["passed"]


def test_corine_has_four_test_settings(tmp_path, make):
    rows = [row for across in range(0, 80, 8) for row in swath(across, 0, 5, 6, dates=("2010-06-01", "2015-06-01"))]
    maps = [write_labels(tmp_path / f"CLC{year}.tif", stripes(1, 44), (6, 80)) for year in (2012, 2018)]
    task = make(maps, rows, product="corine")
    years = {split: {each.dates[0].year for each in task.samples(split)} for split in task.splits}
    assert years == {split: {2010} for split in ("train", "val", "test", "ood_space_test")} | {
        "ood_temp_test": {2015},
        "ood_all_test": {2015},
    }
    cells = {split: {each.uid for each in task.samples(split)} for split in task.splits}
    assert (cells["test"], cells["ood_space_test"]) == (cells["ood_temp_test"], cells["ood_all_test"])
    result = landgauge.audit(task.path)
    shared = {tuple(pair["splits"]): pair["shared_scenes"] for pair in result["pairs"]}
    assert (result["passed"], shared["train", "ood_space_test"], shared["train", "test"] > 0) == (True, 0, True)


def test_forest_loss_is_tested_on_other_continents(tmp_path, make):
    dates = ("2005-06-01", "2010-06-01")
    rows = three_swaths(dates=dates) + swath(12, dates=dates, region="AF") + swath(16, dates=dates, region="AC")
    task = make(write_labels(tmp_path / "lossyear.tif", stripes(0, 7), (2, 18)), rows, product="gfc")
    assert task.splits == ("train", "val", "test", "ood_test")
    assert {each.uid for each in task.samples("ood_test")} == {row["uid"] for row in swath(12)}
    assert task.description.dropped["outside the benchmark's regions"] == 4


def test_of_two_sites_the_same_is_the_test_whatever_the_labels(tmp_path, make):
    rows, tested = swath(0, 0, 5, 5) + swath(8, 0, 5, 5), []
    for across in (0, 8):
        cells = np.tile(stripes(1, 2), (5, 13))
        cells[:16, 8 * across : 8 * across + 40] = 3  # a class that only one site could teach
        task = make(write_labels(tmp_path / f"{across}.tif", cells, (1, 1)), rows)
        tested.append({each.uid for each in task.samples("test")})
    assert tested[0] == tested[1]
    assert len(tested[0]) == 25


def test_a_buffer_that_joins_too_many_cells():
    cols, rows = np.indices((63, 71)).reshape(2, -1)  # 4,473 cells make 10,001,628 pairs
    with pytest.raises(LandgaugeError, match=r"10,000,000 pairs.*--buffer"):
        CellGeometry(CellGrid(), np.full(len(cols), ZONE), cols + 100, rows).neighbours(1e6)
