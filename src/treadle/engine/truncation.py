"""Top-k and top-p: keep the k likeliest tokens, then the fewest of those whose share of them reaches p.

Only a row's `CANDIDATES` likeliest tokens are ranked, in tensors of a fixed size, so that it fits in a CUDA graph. A
row that keeps more is ranked again, whole. Of equally likely tokens the lowest ids are kept, however a row is ranked.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treadle.runtime.device import upload
from treadle.types import SamplingParams
from treadle.types.sampling import MOST_KEPT

CANDIDATES = MOST_KEPT
NO_TOP_P = 2.0
"""Rounding can take a sum of probabilities past 1."""


class Cutoffs(NamedTuple):
    """Each row's `top_k`, where 0 means none, and its `top_p`."""

    top_k_T: Tensor
    top_p_T: Tensor

    @classmethod
    def of(cls, params: Sequence[SamplingParams], vocab: int, device: torch.device) -> "Cutoffs":
        top_k = [row.top_k if row.temperature and row.top_k < vocab else 0 for row in params]
        top_p = [row.top_p if row.temperature and row.top_p < 1 else NO_TOP_P for row in params]
        return cls(upload(top_k, device), upload(top_p, device, torch.float32))


def truncates(params: SamplingParams) -> bool:
    return bool(params.temperature and (params.top_k or params.top_p < 1))


def reports_kept(params: SamplingParams) -> bool:
    return params.report_kept and truncates(params)


def kept_tokens(logits_TV: Tensor, scale_T: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Which tokens each row keeps: [rows, vocabulary]."""
    vocab = logits_TV.shape[1]
    limits = Cutoffs.of(params, vocab, logits_TV.device)
    sure = all(0 < row.top_k <= CANDIDATES for row in params)
    candidates = max(row.top_k for row in params) if sure else CANDIDATES
    kept, overflows = kept_among(logits_TV, scale_T, limits, candidates)
    if sure or vocab <= CANDIDATES:
        return kept
    if wide := [row for row, overflow in enumerate(overflows.tolist()) if overflow]:
        rows = upload(wide, logits_TV.device)
        own = Cutoffs(limits.top_k_T[rows], limits.top_p_T[rows])
        kept.index_copy_(0, rows, kept_among(logits_TV[rows], scale_T[rows], own, vocab)[0])
    return kept


def kept_among(logits_TV: Tensor, scale_T: Tensor, limits: Cutoffs, candidates: int) -> tuple[Tensor, Tensor]:
    """Which tokens each row keeps, and the rows at which that is wrong because they keep more than `candidates`.

    It never waits for the device. With the whole vocabulary as candidates it is the plain twin.
    """
    vocab = logits_TV.shape[1]
    top_k, top_p = limits.top_k_T[:, None], limits.top_p_T[:, None]
    best, order = logits_TV.topk(min(candidates, vocab), -1)
    ranks = torch.arange(best.shape[1], device=best.device)
    within_k = ((ranks < top_k) | (top_k == 0)) & (best > -torch.inf)

    # A softmax of whole rows, whose bits depend neither on the batch nor on the number of candidates.
    probabilities = (logits_TV * scale_T[:, None]).softmax(-1).gather(-1, order)
    running = probabilities.mul_(within_k).cumsum(-1)
    enough = torch.where(top_k == 0, top_p, top_p * running[:, -1:])
    count = (running < enough).sum(-1, keepdim=True) + 1
    count = count.minimum(within_k.sum(-1, keepdim=True)).clamp_(min=1)

    least = best.gather(-1, count - 1)
    ties = logits_TV == least
    ties_kept = count - (best > least).sum(-1, keepdim=True)
    kept = (logits_TV > least) | (ties & (ties.cumsum(-1, dtype=torch.int32) <= ties_kept))

    unlimited = (top_k == 0) & (top_p == NO_TOP_P)
    unseen = (top_k > candidates) | ((top_k == 0) & (running[:, -1:] < enough))
    overflows = unseen & ~unlimited & (candidates < vocab)
    return torch.where(unlimited, logits_TV > -torch.inf, kept), overflows[:, 0]


def listed(kept_TV: Tensor, most: int) -> Tensor:
    """The first `most` kept tokens of each row, by id. The vocabulary's size fills the rest."""
    counts = torch.arange(1, most + 1, dtype=torch.int32, device=kept_TV.device).repeat(len(kept_TV), 1)
    return torch.searchsorted(kept_TV.cumsum(-1, dtype=torch.int32), counts, out_int32=True)
