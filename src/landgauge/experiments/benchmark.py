"""The `benchmark` command: it runs a plan's comparisons and writes their tables."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.experiments.plan import read_plan
from landgauge.options.per_command import BenchmarkOptions
from landgauge.outputs import check_output, write_whole
from landgauge.results import BenchmarkResult
from landgauge.tables import as_csv

_FILES = {"markdown": "results.md", "csv": "results.csv", "runs_csv": "runs.csv"}


def run_benchmark(options: BenchmarkOptions) -> BenchmarkResult:
    """Run what the plan still lacks, and write the tables of all that has finished."""
    shard, shards = _parse_shard(options.shard)
    plan = read_plan(parsing.path(options.plan))

    from landgauge.experiments import score_tables
    from landgauge.experiments.cache_keys import locked, trial_keys
    from landgauge.experiments.runner import Runner, Runs
    from landgauge.experiments.trials import expand_trials
    from landgauge.models.device import choose_device

    notes: list[str] = []
    choose_device(options.device, notes)
    trials = expand_trials(plan)
    folder = parsing.path(options.output)
    files = {role: folder / name for role, name in _FILES.items()}
    records = folder / "runs"
    for path in files.values():
        if path.exists() and not records.is_dir():
            raise LandgaugeError(f"{path} exists, and no benchmark's runs lie beside it. Give -o another folder.")
    check_output(records / "checksums.json", overwrite=True)

    runs = Runs(records, trial_keys(trials, records / "checksums.json"))
    runner = Runner(runs, options.device)
    for trial, seeds in islice(runs.jobs(), shard - 1, None, shards):
        runner.complete(trial, seeds)

    with locked(records / "tables"):  # so that the last shard to write has seen the most
        summary = score_tables.summary_rows(runs)
        rows = score_tables.run_rows(runs)
        write_whole(files["markdown"], score_tables.markdown(plan.title, runs, summary).encode())
        write_whole(files["csv"], _csv(summary))
        write_whole(files["runs_csv"], _csv(rows))
        failed = score_tables.failures(runs)
        unfinished = score_tables.unfinished(runs)
    if unfinished:
        notes.append(f"{len(unfinished)} of the {len(trials)} trials wait for other shards.")
    return {
        "markdown": str(files["markdown"]),
        "csv": str(files["csv"]),
        "runs_csv": str(files["runs_csv"]),
        "tables": score_tables.as_markdown_tables(summary),
        "results": summary,
        "runs": rows,
        "trained": runner.trained,
        "failed": failed,
        "unfinished": unfinished,
        "notes": notes,
    }


def _parse_shard(shard: str) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d{1,6})/(\d{1,6})", str(shard).strip())
    if not (parts and 1 <= int(parts[1]) <= int(parts[2])):
        raise LandgaugeError(f"--shard is {shard!r}. Write I/N with I from 1 to N, as in 2/4.")
    return int(parts[1]), int(parts[2])


def _csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    cells = [{key: str(value) if isinstance(value, int) else value for key, value in row.items()} for row in rows]
    return as_csv(cells) if rows else b""
