"""Describes spans to `attention.c`, for sampling and for training."""

import math
from collections.abc import Sequence
from struct import Struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.ops.cpu.addresses import address
from treadle.ops.layouts import Span
from treadle.ops.reference import sink_gradient

PIECE_ROWS = 96
MOST_SHARES = 8
_ATTENTION = Struct("9qd").pack


class SpanAttention:
    """The spans' tokens stand in their order, with none between them."""

    def __init__(
        self, library: Any, dtype: torch.dtype, spans: Sequence[Span], window: int | None, scale: float
    ) -> None:
        self._c, self._dtype, self._scale = library, dtype, scale
        self._sizes = [(len(span.slots), span.length) for span in spans]
        self._slots = np.concatenate([span.slots for span in spans], dtype=np.int64)
        self._window, self._pieces = min(window or math.inf, len(self._slots)), dict[int, np.ndarray]()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        # As a view, the values would keep the whole fused projection alive until the backward pass.
        inputs = q.contiguous(), k.contiguous(), v.contiguous(), None if sinks is None else sinks.float()
        return _Attention.apply(self, *inputs) if torch.is_grad_enabled() else self.forward(*inputs)[0]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        y, log_sums = torch.empty_like(q), torch.empty(q.shape[:2])
        self._c.attention(y.data_ptr(), log_sums.data_ptr(), address(sinks), self._described(q, k, v))
        return y, log_sums

    def backward(self, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, log_sums: Tensor) -> tuple[Tensor, ...]:
        """The three gradients, and each row's `y . dy`."""
        threads, dy = torch.get_num_threads(), dy.contiguous()
        shares = min(threads // math.gcd(threads, k.shape[1]), MOST_SHARES)
        d_q, copies, deltas = torch.empty_like(q), torch.zeros(2, shares, *k.shape), torch.empty_like(log_sums)
        pointers = (each.data_ptr() for each in (d_q, *copies, deltas, dy, y, log_sums))
        self._c.attention_backward(*pointers, self._described(q, k, v), shares, k.numel())
        return d_q, *copies.sum(1).to(k.dtype), deltas

    def _described(self, q: Tensor, k: Tensor, v: Tensor) -> bytes:
        (_, heads, width), kv_heads, dtype = q.shape, k.shape[1], self._dtype
        if (pieces := self._pieces.get(group := heads // kv_heads)) is None:
            pieces = self._pieces[group] = self._cut(max(1, PIECE_ROWS // group))
        pointers = address(q, dtype), address(k, dtype), address(v, dtype), pieces.ctypes.data
        return _ATTENTION(*pointers, len(pieces), heads, kv_heads, width, self._window, self._scale)

    def _cut(self, most: int) -> np.ndarray:
        pieces, token, slots = [], 0, self._slots.ctypes.data
        for keys, length in self._sizes:
            pieces += [(token + at, min(most, length - at), keys - length + at, slots) for at in range(0, length, most)]
            token, slots = token + length, slots + keys * self._slots.itemsize
        return np.array(pieces, np.int64)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: SpanAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        y, log_sums = plan.forward(q, k, v, sinks)
        ctx.save_for_backward(sinks, q, k, v, y, log_sums)
        ctx.plan = plan
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        sinks, *kept = ctx.saved_tensors
        *gradients, deltas = ctx.plan.backward(dy, *kept)
        return None, *gradients, sink_gradient(sinks, kept[-1], deltas) if ctx.needs_input_grad[4] else None
