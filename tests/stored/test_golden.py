"""The stored samples still give the maps, scores and reports in `golden/`."""

import json

import pytest

from tests.stored.cases import CASES, GOLDEN, run


@pytest.mark.parametrize("name", CASES)
def test_results_are_unchanged(name, tmp_path):
    expected = json.loads((GOLDEN / f"{name}.json").read_text())
    found = run(name, tmp_path)
    for key, value in expected.items():
        if isinstance(value, float | list):
            value = pytest.approx(value, rel=1e-3, abs=1e-4, nan_ok=True)
        assert found[key] == value, key
