"""What a report adds up, block by block."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.physics.correlation import Correlation, ErrorModel
from landgauge.physics.heights import TALLEST_M
from landgauge.physics.intervals import TRANSFER_BIAS, TREE_M, novelty
from landgauge.raster.grid import Window
from landgauge.reporting.change import PIXEL_SIGMAS, Comparison
from landgauge.reporting.maps import MapFile
from landgauge.reporting.mask import Mask
from landgauge.reporting.representation import Representation
from landgauge.reporting.zonal import Layers

MIN_EXTRAPOLATION_ERROR = 0.3
"""Assumed, in the logarithm, for biomass in trees taller than any in the plots."""
_PATCH_REACHES = 1 / 8  # about half the distance between neighbouring plots, within which they cannot see errors


@dataclass(frozen=True)
class ReportLayers:
    source: MapFile
    mask: Mask | None = None
    comparison: Comparison | None = None
    between_dates: ErrorModel | None = None

    @property
    def model_errors(self) -> ErrorModel | None:
        """Return the errors of the model that made the map, whichever bands the map has."""
        return self.source.uncertainty.biomass if self.source.uncertainty else None

    @property
    def map_errors(self) -> ErrorModel | None:
        return self.model_errors if "agb_sd" in self.source.bands else None

    @property
    def missing_bands(self) -> list[str]:
        """Return the bands that the intervals of a model's map need, and that this one lacks."""
        if not (self.source.uncertainty and self.source.has_biomass):
            return []
        needed = ["agb_sd", "unfamiliar", "remoteness", *(["height"] if self.source.fitted else [])]
        return [name for name in needed if name not in self.source.bands]

    @property
    def has_interval(self) -> bool:
        """Tell whether the errors are known. Without its pixels' errors, a model's interval would be too narrow."""
        return bool(self.map_errors if self.model_errors else self.source.fitted)

    @cached_property
    def representation(self) -> Representation | None:
        """Return the plots that can speak for this map. A model's errors on other imagery are not its errors here."""
        fitted = self.source.fitted
        if not (fitted and fitted.survey) or self.missing_bands:
            return None
        if fitted.heights == "predicted" and fitted.scenes != self.source.scene_ids:
            return None
        return Representation(fitted.survey)

    @property
    def correlations(self) -> dict[str, Correlation]:
        models = {"agb": self.map_errors, "change": self.between_dates}
        found = {name: model.correlation for name, model in models.items() if model}
        if self.source.fitted and self.source.has_biomass:
            found["scatter"] = self.source.fitted.scatter_correlation
        if self.representation and self.model_errors:
            found["between plots"] = Correlation((self.representation.survey.reach_m * _PATCH_REACHES,), (1.0,))
        return found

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
        if "agb" in bands:
            bands |= self._error_layers(window, bands)
        heights = bands.get("height")
        bands.pop("remoteness", None)
        if self.mask:
            bands = {name: layer * mapped for name, layer in bands.items()}
        if (deviation := bands.pop("agb_sd", None)) is not None and self.map_errors:
            errors["agb"] = deviation
        for name in ("scatter", "between plots"):
            if name in bands:
                errors[name] = bands.pop(name)
        return Layers({"mapped": mapped, **bands, **summed}, errors, heights)

    def _error_layers(self, window: Window, bands: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the layers from which the errors of a zone's biomass are worked out."""
        source = self.source
        agb = bands["agb"]
        if not source.uncertainty:
            novel = np.zeros_like(agb)
        elif {"unfamiliar", "remoteness"} <= bands.keys():
            novel = novelty(bands["unfamiliar"], bands["remoteness"])
        else:
            novel = np.ones_like(agb)
        if not (fitted := source.fitted):
            return {"novel agb": agb * novel} if source.uncertainty else {}

        height = bands["height"] if "height" in bands else fitted.height_m(agb)
        tallest_m = max(fitted.height_range_m[1], 1e-3)
        # The margin keeps rounding from making the tallest pixel of the plots taller than itself.
        extrapolated = agb * (height > 1.0001 * tallest_m)
        height_ratio = np.maximum(height / tallest_m, 1)
        extrapolation_error = np.log(height_ratio).clip(MIN_EXTRAPOLATION_ERROR)
        layers = {
            "agb log agb": agb * np.log(agb.clip(1e-9)),
            "scatter": np.sqrt(np.maximum(agb, 0) * (fitted.scatter_t / fitted.plot_area_ha)),
            "extrapolated agb": extrapolated,
            "extrapolation error": extrapolated * extrapolation_error,
        }
        represented_agb = np.zeros_like(agb)
        if self.representation:
            evidence = self.representation.evidence(source.grid[window], height, novel)
            represented_agb = agb * evidence.represented
            layers["represented agb"] = represented_agb
            if self.model_errors:
                patch_error = min(self.representation.survey.relative_error, TRANSFER_BIAS)
                layers["plot offset"] = represented_agb * evidence.log_offset
                layers["between plots"] = represented_agb * novel * patch_error
        # Coefficients from plots on new ground carry the model's error there to all other ground, its own included.
        plot_novelty = fitted.survey.novelty if fitted.survey else 1.0
        layers["novel agb"] = (agb - represented_agb) * np.maximum(novel, plot_novelty)
        return layers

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
