import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from landgauge import LandgaugeError
from landgauge.physics.variables import parse_index

BANDS = {"red": np.array([0.1], np.float32), "nir": np.array([0.4], np.float32)}


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("NIR / Red", 4),
        ("2 * nir^2 - red", 0.22),
        ("-sqrt(max(nir, 0.25)) + abs(-red)", 0.1 - 0.4**0.5),
        ("nir \N{MINUS SIGN} red", 0.3),
        ("nir / (red - red)", np.nan),
        ("nir + 9^9^9^9", np.nan),
    ],
)
def test_values(formula, expected):
    np.testing.assert_allclose(parse_index(f"mine = {formula}").compute(BANDS), expected, rtol=1e-6)


def test_missing_pixels_stay_missing():
    assert np.isnan(parse_index("one=nir^0").compute({"nir": np.array([np.nan], np.float32)}))


@pytest.mark.parametrize(
    "definition",
    ["x=print(1)", "x=nir.real", "x=[nir][0]", "x='a'*9", "x=nir if red else 1", "x=sqrt(nir, red)", "x=nir +", "x=3",
     "nir/red", "ndvi=nir", "x=" + "-" * 500 + "nir", "x=" + "(" * 400 + "nir" + ")" * 400, "x=" + "nir+" * 400 + "1"],
)  # fmt: skip
def test_anything_but_arithmetic_is_refused(definition):
    with pytest.raises(LandgaugeError, match="--index"):
        parse_index(definition)


@given(
    st.lists(st.sampled_from(["nir", "red", "+", "*", "^", "(", ")", "2", "1e400", ",", "min", " ", "\0"]), max_size=8)
)
def test_any_text_gives_numbers_or_a_clear_error(parts):
    with contextlib.suppress(LandgaugeError):
        index = parse_index("x=" + "".join(parts))
        assert not np.isinf(index.compute(dict.fromkeys(index.bands, BANDS["red"]))).any()
