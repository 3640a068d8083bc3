"""An xarray DataArray or Dataset, read as a raster by the conventions of CF, rioxarray and odc-geo.

The array may be in memory, lazy, or opened from NetCDF or Zarr. Only the windows that are read are computed.
"""

import datetime as dt
import math
import re
import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeIs

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.raster.file import SOURCE_NAME_TAG, BandHeader, Header, RasterFile
from landgauge.raster.grid import LONLAT, Grid, PixelWindow

if TYPE_CHECKING:
    import xarray

_X_NAMES = ("x", "lon", "longitude", "easting")
_Y_NAMES = ("y", "lat", "latitude", "northing")
_TIME_NAMES = ("time", "t", "date")
_BAND_NAMES = ("band", "bands", "variable")
_BAND_ATTRIBUTES = ("units", "scale_factor", "add_offset", "_FillValue", "nodata")
_MIN_WAVELENGTH_NM = 300  # whole numbers below this count the bands
_CONTIGUOUS_ROWS = 16
_DECODING_ERROR = 0.02  # in stored numbers; float32 loses about this much of 65535
_UNNAMED = "__values__"


def is_xarray(value: object) -> TypeIs[xarray.DataArray | xarray.Dataset]:
    """Say whether a value is a DataArray or a Dataset, without importing xarray."""
    module = sys.modules.get("xarray")
    return module is not None and isinstance(value, module.DataArray | module.Dataset)


def is_time(data: xarray.DataArray | xarray.Dataset, dimension: str) -> bool:
    """Say whether a dimension runs over dates."""
    return dimension.lower() in _TIME_NAMES or data[dimension].dtype.kind == "M"


class _Layer(NamedTuple):
    variable: Hashable
    position: dict[str, int]
    """Its index on each dimension other than x and y."""


