import logging
import pickle
import random
import re
import signal

import numpy as np
import pytest
import torch

import landgauge
from tests.cli.test_commands import run


def host_state():
    return (
        torch.get_rng_state().tolist(),
        pickle.dumps(np.random.get_state()),
        random.getstate(),
        torch.get_num_threads(),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    )


@pytest.mark.parametrize("kind", ["height", "task", "encoder"])
def test_training_logs_its_steps_and_leaves_the_caller_alone(kind, train_tiny, task_of, series, tmp_path, caplog):
    task = task_of("static")
    former = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        before = host_state()
        with caplog.at_level(logging.INFO, "landgauge.training"):
            if kind == "height":
                train_tiny(tmp_path / "model", steps=2)
            elif kind == "task":
                landgauge.train(task=task, output=tmp_path / "model", steps=2)
            else:
                landgauge.pretrain(series / "archive", tmp_path / "model", steps=2, batch_size=2)
        assert host_state() == before
    finally:
        signal.signal(signal.SIGTERM, former)
    assert re.findall(r"Step (\d): loss [\d.]+, validation -?[\d.]+", caplog.text) == ["1", "2"]


@pytest.mark.parametrize("kind", ["height", "task", "encoder"])
def test_an_output_that_exists_is_refused_before_torch_loads(kind, site, task_of, series, tmp_path):
    arguments = {
        "height": ["train", "--image", site / "scene.tif", "--height", site / "west.tif"],
        "task": ["train", "--task", task_of("static")],
        "encoder": ["pretrain", series / "archive"],
    }
    (tmp_path / "model").touch()
    refused = run(*arguments[kind], "-o", tmp_path / "model", before="import sys; sys.modules['torch'] = None")
    assert "already exists" in refused.stderr
