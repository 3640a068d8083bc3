"""Former names, kept only until their callers have moved to `pairs`."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from landgauge.height import pairs
from landgauge.height.pairs import files_of as files_of
from landgauge.height.pairs import require_pairs_fit as require_pairs_fit
from landgauge.sensors.checks import require_stated_scaling
from landgauge.sensors.composite import scenes_of


def check_stated_scaling(imagery: Any, bands: Sequence[str], overrides: Any, *, ratios_only: bool = False) -> None:
    for scene in scenes_of(imagery):
        require_stated_scaling(scene, bands, overrides, ratios_only=ratios_only)


def open_pairs(given: Mapping[str, Any], splits: Sequence[str]) -> Any:
    return pairs.open_pairs(SimpleNamespace(**given), splits, given.get("target"))
