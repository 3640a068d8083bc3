"""A STAC item whose assets have been downloaded, opened as a scene. Nothing is ever fetched.

An item is taken at its word, except for Sentinel-2's offset: catalogues differ in whether it is still in the pixels,
and in saying so. This module imports pydantic, so it is loaded only when a JSON file is met.
"""

import datetime as dt
import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, FiniteFloat, ValidationError

from landgauge.errors import LandgaugeError
from landgauge.inputs import RASTER_SUFFIXES
from landgauge.physics.variables import Unit
from landgauge.raster.file import RasterFile
from landgauge.sensors.conventions import interpret
from landgauge.sensors.dates import utc
from landgauge.sensors.filesystem import File
from landgauge.sensors.plain import band_names, declared_unit, open_layers
from landgauge.sensors.product import AbsentFile, Channel, assemble, parsing_as, read_bounded, wrong_kind_error
from landgauge.sensors.quality import QualityLayer
from landgauge.sensors.scene import BROAD_BANDS_NM, Band, Scene, bands_for, common_name
from landgauge.sensors.vendors import sentinel2

CATALOGUED = "STAC item"
"""The `sensor` of such a scene."""
PICTURES = {"thumbnail", "overview", "visual"}
"""The keys and roles of assets that are only for display."""
_KIND = "a STAC item"
_SAMPLE_SIDE = 256
_DARKEST_RED = -0.02
_MAX_DARKER = 0.2
_MAX_DARKER_AT_EARTH_SEARCH = 0.02
"""Fractions of the red band. Earth Search often says that it kept an offset that it removed, so it gets less credit."""


def _either(*keys: str, **limits: Any) -> Any:
    """Declare a field that STAC versions and catalogues spell in several ways."""
    return Field(None, validation_alias=AliasChoices(*keys), **limits)


class BandFields(BaseModel):
    """What an item may say of one band."""

    name: str | None = _either("eo:common_name", "common_name", "name")
    wavelength_um: FiniteFloat | None = _either("eo:center_wavelength", "center_wavelength")
    width_um: FiniteFloat | None = _either("eo:full_width_half_max", "full_width_half_max")
    scale: FiniteFloat | None = _either("raster:scale", "scale", gt=0)
    offset: FiniteFloat | None = _either("raster:offset", "offset")
    nodata: float | None = None
    unit: str | None = None


class StacAsset(BandFields):
    """One of an item's files."""

    href: str
    roles: list[str] = []
    bands: list[BandFields] = []
    eo_bands: list[BandFields] = Field([], alias="eo:bands")
    raster_bands: list[BandFields] = Field([], alias="raster:bands")

    @property
    def file_name(self) -> str:
        """The last part of the asset's address."""
        return PurePosixPath(unquote(self.href.partition("?")[0]).replace("\\", "/")).name

    def band(self, position: int = 0) -> BandFields:
        """Return all that the asset says of one band, wherever it says it."""
        entries = [listed[position] for listed in (self.eo_bands, self.raster_bands, self.bands) if listed[position:]]
        declared = {key: value for entry in (self, *entries) for key, value in entry if value is not None}
        return BandFields.model_construct(**declared)


class Properties(BaseModel):
    """The properties of an item that bear on reading it."""

    datetime: str | None = None
    start_datetime: str | None = None
    platform: str | None = _either("platform", "constellation")
    product_type: str | None = _either("s2:product_type", "product:type")
    baseline: FiniteFloat | None = _either("s2:processing_baseline", "sentinel:processing_baseline")
    processing_version: str | None = _either("processing:version")
    offset_removed: bool | None = _either("earthsearch:boa_offset_applied", "sentinel:boa_offset_applied")


class _Document(BaseModel):
    id: str
    properties: Properties
    assets: dict[str, StacAsset]


