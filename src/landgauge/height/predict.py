"""A height model's variables on a scene's grid. Mapping, validation and evaluation all predict through here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from landgauge.carbon.biomass import Biomass
from landgauge.height.compatibility import grid_at, remoteness, remoteness_of_dates, unfamiliar, with_frames
from landgauge.models.spec import BANDS, HeightModelSpec, checksum
from landgauge.physics.allometry import expectation
from landgauge.physics.uncertainty import Z90, novelty, widening
from landgauge.physics.variables import STRUCTURE_NAMES, UNCERTAINTY, Variable
from landgauge.raster.file import RasterFile
from landgauge.raster.geotiff import TILE
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.raster.parallel import usable_cores
from landgauge.raster.resample import Reader, mirror_into_gaps, read_mirrored, resample
from landgauge.sensors.composite import Imagery

if TYPE_CHECKING:
    import torch

    from landgauge.models.calculator import Calculator
    from landgauge.models.inference import WindowedNetwork

_RESAMPLING_REACH = 3
_QUANTILE_LAYERS = ("height_low", "height", "height_high")


@dataclass(frozen=True)
class Predictor:
    """A height network with all that turns its quantiles into heights, intervals, biomass and carbon."""

    network: WindowedNetwork
    description: HeightModelSpec
    biomass: Biomass
    file_tags: Mapping[str, str] = field(default_factory=dict)
    """The name and checksum of the model's file, for a map's metadata."""
    min_remoteness: float = 0.0
    windows_at_once: int = 1

    @classmethod
    def load(
        cls,
        path: Path,
        biomass: Biomass | None = None,
        device: str | torch.device | None = None,
        precision: str | None = None,
    ) -> Predictor:
        """Load a model's file. Without `biomass`, the coefficients of its training are used."""
        from landgauge.models.storage import load_network

        network, description = load_network(path, "height")
        predictor = cls.from_network(network, description, biomass, device, precision)
        return replace(predictor, file_tags={"model": path.name, "model_sha256": checksum(path)})

    @classmethod
    def from_network(
        cls,
        network: Calculator,
        description: HeightModelSpec,
        biomass: Biomass | None,
        device: str | torch.device | None,
        precision: str | None,
    ) -> Predictor:
        """Take over a network, which is rewritten in place for speed and can no longer be trained."""
        from landgauge.models.device import choose_device, choose_precision, split_cores
        from landgauge.models.inference import WindowedNetwork, accelerate

        torch_device = choose_device(device)
        dtype = choose_precision(torch_device, precision)
        windows, threads = split_cores(usable_cores())
        network = accelerate(network, torch_device)
        windowed = WindowedNetwork(network, description.tiling, torch_device, dtype, threads)
        biomass = biomass or Biomass.from_record(description.coefficients)
        return cls(windowed, description, biomass, windows_at_once=windows)

    def for_imagery(self, imagery: Imagery) -> Predictor:
        """Return a predictor whose intervals allow for the dates of this imagery."""
        return replace(self, min_remoteness=remoteness_of_dates(imagery, self.description))

    @property
    def variables(self) -> list[str]:
        """The variables that can be scored against measurements."""
        return scored_variables(self.description)

    def context(self, window: PixelWindow) -> PixelWindow:
        """Return the window with its origin snapped to the network's stride, and a margin around it."""
        core = window.snapped(self.description.tiling.stride)
        core = PixelWindow(
            core.row, core.col, self.network.core_length(core.height), self.network.core_length(core.width)
        )
        return core.padded(self.description.tiling.margin)

    def predict(self, read: Reader, grid: Grid, window: PixelWindow) -> dict[str, np.ndarray]:
        """Return the network's outputs on a window, and how familiar the imagery is to it.

        `grid` has the model's pixel size. Missing pixels get values too, which the caller discards,
        unless only an encoder's bands may show that they are missing.
        """
        context = self.context(window)
        image = read_mirrored(read, grid, context)
        core = context.padded(-self.description.tiling.margin)
        layers: dict[str, np.ndarray] = {}
        for name, predicted in self.network(mirror_into_gaps(image, len(BANDS))).items():
            quantiles = window.view(predicted, core)
            if name in STRUCTURE_NAMES:
                np.maximum(quantiles, 0, out=quantiles)
            names = _QUANTILE_LAYERS if len(quantiles) > 1 else [name]
            layers.update(zip(names, quantiles, strict=True))
        if self.description.uncertainty:
            layers["unfamiliar"] = unfamiliar(image[: len(BANDS)], context, window, self.description)
            layers["remoteness"] = remoteness(grid, window, self.description, self.min_remoteness)
        if self.description.architecture.encoding:
            missing = np.isnan(window.view(image[0], context))
            layers = {name: np.where(missing, np.nan, layer) for name, layer in layers.items()}
        return layers

    def finish(self, layers: dict[str, np.ndarray], grid: Grid) -> dict[str, np.ndarray]:
        """Turn what `predict` gave, resampled or not, into variables."""
        if "agb" in layers or "height" not in layers:
            return layers
        quantiles = quantiles_of(layers)
        spread = np.stack(self.description.spread_of(quantiles))
        agb_at_quantiles = self.biomass.choose(self.biomass.candidates(spread), grid)
        agb = expectation(agb_at_quantiles)
        result = {"agb": agb, "carbon": agb * self.biomass.carbon_fraction, **layers, "height": spread[1]}
        uncertainty = self.description.uncertainty
        bounded = self.description.bounded_heights
        if uncertainty and bounded:
            result["unfamiliar"] = np.round(layers["unfamiliar"])
            wider = widening(novelty(result["unfamiliar"], layers["remoteness"]))
            result["height_low"], result["height_high"] = bounded.bounds(quantiles, wider)
            factor = uncertainty.biomass.factor if uncertainty.biomass else 1.0
            result["agb_sd"] = (agb_at_quantiles[2] - agb_at_quantiles[0]) * wider * (factor / (2 * Z90))
        return result


