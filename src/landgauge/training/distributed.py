"""Distributed runs: several processes that train or score as one, on several GPUs or machines.

Every process runs the same command with the same options, and `launch` joins them. They may be started here
(`--devices`), on each machine (`--nodes`), by `torchrun`, or by a caller who has made a process group. With one
process, the reductions change nothing.
"""

import itertools
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch.multiprocessing.spawn import start_processes

from landgauge.claims import launcher_rank, node_rank
from landgauge.errors import LandgaugeError
from landgauge.models.device import choose_device, torch_threads, within_device_memory, within_memory
from landgauge.options.groups import DistributedOptions
from landgauge.raster.parallel import usable_cores

_POLL_SECONDS = 0.05
_MAIN_MODULE_LOCK = threading.Lock()
_launches = itertools.count()


@contextmanager
def launch[Group: DistributedOptions](
    command: Callable[[Group], object], options: Group, notes: list[str], memory_remedy: str | None = None
) -> Iterator[torch.device]:
    """Join the processes of a run, and yield this one's device.

    `command` is the function that calls this, which the other processes of `--devices` are started on. Running out of
    memory in the block becomes a message with `memory_remedy`. torch's generators and threads are put back afterwards.
    """
    device = choose_device(_own_device_name(options), notes)
    with ExitStack() as stack:
        stack.enter_context(within_memory(memory_remedy) if memory_remedy else within_device_memory(device))
        if _is_initialised() or launcher_rank() is not None or options.devices * options.nodes > 1:
            stack.enter_context(_explaining_lost_processes())
            device = _join(stack, command, options, device)
        stack.enter_context(_forked_generators(device))
        yield device
        all_reduce_array([0.0])  # none returns before the first has written the output


def world_size() -> int:
    """Return the number of processes in the run."""
    return distributed.get_world_size() if _is_initialised() else 1


def rank() -> int:
    """Return this process's number in the run. Only rank 0 writes."""
    return distributed.get_rank() if _is_initialised() else 0


def shard() -> slice:
    """Return this process's items of any sequence. No item is repeated to even the shards out."""
    return slice(rank(), None, world_size())


def require_batch_size(batch_size: int, min_per_process: int = 1) -> None:
    """Refuse a batch that leaves each process too few samples."""
    smallest = min_per_process * world_size()
    if batch_size < smallest:
        raise LandgaugeError(
            f"A batch of {batch_size} is too small: this network needs {min_per_process} for each process, and the "
            f"run has {world_size()}. Give a --batch-size of {smallest} or more."
        )


def all_reduce_sum(value: torch.Tensor) -> torch.Tensor:
    """Sum a tensor over the processes, so that a loss and its gradient are those of the whole batch."""
    return _AllReduceSum.apply(value) if world_size() > 1 else value


def all_reduce_array(values: np.ndarray | Sequence[float]) -> np.ndarray:
    """Sum an array over the processes."""
    if world_size() == 1:
        return np.asarray(values)
    device = "cpu" if "cpu:" in distributed.get_backend_config() else "cuda"
    return all_reduce_sum(torch.tensor(np.asarray(values), device=device)).cpu().numpy()


def all_reduce_mean(*values: float) -> list[float]:
    """Average numbers over the processes, so that all of them take the same decisions."""
    return (all_reduce_array([float(value) for value in values]) / world_size()).tolist()


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, value: torch.Tensor) -> torch.Tensor:
        summed = value.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(summed)
        return summed

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient * world_size()  # every process has the same loss, and DDP then averages their gradients


def _is_initialised() -> bool:
    return distributed.is_available() and distributed.is_initialized()  # some builds of torch have none of it


def _own_device_name(options: DistributedOptions) -> str | None:
    """Under torchrun each process takes the GPU of its local rank, unless the options name one."""
    name = None if options.device is None else str(options.device)
    if launcher_rank() is not None and name in (None, "cuda") and torch.cuda.is_available():
        return f"cuda:{os.environ['LOCAL_RANK']}"
    return name


def _forked_generators(device: torch.device) -> AbstractContextManager[object]:
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def _join[Group: DistributedOptions](
    stack: ExitStack, command: Callable[[Group], object], options: Group, device: torch.device
) -> torch.device:
    """Join a process group until `stack` closes, and return the device with its index."""
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        stack.enter_context(torch.cuda.device(device))
    if _is_initialised():
        _require_same_size(options, world_size())
        return device

    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and not distributed.is_nccl_available()):
        raise LandgaugeError(f"This torch cannot join several {device.type} devices. Leave --devices and --nodes out.")
    if launcher_rank() is None:
        _start_and_join(stack, command, options, device)
    else:
        _join_torchrun(options, device)
    stack.callback(distributed.destroy_process_group)
    return device


def _require_same_size(options: DistributedOptions, processes: int) -> None:
    if options.devices * options.nodes not in (1, processes):
        raise LandgaugeError(f"This run was started with {processes} processes. Leave --devices and --nodes out.")


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def _join_torchrun(options: DistributedOptions, device: torch.device) -> None:
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise LandgaugeError("RANK and WORLD_SIZE are set without MASTER_ADDR and MASTER_PORT. Set all, or none.")
    store, own_rank, processes = next(distributed.rendezvous("env://"))
    _require_same_size(options, processes)
    # torchrun's store outlives a group, and would give the next one the addresses of the last.
    prefix = f"landgauge/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{next(_launches)}"
    store = distributed.PrefixStore(prefix, store)
    distributed.init_process_group(_backend(device), world_size=processes, rank=own_rank, store=store)


