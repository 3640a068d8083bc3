import shutil

import numpy as np
import pytest

from landgauge import LandgaugeError
from landgauge.tasks import labels as sources
from landgauge.tasks.classes import read_class_table
from landgauge.tasks.labels import find_labels
from landgauge.tasks.products import PRODUCTS, LabelProduct
from tests.rasters import placed, write, write_shapes
from tests.tasks.sites import COL, ROW, SIDE, box, everything, sample_at, stripes, three_swaths, write_labels


def first_row(task, across=0):
    return task.label(sample_at(task, across))[0].tolist()


def names(task):
    return [each.name for each in task.description.classes]


def table(folder, text):
    (folder / "classes.csv").write_text(text, "utf-8")
    return folder / "classes.csv"


@pytest.mark.parametrize(
    ("product", "name", "codes", "expected", "count"),
    [
        ("cdl", "2015_30m_cdls.tif", (75, 225, 238, 4, 176, 0, 5, 36), [0, 10, 6, 11, 255, 255, 2, 9], 12),
        ("clcd", "CLCD_v01_2015_albert.tif", (1, 2, 4, 5, 6, 7, 8, 8), [0, 1, 2, 3, 4, 5, 6, 6], 7),
        (
            "nlcd",
            "nlcd_2015_land_cover_l48_20210604.tif",
            (11, 12, 24, 41, 52, 82, 90, 95),
            [0, 1, 5, 7, 10, 13, 14, 15],
            16,
        ),
    ],
)
def test_segmentation_products_have_the_papers_classes(tmp_path, make, product, name, codes, expected, count):
    task = make(write_labels(tmp_path / name, stripes(*codes)), product=product)
    assert (first_row(task), len(names(task))) == (expected, count)
    assert sample_at(task, 0).label_path == f"labels/32631_{COL}_{ROW}/{product}_2015.tif"
    assert (task.path / f"{product}_static.parquet").is_file()


@pytest.mark.parametrize(
    ("product", "name", "cell", "present", "count"),
    [
        (
            "corine",
            "U2018_CLC2018_V2020_20u1.tif",
            stripes(2, 32, 44, -128, 48, 49, 50, 50, dtype="int8"),
            [0, 11, 18],
            19,
        ),
        ("corine", "clc2018.tif", stripes(112, 333, 523, 124, dtype="int16"), [0, 11, 18], 19),
        ("isdasoil", "sol_texture.class_m_30m_0..20cm_2001..2017.tif", stripes(1, 2, 9, 12), [0, 5, 7], 8),
    ],
)
def test_multilabel_products(tmp_path, make, product, name, cell, present, count):
    task = make(write_labels(tmp_path / name, cell), product=product)
    label = task.label(sample_at(task, 0))
    assert (np.flatnonzero(label).tolist(), label.shape, label.dtype) == (present, (count,), np.float32)


def test_forest_loss_counts_only_between_the_two_years(tmp_path, make):
    write_labels(
        tmp_path / "gfc" / "Hansen_GFC-2020-v1.8_lossyear_50N_000E.tif", stripes(0, 3, 5, 6, 7, 8, 9, 20), nodata=0
    )
    write_labels(tmp_path / "gfc" / "Hansen_GFC-2020-v1.8_treecover2000_50N_000E.tif", stripes(100))
    task = make(
        tmp_path / "gfc", three_swaths(dates=("2005-06-01", "2008-06-01", "2009-06-01", "2024-06-01")), product="gfc"
    )
    pairs = {tuple(day.year for day in each.dates): task.label(each)[0].tolist() for each in everything(task)}
    assert pairs == {(2005, 2008): [0, 0, 255, 1, 1, 255, 0, 0], (2005, 2009): [0, 0, 255, 1, 1, 1, 255, 0]}


def test_the_summary_counts_what_each_filter_drops(tmp_path, make):
    cells = np.tile(stripes(1, 5), (2, 10))
    cells[:8, :8], cells[:8, 32:40], cells[:8, 64:72] = 176, stripes(1, *[176] * 7), 1
    task = make(write_labels(tmp_path / "2015_30m_cdls.tif", cells, (1, 1)), product="cdl")
    assert task.description.dropped == {"no labelled pixel": 1, "background": 1, "low entropy": 1}
    assert len(everything(task)) == len(list(task.path.glob("labels/*"))) == 9


