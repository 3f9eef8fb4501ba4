"""Scores tokens over the sets that they were drawn from: what a constraint allowed, and what top-k and top-p kept.

The sets are the sampler's own, so a token stays in its set however far the policy has moved since.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.model.allowed import allowed_logprobs, is_small
from treadle.model.protocol import LanguageModel
from treadle.ops import LowRank
from treadle.runtime.device import upload
from treadle.types import Row, TokenSet


def kept_fault(row: Row, vocab: int) -> str | None:
    """Why the row's sets cannot be those that its tokens were drawn from, if they cannot."""
    fault = None if row.allowed is None else row.allowed.fault(_targets(row), vocab)
    if fault:
        return fault
    kept = row.kept
    if kept is None:
        return None
    if (
        kept.shape[1:] != (2,)
        or kept.dtype.kind not in "iu"
        or not ((kept >= 0) & (kept < [len(row.tokens), vocab])).all()
    ):
        return "its kept tokens must be pairs of one of its positions and a token id"
    positions = kept[:, 0]
    own = kept[:, 1] == _targets(row)[kept[:, 0]]
    outside = np.setdiff1d(positions[row.mask[positions]], positions[own])
    return f"its token at {outside[0]} is not among those kept there" if len(outside) else None


def kept_logprobs(
    model: LanguageModel,
    rows: Sequence[Row],
    hidden_TD: Tensor,
    targets_T: Tensor,
    temperature_T: Tensor,
    adapter: Mapping[str, LowRank],
) -> tuple[Tensor, Tensor]:
    """`LanguageModel.logprobs` for the rows' scored tokens, end to end."""
    sets = [tokens for row in rows for tokens in _allowed_sets(row)]
    pairs = _pairs(rows)
    free = np.array([tokens is None for tokens in sets])
    free[pairs[:, 0]] = False
    small = np.array([is_small(tokens) for tokens in sets])

    # Each kind of token has a quickest way through the head, which a token of another kind would spoil.
    kinds = [np.flatnonzero(kind) for kind in (free, small, ~free & ~small) if kind.any()]
    scores = []
    for chosen in kinds:
        index = upload(chosen, model.device)
        inputs = hidden_TD.index_select(0, index), targets_T[index], temperature_T[index], adapter
        if free[chosen[0]]:
            scores.append(model.logprobs(*inputs))
        else:
            own = pairs[np.isin(pairs[:, 0], chosen)]
            own[:, 0] = chosen.searchsorted(own[:, 0])
            scores.append(allowed_logprobs(model, *inputs, [sets[at] for at in chosen], own))
    in_order = upload(np.concatenate(kinds).argsort(), model.device)
    logprobs, entropy = (torch.cat(parts).index_select(0, in_order) for parts in zip(*scores, strict=True))
    return logprobs, entropy


def _targets(row: Row) -> np.ndarray:
    return row.tokens if row.targets is None else row.targets


def _allowed_sets(row: Row) -> list[TokenSet | None]:
    scored = np.flatnonzero(row.mask)
    if row.allowed is None:
        return [None] * len(scored)
    return row.allowed.sets_for(scored.tolist(), _targets(row)[scored].tolist())


def _pairs(rows: Sequence[Row]) -> np.ndarray:
    """The rows' kept tokens as pairs of a position and a token, with positions counted among the scored tokens."""
    parts = [np.empty((0, 2), np.int64)]
    before = 0
    for row in rows:
        if row.kept is not None:
            positions, tokens = row.kept[row.mask[row.kept[:, 0]]].T
            parts.append(np.stack([before + row.mask.cumsum()[positions] - 1, tokens], 1))
        before += int(row.mask.sum())
    pairs = np.concatenate(parts, dtype=np.int64)
    return pairs[pairs[:, 0].argsort(kind="stable")]
