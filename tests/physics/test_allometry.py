import math
from statistics import NormalDist

import numpy as np
import pytest

from landgauge import Allometry, LandgaugeError
from landgauge.physics.allometry import FOREST_TYPES, QUANTILES, expectation


def test_the_general_formula_gives_its_known_values():
    np.testing.assert_allclose(FOREST_TYPES["general"].agb(np.array([-1, 20, 30, 60])), [0, 152, 434, 2592], atol=0.6)


def test_expected_biomass_of_a_lognormal_height():
    sigma, allometry = 0.25, Allometry(0.067, 2.58)
    heights = np.array([15 * math.exp(sigma * NormalDist().inv_cdf(level)) for level in QUANTILES])
    exact = 0.067 * 15**2.58 * math.exp((2.58 * sigma) ** 2 / 2)
    assert expectation(allometry.agb(heights)) == pytest.approx(exact, rel=0.005)


@pytest.mark.parametrize(("a", "b"), [(0, 2), (-1, 2), (0.1, 0), (math.nan, 2)])
def test_impossible_coefficients_are_refused(a, b):
    with pytest.raises(LandgaugeError, match="allometry"):
        Allometry(a, b)
