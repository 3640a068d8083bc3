"""Rasters from no known vendor: a GeoTIFF or VRT, a NetCDF file or Zarr store, or one file for each band.

Their bands, scale and date come from their tags and names. Files are the bands of one scene, as drone software and
Earth Engine write them, when they lie in one folder, differ in name only by a band's label, hold one band each and
cover the same area.
"""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from landgauge import host
from landgauge.errors import LandgaugeError
from landgauge.inputs import NETCDF_SUFFIXES
from landgauge.physics.variables import Unit
from landgauge.raster.arrays import ArrayFile
from landgauge.raster.file import BandHeader, Header, RasterFile
from landgauge.raster.grid import Grid
from landgauge.raster.single_band import UNDECLARED_FILL
from landgauge.sensors.checks import alpha_mask, key_bands, sample_values
from landgauge.sensors.conventions import GUESSED_BANDS, GUESSED_SCALING, interpret
from landgauge.sensors.dates import date_in_text, find_date
from landgauge.sensors.filesystem import File, file_name
from landgauge.sensors.scene import PLAIN, Band, Scene, common_name, finest_grid

if TYPE_CHECKING:
    import xarray

_MAX_NAMED_BANDS = 40
_MAX_NAME_LENGTH = 32
_NEGATIVE_FILL = tuple(code for code in UNDECLARED_FILL if code < 0)  # no sensor measures these
_PREFIXED = re.compile(r"(\w*?\d\w*?_)((sr_)?b\d\d?|b8a|blue|green|red|nir)", re.IGNORECASE)
_RGB = {"red", "green", "blue"}
_MIN_RADIANCE = 12  # above snow's reflectance with a scale ten times too large, which is refused instead
_MAX_COUNT = 65535
_ZARR_FILES = ("zarr.json", ".zgroup")
_OPENING_CUBE = threading.Lock()

_COLOURS = {
    "coastal": r"coastal([ _-]?blue)?",
    "blue": r"blue?|b",
    "green": r"green|gre|g",
    "yellow": r"yellow",
    "red": r"red|r",
    "rededge": r"red[ _-]?edge|reg?",
    "nir": r"nir|near[ _-]?(ir|infra[ _-]?red)|n",
}
"""How programs spell each colour, in order of wavelength."""
_NUMBERED = r"(s[rt]_)?b(and)?\d\d?|b8a|rededge[123]|swir(1|2|16|22)"
_MASKS = r"scl|qa60|qa_pixel|pixel_qa|fmask|datamask"
# Red edge is tried before red, and each label must be a whole word. JPEG 2000 files are left to their product.
_LABEL = re.compile(
    rf"(?<![a-z\d])({_NUMBERED}|{_MASKS}|{'|'.join(reversed(_COLOURS.values()))})(?![a-z\d])", re.IGNORECASE
)
_SUFFIXES = (".tif", ".tiff", ".img")
_MIN_OVERLAP = 0.8  # bands that were processed one by one end a little apart


def open_plain(file: RasterFile, path: Path) -> Scene:
    """Open one raster as a scene, with all that its tags and the names of its bands imply."""
    scene = interpret(open_layers(file, path), f"{file_name(file)} {_image_id(file.header.bands)}")
    if _is_scaled_to_another_unit(scene):
        note = "The file's scale gives values far outside 0 to 1, so they are not taken as reflectance."
        return replace(scene, unit=Unit.UNCALIBRATED, notes=(*scene.notes, note))
    return scene


