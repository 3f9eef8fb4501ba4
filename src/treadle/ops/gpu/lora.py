"""Launches LoRA's kernels: one or two for an update in sampling, and five for its two passes in training.

The sampler and the learner round at the same places: the factors, the low-rank activations, and the sum of the layer's
output and the update. An update is never added to a weight, where a small one would be rounded away.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from treadle.ops.frozen_lora import FrozenLayer
from treadle.ops.gpu import lora_kernels as kernels
from treadle.ops.gpu.tiles import FEWEST_ROWS, lora_tiles
from treadle.ops.layouts import LowRank
from treadle.runtime.cards import Card

MOST_PARTS = 4
BLOCK_N = 64
BLOCK_R = 32
# One launch makes a whole update for up to so many rows, if a program reads no more numbers of x and A than this.
FEW_ROWS = 512
MOST_READ_AGAIN = 160_000


@dataclass(frozen=True)
class LoraProducts:
    """LoRA's shrink and expand products on one card."""

    card: Card

    def takes(self, lora: LowRank) -> bool:
        """Whether the kernels serve this update. Before Ampere only cuBLAS uses the tensor cores."""
        return len(lora.b) <= MOST_PARTS and not self.card.before_ampere

    def train(self, x: Tensor, layer: FrozenLayer) -> Tensor:
        """The twin of `frozen_lora_linear`."""
        inputs = layer.before(x) if layer.before else x
        return _FrozenLoraLinear.apply(self, layer, inputs, x.detach(), layer.lora.a, *layer.lora.b)

    def add_update(self, y: Tensor, x: Tensor, lora: LowRank) -> None:
        """Adds the update of `x` to `y`, with no gradient."""
        rows, inputs = x.shape
        if lora.a.dtype != x.dtype:
            self.expand(y, self.shrink(x, _transposed_a(lora)), lora)
        elif rows <= FEW_ROWS and lora.rank <= BLOCK_R and (FEWEST_ROWS + lora.rank) * inputs <= MOST_READ_AGAIN:
            self._shrink_and_expand(y, x, lora)
        else:
            self.expand(y, F.linear(x, lora.a), lora)

    def shrink(self, wide: Tensor, lora: LowRank) -> Tensor:
        """Each part's columns times its B and the scale, side by side."""
        tiles = lora_tiles(self.card, wide.itemsize)
        low = wide.new_empty(len(wide), len(lora.b) * lora.rank)
        grid = triton.cdiv(len(wide), tiles.rows), triton.cdiv(lora.rank, BLOCK_R), len(lora.b)
        inputs = wide.contiguous(), low, float(lora.scale), *wide.shape, *_strided_parts(lora)
        kernels.shrink[grid](*inputs, tiles.rows, BLOCK_R, tiles.depth, **tiles.options)
        return low

    def expand(self, wide: Tensor, low: Tensor, lora: LowRank) -> None:
        """Adds to each part's columns its share of `low`, times the transpose of its B and the scale."""
        assert wide.is_contiguous()
        tiles = lora_tiles(self.card, wide.itemsize)
        grid = triton.cdiv(len(wide), tiles.rows), triton.cdiv(_widest(lora), BLOCK_N), len(lora.b)
        inputs = wide, low, lora.gate, float(lora.scale), *wide.shape, *_strided_parts(lora)
        kernels.expand[grid](*inputs, tiles.rows, BLOCK_N, BLOCK_R, num_stages=1, num_warps=tiles.warps)

    def factor_gradients(self, dy: Tensor, low: Tensor, x: Tensor, d_low: Tensor, lora: LowRank) -> list[Tensor]:
        """The gradients of A and of each B, in their own dtype."""
        tiles = lora_tiles(self.card, x.itemsize)
        inputs = x.shape[1]
        d_a, *d_b = (factor.new_empty(factor.shape) for factor in (lora.a, *lora.b))
        grid = triton.cdiv(max(_widest(lora), inputs), BLOCK_N), triton.cdiv(lora.rank, BLOCK_R), 2 * len(d_b)
        tensors = (dy, low, x.contiguous(), d_low, d_a)
        sizes = (*dy.shape, inputs, lora.rank)
        arguments = *tensors, float(lora.scale), *sizes, *_parts(d_b, lora.columns)
        kernels.factor_gradients[grid](*arguments, BLOCK_N, BLOCK_R, tiles.depth, **tiles.options)
        return [d_a, *d_b]

    def _shrink_and_expand(self, y: Tensor, x: Tensor, lora: LowRank) -> None:
        assert y.is_contiguous()
        tiles = lora_tiles(self.card, x.itemsize)
        row_tiles = triton.cdiv(len(x), FEWEST_ROWS)
        parts = len(lora.b)
        # One program for each multiprocessor. More would only read x and A more often.
        idle = self.card.multiprocessors // max(row_tiles * parts, 1)
        shares = max(1, min(idle, triton.cdiv(_widest(lora), tiles.columns)))
        tensors = (y, x.contiguous(), lora.a.contiguous(), lora.gate)
        sizes = (*y.shape, x.shape[1], lora.rank)
        arguments = *tensors, float(lora.scale), *sizes, *_parts([b.contiguous() for b in lora.b], lora.columns)
        blocks = FEWEST_ROWS, tiles.columns, BLOCK_R, 2 * tiles.depth
        kernels.shrink_and_expand[row_tiles, shares, parts](*arguments, *blocks, **tiles.options)


