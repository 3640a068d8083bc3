import json
import math

import numpy as np
import openpyxl
import pytest
import shapely
from numpy.testing import assert_allclose
from rasterio.crs import CRS

from landgauge import tables
from landgauge.errors import LandgaugeError
from landgauge.measurements.field_plots import read_plots

# 3 E is the central meridian of this zone, so it is at x = 500,000; 45.1 N is near y = 4,994,000.
MAP = {"map_crs": CRS.from_epsg(32631), "bounds": (490_000, 4_980_000, 520_000, 5_010_000)}
CLEAN = "plot,lon,lat,agb,radius\nA1,3.0,45.1,120.5,15\nA2,3.025,45.125,0,15\nA3,3.05,45.15,1034,11.3\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(text, name="plots.csv", encoding="utf-8", **options):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_plots(str(tmp_path / name), **{**MAP, **options})

    return read


def assert_clean(plots):
    assert (plots.names, plots.dropped, plots.kind) == (["A1", "A2", "A3"], [], "field plots")
    assert plots.crs == CRS.from_epsg(4326)
    assert shapely.get_coordinates(plots.shapes).tolist() == [[3, 45.1], [3.025, 45.125], [3.05, 45.15]]
    assert (plots.agb.tolist(), plots.radius_m.tolist()) == ([120.5, 0, 1034], [15, 15, 11.3])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS.replace("1034", "1.034"),
        *(CLEAN.replace(",", separator) for separator in ("\t", "|", "   ", " , ")),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n,,,,,,\n\n"),
        CLEAN.replace("1034", '"1,034"').replace("120.5", '"120.5"').replace("45.15", "45.15°"),
        "Survey of 2024, by lon and lat\n\n" + CLEAN + "\nTotal,,,1154.5,\nSource: the survey, 2024\n",
        CLEAN + "Mean,3.025,45.125,384.8,13.8\n",
        CLEAN.replace("A2", "# checked, 2, 3\nplot,lon,lat,agb,radius\nA2"),
        CLEAN.replace("plot,lon,lat,agb,radius", 'Plot ID,LONGITUDE,Latitude (°N),"AGB\n(Mg ha⁻¹)",Plot radius [m]'),
        CLEAN.replace("radius\n", "radius\n,deg,deg,t/ha,m\n"),
        CLEAN.replace("radius\n", "radius_m\n,,,,m\n"),
    ],
)
def test_tables_as_people_save_them(read, text):
    assert_clean(read(text))


def test_a_windows_code_page_keeps_the_numbers(read):
    assert_clean(read("Forêt d'Écouves\n" + SEMICOLONS, encoding="cp1252"))


@pytest.mark.parametrize(
    ("heading", "factor"),
    [
        *[(name, 1) for name in ("agbd", "Biomass", "agb_t_ha", "AGBMgHa", "Above-ground biomass (tonnes per ha)")],
        ("agb_kg_ha", 0.001),
        ("AGB 2023 (kg/m²)", 10),
        ("biomass (g m-2)", 0.01),
        ("agb_lb_acre", 0.00112085),
    ],
)
def test_biomass_units(read, heading, factor):
    assert_allclose(read(f"lon,lat,agb_se,{heading}\n3,45.1,5,20").agb, [20 * factor], rtol=1e-5)


def test_a_unit_under_the_heading(read):
    assert_allclose(read("lon,lat,AGB\n,,kg/m²\n3,45.1,20").agb, [200])


def test_a_named_biomass_column(read):
    text = "lon,lat,agb,Stock (kg/m2),carbon\n3,45.1,5,20,9"
    assert_allclose(read(text, agb_field="stock (kg/m2)").agb, [200])
    with pytest.raises(LandgaugeError, match="is carbon"):
        read(text, agb_field="carbon")
    with pytest.raises(LandgaugeError, match="no column named 'mass'"):
        read(text, agb_field="mass")


@pytest.mark.parametrize(
    ("heading", "value", "radius"),
    [
        ("radius_ft", 24, 7.3152),
        ("plot_diameter", 30, 15),
        ("Plot area (m²)", 100 * math.pi, 10),
        ("area_ha", 0.04 * math.pi, 20),
        ("basal_area", 30, 12.5),
        ("area", "north", 12.5),
    ],
)
def test_plot_sizes(read, heading, value, radius):
    text = f"lon,lat,agb,{heading}\n3,45.1,20,{value}"
    plots = read(text)
    assert_allclose(plots.radius_m, [radius])
    assert ("12.5 m" in " ".join(plots.notes)) == (radius == 12.5)
    assert read(text, radius=9).radius_m.tolist() == [9]


