"""MERGED: rewrite this docstring.

The mapped heights inside each plot.

Fitting biomass = a x height^b to plots.

`landgauge calibrate`.
"""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, repeat
from typing import Any

import numpy as np
import shapely
from scipy.interpolate import CubicSpline
from scipy.optimize import minimize_scalar

from landgauge import parsing
from landgauge.carbon.fitted_allometry import (
    FittedAllometry,
    PlotRecord,
    PlotSurvey,
    canopy_weights,
    height_detail_m,
    record_survey,
)
from landgauge.carbon.map_file import MapFile
from landgauge.errors import LandgaugeError
from landgauge.inputs import split_layer
from landgauge.measurements.field_plots import Plots, read_plots
from landgauge.options.per_command import CalibrateOptions
from landgauge.outputs import check_output, guarded, write_whole
from landgauge.physics.allometry import Allometry, expectation, height_of_high_quantile
from landgauge.physics.uncertainty import Correlation, correlation_of_points, height_ceiling_m, novelty, widening
from landgauge.physics.variables import UNCERTAINTY
from landgauge.raster.file import reading
from landgauge.raster.grid import Window
from landgauge.raster.parallel import run_blocks
from landgauge.vector.coverage import pixel_areas_ha, pixel_coverage
from landgauge.vector.features import in_pixels, repaired

EXPONENTS = np.linspace(0.1, 6, 60)
_MIN_MAPPED_SHARE = 0.9
_MAX_PIXELS = 1 << 20
_NEIGHBOURHOOD = 512
_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64)
_BANDS = ("height", "height_low", "height_high", "unfamiliar", "remoteness", "agb", "carbon")
MIN_PLOTS = 8
_FOLDS = 10
_MIN_POWER = 1e-3  # keeps a plot with trees that the map missed from being infinitely unlikely
_CACHE_BYTES = 128 << 20
_MAX_POINTS_KEPT = 300


@dataclass(frozen=True)
class PlotHeights:
    powers: np.ndarray
    """The mean of height to the power of each of `EXPONENTS`, worked out as the map works out biomass."""
    mean_height_m: float
    tallest_m: float
    area_ha: float
    centre_m: tuple[float, float]
    """From the map's top left corner."""
    tallest_quantile_m: float = 0.0
    canopy_m: float = 0.0
    """The height of its trees: the mean height, weighted by height."""
    novelty: float = 0.0
    """How new its trees are to the model."""


