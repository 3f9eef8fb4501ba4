"""Matrix products for each expert's run of rows, with no look at the runs from the host.

An entry is summed in one order however many rows there are, so with one expert this is bit-exact mode's product too.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 64


@triton.jit(do_not_specialize=["rows"])
def _product(
    X, Weight, Y, Ends, rows, outputs, inputs, expert_stride, output_stride, input_stride,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """With no `Ends`, all rows are one run. The grid allows for each run ending in a tile of its own."""
    first, end = tl.program_id(0) * BLOCK, rows
    if Ends is not None:
        e = tl.arange(0, BLOCK_E)
        ends, starts = tl.load(Ends + e, e < EXPERTS, 0), tl.load(Ends + e - 1, (e > 0) & (e < EXPERTS), 0)
        tiles = (ends - starts + BLOCK - 1) // BLOCK
        place = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)
        mine = (place >= 0) & (place < tiles)
        first, end = tl.sum(tl.where(mine, starts + place * BLOCK, 0), 0), tl.sum(tl.where(mine, ends, 0), 0)
        Weight += tl.sum(tl.where(mine, e, 0), 0).to(tl.int64) * expert_stride
    m = (first + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    n = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
    y = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, tl.where(first < end, inputs, 0), BLOCK):
        k = start + tl.arange(0, BLOCK)
        x = tl.load(X + m * inputs + k[None, :], (m < end) & (k < inputs)[None, :], 0.0)
        at = n * output_stride + k[:, None].to(tl.int64) * input_stride
        y = tl.dot(x, tl.load(Weight + at, (n < outputs) & (k < inputs)[:, None], 0.0), y, input_precision="ieee")
    tl.store(Y + m * outputs + n, y, (m < end) & (n < outputs))


@triton.jit
def _weight_gradients(DY, X, DWeight, Ends, outputs, inputs, BLOCK: tl.constexpr):
    expert = tl.program_id(2)
    n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    end, gradient = tl.load(Ends + expert), tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(tl.load(Ends + expert - 1, expert > 0, 0), end, BLOCK):
        m = (first + tl.arange(0, BLOCK)).to(tl.int64)
        dy = tl.load(DY + m[None, :] * outputs + n, (m < end)[None, :] & (n < outputs), 0.0)
        x = tl.load(X + m[:, None] * inputs + k, (m < end)[:, None] & (k < inputs), 0.0)
        gradient = tl.dot(dy, x, gradient, input_precision="ieee")
    tl.store(DWeight + (expert.to(tl.int64) * outputs + n) * inputs + k, gradient, (n < outputs) & (k < inputs))


def product(x: Tensor, weight: Tensor, ends: Tensor | None = None) -> Tensor:
    """`x @ weight.T`; or with `ends`, each run of rows times its own matrix of a stack."""
    return _Product.apply(x, weight, ends) if torch.is_grad_enabled() else _multiply(x, weight, ends)


def _multiply(x: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
    stack = weight[None] if ends is None else weight
    experts, outputs, inputs = stack.shape
    y, grid = x.new_empty(len(x), outputs), (triton.cdiv(len(x), BLOCK) + experts - 1, triton.cdiv(outputs, BLOCK))
    sizes = len(x), outputs, inputs, *stack.stride(), experts, triton.next_power_of_2(experts), BLOCK
    _product[grid](x.contiguous(), stack, y, ends, *sizes)
    return y


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, ends)
        return _multiply(x, weight, ends)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, ends), needs_x = ctx.saved_tensors, ctx.needs_input_grad[0]
        if ends is None:  # A gradient need only repeat from run to run, as cuBLAS's does.
            return dy @ weight if needs_x else None, None if x is None else dy.T @ x, None
        d_weight = None if x is None else weight.new_empty(weight.shape)
        if x is not None:
            experts, outputs, inputs = weight.shape
            grid = triton.cdiv(outputs, BLOCK), triton.cdiv(inputs, BLOCK), experts
            _weight_gradients[grid](dy.contiguous(), x.contiguous(), d_weight, ends, outputs, inputs, BLOCK)
        return _multiply(dy, weight.mT, ends) if needs_x else None, d_weight, None
