"""The Open-Canopy data set in its distributed layout, as one pair for each square kilometre."""

import json
from collections.abc import Sequence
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
from landgauge.height.pairs import Pair, PublishedTile
from landgauge.measurements.rasters import HeightFile, HeightRaster
from landgauge.raster.grid import Grid, Window
from landgauge.raster.header import Header
from landgauge.raster.single_band import ClassRaster
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.vector.features import in_pixels, read_features, reproject

TILES, _FORESTS = "geometries.geojson", "forest_mask.parquet"
_BANDS = ("red", "green", "blue", "nir")  # as the mosaics store them
_HIGH_VEGETATION = 5


def open_tiles(
    folder: Path, splits: Sequence[str], overrides: Overrides, *, masked: bool
) -> tuple[list[Pair], list[str]]:
    """The pairs of these splits, and notes. `masked` gives each the mask under which the benchmark is scored."""
    root = folder if (folder / TILES).is_file() else folder / "canopy_height"
    if not (root / TILES).is_file():
        raise LandgaugeError(f"{folder} has no {TILES}. Give --open-canopy the data set's canopy_height folder.")
    tiles = read_features(str(root / TILES))
    if not {"split", "lidar_year"} <= tiles.fields.keys():
        raise LandgaugeError(f"{root / TILES} lacks the field split or lidar_year. Download it again.")
    wanted, years = np.isin(tiles.fields["split"], splits), tiles.fields["lidar_year"].astype(str)
    forests = _read_forests(root / _FORESTS) if masked else None
    pairs = []
    for year in np.unique(years[wanted]):
        if not (root / year).is_dir():
            continue
        (scene,) = open_scenes(_mosaic(root / year, "spot"), replace(overrides, bands=_BANDS))
        heights = _Heights(_mosaic(root / year, "lidar"), "dm")
        scored = None
        if forests:
            classes = ClassRaster(_mosaic(root / year, "lidar_classification"), "the LiDAR classes")
            scored = Vegetation(classes, *forests).read
        chosen = wanted & (years == year)
        corners = shapely.bounds(in_pixels(tiles.shapes[chosen], tiles.crs, scene.grid))
        # A kilometre is 666.7 pixels. Rounding each edge gives every pixel to exactly one tile.
        for (left, top, right, bottom), split in zip(
            np.rint(np.nan_to_num(corners)).astype(int).tolist(), tiles.fields["split"][chosen], strict=True
        ):
            if window := Window(top, left, bottom - top, right - left).intersection(scene.grid.window):
                pairs.append(Pair(scene, heights, PublishedTile(scene.grid[window], split, scored)))
    if absent := [split for split in splits if not any(pair.tile and pair.tile.split == split for pair in pairs)]:
        raise LandgaugeError(f"{root} has no imagery for any {absent[0]} tile. Download the folders of its years.")
    skipped = int(wanted.sum()) - len(pairs)
    return pairs, [f"{skipped:,} of {wanted.sum():,} tiles have no imagery in {root} and were left out."] * (
        skipped > 0
    )


def _mosaic(folder: Path, name: str) -> Path:
    for suffix in (".vrt", ".tif"):
        if (path := folder / f"{name}{suffix}").is_file():
            return path
    raise LandgaugeError(f"{folder} has no {name}.vrt or {name}.tif. Download that year again.")


class _Lidar(HeightFile):
    """Inside a tile 0 is bare ground, even where the mosaic declares it as nodata."""

    @cached_property
    def header(self) -> Header:
        stated = super().header
        return replace(stated, bands=tuple(replace(band, nodata=band.nodata or None) for band in stated.bands))


class _Heights(HeightRaster):
    _file_type = _Lidar


@dataclass(frozen=True)
class Vegetation:
    """High vegetation by that year's LiDAR, or inside a forest's outline: so clearings count."""

    classes: ClassRaster
    forests: shapely.STRtree
    crs: CRS

    def read(self, grid: Grid) -> np.ndarray:
        inside = self.classes.read_onto(grid) == _HIGH_VEGETATION
        assert grid.crs is not None
        outline = reproject(np.array([shapely.box(*grid.bounds)]), grid.crs, self.crs)[0]
        near = reproject(self.forests.geometries[self.forests.query(outline)], self.crs, grid.crs)
        return inside | geometry_mask(near, grid.shape, grid.transform, invert=True) if len(near) else inside


def _read_forests(path: Path) -> tuple[shapely.STRtree, CRS]:
    """GDAL's wheels have no GeoParquet driver."""
    try:
        stated = json.loads(pq.read_metadata(path).metadata[b"geo"])
        column = stated["primary_column"]
        shapes = shapely.from_wkb(pq.read_table(path, columns=[column])[column].to_pylist(), on_invalid="fix")
        crs = stated["columns"][column].get("crs", "EPSG:4326")
        return shapely.STRtree(shapes), CRS.from_user_input(crs if isinstance(crs, str) else json.dumps(crs))
    except (OSError, KeyError, TypeError, ValueError, pa.ArrowException, shapely.errors.ShapelyError) as error:
        raise LandgaugeError(f"{path} is missing, truncated or not GeoParquet. Download it again.") from error
