"""What every block of the decoder is made from, and the batch that they all read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from treadle.ops import LowRank, Matrix, Ops, Prelude, Rotation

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


@dataclass(frozen=True)
class KvState:
    """A key and a value for each earlier token, which the engine keeps in pages."""

    heads: int
    width: int


class Weighted(nn.Module):
    """A layer that multiplies by a matrix, and that LoRA can adapt."""

    ops: Ops
    name: str
    weight: nn.Parameter
    _frozen: Matrix | None = None

    @property
    def matrix(self) -> Matrix:
        return self._frozen or self.ops.matrix(self.weight)

    def freeze(self) -> None:
        """Promises that the weights will never change, unless they are being trained."""
        if self._frozen is None and not self.weight.requires_grad:
            self._frozen = self.ops.matrix(self.weight, constant=True)

    def columns(self) -> dict[str, slice]:
        """The outputs that belong to each of its checkpoint's layers."""
        raise NotImplementedError


class Projection(Weighted):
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
        return self.ops.linear(x, self.matrix, self.bias, updates, before)


class Norm(nn.Module):
    def __init__(self, ops: Ops, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.ops, self.name, self.eps = ops, name, eps
        self.weight = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)