def open_layers(file: RasterFile, path: Path) -> Scene:
    """Open one raster with its bands under the file's own names, and its alpha band as a mask."""
    header = file.header
    alpha = alpha_mask(file)
    layers = header.bands[:-1] if alpha else header.bands
    notes = []
    if alpha:
        notes.append(f"Band {alpha.index} is transparency (alpha), so it is used as a mask.")
    elif len(layers) > 1 and layers[0].nodata is None and not header.has_mask_band:
        notes.append(
            "No nodata value is declared. Pixels that are 0 in every band, or saturated in all, are taken as fill."
        )
    image_id = _image_id(layers)
    names = band_names([layer.description.removeprefix(image_id) for layer in layers])
    if layers[0].unit in list(Unit) and all(re.fullmatch(r"band\d+", layer.description) for layer in layers):
        names = [layer.description for layer in layers]  # those of `Scene.to_xarray`, which may skip numbers
    colours = [layer.colour for layer in layers]
    # GDAL tags any four 8-bit bands as red, green, blue and alpha, so those tags count only with a true alpha.
    is_tagged = (len(colours) == 3 and set(colours) == _RGB) or {"red", "nir"} <= set(colours)
    if is_tagged and all(re.fullmatch(r"band_?\d+", name) for name in names) and not _wavelength_nm(layers[0]):
        names = band_names(["" if colour in ("undefined", "gray") else colour for colour in colours])
        notes.append(f"{GUESSED_BANDS} {', '.join(names)} from the file's colour tags. --bands changes that.")
    bands = tuple(
        Band(
            name,
            file,
            layer.index,
            _wavelength_nm(layer),
            _width_nm(layer),
            layer.scale or 1.0,
            layer.offset,
            fill=() if layer.dtype.startswith("uint") else _NEGATIVE_FILL,
            label=f"band{layer.index}",
        )
        for name, layer in zip(names, layers, strict=True)
    )
    return Scene(
        path,
        PLAIN,
        header.grid.north_up(),
        bands,
        declared_unit(layers),
        find_date(file_name(file), header.tags) or date_in_text(image_id),
        quality=(alpha,) if alpha else (),
        notes=tuple(notes),
        vendor_calibrated=False,
    )


def _image_id(layers: Sequence[BandHeader]) -> str:
    """Return the prefix that Earth Engine's `toBands()` puts before every band's name, or nothing."""
    labels = [layer.description for layer in layers]
    match = next(filter(None, map(_PREFIXED.fullmatch, labels)), None)
    if match and all(label.startswith(match[1]) for label in labels):
        return match[1]
    return ""


def _is_scaled_to_another_unit(scene: Scene) -> bool:
    """Return whether a scale tag with no unit gives radiance or decibels, and not the reflectance that most give."""
    bands = list(key_bands(scene).values())
    layer = bands[0].file.header.bands[bands[0].index - 1]
    if scene.unit is not Unit.REFLECTANCE or layer.scale == 1 or "reflectance" in layer.unit.lower():
        return False
    if np.dtype(layer.dtype).itemsize <= 2 and layer.scale * _MAX_COUNT + abs(layer.offset) < _MIN_RADIANCE:
        return False  # which spares reading the usual files
    values = sample_values(scene, bands)
    if values is None:
        return False
    brightest = np.fmax.reduce(np.abs(values))
    return bool(np.median(brightest) > _MIN_RADIANCE)


def nanometres(wavelength: float) -> float:
    """Convert a wavelength by its size, since no optical band lies below 100 nm or above 100 micrometres."""
    return wavelength * 1000 if wavelength < 100 else wavelength


def band_names(labels: Sequence[str]) -> list[str]:
    """Return names for a file's labels: `band<N>` where a label is unusable or the file is hyperspectral."""
    names = [common_name(label) for label in labels]
    uses = Counter(names)

    def is_usable(name: str) -> bool:
        is_word = name.isidentifier() and len(name) <= _MAX_NAME_LENGTH
        return is_word and uses[name] == 1 and len(names) <= _MAX_NAMED_BANDS

    return [name if is_usable(name) else f"band{index}" for index, name in enumerate(names, 1)]


def _wavelength_nm(layer: BandHeader) -> float | None:
    wavelength = _tagged(layer, "wavelength") or _tagged(layer, "central_wavelength_um")
    return wavelength and nanometres(wavelength)


def _width_nm(layer: BandHeader) -> float | None:
    width_um = _tagged(layer, "fwhm_um")
    return width_um and width_um * 1000


