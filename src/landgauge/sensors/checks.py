"""Quick looks at a scene's pixels, which catch a wrong scale before it becomes a wrong map, and find an alpha band.

Each reads only a few small windows, called spots, that are spread over the scene.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.sensors.composite import Imagery, scenes_of
from landgauge.sensors.quality import MASK_BANDS, QualityBand
from landgauge.sensors.scene import BROAD_BANDS_NM, Band, Scene, bands_for, common_name, evenly_spaced

ENOUGH_SPOTS = 4
MAX_REFLECTANCE = 2.0
"""Sunlit snow and cloud pass 1, but not this."""
_SPOT_SIDE = 32
_SWEEP_SIDE = 512
_SPOTS = sorted(np.ndindex(5, 5), key=lambda spot: (spot[0] % 2 == 0 or spot[1] % 2 == 0, spot))
MAX_SWEPT_PIXELS = 1 << 27  # a little over a Sentinel-2 tile
_MIN_REFLECTANCE = -0.3
_MIN_RED = -0.01  # over-corrected water
_MIN_BRIGHTEST = 0.002  # clear water reflects more than this in some band
_MAX_VEGETATION_NIR = 1.1
_MAX_IMPOSSIBLE_FRACTION = 0.25
_MAX_COMPARED_BANDS = 12
_UNITLESS_RATIOS = (1 / 8, 4.0)  # 8-bit against 12-bit numbers is a ratio of 16
_REFLECTANCE_RATIOS = (1 / 50, 15.0)  # wider, since open water and snow are really that far from forest
_MAX_BAND_RATIO = 200  # water is that much darker than land in the short-wave infrared
_OPAQUE = (255, 65535)
_MIN_OPAQUE_FRACTION = 0.8  # of the pixels that are not 0; the rest may be a feathered edge


def spot_windows(grid: Grid, *, exhaustive: bool = False) -> Iterator[PixelWindow]:
    """Yield small windows spread over a grid, or all of a small one. If `exhaustive`, the rest of it follows.

    Of a grid that is too large to sweep, evenly spaced windows follow in place of the rest.
    """
    if _is_small(grid.window):
        yield grid.window
        return
    yield from _spots(grid)
    if exhaustive:
        step = math.ceil(grid.window.area / MAX_SWEPT_PIXELS)
        yield from islice(grid.window.split(_SWEEP_SIDE, _SWEEP_SIDE), 0, None, step)


def sample_spots(scene: Scene, bands: Sequence[Band], *, exhaustive: bool = False) -> Iterator[np.ndarray]:
    """Yield the stored numbers, as (band, pixel), of the valid pixels in each spot that has any."""
    for spot in spot_windows(scene.grid, exhaustive=exhaustive):
        numbers = scene.read_numbers(bands, spot)
        missing = np.isnan(numbers)
        # A band that is fill throughout, as water-vapour bands can be, must not hide the others.
        has_data = ~missing.all(axis=(1, 2))
        valid = ~missing[has_data].any(axis=0)
        if has_data.any() and valid.any():
            yield numbers[:, valid]


def sample_values(scene: Scene, bands: Sequence[Band]) -> np.ndarray | None:
    """Return physical values, as (band, pixel), from a few spots, or None if no spot has data."""
    spots = list(islice(sample_spots(scene, bands), ENOUGH_SPOTS))
    if not spots:
        return None
    values = np.concatenate(spots, axis=1)
    for band, layer in zip(bands, values, strict=True):
        band.calibrate(layer)
    return values


def typical_value(scene: Scene, names: Sequence[str]) -> float | None:
    """Return the median over these bands at a few spots, by which a map recognises its scenes."""
    found = []
    whole = scene.grid.window
    small = scene.read_window(names, whole) if _is_small(whole) else None
    for spot in _spots(scene.grid):
        values = scene.read_window(names, spot) if small is None else spot.view(small, whole)
        values = values[np.abs(values) > 0]
        if values.size:
            found.append(values)
        if len(found) == ENOUGH_SPOTS:
            break
    return float(np.median(np.concatenate(found))) if found else None


def key_bands(scene: Scene) -> dict[str, Band]:
    """Return the bands by which a scene's scale is judged, whichever a command reads."""
    broad = {name: bands_for(name, scene.bands)[0] for name in BROAD_BANDS_NM if scene.has(name)}
    return broad or {band.name: band for band in evenly_spaced(scene.bands, len(BROAD_BANDS_NM))}