class _FrozenLoraLinear(torch.autograd.Function):
    """A frozen layer's product and its LoRA update, as one node of the graph.

    Like `frozen_lora_linear`, it keeps `source` instead of `x`. The factors' gradients are never rounded.
    """

    @staticmethod
    def forward(
        ctx: Any, products: LoraProducts, layer: FrozenLayer, x: Tensor, source: Tensor, *factors: Tensor
    ) -> Tensor:
        y = layer.matrix.product(x, layer.bias)
        low = products.shrink(x, _transposed_a(layer.lora))
        products.expand(y, low, layer.lora)
        ctx.save_for_backward(source, low, *factors)
        ctx.products = products
        ctx.layer = layer
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        source, low, a, *b = ctx.saved_tensors
        products = ctx.products
        layer = ctx.layer
        lora = replace(layer.lora, a=a, b=tuple(b))
        dy = dy.contiguous()
        dx = None
        d_low = products.shrink(dy, lora)
        if ctx.needs_input_grad[2]:
            dx = layer.matrix.input_gradient(dy)
            products.expand(dx, d_low, _transposed_a(lora))
        x = layer.before(source) if layer.before else source
        return None, None, dx, None, *products.factor_gradients(dy, low, x, d_low, lora)


def _transposed_a(lora: LowRank) -> LowRank:
    """A in the place of B, as one part over all the inputs, so that the same kernels multiply by it."""
    return LowRank(lora.a, (lora.a.T,), (slice(0, lora.a.shape[1]),), 1.0)


def _widest(lora: LowRank) -> int:
    return max(len(b) for b in lora.b)


def _strided_parts(lora: LowRank) -> list[Any]:
    """The rank, the two strides that all the factors share, and the parts."""
    if len(lora.b) == 1:
        return [lora.rank, *lora.b[0].stride(), *_parts(lora.b, lora.columns)]
    return [lora.rank, lora.rank, 1, *_parts([b.contiguous() for b in lora.b], lora.columns)]


def _parts(factors: Sequence[Tensor], columns: Sequence[slice]) -> list[Any]:
    """Four factors, four starts and four widths. The last part fills the spare places, so one kernel serves all."""
    places = [min(place, len(factors) - 1) for place in range(MOST_PARTS)]
    starts = [columns[at].start for at in places]
    widths = [len(factors[at]) for at in places]
    return [*(factors[at] for at in places), *starts, *widths]
