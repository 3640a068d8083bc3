import pytest
from hypothesis import given
from hypothesis import strategies as st

from landgauge.errors import LandgaugeError
from landgauge.tables import Row, Table, readings


def numbers(*cells, beside=""):
    rows = [Row(f"line {line}", [cell, beside]) for line, cell in enumerate(cells, 2)]
    return Table("plots.csv", ["agb", "other"], rows).numbers(0)


@given(st.integers(-(10**11), 10**11), st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]))
def test_a_number_reads_the_same_in_every_spelling(hundredths, marks):
    value = hundredths / 100
    assert numbers(f"{value:,.2f}".translate(str.maketrans(",.", marks))) == [value]


@pytest.mark.parametrize("cell", ["", "-", "1.2.3", "12,34.5", "1_000", "inf", "1e999", "e5", "12 t", "<5", "1 2"])
def test_other_text_is_not_a_number(cell):
    assert not readings(cell)


def test_three_decimals_follow_the_column_and_then_the_table():
    assert numbers("1,234", "2,5", beside="0.5") == [1.234, 2.5]
    assert numbers("1,234", beside="0.5") == [1234]
    assert numbers("1.234", beside="0,5") == [1234]
    assert numbers("0,234", "1234.567") == [0.234, 1234.567]


@pytest.mark.parametrize("cells", [("1.234", "7"), ("1,234", "7"), ("1,234", "2.5", "2,5")])
def test_three_decimals_are_refused_with_nothing_to_go_by(cells):
    with pytest.raises(LandgaugeError, match=r"plots\.csv, line 2: agb is '1.234', which could be 1\.234 or 1234"):
        numbers(*cells)
