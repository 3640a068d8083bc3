"""What pretraining and fine-tuning share: settings, describing the input, and running the loop to a saved model."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from landgauge import __version__
from landgauge.archive.archive import Archive
from landgauge.errors import LandgaugeError
from landgauge.models.spec import EncoderSpec, InputSpec, PretrainedEncoderSpec, TaskModelSpec, checksum
from landgauge.training import distributed
from landgauge.training.recipes import Optimisation, TrainingSettings
from landgauge.training.trainer import Budget, Checkpoint, Trainer

_MAX_EPOCHS = 100_000


@dataclass(frozen=True)
class Schedule:
    optimisation: Optimisation
    batch_size: int
    epochs: int | None = None
    """The budget, where the recipe counts in epochs rather than minutes."""

    def adjusted(self, options: TrainingSettings, width: int) -> Schedule:
        """A recipe with no rate of its own lowers it as the encoder widens."""
        rate = options.learning_rate or self.optimisation.learning_rate or rate_for(width)
        batch_size = options.batch_size or self.batch_size
        distributed.require_batch_size(batch_size)
        return replace(self, optimisation=replace(self.optimisation, learning_rate=rate), batch_size=batch_size)


def rate_for(width: int) -> float:
    return min(0.1 / width, 3e-3)


def is_same_input(sensing: InputSpec, archive: Archive) -> bool:
    stated = archive.description
    with suppress(LandgaugeError):
        own = stated.model_validate(sensing.model_dump())
        return stated.positions_in(own.bands, own.unit, "", "") == list(range(len(own.bands)))
    return False


def spec_of(backbone: str, sensing: InputSpec, *, paper: bool) -> EncoderSpec:
    """From `name`, or `name:option=value,option=value`."""
    name, _, listed = backbone.partition(":")
    options: dict[str, Any] = {"dropout": 0.1} if paper and name.startswith("lessvit") else {}
    for key, _, value in (entry.partition("=") for entry in filter(None, listed.split(","))):
        options[key.strip()] = value.strip()
        with suppress(ValueError):
            options[key.strip()] = parsed if isinstance(parsed := json.loads(value), int | float) else value
    wavelengths = tuple(band.wavelength_nm for band in sensing.bands if band.wavelength_nm)
    return EncoderSpec(
        name=name.strip(),
        bands=len(sensing.bands),
        wavelengths_nm=wavelengths if len(wavelengths) == len(sensing.bands) else None,
        image_size=sensing.size,
        pixel_size_m=sensing.resolution,
        options=options,
    )


@dataclass(frozen=True)
class TrainingJob:
    network: nn.Module
    batches: Dataset[Any]
    loss: Callable[[nn.Module, Any], torch.Tensor]
    scores: Callable[[nn.Module], dict[str, Any]]
    badness: Callable[[dict[str, Any]], float]
    samples: int
    """In an epoch."""
    ground: Mapping[str, np.ndarray]
    reads_ahead: bool = True


def fit[Described: (PretrainedEncoderSpec, TaskModelSpec)](
    job: TrainingJob, description: Described, schedule: Schedule, options: TrainingSettings, device: torch.device
) -> Described:
    """Train, resuming if there is a checkpoint of this very run, and save the model."""
    epoch_steps = math.ceil(job.samples / schedule.batch_size)
    has_budget = options.minutes or options.steps or options.epochs
    epochs = options.epochs or (None if options.steps else schedule.epochs) or _MAX_EPOCHS
    minutes = options.minutes if has_budget else schedule.optimisation.default_minutes
    budget = Budget(options.steps or epochs * epoch_steps, epoch_steps, 60 * (minutes or math.inf), options.started)
    settings = {
        "schedule": asdict(schedule),
        "seed": options.seed,
        "freeze": bool(options.freeze),
        **description.training,
    }
    if options.encoder:
        settings |= {"encoder": options.encoder.name, "encoder_sha256": checksum(options.encoder)}
    # The ground below already identifies the dates.
    identity = f"{description.model_dump_json(exclude={'timings'})}{settings}{minutes}{budget.steps}".encode()
    checkpoint = Checkpoint.of(options.output, identity, *(rows.tobytes() for rows in job.ground.values()))
    resume = checkpoint.is_resumable(overwrite=options.overwrite)

    def validate(network: nn.Module) -> float:
        return job.badness(job.scores(network))

    trainer = Trainer(job.network, job.batches, job.loss, validate, schedule.optimisation, device, options.seed)
    progress = trainer.run(budget, checkpoint, resume=resume, reads_ahead=job.reads_ahead)
    record = {"landgauge": __version__, **settings, "samples": job.samples, "steps": progress.step}
    record |= {"best_step": progress.best_step, "resumed": resume, "loading_share": progress.loading_share}
    trained = description.model_copy(update={"training": record, "validation": job.scores(job.network)})
    checkpoint.finish(job.network, trained, job.ground)
    return trained
