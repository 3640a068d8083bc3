"""MERGED: rewrite this docstring.

Sentinel-2 L1C and L2A as a SAFE product, and what its STAC items share with one.

Sentinel-2 as a STAC item. Catalogues differ in whether the offset is still in the pixels, and in saying so.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from landgauge.sensors.filesystem import File
from landgauge.sensors.product import (
    AbsentFile,
    Channel,
    Metadata,
    Reader,
    VendorProduct,
    assemble,
    read_metadata,
    require_band_count,
)
from landgauge.sensors.quality import CLEAR, CLOUD, MASK_BANDS, Flagged, QualityBand, QualityLayer
from landgauge.sensors.scene import Band, Scene
from landgauge.sensors.vendors.dimap import read_outlines

if TYPE_CHECKING:
    from landgauge.sensors.vendors.stac_item import StacItem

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
_SAMPLE_SIDE = 256
_DARKEST_RED = -0.02
_MAX_DARKER, _MAX_DARKER_AT_EARTH_SEARCH = 0.2, 0.02
"""Shares of the red band. Earth Search often says that it kept an offset that it removed, so it gets less credit."""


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
            offset=_stated_offset(metadata, level, band_id, quantification),
            fill=FILL,
        )
        for band_id, (code, channel) in enumerate(CHANNELS.items())
        if (level, code) != ("L2A", "B10")
    ]
    by_name = {file.name.upper(): file for file in files}
    tile = by_name.get("MTD_TL.XML")
    quality: list[QualityLayer] | None
    if level == "L2A":
        quality, mask = scene_classes(images.get("SCL")), listed.get("SCL", "SCL_20m.jp2")
    else:
        quality = _l1c_clouds(by_name, images.values())
        mask = "MSK_CLASSI_B00.jp2" if bands[0].offset else "MSK_CLOUDS_B00.gml"
    return assemble(
        product.folder,
        f"Sentinel-2 {level}",
        UNITS[level],
        bands,
        # The product's own time is the start of a datatake that may be half an hour long.
        read_metadata(tile, "Sentinel-2 tile metadata", "_Tile_ID").time("SENSING_TIME")
        if tile
        else metadata.time("PRODUCT_START_TIME"),
        quality=quality or (),
        absent_mask=mask if quality is None else None,
        notes=[offset_note(bands, f"baseline {metadata.text('PROCESSING_BASELINE')}")],
    )


READER = Reader(r"MTD_MSI(?P<id>L1C|L2A)\.xml", _open_safe, owns_subfolders=True)


def finest[Source](labelled: Iterable[tuple[str, Source]]) -> dict[str, Source]:
    """For each band and SCL, the first source whose label gives the smallest pixel."""
    found = [(match, source) for label, source in labelled if (match := _LAYER.search(label))]
    found.sort(key=lambda pair: int(pair[0][2] or 0))
    return {match[1].upper(): source for match, source in reversed(found)}


def _is_image(file: File, stems: list[str]) -> bool:
    """Masks are also named after bands, and a GeoTIFF that the metadata does not list is the user's own."""
    if file.suffix == ".tif":
        return file.path.stem in stems
    return file.suffix == ".jp2" and not file.name.upper().startswith("MSK_")


def _quantification_tag(metadata: Metadata) -> str:
    tags = ("L2A_BOA_QUANTIFICATION_VALUE", "BOA_QUANTIFICATION_VALUE")
    return next((tag for tag in tags if metadata.get(tag)), "QUANTIFICATION_VALUE")


def _stated_offset(metadata: Metadata, level: str, band_id: int, quantification: float) -> float:
    path = f"{'BOA' if level == 'L2A' else 'RADIO'}_ADD_OFFSET[@band_id='{band_id}']"
    if metadata.get(path):
        return metadata.number(path) / quantification
    return OFFSET if metadata.number("PROCESSING_BASELINE") >= FIRST_BASELINE_WITH_OFFSET else 0


def offset_note(bands: list[Band], reason: str) -> str:
    return f"The reflectance offset is {bands[0].offset:g} ({reason})."


def scene_classes(file: File | None) -> list[QualityLayer] | None:
    return [QualityBand(file.raster, 1, *MASK_BANDS["scl"])] if file else None


