"""Which allometry holds where, and the share of biomass that is carbon."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.physics.allometry import CARBON_FRACTION, FOREST_TYPES, Allometry
from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Grid
from landgauge.raster.single_band import ClassRaster

if TYPE_CHECKING:
    from landgauge.carbon.fitted_allometry import FittedAllometry

_STANDARD_CODES = dict(enumerate(FOREST_TYPES))


@dataclass(frozen=True)
class Biomass:
    allometries: Mapping[str, Allometry]
    """The first holds wherever `types` names no other."""
    carbon_fraction: float = CARBON_FRACTION
    types: ClassRaster | None = None
    codes: Mapping[int, str] = field(default_factory=lambda: _STANDARD_CODES)
    fitted: FittedAllometry | None = None

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Biomass:
        """The scene-wide coefficients that a model was trained with."""
        return cls({name: Allometry(**pair) for name, pair in record["allometries"].items()}, record["carbon_fraction"])

    def record(self) -> dict[str, Any]:
        allometries = {name: asdict(allometry) for name, allometry in self.allometries.items()}
        types: dict[str, Any] = (
            {"forest_types": Path(self.types.uri).name, "codes": dict(self.codes)} if self.types else {}
        )
        fitted = {"fitted": self.fitted.model_dump()} if self.fitted else {}
        return {"allometries": allometries, "carbon_fraction": self.carbon_fraction, **types, **fitted}

    def require_overlap(self, grid: Grid, name: object) -> None:
        if self.types:
            require_overlap(self.types, grid, name)

    def candidates(self, height_m: np.ndarray) -> list[np.ndarray]:
        """Biomass under each allometry, to be resampled if need be and then passed to `choose`."""
        if self.fitted:
            return [self.fitted.agb(height_m)]
        return [allometry.agb(height_m) for allometry in self.allometries.values()]

    def choose(self, candidates: list[np.ndarray], grid: Grid) -> np.ndarray:
        """The candidate of each pixel's forest type."""
        agb = candidates[0]
        if self.types:
            codes = self.types.read_onto(grid)
            unknown = ~np.isin(codes, list(self.codes)) & ~np.isnan(codes)
            if self.codes is _STANDARD_CODES and unknown.any():
                raise LandgaugeError(
                    f"{self.types} has the code {codes[unknown][0]:g}; the standard ones are 0 general, 1 conifer, "
                    "2 broadleaf and 3 mixed. Say what yours mean, as in --forest-codes 42=conifer,41=broadleaf."
                )
            by_name = dict(zip(self.allometries, candidates, strict=True))
            for code, name in self.codes.items():
                agb = np.where(codes == code, by_name[name], agb)
        return agb


@dataclass(frozen=True)
class StatedCoefficients:
    """What the user stated; None where they stated nothing."""

    forest_type: parsing.SomePath | None = None
    forest_codes: parsing.SomeWords | None = None
    agb_a: float | None = None
    agb_b: float | None = None
    carbon_fraction: float | None = None
    allometry: parsing.SomePath | None = None

    def __bool__(self) -> bool:
        return self != StatedCoefficients()

    def resolve(self, recorded: Mapping[str, Any] | None = None) -> Biomass:
        """Whatever is unstated comes from a model's `recorded` coefficients, or else from the paper."""
        base = Biomass.from_record(recorded) if recorded else Biomass({"general": FOREST_TYPES["general"]})
        fraction = base.carbon_fraction if self.carbon_fraction is None else self.carbon_fraction
        if not 0 < fraction <= 1:
            raise LandgaugeError(f"--carbon-fraction is {fraction}. Give a share from 0 to 1, such as 0.47.")
        if self.allometry:
            from landgauge.carbon.fitted_allometry import read_allometry

            if self != StatedCoefficients(carbon_fraction=self.carbon_fraction, allometry=self.allometry):
                raise LandgaugeError("--allometry sets a and b. Leave out --forest-type, --agb-a and --agb-b.")
            fitted = read_allometry(parsing.path(self.allometry))
            return Biomass({"fitted": Allometry(fitted.a, fitted.b)}, fraction, fitted=fitted)
        name = str(self.forest_type or "general").lower()
        if self.forest_codes and name in FOREST_TYPES:
            raise LandgaugeError("--forest-codes explains a raster. Give that raster as --forest-type.")
        if self.agb_a is not None or self.agb_b is not None:
            if self.agb_a is None or self.agb_b is None or self.forest_type:
                raise LandgaugeError("Your own allometry takes both --agb-a and --agb-b, and no --forest-type.")
            return Biomass({"own": Allometry(self.agb_a, self.agb_b)}, fraction)
        if not self.forest_type:
            return Biomass(base.allometries, fraction)
        if name in FOREST_TYPES:
            return Biomass({name: FOREST_TYPES[name]}, fraction)
        if not Path(self.forest_type).exists():
            raise LandgaugeError(
                f"--forest-type is {self.forest_type}. Give {', '.join(FOREST_TYPES)} or a raster file."
            )
        codes = _parse_codes(self.forest_codes) if self.forest_codes else _STANDARD_CODES
        return Biomass(FOREST_TYPES, fraction, ClassRaster(self.forest_type, "a --forest-type", list(codes)), codes)


def require_overlap(file: RasterFile, grid: Grid, name: object) -> None:
    if grid.overlap(file.grid) is None:
        raise LandgaugeError(
            f"{file} ({file.grid.describe()}) does not overlap {name} ({grid.describe()}). "
            "Give rasters of the same ground, and check the CRS of each."
        )


def _parse_codes(value: parsing.SomeWords) -> dict[int, str]:
    codes = {}
    for word in parsing.words(value):
        code, _, name = (part.strip() for part in word.lower().partition("="))
        if not code.isdecimal() or name not in FOREST_TYPES:
            raise LandgaugeError(f"--forest-codes has {word!r}. Write CODE=TYPE, with {', '.join(FOREST_TYPES)}.")
        codes[int(code)] = name
    return codes
