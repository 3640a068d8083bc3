"""Simulated land as EO-1 Hyperion L1T products: a zip of 242 bands and their metadata, with a slanted swath."""

import datetime as dt
import io
import math
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import tifffile
from affine import Affine
from rasterio.crs import CRS

from landgauge.outputs import atomic
from landgauge.raster.container import MapBand, geo_tags
from landgauge.raster.grid import Grid
from landgauge.sensors.product import reflectance_per_radiance
from landgauge.sensors.vendors.hyperion import DIVISORS, band_table
from landgauge.simulation.seasons import Land

_SLANT = math.tan(math.radians(12))
_NOISE = 8.0  # in stored numbers
_OVERPASS = dt.time(10, 15)
_CORNERS = {"UL": (0, 0), "UR": (1, 0), "LL": (0, 1), "LR": (1, 1)}


def product_grid(shape: tuple[int, int], west: float = 480_000, north: float = 5_400_000, epsg: int = 32632) -> Grid:
    """As in real products, it is the centres of pixels that lie on multiples of 30 m."""
    return Grid(CRS.from_epsg(epsg), Affine(30, 0, west - 15, 0, -30, north + 15), *shape)


def save_product(land: Land, grid: Grid, day: dt.date, folder: Path, *, row: int = 26) -> Path:
    """The swath runs from the top right to the bottom left, and is as wide as the grid then allows."""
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
    """Like real ones, the bands declare no nodata."""
    tags = [tag for code, tag in geo_tags(grid, [MapBand("")], {}, "int16", 0).items() if code < 42112]
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=level) as archive:
        for number, layer in enumerate(layers, 1):
            tifffile.imwrite(content := io.BytesIO(), layer, rowsperstrip=3, extratags=tags, metadata=None)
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
