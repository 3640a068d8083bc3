"""Rasters of reference measurements, read onto any grid: canopy heights in metres, and `--target` variables."""

import datetime as dt
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.inputs import is_points
from landgauge.measurements.height_values import (
    BYTE_CODES,
    LOWEST_M,
    TALLEST_M,
    TREE_SIZED_CODES,
    CodeCounts,
    RangeCounts,
    could_be_code,
    height_unit,
    is_ground_noise,
    is_tall_stand,
    isolated_codes,
    require_canopy,
    screen_heights,
)
from landgauge.options.groups import SomeTargets
from landgauge.physics.variables import CLEAR_COUNT, VARIABLES
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.raster.resample import Reader, resample
from landgauge.raster.single_band import MeasurementRaster, outlying_codes
from landgauge.sensors.dates import find_date

_MIN_PIXELS_TO_JUDGE = 1 << 20
_MIN_FILL_PIXELS = 16
_RANGE_COUNTS = len(RangeCounts._fields)  # in an array of counts, these come before those of the codes


class BiomassFormula(Protocol):
    """What turns heights into biomass and carbon while they are resampled."""

    def from_heights(self, read_heights: Reader, source: Grid, target: Grid) -> dict[str, np.ndarray]:
        """Return `height`, `agb` and `carbon` on `target`, from heights that are read on `source`."""


class HeightFile(MeasurementRaster):
    """A raster's band of heights, with its unit and its undeclared fill."""

    def __init__(self, path: Path, unit: str | None) -> None:
        super().__init__(path, "canopy heights", "height")
        self.unit = height_unit(self, self.band, unit)

    def in_metres(self, stored: np.ndarray) -> np.ndarray:
        """Return the heights that these stored numbers stand for."""
        return stored * (self.band.scale * self.unit.metres) + self.band.offset * self.unit.metres

    def _choose_fill(self, values: np.ndarray) -> set[float]:
        """Add the codes that no tree could measure and those that stand apart, whatever nodata the file declares."""
        codes = np.array(sorted(outlying_codes(values, are_classes=False)), int)
        heights = self.in_metres(codes)
        impossible = codes[(heights > TALLEST_M) | (heights < LOWEST_M)]
        fill = super()._choose_fill(values).union(impossible.tolist())
        if self.band.dtype != "uint8" and self.in_metres(np.array(255)) <= TALLEST_M:
            fill -= {254, 255}  # they are 8-bit fill, and here a height in dm, cm or ft like any other
            self._outlying -= {254, 255}
        if could_be_code(values, self.in_metres(values)).any():  # only then is the sample read again, for its counts
            sample = np.concatenate([self.read_declared(window).ravel() for window in self.sample_windows()])
            sample = sample[~np.isin(sample, list(fill))]
            for code in isolated_codes(sample, self.in_metres, _MIN_FILL_PIXELS):
                has_unit = self.unit.is_given or self.unit.is_declared
                is_admitted = has_unit and is_tall_stand(code, float(self.in_metres(np.array(code))))
                if not (is_admitted or is_ground_noise(sample, code)):
                    fill.add(code)
        return fill