@dataclass(frozen=True, eq=False)
class StacItem:
    """An item, with those of its assets that are rasters."""

    file: File
    id: str
    properties: Properties
    acquired: dt.datetime
    rasters: dict[str, StacAsset]

    @cached_property
    def local(self) -> dict[str, File]:
        """The raster assets that are on this machine, by key."""
        located = {key: self._locate(key, asset) for key, asset in self.rasters.items()}
        return {key: file for key, file in located.items() if file}

    def require_local(self) -> None:
        """Refuse an item none of whose rasters has been downloaded."""
        if not self.local:
            examples = ", ".join(asset.file_name for asset in list(self.rasters.values())[:3]) or "it lists none"
            raise LandgaugeError(
                f"{self.file} is a STAC item, but none of its rasters is beside it ({examples}), and landgauge "
                "does not fetch them. Download them into the item's folder under their own names."
            )

    def _locate(self, key: str, asset: StacAsset) -> File | None:
        folder = self.file.folder
        name = asset.file_name
        scheme = urlsplit(asset.href).scheme
        path = unquote(asset.href).replace("\\", "/")
        if len(scheme) < 2 or scheme == "file":  # one letter is a Windows drive
            path = re.sub(r"^file://(/(?=[a-zA-Z]:))?", "", path)
            on_disk = folder.path / path
            found = folder.find(path)
            if found is None and on_disk.is_file():
                found = folder.at(on_disk.parent).find(on_disk.name)
            if found:
                return found
        by_key = key + PurePosixPath(name).suffix
        names = (f"{self.id}/{name}", f"{self.id}_{name}", name, f"{self.id}/{by_key}", f"{self.id}_{by_key}", by_key)
        return next(filter(None, map(folder.find, names)), None)


def read_item(file: File) -> StacItem | None:
    """Read a JSON file as an item, or return None if it is JSON of some other kind."""
    with parsing_as(file, _KIND):
        content = json.loads(read_bounded(file))
        if not (isinstance(content, dict) and content.get("type") == "Feature" and "stac_version" in content):
            return None
        try:
            document = _Document.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            raise wrong_kind_error(file, _KIND, f"at {'.'.join(map(str, first['loc']))}, {first['msg']}") from error
        properties = document.properties
        rasters = {
            key: asset
            for key, asset in document.assets.items()
            if asset.file_name.lower().endswith(RASTER_SUFFIXES) and urlsplit(asset.href).path
        }
        acquired = utc(properties.datetime or properties.start_datetime or "no datetime")
        return StacItem(file, document.id, properties, acquired, rasters)


def open_item(item: StacItem) -> Scene:
    """Open an item whose files no vendor's reader knows by name."""
    return _open_sentinel2(item) if _is_sentinel2(item) else _open_any_sensor(item)


def _open_any_sensor(item: StacItem) -> Scene:
    """Open an item by the names, scales and units that it declares for its assets."""
    bands: list[Band] = []
    masks: list[QualityLayer] = []
    units: dict[RasterFile, Unit] = {}
    for key, asset in item.rasters.items():
        if PICTURES & {key, *asset.roles} and len(item.rasters) > 1:
            continue
        if file := item.local.get(key):
            own = open_layers(file.raster, file.origin)
            if len(own.bands) > 1 or asset.band().name or common_name(key) in BROAD_BANDS_NM:
                labels = [key] if len(own.bands) == 1 else [band.name for band in own.bands]
                bands += [
                    _described(band, asset.band(band.index - 1), label)
                    for band, label in zip(own.bands, labels, strict=True)
                ]
                masks += own.quality
                declared = asset.band()
                layer = file.raster.header.bands[0]
                layer = replace(layer, scale=declared.scale or layer.scale, unit=declared.unit or layer.unit)
                units[file.raster] = declared_unit([layer])
        elif name := asset.band().name:
            bands.append(Channel(name).band(asset.file_name))
    if not bands:
        raise LandgaugeError(f"{item.file} names no spectral band among its assets. Name the image file itself.")
    bands = [replace(band, name=name) for band, name in zip(bands, band_names([b.name for b in bands]), strict=True)]
    deciding = [units[band.file] for band in (*bands_for("red", bands), *bands) if band.file in units]
    unit = next(iter(deciding), Unit.UNCALIBRATED)
    note = "Clouds are not masked, because landgauge does not know this sensor's masks."
    scene = assemble(item.file, CATALOGUED, unit, bands, item.acquired, quality=masks)
    scene = interpret(replace(scene, vendor_calibrated=False))
    return scene if scene.masks_clouds else replace(scene, notes=(*scene.notes, note))