def test_rare_classes_become_background_and_sparse_labels_stay(tmp_path, make):
    cells = np.tile(stripes(1, 2, 0, 0, 0, 0, 0, 0), (2, 10))
    cells[0, 7] = 3  # 1 of 193 labelled pixels
    labels = write_labels(tmp_path / "a.tif", cells, (1, 1), nodata=0)
    task = make(labels)
    assert (names(task), first_row(task), len(everything(task))) == (["1", "2"], [0, 1, *[255] * 6], 12)
    assert first_row(make(labels, min_class_share=0))[-1] == 2


def test_a_class_table_names_merges_and_leaves_out(tmp_path, make):
    classes = table(tmp_path, "Code;Class name;Color\n7;Wald;#102030\n3;cloud-free $;\n9;wald;\n4;Ignore;\n")
    task = make(write_labels(tmp_path / "a.tif", stripes(0, 3, 4, 7, 9, 9, 9, 9)), classes=classes)
    assert (names(task), first_row(task)) == (["cloud-free $", "Wald"], [255, 0, 255, 1, 1, 1, 1, 1])
    assert (task.description.classes[1].code, task.description.classes[1].colour) == (7, (16, 32, 48))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,corn\n2,rice\n", "headings value and name"),
        ("value,name\n1,corn\n1,rice\n", "line 3.*already 'corn'"),
        ("value,name\n1.5,corn\n", "line 2.*whole number"),
        ("value,name\n1,\n", "no name"),
        ("value,name,colour\n1,corn,yellow\n", "#rrggbb"),
    ],
)
def test_faulty_class_tables(tmp_path, text, message):
    with pytest.raises(LandgaugeError, match=f"classes.csv.*{message}"):
        read_class_table(table(tmp_path, text))


@pytest.mark.parametrize(("codes", "expected"), [((0, 1, 255, 255), [0, 1, 255, 255]), ((0, 255, 0, 0), [0, 1, 0, 0])])
def test_change_masks(tmp_path, make, codes, expected):
    rows = three_swaths(dates=("2000-03-17", "2003-02-06"))
    task = make(write_labels(tmp_path / "mask.tif", stripes(*codes)), rows, horizon="change")
    assert (task.description.kind, first_row(task)[::2]) == ("change", expected)


def test_measurements_are_averaged_without_their_fill(tmp_path, make):
    fine = np.tile(np.array([[10.5, 20.5, -9999, -9999], [30.5, -9999, -9999, -9999]], "float32"), (16, 40))
    path = write(tmp_path / "agb.tif", fine, transform=placed(15, COL * SIDE, ROW * SIDE), nodata=-9999, unit="t/ha")
    task = make(path)
    assert (task.description.kind, task.description.unit) == ("regression", "t/ha")
    np.testing.assert_allclose(first_row(task)[:2], [20.5, np.nan], rtol=1e-6)


def test_polygons_label_the_pixels_whose_centres_they_hold(tmp_path, make):
    shapes = [box(-5, 0, 5.55, 2), box(0.4, 0, 0.35, 2), box(1, 0, 20, 2), box(0.9, 0, 0.1, 2)]
    fields = {"crop": ["wheat", "Maize", "maize", "ignore"], "area": [1, 2, 3, 4]}
    task = make(write_shapes(tmp_path / "fields.gpkg", shapes, fields=fields))
    assert (names(task), first_row(task)) == (["maize", "wheat"], [1, 1, 1, 255, 0, 0, 255, 255])


@pytest.mark.parametrize(
    ("shapes", "classes"),
    [
        ([box(0, 0, 5, 2), box(5, 0, 5, 2)], ["road; tree", "road"]),
        ([box(0, 0, 10, 2), box(0, 0, 5, 2)], ["road", "tree"]),
    ],
    ids=["listed", "overlapping"],
)
def test_polygons_of_several_classes_are_multilabel(tmp_path, make, shapes, classes):
    task = make(write_shapes(tmp_path / "tiles.gpkg", shapes, fields={"class": classes}))
    assert [task.label(sample_at(task, across)).tolist() for across in (4, 5)] == [[1, 1], [1, 0]]


