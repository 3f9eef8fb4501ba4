"""The softmax over the vocabulary, in one read of the logits. Drawing a token and scoring one are the same kernels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.ops import drawing

BLOCKS_AT_ONCE = 8
GRADIENT_BLOCK = 2048
ALIGNMENT = 16
LOWEST = tl.constexpr(-1e30)
GREEDY = tl.constexpr(drawing.GREEDY)


@triton.jit
def _block_sums(
    Logits, Scales, Sums, stride,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, AT_ONCE: tl.constexpr, READABLE: tl.constexpr,
):  # fmt: skip
    """For each block of a row: its peak, and the sums of exp(x) and of x exp(x), where x is a logit less the peak."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    token = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(Logits + row * stride + token, token < READABLE, 0.0).to(tl.float32) * tl.load(Scales + row)
    x = tl.where(token < VOCAB, x, float("-inf"))
    peak = tl.maximum(tl.max(x, 1), LOWEST)
    x -= peak[:, None]
    weights = tl.exp(x)
    Own = Sums + row * 3 * BLOCKS + block
    tl.store(Own, peak, block < BLOCKS)
    tl.store(Own + BLOCKS, tl.sum(weights, 1), block < BLOCKS)
    tl.store(Own + 2 * BLOCKS, tl.sum(weights * tl.maximum(x, LOWEST), 1), block < BLOCKS)


@triton.jit
def _invert_cdf(weights, u):
    cumulative = tl.cumsum(weights.to(tl.float64), 0)
    return tl.sum((cumulative <= u * tl.max(cumulative, 0)).to(tl.int32), 0)


@triton.jit
def _first_peak(x, places):
    return tl.min(tl.where(x == tl.max(x, 0), places, 2**20), 0)


@triton.jit
def _pick(
    Logits, Scales, Sums, Targets, Randomness, Tokens, Logprobs, Entropies, LogSums, stride,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    b = tl.arange(0, PADDED)
    Own = Sums + row * 3 * BLOCKS + b
    Row = Logits + row * stride
    scale = tl.load(Scales + row)
    peaks = tl.load(Own, b < BLOCKS, LOWEST)
    totals = tl.load(Own + BLOCKS, b < BLOCKS, 0.0)
    peak = tl.max(peaks, 0)
    decay = tl.exp(peaks - peak)
    total = tl.sum(decay * totals, 0)
    moment = tl.sum(decay * (tl.load(Own + 2 * BLOCKS, b < BLOCKS, 0.0) + totals * (peaks - peak)), 0)

    token = tl.load(Targets + row)
    if token < 0:
        greedy = token == GREEDY
        block = tl.where(greedy, _first_peak(peaks, b), _invert_cdf(decay * totals, tl.load(Randomness + 2 * row)))
        first = tl.minimum(block, BLOCKS - 1) * BLOCK
        own = first + tl.arange(0, BLOCK)
        x = tl.load(Row + own, own < VOCAB, float("-inf")).to(tl.float32) * scale
        drawn = _invert_cdf(tl.exp(x - tl.max(x, 0)), tl.load(Randomness + 2 * row + 1))
        token = tl.minimum(first + tl.where(greedy, _first_peak(x, own - first), drawn), VOCAB - 1).to(tl.int64)
    tl.store(Tokens + row, token)
    tl.store(Logprobs + row, tl.load(Row + token).to(tl.float32) * scale - peak - tl.log(total))
    tl.store(Entropies + row, tl.log(total) - moment / total)
    tl.store(LogSums + row, peak + tl.log(total))


@triton.jit
def _logit_gradients(
    Logits, Scales, Targets, Entropies, LogSums, DLogprobs, DEntropies, DLogits, stride,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scale = tl.load(Scales + row)
    logits = tl.load(Logits + row * stride + token, token < WIDTH, 0.0).to(tl.float32)
    logprobs = logits * scale - tl.load(LogSums + row)
    probabilities = tl.exp(logprobs)
    chosen = (token == tl.load(Targets + row)).to(tl.float32)
    gradient = tl.load(DLogprobs + row) * (chosen - probabilities)
    gradient -= tl.load(DEntropies + row) * probabilities * (logprobs + tl.load(Entropies + row))
    tl.store(DLogits + row * WIDTH + token, tl.where(token < VOCAB, gradient * scale, 0.0), token < WIDTH)


def pick(logits_TV: Tensor, scale_T: Tensor, targets_T: Tensor, randomness_T2: Tensor | None = None) -> list[Tensor]:
    """Each row's token, its log-prob, the entropy and the log-sum-exp. A negative target asks for a choice."""
    rows, vocab = logits_TV.shape
    blocks = triton.cdiv(vocab, drawing.BLOCK)
    sums = scale_T.new_empty(rows, 3, blocks)
    shape = (logits_TV.stride(0), vocab, blocks, drawing.BLOCK)
    reads = BLOCKS_AT_ONCE, _readable(logits_TV)
    _block_sums[rows, triton.cdiv(blocks, BLOCKS_AT_ONCE)](logits_TV, scale_T, sums, *shape, *reads)
    randomness = scale_T.new_empty(2, dtype=torch.float64) if randomness_T2 is None else randomness_T2
    results = [torch.empty_like(targets_T), *(torch.empty_like(scale_T) for _ in range(3))]
    _pick[(rows,)](logits_TV, scale_T, sums, targets_T, randomness, *results, *shape, triton.next_power_of_2(blocks))
    return results


def _readable(logits_TV: Tensor) -> int:
    """How many columns a kernel may read. A mask at an odd width would keep it from loading several at once."""
    rows, vocab = logits_TV.shape
    stride = logits_TV.stride(0)
    padded = triton.cdiv(vocab, ALIGNMENT) * ALIGNMENT
    end = (logits_TV.storage_offset() + (rows - 1) * stride + padded) * logits_TV.itemsize
    return padded if end <= logits_TV.untyped_storage().nbytes() else vocab


class FusedScore(torch.autograd.Function):
    """`Ops.score` in Triton."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, scale: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
        _, logprobs, entropy, log_sums = pick(logits[:, :vocab], scale, targets)
        ctx.vocab = vocab
        ctx.save_for_backward(logits, scale, targets, entropy, log_sums)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        logits, *saved = ctx.saved_tensors
        gradient = logits.new_empty(logits.shape)
        rows, width = logits.shape
        tensors = logits, *saved, d_logprobs.contiguous(), d_entropy.contiguous(), gradient
        sizes = logits.stride(0), ctx.vocab, width, GRADIENT_BLOCK
        _logit_gradients[rows, triton.cdiv(width, GRADIENT_BLOCK)](*tensors, *sizes)
        return gradient, None, None, None
