"""Plans and launches attention: over a cache, and over a prefix tree with its gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from treadle.ops.gpu import attention_kernels as kernels
from treadle.ops.gpu.tiles import FEWEST_ROWS, attention_tiles, padded_width
from treadle.ops.layouts import Attend, Span, Tree
from treadle.ops.reference import sink_gradient
from treadle.runtime.cards import Card
from treadle.runtime.device import upload

MOST_SPLITS = 32
FEWEST_SPLIT_KEYS = 256
MOST_SPLIT_KEYS = 2048
NO_WINDOW = 2**30


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionPlan:
    """Where a batch's queries and keys lie, as the attention kernel reads it. Calling it launches that kernel."""

    card: Card
    table: Tensor
    """The pages of each sequence, end to end. With `page_bits` 0, a page is a slot."""
    tiles: Tensor
    shifts: Tensor
    page_bits: int = 0
    window: int | None
    scale: float
    longest: int | None = None
    """The longest context, if each tile is one token and may be summed in another order than a longer tile."""

    def __call__(
        self, q_THK: Tensor, keys: Tensor, values: Tensor, kv_heads: int, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The outputs, and their log-sum-exps in bits. Rows that are in no tile are left unset."""
        tokens, heads, width = q_THK.shape
        reach = min(self.longest or 0, self.window or NO_WINDOW)
        splits = count_splits(self.card, len(self.tiles) * kv_heads, reach)
        shape, options = _shape(self.card, q_THK, kv_heads, decodes=self.longest is not None)
        out = q_THK.new_empty(q_THK.shape)
        log_sums = q_THK.new_empty(splits, tokens, heads, dtype=torch.float32)
        parts = out if splits == 1 else log_sums.new_empty(splits, *q_THK.shape)
        tensors = q_THK.contiguous(), keys, values, sinks, self.shifts, self.table, self.tiles, parts, log_sums
        least_share = FEWEST_SPLIT_KEYS // shape["BLOCK_N"]
        numbers = self.scale, self.window or NO_WINDOW, self.page_bits, tokens * heads, least_share
        kernels.attend[len(self.tiles), kv_heads, splits](*tensors, *numbers, **shape, **options)
        if splits > 1:
            sizes = splits, tokens * heads, width, shape["BLOCK_W"], MOST_SPLITS
            kernels.merge_splits[(tokens * heads,)](parts, log_sums, out, *sizes)
        return out, log_sums


def count_splits(card: Card, programs: int, keys: int) -> int:
    """How many parts a context is split into.

    Enough to keep the card busy, and to keep a whole launch from waiting for one long sequence.
    """
    wanted = max(2 * card.multiprocessors // programs, keys // MOST_SPLIT_KEYS)
    return max(1, min(wanted, keys // FEWEST_SPLIT_KEYS, MOST_SPLITS))


class SpanPlans:
    """Attention over spans, which is planned at its first call.

    The tiles depend on how many heads share a key-value head, which only the first call tells.
    """

    def __init__(self, card: Card, spans: Sequence[Span], window: int | None, scale: float, splits: bool) -> None:
        self._card = card
        self._spans = spans
        self._window = window
        self._scale = scale
        decodes = splits and all(span.length == 1 for span in spans)
        self._longest = max(len(span.slots) for span in spans) if decodes else None
        self._plan: AttentionPlan | None = None

    def plan(self, q_THK: Tensor, kv_heads: int) -> AttentionPlan:
        if self._plan is None:
            size = _shape(self._card, q_THK, kv_heads)[0]["BLOCK_M"] // (q_THK.shape[1] // kv_heads)
            tiles = []
            table_start = 0
            for span in self._spans:
                before = len(span.slots) - span.length
                for at in range(0, span.length, size):
                    tiles.append((span.start + at, min(size, span.length - at), before + at, table_start))
                table_start += len(span.slots)
            self._plan = AttentionPlan(
                card=self._card,
                table=upload(np.concatenate([span.slots for span in self._spans]), q_THK.device, torch.int32),
                tiles=upload(np.array(tiles), q_THK.device, torch.int32),
                shifts=q_THK.new_zeros(2, dtype=torch.int64),
                window=self._window,
                scale=self._scale,
                longest=self._longest,
            )
        return self._plan

    def __call__(self, q_THK: Tensor, k_SGK: Tensor, v_SGK: Tensor, sinks: Tensor | None = None) -> Tensor:
        kv_heads = k_SGK.shape[1]
        return self.plan(q_THK, kv_heads)(q_THK, k_SGK.contiguous(), v_SGK.contiguous(), kv_heads, sinks)[0]


def tree_attention(card: Card, tree: Tree, window: int | None, scale: float, device: torch.device) -> Attend:
    plans = SpanPlans(card, tree.branches(), window, scale, splits=False)
    layout = [upload(array, device, torch.int32) for array in (tree.positions, tree.ends)]

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        q, k, v = (x.contiguous() for x in (q, k, v))
        return _TreeAttention.apply(q, k, v, sinks, plans.plan(q, k.shape[1]), layout)

    return attend


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, plan: AttentionPlan, layout: list[Tensor]
    ) -> Tensor:
        out, log_sums = plan(q, k, v, k.shape[1], sinks)
        ctx.save_for_backward(q, k, v, sinks, out, log_sums)
        ctx.plan = plan
        ctx.layout = layout
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, log_sums = ctx.saved_tensors
        plan = ctx.plan
        d_out = d_out.contiguous()
        dq = torch.empty_like(q)
        deltas = torch.empty_like(log_sums)
        dk, dv = (q.new_empty(len(k), *q.shape[1:]) for _ in range(2))
        kv_heads = k.shape[1]
        numbers = (plan.scale, plan.window or NO_WINDOW)
        shape, options = _shape(plan.card, q, kv_heads)
        kernels.query_gradients[len(plan.tiles), kv_heads](
            q, k, v, plan.table, plan.tiles, out, log_sums, d_out, dq, deltas, *numbers, **shape, **options
        )
        shape["BLOCK_M"] = shape["BLOCK_N"]
        kernels.key_gradients[triton.cdiv(len(k), shape["BLOCK_N"]), q.shape[1]](
            q, k, v, *ctx.layout, log_sums, deltas, d_out, dk, dv, *numbers, len(k), len(k) - len(q), **shape, **options
        )
        dk, dv = (parts.unflatten(1, (kv_heads, -1)).sum(2) for parts in (dk, dv))
        d_sinks = sink_gradient(sinks, log_sums[0] * math.log(2), deltas[0]) if ctx.needs_input_grad[3] else None
        return dq, dk, dv, d_sinks, None, None


def _shape(card: Card, q_THK: Tensor, kv_heads: int, decodes: bool = False) -> tuple[dict[str, int], dict[str, int]]:
    """A kernel's constants, and its options."""
    _, heads, width = q_THK.shape
    tiles = attention_tiles(card, width, q_THK.itemsize)
    rows = max(FEWEST_ROWS if decodes else tiles.rows, triton.next_power_of_2(heads // kv_heads))
    blocks = {"BLOCK_W": padded_width(width), "BLOCK_M": rows, "BLOCK_N": tiles.columns}
    return {"HEADS": heads, "KV_HEADS": kv_heads, "WIDTH": width, **blocks}, tiles.options
