"""PlanetScope scenes that Planet's composite tool has joined into one image, with one cloud mask."""

import datetime as dt
import re
from dataclasses import replace

import numpy as np

from landgauge.physics.variables import Unit
from landgauge.sensors.dates import date_in_text, utc
from landgauge.sensors.filesystem import File
from landgauge.sensors.product import ProductReader, VendorProduct, assemble, claiming, read_bounded
from landgauge.sensors.scene import Scene
from landgauge.sensors.vendors import planetscope

_IMAGE = rf"composite{planetscope.OPTIONS}\.tif"
_REFLECTANCE_SCALE = 1e-4
_RADIANCE_SCALE = 0.01
_MAX_COEFFICIENT_SPREAD = 0.05
_MIN_BLUE_RADIANCE_COUNT = 1500  # 15 W/(m2 sr um): in daylight the air alone scatters more blue than this
_SAMPLE_SIDE = 256
# An order's folder is named after its bundle, such as `farm_psscene_analytic_8b_sr_udm2`.
_BUNDLE_IN_NAME = re.compile(r"psscene\w*?_(analytic\w*)", re.I)
_BUNDLE_IN_MANIFEST = re.compile(rb'"planet/bundle_type"\s*:\s*"(analytic\w*)"')


def _is_planets(product: VendorProduct) -> bool:
    """Anyone may call a file composite.tif, so Planet's is known by what lies beside it. Visual ones are 8-bit."""
    image = product.find(_IMAGE)
    metadata = product.find(r"\.json")
    is_order = planetscope.quality(product) or _sources(product) or (metadata and b"PSScene" in read_bounded(metadata))
    return bool(is_order) and (image is None or image.raster.header.bands[0].dtype != "uint8")


def _open(product: VendorProduct) -> Scene:
    image = product.need(_IMAGE, f"{product.id}.tif")
    sources = _sources(product)
    channels = planetscope.channels(image, sources)
    quality = planetscope.quality(product)
    days = sorted({day for source in sources if (day := date_in_text(source.id))})
    acquired = _acquired(product) or date_in_text(product.id) or (days[-1] if days else None)
    counts = assemble(
        image,
        f"PlanetScope {len(channels)}-band",
        Unit.UNCALIBRATED,
        [channel.band(image, index, fill=(0,)) for index, channel in enumerate(channels, 1)],
        acquired,
        quality=quality,
        absent_mask=None if quality else f"{product.id}_udm2.tif",
    )
    scene = _calibrated(counts, image, sources)
    if len(days) > 1:
        note = f"{image} joins scenes from {days[0]} to {days[-1]}, and is dated {scene.date}."
        return replace(scene, notes=(*scene.notes, note))
    return scene


def _sources(product: VendorProduct) -> list[VendorProduct]:
    """Return the scenes that went into the composite, of which the order holds only the metadata."""
    by_id: dict[str, VendorProduct] = {}
    for file in product.folder.files:
        if match := re.fullmatch(planetscope.READER.pattern, file.name, re.I):
            by_id.setdefault(match["id"], VendorProduct(planetscope.READER, product.folder, match["id"])).files.append(
                file
            )
    sources = [source for source in by_id.values() if not source.find(r"\.tif")]
    if strip_day := date_in_text(product.id):  # an order may hold one composite for each strip
        return [source for source in sources if date_in_text(source.id) == strip_day]
    return sources


def _acquired(product: VendorProduct) -> dt.date | None:
    """Return the day alone, so that composites of one time, which all have one name, stay distinct scenes."""
    file = product.find(r"_metadata\.json")
    if not file or not (match := re.search(rb'"acquired"\s*:\s*"([^"]+)"', read_bounded(file))):
        return None
    with claiming(file, "the metadata of a Planet composite"):
        return utc(match[1].decode()).date()


def _calibrated(counts: Scene, image: File, sources: list[VendorProduct]) -> Scene:
    """Scale the counts. Neither a composite's name nor its metadata says whether they are reflectance or radiance."""
    bundle = _bundle(image)
    reflectance = [_REFLECTANCE_SCALE] * len(counts.bands)
    if "_sr" in bundle or "atmospheric_correction" in image.raster.header.tags.get("TIFFTAG_IMAGEDESCRIPTION", ""):
        return _scaled(counts, reflectance, Unit.SURFACE, "SR")
    if any("_toar" in file.name.lower() for source in sources for file in source.files):
        return _scaled(counts, reflectance, Unit.TOP_OF_ATMOSPHERE, "TOA")
    if bundle:
        return _from_radiance(counts, image, sources)
    if _is_too_dark_for_radiance(counts):
        note = f"{image} was read as reflectance x 10,000, since its blue band is too dark to be radiance."
        return _scaled(counts, reflectance, Unit.SURFACE, "SR", note)
    note = (
        f"Nothing says whether {image} holds reflectance or radiance. Keep the order's manifest.json with it, "
        "or for surface reflectance pass --scale 0.0001."
    )
    return replace(counts, notes=(*counts.notes, note))


def _bundle(image: File) -> str:
    """Return the name of the bundle that was ordered, in lower case, or nothing if it is unknown or mixed."""
    manifest = image.folder.find("manifest.json") or image.folder.find("../manifest.json")
    bundles = set(_BUNDLE_IN_MANIFEST.findall(read_bounded(manifest))) if manifest else set()
    if len(bundles) == 1:
        return str(bundles.pop().decode())
    named = _BUNDLE_IN_NAME.findall("/".join(image.path.absolute().parts[-4:]))
    return str(named[-1].lower()) if named else ""


def _from_radiance(counts: Scene, image: File, sources: list[VendorProduct]) -> Scene:
    """Each source scene has its own factors to reflectance, and the composite does not say which pixel is whose."""
    count = len(counts.bands)
    if sources and all(source.find(r"\.xml") for source in sources):
        coefficients = np.array([planetscope.coefficients(source, count) for source in sources])
        mean = coefficients.mean(axis=0)
        spread = np.abs(coefficients / mean - 1).max()
        if spread <= _MAX_COEFFICIENT_SPREAD:
            note = f"{image} is calibrated by the mean of its scenes' factors, which differ from it by {spread:.1%}."
            return _scaled(counts, mean.tolist(), Unit.TOP_OF_ATMOSPHERE, "TOA", note)
    note = f"{image} stays radiance, since no one calibration fits its scenes. Order surface reflectance."
    return _scaled(counts, [_RADIANCE_SCALE] * count, Unit.RADIANCE, "radiance", note)


def _is_too_dark_for_radiance(counts: Scene) -> bool:
    height = min(counts.grid.height, _SAMPLE_SIDE)
    width = min(counts.grid.width, _SAMPLE_SIDE)
    centre = ((counts.grid.height - height) // 2, (counts.grid.width - width) // 2, height, width)
    blue = counts.read("blue", centre)
    clear = blue[np.isfinite(blue)]
    return bool(clear.size) and float(np.median(clear)) < _MIN_BLUE_RADIANCE_COUNT


def _scaled(counts: Scene, scales: list[float], unit: Unit, level: str, *notes: str) -> Scene:
    bands = tuple(replace(band, scale=scale) for band, scale in zip(counts.bands, scales, strict=True))
    return replace(counts, sensor=f"{counts.sensor} {level}", bands=bands, unit=unit, notes=(*counts.notes, *notes))


READER = ProductReader(
    rf"(?P<id>(.+_)?composite)((_udm2?)?{planetscope.OPTIONS}\.tif|_metadata\.json)",
    _open,
    claims=_is_planets,
)
