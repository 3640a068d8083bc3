"""Everything that can be mapped, in the order of a map's bands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from landgauge.physics import indices


@dataclass(frozen=True)
class Variable:
    name: str
    title: str
    unit: str = ""
    formula: Callable[..., Any] | None = None
    """Takes `bands` by keyword. A variable with no formula comes from heights or from a model."""
    bands: tuple[str, ...] = ()
    needs_reflectance: bool = False
    colours: str = "viridis"

    def compute(self, bands: Mapping[str, Any]) -> Any:
        assert self.formula is not None
        return self.formula(**{name: bands[name] for name in self.bands})


INDICES = (
    Variable("ndvi", "NDVI", "", indices.ndvi, ("red", "nir"), colours="RdYlGn"),
    Variable("gndvi", "GNDVI", "", indices.gndvi, ("green", "nir"), colours="RdYlGn"),
    Variable("savi", "SAVI", "", indices.savi, ("red", "nir"), needs_reflectance=True, colours="RdYlGn"),
    Variable("evi", "EVI", "", indices.evi, ("blue", "red", "nir"), needs_reflectance=True, colours="RdYlGn"),
    Variable("ndwi", "NDWI", "", indices.ndwi, ("green", "nir"), colours="BrBG"),
)
STRUCTURE = (
    Variable("height", "Canopy height", "m"),
    Variable("agb", "Above-ground biomass", "t/ha", colours="YlGn"),
    Variable("carbon", "Above-ground carbon", "t C/ha", colours="YlOrBr"),
)
STRUCTURE_NAMES = tuple(variable.name for variable in STRUCTURE)
UNCERTAINTY = (
    Variable("height_low", "Height, low end of 90%", "m"),
    Variable("height_high", "Height, high end of 90%", "m"),
    Variable("agb_sd", "Standard error of biomass", "t/ha", colours="magma"),
    Variable("unfamiliar", "Unlike the training imagery", "flag", colours="Reds"),
    Variable("remoteness", "Far from the training ground", "share", colours="Reds"),
)
RATIO_INDICES = tuple(index for index in INDICES if not index.needs_reflectance)
"""Those that a scale common to all bands leaves unchanged."""
CLEAR_COUNT = Variable("clear_count", "Clear observations", "count", colours="cividis")
VARIABLES = {variable.name: variable for variable in (*INDICES, *STRUCTURE, *UNCERTAINTY)}
