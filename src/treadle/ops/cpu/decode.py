"""Attention of one new token a sequence, reading the cache where it lies.

Gathering each sequence's keys into a dense batch costs more than the attention itself. Two kernels that torch has for
other purposes take indices instead: a sampled matrix product for the scores, and an embedding bag for the values.
"""

import functools
import warnings
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.layouts import Attend, Span
from treadle.ops.sdpa import padded_attention, padded_contexts


def decode_attention(spans: Sequence[Span], window: int | None, scale: float) -> Attend:
    slots, real = padded_contexts(spans, window)
    padding = torch.from_numpy(np.where(real, 0, np.float32(-np.inf)))[:, None]

    @functools.cache
    def pattern(heads: int, kv_heads: int, cache_rows: int) -> Tensor:
        """For each (token, head), the rows of the flattened cache that it reads."""
        columns = torch.from_numpy(slots[:, None] * kv_heads + (np.arange(heads) // (heads // kv_heads))[:, None])
        starts = torch.arange(0, columns.numel() + 1, slots.shape[1])
        shape = (len(slots) * heads, cache_rows)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Sparse tensors are "in beta".
            return torch.sparse_csr_tensor(
                starts, columns.flatten(), torch.zeros(columns.numel()), shape, check_invariants=False
            )

    def attend(q_THK: Tensor, k_SGK: Tensor, v_SGK: Tensor, sinks: Tensor | None = None) -> Tensor:
        tokens, heads, width = q_THK.shape
        if q_THK.dtype != torch.float32:  # The sampled product has no 16-bit form.
            inputs = q_THK.float(), k_SGK[slots].float(), v_SGK[slots].float(), torch.from_numpy(real)
            return padded_attention(*inputs, scale, sinks).to(q_THK.dtype)
        keys = k_SGK.view(-1, width)
        values = v_SGK.view(-1, width)
        reads = pattern(heads, k_SGK.shape[1], len(keys))
        queries = q_THK.contiguous().view(-1, width)
        scores = torch.sparse.sampled_addmm(reads, queries, keys.T, beta=0.0, alpha=scale, out=reads).values()
        scores = scores.view(tokens, heads, -1) + padding
        if sinks is not None:
            scores = torch.cat([scores, sinks.expand(tokens, -1)[..., None]], -1)
        weights = scores.softmax(-1)[..., : slots.shape[1]].flatten()
        bags = reads.col_indices(), values, reads.crow_indices()
        return F.embedding_bag(*bags, mode="sum", per_sample_weights=weights, include_last_offset=True).view_as(q_THK)

    return attend