def _tagged(layer: BandHeader, key: str) -> float | None:
    text = next((value for name, value in layer.tags.items() if name.lower() == key), "")
    found = re.match(r"\d*\.?\d+(e[-+]?\d+)?", text.strip(), re.I)
    return float(found[0]) if found else None


def declared_unit(layers: Sequence[BandHeader]) -> Unit:
    """Return the unit that these bands' unit and scale tags declare."""
    declared = " ".join(layer.unit.lower() for layer in layers)
    if layers[0].unit in (Unit.SURFACE, Unit.TOP_OF_ATMOSPHERE) and "float" in layers[0].dtype:
        return Unit(layers[0].unit)
    if re.search(r"radiance|\bm?w\b", declared):
        return Unit.RADIANCE
    if any(layer.scale != 1 for layer in layers) or ("reflectance" in declared and "float" in layers[0].dtype):
        return Unit.REFLECTANCE
    return Unit.UNCALIBRATED


def is_zarr(path: Path) -> bool:
    """Say whether a folder is a Zarr store, of version 2 or 3."""
    return any((path / name).is_file() for name in _ZARR_FILES)


def is_cube(path: Path) -> bool:
    """Say whether a path is a NetCDF file or a Zarr store."""
    return is_zarr(path) if path.is_dir() else path.suffix.lower() in NETCDF_SUFFIXES


class CubeFile(ArrayFile):
    """A NetCDF file or a Zarr store, read through xarray.

    GDAL's drivers lose text coordinates, a scalar time and, where x and y have no CF attributes, the grid.
    """

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "cube"}

    @cached_property
    def cube(self) -> xarray.Dataset:
        """The Dataset. Its numbers stay as stored, so that options and archives treat them as a GeoTIFF's."""
        import xarray  # it brings pandas, which takes a second to import

        path = Path(self.uri)
        if not path.exists():
            raise LandgaugeError(f"{self} does not exist. Check the path.")
        host.close_later(self)
        options: dict[str, Any] = {"mask_and_scale": False, "decode_timedelta": False, "cache": False, "chunks": None}
        with self.reporting_damage(), _OPENING_CUBE, host.ignoring_warnings():
            if path.is_dir():
                return xarray.open_dataset(path, engine="zarr", consolidated=False, **options)
            with path.open("rb") as file:
                is_classic = file.read(3) == b"CDF"
            return xarray.open_dataset(path, engine="scipy" if is_classic else "h5netcdf", **options)

    def close(self) -> None:
        """Close the file. A later read opens it again."""
        cube = vars(self).pop("cube", None)
        if cube is not None:
            cube.close()


@dataclass(frozen=True, eq=False)
class BandFiles:
    """The files of one scene, by their bands' labels."""

    files: dict[str, File]

    @property
    def first(self) -> File:
        """The first band's file, which stands for the scene in messages."""
        return next(iter(self.files.values()))

    def open(self) -> Scene:
        """Open the files as one scene, on the finest of their grids."""
        parts = [open_layers(file.raster, file.origin) for file in self.files.values()]
        names = band_names(list(self.files))
        bands = tuple(replace(part.bands[0], name=name, label="") for part, name in zip(parts, names, strict=True))
        layers = [band.file.header.bands[0] for band in bands]
        unit = declared_unit(layers)
        listed = ", ".join(self.files)
        notes = [f"{GUESSED_BANDS} {listed} from the names of {len(bands)} files, such as {self.first.name}."]
        is_float = all("float" in layer.dtype for layer in layers)
        if unit is Unit.UNCALIBRATED and is_float and "transparent_reflectance" in self.first.name.lower():
            unit = Unit.REFLECTANCE
            notes.append(f"{GUESSED_SCALING} stored, since the files are named as Pix4D's reflectance maps.")
        folder = self.first.folder
        scene = replace(
            parts[0],
            path=folder.archive or folder.path,
            grid=finest_grid(part.grid for part in parts),
            bands=bands,
            unit=unit,
            acquired=parts[0].acquired or find_date(folder.path.absolute().name, {}),
            quality=tuple(layer for part in parts for layer in part.quality),
            notes=tuple(notes),
        )
        return interpret(scene, self.first.name)


