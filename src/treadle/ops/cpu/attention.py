"""Describes spans to `attention.c`, for sampling and for training."""

import math
from collections.abc import Sequence
from struct import Struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.ops.cpu.kernels import Kernels, Structs, address
from treadle.ops.layouts import Span
from treadle.ops.reference import sink_gradient

PIECE_ROWS = 96
MOST_SHARES = 8
MOST_BUNDLED = 8
_PLAN = Struct("7qd")


class SpanAttention:
    """Attention over spans, by the C kernel. The spans' tokens stand in their order, with none between them."""

    def __init__(self, kernels: Kernels, spans: Sequence[Span], window: int | None, scale: float) -> None:
        self._c = kernels
        self._scale = scale
        self._sizes = [(len(span.slots), span.length) for span in spans]
        self._slots = np.concatenate([span.slots for span in spans], dtype=np.int64)
        self._window = min(window or math.inf, len(self._slots))
        self._plans: dict[tuple[int, int, int], Structs] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        # As a view, the values would keep the whole fused projection alive until the backward pass.
        inputs = q.contiguous(), k.contiguous(), v.contiguous(), None if sinks is None else sinks.float()
        return _Attention.apply(self, *inputs) if torch.is_grad_enabled() else self.forward(*inputs)[0]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        y = torch.empty_like(q)
        log_sums = torch.empty(q.shape[:2])
        self._c.call("attention", *self._fields(q, k, v, y, log_sums, sinks))
        return y, log_sums

    def backward(self, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, log_sums: Tensor) -> tuple[Tensor, ...]:
        """The three gradients, and each row's `y . dy`."""
        threads = torch.get_num_threads()
        shares = min(threads // math.gcd(threads, k.shape[1]), MOST_SHARES)
        dy = dy.contiguous()
        d_q = torch.empty_like(q)
        copies = torch.zeros(2, shares, *k.shape)
        deltas = torch.empty_like(log_sums)
        pointers = (each.data_ptr() for each in (d_q, *copies, deltas, dy))
        self._c.call("attention_backward", *pointers, shares, k.numel(), *self._fields(q, k, v, y, log_sums, None))
        return d_q, *copies.sum(1).to(k.dtype), deltas

    def plan(self, heads: int, kv_heads: int, width: int) -> int:
        """The address of a `Plan`, which lasts as long as this does."""
        shape = heads, kv_heads, width
        if shape not in self._plans:
            most = max(1, PIECE_ROWS // (heads // kv_heads))
            pieces = self._cut(most)
            for_each_thread = len(pieces) * kv_heads // torch.get_num_threads()
            bundle = max(1, min(MOST_BUNDLED, most // int(pieces[:, 1].max()), for_each_thread // 2))
            fields = _PLAN.pack(pieces.ctypes.data, len(pieces), bundle, *shape, self._window, self._scale)
            self._plans[shape] = Structs(fields, pieces)
        return self._plans[shape].address

    def _fields(self, q: Tensor, k: Tensor, v: Tensor, y: Tensor, log_sums: Tensor, sinks: Tensor | None) -> list[int]:
        plan = self.plan(q.shape[1], *k.shape[1:])
        return [y.data_ptr(), address(log_sums), address(sinks), *self._c.stored(q, k, v), plan]

    def _cut(self, most: int) -> np.ndarray:
        pieces = []
        token = 0
        slots = self._slots.ctypes.data
        for keys, length in self._sizes:
            pieces += [(token + at, min(most, length - at), keys - length + at, slots) for at in range(0, length, most)]
            token += length
            slots += keys * self._slots.itemsize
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
