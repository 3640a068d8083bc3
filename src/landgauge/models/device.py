"""What torch runs with: the device, its precision, threads, memory and random numbers.

Every setting made here holds for the calling thread alone, so that a program can use torch beside landgauge.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from landgauge.errors import LandgaugeError
from landgauge.host import ignoring_warnings

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Only torch's own GPU allocator raises OutOfMemoryError. These are the CPU's, CUDA's, cuBLAS's and cuDNN's words.
_OUT_OF_MEMORY = ("DefaultCPUAllocator", "out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
_ALLOCATING_FUNCTIONS = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn}
_RANDOM_FUNCTIONS = {
    torch.rand,
    torch.rand_like,
    torch.randn,
    torch.randn_like,
    torch.randint,
    torch.randperm,
    torch.normal,
    torch.bernoulli,
    torch.Tensor.uniform_,
    torch.Tensor.normal_,
    torch.Tensor.random_,
    torch.Tensor.bernoulli_,
}
_THREAD_COUNT_LOCK = threading.Lock()
_MAX_WINDOWS_AT_ONCE = 4  # each takes some 300 MB; further cores work inside the windows
# Two threads inside `catch_warnings` at once could leave each other's filters behind.
_WARNINGS_LOCK = threading.Lock()


def choose_device(name: str | torch.device | None = None, notes: list[str] | None = None) -> torch.device:
    """Return the named device, or else a GPU that works, or else the CPU. A GPU that fails is added to `notes`."""
    name = None if name is None else str(name)
    if name == "cpu":
        return torch.device("cpu")
    if name is not None:
        if problem := _probe(name):
            raise LandgaugeError(f"torch cannot use the device {name!r} here: {problem}. Pass --device cpu.")
        return torch.empty(0, device=name).device

    # torch tells of a driver that is too old only in a warning.
    with _WARNINGS_LOCK, warnings.catch_warnings(record=True, action="always") as caught:
        has_gpu = torch.cuda.is_available()
    problem = _first_sentence(caught[0].message) if caught else None
    if has_gpu:
        problem = _probe("cuda")
        if not problem:
            return torch.device("cuda")
    if problem and notes is not None:
        notes.append(f"The CPU was used, because torch cannot use the GPU: {problem}.")
    return torch.device("cpu")


def _probe(name: str) -> str | None:
    """Return why the device cannot compute, or None if it can. A card may be listed and yet run no kernel."""
    with ignoring_warnings():
        try:
            _launch_kernels(name)
        except (RuntimeError, AssertionError, ImportError, torch.cuda.DeferredCudaCallError) as error:
            if _is_out_of_memory(error):
                return "its memory is full"
            if "no kernel image" in str(error):
                built = ", ".join(torch.cuda.get_arch_list())
                return f"this build has no kernels for the card, only for {built} (pytorch.org has other builds)"
            return _first_sentence(error)
    return None


def _launch_kernels(name: str) -> None:
    """Run a kernel each of torch, cuDNN and cuBLAS, and wait for the result, since errors come late."""
    image = torch.ones(1, 2, 4, 4, device=name)
    features = torch.nn.functional.conv2d(image, torch.ones(2, 2, 3, 3, device=name))[0, 0]
    (features @ features).cpu()


def _first_sentence(problem: object) -> str:
    first_line = str(problem).strip().partition("\n")[0]
    return first_line.partition(". ")[0].rstrip(".")[:200]


def choose_precision(device: torch.device, name: str | None = None, *, training: bool = False) -> torch.dtype:
    """Return the named precision, or else the fastest that the device has.

    Half precision is chosen only where the hardware has it, since emulating it is many times slower than float32.
    """
    if name is not None:
        if name not in _DTYPES:
            raise LandgaugeError(f"--precision is {name!r}. Choose from {', '.join(_DTYPES)}.")
        return _DTYPES[name]
    if device.type == "cuda":
        with torch.cuda.device(device):  # torch asks the current one
            if torch.cuda.is_bf16_supported(including_emulation=False):
                return torch.bfloat16
        return torch.float32 if training else torch.float16  # float16 gradients would need loss scaling
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, precision: torch.dtype) -> AbstractContextManager[object]:
    """Return a context in which the device computes in this precision."""
    if precision == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, precision)


def split_cores(cores: int) -> tuple[int, int]:
    """Return how many windows to run at once, and how many torch threads each gets.

    Cores that each take a window wait less than cores that share every layer of one.
    """
    if "OMP_NUM_THREADS" in os.environ:
        with _THREAD_COUNT_LOCK:  # a new thread must not take its count while another call is changing the default
            cores = min(cores, torch.get_num_threads())
    windows = min(cores, _MAX_WINDOWS_AT_ONCE)
    return windows, cores // windows


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """Run the calling thread's torch operations on `count` threads, or with None on as many as now.

    Other threads, old or new, keep their counts.
    """
    before = _set_own_thread_count(count)
    try:
        yield
    finally:
        _set_own_thread_count(before)


def _set_own_thread_count(count: int | None) -> int:
    """Set the calling thread's count, and return the one that it had.

    torch keeps a count for each thread, but `set_num_threads` also changes the default with which new threads start.
    Only another thread can put that default back without undoing this thread's count.
    """
    with _THREAD_COUNT_LOCK:
        before = torch.get_num_threads()
        if count is not None and count != before:
            default = _in_new_thread(torch.get_num_threads)
            torch.set_num_threads(count)
            _in_new_thread(lambda: torch.set_num_threads(default))
    return before


def _in_new_thread[Result](function: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class PrivateGenerator(TorchFunctionMode):
    """A context in which the calling thread's new layers draw their weights from a generator of their own.

    `torch.random.fork_rng` would rewind the global generator under the other threads that draw from it. With
    `will_load`, the slowest draw is skipped, so every weight must then be loaded.
    """

    def __init__(self, *, will_load: bool = False) -> None:
        super().__init__()
        self._will_load = will_load
        self._generator = torch.Generator()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._will_load and func is torch.nn.init.kaiming_uniform_:
            return args[0] if args else kwargs["tensor"]
        is_random = func in _RANDOM_FUNCTIONS or "generator" in kwargs
        if is_random and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


@contextmanager
def weight_limit(max_weights: int, refusal: str) -> Iterator[None]:
    """Refuse a network that the calling thread builds with more weights than this, before it takes the memory."""
    with within_memory(refusal), _WeightCounter(max_weights, refusal):
        yield


class _WeightCounter(TorchFunctionMode):
    """Sizes each new tensor on the meta device before it is made.

    Building the whole network there first would double the work, and fail for layers that read a tensor's values.
    """

    def __init__(self, max_weights: int, refusal: str) -> None:
        super().__init__()
        self._remaining = max_weights
        self._refusal = refusal

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ALLOCATING_FUNCTIONS and kwargs.get("device") != "meta":
            size = args or (kwargs["size"],)
            self._remaining -= torch.empty(*size, device="meta").numel()
            if self._remaining < 0:
                raise LandgaugeError(self._refusal)
        return func(*args, **kwargs)


@contextmanager
def within_memory(remedy: str) -> Iterator[None]:
    """Turn a refused allocation into a message that ends with this remedy."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        is_of_gpu = not isinstance(error, MemoryError) and "DefaultCPUAllocator" not in str(error)
        raise LandgaugeError(f"There is not enough memory{' on the GPU' if is_of_gpu else ''}. {remedy}") from error


def within_device_memory(device: torch.device) -> AbstractContextManager[None]:
    """Turn a refused allocation into a message for running a trained model, which has no batch size to lower."""
    if device.type == "cpu":
        return within_memory("Close other programs, or set OMP_NUM_THREADS=1 to run one window at a time.")
    return within_memory("Close other programs that use it (nvidia-smi lists them), or pass --device cpu.")


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(words in str(error) for words in _OUT_OF_MEMORY)
