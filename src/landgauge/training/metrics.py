"""The paper's seven metrics, pooled over pixels as Open-Canopy defines them."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from landgauge.carbon.biomass import Biomass
from landgauge.physics.uncertainty import TREE_M
from landgauge.physics.variables import VARIABLES

TALLEST_SCORED_M = 60.0
HEIGHT_CLASSES_M = tuple(pairwise((0, 2, 5, 10, 15, 20, 30, 60)))
_INDEX_RANGE = 2.0

Metrics = dict[str, dict[str, float | None]]


class RegressionScores:
    """Running sums for each variable. Those of separate blocks can be merged."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(10))

    def add(
        self, predicted: Mapping[str, np.ndarray | float], true: Mapping[str, np.ndarray], scored: np.ndarray
    ) -> None:
        """Count the `scored` pixels that have both values and a true height under 60 m."""
        if "height" in true:
            scored = scored & (true["height"] < TALLEST_SCORED_M)
        for name, layer in true.items():
            if name not in predicted:
                continue
            keep = scored & ~np.isnan(layer) & ~np.isnan(predicted[name])
            truth = layer[keep].astype(np.float64)
            guess = np.broadcast_to(predicted[name], layer.shape)[keep].astype(np.float64)
            errors = guess - truth
            tree, guessed_tree = truth >= TREE_M, guess >= TREE_M
            self._sums[name] += [
                len(errors),
                errors.sum(),
                np.abs(errors).sum(),
                np.square(errors).sum(),
                truth.sum(),
                np.square(truth).sum(),
                tree.sum(),
                (np.abs(errors[tree]) / (1 + truth[tree])).sum(),
                (tree & guessed_tree).sum(),
                (tree | guessed_tree).sum(),
            ]

    def merge(self, other: RegressionScores) -> None:
        for name, sums in other._sums.items():
            self._sums[name] += sums

    @property
    def pixels(self) -> int:
        return max((int(sums[0]) for sums in self._sums.values()), default=0)

    def metrics(self, biomass: Biomass) -> Metrics:
        """nMAE and IoU are in percent, and for height only. A metric that is undefined on these pixels is None."""
        tallest = float(biomass.candidates(np.array(TALLEST_SCORED_M))[0])
        peaks = {"height": TALLEST_SCORED_M, "agb": tallest, "carbon": tallest * biomass.carbon_fraction}
        results: Metrics = {}
        for name, sums in self._sums.items():
            count, error, absolute, squared, total, squares, trees, relative, both, either = sums.tolist()
            if not count:
                continue
            spread, rmse = squares - total**2 / count, math.sqrt(squared / count)
            results[name] = {
                "mae": absolute / count,
                "rmse": rmse,
                "bias": error / count,
                "r2": 1 - squared / spread if spread > 1e-9 * squares else None,
                "psnr": 20 * math.log10(peaks.get(name, _INDEX_RANGE) / rmse) if rmse and name in VARIABLES else None,
            }
            if name == "height":
                results[name] |= {"nmae": 100 * relative / trees if trees else None, "iou": 100 * both / (either + 1)}
        return results