def require_valid_scaling(imagery: Imagery, names: Sequence[str], *, ratios_only: bool = False) -> None:
    """Refuse a scale or an offset that cannot give reflectance. A vendor's own constants need no check.

    `names` are the bands whose values will be used. With `ratios_only`, a scale that cancels out may be anything.
    """
    if names:
        for scene in scenes_of(imagery):
            _require_valid_scaling(scene, ratios_only)


def _require_valid_scaling(scene: Scene, ratios_only: bool) -> None:
    if scene.scaling_question:
        raise LandgaugeError(scene.scaling_question)
    keyed = key_bands(scene)
    bands = list(keyed.values())
    cancels = len({band.scale for band in bands}) == 1 and not any(band.offset for band in bands)
    if scene.vendor_calibrated or not scene.unit.is_reflectance or (ratios_only and cancels):
        return
    values = sample_values(scene, bands)
    if values is None:
        return
    layers = dict(zip(keyed, values, strict=True))
    brightest = np.fmax.reduce(values)
    impossible = (brightest > MAX_REFLECTANCE) | (brightest < _MIN_REFLECTANCE)
    if {"red", "nir"} <= layers.keys():
        # Only snow and cloud reflect this much near-infrared, and they are as bright in red.
        impossible |= (layers["nir"] > _MAX_VEGETATION_NIR) & (layers["red"] < layers["nir"] / 2)
    magnitudes = np.fmax.reduce(np.abs(values))
    is_dark = np.quantile(magnitudes, 0.9) < _MIN_BRIGHTEST
    is_negative = "red" in keyed and keyed["red"].offset < 0 and bool(np.median(layers["red"]) < _MIN_RED)
    if is_dark or is_negative or impossible.mean() > _MAX_IMPOSSIBLE_FRACTION:
        typical = float(np.median(brightest[impossible] if impossible.any() else brightest))
        raise _scaling_error(scene, bands[0], typical, is_negative=is_negative, cancels=cancels)


def _scaling_error(scene: Scene, band: Band, typical: float, *, is_negative: bool, cancels: bool) -> LandgaugeError:
    """Return the error, with the remedy that fits, for a scene whose `typical` value is no reflectance."""
    stored = (typical - band.offset) / band.scale
    if _MIN_BRIGHTEST <= stored <= MAX_REFLECTANCE:
        options = "--scale 1 --offset 0" if band.offset else "--scale 1"
        remedy = f"Its stored numbers are reflectance already, so the scale would be applied twice: pass {options}."
    elif is_negative:
        return LandgaugeError(
            f"The offset makes most of the red band of {scene} negative, and reflectance runs from 0 to 1. "
            "Its numbers seem to have no offset in them: pass --offset 0."
        )
    else:
        remedy = f"Pass the --scale (and --offset) that turn stored numbers near {stored:.4g} into reflectance."
        if cancels:
            remedy += " A map of --variables ndvi,gndvi,ndwi needs none."
    return LandgaugeError(
        f"{scene} has typical values of {typical:.4g} in its brightest band once scaled by {band.scale:g}, "
        f"and reflectance runs from 0 to 1. {remedy}"
    )


