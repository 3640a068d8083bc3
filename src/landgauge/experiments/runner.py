"""Running trials. Each run leaves a small record under its key, and nothing that has one is done again."""

import errno
import json
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from landgauge.errors import LandgaugeError
from landgauge.experiments.cache_keys import digest, locked
from landgauge.experiments.plan import PlanSettings
from landgauge.experiments.trials import Trial
from landgauge.height.evaluate import evaluate_height_model
from landgauge.height.predict import Predictor
from landgauge.height.train import train_height_model
from landgauge.models.device import autocast
from landgauge.models.spec import checksum
from landgauge.models.storage import load_network
from landgauge.outputs import write_whole
from landgauge.raster.grid import round_up
from landgauge.temporal.commands import evaluate_task_model, train_on_task
from landgauge.training.recipes import TEMPORAL_RECIPES

_logger = logging.getLogger(__name__)

_SIDE = 224
_PASSES = 5
RunRecord = dict[str, Any]
LOWER_IS_BETTER = ("mae", "nmae", "rmse", "bias", "parameters", "seconds", "inference_seconds", "memory_mb")


@dataclass(frozen=True)
class Run:
    """One training of a trial, at one learning rate and seed."""

    trial: Trial
    rate: float | None
    seed: int
    path: Path
    """The file of its record."""

    @property
    def model(self) -> Path:
        return self.path.with_suffix(".safetensors")

    def record(self) -> RunRecord:
        """Return what the run has found, which is nothing until it has trained or failed."""
        try:
            return json.loads(self.path.read_bytes())
        except FileNotFoundError, ValueError:
            return {}

    def __str__(self) -> str:
        return f"{self.trial}, seed {self.seed}" + (f", rate {self.rate:g}" if self.rate else "")


def criterion(trial: Trial) -> str:
    """Return the validation score by which a trial's learning rate is chosen."""
    return TEMPORAL_RECIPES[trial.preset].monitored_metric(trial.kind)


@dataclass(frozen=True)
class Runs:
    """The runs of a plan's trials, filed in one folder."""

    folder: Path
    keys: Mapping[Trial, str]

    def sweep(self, trial: Trial) -> list[Run]:
        """Return a run for each learning rate, with the first seed."""
        return [self._run(trial, rate, trial.seeds[0]) for rate in trial.rates]

    def chosen(self, trial: Trial) -> list[Run]:
        """Return a run for each seed at the rate that validated best, or none while the sweep is unfinished."""
        rate = trial.rates[0]
        if trial.sweeps_rates:
            records = {run.rate: run.record() for run in self.sweep(trial)}
            scores = {at: each["validation"][criterion(trial)] for at, each in records.items() if "validation" in each}
            if not (scores and all(records.values())):
                return []
            best = min if criterion(trial) in LOWER_IS_BETTER else max
            rate = best(scores, key=scores.__getitem__)
        return [self._run(trial, rate, seed) for seed in trial.seeds]

    def every(self, trial: Trial) -> list[Run]:
        """Return the runs of the sweep and those of the chosen rate."""
        return list(dict.fromkeys(self.sweep(trial) + self.chosen(trial)))

    def jobs(self) -> Iterator[tuple[Trial, list[int]]]:
        """Yield the pieces of work that shards divide. The seeds of a sweep stay together, since they wait for it."""
        for trial in self.keys:
            if trial.sweeps_rates:
                yield trial, trial.seeds
            else:
                yield from ((trial, [seed]) for seed in trial.seeds)

    def _run(self, trial: Trial, rate: float | None, seed: int) -> Run:
        return Run(trial, rate, seed, self.folder / f"{digest(self.keys[trial], rate, seed)[:20]}.json")


