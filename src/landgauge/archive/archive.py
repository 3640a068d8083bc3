"""MERGED: rewrite this docstring.

Which of a location's dates stand for it when a model takes fewer, and which pixels they leave unseen.

An archive opened for reading.
"""

import copy
import datetime as dt
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
import shapely.affinity

from landgauge import parsing
from landgauge.archive import released
from landgauge.archive.catalog import column, in_period, location_starts, read_catalog
from landgauge.archive.cells import Cell, CellGrid, zone_crs
from landgauge.archive.manifest import read_manifest
from landgauge.archive.patches import Patch, read_patch
from landgauge.errors import LandgaugeError
from landgauge.raster.grid import LONLAT, METRES_PER_DEGREE
from landgauge.raster.parallel import run_blocks
from landgauge.vector.regions import parse_regions

_TRUE_COLOUR = {"red": 650, "green": 560, "blue": 480}


def evenly_spaced(held: int, count: int) -> list[int]:
    """Positions from the first to the last, rounded down as in the paper; one alone is the middle one."""
    if held <= count:
        return list(range(held))
    return [(held - 1) // 2] if count == 1 else [step * (held - 1) // (count - 1) for step in range(count)]


def missing_pixels(images: np.ndarray) -> np.ndarray:
    """Where no band of (..., band, row, column) has a value."""
    return np.isnan(np.fmax.reduce(images, axis=-3))


def unseen_pixels(frames: np.ndarray, horizon: str) -> np.ndarray:
    """Where nothing can be told: a change needs both its frames, and any other task one."""
    missing = missing_pixels(frames)
    return np.asarray(missing.any(axis=0) if horizon == "change" else missing.all(axis=0))


class Series(NamedTuple):
    dates: list[dt.date]
    values: np.ndarray
    """(date, band, row, column)"""


class BandStatistics(NamedTuple):
    mean: np.ndarray
    deviation: np.ndarray
    pixels: np.ndarray


class Archive:
    """Patches by cell and date: an archive from `ingest`, or the ChronoEarth authors' release as it is."""

    def __init__(self, path: parsing.SomePath) -> None:
        named = parsing.path(path).absolute()
        folder = named.parent if named.is_file() else named
        description = read_manifest(folder)
        self.is_released = description is None
        self.description = description or released.DESCRIPTION
        if description:
            self.root, self.catalog = folder, read_catalog(folder)
        elif table := named if named.is_file() else released.find_table(folder):
            self.root, self.catalog = released.read_released(table)
        else:
            raise LandgaugeError(f"{path} is not an archive. Give the folder that `landgauge ingest` wrote.")

    def __str__(self) -> str:
        return str(self.root)

    def __len__(self) -> int:
        return len(self.catalog)

    @property
    def cells(self) -> CellGrid:
        return self.description.cells

    @cached_property
    def sequences(self) -> dict[str, range]:
        """For each UID, its rows of the catalog, which are in date order."""
        starts = location_starts(self.catalog).tolist()
        uids = self.catalog["uid"].take(np.array(starts[:-1], int)).to_pylist()
        return {uid: range(*ends) for uid, ends in zip(uids, pairwise(starts), strict=True)}

    def select(
        self,
        *,
        region: parsing.SomeWords | None = None,
        area: parsing.SomePath | Sequence[float] | None = None,
        dates: str | tuple[parsing.SomeDate, parsing.SomeDate] | None = None,
        uids: Iterable[str] | None = None,
        min_observations: int = 1,
    ) -> Archive:
        """The patches that meet every condition. Observations are counted after the other conditions."""
        table = self.catalog
        if region is not None:
            table = table.filter(pc.is_in(table["region"], pa.array(parse_regions(region))))
        if uids is not None:
            named = [Cell.parse(uid).uid for uid in ([uids] if isinstance(uids, str) else uids)]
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
        """The same archive with only these rows of its catalog."""
        selected = copy.copy(self)
        vars(selected).pop("sequences", None)
        selected.catalog = table
        return selected

    def patch(self, patch: int | str) -> Patch:
        """The stored numbers of a row of the catalog, or of a path from it."""
        path = self.root / (patch if isinstance(patch, str) else self.catalog["path"][int(patch)].as_py())
        return released.read_released_patch(path) if self.is_released else read_patch(path)

    def read(self, patch: int | str, *, radiance: bool = False) -> np.ndarray:
        """float32 (band, row, column) in the archive's unit, NaN at nodata."""
        stored = self.patch(patch)
        if radiance and not stored.calibration.radiance_scales:
            raise LandgaugeError(f"{self} holds {self.description.unit} values, with no radiance. Read it as it is.")
        return stored.values(radiance=radiance)

    def sequence(self, uid: str) -> Series:
        if (rows := self.sequences.get(Cell.parse(uid).uid)) is None:
            raise LandgaugeError(f"{self} has no location {uid}. `sequences` lists those that it has.")
        return Series(self.catalog["date"][rows.start : rows.stop].to_pylist(), np.stack([*map(self.read, rows)]))

    def statistics(self, most_patches: int | None = None) -> BandStatistics:
        """Of the valid pixels: of every patch, or of this many spread evenly through the catalog."""
        if not len(self):
            raise LandgaugeError(f"No patch of {self} is selected, so there are no statistics. Select more.")
        rows = np.linspace(0, len(self) - 1, min(most_patches or len(self), len(self))).round().astype(int)
        return band_statistics(run_blocks(self.read, rows.tolist()))

    def picture(self, patch: int | str) -> np.ndarray:
        return true_colour(self.read(patch), self.colour_bands)

    @cached_property
    def colour_bands(self) -> list[int]:
        bands = self.description.bands
        names = [band.name for band in bands]
        if set(_TRUE_COLOUR) <= set(names):
            return [names.index(name) for name in _TRUE_COLOUR]
        if any(wavelengths := [band.wavelength_nm or 0 for band in bands]):
            return [int(np.abs(np.subtract(wavelengths, centre)).argmin()) for centre in _TRUE_COLOUR.values()]
        return [min(position, len(bands) - 1) for position in (2, 1, 0)]

    def _touching(self, value: parsing.SomePath | Sequence[float], locations: pa.Table) -> np.ndarray:
        from landgauge.vector.aoi import AreaOfInterest
        from landgauge.vector.features import reproject

        area = AreaOfInterest.parse(value)
        cells = np.stack([column(locations, name) for name in Cell._fields])
        if area.crs is None and len(np.unique(cells[0])) > 1:
            raise LandgaugeError(f"{self} spans several UTM zones, so {area.name} is ambiguous. Give it in degrees.")
        shape = shapely.union_all(reproject(area.shapes, area.crs or zone_crs(int(cells[0, 0])), LONLAT))
        shape = shapely.union_all([shapely.affinity.translate(shape, turn) for turn in (-360, 0, 360)])
        lons, lats = column(locations, "lon"), column(locations, "lat")
        inside = shapely.contains_xy(shape, lons, lats)
        # Only cells near the edge need their outlines worked out.
        reach = self.cells.side_m / METRES_PER_DEGREE / np.cos(np.radians(np.abs(lats).max()))
        near = ~inside & shapely.contains_xy(shape.buffer(reach), lons, lats)
        inside[near] = shapely.intersects(shape, self.cells.footprints(*cells[:, near]))
        return inside


def band_statistics(images: Iterable[np.ndarray]) -> BandStatistics:
    sums = np.zeros((3, 1))
    for image in images:
        values = image.reshape(len(image), -1).astype(np.float64)
        count = (values == values).sum(axis=1)
        np.nan_to_num(values, copy=False)
        sums = sums + np.stack([count, values.sum(axis=1), np.vecdot(values, values)])
    mean, squares = sums[1:] / np.maximum(sums[0], 1)
    return BandStatistics(mean, np.sqrt(np.maximum(squares - mean**2, 0)), sums[0].astype(np.int64))


def true_colour(image: np.ndarray, bands: Sequence[int], like: np.ndarray | None = None) -> np.ndarray:
    """(row, column, 3) from 0 to 1, stretched to suit the image or one `like` it, and grey at nodata."""
    reference = (image if like is None else like)[list(bands)].reshape(3, -1)
    reference = reference[:, ~np.isnan(reference).any(axis=0)]
    low, high = np.percentile(reference, [2, 98], axis=1) if reference.size else (0, 1)
    return np.nan_to_num(
        ((image[list(bands)].transpose(1, 2, 0) - low) / np.maximum(high - low, 1e-9)).clip(0, 1), nan=0.6
    )
