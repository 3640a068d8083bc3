"""Fitting a ChronoEarth encoder to the imagery of a height model, and starting from its weights."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch

from landgauge.archive.cutting import archived_bands
from landgauge.errors import LandgaugeError
from landgauge.mapping.frames import require_bands, require_frames, scenes_by_day
from landgauge.models.description import Architecture, Encoding, Split, Tiling
from landgauge.models.encoder_backbone import EncoderBackbone
from landgauge.models.encoders.registry import build_encoder
from landgauge.models.records import MOST_FRAMES, SensedBand, Sensing
from landgauge.models.series_description import read_series_description
from landgauge.raster.blocks import block_ids, ground_positions
from landgauge.raster.grid import round_up
from landgauge.sensors.composite import Imagery, scenes_of
from landgauge.training.design import plan_network
from landgauge.training.ground import Cell
from landgauge.training.options import Options
from landgauge.training.recipes import Recipe
from landgauge.training.series_run import rate_for
from landgauge.training.spectra import Spectra
from landgauge.training.starting import encoder_for, fusion_from, start_from

_CROP, _CROP_STEP = 64, 16
_USUAL_FRAMES, _MOST_LAYERS = 8, 4096
_SAMPLED_LOOKS, _PIXELS_A_LOOK = 48, 2048


@dataclass(frozen=True)
class EncoderPlan:
    recipe: Recipe
    architecture: Architecture
    tiling: Tiling
    spectra: Spectra

    def start(self, backbone: EncoderBackbone, options: Options) -> tuple[list[str], str]:
        self.spectra.introduce(backbone)
        return start_from(backbone, backbone.encoding.temporal, options)


def plan_encoder(recipe: Recipe, options: Options, cells: Sequence[Cell], split: Split, size_m: float) -> EncoderPlan:
    """`cells` are those with training ground. The encoder keeps its own bands if the imagery has them all."""
    source = read_series_description(options.encoder) if options.encoder else None
    stacks = list({id(cell.pair.imagery): cell.pair.imagery for cell in cells}.values())
    scene = scenes_of(stacks[0])[0]
    bands = [SensedBand(name=b.name, wavelength_nm=b.wavelength_nm, width_nm=b.width_nm) for b in archived_bands(scene)]
    keeps_normalisation = False
    if source:
        with suppress(LandgaugeError):
            require_bands(scene, source.sensing, "")
            bands, keeps_normalisation = list(source.sensing.bands), scene.unit.matches(source.sensing.unit)
    size = round_up(source.sensing.size if source else _CROP, _CROP_STEP)
    sensing = Sensing(
        sensor=scene.sensor, unit=scene.unit, bands=tuple(bands), size=size, resolution=size_m, mean=(), deviation=(),
        clipped=source.sensing.clipped if source else False,
    )  # fmt: skip
    for other in (other for stack in stacks for other in scenes_of(stack)):
        require_bands(other, sensing, f"the first scene, {scene},")

    examples = list(islice(_training_spectra(cells, [band.name for band in bands], split), _SAMPLED_LOOKS))
    living = np.any([~np.isnan(example).all(axis=(1, 2)) for example in examples], axis=0)
    spectra = Spectra.of(example[living] for example in examples)
    mean, deviation = spectra.mean, spectra.deviation
    if source and keeps_normalisation:
        mean, deviation = (np.array(values)[living] for values in (source.sensing.mean, source.sensing.deviation))
    measured = {"mean": tuple(mean.tolist()), "deviation": tuple(deviation.tolist())}
    sensing = sensing.model_copy(update=measured | {"bands": tuple(bands[at] for at in np.flatnonzero(living))})

    dates = max(_count_dates(stack) for stack in stacks)
    is_temporal = bool(options.temporal or options.frames or dates > 1)
    most = max(min(MOST_FRAMES, _MOST_LAYERS // len(sensing.bands)), 1)
    frames = min(dates, _USUAL_FRAMES, most) if options.frames is None else options.frames
    if not 1 <= frames <= most:
        raise LandgaugeError(f"--frames is {frames}. With {len(sensing.bands)} bands, give 1 to {most}.")
    spec = encoder_for(sensing, source, options)
    temporal = fusion_from(source, options) if is_temporal else None
    encoding = Encoding(sensing=sensing, encoder=spec, temporal=temporal, frames=frames)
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


def _training_spectra(cells: Sequence[Cell], names: list[str], split: Split) -> Iterator[np.ndarray]:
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
