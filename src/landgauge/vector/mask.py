"""MERGED: rewrite this docstring.

What `--classes` selects from a `--mask` raster, in every command that takes them.

The ground that counts in a report, from a raster of classes or from polygons.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from landgauge import parsing
from landgauge.carbon.biomass import require_overlap
from landgauge.errors import LandgaugeError
from landgauge.inputs import is_raster, suffix_of
from landgauge.raster.grid import Grid, Window
from landgauge.raster.resample import resample
from landgauge.raster.single_band import ClassRaster
from landgauge.vector.coverage import Rings
from landgauge.vector.features import in_pixels, read_polygons

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")


def parse_classes(classes: parsing.SomeNumbers | None, *, has_mask: bool) -> list[float]:
    if classes is None:
        return []
    if not has_mask:
        raise LandgaugeError("--classes selects from a raster of classes. Pass that raster as --mask.")
    return parsing.numbers(classes, "--classes")


def select_classes(codes: np.ndarray, classes: Sequence[float]) -> np.ndarray:
    """With no classes, any value but 0 counts."""
    return np.isin(codes, classes) if classes else np.nan_to_num(codes) != 0


class RasterMask:
    def __init__(self, source: str, classes: Sequence[float], grid: Grid, map_name: object) -> None:
        self._file = ClassRaster(source, "a mask", classes)
        self._classes = classes
        self._grid = grid
        require_overlap(self._file, grid, map_name)

    @property
    def notes(self) -> list[str]:
        return self._file.notes

    def kept(self, window: Window) -> np.ndarray:
        """The fraction of each pixel that counts; NaN beyond the mask, where nobody has said."""
        finer = np.prod(self._file.grid.pixel_size_m) < np.prod(self._grid.pixel_size_m) / 2
        return resample(self._read, 1, self._file.grid, self._grid[window], "smooth" if finer else "nearest")[0]

    def _read(self, window: Window) -> np.ndarray:
        codes = self._file.read_band(window)[None]
        return select_classes(codes, self._classes).astype(np.float32)


class VectorMask:
    def __init__(self, source: str, grid: Grid, map_name: object) -> None:
        features = read_polygons(source)
        joined = shapely.union_all(in_pixels(features.shapes, features.crs, grid))
        if not joined.intersects(shapely.box(0, 0, grid.width, grid.height)):
            raise LandgaugeError(f"No polygon of the mask {source} lies on {map_name}. Check the CRS of each.")
        self._rings = Rings(np.array([joined]))
        self.notes = features.notes

    def kept(self, window: Window) -> np.ndarray:
        shares = np.zeros(window.shape, np.float32)
        for _, part, fractions in self._rings.cover(window):
            part.view(shares, window)[:] += fractions
        return shares


Mask = RasterMask | VectorMask


@dataclass(frozen=True)
class Masking:
    """A mask as the user gave it."""

    source: str
    classes: Sequence[float] = ()

    def __str__(self) -> str:
        codes = ", ".join(f"{code:g}" for code in self.classes)
        return Path(self.source).name + (f", classes {codes}" if codes else "")

    def on(self, grid: Grid, map_name: object) -> Mask:
        is_picture = suffix_of(self.source) in _PICTURE_SUFFIXES
        if is_raster(self.source) or is_picture or (self.classes and Path(self.source).is_dir()):
            return RasterMask(self.source, self.classes, grid, map_name)
        if self.classes:
            raise LandgaugeError(f"--classes selects from a raster, and {self.source} is not one. Leave --classes out.")
        return VectorMask(self.source, grid, map_name)
