import errno
import shutil
import zipfile
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
import shapely
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.measurements import gedi
from landgauge.measurements.field_plots import read_plots
from tests.rasters import SHARED, needs_shared

MAP = {"map_crs": CRS.from_epsg(32631), "bounds": (490_000, 4_980_000, 520_000, 5_010_000)}
FIRST = 19640513500108371  # odd, and above 2**53, so no float holds it
V3 = {"l4_quality_flag": "l4a_quality_flag_rel3", "l2_quality_flag": "l2a_quality_flag_rel3"}
KEPT = [str(FIRST), str(FIRST + 6)]


def write_l4a(path, names=None):
    """Nine shots: the first and seventh are good, the five between have one fault each, and two are off the map."""
    datasets = {
        "shot_number": np.arange(9, dtype="uint64") + FIRST,
        "lon_lowestmode": [3.0] * 7 + [-177, -9999],
        "lat_lowestmode": [45.1] * 6 + [45.15, 45.1, -9999],
        "agbd": np.float32([120.5, 1, 1, 1, -9999, 1, 0, 1, 1]),
        "l4_quality_flag": np.uint8([1, 0, 1, 1, 1, 1, 1, 1, 0]),
        "degrade_flag": np.uint8([0, 0, 30, 0, 0, 0, 0, 0, 0]),
        "sensitivity": np.float32([0.95, 1, 1, 0.94, 1, 1, 1, 1, 1]),
        "l2_quality_flag": np.uint8([1, 1, 1, 1, 1, 0, 1, 1, 1]),
    }
    with h5py.File(path, "w") as file:
        file.create_group("METADATA")
        file.create_group("BEAM0000")
        for name, values in datasets.items():
            for beam, part in (("BEAM0101", values[:5]), ("BEAM1011", values[5:])):
                file[f"{beam}/{(names or {}).get(name, name)}"] = part
    return str(path)


@pytest.mark.parametrize("names", [None, V3])
def test_the_quality_filter(tmp_path, monkeypatch, names):
    monkeypatch.setattr(gedi, "_BLOCK", 2)
    plots = read_plots(write_l4a(tmp_path / "a.h5", names), **MAP)
    assert (plots.kind, plots.names, plots.crs.to_epsg()) == ("GEDI L4A", KEPT, 4326)
    assert (plots.agb.tolist(), plots.radius_m.tolist()) == ([120.5, 0], [12.5, 12.5])
    assert shapely.get_coordinates(plots.shapes).tolist() == [[3, 45.1], [3, 45.15]]
    words = ["L4A", "degraded", "sensitivity", "no", "L2"]
    assert [(int(name) - FIRST, reason.split()[0]) for name, reason in plots.dropped] == list(enumerate(words, 1))


def test_a_subset_with_only_the_summary_of_degradation(tmp_path):
    path = write_l4a(tmp_path / "a.h5", V3)
    with h5py.File(path, "a") as file:
        for beam in (file["BEAM0101"], file["BEAM1011"]):
            beam["degrade_include_flag"] = np.uint8(beam.pop("degrade_flag")[:] == 0)
    assert read_plots(path, **MAP).names == KEPT


def test_version_3_leaves_out_tops_that_are_outliers(tmp_path):
    path = write_l4a(tmp_path / "a.h5", V3)
    with h5py.File(path, "a") as file:
        file["BEAM0101/elev_highestreturn_outlier_flag"] = np.uint8([1, 0, 0, 0, 0])
        file["BEAM1011/elev_highestreturn_outlier_flag"] = np.zeros(4, "uint8")
    assert read_plots(path, **MAP).names == KEPT[1:]


def test_a_zipped_granule_that_cannot_be_unpacked(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(write_l4a(tmp_path / "a.h5"), "a.h5")
    monkeypatch.setattr(shutil, "copyfileobj", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(LandgaugeError, match=r"no room to unpack .*a\.h5"):
        read_plots(str(tmp_path / "a.zip"), **MAP)
    monkeypatch.setattr(gedi, "MAX_UNPACKED_GIGABYTES", 0)
    with pytest.raises(LandgaugeError, match=r"a\.h5 is larger than 0 GB"):
        read_plots(str(tmp_path / "a.zip"), **MAP)


def test_zips_and_folders_count_a_shot_once(tmp_path):
    with zipfile.ZipFile(tmp_path / "order.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(write_l4a(tmp_path / "GEDI04_A_1.h5"), "order/GEDI04_A_1.h5")
        archive.writestr("__MACOSX/._GEDI04_A_1.h5", "")
    (tmp_path / "GEDI02_A_1.h5").touch()
    assert read_plots(str(tmp_path / "order.zip"), **MAP).names == KEPT
    plots = read_plots(str(tmp_path), **MAP)
    assert plots.names == KEPT
    assert [name for name, reason in plots.dropped if reason == "repeated shot"] == KEPT


@pytest.mark.parametrize(
    ("names", "bounds", "message"),
    [
        ({"l4_quality_flag": "other"}, MAP["bounds"], "no l4_quality_flag or l4a_quality_flag_rel3 in BEAM0101"),
        ({"agbd": "rh"}, MAP["bounds"], "heights, not biomass"),
        ({"agbd": "cover"}, MAP["bounds"], "no BEAM group with biomass"),
        (None, (0, 0, 1, 1), "no GEDI shots on the map"),
    ],
)
def test_refusals(tmp_path, names, bounds, message):
    with pytest.raises(LandgaugeError, match=rf"a\.h5.*{message}"):
        read_plots(write_l4a(tmp_path / "a.h5", names), **{**MAP, "bounds": bounds})


def test_too_many_shots(tmp_path, monkeypatch):
    monkeypatch.setattr(gedi, "MAX_SHOTS", 6)
    with pytest.raises(LandgaugeError, match="fewer granules"):
        read_plots(write_l4a(tmp_path / "a.h5"), **MAP)


@needs_shared
def test_a_real_l2a_granule_is_explained():
    with pytest.raises(LandgaugeError, match="L2A, which holds heights, not biomass"):
        read_plots(str(SHARED / "gedi"), **MAP)


@needs_shared
def test_the_real_layout_with_biomass_added(tmp_path):
    with zipfile.ZipFile(next((SHARED / "gedi").glob("*.zip"))) as archive:
        path = archive.extract(next(name for name in archive.namelist() if name.endswith(".h5")), tmp_path)
    with h5py.File(path, "a") as file:
        for beam in (file[name] for name in file if name.startswith("BEAM")):
            beam["agbd"], beam["l4_quality_flag"] = beam["rh"][:, 98], beam["quality_flag"][:]
    plots = read_plots(path, map_crs=CRS.from_epsg(4326), bounds=(-45, -14, -44, -13))
    at = plots.names.index("19640513500108370")
    assert len(plots.names) + len(plots.dropped) == 301
    assert (plots.shapes[at].x, plots.shapes[at].y, plots.agb[at]) == pytest.approx((-44.136611, -13.74998, 3.22))
