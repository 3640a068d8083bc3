"""MERGED: rewrite this docstring.

The whole state of a run, saved so that a killed run continues where it stopped.

The one training loop: any network, batches and loss, within a budget of minutes or steps.
"""

import copy
import hashlib
import json
import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import Dataset

from landgauge.errors import LandgaugeError
from landgauge.models.device import autocast, choose_precision
from landgauge.models.integrity import is_damaged
from landgauge.models.spec import GROUND, Record
from landgauge.models.storage import save_model, save_tensors
from landgauge.progress import progress_bar
from landgauge.raster.parallel import run_blocks
from landgauge.training import distributed
from landgauge.training.muon import Muon, hidden_weights
from landgauge.training.recipes import Optimisation

Tensors = dict[str, torch.Tensor]
CHECKPOINT_SECONDS = 10.0
_VALIDATIONS = 16
_TRAINING_PER_VALIDATION = 8
_AVERAGED_SHARE = 0.08  # of the steps so far
_PLATEAU_PATIENCE, _STOP_PATIENCE = 1, 3
_CLOSING_SECONDS = 1.5  # for saving
_CLOSING_VALIDATIONS = 2  # the last one, and the chosen weights' scores
_MAX_READERS = 6


@dataclass
class TrainingState:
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


@dataclass(frozen=True)
class Checkpoint:
    model: Path
    fingerprint: str
    """Of the data and settings. A checkpoint with another one belongs to another run."""

    @classmethod
    def of(cls, model: Path, *identity: bytes) -> Checkpoint:
        return cls(model, hashlib.sha256(b"".join(identity)).hexdigest())

    @property
    def path(self) -> Path:
        return self.model.with_name(self.model.name + ".checkpoint")

    def finish(self, network: nn.Module, description: Record, ground: Mapping[str, np.ndarray]) -> None:
        """The checkpoint outlives a model that cannot be written, so the run can still be resumed."""
        if distributed.rank() == 0:
            seen = {GROUND + stage: torch.from_numpy(rows) for stage, rows in ground.items()}
            save_model(self.model, network, description, seen)
            self.path.unlink(missing_ok=True)

    def save(self, progress: TrainingState, groups: dict[str, Tensors]) -> None:
        tensors = {f"{group}/{name}": value for group, members in groups.items() for name, value in members.items()}
        save_tensors(self.path, tensors, {"fingerprint": self.fingerprint, "progress": json.dumps(asdict(progress))})

    def is_resumable(self, *, overwrite: bool) -> bool:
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

    def load(self) -> tuple[TrainingState, dict[str, Tensors]]:
        groups: dict[str, Tensors] = {}
        for key, value in load_file(self.path).items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = value.clone()  # the loaded tensor maps a file that will be replaced
        return TrainingState(**json.loads(self._metadata()["progress"])), groups

    def _metadata(self) -> dict[str, str]:
        """Return the file's metadata, or nothing if the file is damaged."""
        try:
            if is_damaged(self.path):
                return {}
            with safe_open(self.path, "pt") as file:
                return file.metadata() or {}
        except SafetensorError:
            return {}


@dataclass(frozen=True)
class Budget:
    """The run ends at whichever limit comes first."""

    steps: int
    epoch_steps: int
    seconds: float
    started: float
    """On the monotonic clock. Reading the data counts against the budget too."""
    further_validations: int = 0
    """Time kept back for whatever else is measured on the trained model."""


