"""The model's operators. `Ops` is the plain form of each; a subclass swaps in faster twins.

Tensor names end in their axes: T tokens, S cache slots, D model width, H query heads, G key-value heads,
K head width, V vocabulary.
"""

import torch

from treadle.ops.cpu import CpuOps
from treadle.ops.layouts import Attend, LowRank, Span, Tree
from treadle.ops.reference import Ops, Prelude

__all__ = ["Attend", "LowRank", "Ops", "Prelude", "Span", "Tree", "choose_ops"]


def choose_ops(device: torch.device, *, plain: bool = False) -> Ops:
    return CpuOps() if device.type == "cpu" and not plain else Ops()
