"""From a recipe and a survey of the training data to the description of a height model.

The network is planned in one of three ways: `design_network` for timm's backbones and the baselines, `plan_encoder`
for an encoder, and `BaseModelFile` for a run that starts `--from` a trained model.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from landgauge import parsing
from landgauge.archive.cutting import archived_bands
from landgauge.carbon.biomass import Biomass
from landgauge.errors import LandgaugeError
from landgauge.height.compatibility import require_bands, require_frames, scenes_by_day
from landgauge.height.pairs import Pair
from landgauge.height.samples import (
    LabelSample,
    TrainingWindow,
    nominal_scale,
    pair_footprint,
    sample_labels,
    separate_footprints,
    true_values,
)
from landgauge.height.validation import split_as_published, split_blocks
from landgauge.measurements.rasters import TargetRaster
from landgauge.models.backbones import inspect_backbone
from landgauge.models.baselines import baseline_backbone, baseline_decoder
from landgauge.models.calculator import Calculator
from landgauge.models.encoders import build_encoder
from landgauge.models.presets import BASELINE_WINDOW, BASELINES
from landgauge.models.spec import (
    BANDS,
    MAX_FRAMES,
    Architecture,
    BlockSplit,
    BroadBandInputs,
    EncoderBackboneSpec,
    HeightModelSpec,
    InputBand,
    InputSpec,
    OutputSpec,
    TemporalSpec,
    Tiling,
    checksum,
    read_spec,
)
from landgauge.models.storage import load_network
from landgauge.options.per_command import TrainOptions
from landgauge.raster.earth_blocks import block_ids, ground_positions
from landgauge.raster.grid import round_up
from landgauge.sensors.composite import Imagery, scenes_of
from landgauge.sensors.scene import Scene
from landgauge.training.encoder_setup import SpectralStatistics, encoder_for, fusion_for
from landgauge.training.recipes import COMPACT, RECIPES, Recipe, rate_for_width

_MARGIN = 32  # of a window; docs/results.md shows what it leaves of the seams
_MIN_CROP = 48
_BASELINE_STRIDE = 32  # the pixels of a baseline's last stage
_ENCODER_CROP = 64
_ENCODER_SIZE_STEP = 16
_DEFAULT_FRAMES = 8
_MAX_INPUT_LAYERS = 4096
_SAMPLED_WINDOWS = 48
_PIXELS_PER_WINDOW = 2048


@dataclass(frozen=True)
class TrainingSurvey:
    """What one reading of the pairs finds: a sample of their labelled pixels, and how the area is split."""

    pixel_size_m: float
    nominal_scale: float | None
    sample: LabelSample
    in_training: np.ndarray
    """Which pixels of the sample lie in training blocks."""
    split: BlockSplit
    training_cells: list[TrainingWindow]
    label_counts: np.ndarray
    """The number of training labels in each of those cells."""
    validation_cells: list[TrainingWindow]
    notes: list[str]


def survey_pairs(pairs: Sequence[Pair], biomass: Biomass, recipe: Recipe, base: BaseModelFile | None) -> TrainingSurvey:
    """Sample the labels, and split their area into training and validation blocks."""
    if base:
        scale = base.description.inputs.nominal_scale
        size_m = base.description.inputs.pixel_size_m
    else:
        scale = nominal_scale(pairs, recipe)
        size_m = float(f"{max(pair.imagery.grid.pixel_side_m for pair in pairs):.3g}")
    footprints = [grid[window] for grid, window in (pair_footprint(pair, size_m) for pair in pairs)]
    sample = sample_labels(pairs, size_m, biomass)
    trained_before = base.trained_on(sample.positions) if base else None

    labels = pairs[0].heights
    if pairs[0].tile:  # the data set comes with its own split
        in_training = ~np.array([cell.pair.held_out for cell in sample.cells])[sample.owners]
        held_out = [pair.held_out for pair in pairs]
        split = split_as_published(sample.positions, in_training, size_m, footprints, held_out, labels)
    else:
        split = split_blocks(sample.positions, sample.measured[0], size_m, footprints, labels, trained_before)
        in_training = np.isin(block_ids(sample.positions, split.block_m), split.training)
    notes = []
    if trained_before is not None and trained_before[~in_training].any():
        notes.append("Validation blocks overlap the first model's training blocks, so their scores may be optimistic.")

    cells = separate_footprints(sample.cells, split)
    counts = np.bincount(sample.owners, sample.weights * in_training, len(cells))
    return TrainingSurvey(
        pixel_size_m=size_m,
        nominal_scale=scale,
        sample=sample,
        in_training=in_training,
        split=split,
        training_cells=[cells[at] for at in np.flatnonzero(counts)],
        label_counts=counts[counts > 0],
        validation_cells=[cells[at] for at in np.unique(sample.owners[~in_training])],
        notes=notes,
    )


class NetworkPlan(NamedTuple):
    """A network, the windows in which it maps, and the recipe with its crop fitted to them."""

    recipe: Recipe
    architecture: Architecture
    tiling: Tiling

    def with_architecture(self, **changes: object) -> NetworkPlan:
        """Return this plan with some fields of its architecture changed."""
        return self._replace(architecture=self.architecture.model_copy(update=changes))


def describe_model(
    plan: NetworkPlan, survey: TrainingSurvey, pairs: Sequence[Pair], biomass: Biomass
) -> HeightModelSpec:
    """Describe the model to train. Every statistic comes from the valid pixels of the training blocks alone."""
    recipe = plan.recipe
    sample = survey.sample
    first_pair = sample.cells[0].pair
    image = sample.image[:, survey.in_training]
    weights = sample.weights[survey.in_training]
    measured = dict(zip(first_pair.measured, sample.measured[:, survey.in_training], strict=True))
    names = list(dict.fromkeys([*recipe.loss_weights, *measured]))
    true = true_values(names, image, measured, survey.nominal_scale)
    variables = {name: _summarise(values, weights) for name, values in true.items()}
    bands = [_summarise(band, weights) for band in image]
    dates = {scene.date for pair in pairs for scene in scenes_of(pair.imagery) if scene.date}
    inputs = BroadBandInputs(
        bands=BANDS,
        unit=pairs[0].imagery.unit,
        mean=tuple(band.mean for band in bands),
        deviation=tuple(band.std for band in bands),
        pixel_size_m=survey.pixel_size_m,
        dates=tuple(sorted(dates)),
        nominal_scale=survey.nominal_scale,
    )
    outputs = tuple(
        OutputSpec(
            name=name, quantiles=recipe.quantiles_of(name), mean=variables[name].mean, deviation=variables[name].std
        )
        for name in recipe.loss_weights
    )
    return HeightModelSpec(
        preset=recipe.name,
        architecture=plan.architecture,
        tiling=plan.tiling,
        inputs=inputs,
        outputs=outputs,
        heights=first_pair.kind,
        split=survey.split,
        medians={name: summary.median for name, summary in variables.items()},
        coefficients=biomass.record(),
    )


class _WeightedSummary(NamedTuple):
    mean: float
    std: float
    """1 for a constant."""
    median: float


def _summarise(values: np.ndarray, weights: np.ndarray) -> _WeightedSummary:
    valid = ~np.isnan(values)
    if not valid.any():
        return _WeightedSummary(0.0, 1.0, 0.0)
    values = values[valid].astype(np.float64)
    weights = weights[valid]
    mean = float(np.average(values, weights=weights))
    std = math.sqrt(np.average((values - mean) ** 2, weights=weights))
    median = float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
    return _WeightedSummary(mean, std if std > 1e-6 * abs(mean) else 1.0, median)


def design_network(recipe: Recipe, largest_side: int) -> NetworkPlan:
    """Plan a network on one of timm's backbones, or a baseline, for images of up to `largest_side` pixels."""
    if recipe.baseline:
        return _design_baseline(recipe, recipe.baseline, largest_side)
    traits = inspect_backbone(recipe.backbone, recipe.coarsest_stage)
    period = math.lcm(traits.period, recipe.token_stride)
    is_local = traits.is_local and recipe.decoder == "mlp"  # the others see further than a margin
    plan = _plan_network(recipe, largest_side, period, traits.channels, traits.required_size, is_local=is_local)
    return plan.with_architecture(backbone_options=traits.options, stages=traits.stages)


