"""A raster from no known vendor, such as a GeoTIFF or VRT."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from landgauge.physics.variables import Unit
from landgauge.raster.file import RasterFile
from landgauge.raster.header import BandHeader
from landgauge.raster.single_band import UNDECLARED_FILL
from landgauge.sensors.checks import alpha_mask, judged_bands, sample_values
from landgauge.sensors.conventions import GUESSED_BANDS, interpret
from landgauge.sensors.dates import date_in_text, find_date
from landgauge.sensors.filesystem import file_name
from landgauge.sensors.scene import PLAIN, Band, Scene, common_name

_MAX_NAMED_BANDS = 40
_MAX_NAME_LENGTH = 32
_NEGATIVE_FILL = tuple(code for code in UNDECLARED_FILL if code < 0)  # no sensor measures these
_PREFIXED = re.compile(r"(\w*?\d\w*?_)((sr_)?b\d\d?|b8a|blue|green|red|nir)", re.IGNORECASE)
_RGB = {"red", "green", "blue"}
_MIN_RADIANCE = 12  # above snow's reflectance with a scale ten times too large, which is refused instead
_MAX_COUNT = 65535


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
        stated_unit(layers),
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
    bands = list(judged_bands(scene).values())
    layer = bands[0].file.header.bands[bands[0].index - 1]
    if scene.unit is not Unit.REFLECTANCE or layer.scale == 1 or "reflectance" in layer.unit.lower():
        return False
    if np.dtype(layer.dtype).itemsize <= 2 and layer.scale * _MAX_COUNT + abs(layer.offset) < _MIN_RADIANCE:
        return False  # which spares reading the usual files
    values = sample_values(scene, bands)
    return values is not None and bool(np.median(np.fmax.reduce(np.abs(values))) > _MIN_RADIANCE)


def nanometres(wavelength: float) -> float:
    """No optical band lies below 100 nm or above 100 micrometres, so the size of the number gives its unit."""
    return wavelength * 1000 if wavelength < 100 else wavelength


def band_names(labels: Sequence[str]) -> list[str]:
    """Names from a file's labels. A band is `band<N>` where its label is unusable or the file is hyperspectral."""
    names = [common_name(label) for label in labels]
    uses = Counter(names)
    usable = len(names) <= _MAX_NAMED_BANDS
    return [
        name if usable and name.isidentifier() and len(name) <= _MAX_NAME_LENGTH and uses[name] == 1 else f"band{index}"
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
    if layers[0].unit in (Unit.SURFACE, Unit.TOP_OF_ATMOSPHERE) and "float" in layers[0].dtype:
        return Unit(layers[0].unit)
    if re.search(r"radiance|\bm?w\b", stated):
        return Unit.RADIANCE
    if any(layer.scale != 1 for layer in layers) or ("reflectance" in stated and "float" in layers[0].dtype):
        return Unit.REFLECTANCE
    return Unit.UNCALIBRATED
