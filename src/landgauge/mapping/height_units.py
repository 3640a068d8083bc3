"""The unit of a raster of heights."""

from dataclasses import dataclass

from landgauge.errors import LandgaugeError
from landgauge.physics.heights import metres_in, require_length, same_length
from landgauge.raster.band_units import band_unit, vertical_unit, vrt_rescales, vrt_sources
from landgauge.raster.file import RasterFile
from landgauge.raster.header import BandHeader


@dataclass(frozen=True)
class HeightUnit:
    name: str
    is_declared: bool
    """Whether the file gives it."""
    is_stated: bool
    """Whether the user gives it, or confirms the file's."""
    note: str | None = None

    @property
    def metres(self) -> float:
        return metres_in(self.name) or 1.0


def height_unit(file: RasterFile, band: BandHeader, stated: str | None) -> HeightUnit:
    """Return the unit that the file declares, or else the one that the user states, or else metres.

    The file comes first so that one `--height-unit` serves a folder in which only some tiles declare theirs.
    """
    require_length(stated)
    if declared := _declared_unit(file, band, stated):
        if stated is None or same_length(declared, stated):
            return HeightUnit(declared, is_declared=True, is_stated=stated is not None)
        note = f"{file} states its own unit, {declared}, so --height-unit {stated} was not applied to it."
        return HeightUnit(declared, is_declared=True, is_stated=False, note=note)
    if stated:
        return HeightUnit(stated, is_declared=False, is_stated=True)
    crs = file.grid.crs
    if crs and crs.is_projected and same_length(crs.linear_units, "ft"):
        raise LandgaugeError(
            f"{file} states no unit for its heights, and its map coordinates are in feet, so they may be too. "
            "Pass --height-unit ft, us-ft or m."
        )
    note = f"{file} states no unit, so metres were assumed. If it is in feet, pass --height-unit."
    return HeightUnit("m", is_declared=False, is_stated=False, note=note)


def _declared_unit(file: RasterFile, band: BandHeader, stated: str | None) -> str:
    """Return the band's own unit, or else that of a VRT's sources, or else that of the vertical CRS, if any."""
    own = band_unit(file, band)
    if metres_in(own) is None:
        if own and own == band.unit and stated is None:
            raise LandgaugeError(f"{file} gives its unit as {own!r}, which is no known length. Pass --height-unit.")
        own = ""
    vertical = vertical_unit(file)
    if metres_in(vertical) is None:
        vertical = ""
    sources = vrt_sources(file)
    if not sources:
        return own or vertical

    units = {source: _declared_unit(source, _band_in(source), stated) for source in sources}
    if vrt_rescales(file, band):
        if not (own or stated) and (vertical or any(units.values())):
            raise LandgaugeError(f"{file} rescales its sources, so their unit no longer holds. Pass --height-unit.")
        return own
    _require_one_scale(file, band, sources)
    declaring = next((source for source in sources if units[source]), None)
    if declaring is None:
        return own or vertical
    fallback = own or vertical or stated or "m"
    for source, unit in units.items():
        if same_length(unit or fallback, units[declaring]):
            continue
        if unit:
            raise LandgaugeError(
                f"{file} mixes units: {declaring} is in {units[declaring]}, and {source} in {unit}. "
                "Convert the tiles to one unit (gdal_calc), and build the VRT again."
            )
        raise LandgaugeError(
            f"{file} may mix units: {declaring} is in {units[declaring]}, and {source} states none. If they are "
            "the same, pass that unit as --height-unit; otherwise convert the tiles to one unit (gdal_calc)."
        )
    return own or units[declaring]


def _require_one_scale(file: RasterFile, band: BandHeader, sources: list[RasterFile]) -> None:
    """A VRT passes on stored numbers, so a source's scale is lost unless the VRT repeats it."""
    for source in sources:
        scale = _band_in(source).scale
        if scale != 1 and abs(scale - band.scale) > 1e-6 * abs(scale):
            raise LandgaugeError(
                f"{source} stores heights with a scale of {scale:g}, and {file} gives them {band.scale:g}. "
                "Apply each tile's scale (gdal_translate -unscale -ot Float32), and build the VRT again."
            )


def _band_in(source: RasterFile) -> BandHeader:
    bands = source.header.bands
    return next((band for band in bands if band.description.lower() == "height"), bands[0])
