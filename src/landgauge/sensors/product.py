"""What a vendor's module is given, and the steps that vendors share in turning it into a scene."""

import datetime as dt
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from landgauge.errors import LandgaugeError
from landgauge.physics.units import Unit
from landgauge.raster.file import RasterFile
from landgauge.sensors.bands import BROAD_BANDS_NM, Band, bands_for
from landgauge.sensors.folders import File, Folder
from landgauge.sensors.metadata import Metadata
from landgauge.sensors.quality import QualityLayer
from landgauge.sensors.scene import Scene


@dataclass(frozen=True)
class Reader:
    pattern: str
    """Matches the whole name, in any case, of each file of a product. Its group `id` tells products apart."""
    open: Callable[[Product], Scene]
    owns_subfolders: bool = False
    claims: Callable[[Product], bool] | None = None
    """Says whether files with such names are really this vendor's. If not, they are plain rasters."""


class NoImageError(LandgaugeError):
    """A product holds only pictures or metadata. Among other scenes it is left out, with a note."""


@dataclass(eq=False)
class Product:
    """The files in one folder that a reader's pattern gives the same id."""

    reader: Reader
    folder: Folder
    id: str
    files: list[File] = field(default_factory=list)
    named: list[File] = field(default_factory=list)
    """Those that the user named one by one."""
    acquired: dt.datetime | None = None
    """From a STAC item that lists the files."""

    def find(self, ending: str) -> File | None:
        """A file whose name ends with this pattern; one that the user named comes first."""
        return next((file for file in self.named + self.files if re.search(f"(?:{ending})$", file.name, re.I)), None)

    def need(self, ending: str, expected: str) -> File:
        if file := self.find(ending):
            return file
        raise lacking(self.folder, expected)

    def open(self) -> Scene:
        scene = self.reader.open(self)
        knows_time = isinstance(scene.acquired, dt.datetime)
        return replace(scene, acquired=self.acquired) if self.acquired and not knows_time else scene


class Channel(NamedTuple):
    """A sensor's band, by its common name."""

    name: str
    wavelength_nm: float | None = None
    width_nm: float | None = None

    def band(
        self, file: File | str, index: int = 1, *, scale: float = 1, offset: float = 0, fill: tuple[float, ...] = ()
    ) -> Band:
        """This channel in `file`. A string is the name of a file that the product lacks."""
        raster = file.raster if isinstance(file, File) else AbsentFile(file)
        return Band(self.name, raster, index, self.wavelength_nm, self.width_nm, scale, offset, fill)


class AbsentFile(RasterFile):
    """Stands for a band's file until `assemble` records it as missing."""


def assemble(
    source: File | Folder,
    sensor: str,
    unit: Unit,
    bands: Sequence[Band],
    acquired: dt.date | None,
    *,
    quality: Sequence[QualityLayer] = (),
    absent_mask: str | None = None,
    notes: Sequence[str] = (),
) -> Scene:
    """A scene of the bands that are present, on the finest grid of its blue, green, red and near-infrared.

    `absent_mask` names a cloud mask that the product always ships and that is not there.
    """
    present = [band for band in bands if not isinstance(band.file, AbsentFile)]
    if not present:
        raise lacking(source, str((bands_for("red", bands) or bands)[0].file), "and every other band")
    missing = {band.name: str(band.file) for band in bands if isinstance(band.file, AbsentFile)}
    notes = list(notes)
    for name in BROAD_BANDS_NM:
        if name in missing and (others := bands_for(name, present)):
            notes.append(f"{name} is read from {others[0].name}, because {missing.pop(name)} is not here.")
        elif gaps := [band for band in bands_for(name, bands) if band.name in missing]:
            missing[name] = str(gaps[0].file)
    broad = [group[0] for name in BROAD_BANDS_NM if (group := bands_for(name, present))]
    if absent_mask and len(broad) == len(BROAD_BANDS_NM):
        raise lacking(source, absent_mask, "without which clouds would be mapped as ground")
    if absent_mask:  # so few bands were picked on purpose
        notes.append(f"Clouds are not masked, because {absent_mask} is not here.")
    grids = [band.file.grid for band in broad or present[:1]]
    return Scene(
        source.origin if isinstance(source, File) else source.archive or source.path,
        sensor,
        min(grids, key=lambda grid: abs(grid.transform.determinant)).north_up(),
        tuple(present),
        unit,
        acquired,
        tuple(quality),
        notes=tuple(notes),
        missing_files=tuple(missing.items()),
    )


def lacking(source: object, name: str, consequence: str = "") -> LandgaugeError:
    cause = ", ".join(filter(None, (f"{source} lacks the file {name}", consequence)))
    return LandgaugeError(f"{cause}. Download what is missing into the product's folder.")


def require_band_count(file: File, *counts: int) -> int:
    count = len(file.raster.header.bands)
    if count not in counts:
        raise LandgaugeError(
            f"{file} has {count} bands, where this product has {' or '.join(map(str, counts))}, so their order is "
            "unknown. Use the vendor's file, or rename this one and give --bands and --scale."
        )
    return count


def sun_height(metadata: Metadata) -> float:
    """The sine of `SUN_ELEVATION`, by which reflectance at the top of the atmosphere is divided."""
    elevation = metadata.number("SUN_ELEVATION")
    if not 0 < elevation <= 90:
        raise LandgaugeError(
            f"{metadata.file} gives a sun elevation of {elevation:g} degrees, so the scene has no reflectance. "
            "Use one taken in daylight."
        )
    return math.sin(math.radians(elevation))


def reflectance_per_radiance(irradiance: float, sun_height: float, day: dt.date) -> float:
    """pi d^2 / (E sin e), with the band's solar irradiance E at 1 AU and the Earth-Sun distance d on that day."""
    distance_au = 1 - 0.01672 * math.cos(0.017202 * (day.timetuple().tm_yday - 4))
    return math.pi * distance_au**2 / (irradiance * sun_height)
