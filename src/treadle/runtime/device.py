"""The choice of device, and the one thread that computes on it."""

from __future__ import annotations

import contextlib
import functools
import gc
import platform
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import psutil
import torch

from treadle.errors import TreadleError
from treadle.runtime.cards import Card
from treadle.runtime.environ import DETERMINISTIC, with_variables
from treadle.runtime.host_memory import total_host_memory
from treadle.runtime.restoring import afterwards

P = ParamSpec("P")
R = TypeVar("R")

_THREAD_NAME = "treadle-device"
# The CPU's and Apple's allocators, Triton and cuBLAS raise a plain RuntimeError.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
# Their activations pass float16's 65,504. Each name stands for every model type that contains it.
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma4", "glm4")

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


def choose_device(name: str = "auto", *, exact: bool = False) -> torch.device:
    """The device that a setting names.

    Apple's GPU has no bit-exact operators, so `auto` leaves it out for a run that must be `exact`.
    """
    if name == "auto":
        apple = torch.backends.mps.is_available() and not exact
        if torch.cuda.is_available():
            name = "cuda"
        elif apple:
            name = "mps"
        else:
            name = "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index or "0").isdigit():
        raise TreadleError(f"device is {name!r}. Choose auto, cpu, mps, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise TreadleError(f"device is {name!r}, but torch sees {torch.cuda.device_count()} CUDA devices.")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise TreadleError(f"device is {name!r}, but torch sees no Apple GPU.")
    if kind != "cuda":
        return torch.device(kind)
    # torch may prefer cuDNN's attention, which builds a plan for each new length. Here no two passes have one length.
    afterwards(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)
    afterwards(torch.cuda.empty_cache)
    device = torch.device("cuda", int(index or 0))
    on_device_thread(make_current)(device)
    return device


def is_card(device: torch.device) -> bool:
    """Whether it is sized like a CUDA card. The meta device stands in for one wherever work is counted, not done."""
    return device.type in ("cuda", "meta")


def card_of(device: torch.device) -> Card | None:
    if device.type != "cuda":
        return None
    found = torch.cuda.get_device_properties(device)
    arch = found.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
    shared = getattr(found, "shared_memory_per_block_optin", found.shared_memory_per_block)  # AMD has no such option.
    return Card(found.name, found.total_memory, arch, found.multi_processor_count, shared)


def make_current(device: torch.device) -> None:
    """Makes a GPU this thread's current device.

    Triton and CUDA graphs go by the thread's device, not a tensor's, and another model may have changed it.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)


def choose_dtype(name: str, card: Card | None, device: torch.device | None = None, model_type: str = "") -> torch.dtype:
    """The dtype that a setting names.

    Without a card or a device, it chooses for the CPU. `model_type` is that of the model's config.json.
    """
    if name == "fastest" and card is None and (device is None or device.type == "cpu") and quick_at_bfloat16():
        return torch.bfloat16
    if name in ("auto", "fastest"):
        return torch.float32 if card is None else _dtype_of_card(card, model_type)
    if name not in ("float32", "bfloat16", "float16"):
        raise TreadleError(f"dtype is {name!r}. Choose auto, fastest, float32, bfloat16 or float16.")
    return getattr(torch, name)


def _dtype_of_card(card: Card, model_type: str) -> torch.dtype:
    if not card.before_ampere:
        return torch.bfloat16
    overflows = any(family in model_type for family in _OVERFLOW_FLOAT16)
    return torch.float32 if overflows else torch.float16


def quick_at_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 itself. Elsewhere torch emulates it, far more slowly than float32."""
    if not torch.backends.mkldnn.is_available():
        return False
    if platform.machine() == "aarch64":  # Linux's name. Apple's processors are quicker in float32, through their BLAS.
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.cpu._is_avx512_bf16_supported()


def has_amx() -> bool:
    """Whether the processor has Intel's matrix unit, which only oneDNN's products use."""
    return quick_at_bfloat16() and torch.cpu._is_amx_tile_supported()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """An array or a list as a tensor on the device. A plain copy to a card would wait for all its queued work."""
    host = torch.as_tensor(values, dtype=dtype)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=is_card(device))


def free_memory(device: torch.device) -> int:
    """Bytes that could be allocated now."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    held = torch.mps.current_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss
    return max(0, min(psutil.virtual_memory().available, total_memory(device) - held))


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return total_host_memory()


def return_memory(device: torch.device) -> None:
    """Gives the blocks that torch keeps for later back to the driver, so that tensors of other sizes find room."""
    gc.collect()
    if device.type in ("cuda", "mps"):
        torch.get_device_module(device).empty_cache()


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


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)


@contextlib.contextmanager
def explain_out_of_memory(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise TreadleError(f"Out of memory while {doing}. {remedy}") from error
        raise
