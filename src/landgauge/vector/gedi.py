"""Footprint biomass from GEDI L4A granules."""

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

MAX_SHOTS, MAX_UNPACKED_GIGABYTES = 1_000_000, 20
_BLOCK = 1 << 18  # shots read at once
_SUFFIXES = (".h5", ".hdf5")
_LEAST_SENSITIVITY = 0.95
_OTHER_PRODUCT = re.compile(r"GEDI0(?!4_A)\d_[A-Z]")

Inside = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Granule(NamedTuple):
    path: Path
    member: str = ""  # of a zip

    def __str__(self) -> str:
        return str(self.path / self.member)


class Shot(NamedTuple):
    number: int
    lon: float
    lat: float
    agb: float  # t/ha
    fault: str  # empty if it passes the quality filter


def find_granules(path: Path) -> list[Granule]:
    """The HDF5 files that a path is or holds. GEDI's other products are passed over if there is anything else."""
    granules = []
    for file in sorted(path.rglob("[!.]*")) if path.is_dir() else [path]:
        if file.suffix.lower() in _SUFFIXES:
            granules.append(Granule(file))
        elif file.suffix.lower() == ".zip":
            with _reading(file), zipfile.ZipFile(file) as archive:
                names = [name for name in sorted(archive.namelist()) if not Path(name).name.startswith(".")]
            granules += [Granule(file, name) for name in names if name.lower().endswith(_SUFFIXES)]
    return [each for each in granules if not _OTHER_PRODUCT.search(Path(str(each)).name)] or granules


def read_shots(granules: list[Granule], inside: Inside) -> list[Shot]:
    """Every shot whose longitude and latitude `inside` accepts."""
    import h5py

    shots: list[Shot] = []
    for granule in granules:
        with _reading(granule), _unpacked(granule) as source, h5py.File(source, "r", locking=False) as file:
            beams = [file[name] for name in file if name.startswith("BEAM") and isinstance(file[name], h5py.Group)]
            for beam in _with_biomass(granule, beams):
                for start in range(0, len(_dataset(granule, beam, "lat_lowestmode")), _BLOCK):
                    shots += _block(granule, beam, slice(start, start + _BLOCK), inside)
                    if len(shots) > MAX_SHOTS:
                        raise LandgaugeError(
                            f"{granule} brings the shots on the map to over {MAX_SHOTS:,}. Give fewer granules."
                        )
    return shots


def _with_biomass(granule: Granule, beams: list[Any]) -> list[Any]:
    if found := [beam for beam in beams if "agbd" in beam]:
        return found
    is_l2a = any("rh" in beam for beam in beams)
    cause = "is GEDI L2A, which holds heights, not biomass" if is_l2a else "has no BEAM group with biomass (agbd)"
    raise LandgaugeError(f"{granule} {cause}. Give GEDI L4A files, whose names begin GEDI04_A.")


def _block(granule: Granule, beam: Any, block: slice, inside: Inside) -> list[Shot]:
    lon, lat = (_dataset(granule, beam, name)[block] for name in ("lon_lowestmode", "lat_lowestmode"))
    chosen = inside(lon, lat)
    if not chosen.any():
        return []

    def read(*names: str) -> np.ndarray:
        return _dataset(granule, beam, *names)[block][chosen]

    agb, sensitivity = read("agbd"), read("sensitivity")
    has_only_summary = "degrade_flag" not in beam and "degrade_include_flag" in beam  # subsets of version 3
    faults = {
        "L4A quality flag is not 1": read("l4_quality_flag", "l4a_quality_flag_rel3") != 1,
        "degraded pointing or position": read("degrade_include_flag") != 1
        if has_only_summary
        else read("degrade_flag") != 0,
        f"sensitivity outside {_LEAST_SENSITIVITY} to 1": ~((sensitivity >= _LEAST_SENSITIVITY) & (sensitivity <= 1)),
        "no biomass": ~(np.isfinite(agb) & (agb >= 0)),
    }
    for name in ("l2_quality_flag", "l2a_quality_flag_rel3"):
        if name in beam:
            faults["L2 quality flag is not 1"] = read(name) != 1
    fault = np.select(list(faults.values()), list(faults), "")
    columns = (read("shot_number"), lon[chosen], lat[chosen], agb, fault)
    return [Shot(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]


def _dataset(granule: Granule, beam: Any, *names: str) -> Any:
    for name in names:
        if name in beam:
            return beam[name]
    raise LandgaugeError(
        f"{granule} has no {' or '.join(names)} in {beam.name[1:]}. Download the granule with that variable included."
    )


@contextmanager
def _unpacked(granule: Granule) -> Iterator[Path | IO[bytes]]:
    """HDF5 is read by seeking back and forth, which is very slow inside a zip."""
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
def _reading(source: object) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, LookupError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise LandgaugeError(f"Cannot read {source} ({error}). It may be incomplete: fetch it again.") from error
