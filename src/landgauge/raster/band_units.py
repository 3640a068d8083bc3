"""The unit that a file declares for its values, which a VRT may leave to its CRS or to its sources."""

import math
import re
from pathlib import Path

from landgauge.raster.file import RasterFile
from landgauge.raster.header import BandHeader

_SIDECAR_SUFFIXES = (".xml", ".ovr", ".msk", ".aux", ".prj")
_SCALE_RATIO = re.compile(r"<ScaleRatio>([^<]+)")


def band_unit(file: RasterFile, band: BandHeader) -> str:
    """Return the unit in the band's own header or in a tag, or an empty string."""
    tags = {key.lower(): value for key, value in (file.header.tags | band.tags).items()}
    units = (band.unit, tags.get("units", ""), tags.get("unit", ""))
    return next((unit for unit in units if unit.lower() not in ("", "unknown", "none")), "")


def vertical_unit(file: RasterFile) -> str:
    """Return the unit of the vertical part of a compound CRS, or an empty string."""
    crs = file.grid.crs
    if crs is None or not crs.to_wkt().startswith(("COMPD_CS", "COMPOUNDCRS")):
        return ""
    for component in crs.to_dict(projjson=True)["components"]:
        vertical = component.get("source_crs", component)  # a geoid model wraps it in a bound CRS
        if vertical["type"] == "VerticalCRS":
            unit = vertical["coordinate_system"]["axis"][0]["unit"]
            return str(unit if isinstance(unit, str) else unit["name"])
    return ""


def vrt_sources(file: RasterFile) -> list[RasterFile]:
    """Return the local rasters that a VRT is made of, and nothing for any other format."""
    if file.header.driver != "VRT":
        return []
    names = [name for name in file.header.files[1:] if not name.lower().endswith(_SIDECAR_SUFFIXES)]
    return [RasterFile(name) for name in names if name.startswith(("/vsizip/", "/vsitar/")) or Path(name).is_file()]


def vrt_rescales(file: RasterFile, band: BandHeader) -> bool:
    """Return whether a VRT multiplies its sources' numbers, so that their unit is no longer its own."""
    if file.header.driver != "VRT":
        return False
    with file.dataset() as source:
        definitions = "".join(source.tags(band.index, ns="vrt_sources").values())
    if "<LUT>" in definitions or "<Exponent>" in definitions:
        return True
    return any(not math.isclose(float(ratio), 1) for ratio in _SCALE_RATIO.findall(definitions))
