"""The allometry file that `calibrate` writes and `map` reads."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, ValidationError

from landgauge.errors import LandgaugeError
from landgauge.physics.allometry import Allometry
from landgauge.physics.correlation import Correlation
from landgauge.physics.intervals import TREE_M
from landgauge.physics.quantiles import HEIGHT_MARGIN
from landgauge.raster.grid import Grid

FORMAT_VERSION = 2
_MAX_EXTRAPOLATION = 3
"""The curve holds until it gives this many times the biomass of the tallest height that it was fitted to."""
_SAME_PIXEL_SIZE = 1.25
_MOST_BYTES = 64 << 20


class PlotRecord(NamedTuple):
    """Where a plot is, what the map shows there, and what was measured."""

    lon: float
    lat: float
    canopy_m: NonNegativeFloat
    novelty: float
    measured_t_ha: NonNegativeFloat
    mapped_t_ha: NonNegativeFloat


class PlotSurvey(BaseModel):
    """What a report needs to tell which ground the plots represent."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    reach_m: PositiveFloat
    """No plot speaks for ground further from it than this."""
    novelty: float
    """How new the plots' biomass is to the model. The coefficients have absorbed the model's error on such ground."""
    relative_error: float
    """The root mean square of the plots' residuals, over that of their mapped biomass."""
    plots: list[PlotRecord] = Field(min_length=1)


class FittedAllometry(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    a: float
    b: float
    covariance: tuple[tuple[float, float], tuple[float, float]]
    """Of the logarithm of `a`, and `b`."""
    scatter_t: float
    """The variance of a plot's biomass in tonnes about the curve, for each tonne on it."""
    scatter_correlation: Correlation
    """Of that scatter between plots."""
    plot_area_ha: float
    heights: str
    """`predicted` or `measured`."""
    model: str | None
    model_sha256: str | None
    pixel_size_m: float
    scenes: list[str]
    file: str
    source: str
    plots: int
    height_range_m: tuple[float, float]
    """The lowest plot's mean height, and the tallest pixel in any plot."""
    cross_validation: dict[str, float]
    points: list[tuple[float, float]]
    """Measured and cross-validated biomass of up to 300 plots."""
    tallest_quantile_m: float | None = None
    """The greatest height that entered the fit, which for a model is a high quantile. Format 1 lacks it."""
    survey: PlotSurvey | None = None
    """Format 1 lacks it."""

    @property
    def curve_limit_m(self) -> float:
        """Return the height beyond which biomass grows only in proportion to height."""
        tallest_m = self.tallest_quantile_m
        if tallest_m is None:
            tallest_m = self.height_range_m[1] * (HEIGHT_MARGIN if self.heights == "predicted" else 1)
        return max(tallest_m, TREE_M) * _MAX_EXTRAPOLATION ** (1 / max(self.b, 1))

    def agb(self, height_m: np.ndarray) -> np.ndarray:
        """Return biomass in t/ha. Far past the plots' heights, a steep curve would give more than any forest holds."""
        excess = np.maximum(height_m / self.curve_limit_m, 1)
        return Allometry(self.a, self.b).agb(height_m / excess) * excess ** min(self.b, 1)

    def height_m(self, agb: np.ndarray) -> np.ndarray:
        """Return the heights that have this biomass."""
        excess = np.maximum(agb / (self.a * self.curve_limit_m**self.b), 1)
        return Allometry(self.a, self.b).height_m(agb / excess) * excess ** (1 / min(self.b, 1))

    def require_same_heights(self, tags: Mapping[str, object], grid: Grid, name: object) -> None:
        """The coefficients absorb the errors of the heights that they were fitted to, and hold for no others."""
        if tags.get("model_sha256") != self.model_sha256:
            fitted_to = f"the heights of the model {self.model}" if self.model else "measured heights"
            given = f"this {tags['model']}, which is another model" if "model" in tags else "measured heights"
            raise LandgaugeError(
                f"{name} was fitted to {fitted_to}, and does not hold for {given}. "
                "Make a map with these heights, and run `landgauge calibrate` on it."
            )
        size = height_detail_m(tags, grid)
        if not 1 / _SAME_PIXEL_SIZE <= size / self.pixel_size_m <= _SAME_PIXEL_SIZE:
            raise LandgaugeError(
                f"{name} was fitted to {self.pixel_size_m:.3g} m pixels, and these heights have {size:.3g} m. Coarser "
                "pixels flatten heights, so run `landgauge calibrate` on a map with this pixel size."
            )


def height_detail_m(tags: Mapping[str, object], grid: Grid) -> float:
    """The pixel size of a map's heights: its own, or that of a coarser raster that they came from."""
    return max(grid.pixel_side_m, float(str(tags.get("heights_pixel_m", 0))))


def read_allometry(path: Path) -> FittedAllometry:
    try:
        with path.open("rb") as file:
            fitted = FittedAllometry.model_validate_json(file.read(_MOST_BYTES))
    except (OSError, ValidationError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a file that `landgauge calibrate` wrote"
        raise LandgaugeError(
            f"Cannot use {path} as an allometry: {cause}. For coefficients of your own, pass --agb-a and --agb-b."
        ) from error
    if fitted.format_version > FORMAT_VERSION:
        raise LandgaugeError(f"{path} was written by a newer landgauge. Upgrade this one.")
    return fitted
