"""The ground that an allometry's plots represent, and how far off they found the map there.

A plot speaks for ground that is near it, of like canopy height, and as new to the model as its own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from landgauge.mapping.fitted import PlotRecord, PlotSurvey
from landgauge.physics.intervals import TREE_M
from landgauge.raster.blocks import on_sphere, pixel_lonlats
from landgauge.raster.grid import METRES_PER_DEGREE, Grid

CELL = 16
"""The side, in pixels, of the squares of ground that are compared with the plots."""
MIN_PLOTS = 3
"""It takes this many near and like plots to represent ground fully."""
_MAX_RECORDED_PLOTS = 5000  # the record travels in the metadata of every calibrated map
_MAX_NEIGHBOURS = 24
_SPACING_NEIGHBOUR = 5
_MIN_REACH_M = 100
_SAME_HEIGHT_RATIO, _OTHER_HEIGHT_RATIO = 1.5, 3.0
_SAME_NOVELTY, _OTHER_NOVELTY = 0.25, 0.5
_BARE_WEIGHT_M = 0.1
_BARE_FRACTION = 0.1  # of the plots' mean biomass; below it, a ratio of two biomasses is noise
_EARTH_RADIUS_M = math.degrees(METRES_PER_DEGREE)


class Evidence(NamedTuple):
    """What the plots say of each pixel."""

    represented: np.ndarray
    """From 0 where no plot speaks for the ground, to 1."""
    log_offset: np.ndarray
    """The logarithm of measured over mapped biomass, in the plots that speak for it."""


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
    reach_m = max(2 * float(np.median(distances)), _MIN_REACH_M, 2 * CELL * pixel_size_m)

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


class Representation:
    """Compares any part of a map with the plots of a survey."""

    def __init__(self, survey: PlotSurvey) -> None:
        self.survey = survey
        lon, lat, self._canopy_m, self._novelty, self._measured, self._mapped = np.array(survey.plots).T
        self._tree = KDTree(_positions_m(np.stack([lon, lat])))

    def evidence(self, grid: Grid, height_m: np.ndarray, novelty: np.ndarray) -> Evidence:
        """Return the evidence for each pixel of `grid`, given its mapped height and how new it is to the model."""
        weights = canopy_weights(height_m)
        total = _cell_sums(weights)
        canopy_m = _cell_sums(weights * height_m) / total
        cell_novelty = _cell_sums(weights * novelty) / total

        reach_m = self.survey.reach_m
        centres = _positions_m(pixel_lonlats(grid.rescaled(CELL, CELL)))
        distance_m, nearest = self._tree.query(centres, _MAX_NEIGHBOURS, distance_upper_bound=reach_m)
        nearest = np.minimum(nearest, self._tree.n - 1)  # a missing neighbour is infinitely far, so has no weight
        heights = np.maximum(canopy_m[..., None], 0) + TREE_M, self._canopy_m[nearest] + TREE_M
        likeness = (
            _fading(distance_m, reach_m / 2, reach_m)
            * _fading(np.maximum(*heights) / np.minimum(*heights), _SAME_HEIGHT_RATIO, _OTHER_HEIGHT_RATIO)
            * _fading(np.abs(cell_novelty[..., None] - self._novelty[nearest]), _SAME_NOVELTY, _OTHER_NOVELTY)
        )
        represented = np.minimum(likeness.sum(axis=-1) / MIN_PLOTS, 1)

        bare = max(_BARE_FRACTION * self._mapped.mean(), 1e-6)
        measured = np.vecdot(likeness, self._measured[nearest]) + bare
        mapped = np.vecdot(likeness, self._mapped[nearest]) + bare
        return Evidence(_on_pixels(represented, grid), _on_pixels(np.log(measured / mapped), grid))


def _positions_m(lonlats: np.ndarray) -> np.ndarray:
    """Return points in space, along the last axis, whose distances are those on the ground."""
    return np.moveaxis(on_sphere(lonlats), 0, -1) * _EARTH_RADIUS_M


def _fading(difference: np.ndarray, same: float, other: float) -> np.ndarray:
    """Return 1 up to a difference of `same`, falling evenly to 0 at `other`."""
    return np.clip((other - difference) / (other - same), 0, 1)


def _cell_sums(layer: np.ndarray) -> np.ndarray:
    for axis in (0, 1):
        layer = np.add.reduceat(layer, np.arange(0, layer.shape[axis], CELL), axis)
    return layer


def _on_pixels(cells: np.ndarray, grid: Grid) -> np.ndarray:
    return cells.astype(np.float32).repeat(CELL, 0).repeat(CELL, 1)[: grid.height, : grid.width]
