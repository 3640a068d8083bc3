"""The two stages of pretraining: rebuilding masked patches, and then predicting the next date."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from landgauge.archive.archive import Archive, evenly_spaced, true_colour
from landgauge.archive.catalog import location_starts
from landgauge.errors import LandgaugeError
from landgauge.models.spec import PretrainedEncoderSpec, read_seen_cells
from landgauge.models.storage import load_network
from landgauge.models.temporal_networks import Forecaster, MaskedModel
from landgauge.options.per_command import PretrainOptions
from landgauge.outputs import atomic
from landgauge.raster.parallel import run_blocks
from landgauge.temporal.datasets import (
    CACHE_BYTES,
    BatchSampler,
    ForecastBatch,
    PatchBatches,
    PatchCache,
    SequenceBatches,
)
from landgauge.temporal.scoring import PretrainingScorer, Scores, patch_moments
from landgauge.training import distributed
from landgauge.training.encoder_setup import SURVEYED_PATCHES, SpectralStatistics, encoder_for, is_same_input
from landgauge.training.leakage import SeenCells
from landgauge.training.recipes import TEMPORAL_RECIPES, Schedule
from landgauge.training.trainer import TrainingJob, seed_generators

_MIN_DATES = 3
_HELD_OUT_FRACTION = 0.1
_MAX_HELD_OUT_LOCATIONS = 64
_MAX_VALIDATED = 64
_CROP_PIXELS = 32
_CROP_TOKENS = 8
_MAX_CROPS_PER_PATCH = 4
_DRAWN_EXAMPLES = 4


class _PretrainJob(TrainingJob[PretrainedEncoderSpec]):
    """What both stages have in common. Whole locations are held out, to choose the weights by."""

    network: MaskedModel | Forecaster
    panel_titles: tuple[str, str, str]

    def __init__(self, archive: Archive, options: PretrainOptions, device: torch.device) -> None:
        self._options = options
        self._device = device
        self._recipe = TEMPORAL_RECIPES[options.preset]
        self._training, validation = _hold_out(archive, options.seed)
        self._scorer = PretrainingScorer(PatchCache(validation, CACHE_BYTES), device)

    def _plan_batches(self, schedule: Schedule, count: int) -> BatchSampler:
        """Fit a stage's schedule to the network and the options, and return the sampler of `count` samples."""
        encoder = self.network.encoder
        seed = self._options.seed
        self.schedule = schedule.with_options(self._options, encoder.width)
        self.settings = {"schedule": asdict(self.schedule), "seed": seed, "freeze": False}

        size = self._training.cells.size
        crop = size
        if encoder.width <= self._recipe.max_cropped_width:
            crop = min(max(_CROP_PIXELS, _CROP_TOKENS * encoder.patch), size)
        repeats = min((size // crop) ** 2, _MAX_CROPS_PER_PATCH)
        self._samples = count * repeats
        self.epoch_steps = math.ceil(self._samples / self.schedule.batch_size)
        rotates = self._recipe.rotates_in_pretraining
        return BatchSampler(seed, self.schedule.batch_size, size, crop, rotates=rotates, repeats=repeats)

    def scores(self, network: nn.Module) -> Scores:
        """Score the held-out locations."""
        assert isinstance(network, MaskedModel | Forecaster)
        return self._scorer.scores(network, _MAX_VALIDATED)

    def monitor(self, scores: Scores) -> float:
        """Return the mean squared error."""
        return scores["mse"]

    def describe(self, record: dict[str, Any]) -> PretrainedEncoderSpec:
        """Describe the trained encoder, with the number of crops in an epoch."""
        return super().describe(record | {"samples": self._samples})

    def draw(self, path: Path) -> None:
        """Draw what the network makes of some held-out patches, each with one pixel's spectrum, as a PNG."""
        from matplotlib.figure import Figure

        archive = self._scorer.patches.archive
        bands = archive.description.bands
        positions = [band.wavelength_nm or number for number, band in enumerate(bands, 1)]
        examples = list(self._scorer.examples(self.network, _DRAWN_EXAMPLES))
        figure = Figure(figsize=(13, 2.7 * len(examples) + 0.3), layout="constrained")
        grid = figure.subplots(len(examples), 4, squeeze=False, width_ratios=(1, 1, 1, 2))
        for (*panels, spectrum), example in zip(grid, examples, strict=True):
            normalised = (example.shown, example.predicted, example.truth)
            images = [self.network.normaliser.denormalise(image).cpu().numpy() for image in normalised]
            for panel, image, title in zip(panels, images, self.panel_titles, strict=True):
                panel.imshow(true_colour(image, archive.colour_bands, np.hstack(images)), interpolation="nearest")
                panel.set(title=title, xticks=[], yticks=[])

            row, col = _central_pixel(example.scored)
            panels[2].plot(col, row, "r+")
            for at in (2, 1):
                spectrum.plot(positions, images[at][:, row, col], ".", markersize=4, label=self.panel_titles[at])
            x_label = "wavelength (nm)" if bands[0].wavelength_nm else "band"
            spectrum.set(title="Spectrum at the cross", xlabel=x_label, ylabel=archive.description.unit)
            spectrum.legend()
        with atomic(path) as scratch:
            figure.savefig(scratch, format="png", dpi=90)


class MaskedJob(_PretrainJob):
    """Stage one: a masked autoencoder learns to rebuild the hidden parts of single patches."""

    panel_titles = ("Masked", "Rebuilt", "True")

    def __init__(self, archive: Archive, options: PretrainOptions, device: torch.device) -> None:
        super().__init__(archive, options, device)
        surveyed = evenly_spaced(len(self._training), SURVEYED_PATCHES)
        spectra = SpectralStatistics.of(run_blocks(self._training.read, surveyed))
        inputs = spectra.input_spec(archive, clipped=self._recipe.clips_inputs)
        encoder = encoder_for(inputs, None, options)
        self.description = PretrainedEncoderSpec(preset=options.preset, sensing=inputs, encoder=encoder)
        self.seen_cells = {"pretraining": SeenCells.of_archive(archive).rows}

        seed_generators(options.seed, device)
        self.network = network = MaskedModel(self.description)
        spectra.init_encoder(network)
        sampler = self._plan_batches(self._recipe.stage_one, len(self._training))
        self.batches = PatchBatches(PatchCache(self._training, CACHE_BYTES), sampler)

    def loss(self, network: nn.Module, batch: Tensor) -> Tensor:
        """Return the autoencoder's own loss, averaged over the processes."""
        return distributed.all_reduce_sum(network(batch.to(self._device))) / distributed.world_size()


class ForecastJob(_PretrainJob):
    """Stage two: on a frozen encoder, a temporal module learns to predict a location's next frame."""

    network: Forecaster
    panel_titles = ("Last", "Predicted", "True")
    reads_ahead = False  # its batches run the encoder

    def __init__(self, archive: Archive, encoder: Path, options: PretrainOptions, device: torch.device) -> None:
        source, source_spec = load_network(encoder, "temporal")
        if not is_same_input(source_spec.sensing, archive) or archive.cells.size % source.encoder.patch:
            raise LandgaugeError(
                f"{encoder} was not pretrained on the bands, unit or cell size of {archive}, and stage two keeps "
                "it frozen. Pretrain an encoder on this archive first."
            )
        sequences = archive.select(min_observations=_MIN_DATES)
        if len(sequences.sequences) < 2:
            raise LandgaugeError(
                f"{archive} has {len(sequences.sequences)} locations with {_MIN_DATES} or more dates, and stage two "
                "needs at least 2. Ingest more dates of the same ground."
            )
        super().__init__(sequences, options, device)
        self.description = PretrainedEncoderSpec(
            preset=options.preset,
            sensing=source_spec.sensing,
            encoder=source_spec.encoder,
            temporal=self._recipe.temporal_module,
        )
        self.seen_cells = SeenCells.of_archive(sequences).added_to(read_seen_cells(encoder), "pretraining")

        seed_generators(options.seed, device)
        self.network = Forecaster(self.description)
        self.network.encoder.load_state_dict(source.encoder.state_dict())
        sampler = self._plan_batches(self._recipe.stage_two, len(self._training.sequences))
        self.batches = SequenceBatches(PatchCache(self._training, CACHE_BYTES), sampler, self.network.encode, device)

    def loss(self, network: nn.Module, batch: ForecastBatch) -> Tensor:
        """Return the mean squared error of the predicted frame, over its valid pixels."""
        truth, valid = self.network.normaliser(batch.truth)
        if self.network.standardises_patches:
            mean, std = patch_moments(truth, valid, self.network.encoder.patch)
            truth = (truth - mean) / std
        errors = network(batch.tokens, batch.dates).float() - truth
        summed = (errors.square() * valid).sum() / truth.shape[1]
        return distributed.all_reduce_sum(summed) / distributed.all_reduce_sum(valid.sum()).clamp(min=1)


def _hold_out(archive: Archive, seed: int) -> tuple[Archive, Archive]:
    """Divide an archive's locations at random into those to train on and those to validate on."""
    dates_per_location = np.diff(location_starts(archive.catalog))
    locations = len(dates_per_location)
    if locations < 2:
        raise LandgaugeError(
            f"{archive} has {locations} locations left to pretrain on, and at least 2 are needed. "
            "Ingest more ground, or with a smaller --size."
        )
    held_out = min(max(_HELD_OUT_FRACTION * locations, 1), _MAX_HELD_OUT_LOCATIONS)
    is_held_out = np.random.default_rng(seed).permutation(locations) < held_out
    rows = np.repeat(is_held_out, dates_per_location)
    return archive.with_catalog(archive.catalog.filter(~rows)), archive.with_catalog(archive.catalog.filter(rows))


def _central_pixel(scored: Tensor) -> tuple[int, int]:
    """Return the pixel nearest the centre, among those with most bands scored."""
    counts = scored.sum(0).cpu().numpy()
    candidates = np.argwhere(counts == counts.max())
    distances = np.abs(candidates - len(counts) // 2).sum(1)
    row, col = candidates[distances.argmin()]
    return int(row), int(col)