@dataclass
class Runner:
    """Trains and tests runs, and counts the models that it trained."""

    runs: Runs
    device: str | torch.device | None
    trained: int = 0

    def complete(self, trial: Trial, seeds: list[int]) -> None:
        """Finish a trial's sweep, then train and test these seeds at the chosen rate."""
        if trial.sweeps_rates:
            for run in self.runs.sweep(trial):
                self._advance(run, "validation", self._train)
        for run in self.runs.chosen(trial):
            if run.seed in seeds and self._advance(run, "validation", self._train):
                self._advance(run, "test", self._test)

    def _advance(self, run: Run, part: str, step: Callable[[Run], RunRecord]) -> bool:
        """Add a part to the run's record, or else the error, which the next attempt clears."""
        with locked(run.path):
            record = run.record()
            if part not in record:
                record.pop("error", None)
                try:
                    record |= step(run)
                except Exception as error:  # a plug-in's fault, or a full GPU, must not cost the other runs
                    if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                        raise  # each of them would train, and then fail in the same way
                    record["error"] = error.message if isinstance(error, LandgaugeError) else repr(error)
                write_whole(run.path, json.dumps({"run": str(run), **record}, indent=1).encode())
        return part in record

    def _train(self, run: Run) -> RunRecord:
        _logger.info("Training %s.", run)
        task = run.trial.task
        options = run.trial.train_options(
            output=run.model, seed=run.seed, learning_rate=run.rate, device=self.device, overwrite=True
        )
        result: Mapping[str, Any] = train_on_task(options) if task else train_height_model(options)
        self.trained += 1
        network, spec = load_network(run.model)
        if task:
            validation = result["validation"][task.description.name]
            backbone = result["backbone"]
            start = result["start"]
        else:
            validation = _headline(result["validation"])
            backbone = spec.model_dump()["architecture"]["backbone"]
            start = "published weights" if spec.training["pretrained"] else "scratch"
        return {
            "validation": validation,
            "backbone": backbone,
            "weights": _weights(run.trial.settings, start),
            "parameters": sum(parameter.numel() for parameter in network.parameters()),
            **{key: result.get(key) for key in ("temporal", "steps", "seconds", "notes")},
        }

    def _test(self, run: Run) -> RunRecord:
        record = {} if run.model.exists() else self._train(run)
        options = run.trial.evaluate_options(model=run.model, device=self.device)
        result: Mapping[str, Any]
        scores: dict[str, Any]
        if run.trial.task:
            result = evaluate_task_model(options)
            scores = dict(zip(result["splits"], result["metrics"].values(), strict=True))
        else:
            result = evaluate_height_model(options)
            scores = {"test": _headline(result["metrics"])}
            record |= {"variables": result["metrics"], "height_classes": result["height_classes"]}
            record |= _inference_cost(run.model, self.device, options.precision)
        return record | {"test": scores, "overlap": result.get("overlap", {}), "test_notes": result["notes"]}


def _headline(metrics: RunRecord) -> RunRecord:
    """Return height's scores, or those of the first variable of a model without it."""
    return metrics.get("height") or next(iter(metrics.values()))


def _weights(settings: PlanSettings, start: str) -> str:
    source = settings.get("encoder") or settings.get("from_") or settings.get("weights")
    if isinstance(source, Path):
        return f"{source.name} (SHA-256 {checksum(source)[:12]})"
    return source or start


def _inference_cost(model: Path, device: str | torch.device | None, precision: str | None) -> dict[str, float]:
    """Measure the time and memory of one image, as in SatelliteCalculator's table V.

    A network of one window size takes an image of that size. Memory is the weights and the peak of other tensors.
    """
    predictor = Predictor.load(model, None, device, precision)
    windowed = predictor.network
    tiling = predictor.description.tiling
    side = tiling.stride + 2 * tiling.margin if tiling.fixed else round_up(_SIDE, tiling.stride)
    image = torch.zeros(1, predictor.description.architecture.input_layers, side, side, device=windowed.device)

    @torch.inference_mode()
    def timed() -> float:
        started = time.perf_counter()
        with autocast(windowed.device, windowed.precision):
            for layer in windowed.network(image).values():
                layer.cpu()  # waits for a GPU
        return time.perf_counter() - started

    seconds = statistics.median(timed() for _ in range(_PASSES))
    if windowed.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(windowed.device)
        before = torch.cuda.memory_allocated(windowed.device)
        timed()
        peak = torch.cuda.max_memory_allocated(windowed.device) - before
    else:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as recorded:
            timed()
        events = sorted(recorded.events(), key=lambda event: event.time_range.start)
        peak = max(accumulate(event.self_cpu_memory_usage for event in events))
    weights = sum(tensor.nbytes for tensor in chain(windowed.network.parameters(), windowed.network.buffers()))
    return {"inference_seconds": seconds, "memory_mb": (weights + peak) / 1e6, "image_side": side}
