"""NetCDF and Zarr, with a variable for each band or one variable with a band dimension.

They are read through xarray. GDAL's drivers lose text coordinates, a scalar time and, where x and y have no CF
attributes, the grid and which way up it is.
"""

import datetime as dt
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.inputs import NETCDF_SUFFIXES
from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Grid, Window
from landgauge.raster.header import BandHeader, Header
from landgauge.sensors.plain import open_plain
from landgauge.sensors.scene import Scene

if TYPE_CHECKING:
    import xarray

_ZARR_FILES = ("zarr.json", ".zgroup")
_X_NAMES = ("x", "lon", "longitude", "easting")
_Y_NAMES = ("y", "lat", "latitude", "northing")
_TIME_NAMES = ("time", "t", "date")
_MIN_WAVELENGTH_NM = 300  # whole numbers below this count the bands
_CONTIGUOUS_ROWS = 16
_OPENING = threading.Lock()


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in _ZARR_FILES)


def is_cube(path: Path) -> bool:
    return is_zarr(path) if path.is_dir() else path.suffix.lower() in NETCDF_SUFFIXES


def open_cube(path: Path) -> Scene:
    return open_plain(CubeFile(path.absolute().as_posix()), path)


class _Layer(NamedTuple):
    variable: str
    position: dict[str, int]
    """Its index on each dimension other than x and y."""


