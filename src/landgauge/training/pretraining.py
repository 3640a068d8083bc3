"""The two stages of pretraining: rebuilding masked patches, then predicting the next date."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from landgauge.archive.archive import Archive
from landgauge.archive.catalog import location_starts
from landgauge.archive.frames import evenly_spaced
from landgauge.errors import LandgaugeError
from landgauge.models.encoders.base import Encoder
from landgauge.models.series import Forecaster, MaskedModel
from landgauge.models.series_description import EncoderDescription, read_ground
from landgauge.models.storage import load_series_model
from landgauge.raster.loop import run_blocks
from landgauge.training import team
from landgauge.training.datasets import Patches
from landgauge.training.draws import CACHE_BYTES, WIDEST_CROPPED, Drawing, Forecast, PatchDraws, SequenceDraws
from landgauge.training.options import Options
from landgauge.training.pretext import Pretext, patch_moments
from landgauge.training.recipes import Optimisation
from landgauge.training.seen import Seen
from landgauge.training.series_run import Job, Schedule, fit, is_same_input
from landgauge.training.spectra import SURVEYED_PATCHES, Spectra
from landgauge.training.starting import encoder_for, fusion_for

LEAST_DATES = 3
_DEFAULT = Optimisation(0, 0.05, anneals=True, averages_weights=True, default_minutes=5, clip=1.0)
_PAPER = Optimisation(1e-4, 0.05, anneals=True, averages_weights=False, warm_up=0.05, betas=(0.9, 0.95), clip=1.0)
_SCHEDULES = {  # by stage, then by whether the preset is the paper's
    "static": (Schedule(_DEFAULT, 16), Schedule(_PAPER, 128, epochs=200)),
    "temporal": (Schedule(_DEFAULT, 8), Schedule(_PAPER, 128, epochs=50)),
}
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 64
_CROP_PIXELS, _CROP_TOKENS = 32, 8
_VALIDATED = 64


def pretrain_masked(archive: Archive, options: Options, device: torch.device, picture: Path) -> EncoderDescription:
    training, validation = _hold_out(archive, options.seed)
    spectra = Spectra.of(run_blocks(training.read, evenly_spaced(len(training), SURVEYED_PATCHES)))
    sensing = spectra.sensing(archive, clipped=options.paper)
    spec = encoder_for(sensing, None, options)
    description = EncoderDescription(preset=options.preset, sensing=sensing, encoder=spec)
    torch.manual_seed(options.seed)
    network = MaskedModel(description)
    spectra.introduce(network)
    schedule, drawing = _plan("static", network.autoencoder.encoder, options)
    pretext = Pretext(Patches(validation, CACHE_BYTES), device, _VALIDATED)

    def loss(candidate: nn.Module, image: torch.Tensor) -> torch.Tensor:
        return team.total(candidate(image.to(device))) / team.size()

    batches = PatchDraws(Patches(training, CACHE_BYTES), drawing)
    ground = {"pretraining": Seen.of_archive(archive).rows}
    job = Job(network, batches, loss, pretext.scores, _error, len(training) * drawing.repeats, ground)
    return _finish(job, description, schedule, options, pretext, picture)


def pretrain_temporal(archive: Archive, options: Options, device: torch.device, picture: Path) -> EncoderDescription:
    assert options.encoder is not None
    source, earlier = load_series_model(options.encoder)
    if not is_same_input(earlier.sensing, archive) or archive.cells.size % source.encoder.patch:
        raise LandgaugeError(
            f"{options.encoder} was not pretrained on the bands, unit or cell size of {archive}, and stage two keeps "
            "it frozen. Pretrain an encoder on this archive first."
        )
    sequences = archive.select(min_observations=LEAST_DATES)
    if len(sequences.sequences) < 2:
        raise LandgaugeError(
            f"{archive} has {len(sequences.sequences)} locations with {LEAST_DATES} or more dates, and stage two "
            "needs at least 2. Ingest more dates of the same ground."
        )
    training, validation = _hold_out(sequences, options.seed)
    description = EncoderDescription(
        preset=options.preset, sensing=earlier.sensing, encoder=earlier.encoder, temporal=fusion_for(options)
    )
    torch.manual_seed(options.seed)
    network = Forecaster(description)
    network.encoder.load_state_dict(source.encoder.state_dict())
    schedule, drawing = _plan("temporal", network.encoder, options, archive.cells.size)
    pretext = Pretext(Patches(validation, CACHE_BYTES), device, _VALIDATED)

    batches = SequenceDraws(Patches(training, CACHE_BYTES), drawing, network.encode, device)
    ground = read_ground(options.encoder)
    seen = Seen.of_archive(sequences)
    ground["pretraining"] = (seen + Seen(ground.get("pretraining", seen.rows))).rows
    samples = len(training.sequences) * drawing.repeats
    job = Job(network, batches, forecast_loss(network), pretext.scores, _error, samples, ground, reads_ahead=False)
    return _finish(job, description, schedule, options, pretext, picture)


def forecast_loss(network: Forecaster) -> Callable[[nn.Module, Forecast], torch.Tensor]:
    def loss(candidate: nn.Module, batch: Forecast) -> torch.Tensor:
        truth, valid = network.normaliser(batch.truth)
        if network.paper:
            mean, deviation = patch_moments(truth, valid, network.encoder.patch)
            truth = (truth - mean) / deviation
        squares = ((candidate(batch.tokens, batch.dates).float() - truth).square() * valid).sum() / truth.shape[1]
        return team.total(squares) / team.total(valid.sum()).clamp(min=1)

    return loss


def _plan(stage: str, encoder: Encoder, options: Options, size: int | None = None) -> tuple[Schedule, Drawing]:
    schedule, size = _SCHEDULES[stage][options.paper].adjusted(options, encoder.width), size or encoder.spec.image_size
    is_cropped = not options.paper and encoder.width <= WIDEST_CROPPED
    crop = min(max(_CROP_PIXELS, _CROP_TOKENS * encoder.patch), size) if is_cropped else size
    repeats = min((size // crop) ** 2, 4)
    return schedule, Drawing(options.seed, schedule.batch_size, size, crop, turns=not options.paper, repeats=repeats)


def _hold_out(archive: Archive, seed: int) -> tuple[Archive, Archive]:
    """Whole locations, to choose the checkpoint by."""
    counts = np.diff(location_starts(archive.catalog))
    if len(counts) < 2:
        raise LandgaugeError(
            f"{archive} has {len(counts)} locations left to pretrain on, and at least 2 are needed. "
            "Ingest more ground, or with a smaller --size."
        )
    held = np.random.default_rng(seed).permutation(len(counts)) < np.clip(
        _HELD_OUT_SHARE * len(counts), 1, _MOST_HELD_OUT
    )
    rows = np.repeat(held, counts)
    return archive.with_catalog(archive.catalog.filter(~rows)), archive.with_catalog(archive.catalog.filter(rows))


def _error(scores: dict[str, Any]) -> float:
    return scores["mse"]


def _finish(
    job: Job, description: EncoderDescription, schedule: Schedule, options: Options, pretext: Pretext, picture: Path
) -> EncoderDescription:
    trained = fit(job, description, schedule, options, pretext.device)
    if team.rank() == 0:
        pretext.draw(job.network, picture)
    return trained
