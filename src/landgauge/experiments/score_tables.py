"""What a plan's runs have found so far, as rows and as Markdown tables shaped like the papers'."""

import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from landgauge.experiments.runner import LOWER_IS_BETTER, RunRecord, Runs, criterion
from landgauge.experiments.trials import TASK_RATES, Trial
from landgauge.models.spec import read_spec

_BACKBONES = ("spectralvit-base", "lessvit-base")
_PUBLISHED = tuple(name + size for name in ("dofa", "satmae", "dinov3", "hypersigma") for size in ("", "-base"))
_FRAMES = {"short": (1, 4), "long": (2, 4, 8)}
_RECIPE = ("epochs", "steps", "minutes", "batch_size")
ScoreRow = dict[str, Any]
_SHOWN = {
    "segmentation": ("miou",),
    "multilabel": ("map",),
    "change": ("miou", "f1"),
    "regression": ("mae",),
    "height": ("mae", "parameters", "seconds"),
}
_METRICS = {  # title, factor, decimals
    "miou": ("mIoU", 100, 2),
    "map": ("mAP", 100, 2),
    "f1": ("F1", 100, 2),
    "mae": ("MAE", 1, 3),
    "nmae": ("nMAE (%)", 1, 1),
    "rmse": ("RMSE", 1, 3),
    "bias": ("bias", 1, 3),
    "iou": ("IoU (%)", 1, 1),
    "r2": ("R²", 1, 3),
    "psnr": ("PSNR", 1, 2),
    "inference_seconds": ("seconds an image", 1, 3),
    "memory_mb": ("memory (MB)", 1, 0),
    "parameters": ("parameters (M)", 1e-6, 2),
    "seconds": ("seconds", 1, 0),
}
_SPLITS = {
    "test": "ID",
    "ood_temp_test": "T-OOD",
    "ood_space_test": "S-OOD",
    "ood_all_test": "ST-OOD",
    "ood_test": "OOD",
}
_SCORES = ("miou", "f1", "accuracy", "map", "micro_map", "mae", "rmse", "bias", "r2")
_LEGEND = (
    "Test scores: the mean ± the standard deviation over seeds, with mIoU, mAP and F1 in percent. The best of a "
    "column is bold, and ↓ marks a score that more frames made worse. [1/3] says that one seed of three has finished."
)


def run_rows(runs: Runs) -> list[ScoreRow]:
    """Return a row for each test split of each run. A rate that was not chosen shows no test score."""
    rows = []
    for trial in runs.keys:
        chosen = runs.chosen(trial)
        for run in runs.every(trial):
            record = run.record()
            tested = record.get("test") if run in chosen else None
            for split, scores in (tested or {None: {}}).items():
                rows.append(
                    {
                        **_naming(trial),
                        "learning_rate": run.rate,
                        "seed": run.seed,
                        "state": _state(record, is_tested=bool(tested)),
                        "criterion": criterion(trial),
                        "validation": record.get("validation", {}).get(criterion(trial)),
                        "split": split,
                        **{name: scores.get(name) for name in _SCORES},
                        "pretraining_overlap": _overlap(record, split),
                        **{key: record.get(key) for key in ("backbone", "weights", "parameters", "steps", "seconds")},
                        "file": f"{runs.folder.name}/{run.model.name}",
                        "error": record.get("error"),
                    }
                )
    return rows


def _state(record: RunRecord, *, is_tested: bool) -> str:
    if "error" in record:
        return "failed"
    if is_tested:
        return "tested"
    return "validated" if record else "waiting"


def _tested_records(runs: Runs, trial: Trial) -> list[RunRecord]:
    records = [run.record() for run in runs.chosen(trial)]
    return [record for record in records if "test" in record]


def summary_rows(runs: Runs) -> list[ScoreRow]:
    """Return a row for each metric of each test split of each trial, over the seeds that have finished."""
    rows = []
    for trial in runs.keys:
        records = _tested_records(runs, trial)
        if not records:
            continue
        rate = runs.chosen(trial)[0].rate
        metrics = trial.metrics or _SHOWN[trial.kind]
        for split, variable, metric in product(records[0]["test"], trial.scored or [""], metrics):
            values = _values_by_seed(records, split, variable, metric)
            if not values:
                continue
            rows.append(
                {
                    **_naming(trial),
                    "table": f"{trial.table} {variable}".strip(),
                    "label": trial.label,
                    "split": split,
                    "metric": metric,
                    "mean": statistics.fmean(values),
                    "sd": statistics.stdev(values) if len(values) > 1 else None,
                    "seeds": len(values),
                    "planned_seeds": len(trial.seeds),
                    "learning_rate": rate,
                    "pretraining_overlap": _overlap(records[0], split),
                    "weights": records[0]["weights"],
                    "departures": " ".join(_departures(trial, records[0])),
                }
            )
    return rows


