"""What the band names of Sentinel-2 and Landsat mean in a stack that has lost its metadata, as an export has.

The same number is a different colour on each sensor, so a name counts only once other names, the file's name or the
pixels show which sensor it is. Both sensors also store reflectance with an offset, which biases every index if it
stays in. Every conclusion goes into the scene's notes, and a doubt about the offset becomes its `scaling_question`.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from itertools import islice
from typing import NamedTuple

import numpy as np

from landgauge.physics.variables import Unit
from landgauge.sensors.checks import ENOUGH_SPOTS, MAX_REFLECTANCE, sample_spots, sample_values, spot_windows
from landgauge.sensors.quality import MASK_BANDS, Flagged, QualityBand
from landgauge.sensors.scene import BROAD_BANDS_NM, Band, Scene


class Sensor(StrEnum):
    """A family of instruments that number their bands alike."""

    SENTINEL2 = "Sentinel-2"
    OLI = "Landsat 8 or 9"
    TM = "Landsat 4 to 7"


GUESSED_SCALING = "Reflectance is taken as"
GUESSED_BANDS = "The bands are taken as"
UNKNOWN_MASK = "Clouds are not masked, because the codes of the band"
"""How the notes on guesses start, so that a stated option can withdraw them."""
LEVEL1_COUNTS = (
    "The numbers look like Landsat Level 1 counts, whose offset biases every index. For Landsat 8 or 9, "
    "--scale 0.00002 --offset -0.1 takes it off."
)

_BROAD_NAMES = {
    Sensor.SENTINEL2: {"2": "blue", "3": "green", "4": "red", "8": "nir", "8a": "nir08"},
    Sensor.OLI: {"2": "blue", "3": "green", "4": "red", "5": "nir"},
    Sensor.TM: {"1": "blue", "2": "green", "3": "red", "4": "nir"},
}
# Earth Engine's reducers add a suffix, as in B4_median.
_NUMBERED = re.compile(r"(?:sr_)?b0?(8a|[1-9]\d?)(?:_(?:median|mean|p\d\d?|first|last|min|max))?")
_RENAMED = re.compile(r"coastal|aerosol|blue|green|red|red_?edge_?\d?|re\d|nir\w*|swir\w*|cirrus|water_?vapou?r")
_MASK_SUFFIX = re.compile(r"_(median|mode|first|last|\d\dm)$")
_LIKE_A_MASK = re.compile(r"(\w+_)?(b?qa|quality|c?fmask|cloud_?mask|clouds?|udm2?|mask)(_\w+)?")
_ANCILLARY = re.compile(r"aot|wvp|tci_[rgb]|msk_\w+|qa\d\d|qa_\w+|s[rt]_(?!b\d)\w+|[sv][az]a")
_DISTINCTIVE_BANDS = {
    Sensor.SENTINEL2: r"(b8a|scl|qa60)(_\w+)?|msk_\w+|tci_[rgb]",
    Sensor.OLI: r"(sr_b6|st_b10|sr_qa_aerosol)(_\w+)?",
    Sensor.TM: r"(st_b6|b6_vcid|sr_atmos_opacity|sr_cloud_qa)(_\w+)?",
}
_DISTINCTIVE_FILE_NAMES = {
    Sensor.SENTINEL2: r"sentinel[-_ ]?2|s2[abc]_|s2_sr",
    Sensor.OLI: r"l[co]0[89]|landsat[-_ ]?[89](?!\d)",
    Sensor.TM: r"lt0[45]|le07|landsat[-_ ]?[457](?!\d)",
}
_LANDSAT_SCALE = 2.75e-5
_LANDSAT_OFFSET = -0.2
_MIN_LANDSAT_COUNT = 6000  # Level 2 stores a reflectance of 0 as 7273
_SENTINEL2_SCALE = 1e-4
_SENTINEL2_OFFSET = -0.1
# With its offset, Sentinel-2 stores a reflectance of 0 as 1000. Shadows and water are over-corrected to a little less.
_MIN_SHIFTED_COUNT = 700
_MIN_SHIFTED_LAND_COUNT = 900
_MIN_COUNT = 50  # in the brightest band; even clear water is above this
_SENTINEL2_PIXELS_M = (5, 12)  # Landsat has no pixels this fine
_LANDSAT_PIXELS_M = (15, 45)  # 30 m, which a grid in degrees or in Web Mercator stretches
_MIN_EVIDENCE_FRACTION = 0.1
_MIN_OVERCORRECTED = -0.03  # the reflectance that correcting for the atmosphere may give to shadow and water
_MIN_VEGETATION = 0.002  # the reflectance of leaves in their darkest band
_MAX_OFFSET_SPOTS = 12
_CIRRUS_CONFIDENCE = 1 << 14  # the bits of QA_PIXEL from here up are set only by Landsat 8 and 9


class _Shift(NamedTuple):
    """A way in which an export may hold reflectance with a sensor's offset still in it."""

    sensor: str
    scale: float
    offset: float


