import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from landgauge.models.spec import Target
from landgauge.temporal.finetune import task_loss
from landgauge.temporal.scoring import class_scores, multilabel_scores
from landgauge.training.recipes import TEMPORAL_RECIPES

seeds = st.integers(0, 10**6).map(np.random.default_rng)


@given(seeds)
def test_class_scores_agree_with_scikit_learn(random):
    truth, predicted = random.choice([0, 1, 3], 60), random.integers(4, size=60)
    scores = class_scores(metrics.confusion_matrix(truth, predicted, labels=range(4)), list("abcd"))
    present = {"labels": np.unique(truth), "average": None}
    ious, f1s = metrics.jaccard_score(truth, predicted, **present), metrics.f1_score(truth, predicted, **present)
    assert [scores["miou"], scores["f1"]] == pytest.approx([ious.mean(), f1s.mean()])
    assert [each["iou"] for each in scores["classes"].values()] == pytest.approx(ious)


@given(seeds)
def test_change_is_scored_on_the_changed_class(random):
    truth, predicted = random.random((2, 200)) < 0.2
    scores = class_scores(metrics.confusion_matrix(truth, predicted), ["same", "changed"], "change")
    expected = [metrics.jaccard_score(truth, predicted), metrics.f1_score(truth, predicted)]
    assert [scores["miou"], scores["f1"]] == pytest.approx(expected)


@given(seeds)
def test_average_precision_agrees_with_scikit_learn_through_ties_and_skips_constant_classes(random):
    truth, logits = random.random((40, 4)) < (0.5, 0.4, 1, 0), random.normal(size=(40, 4)).round(1)
    scores = multilabel_scores(logits, truth, list("abcd"))
    expected = [metrics.average_precision_score(truth[:, :2], logits[:, :2], average=a) for a in ("macro", "micro")]
    assert [scores["map"], scores["micro_map"]] == pytest.approx(expected)


@pytest.mark.parametrize(("kind", "blank"), [("segmentation", 255), ("regression", torch.nan)])
def test_unlabelled_pixels_add_nothing_to_the_loss(kind, blank):
    predicted, label = torch.randn(1, 3, 4, 4, requires_grad=True), torch.tensor([[[0, 1, blank, blank]] * 4])
    target = Target(name="t", kind=kind, horizon="static", frames=1)
    task_loss(predicted, label, target, torch.ones(3) / 3, TEMPORAL_RECIPES["default"]).backward()
    assert (predicted.grad[0, 0] != 0).tolist() == [[True, True, False, False]] * 4
