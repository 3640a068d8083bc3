"""A model's variables on a scene's grid. Mapping, validation and evaluation all predict through here."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from landgauge.carbon.biomass import Biomass
from landgauge.height.compatibility import grid_at, has_other_dates, with_frames
from landgauge.height.novelty import OTHER_DATE_REMOTENESS, remoteness, remoteness_of_dates, unfamiliar
from landgauge.models.device import choose_device, choose_precision
from landgauge.models.inference import WindowedNetwork, accelerate
from landgauge.models.spec import BANDS, HeightModelSpec, checksum
from landgauge.models.storage import load_model
from landgauge.physics.allometry import expectation
from landgauge.physics.uncertainty import Z90, novelty, widening
from landgauge.physics.variables import STRUCTURE_NAMES, UNCERTAINTY, Variable
from landgauge.raster.file import RasterFile
from landgauge.raster.geotiff import TILE
from landgauge.raster.grid import Grid, Window
from landgauge.raster.parallel import usable_cores
from landgauge.raster.resample import Reader, mirror_into_gaps, read_mirrored, resample
from landgauge.sensors.composite import Imagery, scenes_of

_MAX_WINDOWS_AT_ONCE = 4  # each takes some 300 MB; further cores work inside the windows
_RESAMPLING_REACH = 3
_QUANTILE_LAYERS = ("height_low", "height", "height_high")


@dataclass(frozen=True)
class Predictor:
    network: WindowedNetwork
    description: HeightModelSpec
    biomass: Biomass
    file: Mapping[str, str] = field(default_factory=dict)
    """The name and checksum of the model's file, for a map's metadata."""
    least_remoteness: float = 0.0

    @classmethod
    def load(
        cls, path: Path, biomass: Biomass | None = None, device: str | None = None, precision: str | None = None
    ) -> Predictor:
        network, description = load_model(path)
        where = choose_device(device)
        arithmetic = choose_precision(where, precision)
        windowed = WindowedNetwork(accelerate(network, where, arithmetic), description.tiling, where, arithmetic)
        file = {"model": path.name, "model_sha256": checksum(path)}
        return cls(windowed, description, biomass or Biomass.from_record(description.coefficients), file)

    def for_imagery(self, imagery: Imagery) -> Predictor:
        dates = [scene.date for scene in scenes_of(imagery)]
        least = remoteness_of_dates(dates, self.description.inputs.dates)
        return replace(
            self, least_remoteness=OTHER_DATE_REMOTENESS if has_other_dates(imagery, self.description) else least
        )

    @property
    def variables(self) -> list[str]:
        """Those that can be scored against measurements."""
        learned = self.description.learned
        derives = "height" in learned and "agb" not in learned
        return list(dict.fromkeys([*learned, *(STRUCTURE_NAMES if derives else ())]))

    def context(self, window: Window) -> Window:
        """The window with its origin snapped to the network's stride, and a margin around it."""
        core = window.snapped(self.description.tiling.stride)
        core = Window(core.row, core.col, *map(self.network.core_length, core.shape))
        return core.padded(self.description.tiling.margin)

    def predict(self, read: Reader, grid: Grid, window: Window) -> dict[str, np.ndarray]:
        """What the network says, and how familiar the imagery is to it.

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
            layers |= dict(zip(_QUANTILE_LAYERS if len(quantiles) > 1 else [name], quantiles, strict=True))
        if self.description.uncertainty:
            layers["unfamiliar"] = unfamiliar(image[: len(BANDS)], context, window, self.description)
            layers["remoteness"] = remoteness(grid, window, self.description, self.least_remoteness)
        if self.description.architecture.encoding:
            missing = np.isnan(window.view(image[0], context))
            layers = {name: np.where(missing, np.nan, layer) for name, layer in layers.items()}
        return layers

    def finish(self, layers: dict[str, np.ndarray], grid: Grid) -> dict[str, np.ndarray]:
        """Turn what `predict` gave, resampled or not, into variables."""
        if "agb" in layers or "height" not in layers:
            return layers
        quantiles, uncertainty = quantiles_of(layers), self.description.uncertainty
        spread = np.stack(self.description.spread_of(quantiles))
        at_quantiles = self.biomass.choose(self.biomass.candidates(spread), grid)
        agb = expectation(at_quantiles)
        result = {"agb": agb, "carbon": agb * self.biomass.carbon_fraction} | layers | {"height": spread[1]}
        if uncertainty and (bounded := self.description.bounded_heights):
            result["unfamiliar"] = np.round(layers["unfamiliar"])
            wider = widening(novelty(result["unfamiliar"], layers["remoteness"]))
            result["height_low"], result["height_high"] = bounded.bounds(quantiles, wider)
            factor = uncertainty.biomass.factor if uncertainty.biomass else 1.0
            result["agb_sd"] = (at_quantiles[2] - at_quantiles[0]) * wider * (factor / (2 * Z90))
        return result


@contextmanager
def one_window_a_core() -> Iterator[int]:
    """Yields the threads to run. Cores that each take a window wait less than cores that share every layer of one."""
    before = torch.get_num_threads()
    cores = min(usable_cores(), before) if "OMP_NUM_THREADS" in os.environ else usable_cores()
    threads = min(cores, _MAX_WINDOWS_AT_ONCE)
    torch.set_num_threads(cores // threads)
    try:
        yield threads
    finally:
        torch.set_num_threads(before)


def quantiles_of(layers: Mapping[str, np.ndarray]) -> np.ndarray:
    """A model that learned only the median has it for all three."""
    return np.stack([layers.get(name, layers["height"]) for name in _QUANTILE_LAYERS])


@dataclass(frozen=True)
class PredictedHeights:
    """A model as the source of a map's variables. Imagery of another pixel size is resampled there and back."""

    predictor: Predictor
    imagery: Imagery

    @property
    def grid(self) -> Grid:
        return self.imagery.grid

    @property
    def names(self) -> Sequence[str]:
        further = UNCERTAINTY if self.predictor.description.uncertainty else ()
        return [*self.predictor.variables, *(variable.name for variable in further)]

    @property
    def added(self) -> Sequence[Variable]:
        return self.predictor.description.added

    @property
    def bands(self) -> Sequence[str]:
        return self.predictor.description.inputs.bands

    @property
    def files(self) -> Sequence[RasterFile]:
        return list(filter(None, [self.predictor.biomass.types]))

    @property
    def block_shape(self) -> tuple[int, int]:
        if self.predictor.description.architecture.encoding:  # hundreds of bands, of several dates
            return TILE, TILE
        return (512, 1024) if self.predictor.network.device.type == "cpu" else (2048, 2048)

    @property
    def tags(self) -> Mapping[str, object]:
        description = self.predictor.description
        nominal, errors = description.inputs.nominal_scale, description.uncertainty
        bounded = description.bounded_heights
        return {
            **self.predictor.file,
            "model_preset": description.preset,
            "model_backbone": description.architecture.backbone,
            "model_learned": description.learned,
            "model_heights": str(description.heights),
            "model_validation": description.validation,
            "coefficients": self.predictor.biomass.record(),
            **({"model_uncertainty": errors.model_dump(exclude={"familiarity"})} if errors else {}),
            **({"model_ceiling_m": f"{bounded.ceiling_m:.9g}"} if bounded else {}),
            **({"nominal_scale": nominal} if nominal else {}),
        }

    def running(self) -> AbstractContextManager[int]:
        return one_window_a_core()

    def reach(self, window: Window) -> Window:
        context = self.predictor.context(self._on_model_grid(window))
        if self.model_grid is not self.grid:
            context = _window_of(self.grid, self.model_grid[context]).padded(_RESAMPLING_REACH)
        return context.intersection(self.grid.window) or window

    def layers(self, window: Window, read: Callable[[Window], np.ndarray]) -> dict[str, np.ndarray]:
        def read_input(part: Window) -> np.ndarray:
            grid, encoding = self.model_grid[part], self.predictor.description.architecture.encoding
            return with_frames(resample(read, len(self.bands), self.grid, grid), self.imagery, encoding, grid)

        held = self._on_model_grid(window)
        predicted = self.predictor.predict(read_input, self.model_grid, held)
        stack, placed = np.stack(list(predicted.values())), self.model_grid[held]
        stack = resample(lambda part: part.view(stack, placed.window), len(stack), placed, self.grid[window])
        np.copyto(stack, np.nan, where=np.isnan(read(window)).any(axis=0))
        return self.predictor.finish(dict(zip(predicted, stack, strict=True)), self.grid[window])

    def _on_model_grid(self, window: Window) -> Window:
        if self.model_grid is self.grid:
            return window
        return _window_of(self.model_grid, self.grid[window]).padded(_RESAMPLING_REACH)

    def evidence(self) -> None:
        pass

    def verify(self, evidence: Sequence[np.ndarray | None]) -> None:
        pass

    @cached_property
    def model_grid(self) -> Grid:
        return grid_at(self.grid, self.predictor.description.inputs.pixel_size_m)


def _window_of(grid: Grid, other: Grid) -> Window:
    window = grid.window_of(other)
    assert window is not None
    return window
