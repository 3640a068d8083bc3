"""Vector files and tables as people really have them."""

import csv
import io
import json
import sqlite3
import zipfile
from contextlib import closing

import numpy as np
import openpyxl
import pyarrow as pa
import pyogrio
import pyproj
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pyarrow import parquet
from rasterio.crs import CRS

import landgauge
from landgauge.errors import LandgaugeError
from landgauge.inputs import decode
from landgauge.measurements.coordinates import Extent, with_decimal_degrees
from landgauge.measurements.field_plots import read_plots
from landgauge.measurements.height_points import read_height_points
from landgauge.options.groups import PairOptions
from landgauge.raster.grid import LONLAT
from landgauge.tables import Row, Table, as_csv
from landgauge.vector.features import read_polygons
from tests.rasters import UTM, square, write, write_shapes

WORLD = {"map_crs": LONLAT, "bounds": (-180, -90, 180, 90)}
SQUARES = [square(0, 0, 2), square(2, 0, 2), square(4, 0, 2)]
LONG = 2**62 + 1


@pytest.fixture
def plots(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "plots.csv").write_bytes(text.encode(encoding))
        return read_plots(str(tmp_path / "plots.csv"), **WORLD)

    return read


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.setattr("landgauge.carbon.page.map_pictures", lambda *_: [])
    carbon = write(tmp_path / "map.tif", np.full((10, 10), 100, "float32"), names=["carbon"])
    return lambda zones, **options: landgauge.report(carbon, zones=zones, output=tmp_path / "report.html", **options)


def write_parquet(path, shapes, fields, **column):
    geo = {"version": "1.1.0", "primary_column": "geom", "columns": {"geom": {"encoding": "WKB", **column}}}
    table = pa.table({**fields, "geom": shapes if isinstance(shapes, pa.Array) else shapely.to_wkb(shapes)})
    parquet.write_table(table.replace_schema_metadata({"geo": json.dumps(geo)}), path)
    return path


def write_arrow(path, fields, **options):
    table = pa.table({**fields, "geom": shapely.to_wkb(SQUARES)})
    pyogrio.write_arrow(table, path, geometry_name="geom", geometry_type="Polygon", crs=UTM, **options)
    return path


