"""The mapped heights inside each plot."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, repeat

import numpy as np
import shapely

from landgauge.physics.allometry import Allometry, expectation, height_of_high_quantile
from landgauge.physics.intervals import novelty, widening
from landgauge.physics.quantiles import height_ceiling_m
from landgauge.raster.grid import Window
from landgauge.raster.loop import run_blocks
from landgauge.reporting.maps import MapFile
from landgauge.reporting.representation import canopy_weights
from landgauge.vector.areas import pixel_areas_ha
from landgauge.vector.coverage import cover
from landgauge.vector.features import in_pixels, repaired
from landgauge.vector.plots import Plots

EXPONENTS = np.linspace(0.1, 6, 60)
_LEAST_MAPPED_SHARE = 0.9
_MOST_PIXELS = 1 << 20
_NEIGHBOURHOOD = 512
_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64)
_BANDS = ("height", "height_low", "height_high", "unfamiliar", "remoteness", "agb", "carbon")


@dataclass(frozen=True)
class Footprint:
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


def read_footprints(source: MapFile, plots: Plots) -> list[Footprint | str]:
    """For each plot its footprint, or why it has none."""
    outlines = _outlines(source, plots)
    found: list[Footprint | str] = ["off the map"] * len(outlines)
    # Neighbouring plots share the map's tiles, so they are read together.
    neighbours: dict[tuple[int, int], dict[int, Window]] = defaultdict(dict)
    for position, (left, top, right, bottom) in enumerate(np.nan_to_num(shapely.bounds(outlines)).tolist()):
        around = Window(math.floor(top), math.floor(left), math.ceil(bottom - top) + 1, math.ceil(right - left) + 1)
        if window := around.intersection(source.grid.window):
            if window.area > _MOST_PIXELS:
                found[position] = "larger than a million pixels"
            else:
                neighbours[window.row // _NEIGHBOURHOOD, window.col // _NEIGHBOURHOOD][position] = window

    def read(group: dict[int, Window]) -> dict[int, Footprint | str]:
        held, positions = reduce(Window.union, group.values()), list(group)
        layers = source.read(_BANDS, source.grid[held]) | {"hectares": pixel_areas_ha(source.grid[held])}
        return {
            positions[at]: _footprint(
                source, outlines[positions[at]], shares, {name: part.view(each, held) for name, each in layers.items()}
            )
            for at, part, shares in cover(outlines[positions], held)
        }

    for each in run_blocks(read, [neighbours[place] for place in sorted(neighbours)], label="Reading plots"):
        for position, footprint in each.items():
            found[position] = footprint
    return found


def _footprint(
    source: MapFile, outline: shapely.Geometry, shares: np.ndarray, layers: dict[str, np.ndarray]
) -> Footprint | str:
    shares, pixels = shares * ~np.isnan(layers["height"]), outline.area
    if (mapped := shares.sum() / pixels) < _LEAST_MAPPED_SHARE:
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
    return Footprint(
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
