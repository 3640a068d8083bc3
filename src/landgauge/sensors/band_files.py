"""A scene stored as one raster for each band, as drone software and Earth Engine write it.

Files are bands of one scene when they lie in one folder, differ in name only by a band's label, hold one band each
and cover the same ground. Anything else is a scene of its own.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from landgauge.raster.grid import Grid
from landgauge.raster.header import Header
from landgauge.sensors.conventions import GUESSED_BANDS, GUESSED_SCALING, interpret
from landgauge.sensors.dates import find_date
from landgauge.sensors.filesystem import File, file_name
from landgauge.sensors.plain import band_names, open_layers, stated_unit
from landgauge.sensors.scene import Scene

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


@dataclass(frozen=True, eq=False)
class BandFiles:
    """The files of one scene, by their bands' labels."""

    files: dict[str, File]

    @property
    def first(self) -> File:
        return next(iter(self.files.values()))

    def open(self) -> Scene:
        parts = [open_layers(file.raster, file.origin) for file in self.files.values()]
        names = band_names(list(self.files))
        bands = tuple(replace(part.bands[0], name=name, label="") for part, name in zip(parts, names, strict=True))
        layers = [band.file.header.bands[0] for band in bands]
        unit = stated_unit(layers)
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
            grid=min((part.grid for part in parts), key=lambda grid: abs(grid.transform.determinant)),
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
    return is_single and all(_cover_same_ground(headers[0].grid, header.grid) for header in headers[1:])


def _has_one_band_and_alpha(header: Header) -> bool:
    return len(header.bands) == 2 and header.bands[1].is_alpha


def _cover_same_ground(first: Grid, second: Grid) -> bool:
    if first == second:
        return True
    if first.crs is None or first.crs != second.crs:
        return False
    for grid, other in ((first, second), (second, first)):
        shared = grid.overlap(other)
        if shared is None or shared.area < _MIN_OVERLAP * grid.window.area:
            return False
    return True
