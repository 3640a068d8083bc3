"""A raster from no known vendor, such as a GeoTIFF or VRT, taken only at its own word."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from landgauge.physics.units import Unit
from landgauge.raster.file import UNDECLARED_FILL, RasterFile
from landgauge.raster.header import BandHeader
from landgauge.sensors.bands import Band, common_name
from landgauge.sensors.dates import find_date
from landgauge.sensors.folders import file_name
from landgauge.sensors.quality import Flagged, QualityBand
from landgauge.sensors.scene import Scene

PLAIN = "raster"
"""The `sensor` of such a scene."""

# Only Sentinel-2 has a B8A or a zero-padded B08. Bare numbers differ between sensors, so they name nothing.
_SENTINEL2_NAMES = {"2": "blue", "3": "green", "4": "red", "8": "nir", "8a": "nir08"}
_LEAST_BANDS_WITH_ALPHA = 5  # GDAL tags the last of four 8-bit bands as alpha even when it is near-infrared
_MOST_NAMED_BANDS = 40
_LONGEST_NAME = 32
_NEGATIVE_FILL = tuple(code for code in UNDECLARED_FILL if code < 0)  # no sensor measures these


def open_plain(file: RasterFile, path: Path) -> Scene:
    header = file.header
    last = header.bands[-1]
    has_alpha = last.is_alpha and len(header.bands) >= _LEAST_BANDS_WITH_ALPHA
    layers = header.bands[:-1] if has_alpha else header.bands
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
        )
        for name, layer in zip(band_names([layer.description for layer in layers]), layers, strict=True)
    )
    return Scene(
        path,
        PLAIN,
        header.grid.north_up(),
        bands,
        stated_unit(layers),
        find_date(file_name(file), header.tags),
        quality=(QualityBand(file, last.index, missing=Flagged(values=(0,))),) if has_alpha else (),
    )


def nanometres(wavelength: float) -> float:
    """No optical band lies below 100 nm or above 100 micrometres, so the size of the number gives its unit."""
    return wavelength * 1000 if wavelength < 100 else wavelength


def common_names(labels: Sequence[str]) -> list[str]:
    names = [common_name(label) for label in labels]
    if {"b8a", "b08"} & set(names):
        names = [_SENTINEL2_NAMES.get(re.sub(r"^b0?", "", name), name) for name in names]
        return names if "nir" in names else ["nir" if name == "nir08" else name for name in names]
    return names


def band_names(labels: Sequence[str]) -> list[str]:
    """Names from a file's labels. A band is `band<N>` where its label is unusable or the file is hyperspectral."""
    names = common_names(labels)
    uses = Counter(names)
    usable = len(names) <= _MOST_NAMED_BANDS
    return [
        name if usable and name.isidentifier() and len(name) <= _LONGEST_NAME and uses[name] == 1 else f"band{index}"
        for index, name in enumerate(names, 1)
    ]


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


def stated_unit(layers: Sequence[BandHeader]) -> Unit:
    stated = " ".join(layer.unit.lower() for layer in layers)
    if re.search(r"radiance|\bm?w\b", stated):
        return Unit.RADIANCE
    if any(layer.scale != 1 for layer in layers) or ("reflectance" in stated and "float" in layers[0].dtype):
        return Unit.REFLECTANCE
    return Unit.UNCALIBRATED
