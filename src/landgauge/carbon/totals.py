"""MERGED: rewrite this docstring.

What a report adds up, block by block.

From sums over zones to the columns of a report: totals, their 90% intervals, and what those rest on.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from landgauge.carbon.change import PIXEL_SIGMAS, Comparison, distinguishable
from landgauge.carbon.fitted_allometry import Representation
from landgauge.carbon.map_file import MapFile
from landgauge.carbon.zonal_sums import BlockLayers, ZonalSums
from landgauge.errors import LandgaugeError
from landgauge.measurements.height_values import TALLEST_M
from landgauge.physics.allometry import CO2_PER_CARBON, Roots
from landgauge.physics.uncertainty import TRANSFER_BIAS, TREE_M, Z90, Correlation, ErrorModel, novelty
from landgauge.raster.grid import Window
from landgauge.vector.mask import MaskOnGrid

MIN_EXTRAPOLATION_ERROR = 0.3
"""Assumed, in the logarithm, for biomass in trees taller than any in the plots."""
_PATCH_REACHES = 1 / 8  # about half the distance between neighbouring plots, within which they cannot see errors
_WHOLE = 0.9999
_DECIMALS = 9  # of a tonne; beyond them lies only rounding
_NEGLIGIBLE = 1e-6  # of a total: float32 rounding is no change


@dataclass(frozen=True)
class ReportLayers:
    source: MapFile
    mask: MaskOnGrid | None = None
    comparison: Comparison | None = None
    between_dates: ErrorModel | None = None

    @property
    def model_errors(self) -> ErrorModel | None:
        """Return the errors of the model that made the map, whichever bands the map has."""
        return self.source.uncertainty.biomass if self.source.uncertainty else None

    @property
    def map_errors(self) -> ErrorModel | None:
        return self.model_errors if "agb_sd" in self.source.bands else None

    @property
    def missing_bands(self) -> list[str]:
        """Return the bands that the intervals of a model's map need, and that this one lacks."""
        if not (self.source.uncertainty and self.source.has_biomass):
            return []
        needed = ["agb_sd", "unfamiliar", "remoteness", *(["height"] if self.source.fitted else [])]
        return [name for name in needed if name not in self.source.bands]

    @property
    def has_interval(self) -> bool:
        """Tell whether the errors are known. Without its pixels' errors, a model's interval would be too narrow."""
        return bool(self.map_errors if self.model_errors else self.source.fitted)

    @cached_property
    def representation(self) -> Representation | None:
        """Return the plots that can speak for this map. A model's errors on other imagery are not its errors here."""
        fitted = self.source.fitted
        if not (fitted and fitted.survey) or self.missing_bands:
            return None
        if fitted.heights == "predicted" and fitted.scenes != self.source.scene_ids:
            return None
        return Representation(fitted.survey)

    @property
    def correlations(self) -> dict[str, Correlation]:
        models = {"agb": self.map_errors, "change": self.between_dates}
        found = {name: model.correlation for name, model in models.items() if model}
        if self.source.fitted and self.source.has_biomass:
            found["scatter"] = self.source.fitted.scatter_correlation
        if self.representation and self.model_errors:
            found["between plots"] = Correlation((self.representation.survey.reach_m * _PATCH_REACHES,), (1.0,))
        return found

    def read(self, window: Window) -> BlockLayers:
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
            self._add_change(self.comparison, window, bands, mapped, summed, errors)

        complete = not missing.any()
        for name, layer in bands.items():
            if not complete:
                np.copyto(layer, 0, where=missing)
            if np.isnan(layer.min()):  # an index can be undefined where carbon is mapped
                gaps = np.isnan(layer)
                summed[f"{name} gaps"] = gaps * mapped
                np.copyto(layer, 0, where=gaps)
        if "height" in bands:
            if bands["height"].max() > 2 * TALLEST_M:
                raise LandgaugeError(
                    f"{source} has heights of {bands['height'].max():.0f} m. "
                    "If you resampled it, use an average, not a sum."
                )
            bands["tree"] = (bands["height"] >= TREE_M).astype(np.float32)
        if "agb" in bands:
            bands |= self._error_layers(window, bands)
        heights = bands.get("height")
        bands.pop("remoteness", None)
        if self.mask:
            bands = {name: layer * mapped for name, layer in bands.items()}
        if (deviation := bands.pop("agb_sd", None)) is not None and self.map_errors:
            errors["agb"] = deviation
        for name in ("scatter", "between plots"):
            if name in bands:
                errors[name] = bands.pop(name)
        return BlockLayers({"mapped": mapped, **bands, **summed}, errors, heights)

    def _error_layers(self, window: Window, bands: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the layers from which the errors of a zone's biomass are worked out."""
        source = self.source
        agb = bands["agb"]
        if not source.uncertainty:
            novel = np.zeros_like(agb)
        elif {"unfamiliar", "remoteness"} <= bands.keys():
            novel = novelty(bands["unfamiliar"], bands["remoteness"])
        else:
            novel = np.ones_like(agb)
        if not (fitted := source.fitted):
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

    def _add_change(
        self,
        comparison: Comparison,
        window: Window,
        bands: dict[str, np.ndarray],
        mapped: np.ndarray,
        summed: dict[str, np.ndarray],
        errors: dict[str, np.ndarray],
    ) -> None:
        then, now, nominal = comparison.read(window, bands)
        both = ~np.isnan(then + now + nominal)
        compared = mapped * both
        then, change = np.where(both, then, 0) * compared, np.where(both, now - then, 0) * compared
        deviation = np.where(both, nominal, 0) * compared * (self.between_dates.factor if self.between_dates else 0)
        # Noise goes both ways, and would count as both gain and loss.
        clear = change * (np.abs(change) > PIXEL_SIGMAS * deviation)
        summed |= {"compared": compared, "earlier": then, "change": change}
        summed |= {"gain": np.maximum(clear, 0), "loss": np.maximum(-clear, 0)}
        if self.between_dates:
            errors["change"] = deviation


@dataclass(frozen=True)
class Basis:
    """What the totals rest on, in the words of every row."""

    allometry: str
    interval_covers: str
    calibrated: bool


def basis_of(layers: ReportLayers) -> Basis:
    source = layers.source
    if not layers.has_interval:
        covers = "no interval: error unknown"
    elif layers.map_errors and source.fitted:
        covers = "height error and allometry error"
    else:
        covers = "allometry error only" if source.fitted else "height error only"
    if source.fitted:
        return Basis(f"calibrated on {source.fitted.plots} {source.fitted.source}", covers, True)
    names = list(source.coefficients.get("allometries", {}))
    origin = "origin unknown" if not names else "user's own a and b" if names == ["own"] else "published formula"
    return Basis(f"uncalibrated ({origin})", covers, False)


def columns(found: ZonalSums, layers: ReportLayers, off_map_ha: np.ndarray, roots: Roots | None) -> dict[str, Any]:
    """One value for each zone, the last being their union; NaN where there is none."""
    sums, source = found.sums, layers.source
    mapped = np.where(sums["mapped"] > 0, sums["mapped"], np.nan)
    area = sums["area"] + off_map_ha
    counted = area - sums["excluded"]
    share = np.minimum(sums["mapped"] / np.where(counted > 1e-6 * area, counted, np.nan), 1)
    share = np.where(share > _WHOLE, 1, share)
    coverage = np.select(
        [share == 1, share > 0, sums["excluded"] >= _WHOLE * area], ["whole", "partial", "excluded"], "none"
    )
    table: dict[str, Any] = {"area_ha": area, "mapped_ha": sums["mapped"]}
    table |= {"excluded_ha": sums["excluded"]} if layers.mask else {}
    table |= {"mapped_share": share, "coverage": np.where(area > 0, coverage, "none")}

    def mean(name: str) -> np.ndarray:
        known = mapped - sums[f"{name} gaps"]
        return sums[name] / np.where(known > 1e-6 * mapped, known, np.nan)

    table["unfamiliar_share"] = mean("unfamiliar") if "unfamiliar" in source.bands else mapped * np.nan
    if source.fitted and source.has_biomass:
        table["represented_share"] = np.clip(
            sums["represented agb"] / np.where(sums["agb"] > 0, sums["agb"], np.nan), 0, 1
        )
    if "height" in source.bands:
        table |= {
            "tree_cover": sums["tree"] / mapped,
            "height_mean_m": mean("height"),
            "height_top_m": found.top_height_m,
        }
    table |= {f"{name}_mean": mean(name) for name in source.indices}

    has_total = ~np.isnan(mapped) & source.has_biomass
    agb, carbon = (np.where(has_total, sums[name], np.nan) for name in ("agb", "carbon"))
    shared = _shared_variance(found, layers)
    low, high = _interval(agb, _scattered_variance(found, layers), shared)
    if not layers.has_interval:
        low = high = agb * np.nan
    fraction = np.divide(carbon, agb, out=np.full(len(agb), source.carbon_fraction), where=agb > 0)
    totals = {"agb_t": 1.0, "carbon_t": fraction, "co2e_t": fraction * CO2_PER_CARBON}
    if roots:
        ratio = np.array([math.nan if math.isnan(density) else roots.ratio(density) for density in agb / mapped])
        totals |= {
            "carbon_with_roots_t": fraction * (1 + ratio),
            "co2e_with_roots_t": fraction * (1 + ratio) * CO2_PER_CARBON,
        }
        table["root_ratio"] = ratio
    for name, factor in totals.items():
        table |= {name: agb * factor, f"{name}_low": low * factor, f"{name}_high": high * factor}
    table["carbon_t_ha"] = carbon / mapped
    if layers.comparison:
        table |= _change(found, layers, shared)
    if source.has_biomass:
        basis = basis_of(layers)
        table |= {"allometry": [basis.allometry] * len(area), "interval_covers": [basis.interval_covers] * len(area)}
    return {
        name: np.round(column, _DECIMALS) + 0.0 if name.endswith(("_t", "_low", "_high")) else column
        for name, column in table.items()
    }


def _scattered_variance(found: ZonalSums, layers: ReportLayers) -> np.ndarray:
    """In tonnes squared: the errors that partly cancel over an area."""
    fitted = layers.source.fitted
    independent = fitted.scatter_t * (1 - sum(fitted.scatter_correlation.weights)) if fitted else 0
    correlated = sum(found.variances.get(name, 0) for name in ("agb", "scatter", "between plots"))
    return correlated + found.sums["agb"] * independent


def _shared_variance(found: ZonalSums, layers: ReportLayers) -> np.ndarray:
    """Of the logarithm of a total: the errors that no area averages away."""
    sums, source = found.sums, layers.source
    agb = np.maximum(sums["agb"], 1e-30)
    variance = np.zeros(len(agb))
    if layers.model_errors:
        # Where plots represent the ground, the offset that they found takes the place of the model's own errors.
        unrepresented = 1 - sums["represented agb"] / agb
        variance += (layers.model_errors.bias * unrepresented) ** 2
        variance += (TRANSFER_BIAS * sums["novel agb"] / agb) ** 2
        variance += (sums["plot offset"] / agb) ** 2
    if fitted := source.fitted:
        log_height = (sums["agb log agb"] / agb - math.log(fitted.a)) / fitted.b
        # Towards bare ground the relative error of a power law grows without bound, while its biomass vanishes.
        log_height = np.maximum(log_height, math.log(max(fitted.height_range_m[0], 1)))
        variance += (sums["extrapolation error"] / agb) ** 2
        (of_a, both), (_, of_b) = fitted.covariance
        variance += np.maximum(of_a + 2 * both * log_height + of_b * log_height**2, 0)
    return variance


def _interval(total: np.ndarray, scattered: np.ndarray, shared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Log-normal, since biomass cannot be negative; for small errors that is the usual 1.645 deviations."""
    relative = np.log1p(scattered / np.maximum(total, 1e-9) ** 2)
    centre, reach = total * np.exp(-relative / 2), np.exp(Z90 * np.sqrt(relative + shared))
    return centre / reach, np.maximum(centre * reach, total + Z90 * np.sqrt(scattered))


def _change(found: ZonalSums, layers: ReportLayers, shared: np.ndarray) -> dict[str, Any]:
    sums, errors = found.sums, layers.between_dates
    compared = sums["compared"] > 0
    earlier, change, gain, loss = (
        np.where(compared, sums[name], np.nan) for name in ("earlier", "change", "gain", "loss")
    )
    verdict = np.full(len(change), "", object)
    low = high = change * np.nan
    if errors:
        level = earlier + change / 2
        deviation = np.sqrt(found.variances["change"] + (errors.bias**2 + _NEGLIGIBLE**2) * level**2)
        # The shared errors of biomass scale a change, but cannot make one out of none.
        larger, smaller = (
            np.abs(change) * np.expm1(Z90 * np.sqrt(shared)),
            -np.abs(change) * np.expm1(-Z90 * np.sqrt(shared)),
        )
        low = change - np.hypot(Z90 * deviation, np.where(change < 0, larger, smaller))
        high = change + np.hypot(Z90 * deviation, np.where(change < 0, smaller, larger))
        low = np.maximum(low, -earlier * np.exp(Z90 * np.sqrt(shared)))  # no more can be lost than stood there
        for tested in (np.flatnonzero(compared[:-1]), np.flatnonzero(compared[-1:]) + len(compared) - 1):
            verdict[tested] = np.where(distinguishable(change[tested], deviation[tested]), "yes", "no")
    return {
        "compared_ha": sums["compared"],
        "earlier_carbon_t": earlier,
        "gain_t": gain,
        "loss_t": loss,
        "change_t": change,
        "change_t_low": low,
        "change_t_high": high,
        "change_significant": verdict,
    }
