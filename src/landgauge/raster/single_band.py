"""Rasters of one band: heights, other measurements, labels, masks and forest types.

Every command reads them by the rules here: which band is meant, what is fill although the file does not declare it,
and which unit and scale the file gives its values, wherever it keeps them.
"""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Protocol

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.raster.file import BandHeader, RasterFile, require_georeferencing
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.raster.resample import resample

UNDECLARED_FILL = (-9999, -99999, -32768, -32767, 9999, 32767, 65535)
"""These codes are fill wherever they occur."""
_DOUBTFUL_CODES = (255, 999, -99, -128, -999)
_MAX_NEAR_FRACTION = 0.4  # of a code; percentages and most legends stay this far below 255
_MIN_GAP_STEPS = 3
_SIDECAR_SUFFIXES = (".xml", ".ovr", ".msk", ".aux", ".prj")
_SCALE_RATIO = re.compile(r"<ScaleRatio>([^<]+)")
_LENGTH_IN_TEXT = re.compile(
    r"(?P<size>(?<![a-z\d])\d{1,3}[ _-]?)?(?<![a-z])"
    r"(?P<unit>(?:us[ _-]?(?:survey[ _-]?)?)?(?:ft|feet|foot)|[cdm]?m|(?:centi|deci|milli)?met(?:re|er)s?)"
    r"(?=[)\]]|$)"
)
_SAMPLE_SIDE = 128
_SAMPLES_ACROSS = 8


def undeclared_fill(values: np.ndarray | Collection[float], nodata: float | None, *, are_classes: bool) -> set[float]:
    """Return the codes that are fill in a raster with these stored values and this declared nodata.

    Besides `UNDECLARED_FILL`, they are the `outlying_codes`, unless the file declares that its fill is something
    else. The result may hold codes that are not among `values`, so it also serves the part of a file that a sample
    has missed.
    """
    if nodata is None or math.isnan(nodata):
        return {*UNDECLARED_FILL, *outlying_codes(values, are_classes=are_classes)}
    if nodata == 255 and not are_classes:
        return {*UNDECLARED_FILL, *outlying_codes(values, are_classes=False).intersection([254])}
    return set(UNDECLARED_FILL)


def outlying_codes(values: np.ndarray | Collection[float], *, are_classes: bool) -> set[int]:
    """Return those of 255, 999, -99, -128 and -999 that lie far outside the other values.

    Among classes, 255 beside nothing but 0 is the white of a mask. Among measurements, 254 goes with 255, because
    8-bit products use it for ground that they could not measure.
    """
    codes = _DOUBTFUL_CODES if are_classes else (254, *_DOUBTFUL_CODES)
    others = np.unique(values if isinstance(values, np.ndarray) else list(values)).astype(float)
    others = others[np.isfinite(others) & ~np.isin(others, [*codes, *UNDECLARED_FILL])]
    outlying = {code for code in codes if _is_outlying(code, others)}
    if are_classes and not others.any():
        outlying.discard(255)
    return outlying


def fill_note(source: object, codes: Collection[float], remedy: str) -> str:
    """Return the note that reports which codes were taken as fill."""
    listed = ", ".join(f"{code:g}" for code in sorted(codes))
    return f"{source} holds {listed}, taken as fill although the file does not declare it. {remedy}"


def _is_outlying(code: int, others: np.ndarray) -> bool:
    """Return whether the sorted `others` stay far short of `code`, or end several of their own steps before it."""
    if not others.size:
        return True
    nearest = others[-1] if code > 0 else -others[0]
    if nearest <= _MAX_NEAR_FRACTION * abs(code):
        return True
    if others.size == 1:
        return False
    step = max(1.0, float(np.median(np.diff(others))))
    return bool(abs(code) - nearest > _MIN_GAP_STEPS * step)


def band_unit(file: RasterFile, band: BandHeader) -> str:
    """Return the unit in the band's own header or in a tag, or an empty string."""
    tags = {key.lower(): value for key, value in (file.header.tags | band.tags).items()}
    units = (band.unit, tags.get("units", ""), tags.get("unit", ""))
    return next((unit for unit in units if unit.lower() not in ("", "unknown", "none")), "")


