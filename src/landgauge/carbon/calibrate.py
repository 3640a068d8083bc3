"""The `calibrate` command: read a map's heights inside each plot, and fit biomass = a x height^b to the plots."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, repeat
from pathlib import Path
from typing import cast

import numpy as np
import shapely
from scipy.interpolate import CubicSpline
from scipy.optimize import minimize_scalar

from landgauge import parsing
from landgauge.carbon.fitted_allometry import (
    FittedAllometry,
    PlotRecord,
    canopy_weights,
    height_detail_m,
    record_survey,
)
from landgauge.carbon.map_file import MapFile
from landgauge.claims import guarded
from landgauge.errors import LandgaugeError
from landgauge.inputs import split_layer
from landgauge.measurements.field_plots import Plots, read_plots
from landgauge.options.per_command import CalibrateOptions
from landgauge.outputs import check_output, write_whole
from landgauge.physics.allometry import Allometry, expectation, height_of_high_quantile
from landgauge.physics.metrics import ErrorSums
from landgauge.physics.uncertainty import Correlation, correlation_of_points, height_ceiling_m, novelty, widening
from landgauge.physics.variables import UNCERTAINTY
from landgauge.raster.file import reading
from landgauge.raster.grid import PixelWindow
from landgauge.raster.parallel import run_blocks
from landgauge.results import CalibrateResult
from landgauge.vector.coverage import Rings, pixel_areas_ha
from landgauge.vector.features import in_pixels, repaired

EXPONENTS = np.linspace(0.1, 6, 60)
_MIN_MAPPED_FRACTION = 0.9
_MAX_PIXELS = 1 << 20
_NEIGHBOURHOOD_PIXELS = 512
_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64)
_BANDS = ("height", "height_low", "height_high", "unfamiliar", "remoteness", "agb", "carbon")
MIN_PLOTS = 8
_FOLDS = 10
_MIN_POWER = 1e-3  # keeps a plot with trees that the map missed from being infinitely unlikely
_CACHE_BYTES = 128 << 20
_MAX_POINTS_KEPT = 300


@dataclass(frozen=True)
class PlotHeights:
    """What a map shows inside one plot."""

    powers: np.ndarray
    """The mean of height to the power of each of `EXPONENTS`, worked out as the map works out biomass."""
    mean_height_m: float
    tallest_m: float
    area_ha: float
    centre_m: tuple[float, float]
    """Its position, measured from the map's top left corner."""
    tallest_quantile_m: float = 0.0
    canopy_m: float = 0.0
    """The height of its trees: the mean height, weighted by height."""
    novelty: float = 0.0
    """How new its trees are to the model."""


@dataclass(frozen=True)
class AllometryFit:
    """A fitted curve, its errors, and what it predicts for each plot."""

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


