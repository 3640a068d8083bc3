"""The rasters of `--target NAME=RASTER`: measurements of a variable that landgauge does not know."""

import re
from pathlib import Path

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.inputs import is_points
from landgauge.mapping.biomass import Biomass
from landgauge.physics.variables import CLEAR_COUNT, VARIABLES
from landgauge.raster.grid import Grid
from landgauge.raster.resample import resample
from landgauge.raster.single_band import MeasurementRaster
from landgauge.sensors.dates import find_date

SomeTargets = str | list[str] | dict[str, str | Path]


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
        if is_points(path):
            raise LandgaugeError(f"{path} holds points or shapes, and --target takes rasters. Rasterise it first.")
        self.name = name
        self.file = MeasurementRaster(path, "a --target", name)
        self.grid = self.file.grid
        self.paths = self.file.paths
        self.unit = self.file.declared_unit()
        self.date = find_date(path.name, self.file.header.tags)

    def __str__(self) -> str:
        return str(self.file)

    @property
    def notes(self) -> list[str]:
        return self.file.notes

    def read_onto(self, grid: Grid, biomass: Biomass) -> dict[str, np.ndarray]:
        return {self.name: resample(self.file.read_scaled, 1, self.grid, grid)[0]}

    def verify(self) -> None:
        """Accept the file: unlike heights, a variable of the user's own has no known range."""
