"""Scores tokens over the sets that top-k and top-p kept, as they were drawn.

The sets are the sampler's own, so a token stays in its set however far the policy has moved since.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from treadle.model.protocol import LanguageModel
from treadle.ops import LowRank
from treadle.ops.reference import head_tile_rows
from treadle.runtime.device import upload
from treadle.types import Row


def kept_fault(row: Row, vocab: int) -> str | None:
    if (kept := row.kept) is None:
        return None
    if (
        kept.shape[1:] != (2,)
        or kept.dtype.kind not in "iu"
        or not ((kept >= 0) & (kept < [len(row.tokens), vocab])).all()
    ):
        return "its kept tokens must be pairs of one of its positions and a token id"
    positions, own = kept[:, 0], kept[:, 1] == (row.tokens if row.targets is None else row.targets)[kept[:, 0]]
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
    pairs, size, adapters = _pairs(rows), head_tile_rows(model.arch.vocab, model.device), [(slice(None), adapter)]

    def tile(hidden: Tensor, targets: Tensor, scale: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        logits = model.logits(hidden, adapters)
        left_out = torch.zeros_like(logits, dtype=torch.bool).index_fill_(0, kept[:, 0], True)
        left_out.index_put_((kept[:, 0], kept[:, 1]), left_out.new_zeros(()))
        # Finite, so that a token with no chance adds 0 to the entropy, and not NaN.
        lowest = max(torch.finfo(logits.dtype).min / 2, -1e30)
        return model.ops.score(logits.masked_fill(left_out, lowest), targets, scale, model.arch.vocab)

    scores, inputs = [], (hidden_TD, targets_T, model.arch.logit_scale / temperature_T)
    for index, own in enumerate(zip(*(each.split(size) for each in inputs), strict=True)):
        start, stop = pairs[:, 0].searchsorted([index * size, (index + 1) * size])
        kept = upload(pairs[start:stop] - [index * size, 0], model.device)
        scores.append(checkpoint(tile, *own, kept, use_reentrant=False, preserve_rng_state=False))
    logprobs, entropy = zip(*scores, strict=True)
    return torch.cat(logprobs), torch.cat(entropy)


def _pairs(rows: Sequence[Row]) -> np.ndarray:
    """With each position counted among the scored tokens, in order."""
    parts, before = [], 0
    for row in rows:
        if row.kept is not None:
            positions, tokens = row.kept[row.mask[row.kept[:, 0]]].T
            parts.append(np.stack([before + row.mask.cumsum()[positions] - 1, tokens], 1))
        before += int(row.mask.sum())
    pairs = np.concatenate(parts, dtype=np.int64)
    return pairs[pairs[:, 0].argsort(kind="stable")]
