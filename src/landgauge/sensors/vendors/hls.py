"""Harmonized Landsat and Sentinel-2, version 2: L30 and S30."""

import re

from landgauge.physics.variables import Unit
from landgauge.sensors.dates import time_as
from landgauge.sensors.product import ProductReader, VendorProduct, assemble
from landgauge.sensors.quality import MASK_BANDS, QualityBand
from landgauge.sensors.scene import Scene
from landgauge.sensors.vendors import landsat, sentinel2

_CHANNELS = {
    "L30": {f"B{number:02}": channel for number, channel in landsat.OLI_L1.items()},
    # B8A is the near-infrared that HLS adjusts to match Landsat's.
    "S30": sentinel2.CHANNELS
    | {
        "B08": sentinel2.CHANNELS["B08"]._replace(name="nir_broad"),
        "B8A": sentinel2.CHANNELS["B8A"]._replace(name="nir"),
    },
}
_FILL = (-9999, -32768)  # real granules hold both


def _open(product: VendorProduct) -> Scene:
    _, kind, _, stamp = product.id.upper().split(".")[:4]
    bands = [
        channel.band(product.find(re.escape(f".{code}.tif")) or f"{product.id}.{code}.tif", scale=1e-4, fill=_FILL)
        for code, channel in _CHANNELS[kind].items()
    ]
    flags = product.find(r"\.Fmask\.tif")
    return assemble(
        product.files[0],
        f"HLS {kind}",
        Unit.SURFACE,
        bands,
        time_as(stamp, "%Y%jT%H%M%S"),
        quality=[QualityBand(flags.raster, 1, *MASK_BANDS["fmask"])] if flags else (),
        absent_mask=None if flags else f"{product.id}.Fmask.tif",
    )


READER = ProductReader(
    r"(?P<id>HLS\.[LS]30\.T\w{5}\.\d{7}T\d{6}\.v2\.\d)(\.(B\d\d|B8A|Fmask|[SV][AZ]A)\.tif|\.cmr\.xml|_stac\.json)",
    _open,
)