def _described(band: Band, declared: BandFields, label: str) -> Band:
    return replace(
        band,
        name=declared.name or label,
        wavelength_nm=declared.wavelength_um * 1000 if declared.wavelength_um else band.wavelength_nm,
        width_nm=declared.width_um * 1000 if declared.width_um else band.width_nm,
        scale=declared.scale or band.scale,
        offset=band.offset if declared.offset is None else declared.offset,
        fill=() if declared.nodata is None else (declared.nodata,),
    )


def _is_sentinel2(item: StacItem) -> bool:
    return bool(re.match(r"sentinel-?2", item.properties.platform or "", re.I) or re.match(r"S2[A-D]_", item.id))


def _open_sentinel2(item: StacItem) -> Scene:
    level = "L1C" if "1C" in (item.properties.product_type or "") or "L1C" in item.id.upper() else "L2A"
    codes = {channel.name: code for code, channel in sentinel2.CHANNELS.items()}
    labels = [(codes.get(key.removesuffix("-jp2"), key), key) for key in item.rasters]
    keys = sentinel2.finest(labels) | sentinel2.finest((label, key) for label, key in labels if key in item.local)
    if not keys.keys() & sentinel2.CHANNELS.keys():
        raise LandgaugeError(f"{item.file} lists no Sentinel-2 band among its assets. Download the whole item again.")
    bands = []
    reason = ""
    for code, channel in sentinel2.CHANNELS.items():
        if key := keys.get(code):
            offset, reason = _item_offset(item, key)
            file = item.local.get(key) or item.rasters[key].file_name
            bands.append(
                channel.band(file, scale=item.rasters[key].band().scale or 1e-4, offset=offset, fill=sentinel2.FILL)
            )
    if _offset_is_gone(item, bands):
        reason = f"the item implies {bands[0].offset:g}, but the red band shows that the catalogue has removed it"
        bands = [replace(band, offset=0) for band in bands]
    notes = [sentinel2.offset_note(bands, reason)]
    quality = sentinel2.scene_classes(item.local.get(keys.get("SCL", "")))
    mask = item.rasters[keys["SCL"]].file_name if "SCL" in keys and not quality else None
    if "SCL" not in keys:
        notes.append("Clouds are not masked, because the item lists no scene classification.")
    sensor = f"Sentinel-2 {level}"
    return assemble(
        item.file,
        sensor,
        sentinel2.UNITS[level],
        bands,
        item.acquired,
        quality=quality or (),
        absent_mask=mask,
        notes=notes,
    )


def _item_offset(item: StacItem, key: str) -> tuple[float, str]:
    """Return the offset that is still in an asset's pixels, and how that is known."""
    asset = item.rasters[key]
    properties = item.properties
    # Earth Search removes it from its own COGs only, and goes on declaring it.
    if properties.offset_removed and not asset.file_name.lower().endswith(".jp2"):
        return 0, "the catalogue has already removed it"
    declared = asset.band().offset
    if declared is not None:
        return declared, "as the item declares"
    version = re.search(r"^(\d\d)\.\d\d |_N(\d\d)\d\d_", f"{properties.processing_version} {item.id}")
    baseline = properties.baseline or (int(version[1] or version[2]) if version else None)
    if baseline is None:
        raise LandgaugeError(
            f"{item.file} gives neither an offset nor a processing baseline, so its reflectance is unknown. "
            "Download the whole item again, or add s2:processing_baseline to its properties."
        )
    return sentinel2.OFFSET if baseline >= sentinel2.FIRST_BASELINE_WITH_OFFSET else 0, f"baseline {baseline:05.2f}"


def _offset_is_gone(item: StacItem, bands: list[Band]) -> bool:
    """Say whether the offset was already removed. Taken off twice, it puts red far below zero."""
    red = next((band for band in bands if band.name == "red" and not isinstance(band.file, AbsentFile)), None)
    if red is None or not red.offset or red.file.uri.lower().endswith(".jp2"):  # JPEG 2000 files are ESA's own
        return False
    with red.file.dataset() as source:
        numbers = source.read(1, out_shape=tuple(min(side, _SAMPLE_SIDE) for side in source.shape))
    values = numbers[~np.isin(numbers, sentinel2.FILL)] * red.scale + red.offset
    max_fraction = _MAX_DARKER if item.properties.offset_removed is None else _MAX_DARKER_AT_EARTH_SEARCH
    return bool((values < _DARKEST_RED).sum() > max_fraction * values.size)
