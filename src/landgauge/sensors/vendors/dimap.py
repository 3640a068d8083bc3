"""SPOT 6 and 7 and Pleiades 1A and 1B, in DIMAP version 2."""

import datetime as dt
from dataclasses import replace

from landgauge.errors import LandgaugeError
from landgauge.physics.units import Unit
from landgauge.raster.grid import Grid
from landgauge.sensors.folders import File
from landgauge.sensors.metadata import Metadata, read_metadata
from landgauge.sensors.outlines import Outlines, read_outlines
from landgauge.sensors.product import (
    Channel,
    Product,
    Reader,
    assemble,
    lacking,
    reflectance_per_radiance,
    require_band_count,
    sun_height,
)
from landgauge.sensors.quality import CLEAR, CLOUD, MISSING
from landgauge.sensors.scene import Scene
from landgauge.sensors.tiled import TiledFile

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
}
_RADIANCES = ("BASIC", "RADIANCE", "LINEAR_STRETCH")


def _open(product: Product) -> Scene:
    document = product.need(r"^DIM_.*\.xml", f"DIM_{product.id}.XML")
    metadata = read_metadata(document, "DIMAP metadata", "Dimap_Document")
    if product.id.upper().startswith("PNEO"):
        raise LandgaugeError(
            f"{document} is from Pleiades Neo, which landgauge has no reader for. "
            "Stack its bands into one raster, and give --bands and --scale."
        )
    if "_SEN_" in product.id.upper():
        raise LandgaugeError(
            f"{document} is in sensor geometry, not on a map grid. Order the ortho product, or orthorectify this one."
        )
    tiles = [_tile(product, path) for path in metadata.all("Data_File/DATA_FILE_PATH")]
    if not tiles:
        raise metadata.invalid("it lists no image file")
    sensor = "SPOT 6/7" if product.id.upper().startswith("S") else "Pleiades"
    codes = _band_order(metadata, len(tiles[0].raster.header.bands))
    if unknown := set(codes) - _CHANNELS[sensor].keys():
        raise metadata.invalid(f"it has a band {unknown.pop()}")
    require_band_count(tiles[0], len(codes))
    image = TiledFile([tile.raster for tile in tiles])
    acquired = metadata.time("IMAGING_DATE", "IMAGING_TIME")
    processing = metadata.text("RADIOMETRIC_PROCESSING")
    # Eight bits cannot hold ten-thousandths, so such reflectance needs a stated gain.
    has_scale = image.header.bands[0].dtype != "uint8" or bool(metadata.all("Band_Reflectance"))
    calibrated = processing in _RADIANCES or (processing == "REFLECTANCE" and has_scale)
    bands = []
    for index, code in enumerate(codes, 1):
        scale, offset = _calibration(metadata, processing, code, acquired) if calibrated else (1, 0)
        band = _CHANNELS[sensor][code].band(tiles[0], index, scale=scale, offset=offset)
        bands.append(replace(band, file=image))
    clouds = _mask(product, "CLD")
    notes = [] if clouds else ["Clouds are not masked, because the product has no CLD file in MASKS."]
    if processing == "REFLECTANCE" and calibrated:
        notes.append("Airbus has corrected this reflectance for Rayleigh scattering only.")
    return assemble(
        document,
        f"{sensor} {processing.lower().replace('_', ' ')}",
        Unit.TOP_OF_ATMOSPHERE if processing in _RADIANCES else Unit.REFLECTANCE if calibrated else Unit.UNCALIBRATED,
        bands,
        acquired,
        quality=[*_outlines(_mask(product, "ROI"), image.grid, CLEAR, MISSING), *_outlines(clouds, image.grid)],
        joint_fill=0,
        notes=notes,
    )


def _tile(product: Product, path: Metadata) -> File:
    name = path.element.get("href", "")
    if file := product.folder.find(name):
        return file
    raise lacking(product.folder, name)


def _band_order(metadata: Metadata, count: int) -> list[str]:
    if indexed := metadata.all("Raster_Index"):
        return [entry.text("BAND_ID") for entry in sorted(indexed, key=lambda entry: entry.number("BAND_INDEX"))]
    if count == 1:
        return ["P"]
    display = metadata.one("Band_Display_Order")
    return [code for colour in ("RED", "GREEN", "BLUE", "ALPHA") if (code := display.get(f"{colour}_CHANNEL"))]


def _calibration(metadata: Metadata, processing: str, code: str, day: dt.date) -> tuple[float, float]:
    """The vendor's gains are divisors."""
    if processing == "REFLECTANCE":
        stated = metadata.all(f"Band_Reflectance[BAND_ID='{code}']")
        return (1 / stated[0].number("GAIN", above=0), stated[0].number("BIAS")) if stated else (1e-4, 0)
    radiance = metadata.one(f"Band_Radiance[BAND_ID='{code}']")
    irradiance = metadata.one(f"Band_Solar_Irradiance[BAND_ID='{code}']").number("VALUE", above=0)
    places = metadata.all("Located_Geometric_Values")
    centre = next((place for place in places if place.get("LOCATION_TYPE").lower() == "center"), metadata)
    factor = reflectance_per_radiance(irradiance, sun_height(centre), day)
    return factor / radiance.number("GAIN", above=0), factor * radiance.number("BIAS")


def _mask(product: Product, kind: str) -> File | None:
    """SPOT numbers its masks, and Pleiades does not."""
    folders = filter(None, (product.folder.subfolder("MASKS"), product.folder))
    files = (file for folder in folders for file in folder.starting_with(f"{kind}_{product.id}_"))
    return next((file for file in files if file.suffix == ".gml"), None)


def _outlines(file: File | None, grid: Grid, inside: int = CLOUD, outside: int = CLEAR) -> list[Outlines]:
    return read_outlines(file, grid, inside=inside, outside=outside) if file else []


READER = Reader(
    r"(DIM|IMG)_(?P<id>(PHR1[AB]|SPOT[67]|PNEO\d)_.+?)((_RGB|_NED)?_R\d+C\d+\.(jp2|tif)|(?<!\.aux)\.xml)",
    _open,
)
