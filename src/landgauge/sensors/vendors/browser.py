"""Sentinel-2 and Landsat as Copernicus Browser and EO Browser export them: one TIFF for each raw band."""

import re

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from landgauge.sensors.dates import date_in_text
from landgauge.sensors.filesystem import File
from landgauge.sensors.product import Channel, NoImageError, ProductReader, VendorProduct, assemble, require_band_count
from landgauge.sensors.quality import MASK_BANDS, QualityBand, QualityLayer
from landgauge.sensors.scene import Band, Scene
from landgauge.sensors.vendors import landsat, sentinel2

# The Browser multiplies reflectance by the largest number of an integer type. Sentinel-2's offset is already removed.
_SCALES = {"float32": 1.0, "uint16": 1 / 65535, "uint8": 1 / 255}
_TIME = r"\d{4}-\d\d-\d\d-\d\d.\d\d"  # systems replace the colon in different ways
_RAW = re.compile(r"_(?P<layer>[a-z\d]+)_\(Raw\)\.tiff?$", re.I)


def _has_raw_bands(product: VendorProduct) -> bool:
    """Say whether this is an analytical download. A picture with no raw band beside it is a plain raster."""
    return any(_RAW.search(file.name) for file in product.folder.files)


def _open(product: VendorProduct) -> Scene:
    layers = {}
    for file in product.files:
        if match := _RAW.search(file.name):
            layers[match["layer"].upper()] = file
    sensor, channels = _instrument(product.id)
    files = {code: layers[code] for code in channels if code in layers}
    if not files:
        raise NoImageError(
            f"{product.files[0]} has no raw band of reflectance beside it, and a visualised layer is only a picture. "
            "In the Browser, download again with Analytical, TIFF (32-bit float) and the raw bands ticked."
        )
    bands = [_band(channels[code], file) for code, file in files.items()]
    first = next(iter(files.values()))
    for other in files.values():
        if other.raster.grid.bounds != first.raster.grid.bounds:
            raise LandgaugeError(f"{other} and {first.name} cover different areas. Give each download its own folder.")

    quality = _clouds(layers)
    notes = [] if quality else ["Clouds are not masked, because the Browser's raw bands come with no cloud mask."]
    with_data_mask = next((file for file in files.values() if len(file.raster.header.bands) == 2), None)
    if with_data_mask:
        quality.append(QualityBand(with_data_mask.raster, 2, *MASK_BANDS["datamask"]))
    if any(band.scale == _SCALES["uint8"] for band in bands):
        notes.append("8-bit bands hold reflectance in steps of 0.004, which makes indices coarse. Download 32-bit.")
    days = [date_in_text(time) for time in re.findall(_TIME, product.id)] or [date_in_text(product.id)]
    if days[0] != days[-1]:
        notes.append(f"{first.name} is a mosaic from {days[0]} to {days[-1]}, and is dated by its last day.")
    level = re.split(r"[_-]", product.id.upper())[-1]
    return assemble(
        first,
        f"{sensor} {level}",
        Unit.SURFACE if level.startswith("L2") else Unit.TOP_OF_ATMOSPHERE,
        bands,
        days[-1],
        quality=quality,
        notes=notes,
    )


def _instrument(product_id: str) -> tuple[str, dict[str, Channel]]:
    """Return the sensor's name, and its channels by the Browser's names for them."""
    match = re.search(r"Landsat_(\d)[^_]*(_TM|_ETM.?)?_L(\d)$", product_id, re.I)
    if not match:
        return "Sentinel-2", sentinel2.CHANNELS
    satellite = {"4": "LT04", "7": "LE07"}.get(match[1], "LC08")
    name, *by_level = landsat.INSTRUMENTS[satellite]
    channels = by_level[int(match[3]) - 1]
    return f"Landsat {name}", {f"B{number:02}": channel for number, channel in channels.items()}


def _band(channel: Channel, file: File) -> Band:
    require_band_count(file, 1, 2)  # the second is the optional dataMask
    dtype = file.raster.header.bands[0].dtype
    if dtype not in _SCALES:
        raise LandgaugeError(f"{file} holds {dtype}, which the Browser never writes. Use the file as downloaded.")
    return channel.band(file, scale=_SCALES[dtype])


def _clouds(layers: dict[str, File]) -> list[QualityLayer]:
    """Return the cloud mask. Only floats keep one, since the Browser scales every layer as if it were reflectance."""
    floats = {code: file for code, file in layers.items() if file.raster.header.bands[0].dtype == "float32"}
    if "BQA" in floats:
        return [QualityBand(floats["BQA"].raster, 1, *MASK_BANDS["qa_pixel"])]
    return sentinel2.scene_classes(floats.get("SCL")) or []


READER = ProductReader(
    r"(?P<id>(.*[_-])?(Sentinel-2_L(1C|2A)|Landsat_(8|8-9|7_ETM.?|4-5_TM)_L[12]))_.+\.tiff?",
    _open,
    claims=_has_raw_bands,
)