class HeightRaster:
    """One band of heights above the ground. It counts what it reads, so that `verify` can judge the values."""

    _file_type = HeightFile

    def __init__(self, path: Path, unit: str | None = None, date: dt.date | None = None) -> None:
        if is_points(path):
            raise LandgaugeError(
                f"{path} is not a raster. To map from points, first `landgauge train` a model on them."
            )
        self.file = self._file_type(path, unit)
        self.grid = self.file.grid
        self.unit = self.file.unit.name
        self.date = date or find_date(path.name, self.file.header.tags)
        self._counts = np.zeros(_RANGE_COUNTS + CodeCounts().array.size, np.int64)
        self._reported = self._counts.copy()

    def __str__(self) -> str:
        return str(self.file)

    def __getstate__(self) -> dict[str, object]:
        """Judge the file before it is sent to other processes, so that each does not read the sample again."""
        vars(self.file)["fill"] = self.file.fill
        return vars(self) | {"_judged_sample": self._judged_sample}

    @property
    def paths(self) -> list[Path]:
        """The files that the raster is read from."""
        return self.file.paths

    @property
    def notes(self) -> list[str]:
        """The guesses made about the file, as far as its sample and what has been read show them."""
        notes = [self.file.unit.note] if self.file.unit.note else []
        notes += self.file.notes
        counts = CodeCounts(self._sample_counts.array + self._counts[_RANGE_COUNTS:])
        codes = [str(code) for code in counts.pixels if code in self._codes and code not in self.file.fill]
        if codes:
            notes.append(
                f"{self} holds {', '.join(codes)}, taken as codes for water, snow or no data and not as trees. "
                "That ground has no height."
            )
        return notes

    def read_onto(self, grid: Grid, biomass: BiomassFormula) -> dict[str, np.ndarray]:
        """Return `height`, `agb` and `carbon` on any grid."""
        return biomass.from_heights(self._read, self.file.grid, grid)

    def new_counts(self) -> np.ndarray:
        """Return the counts since the last call. Those of every process that read the file add up."""
        counts = self._counts.copy()
        new = counts - self._reported
        self._reported = counts
        return new

    def verify(self, counts: np.ndarray | None = None) -> None:
        """Refuse the file if the values read so far cannot be canopy heights in its unit."""
        counts = self._counts if counts is None else counts
        unit = self.file.unit
        remedy = "correct the unit in the file (gdal_edit -units)" if unit.is_declared else "pass --height-unit"
        ranges = RangeCounts(*counts[:_RANGE_COUNTS].tolist())
        require_canopy(ranges, self, unit.name, remedy, unit_is_given=unit.is_given)
        CodeCounts(self._sample_counts.array + counts[_RANGE_COUNTS:]).require_unblended(self, self._codes)
        if ranges.total and not unit.is_given:
            tall_fraction = 1 - ranges.low / ranges.total
            CodeCounts(counts[_RANGE_COUNTS:]).require_no_stray_giants(self, self.grid.pixel_side_m, tall_fraction)

    @property
    def _codes(self) -> tuple[int, ...]:
        return self._judged_sample[0]

    @property
    def _sample_counts(self) -> CodeCounts:
        return self._judged_sample[1]

    @cached_property
    def _judged_sample(self) -> tuple[tuple[int, ...], CodeCounts]:
        """The heights in metres that are class codes in this file, and what its sample shows of them."""
        parts = [self.file.in_metres(self.file.read_declared(window)) for window in self.file.sample_windows()]

        def count(codes: tuple[int, ...]) -> CodeCounts:
            total = CodeCounts()
            for part in parts:
                total.array += CodeCounts.of(part, codes)[0].array
            return total

        codes: tuple[int, ...] = () if count(()).reaches_codes else TREE_SIZED_CODES
        # With no possible height beside it, 250 is more likely to be decimetres.
        if any((part <= TALLEST_M).any() for part in parts):
            codes += BYTE_CODES
        return codes, count(codes)

    def _read(self, window: PixelWindow) -> np.ndarray:
        heights = self.file.in_metres(self.file.read_band(window))
        code_counts, coded = CodeCounts.of(heights, self._codes)
        if coded is not None:
            heights[coded] = np.nan
        heights, range_counts = screen_heights(heights)
        self._counts += [*range_counts, *code_counts.array]
        total, impossible = self._counts[:2]
        if total > _MIN_PIXELS_TO_JUDGE and impossible > total / 4:
            self.verify()
        return heights[None]


def parse_target(target: SomeTargets) -> tuple[str, list[str]]:
    """Return the name of the variable that `--target` defines, and its files, folders or wildcards."""
    if isinstance(target, Mapping):
        target = [f"{name}={path}" for name, files in target.items() for path in parsing.paths(files)]
    names = set()
    paths = []
    for definition in [target] if isinstance(target, str) else target:
        parts = re.fullmatch(r"([A-Za-z]\w*)=(.+)", definition, re.ASCII)
        if not parts:
            raise LandgaugeError(f"--target is {definition!r}. Write NAME=RASTER, as in cover=cover.tif.")
        names.add(parts[1].lower())
        paths.append(parts[2])
    if len(names) > 1:
        raise LandgaugeError(f"--target names {' and '.join(sorted(names))}. Give one variable at a time.")
    name = names.pop()
    if name in (*VARIABLES, CLEAR_COUNT.name, "image"):
        raise LandgaugeError(f"--target {name} has a built-in name. Choose another, or pass heights as --height.")
    return name, paths


class TargetRaster:
    """A raster of a variable that landgauge does not know, which stands where a `HeightRaster` would in a pair."""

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
        """The guesses made about the file."""
        return self.file.notes

    def read_onto(self, grid: Grid, biomass: BiomassFormula) -> dict[str, np.ndarray]:
        """Return the variable on any grid. It implies no biomass."""
        return {self.name: resample(self.file.read_scaled, 1, self.grid, grid)[0]}

    def verify(self) -> None:
        """Accept the file: unlike heights, a variable of the user's own has no known range."""
