"""PlanetScope ortho scenes of 4 or 8 bands, one by one or joined into one image by Planet's composite tool."""

import datetime as dt
import re
from dataclasses import replace

import numpy as np

from landgauge.physics.variables import Unit
from landgauge.sensors.dates import date_in_text, dates_in_text, time_as, utc
from landgauge.sensors.filesystem import File
from landgauge.sensors.product import (
    Channel,
    Metadata,
    NoImageError,
    ProductReader,
    VendorProduct,
    assemble,
    missing_file_error,
    parsing_as,
    read_bounded,
    read_metadata,
    require_band_count,
)
from landgauge.sensors.quality import Flagged, QualityBand
from landgauge.sensors.scene import Scene

_EIGHT = (
    Channel("coastal", 443, 20),
    Channel("blue", 490, 50),
    Channel("green_i", 531, 36),
    Channel("green", 565, 36),
    Channel("yellow", 610, 20),
    Channel("red", 665, 31),
    Channel("rededge1", 705, 15),
    Channel("nir", 865, 40),
)
_FOUR = tuple(_EIGHT[position] for position in (1, 3, 5, 7))
_FIRST_DOVES = (Channel("blue", 485, 60), Channel("green", 545, 90), Channel("red", 630, 80), Channel("nir", 820, 80))
_OPTIONS = r"(_8b|_harmonized|_toar|_clip|_file_format|_reproject)*"
_FIRST_UDM2_MONTH = "201808"
_COMPOSITE_IMAGE = rf"composite{_OPTIONS}\.tif"
_REFLECTANCE_SCALE = 1e-4
_RADIANCE_SCALE = 0.01
_MAX_COEFFICIENT_SPREAD = 0.05
_MIN_BLUE_RADIANCE_COUNT = 1500  # 15 W/(m2 sr um): in daylight the air alone scatters more blue than this
_SAMPLE_SIDE = 256
# An order's folder is named after its bundle, such as `farm_psscene_analytic_8b_sr_udm2`.
_BUNDLE_IN_NAME = re.compile(r"psscene\w*?_(analytic\w*)", re.I)
_BUNDLE_IN_MANIFEST = re.compile(rb'"planet/bundle_type"\s*:\s*"(analytic\w*)"')


def _open_scene(product: VendorProduct) -> Scene:
    image = _image(product)
    layout = _channels(image, [product])
    count = len(layout)
    is_surface = "_sr" in image.name.lower()
    scales = (
        [_REFLECTANCE_SCALE] * count if is_surface or "_toar" in image.name.lower() else _coefficients(product, count)
    )
    masks = _quality(product)
    mask = "udm2" if product.id >= _FIRST_UDM2_MONTH else "AnalyticMS_DN_udm"
    return assemble(
        image,
        f"PlanetScope {count}-band {'SR' if is_surface else 'TOA'}",
        Unit.SURFACE if is_surface else Unit.TOP_OF_ATMOSPHERE,
        [
            channel.band(image, index, scale=scale, fill=(0,))
            for index, (channel, scale) in enumerate(zip(layout, scales, strict=True), 1)
        ],
        time_as(product.id[:15], "%Y%m%d_%H%M%S"),
        quality=masks,
        absent_mask=None if masks else f"{product.id}_3B_{mask}.tif",
    )


def _image(product: VendorProduct) -> File:
    """Return the image that the user named, or else surface reflectance before radiance."""
    images = [file for file in product.files if re.search(rf"AnalyticMS(_SR)?{_OPTIONS}\.tif$", file.name, re.I)]
    images.sort(key=lambda file: (file not in product.named, "_sr" not in file.name.lower()))
    if not images:
        consequence = "and a Visual file is only a picture" if product.find(rf"Visual{_OPTIONS}\.tif") else ""
        raise NoImageError(str(missing_file_error(product.folder, f"{product.id}_3B_AnalyticMS_SR.tif", consequence)))
    return images[0]


def is_composited(product: VendorProduct) -> bool:
    """Say whether this is only the metadata of a scene that went into a composite beside it."""
    if product.reader is not SCENE_READER or product.find(r"\.tif"):
        return False
    return any(re.search(rf"composite{_OPTIONS}\.tif$", file.name, re.I) for file in product.folder.files)


def _channels(image: File, sources: list[VendorProduct]) -> tuple[Channel, ...]:
    """Return the bands of an image that was made from these scenes."""
    if require_band_count(image, 4, 8) == 8:
        return _EIGHT
    return _FIRST_DOVES if sources and all(map(_is_first_dove, sources)) else _FOUR