_LANDSAT_COUNTS = _Shift("Landsat", _LANDSAT_SCALE, _LANDSAT_OFFSET)
_LANDSAT_DIVIDED = _Shift("Landsat", 0.275, _LANDSAT_OFFSET)  # its counts, divided by 10,000
_SHIFTS = (
    _LANDSAT_COUNTS,
    _LANDSAT_DIVIDED,
    _Shift("Landsat", 1, _LANDSAT_OFFSET),
    _Shift("Landsat", 2e-5, -0.1),  # Level 1
    _Shift("Sentinel-2", _SENTINEL2_SCALE, _SENTINEL2_OFFSET),
    _Shift("Sentinel-2", 1, _SENTINEL2_OFFSET),
)


def interpret(scene: Scene, name: str = "") -> Scene:
    """Return the scene with the colours, scaling and masks that its bands' names imply.

    `name` is text that may name the sensor, such as the file's name. A scale or a unit that the scene has is kept.
    """
    labelled = {band.name: band for band in scene.bands}
    scene = _with_masks(scene)
    if {"red", "nir"} <= labelled.keys():
        scene = _interpret_renamed(scene, labelled, name)
    else:
        scene = _interpret_numbered(scene, labelled, name)
    return _ask_about_offset(_note_unused_masks(scene), name)


def _interpret_renamed(scene: Scene, labelled: dict[str, Band], name: str) -> Scene:
    """Scale bands that have been given colours for names, if a quality band still shows their sensor."""
    masks = {_MASK_SUFFIX.sub("", label) for label in labelled}
    is_sentinel2 = any(re.fullmatch(_DISTINCTIVE_BANDS[Sensor.SENTINEL2], label) for label in masks)
    is_landsat = bool(masks & {"qa_pixel", "pixel_qa"})
    spectral = {
        band.name: band for band in scene.bands if _RENAMED.fullmatch(band.name) or _NUMBERED.fullmatch(band.name)
    }
    if is_sentinel2 == is_landsat or not _is_unscaled(scene, spectral):
        return scene
    numbers = _BROAD_NAMES[Sensor.SENTINEL2 if is_sentinel2 else Sensor.OLI]
    pixels = _sample(scene, {number: labelled[colour] for number, colour in numbers.items() if colour in labelled})
    if not pixels:
        return scene
    if is_landsat:
        return _scale_landsat_of_any_level(scene, pixels)
    return _scale_sentinel2(scene, spectral, pixels, name, is_surface="scl" in masks)


def _interpret_numbered(scene: Scene, labelled: dict[str, Band], name: str) -> Scene:
    """Scale and name bands that are numbered as a sensor's, such as B4 or SR_B4."""
    numbered = {}
    for band in scene.bands:
        if match := _NUMBERED.fullmatch(band.name):
            numbered[match[1]] = band
    if len(numbered) < 2:
        return scene
    # Names such as B4_min and B4_max repeat a number, so neither is the band.
    if len(numbered) < sum(bool(_NUMBERED.fullmatch(label)) for label in labelled):
        return scene
    is_level2 = all(band.name.startswith("sr_") for band in numbered.values())
    pixels = _sample(scene, numbered)
    sensor = _named_sensor(labelled, name, is_level2) or _evident_sensor(scene, labelled, numbered, pixels, is_level2)
    if sensor or is_level2:
        scene = replace(scene, bands=tuple(band for band in scene.bands if not _ANCILLARY.fullmatch(band.name)))
    if pixels and _is_unscaled(scene, numbered):
        if is_level2:
            scene = _scale_landsat_level2(scene, numbered, pixels)
        elif sensor is Sensor.SENTINEL2:
            scene = _scale_sentinel2(scene, numbered, pixels, name, is_surface="scl" in labelled)
        elif sensor:
            scene = _scale_landsat_of_any_level(scene, pixels)
    return _with_colours(scene, numbered, sensor)


