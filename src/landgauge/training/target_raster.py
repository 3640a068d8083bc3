"""The rasters of `--target NAME=RASTER`: measurements of a variable that landgauge does not know."""

import re
from pathlib import Path

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.mapping.biomass import Biomass
from landgauge.physics.variables import CLEAR_COUNT, VARIABLES
from landgauge.raster.file import UNDECLARED_FILL, RasterFile
from landgauge.raster.grid import Grid, Window
from landgauge.raster.header import require_georeferencing
from landgauge.raster.resample import resample
from landgauge.sensors.dates import find_date
from landgauge.vector import height_points

SomeTargets = str | list[str] | dict[str, str | Path]
_FILL_OR_VALUE = (255, 999, -99, -999)  # fill if no other value comes near them


def parse_target(target: SomeTargets) -> tuple[str, list[str]]:
    """The variable's name, and its files, folders or wildcards."""
    if isinstance(target, dict):
        target = [f"{name}={path}" for name, path in target.items()]
    names, paths = set(), []
    for definition in [target] if isinstance(target, str) else target:
        if not (parts := re.fullmatch(r"([A-Za-z]\w*)=(.+)", definition, re.ASCII)):
            raise LandgaugeError(f"--target is {definition!r}. Write NAME=RASTER, as in cover=cover.tif.")
        names.add(parts[1].lower())
        paths.append(parts[2])
    if len(names) > 1:
        raise LandgaugeError(f"--target names {' and '.join(sorted(names))}. Give one variable at a time.")
    if (name := names.pop()) in (*VARIABLES, CLEAR_COUNT.name, "image"):
        raise LandgaugeError(f"--target {name} has a built-in name. Choose another, or pass heights as --height.")
    return name, paths


class TargetRaster:
    """Stands where a `HeightRaster` would in a pair."""

    def __init__(self, path: Path, name: str) -> None:
        if path.suffix.lower() in height_points.SUFFIXES:
            raise LandgaugeError(f"{path} holds points or shapes, and --target takes rasters. Rasterise it first.")
        self.file, self.name = RasterFile(path), name
        header = self.file.header
        require_georeferencing(header.grid, path)
        named = [band for band in header.bands if band.description.lower() == name]
        if len(header.bands) > 1 and not named:
            raise LandgaugeError(f"{path} has {len(header.bands)} bands and none is named {name}. Give one band.")
        self._band = (named or header.bands)[0]
        self.grid, self.paths = header.grid, self.file.paths
        self.unit, self.date = self._band.unit, find_date(path.name, header.tags)
        self.notes: list[str] = []
        self._fill = (*UNDECLARED_FILL, *[255] * (self._band.dtype == "uint8"))
        self._met: set[int] = set()
        self._approached: set[int] = set()

    def __str__(self) -> str:
        return str(self.file)

    def read_onto(self, grid: Grid, biomass: Biomass) -> dict[str, np.ndarray]:
        return {self.name: resample(self._read, 1, self.file.grid, grid)[0]}

    def verify(self) -> None:
        """Refuse the file if, in what has been read, a usual code for fill stands far from every other value."""
        if alone := self._met - self._approached:
            raise LandgaugeError(
                f"{self} holds {min(alone)} and no value near it, so that is probably fill. Declare it as nodata "
                f"(gdal_edit -a_nodata {min(alone)}), or rescale the raster if it is a measurement."
            )

    def _read(self, window: Window) -> np.ndarray:
        stored = self.file.read_values([self._band.index], window, self._fill)
        for code in set(_FILL_OR_VALUE) - self._approached:
            near = stored[np.abs(stored - code) < abs(code) / 2]
            if len(near):
                (self._met if (near == code).all() else self._approached).add(code)
        return stored * self._band.scale + self._band.offset