def described_unit(file: RasterFile, band: BandHeader) -> str:
    """Return the length that a band's description ends in or has in brackets, as in "Canopy height (ft)".

    A length after a small number is the pixel size, as in "chm_10m". A VRT's sources must agree with each other.
    """
    for text in (band.description, band.tags.get("long_name", "")):
        for found in _LENGTH_IN_TEXT.finditer(text.strip().lower()):
            is_ratio = text.strip()[: found.start()].endswith("/")
            if not found["size"] and not is_ratio:
                return found["unit"]
    if vrt_rescales(file, band):
        return ""
    units = {described_unit(source, source.header.bands[0]) for source in vrt_sources(file)}
    if len(units - {""}) > 1:
        raise LandgaugeError(
            f"{file} joins bands described as in {' and '.join(sorted(units - {''}))}. Give them one unit, and build "
            "the VRT again."
        )
    return max(units, default="")


def with_tagged_scale(file: RasterFile, band: BandHeader) -> BandHeader:
    """Return the band with the `scale_factor` and `add_offset` of its tags, if it has no scale of its own.

    A conversion from NetCDF or HDF leaves them there. They also outlive being applied, so they hold only for a band
    of whole numbers.
    """
    tags = {key.lower(): value for key, value in (file.header.tags | band.tags).items()}
    try:
        scale = float(tags.get("scale_factor", 1))
        offset = float(tags.get("add_offset", 0))
    except ValueError:
        return band
    if (band.scale, band.offset) != (1, 0) or (scale, offset) == (1, 0):
        return band
    if np.dtype(band.dtype).kind == "f":
        samples = (file.read_values([band.index], window) for window in _sample_windows(file.grid))
        if any((values % 1 > 0).any() for values in samples):
            return band
    if not (0 < scale <= 1 and math.isfinite(offset)):
        raise LandgaugeError(
            f"{file} has a tag scale_factor={scale:g}, which some products multiply by and others divide by. Set the "
            "number to multiply by as the band's scale (gdal_edit -scale), or remove the tag (gdal_edit -unsetmd)."
        )
    return replace(band, scale=scale, offset=offset)


def vertical_unit(file: RasterFile) -> str:
    """Return the unit of the vertical part of a compound CRS, or an empty string."""
    crs = file.grid.crs
    if crs is None or not crs.to_wkt().startswith(("COMPD_CS", "COMPOUNDCRS")):
        return ""
    for component in crs.to_dict(projjson=True)["components"]:
        vertical = component.get("source_crs", component)  # a geoid model wraps it in a bound CRS
        if vertical["type"] == "VerticalCRS":
            unit = vertical["coordinate_system"]["axis"][0]["unit"]
            return str(unit if isinstance(unit, str) else unit["name"])
    return ""


def vrt_sources(file: RasterFile) -> list[RasterFile]:
    """Return the local rasters that a VRT is made of, and nothing for any other format."""
    if file.header.driver != "VRT":
        return []
    names = [name for name in file.header.files[1:] if not name.lower().endswith(_SIDECAR_SUFFIXES)]
    return [RasterFile(name) for name in names if name.startswith(("/vsizip/", "/vsitar/")) or Path(name).is_file()]


def vrt_rescales(file: RasterFile, band: BandHeader) -> bool:
    """Return whether a VRT multiplies its sources' numbers, so that their unit is no longer its own."""
    if file.header.driver != "VRT":
        return False
    with file.dataset() as source:
        definitions = "".join(source.tags(band.index, ns="vrt_sources").values())
    if "<LUT>" in definitions or "<Exponent>" in definitions:
        return True
    if any(not math.isclose(float(ratio), 1) for ratio in _SCALE_RATIO.findall(definitions)):
        return True
    if band.scale == 1:
        return False
    # A scale that no source has was given to the VRT, as by gdal_translate -a_scale.
    scales = {with_tagged_scale(source, each).scale for source in vrt_sources(file) for each in source.header.bands}
    return scales == {1}