def _noted(scene: Scene, note: str) -> Scene:
    return replace(scene, notes=(*scene.notes, note))


def _is_unscaled(scene: Scene, bands: dict[str, Band]) -> bool:
    return scene.unit is Unit.UNCALIBRATED and all(band.scale == 1 for band in bands.values())


def _with_masks(scene: Scene) -> Scene:
    """Turn the quality bands among a scene's bands into its masks."""
    masks = [band for band in scene.bands if _MASK_SUFFIX.sub("", band.name) in MASK_BANDS]
    if not masks or len(masks) == len(scene.bands):
        return scene
    bands = tuple(band for band in scene.bands if band not in masks)
    scene = replace(scene, bands=bands, quality=(*scene.quality, *map(_quality_band, masks)))
    return _noted(scene, f"Pixels are masked by the band {' and '.join(band.name.upper() for band in masks)}.")


def _quality_band(band: Band) -> QualityBand:
    """Return a band as a mask. Its codes may have been scaled with the image, as by `.divide(10000)`."""
    missing, cloud = MASK_BANDS[_MASK_SUFFIX.sub("", band.name)]
    layer = QualityBand(band.file, band.index, missing, cloud)
    if cloud == Flagged() or "float" not in band.file.header.bands[band.index - 1].dtype:
        return layer
    spots = [band.file.read_values([band.index], spot).ravel() for spot in spot_windows(band.file.grid)]
    return replace(layer, scaling=layer.find_scaling(np.concatenate(spots)))


def _note_unused_masks(scene: Scene) -> Scene:
    unused = [band.name for band in scene.bands if _LIKE_A_MASK.fullmatch(band.name)]
    if not unused or scene.masks_clouds or len(unused) == len(scene.bands):
        return scene
    note = f"{UNKNOWN_MASK} {unused[0]} are unknown."
    return scene if note in scene.notes else _noted(scene, note)


def _sample(scene: Scene, numbered: dict[str, Band]) -> dict[str, np.ndarray]:
    """Return some stored numbers of each of the bands 1 to 8, from clear pixels if any are found."""
    numbers = [number for number in numbered if number in ("1", "2", "3", "4", "5", "8", "8a")]
    bands = [numbered[number] for number in numbers]
    if not bands:
        return {}
    spots = list(islice(sample_spots(scene, bands), ENOUGH_SPOTS))
    if not spots:
        spots = list(islice(sample_spots(replace(scene, quality=()), bands, exhaustive=True), ENOUGH_SPOTS))
    return dict(zip(numbers, np.concatenate(spots, axis=1), strict=True)) if spots else {}


def _named_sensor(labelled: dict[str, Band], name: str, is_level2: bool) -> Sensor | None:
    """Return the sensor that other bands' names, or else the file's name, give away."""
    candidates = [sensor for sensor in Sensor if not (is_level2 and sensor is Sensor.SENTINEL2)]
    found = [each for each in candidates if any(re.fullmatch(_DISTINCTIVE_BANDS[each], label) for label in labelled)]
    if not found and "fmask" in labelled and not {"b8", "b08"} & labelled.keys():
        found = [Sensor.OLI]  # HLS L30
    if not found and not _is_counting(list(labelled)):
        found = [each for each in candidates if re.search(_DISTINCTIVE_FILE_NAMES[each], name, re.I)]
    return found[0] if len(found) == 1 else None


def _is_counting(labels: list[str]) -> bool:
    """Return whether the labels are b1, b2 and so on, which many programs give to any bands at all."""
    return labels == [f"b{position}" for position in range(1, len(labels) + 1)]


