"""Years of simulated land cover at 30 m, with a spectrum for each class on each day."""

import datetime as dt
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree


class Cover(NamedTuple):
    name: str
    share: float
    winter_green: float
    summer_green: float
    greenest_day: int


COVERS = (
    Cover("water", 0.08, 0, 0, 0),
    Cover("forest", 0.32, 0.6, 1.0, 200),
    Cover("wheat", 0.2, 0.05, 0.9, 130),
    Cover("maize", 0.2, 0.05, 0.9, 220),  # the same as wheat but for its season, so one date cannot tell them apart
    Cover("grass", 0.1, 0.3, 0.55, 170),
    Cover("town", 0.1, 0.1, 0.15, 200),
)
"""A class's code is its position, from 1."""

WATER, FOREST, WHEAT, MAIZE, GRASS, TOWN = range(1, len(COVERS) + 1)
FIRST_YEAR = 2001
_FIELD_PIXELS = 14
_FELLED_EACH_YEAR = 0.04
_SEASON_DAYS = 45
# Reflectance at these wavelengths.
_KNOTS_NM = (350, 480, 550, 670, 700, 760, 950, 1100, 1200, 1300, 1450, 1650, 1950, 2200, 2600)
_LEAF = (0.03, 0.03, 0.09, 0.03, 0.08, 0.44, 0.45, 0.48, 0.41, 0.42, 0.12, 0.25, 0.04, 0.12, 0.03)
_SOIL = (0.05, 0.09, 0.13, 0.19, 0.20, 0.23, 0.28, 0.31, 0.33, 0.34, 0.32, 0.37, 0.29, 0.31, 0.26)
_BARE = {
    WATER: (0.06, 0.06, 0.05, 0.03, 0.02, 0.01, 0.005, 0, 0, 0, 0, 0, 0, 0, 0),
    FOREST: tuple(0.4 * value for value in _SOIL),
    TOWN: (0.12, 0.16, 0.18, 0.2, 0.2, 0.21, 0.21, 0.22, 0.22, 0.22, 0.21, 0.22, 0.2, 0.19, 0.17),
}


@dataclass(frozen=True)
class Land:
    fields: np.ndarray
    """The field of each pixel."""
    covers: np.ndarray
    felled: np.ndarray
    """The year in which each field's forest gives way to grass; 0 for never."""
    brightness: np.ndarray

    @classmethod
    def simulate(cls, shape: tuple[int, int], seed: int) -> Land:
        random = np.random.default_rng(seed)
        count = max(shape[0] * shape[1] // _FIELD_PIXELS**2, len(COVERS))
        sites = KDTree(random.uniform(0, shape, (count, 2)))
        fields = sites.query(np.indices(shape).reshape(2, -1).T, p=1)[1].reshape(shape)
        covers = 1 + random.choice(len(COVERS), count, p=[cover.share for cover in COVERS])
        felled = np.where(covers == FOREST, FIRST_YEAR + random.geometric(_FELLED_EACH_YEAR, count), 0)
        texture = ndimage.gaussian_filter(random.normal(0, 0.15, shape), 1.2)
        return cls(fields, covers, felled, (random.normal(1, 0.06, count)[fields] + texture).astype(np.float32))

    def cover(self, year: int) -> np.ndarray:
        """Class codes. Wheat and maize take turns."""
        covers = np.where((self.felled > 0) & (self.felled <= year), GRASS, self.covers)
        if year % 2:
            covers = np.where(np.isin(covers, (WHEAT, MAIZE)), WHEAT + MAIZE - covers, covers)
        return covers[self.fields].astype(np.uint8)

    def reflectance(self, day: dt.date, wavelengths_nm: np.ndarray) -> np.ndarray:
        """(band, row, column)"""
        spectra = np.zeros((len(wavelengths_nm), len(COVERS) + 1), np.float32)
        for code, cover in enumerate(COVERS, 1):
            season = np.exp(-(((day.timetuple().tm_yday - cover.greenest_day) / _SEASON_DAYS) ** 2) / 2)
            green = cover.winter_green + (cover.summer_green - cover.winter_green) * season
            mixed = green * np.array(_LEAF) + (1 - green) * np.array(_BARE.get(code, _SOIL))
            spectra[:, code] = np.interp(wavelengths_nm, _KNOTS_NM, mixed)
        return spectra[:, self.cover(day.year)] * self.brightness
