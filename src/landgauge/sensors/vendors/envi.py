"""ENVI: a raw binary file and its text header. GDAL reads the pixels, and applies none of the header's units."""

import datetime as dt
import math
import re
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from landgauge.sensors.conventions import GUESSED_BANDS, interpret
from landgauge.sensors.dates import date_in_text, find_date
from landgauge.sensors.filesystem import File
from landgauge.sensors.plain import band_names, nanometres, open_layers, open_plain
from landgauge.sensors.product import missing_file_error, parsing_as, read_bounded, wrong_kind_error
from landgauge.sensors.scene import ENVI, Scene

_KIND = "an ENVI header"
_DATA_SUFFIXES = ("", ".img", ".dat", ".bsq", ".bil", ".bip", ".raw", ".bin", ".envi", ".tif", ".tiff")
_NANOMETRES_PER = {
    **{"nano": 1, "nm": 1, "micr": 1e3, "um": 1e3, "\u03bcm": 1e3, "mill": 1e6, "mm": 1e6},
    **{"cent": 1e7, "cm": 1e7, "mete": 1e9, "m": 1e9, "angs": 0.1},
}
_FREE_TEXT = re.compile(rb"^(;.*|description *= *\{[^}]*)", re.I | re.M)


def header_of(data: File) -> File | None:
    """Return the ENVI header beside a binary file, or None."""
    if data.suffix in (".vrt", ".jp2", ".tif", ".tiff"):
        return None
    return data.folder.find(f"{data.name}.hdr") or data.folder.find(f"{PurePosixPath(data.name).stem}.hdr")


def open_envi(header: File, data: File | None = None) -> Scene:
    """Open the image that a header describes. Its binary file is looked for if `data` does not give it."""
    _require_header(header)
    stem = header.name[: -len(".hdr")]
    data = data or next(filter(None, (header.folder.find(stem + suffix) for suffix in _DATA_SUFFIXES)), None)
    if data is None:
        raise missing_file_error(header.folder, f"{stem} or {stem}.img", f"which {header.name} describes")
    if data.raster.header.driver != "ENVI":  # ENVI also writes headers beside TIFFs
        return open_plain(data.raster, data.origin)
    require_whole(data)
    scene = open_layers(data.raster, data.origin)
    fields = _fields(data)
    count = len(data.raster.header.bands)
    with parsing_as(header, _KIND):
        centres = _numbers(fields, "wavelength", count)
        widths = _numbers(fields, "fwhm", count)
        good = _numbers(fields, "bbl", count)
        scene = _calibrated(scene, fields, count)
        layout = fields.get("interleave", "bsq")
        if layout.lower()[:3] not in ("bsq", "bil", "bip"):  # GDAL assumes bsq
            raise ValueError(f"its interleave is {layout}")
        if good and not any(good):
            raise ValueError("its bbl marks every band as bad")
    labels = _listed(fields, "band_names")
    names = band_names(labels if len(labels) == count else [""] * count)
    factor = _nanometres_per_unit(fields.get("wavelength_units", "unknown"), centres)
    bands = tuple(
        replace(
            band,
            name=names[position],
            wavelength_nm=centres[position] * factor if factor else None,
            width_nm=widths[position] * factor if factor and widths else None,
        )
        for position, band in enumerate(scene.bands)
        if not good or good[position]
    )
    acquired = find_date(data.name, fields) or _landsat_date(fields.get("band_names", ""))
    notes = tuple(note for note in scene.notes if not note.startswith(GUESSED_BANDS))  # default bands are for display
    return interpret(replace(scene, sensor=ENVI, bands=bands, acquired=acquired, notes=notes), data.name)


