"""Several processes training or scoring as one. With one process, each function here changes nothing."""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed

from landgauge.errors import LandgaugeError
from landgauge.models.device import choose_device, within_device_memory, within_memory
from landgauge.outputs.claims import LOCAL_RANK_VARIABLE, node_rank
from landgauge.raster.parallel import usable_cores

_MEETING = "LANDGAUGE_RENDEZVOUS"
# The first process reports what is wrong with the input, since all of them meet the same fault.
_FOLLOWER = """
import json, sys, landgauge
try:
    getattr(landgauge, sys.argv[1])(**json.load(sys.stdin))
except (landgauge.LandgaugeError, KeyboardInterrupt):
    sys.exit(1)
"""


def world_size() -> int:
    return distributed.get_world_size() if _is_joined() else 1


def rank() -> int:
    return distributed.get_rank() if _is_joined() else 0


def _is_joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()  # some builds of torch have none of it


def shard() -> slice:
    """This process's items of any sequence. None is repeated to even the parts out."""
    return slice(rank(), None, world_size())


def require_batch_size(batch_size: int, least: int = 1) -> None:
    if batch_size < least * world_size():
        raise LandgaugeError(
            f"A batch of {batch_size} is too small: this network needs {least} for each process, and the run has "
            f"{world_size()}. Give a --batch-size of {least * world_size()} or more."
        )


def all_reduce_sum(value: torch.Tensor) -> torch.Tensor:
    """Summed over the processes, so that a loss and its gradient are those of the whole batch."""
    return _Total.apply(value) if world_size() > 1 else value


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, value: torch.Tensor) -> torch.Tensor:
        distributed.all_reduce(summed := value.clone(memory_format=torch.contiguous_format))
        return summed

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient * world_size()  # every process has the same loss, and DDP then averages their gradients


def all_reduce_array(values: np.ndarray | Sequence[float]) -> np.ndarray:
    if world_size() == 1:
        return np.asarray(values)
    device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
    return all_reduce_sum(torch.tensor(np.asarray(values), device=device)).cpu().numpy()


@contextmanager
def launch(command: str, arguments: Mapping[str, Any], notes: list[str] | None = None) -> Iterator[torch.device]:
    """Start this machine's other processes on the same call, meet all of them, and yield this one's device."""
    device = choose_device(arguments["device"], notes)
    if command == "evaluate":
        memory = within_device_memory(device)
    else:
        sizes = "--batch-size or --frames" if command == "train" else "--batch-size"
        memory = within_memory(f"Lower {sizes}, or choose a smaller --backbone.")
    with memory, ExitStack() as stack:
        if (arguments["devices"], arguments["nodes"]) != (1, 1):
            stack.enter_context(_explaining_losses())
            device = _meet(stack, command, arguments, device)
        yield device


def _meet(stack: ExitStack, command: str, arguments: Mapping[str, Any], device: torch.device) -> torch.device:
    devices, nodes, place = arguments["devices"], arguments["nodes"], int(os.environ.get(LOCAL_RANK_VARIABLE, 0))
    if not place:
        _require_room(devices, nodes, device)
    position = _node(nodes) * devices + place
    folder = Path(os.environ[_MEETING] if place else stack.enter_context(tempfile.TemporaryDirectory()))
    followers = {}
    for other in () if place else range(1, devices):
        # Each is told its device, so that it probes no other card, and none falls back to the CPU alone.
        own = f"cuda:{(device.index or 0) + other}" if device.type == "cuda" else "cpu"
        variables = {LOCAL_RANK_VARIABLE: str(other), _MEETING: str(folder)}
        followers[other] = stack.enter_context(_follower(command, {**arguments, "device": own}, variables))
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(min(max(usable_cores() // devices, 1), torch.get_num_threads()))
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", device.index or 0))

    # torch would wait half an hour for a process that has already died.
    (folder / str(place)).touch()
    for other, process in followers.items():
        while not (folder / str(other)).exists():
            if process.poll() is not None:
                raise LandgaugeError(
                    f"Process {other + 1} of {devices} stopped as it started. Check that there is memory for all of "
                    "them, or give fewer --devices."
                )
            time.sleep(0.05)

    # A file:// address would not survive a space in the temporary folder's name.
    store = None if nodes > 1 else distributed.FileStore(str(folder / "store"), devices)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, world_size=devices * nodes, rank=position, store=store)
    stack.callback(distributed.destroy_process_group)
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "Grad strides do not match")  # of axes of length 1, whose strides mean nothing
    return device


def _require_room(devices: int, nodes: int, device: torch.device) -> None:
    if nodes < 1:
        raise LandgaugeError(f"--nodes is {nodes}. Give 1 or more.")
    if device.type == "cuda":
        most, units = torch.cuda.device_count() - (device.index or 0), f"GPUs from {device} on"
    else:
        most, units = max(usable_cores(), 2), "cores"
    if not 1 <= devices <= most:
        raise LandgaugeError(f"--devices is {devices}. With this machine's {units}, give 1 to {most}.")
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and not distributed.is_nccl_available()):
        raise LandgaugeError(f"This torch cannot join several {device.type} devices. Leave --devices and --nodes out.")


def _node(nodes: int) -> int:
    if nodes == 1:
        return 0
    node = node_rank()
    if not (node.isdecimal() and int(node) < nodes and {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()):
        raise LandgaugeError(
            f"--nodes needs MASTER_ADDR, MASTER_PORT and a NODE_RANK (or Slurm's SLURM_NODEID) from 0 to {nodes - 1}. "
            "Set them."
        )
    return int(node)


@contextmanager
def _explaining_losses() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error):
            raise
        raise LandgaugeError(
            "Another process of this run has stopped or cannot be reached. Repeat the command to resume."
        ) from error


@contextmanager
def _follower(
    command: str, arguments: Mapping[str, Any], variables: Mapping[str, str]
) -> Iterator[subprocess.Popen[str]]:
    program = [sys.executable, "-c", _FOLLOWER, command]
    with subprocess.Popen(program, stdin=subprocess.PIPE, env=os.environ | variables, text=True) as process:
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:
            json.dump(arguments, process.stdin, default=_plain)
        try:
            yield process
        except BaseException:
            process.kill()
            raise


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