def _evident_sensor(
    scene: Scene, labelled: dict[str, Band], numbered: dict[str, Band], pixels: dict[str, np.ndarray], is_level2: bool
) -> Sensor | None:
    """Return the sensor that the set of bands and their pixels show, or None if they leave a doubt."""
    if is_level2 or {"qa_pixel", "pixel_qa"} & labelled.keys():
        if is_level2 and {"1", "5", "7"} <= numbered.keys():  # band 6 is thermal there, so it is not an SR band
            return Sensor.TM
        return _landsat_by_flags(scene, labelled.get("qa_pixel")) or _landsat_by_red_edge(pixels, is_level2)
    if "8" not in numbered or {"13", "14"} & numbered.keys():  # those are ASTER's
        return None
    size_m = scene.grid.pixel_side_m if scene.grid.crs else _SENTINEL2_PIXELS_M[1]
    may_be_landsat = size_m > _SENTINEL2_PIXELS_M[1] and "12" not in numbered
    if _peaks_in_band_5(pixels) or (may_be_landsat and _is_panchromatic(pixels)):
        return _landsat_by_red_edge(pixels, is_level2)
    is_padded = numbered["8"].name.startswith("b08")
    if is_padded or (size_m >= _SENTINEL2_PIXELS_M[0] and not _is_counting(list(labelled))):
        return Sensor.SENTINEL2
    return None


def _landsat_by_flags(scene: Scene, flags: Band | None) -> Sensor | None:
    if flags is None:
        return None
    spot = next(sample_spots(scene, [flags]), None)
    if spot is None or np.median(spot) < 1 << 8:  # without its confidence bits, it is not the USGS's own band
        return None
    return Sensor.OLI if np.median(spot) >= _CIRRUS_CONFIDENCE else Sensor.TM


def _is_panchromatic(pixels: dict[str, np.ndarray]) -> bool:
    """Return whether band 8 lies among bands 2 to 4, as Landsat's does and near-infrared does not."""
    others = [pixels[number] for number in ("2", "3", "4") if number in pixels]
    if not others:
        return False
    is_between = (pixels["8"] >= 0.8 * np.min(others, axis=0)) & (pixels["8"] <= 1.1 * np.max(others, axis=0))
    return bool(is_between.mean() > 0.7)  # a 15 m band differs from the 30 m ones at every edge


def _peaks_in_band_5(pixels: dict[str, np.ndarray]) -> bool:
    """Return whether band 5 is OLI's near-infrared. On Sentinel-2, vegetation is brighter still in band 8."""
    if not {"4", "5", "8"} <= pixels.keys():
        return False
    bright = pixels["5"] > (1500 if _are_counts(pixels) else 0.15)
    peaks = bright & (pixels["5"] > 1.5 * np.maximum(pixels["4"], pixels["8"]))
    return bool(peaks.mean() >= _MIN_EVIDENCE_FRACTION)


def _landsat_by_red_edge(pixels: dict[str, np.ndarray], is_level2: bool) -> Sensor | None:
    """Tell the Landsats apart by vegetation, whose reflectance jumps after band 4 on OLI and after band 3 on TM."""
    if "4" not in pixels:
        return None
    if _are_counts(pixels):
        is_shifted = is_level2 and _have_landsat_offset(pixels)
        scale = _LANDSAT_SCALE if is_shifted else 1e-4
        offset = _LANDSAT_OFFSET if is_shifted else 0
        pixels = {number: values * scale + offset for number, values in pixels.items()}

    def jumps(red: str, nir: str) -> float:
        if red not in pixels or nir not in pixels:
            return 0.0
        return float(np.mean((pixels[nir] > 2.2 * pixels[red]) & (pixels[nir] > 0.15)))

    oli = jumps("4", "5")
    tm = jumps("3", "4")
    if max(oli, tm) < _MIN_EVIDENCE_FRACTION or min(oli, tm) > 0.1 * max(oli, tm):
        return None
    return Sensor.OLI if oli > tm else Sensor.TM


def _brightest(pixels: dict[str, np.ndarray]) -> float:
    return max(float(np.median(values)) for values in pixels.values())


def _darkest(pixels: dict[str, np.ndarray]) -> float:
    return min(float(np.median(values)) for values in pixels.values())


def _are_counts(pixels: dict[str, np.ndarray]) -> bool:
    return _brightest(pixels) > MAX_REFLECTANCE


def _have_landsat_offset(pixels: dict[str, np.ndarray]) -> bool:
    return _darkest(pixels) >= _MIN_LANDSAT_COUNT


