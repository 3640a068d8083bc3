from pathlib import Path

import pytest

from landgauge import LandgaugeError
from landgauge.tasks.labels import format_stamp, stamp_of
from landgauge.tasks.products import PRODUCTS
from tests.rasters import write_shapes
from tests.tasks.sites import box, everything, stripes, three_swaths, write_labels

TWO_YEARS = ("2014-06-01", "2015-06-01")


def years_of(task):
    return {sample.dates[0].year for sample in everything(task)}


@pytest.mark.parametrize(
    ("product", "name", "year"),
    [
        ("corine", "g100_clc12_V18_5.tif", "2012"),
        ("corine", "g250_clc00_V18_5.tif", "2000"),
        ("corine", "g100_clc90_V18_5.tif", "1990"),
        ("corine", "g100_06.tif", "2006"),
        ("corine", "clc12_Version_18_5.gpkg", "2012"),
        ("corine", "U2018_CLC2012_V2020_20u1.tif", "2012"),
        ("corine", "CLC2018_CLC2012_V2018_20.tif", "2012"),
        ("nlcd", "nlcd_2006_landcover_2011_edition_2014_10_10.img", "2006"),
        ("nlcd", "NLCD_2016_Land_Cover_L48_20190424.img", "2016"),
        ("nlcd", "Annual_NLCD_LndCov_2023_CU_C1V1.tif", "2023"),
        ("nlcd", "nlcd92.tif", "1992"),
        ("cdl", "2000_30m_cdls.tif", "2000"),
        ("cdl", "CDL_2021_clip_20220315101500_1999.tif", "2021"),
        ("cdl", "cdl_30m_r_ia_2015_utm15.tif", "2015"),
        ("clcd", "CLCD_v01_2019_albert.tif", "2019"),
    ],
)
def test_a_providers_name_gives_its_year_with_or_without_the_product(product, name, year):
    assert format_stamp(stamp_of(Path(name), PRODUCTS[product], {})) == year
    assert format_stamp(stamp_of(Path(name), None, {})) == year


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, "all") for name in ("mask_0_2000", "mask_2000_0", "mask_2000_2000", "mask_1000_2000", "a_224_2016")),
        *((name, "all") for name in ("tile_2010", "r2000_c0", "x2000_y2000", "a_2000x2000", "a_2000m", "epsg2039")),
        ("cover_2015_0_2000", "2015"),
        ("cover_2016_0", "2016"),
        ("cover_2000_1", "2000"),
        ("site_101_2015", "2015"),
        ("lc2000", "2000"),
        ("y2015", "2015"),
        ("built_2000_2010", "2000_2010"),
        ("Hansen_GFC-2020-v1.8_treecover2000_20N_080W", "2000"),
    ],
)
def test_only_a_year_is_taken_for_one(name, expected):
    assert format_stamp(stamp_of(Path(f"{name}.tif"), None, {})) == expected


def test_the_stated_year_beats_the_names_of_tiles(tmp_path, make):
    for across, name in ((0, "mask_0_2000.tif"), (4, "mask_2014.tif"), (8, "mask_1999.tif")):
        write_labels(tmp_path / "tiles" / name, stripes(1, 2), (2, 4), across)
    task = make(tmp_path / "tiles", three_swaths(dates=TWO_YEARS), year=2015)
    assert (years_of(task), len(everything(task))) == ({2015}, 12)
    assert not any("by its name" in note for note in task.description.notes)


@pytest.mark.parametrize("suffix", ["tif", "gpkg"])
def test_one_year_is_not_given_to_maps_of_two(tmp_path, make, suffix):
    for year in (2014, 2015):
        path = tmp_path / f"cover_{year}.{suffix}"
        if suffix == "tif":
            write_labels(path, stripes(1, 2))
        else:
            write_shapes(path, [box(0, 0, 5, 2), box(5, 0, 5, 2)], fields={"class": [1, 2]})
    with pytest.raises(LandgaugeError, match="named 2014 and 2015"):
        make(tmp_path / f"*.{suffix}", three_swaths(dates=TWO_YEARS), year=2015)


def test_the_stated_year_beats_the_name_of_a_map_of_forest_loss(tmp_path, make):
    labels = write_labels(tmp_path / "Hansen_GFC-2020-v1.8_lossyear.tif", stripes(0, 7))
    task = make(labels, three_swaths(dates=("2005-06-01", "2015-06-01", "2019-06-01")), product="gfc", year=2014)
    assert {sample.dates[1].year for sample in everything(task)} == {2015}


def test_a_year_from_a_name_is_reported(tmp_path, make):
    labels = write_labels(tmp_path / "g100_clc12_V18_5.tif", stripes(2, 23))
    task = make(labels, three_swaths(dates=("2011-06-01", "2015-06-01")), product="corine")
    assert years_of(task) == {2011}
    assert any("of 2012, by its name" in note for note in task.description.notes)


@pytest.mark.parametrize(
    ("name", "product", "message"),
    [
        ("g100_clc12_V18_5.tif", "corine", "is of 2012, and"),
        ("corine.tif", "corine", "which year"),
        ("crops_2011-2012.tif", None, "which year"),
    ],
)
def test_labels_of_another_time_never_take_the_imagerys_year(tmp_path, make, name, product, message):
    with pytest.raises(LandgaugeError, match=message):
        make(write_labels(tmp_path / name, stripes(2, 23)), product=product)
