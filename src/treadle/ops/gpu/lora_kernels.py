"""LoRA's products, each for all the parts of a fused projection at once.

`Wide` is a layer's input or output, or a gradient of one, and `Low` is [rows, parts * rank]. A part has a run of
`Wide`'s columns, and a factor that is [width, rank] by its two strides: a B, or all of A transposed. Factors are
rounded to `Wide`'s dtype as they are read, so float32 masters need no copy.
"""

import triton
import triton.language as tl


@triton.jit
def _of_part(part, first, second, third, fourth):
    return tl.where(part < 2, tl.where(part == 0, first, second), tl.where(part == 2, third, fourth))


@triton.jit
def _product(Left, left_there, left_step, Right, right_there, right_step, depth, BLOCK_K: tl.constexpr):
    """A tile in float32, from pointers to the starts of its left rows and of its right columns."""
    total = tl.zeros([Left.shape[0], Right.shape[1]], tl.float32)
    for start in range(0, depth, BLOCK_K):
        k = (start + tl.arange(0, BLOCK_K)).to(tl.int64)
        left = tl.load(Left + k[None, :] * left_step, left_there & (k < depth)[None, :], 0.0)
        right = tl.load(Right + k[:, None] * right_step, right_there & (k < depth)[:, None], 0.0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    return total


@triton.jit
def _scale_of_rows(Gate, scale, m, rows):
    return tl.full(m.shape, scale, tl.float32) if Gate is None else tl.load(Gate + m, m < rows, 0.0)


@triton.jit(do_not_specialize=["rows"])
def shrink(
    Wide, Low, scale, rows, columns, rank, column_stride, rank_stride,
    F0, F1, F2, F3, start0, start1, start2, start3, width0, width1, width2, width3,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """low = scale * wide @ factor. The grid is rows, ranks and parts."""
    part = tl.program_id(2)
    Factor = _of_part(part, F0, F1, F2, F3)
    start = _of_part(part, start0, start1, start2, start3)
    width = _of_part(part, width0, width1, width2, width3)
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    r = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    Rows = Wide + m * columns + start
    Ranks = Factor + r * rank_stride
    low = _product(Rows, m < rows, 1, Ranks, r < rank, column_stride, width, BLOCK_K)
    tl.store(Low + (m * tl.num_programs(2) + part) * rank + r, low * scale, (m < rows) & (r < rank))


@triton.jit(do_not_specialize=["rows"])
def expand(
    Wide, Low, Gate, scale, rows, columns, rank, column_stride, rank_stride,
    F0, F1, F2, F3, start0, start1, start2, start3, width0, width1, width2, width3,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """wide += scale * low @ factor.T, rounded once. The grid is rows, the widest part's columns, and parts."""
    part = tl.program_id(2)
    Factor = _of_part(part, F0, F1, F2, F3)
    start = _of_part(part, start0, start1, start2, start3)
    width = _of_part(part, width0, width1, width2, width3)
    if tl.program_id(1) * BLOCK_N < width:
        m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        Own = Wide + m * columns + start + n
        there = (m < rows) & (n < width)
        before = tl.load(Own, there, 0.0)
        Rows = Low + (m * tl.num_programs(2) + part) * rank
        Columns = Factor + n * column_stride
        update = _product(Rows, m < rows, 1, Columns, n < width, rank_stride, rank, BLOCK_R)
        tl.store(Own, before.to(tl.float32) + update * _scale_of_rows(Gate, scale, m, rows), there)


@triton.jit(do_not_specialize=["rows"])
def shrink_and_expand(
    Y, X, A, Gate, scale, rows, columns, inputs, rank,
    B0, B1, B2, B3, start0, start1, start2, start3, width0, width1, width2, width3,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Both for a few rows, rounded at the same places. The grid is rows, shares of the columns, and parts.

    Each share computes its rows' low-rank activations for itself, so none waits for another.
    """
    part = tl.program_id(2)
    B = _of_part(part, B0, B1, B2, B3)
    start = _of_part(part, start0, start1, start2, start3)
    width = _of_part(part, width0, width1, width2, width3)
    if tl.program_id(1) * BLOCK_N < width:
        m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        r = tl.arange(0, BLOCK_R)
        Ranks = A + (part * rank + r[None, :]) * inputs
        low = _product(X + m * inputs, m < rows, 1, Ranks, r[None, :] < rank, 1, inputs, BLOCK_K)
        low = low.to(X.dtype.element_ty)
        row_scale = _scale_of_rows(Gate, scale, m, rows)
        # With stages of its own, the loop also reads ahead in Y, which feeds no product.
        for first in tl.range(tl.program_id(1) * BLOCK_N, width, tl.num_programs(1) * BLOCK_N, num_stages=4):
            n = first + tl.arange(0, BLOCK_N)[None, :]
            Own = Y + m * columns + start + n
            there = (m < rows) & (n < width)
            before = tl.load(Own, there, 0.0)
            b = tl.load(B + n * rank + r[:, None], (n < width) & (r[:, None] < rank), 0.0)
            tl.store(Own, before.to(tl.float32) + tl.dot(low, b, input_precision="ieee") * row_scale, there)


@triton.jit(do_not_specialize=["rows"])
def factor_gradients(
    DY, Low, X, DLow, DA, scale, rows, columns, inputs, rank,
    DB0, DB1, DB2, DB3, start0, start1, start2, start3, width0, width1, width2, width3,
    BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """d_b = scale * dy.T @ low, and d_a = d_low.T @ x. A program sums over all the rows, so there are no atomics.

    The grid is columns, ranks, and the parts twice: for B and then for A.
    """
    parts = tl.num_programs(2) // 2
    part = tl.program_id(2) % parts
    first = tl.program_id(0) * BLOCK_N
    DB = _of_part(part, DB0, DB1, DB2, DB3)
    start = _of_part(part, start0, start1, start2, start3)
    width = _of_part(part, width0, width1, width2, width3)
    n = first + tl.arange(0, BLOCK_N)[:, None]
    r = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    own = part * rank + r
    if tl.program_id(2) < parts:
        if first < width:
            d_b = _product(DY + start + n, n < width, columns, Low + own, r < rank, parts * rank, rows, BLOCK_M)
            tl.store(DB + n * rank + r, d_b * scale, (n < width) & (r < rank))
    elif first < inputs:
        d_a = _product(X + n, n < inputs, inputs, DLow + own, r < rank, parts * rank, rows, BLOCK_M)
        tl.store(DA + own * inputs + n, d_a, (n < inputs) & (r < rank))