def _scaled(scene: Scene, numbered: dict[str, Band], unit: Unit, scale: float, offset: float, reason: str) -> Scene:
    bands = [replace(band, scale=scale, offset=offset) if band in numbered.values() else band for band in scene.bands]
    formula = f"x {scale:g}" + (f" - {-offset:g}" if offset else "")
    note = f"{GUESSED_SCALING} the stored number {formula}, as {reason}. --scale and --offset change that."
    return _noted(replace(scene, bands=tuple(bands), unit=unit), note)


def _are_divided_landsat_counts(pixels: dict[str, np.ndarray]) -> bool:
    """Return whether Landsat's counts were divided by 10,000. Only snow is as bright, and it is nearly white."""
    darkest = _darkest(pixels)
    brightest = _brightest(pixels)
    return darkest >= _MIN_LANDSAT_COUNT / 1e4 and max(1.15, 1.25 * darkest) < brightest < 6.6


def _scale_landsat_level2(scene: Scene, numbered: dict[str, Band], pixels: dict[str, np.ndarray]) -> Scene:
    if _are_divided_landsat_counts(pixels):
        reason = "in Landsat Level 2 that was divided by 10,000"
        return _scaled(scene, numbered, Unit.SURFACE, _LANDSAT_DIVIDED.scale, _LANDSAT_OFFSET, reason)
    if not _are_counts(pixels):
        return _scaled(scene, numbered, Unit.SURFACE, 1, 0, "the SR bands run from 0 to 1")
    if _have_landsat_offset(pixels):
        return _scaled(scene, numbered, Unit.SURFACE, _LANDSAT_SCALE, _LANDSAT_OFFSET, "in Landsat Level 2")
    return _noted(scene, "The SR bands are too low to be Landsat Level 2's own numbers, so its scale is not used.")


def _scale_landsat_of_any_level(scene: Scene, pixels: dict[str, np.ndarray]) -> Scene:
    """Without `SR_` in the names, nothing says which level the counts are, and each level has its own scale."""
    if _are_divided_landsat_counts(pixels):
        level2, level1 = "0.275", "0.2"
    elif not _are_counts(pixels):
        return _scaled(scene, {}, Unit.REFLECTANCE, 1, 0, "the Landsat bands run from 0 to 1")
    elif _have_landsat_offset(pixels):
        level2, level1 = "0.0000275", "0.00002"
    else:
        return scene
    question = (
        f"{scene} seems to hold Landsat's own numbers, whose offset would bias every index. Pass --scale {level2} "
        f"--offset -0.2 for Level 2, or --scale {level1} --offset -0.1 for Level 1 of Landsat 8 or 9."
    )
    # Snow, stored as reflectance x 10,000, is as bright. A stated scale is enough to say that it is.
    is_white = _brightest(pixels) < 1.25 * _darkest(pixels)
    return replace(scene, scaling_question=question, needs_offset=not is_white)


def _scale_sentinel2(
    scene: Scene, numbered: dict[str, Band], pixels: dict[str, np.ndarray], name: str, *, is_surface: bool
) -> Scene:
    """Scale Sentinel-2, which since 2022 adds 1000 to each number. Harmonised collections silently take it off."""
    unit = Unit.SURFACE if is_surface else Unit.REFLECTANCE
    dtypes = {band.file.header.bands[band.index - 1].dtype for band in numbered.values()}
    is_divided = not _are_counts(pixels) and all("float" in dtype for dtype in dtypes)
    if not is_divided and (_brightest(pixels) < _MIN_COUNT or "uint8" in dtypes):
        return scene
    scale = 1 if is_divided else _SENTINEL2_SCALE
    is_harmonised = "harmoni" in name.lower() or _is_too_dark_for_offset(scene, list(numbered.values()), scale)
    if is_surface and not is_harmonised and _has_shifted_vegetation(pixels, scale):
        reason = f"in Sentinel-2 since 2022: even vegetation is stored above {0.1 / scale:g}"
        return _scaled(scene, numbered, unit, scale, _SENTINEL2_OFFSET, reason)
    if is_divided:
        return _scaled(scene, numbered, unit, 1, 0, "the Sentinel-2 bands run from 0 to 1")
    if is_harmonised:
        return _scaled(scene, numbered, unit, _SENTINEL2_SCALE, 0, "in harmonised Sentinel-2")
    question = (
        f"{scene} has too few dark pixels to show whether its Sentinel-2 numbers include the 1000 added since 2022. "
        "Pass --offset 0 if it is older or from a harmonised collection (S2_SR_HARMONIZED), and --offset -0.1 if not."
    )
    return replace(_scaled(scene, numbered, unit, _SENTINEL2_SCALE, 0, "in Sentinel-2"), scaling_question=question)


