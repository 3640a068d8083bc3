"""A model's heights, held within reach of those that it learned from."""

from dataclasses import dataclass
from typing import Any

from landgauge.physics.intervals import Stretch

HEIGHT_MARGIN = 1.5
"""No prediction exceeds the top of the measured heights by more than this factor."""
_MIN_CEILING_STDS = 4


@dataclass(frozen=True)
class BoundedHeights:
    """Turns a network's low, median and high quantile, as arrays or tensors, into the heights of a map.

    A network extrapolates without limit on imagery unlike its own, and biomass is a power of the result.
    """

    distribution: Stretch
    interval: Stretch
    ceiling_m: float

    def spread(self, quantiles: Any) -> tuple[Any, Any, Any]:
        """Return the three heights over which biomass is averaged. The middle one is the map's height."""
        quantiles = self._lowered(quantiles)
        low, high = self.distribution.apply(quantiles)
        return low, quantiles[1], high.clip(max=self.ceiling_m)

    def bounds(self, quantiles: Any, widening: Any = 1.0) -> tuple[Any, Any]:
        """Return the 90% interval. New ground may have taller trees, so its ceiling widens with the interval."""
        low, high = self.interval.apply(self._lowered(quantiles), widening)
        return low, high.clip(max=self.ceiling_m * widening)

    def _lowered(self, quantiles: Any) -> list[Any]:
        """Scale down the pixels whose median passes the ceiling, so that they keep an interval below it."""
        excess = (quantiles[1] / self.ceiling_m).clip(min=1)
        return [quantile / excess for quantile in quantiles]


def height_ceiling_m(top_m: float, mean_m: float = 0.0, std_m: float = 0.0) -> float:
    """Return the greatest height that a model may predict.

    Older models took `top_m` from their validation blocks alone. The mean and standard deviation of the training
    heights keep the ceiling up where those blocks had no tall trees.
    """
    return max(HEIGHT_MARGIN * top_m, mean_m + _MIN_CEILING_STDS * std_m)