@dataclass(frozen=True)
class _Rendezvous:
    """How the processes of one machine find each other, and those of the other machines."""

    store_path: str
    first_device: torch.device
    devices: int
    nodes: int
    node: int
    threads: int
    """For each process."""

    def local_store(self) -> distributed.Store:
        # A file opens no port, and a file:// address would not survive a space in the temporary folder's name.
        return distributed.FileStore(self.store_path, self.devices)

    def device(self, local_rank: int) -> torch.device:
        if self.first_device.type == "cpu":
            return self.first_device
        return torch.device("cuda", self.first_device.index + local_rank)

    def join(self, local_rank: int, local_store: distributed.Store) -> None:
        distributed.init_process_group(
            _backend(self.first_device),
            world_size=self.devices * self.nodes,
            rank=self.node * self.devices + local_rank,
            store=local_store if self.nodes == 1 else None,  # several machines meet at MASTER_ADDR
        )


def _start_and_join[Group: DistributedOptions](
    stack: ExitStack, command: Callable[[Group], object], options: Group, device: torch.device
) -> None:
    """Start this machine's other processes. The caller's stays the first, since it holds the locks and the result."""
    _require_devices(options.devices, device)
    node = _node_rank(options.nodes)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    threads = min(max(usable_cores() // options.devices, 1), torch.get_num_threads())
    rendezvous = _Rendezvous(str(folder / "store"), device, options.devices, options.nodes, node, threads)
    store = rendezvous.local_store()
    workers = {
        local_rank: stack.enter_context(_worker(command, options, rendezvous, local_rank))
        for local_rank in range(1, options.devices)
    }
    stack.enter_context(torch_threads(threads))

    # torch would wait half an hour for a process that has already died.
    for local_rank, worker in workers.items():
        while not store.check([f"started/{local_rank}"]):
            if wait([worker.sentinel], _POLL_SECONDS):
                raise _failed_start_error(local_rank, options.devices)
    rendezvous.join(0, store)


def _require_devices(devices: int, first: torch.device) -> None:
    if first.type == "cuda":
        available = torch.cuda.device_count() - first.index
        units = f"GPUs from {first} on"
    else:
        available = max(usable_cores(), 2)
        units = "cores"
    if devices > available:
        raise LandgaugeError(f"--devices is {devices}. With this machine's {units}, give 1 to {available}.")


def _node_rank(nodes: int) -> int:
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
def _worker[Group: DistributedOptions](
    command: Callable[[Group], object], options: Group, rendezvous: _Rendezvous, local_rank: int
) -> Iterator[BaseProcess]:
    """Run another process for the length of the block, and kill it if the block fails."""
    try:
        with _main_module_hidden():
            (process,) = start_processes(_run_worker, (command, options, rendezvous, local_rank), join=False).processes
    except BrokenPipeError as error:  # it died before it had read its arguments
        raise _failed_start_error(local_rank, options.devices) from error
    try:
        yield process
    except BaseException:
        process.kill()
        raise
    finally:
        process.join()


def _failed_start_error(local_rank: int, devices: int) -> LandgaugeError:
    return LandgaugeError(
        f"Process {local_rank + 1} of {devices} stopped as it started. Check that there is memory for all of them, "
        "or give fewer --devices."
    )


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Keep new processes from running the caller's script again, which may have no `if __name__` guard.

    multiprocessing finds the script through `__main__`, so a copy that names no file stands in while they start.
    """
    with _MAIN_MODULE_LOCK:
        main = sys.modules["__main__"]
        nameless = ModuleType("__main__")
        vars(nameless).update(vars(main), __spec__=None, __file__=None)
        sys.modules["__main__"] = nameless
        try:
            yield
        finally:
            sys.modules["__main__"] = main


def _run_worker[Group: DistributedOptions](
    _: int, command: Callable[[Group], object], options: Group, rendezvous: _Rendezvous, local_rank: int
) -> None:
    """Join the group, and then run the command, whose `launch` finds that group."""
    # Each is given its device, so that it probes no other card, and none falls back to the CPU alone.
    options = replace(options, device=str(rendezvous.device(local_rank)))
    try:
        store = rendezvous.local_store()
        store.set(f"started/{local_rank}", "")
        rendezvous.join(local_rank, store)
        with torch_threads(rendezvous.threads):
            command(options)
        distributed.destroy_process_group()
    except LandgaugeError, KeyboardInterrupt:
        sys.exit(1)  # the first process meets the same fault, and reports it
    except Exception:
        traceback.print_exc()  # torch would leave it in a pickle for the first process to load
        sys.exit(1)


@contextmanager
def _explaining_lost_processes() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error):
            raise
        raise LandgaugeError(
            "Another process of this run has stopped or cannot be reached. Repeat the command to resume."
        ) from error
