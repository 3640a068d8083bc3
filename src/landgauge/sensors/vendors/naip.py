"""NAIP aerial photographs: 8-bit display values, with no calibration."""

from landgauge.physics.variables import Unit
from landgauge.sensors.checks import alpha_mask
from landgauge.sensors.dates import date_in_text
from landgauge.sensors.product import Channel, ProductReader, VendorProduct, assemble, require_band_count
from landgauge.sensors.scene import Scene

# Nominal: the camera differs between states and years.
_CHANNELS = (Channel("red", 635, 60), Channel("green", 560, 60), Channel("blue", 460, 70), Channel("nir", 860, 60))


def _open(product: VendorProduct) -> Scene:
    image = product.need(r"\.(tiff?|jp2)", f"{product.id}.tif")
    count = require_band_count(image, 3, 4)
    alpha = alpha_mask(image.raster)  # a three-band image gains one when it is warped
    bands = [channel.band(image, index) for index, channel in enumerate(_CHANNELS[: 3 if alpha else count], 1)]
    day = date_in_text(product.id[-8:])
    return assemble(image, "NAIP", Unit.UNCALIBRATED, bands, day, quality=[alpha] if alpha else [])


READER = ProductReader(
    r"([a-z]{2}_)?(?P<id>[mn]_\d{7}_[ns][ew]_\d\d?_(\d{1,3}|h|\.6)_\d{8})(_\d{8})?\.(tiff?|jp2|xml|txt)", _open
)
