"""Square blocks of ground. They are fixed to the Earth, so every date and CRS agrees on them."""

import numpy as np

from landgauge.raster.grid import METRES_PER_DEGREE, Grid

_ROW = 2**31


def pixel_lonlats(grid: Grid) -> np.ndarray:
    """Longitude and latitude, stacked, of each pixel's centre. Interpolated, so meant for one window at a time."""
    corners = np.reshape(grid.lonlat([0, grid.width] * 2, [0, 0, grid.height, grid.height]), (2, 2, 2))
    down, across = ((np.arange(length) + 0.5) / length for length in grid.shape)
    return np.stack([1 - down, down], axis=1) @ corners @ np.stack([1 - across, across])


def ground_positions(grid: Grid) -> np.ndarray:
    return positions_of(pixel_lonlats(grid))


def positions_of(lonlats: np.ndarray) -> np.ndarray:
    """Metres east and north, stacked. Each degree of latitude has one east-west scale, so blocks stay square."""
    lon, lat = lonlats
    return np.stack([((lon + 180) % 360 - 180) * np.cos(np.radians(np.round(lat))), lat]) * METRES_PER_DEGREE


def block_ids(positions: np.ndarray, block_m: float) -> np.ndarray:
    east, north = np.floor(positions / block_m).astype(np.int64)
    return north * _ROW + east


def block_lonlats(ids: np.ndarray, block_m: float) -> np.ndarray:
    """Longitude and latitude, stacked, of each block's centre."""
    north = (ids + _ROW // 2) // _ROW
    east, lat = (np.stack([ids - north * _ROW, north]) + 0.5) * block_m / METRES_PER_DEGREE
    return np.stack([east / np.cos(np.radians(np.round(lat))), lat])


def distance_to_nearest_m(lonlats: np.ndarray, others: np.ndarray) -> np.ndarray:
    closest = np.tensordot(on_sphere(lonlats), on_sphere(others), (0, 0)).max(axis=-1)
    return np.degrees(np.arccos(np.minimum(closest, 1))) * METRES_PER_DEGREE


def on_sphere(lonlats: np.ndarray) -> np.ndarray:
    lon, lat = np.radians(lonlats)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
