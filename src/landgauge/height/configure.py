"""MERGED: rewrite this docstring.

From a recipe and a survey of the ground to the description of a model.

Fitting a ChronoEarth encoder to the imagery of a height model, and starting from its weights.

Training that starts `--from` a model: to adapt it to new ground, or to add one variable to it.
"""

import datetime as dt
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from landgauge.archive.cutting import archived_bands
from landgauge.carbon.biomass import Biomass
from landgauge.errors import LandgaugeError
from landgauge.height.compatibility import require_bands, require_frames, scenes_by_day
from landgauge.height.samples import LabelSample, TrainingWindow, true_values
from landgauge.measurements.rasters import TargetRaster
from landgauge.models.backbones import EncoderBackbone, inspect_backbone
from landgauge.models.baselines import baseline_backbone, baseline_decoder
from landgauge.models.calculator import Calculator
from landgauge.models.encoders.registry import build_encoder
from landgauge.models.spec import (
    BANDS,
    BASELINES,
    MAX_FRAMES,
    WINDOW,
    Architecture,
    BlockSplit,
    BroadBandInputs,
    EncoderBackboneSpec,
    HeightModelSpec,
    InputBand,
    InputSpec,
    OutputSpec,
    Tiling,
    checksum,
    read_temporal_spec,
)
from landgauge.models.storage import load_model
from landgauge.physics.variables import Unit
from landgauge.raster.earth_blocks import block_ids, ground_positions
from landgauge.raster.grid import round_up
from landgauge.sensors.composite import Imagery, scenes_of
from landgauge.temporal.run import rate_for
from landgauge.training.encoder_setup import SpectralStatistics, encoder_for, fusion_from, start_from
from landgauge.training.recipes import COMPACT, RECIPES, Recipe, TrainingSettings

_MARGIN = 32  # of a window; docs/results.md shows what it leaves of the seams
_MIN_CROP = 48
_COARSEST = 32  # the pixels of a baseline's last stage
_CROP, _CROP_STEP = 64, 16
_USUAL_FRAMES, _MAX_LAYERS = 8, 4096
_SAMPLED_LOOKS, _PIXELS_A_LOOK = 48, 2048


def design_network(recipe: Recipe, largest_side: int) -> tuple[Recipe, Architecture, Tiling]:
    """Fit the crop and the tiling to the backbone, and to tiles smaller than a crop."""
    if recipe.baseline:
        return _design_baseline(recipe, recipe.baseline, largest_side)
    traits = inspect_backbone(recipe.backbone, recipe.coarsest_stage)
    period = math.lcm(traits.period, recipe.token_stride)
    is_local = traits.is_local and recipe.decoder == "mlp"  # the others see further than a margin
    recipe, architecture, tiling = plan_network(
        recipe, largest_side, period, traits.channels, traits.required_size, is_local=is_local
    )
    return recipe, architecture.model_copy(update={"backbone_options": traits.options, "stages": traits.stages}), tiling


def plan_network(
    recipe: Recipe, largest_side: int, period: int, channels: int, size: int | None, *, is_local: bool
) -> tuple[Recipe, Architecture, Tiling]:
    """For a backbone whose last stage has `channels`, and which, unless it is local, may need one `size` of window."""
    crop, tiling = _windows(recipe, largest_side, period, size, is_local=is_local)
    architecture = Architecture(
        backbone=recipe.backbone,
        stages=(),
        token_stride=recipe.token_stride,
        width=recipe.width or round_up(channels, 4),
        decoder_width=recipe.decoder_width,
        attention_radius=recipe.attention_radius,
        decoder=recipe.decoder,
        decoder_depth=recipe.decoder_depth,
        window_tokens=crop // recipe.token_stride if recipe.decoder == "transformer" else None,
    )
    return replace(recipe, crop=crop), architecture, tiling


