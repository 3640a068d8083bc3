"""The mapped heights inside each plot."""

import math
from dataclasses import dataclass

import numpy as np
import shapely

from landgauge.physics.allometry import expectation
from landgauge.physics.intervals import novelty, widening
from landgauge.raster.grid import Window
from landgauge.raster.loop import run_blocks
from landgauge.reporting.maps import MapFile
from landgauge.vector.areas import pixel_areas_ha
from landgauge.vector.coverage import cover
from landgauge.vector.features import in_pixels, repaired
from landgauge.vector.plots import Plots

EXPONENTS = np.linspace(0.1, 6, 60)
_LEAST_MAPPED_SHARE = 0.9
_MOST_PIXELS = 1 << 20
_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64)
_BANDS = ("height", "height_low", "height_high", "unfamiliar", "remoteness")


@dataclass(frozen=True)
class Footprint:
    powers: np.ndarray
    """The mean of height to the power of each of `EXPONENTS`, worked out as the map works out biomass."""
    mean_height_m: float
    tallest_m: float
    area_ha: float
    centre_m: tuple[float, float]


def read_footprints(source: MapFile, plots: Plots) -> list[Footprint | str]:
    """For each plot its footprint, or why it has none."""
    outlines = _outlines(source, plots)

    def read(position: int) -> Footprint | str:
        outline = outlines[position]
        left, top, right, bottom = np.nan_to_num(outline.bounds)
        around = Window(math.floor(top), math.floor(left), math.ceil(bottom - top) + 1, math.ceil(right - left) + 1)
        window = None if outline.is_empty else around.intersection(source.grid.window)
        if window and window.area > _MOST_PIXELS:
            return "larger than a million pixels"
        for _, part, shares in cover(outlines[position : position + 1], window) if window else ():
            layers = source.read(_BANDS, source.grid[part])
            shares = shares * ~np.isnan(layers["height"])
            if (mapped := shares.sum() / outline.area) < _LEAST_MAPPED_SHARE:
                return f"only {mapped:.0%} of it is mapped"
            inside = shares > 0
            weights = shares[inside] / shares.sum()
            heights = _distribution(source, {name: layer[inside].astype(float) for name, layer in layers.items()})
            powers = np.array([heights**exponent @ weights for exponent in EXPONENTS]).T
            area = outline.area * float(pixel_areas_ha(source.grid[part]).mean())
            mean = float(layers["height"][inside] @ weights)
            across, down = source.grid.pixel_size_m
            centre = (left + right) / 2 * across, (top + bottom) / 2 * down
            tallest = float(layers["height"][inside].max())
            return Footprint(expectation(powers) if len(powers) > 1 else powers[0], mean, tallest, area, centre)
        return "off the map"

    # Neighbouring plots share the map's tiles, so they are read together.
    corners = np.nan_to_num(shapely.bounds(outlines))[:, :2] // 256
    order = np.lexsort(corners.T).tolist()
    found = dict(zip(order, run_blocks(read, order, label="Reading plots"), strict=True))
    return [found[position] for position in range(len(outlines))]


def _distribution(source: MapFile, layers: dict[str, np.ndarray]) -> np.ndarray:
    """The quantiles over which the map averaged biomass, or its one height."""
    if not source.uncertainty:
        return np.maximum(layers["height"], 0)[None]
    interval = np.stack([layers[name] for name in ("height_low", "height", "height_high")])
    quantiles = source.uncertainty.interval.undo(
        interval, widening(novelty(layers["unfamiliar"], layers["remoteness"]))
    )
    low, high = source.uncertainty.distribution.apply(quantiles)
    return np.stack([low, quantiles[1], high])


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
