"""The arithmetic of a report: which layers it adds up, and how their sums become totals with 90% intervals.

`ReportLayers.read` gives one block of every layer to `zonal_sums`, and `report_columns` turns the sums into the table.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from landgauge.carbon.change import PIXEL_CHANGE_STDS, MapComparison, significant_changes
from landgauge.carbon.fitted_allometry import PlotRepresentation
from landgauge.carbon.map_file import MapFile
from landgauge.carbon.zonal_sums import BlockLayers, ZonalSums
from landgauge.errors import LandgaugeError
from landgauge.measurements.height_values import TALLEST_M
from landgauge.physics.allometry import CO2_PER_CARBON, Roots
from landgauge.physics.uncertainty import TRANSFER_BIAS, TREE_M, Z90, Correlation, ErrorModel, novelty
from landgauge.raster.grid import PixelWindow
from landgauge.vector.mask import MaskOnGrid

MIN_EXTRAPOLATION_ERROR = 0.3
"""Assumed, in the logarithm, for biomass in trees taller than any in the plots."""
_PATCH_REACHES = 1 / 8  # about half the distance between neighbouring plots, within which they cannot see errors
_WHOLE = 0.9999
_DECIMALS = 9  # of a tonne; beyond them lies only rounding
_NEGLIGIBLE = 1e-6  # of a total: float32 rounding is no change


@dataclass(frozen=True)
class ReportBasis:
    """What the totals rest on, in the words of every row."""

    allometry: str
    interval_covers: str
    calibrated: bool


@dataclass(frozen=True)
class ReportLayers:
    """A map, with the mask and the earlier map that a report reads beside it."""

    source: MapFile
    mask: MaskOnGrid | None = None
    comparison: MapComparison | None = None
    between_dates: ErrorModel | None = None
    """The error of the difference between the two maps, if it could be measured."""

    @property
    def model_errors(self) -> ErrorModel | None:
        """Return the errors of the model that made the map, whichever bands the map has."""
        return self.source.uncertainty.biomass if self.source.uncertainty else None

    @property
    def map_errors(self) -> ErrorModel | None:
        """Return the model's errors if the map also has the band that gives them for each pixel."""
        return self.model_errors if "agb_sd" in self.source.bands else None

    @property
    def missing_bands(self) -> list[str]:
        """Return the bands that the intervals of a model's map need, and that this one lacks."""
        if not (self.source.uncertainty and self.source.has_biomass):
            return []
        needed = ["agb_sd", "unfamiliar", "remoteness"]
        if self.source.fitted:
            needed.append("height")
        return [name for name in needed if name not in self.source.bands]

    @property
    def has_interval(self) -> bool:
        """Tell whether the errors are known. Without its pixels' errors, a model's interval would be too narrow."""
        return bool(self.map_errors if self.model_errors else self.source.fitted)

    @cached_property
    def representation(self) -> PlotRepresentation | None:
        """Return the plots that can represent this map. A model's errors on other imagery are not its errors here."""
        fitted = self.source.fitted
        if not (fitted and fitted.survey) or self.missing_bands:
            return None
        if fitted.heights == "predicted" and fitted.scenes != self.source.scene_ids:
            return None
        return PlotRepresentation(fitted.survey)

    @property
    def basis(self) -> ReportBasis:
        """Return what the totals rest on."""
        fitted = self.source.fitted
        if not self.has_interval:
            covers = "no interval: error unknown"
        elif self.map_errors and fitted:
            covers = "height error and allometry error"
        else:
            covers = "allometry error only" if fitted else "height error only"
        if fitted:
            return ReportBasis(f"calibrated on {fitted.plots} {fitted.source}", covers, calibrated=True)
        names = list(self.source.coefficients.get("allometries", {}))
        if not names:
            origin = "origin unknown"
        elif names == ["own"]:
            origin = "user's own a and b"
        else:
            origin = "published formula"
        return ReportBasis(f"uncalibrated ({origin})", covers, calibrated=False)

    @property
    def correlations(self) -> dict[str, Correlation]:
        """Return the spatial correlation of each layer of errors that `read` gives."""
        models = {"agb": self.map_errors, "change": self.between_dates}
        correlations = {name: model.correlation for name, model in models.items() if model}
        if self.source.fitted and self.source.has_biomass:
            correlations["scatter"] = self.source.fitted.scatter_correlation
        if self.representation and self.model_errors:
            range_m = self.representation.survey.reach_m * _PATCH_REACHES
            correlations["between plots"] = Correlation((range_m,), (1.0,))
        return correlations

    def read(self, window: PixelWindow) -> BlockLayers:
        """Return the layers to add up, and those of errors, for one block of the map."""
        source = self.source
        names = ["agb", "carbon", "height", *source.indices, "agb_sd", "unfamiliar", "remoteness"]
        bands = source.read(names, source.grid[window])
        missing = np.isnan(bands["carbon"] if "carbon" in bands else next(iter(bands.values())))
        summed: dict[str, np.ndarray] = {}
        errors: dict[str, np.ndarray] = {}
        mapped = (~missing).astype(np.float32)
        if self.mask:
            kept = self.mask.fractions(window)
            summed["excluded"] = np.nan_to_num(1 - kept)
            mapped *= np.nan_to_num(kept)
        if self.comparison:
            change, change_std = self._change_layers(self.comparison, window, bands, mapped)
            summed |= change
            if self.between_dates:
                errors["change"] = change_std

        for name, gaps in _zero_missing(bands, missing).items():
            summed[f"{name} gaps"] = gaps * mapped
        heights = bands.get("height")
        if heights is not None:
            if heights.max() > 2 * TALLEST_M:
                raise LandgaugeError(
                    f"{source} has heights of {heights.max():.0f} m. If you resampled it, use an average, not a sum."
                )
            bands["tree"] = (heights >= TREE_M).astype(np.float32)
        if "agb" in bands:
            bands |= self._error_layers(window, bands)
        bands.pop("remoteness", None)
        if self.mask:
            bands = {name: layer * mapped for name, layer in bands.items()}
        if self.map_errors:
            errors["agb"] = bands["agb_sd"]
        bands.pop("agb_sd", None)
        for name in ("scatter", "between plots"):
            if name in bands:
                errors[name] = bands.pop(name)
        return BlockLayers({"mapped": mapped, **bands, **summed}, errors, heights)

    def _error_layers(self, window: PixelWindow, bands: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the layers from which the errors of a zone's biomass are worked out."""
        source = self.source
        agb = bands["agb"]
        if not source.uncertainty:
            novel = np.zeros_like(agb)
        elif {"unfamiliar", "remoteness"} <= bands.keys():
            novel = novelty(bands["unfamiliar"], bands["remoteness"])
        else:
            novel = np.ones_like(agb)
        fitted = source.fitted
        if not fitted:
            return {"novel agb": agb * novel} if source.uncertainty else {}

        height = bands["height"] if "height" in bands else fitted.height_m(agb)
        tallest_m = max(fitted.height_range_m[1], 1e-3)
        # The margin keeps rounding from making the tallest pixel of the plots taller than itself.
        extrapolated = agb * (height > 1.0001 * tallest_m)
        height_ratio = np.maximum(height / tallest_m, 1)
        extrapolation_error = np.log(height_ratio).clip(MIN_EXTRAPOLATION_ERROR)
        layers = {
            "agb log agb": agb * np.log(agb.clip(1e-9)),
            "scatter": np.sqrt(np.maximum(agb, 0) * (fitted.scatter_t / fitted.plot_area_ha)),
            "extrapolated agb": extrapolated,
            "extrapolation error": extrapolated * extrapolation_error,
        }
        represented_agb = np.zeros_like(agb)
        if self.representation:
            evidence = self.representation.evidence(source.grid[window], height, novel)
            represented_agb = agb * evidence.represented
            layers["represented agb"] = represented_agb
            if self.model_errors:
                patch_error = min(self.representation.survey.relative_error, TRANSFER_BIAS)
                layers["plot offset"] = represented_agb * evidence.log_offset
                layers["between plots"] = represented_agb * novel * patch_error
        # Coefficients from plots on new ground carry the model's error there to all other ground, its own included.
        plot_novelty = fitted.survey.novelty if fitted.survey else 1.0
        layers["novel agb"] = (agb - represented_agb) * np.maximum(novel, plot_novelty)
        return layers

    def _change_layers(
        self, comparison: MapComparison, window: PixelWindow, bands: dict[str, np.ndarray], mapped: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return the layers of change in carbon, and the standard deviation of each pixel's change."""
        then, now, nominal_std = comparison.read(window, bands)
        in_both = ~np.isnan(then + now + nominal_std)
        compared = mapped * in_both
        change = np.where(in_both, now - then, 0) * compared
        factor = self.between_dates.factor if self.between_dates else 0
        std = np.where(in_both, nominal_std, 0) * compared * factor
        # Noise goes both ways, and would count as both gain and loss.
        clear_change = np.where(np.abs(change) > PIXEL_CHANGE_STDS * std, change, 0)
        layers = {
            "compared": compared,
            "earlier": np.where(in_both, then, 0) * compared,
            "change": change,
            "gain": np.maximum(clear_change, 0),
            "loss": np.maximum(-clear_change, 0),
        }
        return layers, std


def _zero_missing(bands: dict[str, np.ndarray], missing: np.ndarray) -> dict[str, np.ndarray]:
    """Put 0 in every band where the map or that band has no value. Return the gaps that a band has of its own."""
    own_gaps = {}
    is_complete = not missing.any()
    for name, layer in bands.items():
        if not is_complete:
            np.copyto(layer, 0, where=missing)
        if np.isnan(layer.min()):  # an index can be undefined where carbon is mapped
            own_gaps[name] = np.isnan(layer)
            np.copyto(layer, 0, where=own_gaps[name])
    return own_gaps


def report_columns(
    zonal: ZonalSums, layers: ReportLayers, off_map_ha: np.ndarray, roots: Roots | None
) -> dict[str, np.ndarray]:
    """Return the report's columns, each with a value for every zone and last for their union.

    A missing number is NaN, and missing text is empty.
    """
    mapped_ha = _positive(zonal.sums["mapped"])
    shared_variance = _shared_variance(zonal, layers)
    table = _area_columns(zonal, layers, off_map_ha)
    table |= _mean_columns(zonal, layers.source, mapped_ha)
    table |= _stock_columns(zonal, layers, mapped_ha, shared_variance, roots)
    if layers.comparison:
        table |= _change_columns(zonal, layers, shared_variance)
    if layers.source.has_biomass:
        # Python's strings are shared between rows, where NumPy's would each be a copy.
        table["allometry"] = np.array([layers.basis.allometry] * len(mapped_ha), object)
        table["interval_covers"] = np.array([layers.basis.interval_covers] * len(mapped_ha), object)
    for name, column in table.items():
        if name.endswith(("_t", "_low", "_high")):
            table[name] = np.round(column, _DECIMALS) + 0.0  # adding 0 turns -0 into 0
    return table


def _positive(values: np.ndarray, minimum: np.ndarray | float = 0) -> np.ndarray:
    """Return the values with NaN for those not above `minimum`, so that they can be divided by."""
    return np.where(values > minimum, values, np.nan)


def _area_columns(zonal: ZonalSums, layers: ReportLayers, off_map_ha: np.ndarray) -> dict[str, np.ndarray]:
    sums = zonal.sums
    area = sums["area"] + off_map_ha
    counted = _positive(area - sums["excluded"], 1e-6 * area)
    fraction = np.minimum(sums["mapped"] / counted, 1)
    fraction = np.where(fraction > _WHOLE, 1, fraction)
    is_excluded = sums["excluded"] >= _WHOLE * area
    coverage = np.select([fraction == 1, fraction > 0, is_excluded], ["whole", "partial", "excluded"], "none")

    table = {"area_ha": area, "mapped_ha": sums["mapped"]}
    if layers.mask:
        table["excluded_ha"] = sums["excluded"]
    table["mapped_share"] = fraction
    table["coverage"] = np.where(area > 0, coverage, "none").astype(object)
    return table


def _mean_columns(zonal: ZonalSums, source: MapFile, mapped_ha: np.ndarray) -> dict[str, np.ndarray]:
    sums = zonal.sums

    def mean(name: str) -> np.ndarray:
        return sums[name] / _positive(mapped_ha - sums[f"{name} gaps"], 1e-6 * mapped_ha)

    table = {"unfamiliar_share": np.full(len(mapped_ha), np.nan)}
    if "unfamiliar" in source.bands:
        table["unfamiliar_share"] = mean("unfamiliar")
    if source.fitted and source.has_biomass:
        table["represented_share"] = np.clip(sums["represented agb"] / _positive(sums["agb"]), 0, 1)
    if "height" in source.bands:
        table["tree_cover"] = sums["tree"] / mapped_ha
        table["height_mean_m"] = mean("height")
        table["height_top_m"] = zonal.top_height_m
    for name in source.indices:
        table[f"{name}_mean"] = mean(name)
    return table


def _stock_columns(
    zonal: ZonalSums, layers: ReportLayers, mapped_ha: np.ndarray, shared_variance: np.ndarray, roots: Roots | None
) -> dict[str, np.ndarray]:
    """Return biomass, and the quantities that are multiples of it, each with its interval."""
    source = layers.source
    has_total = ~np.isnan(mapped_ha) & source.has_biomass
    agb = np.where(has_total, zonal.sums["agb"], np.nan)
    carbon = np.where(has_total, zonal.sums["carbon"], np.nan)
    if layers.has_interval:
        low, high = _interval(agb, _scattered_variance(zonal, layers), shared_variance)
    else:
        low = high = np.full(len(agb), np.nan)

    table = {}
    fraction = np.divide(carbon, agb, out=np.full(len(agb), source.carbon_fraction), where=agb > 0)
    factors = {"agb_t": np.ones(len(agb)), "carbon_t": fraction, "co2e_t": fraction * CO2_PER_CARBON}
    if roots:
        ratio = np.array([math.nan if math.isnan(density) else roots.ratio(density) for density in agb / mapped_ha])
        factors["carbon_with_roots_t"] = fraction * (1 + ratio)
        factors["co2e_with_roots_t"] = fraction * (1 + ratio) * CO2_PER_CARBON
        table["root_ratio"] = ratio
    for name, factor in factors.items():
        table[name] = agb * factor
        table[f"{name}_low"] = low * factor
        table[f"{name}_high"] = high * factor
    table["carbon_t_ha"] = carbon / mapped_ha
    return table


def _scattered_variance(zonal: ZonalSums, layers: ReportLayers) -> np.ndarray:
    """Return the variance, in tonnes squared, of the errors that partly cancel over an area."""
    fitted = layers.source.fitted
    independent = fitted.scatter_t * (1 - sum(fitted.scatter_correlation.weights)) if fitted else 0
    correlated = sum(zonal.variances.get(name, 0) for name in ("agb", "scatter", "between plots"))
    return correlated + zonal.sums["agb"] * independent


def _shared_variance(zonal: ZonalSums, layers: ReportLayers) -> np.ndarray:
    """Return the variance of the logarithm of a total, from the errors that no area averages away."""
    sums = zonal.sums
    fitted = layers.source.fitted
    agb = np.maximum(sums["agb"], 1e-30)
    variance = np.zeros(len(agb))
    if layers.model_errors:
        # Where plots represent the ground, the offset that they zonal takes the place of the model's own errors.
        unrepresented = 1 - sums["represented agb"] / agb
        variance += (layers.model_errors.bias * unrepresented) ** 2
        variance += (TRANSFER_BIAS * sums["novel agb"] / agb) ** 2
        variance += (sums["plot offset"] / agb) ** 2
    if fitted:
        log_height = (sums["agb log agb"] / agb - math.log(fitted.a)) / fitted.b
        # Towards bare ground the relative error of a power law grows without bound, while its biomass vanishes.
        log_height = np.maximum(log_height, math.log(max(fitted.height_range_m[0], 1)))
        variance += (sums["extrapolation error"] / agb) ** 2
        (log_a_variance, covariance), (_, b_variance) = fitted.covariance
        variance += np.maximum(log_a_variance + 2 * covariance * log_height + b_variance * log_height**2, 0)
    return variance


def _interval(total: np.ndarray, scattered: np.ndarray, shared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a log-normal interval, since biomass cannot be negative. For small errors it is the usual 1.645 std."""
    relative = np.log1p(scattered / np.maximum(total, 1e-9) ** 2)
    median = total * np.exp(-relative / 2)
    factor = np.exp(Z90 * np.sqrt(relative + shared))
    return median / factor, np.maximum(median * factor, total + Z90 * np.sqrt(scattered))


def _change_columns(zonal: ZonalSums, layers: ReportLayers, shared_variance: np.ndarray) -> dict[str, np.ndarray]:
    sums = zonal.sums
    is_compared = sums["compared"] > 0
    earlier = np.where(is_compared, sums["earlier"], np.nan)
    change = np.where(is_compared, sums["change"], np.nan)
    verdict = np.full(len(change), "", object)
    low = high = np.full(len(change), np.nan)
    if layers.between_dates:
        level = earlier + change / 2
        std = np.sqrt(zonal.variances["change"] + (layers.between_dates.bias**2 + _NEGLIGIBLE**2) * level**2)
        # The shared errors of biomass scale a change, but cannot make one out of none.
        log_factor = Z90 * np.sqrt(shared_variance)
        larger = np.abs(change) * np.expm1(log_factor)
        smaller = -np.abs(change) * np.expm1(-log_factor)
        low = change - np.hypot(Z90 * std, np.where(change < 0, larger, smaller))
        high = change + np.hypot(Z90 * std, np.where(change < 0, smaller, larger))
        low = np.maximum(low, -earlier * np.exp(log_factor))  # no more can be lost than stood there
        # The zones are tested as one family, and their union on its own.
        is_union = np.arange(len(change)) == len(change) - 1
        for tested in (is_compared & ~is_union, is_compared & is_union):
            verdict[tested] = np.where(significant_changes(change[tested], std[tested]), "yes", "no")
    return {
        "compared_ha": sums["compared"],
        "earlier_carbon_t": earlier,
        "gain_t": np.where(is_compared, sums["gain"], np.nan),
        "loss_t": np.where(is_compared, sums["loss"], np.nan),
        "change_t": change,
        "change_t_low": low,
        "change_t_high": high,
        "change_significant": verdict,
    }
