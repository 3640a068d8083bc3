"""Landsat 4 to 9, Collection 2, Level 1 and Level 2."""

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from landgauge.sensors.dates import date_in_text
from landgauge.sensors.product import (
    Channel,
    Metadata,
    ProductReader,
    VendorProduct,
    assemble,
    missing_file_error,
    read_metadata,
    sun_sine,
)
from landgauge.sensors.quality import MASK_BANDS, QualityBand
from landgauge.sensors.scene import Scene

_TM = {
    1: Channel("blue", 485, 70),
    2: Channel("green", 560, 80),
    3: Channel("red", 660, 60),
    4: Channel("nir", 830, 140),
    5: Channel("swir16", 1650, 200),
    7: Channel("swir22", 2215, 270),
}
_ETM = _TM | {4: Channel("nir", 835, 130), 7: Channel("swir22", 2220, 260)}
_OLI = {
    1: Channel("coastal", 443, 16),
    2: Channel("blue", 482, 60),
    3: Channel("green", 561, 57),
    4: Channel("red", 655, 37),
    5: Channel("nir", 865, 28),
    6: Channel("swir16", 1609, 85),
    7: Channel("swir22", 2201, 187),
}
OLI_L1 = _OLI | {9: Channel("cirrus", 1373, 20)}
INSTRUMENTS = {
    **dict.fromkeys(("LT04", "LT05"), ("TM", _TM, _TM)),
    "LE07": ("ETM+", _ETM, _ETM),
    **dict.fromkeys(("LC08", "LC09", "LO08", "LO09"), ("OLI", OLI_L1, _OLI)),
}
"""The instrument's name and its channels at Level 1 and at Level 2."""

_LEVEL2_SCALE = 2.75e-5
_LEVEL2_OFFSET = -0.2


def _open(product: VendorProduct) -> Scene:
    satellite, processing, _, day, _, collection, _ = product.id.upper().split("_")
    if satellite not in INSTRUMENTS or collection != "02":
        raise LandgaugeError(
            f"{product.files[0]} is not from TM, ETM+ or OLI in Collection 2, the Landsat products that landgauge "
            "reads. Download the scene from that collection."
        )
    level = int(processing[1])
    instrument, *channels = INSTRUMENTS[satellite]
    mtl = product.find(r"_MTL\.(txt|xml|json)")
    metadata = read_metadata(mtl, "Landsat Collection 2 metadata", "LANDSAT_METADATA_FILE") if mtl else None
    if metadata:
        described = metadata.text("PRODUCT_CONTENTS/LANDSAT_PRODUCT_ID")
        if described != product.id.upper():
            raise metadata.invalid(f"it describes another scene, {described}")
    if level == 1 and not metadata:
        raise missing_file_error(product.folder, f"{product.id}_MTL.txt", "which calibrates its bands")
    bands = []
    for number, channel in channels[level - 1].items():
        ending = f"_B{number}" if level == 1 else f"_SR_B{number}"
        scale, offset = _calibration(metadata, level, number) if metadata else (_LEVEL2_SCALE, _LEVEL2_OFFSET)
        file = product.find(rf"{product.id}{ending}\.tiff?") or f"{product.id}{ending}.TIF"  # not the gap mask, _GM_B4
        bands.append(channel.band(file, scale=scale, offset=offset, fill=(0,)))
    flags = product.find(r"_QA_PIXEL\.tiff?")
    return assemble(
        mtl or product.files[0],
        f"Landsat {instrument} L{level}",
        Unit.TOP_OF_ATMOSPHERE if level == 1 else Unit.SURFACE,
        bands,
        metadata.time("DATE_ACQUIRED", "SCENE_CENTER_TIME") if metadata else date_in_text(day),
        quality=[QualityBand(flags.raster, 1, *MASK_BANDS["qa_pixel"])] if flags else (),
        absent_mask=None if flags else f"{product.id}_QA_PIXEL.TIF",
    )


def _calibration(metadata: Metadata, level: int, number: int) -> tuple[float, float]:
    """Return a band's scale and offset. A Level 2 file has the groups of both levels, with the same keys in each."""
    group = metadata.one("LEVEL1_RADIOMETRIC_RESCALING" if level == 1 else "LEVEL2_SURFACE_REFLECTANCE_PARAMETERS")
    sun = sun_sine(metadata) if level == 1 else 1
    scale = group.number(f"REFLECTANCE_MULT_BAND_{number}", above=0)
    return scale / sun, group.number(f"REFLECTANCE_ADD_BAND_{number}") / sun


READER = ProductReader(
    r"(?P<id>L[COTEM]0\d_L[12][A-Z]{2}_\d{6}_\d{8}_\d{8}_\d\d_(T1|T2|RT))"
    r"(_(MTL|ANG)\.(txt|xml|json)|(_S[RT])?_stac\.json"
    r"|(_B\d+(_VCID_\d)?|_(SR|ST|QA|GM)_\w+|_[SV][AZ]A|_B?QA|_QB|_TIR|_REFL)\.tiff?)",
    _open,
)