@guarded
def calibrate(options: CalibrateOptions) -> CalibrateResult:
    """Fit an allometry to measured biomass against a map's heights, for `map --allometry`."""
    target = parsing.path(options.output)
    plots_file = split_layer(str(parsing.path(options.plots)))[0]
    check_output(target, overwrite=options.overwrite, inputs=[parsing.path(options.map), plots_file])
    with reading(_CACHE_BYTES):
        source = _open_height_map(parsing.path(options.map))
        assert source.grid.crs is not None
        plots = read_plots(
            str(options.plots),
            map_crs=source.grid.crs,
            bounds=source.grid.bounds,
            crs=options.crs,
            radius=options.radius,
            agb_field=options.agb_field,
        )
        found = read_plot_heights(source, plots)

    footprints = [each for each in found if isinstance(each, PlotHeights)]
    used = [position for position, each in enumerate(found) if isinstance(each, PlotHeights)]
    unmapped = [(name, each) for name, each in zip(plots.names, found, strict=True) if isinstance(each, str)]
    dropped = plots.dropped + unmapped
    if len(footprints) < MIN_PLOTS:
        example = f" {len(dropped)} were dropped, such as {dropped[-1][0]}: {dropped[-1][1]}." if dropped else ""
        raise LandgaugeError(
            f"{options.plots} has {len(footprints)} usable plots on {source}, and a fit needs {MIN_PLOTS}.{example} "
            "Give more plots, and check their --crs."
        )

    agb = plots.agb[used]
    fit = fit_allometry(footprints, agb, options.plots)
    scores = _cross_validation_scores(fit, agb)
    furthest = f"{plots.names[used[fit.worst]]} ({agb[fit.worst]:.4g} t/ha, predicted {fit.held_out[fit.worst]:.4g})"
    if not scores["r2"] > 0:
        raise LandgaugeError(
            f"The heights of {source} predict the biomass in {options.plots} no better than its mean "
            f"(cross-validated R2 {scores['r2']:.2f}), so they cannot be calibrated. The furthest plot is {furthest}. "
            "Check it for a typing error, check the coordinates, or use a better model."
        )

    kind = plots.kind if "plots" in plots.kind else f"{plots.kind} footprints"
    record = _describe_fit(fit, scores, footprints, agb, source, plots_file.name, kind).model_dump(mode="json")
    record["dropped"] = [{"plot": name, "reason": reason} for name, reason in dropped]
    write_whole(target, json.dumps(record, indent=1).encode())
    del record["points"], record["survey"]["plots"]
    return cast("CalibrateResult", {"output": str(target), **record, "furthest_plot": furthest, "notes": plots.notes})


def _open_height_map(path: Path) -> MapFile:
    """Open a map, and refuse one from which the distribution of each pixel's height cannot be recovered."""
    source = MapFile(path)
    needed = ["height"]
    if source.uncertainty:
        needed += [variable.name for variable in UNCERTAINTY]
    if source.ceiling_m and not source.has_biomass:
        needed.append("agb")
    for name in needed:
        if name not in source.bands:
            raise LandgaugeError(f"{source} has no band {name}. Make it with --model or --height, and no --variables.")
    if source.tags.get("model_preset") == "paper":
        raise LandgaugeError(f"{source} is from a --preset paper model, whose allometry is fixed. Use a default model.")
    return source


def _cross_validation_scores(fit: AllometryFit, agb: np.ndarray) -> dict[str, float]:
    sums = ErrorSums.of(fit.held_out, agb, centre=float(agb.mean()))
    return {
        "rmse_t_ha": sums.rmse,
        "mae_t_ha": sums.mae,
        "bias_t_ha": sums.bias,
        "bias_percent": 100 * sums.error / float(agb.sum()),
        "r2": math.nan if sums.r2 is None else sums.r2,
    }


def _describe_fit(
    fit: AllometryFit,
    scores: dict[str, float],
    footprints: Sequence[PlotHeights],
    agb: np.ndarray,
    source: MapFile,
    file_name: str,
    kind: str,
) -> FittedAllometry:
    """Return the fit as the allometry file stores it, with the map and the plots that it came from."""
    cols, rows = (np.array([plot.centre_m for plot in footprints]) / source.grid.pixel_size_m).T
    lons, lats = source.grid.lonlat(cols, rows)
    records = [
        PlotRecord(float(lon), float(lat), plot.canopy_m, plot.novelty, float(measured), float(mapped))
        for plot, lon, lat, measured, mapped in zip(footprints, lons, lats, agb, fit.fitted, strict=True)
    ]
    step = math.ceil(len(agb) / _MAX_POINTS_KEPT)
    points = np.column_stack([agb, fit.held_out])[::step]
    return FittedAllometry(
        a=fit.a,
        b=fit.b,
        covariance=fit.covariance.tolist(),
        scatter_t=fit.scatter_t,
        scatter_correlation=fit.correlation,
        plot_area_ha=np.median([plot.area_ha for plot in footprints]),
        file=file_name,
        heights="predicted" if "model" in source.tags else "measured",
        model=source.tags.get("model"),
        model_sha256=source.tags.get("model_sha256"),
        pixel_size_m=height_detail_m(source.tags, source.grid),
        scenes=source.scene_ids,
        source=kind,
        plots=len(footprints),
        height_range_m=(min(plot.mean_height_m for plot in footprints), max(plot.tallest_m for plot in footprints)),
        cross_validation=scores,
        points=points.round(1).tolist(),
        tallest_quantile_m=max(plot.tallest_quantile_m for plot in footprints),
        survey=record_survey(records, source.grid.pixel_side_m),
    )


