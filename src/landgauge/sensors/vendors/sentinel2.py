"""Sentinel-2 L1C and L2A as a SAFE product, and the bands and masks that its other forms share."""

import datetime as dt
import re
from collections.abc import Iterable

from landgauge.physics.variables import Unit
from landgauge.sensors.filesystem import File
from landgauge.sensors.product import (
    Channel,
    Metadata,
    ProductReader,
    VendorProduct,
    assemble,
    read_metadata,
    read_outlines,
    require_band_count,
)
from landgauge.sensors.quality import CLEAR, CLOUD, MASK_BANDS, Flagged, QualityBand, QualityLayer
from landgauge.sensors.scene import Band, Scene

CHANNELS = {
    "B01": Channel("coastal", 443, 20),
    "B02": Channel("blue", 490, 65),
    "B03": Channel("green", 560, 35),
    "B04": Channel("red", 665, 30),
    "B05": Channel("rededge1", 705, 15),
    "B06": Channel("rededge2", 740, 15),
    "B07": Channel("rededge3", 783, 20),
    "B08": Channel("nir", 842, 115),
    "B8A": Channel("nir08", 865, 20),
    "B09": Channel("nir09", 945, 20),
    "B10": Channel("cirrus", 1375, 30),
    "B11": Channel("swir16", 1610, 90),
    "B12": Channel("swir22", 2190, 180),
}
"""In the order of the metadata's `band_id`."""
UNITS = {"L1C": Unit.TOP_OF_ATMOSPHERE, "L2A": Unit.SURFACE}
FILL = (0, 65535)  # no data, and saturated
FIRST_BASELINE_WITH_OFFSET = 4
OFFSET = -0.1
_LAYER = re.compile(r"(?:^|_)(B\d\d|B8A|SCL)(?:_(\d\d)m)?(?:\.jp2|\.tiff?|-jp2)?$", re.I)


def _open_safe(product: VendorProduct) -> Scene:
    level = product.id.upper()
    metadata = read_metadata(product.files[0], f"Sentinel-2 {level} metadata", f"Level-{level[1:]}_User_Product")
    files = list(product.folder.walk(depth=4))
    stems = [(entry.element.text or "").strip().rpartition("/")[2] for entry in metadata.all("IMAGE_FILE")]
    listed = finest((stem, f"{stem}.jp2") for stem in stems)
    images = finest((file.name, file) for file in files if _is_image(file, stems))
    quantification = metadata.number(_quantification_tag(metadata), above=0)
    bands = [
        channel.band(
            images.get(code) or listed.get(code, f"{code}.jp2"),
            scale=1 / quantification,
            offset=_declared_offset(metadata, level, band_id, quantification),
            fill=FILL,
        )
        for band_id, (code, channel) in enumerate(CHANNELS.items())
        if (level, code) != ("L2A", "B10")
    ]
    by_name = {file.name.upper(): file for file in files}
    quality: list[QualityLayer] | None
    if level == "L2A":
        quality = scene_classes(images.get("SCL"))
        mask = listed.get("SCL", "SCL_20m.jp2")
    else:
        quality = _l1c_clouds(by_name, images.values())
        mask = "MSK_CLASSI_B00.jp2" if bands[0].offset else "MSK_CLOUDS_B00.gml"
    return assemble(
        product.folder,
        f"Sentinel-2 {level}",
        UNITS[level],
        bands,
        _acquired(metadata, by_name.get("MTD_TL.XML")),
        quality=quality or (),
        absent_mask=mask if quality is None else None,
        notes=[offset_note(bands, f"baseline {metadata.text('PROCESSING_BASELINE')}")],
    )


READER = ProductReader(r"MTD_MSI(?P<id>L1C|L2A)\.xml", _open_safe, owns_subfolders=True)


def finest[Source](labelled: Iterable[tuple[str, Source]]) -> dict[str, Source]:
    """Return, for each band and SCL, the first source whose label gives the smallest pixel."""
    matches = [(_LAYER.search(label), source) for label, source in labelled]
    found = [(match, source) for match, source in matches if match]
    found.sort(key=lambda pair: int(pair[0][2] or 0))
    return {match[1].upper(): source for match, source in reversed(found)}


def _acquired(metadata: Metadata, tile: File | None) -> dt.datetime:
    """Return the tile's time if possible. The product's is the start of a datatake that may be half an hour long."""
    if tile:
        return read_metadata(tile, "Sentinel-2 tile metadata", "_Tile_ID").time("SENSING_TIME")
    return metadata.time("PRODUCT_START_TIME")


def _is_image(file: File, stems: list[str]) -> bool:
    """Say whether a file is a band. Masks are named after bands too, and an unlisted GeoTIFF is the user's own."""
    if file.suffix == ".tif":
        return file.path.stem in stems
    return file.suffix == ".jp2" and not file.name.upper().startswith("MSK_")


def _quantification_tag(metadata: Metadata) -> str:
    tags = ("L2A_BOA_QUANTIFICATION_VALUE", "BOA_QUANTIFICATION_VALUE")
    return next((tag for tag in tags if metadata.get(tag)), "QUANTIFICATION_VALUE")


def _declared_offset(metadata: Metadata, level: str, band_id: int, quantification: float) -> float:
    path = f"{'BOA' if level == 'L2A' else 'RADIO'}_ADD_OFFSET[@band_id='{band_id}']"
    if metadata.get(path):
        return metadata.number(path) / quantification
    return OFFSET if metadata.number("PROCESSING_BASELINE") >= FIRST_BASELINE_WITH_OFFSET else 0


def offset_note(bands: list[Band], reason: str) -> str:
    """Return the note that says which offset is used, and why."""
    return f"The reflectance offset is {bands[0].offset:g} ({reason})."


def scene_classes(file: File | None) -> list[QualityLayer] | None:
    """Return the SCL file as a mask, or None if there is no file."""
    return [QualityBand(file.raster, 1, *MASK_BANDS["scl"])] if file else None


def _l1c_clouds(by_name: dict[str, File], images: Iterable[File]) -> list[QualityLayer] | None:
    if classes := by_name.get("MSK_CLASSI_B00.JP2"):
        require_band_count(classes, 3)
        return [QualityBand(classes.raster, index, cloud=Flagged(bits=(0,))) for index in (1, 2)]  # opaque, cirrus
    outlines = by_name.get("MSK_CLOUDS_B00.GML")
    image = next(iter(images), None)
    if outlines and image:
        return [*read_outlines(outlines, image.raster.grid, inside=CLOUD, outside=CLEAR)]
    return None
