"""Airbus's SPOT 6 and 7, Pleiades 1A and 1B, and Pleiades Neo, in DIMAP version 2."""

import datetime as dt
from dataclasses import replace

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from landgauge.raster.grid import Grid
from landgauge.sensors.filesystem import File
from landgauge.sensors.product import (
    Channel,
    Metadata,
    ProductReader,
    TiledFile,
    VendorProduct,
    assemble,
    missing_file_error,
    read_metadata,
    read_outlines,
    reflectance_per_radiance,
    require_band_count,
    sun_sine,
)
from landgauge.sensors.quality import CLEAR, CLOUD, MISSING, PolygonQuality
from landgauge.sensors.scene import Band, Scene

_CHANNELS = {
    "SPOT 6/7": {
        "B0": Channel("blue", 485, 70),
        "B1": Channel("green", 560, 60),
        "B2": Channel("red", 660, 70),
        "B3": Channel("nir", 825, 130),
        "P": Channel("pan", 598, 295),
    },
    "Pleiades": {
        "B0": Channel("blue", 490, 120),
        "B1": Channel("green", 560, 120),
        "B2": Channel("red", 650, 120),
        "B3": Channel("nir", 840, 200),
        "P": Channel("pan", 650, 360),
    },
    "Pleiades Neo": {
        "DB": Channel("coastal", 436, 41),
        "B": Channel("blue", 483, 74),
        "G": Channel("green", 562, 58),
        "R": Channel("red", 655, 71),
        "RE": Channel("rededge1", 724, 53),
        "NIR": Channel("nir", 828, 120),
        "P": Channel("pan", 625, 350),
        "PAN": Channel("pan", 625, 350),
    },
}
_SENSORS = {"SPO": "SPOT 6/7", "PHR": "Pleiades", "PNE": "Pleiades Neo"}
_RADIANCES = ("BASIC", "RADIANCE", "LINEAR_STRETCH")


def _open(product: VendorProduct) -> Scene:
    document = product.need(r"^DIM_.*\.xml", f"DIM_{product.id}.XML")
    metadata = read_metadata(document, "DIMAP metadata", "Dimap_Document")
    if "_SEN_" in product.id.upper():
        raise LandgaugeError(
            f"{document} is in sensor geometry, not on a map grid. Order the ortho product, or orthorectify this one."
        )
    sensor = _SENSORS[product.id[:3].upper()]
    # Pleiades Neo splits its bands between RGB and NED files, each with its own tiles and order.
    groups = metadata.all("Data_Files")
    stored: dict[str, Band] = {}
    for group in groups if len(groups) > 1 else [metadata]:
        stored |= _stored_bands(product, group, _CHANNELS[sensor])
    image = next(iter(stored.values())).file
    acquired = metadata.time("IMAGING_DATE", "IMAGING_TIME")
    processing = metadata.text("RADIOMETRIC_PROCESSING")
    # Eight bits cannot hold ten-thousandths, so such reflectance needs a stated gain.
    has_scale = image.header.bands[0].dtype != "uint8" or bool(metadata.all("Band_Reflectance"))
    calibrated = processing in _RADIANCES or (processing == "REFLECTANCE" and has_scale)
    bands = []
    for code, band in stored.items():
        scale, offset = _calibration(metadata, processing, code, acquired) if calibrated else (1, 0)
        bands.append(replace(band, scale=scale, offset=offset))
    clouds = _mask(product, "CLD")
    notes = [] if clouds else ["Clouds are not masked, because the product has no CLD file in MASKS."]
    if processing == "REFLECTANCE" and calibrated:
        notes.append("Airbus has corrected this reflectance for Rayleigh scattering only.")
    unit = Unit.REFLECTANCE if calibrated else Unit.UNCALIBRATED
    return assemble(
        document,
        f"{sensor} {processing.lower().replace('_', ' ')}",
        Unit.TOP_OF_ATMOSPHERE if processing in _RADIANCES else unit,
        bands,
        acquired,
        quality=[*_outlines(_mask(product, "ROI"), image.grid, CLEAR, MISSING), *_outlines(clouds, image.grid)],
        notes=notes,
    )


