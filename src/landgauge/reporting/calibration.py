"""Fitting biomass = a x height^b to plots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import minimize_scalar

from landgauge.errors import LandgaugeError
from landgauge.mapping.fitted import PlotRecord, PlotSurvey
from landgauge.physics.correlation import Correlation, correlation_of_points
from landgauge.reporting.footprints import EXPONENTS, Footprint
from landgauge.reporting.maps import MapFile
from landgauge.reporting.representation import record_survey

FEWEST_PLOTS = 8
_FOLDS = 10
_LEAST_POWER = 1e-3  # keeps a plot with trees that the map missed from being infinitely unlikely


@dataclass(frozen=True)
class Fit:
    a: float
    b: float
    covariance: np.ndarray
    scatter_t: float
    correlation: Correlation
    worst: int
    """The position of the plot furthest from the curve, for its biomass."""
    fitted: np.ndarray
    """Each plot's biomass on the curve."""
    held_out: np.ndarray
    """Each plot's biomass as predicted by a fit that left its neighbourhood out."""


def fit_allometry(footprints: Sequence[Footprint], agb: np.ndarray, name: object) -> Fit:
    """By quasi-Poisson likelihood. Unlike a straight line through logarithms, it takes bare plots and leaves the
    plots' total unbiased."""
    log_powers = CubicSpline(EXPONENTS, np.log([np.maximum(plot.powers, _LEAST_POWER) for plot in footprints]), axis=1)
    areas = np.array([plot.area_ha for plot in footprints])

    def solve(used: np.ndarray) -> tuple[float, float]:
        """For a given b, the best a makes the totals agree; that leaves a search over b alone."""
        total = agb[used].sum()

        def misfit(b: float) -> float:
            logs = log_powers(b)[used]
            return total * math.log(np.exp(logs).sum()) - agb[used] @ logs

        b = minimize_scalar(misfit, bounds=EXPONENTS[[0, -1]], method="bounded", options={"xatol": 1e-7}).x
        return float(total / np.exp(log_powers(b)[used]).sum()), float(b)

    a, b = solve(np.ones(len(agb), bool))
    slopes = log_powers(b, 1)
    if a and b >= EXPONENTS[-1] - 0.01:
        raise LandgaugeError(
            f"Biomass in {name} varies far more than the mapped heights do (an exponent above {EXPONENTS[-1]:g}). "
            "If the heights are a model's, train it for longer; and check the plots for a typing error."
        )
    if not a or np.ptp(slopes) < 0.05 or b <= EXPONENTS[0] + 0.01:
        raise LandgaugeError(
            f"Biomass in {name} does not follow the mapped heights, so no curve fits. Give plots from low to tall "
            "stands, and check their coordinates and CRS."
        )
    fitted = a * np.exp(log_powers(b))
    design = np.column_stack([np.ones(len(agb)), slopes])
    bread = np.linalg.inv(design.T @ (design * fitted[:, None]))
    leverage = np.minimum(np.einsum("ij,jk,ik->i", design, bread, design) * fitted, 0.9)
    # The sandwich estimate holds however the scatter grows with biomass.
    scores = design * ((agb - fitted) / np.sqrt(1 - leverage))[:, None]
    scatter = np.sum(((agb - fitted) * areas) ** 2 / (1 - leverage)) / (fitted @ areas)

    centres = np.array([plot.centre_m for plot in footprints])
    held_out = np.empty(len(agb))
    for fold in np.array_split(
        np.argsort(centres[:, np.ptp(centres, axis=0).argmax()], kind="stable"), min(_FOLDS, len(agb))
    ):
        fold_a, fold_b = solve(~np.isin(np.arange(len(agb)), fold))
        held_out[fold] = fold_a * np.exp(log_powers(fold_b)[fold])
    standardised = (agb - fitted) / np.sqrt(fitted + 0.05 * fitted.mean())
    correlation = correlation_of_points(centres, standardised, 100 * math.sqrt(np.median(areas)))
    return Fit(
        a,
        b,
        bread @ scores.T @ scores @ bread,
        float(scatter),
        correlation,
        int(np.abs(standardised).argmax()),
        fitted,
        held_out,
    )


def survey_of(source: MapFile, footprints: Sequence[Footprint], agb: np.ndarray, fit: Fit) -> PlotSurvey:
    """Describe the plots, so that a report can tell which ground they represent."""
    cols, rows = (np.array([plot.centre_m for plot in footprints]) / source.grid.pixel_size_m).T
    lons, lats = source.grid.lonlat(cols, rows)
    records = [
        PlotRecord(float(lon), float(lat), plot.canopy_m, plot.novelty, float(measured), float(mapped))
        for plot, lon, lat, measured, mapped in zip(footprints, lons, lats, agb, fit.fitted, strict=True)
    ]
    return record_survey(records, source.grid.pixel_side_m)