class ArrayFile(RasterFile):
    """The gridded variables of a Dataset, as the bands of one raster.

    `ArrayFile.of` wraps an object that the user gives. A subclass for a format opens `cube` from `uri`.
    """

    _is_object = False

    @classmethod
    def of(cls, data: xarray.DataArray | xarray.Dataset, name: str) -> ArrayFile:
        """Wrap an array, which messages call `name`. Refuse one that is not a single date on a map grid."""
        import xarray

        if isinstance(data, xarray.DataArray):
            is_named = isinstance(data.name, str) and data.name not in data.coords
            data = data.to_dataset(name=data.name if is_named else _UNNAMED)
        else:
            data = _with_shared_attributes(data)
        if 0 in data.sizes.values():
            raise LandgaugeError(f"{name} is empty. Check the slice: y usually runs from north to south.")
        file = cls(name)
        file.cube = data
        file._is_object = True
        if file.grid.crs is None:
            raise LandgaugeError(
                f"{name} has no CRS, or no x and y coordinates to place it by. Give it both, as with "
                "data.rio.write_crs('EPSG:32631') or data.attrs['crs'] = 'EPSG:32631'."
            )
        return file

    def __getstate__(self) -> dict[str, object]:
        return vars(self) if self._is_object else super().__getstate__()

    @cached_property
    def cube(self) -> xarray.Dataset:
        """The Dataset, with its numbers as they are stored."""
        raise NotImplementedError

    @cached_property
    def header(self) -> Header:
        """What the coordinates and attributes say about the bands."""
        with self.reporting_damage():
            first = self.cube[self._layers[0].variable]
            grid = self._grid(first)
            bands = tuple(self._band_header(index, layer) for index, layer in enumerate(self._layers, 1))
            tags = {key: str(value) for key, value in (self.cube.attrs | first.attrs).items()}
            if time := self._time():
                tags["acquisition_time"] = time.isoformat()
            if self._is_object and "source" in first.encoding:
                tags[SOURCE_NAME_TAG] = Path(first.encoding["source"]).name
            block_shape = self._block_shape(first, grid)
        driver, files = self._storage()
        return Header(driver, grid, bands, tags, block_shape, False, files)

    def read(self, indexes: Sequence[int], window: PixelWindow) -> np.ndarray:
        """Return the stored numbers of a window as (band, row, column)."""
        import xarray

        y, x = self._axes
        rows, cols = window.ranges
        parts = {}
        with self.reporting_damage():
            for index in indexes:
                layer = self._layers[index - 1]
                selection = {y: slice(*rows), x: slice(*cols), **layer.position}
                parts[index] = self.cube.variables[layer.variable].isel(selection)
            loaded = xarray.Dataset(parts).compute().variables  # together, so that bands share their lazy work
            layers = []
            for index in indexes:
                values = loaded[index].transpose(y, x).to_numpy()
                layers.append(self._as_stored(values, index))
        return np.stack(layers)

    @contextmanager
    def reporting_damage(self) -> Iterator[None]:
        """Turn what xarray and its backends raise for a damaged source into a message."""
        try:
            yield
        except (OSError, ValueError, TypeError, LookupError, RuntimeError) as error:
            if self._is_object:
                raise LandgaugeError(
                    f"Cannot read {self} ({error}). Check its attributes, and that it can be computed."
                ) from error
            raise self.unreadable(error) from error

    def _storage(self) -> tuple[str, tuple[str, ...]]:
        """Return the name of the format, and the files on disk."""
        path = Path(self.uri)
        if self._is_object:
            return "xarray", ()
        if path.is_dir():
            return "Zarr", tuple(sorted(str(file) for file in path.rglob("*") if file.is_file()))
        return "netCDF", (self.uri,)

    def _as_stored(self, values: np.ndarray, index: int) -> np.ndarray:
        """Return a band's values as the numbers that its scale and offset apply to."""
        band = self.header.bands[index - 1]
        values = values.astype(band.dtype, copy=False)
        if not self._is_object or band.scale == 1 or values.dtype.kind != "f":
            return values
        if _is_decoded(self.cube[self._layers[index - 1].variable]):
            numbers = (values.astype(float) - band.offset) / band.scale
            whole = np.rint(numbers)
            return np.where(np.abs(numbers - whole) < _DECODING_ERROR, whole, numbers).astype(band.dtype)
        if (np.abs(values - np.rint(values)) > 0).any():  # arithmetic keeps an array's attributes
            raise LandgaugeError(
                f"{self} holds fractions and also has a scale of {band.scale:g} among its attributes, which may have "
                "been applied already. Apply it if it has not been, and delete scale_factor and add_offset from the "
                "attributes."
            )
        return values

    @cached_property
    def _axes(self) -> tuple[str, str]:
        """The names of the y and x dimensions."""
        y = self._dimension("Y", _Y_NAMES)
        x = self._dimension("X", _X_NAMES)
        if y and x:
            return y, x
        if self._is_object:
            found = ", ".join(map(str, self.cube.dims)) or "none"
            raise LandgaugeError(
                f"{self} has no x and y (or lon and lat) dimensions; it has {found}. Rename those of its grid, as "
                "with data.rename(row='y', col='x')."
            )
        raise LandgaugeError(
            f"{self} has no x and y (or lon and lat) dimensions at its top level, so it is not on a map grid. "
            "Save the group that holds the bands on its own, or put a swath on a grid (gdalwarp -geoloc)."
        )

    def _dimension(self, axis: str, names: Sequence[str]) -> str | None:
        for name in map(str, self.cube.dims):
            if name.lower() in names or self.cube[name].attrs.get("axis") == axis:
                return name
        return None

    @cached_property
    def _layers(self) -> list[_Layer]:
        names = [
            name
            for name, variable in self.cube.data_vars.items()
            if set(self._axes) <= set(variable.dims) and variable.dtype.kind in "biuf" and variable.size
        ]
        if not names:
            raise LandgaugeError(f"{self} has no variable of numbers on its grid. Export the bands again.")
        if not self._is_object and Path(self.uri).is_dir():
            names.sort(key=str)  # a Zarr store keeps no order, and --bands needs one
        layers = []
        for name in names:
            sizes = {str(dim): size for dim, size in self.cube[name].sizes.items() if dim not in self._axes}
            self._require_only_bands(name, sizes)
            layers += [_Layer(name, dict(zip(sizes, at, strict=True))) for at in np.ndindex(*sizes.values())]
        return layers

    def _require_only_bands(self, variable: Hashable, sizes: dict[str, int]) -> None:
        longer = [dimension for dimension, size in sizes.items() if size > 1]
        for dimension in longer:
            if not is_time(self.cube, dimension):
                continue
            if self._is_object:
                raise LandgaugeError(
                    f"{self} holds {sizes[dimension]} dates, and one is taken. Choose it, as with .isel({dimension}=0)."
                )
            raise LandgaugeError(
                f"{self} holds {sizes[dimension]} dates, and a scene has one. Save each date to its own file, as "
                f"with xarray's ds.isel({dimension}=[0]).to_netcdf(...), and give their folder."
            )
        if len(longer) > 1:
            subject = self if self._is_object else f"{variable} in {self}"
            raise LandgaugeError(
                f"{subject} has the dimensions {' and '.join(longer)} beside x and y. Keep only that of the bands, "
                "as with xarray's ds.isel(...)."
            )

    def _time(self) -> dt.date | None:
        """Return the time of the only date. Midnight stands for a day with no time."""
        for name, coordinate in self.cube.coords.items():
            if str(name).lower() in _TIME_NAMES and coordinate.size == 1 and coordinate.dtype.kind == "M":
                time = coordinate.to_numpy().astype("datetime64[s]").item()
                return time.date() if time and time.time() == dt.time() else time
        return None

    def _block_shape(self, variable: xarray.DataArray, grid: Grid) -> tuple[int, int]:
        y, x = self._axes
        if variable.chunks:
            return variable.chunksizes[y][0], variable.chunksizes[x][0]
        chunks = variable.encoding.get("preferred_chunks", {})
        return chunks.get(y, min(_CONTIGUOUS_ROWS, grid.height)), chunks.get(x, grid.width)

    def _band_header(self, index: int, layer: _Layer) -> BandHeader:
        variable = self.cube[layer.variable]
        attributes = _own_attributes(variable)
        tags = {key: str(value) for key, value in attributes.items() if np.ndim(value) == 0}
        label = self._label_of_one_band(variable)
        for dimension, position in layer.position.items():
            if variable.sizes[dimension] > 1:
                label, wavelength = _band_label(variable, dimension, position)
                if wavelength:
                    tags["wavelength"] = wavelength
        dtype, nodata = _stored_type(variable)
        # rioxarray lists the scales and offsets of bands that differ in them.
        place = _place_in_lists(variable, layer.position)
        scale = _of_band(attributes.get("scales", attributes.get("scale_factor", 1)), place)
        offset = _of_band(attributes.get("offsets", attributes.get("add_offset", 0)), place)
        unit = _of_band(attributes.get("units", ""), place)
        return BandHeader(
            index, label, dtype.name, nodata, _decimal(scale), _decimal(offset), str(unit), tags, "undefined"
        )

    def _label_of_one_band(self, variable: xarray.DataArray) -> str:
        """Return the name of a variable that is one band. A DataArray's own name is the last resort."""
        name = "" if variable.name == _UNNAMED else str(variable.name)
        long_name = variable.attrs.get("long_name")
        if re.fullmatch(r"band_\d+", name) and long_name and isinstance(long_name, str):
            return long_name  # as rioxarray names a GeoTIFF's bands
        if not self._is_object or len(self.cube.data_vars) > 1:
            return name
        for key in _BAND_NAMES:
            coordinate = variable.coords.get(key)
            if coordinate is not None and coordinate.size == 1 and coordinate.dtype.kind in "OSUT":
                return str(coordinate.item())
        with suppress(ValueError):
            place = _place_in_lists(variable, {str(each): 0 for each in variable.dims if each not in self._axes})
            return str(_of_band(variable.attrs.get("long_name", name), place))
        return name

    def _grid(self, variable: xarray.DataArray) -> Grid:
        y, x = self._axes
        shape = (variable.sizes[y], variable.sizes[x])
        crs = self._crs(variable)
        stated = self._stated_transform(variable)
        if not {x, y} <= set(self.cube.coords):
            transform = self._transform_without_axes(stated)
            return Grid(crs, transform, *shape) if transform else Grid(None, Affine.identity(), *shape)
        if min(shape) < 2 and not stated:
            return Grid(None, Affine.identity(), *shape)
        top, height = self._edge_and_step(y, stated.e if stated else 0)
        left, width = self._edge_and_step(x, stated.a if stated else 0)
        grid = Grid(crs, Affine(width, 0, left, 0, height, top), *shape)
        if stated:
            # The stated transform has no rounding error, but goes stale when the array is sliced or coarsened.
            whole = Grid(crs, stated, *shape)
            if window := whole.aligned_window(grid):
                return whole[window]
        return grid

    def _transform_without_axes(self, stated: Affine | None) -> Affine | None:
        """Return the transform of a grid that has no x and y coordinates, as a rotated one has not.

        A slice keeps the stated transform, so its place is taken from the numbers of its rows and columns that
        `Scene.to_xarray` gives, or from the positions of its pixels that rioxarray gives.
        """
        if stated is None:
            return None
        coordinates = self.cube.coords
        if {"row", "col"} <= set(coordinates):
            top, down = self._edge_and_step("row", 1)
            left, across = self._edge_and_step("col", 1)
            return stated @ Affine(across, 0, left + 0.5, 0, down, top + 0.5)
        if not {"xc", "yc"} <= set(coordinates):
            return stated
        xs = coordinates["xc"].transpose(*self._axes)[:2, :2].to_numpy()
        ys = coordinates["yc"].transpose(*self._axes)[:2, :2].to_numpy()
        a, b = xs[0, 1] - xs[0, 0], xs[1, 0] - xs[0, 0]
        d, e = ys[0, 1] - ys[0, 0], ys[1, 0] - ys[0, 0]
        return Affine(a, b, xs[0, 0], d, e, ys[0, 0]) @ Affine.translation(-0.5, -0.5)

    def _edge_and_step(self, axis: str, stated_step: float) -> tuple[float, float]:
        stored = self.cube[axis].to_numpy()
        centres = stored.astype(float)
        step = (centres[-1] - centres[0]) / (len(centres) - 1) if len(centres) > 1 else stated_step
        tolerance = max(0.01 * abs(step), 2 * float(np.spacing(np.abs(stored).max())))
        even = np.linspace(float(centres[0]), float(centres[-1]), len(centres))
        if not step or not abs(centres - even).max() <= tolerance:
            raise LandgaugeError(f"The {axis} coordinates of {self} are not evenly spaced. Resample it to a grid.")
        return float(centres[0] - step / 2), float(step)

    def _grid_mappings(self, variable: xarray.DataArray) -> list[dict[Any, Any]]:
        """Return the attributes of the variables that may describe the grid, best first."""
        names = [variable.attrs.get("grid_mapping"), variable.encoding.get("grid_mapping"), "spatial_ref", "crs"]
        return [self.cube[name].attrs for name in names if name in self.cube.variables]

    def _stated_transform(self, variable: xarray.DataArray) -> Affine | None:
        """Return the transform in an object's attributes. A file's grid is that of its coordinates alone."""
        if not self._is_object:
            return None
        for attributes in self._grid_mappings(variable):
            if "GeoTransform" in attributes:
                return Affine.from_gdal(*map(float, attributes["GeoTransform"].split()))
        transform = variable.attrs.get("transform")
        if transform is None or isinstance(transform, Affine):
            return transform
        return Affine(*transform[:6])

    def _crs(self, variable: xarray.DataArray) -> CRS | None:
        import pyproj

        for attributes in self._grid_mappings(variable):
            with suppress(pyproj.exceptions.CRSError):
                return CRS.from_user_input(pyproj.CRS.from_cf(attributes))
        attributes = self.cube.attrs | variable.attrs
        gdal_zarr = attributes.get("_CRS") or {}
        for stated in (gdal_zarr.get("wkt"), attributes.get("crs"), attributes.get("proj:code")):
            with suppress(pyproj.exceptions.CRSError):
                if stated:
                    return CRS.from_user_input(pyproj.CRS.from_user_input(stated))
        return LONLAT if self._axes[1].lower().startswith("lon") else None