def _stored_bands(product: VendorProduct, group: Metadata, channels: dict[str, Channel]) -> dict[str, Band]:
    """Return the uncalibrated bands of one set of tiles, by the vendor's codes."""
    tiles = [_tile(product, path) for path in group.all("Data_File/DATA_FILE_PATH")]
    if not tiles:
        raise group.invalid("it lists no image file")
    codes = _band_order(group, len(tiles[0].raster.header.bands))
    if unknown := set(codes) - channels.keys():
        raise group.invalid(f"it has a band {unknown.pop()}")
    require_band_count(tiles[0], len(codes))
    image = TiledFile([tile.raster for tile in tiles])
    return {code: replace(channels[code].band(tiles[0], index), file=image) for index, code in enumerate(codes, 1)}


def _tile(product: VendorProduct, path: Metadata) -> File:
    name = path.element.get("href", "")
    if file := product.folder.find(name):
        return file
    raise missing_file_error(product.folder, name)


def _band_order(metadata: Metadata, count: int) -> list[str]:
    if entries := metadata.all("Raster_Index"):
        # Some Pleiades Neo metadata numbers the NED file 4, 2, 3. Its listing is still in the file's order.
        if sorted(entry.number("BAND_INDEX") for entry in entries) == list(range(1, len(entries) + 1)):
            entries.sort(key=lambda entry: entry.number("BAND_INDEX"))
        return [entry.text("BAND_ID") for entry in entries]
    if count == 1:
        return ["P"]
    display = metadata.one("Band_Display_Order")
    codes = [display.get(f"{colour}_CHANNEL") for colour in ("RED", "GREEN", "BLUE", "ALPHA")]
    return [code for code in codes if code]


def _calibration(metadata: Metadata, processing: str, code: str, day: dt.date) -> tuple[float, float]:
    """Return a band's scale and offset to reflectance. The vendor's gains are divisors."""
    if processing == "REFLECTANCE":
        stated = metadata.all(f"Band_Reflectance[BAND_ID='{code}']")
        return (1 / stated[0].number("GAIN", above=0), stated[0].number("BIAS")) if stated else (1e-4, 0)
    radiance = metadata.one(f"Band_Radiance[BAND_ID='{code}']")
    irradiance = metadata.one(f"Band_Solar_Irradiance[BAND_ID='{code}']").number("VALUE", above=0)
    places = metadata.all("Located_Geometric_Values")
    centre = next((place for place in places if place.get("LOCATION_TYPE").lower() == "center"), metadata)
    factor = reflectance_per_radiance(irradiance, sun_sine(centre), day)
    return factor / radiance.number("GAIN", above=0), factor * radiance.number("BIAS")


def _mask(product: VendorProduct, kind: str) -> File | None:
    """Find a mask. After the product's id, its name may have a number, `_MSK`, both or neither."""
    folders = filter(None, (product.folder.subfolder("MASKS"), product.folder))
    starts = (f"{kind}_{product.id}.", f"{kind}_{product.id}_")
    files = (file for folder in folders for start in starts for file in folder.starting_with(start))
    return next((file for file in files if file.suffix == ".gml"), None)


def _outlines(file: File | None, grid: Grid, inside: int = CLOUD, outside: int = CLEAR) -> list[PolygonQuality]:
    return read_outlines(file, grid, inside=inside, outside=outside) if file else []


READER = ProductReader(
    r"(DIM|IMG)_(?P<id>(PHR1[AB]|SPOT[67]|PNEO\d)_.+?)((_RGBN?|_NED|_NRG|_P)?_R\d+C\d+\.(jp2|tif)|(?<!\.aux)\.xml)",
    _open,
)