def zipped(folder):
    with zipfile.ZipFile(folder.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/README.txt", "About these data")
        for file in (file for file in folder.rglob("*") if file.is_file()):
            archive.write(file, f"export/{file.relative_to(folder)}")
            archive.writestr(f"__MACOSX/export/._{file.relative_to(folder)}", "")
    return folder.with_suffix(".zip")


@pytest.mark.parametrize("suffix", [".gpkg", ".shp", ".geojson", ".parquet"])
def test_long_ids_keep_every_digit_beside_a_missing_one(tmp_path, report, suffix):
    fields, path = {"parcel": pa.array([LONG, None, -17])}, tmp_path / f"zones{suffix}"
    if suffix == ".parquet":
        write_parquet(path, SQUARES, fields, crs=pyproj.CRS(UTM).to_json_dict())
    else:
        write_arrow(path, fields)
    expected = ["4611686018427387905", "(feature 2)", "-17"]
    assert [zone["zone"] for zone in report(path)["zones"]] == expected
    assert [line.split(",")[0] for line in (tmp_path / "report.csv").read_text().splitlines()[1:]] == expected
    with closing(sqlite3.connect(tmp_path / "report.gpkg")) as database:
        assert [name for (name,) in database.execute("select zone from zones")] == expected
    assert f">{LONG}<" in (tmp_path / "report.html").read_text("utf-8")


def test_ids_in_floating_point_are_whole_or_refused(tmp_path, report):
    path = write_arrow(tmp_path / "zones.gpkg", {"id": [1234567890123456.0, 2.5, 3.0], "lossy": [1e19] * 3})
    with pytest.raises(LandgaugeError, match=r"'lossy' of .* too long to keep their last digits"):
        report(path, id_field="lossy")
    assert [zone["zone"] for zone in report(path)["zones"]] == ["1234567890123456", "2.5", "3"]


@pytest.mark.parametrize(
    ("name", "key", "options", "id_field"),
    [
        ("a.gpkg", "id", {"FID": "id"}, "ID"),
        ("a.gpkg", "fid", {}, None),
        ("a.geojson", "id", {"ID_FIELD": "id"}, "id"),
    ],
)
def test_a_primary_key_names_the_zones(tmp_path, report, name, key, options, id_field):
    path = write_arrow(tmp_path / name, {key: [17, 42, LONG], "owner": list("abc")}, layer_options=options)
    assert [zone["zone"] for zone in report(path, id_field=id_field)["zones"]] == ["17", "42", str(LONG)]
    assert list(read_polygons(str(path), with_fields=True).fields) == ["owner"]


@pytest.mark.parametrize(("encoding", "names"), [("UTF-8", ["Forêt", "Łąka", None]), ("CP1252", ["œuf", "Åre", "5 €"])])
def test_a_shapefile_with_no_cpg(tmp_path, encoding, names):
    fields = [np.array(names, object)]
    path = tmp_path / "a.shp"
    pyogrio.raw.write(
        path, shapely.to_wkb(SQUARES), fields, ["forêt"], crs=UTM, geometry_type="Polygon", encoding=encoding
    )
    assert not read_polygons(str(path), with_fields=True).notes
    path.with_suffix(".cpg").unlink()
    table = path.with_suffix(".dbf").read_bytes()
    for language_driver in (b"\0", b"\x57"):  # none, and the "ANSI" that programs write whatever the text is in
        path.with_suffix(".dbf").write_bytes(table[:29] + language_driver + table[30:])
        for source in (path, tmp_path):
            found = read_polygons(str(source), with_fields=True)
            assert found.fields["forêt"].tolist() == names
            assert ".cpg" in found.notes[0]


def lines_file(folder, *shapes):
    path = folder / "lines.gpkg"
    pyogrio.raw.write(path, shapely.to_wkb(shapes), [], [], crs=UTM, geometry_type="Unknown")
    return str(path)


@pytest.mark.parametrize(
    ("text", "area"),
    [
        ("LINESTRING (0 0, 100 0, 100 100, 0 100, 0 0)", 10_000),
        ("LINESTRING (0 0, 100 0, 100 100, 0 100, 0 2)", 10_000),
        ("MULTILINESTRING ((0 0, 100 0, 100 100), (0 0, 0 100, 100 100))", 10_000),
        ("MULTILINESTRING ((0 0, 100 0, 100 100, 0 100, 0 0), (10 10, 20 10, 20 20, 10 20, 10 10))", 9_900),
        ("GEOMETRYCOLLECTION (POINT (5 5), LINESTRING (0 0, 100 0, 100 100, 0 0))", 5_000),
    ],
)
def test_a_closed_line_is_a_polygon(tmp_path, text, area):
    assert read_polygons(lines_file(tmp_path, shapely.from_wkt(text))).shapes[0].area == area


def test_open_lines_and_points_are_named(tmp_path):
    road, pin = shapely.LineString([(0, 0), (100, 5), (200, 0)]), shapely.Point(5, 5)
    with pytest.raises(LandgaugeError, match=r"holds no polygons \(open lines: 1, points: 1\)"):
        read_polygons(lines_file(tmp_path, road, pin))
    assert "no area (open lines: 1, points: 1)" in read_polygons(lines_file(tmp_path, SQUARES[0], road, pin)).notes[0]
    with pytest.raises(LandgaugeError, match="feature 2, which starts at 0, 0, is a line that does not close"):
        read_polygons(lines_file(tmp_path, SQUARES[0], shapely.LineString([(0, 0), (9, 0), (9, 9), (0, 9)])))


def test_a_walked_boundary_in_gpx(tmp_path):
    points = "".join(f'<trkpt lon="{x}" lat="{y}"/>' for x, y in shapely.box(3, 45, 4, 46).exterior.coords)
    (tmp_path / "walk.gpx").write_text(f'<gpx version="1.1"><trk><trkseg>{points}</trkseg></trk></gpx>')
    assert read_polygons(str(tmp_path / "walk.gpx")).shapes[0].area == 1


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".json", ".kml", ".kmz", ".fgb", ".gdb", ".shp", ".parquet"])
def test_any_vector_format_plain_and_zipped(tmp_path, suffix):
    (tmp_path / "a").mkdir()
    path, shapes = tmp_path / "a" / f"parcels{suffix}", [shapely.box(3, 45, 3.5, 46)]
    if suffix == ".parquet":
        write_parquet(path, shapes, {"Name": ["é"]})
    else:
        driver = {".json": "GeoJSON", ".kml": "LIBKML", ".kmz": "LIBKML", ".gdb": "OpenFileGDB"}.get(suffix)
        names = [np.array(["é"], object)]
        pyogrio.raw.write(
            path, shapely.to_wkb(shapes), names, ["Name"], driver=driver, crs="EPSG:4326", geometry_type="Polygon"
        )
    for source in (path, zipped(tmp_path / "a")):
        found = read_polygons(str(source), with_fields=True)
        assert (found.shapes[0].area, found.crs, found.fields["Name"][0]) == (pytest.approx(0.5), LONLAT, "é")


