"""Years of simulated land cover at 30 m, and that land saved as EO-1 Hyperion L1T products.

Each class has a spectrum for each day. A product is a zip of 242 bands and their metadata, with a slanted swath.
"""

import datetime as dt
import io
import math
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
from affine import Affine
from rasterio.crs import CRS
from scipy import ndimage
from scipy.spatial import KDTree

from landgauge.outputs import atomic
from landgauge.raster.geotiff import MapBand, geo_tags
from landgauge.raster.grid import Grid
from landgauge.sensors.product import reflectance_per_radiance
from landgauge.sensors.vendors.hyperion import DIVISORS, band_table

_SLANT = math.tan(math.radians(12))
_NOISE = 8.0  # in stored numbers
_OVERPASS = dt.time(10, 15)
_CORNERS = {"UL": (0, 0), "UR": (1, 0), "LL": (0, 1), "LR": (1, 1)}


class Cover(NamedTuple):
    """A class of land cover, with the fraction of fields that it takes and its greenness through the year."""

    name: str
    fraction: float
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
class SimulatedLand:
    """Fields whose cover changes with the seasons and the years."""

    fields: np.ndarray
    """The field of each pixel."""
    covers: np.ndarray
    felled: np.ndarray
    """The year in which each field's forest gives way to grass; 0 for never."""
    brightness: np.ndarray

    @classmethod
    def simulate(cls, shape: tuple[int, int], seed: int) -> SimulatedLand:
        """Simulate fields on a grid of this shape."""
        random = np.random.default_rng(seed)
        count = max(shape[0] * shape[1] // _FIELD_PIXELS**2, len(COVERS))
        sites = KDTree(random.uniform(0, shape, (count, 2)))
        fields = sites.query(np.indices(shape).reshape(2, -1).T, p=1)[1].reshape(shape)
        covers = 1 + random.choice(len(COVERS), count, p=[cover.fraction for cover in COVERS])
        felled = np.where(covers == FOREST, FIRST_YEAR + random.geometric(_FELLED_EACH_YEAR, count), 0)
        texture = ndimage.gaussian_filter(random.normal(0, 0.15, shape), 1.2)
        return cls(fields, covers, felled, (random.normal(1, 0.06, count)[fields] + texture).astype(np.float32))

    def cover(self, year: int) -> np.ndarray:
        """Return each pixel's class code in a year. Wheat and maize take turns."""
        covers = np.where((self.felled > 0) & (self.felled <= year), GRASS, self.covers)
        if year % 2:
            covers = np.where(np.isin(covers, (WHEAT, MAIZE)), WHEAT + MAIZE - covers, covers)
        return covers[self.fields].astype(np.uint8)

    def reflectance(self, day: dt.date, wavelengths_nm: np.ndarray) -> np.ndarray:
        """Return the reflectance on a day, as (band, row, column)."""
        spectra = np.zeros((len(wavelengths_nm), len(COVERS) + 1), np.float32)
        for code, cover in enumerate(COVERS, 1):
            season = np.exp(-(((day.timetuple().tm_yday - cover.greenest_day) / _SEASON_DAYS) ** 2) / 2)
            green = cover.winter_green + (cover.summer_green - cover.winter_green) * season
            mixed = green * np.array(_LEAF) + (1 - green) * np.array(_BARE.get(code, _SOIL))
            spectra[:, code] = np.interp(wavelengths_nm, _KNOTS_NM, mixed)
        return spectra[:, self.cover(day.year)] * self.brightness


def product_grid(shape: tuple[int, int], west: float = 480_000, north: float = 5_400_000, epsg: int = 32632) -> Grid:
    """Return a product's grid. As in real ones, it is the centres of pixels that lie on multiples of 30 m."""
    return Grid(CRS.from_epsg(epsg), Affine(30, 0, west - 15, 0, -30, north + 15), *shape)


def save_product(land: SimulatedLand, grid: Grid, day: dt.date, folder: Path, *, row: int = 26) -> Path:
    """Write the land on a day as a product, whose swath runs from the top right to the bottom left."""
    name = f"EO1H194{row:03}{day:%Y%j}110KZ"
    rows, cols = np.indices(grid.shape)
    west_edge = (grid.height - 1 - rows) * _SLANT
    swath = (cols >= west_edge) & (cols < west_edge + grid.width - grid.height * _SLANT)
    elevation = 40 - 22 * math.cos(2 * math.pi * (day.timetuple().tm_yday + 10) / 365)
    sun = math.sin(math.radians(elevation))
    random = np.random.default_rng([row, day.toordinal()])
    reflectance = land.reflectance(day, np.array([band.wavelength_nm for band in band_table()]))

    def layers() -> Iterable[np.ndarray]:
        for band, layer in zip(band_table(), reflectance, strict=True):
            if not band.calibrated:
                yield np.zeros(grid.shape, np.int16)
                continue
            hazy = layer + 0.08 * (band.wavelength_nm / 450) ** -4
            numbers = hazy * DIVISORS[band.detector] / reflectance_per_radiance(band.irradiance, sun, day)
            yield np.rint((numbers + _NOISE * random.standard_normal(grid.shape, np.float32)) * swath).astype(np.int16)

    path = folder / f"{name}_1T.ZIP"
    pack(path, name, grid, layers(), _metadata(name, grid, day, elevation))
    return path


def pack(path: Path, name: str, grid: Grid, layers: Iterable[np.ndarray], metadata: str, level: int = 1) -> None:
    """Write bands and metadata as a product's zip. Like real ones, the bands declare no nodata."""
    tags = [tag for code, tag in geo_tags(grid, [MapBand("")], {}, "int16", 0).items() if code < 42112]
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=level) as archive:
        for number, layer in enumerate(layers, 1):
            content = io.BytesIO()
            tifffile.imwrite(content, layer, rowsperstrip=3, extratags=tags, metadata=None)
            archive.writestr(f"{name}_B{number:03}_L1T.TIF", content.getvalue())
        archive.writestr(f"{name}_MTL_L1T.TXT", metadata)
        archive.writestr("README.txt", "Simulated by landgauge.\n")