def _windows(recipe: Recipe, largest_side: int, period: int, size: int | None, *, is_local: bool) -> tuple[int, Tiling]:
    if is_local and recipe.attention_radius is not None:
        crop = round_up(min(recipe.crop, max(2 * largest_side, _MIN_CROP)), period)
        return crop, Tiling(stride=period, margin=round_up(_MARGIN, period), fixed=False)
    crop = size or round_up(recipe.crop, period)
    return crop, Tiling(stride=crop - 2 * (crop // 4), margin=crop // 4, fixed=True)


def _design_baseline(recipe: Recipe, name: str, largest_side: int) -> tuple[Recipe, Architecture, Tiling]:
    baseline = BASELINES[name]
    is_unet = baseline.decoder == "unet"
    architecture = Architecture(
        backbone=recipe.backbone, backbone_options=baseline.options, stages=tuple(range(5)) if is_unet else (-1,),
        token_stride=1, width=1, decoder_width=1, decoder_depth=1, attention_radius=None, baseline=name,
    )  # fmt: skip
    try:
        with torch.device("meta"):  # only shapes are needed, and a large transformer is slow to fill
            _, width, stride = baseline_decoder(name, baseline_backbone(architecture, 1.0, False))
    except (RuntimeError, AttributeError, AssertionError, TypeError, IndexError) as error:
        raise LandgaugeError(
            f"--baseline {name} cannot use the backbone {recipe.backbone}. Choose one like {baseline.backbone}."
        ) from error
    # Only a U-Net under a preset that maps in large windows can gain by being local.
    is_local = bool(is_unet and recipe.attention_radius and inspect_backbone(recipe.backbone, _COARSEST).is_local)
    size = WINDOW if baseline.decoder == "linear" else None
    crop, tiling = _windows(recipe, largest_side, _COARSEST, size, is_local=is_local)
    return replace(recipe, crop=crop), architecture.model_copy(update={"width": width, "token_stride": stride}), tiling


def describe(
    recipe: Recipe,
    architecture: Architecture,
    tiling: Tiling,
    ground: LabelSample,
    in_training: np.ndarray,
    split: BlockSplit,
    *,
    unit: Unit,
    dates: Sequence[dt.date],
    pixel_size_m: float,
    scale: float | None,
    biomass: Biomass,
) -> HeightModelSpec:
    """Every statistic comes from the valid pixels of the training blocks alone."""
    image, weights = ground.image[:, in_training], ground.weights[in_training]
    measured = dict(zip(ground.cells[0].pair.measured, ground.measured[:, in_training], strict=True))
    true = true_values(list(dict.fromkeys([*recipe.loss_weights, *measured])), image, measured, scale)
    summaries = {name: _summarise(values, weights) for name, values in true.items()}
    means, deviations, _ = zip(*(_summarise(band, weights) for band in image), strict=True)
    return HeightModelSpec(
        preset=recipe.name,
        architecture=architecture,
        tiling=tiling,
        inputs=BroadBandInputs(
            bands=BANDS,
            unit=unit,
            mean=means,
            deviation=deviations,
            pixel_size_m=pixel_size_m,
            dates=tuple(dates),
            nominal_scale=scale,
        ),
        outputs=tuple(
            OutputSpec(
                name=name, quantiles=recipe.quantiles_of(name), mean=summaries[name][0], deviation=summaries[name][1]
            )
            for name in recipe.loss_weights
        ),
        heights=ground.cells[0].pair.kind,
        split=split,
        medians={name: summary[2] for name, summary in summaries.items()},
        coefficients=biomass.record(),
    )


def _summarise(values: np.ndarray, weights: np.ndarray) -> tuple[float, float, float]:
    """Mean, standard deviation (1 for a constant) and median."""
    valid = ~np.isnan(values)
    if not valid.any():
        return 0.0, 1.0, 0.0
    values, weights = values[valid].astype(np.float64), weights[valid]
    mean = float(np.average(values, weights=weights))
    deviation = math.sqrt(np.average((values - mean) ** 2, weights=weights))
    median = float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
    return mean, deviation if deviation > 1e-6 * abs(mean) else 1.0, median


@dataclass(frozen=True)
class EncoderPlan:
    recipe: Recipe
    architecture: Architecture
    tiling: Tiling
    spectra: SpectralStatistics

    def start(self, backbone: EncoderBackbone, options: TrainingSettings) -> tuple[list[str], str]:
        self.spectra.introduce(backbone)
        return start_from(backbone, backbone.encoding.temporal, options)


def plan_encoder(
    recipe: Recipe, options: TrainingSettings, cells: Sequence[TrainingWindow], split: BlockSplit, size_m: float
) -> EncoderPlan:
    """`cells` are those with training ground. The encoder keeps its own bands if the imagery has them all."""
    source = read_temporal_spec(options.encoder) if options.encoder else None
    stacks = list({id(cell.pair.imagery): cell.pair.imagery for cell in cells}.values())
    scene = scenes_of(stacks[0])[0]
    bands = [InputBand(name=b.name, wavelength_nm=b.wavelength_nm, width_nm=b.width_nm) for b in archived_bands(scene)]
    keeps_normalisation = False
    if source:
        with suppress(LandgaugeError):
            require_bands(scene, source.sensing, "")
            bands, keeps_normalisation = list(source.sensing.bands), scene.unit.matches(source.sensing.unit)
    size = round_up(source.sensing.size if source else _CROP, _CROP_STEP)
    sensing = InputSpec(
        sensor=scene.sensor, unit=scene.unit, bands=tuple(bands), size=size, resolution=size_m, mean=(), deviation=(),
        clipped=source.sensing.clipped if source else False,
    )  # fmt: skip
    for other in (other for stack in stacks for other in scenes_of(stack)):
        require_bands(other, sensing, f"the first scene, {scene},")

    examples = list(islice(_training_spectra(cells, [band.name for band in bands], split), _SAMPLED_LOOKS))
    living = np.any([~np.isnan(example).all(axis=(1, 2)) for example in examples], axis=0)
    spectra = SpectralStatistics.of(example[living] for example in examples)
    mean, deviation = spectra.mean, spectra.deviation
    if source and keeps_normalisation:
        mean, deviation = (np.array(values)[living] for values in (source.sensing.mean, source.sensing.deviation))
    measured = {"mean": tuple(mean.tolist()), "deviation": tuple(deviation.tolist())}
    sensing = sensing.model_copy(update=measured | {"bands": tuple(bands[at] for at in np.flatnonzero(living))})

    dates = max(_count_dates(stack) for stack in stacks)
    is_temporal = bool(options.temporal or options.frames or dates > 1)
    most = max(min(MAX_FRAMES, _MAX_LAYERS // len(sensing.bands)), 1)
    frames = min(dates, _USUAL_FRAMES, most) if options.frames is None else options.frames
    if not 1 <= frames <= most:
        raise LandgaugeError(f"--frames is {frames}. With {len(sensing.bands)} bands, give 1 to {most}.")
    spec = encoder_for(sensing, source, options)
    temporal = fusion_from(source, options) if is_temporal else None
    encoding = EncoderBackboneSpec(sensing=sensing, encoder=spec, temporal=temporal, frames=frames)
    for stack in stacks:
        require_frames(stack, encoding, options.output)

    with torch.random.fork_rng([]):
        encoder = build_encoder(spec)
    period = math.lcm(recipe.token_stride, encoder.patch)
    rate = options.learning_rate or min(recipe.optimisation.learning_rate, rate_for(encoder.width))
    recipe = replace(
        recipe, backbone=spec.name, crop=_CROP, optimisation=replace(recipe.optimisation, learning_rate=rate)
    )
    is_local = encoder.is_local and recipe.attention_radius is not None and recipe.decoder == "mlp"
    if not is_local and size % period:
        raise LandgaugeError(
            f"{spec.name} has patches of {encoder.patch} pixels, which do not fit {size}. Use another."
        )
    largest = max(max(stack.grid.shape) for stack in stacks)
    recipe, architecture, tiling = plan_network(recipe, largest, period, encoder.width, size, is_local=is_local)
    return EncoderPlan(recipe, architecture.model_copy(update={"encoding": encoding}), tiling, spectra)


def _count_dates(stack: Imagery) -> int:
    scenes = scenes_of(stack)
    if len(scenes) > 1 and (undated := [scene for scene in scenes if not scene.date]):
        raise LandgaugeError(
            f"{undated[0]} has no date and overlaps another scene, and an encoder takes a frame for each date. Put "
            "each scene's date in its name, as YYYY-MM-DD, or pass --date if all are from one day."
        )
    return len(scenes_by_day(stack))


def _training_spectra(cells: Sequence[TrainingWindow], names: list[str], split: BlockSplit) -> Iterator[np.ndarray]:
    """(band, 1, pixel) from the training blocks, a scene and a cell at a time, in a fixed random order."""
    random = np.random.default_rng(0)
    looks = [(cell, scene) for cell in cells for scene in scenes_of(cell.pair.imagery)]
    for cell, scene in (looks[at] for at in random.permutation(len(looks))):
        if window := scene.grid.overlap(cell.grid[cell.window]):
            window = window.split(cell.window.height + 2, cell.window.width + 2)[0]
            values = scene.read_window(names, window)
            in_training = np.isin(block_ids(ground_positions(scene.grid[window]), split.block_m), split.training)
            if len(usable := np.flatnonzero(in_training & ~np.isnan(values).all(axis=0))):
                yield values.reshape(len(names), 1, -1)[..., random.permutation(usable)[:_PIXELS_A_LOOK]]


@dataclass(frozen=True)
class BaseModelFile:
    path: Path
    description: HeightModelSpec
    target: TargetRaster | None
    """None when the model is adapted."""

    def __post_init__(self) -> None:
        if self.target and self.target.name in self.description.learned:
            raise LandgaugeError(f"{self.path} already maps {self.target.name}. Give --target another name.")
        if self.target and hasattr(nn.ModuleDict(), self.target.name):
            raise LandgaugeError(f"torch reserves the name {self.target.name}. Give --target another.")

    @property
    def keeps_features(self) -> bool:
        """Whether some head is not trained now, and would be ruined by a change in what it reads."""
        return bool(self.target or self.description.added)

    def recipe(self) -> Recipe:
        used = self.description.training["recipe"]
        preset = COMPACT if used["backbone"] == COMPACT.backbone else RECIPES[self.description.preset]
        rate = min(preset.optimisation.learning_rate, used["optimisation"]["learning_rate"])
        recipe = replace(
            preset,
            **{key: used[key] for key in ("backbone", "freeze", "crop")},
            optimisation=replace(preset.optimisation, learning_rate=rate),
            tumbling=0.0,
            loss_weights=self.description.training.get("loss_weights", used["loss_weights"]),
        )
        return replace(recipe, loss_weights={self.target.name: 1.0}) if self.target else recipe

    def record(self) -> dict[str, Any]:
        return {"from": self.path.name, "from_sha256": checksum(self.path)}

    def trained_on(self, positions: np.ndarray) -> np.ndarray:
        splits = self.description.ground_of("height")
        return np.any([np.isin(block_ids(positions, each.block_m), each.training) for each in splits], axis=0)

    def continued(self, surveyed: HeightModelSpec) -> HeightModelSpec:
        """The model to train, which has only the heads that change. Its weights fix how values are normalised."""
        old = self.description
        if self.target:
            added = surveyed.outputs[0].model_copy(update={"unit": self.target.unit, "split": surveyed.split})
            return surveyed.model_copy(update={"inputs": old.inputs, "outputs": (added,)})
        return surveyed.model_copy(
            update={
                "inputs": old.inputs.model_copy(update={"dates": surveyed.inputs.dates}),
                "outputs": tuple(output for output in old.outputs if not output.split),
                "earlier_splits": old.ground_of("height"),
            }
        )

    def network(self, description: HeightModelSpec) -> Calculator:
        network = Calculator(description.architecture, description.inputs, description.outputs)
        network.load_state_dict(self._network.state_dict(), strict=False)
        if self.keeps_features:
            network.freeze_features()
        return network

    def completed(self, network: Calculator, trained: HeightModelSpec) -> HeightModelSpec:
        """Give the trained network back the heads that were left alone, and describe the whole."""
        old = self.description
        kept = [output for output in old.outputs if output.name not in trained.learned]
        network.tasks.update({output.name: self._network.tasks[output.name] for output in kept})
        if self.target:
            history = old.training.get("added", {}) | {self.target.name: trained.training}
            whole = old.model_copy(update={"outputs": (*kept, *trained.outputs)})
        else:
            history, whole = (
                old.training.get("added"),
                trained.model_copy(update={"outputs": (*trained.outputs, *kept)}),
            )
        return whole.model_copy(
            update={
                "medians": old.medians | trained.medians,
                "validation": old.validation | trained.validation,
                "training": whole.training | ({"added": history} if history else {}),
            }
        )

    @cached_property
    def _network(self) -> Calculator:
        return load_model(self.path)[0]
