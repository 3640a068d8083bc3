"""The area that `--mask` and `--stable` select, from rasters of classes or from polygons."""

from collections.abc import Sequence
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Literal

import numpy as np
import shapely
from rasterio.crs import CRS

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.inputs import (
    RASTER_SUFFIXES,
    VECTOR_SUFFIXES,
    find_files,
    is_folder,
    is_points,
    is_raster,
    split_layer,
    suffix_of,
)
from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.raster.resample import resample
from landgauge.raster.single_band import ClassRaster, notes_of_tiles
from landgauge.vector.coverage import Rings
from landgauge.vector.features import in_pixels, read_polygons, reproject

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")


def open_mask(
    value: parsing.SomePaths | None, classes: parsing.SomeNumbers | None = None, option: str = "--mask"
) -> Mask | None:
    """Open the files, folders or wildcards of a mask, or return None if there are none.

    Rasters select their pixels of `classes`, or else those that are not 0. Polygons select what lies inside them.
    Several files select whatever any of them does.
    """
    if not value:
        if classes is not None:
            raise LandgaugeError(f"--classes selects from a raster of classes. Pass that raster as {option}.")
        return None
    codes = [] if classes is None else parsing.numbers(classes, "--classes")
    files = _find_mask_files(value, has_classes=bool(codes))
    rasters = [file for file in files if _holds_pixels(file)]
    vectors = [file for file in files if file not in rasters]
    if vectors and codes:
        raise LandgaugeError(f"--classes selects from a raster, and {vectors[0]} is not one. Leave --classes out.")
    if vectors and rasters:
        raise LandgaugeError(
            f"{option} has both polygons ({vectors[0]}) and a raster ({rasters[0]}). Name the files of one kind."
        )
    return PolygonMask(vectors) if vectors else RasterMask(rasters, codes)


class RasterMask:
    """The pixels of some classes in one or more rasters, which may differ in CRS and pixel size."""

    def __init__(self, paths: Sequence[Path], classes: Sequence[float]) -> None:
        self.paths = list(paths)
        self._files = [ClassRaster(path, "a mask", classes) for path in paths]
        self._classes = classes

    def __str__(self) -> str:
        codes = ", ".join(f"{code:g}" for code in self._classes)
        return f"{_describe(self.paths)}, classes {codes}" if codes else _describe(self.paths)

    @property
    def notes(self) -> list[str]:
        """The guesses made about the files so far."""
        return notes_of_tiles(self._files)

    def on(self, grid: Grid) -> RasterMaskOnGrid:
        """Return the mask as it falls on the pixels of a grid."""
        return RasterMaskOnGrid(self._files, self._classes, grid)


class RasterMaskOnGrid:
    """A mask of rasters, read in windows of another grid."""

    def __init__(self, files: Sequence[ClassRaster], classes: Sequence[float], grid: Grid) -> None:
        self._first = files[0]
        self._files = [file for file in files if grid.overlap(file.grid)]
        self._classes = classes
        self._grid = grid

    def require_overlap(self, name: object) -> None:
        """Refuse a mask that misses the grid, which messages call `name`."""
        if not self._files:
            raise LandgaugeError(
                f"The mask {self._first} ({self._first.grid.describe()}) does not overlap {name} "
                f"({self._grid.describe()}). Give rasters of the same ground, and check the CRS of each."
            )

    def contains(self, window: PixelWindow) -> np.ndarray:
        """Return whether the centre of each pixel is selected."""
        return self._at_centres(self._files, self._grid, window)[0] == 1

    def fractions(self, window: PixelWindow) -> np.ndarray:
        """Return the fraction of each pixel that is selected. It is NaN beyond the rasters, which say nothing there."""
        target = self._grid[window]
        files = [file for file in self._files if target.overlap(file.grid)]
        if not files:
            return np.full(window.shape, np.nan, np.float32)
        # The files are joined on the finest one's pixels before they are averaged, so that a seam leaves no trace.
        source = min((file.grid for file in files), key=lambda grid: grid.pixel_side_m)
        if len(files) > 1:
            source = source[reduce(PixelWindow.union, [source.window_of(file.grid) or source.window for file in files])]
        is_finer = np.prod(source.pixel_size_m) < np.prod(self._grid.pixel_size_m) / 2
        method: Literal["smooth", "nearest"] = "smooth" if is_finer else "nearest"
        return resample(partial(self._at_centres, files, source), 1, source, target, method)[0]

    def _at_centres(self, files: Sequence[ClassRaster], grid: Grid, window: PixelWindow) -> np.ndarray:
        """Return one layer: 1 where a file selects the pixel's centre, 0 where none does, and NaN beyond them all."""
        selected = np.full((1, *window.shape), np.nan, np.float32)
        for file in files:
            selected = np.fmax(selected, resample(partial(self._read, file), 1, file.grid, grid[window], "nearest"))
        return selected

    def _read(self, file: ClassRaster, window: PixelWindow) -> np.ndarray:
        codes = file.read_band(window)[None]
        selected = np.isin(codes, self._classes) if self._classes else np.nan_to_num(codes) != 0
        return selected.astype(np.float32)


