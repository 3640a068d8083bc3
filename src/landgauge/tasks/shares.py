"""How much of each split each class is."""

import numpy as np
import pyarrow.compute as pc

from landgauge.errors import LandgaugeError
from landgauge.tasks.task import Task


def class_shares(task: Task, notes: list[str]) -> dict[str, np.ndarray]:
    """Of the labelled pixels, or for multi-label of the samples. Empty where there are no classes to count."""
    try:
        return {split: _shares(task, split) for split in task.splits if task.description.classes}
    except LandgaugeError as error:
        notes.append(f"Classes were not counted. {error}")
        return {}


def missing_classes(task: Task, shares: dict[str, np.ndarray]) -> dict[str, list[str]]:
    """For each split, the classes that only other splits have."""
    anywhere = np.any(list(shares.values()), axis=0)
    lacking = {split: np.flatnonzero(anywhere & (found == 0)) for split, found in shares.items()}
    return {
        split: [task.description.classes[at].name for at in places] for split, places in lacking.items() if len(places)
    }


def _shares(task: Task, split: str) -> np.ndarray:
    count, is_multilabel = len(task.description.classes), task.description.kind == "multilabel"
    table = task.table.filter(pc.equal(task.table["split"], split))
    if (column := "label" if is_multilabel else "class_pixels") in table.column_names:
        firsts = np.unique(table["sample"].to_numpy(), return_index=True)[1]
        amounts = pc.list_flatten(table[column].take(firsts)).to_numpy().reshape(-1, count)
    else:
        labels = map(task.label, task.listed_samples(split))
        amounts = np.array(
            [each if is_multilabel else np.bincount(each.ravel(), None, count)[:count] for each in labels]
        )
    return amounts.sum(axis=0) / (len(amounts) if is_multilabel else max(amounts.sum(), 1))
