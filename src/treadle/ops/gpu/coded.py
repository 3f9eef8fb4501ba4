"""Products with quantised weights, which are widened in registers as they are read."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.ops.codes import Codes
from treadle.ops.gpu.products import run_of_tile
from treadle.ops.gpu.tiles import product_tiles
from treadle.runtime.cards import Card

FEW_CODED_ROWS = 256
"""For more rows than this, it pays to widen a dense layer's weights for cuBLAS."""
BLOCK = 1024


@triton.jit
def _weights(
    Codes, Scales, Zeros, Table, row, at, there, INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr
):
    code = tl.load(Codes + row * (INPUTS * BITS // 8) + at * BITS // 8, there, 0).to(tl.int32)
    if BITS == 4:
        code = (code >> (at % 2 * 4)) & 15
    value = code.to(tl.float32) if Table is None else tl.load(Table + code)
    group = row * (INPUTS // GROUP) + at // GROUP
    if Zeros is not None:
        value -= tl.load(Zeros + group, there, 0).to(tl.float32)
    return value * tl.load(Scales + group, there, 0.0).to(tl.float32)


@triton.jit
def _widen(
    Y, Codes, Scales, Zeros, Table, INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr
):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    weights = _weights(Codes, Scales, Zeros, Table, row, at, at < INPUTS, INPUTS, BITS, GROUP)
    tl.store(Y + row * INPUTS + at, weights, at < INPUTS)


@triton.jit(do_not_specialize=["rows"])
def _coded_product(
    X, Y, Ends, rows, columns, depth, Codes, Scales, Zeros, Table,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, BACKWARD: tl.constexpr,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    first, end, expert = run_of_tile(Ends, rows, EXPERTS, BLOCK_E, BLOCK_M)
    m, n = (
        (first + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None],
        tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :],
    )
    y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, tl.where(first < end, depth, 0), BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        x = tl.load(X + m * depth + k[None, :], (m < end) & (k < depth)[None, :], 0.0)
        there = (n < columns) & (k < depth)[:, None]
        if BACKWARD:
            w = _weights(Codes, Scales, Zeros, Table, expert * depth + k[:, None], n, there, INPUTS, BITS, GROUP)
        else:
            w = _weights(Codes, Scales, Zeros, Table, expert * columns + n, k[:, None], there, INPUTS, BITS, GROUP)
        y = tl.dot(x, w.to(x.dtype), y, input_precision="ieee")
    tl.store(Y + m * columns + n, y, (m < end) & (n < columns))


def widen(codes: Codes, dtype: torch.dtype) -> Tensor:
    y = torch.empty(len(codes), codes.inputs, dtype=dtype, device=codes.codes.device)
    _widen[len(codes), triton.cdiv(codes.inputs, BLOCK)](y, *_arguments(codes), BLOCK)
    return y


def coded_product(card: Card, x: Tensor, codes: Codes, ends: Tensor | None, *, backward: bool) -> Tensor:
    """One tile serves every number of rows, so an entry is always summed in one order."""
    experts, tiles = 1 if ends is None else len(ends), product_tiles(card, x.itemsize, None)
    y = x.new_empty(len(x), codes.inputs if backward else len(codes) // experts)
    grid = triton.cdiv(len(x), tiles.rows) + experts - 1, triton.cdiv(y.shape[1], tiles.columns)
    blocks = experts, triton.next_power_of_2(experts), tiles.rows, tiles.columns, min(tiles.depth, 32)
    inputs = x.contiguous(), y, ends, *y.shape, x.shape[1], *_arguments(codes), backward
    _coded_product[grid](*inputs, *blocks, num_warps=8, num_stages=1)
    return y


def _arguments(codes: Codes) -> tuple[Any, ...]:
    table = None if codes.counts else codes.table
    return codes.codes, codes.scales, codes.zeros, table, codes.inputs, codes.bits, codes.group
