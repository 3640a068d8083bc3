"""The one way that any model is trained: `fit` runs a `TrainingJob` within its budget, and saves the model.

`Trainer` is the loop inside it, with the optimiser, the learning rate's schedule, validation and early stopping.
`Checkpoint` keeps the whole state of that loop, so that a killed run continues where it stopped.
"""

import copy
import hashlib
import json
import logging
import math
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from landgauge import __version__, parsing
from landgauge.errors import LandgaugeError
from landgauge.host import ignoring_warnings
from landgauge.models.device import autocast, choose_precision
from landgauge.models.integrity import is_damaged
from landgauge.models.spec import SEEN_PREFIX, SpecRecord, checksum
from landgauge.models.storage import save_model, save_tensors
from landgauge.options.groups import RunOptions
from landgauge.options.per_command import PretrainOptions, TrainOptions
from landgauge.progress import progress_bar
from landgauge.raster.parallel import run_blocks
from landgauge.training import distributed
from landgauge.training.muon import Muon, hidden_weights
from landgauge.training.recipes import Optimisation, Schedule

logger = logging.getLogger(__name__)

Tensors = dict[str, torch.Tensor]
CHECKPOINT_SECONDS = 10.0
_MAX_EPOCHS = 100_000
_VALIDATIONS = 16
_TRAINING_PER_VALIDATION = 8
_AVERAGED_FRACTION = 0.08  # of the steps so far
_PLATEAU_PATIENCE = 1
_STOP_PATIENCE = 3
_CLOSING_SECONDS = 1.5  # for saving
_CLOSING_VALIDATIONS = 2  # the last one, and the chosen weights' scores
_MAX_READERS = 6


class Batches(Protocol):
    """The batch of each step. It depends on nothing but the step and the seed, so that a run can be resumed."""

    def __getitem__(self, step: int, /) -> Any: ...


class TrainingJob[Spec: SpecRecord](ABC):
    """What `fit` needs to know of one kind of model. A subclass sets the attributes as it is made."""

    network: nn.Module
    description: Spec
    schedule: Schedule
    batches: Batches
    epoch_steps: int
    settings: dict[str, Any]
    """The recipe, the seed and any other choices that the description lacks. The model records them."""
    seen_cells: Mapping[str, np.ndarray]
    """By stage, the rows of `SeenCells` that the model will have been trained on."""
    reads_ahead = True
    """Whether other threads may prepare batches."""
    further_validations = 0
    """The time that `describe` takes beyond one validation, counted in validations."""
    records_circumstances = True
    """Whether the model records a resumption and the time spent loading. Without them, equal runs give equal files."""

    @abstractmethod
    def loss(self, network: nn.Module, batch: Any) -> torch.Tensor:
        """Return the loss of a batch, over all the processes."""

    @abstractmethod
    def scores(self, network: nn.Module) -> dict[str, Any]:
        """Return the scores on the validation data."""

    @abstractmethod
    def monitor(self, scores: dict[str, Any]) -> float:
        """Return the one number, lower for better, by which those scores choose the weights."""

    def augment(self, batch: Any, fraction_done: float) -> Any:
        """Return a batch with any augmentation that depends on how far the run has come."""
        return batch

    def describe(self, record: dict[str, Any]) -> Spec:
        """Describe the trained network, with the record of its run and its scores."""
        return self.description.model_copy(update={"training": record, "validation": self.scores(self.network)})

    def complete(self, trained: Spec) -> Spec:
        """Add to the network whatever else its file is to hold, and describe the whole."""
        return trained


