"""The paper's seven metrics of a height model, pooled over pixels as Open-Canopy defines them."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import numpy as np

from landgauge.carbon.biomass import Biomass
from landgauge.physics.metrics import ErrorSums
from landgauge.physics.uncertainty import TREE_M
from landgauge.physics.variables import VARIABLES
from landgauge.results import VariableScores

TALLEST_SCORED_M = 60.0
HEIGHT_CLASSES_M = tuple(pairwise((0, 2, 5, 10, 15, 20, 30, 60)))
_INDEX_RANGE = 2.0

Metrics = dict[str, VariableScores]


@dataclass(frozen=True)
class _TreeSums:
    """Sums over the pixels that are trees in truth or in the prediction."""

    trees: int = 0
    relative_error: float = 0.0
    intersection: int = 0
    union: int = 0

    @classmethod
    def of(cls, predicted: np.ndarray, true: np.ndarray) -> _TreeSums:
        is_tree = true >= TREE_M
        is_predicted_tree = predicted >= TREE_M
        errors = abs(predicted[is_tree] - true[is_tree])
        return cls(
            trees=int(is_tree.sum()),
            relative_error=float((errors / (1 + true[is_tree])).sum()),
            intersection=int((is_tree & is_predicted_tree).sum()),
            union=int((is_tree | is_predicted_tree).sum()),
        )

    def __add__(self, other: _TreeSums) -> _TreeSums:
        return _TreeSums(
            trees=self.trees + other.trees,
            relative_error=self.relative_error + other.relative_error,
            intersection=self.intersection + other.intersection,
            union=self.union + other.union,
        )

    def metrics(self) -> dict[str, float | None]:
        return {
            "nmae": 100 * self.relative_error / self.trees if self.trees else None,
            "iou": 100 * self.intersection / (self.union + 1),
        }


class RegressionScores:
    """Running sums for each variable of a height model. Those of separate blocks can be merged."""

    def __init__(self) -> None:
        self._errors: dict[str, ErrorSums] = defaultdict(ErrorSums)
        self._trees = _TreeSums()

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
            prediction = np.broadcast_to(predicted[name], layer.shape)[keep].astype(np.float64)
            self._errors[name] += ErrorSums.of(prediction, truth)
            if name == "height":
                self._trees += _TreeSums.of(prediction, truth)

    def merge(self, other: RegressionScores) -> None:
        """Add the sums of another block to these."""
        for name, sums in other._errors.items():
            self._errors[name] += sums
        self._trees += other._trees

    @property
    def pixels(self) -> int:
        """The number of pixels scored, for the variable that has most."""
        return max((int(sums.count) for sums in self._errors.values()), default=0)

    def metrics(self, biomass: Biomass) -> Metrics:
        """Return each variable's metrics, with None for one that is undefined on these pixels.

        nMAE and IoU are in percent, and for height only.
        """
        peak_agb = float(biomass.candidates(np.array(TALLEST_SCORED_M))[0])
        peaks = {"height": TALLEST_SCORED_M, "agb": peak_agb, "carbon": peak_agb * biomass.carbon_fraction}
        results: Metrics = {}
        for name, sums in self._errors.items():
            if not sums.count:
                continue
            psnr = None
            if sums.rmse and name in VARIABLES:
                psnr = 20 * math.log10(peaks.get(name, _INDEX_RANGE) / sums.rmse)
            scores = sums.metrics() | {"psnr": psnr}
            if name == "height":
                scores |= self._trees.metrics()
            results[name] = cast("VariableScores", scores)
        return results
