"""A scene: one acquisition, whose bands are opened lazily and read as physical values, with fill and cloud masked."""

import datetime as dt
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from rasterio import windows

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.options.declaration import lazy_class
from landgauge.physics.variables import Unit
from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.raster.resample import read_padded, resample
from landgauge.sensors.quality import CLEAR, CLOUD, COLLAR_CODES, FILL_CODES, Flagged, QualityBand, QualityLayer, dilate

if TYPE_CHECKING:
    from xarray import DataArray
else:
    DataArray = lazy_class("xarray", "DataArray")

PLAIN = "raster"
ENVI = "ENVI"
"""The `sensor` of a scene that is known only by its file format."""
BROAD_BANDS_NM = {"blue": (458, 523), "green": (543, 578), "red": (650, 680), "nir": (785, 900)}
"""The ranges of Sentinel-2's B02, B03, B04 and B08."""
_SYNONYMS = {
    "b": "blue",
    "g": "green",
    "r": "red",
    "n": "nir",
    "nearinfrared": "nir",
    "nearir": "nir",
    **{name: name for name in BROAD_BANDS_NM},
}
_FILLER_WORD = re.compile(r"band|channel|sr|toa|reflectance|nm|(b|band)?\d+")
_MAX_LISTED_BANDS = 16
_MAX_FILL_BANDS = 12  # a pixel that has a fill code in this many bands is not tested in the rest
_CORNER_SIDE = 4
_FILL_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Band:
    """One layer of a scene. Its physical value is the stored number times `scale`, plus `offset`.

    Attributes
    ----------
    name : str
        The name that `Scene.read` takes, such as `"red"` or `"band12"`.
    file : RasterFile
        The raster that holds the band.
    index : int
        Its number in that raster, counted from 1.
    wavelength_nm, width_nm : float or None
        Its centre and its full width at half maximum, in nanometres, if they are known.
    scale, offset : float
        What turns stored numbers into the scene's unit.
    fill : tuple of float
        Stored numbers that mean no data, beyond the one that the file declares.
    radiance_scale : float or None
        W/(m2 sr um) for each stored number, where reflectance was worked out from radiance.
    label : str
        The file's own name for a band that has been given a common one. It answers to both.

    Examples
    --------
    >>> [(band.name, band.wavelength_nm) for band in scene.bands[:2]]
    [('coastal', 443), ('blue', 482)]
    """

    name: str
    file: RasterFile
    index: int = 1
    wavelength_nm: float | None = None
    width_nm: float | None = None
    scale: float = 1.0
    offset: float = 0.0
    fill: tuple[float, ...] = ()
    radiance_scale: float | None = None
    label: str = ""

    def calibrate(self, numbers: np.ndarray) -> None:
        """Turn stored numbers into physical values, in place.

        Parameters
        ----------
        numbers : numpy.ndarray
            The band's stored numbers, as floats.
        """
        if self.offset:
            # Shifting by whole counts first is exact, so dark pixels keep their precision in float32.
            shift = self.offset / self.scale
            numbers += round(shift)
            if abs(shift - round(shift)) > 1e-9:
                numbers += shift - round(shift)
        if self.scale != 1:
            numbers *= self.scale


def common_name(label: str) -> str:
    """Return the name for a label: `Near Infrared`, `NIR band` and `N` are `nir`, and others become identifiers."""
    name = re.sub(r"\W+", "_", label.strip().lower()).strip("_")
    parts = [part for part in name.split("_") if not _FILLER_WORD.fullmatch(part)]
    return _SYNONYMS.get("".join(parts), name)


