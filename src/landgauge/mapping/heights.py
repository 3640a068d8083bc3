"""Measured canopy heights, in metres on any grid, with the biomass that they imply."""

import datetime as dt
from functools import partial
from pathlib import Path

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.mapping.biomass import Biomass
from landgauge.physics.heights import metres_in, require_canopy, require_length, screened
from landgauge.raster.file import UNDECLARED_FILL, RasterFile
from landgauge.raster.grid import Grid, Window
from landgauge.raster.header import require_georeferencing
from landgauge.raster.resample import resample
from landgauge.sensors.dates import find_date

_ENOUGH_TO_JUDGE = 1 << 20


class HeightRaster:
    """One band of heights above the ground. It counts what it reads, so that `verify` can judge the unit."""

    def __init__(self, path: Path, unit: str | None = None, date: dt.date | None = None) -> None:
        if path.suffix.lower() in (".csv", ".xlsx", ".h5", ".zip", ".shp", ".geojson"):
            raise LandgaugeError(
                f"{path} is not a raster. To map from points, first `landgauge train` a model on them."
            )
        self.file = RasterFile(path)
        header = self.file.header
        require_georeferencing(header.grid, path)
        named = [band for band in header.bands if band.description.lower() == "height"]
        if len(header.bands) > 1 and not named:
            raise LandgaugeError(
                f"{path} has {len(header.bands)} bands and none is named height. Give a one-band raster of canopy "
                "heights, and check that the image and the heights are not swapped."
            )
        self.grid = header.grid
        self._band = band = (named or header.bands)[0]
        require_length(unit)
        tags = {key.lower(): value for key, value in (header.tags | band.tags).items()}
        own = band.unit or tags.get("units") or tags.get("unit") or ""
        if band.unit and metres_in(own) is None and unit is None and own.lower() not in ("unknown", "none"):
            raise LandgaugeError(f"{path} gives its unit as {own!r}, which is no known length. Pass --height-unit.")
        self._has_own_unit = metres_in(own) is not None
        self.unit = own if self._has_own_unit else unit or "m"
        self._metres = metres_in(self.unit) or 1.0
        self.notes = []
        if unit and metres_in(unit) != self._metres:
            self.notes.append(f"{path} states its own unit, {own}, so --height-unit {unit} was not applied to it.")
        if not (unit or self._has_own_unit):
            self.notes.append(f"{path} states no unit, so metres were assumed. If it is in feet, pass --height-unit.")
        self.date = date or find_date(path.name, header.tags)
        self._fill = (*UNDECLARED_FILL, *([255] if band.dtype == "uint8" and self._metres == 1 else []))
        self._counts, self._reported = np.zeros((2, 3), np.int64)

    def __str__(self) -> str:
        return str(self.file)

    @property
    def paths(self) -> list[Path]:
        return self.file.paths

    def read_onto(self, grid: Grid, biomass: Biomass) -> dict[str, np.ndarray]:
        """`height`, `agb` and `carbon`. Biomass is convex in height, so it is worked out before resampling.

        A fitted allometry is the exception: it was fitted to a map's resampled heights, and holds for those.
        """
        layers = resample(partial(self._read, biomass), 1 + len(biomass.allometries), self.file.grid, grid)
        agb = biomass.choose(biomass.candidates(layers[0]) if biomass.fitted else list(layers[1:]), grid)
        return {"height": layers[0], "agb": agb, "carbon": agb * biomass.carbon_fraction}

    def new_counts(self) -> np.ndarray:
        """Since the last call. Those of every process that read the file add up."""
        counts = self._counts.copy()
        new, self._reported = counts - self._reported, counts
        return new

    def verify(self, counts: np.ndarray | None = None) -> None:
        """Refuse the file if the values read so far cannot be canopy heights in its unit."""
        remedy = "correct the unit in the file (gdal_edit -units)" if self._has_own_unit else "pass --height-unit"
        require_canopy((self._counts if counts is None else counts).tolist(), self, self.unit, remedy)

    def _read(self, biomass: Biomass, window: Window) -> np.ndarray:
        stored = self.file.read_values([self._band.index], window, self._fill)[0]
        heights, counts = screened(stored * (self._band.scale * self._metres) + self._band.offset * self._metres)
        self._counts += counts
        if self._counts[0] > _ENOUGH_TO_JUDGE and self._counts[1] > self._counts[0] / 4:
            self.verify()
        return np.stack([heights, *biomass.candidates(heights)])
