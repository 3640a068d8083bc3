"""PlanetScope ortho scenes of 4 or 8 bands, as surface reflectance or as radiance."""

import re

from landgauge.physics.variables import Unit
from landgauge.sensors.dates import time_as
from landgauge.sensors.filesystem import File
from landgauge.sensors.product import (
    Channel,
    Metadata,
    NoImageError,
    ProductReader,
    VendorProduct,
    assemble,
    lacking,
    read_metadata,
    require_band_count,
)
from landgauge.sensors.quality import Flagged, QualityBand
from landgauge.sensors.scene import Scene

_EIGHT = (
    Channel("coastal", 443, 20),
    Channel("blue", 490, 50),
    Channel("green_i", 531, 36),
    Channel("green", 565, 36),
    Channel("yellow", 610, 20),
    Channel("red", 665, 31),
    Channel("rededge1", 705, 15),
    Channel("nir", 865, 40),
)
_FOUR = tuple(_EIGHT[position] for position in (1, 3, 5, 7))
_FIRST_DOVES = (Channel("blue", 485, 60), Channel("green", 545, 90), Channel("red", 630, 80), Channel("nir", 820, 80))
OPTIONS = r"(_8b|_harmonized|_toar|_clip|_file_format|_reproject)*"
_FIRST_UDM2_MONTH = "201808"


def _open(product: VendorProduct) -> Scene:
    image = _image(product)
    layout = channels(image, [product])
    count = len(layout)
    is_surface = "_sr" in image.name.lower()
    scales = [1e-4] * count if is_surface or "_toar" in image.name.lower() else coefficients(product, count)
    masks = quality(product)
    mask = "udm2" if product.id >= _FIRST_UDM2_MONTH else "AnalyticMS_DN_udm"
    return assemble(
        image,
        f"PlanetScope {count}-band {'SR' if is_surface else 'TOA'}",
        Unit.SURFACE if is_surface else Unit.TOP_OF_ATMOSPHERE,
        [
            channel.band(image, index, scale=scale, fill=(0,))
            for index, (channel, scale) in enumerate(zip(layout, scales, strict=True), 1)
        ],
        time_as(product.id[:15], "%Y%m%d_%H%M%S"),
        quality=masks,
        absent_mask=None if masks else f"{product.id}_3B_{mask}.tif",
    )


def _image(product: VendorProduct) -> File:
    """The one that the user named; otherwise surface reflectance before radiance."""
    images = [file for file in product.files if re.search(rf"AnalyticMS(_SR)?{OPTIONS}\.tif$", file.name, re.I)]
    images.sort(key=lambda file: (file not in product.named, "_sr" not in file.name.lower()))
    if not images:
        consequence = "and a Visual file is only a picture" if product.find(rf"Visual{OPTIONS}\.tif") else ""
        raise NoImageError(str(lacking(product.folder, f"{product.id}_3B_AnalyticMS_SR.tif", consequence)))
    return images[0]


def is_composited(product: VendorProduct) -> bool:
    """Say whether this is only the metadata of a scene that went into a composite beside it."""
    if product.reader is not READER or product.find(r"\.tif"):
        return False
    return any(re.search(rf"composite{OPTIONS}\.tif$", file.name, re.I) for file in product.folder.files)


def channels(image: File, sources: list[VendorProduct]) -> tuple[Channel, ...]:
    """Return the bands of an image that was made from these scenes."""
    if require_band_count(image, 4, 8) == 8:
        return _EIGHT
    return _FIRST_DOVES if sources and all(map(_is_first_dove, sources)) else _FOUR


def _is_first_dove(product: VendorProduct) -> bool:
    """The PS2 instrument has wider bands than its successors. Only the XML names it."""
    file = product.find(r"\.xml")
    return file is not None and _metadata(file).get("Instrument/shortName") == "PS2"


def _metadata(file: File) -> Metadata:
    return read_metadata(file, "PlanetScope metadata", "EarthObservation")


def coefficients(product: VendorProduct, count: int) -> list[float]:
    stem = "AnalyticMS_8b_metadata" if count == 8 else "AnalyticMS_metadata"
    file = product.need(rf"{stem}{OPTIONS}\.xml", f"{product.id}_3B_{stem}.xml")
    metadata = _metadata(file)
    by_number = {entry.number("bandNumber"): entry for entry in metadata.all("bandSpecificMetadata")}
    if by_number.keys() != set(range(1, count + 1)):
        raise metadata.invalid(f"it calibrates {len(by_number)} bands, and the image has {count}")
    return [by_number[number].number("reflectanceCoefficient", above=0) for number in sorted(by_number)]


def quality(product: VendorProduct) -> list[QualityBand]:
    if mask := product.find(rf"_udm2{OPTIONS}\.tif"):
        require_band_count(mask, 8)
        marked = Flagged((1,))
        return [
            QualityBand(mask.raster, 1, missing=Flagged((0,))),  # not clear, which also covers snow and haze
            *(QualityBand(mask.raster, index, cloud=marked) for index in (3, 5, 6)),  # shadow, heavy haze, cloud
        ]
    if mask := product.find(rf"_udm{OPTIONS}\.tif"):
        return [QualityBand(mask.raster, 1, Flagged(bits=(0, 2, 3, 4, 5, 6)), Flagged(bits=(1,)))]
    return []


READER = ProductReader(
    r"(?P<id>\d{8}_\d{6}(_\d\d?)?_[0-9a-f]{4})"
    rf"(_3B_(AnalyticMS(_SR|_DN_udm|(_8b)?_metadata)?|udm2|Visual){OPTIONS}\.(tif|xml)|_metadata\.json)",
    _open,
)
