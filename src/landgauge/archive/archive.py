"""An archive opened for reading: one that `ingest` wrote, or the ChronoEarth authors' own release.

The functions after `Archive` work on the images that it gives, and those at the end read each layout of the release
that the authors' paper, documents and code describe.
"""

import copy
import datetime as dt
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
import shapely.affinity
import tifffile
from rasterio.crs import CRS

from landgauge import parsing
from landgauge.archive.catalog import (
    FILE_NAME,
    SCHEMA,
    column,
    in_period,
    location_starts,
    ordered,
    read_catalog,
    read_table,
)
from landgauge.archive.cells import Cell, CellGrid, zone_crs
from landgauge.archive.manifest import ArchiveBand, ArchiveManifest, read_manifest
from landgauge.archive.patches import Calibration, Patch, read_patch, readable
from landgauge.errors import LandgaugeError
from landgauge.options.groups import SomeArea, SomePeriod
from landgauge.physics.variables import Unit
from landgauge.raster.grid import LONLAT, METRES_PER_DEGREE
from landgauge.raster.parallel import run_blocks
from landgauge.sensors.vendors.hyperion import DIVISORS, band_table
from landgauge.vector.regions import parse_regions, regions_at

_TRUE_COLOUR = {"red": 650, "green": 560, "blue": 480}
_RELEASE_FOLDERS = ("", "dataset", "EO1H")
_RELEASE_UID = r"(?P<epsg>\d{5})[:_](?P<col>-?\d+)[:_](?P<row>-?\d+)$"
_RELEASE_BANDS = [band for band in band_table() if band.kept]
_BAND_TEMPLATE = "_{BAND}_L1T.TIF"


class ArchiveContents(NamedTuple):
    """What a reader finds in a folder of patches. Each layout has a function that gives one."""

    root: Path
    manifest: ArchiveManifest
    catalog: pa.Table
    read_patch: Callable[[Path], Patch]
    is_on_cells: bool = True
    """False where patches are known only by their paths, so that the catalog is empty."""


class Series(NamedTuple):
    """The images of one location, in date order.

    Attributes
    ----------
    dates : list of datetime.date
        The day of each image.
    values : numpy.ndarray
        float32 (date, band, row, column) in the archive's unit, NaN at nodata.
    """

    dates: list[dt.date]
    values: np.ndarray


class PixelStatistics(NamedTuple):
    """The statistics of each band's valid pixels.

    Attributes
    ----------
    mean, deviation : numpy.ndarray
        The mean and the standard deviation, in the archive's unit.
    pixels : numpy.ndarray
        How many pixels they were taken over.
    """

    mean: np.ndarray
    deviation: np.ndarray
    pixels: np.ndarray