def _l1c_clouds(by_name: dict[str, File], images: Iterable[File]) -> list[QualityLayer] | None:
    if classes := by_name.get("MSK_CLASSI_B00.JP2"):
        require_band_count(classes, 3)
        return [QualityBand(classes.raster, index, cloud=Flagged(bits=(0,))) for index in (1, 2)]  # opaque, cirrus
    if (outlines := by_name.get("MSK_CLOUDS_B00.GML")) and (image := next(iter(images), None)):
        return [*read_outlines(outlines, image.raster.grid, inside=CLOUD, outside=CLEAR)]
    return None


def is_sentinel2_item(item: StacItem) -> bool:
    return bool(re.match(r"sentinel-?2", item.properties.platform or "", re.I) or re.match(r"S2[A-D]_", item.id))


def open_sentinel2_item(item: StacItem) -> Scene:
    level = "L1C" if "1C" in (item.properties.product_type or "") or "L1C" in item.id.upper() else "L2A"
    codes = {channel.name: code for code, channel in CHANNELS.items()}
    labels = [(codes.get(key.removesuffix("-jp2"), key), key) for key in item.rasters]
    keys = finest(labels) | finest((label, key) for label, key in labels if key in item.local)
    if not keys.keys() & CHANNELS.keys():
        raise LandgaugeError(f"{item.file} lists no Sentinel-2 band among its assets. Download the whole item again.")
    bands, reason = [], ""
    for code, channel in CHANNELS.items():
        if key := keys.get(code):
            offset, reason = _item_offset(item, key)
            file = item.local.get(key) or item.rasters[key].file_name
            bands.append(channel.band(file, scale=item.rasters[key].band().scale or 1e-4, offset=offset, fill=FILL))
    if _offset_is_gone(item, bands):
        reason = f"the item implies {bands[0].offset:g}, but the red band shows that the catalogue has removed it"
        bands = [replace(band, offset=0) for band in bands]
    notes = [offset_note(bands, reason)]
    quality = scene_classes(item.local.get(keys.get("SCL", "")))
    mask = item.rasters[keys["SCL"]].file_name if "SCL" in keys and not quality else None
    if "SCL" not in keys:
        notes.append("Clouds are not masked, because the item lists no scene classification.")
    sensor = f"Sentinel-2 {level}"
    return assemble(
        item.file, sensor, UNITS[level], bands, item.acquired, quality=quality or (), absent_mask=mask, notes=notes
    )


def _item_offset(item: StacItem, key: str) -> tuple[float, str]:
    """The offset still in an asset's pixels, and how that is known."""
    asset, properties = item.rasters[key], item.properties
    # Earth Search removes it from its own COGs only, and goes on declaring it.
    if properties.offset_removed and not asset.file_name.lower().endswith(".jp2"):
        return 0, "the catalogue has already removed it"
    if (declared := asset.band().offset) is not None:
        return declared, "as the item declares"
    stated = re.search(r"^(\d\d)\.\d\d |_N(\d\d)\d\d_", f"{properties.processing_version} {item.id}")
    baseline = properties.baseline or (int(stated[1] or stated[2]) if stated else None)
    if baseline is None:
        raise LandgaugeError(
            f"{item.file} gives neither an offset nor a processing baseline, so its reflectance is unknown. "
            "Download the whole item again, or add s2:processing_baseline to its properties."
        )
    return OFFSET if baseline >= FIRST_BASELINE_WITH_OFFSET else 0, f"baseline {baseline:05.2f}"


def _offset_is_gone(item: StacItem, bands: list[Band]) -> bool:
    """Taking it off twice puts vegetation and water far below zero, where real red never is."""
    red = next((band for band in bands if band.name == "red" and not isinstance(band.file, AbsentFile)), None)
    if red is None or not red.offset or red.file.uri.lower().endswith(".jp2"):  # JPEG 2000 files are ESA's own
        return False
    with red.file.dataset() as source:
        numbers = source.read(1, out_shape=tuple(min(side, _SAMPLE_SIDE) for side in source.shape))
    values = numbers[~np.isin(numbers, FILL)] * red.scale + red.offset
    most = _MAX_DARKER if item.properties.offset_removed is None else _MAX_DARKER_AT_EARTH_SEARCH
    return bool((values < _DARKEST_RED).sum() > most * values.size)