def fit[Spec: SpecRecord](
    job: TrainingJob[Spec], options: TrainOptions | PretrainOptions, device: torch.device, started: float
) -> tuple[Spec, list[str]]:
    """Train and save a model, resuming from any checkpoint of this very run. Return its description, and notes.

    `started` is when the command began, on the monotonic clock.
    """
    distributed.require_batch_size(job.schedule.batch_size)
    steps, minutes = _limits(job, options)
    settings = dict(job.settings)
    if options.encoder:
        encoder = parsing.path(options.encoder)
        settings |= {"encoder": encoder.name, "encoder_sha256": checksum(encoder)}
    checkpoint = Checkpoint(parsing.path(options.output), _fingerprint(job, settings, steps, minutes))
    resume = checkpoint.is_resumable(overwrite=options.overwrite)

    def validate(network: nn.Module) -> float:
        return job.monitor(job.scores(network))

    trainer = Trainer(
        job.network, job.batches, job.loss, validate, job.schedule.optimisation, device, options.seed, job.augment
    )
    budget = Budget(steps, job.epoch_steps, 60 * (minutes or math.inf), started, job.further_validations)
    state = trainer.run(budget, checkpoint, resume=resume, reads_ahead=job.reads_ahead)

    record = {"landgauge": __version__, **settings, "steps": state.step, "best_step": state.best_step}
    if job.records_circumstances:
        record |= {"resumed": resume, "loading_share": state.loading_share}
    trained = job.describe(record)
    checkpoint.finish(job.network, job.complete(trained), job.seen_cells)
    return trained, ["The run was resumed from its checkpoint."] if resume else []


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed torch on the CPU and on one device. `torch.manual_seed` would also change every other GPU's generator."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)


def _limits(job: TrainingJob[Any], options: RunOptions) -> tuple[int, float | None]:
    """Return the steps and any minutes that the options allow, with the recipe's for what they leave open."""
    epochs = options.epochs or job.schedule.epochs or _MAX_EPOCHS
    steps = options.steps or epochs * job.epoch_steps
    if options.minutes or options.steps or options.epochs:
        return steps, options.minutes
    return steps, job.schedule.optimisation.default_minutes