class Trainer:
    def __init__(
        self,
        network: nn.Module,
        batches: Dataset[Any],
        loss: Callable[[nn.Module, Any], torch.Tensor],
        validate: Callable[[nn.Module], float],
        settings: Optimisation,
        device: torch.device,
        seed: int,
    ) -> None:
        """`batches[step]` is a whole batch. `validate` gives a score for which lower is better."""
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.batches, self.loss, self.validate = batches, loss, validate
        self.settings, self.device, self.seed = settings, device, seed
        self.scored = copy.deepcopy(network).eval() if settings.averages_weights else network
        # Views of tensors that are only ever updated in place, so they are gathered once and not at every step.
        self._averaged = list(zip(_changing(self.scored).values(), _changing(network).values(), strict=True))
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        hidden = hidden_weights(network) if settings.orthogonalises else []
        others = [p for p in self.parameters if all(p is not weight for weight in hidden)]
        groups = [
            {"params": [p for p in others if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in others if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(groups, settings.learning_rate, settings.betas, fused=True)
        if device.type == "cpu":
            # At each step Adam asks any listed GPU whether it records a graph, which fails on one that is full or busy.
            self.optimiser._accelerator_graph_capture_health_check = lambda: None  # type: ignore[method-assign]
        self.optimisers = [
            self.optimiser,
            *([Muon(hidden, settings.learning_rate, settings.weight_decay)] if hidden else []),
        ]
        self._states = {
            id(p): each.state for each in self.optimisers for group in each.param_groups for p in group["params"]
        }
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            self.optimiser, factor=0.5, patience=_PLATEAU_PATIENCE
        )
        self.progress = TrainingState(learning_rate=settings.learning_rate)
        self.share = 0.0  # of the budget, as the current step began
        self.best: Tensors = {}
        self.shared: nn.Module = network
        if distributed.world_size() > 1:
            # Some weights are never used, such as a class token's under a dense head, and always the same ones.
            self.shared = nn.parallel.DistributedDataParallel(network, static_graph=True)

    def run(self, budget: Budget, checkpoint: Checkpoint, *, resume: bool, reads_ahead: bool = True) -> TrainingState:
        """Train, and leave the weights that validation chose in the network. SIGTERM saves the state and exits."""
        if resume:
            self._restore(checkpoint)
        progress = self.progress
        origin = budget.started - progress.seconds
        # The schedule starts when training does, however long the data took to read.
        setup = 0.0 if resume else _agreed(time.monotonic() - origin)[0]
        next_save, validated = time.monotonic() + CHECKPOINT_SECONDS, -math.inf
        precision = choose_precision(self.device, training=True)
        share, loading, stepping = self._share(budget, setup), 0.0, 0.0
        with (
            progress_bar(None if distributed.rank() else "Training") as report,
            torch.backends.cudnn.flags(enabled=True, deterministic=True),
            _noting_termination() as terminated,
            closing(self._batches(budget.steps, reads_ahead)) as batches,
        ):
            asked = time.monotonic()
            for batch in batches:
                loading += time.monotonic() - asked
                self._step(batch, share, precision)
                stepping += time.monotonic() - asked
                progress.seconds, stopped = _agreed(time.monotonic() - origin, terminated.is_set())
                report(share := self._share(budget, setup))
                if self.settings.anneals:
                    is_cheap = progress.seconds - validated > _TRAINING_PER_VALIDATION * progress.validation_seconds
                    due = int(share * _VALIDATIONS) > progress.validations and (is_cheap or math.isinf(budget.seconds))
                else:
                    due = progress.step % budget.epoch_steps == 0
                if due or share >= 1:
                    self._validate()
                    validated = progress.seconds
                    progress.validations = max(progress.validations + 1, int(share * _VALIDATIONS))
                if share >= 1 or (not self.settings.anneals and progress.stale_validations >= _STOP_PATIENCE):
                    break
                if ((now := time.monotonic()) >= next_save or stopped) and distributed.rank() == 0:
                    self._save(checkpoint)
                    next_save = time.monotonic() + CHECKPOINT_SECONDS * max(1, 3 * (time.monotonic() - now))
                if stopped:
                    raise SystemExit(128 + signal.SIGTERM)
                asked = time.monotonic()
        progress.loading_share = loading / stepping if stepping else 0.0
        self.network.load_state_dict(self.best, strict=False)
        self.network.eval()
        return progress

    def _share(self, budget: Budget, setup: float) -> float:
        """How much of the budget is spent, keeping time back for the last validation and for saving."""
        validating = (_CLOSING_VALIDATIONS + budget.further_validations) * self.progress.validation_seconds
        available = budget.seconds - setup - _CLOSING_SECONDS - validating
        by_clock = max(self.progress.seconds - setup, 0) / available if available > 0 else 1.0
        return min(max(self.progress.step / budget.steps, by_clock), 1.0)

    def _batches(self, steps: int, ahead: bool) -> Generator[Any]:
        """Threads, since a DataLoader's workers die of a scheduler's SIGTERM before the checkpoint is saved."""
        left, threads = range(self.progress.step, steps), _readers(self.device) if ahead else 0
        draw = self.batches.__getitem__
        yield from run_blocks(draw, left, threads=threads) if threads else map(draw, left)

    def _step(self, batch: Any, share: float, precision: torch.dtype) -> None:
        progress, self.share = self.progress, share
        if self.settings.anneals:
            warm = min(share / self.settings.warm_up + 0.02, 1)
            progress.learning_rate = self.settings.learning_rate * warm * (1 + math.cos(math.pi * share)) / 2
        for group in (group for each in self.optimisers for group in each.param_groups):
            group["lr"] = progress.learning_rate
        # Dropout draws from the device's generator. Seeding every device's is slow where there is none.
        reseed = torch.default_generator.manual_seed if self.device.type == "cpu" else torch.manual_seed
        reseed((self.seed * 1_000_003 + progress.step) * distributed.world_size() + distributed.rank())
        with autocast(self.device, precision):
            loss = self.loss(self.shared.train(), batch)
        self.network.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.parameters, self.settings.clip) if self.settings.clip else 0
        self._require_finite((loss + norm).item())
        for optimiser in self.optimisers:
            optimiser.step()
        progress.step += 1
        if self.scored is not self.network:
            pull = min(1 / (_AVERAGED_SHARE * progress.step), 1.0)
            for average, value in self._averaged:
                average.lerp_(value, pull) if value.is_floating_point() else average.copy_(value)

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise LandgaugeError(
                f"Training diverged at step {self.progress.step}. Any checkpoint is kept as it was before. "
                "Try a lower --learning-rate."
            )

    def _validate(self) -> None:
        progress, started = self.progress, time.monotonic()
        (score,) = _agreed(self.validate(self.scored.eval()))  # each process has its own batch norm
        self._require_finite(score)
        progress.stale_validations += 1
        if score < progress.best_score + self.settings.tolerance * abs(score) or not self.best:
            progress.best_score, progress.best_step = min(score, progress.best_score), progress.step
            progress.stale_validations = 0
            self.best = {name: value.clone() for name, value in _changing(self.scored).items()}
        if not self.settings.anneals:
            self.plateau.step(score)
            progress.plateau, progress.learning_rate = self.plateau.state_dict(), self.optimiser.param_groups[0]["lr"]
        progress.validation_seconds = _agreed(time.monotonic() - started)[0]

    def _save(self, checkpoint: Checkpoint) -> None:
        moments = {
            f"{position}/{name}": value
            for position, parameter in enumerate(self.parameters)
            for name, value in self._states[id(parameter)][parameter].items()
        }
        groups = {"network": _changing(self.network), "moments": moments, "best": self.best}
        checkpoint.save(
            self.progress, groups | ({} if self.scored is self.network else {"average": _changing(self.scored)})
        )

    def _restore(self, checkpoint: Checkpoint) -> None:
        self.progress, groups = checkpoint.load()
        self.network.load_state_dict(groups["network"], strict=False)
        self.scored.load_state_dict(groups.get("average", {}), strict=False)
        self.best = groups.get("best", {})
        self.plateau.load_state_dict(self.progress.plateau)
        for key, value in groups["moments"].items():
            position, name = key.split("/")
            parameter = self.parameters[int(position)]
            # The fused optimiser needs its moments laid out in memory as the parameter is.
            moment = torch.empty_like(parameter).copy_(value) if value.ndim else value.to(self.device)
            self._states[id(parameter)][parameter][name] = moment


def _readers(device: torch.device) -> int:
    """On a CPU they would only take cores from the network."""
    return 0 if device.type == "cpu" else min(torch.get_num_threads() - 1, _MAX_READERS)


def _agreed(*values: float) -> list[float]:
    """The mean over the processes, so that all of them take the same decisions."""
    return (distributed.all_reduce_array([float(value) for value in values]) / distributed.world_size()).tolist()


@contextmanager
def _noting_termination() -> Iterator[threading.Event]:
    terminated, is_main = threading.Event(), threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, lambda *_: terminated.set()) if is_main else None
    try:
        yield terminated
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)  # None stands for one set outside Python


def _changing(network: nn.Module) -> Tensors:
    """The weights and running statistics that training alters."""
    state = network.state_dict(keep_vars=True)
    return {
        name: value.detach()
        for name, value in state.items()
        if value.requires_grad or not isinstance(value, nn.Parameter)
    }