def evenly_spaced[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` of the items, evenly spaced from the first to the last."""
    positions = np.linspace(0, len(items) - 1, min(max(count, 0), len(items)))
    return [items[round(position)] for position in positions]


def bands_for(name: str, bands: Sequence[Band]) -> list[Band]:
    """Return the band of that name or, for a broad band, the narrow ones that lie in its range."""
    named = [band for band in bands if band.name == name] or [band for band in bands if band.label == name]
    if named or name not in BROAD_BANDS_NM:
        return named
    low, high = BROAD_BANDS_NM[name]
    return [band for band in bands if band.wavelength_nm and low <= band.wavelength_nm <= high]


def finest_grid(grids: Iterable[Grid]) -> Grid:
    """Return the first of the grids whose pixels are smallest."""
    return min(grids, key=lambda grid: abs(grid.transform.determinant))


def pixel_window(window: tuple[int, int, int, int] | windows.Window) -> PixelWindow:
    """Return the window that a user gave as (row, column, height, width), or as rasterio's, to the nearest pixel."""
    if isinstance(window, windows.Window):
        row = round(window.row_off)
        col = round(window.col_off)
        height = round(window.row_off + window.height) - row
        width = round(window.col_off + window.width) - col
        if height > 0 and width > 0:
            return PixelWindow(row, col, height, width)
    elif isinstance(window, tuple | list) and len(window) == 4 and min(window[2:]) > 0:
        return PixelWindow(*map(int, window))
    raise LandgaugeError(
        f"The window is {window}. Give (row, column, height, width) or a rasterio Window, of at least one pixel."
    )


@dataclass(frozen=True, repr=False)
class Scene:
    """One acquisition of imagery, read as physical values with fill, cloud and shadow masked.

    `landgauge.open_scene` makes one. It keeps no pixels, can be pickled and shared by threads, and goes wherever a
    scene's path does, such as into `landgauge.map`. Use it in a `with` block, or call `close`, to release its files.

    Attributes
    ----------
    path : pathlib.Path
        The file, folder or archive that was named.
    sensor : str
        The product, such as `"Sentinel-2 L2A"`, or `"raster"` for a file from no known vendor.
    grid : Grid
        Where the pixels lie: its `crs`, `transform`, `shape` and `bounds`.
    bands : tuple of Band
        Each band's `name`, `wavelength_nm`, `scale` and `offset`.
    unit : Unit
        What `read` gives: a kind of reflectance, radiance, or uncalibrated numbers.
    acquired : datetime.date, datetime.datetime or None
        When the scene was taken, in UTC. `date` is its day.
    notes : tuple of str
        What was guessed about the files, and what is not masked.
    quality : tuple
        The layers that mask missing pixels, cloud and shadow.
    missing_files : tuple of (str, str)
        Band names, each with a file that the product should hold for it and does not.
    detectors : tuple of tuple of str
        Where only some bands are worth archiving, their names by detector. Each is a file of its own on `grid`.
    named_day : datetime.date or None
        The day in the product's name, where archives are known by it.
    vendor_calibrated : bool
        Whether the scales come from a vendor's product. Others are checked against the pixels.
    scaling_question : str
        Why the values cannot be used until a scale or an offset is stated, if they cannot.
    needs_offset : bool
        Whether the pixels show an offset, so that a stated scale alone does not answer that question.
    naming_hint : str
        How to name the bands, where their labels leave a choice.

    Examples
    --------
    >>> with landgauge.open_scene("LC08_L2SP_008059_20191201_20200825_02_T1.tar") as scene:
    ...     red, nir = scene.read("red,nir")
    ...     landgauge.map(scene, "indices.tif")
    """

    path: Path
    sensor: str
    grid: Grid
    bands: tuple[Band, ...]
    unit: Unit
    acquired: dt.date | None = None
    quality: tuple[QualityLayer, ...] = ()
    notes: tuple[str, ...] = ()
    missing_files: tuple[tuple[str, str], ...] = ()
    detectors: tuple[tuple[str, ...], ...] = ()
    named_day: dt.date | None = None
    vendor_calibrated: bool = True
    scaling_question: str = ""
    needs_offset: bool = False
    naming_hint: str = ""

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        size = f"{self.grid.height} x {self.grid.width} pixels"
        count = "1 band" if len(self.bands) == 1 else f"{len(self.bands)} bands"
        name = self.path.name or self.path
        return f"<Scene {name}: {self.sensor}, {self.date or 'no date'}, {count} of {size}, {self.unit}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close every file that reading has opened. A later read opens what it needs again.

        Examples
        --------
        >>> scene = landgauge.open_scene("scene.tif")
        >>> red = scene.read("red")
        >>> scene.close()
        """
        for file in self.files:
            file.close()

    def read(
        self, bands: parsing.SomeWords | None = None, window: tuple[int, int, int, int] | windows.Window | None = None
    ) -> np.ndarray:
        """Read bands in the scene's unit, with NaN at fill, cloud and shadow.

        Parameters
        ----------
        bands : str or list of str, optional
            The bands' names, as in `"red,nir"` or `["red", "nir"]`. The default is blue, green, red and nir, in that
            order, where the scene has them all, and otherwise every band.
        window : tuple or rasterio.windows.Window, optional
            The pixels to read. A tuple is (row, column, height, width), which is not the order of rasterio's
            `Window.flatten()`: pass the `Window` itself. Pixels outside the scene are NaN. The default is all of it.

        Returns
        -------
        numpy.ndarray
            float32 values as (band, row, column), or as (row, column) if `bands` is a string that names one band.

        Examples
        --------
        >>> red, nir = scene.read("red,nir", window=rasterio.windows.Window(0, 0, 512, 256))
        >>> red.shape
        (256, 512)
        """
        if bands is None:
            bands = list(BROAD_BANDS_NM) if all(map(self.has, BROAD_BANDS_NM)) else [band.name for band in self.bands]
        names = self._require_named(bands)
        part = self.grid.window if window is None else pixel_window(window)
        values = read_padded(partial(self.read_window, names), len(names), self.grid, part)
        return values[0] if isinstance(bands, str) and len(names) == 1 else values

    def to_xarray(self, bands: parsing.SomeWords | None = None, *, chunks: Any = None) -> DataArray:
        """Return the scene as a lazy DataArray, of which only the bands and pixels that are used are ever read.

        Parameters
        ----------
        bands : str or list of str, optional
            The bands' names. The default is every band.
        chunks : int, dict or "auto", optional
            Chunk sizes, as `xarray.open_dataset` takes them, for an array that is backed by Dask. Without them the
            array is lazy until arithmetic or `load` needs its values, and Dask is not needed.

        Returns
        -------
        xarray.DataArray
            The values that `read` gives, with the dimensions (band, y, x). The coordinate `band` holds names, `x` and
            `y` the pixels' centres, and `spatial_ref` the CRS and transform, as rioxarray reads them. `time` and
            `wavelength_nm` are there if they are known, and the attribute `units` gives the unit.

        Examples
        --------
        >>> data = scene.to_xarray()
        >>> ndvi = landgauge.ndvi(red=data.sel(band="red"), nir=data.sel(band="nir"))
        >>> landgauge.map(data.isel(x=slice(512), y=slice(512)), "corner.tif")
        """
        from landgauge.raster.lazy_array import LazyRaster  # xarray brings pandas, which takes a second to import

        names = self._require_named([band.name for band in self.bands] if bands is None else bands)
        groups = [bands_for(name, self.bands) for name in names]
        wavelengths = [group[0].wavelength_nm if len(group) == 1 else None for group in groups]
        attributes = {"units": str(self.unit), "sensor": self.sensor}
        raster = LazyRaster(self.read_window, self.close, self.grid, names, wavelengths, self.acquired, attributes)
        return raster.to_xarray("auto" if chunks is True else chunks)

    @property
    def date(self) -> dt.date | None:
        """The day on which the scene was taken, in UTC, or None if that is unknown."""
        return self.acquired.date() if isinstance(self.acquired, dt.datetime) else self.acquired

    @property
    def files(self) -> set[RasterFile]:
        """The rasters that hold the bands and the masks."""
        return {band.file for band in self.bands} | {file for layer in self.quality for file in layer.files}

    @property
    def paths(self) -> list[Path]:
        """The files that an output must not replace. No band's file is opened for this unless it is a VRT."""
        files = self.files
        sources = [path for file in files if file.uri.lower().endswith(".vrt") for path in file.paths]
        return [self.path, *(Path(file.uri) for file in files), *sources]

    @property
    def is_product(self) -> bool:
        """Whether the scene is a vendor's or a catalogue's product, whose names are unique, and not a plain raster."""
        return self.sensor not in (PLAIN, ENVI)

    @property
    def masks_clouds(self) -> bool:
        """Whether the scene has a mask of clouds, and not only one of missing pixels."""
        return any(not isinstance(layer, QualityBand) or layer.cloud != Flagged() for layer in self.quality)

    @property
    def naming_advice(self) -> str:
        """A sentence on how to name the bands, which fits this scene's."""
        if self.naming_hint:
            return f"Their names do not show the sensor: {self.naming_hint}."
        count = len(self.bands)
        if all(band.name in BROAD_BANDS_NM or band.name.startswith(("rededge", "red_edge")) for band in self.bands):
            return "If they are named wrongly, correct them with --bands."
        examples = {3: "red,green,blue or nir,red,green", 4: "blue,green,red,nir or red,green,blue,nir"}
        example = f", such as {examples[count]}," if count in examples else " (- skips one),"
        noun = "name" if count == 1 else "names"
        return f"Pass --bands with {count} {noun} in file order{example} or --wavelengths."

    def has(self, name: str) -> bool:
        """Say whether a band can be read by this name.

        Parameters
        ----------
        name : str
            A band's name. Blue, green, red and nir are also found by wavelength.

        Returns
        -------
        bool
            Whether `read` takes the name.

        Examples
        --------
        >>> scene.has("swir16")
        True
        """
        return bool(bands_for(name, self.bands))

    def require(self, names: Sequence[str], purpose: str) -> None:
        """Raise a `LandgaugeError` with advice, unless the scene has all the named bands.

        Parameters
        ----------
        names : list of str
            The bands' names, in lower case.
        purpose : str
            What needs the bands, as the message should call it.
        """
        for name, file in self.missing_files:
            if name in names:
                raise LandgaugeError(
                    f"{self} lacks the file {file}, and {purpose} needs its band, {name}. "
                    "Download that file, or ask only for what the other bands give."
                )
        missing = [name for name in names if not self.has(name)]
        if missing:
            found = [band.name for band in self.bands]
            listed = ", ".join(found) if len(found) <= _MAX_LISTED_BANDS else f"{found[0]} to {found[-1]}"
            raise LandgaugeError(
                f"{self} has no band known as {' or '.join(missing)}, which {purpose} needs; its bands are {listed}. "
                f"{self.naming_advice}"
            )

    def calibration(self, name: str) -> list[tuple[float, float]]:
        """Return how the stored numbers of a band become physical values.

        Parameters
        ----------
        name : str
            The band's name.

        Returns
        -------
        list of (float, float)
            The scale and offset of each stored band behind the name, which for a broad band may be several.
        """
        return [(band.scale, band.offset) for band in bands_for(name, self.bands)]

    def files_for(self, names: Sequence[str]) -> list[RasterFile]:
        """Return the rasters that reading some bands opens.

        Parameters
        ----------
        names : list of str
            The bands' names, in lower case.

        Returns
        -------
        list of RasterFile
            The files of those bands and of the masks, once each.
        """
        files = [band.file for name in names for band in bands_for(name, self.bands)]
        return list(dict.fromkeys([*files, *(file for layer in self.quality for file in layer.files)]))

    def read_onto(self, names: Sequence[str], grid: Grid, *, cloud_buffer: int = 0) -> np.ndarray:
        """Read bands resampled to any grid.

        Parameters
        ----------
        names : list of str
            The bands' names, in lower case.
        grid : Grid
            The grid to resample to, such as another scene's.
        cloud_buffer : int, optional
            How many of the scene's pixels around each cloud are masked too.

        Returns
        -------
        numpy.ndarray
            float32 values as (band, row, column), with NaN outside the scene and where it is masked.
        """
        return resample(partial(self.read_window, names, cloud_buffer=cloud_buffer), len(names), self.grid, grid)

    def read_window(self, names: Sequence[str], window: PixelWindow, *, cloud_buffer: int = 0) -> np.ndarray:
        """Read bands as `read` does, for a block loop that has already checked its arguments.

        Parameters
        ----------
        names : list of str
            The bands' names, in lower case.
        window : PixelWindow
            The pixels to read, which must lie inside the scene.
        cloud_buffer : int, optional
            How many of the scene's pixels around each cloud are masked too.

        Returns
        -------
        numpy.ndarray
            float32 values as (band, row, column).
        """
        groups = [bands_for(name, self.bands) for name in names]
        bands = [band for group in groups for band in group]
        values = self.read_numbers(bands, window, cloud_buffer)
        for band, layer in zip(bands, values, strict=True):
            band.calibrate(layer)
        if len(bands) > len(groups):
            ends = np.cumsum([len(group) for group in groups])
            values = np.stack([_mean_of_valid(part) for part in np.split(values, ends[:-1])])
        return values

    def read_numbers(self, bands: Sequence[Band], window: PixelWindow, cloud_buffer: int = 0) -> np.ndarray:
        """Read the sensor's own numbers, before their scale and offset.

        Parameters
        ----------
        bands : list of Band
            Some of the scene's `bands`.
        window : PixelWindow
            The pixels to read, which must lie inside the scene.
        cloud_buffer : int, optional
            How many of the scene's pixels around each cloud are masked too.

        Returns
        -------
        numpy.ndarray
            float32 numbers as (band, row, column), with NaN at fill, cloud and shadow.
        """
        unusable = self._unusable(window, cloud_buffer)
        if unusable is not None and unusable.all():
            return np.full((len(bands), *window.shape), np.nan, np.float32)
        values = self._stored(bands, self.grid[window])
        self._blank_fill(bands, window, values)
        if unusable is not None:
            np.copyto(values, np.nan, where=unusable)
        return values

    def _require_named(self, bands: parsing.SomeWords) -> list[str]:
        names = [name.lower() for name in parsing.words(bands)]
        self.require(names, "this read")
        return names

    def _blank_fill(self, bands: Sequence[Band], window: PixelWindow, values: np.ndarray) -> None:
        """Set to NaN the pixels that are 0 or saturated in every band, which is how fill goes undeclared."""
        if len(self.bands) == 1:
            return
        zero = values == 0
        if zero.any():
            self._blank_code(0, zero.any(axis=0) & (zero | np.isnan(values)).all(axis=0), bands, window, values)
        if self.is_product and self.vendor_calibrated:
            return  # its reader knows its fill
        first = values[0]
        lowest = np.fmin.reduce(first, axis=None)
        highest = np.fmax.reduce(first, axis=None)
        for code in FILL_CODES + COLLAR_CODES:
            if not lowest - _FILL_TOLERANCE <= code <= highest + _FILL_TOLERANCE:
                continue
            fill = _equals(first, code)
            if fill.any():
                candidates = values[:, fill]
                fill[fill] = (_equals(candidates, code) | np.isnan(candidates)).all(axis=0)
                if fill.any() and (code in FILL_CODES or code in self._corner_codes):
                    self._blank_code(code, fill, bands, window, values)

    def _blank_code(
        self, code: float, fill: np.ndarray, bands: Sequence[Band], window: PixelWindow, values: np.ndarray
    ) -> None:
        """Set to NaN those pixels of `fill` that have the code in the scene's other bands too."""
        if not fill.any():
            return
        read = {(band.file, band.index) for band in bands}
        unread = [band for band in self.bands if (band.file, band.index) not in read]
        others = evenly_spaced(unread, _MAX_FILL_BANDS - len(read))
        # A band that is a zipped file of its own is too slow to open for this.
        if others and not self.detectors:
            rows = np.flatnonzero(fill.any(axis=1)).tolist()
            cols = np.flatnonzero(fill.any(axis=0)).tolist()
            part = PixelWindow(
                window.row + rows[0], window.col + cols[0], rows[-1] - rows[0] + 1, cols[-1] - cols[0] + 1
            )
            numbers = self._stored(others, self.grid[part])
            has_data = ~(_equals(numbers, code) | np.isnan(numbers)).all(axis=0)
            part.view(fill, window)[has_data] = False
        np.copyto(values, np.nan, where=fill)

    @cached_property
    def _corner_codes(self) -> set[float]:
        """The numbers that cover an unmasked corner of the scene in every band, as an undeclared collar does."""
        height = min(_CORNER_SIDE, self.grid.height)
        width = min(_CORNER_SIDE, self.grid.width)
        bands = evenly_spaced(self.bands, _MAX_FILL_BANDS)
        codes = set()
        for row in (0, self.grid.height - height):
            for col in (0, self.grid.width - width):
                corner = PixelWindow(row, col, height, width)
                numbers = self._stored(bands, self.grid[corner])
                masked = self._unusable(corner, 0)
                if numbers.min() == numbers.max() and (masked is None or not masked.any()):
                    codes.add(float(numbers.min()))
        return codes

    def _stored(self, bands: Sequence[Band], grid: Grid) -> np.ndarray:
        """Read stored numbers, with one read for each file. A coarser band repeats its pixels."""
        by_file: dict[tuple[RasterFile, tuple[float, ...]], list[int]] = defaultdict(list)
        for position, band in enumerate(bands):
            by_file[band.file, band.fill].append(position)
        values = np.empty((len(bands), *grid.shape), np.float32)
        for (file, fill), positions in by_file.items():
            read = partial(file.read_values, [bands[position].index for position in positions], fill=fill)
            layers = resample(read, len(positions), file.grid, grid, "nearest")
            if len(by_file) == 1:
                return layers
            values[positions] = layers
        return values

    def _unusable(self, window: PixelWindow, cloud_buffer: int) -> np.ndarray | None:
        """Return where the quality layers mask the window, or None if there are none."""
        if not self.quality:
            return None
        padded = window.padded(cloud_buffer)
        unusable = np.zeros(window.shape, bool)
        for layer in self.quality:
            states = layer.states(self.grid[padded])
            unusable |= window.view(states, padded) != CLEAR
            if cloud_buffer:
                unusable |= dilate(states == CLOUD, cloud_buffer)
        return unusable


def _mean_of_valid(layers: np.ndarray) -> np.ndarray:
    """Return the mean over the first axis, as `np.nanmean` does but with no warning where all are NaN."""
    counts = (~np.isnan(layers)).sum(axis=0, dtype=np.float32)
    with np.errstate(invalid="ignore"):
        return np.nansum(layers, axis=0) / counts


def _equals(numbers: np.ndarray, code: float) -> np.ndarray:
    """Compare with a fill code. One that was scaled in float32 may be off in its last digit."""
    if code == round(code):
        return np.equal(numbers, code)
    return np.abs(numbers - code) < _FILL_TOLERANCE
