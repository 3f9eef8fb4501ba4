"""Draws tokens from logits, with randomness that batching cannot change."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from treadle.engine.truncation import kept_tokens, listed, truncates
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


def likeliest(logits_TV: Tensor, count: int) -> list[TopLogprobs]:
    """Each row's top log-probs: `count` of them, or fewer where truncation left fewer."""
    best = logits_TV.log_softmax(-1).topk(min(count, logits_TV.shape[1]))
    rows = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [[pair for pair in zip(*row, strict=True) if pair[1] > -torch.inf] for row in rows]


class Report(Protocol):
    """Takes what a row asks to be told of the distribution that its token is drawn from."""

    def kept(self, row: int, tokens: np.ndarray) -> None: ...

    def likeliest(self, row: int, tokens: TopLogprobs) -> None: ...


def draw(
    ops: Ops,
    logits_TV: Tensor,
    logit_scale: float,
    params: Sequence[SamplingParams],
    randomness: np.ndarray,
    report: Report | None = None,
    repeats: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """Tokens, and their log-probs under the distributions that they were drawn from. It spends the logits.

    Each row gives one token, or as many as its `repeats`. `randomness` has a row for each token.
    """
    device = logits_TV.device
    scale = scales(logit_scale, params, device)
    how = choices(params, device)
    if truncated := [i for i, row in enumerate(params) if truncates(row)]:
        rows = upload(truncated, device)
        own = logits_TV[rows]
        kept = kept_tokens(own, scale[rows], [params[i] for i in truncated])
        logits_TV.index_copy_(0, rows, own.masked_fill_(~kept, -torch.inf))
        most = max(params[i].top_k if params[i].report_kept else 0 for i in truncated)
        if report and most:
            for row, tokens in zip(truncated, listed(kept, most).cpu().numpy(), strict=True):
                if params[row].report_kept:
                    report.kept(row, tokens[tokens < logits_TV.shape[1]])
    if report and (asking := [i for i, row in enumerate(params) if row.top_logprobs]):
        rows = upload(asking, device)
        best = likeliest(logits_TV[rows].float() * scale[rows, None], max(params[i].top_logprobs for i in asking))
        for row, pairs in zip(asking, best, strict=True):
            report.likeliest(row, pairs[: params[row].top_logprobs])
    if len(randomness) > len(params):
        rows = upload(np.repeat(np.arange(len(params)), repeats), device)
        logits_TV, scale, how = _repeated(logits_TV, rows), scale[rows], how[rows]
    return ops.draw(logits_TV, scale, how, place_randomness(randomness, device))


def _repeated(logits_TV: Tensor, rows: Tensor) -> Tensor:
    """These rows of the logits, with the same padding between them, for which the kernels were compiled and tried."""
    vocab = logits_TV.shape[1]
    padded = logits_TV.new_empty(len(rows), max(logits_TV.stride(0), vocab))
    return torch.index_select(logits_TV, 0, rows, out=padded[:, :vocab])


def scales(logit_scale: float, params: Sequence[SamplingParams], device: torch.device) -> Tensor:
    """The factor on each row's logits, from its temperature. It is worked out as the learner does it, to the bit."""
    return logit_scale / upload([row.temperature or 1.0 for row in params], device, torch.float32)


def choices(params: Sequence[SamplingParams], device: torch.device) -> Tensor:
    return upload([SAMPLE if row.temperature else GREEDY for row in params], device)