def choose_band(file: RasterFile, role: str, name: str | None = None, *, first_of_many: bool = False) -> BandHeader:
    """Return the band called `name`, or else the only one besides alpha. Messages call the raster `role`."""
    bands = [band for band in file.header.bands if not band.is_alpha] or list(file.header.bands)
    for band in bands:
        if band.description.lower() == name:
            return band
    if len(bands) == 1:
        return bands[0]
    if {"red", "green", "blue"} <= {band.colour for band in bands}:
        raise LandgaugeError(
            f"{file} is a colour picture of {len(bands)} bands, but {role} must be one band of values. Give the "
            "raster that it was drawn from, or if it is all grey, take one band (gdal_translate -b 1)."
        )
    if first_of_many:
        return bands[0]
    unnamed = f" and none is named {name}" if name else ""
    raise LandgaugeError(
        f"{file} has {len(bands)} bands{unnamed}, but {role} must be one band of values. Check that it is not the "
        "imagery, and take the band that you mean (gdal_translate -b)."
    )


def _sample_windows(grid: Grid) -> list[PixelWindow]:
    if grid.window.area <= (_SAMPLES_ACROSS * _SAMPLE_SIDE) ** 2:
        return [grid.window]
    height = min(_SAMPLE_SIDE, grid.height)
    width = min(_SAMPLE_SIDE, grid.width)
    rows = np.unique(np.linspace(0, grid.height - height, _SAMPLES_ACROSS, dtype=int)).tolist()
    cols = np.unique(np.linspace(0, grid.width - width, _SAMPLES_ACROSS, dtype=int)).tolist()
    return [PixelWindow(row, col, height, width) for row, col in product(rows, cols)]


class _HasNotes(Protocol):
    """Anything that reports its guesses."""

    @property
    def notes(self) -> list[str]: ...


def notes_of_tiles(tiles: Iterable[_HasNotes]) -> list[str]:
    """Return the notes of many rasters, keeping only the first of those that differ just in the file they name."""
    notes: dict[str, str] = {}
    for tile in tiles:
        for note in tile.notes:
            notes.setdefault(note.replace(str(tile), ""), note)
    return list(notes.values())


class SingleBand(RasterFile, ABC):
    """One band of a georeferenced raster, read with its undeclared fill as NaN."""

    def __init__(
        self, uri: str | os.PathLike[str], role: str, name: str | None = None, *, first_of_many: bool = False
    ) -> None:
        super().__init__(uri)
        self.band = choose_band(self, role, name, first_of_many=first_of_many)
        self.alpha = next((band for band in self.header.bands if band.is_alpha and band != self.band), None)
        require_georeferencing(self.grid, self)
        self._met_fill: set[float] = set()

    @cached_property
    def fill(self) -> set[float]:
        """The stored numbers that are fill although the file does not say so."""
        values = self.sample_values
        fill = self._choose_fill(values)
        self._met_fill.update(code for code in fill if code in values)
        return fill

    @property
    def met_fill(self) -> set[float]:
        """Those of `fill` that the sample, or anything read since, holds."""
        return self.fill & self._met_fill

    @property
    def sample_values(self) -> np.ndarray:
        """The distinct stored numbers of the sample."""
        return np.unique(np.concatenate([self.read_declared(window).ravel() for window in self.sample_windows()]))

    def sample_windows(self) -> list[PixelWindow]:
        """Return windows that cover a small raster and are spread over a large one. Every command judges by these."""
        return _sample_windows(self.grid)

    def read_declared(self, window: PixelWindow) -> np.ndarray:
        """Return the stored numbers as floats, NaN where the file itself says that it has no data."""
        values = self.read_values([self.band.index], window)[0]
        if self.alpha:
            values[self.read([self.alpha.index], window)[0] == 0] = np.nan
        return values

    def read_band(self, window: PixelWindow) -> np.ndarray:
        """Return the stored numbers as floats, NaN at fill of either kind."""
        values = self.read_declared(window)
        lowest = np.fmin.reduce(values, axis=None)
        highest = np.fmax.reduce(values, axis=None)
        for code in self.fill:
            if not lowest <= code <= highest:
                continue
            found = values == code
            if found.any():
                values[found] = np.nan
                self._met_fill.add(code)
        return values

    @abstractmethod
    def _choose_fill(self, values: np.ndarray) -> set[float]:
        """Return the undeclared fill of a file whose sample holds these distinct values."""