def _has_shifted_vegetation(pixels: dict[str, np.ndarray], scale: float) -> bool:
    """Return whether dense vegetation, which reflects under 0.05 of red light, is as bright as the offset makes it."""
    counts = {number: values * (scale / _SENTINEL2_SCALE) for number, values in pixels.items()}
    red = counts.get("4")
    nir = counts.get("8", counts.get("8a"))
    if red is None or nir is None:
        return False
    darkest = np.min(list(counts.values()), axis=0)
    dense = (red < 1500) & (nir > red + 2000) & (darkest > 1000)
    return bool(dense.mean() >= _MIN_EVIDENCE_FRACTION)


def _is_too_dark_for_offset(scene: Scene, bands: list[Band], scale: float) -> bool:
    """Return whether the offset would make many clear pixels negative. With none clear, it cannot matter."""
    spots = sample_spots(scene, bands)
    found: list[np.ndarray] = []
    while more := list(islice(spots, ENOUGH_SPOTS)):
        found += more
        numbers = np.concatenate(found, axis=1) * (scale / _SENTINEL2_SCALE)
        darkest = np.fmin.reduce(numbers)
        dark_land = (darkest < _MIN_SHIFTED_LAND_COUNT) & (np.fmax.reduce(numbers) > 2500)
        if np.mean(darkest < _MIN_SHIFTED_COUNT) > 0.05 or dark_land.mean() > 0.2:
            return True
    return not found


def _ask_about_offset(scene: Scene, name: str) -> Scene:
    """Ask for the offset of a scene that has none, if its pixels look as they do with one left in.

    This is the last resort, for exports whose names or scale hid the offset from the rules above.
    """
    colours = {band.name: band for band in scene.bands if band.name in BROAD_BANDS_NM}
    if not {"red", "nir"} <= colours.keys() or any(band.offset for band in colours.values()):
        return scene
    if scene.vendor_calibrated:
        return scene
    layer = colours["red"].file.header.bands[colours["red"].index - 1]
    is_declared = "harmoni" in name.lower() or ("reflectance" in layer.unit.lower() and "float" in layer.dtype)
    if is_declared or not scene.grid.crs or scene.grid.pixel_side_m < _SENTINEL2_PIXELS_M[0]:
        return scene
    shift = _find_shift(scene, list(colours.values()))
    if shift is None:
        return scene
    if scene.scaling_question:
        return replace(scene, needs_offset=True)
    if shift.sensor == "Landsat" and _is_level1(scene, colours):
        return scene if LEVEL1_COUNTS in scene.notes else _noted(scene, LEVEL1_COUNTS)
    scale = np.format_float_positional(shift.scale * colours["red"].scale, 6, fractional=False, trim="-")
    question = (
        f"{scene} is as bright as imagery with {shift.sensor}'s offset left in, which would bias every index. "
        f"Pass --scale {scale} --offset {shift.offset:g} to take it off, or --offset 0 if there is none."
    )
    if shift is _LANDSAT_COUNTS:
        question += " For Level 1 of Landsat 8 or 9, pass --scale 0.00002 --offset -0.1."
    return replace(scene, scaling_question=question, needs_offset=True)


def _is_level1(scene: Scene, colours: dict[str, Band]) -> bool:
    """Return whether unscaled counts have the blue haze of Level 1, which data sets for models often keep raw."""
    if scene.unit is not Unit.UNCALIBRATED or not {"blue", "green"} <= colours.keys():
        return False
    values = sample_values(scene, [colours["blue"], colours["green"]])
    return values is not None and bool(np.median(values[0]) > 0.97 * np.median(values[1]))


