"""A raster from no known vendor, such as a GeoTIFF or VRT, taken only at its own word."""

import re
from collections import Counter
from pathlib import Path

from landgauge.physics.units import Unit
from landgauge.raster.file import BandHeader, RasterFile
from landgauge.sensors.bands import Band, common_name
from landgauge.sensors.dates import find_date
from landgauge.sensors.quality import Flagged, QualityBand
from landgauge.sensors.scene import Scene

# Only Sentinel-2 has a B8A or a zero-padded B08. Bare numbers differ between sensors, so they name nothing.
_SENTINEL2_NAMES = {"2": "blue", "3": "green", "4": "red", "8": "nir", "8a": "nir08"}
_LEAST_BANDS_WITH_ALPHA = 5  # GDAL tags the last of four 8-bit bands as alpha even when it is near-infrared


def open_plain(file: RasterFile, path: Path) -> Scene:
    header = file.header
    last = header.bands[-1]
    has_alpha = last.is_alpha and len(header.bands) >= _LEAST_BANDS_WITH_ALPHA
    layers = header.bands[:-1] if has_alpha else header.bands
    bands = tuple(
        Band(name, file, layer.index, _wavelength_nm(layer), scale=layer.scale or 1.0, offset=layer.offset)
        for name, layer in zip(_names(layers), layers, strict=True)
    )
    return Scene(
        path,
        "raster",
        header.grid.north_up(),
        bands,
        _unit(layers),
        find_date(Path(file.uri).name, header.tags),
        quality=(QualityBand(file, last.index, missing=Flagged(values=(0,))),) if has_alpha else (),
    )


def nanometres(wavelength: float) -> float:
    """No optical band lies below 100 nm or above 100 micrometres, so the size of the number gives its unit."""
    return wavelength * 1000 if wavelength < 100 else wavelength


def _names(layers: tuple[BandHeader, ...]) -> list[str]:
    names = [common_name(layer.description) for layer in layers]
    if {"b8a", "b08"} & set(names):
        names = [_SENTINEL2_NAMES.get(re.sub(r"^b0?", "", name), name) for name in names]
    uses = Counter(names)
    return [
        name if name.isidentifier() and uses[name] == 1 else f"band{layer.index}"
        for name, layer in zip(names, layers, strict=True)
    ]


def _wavelength_nm(layer: BandHeader) -> float | None:
    tags = {key.lower(): value for key, value in layer.tags.items()}
    found = re.match(r"\s*\d+(\.\d+)?", tags.get("wavelength") or tags.get("central_wavelength_um") or "")
    return nanometres(float(found[0])) if found else None


def _unit(layers: tuple[BandHeader, ...]) -> Unit:
    stated = " ".join(layer.unit.lower() for layer in layers)
    if re.search(r"radiance|\bm?w\b", stated):
        return Unit.RADIANCE
    if any(layer.scale != 1 for layer in layers) or ("reflectance" in stated and "float" in layers[0].dtype):
        return Unit.REFLECTANCE
    return Unit.UNCALIBRATED
