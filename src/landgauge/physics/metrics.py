"""The regression metrics (MAE, RMSE, bias and R2) of heights, task labels and plot biomass.

They are worked out from sums, so that the blocks of a map, or the processes of a run, can be pooled exactly.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

_MIN_RELATIVE_VARIANCE = 1e-9  # anything less is rounding, and the true values are constant


@dataclass(frozen=True)
class ErrorSums:
    """Sums over pairs of a predicted and a true value. Add two with `+`. The metrics need a `count` above 0."""

    count: float = 0
    error: float = 0.0
    absolute_error: float = 0.0
    squared_error: float = 0.0
    true: float = 0.0
    squared_true: float = 0.0

    @classmethod
    def of(cls, predicted: np.ndarray, true: np.ndarray, *, centre: float = 0.0) -> Self:
        """Sum two arrays of one shape that hold no NaN.

        A `centre` near the true mean keeps R2 precise for values far from 0. Sums that are added must share it.
        """
        true = true.astype(np.float64, copy=False)
        errors = predicted.astype(np.float64, copy=False) - true
        centred = true - centre
        return cls(
            count=errors.size,
            error=float(errors.sum()),
            absolute_error=float(np.abs(errors).sum()),
            squared_error=float(np.square(errors).sum()),
            true=float(centred.sum()),
            squared_true=float(np.square(centred).sum()),
        )

    def __add__(self, other: ErrorSums) -> ErrorSums:
        return ErrorSums(
            count=self.count + other.count,
            error=self.error + other.error,
            absolute_error=self.absolute_error + other.absolute_error,
            squared_error=self.squared_error + other.squared_error,
            true=self.true + other.true,
            squared_true=self.squared_true + other.squared_true,
        )

    @property
    def mae(self) -> float:
        """The mean absolute error."""
        return self.absolute_error / self.count

    @property
    def rmse(self) -> float:
        """The root of the mean squared error."""
        return math.sqrt(self.squared_error / self.count)

    @property
    def bias(self) -> float:
        """The mean error, which is positive where predictions are too high."""
        return self.error / self.count

    @property
    def r2(self) -> float | None:
        """The fraction of the true values' variance that is explained, or None if they do not vary."""
        variation = self.squared_true - self.true**2 / self.count
        if variation <= _MIN_RELATIVE_VARIANCE * self.squared_true:
            return None
        return 1 - self.squared_error / variation

    def metrics(self) -> dict[str, float | None]:
        """Return the four metrics by name."""
        return {"mae": self.mae, "rmse": self.rmse, "bias": self.bias, "r2": self.r2}
