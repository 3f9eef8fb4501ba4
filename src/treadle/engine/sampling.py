"""Draws tokens from logits, with randomness that batching cannot change."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.ops import Ops
from treadle.ops.drawing import GREEDY, SAMPLE, place_randomness
from treadle.runtime.device import upload
from treadle.types import SamplingParams
from treadle.types.sampling import TopLogprobs


def uniforms(streams: Sequence[int] | np.ndarray, positions: Sequence[int] | np.ndarray) -> np.ndarray:
    """Two numbers in [0, 1) for each (stream, position): SplitMix64, which can start anywhere."""
    counters = np.array(positions, np.uint64)[:, None] * np.uint64(2) + np.arange(1, 3, dtype=np.uint64)
    x: np.ndarray = np.array(streams, np.uint64)[:, None] + counters * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((x ^ (x >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


def shape_logits(logits_TV: Tensor, logit_scale: float, params: Sequence[SamplingParams]) -> Tensor:
    """Applies each row's temperature, top-k and top-p, in place where it can."""
    scaled = logits_TV.float().mul_(scales(logit_scale, params, logits_TV.device)[:, None])
    if truncated := [i for i, row in enumerate(params) if truncates(row)]:
        scaled[truncated] = _truncate(scaled[truncated], [params[i] for i in truncated])
    return scaled


def likeliest(logits_TV: Tensor, count: int) -> list[TopLogprobs]:
    """Fewer than `count` where truncation left fewer."""
    best = logits_TV.log_softmax(-1).topk(min(count, logits_TV.shape[1]))
    rows = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [[pair for pair in zip(*row, strict=True) if pair[1] > -torch.inf] for row in rows]


def draw(
    ops: Ops,
    logits_TV: Tensor,
    logit_scale: float,
    params: Sequence[SamplingParams],
    randomness: np.ndarray,
    on_kept: Callable[[int, np.ndarray], None] | None = None,
) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-prob under the distribution that it was drawn from. It spends the logits.

    `on_kept` gets each row that asks to have its kept tokens reported, and those tokens.
    """
    device = logits_TV.device
    scale, how = scales(logit_scale, params, device), choices(params, device)
    if truncated := [i for i, row in enumerate(params) if truncates(row)]:
        kept = _truncate(logits_TV[truncated].float() * scale[truncated, None], [params[i] for i in truncated])
        logits_TV[truncated] = logits_TV[truncated].masked_fill_(kept.isneginf(), -torch.inf)
        if on_kept and any(params[row].report_kept for row in truncated):
            places, tokens = (~kept.isneginf()).nonzero().cpu().numpy().T
            for row, own in zip(truncated, np.split(tokens, places.searchsorted(range(1, len(kept)))), strict=True):
                if params[row].report_kept:
                    on_kept(row, own)
    return ops.draw(logits_TV, scale, how, place_randomness(randomness, device))


def scales(logit_scale: float, params: Sequence[SamplingParams], device: torch.device) -> Tensor:
    """Worked out as the learner does it, to the bit."""
    return logit_scale / upload([row.temperature or 1.0 for row in params], device, torch.float32)


def choices(params: Sequence[SamplingParams], device: torch.device) -> Tensor:
    return upload([SAMPLE if row.temperature else GREEDY for row in params], device)


def truncates(params: SamplingParams) -> bool:
    return bool(params.temperature and (params.top_k or params.top_p < 1))


def _truncate(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Keeps the top k, then the fewest of those whose share of them reaches p."""
    vocab = logits.shape[1]
    limits = [min(row.top_k or vocab, vocab) for row in params]
    best, order = logits.topk(max(limits), -1)
    top_k = upload(limits, logits.device)[:, None]
    top_p = upload([row.top_p if row.top_p < 1 else 2.0 for row in params], logits.device)[:, None]
    best.masked_fill_(torch.arange(best.shape[1], device=logits.device) >= top_k, -torch.inf)
    probabilities = best.softmax(-1)
    best.masked_fill_(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter_(-1, order, best)
