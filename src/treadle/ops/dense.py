"""How a stack of Llama-like layers is described to operators that can run all of it in one call."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from treadle.ops.layouts import Attend, LowRank, Rotation
from treadle.ops.matrix import Matrix


class DenseLinear(NamedTuple):
    matrix: Matrix
    bias: Tensor | None
    update: LowRank | None


class DenseNorm(NamedTuple):
    weight: Tensor
    eps: float


class DenseLayer(NamedTuple):
    """Attention and then a SwiGLU block, each after a norm and each added to the stream."""

    norms: tuple[DenseNorm | None, ...]
    """Before attention, of the queries, of the keys, and before the feed-forward block."""
    linears: tuple[DenseLinear, ...]
    """The fused queries, keys and values; attention's output; the fused gate and up; and down."""
    heads: tuple[int, int, int]
    """Query heads, key-value heads, and their width."""


class LayerCache(NamedTuple):
    """What one layer's attention reads in a sampler's pass."""

    keys_and_values: Tensor
    """[2, slots, key-value heads, width]."""
    rotation: Rotation
    plan: Attend


class LayerStack(Protocol):
    def __call__(self, stream_TD: Tensor, caches: Sequence[LayerCache], slots_T: Tensor) -> Tensor | None:
        """The stream after the last layer, or None for a batch that is better run layer by layer."""
