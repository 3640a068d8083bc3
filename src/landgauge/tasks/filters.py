"""Which classes and samples are worth keeping."""

from dataclasses import dataclass

import numpy as np
from scipy.special import entr

from landgauge.tasks.description import Kind

LEAST_PRESENCE = 0.001  # of a cell, for a class to be on in a multi-label task
NO_LABEL = "no labelled pixel"


@dataclass(frozen=True)
class Filters:
    min_class_share: float = 0
    max_background: float = 1
    min_entropy: float = 0
    min_change: float = 0

    def common_classes(self, shares: np.ndarray, kind: Kind) -> np.ndarray:
        """From (sample, class) shares of a cell. A multi-label class is as frequent as the samples that have it."""
        if kind == "multilabel":
            frequency = (shares > LEAST_PRESENCE).mean(axis=0)
        else:
            frequency = shares.sum(axis=0) / max(shares.sum(), 1e-9)
        return (frequency >= self.min_class_share) & (frequency > 0)

    def failures(self, shares: np.ndarray, labelled: np.ndarray, kind: Kind) -> dict[str, np.ndarray]:
        """The samples that fail each step. Fill counts as background, and background as a class in the entropy."""
        background = 1 - np.minimum(shares.sum(axis=1), labelled)
        steps = {
            NO_LABEL: ~(shares > LEAST_PRESENCE * (kind == "multilabel")).any(axis=1),
            "background": background > self.max_background + 1e-9,
        }
        if kind != "regression":
            mix = np.column_stack([shares, background])
            entropy = entr(mix / mix.sum(axis=1, keepdims=True)).sum(axis=1) / np.log(max(mix.shape[1], 2))
            steps["low entropy"] = (entropy <= self.min_entropy) & (self.min_entropy > 0)
        if kind == "change":
            steps["little change"] = (shares[:, 1] <= self.min_change) & (self.min_change > 0)
        return steps