def _with_shared_attributes(data: xarray.Dataset) -> xarray.Dataset:
    """Give the bands what `to_dataset("band")` moves from them to the Dataset: their unit, scale, nodata and names."""
    data = data.copy()
    shared = {key: data.attrs[key] for key in _BAND_ATTRIBUTES if key in data.attrs}
    for name in data.data_vars:
        if data[name].ndim >= 2:
            data[name].attrs = shared | data[name].attrs
    labels = np.ravel(data.attrs.get("long_name", ())).tolist()
    numbered = {number: label for number, label in enumerate(labels, 1) if label and number in data.data_vars}
    return data.rename(numbered) if len(set(numbered.values())) == len(numbered) else data


def _is_decoded(variable: xarray.DataArray) -> bool:
    """Say whether xarray applied a scale as it opened the variable. Any arithmetic since drops that record."""
    has_own_scale = not {"scale_factor", "scales"}.isdisjoint(variable.attrs)
    return variable.dtype.kind == "f" and variable.encoding.get("scale_factor", 1) != 1 and not has_own_scale


def _own_attributes(variable: xarray.DataArray) -> dict[Any, Any]:
    """Return the attributes that describe the values.

    A comparison keeps those of the numbers that it compared, which no longer hold. A decoded variable gets its scale
    back, so that it is read as its file would be.
    """
    if variable.dtype.kind == "b":
        return {}
    if _is_decoded(variable):
        packing = {key: variable.encoding[key] for key in ("scale_factor", "add_offset") if key in variable.encoding}
        return variable.attrs | packing
    return variable.attrs