def read_plot_heights(source: MapFile, plots: Plots) -> list[PlotHeights | str]:
    """For each plot its footprint, or why it has none."""
    outlines = _outlines(source, plots)
    found: list[PlotHeights | str] = ["off the map"] * len(outlines)
    # Neighbouring plots share the map's tiles, so they are read together.
    neighbours: dict[tuple[int, int], dict[int, Window]] = defaultdict(dict)
    for position, (left, top, right, bottom) in enumerate(np.nan_to_num(shapely.bounds(outlines)).tolist()):
        around = Window(math.floor(top), math.floor(left), math.ceil(bottom - top) + 1, math.ceil(right - left) + 1)
        if window := around.intersection(source.grid.window):
            if window.area > _MAX_PIXELS:
                found[position] = "larger than a million pixels"
            else:
                neighbours[window.row // _NEIGHBOURHOOD, window.col // _NEIGHBOURHOOD][position] = window

    def read(group: dict[int, Window]) -> dict[int, PlotHeights | str]:
        held, positions = reduce(Window.union, group.values()), list(group)
        layers = source.read(_BANDS, source.grid[held]) | {"hectares": pixel_areas_ha(source.grid[held])}
        return {
            positions[at]: _footprint(
                source, outlines[positions[at]], shares, {name: part.view(each, held) for name, each in layers.items()}
            )
            for at, part, shares in pixel_coverage(outlines[positions], held)
        }

    for each in run_blocks(read, [neighbours[place] for place in sorted(neighbours)], label="Reading plots"):
        for position, footprint in each.items():
            found[position] = footprint
    return found


def _footprint(
    source: MapFile, outline: shapely.Geometry, shares: np.ndarray, layers: dict[str, np.ndarray]
) -> PlotHeights | str:
    shares, pixels = shares * ~np.isnan(layers["height"]), outline.area
    if (mapped := shares.sum() / pixels) < _MIN_MAPPED_SHARE:
        return f"only {mapped:.0%} of it is mapped"
    inside = shares > 0
    weights = (shares[inside] / shares.sum()).astype(float)
    layers = {name: layer[inside].astype(float) for name, layer in layers.items()}
    heights = _distribution(source, layers)
    canopy = weights * canopy_weights(layers["height"])
    novel = novelty(layers["unfamiliar"], layers["remoteness"]) if source.uncertainty else np.zeros(len(canopy))
    # The exponents are multiples of the first, so each power is the last one times the first.
    raised = accumulate(repeat(heights ** EXPONENTS[0], len(EXPONENTS)), np.multiply)
    powers = np.array([each.dot(weights) for each in raised]).T
    (left, top, right, bottom), (across, down) = outline.bounds, source.grid.pixel_size_m
    return PlotHeights(
        expectation(powers) if len(powers) > 1 else powers[0],
        float(layers["height"] @ weights),
        float(layers["height"].max()),
        pixels * float(layers["hectares"][0]),
        ((left + right) / 2 * across, (top + bottom) / 2 * down),
        float(heights.max()),
        float(np.average(np.maximum(layers["height"], 0), weights=canopy)),
        float(np.average(novel, weights=canopy)),
    )


def _distribution(source: MapFile, layers: dict[str, np.ndarray]) -> np.ndarray:
    """The quantiles over which the map averaged biomass, or its one height."""
    if not source.uncertainty:
        return np.maximum(layers["height"], 0)[None]
    interval = np.stack([layers[name] for name in ("height_low", "height", "height_high")])
    wider = widening(novelty(layers["unfamiliar"], layers["remoteness"]))
    quantiles = source.uncertainty.interval.undo(interval, wider)
    low, high = source.uncertainty.distribution.apply(quantiles)
    if source.ceiling_m:
        # An interval that was cut off at the ceiling no longer tells the high quantile, but the biomass does.
        cut_off = layers["height_high"] >= 0.9999 * source.ceiling_m * wider
        allometry = Allometry(**next(iter(source.coefficients["allometries"].values())))
        implied = height_of_high_quantile(allometry, layers["agb"], low, quantiles[1])
        high = np.where(cut_off, np.maximum(high, implied), high)
    ceiling_m = source.ceiling_m or height_ceiling_m(source.uncertainty.scatter_top_m)
    return np.minimum([low, quantiles[1], high], ceiling_m)


def _outlines(source: MapFile, plots: Plots) -> np.ndarray:
    outlines = plots.shapes.copy()
    points = ~np.isnan(plots.radius_m)
    outlines[~points] = in_pixels(repaired(plots.shapes[~points]), plots.crs, source.grid)
    xs, ys = shapely.get_coordinates(plots.shapes[points]).T
    centres = source.grid.pixels_of(xs, ys, plots.crs).T
    across, down = source.grid.pixel_size_m
    circle = np.column_stack([_CIRCLE.real / across, _CIRCLE.imag / down])
    rings = (
        np.nan_to_num(centres, nan=-1e9, posinf=-1e9, neginf=-1e9)[:, None]
        + plots.radius_m[points, None, None] * circle
    )
    outlines[points] = shapely.polygons(rings) if points.any() else []
    return outlines


@dataclass(frozen=True)
class AllometryFit:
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


def fit_allometry(footprints: Sequence[PlotHeights], agb: np.ndarray, name: object) -> AllometryFit:
    """By quasi-Poisson likelihood. Unlike a straight line through logarithms, it takes bare plots and leaves the
    plots' total unbiased."""
    log_powers = CubicSpline(EXPONENTS, np.log([np.maximum(plot.powers, _MIN_POWER) for plot in footprints]), axis=1)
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
    return AllometryFit(
        a,
        b,
        bread @ scores.T @ scores @ bread,
        float(scatter),
        correlation,
        int(np.abs(standardised).argmax()),
        fitted,
        held_out,
    )


def survey_of(source: MapFile, footprints: Sequence[PlotHeights], agb: np.ndarray, fit: AllometryFit) -> PlotSurvey:
    """Describe the plots, so that a report can tell which ground they represent."""
    cols, rows = (np.array([plot.centre_m for plot in footprints]) / source.grid.pixel_size_m).T
    lons, lats = source.grid.lonlat(cols, rows)
    records = [
        PlotRecord(float(lon), float(lat), plot.canopy_m, plot.novelty, float(measured), float(mapped))
        for plot, lon, lat, measured, mapped in zip(footprints, lons, lats, agb, fit.fitted, strict=True)
    ]
    return record_survey(records, source.grid.pixel_side_m)


@guarded
def calibrate(options: CalibrateOptions) -> dict[str, Any]:
    """Fit an allometry to measured biomass against a map's heights, for `map --allometry`."""
    target = parsing.path(options.output)
    check_output(
        target,
        overwrite=options.overwrite,
        inputs=[parsing.path(options.map), split_layer(str(parsing.path(options.plots)))[0]],
    )
    with reading(_CACHE_BYTES):
        source = MapFile(parsing.path(options.map))
        needed = ["height", *(variable.name for variable in UNCERTAINTY if source.uncertainty)]
        if source.ceiling_m and not source.has_biomass:
            needed.append("agb")
        if missing := [name for name in needed if name not in source.bands]:
            raise LandgaugeError(
                f"{source} has no band {missing[0]}. Make it with --model or --height, and no --variables."
            )
        if source.tags.get("model_preset") == "paper":
            raise LandgaugeError(
                f"{source} is from a --preset paper model, whose allometry is fixed. Use a default model."
            )
        assert source.grid.crs is not None
        given = read_plots(
            str(options.plots),
            map_crs=source.grid.crs,
            bounds=source.grid.bounds,
            crs=options.crs,
            radius=options.radius,
            agb_field=options.agb_field,
        )
        found = read_plot_heights(source, given)

    dropped = given.dropped + [
        (name, why) for name, why in zip(given.names, found, strict=True) if isinstance(why, str)
    ]
    footprints = [plot for plot in found if isinstance(plot, PlotHeights)]
    if len(footprints) < MIN_PLOTS:
        example = f" {len(dropped)} were dropped, such as {dropped[-1][0]}: {dropped[-1][1]}." if dropped else ""
        raise LandgaugeError(
            f"{options.plots} has {len(footprints)} usable plots on {source}, and a fit needs {MIN_PLOTS}.{example} "
            "Give more plots, and check their --crs."
        )
    used = np.flatnonzero([isinstance(plot, PlotHeights) for plot in found])
    agb = given.agb[used]
    fit = fit_allometry(footprints, agb, options.plots)
    errors = fit.held_out - agb
    explained = 1 - np.mean(errors**2) / agb.var()
    worst = f"{given.names[used[fit.worst]]} ({agb[fit.worst]:.4g} t/ha, predicted {fit.held_out[fit.worst]:.4g})"
    if not explained > 0:
        raise LandgaugeError(
            f"The heights of {source} predict the biomass in {options.plots} no better than its mean "
            f"(cross-validated R2 {explained:.2f}), so they cannot be calibrated. The furthest plot is {worst}. "
            "Check it for a typing error, check the coordinates, or use a better model."
        )
    fitted = FittedAllometry(
        a=fit.a,
        b=fit.b,
        covariance=fit.covariance.tolist(),
        scatter_t=fit.scatter_t,
        scatter_correlation=fit.correlation,
        plot_area_ha=np.median([plot.area_ha for plot in footprints]),
        file=split_layer(str(options.plots))[0].name,
        heights="predicted" if "model" in source.tags else "measured",
        model=source.tags.get("model"),
        model_sha256=source.tags.get("model_sha256"),
        pixel_size_m=height_detail_m(source.tags, source.grid),
        scenes=source.scene_ids,
        source=given.kind if "plots" in given.kind else f"{given.kind} footprints",
        plots=len(footprints),
        height_range_m=(min(plot.mean_height_m for plot in footprints), max(plot.tallest_m for plot in footprints)),
        cross_validation={
            "rmse_t_ha": math.sqrt(np.mean(errors**2)),
            "mae_t_ha": np.abs(errors).mean(),
            "bias_t_ha": errors.mean(),
            "bias_percent": 100 * errors.sum() / agb.sum(),
            "r2": explained,
        },
        points=np.column_stack([agb, fit.held_out])[:: math.ceil(len(agb) / _MAX_POINTS_KEPT)].round(1).tolist(),
        tallest_quantile_m=max(plot.tallest_quantile_m for plot in footprints),
        survey=survey_of(source, footprints, agb, fit),
    )
    record = fitted.model_dump(mode="json")
    record["dropped"] = [{"plot": name, "reason": why} for name, why in dropped]
    write_whole(target, json.dumps(record, indent=1).encode())
    del record["points"], record["survey"]["plots"]
    return {"output": str(target), **record, "furthest_plot": worst, "notes": given.notes}