class MeasurementRaster(SingleBand):
    """A raster of a continuous quantity."""

    _outlying: frozenset[int] = frozenset()

    def __init__(
        self, uri: str | os.PathLike[str], role: str, name: str | None = None, *, first_of_many: bool = False
    ) -> None:
        super().__init__(uri, role, name, first_of_many=first_of_many)
        self.band = with_tagged_scale(self, self.band)

    @property
    def notes(self) -> list[str]:
        """The guesses made about the file's scale and fill."""
        notes = []
        if self.band != self.header.bands[self.band.index - 1]:
            notes.append(
                f"{self} was read as its numbers x {self.band.scale:g} + {self.band.offset:g}, by its tags "
                "scale_factor and add_offset. If those have been applied already, remove them (gdal_edit -unsetmd)."
            )
        if self.met_fill:
            notes.append(fill_note(self, self.met_fill, "If it is a measurement, rescale the raster."))
        return notes

    def read_band(self, window: PixelWindow) -> np.ndarray:
        """Return the stored numbers, and refuse a code that looks like fill in a file that declares another."""
        values = super().read_band(window)
        for code in self._outlying - self.fill:
            if (values == code).any():
                raise LandgaugeError(
                    f"{self} declares {self.band.nodata:g} as nodata, but also holds {code} and no value near it. If "
                    "that is fill too, replace it with the nodata (gdal_calc); if it is a measurement, rescale the "
                    "raster."
                )
        return values

    def declared_unit(self) -> str:
        """Return the band's unit, or else the one that a VRT's sources share, or an empty string."""
        unit = band_unit(self, self.band)
        if unit or vrt_rescales(self, self.band):
            return unit
        units = {band_unit(source, source.header.bands[0]) for source in vrt_sources(self)} - {""}
        if len(units) > 1:
            raise LandgaugeError(
                f"{self} mixes sources in {' and '.join(sorted(units))}. Give them one unit, and build the VRT again."
            )
        return units.pop() if units else ""

    def read_scaled(self, window: PixelWindow) -> np.ndarray:
        """Return the measurements as (1, row, column), with the band's scale and offset applied."""
        return self.read_band(window)[None] * self.band.scale + self.band.offset

    def _choose_fill(self, values: np.ndarray) -> set[float]:
        self._outlying = frozenset(code for code in outlying_codes(values, are_classes=False) if code in values)
        return undeclared_fill(values, self.band.nodata, are_classes=False)


class ClassRaster(SingleBand):
    """A mask or a map of classes. The codes in `classes` were named by the user, so they are never fill."""

    def __init__(self, uri: str | os.PathLike[str], role: str, classes: Collection[float] = ()) -> None:
        super().__init__(uri, role)
        self._classes = classes

    @property
    def notes(self) -> list[str]:
        """The guesses made about the file's fill."""
        if not self.met_fill:
            return []
        return [fill_note(self, self.met_fill, "If it is a class, name it among the codes or declare the nodata.")]

    def read_onto(self, grid: Grid) -> np.ndarray:
        """Return the class under the centre of each pixel of `grid`, NaN where there is none."""
        return resample(lambda window: self.read_band(window)[None], 1, self.grid, grid, "nearest")[0]

    def _choose_fill(self, values: np.ndarray) -> set[float]:
        return undeclared_fill(values, self.band.nodata, are_classes=True).difference(self._classes)