def read_plot_heights(source: MapFile, plots: Plots) -> list[PlotHeights | str]:
    """Return for each plot the heights in its footprint, or the reason that it has none."""
    outlines = _plot_outlines(source, plots)
    found: list[PlotHeights | str] = ["off the map"] * len(outlines)
    # Neighbouring plots share the map's tiles, so they are read together.
    neighbours: dict[tuple[int, int], dict[int, PixelWindow]] = defaultdict(dict)
    bounds = np.nan_to_num(shapely.bounds(outlines))
    for position, (left, top, right, bottom) in enumerate(bounds.tolist()):
        around = PixelWindow(
            math.floor(top), math.floor(left), math.ceil(bottom - top) + 1, math.ceil(right - left) + 1
        )
        window = around.intersection(source.grid.window)
        if window and window.area > _MAX_PIXELS:
            found[position] = "larger than a million pixels"
        elif window:
            neighbours[window.row // _NEIGHBOURHOOD_PIXELS, window.col // _NEIGHBOURHOOD_PIXELS][position] = window

    def read(group: dict[int, PixelWindow]) -> dict[int, PlotHeights | str]:
        block = reduce(PixelWindow.union, group.values())
        layers = source.read(_BANDS, source.grid[block])
        layers["hectares"] = pixel_areas_ha(source.grid[block])
        positions = list(group)
        results = {}
        for index, part, fractions in Rings(outlines[positions]).cover(block):
            position = positions[index]
            own_layers = {name: part.view(layer, block) for name, layer in layers.items()}
            results[position] = _heights_in_footprint(source, outlines[position], fractions, own_layers)
        return results

    groups = [neighbours[place] for place in sorted(neighbours)]
    for results in run_blocks(read, groups, label="Reading plots"):
        for position, result in results.items():
            found[position] = result
    return found


def _heights_in_footprint(
    source: MapFile, outline: shapely.Geometry, fractions: np.ndarray, layers: dict[str, np.ndarray]
) -> PlotHeights | str:
    fractions = np.where(np.isnan(layers["height"]), 0, fractions)
    mapped_fraction = fractions.sum() / outline.area
    if mapped_fraction < _MIN_MAPPED_FRACTION:
        return f"only {mapped_fraction:.0%} of it is mapped"
    inside = fractions > 0
    weights = (fractions[inside] / fractions.sum()).astype(float)
    layers = {name: layer[inside].astype(float) for name, layer in layers.items()}
    heights = _height_quantiles(source, layers)
    canopy = weights * canopy_weights(layers["height"])
    novel = novelty(layers["unfamiliar"], layers["remoteness"]) if source.uncertainty else np.zeros(len(canopy))
    # The exponents are multiples of the first, so each power is the last one times the first.
    raised = accumulate(repeat(heights ** EXPONENTS[0], len(EXPONENTS)), np.multiply)
    powers = np.array([each.dot(weights) for each in raised]).T
    left, top, right, bottom = outline.bounds
    pixel_width_m, pixel_height_m = source.grid.pixel_size_m
    return PlotHeights(
        powers=expectation(powers) if len(powers) > 1 else powers[0],
        mean_height_m=float(layers["height"] @ weights),
        tallest_m=float(layers["height"].max()),
        area_ha=outline.area * float(layers["hectares"][0]),
        centre_m=((left + right) / 2 * pixel_width_m, (top + bottom) / 2 * pixel_height_m),
        tallest_quantile_m=float(heights.max()),
        canopy_m=float(np.average(np.maximum(layers["height"], 0), weights=canopy)),
        novelty=float(np.average(novel, weights=canopy)),
    )


def _height_quantiles(source: MapFile, layers: dict[str, np.ndarray]) -> np.ndarray:
    """Return the quantiles over which the map averaged biomass, or its one height."""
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


def _plot_outlines(source: MapFile, plots: Plots) -> np.ndarray:
    """Return each plot's footprint in the map's pixels: its own polygon, or a circle around its point."""
    outlines = plots.shapes.copy()
    is_point = ~np.isnan(plots.radius_m)
    outlines[~is_point] = in_pixels(repaired(plots.shapes[~is_point]), plots.crs, source.grid)
    if is_point.any():
        xs, ys = shapely.get_coordinates(plots.shapes[is_point]).T
        centres = source.grid.pixels_of(xs, ys, plots.crs).T
        centres = np.where(np.isfinite(centres), centres, -1e9)  # far off the map
        pixel_width_m, pixel_height_m = source.grid.pixel_size_m
        circle = np.column_stack([_CIRCLE.real / pixel_width_m, _CIRCLE.imag / pixel_height_m])
        outlines[is_point] = shapely.polygons(centres[:, None] + plots.radius_m[is_point, None, None] * circle)
    return outlines


def fit_allometry(footprints: Sequence[PlotHeights], agb: np.ndarray, name: object) -> AllometryFit:
    """Fit the curve by quasi-Poisson likelihood. Messages call the plots `name`.

    Unlike a straight line through logarithms, this takes bare plots and leaves the plots' total unbiased.
    """
    powers = np.maximum([plot.powers for plot in footprints], _MIN_POWER)
    log_powers = CubicSpline(EXPONENTS, np.log(powers), axis=1)
    a, b = _solve(log_powers, agb, np.ones(len(agb), bool))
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
    residuals = agb - fitted
    design = np.column_stack([np.ones(len(agb)), slopes])
    inverse_information = np.linalg.inv(design.T @ (design * fitted[:, None]))
    leverage = np.einsum("ij,jk,ik->i", design, inverse_information, design) * fitted
    leverage = np.minimum(leverage, 0.9)
    # The sandwich estimate holds however the scatter grows with biomass.
    gradients = design * (residuals / np.sqrt(1 - leverage))[:, None]
    covariance = inverse_information @ gradients.T @ gradients @ inverse_information

    areas = np.array([plot.area_ha for plot in footprints])
    centres = np.array([plot.centre_m for plot in footprints])
    scatter = np.sum((residuals * areas) ** 2 / (1 - leverage)) / (fitted @ areas)
    standardised = residuals / np.sqrt(fitted + 0.05 * fitted.mean())
    plot_side_m = 100 * math.sqrt(np.median(areas))
    return AllometryFit(
        a=a,
        b=b,
        covariance=covariance,
        scatter_t=float(scatter),
        correlation=correlation_of_points(centres, standardised, plot_side_m),
        worst=int(np.abs(standardised).argmax()),
        fitted=fitted,
        held_out=_cross_validate(log_powers, agb, centres),
    )


def _solve(log_powers: CubicSpline, agb: np.ndarray, used: np.ndarray) -> tuple[float, float]:
    """Return a and b for the `used` plots. For a given b the best a makes the totals agree, so only b is searched."""
    total = agb[used].sum()

    def loss(b: float) -> float:
        logs = log_powers(b)[used]
        return total * math.log(np.exp(logs).sum()) - agb[used] @ logs

    b = minimize_scalar(loss, bounds=EXPONENTS[[0, -1]], method="bounded", options={"xatol": 1e-7}).x
    return float(total / np.exp(log_powers(b)[used]).sum()), float(b)


def _cross_validate(log_powers: CubicSpline, agb: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Predict each plot from the other folds, which are strips across the survey's longer side."""
    longer_axis = np.ptp(centres, axis=0).argmax()
    order = np.argsort(centres[:, longer_axis], kind="stable")
    predicted = np.empty(len(agb))
    for fold in np.array_split(order, min(_FOLDS, len(agb))):
        used = np.ones(len(agb), bool)
        used[fold] = False
        a, b = _solve(log_powers, agb, used)
        predicted[fold] = a * np.exp(log_powers(b)[fold])
    return predicted