def test_a_layer_chooses_among_the_files_of_a_zip(tmp_path):
    (tmp_path / "a").mkdir()
    write_shapes(tmp_path / "a" / "small.shp", [square(0, 0, 1)])
    write_shapes(tmp_path / "a" / "large.gpkg", [square(0, 0, 2)])
    assert read_polygons(f"{zipped(tmp_path / 'a')}|layername=small").shapes[0].area == 100


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_a_zipped_table(tmp_path, suffix):
    (tmp_path / "a").mkdir()
    path = tmp_path / "a" / f"plots{suffix}"
    if suffix == ".csv":
        path.write_text("lon,lat,agb\n3,45,20\n")
    elif suffix == ".parquet":
        parquet.write_table(pa.table({"lon": [3.0], "lat": [45.0], "agb": [20]}), path)
    else:
        book = openpyxl.Workbook()
        book.active.append(["lon", "lat", "agb"])
        book.active.append([3, 45, 20])
        book.save(path)
    assert read_plots(str(zipped(tmp_path / "a")), **WORLD).agb.tolist() == [20]


def test_geoparquet_of_nested_coordinates_or_with_no_crs(tmp_path):
    ring = [{"x": float(x), "y": float(y)} for x, y in shapely.box(3, 45, 5, 46).exterior.coords]
    path = write_parquet(tmp_path / "a.parquet", pa.array([None, [[ring]]]), {}, encoding="multipolygon")
    assert shapely.area(read_polygons(str(path)).shapes).tolist() == [0, 2]
    with pytest.raises(LandgaugeError, match="has no CRS"):
        read_polygons(str(write_parquet(path, SQUARES, {}, crs=None)))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(LandgaugeError, match=r"Cannot read .* as GeoParquet"):
        read_polygons(str(path))


def latitude(*cells, headings=("lat",)):
    table = Table("plots.csv", ["lon", *headings], [Row("line 2", ["3", *cells])])
    return with_decimal_degrees(table, [0, 1]).numbers(1)[0]


@given(
    st.integers(0, 89),
    st.integers(0, 59),
    st.integers(0, 599),
    st.sampled_from(
        [
            "{}°{:02}'{}\"",
            "{}º {}\u2032 {}\u2033 ",
            "{}°{}\u2019{}''",
            "{} {:02} {} ",
            "{}:{}:{}",
            "{}-{}-{}",
            "{}d{}m{}s ",
        ]
    ),
    st.sampled_from([("{}", 1), ("{}N", 1), ("{}S", -1), ("S {}", -1), ("-{}", -1), ("{} south", -1)]),
    st.sampled_from(".,"),
)
def test_degrees_minutes_and_seconds(degrees, minutes, tenths, spelling, side, mark):
    text = side[0].format(spelling.format(degrees, minutes, f"{tenths // 10}{mark}{tenths % 10}"))
    assert latitude(text) == pytest.approx(side[1] * (degrees + minutes / 60 + tenths / 36_000))


@pytest.mark.parametrize(
    ("text", "degrees"),
    [("N45°09.000'", 45.15), ("S 45 09.000", -45.15), ("45.15° S", -45.15), ("45,150N", 45.15), ("-0°30'", -0.5)],
)
def test_decimal_minutes_and_hemispheres(text, degrees):
    assert latitude(text) == pytest.approx(degrees)