class Archive:
    """Square patches of imagery by cell and date, with a catalog.

    `len(archive)` counts the patches. No file stays open, so an archive needs no closing and can be sent to other
    processes.

    Parameters
    ----------
    path : str or path
        The folder that `ingest` wrote, or the ChronoEarth authors' release or its table.

    Attributes
    ----------
    root : pathlib.Path
        The folder that the catalog's paths start from.
    catalog : pyarrow.Table
        One row for each patch, ordered by cell and date: `uid`, `date`, `path`, `region`, `epsg`, `col`, `row`, `lon`,
        `lat`, `valid` and `scenes`.
    description : ArchiveManifest
        The `sensor`, `unit`, `bands`, `size` in pixels and `resolution` in metres.

    Examples
    --------
    >>> archive = landgauge.Archive("archive")
    >>> part = archive.select(region="EU", min_observations=3)
    >>> dates, values = part.sequence(next(iter(part.sequences)))
    """

    def __init__(self, path: parsing.SomePath | ArchiveContents) -> None:
        contents = path if isinstance(path, ArchiveContents) else _read_contents(path)
        self.root = contents.root
        self.description = contents.manifest
        self.catalog = contents.catalog
        self._read_patch = contents.read_patch
        self._is_on_cells = contents.is_on_cells

    def __repr__(self) -> str:
        manifest = self.description
        return (
            f"<Archive {str(self.root)!r}: {len(self):,} patches of {manifest.size} pixels at "
            f"{manifest.resolution:g} m, {len(manifest.bands)} bands>"
        )

    def __str__(self) -> str:
        return str(self.root)

    def __len__(self) -> int:
        return len(self.catalog)

    @property
    def cells(self) -> CellGrid:
        """The grid of cells, which gives each one's CRS, transform and footprint."""
        return self.description.cells

    @cached_property
    def sequences(self) -> dict[str, range]:
        """Each location's UID, with the range of its rows in the catalog, which are in date order."""
        starts = location_starts(self.catalog).tolist()
        uids = self.catalog["uid"].take(np.array(starts[:-1], int)).to_pylist()
        return {uid: range(*ends) for uid, ends in zip(uids, pairwise(starts), strict=True)}

    def select(
        self,
        *,
        region: parsing.SomeWords | None = None,
        area: SomeArea | None = None,
        dates: SomePeriod | None = None,
        uids: Iterable[str] | None = None,
        min_observations: int = 1,
    ) -> Archive:
        """Return the patches that meet every condition, as a smaller archive.

        Parameters
        ----------
        region : str or list of str, optional
            Any of AF, NA, SWA, LA, EA, OC, EU, AC and SEA.
        area : path, shape, GeoDataFrame or four numbers, optional
            Polygons, or west, south, east and north in degrees. The cells that it touches are kept.
        dates : str or pair of dates, optional
            A period, as in "2004/2010". Both ends are included.
        uids : list of str, optional
            Cells, as in "32658:134:1931".
        min_observations : int
            The fewest dates that a location must have left after the other conditions.

        Returns
        -------
        Archive
            An archive over the same files, with fewer rows in its catalog.

        Examples
        --------
        >>> archive.select(area=(5, 45, 15, 55), dates="2004/2010", min_observations=3)
        """
        if not self._is_on_cells:
            raise LandgaugeError(
                f"{self} is not on the cell grid, so it has no cells to choose. Fine-tune on its task."
            )
        table = self.catalog
        if region is not None:
            table = table.filter(pc.is_in(table["region"], pa.array(parse_regions(region))))
        if uids is not None:
            listed = [uids] if isinstance(uids, str) else uids
            named = [Cell.parse(uid).uid for uid in listed]
            table = table.filter(pc.is_in(table["uid"], pa.array(named, pa.string())))
        if period := parsing.period(dates):
            table = table.filter(in_period(table, period))
        if area is not None or min_observations > 1:
            starts = location_starts(table)
            kept = np.diff(starts) >= min_observations
            if area is not None and kept.any():
                kept[kept] = self._touching(area, table.take(starts[:-1][kept]))
            table = table.filter(np.repeat(kept, np.diff(starts)))
        return self.with_catalog(table)

    def with_catalog(self, table: pa.Table) -> Archive:
        """Return the same archive with only some rows of its catalog.

        Parameters
        ----------
        table : pyarrow.Table
            Rows of `catalog`, in their order.

        Returns
        -------
        Archive
            An archive over the same files.

        Examples
        --------
        >>> archive.with_catalog(archive.catalog.filter(pyarrow.compute.field("valid") == 1))
        """
        selected = copy.copy(self)
        selected.__dict__.pop("sequences", None)  # cached for the other catalog
        selected.catalog = table
        return selected

    def patch(self, patch: int | str) -> Patch:
        """Read a patch as it is stored.

        Parameters
        ----------
        patch : int or str
            A row of the catalog, or a path from it.

        Returns
        -------
        Patch
            The sensor's own `numbers` as (band, row, column), their `calibration`, and which pixels are `valid`.

        Examples
        --------
        >>> archive.patch(0).numbers.dtype
        dtype('int16')
        """
        path = patch if isinstance(patch, str) else self.catalog["path"][int(patch)].as_py()
        return self._read_patch(self.root / path)

    def read(self, patch: int | str, *, radiance: bool = False) -> np.ndarray:
        """Read the physical values of a patch.

        Parameters
        ----------
        patch : int or str
            A row of the catalog, or a path from it.
        radiance : bool
            Give radiance in place of reflectance. Only archives of Hyperion have it.

        Returns
        -------
        numpy.ndarray
            float32 (band, row, column) in the archive's unit, NaN at nodata.

        Examples
        --------
        >>> archive.read(0).shape
        (155, 128, 128)
        """
        stored = self.patch(patch)
        if radiance and not stored.calibration.radiance_scales:
            raise LandgaugeError(f"{self} holds {self.description.unit} values, with no radiance. Read it as it is.")
        return stored.values(radiance=radiance)

    def sequence(self, uid: str) -> Series:
        """Read every image of one location.

        Parameters
        ----------
        uid : str
            The location's cell, which is one of the keys of `sequences`.

        Returns
        -------
        Series
            The `dates` in order, and the `values` as float32 (date, band, row, column) with NaN at nodata.

        Examples
        --------
        >>> dates, values = archive.sequence("32658:134:1931")
        """
        rows = self.sequences.get(Cell.parse(uid).uid)
        if rows is None:
            raise LandgaugeError(f"{self} has no location {uid}. `sequences` lists those that it has.")
        dates = self.catalog["date"][rows.start : rows.stop].to_pylist()
        return Series(dates, np.stack([self.read(row) for row in rows]))

    def statistics(self, most_patches: int | None = None) -> PixelStatistics:
        """Compute each band's mean and standard deviation over the valid pixels.

        Parameters
        ----------
        most_patches : int, optional
            Read only this many patches, spread evenly through the catalog. By default all are read.

        Returns
        -------
        PixelStatistics
            The `mean`, the standard `deviation` and the number of `pixels`, each with one value for each band.

        Examples
        --------
        >>> mean, std, pixels = archive.statistics(most_patches=1000)
        """
        if not len(self):
            raise LandgaugeError(f"No patch of {self} is selected, so there are no statistics. Select more.")
        count = min(most_patches or len(self), len(self))
        rows = np.linspace(0, len(self) - 1, count).round().astype(int)
        return band_statistics(run_blocks(self.read, rows.tolist()))

    def picture(self, patch: int | str) -> np.ndarray:
        """Draw a patch in true colour.

        Parameters
        ----------
        patch : int or str
            A row of the catalog, or a path from it.

        Returns
        -------
        numpy.ndarray
            (row, column, 3) from 0 to 1, stretched between the 2nd and 98th percentiles, and grey at nodata.

        Examples
        --------
        >>> matplotlib.pyplot.imshow(archive.picture(0))
        """
        return true_colour(self.read(patch), self.colour_bands)

    @cached_property
    def colour_bands(self) -> list[int]:
        """The positions of the bands that stand for red, green and blue."""
        bands = self.description.bands
        names = [band.name for band in bands]
        if set(_TRUE_COLOUR) <= set(names):
            return [names.index(name) for name in _TRUE_COLOUR]
        wavelengths = np.array([band.wavelength_nm or 0 for band in bands])
        if wavelengths.any():
            return [int(np.abs(wavelengths - centre).argmin()) for centre in _TRUE_COLOUR.values()]
        return [min(position, len(bands) - 1) for position in (2, 1, 0)]

    def _touching(self, value: Any, locations: pa.Table) -> np.ndarray:
        from landgauge.vector.aoi import AreaOfInterest
        from landgauge.vector.features import reproject

        area = AreaOfInterest("the area", *_shapes_of(value)) if _has_shapes(value) else AreaOfInterest.parse(value)
        cells = np.stack([column(locations, name) for name in Cell._fields])
        if area.crs is None and len(np.unique(cells[0])) > 1:
            raise LandgaugeError(f"{self} spans several UTM zones, so {area.name} is ambiguous. Give it in degrees.")
        shape = shapely.union_all(reproject(area.shapes, area.crs or zone_crs(int(cells[0, 0])), LONLAT))
        shape = shapely.union_all([shapely.affinity.translate(shape, turn) for turn in (-360, 0, 360)])
        lons, lats = column(locations, "lon"), column(locations, "lat")
        inside = shapely.contains_xy(shape, lons, lats)
        # Only cells near the edge need their outlines worked out.
        max_latitude = np.radians(np.abs(lats).max())
        reach = self.cells.side_m / METRES_PER_DEGREE / np.cos(max_latitude)
        near = ~inside & shapely.contains_xy(shape.buffer(reach), lons, lats)
        inside[near] = shapely.intersects(shape, self.cells.footprints(*cells[:, near]))
        return inside


