"""The allometry file that `calibrate` writes and `map` reads, and the area that its plots represent.

A plot represents pixels that are near it, of like canopy height, and as new to the model as its own.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, ValidationError
from scipy.spatial import KDTree

from landgauge.errors import LandgaugeError
from landgauge.physics.allometry import Allometry
from landgauge.physics.uncertainty import HEIGHT_MARGIN, TREE_M, Correlation
from landgauge.raster.earth_blocks import on_sphere, pixel_lonlats
from landgauge.raster.grid import METRES_PER_DEGREE, Grid

FORMAT_VERSION = 2
_MAX_EXTRAPOLATION = 3
"""The curve holds until it gives this many times the biomass of the tallest height that it was fitted to."""
_SAME_PIXEL_SIZE = 1.25
_MAX_BYTES = 64 << 20
_CELL_PIXELS = 16
"""The side, in pixels, of the squares of ground that are compared with the plots."""
_MIN_LIKE_PLOTS = 3
"""It takes this many near and like plots to represent ground fully."""
_MAX_RECORDED_PLOTS = 5000  # the record travels in the metadata of every calibrated map
_MAX_NEIGHBOURS = 24  # so the cost of a report does not grow with the number of plots
_SPACING_NEIGHBOUR = 5
_MIN_REACH_M = 100
_SAME_HEIGHT_RATIO = 1.5
_OTHER_HEIGHT_RATIO = 3.0
_SAME_NOVELTY = 0.25
_OTHER_NOVELTY = 0.5
_BARE_WEIGHT_M = 0.1
_BARE_FRACTION = 0.1  # of the plots' mean biomass; below it, a ratio of two biomasses is noise
_EARTH_RADIUS_M = math.degrees(METRES_PER_DEGREE)


class PlotRecord(NamedTuple):
    """Where a plot is, what the map shows there, and what was measured."""

    lon: float
    lat: float
    canopy_m: NonNegativeFloat
    novelty: float
    measured_t_ha: NonNegativeFloat
    mapped_t_ha: NonNegativeFloat


class PlotSurvey(BaseModel):
    """What a report needs to tell which ground the plots represent."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    reach_m: PositiveFloat
    """No plot represents a pixel that is further from it than this."""
    novelty: float
    """How new the plots' biomass is to the model. The coefficients have absorbed the model's error on such ground."""
    relative_error: float
    """The root mean square of the plots' residuals, over that of their mapped biomass."""
    plots: list[PlotRecord] = Field(min_length=1)


