"""Square blocks that are fixed to the Earth, so that every date and CRS agrees on them. Data is split by these."""

import numpy as np

from landgauge.raster.grid import METRES_PER_DEGREE, Grid

_IDS_PER_ROW = 2**31


def pixel_lonlats(grid: Grid) -> np.ndarray:
    """Return the longitude and latitude, stacked, of each pixel's centre.

    They are interpolated between the corners, so the grid should be one window and not a whole scene.
    """
    lonlats = grid.lonlat([0, grid.width, 0, grid.width], [0, 0, grid.height, grid.height])
    corners = np.reshape(lonlats, (2, 2, 2))
    down = (np.arange(grid.height) + 0.5) / grid.height
    across = (np.arange(grid.width) + 0.5) / grid.width
    return np.stack([1 - down, down], axis=1) @ corners @ np.stack([1 - across, across])


def ground_positions(grid: Grid) -> np.ndarray:
    """Return the metres east and north, stacked, of each pixel's centre."""
    return positions_of(pixel_lonlats(grid))


def positions_of(lonlats: np.ndarray) -> np.ndarray:
    """Return metres east and north, stacked. Each degree of latitude has one east-west scale, so blocks stay square."""
    lon, lat = lonlats
    east = ((lon + 180) % 360 - 180) * _east_west_scale(lat)
    return np.stack([east, lat]) * METRES_PER_DEGREE


def block_ids(positions: np.ndarray, block_m: float) -> np.ndarray:
    """Return the number of the block that holds each position."""
    east, north = np.floor(positions / block_m).astype(np.int64)
    return north * _IDS_PER_ROW + east


def block_lonlats(ids: np.ndarray, block_m: float) -> np.ndarray:
    """Return the longitude and latitude, stacked, of each block's centre."""
    north = (ids + _IDS_PER_ROW // 2) // _IDS_PER_ROW
    east, lat = (np.stack([ids - north * _IDS_PER_ROW, north]) + 0.5) * block_m / METRES_PER_DEGREE
    return np.stack([east / _east_west_scale(lat), lat])


def distance_to_nearest_m(lonlats: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the great-circle distance from each point to the nearest of the others."""
    closest = np.tensordot(on_sphere(lonlats), on_sphere(others), (0, 0)).max(axis=-1)
    angle = np.arccos(np.minimum(closest, 1))
    return np.degrees(angle) * METRES_PER_DEGREE


def on_sphere(lonlats: np.ndarray) -> np.ndarray:
    """Return the unit vectors, stacked, of longitudes and latitudes."""
    lon, lat = np.radians(lonlats)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def _east_west_scale(lat: np.ndarray) -> np.ndarray:
    whole_degrees = np.round(lat)
    return np.cos(np.radians(whole_degrees))
