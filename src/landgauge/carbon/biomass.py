"""Which allometry holds where, and the fraction of biomass that is carbon."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.options.groups import BiomassOptions
from landgauge.options.per_command import MapOptions
from landgauge.physics.allometry import CARBON_FRACTION, FOREST_TYPES, Allometry
from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.raster.resample import Reader, resample
from landgauge.raster.single_band import ClassRaster

if TYPE_CHECKING:
    from landgauge.carbon.fitted_allometry import FittedAllometry

_STANDARD_CODES = dict(enumerate(FOREST_TYPES))


@dataclass(frozen=True)
class Biomass:
    """The coefficients that turn heights into biomass and carbon, for one forest type or a raster of them."""

    allometries: Mapping[str, Allometry]
    """The first holds wherever `types` names no other."""
    carbon_fraction: float = CARBON_FRACTION
    types: ClassRaster | None = None
    codes: Mapping[int, str] = field(default_factory=lambda: _STANDARD_CODES)
    fitted: FittedAllometry | None = None

    @classmethod
    def from_options(cls, options: BiomassOptions, recorded: Mapping[str, Any] | None = None) -> Biomass:
        """Return the coefficients that the user chose. The rest are a model's `recorded` ones, or else the paper's."""
        base = cls.from_record(recorded) if recorded else cls({"general": FOREST_TYPES["general"]})
        fraction = base.carbon_fraction if options.carbon_fraction is None else options.carbon_fraction
        forest_codes = options.forest_codes if isinstance(options, MapOptions) else None
        has_own_formula = options.agb_a is not None or options.agb_b is not None

        if isinstance(options, MapOptions) and options.allometry:
            from landgauge.carbon.fitted_allometry import read_allometry  # it loads pydantic and SciPy

            if options.forest_type or forest_codes or has_own_formula:
                raise LandgaugeError("--allometry sets a and b. Leave out --forest-type, --agb-a and --agb-b.")
            fitted = read_allometry(parsing.path(options.allometry))
            return cls({"fitted": Allometry(fitted.a, fitted.b)}, fraction, fitted=fitted)

        name = str(options.forest_type or "general").lower()
        if forest_codes and name in FOREST_TYPES:
            raise LandgaugeError("--forest-codes explains a raster. Give that raster as --forest-type.")
        if has_own_formula:
            if options.agb_a is None or options.agb_b is None or options.forest_type:
                raise LandgaugeError("Your own allometry takes both --agb-a and --agb-b, and no --forest-type.")
            return cls({"own": Allometry(options.agb_a, options.agb_b)}, fraction)
        if not options.forest_type:
            return cls(base.allometries, fraction)
        if name in FOREST_TYPES:
            return cls({name: FOREST_TYPES[name]}, fraction)
        if not Path(options.forest_type).exists():
            raise LandgaugeError(
                f"--forest-type is {options.forest_type}. Give {', '.join(FOREST_TYPES)} or a raster file."
            )
        codes = _parse_codes(forest_codes) if forest_codes else _STANDARD_CODES
        return cls(FOREST_TYPES, fraction, ClassRaster(options.forest_type, "a --forest-type", list(codes)), codes)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Biomass:
        """Return the scene-wide coefficients that a model was trained with."""
        allometries = {name: Allometry(**pair) for name, pair in record["allometries"].items()}
        return cls(allometries, record["carbon_fraction"])

    def record(self) -> dict[str, Any]:
        """Return the coefficients as maps and models store them."""
        allometries = {name: asdict(allometry) for name, allometry in self.allometries.items()}
        record: dict[str, Any] = {"allometries": allometries, "carbon_fraction": self.carbon_fraction}
        if self.types:
            record["forest_types"] = Path(self.types.uri).name
            record["codes"] = dict(self.codes)
        if self.fitted:
            record["fitted"] = self.fitted.model_dump()
        return record

    def require_overlap(self, grid: Grid, name: object) -> None:
        """Refuse a raster of forest types that misses the grid, which messages call `name`."""
        if self.types:
            require_overlap(self.types, grid, name)

    def from_heights(self, read_heights: Reader, source: Grid, target: Grid) -> dict[str, np.ndarray]:
        """Return `height`, `agb` and `carbon` on `target`, from heights that are read on `source`.

        Biomass is convex in height, so it is worked out before resampling. A fitted allometry is the exception: it
        was fitted to a map's resampled heights, and holds for those.
        """

        def read(window: PixelWindow) -> np.ndarray:
            heights = read_heights(window)[0]
            return np.stack([heights, *self.candidates(heights)])

        height, *candidates = resample(read, 1 + len(self.allometries), source, target)
        if self.fitted:
            candidates = self.candidates(height)
        agb = self.choose(candidates, target)
        return {"height": height, "agb": agb, "carbon": agb * self.carbon_fraction}

    def candidates(self, height_m: np.ndarray) -> list[np.ndarray]:
        """Return the biomass under each allometry, to be resampled if need be and then passed to `choose`."""
        if self.fitted:
            return [self.fitted.agb(height_m)]
        return [allometry.agb(height_m) for allometry in self.allometries.values()]

    def choose(self, candidates: list[np.ndarray], grid: Grid) -> np.ndarray:
        """Return, for each pixel of `grid`, the candidate of its forest type."""
        agb = candidates[0]
        if not self.types:
            return agb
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


def sets_coefficients(options: BiomassOptions) -> bool:
    """Return whether the user gave any option of biomass or carbon."""
    values: list[object] = [options.forest_type, options.agb_a, options.agb_b, options.carbon_fraction]
    if isinstance(options, MapOptions):
        values += [options.forest_codes, options.allometry]
    return any(value is not None for value in values)


def require_overlap(file: RasterFile, grid: Grid, name: object) -> None:
    """Refuse a raster that misses the grid, which messages call `name`."""
    if grid.overlap(file.grid) is None:
        raise LandgaugeError(
            f"{file} ({file.grid.describe()}) does not overlap {name} ({grid.describe()}). "
            "Give rasters of the same ground, and check the CRS of each."
        )


def _parse_codes(value: parsing.SomeWords | Mapping[int, str]) -> dict[int, str]:
    if isinstance(value, Mapping):
        value = [f"{code}={name}" for code, name in value.items()]
    codes = {}
    for word in parsing.words(value):
        code, _, name = (part.strip() for part in word.lower().partition("="))
        if not code.isdecimal() or name not in FOREST_TYPES:
            raise LandgaugeError(f"--forest-codes has {word!r}. Write CODE=TYPE, with {', '.join(FOREST_TYPES)}.")
        codes[int(code)] = name
    return codes
