"""Draws tokens from logits, with randomness that batching cannot change."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.types import SamplingParams
from treadle.types.sampling import TopLogprobs

BLOCK = 256


def uniforms(streams: Sequence[int], positions: Sequence[int]) -> np.ndarray:
    """Two numbers in [0, 1) for each (stream, position): SplitMix64, which can start anywhere."""
    counters = np.array(positions, np.uint64)[:, None] * np.uint64(2) + np.arange(1, 3, dtype=np.uint64)
    x: np.ndarray = np.array(streams, np.uint64)[:, None] + counters * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((x ^ (x >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


def shape_logits(logits_TV: Tensor, logit_scale: float, params: Sequence[SamplingParams]) -> Tensor:
    """Applies each row's temperature, top-k and top-p, in place where it can."""
    scale = torch.tensor([logit_scale / (row.temperature or 1.0) for row in params], device=logits_TV.device)
    scaled = logits_TV.float().mul_(scale[:, None])
    if truncated := [i for i, row in enumerate(params) if row.temperature and (row.top_k or row.top_p < 1)]:
        scaled[truncated] = _truncate(scaled[truncated], [params[i] for i in truncated])
    return scaled


def likeliest(logits_TV: Tensor, count: int) -> list[TopLogprobs]:
    """Fewer than `count` where truncation left fewer."""
    best = logits_TV.log_softmax(-1).topk(min(count, logits_TV.shape[1]))
    rows = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [[pair for pair in zip(*row, strict=True) if pair[1] > -torch.inf] for row in rows]


def draw(
    logits_TV: Tensor, logit_scale: float, params: Sequence[SamplingParams], randomness: np.ndarray
) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-prob under the distribution that it was drawn from. It spends the logits."""
    device, vocab = logits_TV.device, logits_TV.shape[1]
    scaled = shape_logits(logits_TV, logit_scale, params)
    greedy = [i for i, row in enumerate(params) if not row.temperature]
    peaks = scaled[greedy].argmax(-1)
    weights = scaled.sub_(scaled.amax(-1, keepdim=True)).exp_()
    if vocab % BLOCK:
        weights = F.pad(weights, (0, -vocab % BLOCK))

    # Inverse CDF in two levels, a block and then a token in it. There is no long running sum, so it is quick, and
    # rounding noise has a few hundred boundaries to push a draw across rather than the whole vocabulary's.
    blocks = weights.unflatten(-1, (-1, BLOCK))
    block_weights = blocks.sum(-1)
    u = torch.from_numpy(randomness).to(device)
    block = _invert_cdf(block_weights, u[:, 0])
    rows = torch.arange(len(blocks), device=device)
    tokens = (block * BLOCK + _invert_cdf(blocks[rows, block], u[:, 1])).clamp_(max=vocab - 1)
    tokens[greedy] = peaks
    return tokens, (weights[rows, tokens] / block_weights.sum(-1)).log()


def _invert_cdf(weights: Tensor, u: Tensor) -> Tensor:
    cumulative = weights.double().cumsum(-1)
    return (cumulative <= u[:, None] * cumulative[:, -1:]).sum(-1).clamp_(max=weights.shape[1] - 1)


def _truncate(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Keeps the top k, then the fewest of those whose share of them reaches p."""
    vocab = logits.shape[1]
    limits = [min(row.top_k or vocab, vocab) for row in params]
    best, order = logits.topk(max(limits), -1)
    top_k = torch.tensor(limits, device=logits.device)[:, None]
    top_p = torch.tensor([row.top_p if row.top_p < 1 else 2.0 for row in params], device=logits.device)[:, None]
    best.masked_fill_(torch.arange(best.shape[1], device=logits.device) >= top_k, -torch.inf)
    probabilities = best.softmax(-1)
    best.masked_fill_(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter_(-1, order, best)