def _fingerprint(job: TrainingJob[Any], settings: Mapping[str, Any], steps: int, minutes: float | None) -> str:
    """Hash everything that must be the same for one run to continue another."""
    description = job.description.model_dump_json(exclude={"timings"})  # the cells already identify the dates
    identity = f"{description}{settings}{minutes}{steps}"
    digest = hashlib.sha256(identity.encode())
    for rows in job.seen_cells.values():
        digest.update(rows.tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class Budget:
    """The length of a run, which ends at whichever limit comes first."""

    steps: int
    epoch_steps: int
    seconds: float
    started: float
    """On the monotonic clock. Reading the data counts against the budget too."""
    further_validations: int = 0
    """Time kept back for whatever else is measured on the trained model."""


@dataclass
class TrainingState:
    """How far a run has come. Checkpoints store these fields by name."""

    step: int = 0
    seconds: float = 0.0
    validations: int = 0
    validation_seconds: float = 0.0
    best_score: float = math.inf
    best_step: int = 0
    stale_validations: int = 0
    plateau: dict[str, Any] = field(default_factory=dict)
    learning_rate: float = 0.0
    loading_share: float = 0.0
    """The fraction of the steps' time that was spent waiting for batches."""


@dataclass(frozen=True)
class Checkpoint:
    """The file beside a model that holds its unfinished run."""

    model: Path
    fingerprint: str
    """A hash of the data and settings. A checkpoint with another one belongs to another run."""

    @property
    def path(self) -> Path:
        """The model's path, with `.checkpoint` added."""
        return self.model.with_name(self.model.name + ".checkpoint")

    def is_resumable(self, *, overwrite: bool) -> bool:
        """Say whether this run has a checkpoint. Another run's, or a damaged one, is refused unless `overwrite`."""
        if not self.path.exists():
            return False
        fingerprint = self._metadata().get("fingerprint")
        if fingerprint == self.fingerprint:
            return True
        if overwrite:
            return False
        if fingerprint is None:
            raise LandgaugeError(f"{self.path} is damaged, so its run cannot resume. Pass --overwrite to start again.")
        raise LandgaugeError(
            f"{self.path} is from an unfinished run with other data or settings. Repeat that run's command to "
            "finish it, or pass --overwrite to start again."
        )

    def save(self, state: TrainingState, groups: dict[str, Tensors]) -> None:
        """Write the state and named groups of tensors."""
        tensors = {f"{group}/{name}": value for group, members in groups.items() for name, value in members.items()}
        save_tensors(self.path, tensors, {"fingerprint": self.fingerprint, "progress": json.dumps(asdict(state))})

    def load(self) -> tuple[TrainingState, dict[str, Tensors]]:
        """Read what `save` wrote."""
        groups: dict[str, Tensors] = {}
        for key, value in load_file(self.path).items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = value.clone()  # the loaded tensor maps a file that will be replaced
        return TrainingState(**json.loads(self._metadata()["progress"])), groups

    def finish(self, network: nn.Module, description: SpecRecord, seen_cells: Mapping[str, np.ndarray]) -> None:
        """Save the model, and only then remove the checkpoint, so that a failed write costs no training."""
        if distributed.rank() == 0:
            further = {SEEN_PREFIX + stage: torch.from_numpy(rows) for stage, rows in seen_cells.items()}
            save_model(self.model, network, description, further)
            self.path.unlink(missing_ok=True)

    def _metadata(self) -> dict[str, str]:
        """Return the file's metadata, or nothing if the file is damaged."""
        try:
            if is_damaged(self.path):
                return {}
            with safe_open(self.path, "pt") as file:
                return file.metadata() or {}
        except SafetensorError:
            return {}


class Trainer:
    """The training loop, for any network, batches and loss. `validate` gives a score for which lower is better."""

    def __init__(
        self,
        network: nn.Module,
        batches: Batches,
        loss: Callable[[nn.Module, Any], torch.Tensor],
        validate: Callable[[nn.Module], float],
        settings: Optimisation,
        device: torch.device,
        seed: int,
        augment: Callable[[Any, float], Any] | None = None,
    ) -> None:
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.batches = batches
        self.loss = loss
        self.validate = validate
        self.settings = settings
        self.device = device
        self.seed = seed
        self.augment = augment
        self.progress = TrainingState(learning_rate=settings.learning_rate)

        self._validated = copy.deepcopy(network).eval() if settings.averages_weights else network
        # Views of tensors that are only ever updated in place, so they are gathered once and not at every step.
        self._averages = list(zip(_trained(self._validated).values(), _trained(network).values(), strict=True))
        self._best: Tensors = {}
        self._losses: list[float] = []  # since the last validation

        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._optimisers = _build_optimisers(network, settings, device)
        self._plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            self._optimisers[0], factor=0.5, patience=_PLATEAU_PATIENCE
        )
        self._parallel: nn.Module = network
        if distributed.world_size() > 1:
            # Some weights are never used, such as a class token's under a dense head, and always the same ones.
            self._parallel = nn.parallel.DistributedDataParallel(network, static_graph=True)

    def run(self, budget: Budget, checkpoint: Checkpoint, *, resume: bool, reads_ahead: bool = True) -> TrainingState:
        """Train, and leave the weights that validation chose in the network. SIGTERM saves the state and exits."""
        if resume:
            self._restore(checkpoint)
        progress = self.progress
        origin = budget.started - progress.seconds
        # The schedule starts when training does, however long the data took to read.
        setup_seconds = 0.0 if resume else distributed.all_reduce_mean(time.monotonic() - origin)[0]
        fraction_done = self._fraction_done(budget, setup_seconds)
        precision = choose_precision(self.device, training=True)
        next_save = time.monotonic() + CHECKPOINT_SECONDS
        last_validated = -math.inf
        loading_seconds = stepping_seconds = 0.0
        with (
            progress_bar(None if distributed.rank() else "Training") as advance,
            torch.backends.cudnn.flags(enabled=True, deterministic=True),
            _noting_sigterm() as terminated,
            closing(self._remaining_batches(budget.steps, reads_ahead)) as batches,
        ):
            requested = time.monotonic()
            for batch in batches:
                loading_seconds += time.monotonic() - requested
                self._step(batch, fraction_done, precision)
                stepping_seconds += time.monotonic() - requested

                progress.seconds, stopped = distributed.all_reduce_mean(time.monotonic() - origin, terminated.is_set())
                fraction_done = self._fraction_done(budget, setup_seconds)
                advance(fraction_done)
                if self._is_validation_due(budget, fraction_done, last_validated):
                    self._validate()
                    last_validated = progress.seconds
                    progress.validations = max(progress.validations + 1, int(fraction_done * _VALIDATIONS))
                if fraction_done >= 1 or (not self.settings.anneals and progress.stale_validations >= _STOP_PATIENCE):
                    break

                now = time.monotonic()
                if (now >= next_save or stopped) and distributed.rank() == 0:
                    self._save(checkpoint)
                    saved = time.monotonic()
                    next_save = saved + CHECKPOINT_SECONDS * max(1, 3 * (saved - now))
                if stopped:
                    raise SystemExit(128 + signal.SIGTERM)
                requested = time.monotonic()
        progress.loading_share = loading_seconds / stepping_seconds if stepping_seconds else 0.0
        self.network.load_state_dict(self._best, strict=False)
        self.network.eval()
        return progress

    def _fraction_done(self, budget: Budget, setup_seconds: float) -> float:
        """Return how much of the budget is spent, keeping time back for the last validation and for saving."""
        validating = (_CLOSING_VALIDATIONS + budget.further_validations) * self.progress.validation_seconds
        available = budget.seconds - setup_seconds - _CLOSING_SECONDS - validating
        by_clock = max(self.progress.seconds - setup_seconds, 0) / available if available > 0 else 1.0
        return min(max(self.progress.step / budget.steps, by_clock), 1.0)

    def _is_validation_due(self, budget: Budget, fraction_done: float, last_validated: float) -> bool:
        progress = self.progress
        if fraction_done >= 1:
            return True
        if not self.settings.anneals:
            return progress.step % budget.epoch_steps == 0
        is_cheap = progress.seconds - last_validated > _TRAINING_PER_VALIDATION * progress.validation_seconds
        return int(fraction_done * _VALIDATIONS) > progress.validations and (is_cheap or math.isinf(budget.seconds))

    def _remaining_batches(self, steps: int, reads_ahead: bool) -> Generator[Any]:
        """Read ahead on threads, since a DataLoader's workers die of SIGTERM before the checkpoint is saved."""
        remaining = range(self.progress.step, steps)
        threads = _reader_threads(self.device) if reads_ahead else 0
        if threads:
            yield from run_blocks(self.batches.__getitem__, remaining, threads=threads)
        else:
            yield from map(self.batches.__getitem__, remaining)

    def _step(self, batch: Any, fraction_done: float, precision: torch.dtype) -> None:
        progress = self.progress
        self._set_learning_rate(fraction_done)
        # Dropout and masks then depend on the step alone, and not on where the run was resumed.
        step_seed = self.seed * 1_000_003 + progress.step
        seed_generators(step_seed * distributed.world_size() + distributed.rank(), self.device)
        if self.augment:
            batch = self.augment(batch, fraction_done)
        with autocast(self.device, precision):
            loss = self.loss(self._parallel.train(), batch)
        self.network.zero_grad()
        # DDP warns about the strides of axes of length 1, which mean nothing.
        with ignoring_warnings(UserWarning) if distributed.world_size() > 1 else nullcontext():
            loss.backward()
        if self.settings.clip:
            self._require_finite(nn.utils.clip_grad_norm_(self._parameters, self.settings.clip).item())
        self._losses.append(loss.item())
        self._require_finite(self._losses[-1])
        for optimiser in self._optimisers:
            optimiser.step()
        progress.step += 1
        if self.settings.averages_weights:
            self._update_averages()

    def _set_learning_rate(self, fraction_done: float) -> None:
        """Follow a linear warm-up and a cosine, unless plateaus set the rate."""
        if self.settings.anneals:
            warmed = self.settings.learning_rate * min(fraction_done / self.settings.warm_up + 0.02, 1)
            self.progress.learning_rate = warmed * (1 + math.cos(math.pi * fraction_done)) / 2
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self.progress.learning_rate

    def _update_averages(self) -> None:
        weight = min(1 / (_AVERAGED_FRACTION * self.progress.step), 1.0)
        for average, value in self._averages:
            if value.is_floating_point():
                average.lerp_(value, weight)
            else:
                average.copy_(value)

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise LandgaugeError(
                f"Training diverged at step {self.progress.step}. Any checkpoint is kept as it was before. "
                "Try a lower --learning-rate."
            )

    def _validate(self) -> None:
        progress = self.progress
        started = time.monotonic()
        (score,) = distributed.all_reduce_mean(self.validate(self._validated.eval()))  # each has its own batch norm
        self._require_finite(score)
        progress.stale_validations += 1
        if score < progress.best_score + self.settings.tolerance * abs(score) or not self._best:
            progress.best_score = min(score, progress.best_score)
            progress.best_step = progress.step
            progress.stale_validations = 0
            self._best = {name: value.clone() for name, value in _trained(self._validated).items()}
        if distributed.rank() == 0:
            logger.info(
                "Step %d: loss %.4g, validation %.4g (lower is better), learning rate %.2g",
                progress.step,
                sum(self._losses) / len(self._losses),
                score,
                progress.learning_rate,
            )
        self._losses.clear()
        if not self.settings.anneals:
            self._plateau.step(score)
            progress.plateau = self._plateau.state_dict()
            progress.learning_rate = self._optimisers[0].param_groups[0]["lr"]
        (progress.validation_seconds,) = distributed.all_reduce_mean(time.monotonic() - started)

    def _optimiser_states(self) -> list[Tensors]:
        """Return the moments of each parameter, in the parameters' order, from whichever optimiser steps it."""
        states = {
            parameter: optimiser.state[parameter]
            for optimiser in self._optimisers
            for group in optimiser.param_groups
            for parameter in group["params"]
        }
        return [states[parameter] for parameter in self._parameters]

    def _save(self, checkpoint: Checkpoint) -> None:
        moments = {
            f"{position}/{name}": value
            for position, state in enumerate(self._optimiser_states())
            for name, value in state.items()
        }
        groups = {"network": _trained(self.network), "moments": moments, "best": self._best}
        if self.settings.averages_weights:
            groups["average"] = _trained(self._validated)
        checkpoint.save(self.progress, groups)

    def _restore(self, checkpoint: Checkpoint) -> None:
        self.progress, groups = checkpoint.load()
        self.network.load_state_dict(groups["network"], strict=False)
        self._validated.load_state_dict(groups.get("average", {}), strict=False)
        self._best = groups.get("best", {})
        self._plateau.load_state_dict(self.progress.plateau)
        states = self._optimiser_states()
        for key, value in groups["moments"].items():
            position, name = key.split("/")
            parameter = self._parameters[int(position)]
            # The fused optimiser needs its moments laid out in memory as the parameter is.
            moment = torch.empty_like(parameter).copy_(value) if value.ndim else value.to(self.device)
            states[int(position)][name] = moment
        if distributed.rank() == 0:
            logger.info("Resuming from step %d of %s", self.progress.step, checkpoint.path)