class PolygonMask:
    """The inside of the polygons in one or more vector files."""

    def __init__(self, sources: Sequence[Path]) -> None:
        self.paths = [split_layer(str(source))[0] for source in sources]
        self._name = _describe(sources)
        self._layers = [read_polygons(str(source)) for source in sources]
        self._projected: dict[CRS | None, np.ndarray] = {}
        self.notes = [note for layer in self._layers for note in layer.notes]

    def __str__(self) -> str:
        return self._name

    def on(self, grid: Grid) -> PolygonMaskOnGrid:
        """Return the mask as it falls on the pixels of a grid."""
        if grid.crs not in self._projected:  # a mosaic has thousands of grids in one CRS
            layers = [reproject(layer.shapes, layer.crs, grid.crs) for layer in self._layers]
            self._projected[grid.crs] = np.concatenate(layers)
        return PolygonMaskOnGrid(self._name, self._projected[grid.crs], grid)


class PolygonMaskOnGrid:
    """A mask of polygons, read in windows of a grid that shares their CRS."""

    def __init__(self, name: str, shapes: np.ndarray, grid: Grid) -> None:
        self._name = name
        self._shapes = shapes
        self._grid = grid

    def require_overlap(self, name: object) -> None:
        """Refuse a mask that misses the grid, which messages call `name`."""
        if not self._union.intersects(shapely.box(*self._grid.window.bounds)):
            raise LandgaugeError(f"No polygon of the mask {self._name} lies on {name}. Check the CRS of each.")

    def contains(self, window: PixelWindow) -> np.ndarray:
        """Return whether the centre of each pixel is selected."""
        return self._rings.rasterise(window, all_touched=False)

    def fractions(self, window: PixelWindow) -> np.ndarray:
        """Return the exact fraction of each pixel that is selected."""
        fractions = np.zeros(window.shape, np.float32)
        for _, part, covered in self._rings.cover(window):
            part.view(fractions, window)[:] += covered
        return fractions

    @cached_property
    def _union(self) -> shapely.Geometry:
        shapes = self._shapes
        if self._grid.crs and self._grid.crs.is_projected:  # degrees may lie a turn away from the grid's
            shapes = shapes[shapely.intersects(shapely.envelope(shapes), shapely.box(*self._grid.bounds))]
        return shapely.union_all([shapely.Polygon(), *in_pixels(shapes, None, self._grid)])

    @cached_property
    def _rings(self) -> Rings:
        return Rings(np.array([self._union]))


Mask = RasterMask | PolygonMask
MaskOnGrid = RasterMaskOnGrid | PolygonMaskOnGrid


def _find_mask_files(value: parsing.SomePaths, *, has_classes: bool) -> list[Path]:
    """List a mask's files. Classes can only mean rasters; without them, a folder may as well be one of polygons."""
    suffixes = RASTER_SUFFIXES if has_classes else (*RASTER_SUFFIXES, *VECTOR_SUFFIXES)
    named = parsing.paths(value)
    esri_grids = [path for path in named if is_folder(path) and (path / "hdr.adf").exists()]
    others = [path for path in named if path not in esri_grids]
    what = "rasters" if has_classes else "rasters or polygons"
    return esri_grids + find_files(others, (suffixes, (".zip",)), what)


def _holds_pixels(path: Path) -> bool:
    """Tell a raster from a vector file, by its suffix where that settles it."""
    if is_raster(path) or suffix_of(path) in _PICTURE_SUFFIXES:
        return True
    if is_points(path) and path.suffix.lower() != ".gpkg":
        return False
    try:
        return bool(RasterFile(path).header.bands)
    except LandgaugeError:
        return False


def _describe(paths: Sequence[Path]) -> str:
    return paths[0].name if len(paths) == 1 else f"{paths[0].name} and {len(paths) - 1} more"
