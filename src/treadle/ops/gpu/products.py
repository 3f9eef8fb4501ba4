"""Matrix products for each expert's run of rows, with no look at the runs from the host.

An entry is summed in one order however many rows there are, so with one expert this is bit-exact mode's product too.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from treadle.ops.gpu.tiles import FEWEST_ROWS, product_tiles
from treadle.runtime.cards import Card


@triton.jit
def run_of_tile(Ends, rows, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr):
    """This program's first row, the end of its run, and its expert.

    With no `Ends`, all rows are one run. The grid allows for each run ending in a tile of its own.
    """
    first = tl.program_id(0) * BLOCK_M
    end = rows
    expert = tl.zeros([], tl.int64)
    if Ends is not None:
        e = tl.arange(0, BLOCK_E)
        ends = tl.load(Ends + e, e < EXPERTS, 0)
        starts = tl.load(Ends + e - 1, (e > 0) & (e < EXPERTS), 0)
        tiles = (ends - starts + BLOCK_M - 1) // BLOCK_M
        place = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)
        mine = (place >= 0) & (place < tiles)
        first = tl.sum(tl.where(mine, starts + place * BLOCK_M, 0), 0)
        end = tl.sum(tl.where(mine, ends, 0), 0)
        expert = tl.sum(tl.where(mine, e, 0), 0).to(tl.int64)
    return first, end, expert


@triton.jit(do_not_specialize=["rows"])
def _product(
    X, Weight, Y, Ends, rows, outputs, inputs, expert_stride, output_stride, input_stride,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    first, end, expert = run_of_tile(Ends, rows, EXPERTS, BLOCK_E, BLOCK_M)
    Weight += expert * expert_stride
    m = (first + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    n = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, tl.where(first < end, inputs, 0), BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        x = tl.load(X + m * inputs + k[None, :], (m < end) & (k < inputs)[None, :], 0.0)
        at = n * output_stride + k[:, None].to(tl.int64) * input_stride
        y = tl.dot(x, tl.load(Weight + at, (n < outputs) & (k < inputs)[:, None], 0.0), y, input_precision="ieee")
    tl.store(Y + m * outputs + n, y, (m < end) & (n < outputs))


@triton.jit
def _weight_gradients(DY, X, DWeight, Ends, outputs, inputs, BLOCK: tl.constexpr, BLOCK_M: tl.constexpr):
    expert = tl.program_id(2)
    n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    end = tl.load(Ends + expert)
    gradient = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(tl.load(Ends + expert - 1, expert > 0, 0), end, BLOCK_M):
        m = (first + tl.arange(0, BLOCK_M)).to(tl.int64)
        dy = tl.load(DY + m[None, :] * outputs + n, (m < end)[None, :] & (n < outputs), 0.0)
        x = tl.load(X + m[:, None] * inputs + k, (m < end)[:, None] & (k < inputs), 0.0)
        gradient = tl.dot(dy, x, gradient, input_precision="ieee")
    tl.store(DWeight + (expert.to(tl.int64) * outputs + n) * inputs + k, gradient, (n < outputs) & (k < inputs))


@dataclass(frozen=True)
class Products:
    """Grouped matrix products on one card, with their gradients."""

    card: Card
    exact: bool
    grouped_mm: bool
    """Whether large batches go to torch's grouped product, which on some cards needs no host either."""

    def __call__(self, x: Tensor, weight: Tensor, ends: Tensor | None = None) -> Tensor:
        """`x @ weight.T`; or with `ends`, each run of rows times its own matrix of a stack."""
        return _Product.apply(self, x, weight, ends) if torch.is_grad_enabled() else self.multiply(x, weight, ends)

    def multiply(self, x: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
        stack = weight[None] if ends is None else weight
        experts, outputs, inputs = stack.shape
        rows_each = len(x) // experts
        if self.grouped_mm and ends is not None and rows_each > FEWEST_ROWS and _is_aligned(stack):
            return F.grouped_mm(x.contiguous(), stack.mT, offs=ends)
        tiles = product_tiles(self.card, x.itemsize, None if self.exact else rows_each)
        grid = triton.cdiv(len(x), tiles.rows) + experts - 1, triton.cdiv(outputs, tiles.columns)
        y = x.new_empty(len(x), outputs)
        sizes = (len(x), outputs, inputs, *stack.stride())
        blocks = experts, triton.next_power_of_2(experts), tiles.rows, tiles.columns, tiles.depth
        _product[grid](x.contiguous(), stack, y, ends, *sizes, *blocks, **tiles.options)
        return y

    def weight_gradients(self, dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
        """Each expert's weight gradient. torch's grouped product would need each expert's rows aligned for this."""
        outputs = dy.shape[1]
        inputs = x.shape[1]
        tiles = product_tiles(self.card, x.itemsize, len(x) + FEWEST_ROWS)
        gradient = x.new_empty(len(ends), outputs, inputs)
        grid = triton.cdiv(outputs, tiles.rows), triton.cdiv(inputs, tiles.rows), len(ends)
        tensors = dy.contiguous(), x.contiguous(), gradient, ends
        _weight_gradients[grid](*tensors, outputs, inputs, tiles.rows, tiles.depth, **tiles.options)
        return gradient


def _is_aligned(stack: Tensor) -> bool:
    dense = stack.is_contiguous() or stack.mT.is_contiguous()
    return dense and not any(size * stack.itemsize % 16 for size in stack.shape[1:])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: Products, x: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight, ends)
        ctx.products = products
        return products.multiply(x, weight, ends)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends = ctx.saved_tensors
        needs_x = ctx.needs_input_grad[1]
        if ends is None:  # A gradient need only repeat from run to run, as cuBLAS's does.
            dx = dy @ weight if needs_x else None
            d_weight = None if x is None else dy.T @ x
        else:
            d_weight = None if x is None else ctx.products.weight_gradients(dy, x, ends)
            dx = ctx.products.multiply(dy, weight.mT, ends) if needs_x else None
        return None, dx, d_weight, None
