"""Attention over a prefix tree as a list of flash-attention blocks.

In depth-first order, the tokens that see a run of keys are one slice. So each run needs a block for itself and one for
its descendants, with nothing copied. Blocks are merged by their log-sum-exp.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.ops.layouts import Tree
from treadle.ops.reference import sink_gradient

SHORT_RUN = 64  # Neighbouring branches are joined up to this length: a call costs more than the masked work.
LONG_RUN = 512
HIDDEN = -1e30  # Finite, so that a query that sees nothing of a block gets weight 0 there instead of NaN.

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True, eq=False)
class Block:
    """Some queries against a run of keys, which is one call of flash attention."""

    queries: slice
    """Counted from the first token that is not held."""
    keys: slice
    diagonal: bool
    causal: bool
    mask: Tensor | None


def plan_blocks(tree: Tree, window: int | None) -> list[Block]:
    """The diagonal blocks, which cover every query once, and then the others."""
    runs = _key_runs(tree)
    pairs = [(keys, keys) for keys in runs if keys.start >= tree.held]
    below = [(slice(max(keys.stop, tree.held), int(tree.ends[keys].max())), keys) for keys in runs]
    pairs += [(queries, keys) for queries, keys in below if queries.stop > queries.start]
    blocks = []
    for queries, keys in pairs:
        visible = tree.visible(queries, keys, window)
        causal = queries == keys and np.array_equal(visible, np.tri(len(visible), dtype=bool))
        place = slice(queries.start - tree.held, queries.stop - tree.held), keys, queries == keys
        if causal or visible.all():
            blocks.append(Block(*place, causal, None))
        elif visible.any():
            blocks.append(Block(*place, False, torch.from_numpy(np.where(visible, 0, np.float32(HIDDEN)))))
    return blocks


def _key_runs(tree: Tree) -> list[slice]:
    branches = sorted({0, tree.held, *(np.flatnonzero(np.diff(tree.ends)) + 1).tolist(), len(tree.ends)})
    runs: list[slice] = []
    for start, stop in pairwise(branches):
        if runs and start != tree.held and stop - runs[-1].start <= SHORT_RUN:
            runs[-1] = slice(runs[-1].start, stop)
        else:
            runs += [slice(at, min(at + LONG_RUN, stop)) for at in range(start, stop, LONG_RUN)]
    return runs


def _heads_first(x: Tensor, tokens: slice) -> Tensor:
    return x[tokens].transpose(0, 1)[None]


class TreeAttention(torch.autograd.Function):
    """Attention over the blocks of `plan_blocks`, with its gradient."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, blocks: list[Block], scale: float
    ) -> Tensor:
        out = torch.empty_like(q)
        lse = q.new_empty(q.shape[:2])
        for block in blocks:
            rows = block.queries
            inputs = _heads_first(q, rows), _heads_first(k, block.keys), _heads_first(v, block.keys)
            results = _flash(*inputs, 0.0, block.causal, attn_mask=block.mask, scale=scale)
            part, part_lse = (result[0].transpose(0, 1) for result in results)
            if block.diagonal:
                out[rows] = part
                lse[rows] = part_lse
            else:
                out[rows].lerp_(part, torch.sigmoid(part_lse - lse[rows])[..., None])
                lse[rows] = torch.logaddexp(lse[rows], part_lse)
        if sinks is not None:
            out.mul_(torch.sigmoid(lse - sinks)[..., None])
            lse = torch.logaddexp(lse, sinks)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.blocks = blocks
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        gradients = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for block in ctx.blocks:
            rows = block.queries
            keys = block.keys
            # Given the merged output and log-sum-exp, each block's gradient is its exact share of the whole.
            inputs = map(_heads_first, (d_out, q, k, v, out, lse), (rows, rows, keys, keys, rows, rows))
            parts = _flash_backward(*inputs, 0.0, block.causal, attn_mask=block.mask, scale=ctx.scale)
            for gradient, tokens, part in zip(gradients, (rows, keys, keys), parts, strict=True):
                gradient[tokens].add_(part[0].transpose(0, 1))
        d_sinks = sink_gradient(sinks, lse, (out * d_out).sum(-1)) if ctx.needs_input_grad[3] else None
        return *gradients, d_sinks, None, None
