"""Products with quantised weights, which are widened in registers as they are read.

A tile of weights is some rows by some consecutive inputs. Its codes are read as whole runs of bytes, and its scales and
zeros once for each group. Every kernel here widens a weight to the same bits as `Codes.widened`.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.ops.codes import Codes
from treadle.ops.gpu.products import run_of_tile
from treadle.ops.gpu.tiles import coded_tiles
from treadle.runtime.cards import Card

FEW_CODED_ROWS = 256
"""For more rows than this, it pays to widen a dense layer's weights for cuBLAS."""
MOST_SPLITS = 8
FEWEST_SPLIT_INPUTS = 512
WIDENED_ROWS = 16
WIDENED_INPUTS = 256
SUMMED = 1024
BITS_OF_2_TO_23 = tl.constexpr(0x4B000000)


@triton.jit
def _offset_float(byte):
    """2 ** 23 + byte, made from its bits. A card converts integers at a fraction of the rate of its other work."""
    return (byte.to(tl.int32) | BITS_OF_2_TO_23).to(tl.float32, bitcast=True)


@triton.jit
def _read_groups(
    Scales, Zeros, row, start, INPUTS: tl.constexpr, GROUP: tl.constexpr, SHARED: tl.constexpr, WIDTH: tl.constexpr
):
    """A tile's scales and zeros: one for each run of `SHARED` inputs, which lies inside a group."""
    at = start + tl.arange(0, WIDTH // SHARED)[None, :] * SHARED
    group = row[:, None] * (INPUTS // GROUP) + at // GROUP
    scales = tl.load(Scales + group, at < INPUTS, 0.0)
    zeros = tl.zeros(scales.shape, tl.uint8) if Zeros is None else tl.load(Zeros + group, at < INPUTS, 0)
    return scales, zeros


@triton.jit
def _read_weights(
    Codes, Zeros, Table, scales, zeros, row, start, INPUTS: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr
):
    """A tile's weights in float32: [rows, WIDTH]. Those past the last input are 0."""
    byte = start // WIDTH * (WIDTH * BITS // 8) + tl.arange(0, WIDTH * BITS // 8)[None, :]
    codes = tl.load(Codes + row[:, None] * (INPUTS * BITS // 8) + byte, byte < INPUTS * BITS // 8, 0)
    if BITS == 4:
        codes = codes.to(tl.int32)
        codes = tl.interleave(codes & 15, codes >> 4)
    codes = tl.reshape(codes, [scales.shape[0], scales.shape[1], WIDTH // scales.shape[1]])
    if Table is None:
        values = _offset_float(codes) - _offset_float(zeros)[:, :, None]
    else:
        # A plain load would be pipelined, with a copy to shared memory for each weight.
        table = tl.load(Table + tl.arange(0, 1 << BITS))
        values = tl.reshape(tl.gather(table, tl.ravel(codes).to(tl.int32), 0), codes.shape)
        if Zeros is not None:
            values -= zeros.to(tl.float32)[:, :, None]
    return tl.reshape(values * scales.to(tl.float32)[:, :, None], [scales.shape[0], WIDTH])


@triton.jit(do_not_specialize=["rows"])
def _widen(
    Y, rows, Codes, Scales, Zeros, Table, INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    SHARED: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.program_id(1) * BLOCK_K
    row = tl.minimum(n, rows - 1)
    k = start + tl.arange(0, BLOCK_K)[None, :]
    scales, zeros = _read_groups(Scales, Zeros, row, start, INPUTS, GROUP, SHARED, BLOCK_K)
    weights = _read_weights(Codes, Zeros, Table, scales, zeros, row, start, INPUTS, BITS, BLOCK_K)
    tl.store(Y + n[:, None] * INPUTS + k, weights, (n < rows)[:, None] & (k < INPUTS))


@triton.jit(do_not_specialize=["rows"])
def _coded_product(
    X, Y, Ends, rows, outputs, Codes, Scales, Zeros, Table,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, SHARED: tl.constexpr,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The third axis of the grid splits the inputs, and each split has a `Y` of its own.

    It computes the transpose of a tile, since Hopper takes only a product's left operand from registers.
    """
    first, end, expert = run_of_tile(Ends, rows, EXPERTS, BLOCK_E, BLOCK_M)
    m = (first + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    row = expert * outputs + tl.minimum(n, outputs - 1)
    share = tl.cdiv(tl.cdiv(INPUTS, BLOCK_K), tl.num_programs(2)) * BLOCK_K
    begin = tl.program_id(2) * share
    stop = tl.where(first < end, tl.minimum(begin + share, INPUTS), 0)

    y = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    scales, zeros = _read_groups(Scales, Zeros, row, begin, INPUTS, GROUP, SHARED, BLOCK_K)
    for start in range(begin, stop, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[:, None]
        x = tl.load(X + m * INPUTS + k, (m < end) & (k < INPUTS), 0.0)
        weights = _read_weights(Codes, Zeros, Table, scales, zeros, row, start, INPUTS, BITS, BLOCK_K)
        # These are too narrow for Triton's pipeline to copy, so they are read a turn ahead.
        scales, zeros = _read_groups(Scales, Zeros, row, start + BLOCK_K, INPUTS, GROUP, SHARED, BLOCK_K)
        y = tl.dot(weights.to(x.dtype), x, y, input_precision="ieee")
    tl.store(Y + (tl.program_id(2) * rows + m) * outputs + n[:, None], y, (m < end) & (n < outputs)[:, None])


@triton.jit(do_not_specialize=["splits", "size"])
def _sum_splits(Parts, Y, splits, size, BLOCK: tl.constexpr):
    """Adds up the splits. In order, and with no atomics, so that a result repeats to the bit."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for split in range(splits):
        total += tl.load(Parts + split * size + at, at < size, 0.0)
    tl.store(Y + at, total, at < size)


@triton.jit(do_not_specialize=["rows"])
def _coded_input_gradient(
    DY, DX, Ends, rows, outputs, Codes, Scales, Zeros, Table,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, SHARED: tl.constexpr,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    first, end, expert = run_of_tile(Ends, rows, EXPERTS, BLOCK_E, BLOCK_M)
    m = (first + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    start = tl.program_id(1) * BLOCK_K
    dx = tl.zeros([BLOCK_M, BLOCK_K], tl.float32)
    for first_output in range(0, tl.where(first < end, outputs, 0), BLOCK_N):
        n = first_output + tl.arange(0, BLOCK_N)
        row = expert * outputs + tl.minimum(n, outputs - 1)
        dy = tl.load(DY + m * outputs + n[None, :], (m < end) & (n < outputs)[None, :], 0.0)
        scales, zeros = _read_groups(Scales, Zeros, row, start, INPUTS, GROUP, SHARED, BLOCK_K)
        weights = _read_weights(Codes, Zeros, Table, scales, zeros, row, start, INPUTS, BITS, BLOCK_K)
        dx = tl.dot(dy, weights.to(dy.dtype), dx, input_precision="ieee")
    k = start + tl.arange(0, BLOCK_K)[None, :]
    tl.store(DX + m * INPUTS + k, dx, (m < end) & (k < INPUTS))


def widen(codes: Codes, dtype: torch.dtype) -> Tensor:
    y = torch.empty(len(codes), codes.inputs, dtype=dtype, device=codes.codes.device)
    grid = triton.cdiv(len(codes), WIDENED_ROWS), triton.cdiv(codes.inputs, WIDENED_INPUTS)
    _widen[grid](y, len(codes), *_arguments(codes, WIDENED_INPUTS), WIDENED_ROWS, WIDENED_INPUTS)
    return y


def coded_product(card: Card, x: Tensor, codes: Codes, ends: Tensor | None, *, exact: bool) -> Tensor:
    """`x @ weight.T`, from the weight's codes.

    An `exact` one has one tile and no splits for any number of rows, so an entry is always summed in one order.
    """
    experts = 1 if ends is None else len(ends)
    rows = len(x)
    outputs = len(codes) // experts
    tiles = coded_tiles(card, x.itemsize, None if exact else rows // experts)
    row_tiles = triton.cdiv(rows, tiles.rows) + experts - 1
    column_tiles = triton.cdiv(outputs, tiles.columns)
    busy = min(row_tiles, rows) * column_tiles * tiles.warps
    splits = 1 if exact else count_splits(card, busy, codes.inputs)
    y = x.new_empty(rows, outputs)
    parts = y if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    inputs = x.contiguous(), parts, ends, rows, outputs, *_arguments(codes, tiles.depth)
    blocks = experts, triton.next_power_of_2(experts), tiles.rows, tiles.columns, tiles.depth
    _coded_product[row_tiles, column_tiles, splits](*inputs, *blocks, **tiles.options)
    if splits > 1:
        _sum_splits[(triton.cdiv(y.numel(), SUMMED),)](parts, y, splits, y.numel(), SUMMED)
    return y


def count_splits(card: Card, warps: int, inputs: int) -> int:
    """How many parts the inputs are split into.

    Enough to give each multiprocessor about twelve warps, whose reads then cover each other's waits.
    """
    wanted = 12 * card.multiprocessors // max(warps, 1)
    return max(1, min(wanted, inputs // FEWEST_SPLIT_INPUTS, MOST_SPLITS))


def coded_input_gradient(card: Card, dy: Tensor, codes: Codes, ends: Tensor) -> Tensor:
    experts = len(ends)
    tiles = coded_tiles(card, dy.itemsize, None)
    dx = dy.new_empty(len(dy), codes.inputs)
    grid = triton.cdiv(len(dy), tiles.rows) + experts - 1, triton.cdiv(codes.inputs, tiles.columns)
    inputs = dy.contiguous(), dx, ends, *dy.shape, *_arguments(codes, tiles.columns)
    blocks = experts, triton.next_power_of_2(experts), tiles.rows, min(tiles.depth, 64), tiles.columns
    _coded_input_gradient[grid](*inputs, *blocks, **tiles.options)
    return dx


def _arguments(codes: Codes, tile_inputs: int) -> tuple[Any, ...]:
    table = None if codes.counts else codes.table
    shared = math.gcd(codes.group, tile_inputs)
    return codes.codes, codes.scales, codes.zeros, table, codes.inputs, codes.bits, codes.group, shared
