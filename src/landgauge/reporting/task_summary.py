"""A task in numbers: the paper's table 9, and class shares per split."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from landgauge.tasks.task import Task


def summarise_task(task: Task, picture: Path | None) -> dict[str, Any]:
    """With `picture`, also draw the class shares, a map of the splits and a sheet of samples there."""
    description = task.description
    rows = {split: task.table.filter(pc.equal(task.table["split"], split)) for split in task.splits}
    shares = {split: _class_shares(task, split, table) for split, table in rows.items() if description.classes}
    notes = list(description.notes)
    for split, found in shares.items():
        elsewhere = np.any(list(shares.values()), axis=0)
        if lacking := [
            each.name for each, lacks in zip(description.classes, elsewhere & (found == 0), strict=True) if lacks
        ]:
            notes.append(f"{split} has no {'; '.join(lacking)}.")
    return {
        "kind": "task",
        "path": str(task.path),
        "name": description.name,
        "task": description.kind,
        "horizon": description.horizon,
        "frames": description.frames,
        "product": description.product,
        "unit": description.unit,
        "separation": description.separation.model_dump(mode="json") if description.separation else None,
        "splits": {split: _counts(table) for split, table in rows.items()},
        "classes": [
            {"name": each.name, "code": each.code, "shares": {split: float(shares[split][place]) for split in shares}}
            for place, each in enumerate(description.classes)
        ],
        "dropped": description.dropped,
        "picture": str(picture) if picture else None,
        "notes": notes,
    }


def _counts(table: pa.Table) -> dict[str, Any]:
    samples, locations, images = (pc.count_distinct(table[name]).as_py() for name in ("sample", "uid", "path"))
    first, last = (str(date) for date in pc.min_max(table["date"]).as_py().values())
    return {"samples": samples, "locations": locations, "images": images, "first": first, "last": last}


def _class_shares(task: Task, split: str, table: pa.Table) -> np.ndarray:
    """Of the labelled pixels, or for multi-label of the samples."""
    count = len(task.description.classes)
    table = table.take(np.unique(table["sample"].to_numpy(), return_index=True)[1])
    if task.description.kind == "multilabel":
        return pc.list_flatten(table["label"]).to_numpy().reshape(-1, count).mean(axis=0)
    if "class_pixels" in table.column_names:
        pixels = pc.list_flatten(table["class_pixels"]).to_numpy().reshape(-1, count).sum(axis=0)
    else:
        pixels = sum(np.bincount(task.label(sample).ravel(), minlength=count)[:count] for sample in task.samples(split))
    return pixels / max(pixels.sum(), 1)