def scored_variables(description: HeightModelSpec) -> list[str]:
    """Return the variables that a model learned, with the biomass and carbon that follow from its heights."""
    names = description.learned
    if "height" in names and "agb" not in names:
        return list(dict.fromkeys([*names, *STRUCTURE_NAMES]))
    return names


def predicted_variables(description: HeightModelSpec) -> list[str]:
    """Return every variable that a model gives to a map, those of its uncertainty among them."""
    names = scored_variables(description)
    if description.uncertainty:
        return [*names, *(variable.name for variable in UNCERTAINTY)]
    return names


def quantiles_of(layers: Mapping[str, np.ndarray]) -> np.ndarray:
    """Stack the low, median and high heights. A model that learned only the median has it for all three."""
    return np.stack([layers.get(name, layers["height"]) for name in _QUANTILE_LAYERS])


@dataclass(frozen=True)
class PredictedHeights:
    """A height model as the `MapSource` of a map. Imagery of another pixel size is resampled there and back."""

    predictor: Predictor
    imagery: Imagery
    classes = ()
    reads_scenes = False

    @property
    def grid(self) -> Grid:
        """The imagery's grid, on which the layers are given."""
        return self.imagery.grid

    @cached_property
    def model_grid(self) -> Grid:
        """The grid on which the network sees the imagery."""
        return grid_at(self.grid, self.predictor.description.inputs.pixel_size_m)

    @property
    def names(self) -> Sequence[str]:
        return predicted_variables(self.predictor.description)

    @property
    def added(self) -> Sequence[Variable]:
        return self.predictor.description.added

    @property
    def bands(self) -> Sequence[str]:
        return self.predictor.description.inputs.bands

    @property
    def files(self) -> Sequence[RasterFile]:
        forest_types = self.predictor.biomass.types
        return [forest_types] if forest_types else []

    @property
    def block_shape(self) -> tuple[int, int]:
        if self.predictor.description.architecture.encoding:  # hundreds of bands, of several dates
            return TILE, TILE
        return (512, 1024) if self.predictor.network.device.type == "cpu" else (2048, 2048)

    @property
    def threads(self) -> int:
        return self.predictor.windows_at_once

    @property
    def tags(self) -> Mapping[str, object]:
        description = self.predictor.description
        tags: dict[str, object] = {
            **self.predictor.file_tags,
            "model_preset": description.preset,
            "model_backbone": description.architecture.backbone,
            "model_learned": description.learned,
            "model_heights": str(description.heights),
            "model_validation": description.validation,
            "coefficients": self.predictor.biomass.record(),
        }
        if description.uncertainty:
            tags["model_uncertainty"] = description.uncertainty.model_dump(exclude={"familiarity"})
        if description.bounded_heights:
            tags["model_ceiling_m"] = f"{description.bounded_heights.ceiling_m:.9g}"
        if description.inputs.nominal_scale:
            tags["nominal_scale"] = description.inputs.nominal_scale
        return tags

    def reach(self, window: PixelWindow) -> PixelWindow:
        """Return the part of the imagery that the network needs for a window."""
        context = self.predictor.context(self._on_model_grid(window))
        if self.model_grid is not self.grid:
            context = _window_of(self.grid, self.model_grid[context]).padded(_RESAMPLING_REACH)
        return context.intersection(self.grid.window) or window

    def layers(self, window: PixelWindow, read: Callable[[PixelWindow], np.ndarray]) -> dict[str, np.ndarray]:
        """Predict every variable on a window of the imagery's grid."""
        encoding = self.predictor.description.architecture.encoding

        def read_input(part: PixelWindow) -> np.ndarray:
            grid = self.model_grid[part]
            return with_frames(resample(read, len(self.bands), self.grid, grid), self.imagery, encoding, grid)

        model_window = self._on_model_grid(window)
        predicted = self.predictor.predict(read_input, self.model_grid, model_window)
        stack = np.stack(list(predicted.values()))
        stack_grid = self.model_grid[model_window]
        resampled = resample(
            lambda part: part.view(stack, stack_grid.window), len(stack), stack_grid, self.grid[window]
        )
        np.copyto(resampled, np.nan, where=np.isnan(read(window)).any(axis=0))
        return self.predictor.finish(dict(zip(predicted, resampled, strict=True)), self.grid[window])

    def _on_model_grid(self, window: PixelWindow) -> PixelWindow:
        if self.model_grid is self.grid:
            return window
        return _window_of(self.model_grid, self.grid[window]).padded(_RESAMPLING_REACH)


def _window_of(grid: Grid, other: Grid) -> PixelWindow:
    window = grid.window_of(other)
    assert window is not None
    return window
