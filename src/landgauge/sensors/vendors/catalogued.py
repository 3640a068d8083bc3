"""A STAC item of any other sensor, taken at its own word."""

from dataclasses import replace
from typing import TYPE_CHECKING

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from landgauge.raster.file import RasterFile
from landgauge.sensors.conventions import interpret
from landgauge.sensors.plain import band_names, open_layers, stated_unit
from landgauge.sensors.product import Channel, assemble
from landgauge.sensors.quality import QualityLayer
from landgauge.sensors.scene import BROAD_BANDS_NM, Band, Scene, bands_for, common_name

if TYPE_CHECKING:
    from landgauge.sensors.vendors.stac_item import BandFields, StacItem

CATALOGUED = "STAC item"
"""The `sensor` of such a scene."""
PICTURES = {"thumbnail", "overview", "visual"}


def open_item(item: StacItem) -> Scene:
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
                stated, layer = asset.band(), file.raster.header.bands[0]
                layer = replace(layer, scale=stated.scale or layer.scale, unit=stated.unit or layer.unit)
                units[file.raster] = stated_unit([layer])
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


def _described(band: Band, stated: BandFields, label: str) -> Band:
    return replace(
        band,
        name=stated.name or label,
        wavelength_nm=stated.wavelength_um * 1000 if stated.wavelength_um else band.wavelength_nm,
        width_nm=stated.width_um * 1000 if stated.width_um else band.width_nm,
        scale=stated.scale or band.scale,
        offset=band.offset if stated.offset is None else stated.offset,
        fill=() if stated.nodata is None else (stated.nodata,),
    )