@pytest.mark.parametrize(
    ("text", "crs", "epsg", "note"),
    [
        ("x,y,agb\n3,45.1,20", None, 4326, "longitude and latitude"),
        ("Easting,Northing,agb\n500000,4994000,20", None, 32631, "the map's CRS"),
        ("x,y,agb\n700000,6444500,20", "2154", 2154, "--crs"),
        ("lon,lat,x,y,agb\n0,0,700000,6444500,20", "EPSG:2154", 2154, "--crs"),
        ("lon,lat,agb\n3,45.1,20", "EPSG:2154", 4326, "longitude and latitude"),
    ],
)
def test_the_crs_of_coordinates(read, text, crs, epsg, note):
    plots = read(text, crs=crs)
    assert (plots.names, plots.crs.to_epsg()) == (["line 2"], epsg)
    assert note in plots.notes[0]


def test_every_row_left_out_has_a_reason(read):
    rows = {
        "B1,3.01,45.1,NA,15": "no biomass",
        "B2,3.02,45.1,-9999,15": "no biomass",
        "B3,3.03,45.1,-4,15": "negative biomass",
        "B4,-9999,45.1,50,15": "no coordinates",
        "B5,3.04,45.1,50,": "no plot size",
        "B6,93,0,50,15": "outside the map",
        "A1,3.0,45.1,120.5,15": "repeats line 2",
        "B7,,,,": "no coordinates",
    }
    plots = read(CLEAN + "\n".join(rows))
    assert plots.names == ["A1", "A2", "A3"]
    assert plots.dropped == [(row[:2], reason) for row, reason in rows.items()]


def test_one_name_in_two_places_is_two_plots(read):
    plots = read(CLEAN.replace("A3", "A1"))
    assert plots.names == ["A1 (line 2)", "A2", "A1 (line 4)"]
    assert "share a name" in plots.notes[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no columns headed lon and lat"),
        (CLEAN.encode("utf-16-le").decode(), "not UTF-8 text"),
        ("lon,lat,agb\n", "no usable plots"),
        ("lon,lat,agb\n3,45.1,NA", r"no usable plots \(no biomass: 1\)"),
        (CLEAN.replace("lon,lat", "lat,lon"), "look swapped"),
        ("x,y,agb\n4994000,500000,20", "look swapped"),
        ("x,y,agb\n700000,6444500,20", "no plots on the map.*--crs"),
        ("lon,lat,agb\n500000,4994000,20", "line 2: lat is '4994000', which is not in degrees"),
        ("lon,lat,agb\nabout 3,45°6'N,20", "line 2: lon .* not a number"),
        (CLEAN.replace("120.5", "12O.5"), "line 2: agb is '12O.5', which is not a number"),
        (CLEAN.replace("120.5", "120,5"), "line 2: 6 values lie under 5 headings"),
        (CLEAN.replace("A2", '"A2'), "line 3: a quotation mark is not closed"),
        (CLEAN.replace("11.3", "1001"), "line 4: .* radius of over 1000 m"),
        (CLEAN.replace("1034", "120000"), "line 4: .* over 8,000 t/ha"),
        (CLEAN + "A1,3.0,45.1,140,15", "line 2 and line 5 have the same footprint"),
        ("x;y;agb\n500000;4994000;1.234", "line 2: .* could be 1.234 or 1234"),
        *[(CLEAN.replace("agb", name), "is carbon") for name in ("AGB (Mg C/ha)", "carbon_t_ha", "agb_tCO2e_ha")],
        *[(CLEAN.replace("agb", name), "biomass per area") for name in ("agb_kg", "AGB (t/plot)", "agb m3/ha")],
        (CLEAN.replace("agb", "agb (tons/acre)"), "short or metric"),
        (CLEAN.replace("agb", "height"), "no column of biomass.*it has plot, lon, lat, height"),
        (CLEAN.replace("radius", "biomass"), "could each be the biomass"),
        ("lon,lat,agb,radius\n3,45.1,20,15 m", "line 2: radius is '15 m'"),
        (CLEAN.replace("radius", "area"), "unit of 'area' is not known"),
    ],
)
def test_a_doubtful_table_is_refused(read, text, message):
    with pytest.raises(LandgaugeError, match=rf"plots\.csv.*{message}"):
        read(text)


@pytest.mark.parametrize("options", [{"radius": 0}, {"radius": math.nan}, {"crs": "UTM"}, {"crs": "99"}])
def test_bad_options(read, options):
    with pytest.raises(LandgaugeError, match=f"--{next(iter(options))} is"):
        read(CLEAN, **options)


@pytest.mark.parametrize("name", ["plots.xlsx", "plots.gpkg", "plots.h5", "plots.zip"])
def test_a_broken_file_is_named(read, name):
    with pytest.raises(LandgaugeError, match=f"Cannot read .*{name}"):
        read("<html>Please log in</html>", name)


@pytest.mark.parametrize(("limit", "value", "message"), [("MAX_ROWS", 2, "2 rows"), ("MAX_MEGABYTES", 0, "0 MB")])
def test_limits(read, monkeypatch, limit, value, message):
    monkeypatch.setattr(tables, limit, value)
    with pytest.raises(LandgaugeError, match=message):
        read(CLEAN)