def _values_by_seed(records: Sequence[RunRecord], split: str, variable: str, metric: str) -> list[float]:
    """Return a score or a cost from each record, or nothing if the model does not predict the variable."""
    values = []
    for record in records:
        scores = record["variables"].get(variable) if variable else record["test"][split]
        if not scores:
            return []
        values.append(scores.get(metric, record.get(metric)))
    return [value for value in values if value is not None]


def failures(runs: Runs) -> list[str]:
    """Return the error of each failed run."""
    found = ((run, run.record().get("error")) for trial in runs.keys for run in runs.every(trial))
    return [f"{run}: {error}" for run, error in found if error]


def unfinished(runs: Runs) -> list[str]:
    """Return the trials that more work would add to."""

    def is_open(trial: Trial) -> bool:
        untested = [run for run in runs.chosen(trial) if not run.record().keys() & {"test", "error"}]
        return bool(untested) or not all(run.record() for run in runs.sweep(trial))

    return [str(trial) for trial in runs.keys if is_open(trial)]


def as_markdown_tables(summary: Sequence[ScoreRow]) -> str:
    """Return the summary as Markdown tables, one for each `table` of the plan."""
    blocks = []
    for name in dict.fromkeys(row["table"] for row in summary):
        if name:
            blocks.append(f"## {_escape(name)}")
        blocks.append(_scores([row for row in summary if row["table"] == name]))
    return "\n\n".join(blocks)


def markdown(title: str, runs: Runs, summary: Sequence[ScoreRow]) -> str:
    """Return the whole page: the tables, where the weights came from, departures, notes and failures."""
    tested = {trial: _tested_records(runs, trial) for trial in runs.keys}
    records = {trial: by_seed[0] for trial, by_seed in tested.items() if by_seed}
    used = [list(_provenance(trial, runs.chosen(trial)[0].rate, record)) for trial, record in records.items()]
    headings = ["Trial", "Backbone", "Started from", "Learning rate", "Test ground seen in pretraining"]
    sections = {
        "Weights and overlap": _table([headings, *used]) if used else "",
        "Departures from the paper's protocol": _grouped({t: _departures(t, each) for t, each in records.items()}),
        "Notes": _grouped({trial: each["notes"] + each["test_notes"] for trial, each in records.items()}),
        "Failed": _listed(failures(runs)),
        "Unfinished": _listed(unfinished(runs)),
    }
    blocks = [f"# {_escape(title)}", _LEGEND, as_markdown_tables(summary)]
    return "\n\n".join([*blocks, *(f"## {name}\n\n{body}" for name, body in sections.items() if body)]) + "\n"


def _departures(trial: Trial, record: RunRecord) -> Iterator[str]:
    """Yield how a trial departs from the ChronoEarth paper's protocol. `record` is of one of its trained runs."""
    settings = trial.settings
    if trial.preset != "paper":
        yield "The recipe is landgauge's default, not the paper's."
    for key in _RECIPE:
        if key in settings:
            yield f"The plan sets {key} to {settings[key]}."
    if not trial.task:
        return
    definition = trial.task.description
    if definition.origin == "landgauge":
        yield "The samples and the split are landgauge's, not the authors'."
    if set(trial.rates) != set(TASK_RATES["paper"]):
        rates = ", ".join(f"{rate:g}" if rate else "the recipe's own" for rate in trial.rates)
        verb = "is chosen from" if trial.sweeps_rates else "is"
        yield f"The learning rate {verb} {rates}, not swept as in appendix G."
    if settings.get("freeze"):
        yield "The encoder is frozen."
    backbone = settings.get("backbone", record["backbone"])
    if backbone not in _BACKBONES + _PUBLISHED:
        yield f"The backbone {backbone} is not one of the paper's at ViT-Base size."
    elif backbone in _PUBLISHED and record["weights"] == "scratch":
        yield f"{backbone} starts without its published weights."
    if "encoder" in settings:
        recipe = "the paper's" if read_spec(settings["encoder"]).preset == "paper" else "landgauge's default"
        yield f"The encoder is not the authors': it was pretrained by {recipe} recipe."
    if record["temporal"] not in (None, "max", "attention", "pretrained"):
        yield f"The paper has no temporal module {record['temporal']}."
    if "frames" in settings and settings["frames"] not in _FRAMES[definition.horizon]:
        yield f"The paper has no T={settings['frames']} at a {definition.horizon} horizon."
    if trial.kind == "multilabel":
        yield "mAP is the mean over the classes that vary; the paper does not say which mean it prints."
    yield "Unlike in the authors' code, labels are never rescaled apart from images, and fill and padding are ignored."