def _build_optimisers(network: nn.Module, settings: Optimisation, device: torch.device) -> list[torch.optim.Optimizer]:
    """Return AdamW and, if the recipe gives it the hidden layers, Muon."""
    hidden = hidden_weights(network) if settings.orthogonalises else []
    hidden_ids = {id(weight) for weight in hidden}
    others = [weight for weight in network.parameters() if weight.requires_grad and id(weight) not in hidden_ids]
    groups = [
        {"params": [weight for weight in others if weight.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [weight for weight in others if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    adam = torch.optim.AdamW(groups, settings.learning_rate, settings.betas, fused=True)
    # At each step Adam asks any listed GPU whether it records a graph, which fails on one that is full or busy. There
    # is no public switch, so a torch without this method keeps its check.
    if device.type == "cpu" and hasattr(adam, "_accelerator_graph_capture_health_check"):
        adam._accelerator_graph_capture_health_check = lambda: None  # type: ignore[method-assign]
    return [adam, Muon(hidden, settings.learning_rate, settings.weight_decay)] if hidden else [adam]


def _reader_threads(device: torch.device) -> int:
    """Return how many threads read batches ahead. On a CPU they would only take cores from the network."""
    return 0 if device.type == "cpu" else min(torch.get_num_threads() - 1, _MAX_READERS)


@contextmanager
def _noting_sigterm() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets, where a handler can be installed and the former one put back."""
    terminated = threading.Event()
    former = signal.getsignal(signal.SIGTERM)  # None if it was set outside Python
    if former is None or threading.current_thread() is not threading.main_thread():
        yield terminated
        return
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    try:
        yield terminated
    finally:
        signal.signal(signal.SIGTERM, former)


def _trained(network: nn.Module) -> Tensors:
    """Return the weights and running statistics that training alters."""
    return {
        name: value.detach()
        for name, value in network.state_dict(keep_vars=True).items()
        if value.requires_grad or not isinstance(value, nn.Parameter)
    }
