"""Logits and log-probs over only the tokens that a constraint allows. The sampler and the learner share them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from treadle.model.layers.parts import Adapters
from treadle.model.protocol import LanguageModel
from treadle.ops import LowRank
from treadle.ops.reference import head_tile_rows
from treadle.runtime.device import upload
from treadle.types import TokenSet

MOST_GATHERED = 2048
"""For a set with more tokens, the whole head is computed. A set's own size decides, so that both sides agree."""
COLUMN_MULTIPLE = 64

Sets = Sequence[TokenSet | None]
"""What each row of a batch may choose from. None is the whole vocabulary."""


def is_small(tokens: TokenSet | None) -> bool:
    return tokens is not None and len(tokens) <= MOST_GATHERED


def allowed_logits(model: LanguageModel, hidden_TD: Tensor, adapters: Adapters, sets: Sets) -> Tensor:
    """`model.logits`, as [rows, vocabulary], with -inf at each token that is outside its row's set.

    A row with a small set costs only those rows of the head, and never waits for the device. The result is the
    caller's to overwrite. No adapter may have a `gate`.
    """
    small = np.array([is_small(tokens) for tokens in sets])
    if not small.any():
        return _whole_head(model, hidden_TD, adapters, sets)
    logits = hidden_TD.new_full((len(sets), model.arch.vocab), -torch.inf, dtype=torch.float32)
    rows = np.flatnonzero(small)
    gathered, ids = _gathered_head(model, *_rows_of(rows, hidden_TD, adapters, sets))
    logits.index_put_((upload(rows[:, None], model.device), upload(ids, model.device)), gathered)
    rows = np.flatnonzero(~small)
    if len(rows):
        whole = _whole_head(model, *_rows_of(rows, hidden_TD, adapters, sets))
        logits.index_copy_(0, upload(rows, model.device), whole.float())
    return logits


def allowed_logprobs(
    model: LanguageModel,
    hidden_TD: Tensor,
    targets_T: Tensor,
    temperature_T: Tensor,
    adapter: Mapping[str, LowRank] | None,
    sets: Sets,
    kept: np.ndarray | None = None,
) -> tuple[Tensor, Tensor]:
    """`model.logprobs`, with each target scored over its own set, which must hold it.

    `kept` has pairs of a row and a token, sorted by row. A row that has any is scored over those tokens alone.
    """
    adapters = [(slice(None), adapter)] if adapter else []
    pairs = np.empty((0, 2), np.int64) if kept is None else kept

    def tile(hidden: Tensor, targets: Tensor, scale: Tensor, own: Sets, own_pairs: np.ndarray) -> tuple[Tensor, Tensor]:
        # A sum over fewer columns is made in another order than the sampler's, which bit-exact mode would show.
        if all(map(is_small, own)) and not len(own_pairs) and not model.ops.exact:
            logits, ids = _gathered_head(model, hidden, adapters, own)
            targets = torch.searchsorted(upload(ids, model.device), targets)
        else:
            logits = _only_kept(allowed_logits(model, hidden, adapters, own), own_pairs)
        # Finite, so that a token with no chance adds 0 to the entropy, and not NaN.
        return model.ops.score(logits.float().clamp(min=-1e30), targets, scale, logits.shape[1])

    scores = []
    scale_T = model.arch.logit_scale / temperature_T
    size = head_tile_rows(model.arch.vocab, model.device)
    for start in range(0, len(sets), size):
        rows = slice(start, start + size)
        first, last = pairs[:, 0].searchsorted([rows.start, rows.stop])
        inputs = hidden_TD[rows], targets_T[rows], scale_T[rows], sets[rows], pairs[first:last] - [start, 0]
        scores.append(checkpoint(tile, *inputs, use_reentrant=False, preserve_rng_state=False))
    logprobs, entropy = zip(*scores, strict=True)
    return torch.cat(logprobs), torch.cat(entropy)


def _whole_head(model: LanguageModel, hidden_TD: Tensor, adapters: Adapters, sets: Sets) -> Tensor:
    logits = model.logits(hidden_TD, adapters)
    if all(tokens is None for tokens in sets):
        return logits
    masks, mask_of_row = _distinct_masks(sets, model.arch.vocab)
    return logits.masked_fill(upload(~masks, model.device)[upload(mask_of_row, model.device)], -torch.inf)


def _gathered_head(
    model: LanguageModel, hidden_TD: Tensor, adapters: Adapters, sets: Sets
) -> tuple[Tensor, np.ndarray]:
    """Logits with one column for each token that any of the rows allows, and the ids of those tokens."""
    masks, mask_of_row = _distinct_masks(sets, model.arch.vocab)
    ids = np.flatnonzero(masks.any(0))
    padded = np.pad(ids, (0, -len(ids) % COLUMN_MULTIPLE), "edge")  # Kernels are tuned for each shape.
    logits = model.logits_of(upload(padded, model.device), hidden_TD, adapters)[:, : len(ids)].float()
    return logits.masked_fill(upload(~masks[:, ids][mask_of_row], model.device), -torch.inf), ids


def _distinct_masks(sets: Sets, vocab: int) -> tuple[np.ndarray, np.ndarray]:
    """A mask over the vocabulary for each distinct set, and which of those each row has."""
    numbers: dict[TokenSet | None, int] = {}
    mask_of_row = np.array([numbers.setdefault(tokens, len(numbers)) for tokens in sets])
    masks = [np.ones(vocab, bool) if tokens is None else tokens.mask(vocab) for tokens in numbers]
    return np.stack(masks), mask_of_row


def _rows_of(rows: np.ndarray, hidden_TD: Tensor, adapters: Adapters, sets: Sets) -> tuple[Tensor, Adapters, Sets]:
    """Some rows of a batch, in order, as a batch of their own."""
    if len(rows) == len(sets):
        return hidden_TD, adapters, sets
    runs = []
    for run, adapter in adapters:
        start, stop = rows.searchsorted(run.indices(len(sets))[:2]).tolist()
        if start < stop:
            runs.append((slice(start, stop), adapter))
    return hidden_TD.index_select(0, upload(rows, hidden_TD.device)), runs, [sets[row] for row in rows]


def _only_kept(logits_TV: Tensor, pairs: np.ndarray) -> Tensor:
    if not len(pairs):
        return logits_TV
    rows, tokens = upload(pairs, logits_TV.device).unbind(1)
    left_out = torch.zeros_like(logits_TV, dtype=torch.bool).index_fill_(0, rows, True)
    left_out.index_put_((rows, tokens), left_out.new_zeros(()))
    return logits_TV.masked_fill(left_out, -torch.inf)
