"""The Open-Canopy data set in its distributed layout, as one tile for each square kilometre."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import shapely
from rasterio.crs import CRS
from rasterio.features import geometry_mask

from landgauge.errors import LandgaugeError
from landgauge.measurements.rasters import HeightFile, HeightRaster
from landgauge.raster.file import Header
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.raster.single_band import ClassRaster
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.scene import Scene
from landgauge.vector.features import in_pixels, read_features, reproject

TILES = "geometries.geojson"
_FORESTS = "forest_mask.parquet"
_BANDS = ("red", "green", "blue", "nir")  # as the mosaics store them
_HIGH_VEGETATION = 5


@dataclass(frozen=True)
class PublishedTile:
    """The part of a year's mosaics that the data set gives to one split."""

    scene: Scene
    heights: HeightRaster
    grid: Grid
    split: str
    scored: Callable[[Grid], np.ndarray] | None = None
    """It says which pixels of a grid the benchmark scores."""


def open_tiles(folder: Path, splits: Sequence[str], overrides: Overrides) -> tuple[list[PublishedTile], list[str]]:
    """Return the tiles of these splits, and notes. Test tiles alone come with the benchmark's mask."""
    root = folder if (folder / TILES).is_file() else folder / "canopy_height"
    if not (root / TILES).is_file():
        raise LandgaugeError(f"{folder} has no {TILES}. Give --open-canopy the data set's canopy_height folder.")
    listed = read_features(str(root / TILES))
    if not {"split", "lidar_year"} <= listed.fields.keys():
        raise LandgaugeError(f"{root / TILES} lacks the field split or lidar_year. Download it again.")
    wanted = np.isin(listed.fields["split"], splits)
    years = listed.fields["lidar_year"].astype(str)
    forests = _read_forests(root / _FORESTS) if list(splits) == ["test"] else None

    tiles = []
    for year in np.unique(years[wanted]):
        if not (root / year).is_dir():
            continue
        (scene,) = open_scenes(_mosaic(root / year, "spot"), replace(overrides, bands=_BANDS))
        heights = _LidarHeights(_mosaic(root / year, "lidar"), "dm")
        scored = None
        if forests:
            classes = ClassRaster(_mosaic(root / year, "lidar_classification"), "the LiDAR classes")
            scored = VegetationMask(classes, *forests).read
        chosen = wanted & (years == year)
        outlines = in_pixels(listed.shapes[chosen], listed.crs, scene.grid)
        for window, split in zip(_windows(outlines, scene.grid), listed.fields["split"][chosen], strict=True):
            if window:
                tiles.append(PublishedTile(scene, heights, scene.grid[window], split, scored))

    for split in splits:
        if not any(tile.split == split for tile in tiles):
            raise LandgaugeError(f"{root} has no imagery for any {split} tile. Download the folders of its years.")
    notes = []
    skipped = int(wanted.sum()) - len(tiles)
    if skipped:
        notes.append(f"{skipped:,} of {wanted.sum():,} tiles have no imagery in {root} and were left out.")
    return tiles, notes


def _windows(outlines: np.ndarray, grid: Grid) -> Iterator[PixelWindow | None]:
    """Yield the window of each outline, which is in pixels, or None for one that is off the grid."""
    # A kilometre is 666.7 pixels. Rounding each edge gives every pixel to exactly one tile.
    edges = np.rint(np.nan_to_num(shapely.bounds(outlines))).astype(int)
    for left, top, right, bottom in edges.tolist():
        yield PixelWindow(top, left, bottom - top, right - left).intersection(grid.window)


def _mosaic(folder: Path, name: str) -> Path:
    for suffix in (".vrt", ".tif"):
        path = folder / f"{name}{suffix}"
        if path.is_file():
            return path
    raise LandgaugeError(f"{folder} has no {name}.vrt or {name}.tif. Download that year again.")


class _LidarFile(HeightFile):
    """A mosaic in which 0 is bare ground, even where it is declared as nodata."""

    @cached_property
    def header(self) -> Header:
        header = super().header
        return replace(header, bands=tuple(replace(band, nodata=band.nodata or None) for band in header.bands))


class _LidarHeights(HeightRaster):
    """The heights of one year's LiDAR mosaic."""

    _file_type = _LidarFile


@dataclass(frozen=True)
class VegetationMask:
    """The benchmark's mask: high vegetation by that year's LiDAR, and forests' outlines, so that clearings count."""

    classes: ClassRaster
    forests: shapely.STRtree
    crs: CRS

    def read(self, grid: Grid) -> np.ndarray:
        """Return True for the pixels of the grid that are scored."""
        inside = self.classes.read_onto(grid) == _HIGH_VEGETATION
        assert grid.crs is not None
        outline = reproject(np.array([shapely.box(*grid.bounds)]), grid.crs, self.crs)[0]
        near = reproject(self.forests.geometries[self.forests.query(outline)], self.crs, grid.crs)
        if len(near):
            inside |= geometry_mask(near, grid.shape, grid.transform, invert=True)
        return inside


def _read_forests(path: Path) -> tuple[shapely.STRtree, CRS]:
    """Read the forests' outlines through Arrow, since GDAL's wheels have no GeoParquet driver."""
    try:
        metadata = json.loads(pq.read_metadata(path).metadata[b"geo"])
        column = metadata["primary_column"]
        shapes = shapely.from_wkb(pq.read_table(path, columns=[column])[column].to_pylist(), on_invalid="fix")
        crs = metadata["columns"][column].get("crs", "EPSG:4326")
        return shapely.STRtree(shapes), CRS.from_user_input(crs if isinstance(crs, str) else json.dumps(crs))
    except (OSError, KeyError, TypeError, ValueError, pa.ArrowException, shapely.errors.ShapelyError) as error:
        raise LandgaugeError(f"{path} is missing, truncated or not GeoParquet. Download it again.") from error
