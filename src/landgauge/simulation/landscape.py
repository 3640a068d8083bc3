"""A simulated forest landscape at 1 m, and its imagery, heights and parcels saved as a user's files would be.

It has stands of crowns with their shadows, fields, a lake and a cloud.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from rasterio import features, warp
from rasterio.crs import CRS

from landgauge.outputs import write_whole
from landgauge.raster.geotiff import geotiff_bytes
from landgauge.raster.grid import Grid

# Reflectance in blue, green, red and near-infrared.
_CROWNS = np.array([[0.022, 0.045, 0.025, 0.24], [0.028, 0.070, 0.034, 0.42]])  # conifer, broadleaf
_FIELDS = np.array([[0.04, 0.09, 0.05, 0.45], [0.10, 0.14, 0.18, 0.27], [0.06, 0.11, 0.10, 0.33]])
_FOREST_FLOOR = np.array([0.04, 0.06, 0.06, 0.20])
_WATER = np.array([0.045, 0.055, 0.030, 0.015])
_SKYLIGHT = np.array([0.55, 0.45, 0.38, 0.35])  # the fraction of light left in a shadow
_SUN_SLOPE = 1.9  # metres that a ray from the south-east climbs for each diagonal pixel
_PARCEL_M = 85
_TALLEST_STAND_M = 30
SIMULATED = {"source": "simulated by landgauge"}
_SCALE = 0.0001
_CRS = "EPSG:32632"
_CORNER = (500_000, 5_200_000)


@dataclass(frozen=True)
class Landscape:
    """A square of simulated land."""

    reflectance: np.ndarray
    """(band, row, column): blue, green, red, near-infrared."""
    height_m: np.ndarray
    cloud: np.ndarray
    """True under the cloud and under its shadow."""
    parcels: np.ndarray


def simulate(size: int, seed: int, *, cloudy: bool = True) -> Landscape:
    """Simulate a square landscape, `size` pixels across."""
    random = np.random.default_rng(seed)
    rows, cols = np.indices((size, size), dtype=np.float32)
    count = max(round((size / _PARCEL_M) ** 2), 6)
    parcels = _nearest_site(rows, cols, random.uniform(0, size, (count, 2)))
    wooded = random.permutation(count) < 0.68 * count
    stand_heights = random.permutation(np.linspace(4, _TALLEST_STAND_M, count))
    lake = _blob(rows, cols, size * np.array([0.72, 0.28]), size / 8, random)

    colours = np.where(wooded[:, None], _FOREST_FLOOR, _FIELDS[random.integers(len(_FIELDS), size=count)])
    surface = colours[parcels]
    bearing = random.uniform(0, math.pi, count)[parcels]
    across_furrows = rows * np.cos(bearing) + cols * np.sin(bearing)
    furrows = np.sin(1.3 * across_furrows) * ~wooded[parcels]
    surface *= 1 + 0.06 * furrows[..., None]
    surface[lake] = _WATER

    height = np.zeros((size, size), np.float32)
    for parcel in np.flatnonzero(wooded):
        pixels = np.argwhere((parcels == parcel) & ~lake)
        _plant(height, surface, pixels, stand_heights[parcel], int(random.integers(2)), random)

    reflectance = surface * _light(height) * random.normal(1, 0.02, surface.shape)
    cloud = np.zeros((size, size), bool)
    if cloudy:
        cloud = _blob(rows, cols, size * np.array([0.26, 0.76]), size / 13, random)
        shadow = np.roll(cloud, (-size // 14, -size // 14), (0, 1))
        reflectance[shadow] *= _SKYLIGHT
        reflectance[cloud] = 0.7
        cloud |= shadow
    return Landscape(reflectance.transpose(2, 0, 1).astype(np.float32), height, cloud, parcels)


def _nearest_site(rows: np.ndarray, cols: np.ndarray, sites: np.ndarray) -> np.ndarray:
    nearest = np.zeros(rows.shape, int)
    least = np.full(rows.shape, np.inf)
    for position, (row, col) in enumerate(sites):
        distance = np.abs(rows - row) + np.abs(cols - col)
        nearest[distance < least] = position
        least = np.minimum(least, distance)
    return nearest


def _blob(
    rows: np.ndarray, cols: np.ndarray, centre: np.ndarray, radius: float, random: np.random.Generator
) -> np.ndarray:
    angle = np.arctan2(rows - centre[0], cols - centre[1])
    wobble = sum(0.35 / lobes * np.sin(lobes * angle + random.uniform(0, 2 * math.pi)) for lobes in (2, 3, 5, 8))
    return np.hypot(rows - centre[0], cols - centre[1]) < radius * (1 + wobble)


def _plant(
    height: np.ndarray,
    surface: np.ndarray,
    pixels: np.ndarray,
    stand_m: float,
    broadleaf: int,
    random: np.random.Generator,
) -> None:
    """Plant a stand on these pixels. Taller trees have wider crowns; conifers are cones and broadleaves domes."""
    spread = 0.17 if broadleaf else 0.13
    trees = round(1.7 * len(pixels) / (math.pi * (1 + spread * stand_m) ** 2))
    for row, col in random.permutation(pixels)[:trees]:
        top = stand_m * random.uniform(0.8, 1.15)
        radius = 1 + spread * top
        reach = math.ceil(radius)
        rows, cols = (slice(max(at - reach, 0), min(at + reach + 1, len(height))) for at in (row, col))
        away = np.hypot(np.r_[rows][:, None] - row, np.r_[cols] - col) / radius
        crown = top * (1 - (0.3 * away**2 if broadleaf else 0.45 * away))
        above = (away <= 1) & (crown > height[rows, cols])
        height[rows, cols][above] = crown[above]
        surface[rows, cols][above] = _CROWNS[broadleaf] * random.normal(1, 0.07)


def _light(height: np.ndarray) -> np.ndarray:
    """Return the light that falls on each pixel, in each band."""
    horizon = np.zeros_like(height)
    for step in range(1, min(math.ceil(height.max() / _SUN_SLOPE), len(height))):
        np.maximum(horizon[:-step, :-step], height[step:, step:] - step * _SUN_SLOPE, out=horizon[:-step, :-step])
    facing = 1 - 0.18 * np.tanh(np.add(*np.gradient(height)) / 3)
    return np.where((horizon > height + 0.3)[..., None], _SKYLIGHT, facing[..., None])


def save_image(landscape: Landscape, path: Path) -> None:
    """Write the reflectance as 16-bit counts, with the cloud as nodata."""
    numbers = np.where(landscape.cloud, 0, np.maximum(np.round(landscape.reflectance / _SCALE), 1)).astype(np.uint16)
    _save(path, numbers, nodata=0, descriptions=("blue", "green", "red", "nir"), scales=(_SCALE,) * 4)


def save_heights(landscape: Landscape, path: Path, columns: slice = slice(None)) -> None:
    """Write the heights of `columns` only, as when LiDAR covers part of a scene."""
    _save(path, landscape.height_m[None, :, columns], columns.start or 0, descriptions=("height",), units=("m",))


def save_parcels(landscape: Landscape, path: Path, count: int) -> None:
    """Write the `count` most wooded parcels as GeoJSON."""
    wooded = np.bincount(landscape.parcels.ravel(), landscape.height_m.ravel() > 0)
    shapes = []
    for number, parcel in enumerate(np.argsort(-wooded)[:count], 1):
        inside = landscape.parcels == parcel
        pieces = features.shapes(inside.astype(np.uint8), inside, transform=_transform())
        outline = shapely.union_all([shapely.geometry.shape(piece) for piece, _ in pieces]).simplify(1.5)
        geometry = warp.transform_geom(_CRS, "EPSG:4326", shapely.geometry.mapping(outline))
        shapes.append({"type": "Feature", "properties": {"name": f"Stand {number}"}, "geometry": geometry})
    write_whole(path, json.dumps({"type": "FeatureCollection", "features": shapes}).encode())


def _transform(first_column: int = 0) -> Affine:
    return Affine(1, 0, _CORNER[0] + first_column, 0, -1, _CORNER[1])


def _save(path: Path, layers: np.ndarray, first_column: int = 0, **properties: object) -> None:
    _, height, width = layers.shape
    grid = Grid(CRS.from_string(_CRS), _transform(first_column), height=height, width=width)
    write_whole(path, geotiff_bytes(layers, grid, {"tiled": True, "compress": "deflate"}, SIMULATED, **properties))