class FittedAllometry(BaseModel):
    """Biomass in t/ha as `a` times height to the power `b`, with the errors and the origin of that fit."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    a: float
    b: float
    covariance: tuple[tuple[float, float], tuple[float, float]]
    """The covariance of the logarithm of `a`, and `b`."""
    scatter_t: float
    """The variance of a plot's biomass in tonnes about the curve, for each tonne on it."""
    scatter_correlation: Correlation
    """The correlation of that scatter between plots."""
    plot_area_ha: float
    heights: str
    """`predicted` or `measured`."""
    model: str | None
    model_sha256: str | None
    pixel_size_m: float
    scenes: list[str]
    file: str
    source: str
    plots: int
    height_range_m: tuple[float, float]
    """The lowest plot's mean height, and the tallest pixel in any plot."""
    cross_validation: dict[str, float]
    points: list[tuple[float, float]]
    """Measured and cross-validated biomass of up to 300 plots."""
    tallest_quantile_m: float | None = None
    """The greatest height that entered the fit, which for a model is a high quantile. Format 1 lacks it."""
    survey: PlotSurvey | None = None
    """Format 1 lacks it."""

    @property
    def curve_limit_m(self) -> float:
        """Return the height beyond which biomass grows only in proportion to height."""
        tallest_m = self.tallest_quantile_m
        if tallest_m is None:
            tallest_m = self.height_range_m[1] * (HEIGHT_MARGIN if self.heights == "predicted" else 1)
        return max(tallest_m, TREE_M) * _MAX_EXTRAPOLATION ** (1 / max(self.b, 1))

    def agb(self, height_m: np.ndarray) -> np.ndarray:
        """Return biomass in t/ha. Far past the plots' heights, a steep curve would give more than any forest holds."""
        excess = np.maximum(height_m / self.curve_limit_m, 1)
        return Allometry(self.a, self.b).agb(height_m / excess) * excess ** min(self.b, 1)

    def height_m(self, agb: np.ndarray) -> np.ndarray:
        """Return the heights that have this biomass."""
        excess = np.maximum(agb / (self.a * self.curve_limit_m**self.b), 1)
        return Allometry(self.a, self.b).height_m(agb / excess) * excess ** (1 / min(self.b, 1))

    def require_same_heights(self, tags: Mapping[str, object], grid: Grid, name: object) -> None:
        """Refuse heights of another model or pixel size, since the coefficients absorb the errors of their own."""
        if tags.get("model_sha256") != self.model_sha256:
            fitted_to = f"the heights of the model {self.model}" if self.model else "measured heights"
            given = f"this {tags['model']}, which is another model" if "model" in tags else "measured heights"
            raise LandgaugeError(
                f"{name} was fitted to {fitted_to}, and does not hold for {given}. "
                "Make a map with these heights, and run `landgauge calibrate` on it."
            )
        size = height_detail_m(tags, grid)
        if not 1 / _SAME_PIXEL_SIZE <= size / self.pixel_size_m <= _SAME_PIXEL_SIZE:
            raise LandgaugeError(
                f"{name} was fitted to {self.pixel_size_m:.3g} m pixels, and these heights have {size:.3g} m. Coarser "
                "pixels flatten heights, so run `landgauge calibrate` on a map with this pixel size."
            )


def height_detail_m(tags: Mapping[str, object], grid: Grid) -> float:
    """Return the pixel size of a map's heights: its own, or that of a coarser raster that they came from."""
    return max(grid.pixel_side_m, float(str(tags.get("heights_pixel_m", 0))))


