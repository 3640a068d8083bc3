"""Footprints from GEDI granules: heights from L2A, and biomass from L4A."""

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.inputs import HDF5_SUFFIXES, find_files, is_folder, is_hidden
from landgauge.measurements.coordinates import Extent, numbers
from landgauge.outputs import NO_ROOM
from landgauge.raster.grid import LONLAT
from landgauge.tables import Table, matching_columns, normalise_heading

MAX_SHOTS = 1_000_000
MAX_UNPACKED_GIGABYTES = 20
RADIUS_M = 12.5
_BLOCK = 1 << 18  # shots read at once
MIN_SENSITIVITY = 0.95
_SHAPEFILE_NAME_LENGTH = 10
_EPOCH = np.datetime64("2018-01-01")
_SHOT = np.dtype([("number", "u8"), ("lon", "f8"), ("lat", "f8"), ("value", "f8"), ("day", "M8[D]"), ("fault", "O")])


class GediProduct(NamedTuple):
    """One of GEDI's products of footprints, and where its granules keep their values."""

    level: str
    prefix: str
    holds: str
    dataset: str
    flags: tuple[str, ...]
    """Its quality flag's name in versions 2 and 3."""
    percentile: int | None = None


L2A = GediProduct("L2A", "GEDI02_A", "heights", "rh", ("quality_flag", "l2a_quality_flag_rel3"), 98)
L4A = GediProduct("L4A", "GEDI04_A", "biomass", "agbd", ("l4_quality_flag", "l4a_quality_flag_rel3"))


class Granule(NamedTuple):
    """One HDF5 file, on disk or inside a zip."""

    path: Path
    member: str = ""  # of a zip

    def __str__(self) -> str:
        return str(self.path / self.member)


def find_granules(path: Path, product: GediProduct) -> list[Granule]:
    """List the HDF5 files that a path is or holds. GEDI's other products are left out if there is anything else."""
    granules = []
    is_searched = is_folder(path) and not any(path.glob("*.shp", case_sensitive=False))
    files = find_files(path, ((*HDF5_SUFFIXES, ".zip"),), "GEDI granules") if is_searched else [path]
    for file in files:
        if file.suffix.lower() in HDF5_SUFFIXES:
            granules.append(Granule(file))
        elif file.suffix.lower() == ".zip" and file.is_file():
            with _explaining_errors(file), zipfile.ZipFile(file) as archive:
                names = [name for name in sorted(archive.namelist()) if not any(map(is_hidden, Path(name).parts))]
            granules += [Granule(file, name) for name in names if name.lower().endswith(HDF5_SUFFIXES)]
    other = re.compile(rf"(?!{product.prefix})GEDI0\d_[A-Z]")
    return [each for each in granules if not other.search(Path(str(each)).name)] or granules


def read_shots(source: object, granules: list[Granule], product: GediProduct, extent: Extent) -> np.ndarray:
    """Return a record for each shot in the extent; there is at least one. Its `fault` is empty if it can be used."""
    import h5py

    blocks = []
    count = 0
    for granule in granules:
        with _explaining_errors(granule), _unpacked(granule) as opened, h5py.File(opened, "r", locking=False) as file:
            beams = [file[name] for name in file if name.startswith("BEAM") and isinstance(file[name], h5py.Group)]
            for beam in _beams_with_values(product, granule, beams):
                for start in range(0, len(_dataset(granule, beam, "lat_lowestmode")), _BLOCK):
                    blocks.append(_read_block(granule, beam, slice(start, start + _BLOCK), product, extent))
                    count += len(blocks[-1])
                    if count > MAX_SHOTS:
                        raise LandgaugeError(
                            f"{granule} brings the shots on {extent.name} to over {MAX_SHOTS:,}. Give fewer granules."
                        )
    if not count:
        raise LandgaugeError(f"{source} has no GEDI shots on {extent.name}. Give granules that cross it.")
    shots = np.concatenate(blocks)
    usable = np.flatnonzero(shots["fault"] == "")
    _, firsts = np.unique(shots["number"][usable], return_index=True)
    shots["fault"][np.delete(usable, firsts)] = "repeated shot"
    return shots


def table_faults(table: Table, product: GediProduct, value_column: int) -> dict[str, np.ndarray] | None:
    """Filter a table of shots as a granule is, by the flags that it has. Return None if it is not GEDI's."""

    def read(name: str) -> np.ndarray | None:
        # A Shapefile cuts the names of its columns short.
        for spelling in (name, name[:_SHAPEFILE_NAME_LENGTH]):
            for column in matching_columns(table.headings, "(geolocation)?" + spelling.replace("_", "")):
                return _read_flags(table, column)
        return None

    faults = _quality_faults(product, read)
    has_own_column = matching_columns(table.headings, r"shotnumber?|(lat|lon)lowest(mode)?|degrade\w+|l[24]a?quali\w+")
    has_own_values = re.match(rf"{product.dataset} ?\d*\b", normalise_heading(table.headings[value_column]))
    # Field crews also write agbd and quality_flag, but never sensitivity.
    if has_own_column or (has_own_values and (product is L2A or read("sensitivity") is not None)):
        return faults
    return None


