"""`landgauge benchmark`."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.experiments.cache_keys import locked
from landgauge.experiments.plan import error_context, read_plan
from landgauge.options.declaration import names_in
from landgauge.options.per_command import BenchmarkOptions, EvaluateOptions, TrainOptions
from landgauge.outputs import check_output, write_whole
from landgauge.tables import as_csv

_FILES = {"markdown": "results.md", "csv": "results.csv", "runs_csv": "runs.csv"}


def run_benchmark(options: BenchmarkOptions) -> dict[str, Any]:
    """Run a plan's comparisons and write their tables. Repeat the call to resume. `failed` lists the runs that did."""
    place, count = _parse_shard(options.shard)
    stated = read_plan(parsing.path(options.plan), (TrainOptions, EvaluateOptions))

    from landgauge.experiments import score_tables
    from landgauge.experiments.cache_keys import trial_keys
    from landgauge.experiments.plan import expand_trials
    from landgauge.experiments.runner import Runner, Runs
    from landgauge.models.device import choose_device

    notes: list[str] = []
    choose_device(options.device, notes)
    trials = expand_trials(stated)
    for trial in trials:
        with error_context(stated.path, trial):
            for group, unused in ((TrainOptions, "output"), (EvaluateOptions, "model")):
                group(
                    **{name: value for name, value in trial.settings.items() if name in names_in(group)} | {unused: ""}
                )
    folder = parsing.path(options.output)
    files, records = {role: folder / name for role, name in _FILES.items()}, folder / "runs"
    for path in files.values():
        if path.exists() and not records.is_dir():
            raise LandgaugeError(f"{path} exists, and no benchmark's runs lie beside it. Give -o another folder.")
    check_output(records / "checksums.json", overwrite=True)

    runs = Runs(records, trial_keys(trials, records / "checksums.json"))
    runner = Runner(runs, _train, _evaluate, options.device)
    for trial, seeds in islice(runs.shares(), place - 1, None, count):
        runner.complete(trial, seeds)

    with locked(records / "tables"):  # so that the last shard to write has seen the most
        summary, rows = score_tables.summary_rows(runs), score_tables.run_rows(runs)
        write_whole(files["markdown"], score_tables.markdown(stated.title, runs, summary).encode())
        write_whole(files["csv"], _csv(summary))
        write_whole(files["runs_csv"], _csv(rows))
        failed, unfinished = score_tables.failures(runs), score_tables.unfinished(runs)
    if unfinished:
        notes.append(f"{len(unfinished)} of the {len(trials)} trials wait for other shards.")
    return {
        **{role: str(path) for role, path in files.items()},
        "tables": score_tables.score_tables(summary),
        "results": summary,
        "runs": rows,
        "trained": runner.trained,
        "failed": failed,
        "unfinished": unfinished,
        "notes": notes,
    }


def _train(**settings: Any) -> dict[str, Any]:
    from landgauge.height.train import train_height_model
    from landgauge.temporal.finetune import train_on_task

    options = TrainOptions(**settings)
    return train_on_task(options) if options.task else train_height_model(options)


def _evaluate(model: parsing.SomePath, **settings: Any) -> dict[str, Any]:
    from landgauge.height.evaluate import evaluate_height_model
    from landgauge.temporal.scoring import evaluate_task_model

    options = EvaluateOptions(model, **settings)
    return evaluate_task_model(options) if options.task else evaluate_height_model(options)


def _parse_shard(shard: str) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d{1,6})/(\d{1,6})", str(shard).strip())
    if not (parts and 1 <= int(parts[1]) <= int(parts[2])):
        raise LandgaugeError(f"--shard is {shard!r}. Write I/N with I from 1 to N, as in 2/4.")
    return int(parts[1]), int(parts[2])


def _csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    cells = [{key: str(value) if isinstance(value, int) else value for key, value in row.items()} for row in rows]
    return as_csv(cells) if rows else b""
