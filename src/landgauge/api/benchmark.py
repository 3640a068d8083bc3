"""`landgauge benchmark`."""

import inspect
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from landgauge import parsing
from landgauge.api.evaluate import evaluate
from landgauge.api.inputs import require_one_subject
from landgauge.api.train import train
from landgauge.errors import LandgaugeError
from landgauge.outputs import check_output, write_whole
from landgauge.reporting.tables import as_csv
from landgauge.training.plans.locks import locked
from landgauge.training.plans.plan import read_plan, within

_FILES = {"markdown": "results.md", "csv": "results.csv", "runs_csv": "runs.csv"}
_ONLY_WITH_TASK = ("archive", "encoder", "split")


def benchmark(
    plan: parsing.SomePath, output: parsing.SomePath, *, shard: str = "1/1", device: str | None = None
) -> dict[str, Any]:
    """Run a plan's comparisons and write their tables. Repeat the call to resume. `failed` lists the runs that did."""
    place, count = _parse_shard(shard)
    stated = read_plan(parsing.path(plan), (train, evaluate))

    from landgauge.models.hardware import choose_device
    from landgauge.training.plans import tables
    from landgauge.training.plans.keys import trial_keys
    from landgauge.training.plans.runs import Runner, Runs
    from landgauge.training.plans.trials import spread

    notes: list[str] = []
    choose_device(device, notes)
    trials = spread(stated)
    for trial in trials:
        with within(stated.path, trial):
            for command in (train, evaluate):
                defaults = {name: each.default for name, each in inspect.signature(command).parameters.items()}
                require_one_subject(command, defaults | trial.settings, _ONLY_WITH_TASK)
    folder = parsing.path(output)
    files, records = {role: folder / name for role, name in _FILES.items()}, folder / "runs"
    for path in files.values():
        if path.exists() and not records.is_dir():
            raise LandgaugeError(f"{path} exists, and no benchmark's runs lie beside it. Give -o another folder.")
    check_output(records / "checksums.json", overwrite=True)

    runs = Runs(records, trial_keys(trials, records / "checksums.json"))
    runner = Runner(runs, train, evaluate, device)
    for trial, seeds in islice(runs.shares(), place - 1, None, count):
        runner.complete(trial, seeds)

    with locked(records / "tables"):  # so that the last shard to write has seen the most
        summary, rows = tables.summary_rows(runs), tables.run_rows(runs)
        write_whole(files["markdown"], tables.markdown(stated.title, runs, summary).encode())
        write_whole(files["csv"], _csv(summary))
        write_whole(files["runs_csv"], _csv(rows))
        failed, unfinished = tables.failures(runs), tables.unfinished(runs)
    if unfinished:
        notes.append(f"{len(unfinished)} of the {len(trials)} trials wait for other shards.")
    return {
        **{role: str(path) for role, path in files.items()},
        "tables": tables.score_tables(summary),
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
