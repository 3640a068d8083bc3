"""EnMAP L2A: surface reflectance in one cube."""

import re

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from landgauge.sensors.dates import time_as
from landgauge.sensors.product import Channel, ProductReader, VendorProduct, assemble, read_metadata, require_band_count
from landgauge.sensors.quality import Flagged, QualityBand
from landgauge.sensors.scene import Scene
from landgauge.sensors.vendors import envi

_RASTER = r"(_COG)?\.(tiff?|geotiff|bsq|bil|bip|jp2)"
_MASKS = {
    "CLASSES": (Flagged((3,)), Flagged()),
    "CLOUD": (Flagged(), Flagged((1,))),
    "CLOUDSHADOW": (Flagged(), Flagged((1,))),
    "CIRRUS": (Flagged(), Flagged((1, 2, 3))),
}
"""What is missing, and what is cloud, in each quality file."""


def _open(product: VendorProduct) -> Scene:
    if "L2A" not in product.id.upper():
        raise LandgaugeError(f"{product.files[0]} is EnMAP radiance, and landgauge reads only L2A. Order that level.")
    file = product.need(r"-METADATA\.xml", f"{product.id}-METADATA.XML")
    metadata = read_metadata(file, "EnMAP metadata", "level_X")
    image = product.need(f"-SPECTRAL_IMAGE{_RASTER}", f"{product.id}-SPECTRAL_IMAGE.TIF")
    described = metadata.one("bandCharacterisation")
    count = require_band_count(image, len(described.all("bandID")))
    if image.raster.header.driver == "ENVI":
        envi.require_whole(image)
    bands = []
    for number in range(1, count + 1):
        entry = described.one(f"bandID[@number='{number}']")
        channel = Channel(f"band{number}", entry.number("wavelengthCenterOfBand"), entry.number("FWHMOfBand"))
        scale = entry.number("GainOfBand", above=0)
        offset = entry.number("OffsetOfBand")
        bands.append(channel.band(image, number, scale=scale, offset=offset, fill=(-32768,)))
    masks = {kind: product.find(f"-QL_QUALITY_{kind}{_RASTER}") for kind in _MASKS}
    absent = [f"{product.id}-QL_QUALITY_{kind}.TIF" for kind in ("CLOUD", "CLOUDSHADOW") if not masks[kind]]
    return assemble(
        file,
        "EnMAP L2A",
        Unit.SURFACE,
        bands,
        time_as(re.findall(r"\d{8}T\d{6}", product.id.upper())[0], "%Y%m%dT%H%M%S"),
        quality=[QualityBand(mask.raster, 1, *_MASKS[kind]) for kind, mask in masks.items() if mask],
        absent_mask=absent[0] if absent else None,
    )


READER = ProductReader(
    r"(?P<id>ENMAP01-_*L(1B|1C|2A)-DT\d+_\d{8}T\d{6}Z_\w+)-(METADATA|SPECTRAL_IMAGE\w*|QL_\w+)\.\w+", _open
)
