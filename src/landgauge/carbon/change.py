"""Change in carbon between two maps, and the error between their dates, measured on stable ground."""

from dataclasses import dataclass
from statistics import NormalDist, median_high

import numpy as np
from scipy import ndimage

from landgauge.carbon.map_file import MapFile
from landgauge.errors import LandgaugeError
from landgauge.physics.uncertainty import SAME_SEASON, ErrorModel, ErrorPatch, fit_errors
from landgauge.raster.grid import PixelWindow
from landgauge.raster.parallel import run_blocks
from landgauge.vector.mask import MaskOnGrid

PIXEL_CHANGE_STDS = 2.5
"""A pixel counts as gain or loss only if its change is this many standard deviations."""
FALSE_DISCOVERY_RATE = 0.05
_PATCH_PIXELS = 128
_MAX_PATCHES = 96
_MAX_TRIES = 4096
_SMOOTHING_PIXELS = 7
_MAX_STABLE_CONTRAST = 0.5
_MIN_UNSTABLE_CONTRAST = 0.02
_OUTLIER_STDS = 5
_STD_PER_MAD = 1.4826  # of a normal distribution, whose MAD is its median absolute deviation
_MIN_STABLE_FRACTION = 0.05


@dataclass(frozen=True)
class MapComparison:
    """Two maps of the same area at different dates."""

    later: MapFile
    earlier: MapFile

    def check(self) -> list[str]:
        """Refuse maps whose difference would not be a change on the ground; give notes on what remains doubtful."""
        later = self.later
        earlier = self.earlier
        for each in (later, earlier):
            if not each.has_biomass:
                raise LandgaugeError(f"{each} has no carbon to compare. Make it with --model or --height.")
        if later.tags.get("model_sha256") != earlier.tags.get("model_sha256"):
            raise LandgaugeError(
                f"{later} and {earlier} were not made with the same model, so their difference would be the "
                "models' and not the forest's. Map both dates with one model."
            )
        if _coefficients(later) != _coefficients(earlier):
            raise LandgaugeError(
                f"{later} and {earlier} were made with different coefficients. Map both dates with the same "
                "allometry and carbon fraction."
            )
        if later.grid.overlap(earlier.grid) is None:
            raise LandgaugeError(f"{earlier} does not overlap {later}. Give --since a map of the same ground.")
        notes = self._check_dates()
        if later.ceiling_m != earlier.ceiling_m:
            unbounded = earlier if later.ceiling_m else later
            notes.append(
                f"{unbounded} is from a version of landgauge that did not bound a model's heights, so its most extreme "
                "pixels can pass for change. Map that date again."
            )
        return notes

    def _check_dates(self) -> list[str]:
        if not (self.later.dates and self.earlier.dates):
            return ["A map has no date, so the order and the seasons of the two could not be checked."]
        start = median_high(self.earlier.dates)
        end = median_high(self.later.dates)
        if start > end:
            raise LandgaugeError(f"{self.earlier} ({start}) is later than {self.later} ({end}). Swap the two maps.")
        days_apart = (end - start).days % 365.25
        if min(days_apart, 365.25 - days_apart) > SAME_SEASON.days:
            return [
                f"The maps are from different seasons ({start} and {end}). Leaves and sun angle can pass for change."
            ]
        return []

    def read(self, window: PixelWindow, later: dict[str, np.ndarray] | None = None) -> ErrorPatch:
        """Return the carbon of both dates on the later map's grid, and a nominal error that grows with it."""
        grid = self.later.grid[window]
        names = ("agb", "carbon", "agb_sd")
        now = later or self.later.read(names, grid)
        then = self.earlier.read(names, grid)
        if "agb_sd" in now and "agb_sd" in then:
            nominal = np.sqrt(now["agb_sd"] ** 2 + then["agb_sd"] ** 2) * self.later.carbon_fraction
        else:
            nominal = (now["carbon"] + then["carbon"]) / 2 + 1
        return ErrorPatch(then["carbon"], now["carbon"], nominal)

    def measure_error(self, stable: MaskOnGrid | None) -> ErrorModel | None:
        """Fit the error between the dates to patches spread over both maps. Return None if too little is stable.

        An offset of the whole stable ground counts as error: without `stable`, even growth cannot be told from it.
        """
        shared = self.later.grid.overlap(self.earlier.grid)
        assert shared is not None
        side = min(_PATCH_PIXELS, max(min(shared.shape) // 4, 16))
        windows = shared.split(side, side)
        order = np.random.default_rng(0).permutation(len(windows))[:_MAX_TRIES]

        def sample(window: PixelWindow) -> ErrorPatch | None:
            kept = stable.fractions(window) > 0.99 if stable else np.ones(window.shape, bool)
            if not kept.any():
                return None
            then, now, nominal = self.read(window)
            kept &= ~np.isnan(then + now + nominal)
            return ErrorPatch(then, np.where(kept, now, np.nan), nominal) if kept.any() else None

        patches = []
        for patch in filter(None, run_blocks(sample, [windows[position] for position in order])):
            patches.append(patch)
            if len(patches) == _MAX_PATCHES:
                break
        if patches and not stable:
            patches = _without_disturbance(patches)
        return fit_errors(patches, self.later.grid.pixel_size_m)


def significant_changes(changes: np.ndarray, stds: np.ndarray) -> np.ndarray:
    """Return which changes stand out, by Benjamini and Hochberg's rule: among many zones, some would by chance."""
    with np.errstate(divide="ignore", invalid="ignore"):
        z_scores = np.nan_to_num(np.abs(changes) / stds, posinf=40)
    p_values = np.array([2 * NormalDist().cdf(-z) for z in z_scores])
    ordered = np.sort(p_values)
    thresholds = FALSE_DISCOVERY_RATE * np.arange(1, len(ordered) + 1) / len(ordered)
    return p_values <= ordered[ordered <= thresholds].max(initial=-1)


def _without_disturbance(patches: list[ErrorPatch]) -> list[ErrorPatch]:
    """Leave out fellings and plantings: neighbourhoods whose relative change is far outside the common run."""
    valid = [~np.isnan(patch.true) for patch in patches]
    smooth = [
        [ndimage.uniform_filter(np.where(keep, layer, 0), _SMOOTHING_PIXELS) for layer in (patch.mapped, patch.true)]
        for patch, keep in zip(patches, valid, strict=True)
    ]
    levels = np.concatenate([(then + now)[keep] for (then, now), keep in zip(smooth, valid, strict=True)])
    floor = 0.2 * levels.mean() + 1e-6  # bare ground has no relative change to speak of
    contrasts = [(now - then) / (now + then + floor) for then, now in smooth]
    pooled = np.concatenate([contrast[keep] for contrast, keep in zip(contrasts, valid, strict=True)])
    usual = pooled[(levels > floor) & (np.abs(pooled) < _MAX_STABLE_CONTRAST)]
    if not len(usual):
        return []
    centre = np.median(usual)
    mad = np.median(np.abs(usual - centre))
    limit = np.clip(_OUTLIER_STDS * _STD_PER_MAD * mad, _MIN_UNSTABLE_CONTRAST, _MAX_STABLE_CONTRAST)

    stable = []
    for patch, contrast in zip(patches, contrasts, strict=True):
        is_disturbed = ndimage.maximum_filter(np.abs(contrast - centre) > limit, _SMOOTHING_PIXELS)
        stable.append(patch._replace(true=np.where(is_disturbed, np.nan, patch.true)))
    return stable if _total_carbon(stable) >= _MIN_STABLE_FRACTION * _total_carbon(patches) else []


def _total_carbon(patches: list[ErrorPatch]) -> float:
    return float(sum(np.nansum(patch.true + patch.mapped) for patch in patches))


def _coefficients(source: MapFile) -> object:
    """Return what must be equal in two maps for their biomass to be comparable."""
    record = source.coefficients
    return (
        list(record.get("allometries", {}).values()),
        source.carbon_fraction,
        record.get("codes"),
        record.get("forest_types"),
    )