def _read_flags(table: Table, column: int) -> np.ndarray:
    texts = np.array([row.text(column).lower() for row in table.rows])
    is_boolean = np.isin(texts, ("true", "false"))
    return np.where(is_boolean, texts == "true", np.nan) if is_boolean.any() else numbers(table, column)


def _quality_faults(product: GediProduct, read: Callable[[str], np.ndarray | None]) -> dict[str, np.ndarray]:
    """Return which shots fail each test. `read` gives a variable, or None if it is absent and so cannot be tested."""
    tests: list[tuple[str, tuple[str, ...], float, float]] = [
        (f"{product.level} quality flag is not 1", product.flags, 1, 1),
        ("degraded pointing or position", ("degrade_flag",), 0, 0),
        ("degraded pointing or position", ("degrade_include_flag",), 1, 1),  # subsets of version 3 have only this
        (f"sensitivity outside {MIN_SENSITIVITY} to 1", ("sensitivity",), MIN_SENSITIVITY, 1),
        ("L2 quality flag is not 1", ("l2_quality_flag", "l2a_quality_flag_rel3", "l2a_quality_flag"), 1, 1),
        ("canopy top is an outlier", ("elev_highestreturn_outlier_flag",), 0, 0),  # returns from cloud and fog
    ]
    faults = {}
    for fault, names, lowest, highest in tests:
        for name in names:
            values = None if fault in faults else read(name)
            if values is not None:
                faults[fault] = ~((values >= lowest) & (values <= highest))
    return faults


def _beams_with_values(product: GediProduct, granule: Granule, beams: list[Any]) -> list[Any]:
    """Return the beams that hold the product's values, and refuse a granule that has none."""
    found = [beam for beam in beams if product.dataset in beam]
    if found:
        return found
    cause = f"has no BEAM group with {product.holds} ({product.dataset})"
    for other in (L2A, L4A):
        if any(other.dataset in beam for beam in beams):
            cause = f"is GEDI {other.level}, which holds {other.holds}, not {product.holds}"
    raise LandgaugeError(f"{granule} {cause}. Give GEDI {product.level} files, whose names begin {product.prefix}.")


def _read_block(granule: Granule, beam: Any, block: slice, product: GediProduct, extent: Extent) -> np.ndarray:
    """Return the records of those shots in one run of a beam that lie in the extent."""
    lon = _dataset(granule, beam, "lon_lowestmode")[block]
    lat = _dataset(granule, beam, "lat_lowestmode")[block]
    chosen = np.flatnonzero(extent.holds(LONLAT, lon, lat))
    shots = np.empty(len(chosen), _SHOT)
    if not len(chosen):
        return shots

    def read(*names: str) -> np.ndarray:
        span = _dataset(granule, beam, *names)[block.start + chosen[0] : block.start + chosen[-1] + 1]
        return span[chosen - chosen[0]]

    for names in (product.flags, ("degrade_flag", "degrade_include_flag"), ("sensitivity",)):
        _dataset(granule, beam, *names)  # a granule must have these
    values = read(product.dataset)
    if product.percentile is not None:  # a low percentile can lie below the ground's mean
        values = values[:, product.percentile]
        values = np.where(values > -100, values.clip(0), np.nan)
    faults = _quality_faults(product, lambda name: read(name) if name in beam else None)
    faults[f"no {product.holds}"] = ~(np.isfinite(values) & (values >= 0))
    shots["number"] = read("shot_number")
    shots["lon"] = lon[chosen]
    shots["lat"] = lat[chosen]
    shots["value"] = values
    shots["day"] = _EPOCH + read("delta_time").astype("m8[s]") if "delta_time" in beam else "NaT"
    shots["fault"] = np.select(list(faults.values()), list(faults), "")
    return shots


def _dataset(granule: Granule, beam: Any, *names: str) -> Any:
    for name in names:
        if name in beam:
            return beam[name]
    raise LandgaugeError(
        f"{granule} has no {' or '.join(names)} in {beam.name[1:]}. Download the granule with that variable included."
    )


@contextmanager
def _unpacked(granule: Granule) -> Iterator[Path | IO[bytes]]:
    """Yield a granule outside its zip. HDF5 is read by seeking back and forth, which is very slow inside one."""
    if not granule.member:
        yield granule.path
        return
    with zipfile.ZipFile(granule.path) as archive, tempfile.TemporaryFile() as copy:
        if archive.getinfo(granule.member).file_size > MAX_UNPACKED_GIGABYTES * 1e9:
            raise LandgaugeError(f"{granule} is larger than {MAX_UNPACKED_GIGABYTES} GB. Unpack it, and name the file.")
        with archive.open(granule.member) as member:
            shutil.copyfileobj(member, copy)
        yield copy


@contextmanager
def _explaining_errors(source: object) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, LookupError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        if getattr(error, "errno", None) in NO_ROOM:
            raise LandgaugeError(
                f"{tempfile.gettempdir()} has no room to unpack {source}. Unpack it elsewhere, and name the file."
            ) from error
        raise LandgaugeError(f"Cannot read {source} ({error}). It may be incomplete: fetch it again.") from error