def _stored_type(variable: xarray.DataArray) -> tuple[np.dtype, float | None]:
    """Return the type that a variable's numbers are read as, and its nodata."""
    attributes = _own_attributes(variable)
    dtype = np.dtype("uint8") if variable.dtype.kind == "b" else variable.dtype.newbyteorder("=")
    nodata = attributes.get("_FillValue", attributes.get("missing_value", attributes.get("nodata")))
    if str(attributes.get("_Unsigned")).lower() == "true" and dtype.kind == "i":  # classic NetCDF has no such type
        dtype = np.dtype(f"u{dtype.itemsize}")
        nodata = None if nodata is None else np.asarray(nodata).astype(dtype)
    return dtype, None if nodata is None else float(np.ravel(nodata)[0])


class _BandPosition(NamedTuple):
    """Where a band's entry is in the attributes that list one for each band."""

    position: int
    bands: int
    numbers: list[int]
    """The numbers of all the bands in the file that they were opened from, counted from 1, if those are known."""


def _place_in_lists(variable: xarray.DataArray, position: dict[str, int]) -> _BandPosition:
    count = math.prod(variable.sizes[dimension] for dimension in position)
    coordinate = variable.coords.get("band")
    numbers = []
    if coordinate is not None and coordinate.dtype.kind in "iu" and coordinate.size == count and coordinate.min() > 0:
        numbers = np.ravel(coordinate).tolist()
    return _BandPosition(max(position.values(), default=0), count, numbers)


def _of_band(attribute: Any, place: _BandPosition) -> Any:
    """Return a band's entry of an attribute. Selecting or reordering bands leaves such a list as it was."""
    entries = np.ravel(attribute)
    if len(set(entries.tolist())) == 1:
        return entries[0]
    if place.numbers and max(place.numbers) <= len(entries):
        return entries[place.numbers[place.position] - 1]
    if len(entries) == place.bands:
        return entries[place.position]
    raise ValueError(f"an attribute lists {len(entries)} values for {place.bands} bands")


def _band_label(variable: xarray.DataArray, dimension: str, position: int) -> tuple[str, str]:
    """Return a band's name and its wavelength, either of which may be empty."""
    label = ""
    names = variable.attrs.get("long_name", "")  # where rioxarray keeps a GeoTIFF's band descriptions
    if np.ndim(names) == 1:
        with suppress(ValueError):  # names that no longer fit the bands are not used
            label = str(_of_band(names, _place_in_lists(variable, {dimension: position})) or "")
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
    value = float(str(number))
    if not math.isfinite(value):
        raise ValueError(f"its scale or offset is {value}")
    return value
