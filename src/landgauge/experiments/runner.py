"""MERGED: rewrite this docstring.

What a height model costs to run: the time and memory of one image, as in the paper's table V.

Running trials. Each run leaves a small record under its key, and nothing that has one is done again.
"""

import errno
import inspect
import json
import statistics
import sys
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
from landgauge.experiments.plan import Command, Settings, Trial
from landgauge.height.predict import Predictor
from landgauge.models.device import autocast
from landgauge.models.spec import checksum
from landgauge.models.storage import load_model, load_series_model
from landgauge.outputs import write_whole
from landgauge.raster.grid import round_up
from landgauge.temporal.scoring import deciding_score

_SIDE, _PASSES = 224, 5
Record = dict[str, Any]
LOWER_IS_BETTER = ("mae", "nmae", "rmse", "bias", "parameters", "seconds", "inference_seconds", "memory_mb")


def inference_cost(model: Path, device: str | None, precision: str | None) -> dict[str, float]:
    """A network of one window size takes an image of that size. Memory is the weights and the peak of other tensors."""
    predictor = Predictor.load(model, None, device, precision)
    windowed, tiling = predictor.network, predictor.description.tiling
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
    held = sum(tensor.nbytes for tensor in chain(windowed.network.parameters(), windowed.network.buffers()))
    return {"inference_seconds": seconds, "memory_mb": (held + peak) / 1e6, "image_side": side}


@dataclass(frozen=True)
class Run:
    trial: Trial
    rate: float | None
    seed: int
    path: Path
    """Of its record."""

    @property
    def model(self) -> Path:
        return self.path.with_suffix(".safetensors")

    def record(self) -> Record:
        """Empty until the run has trained or failed."""
        try:
            return json.loads(self.path.read_bytes())
        except FileNotFoundError, ValueError:
            return {}

    def __str__(self) -> str:
        return f"{self.trial}, seed {self.seed}" + (f", rate {self.rate:g}" if self.rate else "")


def criterion(trial: Trial) -> str:
    return deciding_score(trial.kind, paper=trial.paper)


@dataclass(frozen=True)
class Runs:
    folder: Path
    keys: Mapping[Trial, str]

    def sweep(self, trial: Trial) -> list[Run]:
        return [self._run(trial, rate, trial.seeds[0]) for rate in trial.rates]

    def chosen(self, trial: Trial) -> list[Run]:
        """One for each seed at the rate that validated best; none while the sweep is unfinished."""
        rate = trial.rates[0]
        if trial.rates[1:]:
            records = {run.rate: run.record() for run in self.sweep(trial)}
            scores = {at: each["validation"][criterion(trial)] for at, each in records.items() if "validation" in each}
            if not (scores and all(records.values())):
                return []
            rate = (min if criterion(trial) in LOWER_IS_BETTER else max)(scores, key=scores.__getitem__)
        return [self._run(trial, rate, seed) for seed in trial.seeds]

    def every(self, trial: Trial) -> list[Run]:
        return list(dict.fromkeys(self.sweep(trial) + self.chosen(trial)))

    def shares(self) -> Iterator[tuple[Trial, list[int]]]:
        """What shards divide. The seeds of a sweep stay together, since they wait for its choice."""
        for trial in self.keys:
            yield from [(trial, trial.seeds)] if trial.rates[1:] else ((trial, [seed]) for seed in trial.seeds)

    def _run(self, trial: Trial, rate: float | None, seed: int) -> Run:
        return Run(trial, rate, seed, self.folder / f"{digest(self.keys[trial], rate, seed)[:20]}.json")


@dataclass
class Runner:
    runs: Runs
    train: Command
    evaluate: Command
    device: str | None
    trained: int = 0

    def complete(self, trial: Trial, seeds: list[int]) -> None:
        for run in self.runs.sweep(trial) if trial.rates[1:] else ():
            self._advance(run, "validation", self._train)
        for run in self.runs.chosen(trial):
            if run.seed in seeds and self._advance(run, "validation", self._train):
                self._advance(run, "test", self._test)

    def _advance(self, run: Run, part: str, step: Callable[[Run], Record]) -> bool:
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
                    record["error"] = str(error) if isinstance(error, LandgaugeError) else repr(error)
                write_whole(run.path, json.dumps({"run": str(run), **record}, indent=1).encode())
        return part in record

    def _train(self, run: Run) -> Record:
        if sys.stderr.isatty():
            print(run, file=sys.stderr)
        settings = run.trial.settings | {"seed": run.seed, "learning_rate": run.rate}
        result = self._call(self.train, settings | {"output": run.model, "overwrite": True})
        self.trained += 1
        task = run.trial.task
        network, description = load_series_model(run.model) if task else load_model(run.model)
        start = result["start"] if task else "published weights" if description.training["pretrained"] else "scratch"
        return {
            "validation": result["validation"][task.description.name] if task else _headline(result["validation"]),
            "backbone": result["backbone"] if task else description.model_dump()["architecture"]["backbone"],
            "weights": _weights(settings, start),
            "parameters": sum(parameter.numel() for parameter in network.parameters()),
            **{key: result.get(key) for key in ("temporal", "steps", "seconds", "notes")},
        }

    def _test(self, run: Run) -> Record:
        again = {} if run.model.exists() else self._train(run)
        settings = run.trial.settings | {"model": run.model}
        if run.trial.task:
            result = self._call(self.evaluate, settings)
            scores = dict(zip(result["splits"], result["metrics"].values(), strict=True))
        else:
            result = self._call(
                self.evaluate, settings | {key: settings.get(f"test_{key}") for key in ("image", "height")}
            )
            scores = {"test": _headline(result["metrics"])}
            again |= {"variables": result["metrics"], "height_classes": result["height_classes"]}
            again |= inference_cost(run.model, self.device, run.trial.settings.get("precision"))
        return again | {"test": scores, "overlap": result.get("overlap", {}), "test_notes": result["notes"]}

    def _call(self, command: Command, settings: Settings) -> Record:
        taken = inspect.signature(command).parameters
        return command(**{key: value for key, value in settings.items() if key in taken}, device=self.device)


def _headline(metrics: Record) -> Record:
    """Height's scores, or those of the first variable of a model without it."""
    return metrics.get("height") or next(iter(metrics.values()))


def _weights(settings: Settings, start: str) -> str:
    source = settings.get("encoder") or settings.get("from_") or settings.get("weights")
    if isinstance(source, Path):
        return f"{source.name} (SHA-256 {checksum(source)[:12]})"
    return source or start
