"""Biomass from canopy height, roots from biomass, and the constants that turn biomass into carbon and CO2."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from landgauge.errors import LandgaugeError

CARBON_FRACTION = 0.47  # IPCC 2006, volume 4, table 4.3
QUANTILES = (0.05, 0.5, 0.95)
_QUANTILE_WEIGHTS = (0.185, 0.63, 0.185)
"""The extended Pearson-Tukey rule: a mean over a distribution from three of its quantiles."""
CO2_PER_CARBON = 44 / 12
_MAX_ROOT_TO_SHOOT = 5
_ROOT_TO_SHOOT = {  # IPCC 2006, volume 4, table 4.4: (up to this many t/ha above ground, ratio)
    "tropical-rainforest": ((math.inf, 0.37),),
    "tropical-mountain": ((math.inf, 0.27),),
    "tropical-shrubland": ((math.inf, 0.40),),
    "tropical-moist": ((125, 0.20), (math.inf, 0.24)),
    "tropical-dry": ((20, 0.56), (math.inf, 0.28)),
    "temperate-conifer": ((50, 0.40), (150, 0.29), (math.inf, 0.20)),
    "temperate-broadleaf": ((75, 0.46), (150, 0.23), (math.inf, 0.24)),
    "boreal": ((75, 0.39), (math.inf, 0.24)),
}


@dataclass(frozen=True)
class Allometry:
    """A power law from canopy height in metres to above-ground biomass in t/ha: biomass = a x height ^ b.

    Parameters
    ----------
    a : float
        The factor, above 0.
    b : float
        The exponent, above 0 and up to 10.

    Examples
    --------
    >>> round(float(landgauge.Allometry(a=2, b=1.5).agb(25)))
    250
    """

    a: float
    b: float

    def __post_init__(self) -> None:
        if not (0 < self.a < math.inf and 0 < self.b <= 10):
            raise LandgaugeError(f"The allometry has a = {self.a}, b = {self.b}. Give a above 0 and b from 0 to 10.")

    def agb(self, height_m: np.ndarray) -> np.ndarray:
        """Turn heights into biomass.

        Parameters
        ----------
        height_m : numpy.ndarray
            Canopy heights in metres. A negative one counts as 0.

        Returns
        -------
        numpy.ndarray
            Above-ground biomass in t/ha.
        """
        with np.errstate(divide="ignore"):  # twice as fast as a power, which NumPy does not vectorise
            log_height = np.log(np.maximum(height_m, 0))
            return self.a * np.exp(self.b * log_height)

    def height_m(self, agb: np.ndarray) -> np.ndarray:
        """Find the heights that have some biomass.

        Parameters
        ----------
        agb : numpy.ndarray
            Above-ground biomass in t/ha.

        Returns
        -------
        numpy.ndarray
            Canopy heights in metres.
        """
        return (np.maximum(agb, 0) / self.a) ** (1 / self.b)


FOREST_TYPES = {
    "general": Allometry(0.067, 2.58),
    "conifer": Allometry(0.118, 2.53),
    "broadleaf": Allometry(0.052, 2.69),
    "mixed": Allometry(0.067, 2.58),
}
"""SatelliteCalculator, appendix A-C. None was fitted to field plots."""


def height_of_high_quantile(allometry: Allometry, agb: np.ndarray, low: np.ndarray, median: np.ndarray) -> np.ndarray:
    """Return the high quantile of height that, with the other two, has the expected biomass `agb`."""
    rest = expectation([allometry.agb(low), allometry.agb(median), 0])
    return allometry.height_m((agb - rest) / _QUANTILE_WEIGHTS[-1])


def expectation(at_quantiles: Iterable[Any]) -> np.ndarray:
    """Return the mean of a quantity, given its values at `QUANTILES` of height along the first axis.

    Biomass is convex in height, so the biomass of the median height would be too low.
    """
    low, median, high = (weight * values for weight, values in zip(_QUANTILE_WEIGHTS, at_quantiles, strict=True))
    return low + median + high


@dataclass(frozen=True)
class Roots:
    """The ratio of biomass below the ground to that above it, which may depend on how much there is above."""

    source: str
    classes: tuple[tuple[float, float], ...]
    """Pairs of an upper limit on above-ground biomass in t/ha, and the ratio below it."""

    @classmethod
    def parse(cls, value: str | float) -> Roots:
        """Read `--roots`: a ratio, or the name of one of the IPCC's forests."""
        name = str(value).lower()
        if name in _ROOT_TO_SHOOT:
            return cls(f"IPCC 2006, table 4.4, {name}", _ROOT_TO_SHOOT[name])
        with suppress(ValueError):
            ratio = float(value)
            if 0 < ratio <= _MAX_ROOT_TO_SHOOT:
                return cls(f"a stated ratio of {ratio:g}", ((math.inf, ratio),))
        raise LandgaugeError(
            f"--roots is {value!r}. Give a ratio with a decimal point, such as 0.24, "
            f"or one of {', '.join(_ROOT_TO_SHOOT)}."
        )

    def ratio(self, agb_t_ha: float) -> float:
        """Return the ratio for a forest of this above-ground biomass."""
        return next(ratio for limit, ratio in self.classes if agb_t_ha < limit)
