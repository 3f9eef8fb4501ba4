"""The model's operators. `Ops` is the plain form of each; a subclass swaps in faster twins.

Tensor names end in their axes: T tokens, S cache slots, D model width, H query heads, G key-value heads,
K head width, V vocabulary.
"""

import functools
import logging

import torch

from treadle.errors import TreadleError
from treadle.ops.cpu import CpuOps
from treadle.ops.cpu.compiled import CompiledOps
from treadle.ops.cpu.compiler import BuildError, load_kernels
from treadle.ops.cpu.exact import ExactCpuOps
from treadle.ops.layouts import Attend, Decoding, LowRank, Rotation, Span, Tree
from treadle.ops.reference import Ops, Prelude
from treadle.ops.trial import Sizes, disagreement

__all__ = ["Attend", "Decoding", "LowRank", "Ops", "Prelude", "Rotation", "Sizes", "Span", "Tree", "choose_ops"]


log = logging.getLogger(__name__)


def choose_ops(device: torch.device, dtype: torch.dtype, sizes: Sizes, *, exact: bool = False) -> Ops:
    """The fastest that work here. Exact ones have no slower stand-in, so without them it raises."""
    try:
        return _fused(device, dtype, sizes, exact) if device.type == "cuda" else _compiled(dtype, exact)
    except BuildError as error:
        if exact:
            raise TreadleError(f"deterministic = true cannot be kept: {error}.") from error
        if device.type == "cuda":
            log.warning("THE GPU KERNELS ARE OFF, and every step will be many times slower: %s.", error)
            return Ops()
        log.warning("Sampling will be slower: %s.", error)
        return CpuOps()


def _compiled(dtype: torch.dtype, exact: bool) -> Ops:
    if dtype != torch.float32:
        if exact:
            raise BuildError('on a CPU it needs dtype = "float32"')
        return CpuOps()
    try:
        return (ExactCpuOps if exact else CompiledOps)(load_kernels())
    except BuildError as error:
        raise BuildError(f"the CPU kernels need a C compiler with OpenMP, such as gcc ({error})") from error


@functools.cache
def _fused(device: torch.device, dtype: torch.dtype, sizes: Sizes, exact: bool) -> Ops:
    try:
        from treadle.ops.gpu.fused import FusedOps

        fault = disagreement(ops := FusedOps(exact=exact), sizes, device, dtype)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton may be missing, lack a C compiler, or not know this GPU.
        raise BuildError(f"they did not build ({type(error).__name__}: {error})") from error
    if fault:
        raise BuildError(f"against the plain operators, {fault}")
    return ops
