"""What a report adds up, block by block."""

from dataclasses import dataclass

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.physics.correlation import Correlation, ErrorModel
from landgauge.physics.heights import TALLEST_M
from landgauge.physics.intervals import TREE_M, novelty
from landgauge.raster.grid import Window
from landgauge.reporting.change import PIXEL_SIGMAS, Comparison
from landgauge.reporting.maps import MapFile
from landgauge.reporting.mask import Mask
from landgauge.reporting.zonal import Layers


@dataclass(frozen=True)
class ReportLayers:
    source: MapFile
    mask: Mask | None = None
    comparison: Comparison | None = None
    between_dates: ErrorModel | None = None

    @property
    def map_errors(self) -> ErrorModel | None:
        uncertainty = self.source.uncertainty
        return uncertainty.biomass if uncertainty and "agb_sd" in self.source.bands else None

    @property
    def bias_is_calibrated(self) -> bool:
        """Plots on this very imagery have measured the model's bias here, and the allometry has absorbed it."""
        return self.source.fitted is not None and self.source.fitted.scenes == self.source.scene_ids

    @property
    def correlations(self) -> dict[str, Correlation]:
        models = {"agb": self.map_errors, "change": self.between_dates}
        fitted = self.source.fitted if self.source.has_biomass else None
        scatter = {"scatter": fitted.scatter_correlation} if fitted else {}
        return {name: model.correlation for name, model in models.items() if model} | scatter

    def read(self, window: Window) -> Layers:
        source = self.source
        names = ["agb", "carbon", "height", *source.indices, "agb_sd", "unfamiliar", "remoteness"]
        bands = source.read(names, source.grid[window])
        missing = np.isnan(bands["carbon"] if "carbon" in bands else next(iter(bands.values())))
        summed: dict[str, np.ndarray] = {}
        errors: dict[str, np.ndarray] = {}
        mapped = (~missing).astype(np.float32)
        if self.mask:
            kept = self.mask.kept(window)
            summed["excluded"] = np.nan_to_num(1 - kept)
            mapped *= np.nan_to_num(kept)
        if self.comparison:
            self._add_change(self.comparison, window, bands, mapped, summed, errors)

        complete = not missing.any()
        for name, layer in bands.items():
            if not complete:
                np.copyto(layer, 0, where=missing)
            if np.isnan(layer.min()):  # an index can be undefined where carbon is mapped
                gaps = np.isnan(layer)
                summed[f"{name} gaps"] = gaps * mapped
                np.copyto(layer, 0, where=gaps)
        if "height" in bands:
            if bands["height"].max() > 2 * TALLEST_M:
                raise LandgaugeError(
                    f"{source} has heights of {bands['height'].max():.0f} m. "
                    "If you resampled it, use an average, not a sum."
                )
            bands["tree"] = (bands["height"] >= TREE_M).astype(np.float32)
        if "agb" in bands and {"unfamiliar", "remoteness"} <= bands.keys():
            bands["novel agb"] = bands["agb"] * novelty(bands["unfamiliar"], bands["remoteness"])
        if "agb" in bands and source.fitted:
            bands["agb log agb"] = bands["agb"] * np.log(np.maximum(bands["agb"], 1e-9))
            bands["scatter"] = np.sqrt(
                np.maximum(bands["agb"], 0) * (source.fitted.scatter_t / source.fitted.plot_area_ha)
            )
            if "height" in bands:
                bands["extrapolated agb"] = bands["agb"] * (bands["height"] > source.fitted.height_range_m[1])
        heights = bands.get("height")
        bands.pop("remoteness", None)
        if self.mask:
            bands = {name: layer * mapped for name, layer in bands.items()}
        if (deviation := bands.pop("agb_sd", None)) is not None and self.map_errors:
            errors["agb"] = deviation
        if "scatter" in bands:
            errors["scatter"] = bands.pop("scatter")
        return Layers({"mapped": mapped, **bands, **summed}, errors, heights)

    def _add_change(
        self,
        comparison: Comparison,
        window: Window,
        bands: dict[str, np.ndarray],
        mapped: np.ndarray,
        summed: dict[str, np.ndarray],
        errors: dict[str, np.ndarray],
    ) -> None:
        then, now, nominal = comparison.read(window, bands)
        both = ~np.isnan(then + now + nominal)
        compared = mapped * both
        then, change = np.where(both, then, 0) * compared, np.where(both, now - then, 0) * compared
        deviation = np.where(both, nominal, 0) * compared * (self.between_dates.factor if self.between_dates else 0)
        # Noise goes both ways, and would count as both gain and loss.
        clear = change * (np.abs(change) > PIXEL_SIGMAS * deviation)
        summed |= {"compared": compared, "earlier": then, "change": change}
        summed |= {"gain": np.maximum(clear, 0), "loss": np.maximum(-clear, 0)}
        if self.between_dates:
            errors["change"] = deviation