def _find_shift(scene: Scene, bands: Sequence[Band]) -> _Shift | None:
    """Return the offset that leaves hardly a pixel negative, and turns a good part of them into dense vegetation."""
    shifts = list(_SHIFTS)
    if all(band.scale == 1 and "int" in band.file.header.bands[band.index - 1].dtype for band in bands):
        # Whole numbers are counts, however small, and never counts that were divided or scaled.
        shifts = [shift for shift in shifts if shift.scale <= _SENTINEL2_SCALE]
    scales = np.array([[band.scale] for band in bands])
    values = np.empty((len(bands), 0))
    for spot in islice(sample_spots(scene, bands), _MAX_OFFSET_SPOTS):
        values = np.concatenate([values, spot * scales], axis=1)
        shifts = [shift for shift in shifts if _may_be_shifted(values, shift)]
        if not shifts:  # as the first spot shows of most scenes
            return None
    if not values.size:
        return None
    layers = {band.name: layer for band, layer in zip(bands, values, strict=True)}
    for shift in shifts:
        if _is_vegetation(layers, shift):
            return shift
    # Bare land shows Landsat's offset too, since no other reading of its numbers is reflectance.
    is_landsat_size = _LANDSAT_PIXELS_M[0] <= scene.grid.pixel_side_m <= _LANDSAT_PIXELS_M[1]
    if is_landsat_size and (scales == 1).all():
        divided = {name: layer / 1e4 for name, layer in layers.items()}
        if _LANDSAT_COUNTS in shifts and _are_divided_landsat_counts(divided):
            return _LANDSAT_COUNTS
        if _LANDSAT_DIVIDED in shifts and _are_divided_landsat_counts(layers):
            return _LANDSAT_DIVIDED
    return None


def _may_be_shifted(values: np.ndarray, shift: _Shift) -> bool:
    darkest = np.fmin.reduce(values) * shift.scale + shift.offset
    return bool(np.mean(darkest < _MIN_OVERCORRECTED) <= 0.05 and np.median(darkest) < MAX_REFLECTANCE)


def _is_vegetation(layers: dict[str, np.ndarray], shift: _Shift) -> bool:
    """Return whether enough pixels are dense vegetation once the offset is off, and nothing that is real with it on."""
    reflectance = {name: layer * shift.scale + shift.offset for name, layer in layers.items()}
    red = reflectance["red"]
    nir = reflectance["nir"]
    dense = (np.min(list(reflectance.values()), axis=0) > _MIN_VEGETATION) & (nir > red + 0.2) & (nir < 0.75)
    if shift.scale < 1 and shift.sensor == "Landsat":  # read as they are, these numbers would be brighter than snow
        dense &= red < 0.1
    elif {"blue", "green"} <= reflectance.keys():
        # Haze lifts blue above green, and the soil under sparse plants lifts red above it.
        dense &= (red < 0.05) & (reflectance["green"] > np.maximum(red, reflectance["blue"]))
    else:
        dense &= (red < 0.05) & (nir > red + 0.3)
    return bool(dense.mean() >= _MIN_EVIDENCE_FRACTION)


def _with_colours(scene: Scene, numbered: dict[str, Band], sensor: Sensor | None) -> Scene:
    if any(band.name in BROAD_BANDS_NM for band in scene.bands):
        return scene
    if sensor is None:
        possible = [each for each in Sensor if {"red", "nir"} <= set(_colours(numbered, each).values())]
        options = []
        for each in possible:
            colours = _colours(numbered, each)
            options.append(f"--bands {','.join(colours.get(band.name, band.name) for band in scene.bands)} for {each}")
        return replace(scene, naming_hint=f"pass {', or '.join(options)}" if options else "")
    colours = _colours(numbered, sensor)
    if not colours:
        return scene
    bands = [replace(band, name=colours.get(band.name, band.name), label=band.name) for band in scene.bands]
    pairs = ", ".join(f"{label.upper()} is {colour}" for label, colour in colours.items())
    return _noted(replace(scene, bands=tuple(bands)), f"{GUESSED_BANDS} those of {sensor}: {pairs}.")


def _colours(numbered: dict[str, Band], sensor: Sensor) -> dict[str, str]:
    """Return the common name for each label that has one."""
    names = _BROAD_NAMES[sensor]
    if sensor is Sensor.SENTINEL2 and "8" not in numbered:
        names = names | {"8a": "nir"}
    return {band.name: names[number] for number, band in numbered.items() if number in names}
