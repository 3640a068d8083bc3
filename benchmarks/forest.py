"""The pixel random forest that a task's model has to beat, fitted on the task's own pixels and classes."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import f1_score, jaccard_score

import landgauge

_PIXELS = 50_000


def pixels(task: landgauge.Task, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Every band of every date that a sample has, side by side, whatever the task's number of frames."""
    samples = task.samples(split)
    stacks = [np.concatenate([task.archive.read(path) for path in sample.paths]) for sample in samples]
    features = np.concatenate([stack.reshape(len(stack), -1).T for stack in stacks])
    labels = np.concatenate([task.label(sample).ravel() for sample in samples])
    usable = (labels != 255) & ~np.isnan(features).any(axis=1)
    return features[usable], labels[usable]


def forest_scores(task: landgauge.Task, split: str, *, balanced: bool = False) -> dict[str, float]:
    features, labels = pixels(task, "train")
    drawn = np.random.default_rng(0).permutation(len(labels))[:_PIXELS]
    weights = "balanced" if balanced else None
    forest = RandomForestClassifier(100, min_samples_leaf=5, random_state=0, n_jobs=-1, class_weight=weights)
    forest.fit(features[drawn], labels[drawn])
    features, labels = pixels(task, split)
    counted = {"labels": [1] if task.description.kind == "change" else np.unique(labels), "average": "macro"}
    predicted = forest.predict(features)
    return {"miou": jaccard_score(labels, predicted, **counted), "f1": f1_score(labels, predicted, **counted)}
