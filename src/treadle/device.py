"""The choice of device, and the one thread that computes on it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ParamSpec, TypeVar

import psutil
import torch

from treadle.environ import DETERMINISTIC, with_variables
from treadle.errors import TreadleError

P = ParamSpec("P")
R = TypeVar("R")

_THREAD_NAME = "treadle-device"

# Each thread that calls torch gets its own OpenMP team. Once the teams outnumber the cores they sleep between
# operators instead of spinning, which costs a decode step about a fifth. So sampler and learner take turns on one.
device_thread = ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)


def on_device_thread(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a function run on the device thread, while its caller waits."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if threading.current_thread().name.startswith(_THREAD_NAME):
            return function(*args, **kwargs)
        return device_thread.submit(function, *args, **kwargs).result()

    return call


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise TreadleError(f"device is {name!r}. Choose auto, cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise TreadleError(f"device is {name!r}, but torch sees {torch.cuda.device_count()} CUDA devices.")
    if kind == "cpu":
        return torch.device("cpu")
    # torch may prefer cuDNN's attention, which builds a plan for each new length. Here no two passes have one length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    on_device_thread(make_current)(device := torch.device("cuda", int(index or 0)))
    return device


def make_current(device: torch.device) -> None:
    """Triton and CUDA graphs go by the thread's device, not a tensor's, and another model may have changed it."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    if name not in ("float32", "bfloat16"):
        raise TreadleError(f"dtype is {name!r}. Choose auto, float32 or bfloat16.")
    return getattr(torch, name)


def free_memory(device: torch.device) -> int:
    """Bytes that could be allocated now."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")  # In a container, psutil reports the host's memory.
    if limit.is_file() and (text := limit.read_text().strip()).isdigit():
        return max(0, min(available, int(text) - psutil.Process().memory_info().rss))
    return available


def total_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


@contextlib.contextmanager
def repeatable_sums(wanted: bool) -> Iterator[None]:
    """Keeps torch from adding up a gradient with atomics, in whatever order its threads arrive."""
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    try:
        with with_variables(DETERMINISTIC):
            yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


@contextlib.contextmanager
def explain_out_of_memory(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU allocator raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise TreadleError(f"Out of memory while {doing}. {remedy}") from error
        raise