def _naming(trial: Trial) -> ScoreRow:
    settings = trial.settings
    return {"task": trial.task_name, "model": trial.model_name, **{k: settings.get(k) for k in ("temporal", "frames")}}


def _overlap(record: ScoreRow, split: str | None) -> float | None:
    return record.get("overlap", {}).get(split, {}).get("pretraining")


def _provenance(trial: Trial, rate: float | None, record: ScoreRow) -> Iterator[str]:
    yield from map(
        _escape, (str(trial), record["backbone"], record["weights"], f"{rate:g}" if rate else "the recipe's")
    )
    overlaps = {split: _overlap(record, split) for split in record["test"]}
    known = ", ".join(
        f"{_escape(split)} {fraction:.0%}" for split, fraction in overlaps.items() if fraction is not None
    )
    yield known or ("none" if record["weights"] == "scratch" else "unknown")


def _scores(rows: Sequence[ScoreRow]) -> str:
    """Return a table with models down the side, and tasks, splits, frames and metrics along the top."""
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    columns: dict[tuple[str, str, int, str], dict[str, ScoreRow]] = {}
    for row in sorted(rows, key=lambda row: (tasks.index(row["task"]), row["frames"] or 0)):
        columns.setdefault((row["task"], row["split"], row["frames"], row["metric"]), {})[row["label"]] = row
    lines = {label: [_escape(label)] for label in (row["label"] for row in rows)}
    headings = ["Method"]
    with_fewer_frames: dict[tuple[str, ...], float] = {}
    for (task, split, frames, metric), found in columns.items():
        shifted = any(other[0] == task and other[1] != "test" for other in columns)
        split_title = _SPLITS.get(split, split) if shifted else ""
        span = {None: "", 1: "T=1"}.get(frames, f"T≤{frames}")
        headings.append(_escape(f"{task} {split_title} {span} {_METRICS[metric][0]}"))
        merit = {label: -abs(row["mean"]) if metric in LOWER_IS_BETTER else row["mean"] for label, row in found.items()}
        for label, line in lines.items():
            if label not in found:
                line.append("-")
                continue
            series = (label, task, split, metric)
            text = _figure(found[label])
            if len(found) > 1 and merit[label] == max(merit.values()):
                text = f"**{text}**"
            if merit[label] < with_fewer_frames.get(series, merit[label]):
                text += " ↓"
            line.append(text)
            with_fewer_frames[series] = merit[label]
    return _table([headings, *lines.values()])


def _figure(row: ScoreRow) -> str:
    _, factor, decimals = _METRICS[row["metric"]]
    values = [row["mean"]] if row["sd"] is None or row["metric"] == "parameters" else [row["mean"], row["sd"]]
    partial = f" [{row['seeds']}/{row['planned_seeds']}]" if row["seeds"] < row["planned_seeds"] else ""
    return " ± ".join(f"{value * factor:.{decimals}f}" for value in values) + partial


def _table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=False))} |" for line in ruled)


def _grouped(remarks: dict[Trial, Iterable[str]]) -> str:
    """List each remark once, with the trials that it is about."""
    about: dict[str, list[Trial]] = {}
    for trial, own in remarks.items():
        for remark in dict.fromkeys(own):
            about.setdefault(remark, []).append(trial)

    def named(trials: list[Trial]) -> str:
        for name_of in (lambda _: "All", lambda each: each.model_name, lambda each: each.task_name):
            names = dict.fromkeys(map(name_of, trials))
            if sum(name_of(each) in names for each in remarks) == len(trials):
                return "; ".join(names)
        return "; ".join(map(str, trials))

    return _listed(f"{named(trials)}: {remark}" for remark, trials in about.items())


def _listed(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_escape(line)}" for line in lines)


def _escape(words: str) -> str:
    """Escape a user's name, so that it is never read as markup."""
    return re.sub(r"[\\`*|<\[\]]|\b_|_\b", r"\\\g<0>", " ".join(words.split()))