def _is_first_dove(product: VendorProduct) -> bool:
    """Say whether the scene is from PS2, whose bands are wider than its successors'. Only the XML names it."""
    file = product.find(r"\.xml")
    return file is not None and _metadata(file).get("Instrument/shortName") == "PS2"


def _metadata(file: File) -> Metadata:
    return read_metadata(file, "PlanetScope metadata", "EarthObservation")


def _coefficients(product: VendorProduct, count: int) -> list[float]:
    """Return each band's factor from stored radiance to top-of-atmosphere reflectance."""
    stem = "AnalyticMS_8b_metadata" if count == 8 else "AnalyticMS_metadata"
    file = product.need(rf"{stem}{_OPTIONS}\.xml", f"{product.id}_3B_{stem}.xml")
    metadata = _metadata(file)
    by_number = {entry.number("bandNumber"): entry for entry in metadata.all("bandSpecificMetadata")}
    if by_number.keys() != set(range(1, count + 1)):
        raise metadata.invalid(f"it calibrates {len(by_number)} bands, and the image has {count}")
    return [by_number[number].number("reflectanceCoefficient", above=0) for number in sorted(by_number)]


def _quality(product: VendorProduct) -> list[QualityBand]:
    """Return the layers of the UDM2, or else of the older UDM."""
    if mask := product.find(rf"_udm2{_OPTIONS}\.tif"):
        require_band_count(mask, 8)
        marked = Flagged((1,))
        return [
            QualityBand(mask.raster, 1, missing=Flagged((0,))),  # not clear, which also covers snow and haze
            *(QualityBand(mask.raster, index, cloud=marked) for index in (3, 5, 6)),  # shadow, heavy haze, cloud
        ]
    if mask := product.find(rf"_udm{_OPTIONS}\.tif"):
        return [QualityBand(mask.raster, 1, Flagged(bits=(0, 2, 3, 4, 5, 6)), Flagged(bits=(1,)))]
    return []


def _is_planet_composite(product: VendorProduct) -> bool:
    """Anyone may call a file composite.tif, so Planet's is known by what lies beside it. Visual ones are 8-bit."""
    image = product.find(_COMPOSITE_IMAGE)
    metadata = product.find(r"\.json")
    is_order = _quality(product) or _sources(product) or (metadata and b"PSScene" in read_bounded(metadata))
    return bool(is_order) and (image is None or image.raster.header.bands[0].dtype != "uint8")


def _open_composite(product: VendorProduct) -> Scene:
    image = product.need(_COMPOSITE_IMAGE, f"{product.id}.tif")
    sources = _sources(product)
    channels = _channels(image, sources)
    quality = _quality(product)
    days = sorted({day for source in sources for day in dates_in_text(source.id)[:1]})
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
        if match := re.fullmatch(SCENE_READER.pattern, file.name, re.I):
            source = by_id.setdefault(match["id"], VendorProduct(SCENE_READER, product.folder, match["id"]))
            source.files.append(file)
    sources = [source for source in by_id.values() if not source.find(r"\.tif")]
    if strip_day := date_in_text(product.id):  # an order may hold one composite for each strip
        return [source for source in sources if date_in_text(source.id) == strip_day]
    return sources


def _acquired(product: VendorProduct) -> dt.date | None:
    """Return the day alone, so that composites of one time, which all have one name, stay distinct scenes."""
    file = product.find(r"_metadata\.json")
    if file is None:
        return None
    match = re.search(rb'"acquired"\s*:\s*"([^"]+)"', read_bounded(file))
    if match is None:
        return None
    with parsing_as(file, "the metadata of a Planet composite"):
        return utc(match[1].decode()).date()


def _calibrated(counts: Scene, image: File, sources: list[VendorProduct]) -> Scene:
    """Scale the counts. Neither a composite's name nor its metadata says whether they are reflectance or radiance."""
    bundle = _bundle(image)
    reflectance = [_REFLECTANCE_SCALE] * len(counts.bands)
    if "_sr" in bundle or "atmospheric_correction" in image.raster.header.tags.get(
        "TIFFTAG_COMPOSITE_IMAGEDESCRIPTION", ""
    ):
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
        coefficients = np.array([_coefficients(source, count) for source in sources])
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


COMPOSITE_READER = ProductReader(
    rf"(?P<id>(.+_)?composite)((_udm2?)?{_OPTIONS}\.tif|_metadata\.json)",
    _open_composite,
    claims=_is_planet_composite,
)
SCENE_READER = ProductReader(
    r"(?P<id>\d{8}_\d{6}(_\d\d?)?_[0-9a-f]{4})"
    rf"(_3B_(AnalyticMS(_SR|_DN_udm|(_8b)?_metadata)?|udm2|Visual){_OPTIONS}\.(tif|xml)|_metadata\.json)",
    _open_scene,
)
