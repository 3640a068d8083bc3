"""EO-1 Hyperion L1T and L1GST: radiance in one file for each band, read as top-of-atmosphere reflectance."""

import csv
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from landgauge.physics.variables import Unit
from landgauge.sensors.dates import time_as
from landgauge.sensors.product import (
    Channel,
    ProductReader,
    VendorProduct,
    assemble,
    read_metadata,
    reflectance_per_radiance,
    sun_sine,
)
from landgauge.sensors.scene import Scene

DIVISORS = {"VNIR": 40, "SWIR": 80}
"""Stored numbers for each unit of radiance, where no metadata file says otherwise."""


class HyperionBand(NamedTuple):
    """A row of the table of the 242 bands."""

    number: int
    wavelength_nm: float
    width_nm: float
    detector: str
    calibrated: bool
    kept: bool
    """Among the 155 bands of the ChronoEarth archive."""
    irradiance: float
    """Of the sun at 1 AU, in W/(m2 um); 0 where USGS gives none."""

    @property
    def name(self) -> str:
        """The band's name in a scene."""
        return f"band{self.number}"


@cache
def band_table() -> tuple[HyperionBand, ...]:
    """Return the table of Hyperion's bands, which is read once."""
    lines = Path(__file__).with_name("hyperion_bands.csv").read_text("ascii").splitlines()
    _, *rows = csv.reader(line for line in lines if not line.startswith("#"))
    return tuple(
        HyperionBand(int(number), float(centre), float(width), detector, calibrated == "1", kept == "1", float(sun))
        for number, centre, width, detector, calibrated, kept, sun in rows
    )


def _open(product: VendorProduct) -> Scene:
    file = product.need(r"_MTL\w*\.txt", f"{product.id}_MTL_L1T.TXT")
    metadata = read_metadata(file, "Hyperion metadata", "L1_METADATA_FILE")
    instrument = metadata.text("SENSOR_ID")
    if instrument != "HYPERION":
        raise metadata.invalid(f"its sensor is {instrument}")
    level = metadata.text("PRODUCT_TYPE")
    acquired = time_as(metadata.get("START_TIME"), "%Y %j %H:%M:%S") or metadata.time("ACQUISITION_DATE").date()
    sun = sun_sine(metadata)
    divisors = {name: metadata.number(f"SCALING_FACTOR_{name}", above=0) for name in DIVISORS}
    images = {}
    for image in product.files:
        if found := re.search(r"_B(\d{3})", image.name, re.I):
            images[int(found[1])] = image
    bands = [
        replace(
            Channel(band.name, band.wavelength_nm, band.width_nm).band(
                images.get(band.number) or f"{product.id}_B{band.number:03}_{level}.TIF",
                scale=reflectance_per_radiance(band.irradiance, sun, acquired) / divisors[band.detector],
            ),
            radiance_scale=1 / divisors[band.detector],
        )
        for band in band_table()
        if band.calibrated
    ]
    notes = ["Clouds are not masked, because Hyperion has no cloud mask."]
    if level != "L1T":
        notes.append(f"{level} has no ground control, so it may not line up with other scenes.")
    # A weak band can be 0 over real ground, so fill is where every band is.
    scene = assemble(file, f"Hyperion {level}", Unit.TOP_OF_ATMOSPHERE, bands, acquired, notes=notes)
    kept = tuple(tuple(band.name for band in band_table() if band.kept and band.detector == name) for name in DIVISORS)
    return replace(scene, detectors=kept, named_day=scene.date)


READER = ProductReader(r"(?P<id>EO1H\d{16}[A-Z0-9]{2})(_\w{3}_\d\d)?_(B\d{3}(_L1\w+)?\.tiff?|MTL(_L1\w+)?\.txt)", _open)
