"""The model's operators. `Ops` is the plain form of each; a subclass swaps in faster twins.

Tensor names end in their axes: T tokens, S cache slots, D model width, H query heads, G key-value heads,
K head width, V vocabulary.
"""

import logging

import torch

from treadle.ops.cpu import CpuOps
from treadle.ops.cpu.compiled import CompiledOps
from treadle.ops.cpu.compiler import BuildError, load_kernels
from treadle.ops.layouts import Attend, LowRank, Span, Tree
from treadle.ops.reference import Ops, Prelude

__all__ = ["Attend", "LowRank", "Ops", "Prelude", "Span", "Tree", "choose_ops"]


log = logging.getLogger(__name__)


def choose_ops(device: torch.device, dtype: torch.dtype, *, plain: bool = False) -> Ops:
    if plain or device.type != "cpu":
        return Ops()
    if dtype != torch.float32:
        return CpuOps()
    try:
        return CompiledOps(load_kernels())
    except BuildError as error:
        log.warning("Sampling will be slower: the CPU kernels need a C compiler with OpenMP, such as gcc (%s).", error)
        return CpuOps()