def group_band_files(files: Sequence[File], *, keep_order: bool = False) -> dict[File, BandFiles]:
    """Return the scene of each file that is one band among several.

    Bands go in order of wavelength or number, unless `keep_order` leaves them as the user listed them.
    """
    candidates: dict[tuple[object, str, str], dict[str, File]] = defaultdict(dict)
    for file in files:
        # A name may hold several such words, as in `red_farm_nir.tif`. The band is the one that varies.
        for match in _LABEL.finditer(file.name) if file.suffix in _SUFFIXES else ():
            before = file.name[: match.start()].lower()
            after = file.name[match.end() :].lower()
            candidates[file.folder, before, after][_label(match[0])] = file
    groups: dict[File, BandFiles] = {}
    for labelled in sorted(candidates.values(), key=len, reverse=True):
        if len(labelled) > 1 and not groups.keys() & labelled.values() and _are_one_scene(list(labelled.values())):
            labels = list(labelled) if keep_order else sorted(labelled, key=_spectral_order)
            group = BandFiles({label: labelled[label] for label in labels})
            groups |= dict.fromkeys(labelled.values(), group)
    return groups


def without_pictures(scenes: list[Scene]) -> list[Scene]:
    """Leave out the mosaics that drone software writes for display, where it has also written the bands."""
    flights = [scene for scene in scenes if scene.has("nir") and _is_drone_output(scene)]
    reflectance = [scene for scene in flights if "_transparent_reflectance" in _name(scene)]
    projects = {_name(scene).partition("_transparent_")[0] for scene in reflectance}
    folders = {scene.path for scene in flights}

    def is_picture(scene: Scene) -> bool:
        project, is_mosaic, _ = _name(scene).partition("_transparent_mosaic")
        if is_mosaic and project in projects:
            return True
        is_colour = re.fullmatch(r"(result|.*_transparent_mosaic_group\d)\.tiff?", _name(scene))
        return bool(is_colour) and bool({scene.path, scene.path.parent} & folders)

    return [scene for scene in scenes if not is_picture(scene)]


def _is_drone_output(scene: Scene) -> bool:
    return not scene.vendor_calibrated and len({band.file for band in scene.bands}) > 1


def _name(scene: Scene) -> str:
    return file_name(scene.bands[0].file).lower()


def _label(word: str) -> str:
    colours = (name for name, spelling in _COLOURS.items() if re.fullmatch(spelling, word, re.IGNORECASE))
    return next(colours, word.lower())


def _spectral_order(label: str) -> tuple[bool, int, int, str]:
    is_mask = bool(re.fullmatch(_MASKS, label))
    colour = list(_COLOURS).index(label) if label in _COLOURS else len(_COLOURS)
    number = re.search(r"\d+", label)
    return is_mask, colour, int(number[0]) if number else 0, label


def _are_one_scene(files: list[File]) -> bool:
    try:
        headers = [file.raster.header for file in files]
    except LandgaugeError:
        return False  # the damaged file is reported when it is opened as a scene
    is_single = all(len(header.bands) == 1 or _has_one_band_and_alpha(header) for header in headers)
    return is_single and all(_cover_same_area(headers[0].grid, header.grid) for header in headers[1:])


def _has_one_band_and_alpha(header: Header) -> bool:
    return len(header.bands) == 2 and header.bands[1].is_alpha


def _cover_same_area(first: Grid, second: Grid) -> bool:
    if first == second:
        return True
    if first.crs is None or first.crs != second.crs:
        return False
    for grid, other in ((first, second), (second, first)):
        shared = grid.overlap(other)
        if shared is None or shared.area < _MIN_OVERLAP * grid.window.area:
            return False
    return True
