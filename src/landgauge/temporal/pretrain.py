"""MERGED: rewrite this docstring.

The two stages of pretraining: rebuilding masked patches, then predicting the next date.

`landgauge pretrain`.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from landgauge import parsing
from landgauge.archive.archive import Archive, evenly_spaced
from landgauge.archive.catalog import location_starts
from landgauge.errors import LandgaugeError
from landgauge.models.encoders.base import Encoder
from landgauge.models.spec import PretrainedEncoderSpec, read_seen_cells, read_temporal_spec
from landgauge.models.storage import load_series_model
from landgauge.models.temporal_networks import Forecaster, MaskedModel
from landgauge.options.per_command import PretrainOptions
from landgauge.outputs import check_output, guarded
from landgauge.raster.parallel import run_blocks
from landgauge.tasks.task import Task
from landgauge.temporal.datasets import (
    CACHE_BYTES,
    WIDEST_CROPPED,
    BatchSampler,
    ForecastBatch,
    PatchBatches,
    PatchCache,
    SequenceBatches,
)
from landgauge.temporal.pretext import Pretext, patch_moments
from landgauge.temporal.run import Schedule, TrainingJob, fit, is_same_input
from landgauge.training import distributed
from landgauge.training.encoder_setup import SURVEYED_PATCHES, SpectralStatistics, encoder_for, fusion_for
from landgauge.training.leakage import SeenCells, require_excluded, without_held_out
from landgauge.training.recipes import Optimisation, TrainingSettings

MIN_DATES = 3
_DEFAULT = Optimisation(0, 0.05, anneals=True, averages_weights=True, default_minutes=5, clip=1.0)
_PAPER = Optimisation(1e-4, 0.05, anneals=True, averages_weights=False, warm_up=0.05, betas=(0.9, 0.95), clip=1.0)
_SCHEDULES = {  # by stage, then by whether the preset is the paper's
    "static": (Schedule(_DEFAULT, 16), Schedule(_PAPER, 128, epochs=200)),
    "temporal": (Schedule(_DEFAULT, 8), Schedule(_PAPER, 128, epochs=50)),
}
_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.1, 64
_CROP_PIXELS, _CROP_TOKENS = 32, 8
_VALIDATED = 64
_STAGES = ("static", "temporal")


def pretrain_masked(
    archive: Archive, options: TrainingSettings, device: torch.device, picture: Path
) -> PretrainedEncoderSpec:
    training, validation = _hold_out(archive, options.seed)
    spectra = SpectralStatistics.of(run_blocks(training.read, evenly_spaced(len(training), SURVEYED_PATCHES)))
    sensing = spectra.sensing(archive, clipped=options.paper)
    spec = encoder_for(sensing, None, options)
    description = PretrainedEncoderSpec(preset=options.preset, sensing=sensing, encoder=spec)
    torch.manual_seed(options.seed)
    network = MaskedModel(description)
    spectra.introduce(network)
    schedule, drawing = _plan("static", network.autoencoder.encoder, options)
    pretext = Pretext(PatchCache(validation, CACHE_BYTES), device, _VALIDATED)

    def loss(candidate: nn.Module, image: torch.Tensor) -> torch.Tensor:
        return distributed.all_reduce_sum(candidate(image.to(device))) / distributed.world_size()

    batches = PatchBatches(PatchCache(training, CACHE_BYTES), drawing)
    ground = {"pretraining": SeenCells.of_archive(archive).rows}
    job = TrainingJob(network, batches, loss, pretext.scores, _error, len(training) * drawing.repeats, ground)
    return _finish(job, description, schedule, options, pretext, picture)


def pretrain_temporal(
    archive: Archive, options: TrainingSettings, device: torch.device, picture: Path
) -> PretrainedEncoderSpec:
    assert options.encoder is not None
    source, earlier = load_series_model(options.encoder)
    if not is_same_input(earlier.sensing, archive) or archive.cells.size % source.encoder.patch:
        raise LandgaugeError(
            f"{options.encoder} was not pretrained on the bands, unit or cell size of {archive}, and stage two keeps "
            "it frozen. Pretrain an encoder on this archive first."
        )
    sequences = archive.select(min_observations=MIN_DATES)
    if len(sequences.sequences) < 2:
        raise LandgaugeError(
            f"{archive} has {len(sequences.sequences)} locations with {MIN_DATES} or more dates, and stage two "
            "needs at least 2. Ingest more dates of the same ground."
        )
    training, validation = _hold_out(sequences, options.seed)
    description = PretrainedEncoderSpec(
        preset=options.preset, sensing=earlier.sensing, encoder=earlier.encoder, temporal=fusion_for(options)
    )
    torch.manual_seed(options.seed)
    network = Forecaster(description)
    network.encoder.load_state_dict(source.encoder.state_dict())
    schedule, drawing = _plan("temporal", network.encoder, options, archive.cells.size)
    pretext = Pretext(PatchCache(validation, CACHE_BYTES), device, _VALIDATED)

    batches = SequenceBatches(PatchCache(training, CACHE_BYTES), drawing, network.encode, device)
    ground = read_seen_cells(options.encoder)
    seen = SeenCells.of_archive(sequences)
    ground["pretraining"] = (seen + SeenCells(ground.get("pretraining", seen.rows))).rows
    samples = len(training.sequences) * drawing.repeats
    job = TrainingJob(
        network, batches, forecast_loss(network), pretext.scores, _error, samples, ground, reads_ahead=False
    )
    return _finish(job, description, schedule, options, pretext, picture)


def forecast_loss(network: Forecaster) -> Callable[[nn.Module, ForecastBatch], torch.Tensor]:
    def loss(candidate: nn.Module, batch: ForecastBatch) -> torch.Tensor:
        truth, valid = network.normaliser(batch.truth)
        if network.paper:
            mean, deviation = patch_moments(truth, valid, network.encoder.patch)
            truth = (truth - mean) / deviation
        squares = ((candidate(batch.tokens, batch.dates).float() - truth).square() * valid).sum() / truth.shape[1]
        return distributed.all_reduce_sum(squares) / distributed.all_reduce_sum(valid.sum()).clamp(min=1)

    return loss


def _plan(
    stage: str, encoder: Encoder, options: TrainingSettings, size: int | None = None
) -> tuple[Schedule, BatchSampler]:
    schedule, size = _SCHEDULES[stage][options.paper].adjusted(options, encoder.width), size or encoder.spec.image_size
    is_cropped = not options.paper and encoder.width <= WIDEST_CROPPED
    crop = min(max(_CROP_PIXELS, _CROP_TOKENS * encoder.patch), size) if is_cropped else size
    repeats = min((size // crop) ** 2, 4)
    return schedule, BatchSampler(
        options.seed, schedule.batch_size, size, crop, turns=not options.paper, repeats=repeats
    )


def _hold_out(archive: Archive, seed: int) -> tuple[Archive, Archive]:
    """Whole locations, to choose the checkpoint by."""
    counts = np.diff(location_starts(archive.catalog))
    if len(counts) < 2:
        raise LandgaugeError(
            f"{archive} has {len(counts)} locations left to pretrain on, and at least 2 are needed. "
            "Ingest more ground, or with a smaller --size."
        )
    held = np.random.default_rng(seed).permutation(len(counts)) < np.clip(
        _HELD_OUT_SHARE * len(counts), 1, _MAX_HELD_OUT
    )
    rows = np.repeat(held, counts)
    return archive.with_catalog(archive.catalog.filter(~rows)), archive.with_catalog(archive.catalog.filter(rows))


def _error(scores: dict[str, Any]) -> float:
    return scores["mse"]


def _finish(
    job: TrainingJob,
    description: PretrainedEncoderSpec,
    schedule: Schedule,
    options: TrainingSettings,
    pretext: Pretext,
    picture: Path,
) -> PretrainedEncoderSpec:
    trained = fit(job, description, schedule, options, pretext.device)
    if distributed.rank() == 0:
        pretext.draw(job.network, picture)
    return trained


@guarded
def pretrain(options: PretrainOptions) -> dict[str, Any]:
    """Pretrain an encoder without labels, or add a temporal module to one. Repeat the call to resume."""
    stage = options.stage
    given = vars(options)
    settings = TrainingSettings.parse(given)
    if (stage := stage.lower()) not in _STAGES:
        raise LandgaugeError(f"--stage is {stage!r}. Choose from {', '.join(_STAGES)}.")
    if (stage == "temporal") != bool(options.encoder):
        raise LandgaugeError("--stage temporal and --encoder go together. Pass both, or neither for stage one.")
    picture = settings.output.with_suffix(".png")
    if picture == settings.output:
        raise LandgaugeError(
            f"{options.output} would be a model, with its picture beside it. End its name in .safetensors."
        )
    whole = Archive(options.archive)
    excluded = [Task(path) for path in parsing.expanded(given["exclude"])]
    read = [whole.root, *(task.folder for task in excluded)]
    check_output(settings.output, overwrite=options.overwrite, inputs=filter(None, [settings.encoder]), data_sets=read)
    check_output(picture, overwrite=options.overwrite, inputs=filter(None, [settings.encoder]))
    selected = without_held_out(whole.select(dates=options.dates), excluded)
    if settings.encoder:
        read_temporal_spec(settings.encoder)
        require_excluded(read_seen_cells(settings.encoder), excluded, options.encoder)

    from landgauge.training import distributed

    notes = [] if excluded else ["No ground was left out. For test scores on unseen ground, pass --exclude TASK."]
    with distributed.launch("pretrain", given, notes) as where:
        run = pretrain_temporal if options.encoder else pretrain_masked
        description = run(selected, settings, where, picture)
    return {
        "output": str(settings.output),
        "picture": str(picture),
        "stage": stage,
        "backbone": description.encoder.name,
        "patches": len(selected),
        "left_out": len(whole) - len(selected),
        **{key: description.training[key] for key in ("steps", "best_step", "loading_share")},
        "seconds": time.monotonic() - settings.started,
        "validation": description.validation,
        "notes": notes + ["The run was resumed from its checkpoint."] * description.training["resumed"],
    }
