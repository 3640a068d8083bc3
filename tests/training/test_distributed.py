import json
import os
import socket
import subprocess
import sys
import tempfile
from multiprocessing import resource_tracker

import pytest
import torch
from safetensors.torch import load_file

import landgauge
from landgauge import LandgaugeError
from landgauge.training import distributed
from tests.training import workers


def test_two_processes_train_and_score_as_one_does(task_of, tmp_path, monkeypatch):
    # In bfloat16, sums in another order round too differently to compare.
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(distributed, "_run_worker", workers.without_bfloat16)
    temporary = tmp_path / "Zoë's files"
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    script = tmp_path / "unguarded.py"  # which a plain spawned process would run again
    script.write_text("raise SystemExit('The script of the caller was run again.')")
    main = sys.modules["__main__"]
    monkeypatch.setattr(main, "__spec__", None)
    monkeypatch.setattr(main, "__file__", str(script), raising=False)

    options = {"task": task_of("long"), "steps": 4, "batch_size": 5}
    landgauge.train(output=tmp_path / "one", **options)
    landgauge.train(output=tmp_path / "two", devices=2, **options)
    one, two = (load_file(tmp_path / name) for name in ("one", "two"))
    # Adam takes a full step even on a gradient that is rounding alone, so a few weights differ between any two runs.
    differences = torch.cat([(one[key] - two[key]).flatten() for key in one]).abs()
    assert (differences > 5e-5).float().mean() < 0.005
    alone, both = (landgauge.evaluate(tmp_path / "one", task=task_of("long"), devices=n)["metrics"] for n in (1, 2))
    assert (both["long"]["pixels"], both["long"]["miou"]) == pytest.approx(
        (alone["long"]["pixels"], alone["long"]["miou"]), abs=1e-3
    )
    assert sys.modules["__main__"] is main
    assert not torch.distributed.is_initialized()


def test_a_process_that_dies_as_it_starts_is_not_waited_for(task_of, tmp_path, monkeypatch):
    resource_tracker.ensure_running()  # multiprocessing's own process has to start
    monkeypatch.setenv("PYTHONHASHSEED", "with which Python refuses to start")
    with pytest.raises(LandgaugeError, match="Process 2 of 2 stopped as it started"):
        landgauge.train(task=task_of("static"), output=tmp_path / "model", steps=1, devices=2)


def test_a_group_that_the_caller_made_is_used_and_left_alone(task_of, tmp_path):
    options = {"task": task_of("static"), "steps": 1}
    torch.distributed.init_process_group("gloo", world_size=1, rank=0, store=torch.distributed.HashStore())
    try:
        with pytest.raises(LandgaugeError, match="started with 1 processes"):
            landgauge.train(output=tmp_path / "model", devices=2, **options)
        assert landgauge.train(output=tmp_path / "model", **options)["steps"] == 1
        assert torch.distributed.is_initialized()
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("launcher", ["--nodes", "torchrun"])
def test_two_machines_pretrain_together(series, tmp_path, monkeypatch, launcher):
    """This process is the first machine. torchrun is stood in for by the variables that it sets."""
    landgauge.pretrain(series / "archive", tmp_path / "encoder", steps=1, batch_size=2)
    options = {"stage": "temporal", "encoder": tmp_path / "encoder", "steps": 3}
    alone = landgauge.pretrain(series / "archive", tmp_path / "one", **options)

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    if launcher == "torchrun":
        variables |= {"LOCAL_RANK": "0", "WORLD_SIZE": "2"}
        rank = "RANK"
    else:
        options["nodes"] = 2
        rank = "NODE_RANK"
    for name, value in (variables | {rank: "0"}).items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "landgauge", "pretrain", series / "archive", "--json", "-o", tmp_path / "two"]
    command += [f"--{name}={value}" for name, value in options.items()]
    environment = os.environ | {rank: "1", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as second:
        first = landgauge.pretrain(series / "archive", tmp_path / "two", **options)
        printed, _ = second.communicate()

    assert second.returncode == 0
    assert first["validation"] == pytest.approx(alone["validation"], rel=1e-3)
    if launcher == "torchrun":
        assert not printed
    else:
        assert json.loads(printed)["validation"] == first["validation"]