def test_an_angle_in_several_columns():
    assert latitude("45", "9", "36", "S", headings=["lat_deg", "lat_min", "lat_sec", "lat_dir"]) == pytest.approx(
        -45.16
    )
    assert latitude("45.5", "45.4", headings=["lat", "lat_min"]) == 45.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("45°75'N", "not in degrees, minutes"),
        ("45°09'E", "swapped"),
        ("-45°09'N", "twice"),
        ("45°09'O", "not a number"),
    ],
)
def test_wrong_angles_are_refused(text, message):
    with pytest.raises(LandgaugeError, match=f"line 2: lat is .*{message}"):
        latitude(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_encodings(plots, encoding):
    found = plots("plot\tlon\tlat\tAGB (kg/m²)\r\nForêt\t3°30'W\t45°09'36\"N\t2\r\n", encoding)
    assert (found.names, found.agb.tolist()) == (["Forêt"], [20])
    assert_allclose(shapely.get_coordinates(found.shapes), [[-3.5, 45.16]])
    for text in ("à", "1,ÄÖÜ\n2,µm", "5 €"):
        assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("labels", [["SD"] * 3, ["ND", "MN", "SD"], ["Ann", "Max", "Min"], ["SE", "SUM", "NW"]])
def test_a_state_or_a_surveyor_is_no_statistic(plots, labels):
    rows = [f"{label},-100.{at},44.{at},{10 * at}" for at, label in enumerate(labels, 1)]
    assert plots("\n".join(["state,lon,lat,agb", *rows])).agb.tolist() == [10, 20, 30]


def test_statistics_of_all_plots_or_of_a_group_are_skipped(plots):
    first = "A,3.1,45.3,10\nB,3.2,45.2,20\nC,3.3,45.1,30\nMax,3.3,45.3,30\nSD,0.1,0.1,10\n"
    second = "D,3.4,45.5,40\nE,3.5,45.4,50\nMin,3.4,45.4,40\nSum,16.5,226.5,150\nSD,,,15.8\n"
    found = plots("plot,lon,lat,agb\n" + first + second)
    assert (found.names, found.dropped) == (list("ABCDE"), [])


FLAGS = {"degrade_flag": [0, 0, 3, 0], "sensitivity": [0.97, 0.97, 0.97, 0.6]}


def write_shots(path, fields):
    lons = [3.0, 3.1, 3.2, 3.3]
    if path.suffix == ".csv":
        rows = zip(lons, [45] * 4, *fields.values(), strict=True)
        path.write_text("\n".join(",".join(map(str, row)) for row in [["lon", "lat", *fields], *rows]))
    else:
        shapes, columns = shapely.to_wkb(shapely.points(lons, 45)), list(map(np.array, fields.values()))
        pyogrio.raw.write(path, shapes, columns, list(fields), crs="EPSG:4326", geometry_type="Point")
    return str(path)


@pytest.mark.filterwarnings("ignore:Normalized/laundered field name")
@pytest.mark.parametrize("name", ["a.csv", "a.gpkg", "a.shp"])
@pytest.mark.parametrize("flags", [[1, 0, 1, 1], [True, False, True, True]])
def test_exported_gedi_shots_are_filtered(tmp_path, name, flags):
    found = read_plots(
        write_shots(tmp_path / name, {"agbd": [20, 9e4, 30, 40], "l4_quality_flag": flags, **FLAGS}), **WORLD
    )
    assert (found.agb.tolist(), found.kind) == ([20], "GEDI L4A")
    assert [reason.split()[0] for _, reason in found.dropped] == ["L4A", "degraded", "sensitivity"]
    source = write_shots(tmp_path / f"h{name}", {"height": [20, 900, 30, 40], "quality_flag": flags, **FLAGS})
    (points,) = read_height_points([source], Extent({CRS.from_epsg(4326): WORLD["bounds"]}), PairOptions())
    assert points.heights_m.tolist() == [20]


def test_a_field_crews_own_flag_is_not_gedis(plots):
    found = plots("lon,lat,agbd,quality_flag\n3,45,20,0")
    assert (found.agb.tolist(), found.kind) == ([20], "field plots")


def test_numbers_stay_numbers_in_a_csv():
    row = {"west": "-2000000", "small": "-1e-05", "count": -3, "zero": 0, "bias": -0.5, "name": "-1+cmd", "none": None}
    written = list(csv.reader(io.StringIO(as_csv([row]).decode())))
    assert written[1] == ["-2000000", "-1e-05", "-3", "0", "-0.5", "'-1+cmd", ""]