def evenly_spaced(total: int, count: int) -> list[int]:
    """Choose `count` of `total` positions from the first to the last, rounded down as in the paper."""
    if total <= count:
        return list(range(total))
    if count == 1:
        return [(total - 1) // 2]
    return [step * (total - 1) // (count - 1) for step in range(count)]


def missing_pixels(images: np.ndarray) -> np.ndarray:
    """Return where no band of (..., band, row, column) has a value."""
    return np.isnan(np.fmax.reduce(images, axis=-3))


def unseen_pixels(frames: np.ndarray, horizon: str) -> np.ndarray:
    """Return where the frames show too little: a change needs both of its frames, and any other task one."""
    missing = missing_pixels(frames)
    return np.asarray(missing.any(axis=0) if horizon == "change" else missing.all(axis=0))


def band_statistics(images: Iterable[np.ndarray]) -> PixelStatistics:
    """Compute each band's statistics over images of (band, row, column) that are NaN at nodata."""
    sums = np.zeros((3, 1))
    for image in images:
        values = image.reshape(len(image), -1).astype(np.float64)
        count = np.count_nonzero(~np.isnan(values), axis=1)
        np.nan_to_num(values, copy=False)
        sums = sums + np.stack([count, values.sum(axis=1), np.vecdot(values, values)])
    mean, squares = sums[1:] / np.maximum(sums[0], 1)
    variance = np.maximum(squares - mean**2, 0)
    return PixelStatistics(mean, np.sqrt(variance), sums[0].astype(np.int64))


def true_colour(image: np.ndarray, bands: Sequence[int], like: np.ndarray | None = None) -> np.ndarray:
    """Return (row, column, 3) from 0 to 1, stretched to suit the image or one `like` it, and grey at nodata."""
    reference = (image if like is None else like)[list(bands)].reshape(3, -1)
    reference = reference[:, ~np.isnan(reference).any(axis=0)]
    low, high = np.percentile(reference, [2, 98], axis=1) if reference.size else (0, 1)
    colours = image[list(bands)].transpose(1, 2, 0)
    stretched = (colours - low) / np.maximum(high - low, 1e-9)
    return np.nan_to_num(stretched.clip(0, 1), nan=0.6)


def _has_shapes(area: object) -> bool:
    items = area if isinstance(area, list | tuple) else [area]
    return hasattr(area, "geometry") or any(isinstance(item, shapely.Geometry) for item in items)


def _shapes_of(area: Any) -> tuple[np.ndarray, CRS | None]:
    """Return the shapes of a GeoDataFrame or of shapely, and their CRS. With none, they are read as a box is."""
    shapes = np.array(getattr(area, "geometry", area), dtype=object, ndmin=1)
    if crs := getattr(area, "crs", None):
        return shapes, CRS.from_user_input(crs)
    can_be_degrees = (np.abs(shapely.total_bounds(shapes)) <= (180, 90, 180, 90)).all()
    return shapes, LONLAT if can_be_degrees else None


def _read_contents(path: parsing.SomePath) -> ArchiveContents:
    named = parsing.path(path).absolute()
    folder = named.parent if named.is_file() else named
    if manifest := read_manifest(folder):
        return ArchiveContents(folder, manifest, read_catalog(folder), read_patch)
    table = named if named.is_file() else find_table(folder)
    if table is None:
        raise LandgaugeError(f"{path} is not an archive. Give the folder that `landgauge ingest` wrote.")
    return _read_release(table)


def find_table(root: Path) -> Path | None:
    """Find the catalog of an archive, ours or the authors', in a folder."""
    tables = (root / folder / name for name in (FILE_NAME, "metadata.csv") for folder in _RELEASE_FOLDERS)
    return next(filter(Path.is_file, tables), None)


def days_of(stamps: np.ndarray) -> np.ndarray:
    """Return the dates of the release's YYYYDDD numbers. Any other number is a ValueError."""
    is_plausible = (stamps > 1_970_000) & (stamps < 2_100_000)
    numbers = np.where(is_plausible, stamps, 0).astype(np.int64)
    years, days = np.divmod(numbers, 1000)
    starts = (years - 1970).astype("datetime64[Y]")
    dates = starts.astype("datetime64[D]") + (days - 1).astype("timedelta64[D]")
    wrong = dates.astype("datetime64[Y]") != starts
    if wrong.any():
        raise ValueError(f"the timestamp {stamps[wrong][0]} is not YYYYDDD")
    return dates


def _read_release(path: Path) -> ArchiveContents:
    """Read the ChronoEarth authors' table as our catalog, and find the folder that its paths start from."""
    from pyarrow import csv

    manifest = ArchiveManifest(
        sensor="Hyperion L1T",
        unit=Unit.RADIANCE,  # the release does not keep the sun's elevation, which reflectance needs
        bands=tuple(
            ArchiveBand(name=b.name, wavelength_nm=b.wavelength_nm, width_nm=b.width_nm) for b in _RELEASE_BANDS
        ),
        size=CellGrid.size,
        resolution=CellGrid.resolution,
    )
    try:
        table = csv.read_csv(path) if path.suffix == ".csv" else read_table(path)
        catalog = _catalog_of_release(table, manifest.cells)
    except (KeyError, ValueError, pa.ArrowException) as error:
        cause = str(error).strip("'")
        raise LandgaugeError(
            f"{path} is not the catalog of an archive ({cause}). It needs location_uid, region, timestamp and "
            "image_path, or else the archive.json that `ingest` wrote beside it."
        ) from error
    root = path.parent
    if len(catalog):
        example = Path(catalog["path"][0].as_py()).parent
        root = next((root / folder for folder in _RELEASE_FOLDERS if (root / folder / example).is_dir()), root)
    return ArchiveContents(root, manifest, ordered(catalog), _read_released_patch)


def _catalog_of_release(table: pa.Table, grid: CellGrid) -> pa.Table:
    parts = pc.extract_regex(table["location_uid"], _RELEASE_UID)
    if parts.null_count:
        raise ValueError("a UID is not EPSG:column:row")
    epsg, col, row = (pc.struct_field(parts, name) for name in Cell._fields)
    stamps = table["timestamp"].cast(pa.int64()).to_numpy()

    # Each location is projected once, however many dates it has.
    cells = np.stack([part.cast(pa.int32()).to_numpy() for part in (epsg, col, row)])
    keys = (cells[0].astype(np.int64) << 42) + (cells[1].astype(np.int64) << 21) + cells[2]
    _, firsts, locations = np.unique(keys, return_index=True, return_inverse=True)
    lons, lats = grid.centres(*cells[:, firsts])
    regions = table["region"].cast(pa.string())
    if regions.null_count:  # pandas takes NA, North America, for a missing value
        regions = pc.coalesce(regions, regions_at(lons, lats)[locations])

    # The release names no scenes. Those of one day and zone are taken for one swath.
    swaths = pc.binary_join_element_wise(epsg, pa.array(stamps).cast(pa.string()), "_")
    columns = {
        "uid": pc.binary_join_element_wise(epsg, col, row, ":"),
        "date": days_of(stamps),
        "path": table["image_path"],
        "region": regions,
        "epsg": epsg,
        "col": col,
        "row": row,
        "lon": lons[locations],
        "lat": lats[locations],
        "valid": np.full(len(table), np.nan),
        "scenes": pa.ListArray.from_arrays(np.arange(len(table) + 1, dtype=np.int32), swaths.combine_chunks()),
    }
    return pa.table(columns).cast(SCHEMA)


def _read_released_patch(path: Path) -> Patch:
    """Read a patch of the release, which is one file of all bands or one file for each."""
    stacked = path.with_name(path.name.replace(_BAND_TEMPLATE, ".TIF"))
    with readable(stacked):
        if stacked.exists() or stacked == path:
            numbers = tifffile.imread(stacked)
            if len(numbers) != len(_RELEASE_BANDS):
                numbers = numbers.transpose(2, 0, 1)
        else:
            files = [str(path).replace("{BAND}", f"B{band.number:03}") for band in _RELEASE_BANDS]
            numbers = np.stack([tifffile.imread(file) for file in files])
    numbers = numbers.astype(np.float32, copy=False)
    is_fill = (numbers == 0).all(axis=0) | np.isnan(numbers).any(axis=0)
    np.copyto(numbers, np.nan, where=is_fill)
    scales = tuple(1 / DIVISORS[band.detector] for band in _RELEASE_BANDS)
    return Patch(numbers, Calibration(scales, (0.0,) * len(scales), scales))
