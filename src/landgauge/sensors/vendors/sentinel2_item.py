"""Sentinel-2 as a STAC item. Catalogues differ in whether the offset is still in the pixels, and in saying so."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.sensors.bands import Band
from landgauge.sensors.product import AbsentFile, assemble
from landgauge.sensors.scene import Scene
from landgauge.sensors.vendors.sentinel2 import (
    CHANNELS,
    FILL,
    FIRST_BASELINE_WITH_OFFSET,
    OFFSET,
    UNITS,
    finest,
    offset_note,
    scene_classes,
)

if TYPE_CHECKING:
    from landgauge.sensors.stac import Item

_SAMPLE_SIDE = 256
_DARKEST_RED = -0.02
_MOST_DARKER, _MOST_DARKER_AT_EARTH_SEARCH = 0.2, 0.02
"""Shares of the red band. Earth Search often says that it kept an offset that it removed, so it gets less credit."""


def describes(item: Item) -> bool:
    return bool(re.match(r"sentinel-?2", item.properties.platform or "", re.I) or re.match(r"S2[A-D]_", item.id))


def open_item(item: Item) -> Scene:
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


def _item_offset(item: Item, key: str) -> tuple[float, str]:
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


def _offset_is_gone(item: Item, bands: list[Band]) -> bool:
    """Taking it off twice puts vegetation and water far below zero, where real red never is."""
    red = next((band for band in bands if band.name == "red" and not isinstance(band.file, AbsentFile)), None)
    if red is None or not red.offset or red.file.uri.lower().endswith(".jp2"):  # JPEG 2000 files are ESA's own
        return False
    with red.file.dataset() as source:
        numbers = source.read(1, out_shape=tuple(min(side, _SAMPLE_SIDE) for side in source.shape))
    values = numbers[~np.isin(numbers, FILL)] * red.scale + red.offset
    most = _MOST_DARKER if item.properties.offset_removed is None else _MOST_DARKER_AT_EARTH_SEARCH
    return bool((values < _DARKEST_RED).sum() > most * values.size)
