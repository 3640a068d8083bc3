"""MERGED: rewrite this docstring.

Where a trial departs from the ChronoEarth paper's protocol.

What the runs have found so far, as rows and as Markdown tables shaped like the paper's.
"""

import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from landgauge.experiments.plan import PAPER_RATES, Trial
from landgauge.experiments.runner import LOWER_IS_BETTER, Record, Runs, criterion
from landgauge.models.spec import read_temporal_spec

_BACKBONES = ("spectralvit-base", "lessvit-base")
_PUBLISHED = tuple(name + size for name in ("dofa", "satmae", "dinov3", "hypersigma") for size in ("", "-base"))
_FRAMES = {"short": (1, 4), "long": (2, 4, 8)}
_RECIPE = ("epochs", "steps", "minutes", "batch_size")
Row = dict[str, Any]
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
_SPLITS = {"test": "ID", "ood_temp_test": "T-OOD", "ood_space_test": "S-OOD", "ood_all_test": "ST-OOD"}


def departures(trial: Trial, record: Record) -> Iterator[str]:
    """`record` is of one of its trained runs."""
    settings = trial.settings
    if not trial.paper:
        yield "The recipe is landgauge's default, not the paper's."
    for key in _RECIPE:
        if key in settings:
            yield f"The plan sets {key} to {settings[key]}."
    if not trial.task:
        return
    stated = trial.task.description
    if stated.origin == "landgauge":
        yield "The samples and the split are landgauge's, not the authors'."
    if set(trial.rates) != set(PAPER_RATES):
        rates = ", ".join(f"{rate:g}" if rate else "the recipe's own" for rate in trial.rates)
        yield f"The learning rate is {'chosen from ' * bool(trial.rates[1:])}{rates}, not swept as in appendix G."
    if settings.get("freeze"):
        yield "The encoder is frozen."
    if (backbone := settings.get("backbone", record["backbone"])) not in _BACKBONES + _PUBLISHED:
        yield f"The backbone {backbone} is not one of the paper's at ViT-Base size."
    elif backbone in _PUBLISHED and record["weights"] == "scratch":
        yield f"{backbone} starts without its published weights."
    if "encoder" in settings:
        recipe = "the paper's" if read_temporal_spec(settings["encoder"]).paper else "landgauge's default"
        yield f"The encoder is not the authors': it was pretrained by {recipe} recipe."
    if record["temporal"] not in (None, "max", "attention", "pretrained"):
        yield f"The paper has no temporal module {record['temporal']}."
    if "frames" in settings and settings["frames"] not in _FRAMES[stated.horizon]:
        yield f"The paper has no T={settings['frames']} at a {stated.horizon} horizon."
    if trial.kind == "multilabel":
        yield "mAP is the mean over the classes that vary; the paper does not say which mean it prints."
    yield "Unlike in the authors' code, labels are never rescaled apart from images, and fill and padding are ignored."


_SPLITS |= {"ood_test": "OOD"}
_SCORES = ("miou", "f1", "accuracy", "map", "micro_map", "mae", "rmse", "bias", "r2")
_LEGEND = (
    "Test scores: the mean ± the standard deviation over seeds, with mIoU, mAP and F1 in percent. The best of a "
    "column is bold, and ↓ marks a score that more frames made worse. [1/3] says that one seed of three has finished."
)


def run_rows(runs: Runs) -> list[Row]:
    """One for each test split of each run. A rate that was not chosen shows no test score."""
    rows = []
    for trial in runs.keys:
        chosen = runs.chosen(trial)
        for run in runs.every(trial):
            record = run.record()
            for split, scores in ((run in chosen and record.get("test")) or {None: {}}).items():
                state = "failed" if "error" in record else "tested" if split else "validated" if record else "waiting"
                rows.append(
                    _naming(trial)
                    | {"learning_rate": run.rate, "seed": run.seed, "state": state, "criterion": criterion(trial)}
                    | {"validation": record.get("validation", {}).get(criterion(trial)), "split": split}
                    | {name: scores.get(name) for name in _SCORES}
                    | {"pretraining_overlap": _overlap(record, split)}
                    | {key: record.get(key) for key in ("backbone", "weights", "parameters", "steps", "seconds")}
                    | {"file": f"{runs.folder.name}/{run.model.name}", "error": record.get("error")}
                )
    return rows


def summary_rows(runs: Runs) -> list[Row]:
    """One for each metric of each test split of each trial, over the seeds that have finished."""
    rows = []
    for trial in runs.keys:
        chosen = runs.chosen(trial)
        records = [record for run in chosen if "test" in (record := run.record())]
        for split, variable in product(records[0]["test"] if records else (), trial.scored or [""]):
            found = [each["variables"].get(variable) if variable else each["test"][split] for each in records]
            table = " ".join(filter(None, [trial.table, variable]))
            for metric in (trial.metrics or _SHOWN[trial.kind]) if all(found) else ():
                values = [scores.get(metric, each.get(metric)) for scores, each in zip(found, records, strict=True)]
                if values := [value for value in values if value is not None]:
                    rows.append(
                        _naming(trial)
                        | {"table": table, "label": trial.label, "split": split, "metric": metric}
                        | {"mean": statistics.fmean(values), "sd": statistics.stdev(values) if values[1:] else None}
                        | {"seeds": len(values), "planned_seeds": len(trial.seeds), "learning_rate": chosen[0].rate}
                        | {"pretraining_overlap": _overlap(records[0], split), "weights": records[0]["weights"]}
                        | {"departures": " ".join(departures(trial, records[0]))}
                    )
    return rows


