"""What to say of an input that is not imagery, and belongs to another option."""

from contextlib import suppress
from pathlib import Path

from landgauge.errors import LandgaugeError
from landgauge.inputs import HDF5_SUFFIXES, TABLE_SUFFIXES, VECTOR_SUFFIXES
from landgauge.sensors.folders import File

USES_OF_VECTORS = "areas go to `map --aoi` or `report --zones`, and points to `train --height` or `calibrate --plots`"
_USES_OF_TABLES = (
    "heights go to `train --height`, biomass plots to `calibrate --plots`, and band centres to --wavelengths"
)
_GEDI = {
    "GEDI02_A": ("a GEDI L2A granule of canopy heights", "it goes to `train --height` or `evaluate --height`"),
    "GEDI04_A": ("a GEDI L4A granule of biomass", "it goes to `calibrate --plots`"),
}
_USES_OF_HDF5 = "GEDI L2A goes to `train --height`, and L4A to `calibrate --plots`; export imagery as a GeoTIFF"
_MAY_BE_RASTERS = {
    **dict.fromkeys((".gpkg", ".kmz"), ("a vector file", USES_OF_VECTORS)),
    **dict.fromkeys(HDF5_SUFFIXES, ("an HDF5 file", _USES_OF_HDF5)),
    ".txt": ("text", f"if it is a table, {_USES_OF_TABLES}"),
}


def explain(file: File) -> LandgaugeError | None:
    """None if the file may be a raster."""
    if not (found := _kind(file)):
        return None
    return LandgaugeError(f"{file} is {found[0]}, not a scene: {found[1]}.")


def is_companion(path: Path) -> bool:
    """Say whether a file is a vector file, a granule or an order's list of contents."""
    name = path.name.lower()
    return name.endswith((*VECTOR_SUFFIXES, *HDF5_SUFFIXES, "manifest.json", "collection.json"))


def _kind(file: File) -> tuple[str, str] | None:
    if file.suffix in TABLE_SUFFIXES:  # GDAL would open evenly spaced points as a raster
        return "a table", _USES_OF_TABLES
    if file.suffix == ".onnx":
        return "an exported model", "landgauge reads the safetensors file that it came from"
    if file.suffix in (*VECTOR_SUFFIXES, ".shx", ".dbf") and file.suffix not in _MAY_BE_RASTERS:
        return "a vector file", USES_OF_VECTORS
    if file.suffix not in _MAY_BE_RASTERS:
        return None
    for prefix, kind in _GEDI.items():
        if prefix in file.name.upper() and file.suffix in HDF5_SUFFIXES:
            return kind
    with suppress(LandgaugeError):
        if file.raster.header:
            return None
    return _MAY_BE_RASTERS[file.suffix]
