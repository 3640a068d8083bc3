"""The allometry file that `calibrate` writes and `map` reads."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from landgauge.errors import LandgaugeError
from landgauge.physics.correlation import Correlation
from landgauge.raster.grid import Grid

FORMAT_VERSION = 1
_SAME_PIXEL_SIZE = 1.25
_MOST_BYTES = 64 << 20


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