def _calibrated(scene: Scene, fields: dict[str, str], count: int) -> Scene:
    """Apply one of the header's calibrations. Each starts from the stored numbers, so they are never chained.

    `data gain values`, which GDAL gives as the bands' scales, lead to radiance. The other two lead to reflectance.
    """
    has_gains = any(band.scale != 1 for band in scene.bands)
    if gains := _numbers(fields, "data_reflectance_gain_values", count):
        offsets = _numbers(fields, "data_reflectance_offset_values", count) or [0.0] * count
        if not all(0 < gain < np.inf for gain in gains):
            raise ValueError("its data reflectance gain values are not all above 0")
        used = "data reflectance gain values"
    elif "reflectance_scale_factor" in fields:
        divisor = float(fields["reflectance_scale_factor"])
        if not 0 < divisor < np.inf:
            raise ValueError(f"its reflectance scale factor is {divisor:g}")
        # Writers also state one scale in both ways, or put it in the gains and leave the factor at 1.
        if has_gains and (divisor == 1 or all(math.isclose(b.scale * divisor, 1, rel_tol=1e-4) for b in scene.bands)):
            note = "The header's data gain values give reflectance. Its reflectance scale factor is not applied again."
            return replace(scene, unit=Unit.REFLECTANCE, notes=(*scene.notes, note))
        gains = [1 / divisor] * count
        offsets = [0.0 if has_gains else band.offset / divisor for band in scene.bands]
        used = "reflectance scale factor"
    else:
        return replace(scene, unit=Unit.RADIANCE if has_gains else Unit.UNCALIBRATED)
    bands = [replace(band, scale=gains[band.index - 1], offset=offsets[band.index - 1]) for band in scene.bands]
    notes = [f"Reflectance comes from the header's {used}, without its data gain values."] if has_gains else []
    return replace(scene, bands=tuple(bands), unit=Unit.REFLECTANCE, notes=(*scene.notes, *notes))


def _require_header(header: File) -> None:
    content = read_bounded(header)
    if not content.lstrip().startswith(b"ENVI"):
        raise wrong_kind_error(header, _KIND, "it does not start with ENVI")
    try:
        _FREE_TEXT.sub(b"", content).decode("utf-8")  # rasterio fails on anything else that GDAL passes on
    except UnicodeDecodeError as error:
        raise LandgaugeError(f"{header} is not UTF-8 text. Open it in an editor, and save it as UTF-8.") from error


def _landsat_date(band_names: str) -> dt.date | None:
    """Return the date in the name of the Landsat file that ENVI has named the bands after."""
    days = set(re.findall(r"\bL[1-7]\d{6,7}_\d{3}(\d{8})_", band_names))
    return date_in_text(days.pop()) if len(days) == 1 else None


def require_whole(data: File) -> None:
    """Refuse a truncated image, past whose end GDAL would read zeros."""
    fields = _fields(data)
    header = data.raster.header
    pixel_bytes = sum(np.dtype(band.dtype).itemsize for band in header.bands)
    with parsing_as(data, "an ENVI image"):
        needed = int(fields.get("header_offset", 0)) + header.grid.window.area * pixel_bytes
    if data.size < needed and fields.get("file_compression", "0") == "0":
        raise LandgaugeError(
            f"{data} is truncated: it has {data.size:,} bytes, and its header describes {needed:,}. Copy it again."
        )


def _fields(data: File) -> dict[str, str]:
    with data.raster.dataset() as source:
        return {key.lower(): value.strip() for key, value in source.tags(ns="ENVI").items()}


def _listed(fields: dict[str, str], key: str) -> list[str]:
    return [entry for entry in fields.get(key, "").strip("{} ").split(",") if entry.strip()]


def _numbers(fields: dict[str, str], key: str, count: int) -> list[float]:
    numbers = [float(entry) for entry in _listed(fields, key)]
    if len(numbers) not in (0, count):
        raise ValueError(f"its {key} has {len(numbers)} values for {count} bands")
    return numbers


def _nanometres_per_unit(unit: str, centres: list[float]) -> float | None:
    """Return the factor to nanometres, or None if the header's wavelengths are an index or wavenumbers."""
    if not centres or not centres[0] > 0:
        return None
    if unit.lower() in ("unknown", "<unspecified>", ""):
        return nanometres(centres[0]) / centres[0]
    return _NANOMETRES_PER.get(unit.casefold()[:4])