def _metadata(name: str, grid: Grid, day: dt.date, elevation: float) -> str:
    assert grid.crs is not None
    product: dict[str, object] = {"PRODUCT_TYPE": '"L1T"', "SPACECRAFT_ID": '"EO1"', "SENSOR_ID": '"HYPERION"'}
    product |= {"ACQUISITION_DATE": day, "START_TIME": f"{day:%Y %j} {_OVERPASS}"}
    for corner, (right, low) in _CORNERS.items():
        centre = [0.5 + right * (grid.width - 1)], [0.5 + low * (grid.height - 1)]
        places = zip(("LON", "LAT", "MAPX", "MAPY"), [*grid.lonlat(*centre), *grid.coordinates(*centre)], strict=True)
        product |= {f"PRODUCT_{corner}_CORNER_{key}": f"{value[0]:.6f}" for key, value in places}
    product |= {"PRODUCT_SAMPLES": grid.width, "PRODUCT_LINES": grid.height}
    product |= {f"BAND{band.number}_FILE_NAME": f'"{name}_B{band.number:03}_L1T.TIF"' for band in band_table()}
    groups = {
        "METADATA_FILE_INFO": {"GROUND_STATION": '"SIMULATED"'},
        "PRODUCT_METADATA": product,
        "RADIANCE_SCALING": {f"SCALING_FACTOR_{detector}": divisor for detector, divisor in DIVISORS.items()},
        "PRODUCT_PARAMETERS": {"SUN_AZIMUTH": "150.000000", "SUN_ELEVATION": f"{elevation:.6f}"},
        "PROJECTION_PARAMETERS": {"GRID_CELL_SIZE": "30.00", "MAP_PROJECTION": '"UTM"'},
        "UTM_PARAMETERS": {"ZONE_NUMBER": grid.crs.to_epsg() % 100},
    }
    return "\n".join([*_lines({"L1_METADATA_FILE": groups}), "END\n"])


def _lines(fields: Mapping[str, object]) -> Iterable[str]:
    for key, value in fields.items():
        if isinstance(value, Mapping):
            yield from (f"GROUP = {key}", *(f"  {line}" for line in _lines(value)), f"END_GROUP = {key}")
        else:
            yield f"{key} = {value}"
