"""How a batch is described to the operators."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Attention that is planned once for a batch and used by every layer: (queries, keys, values) -> outputs."""


@dataclass(frozen=True, eq=False)
class Tree:
    """Rows that share prefixes, laid out depth first. Token i sees token j where j <= i < ends[j]."""

    positions: np.ndarray
    ends: np.ndarray
    """Where the descendants of each token end."""

    def visible(self, queries: slice, keys: slice, window: int | None) -> np.ndarray:
        i, j = np.arange(queries.start, queries.stop)[:, None], np.arange(keys.start, keys.stop)
        seen = (j <= i) & (i < self.ends[keys])
        return seen if window is None else seen & (self.positions[queries, None] - self.positions[keys] < window)


@dataclass(frozen=True, eq=False)
class Span:
    """The newest `length` tokens of one sequence, which stand at `start` in the batch."""

    start: int
    length: int
    slots: np.ndarray
    """The cache slot of every token of the sequence so far, these included."""

    def slots_in(self, window: int | None) -> np.ndarray:
        return self.slots if window is None else self.slots[-(window + self.length - 1) :]


@dataclass(frozen=True, eq=False)
class LowRank:
    """LoRA on a fused projection. Part i adds `scale * x @ a_i.T @ b[i].T` to its own `columns[i]` of the output."""

    a: Tensor
    """The parts' down-projections, stacked: [parts * rank, inputs]."""
    b: tuple[Tensor, ...]
    columns: tuple[slice, ...]
    scale: float

    @property
    def rank(self) -> int:
        return self.b[0].shape[-1]

    def joined(self) -> "LowRank":
        """A copy with one part, for decoding, where the number of products matters more than their size."""
        first, rank = self.columns[0].start, self.rank
        b = self.a.new_zeros(len(self.a), self.columns[-1].stop - first).T
        for index, (part, columns) in enumerate(zip(self.b, self.columns, strict=True)):
            b[columns.start - first : columns.stop - first, index * rank : (index + 1) * rank] = part
        return LowRank(self.a.T.contiguous().T, (b,), (slice(first, self.columns[-1].stop),), self.scale)
