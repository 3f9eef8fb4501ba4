"""Flash attention through a table of slots. One forward kernel serves decoding, prefill and training.

A tile is some consecutive tokens of one sequence, times the query heads that share a key-value head. Keys come in
blocks that are aligned to their position in the sequence, and one that a token cannot see changes none of its bits.
Only blocks at the diagonal or at a window's edge are masked. That is a branch inside one loop, not a second loop, so
a block is computed by the same instructions in every tile.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)


@triton.jit
def _read_tile(Tiles, HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    """A tile is four numbers: its first token, its tokens, the first one's position, and where its table starts."""
    Tile = Tiles + tl.program_id(0) * 4
    count = tl.load(Tile + 1)
    position = tl.load(Tile + 2)
    m = tl.arange(0, BLOCK_M)
    rows = (tl.load(Tile) + m // GROUP).to(tl.int64) * HEADS + tl.program_id(1) * GROUP + m % GROUP
    end = tl.where(count > 0, position + count, 0)
    return rows, m // GROUP < count, position + m // GROUP, position, end, tl.load(Tile + 3)


@triton.jit
def _key_offsets(Table, n, end, page_bits, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr):
    page = tl.load(Table + (n >> page_bits), n < end, 0).to(tl.int64)
    return (((page << page_bits) + (n & ((1 << page_bits) - 1))) * KV_HEADS + tl.program_id(1)) * WIDTH


@triton.jit
def _hide_unseen(scores, block, at, position, end, window, BLOCK_N: tl.constexpr):
    """Masks a block's scores, unless every token of the tile, from `position` to `end`, sees all of its keys."""
    first_key = block * BLOCK_N
    if (first_key + BLOCK_N - 1 > position) | (end - 1 - first_key >= window):
        keys = tl.arange(0, BLOCK_N)[None, :]
        newest = (at - first_key)[:, None]
        scores = tl.where((keys <= newest) & (keys > newest - window), scores, float("-inf"))
    return scores


@triton.jit(do_not_specialize=["window", "page_bits", "split_rows", "least_share"])
def attend(
    Q, K, V, Sinks, Shifts, Table, Tiles, Out, LogSums, scale, window, page_bits, split_rows, least_share,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Keys and values lie `Shifts` numbers from K and V. The third axis of the grid splits a long context.

    A split has at least `least_share` blocks, so a short context leaves the later splits empty.
    """
    rows, live, at, position, end, table_start = _read_tile(Tiles, HEADS, HEADS // KV_HEADS, BLOCK_M)
    Keys = K + tl.multiple_of(tl.load(Shifts), 8)
    Values = V + tl.multiple_of(tl.load(Shifts + 1), 8)
    w = tl.arange(0, BLOCK_W)[None, :]
    q = tl.load(Q + rows[:, None] * WIDTH + w, live[:, None] & (w < WIDTH), 0.0)
    peak = tl.full([BLOCK_M], LOWEST, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    out = tl.zeros([BLOCK_M, BLOCK_W], tl.float32)
    if Sinks is not None:  # They count once, in the first split.
        counted = live & (tl.program_id(2) == 0)
        peak = tl.where(counted, tl.load(Sinks + rows % HEADS).to(tl.float32) * LOG2_E, peak)
        total = tl.where(counted, 1.0, total)

    first = tl.maximum(position - window + 1, 0) // BLOCK_N
    last = tl.cdiv(end, BLOCK_N)
    share = tl.maximum(tl.cdiv(tl.maximum(last - first, 0), tl.num_programs(2)), least_share)
    first += tl.program_id(2) * share
    for block in range(first, tl.minimum(first + share, last)):
        n = block * BLOCK_N + tl.arange(0, BLOCK_N)
        offsets = _key_offsets(Table + table_start, n, end, page_bits, KV_HEADS, WIDTH)[:, None] + w
        there = (n < end)[:, None] & (w < WIDTH)
        scores = tl.dot(q, tl.trans(tl.load(Keys + offsets, there, 0.0)), input_precision="ieee")
        scores = _hide_unseen(scores, block, at, position, end, window, BLOCK_N)
        higher = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
        weights = tl.exp2(scores * (scale * LOG2_E) - higher[:, None])
        decay = tl.exp2(peak - higher)
        peak = higher
        total = total * decay + tl.sum(weights, 1)
        v = tl.load(Values + offsets, there, 0.0)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")

    rows += tl.program_id(2) * split_rows
    total = tl.where(total == 0, 1.0, total)  # A split with no keys, whose peak gives it no weight.
    if first < last:
        tl.store(Out + rows[:, None] * WIDTH + w, out / total[:, None], live[:, None] & (w < WIDTH))
    tl.store(LogSums + rows, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits", "split_rows"])
def merge_splits(
    Parts, LogSums, Out, splits, split_rows, WIDTH: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK_S: tl.constexpr
):
    s = tl.arange(0, BLOCK_S)
    w = tl.arange(0, BLOCK_W)
    rows = s * split_rows + tl.program_id(0)
    log_sums = tl.load(LogSums + rows, s < splits, float("-inf"))
    weights = tl.exp2(log_sums - tl.max(log_sums, 0))
    written = (log_sums > LOWEST / 2)[:, None] & (w < WIDTH)[None, :]
    parts = tl.load(Parts + rows[:, None] * WIDTH + w[None, :], written, 0.0)
    tl.store(Out + tl.program_id(0) * WIDTH + w, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0), w < WIDTH)


@triton.jit(do_not_specialize=["window"])
def query_gradients(
    Q, K, V, Table, Tiles, Out, LogSums, DOut, DQ, Deltas, scale, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The gradient of the queries. It also writes each row's `out . d_out`, which the keys' gradients need."""
    rows, live, at, position, end, table_start = _read_tile(Tiles, HEADS, HEADS // KV_HEADS, BLOCK_M)
    w = tl.arange(0, BLOCK_W)[None, :]
    own = rows[:, None] * WIDTH + w
    mine = live[:, None] & (w < WIDTH)
    q = tl.load(Q + own, mine, 0.0)
    d_out = tl.load(DOut + own, mine, 0.0)
    log_sums = tl.load(LogSums + rows, live, 0.0)
    deltas = tl.sum(tl.load(Out + own, mine, 0.0).to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(Deltas + rows, deltas, live)
    dq = tl.zeros([BLOCK_M, BLOCK_W], tl.float32)
    for block in range(tl.maximum(position - window + 1, 0) // BLOCK_N, tl.cdiv(end, BLOCK_N)):
        n = block * BLOCK_N + tl.arange(0, BLOCK_N)
        offsets = _key_offsets(Table + table_start, n, end, 0, KV_HEADS, WIDTH)[:, None] + w
        there = (n < end)[:, None] & (w < WIDTH)
        k = tl.load(K + offsets, there, 0.0)
        v = tl.load(V + offsets, there, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = _hide_unseen(scores, block, at, position, end, window, BLOCK_N)
        weights = tl.exp2(scores * (scale * LOG2_E) - log_sums[:, None])
        d_scores = weights * (tl.dot(d_out, tl.trans(v), input_precision="ieee") - deltas[:, None])
        dq = tl.dot(d_scores.to(k.dtype), k, dq, input_precision="ieee")
    tl.store(DQ + own, dq * scale, mine)


@triton.jit(do_not_specialize=["window", "tokens", "held"])
def key_gradients(
    Q, K, V, Positions, Ends, LogSums, Deltas, DOut, DK, DV, scale, window, tokens, held,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The gradients of the keys and values.

    In a packed tree the tokens that see a key are one run, so each block of keys sums its own, with no atomics.

    A shared prefix's run is the whole pack, and the launch waits for it. So each query head has a program, and its own
    part of DK and DV. The first `held` tokens have no queries.
    """
    head = tl.program_id(1)
    j = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    w = tl.arange(0, BLOCK_W)[None, :]
    own = (j.to(tl.int64) * KV_HEADS + head // (HEADS // KV_HEADS))[:, None] * WIDTH + w
    mine = (j < tokens)[:, None] & (w < WIDTH)
    k = tl.load(K + own, mine, 0.0)
    v = tl.load(V + own, mine, 0.0)
    ends = tl.load(Ends + j, j < tokens, 0)
    dk = tl.zeros([BLOCK_N, BLOCK_W], tl.float32)
    dv = tl.zeros([BLOCK_N, BLOCK_W], tl.float32)
    first_key = tl.program_id(0) * BLOCK_N
    # Tokens after the block and before this one see all of it. A key is never older than its distance in the pack.
    all_seen_until = tl.minimum(tl.min(ends, 0), first_key + window)
    for first in range(tl.maximum(first_key, held), tl.max(ends, 0), BLOCK_M):
        i = first + tl.arange(0, BLOCK_M)
        rows = (i - held).to(tl.int64) * HEADS + head
        live = i < tokens
        offsets = rows[:, None] * WIDTH + w
        there = live[:, None] & (w < WIDTH)
        q = tl.load(Q + offsets, there, 0.0)
        d_out = tl.load(DOut + offsets, there, 0.0)
        scores = tl.dot(k, tl.trans(q), input_precision="ieee")
        if (first < first_key + BLOCK_N - 1) | (first + BLOCK_M > all_seen_until):
            # Read again here, so that they hold no registers through the other turns.
            until = tl.load(Ends + j, j < tokens, 0)
            positions = tl.load(Positions + j, j < tokens, 0)
            near = tl.load(Positions + i, live, 0)[None, :] < (positions + window)[:, None]
            seen = (j[:, None] <= i[None, :]) & (i[None, :] < until[:, None]) & near
            scores = tl.where(seen, scores, float("-inf"))
        weights = tl.exp2(scores * (scale * LOG2_E) - tl.load(LogSums + rows, live, 0.0)[None, :])
        dv = tl.dot(weights.to(q.dtype), d_out, dv, input_precision="ieee")
        d_weights = tl.dot(v, tl.trans(d_out), input_precision="ieee") - tl.load(Deltas + rows, live, 0.0)[None, :]
        dk = tl.dot((weights * d_weights).to(q.dtype), q, dk, input_precision="ieee")
    part = (j.to(tl.int64) * HEADS + head)[:, None] * WIDTH + w
    tl.store(DK + part, dk * scale, mine)
    tl.store(DV + part, dv, mine)