def test_polygons_are_matched_by_their_own_years(tmp_path, make):
    fields = {"yield": [3.5, 6.25], "year": [2014, 2015]}
    path = write_shapes(tmp_path / "yields.gpkg", [box(0, 0, 10, 2)] * 2, fields=fields)
    task = make(path, three_swaths(dates=("2014-06-01", "2015-06-01")))
    assert {(each.dates[0].year, task.label(each).mean()) for each in everything(task)} == {(2014, 3.5), (2015, 6.25)}


@pytest.mark.parametrize(
    ("name", "cell", "across", "options", "message"),
    [
        ("far_2015.tif", stripes(1, 2), 500, {}, r"far_2015.tif \(x 600000.*does not overlap.*longitude 2.7"),
        ("a_2015.tif", stripes(11, 13), 0, {"product": "nlcd"}, "a_2015.tif holds the code 13, which nlcd"),
        ("a_2015.tif", stripes(1, 7), 0, {"classes": "value,name\n1,corn\n"}, "code 7, which.*classes.csv.*ignore"),
        ("undated.tif", stripes(1, 5), 0, {"product": "cdl"}, "which year.*undated.tif.*2014 to 2015.*--year"),
        ("a_2009.tif", stripes(1, 2), 0, {}, "is of 2009, and.*2014 to 2015"),
        ("a_2015.tif", stripes(1), 0, {}, "one class"),
        ("a_2015.tif", stripes(1), 0, {"product": "cdl"}, "low entropy: 12.*--min-entropy"),
        ("a_2015.tif", stripes(1.5, 2, dtype="float32"), 0, {"kind": "segmentation"}, "fractions"),
        ("a.tif", stripes(0, 1, 2, 3), 0, {"horizon": "change"}, "0 for unchanged and one other"),
        ("a_2015.tif", stripes(1, 2), 0, {"frames": 4}, "--horizon short"),
        ("a_2015.tif", stripes(1, 2), 0, {"horizon": "short", "frames": 65}, "--frames is 65.*1 to 64"),
        ("a_2015.tif", stripes(1, 2), 0, {"buffer": 1_000_001}, "--buffer is 1000001"),
        ("a_2015.tif", stripes(1, 2), 0, {"year": 2201}, "1900 to 2200"),
        ("a_2015.tif", np.stack([stripes(1, 5)] * 3), 0, {"product": "cdl"}, "3 bands"),
        ("a_2015.tif", stripes(1, 2), 0, {"product": "modis"}, "Choose from cdl"),
        ("a_2015.tif", stripes(1, 2), 0, {"test_area": "10,10,11,11"}, "--test-area.*no labelled cell"),
    ],
)
def test_bad_labels_are_explained_and_leave_nothing(tmp_path, make, name, cell, across, options, message):
    options = options | ({"classes": table(tmp_path, options["classes"])} if "classes" in options else {})
    with pytest.raises(LandgaugeError, match=message):
        make(
            write_labels(tmp_path / name, cell, across=across),
            three_swaths(dates=("2014-06-01", "2015-06-01")),
            **options,
        )
    assert not list(tmp_path.glob("*task*"))


def test_a_product_is_read_inside_its_zip(tmp_path, make):
    write_labels(tmp_path / "delivered" / "2015_30m_cdls.tif", stripes(1, 5))
    task = make(shutil.make_archive(tmp_path / "download", "zip", tmp_path / "delivered"), product="cdl")
    assert first_row(task)[::4] == [10, 2]