class CubeFile(RasterFile):
    """The gridded variables of a NetCDF file or a Zarr store, as the bands of one raster."""

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "_cube"}

    @cached_property
    def header(self) -> Header:
        path = Path(self.uri)
        with self._reporting_damage():
            first = self._cube[self._layers[0].variable]
            grid = self._grid(first)
            chunks = first.encoding.get("preferred_chunks", {})
            y, x = self._axes
            block_shape = (chunks.get(y, min(_CONTIGUOUS_ROWS, grid.height)), chunks.get(x, grid.width))
            bands = tuple(self._band_header(index, layer) for index, layer in enumerate(self._layers, 1))
            tags = {key: str(value) for key, value in (self._cube.attrs | first.attrs).items()}
            if time := self._time():
                tags["acquisition_time"] = time.isoformat()
        files = sorted(str(file) for file in path.rglob("*") if file.is_file()) if path.is_dir() else [self.uri]
        return Header("Zarr" if path.is_dir() else "netCDF", grid, bands, tags, block_shape, False, tuple(files))

    def read(self, indexes: Sequence[int], window: Window) -> np.ndarray:
        y, x = self._axes
        rows, cols = window.ranges
        layers = []
        with self._reporting_damage():
            for index in indexes:
                layer = self._layers[index - 1]
                part = self._cube.variables[layer.variable].isel({y: slice(*rows), x: slice(*cols), **layer.position})
                layers.append(part.load().transpose(y, x).to_numpy().astype(self.header.bands[index - 1].dtype))
        return np.stack(layers)

    @cached_property
    def _cube(self) -> xarray.Dataset:
        import xarray  # it brings pandas, which takes a second to import

        path = Path(self.uri)
        if not path.exists():
            raise LandgaugeError(f"{self} does not exist. Check the path.")
        # The numbers stay as stored, so that the options and archives treat them as they do a GeoTIFF's.
        options: dict[str, Any] = {"mask_and_scale": False, "decode_timedelta": False, "cache": False, "chunks": None}
        with self._reporting_damage(), _OPENING, warnings.catch_warnings(action="ignore"):
            if path.is_dir():
                return xarray.open_dataset(path, engine="zarr", consolidated=False, **options)
            with path.open("rb") as file:
                is_classic = file.read(3) == b"CDF"
            return xarray.open_dataset(path, engine="scipy" if is_classic else "h5netcdf", **options)

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except LandgaugeError:
            raise
        except (OSError, ValueError, TypeError, LookupError, RuntimeError) as error:
            raise self.unreadable(error) from error

    @cached_property
    def _axes(self) -> tuple[str, str]:
        """The names of the y and x dimensions."""
        found = []
        for axis, names in (("Y", _Y_NAMES), ("X", _X_NAMES)):
            dimensions = [str(name) for name in self._cube.dims]
            found += [n for n in dimensions if n.lower() in names or self._cube[n].attrs.get("axis") == axis][:1]
        if len(found) < 2:
            raise LandgaugeError(
                f"{self} has no x and y (or lon and lat) dimensions at its top level, so it is not on a map grid. "
                "Save the group that holds the bands on its own, or put a swath on a grid (gdalwarp -geoloc)."
            )
        return found[0], found[1]

    @cached_property
    def _layers(self) -> list[_Layer]:
        variables = {
            str(name): variable
            for name, variable in self._cube.data_vars.items()
            if set(self._axes) <= set(variable.dims) and variable.dtype.kind in "biuf"
        }
        if not variables:
            raise LandgaugeError(f"{self} has no variable of numbers on its grid. Export the bands again.")
        layers = []
        # A Zarr store keeps no order, and --bands needs one.
        for name in sorted(variables) if Path(self.uri).is_dir() else variables:
            sizes = {str(dim): size for dim, size in variables[name].sizes.items() if dim not in self._axes}
            longer = [dim for dim, size in sizes.items() if size > 1]
            if times := [dim for dim in longer if self._is_time(dim)]:
                raise LandgaugeError(
                    f"{self} holds {sizes[times[0]]} dates, and a scene has one. Save each date to its own file, as "
                    f"with xarray's ds.isel({times[0]}=[0]).to_netcdf(...), and give their folder."
                )
            if len(longer) > 1:
                raise LandgaugeError(
                    f"{name} in {self} has the dimensions {' and '.join(longer)} beside x and y. Keep only that of "
                    "the bands, as with xarray's ds.isel(...)."
                )
            layers += [_Layer(name, dict(zip(sizes, at, strict=True))) for at in np.ndindex(*sizes.values())]
        return layers

    def _is_time(self, name: str) -> bool:
        return name.lower() in _TIME_NAMES or self._cube[name].dtype.kind == "M"

    def _time(self) -> dt.date | None:
        """Return the time of the only date. Midnight stands for a day with no time."""
        for name, coordinate in self._cube.coords.items():
            if str(name).lower() in _TIME_NAMES and coordinate.size == 1 and coordinate.dtype.kind == "M":
                time = coordinate.to_numpy().astype("datetime64[s]").item()
                return time.date() if time and time.time() == dt.time() else time
        return None

    def _band_header(self, index: int, layer: _Layer) -> BandHeader:
        variable = self._cube[layer.variable]
        attributes = variable.attrs
        label = layer.variable
        tags = {key: str(value) for key, value in attributes.items() if np.ndim(value) == 0}
        for dimension, position in layer.position.items():
            if variable.sizes[dimension] > 1:
                label, wavelength = _band_label(variable, dimension, position)
                tags |= {"wavelength": wavelength} if wavelength else {}
        dtype = np.dtype("uint8") if variable.dtype.kind == "b" else variable.dtype.newbyteorder("=")
        nodata = attributes.get("_FillValue", attributes.get("missing_value", attributes.get("nodata")))
        if str(attributes.get("_Unsigned")).lower() == "true" and dtype.kind == "i":  # classic NetCDF has no such type
            dtype = np.dtype(f"u{dtype.itemsize}")
            nodata = None if nodata is None else np.asarray(nodata).astype(dtype)
        return BandHeader(
            index,
            label,
            dtype.name,
            None if nodata is None else float(np.ravel(nodata)[0]),
            _decimal(attributes.get("scale_factor", 1)),
            _decimal(attributes.get("add_offset", 0)),
            str(attributes.get("units", "")),
            tags,
            "undefined",
        )

    def _grid(self, variable: xarray.DataArray) -> Grid:
        y, x = self._axes
        shape = variable.sizes[y], variable.sizes[x]
        if not {x, y} <= set(self._cube.coords) or min(shape) < 2:
            return Grid(None, Affine.identity(), *shape)
        top, height = self._edge_and_step(y)
        left, width = self._edge_and_step(x)
        return Grid(self._crs(variable), Affine(width, 0, left, 0, height, top), *shape)

    def _edge_and_step(self, axis: str) -> tuple[float, float]:
        stored = self._cube[axis].to_numpy()
        centres = stored.astype(float)
        step = (centres[-1] - centres[0]) / (len(centres) - 1)
        tolerance = max(0.01 * abs(step), 2 * float(np.spacing(np.abs(stored).max())))
        even = np.linspace(float(centres[0]), float(centres[-1]), len(centres))
        if not step or not abs(centres - even).max() <= tolerance:
            raise LandgaugeError(f"The {axis} coordinates of {self} are not evenly spaced. Resample it to a grid.")
        return float(centres[0] - step / 2), float(step)

    def _crs(self, variable: xarray.DataArray) -> CRS | None:
        import pyproj

        names = [variable.attrs.get("grid_mapping"), variable.encoding.get("grid_mapping"), "spatial_ref", "crs"]
        for name in names:
            if name in self._cube.variables:
                with suppress(pyproj.exceptions.CRSError):
                    return CRS.from_user_input(pyproj.CRS.from_cf(self._cube[name].attrs))
        attributes = self._cube.attrs | variable.attrs
        gdal_zarr = attributes.get("_CRS")
        for stated in (gdal_zarr and gdal_zarr.get("wkt"), attributes.get("crs"), attributes.get("proj:code")):
            with suppress(pyproj.exceptions.CRSError):
                if stated:
                    return CRS.from_user_input(pyproj.CRS.from_user_input(stated))
        return CRS.from_epsg(4326) if self._axes[1].lower().startswith("lon") else None


def _band_label(variable: xarray.DataArray, dimension: str, position: int) -> tuple[str, str]:
    """Return a band's name and its wavelength, either of which may be empty."""
    names = variable.attrs.get("long_name", "")  # where rioxarray keeps a GeoTIFF's band descriptions
    has_names = np.ndim(names) == 1 and len(np.asarray(names)) == variable.sizes[dimension]
    label = str(np.asarray(names)[position]) if has_names else ""
    wavelength = ""
    for name, coordinate in variable.coords.items():
        if coordinate.dims != (dimension,):
            continue
        value = coordinate.to_numpy()[position]
        if coordinate.dtype.kind in "OSUT":
            if name == dimension or not label:
                label = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        elif str(name).lower().startswith(("wavelength", "wvl")) or (
            name == dimension and coordinate.min() >= _MIN_WAVELENGTH_NM
        ):
            wavelength = str(value)
    return label, wavelength


def _decimal(number: Any) -> float:
    """Return the number as it was typed: a float32 0.0001 is otherwise 0.00009999999747."""
    value = float(str(np.ravel(number)[0]))
    if not math.isfinite(value):
        raise ValueError(f"its scale or offset is {value}")
    return value
