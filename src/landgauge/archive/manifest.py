"""The manifest `archive.json`: the sensor, unit, bands and cells that all patches of an archive share."""

import zlib
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from landgauge.archive.cells import CellGrid
from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit

FORMAT_VERSION = 2
"""Format 2 added checksums, the parts of shared cells, and removals in the journal."""
FILE_NAME = "archive.json"
DEFAULT_MAX_NODATA = 0.1
_SAME_BAND = 0.025  # of its wavelength; Sentinel-2's satellites differ by 1%, and Landsat 7 and 8 by more


class ArchiveBand(BaseModel):
    """The name of one of an archive's bands, with its centre and width where they are known."""

    model_config = ConfigDict(frozen=True)

    name: str
    wavelength_nm: float | None = None
    width_nm: float | None = None

    def matches(self, other: ArchiveBand) -> bool:
        """Tell whether another band has the same name and, where both have one, nearly the same wavelength."""
        if not (self.wavelength_nm and other.wavelength_nm):
            return self.name == other.name
        allowed = min(_SAME_BAND * self.wavelength_nm, self.width_nm or self.wavelength_nm)
        return self.name == other.name and abs(self.wavelength_nm - other.wavelength_nm) <= allowed

    def __str__(self) -> str:
        return f"{self.name} ({self.wavelength_nm:.0f} nm)" if self.wavelength_nm else self.name


class _ManifestVersion(BaseModel):
    """The one key that is read first, since a newer format may change all the others."""

    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION


class ArchiveManifest(_ManifestVersion):
    """What all patches of an archive share. `size` is in pixels, and `resolution` in metres."""

    sensor: str
    unit: Unit
    bands: tuple[ArchiveBand, ...]
    size: PositiveInt
    resolution: PositiveFloat
    max_nodata: float = DEFAULT_MAX_NODATA

    @property
    def cells(self) -> CellGrid:
        """The grid of cells that the patches lie on."""
        return CellGrid(self.size, self.resolution)

    @property
    def layout(self) -> str:
        """A code for what two patches must have in common to be merged."""
        bands = zlib.crc32(",".join(band.name for band in self.bands).encode())
        return f"{self.size} {self.resolution} {self.max_nodata} {self.unit.value} {bands:08x}"

    def positions_in(self, bands: Sequence[ArchiveBand], unit: Unit, source: object, holder: object) -> list[int]:
        """Return where each of the archive's bands is among a scene's, whose unit must be the same."""
        remedy = "Use scenes of one sensor and processing level, with the same --bands and --scale."
        if not unit.matches(self.unit):
            raise LandgaugeError(f"{source} is {unit}, but {holder} holds {self.unit} values. {remedy}")
        positions = {band.name: position for position, band in enumerate(bands)}
        for band in self.bands:
            if band.name not in positions or not band.matches(bands[positions[band.name]]):
                has = f"has {bands[positions[band.name]]}" if band.name in positions else "has no such band"
                raise LandgaugeError(f"{holder} holds the band {band}, and {source} {has}. {remedy}")
        return [positions[band.name] for band in self.bands]


def read_manifest(root: Path) -> ArchiveManifest | None:
    """Read the manifest of the archive in a folder, or return None if it has none."""
    path = root / FILE_NAME
    if not path.exists():
        return None
    try:
        text = path.read_bytes()
        version = _ManifestVersion.model_validate_json(text).format_version
        if version > FORMAT_VERSION:
            raise LandgaugeError(
                f"{root} has archive format {version}, and this landgauge reads up to {FORMAT_VERSION}. "
                "Upgrade landgauge."
            )
        return ArchiveManifest.model_validate_json(text)
    except ValidationError as error:
        raise LandgaugeError(f"{path} is damaged, or is not landgauge's. Restore it from a copy.") from error