def test_workbooks(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "plots.xlsx"
    sheet = book.create_sheet("2024")
    for row in (["Survey"], [], [None, "id", "lon", "lat", "agb"], [None, 7, 3.025, 45.125, 1.234]):
        sheet.append(row)
    sheet.append([None, None, 3, 45.1, "120,5"])
    book.save(path)
    plots = read_plots(str(path), **MAP)
    assert (plots.names, plots.agb.tolist()) == (["7", "line 5"], [1.234, 120.5])
    book.copy_worksheet(sheet)["E4"] = 9
    book.save(path)
    with pytest.raises(LandgaugeError, match="several sheets"):
        read_plots(str(path), **MAP)
    assert read_plots(f"{path}|layername=2024 Copy", **MAP).agb[0] == 9


def test_vector_files(read):
    square = shapely.box(3.01, 45.1, 3.011, 45.101)
    shapes = [shapely.MultiPoint([(3, 45.1)]), square, square.exterior, None, shapely.Point(3.02, 45.1)]
    features = [
        {"type": "Feature", "geometry": shape and shape.__geo_interface__, "properties": {"agb_kg_m2": agb}}
        for shape, agb in zip(shapes, [12.5, 20, 1, 1, None], strict=True)
    ]
    plots = read(json.dumps({"type": "FeatureCollection", "features": features}), "plots.geojson", radius=9)
    assert plots.names == ["feature 1", "feature 2"]
    assert plots.shapes.tolist() == [shapely.Point(3, 45.1), square]
    assert_allclose([plots.agb, plots.radius_m], [[125, 200], [9, np.nan]])
    assert [reason for _, reason in plots.dropped] == ["not one point or a polygon"] * 2 + ["no biomass"]


def test_headings_may_lie_under_a_hundred_rows(read):
    assert_clean(read("Survey\n" * 100 + CLEAN))
    with pytest.raises(LandgaugeError, match="no columns headed lon and lat"):
        read("Survey\n" * 101 + CLEAN)


def test_too_many_features(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 2)
    feature = {"type": "Feature", "geometry": shapely.Point(3, 45.1).__geo_interface__, "properties": {"agb": 1}}
    with pytest.raises(LandgaugeError, match="more than 2 rows"):
        read(json.dumps({"type": "FeatureCollection", "features": [feature] * 3}), "plots.geojson")


@pytest.mark.parametrize(("heading", "factor"), [("agb", 1), ("agb_kg_ha", 1000)])
@pytest.mark.parametrize("code", ["999", "999.9", "-999", "9999"])
def test_codes_for_a_missing_biomass(read, heading, factor, code):
    values = [120 * factor, code, 310 * factor, code]
    plots = read(f"lon,lat,{heading}\n" + "".join(f"3.0{row},45.1,{value}\n" for row, value in enumerate(values)))
    assert plots.agb.tolist() == [120, 310]
    assert [name for name, _ in plots.dropped] == ["line 3", "line 5"]


def test_999_among_plots_as_heavy_is_a_measurement(read):
    assert read(CLEAN.replace("120.5", "999")).agb.tolist() == [999, 0, 1034]


def test_999_is_no_radius(read):
    plots = read(CLEAN.replace("11.3", "999"))
    assert plots.dropped == [("A3", "no plot size")]
    assert "radius is 999 in 1 of 3 rows" in plots.notes[-1]


def earth_engine_table(*shapes):
    cells = [json.dumps(shape).replace('"', '""') for shape in shapes]
    return "system:index,agb,.geo\n" + "".join(f'{row},{10 * row},"{cell}"\n' for row, cell in enumerate(cells))


def test_an_earth_engine_export(read):
    ring = [[3, 45.1], [3.001, 45.1], [3.001, 45.101], [3, 45.1]]
    point = {"type": "Point", "coordinates": [3.02, 45.11]}
    polygon = {"geodesic": False, "type": "Polygon", "coordinates": [ring]}
    plots = read(earth_engine_table(point, polygon, {"type": "MultiPoint", "coordinates": []}))
    assert plots.shapes.tolist() == [shapely.Point(3.02, 45.11), shapely.Polygon(ring)]
    assert (plots.crs, plots.agb.tolist(), len(plots.dropped)) == (CRS.from_epsg(4326), [0, 10], 1)

    utm = {"type": "name", "properties": {"name": "EPSG:32631"}}
    assert read(earth_engine_table({**point, "coordinates": [500_000, 4_994_000], "crs": utm})).crs == MAP["map_crs"]
    with pytest.raises(LandgaugeError, match=r"line 2: \.geo .* not a GeoJSON geometry"):
        read(earth_engine_table({"type": "Point"}))


@pytest.mark.parametrize("error", ["#DIV/0!", "#NAME?", "#VALUE!"])
def test_a_spreadsheets_error_in_the_first_column_is_no_comment(read, error):
    with pytest.raises(LandgaugeError, match=r"line 3: agb is .* not a number"):
        read(f"agb,lon,lat\n120,3.0,45.1\n{error},3.01,45.1\n")