def _plan_network(
    recipe: Recipe, largest_side: int, period: int, channels: int, size: int | None, *, is_local: bool
) -> NetworkPlan:
    """Plan for a backbone whose last stage has `channels`, and which, unless it is local, may need one `size`."""
    crop, tiling = _crop_and_tiling(recipe, largest_side, period, size, is_local=is_local)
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
    return NetworkPlan(replace(recipe, crop=crop), architecture, tiling)


def _crop_and_tiling(
    recipe: Recipe, largest_side: int, period: int, size: int | None, *, is_local: bool
) -> tuple[int, Tiling]:
    """Fit the crop to a backbone's period. Only a local network can map in windows of another size than its crops."""
    if is_local and recipe.attention_radius is not None:
        crop = round_up(min(recipe.crop, max(2 * largest_side, _MIN_CROP)), period)
        return crop, Tiling(stride=period, margin=round_up(_MARGIN, period), fixed=False)
    crop = size or round_up(recipe.crop, period)
    return crop, Tiling(stride=crop - 2 * (crop // 4), margin=crop // 4, fixed=True)


def _design_baseline(recipe: Recipe, name: str, largest_side: int) -> NetworkPlan:
    baseline = BASELINES[name]
    is_unet = baseline.decoder == "unet"
    architecture = Architecture(
        backbone=recipe.backbone,
        backbone_options=baseline.options,
        stages=tuple(range(5)) if is_unet else (-1,),
        token_stride=1,
        width=1,
        decoder_width=1,
        decoder_depth=1,
        attention_radius=None,
        baseline=name,
    )
    try:
        with torch.device("meta"):  # only shapes are needed, and a large transformer is slow to fill
            _, width, stride = baseline_decoder(name, baseline_backbone(architecture, 1.0, False))
    except (RuntimeError, AttributeError, AssertionError, TypeError, IndexError) as error:
        raise LandgaugeError(
            f"--baseline {name} cannot use the backbone {recipe.backbone}. Choose one like {baseline.backbone}."
        ) from error
    is_local = False
    if is_unet and recipe.attention_radius:  # only these map in large windows, and so can gain by being local
        is_local = inspect_backbone(recipe.backbone, _BASELINE_STRIDE).is_local
    size = BASELINE_WINDOW if baseline.decoder == "linear" else None
    crop, tiling = _crop_and_tiling(recipe, largest_side, _BASELINE_STRIDE, size, is_local=is_local)
    plan = NetworkPlan(replace(recipe, crop=crop), architecture, tiling)
    return plan.with_architecture(width=width, token_stride=stride)


def plan_encoder(
    recipe: Recipe, options: TrainOptions, survey: TrainingSurvey
) -> tuple[NetworkPlan, SpectralStatistics]:
    """Plan a network with an encoder as its backbone, and return the statistics that initialise that encoder."""
    source = read_spec(parsing.path(options.encoder), "temporal") if options.encoder else None
    stacks = list({id(cell.pair.imagery): cell.pair.imagery for cell in survey.training_cells}.values())
    inputs, spectra = _encoder_inputs(stacks, source, survey)

    dates = max(_count_dates(stack) for stack in stacks)
    max_frames = max(min(MAX_FRAMES, _MAX_INPUT_LAYERS // len(inputs.bands)), 1)
    frames = min(dates, _DEFAULT_FRAMES, max_frames) if options.frames is None else options.frames
    if not 1 <= frames <= max_frames:
        raise LandgaugeError(f"--frames is {frames}. With {len(inputs.bands)} bands, give 1 to {max_frames}.")
    spec = encoder_for(inputs, source, options)
    fusion = fusion_for(source, options) if options.temporal or options.frames or dates > 1 else None
    encoding = EncoderBackboneSpec(sensing=inputs, encoder=spec, temporal=fusion, frames=frames)
    for stack in stacks:
        require_frames(stack, encoding, options.output)

    encoder = build_encoder(spec)
    rate = options.learning_rate or min(recipe.optimisation.learning_rate, rate_for_width(encoder.width))
    recipe = replace(recipe.with_learning_rate(rate), backbone=spec.name, crop=_ENCODER_CROP)
    period = math.lcm(recipe.token_stride, encoder.patch)
    is_local = encoder.is_local and recipe.attention_radius is not None and recipe.decoder == "mlp"
    if not is_local and inputs.size % period:
        raise LandgaugeError(
            f"{spec.name} has patches of {encoder.patch} pixels, which do not fit {inputs.size}. Use another."
        )
    largest_side = max(max(stack.grid.shape) for stack in stacks)
    plan = _plan_network(recipe, largest_side, period, encoder.width, inputs.size, is_local=is_local)
    return plan.with_architecture(encoding=encoding), spectra


def _encoder_inputs(
    stacks: Sequence[Imagery], source: TemporalSpec | None, survey: TrainingSurvey
) -> tuple[InputSpec, SpectralStatistics]:
    """Choose and measure an encoder's bands. A pretrained one keeps its own if the imagery has them all."""
    first = scenes_of(stacks[0])[0]
    kept = source.sensing if source and _has_bands(first, source.sensing) else None
    bands = kept.bands if kept else tuple(InputBand.model_validate(band) for band in archived_bands(first))
    inputs = InputSpec(
        sensor=first.sensor,
        unit=first.unit,
        bands=bands,
        size=round_up(source.sensing.size if source else _ENCODER_CROP, _ENCODER_SIZE_STEP),
        resolution=survey.pixel_size_m,
        mean=(),
        deviation=(),
        clipped=source.sensing.clipped if source else False,
    )
    for stack in stacks:
        for scene in scenes_of(stack):
            require_bands(scene, inputs, f"the first scene, {first},")

    examples = list(islice(_training_spectra(survey, [band.name for band in bands]), _SAMPLED_WINDOWS))
    is_empty = [np.isnan(example).all(axis=(1, 2)) for example in examples]
    has_data = ~np.all(is_empty, axis=0)
    spectra = SpectralStatistics.of(example[has_data] for example in examples)
    mean = spectra.mean
    std = spectra.std
    if kept and first.unit.matches(kept.unit):
        mean = np.array(kept.mean)[has_data]
        std = np.array(kept.deviation)[has_data]
    measured = {
        "bands": tuple(bands[at] for at in np.flatnonzero(has_data)),
        "mean": tuple(mean.tolist()),
        "deviation": tuple(std.tolist()),
    }
    return inputs.model_copy(update=measured), spectra


def _has_bands(scene: Scene, inputs: InputSpec) -> bool:
    try:
        require_bands(scene, inputs, "")
    except LandgaugeError:
        return False
    return True


def _count_dates(stack: Imagery) -> int:
    scenes = scenes_of(stack)
    undated = [scene for scene in scenes if not scene.date]
    if undated and len(scenes) > 1:
        raise LandgaugeError(
            f"{undated[0]} has no date and overlaps another scene, and an encoder takes a frame for each date. Put "
            "each scene's date in its name, as YYYY-MM-DD, or pass --date if all are from one day."
        )
    return len(scenes_by_day(stack))


def _training_spectra(survey: TrainingSurvey, names: list[str]) -> Iterator[np.ndarray]:
    """Yield arrays of (band, 1, pixel) from the training blocks, a scene and a cell at a time, in a fixed order."""
    random = np.random.default_rng(0)
    views = [(cell, scene) for cell in survey.training_cells for scene in scenes_of(cell.pair.imagery)]
    for at in random.permutation(len(views)):
        cell, scene = views[at]
        window = scene.grid.overlap(cell.grid[cell.window])
        if not window:
            continue
        window = window.split(cell.window.height + 2, cell.window.width + 2)[0]
        values = scene.read_window(names, window)
        blocks = block_ids(ground_positions(scene.grid[window]), survey.split.block_m)
        is_valid = ~np.isnan(values).all(axis=0)
        usable = np.flatnonzero(np.isin(blocks, survey.split.training) & is_valid)
        if len(usable):
            yield values.reshape(len(names), 1, -1)[..., random.permutation(usable)[:_PIXELS_PER_WINDOW]]


@dataclass(frozen=True)
class BaseModelFile:
    """The model of `--from`, which a run adapts to new heights or adds one variable to."""

    path: Path
    description: HeightModelSpec
    target: TargetRaster | None
    """The variable to add, or None when the model is adapted."""

    def __post_init__(self) -> None:
        if self.target and self.target.name in self.description.learned:
            raise LandgaugeError(f"{self.path} already maps {self.target.name}. Give --target another name.")
        if self.target and hasattr(nn.ModuleDict(), self.target.name):
            raise LandgaugeError(f"torch reserves the name {self.target.name}. Give --target another.")

    def recipe(self) -> Recipe:
        """Return today's recipe of the model's preset, with what must stay as the model was trained."""
        stored = self.description.training["recipe"]
        preset = COMPACT if stored["backbone"] == COMPACT.backbone else RECIPES[self.description.preset]
        rate = min(preset.optimisation.learning_rate, stored["optimisation"]["learning_rate"])
        if self.target:
            loss_weights = {self.target.name: 1.0}
        else:
            loss_weights = self.description.training.get("loss_weights", stored["loss_weights"])
        return replace(
            preset.with_learning_rate(rate),
            backbone=stored["backbone"],
            freeze=stored["freeze"],
            crop=stored["crop"],
            tumbling=0.0,
            loss_weights=loss_weights,
        )

    def plan(self, recipe: Recipe) -> NetworkPlan:
        """Return the plan of the model's own network."""
        return NetworkPlan(recipe, self.description.architecture, self.description.tiling)

    def record(self) -> dict[str, Any]:
        """Return what a model that starts from this one records of it."""
        return {"from": self.path.name, "from_sha256": checksum(self.path)}

    def trained_on(self, positions: np.ndarray) -> np.ndarray:
        """Say which positions on the Earth lie in blocks from which the model learned heights."""
        splits = self.description.splits_of("height")
        in_each = [np.isin(block_ids(positions, split.block_m), split.training) for split in splits]
        return np.any(in_each, axis=0)

    def continued(self, surveyed: HeightModelSpec) -> HeightModelSpec:
        """Describe the model to train, which has only the heads that change, and keeps the old normalisation."""
        old = self.description
        if self.target:
            added = surveyed.outputs[0].model_copy(update={"unit": self.target.unit, "split": surveyed.split})
            return surveyed.model_copy(update={"inputs": old.inputs, "outputs": (added,)})
        return surveyed.model_copy(
            update={
                "inputs": old.inputs.model_copy(update={"dates": surveyed.inputs.dates}),
                "outputs": tuple(output for output in old.outputs if not output.split),
                "earlier_splits": old.splits_of("height"),
            }
        )

    def network(self, description: HeightModelSpec) -> Calculator:
        """Build the network that `continued` describes, with the model's weights."""
        network = Calculator(description.architecture, description.inputs, description.outputs)
        network.load_state_dict(self._network.state_dict(), strict=False)
        if self.target or self.description.added:  # a head that is not trained now would be ruined by new features
            network.freeze_features()
        return network

    def completed(self, network: Calculator, trained: HeightModelSpec) -> HeightModelSpec:
        """Give the trained network back the heads that were left alone, and describe the whole."""
        old = self.description
        kept = [output for output in old.outputs if output.name not in trained.learned]
        network.tasks.update({output.name: self._network.tasks[output.name] for output in kept})
        added = dict(old.training.get("added", {}))
        if self.target:
            added[self.target.name] = trained.training
            whole = old.model_copy(update={"outputs": (*kept, *trained.outputs)})
        else:
            whole = trained.model_copy(update={"outputs": (*trained.outputs, *kept)})
        return whole.model_copy(
            update={
                "medians": old.medians | trained.medians,
                "validation": old.validation | trained.validation,
                "training": whole.training | {"added": added} if added else whole.training,
            }
        )

    @cached_property
    def _network(self) -> Calculator:
        return load_network(self.path, "height")[0]