def require_like_training(
    scenes: Sequence[Scene],
    names: Sequence[str],
    mean: Sequence[float],
    std: Sequence[float],
    unit: Unit,
    model: object,
    *,
    seasonal: bool = False,
) -> None:
    """Refuse scenes whose values are on another scale than the `mean` and `std` of a model's training bands.

    Some dates of a `seasonal` series may be snow or cloud throughout, so it is judged by its middle scene.
    """
    samples = [(scene, _band_medians(scene, names)) for scene in scenes]
    samples = [(scene, medians) for scene, medians in samples if medians]
    if seasonal and samples:
        samples.sort(key=lambda sample: sum(sample[1].values()))
        samples = [samples[(len(samples) - 1) // 2]]

    low, high = _REFLECTANCE_RATIOS if unit.is_reflectance else _UNITLESS_RATIOS
    for scene, medians in samples:
        typical = np.mean(list(medians.values()))
        expected = np.mean([mean[position] for position in medians])
        upper = max(high * expected, expected + 4 * np.mean([std[position] for position in medians]))
        if expected > 0 and not low * expected <= typical <= upper:
            raise LandgaugeError(
                f"{scene} has typical values of {typical:.4g}, but the model {model} was trained on values near "
                f"{expected:.4g}. Use imagery with the same bit depth and --scale, or train a model on this kind."
            )
        for position, median in medians.items():
            is_steady = mean[position] > std[position] and median != 0
            if is_steady and not 1 / _MAX_BAND_RATIO <= abs(median) / mean[position] <= _MAX_BAND_RATIO:
                raise LandgaugeError(
                    f"{scene} has typical values of {median:.4g} in {names[position]}, but the model {model} was "
                    f"trained on values near {mean[position]:.4g}. Give every band the --scale that it had in training."
                )


def _band_medians(scene: Scene, names: Sequence[str]) -> dict[int, float]:
    """Return the medians of some of the named bands, by their positions. Bands are calibrated in groups."""
    positions = evenly_spaced(range(len(names)), _MAX_COMPARED_BANDS)
    groups = [bands_for(names[position], scene.bands) for position in positions]
    values = sample_values(scene, [group[len(group) // 2] for group in groups])
    if values is None:
        return {}
    medians = {}
    for position, layer in zip(positions, values, strict=True):
        valid = layer[~np.isnan(layer)]
        if valid.size:
            medians[position] = float(np.median(valid))
    return medians


def _spots(grid: Grid) -> Iterator[PixelWindow]:
    for down, across in _SPOTS:
        row = grid.height * (2 * down + 1) // 10
        col = grid.width * (2 * across + 1) // 10
        if spot := PixelWindow(row, col, _SPOT_SIDE, _SPOT_SIDE).intersection(grid.window):
            yield spot


def _is_small(whole: PixelWindow) -> bool:
    """Return whether reading everything once is quicker than reading the spots."""
    return whole.area <= 2 * ENOUGH_SPOTS * _SPOT_SIDE**2


def alpha_mask(file: RasterFile) -> QualityBand | None:
    """Return the last band as a mask if it is nearly all transparent or opaque, and None if it holds data.

    The pixels decide, because GDAL flags the last of four 8-bit bands as alpha whatever it holds.
    """
    bands = file.header.bands
    last = bands[-1]
    # Many programs drop the flag when they copy an RGBA picture.
    may_have_lost_flag = len(bands) == 4 and last.dtype == "uint8" and not last.description
    if len(bands) == 1 or not (last.is_alpha or may_have_lost_flag) or common_name(last.description) in BROAD_BANDS_NM:
        return None
    opaque = (*_OPAQUE, 1) if last.is_alpha else _OPAQUE
    fractions = []
    for window in spot_windows(file.grid, exhaustive=True):
        numbers = file.read([last.index], window)
        visible = numbers[numbers > 0]
        if visible.size:
            fractions.append(np.isin(visible, opaque).mean())
        if len(fractions) == ENOUGH_SPOTS:
            break
    needed = _MIN_OPAQUE_FRACTION if last.is_alpha else 1
    is_wholly_transparent = last.is_alpha and file.grid.window.area <= MAX_SWEPT_PIXELS
    is_mask = np.mean(fractions) >= needed if fractions else is_wholly_transparent
    return QualityBand(file, last.index, *MASK_BANDS["alpha"]) if is_mask else None
