"""The ChronoEarth authors' own release, in each layout that their paper, documents and code describe."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tifffile

from landgauge.archive import catalog
from landgauge.archive.cells import CellGrid
from landgauge.archive.manifest import ArchiveBand, ArchiveManifest
from landgauge.archive.patches import Calibration, Patch, readable
from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from landgauge.sensors.vendors.hyperion import DIVISORS, band_table
from landgauge.vector.regions import regions_at

_FOLDERS = ("", "dataset", "EO1H")
_BAND_TEMPLATE = "_{BAND}_L1T.TIF"
_KEPT = [band for band in band_table() if band.kept]
_RADIANCE = tuple(1 / DIVISORS[band.detector] for band in _KEPT)

DESCRIPTION = ArchiveManifest(
    sensor="Hyperion L1T",
    unit=Unit.RADIANCE,  # the release does not keep the sun's elevation, which reflectance needs
    bands=tuple(ArchiveBand(name=b.name, wavelength_nm=b.wavelength_nm, width_nm=b.width_nm) for b in _KEPT),
    size=CellGrid.size,
    resolution=CellGrid.resolution,
)


def find_table(root: Path) -> Path | None:
    tables = (root / folder / name for name in (catalog.FILE_NAME, "metadata.csv") for folder in _FOLDERS)
    return next(filter(Path.is_file, tables), None)


def read_released(path: Path) -> tuple[Path, pa.Table]:
    """The folder that the paths start from, and the table as our catalog."""
    try:
        table = _read_csv(path) if path.suffix == ".csv" else catalog.read_table(path)
        parts = pc.extract_regex(table["location_uid"], r"(?P<epsg>\d{5})[:_](?P<col>-?\d+)[:_](?P<row>-?\d+)$")
        epsg, col, row = (pc.struct_field(parts, name) for name in ("epsg", "col", "row"))
        columns = {"epsg": epsg, "col": col, "row": row, "uid": pc.binary_join_element_wise(epsg, col, row, ":")}
        stamps = table["timestamp"].cast(pa.int64()).to_numpy()
        dates = days_of(stamps)
        if parts.null_count:
            raise ValueError("a UID is not EPSG:column:row")
        columns |= {"path": table["image_path"], "region": table["region"].cast(pa.string())}
    except (KeyError, ValueError, pa.ArrowException) as error:
        raise LandgaugeError(
            f"{path} is not the catalog of an archive ({str(error).strip(chr(39))}). It needs location_uid, region, "
            "timestamp and image_path, or else the archive.json that `ingest` wrote beside it."
        ) from error
    cells = np.stack([part.cast(pa.int32()).to_numpy() for part in (epsg, col, row)])
    first, owners = _distinct(cells)
    lons, lats = DESCRIPTION.cells.centres(*cells[:, first])[:, owners]
    if columns["region"].null_count:  # pandas takes NA, North America, for a missing value
        columns["region"] = pc.coalesce(columns["region"], regions_at(lons[first], lats[first])[owners])
    # The release names no scenes. Those of one day and zone are taken for one swath.
    swaths = pc.binary_join_element_wise(epsg, pa.array(stamps).cast(pa.string()), pa.scalar("_"))
    scenes = pa.ListArray.from_arrays(np.arange(len(table) + 1, dtype=np.int32), swaths.combine_chunks())
    columns |= {"date": dates, "lon": lons, "lat": lats, "valid": np.full(len(table), np.nan), "scenes": scenes}
    converted = pa.table({name: columns[name] for name in catalog.SCHEMA.names}).cast(catalog.SCHEMA)
    examples = [Path(name).parent for name in converted["path"][:1].to_pylist()]
    starts = (
        path.parent / folder for folder in _FOLDERS for example in examples if (path.parent / folder / example).is_dir()
    )
    return next(starts, path.parent), catalog.ordered(converted)


def days_of(stamps: np.ndarray) -> np.ndarray:
    """The dates of YYYYDDD numbers. Any other number is a ValueError."""
    years, days = np.divmod(np.where((stamps > 1_970_000) & (stamps < 2_100_000), stamps, 0).astype(np.int64), 1000)
    starts = (years - 1970).astype("datetime64[Y]")
    dates = starts.astype("datetime64[D]") + (days - 1).astype("timedelta64[D]")
    if (wrong := dates.astype("datetime64[Y]") != starts).any():
        raise ValueError(f"the timestamp {stamps[wrong][0]} is not YYYYDDD")
    return dates


def read_released_patch(path: Path) -> Patch:
    stacked = path.with_name(path.name.replace(_BAND_TEMPLATE, ".TIF"))
    with readable(stacked):
        if stacked.exists() or stacked == path:
            numbers = tifffile.imread(stacked)
            numbers = numbers if len(numbers) == len(_KEPT) else numbers.transpose(2, 0, 1)
        else:
            numbers = np.stack([tifffile.imread(str(path).replace("{BAND}", f"B{b.number:03}")) for b in _KEPT])
    numbers = numbers.astype(np.float32, copy=False)
    np.copyto(numbers, np.nan, where=(numbers == 0).all(axis=0) | np.isnan(numbers).any(axis=0))
    return Patch(numbers, Calibration(_RADIANCE, (0.0,) * len(_KEPT), _RADIANCE))


def _distinct(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    keys = (cells[0].astype(np.int64) << 42) + (cells[1].astype(np.int64) << 21) + cells[2]
    _, first, owners = np.unique(keys, return_index=True, return_inverse=True)
    return first, owners


def _read_csv(path: Path) -> pa.Table:
    from pyarrow import csv

    return csv.read_csv(path)
