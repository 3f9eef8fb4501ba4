"""Top-k and top-p over a fixed number of candidates, against a stable sort of the whole vocabulary."""

import numpy as np
import pytest
import torch

from treadle import SamplingParams
from treadle.engine.truncation import CANDIDATES, Cutoffs, kept_among, kept_tokens, listed

VOCAB = 5000
LIMITS = [(0, 0.5), (0, 0.95), (1, 1), (40, 1), (40, 0.6), (CANDIDATES, 1), (2000, 1), (2000, 0.3), (2 * VOCAB, 0.9)]
PARAMS = [SamplingParams(top_k=top_k, top_p=top_p) for top_k, top_p in LIMITS]


def by_sorting(logits, scale, params):
    scaled = logits.double().numpy() * scale
    order = np.argsort(-scaled, kind="stable")[: params.top_k or None]
    order = order[np.isfinite(scaled[order])]
    weights = np.exp(scaled[order] - scaled.max())
    before = (weights.cumsum() - weights) / weights.sum()
    return sorted(order[(before < params.top_p) | (params.top_p == 1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("spread", "allowed", "overflowing"), [(6, VOCAB, 2), (0.3, VOCAB, 5), (1, 30, 2)])
def test_the_kept_tokens_are_those_of_a_sort_with_ties_to_the_lowest_id(dtype, spread, allowed, overflowing):
    logits = (torch.randn(len(PARAMS), VOCAB, generator=torch.manual_seed(0)) * spread).to(dtype)
    logits[:, allowed:] = -torch.inf
    scale = torch.full((len(PARAMS),), 1.25)
    kept = kept_tokens(logits, scale, PARAMS)
    for row, params in enumerate(PARAMS):
        assert kept[row].nonzero()[:, 0].tolist() == by_sorting(logits[row], 1.25, params)
        assert kept_tokens(logits[[row]], scale[[row]], [params]).equal(kept[[row]])
    _, overflows = kept_among(logits, scale, Cutoffs.of(PARAMS, VOCAB, logits.device), CANDIDATES)
    assert overflows.sum() == overflowing


def test_a_nucleus_that_fits_is_found_without_ranking_the_vocabulary(monkeypatch):
    ranked, topk = [], torch.Tensor.topk
    monkeypatch.setattr(torch.Tensor, "topk", lambda x, k, *rest: ranked.append((len(x), k)) or topk(x, k, *rest))
    logits = torch.randn(3, VOCAB, generator=torch.manual_seed(0)) * torch.tensor([[6], [0.1], [6]])
    kept_tokens(logits, torch.ones(3), [SamplingParams(top_p=0.9)] * 3)
    assert ranked == [(3, CANDIDATES), (1, VOCAB)]


def test_kept_tokens_are_listed_by_id():
    kept = torch.tensor([[0, 1, 0, 1, 1], [0, 0, 1, 0, 0]]).bool()
    assert listed(kept, 3).tolist() == [[1, 3, 4], [2, 5, 5]]
