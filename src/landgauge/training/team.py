"""Several processes training or scoring as one. With one process, each function here changes nothing."""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed

from landgauge.errors import LandgaugeError
from landgauge.models.hardware import choose_device
from landgauge.raster.loop import usable_cores

MOST_DEVICES = 64
_PLACE, _MEETING = "LANDGAUGE_LOCAL_RANK", "LANDGAUGE_RENDEZVOUS"
# The first process reports what is wrong with the input, since all of them meet the same fault.
_FOLLOWER = """
import json, sys, landgauge
try:
    getattr(landgauge, sys.argv[1])(**json.load(sys.stdin))
except (landgauge.LandgaugeError, KeyboardInterrupt):
    sys.exit(1)
"""


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def part() -> slice:
    """This process's items of any sequence. None is repeated to even the parts out."""
    return slice(rank(), None, size())


def total(value: torch.Tensor) -> torch.Tensor:
    """Summed over the processes, so that a loss and its gradient are those of the whole batch."""
    return _Total.apply(value) if size() > 1 else value


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, value: torch.Tensor) -> torch.Tensor:
        distributed.all_reduce(summed := value.clone(memory_format=torch.contiguous_format))
        return summed

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient * size()  # every process has the same loss, and DDP then averages their gradients


def summed(values: np.ndarray | Sequence[float]) -> np.ndarray:
    if size() == 1:
        return np.asarray(values)
    device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
    return total(torch.tensor(np.asarray(values), device=device)).cpu().numpy()


@contextmanager
def joined(command: str, arguments: Mapping[str, Any]) -> Iterator[torch.device]:
    """Start this machine's other processes on the same call, meet all of them, and yield this one's device."""
    devices, nodes, device = arguments["devices"], arguments["nodes"], choose_device(arguments["device"])
    if not (1 <= devices <= MOST_DEVICES and nodes >= 1):
        raise LandgaugeError(f"--devices is {devices} and --nodes {nodes}. Give 1 to {MOST_DEVICES}, and 1 or more.")
    if devices * nodes == 1:
        yield device
        return
    if device.type == "cuda" and devices > torch.cuda.device_count():
        raise LandgaugeError(f"--devices is {devices}, but there are {torch.cuda.device_count()} GPUs. Give fewer.")
    place, node = int(os.environ.get(_PLACE, 0)), os.environ.get("NODE_RANK") or os.environ.get("SLURM_NODEID")
    if nodes > 1 and not (node and {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()):
        raise LandgaugeError(
            "--nodes needs MASTER_ADDR, MASTER_PORT and NODE_RANK (or Slurm's SLURM_NODEID). Set them."
        )
    with ExitStack() as stack:
        meeting = "env://" if nodes > 1 else os.environ.get(_MEETING)
        meeting = meeting or Path(stack.enter_context(tempfile.TemporaryDirectory()), "store").as_uri()
        for other in () if place else range(1, devices):
            stack.enter_context(_follower(command, arguments, {_PLACE: str(other), _MEETING: meeting}))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(max(usable_cores() // devices, 1))
        if device.type == "cuda":
            torch.cuda.set_device(device := torch.device("cuda", place))
        position = (int(node or 0) if nodes > 1 else 0) * devices + place
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, meeting, world_size=devices * nodes, rank=position)
        stack.callback(distributed.destroy_process_group)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings(
            "ignore", "Grad strides do not match"
        )  # of axes of length 1, whose strides mean nothing
        try:
            yield device
        except RuntimeError as error:
            if not isinstance(error, distributed.DistError) and "gloo" not in str(error):
                raise
            raise LandgaugeError("Another process of this run has stopped. Repeat the command to resume.") from error


@contextmanager
def _follower(command: str, arguments: Mapping[str, Any], variables: Mapping[str, str]) -> Iterator[None]:
    program = [sys.executable, "-c", _FOLLOWER, command]
    with subprocess.Popen(program, stdin=subprocess.PIPE, env=os.environ | variables, text=True) as process:
        assert process.stdin is not None
        with process.stdin:
            json.dump(arguments, process.stdin, default=str)
        try:
            yield
        except BaseException:
            process.kill()
            raise
