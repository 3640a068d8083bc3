"""From a recipe and a survey of the ground to the description of a model."""

import datetime as dt
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from landgauge.errors import LandgaugeError
from landgauge.mapping.biomass import Biomass
from landgauge.models.backbone import inspect_backbone
from landgauge.models.baseline_table import BASELINES, WINDOW
from landgauge.models.baselines import baseline_backbone, baseline_decoder
from landgauge.models.description import BANDS, Architecture, Description, Inputs, Output, Split, Tiling
from landgauge.physics.units import Unit
from landgauge.raster.grid import round_up
from landgauge.training.ground import Survey
from landgauge.training.recipes import Recipe
from landgauge.training.targets import true_values

_MARGIN = 32  # of a window; docs/results.md shows what it leaves of the seams
_LEAST_CROP = 48
_COARSEST = 32  # the pixels of a baseline's last stage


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
        crop = round_up(min(recipe.crop, max(2 * largest_side, _LEAST_CROP)), period)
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
    ground: Survey,
    in_training: np.ndarray,
    split: Split,
    *,
    unit: Unit,
    dates: Sequence[dt.date],
    pixel_size_m: float,
    scale: float | None,
    biomass: Biomass,
) -> Description:
    """Every statistic comes from the valid pixels of the training blocks alone."""
    image, weights = ground.image[:, in_training], ground.weights[in_training]
    measured = dict(zip(ground.cells[0].pair.measured, ground.measured[:, in_training], strict=True))
    true = true_values(list(dict.fromkeys([*recipe.loss_weights, *measured])), image, measured, scale)
    summaries = {name: _summarise(values, weights) for name, values in true.items()}
    means, deviations, _ = zip(*(_summarise(band, weights) for band in image), strict=True)
    return Description(
        preset=recipe.name,
        architecture=architecture,
        tiling=tiling,
        inputs=Inputs(
            bands=BANDS,
            unit=unit,
            mean=means,
            deviation=deviations,
            pixel_size_m=pixel_size_m,
            dates=tuple(dates),
            nominal_scale=scale,
        ),
        outputs=tuple(
            Output(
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