def read_allometry(path: Path) -> FittedAllometry:
    """Read a file that `calibrate` wrote."""
    try:
        with path.open("rb") as file:
            fitted = FittedAllometry.model_validate_json(file.read(_MAX_BYTES))
    except (OSError, ValidationError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a file that `landgauge calibrate` wrote"
        raise LandgaugeError(
            f"Cannot use {path} as an allometry: {cause}. For coefficients of your own, pass --agb-a and --agb-b."
        ) from error
    if fitted.format_version > FORMAT_VERSION:
        raise LandgaugeError(f"{path} was written by a newer landgauge. Upgrade this one.")
    return fitted


class PlotEvidence(NamedTuple):
    """What the plots say of each pixel."""

    represented: np.ndarray
    """From 0 where no plot represents the pixel, to 1."""
    log_offset: np.ndarray
    """The logarithm of measured over mapped biomass, in the plots that represent it."""


def canopy_weights(height_m: np.ndarray) -> np.ndarray:
    """Return the weights that describe ground by its trees, and not by the gaps between them."""
    return np.maximum(height_m, 0) + _BARE_WEIGHT_M


def record_survey(plots: Sequence[PlotRecord], pixel_size_m: float) -> PlotSurvey:
    """Record the plots, and how far from each it is fair to look: twice the usual distance to its fifth neighbour."""
    novelty = np.average([plot.novelty for plot in plots], weights=[plot.mapped_t_ha for plot in plots])
    squared_errors = sum((plot.measured_t_ha - plot.mapped_t_ha) ** 2 for plot in plots)
    relative_error = math.sqrt(squared_errors / sum(plot.mapped_t_ha**2 for plot in plots))
    if len(plots) > _MAX_RECORDED_PLOTS:
        chosen = np.random.default_rng(0).choice(len(plots), _MAX_RECORDED_PLOTS, replace=False)
        plots = [plots[position] for position in chosen.tolist()]
    positions = _positions_m(np.array([[plot.lon, plot.lat] for plot in plots]).T)
    distances, _ = KDTree(positions).query(positions, [_SPACING_NEIGHBOUR + 1])  # the nearest is the plot itself
    reach_m = max(2 * float(np.median(distances)), _MIN_REACH_M, 2 * _CELL_PIXELS * pixel_size_m)

    # Plot positions are often confidential, and maps are passed on, so they are kept no finer than is needed.
    step = reach_m / 8 / METRES_PER_DEGREE
    rounded = [
        PlotRecord(
            lon=round(round(plot.lon / step) * step, 6),
            lat=round(round(plot.lat / step) * step, 6),
            canopy_m=round(plot.canopy_m, 1),
            novelty=round(plot.novelty, 2),
            measured_t_ha=round(plot.measured_t_ha, 2),
            mapped_t_ha=round(plot.mapped_t_ha, 2),
        )
        for plot in plots
    ]
    return PlotSurvey(reach_m=reach_m, novelty=float(novelty), relative_error=relative_error, plots=rounded)


class PlotRepresentation:
    """Compares any part of a map with the plots of a survey."""

    def __init__(self, survey: PlotSurvey) -> None:
        self.survey = survey
        lon, lat, self._canopy_m, self._novelty, self._measured, self._mapped = np.array(survey.plots).T
        self._tree = KDTree(_positions_m(np.stack([lon, lat])))

    def evidence(self, grid: Grid, height_m: np.ndarray, novelty: np.ndarray) -> PlotEvidence:
        """Return the evidence for each pixel of `grid`, given its mapped height and how new it is to the model."""
        weights = canopy_weights(height_m)
        total = _cell_sums(weights)
        canopy_m = _cell_sums(weights * height_m) / total
        cell_novelty = _cell_sums(weights * novelty) / total

        reach_m = self.survey.reach_m
        centres = _positions_m(pixel_lonlats(grid.rescaled(_CELL_PIXELS, _CELL_PIXELS)))
        distance_m, nearest = self._tree.query(centres, _MAX_NEIGHBOURS, distance_upper_bound=reach_m)
        nearest = np.minimum(nearest, self._tree.n - 1)  # a missing neighbour is infinitely far, so has no weight
        cell_height = np.maximum(canopy_m[..., None], 0) + TREE_M
        plot_height = self._canopy_m[nearest] + TREE_M
        height_ratio = np.maximum(cell_height, plot_height) / np.minimum(cell_height, plot_height)
        novelty_gap = np.abs(cell_novelty[..., None] - self._novelty[nearest])
        similarity = (
            _fading(distance_m, reach_m / 2, reach_m)
            * _fading(height_ratio, _SAME_HEIGHT_RATIO, _OTHER_HEIGHT_RATIO)
            * _fading(novelty_gap, _SAME_NOVELTY, _OTHER_NOVELTY)
        )
        represented = np.minimum(similarity.sum(axis=-1) / _MIN_LIKE_PLOTS, 1)

        bare = max(_BARE_FRACTION * self._mapped.mean(), 1e-6)
        measured = np.vecdot(similarity, self._measured[nearest]) + bare
        mapped = np.vecdot(similarity, self._mapped[nearest]) + bare
        return PlotEvidence(_on_pixels(represented, grid), _on_pixels(np.log(measured / mapped), grid))


def _positions_m(lonlats: np.ndarray) -> np.ndarray:
    """Return points in space, along the last axis, whose distances are those on the ground."""
    return np.moveaxis(on_sphere(lonlats), 0, -1) * _EARTH_RADIUS_M


def _fading(difference: np.ndarray, same: float, other: float) -> np.ndarray:
    """Return 1 up to a difference of `same`, falling evenly to 0 at `other`."""
    return np.clip((other - difference) / (other - same), 0, 1)


def _cell_sums(layer: np.ndarray) -> np.ndarray:
    for axis in (0, 1):
        layer = np.add.reduceat(layer, np.arange(0, layer.shape[axis], _CELL_PIXELS), axis)
    return layer


def _on_pixels(cells: np.ndarray, grid: Grid) -> np.ndarray:
    pixels = cells.astype(np.float32).repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)
    return pixels[: grid.height, : grid.width]
