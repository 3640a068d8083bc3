"""From sums over zones to the columns of a report: totals, their 90% intervals, and what those rest on."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from landgauge.physics.carbon import CO2_PER_CARBON, Roots
from landgauge.physics.intervals import TRANSFER_BIAS, Z90
from landgauge.reporting.change import distinguishable
from landgauge.reporting.layers import ReportLayers
from landgauge.reporting.zonal import ZonalSums

_WHOLE = 0.9999
_DECIMALS = 9  # of a tonne; beyond them lies only rounding
_NEGLIGIBLE = 1e-6  # of a total: float32 rounding is no change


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
