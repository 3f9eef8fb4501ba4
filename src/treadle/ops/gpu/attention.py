"""Plans and launches attention: over a cache, and over a prefix tree with its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from treadle.ops.gpu import attention_kernels as kernels
from treadle.ops.layouts import Attend, Span, Tree

TILE_ROWS, FEWEST_ROWS = 64, 16
BUSY_PROGRAMS, MOST_SPLITS = 264, 16  # Two programs for each multiprocessor of an H100.
NO_WINDOW = 2**30


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    table: Tensor
    """The pages of each sequence, end to end. With `page_bits` 0, a page is a slot."""
    tiles: Tensor
    shifts: Tensor
    page_bits: int = 0
    window: int | None
    scale: float
    decodes: bool = False
    """Whether each tile is one token, and may be summed in another order than a longer one."""

    def __call__(self, q_THK: Tensor, keys: Tensor, values: Tensor, kv_heads: int) -> tuple[Tensor, Tensor]:
        """The outputs, and their log-sum-exps in bits. Rows that are in no tile are left unset."""
        tokens, heads, width = q_THK.shape
        splits = min(max(BUSY_PROGRAMS // (len(self.tiles) * kv_heads), 1), MOST_SPLITS) if self.decodes else 1
        shape = _shape(q_THK, kv_heads, FEWEST_ROWS if self.decodes else TILE_ROWS)
        out, log_sums = q_THK.new_empty(q_THK.shape), q_THK.new_empty(splits, tokens, heads, dtype=torch.float32)
        parts = out if splits == 1 else log_sums.new_empty(splits, *q_THK.shape)
        tensors = q_THK.contiguous(), keys, values, self.shifts, self.table, self.tiles, parts, log_sums
        numbers = self.scale, self.window or NO_WINDOW, self.page_bits, tokens * heads
        kernels.attend[len(self.tiles), kv_heads, splits](*tensors, *numbers, **shape, num_stages=2)
        if splits > 1:
            sizes = splits, tokens * heads, width, shape["BLOCK_W"], MOST_SPLITS
            kernels.merge_splits[(tokens * heads,)](parts, log_sums, out, *sizes, num_warps=1)
        return out, log_sums


class SpanPlans:
    """The tiles depend on how many heads share a key-value head, which only the first call tells."""

    def __init__(self, spans: Sequence[Span], window: int | None, scale: float, splits: bool) -> None:
        self._spans, self._settings = spans, (window, scale, splits and all(span.length == 1 for span in spans))
        self._plan: Plan | None = None

    def plan(self, q_THK: Tensor, kv_heads: int) -> Plan:
        if self._plan is None:
            group = q_THK.shape[1] // kv_heads
            size, tiles, table_start = _tile_rows(group, TILE_ROWS) // group, [], 0
            for span in self._spans:
                before = len(span.slots) - span.length
                for at in range(0, span.length, size):
                    tiles.append((span.start + at, min(size, span.length - at), before + at, table_start))
                table_start += len(span.slots)
            slots = np.concatenate([span.slots for span in self._spans]).astype(np.int32)
            table, listed = (torch.from_numpy(array).to(q_THK.device) for array in (slots, np.array(tiles, np.int32)))
            (window, scale, decodes), shifts = self._settings, q_THK.new_zeros(2, dtype=torch.int64)
            self._plan = Plan(table=table, tiles=listed, shifts=shifts, window=window, scale=scale, decodes=decodes)
        return self._plan

    def __call__(self, q_THK: Tensor, k_SGK: Tensor, v_SGK: Tensor) -> Tensor:
        return self.plan(q_THK, k_SGK.shape[1])(q_THK, k_SGK.contiguous(), v_SGK.contiguous(), k_SGK.shape[1])[0]


def tree_attention(tree: Tree, window: int | None, scale: float, device: torch.device) -> Attend:
    plans = SpanPlans(tree.branches(), window, scale, splits=False)
    layout = [torch.from_numpy(array.astype(np.int32)).to(device) for array in (tree.positions, tree.ends)]
    return lambda q, k, v: _TreeAttention.apply(*(x.contiguous() for x in (q, k, v)), plans.plan(q, k.shape[1]), layout)


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: Plan, layout: list[Tensor]) -> Tensor:
        out, log_sums = plan(q, k, v, k.shape[1])
        ctx.save_for_backward(q, k, v, out, log_sums)
        ctx.plan, ctx.layout = plan, layout
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, log_sums), plan, d_out = ctx.saved_tensors, ctx.plan, d_out.contiguous()
        dq, dk, dv, deltas = map(torch.empty_like, (q, q, q, log_sums))
        kv_heads, numbers = k.shape[1], (plan.scale, plan.window or NO_WINDOW)
        shape = _shape(q, kv_heads, TILE_ROWS)
        options = {"num_stages": 2, "num_warps": 4 if shape["BLOCK_W"] <= 64 else 8}
        kernels.query_gradients[len(plan.tiles), kv_heads](
            q, k, v, plan.table, plan.tiles, out, log_sums, d_out, dq, deltas, *numbers, **shape, **options
        )
        shape["BLOCK_M"] = shape["BLOCK_N"]
        kernels.key_gradients[triton.cdiv(len(k), shape["BLOCK_N"]), q.shape[1]](
            q, k, v, *ctx.layout, log_sums, deltas, d_out, dk, dv, *numbers, len(k), **shape, **options
        )
        dk, dv = (parts.unflatten(1, (kv_heads, -1)).sum(2) for parts in (dk, dv))
        return dq, dk, dv, None, None


def _tile_rows(group: int, rows: int) -> int:
    return max(rows, triton.next_power_of_2(group))


def _shape(q_THK: Tensor, kv_heads: int, rows: int) -> dict[str, int]:
    _, heads, width = q_THK.shape
    padded = max(16, triton.next_power_of_2(width))
    keys = 64 if padded * q_THK.itemsize <= 256 else 32  # So that the blocks fit in shared memory.
    blocks = {"BLOCK_W": padded, "BLOCK_M": _tile_rows(heads // kv_heads, rows), "BLOCK_N": keys}
    return {"HEADS": heads, "KV_HEADS": kv_heads, "WIDTH": width, **blocks}