def test_the_change_among_named_polygons_is_never_guessed(tmp_path, make):
    shapes, rows = (
        [box(0, 0, 4.5, 2), box(4.5, 0, 4, 2), box(8.5, 0, 2, 2)],
        three_swaths(dates=("2014-06-01", "2015-06-01")),
    )
    classes = table(tmp_path, "value,name,ignore\n1,burnt,\n2,unburnt,no\n3,cloud,yes\n")
    fire = write_shapes(tmp_path / "fire.gpkg", shapes, fields={"class": ["Burnt", "unburnt", "cloud"]})
    task = make(fire, rows, horizon="change", classes=classes)
    assert (first_row(task, 4)[::4], first_row(task, 8)[::4]) == ([1, 0], [0, 255])
    with pytest.raises(LandgaugeError, match="which of a and b is the change"):
        make(write_shapes(tmp_path / "b.gpkg", shapes, fields={"class": ["a", "b", "a"]}), rows, horizon="change")


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ((1, 2, -9999, 2), ["1", "2"]),
        ((0, 1, 255, 1), ["0", "1"]),
        ((11, 41, 255, 41), ["11", "41"]),
        ((0, 255, 0, 0), ["0", "255"]),
        ((0, 127, 255, 0), ["0", "127", "255"]),
    ],
)
def test_undeclared_fill_is_no_class(tmp_path, make, codes, expected):
    assert names(make(write_labels(tmp_path / "a.tif", stripes(*codes, dtype="int16")))) == expected


def test_a_task_holds_254_classes(tmp_path, make):
    codes = np.arange(1000, 1256, dtype="int16").reshape(16, 16)
    full, over = (write_labels(tmp_path / f"{most}.tif", codes.clip(max=999 + most), (1, 5)) for most in (254, 255))
    assert len(names(make(full, min_class_share=0))) == 254
    with pytest.raises(LandgaugeError, match="255 classes"):
        make(over)


def test_whole_numbers_with_a_scale_are_measurements(tmp_path, make):
    task = make(write_labels(tmp_path / "heights.tif", stripes(150, 2000, dtype="int16"), scale=0.01))
    assert (task.description.kind, first_row(task)[::4]) == ("regression", pytest.approx([1.5, 20]))


def test_a_fraction_is_never_cut_to_a_code(tmp_path, make, monkeypatch):
    cells = np.tile(stripes(1, 2, dtype="float32"), (2, 10))
    cells[-1, -1] = 1.5
    monkeypatch.setattr(sources, "_PROBED_CELLS", 1)
    with pytest.raises(LandgaugeError, match="fractions"):
        make(write_labels(tmp_path / "a.tif", cells, (1, 1)))


def test_a_polygon_of_minus_9999_is_no_measurement(tmp_path, make):
    shapes = [box(0, 0, 0.5, 2), box(0.5, 0, 10, 2)]
    task = make(write_shapes(tmp_path / "a.gpkg", shapes, fields={"yield": [-9999, 2.5]}))
    np.testing.assert_array_equal(first_row(task)[::4], [np.nan, 2.5])


def test_names_are_not_taken_for_a_products_codes(tmp_path, make):
    path = write_shapes(tmp_path / "a.gpkg", [box(0, 0, 0.5, 2), box(0.5, 0, 10, 2)], fields={"crop": ["rice", "hay"]})
    with pytest.raises(LandgaugeError, match="'hay', not the codes of cdl"):
        make(path, product="cdl")


def test_a_product_is_added_by_declaring_it(tmp_path, make, monkeypatch):
    declared = LabelProduct(
        "worldcover", "segmentation", {"trees": [10, 95], "crops": [40]}, fill=(0,), background=(80,)
    )
    monkeypatch.setitem(PRODUCTS, declared.name, declared)
    task = make(write_labels(tmp_path / "cover_2015.tif", stripes(95, 40, 80, 0)), product="worldcover")
    assert (names(task), first_row(task)[::2]) == (["trees", "crops"], [0, 1, 255, 255])


@pytest.mark.parametrize(
    ("product", "labels", "other"),
    [
        ("nlcd", "nlcd_2015_land_cover_l48.tif", "nlcd_2001_2019_change_index_l48.tif"),
        ("gfc", "Hansen_GFC2015_lossyear_50N_000E.tif", "Hansen_GFC2015_loss_50N_000E.tif"),
    ],
)
def test_a_providers_other_layers_are_left_out(tmp_path, product, labels, other):
    for name in (labels, other):
        (tmp_path / name).touch()
    assert find_labels(tmp_path / "*.tif", PRODUCTS[product]) == [tmp_path / labels]