def failures(runs: Runs) -> list[str]:
    found = ((run, run.record().get("error")) for trial in runs.keys for run in runs.every(trial))
    return [f"{run}: {error}" for run, error in found if error]


def unfinished(runs: Runs) -> list[str]:
    """Trials that more work would add to."""

    def is_open(trial: Trial) -> bool:
        untested = [run for run in runs.chosen(trial) if not run.record().keys() & {"test", "error"}]
        return bool(untested) or not all(run.record() for run in runs.sweep(trial))

    return [str(trial) for trial in runs.keys if is_open(trial)]


def score_tables(summary: Sequence[Row]) -> str:
    blocks = []
    for name in dict.fromkeys(row["table"] for row in summary):
        blocks += [f"## {_text(name)}"] * bool(name) + [_scores([row for row in summary if row["table"] == name])]
    return "\n\n".join(blocks)


def markdown(title: str, runs: Runs, summary: Sequence[Row]) -> str:
    records = {
        trial: record for trial in runs.keys for run in runs.chosen(trial)[::-1] if "test" in (record := run.record())
    }
    used = [list(_provenance(trial, runs.chosen(trial)[0].rate, record)) for trial, record in records.items()]
    headings = ["Trial", "Backbone", "Started from", "Learning rate", "Test ground seen in pretraining"]
    sections = {
        "Weights and overlap": _table([headings, *used]) if used else "",
        "Departures from the paper's protocol": _grouped({t: departures(t, each) for t, each in records.items()}),
        "Notes": _grouped({trial: each["notes"] + each["test_notes"] for trial, each in records.items()}),
        "Failed": _listed(failures(runs)),
        "Unfinished": _listed(unfinished(runs)),
    }
    blocks = [f"# {_text(title)}", _LEGEND, score_tables(summary)]
    return "\n\n".join([*blocks, *(f"## {name}\n\n{body}" for name, body in sections.items() if body)]) + "\n"


def _naming(trial: Trial) -> Row:
    settings = trial.settings
    return {"task": trial.task_name, "model": trial.model_name, **{k: settings.get(k) for k in ("temporal", "frames")}}


def _overlap(record: Row, split: str | None) -> float | None:
    return record.get("overlap", {}).get(split, {}).get("pretraining")


def _provenance(trial: Trial, rate: float | None, record: Row) -> Iterator[str]:
    yield from map(_text, (str(trial), record["backbone"], record["weights"], f"{rate:g}" if rate else "the recipe's"))
    shares = {split: share for split in record["test"] if (share := _overlap(record, split)) is not None}
    stated = ", ".join(f"{_text(split)} {share:.0%}" for split, share in shares.items())
    yield stated or ("none" if record["weights"] == "scratch" else "unknown")


def _scores(rows: Sequence[Row]) -> str:
    """Models down the side; tasks, splits, frames and metrics along the top."""
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    columns: dict[tuple[str, str, int, str], dict[str, Row]] = {}
    for row in sorted(rows, key=lambda row: (tasks.index(row["task"]), row["frames"] or 0)):
        columns.setdefault((row["task"], row["split"], row["frames"], row["metric"]), {})[row["label"]] = row
    lines = {label: [_text(label)] for label in (row["label"] for row in rows)}
    headings, with_fewer_frames = ["Method"], dict[tuple[str, ...], float]()
    for (task, split, frames, metric), found in columns.items():
        shifted = any(other[0] == task and other[1] != "test" for other in columns)
        span = "T=1" if frames == 1 else f"T≤{frames}" if frames else ""
        headings.append(_text(f"{task} {_SPLITS.get(split, split) * shifted} {span} {_METRICS[metric][0]}"))
        merit = {label: -abs(row["mean"]) if metric in LOWER_IS_BETTER else row["mean"] for label, row in found.items()}
        for label, line in lines.items():
            if label not in found:
                line.append("-")
                continue
            series, text = (label, task, split, metric), _figure(found[label])
            text = f"**{text}**" if len(found) > 1 and merit[label] == max(merit.values()) else text
            line.append(text + " ↓" * (merit[label] < with_fewer_frames.get(series, merit[label])))
            with_fewer_frames[series] = merit[label]
    return _table([headings, *lines.values()])


def _figure(row: Row) -> str:
    _, factor, decimals = _METRICS[row["metric"]]
    values = [row["mean"]] if row["sd"] is None or row["metric"] == "parameters" else [row["mean"], row["sd"]]
    partial = f" [{row['seeds']}/{row['planned_seeds']}]" * (row["seeds"] < row["planned_seeds"])
    return " ± ".join(f"{value * factor:.{decimals}f}" for value in values) + partial


def _table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=False))} |" for line in ruled)


def _grouped(remarks: dict[Trial, Iterable[str]]) -> str:
    """Each remark once, with the trials that it is about."""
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
    return "\n".join(f"- {_text(line)}" for line in lines)


def _text(words: str) -> str:
    """A user's name is never read as markup."""
    return re.sub(r"[\\`*|<\[\]]|\b_|_\b", r"\\\g<0>", " ".join(words.split()))
