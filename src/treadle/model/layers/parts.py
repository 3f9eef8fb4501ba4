"""What every block of the decoder is made from, and the batch that they all read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from treadle.ops import LowRank, Ops, Prelude, Rotation

Adapters = Sequence[tuple[slice, Mapping[str, LowRank]]]
"""The adapter of each run of tokens that has one, as updates by projection name."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """Tokens of any number of sequences, end to end."""

    tokens: Tensor
    positions: Tensor
    attend: Callable[[int, Tensor, Tensor, Tensor, Rotation], Tensor]
    """(layer, queries, keys, values, their rotation) -> outputs. It alone knows which tokens see each other."""
    route: Callable[[int, Tensor], Tensor]
    """(layer, the router's own choice of experts) -> the experts to use. It may record them, or replay others."""
    adapters: Adapters = ()


class Projection(nn.Module):
    """Linear layers that read the same input, fused. `parts` gives their checkpoint names and widths."""

    def __init__(self, ops: Ops, inputs: int, parts: dict[str, int], bias: bool = False) -> None:
        super().__init__()
        self.ops, self.parts, self.name = ops, parts, next(iter(parts))
        self.weight = nn.Parameter(torch.empty(sum(parts.values()), inputs))
        self.bias = nn.Parameter(torch.empty(len(self.weight))) if bias else None

    def columns(self) -> dict[str, slice]:
        columns, start = {}, 0
        for name, width in self.parts.items():
            columns[name], start = slice(start, start + width), start + width
        return columns

    def forward(self, x: Tensor, adapters: Adapters, before: Prelude = None) -> Tensor:
        updates = [(rows, adapter[self.name]) for rows, adapter in adapters if self.name in adapter]
        return self.ops.linear(x, self.weight, self.bias, updates, before)


class Norm(nn.Module):
    def __init__(self, ops: Ops, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.ops, self.name, self.eps = ops, name, eps
        self.weight = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)
