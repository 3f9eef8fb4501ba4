"""The CPU operators with C kernels behind the small ones. They compute in float32, and leave odd shapes to torch."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.codes import Codes
from treadle.ops.cpu import CpuOps
from treadle.ops.cpu.compiler import Build
from treadle.ops.cpu.matrices import OneDnnMatrix, PackedMatrix
from treadle.ops.delta import ScannedDelta
from treadle.ops.elementwise import Elementwise
from treadle.ops.gate_kernels import GateKernels
from treadle.ops.gating import Gating
from treadle.ops.layouts import Attend, DeltaInputs, LowRank, Span, TokenRuns
from treadle.ops.matrix import Matrix
from treadle.ops.reference import Updates
from treadle.runtime.device import quick_at_bfloat16

LANES, PANEL = 8, 16
JOB_ROWS = 8
FEW_CODED_ROWS = 48
"""For more rows than this, it pays to widen quantised weights for BLAS."""
ARGUMENTS = {  # p: pointer, i: integer, f: float
    "rms_norm": "pppiif",
    "rope": "ppppiiiif",
    "swiglu": "ppii",
    "swiglu_backward": "pppii",
    "add_low_rank": "pppiii",
    "attention": "pppppppppiiiif",
    "gated": "ppppppiiii",
    "convolve": "pppppiiii",
    "delta": "ppppppppppiiiii",
    "delta_backward": "pppppppppppppppiiiii",
    "waves": "pppi",
    "product": "pppiiiii",
    "exact_product": "ppppiii",
    "widen": "ppii",
}
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_double}


class CompiledOps(ScannedDelta, GateKernels, CpuOps):
    name = "C"

    def __init__(self, build: Build) -> None:
        super().__init__()
        self._c: Any = build.library
        self._dtype = torch.bfloat16 if build.bfloat16 else torch.float32
        if not build.threaded:
            self.name += " on one thread"
        self._tables: weakref.WeakKeyDictionary[LowRank, tuple[int, object]] = weakref.WeakKeyDictionary()
        for name, kinds in ARGUMENTS.items():
            function = getattr(build.library, name)
            function.argtypes, function.restype = [_C_TYPES[kind] for kind in kinds], None

    def matrix(self, weight: Tensor, *, constant: bool = False) -> Matrix:
        if not (constant and weight.is_contiguous() and PackedMatrix.loses_nothing(weight)):
            return super().matrix(weight)
        if weight.dtype == torch.bfloat16 and quick_at_bfloat16():
            return OneDnnMatrix(weight, self._c) if weight.ndim == 2 else super().matrix(weight)
        return PackedMatrix(weight, self._c)

    def for_sampling(self, lora: LowRank) -> LowRank:
        if any(len(b) % PANEL for b in lora.b):
            return super().for_sampling(lora)
        padding = -lora.rank % PANEL
        a = _panels(F.pad(lora.a.float().unflatten(0, (-1, lora.rank)), (0, 0, 0, padding)).flatten(0, 1))
        factors = [_panels(F.pad(b.float() * lora.scale, (0, padding))) for b in lora.b]
        parts = [(c.start, c.stop - c.start, address(b)) for c, b in zip(lora.columns, factors, strict=True)]
        table = np.array([lora.rank + padding, len(parts), address(a), *np.ravel(parts)], np.int64)
        self._tables[lora] = table.ctypes.data, (table, a, factors)  # The table only points at them.
        return lora

    def add_updates(self, y: Tensor, x: Tensor, updates: Updates) -> None:
        jobs: list[int] = []
        for rows, lora in updates:
            if (table := self._tables.get(lora)) is None:
                super().add_updates(y, x, [(rows, lora)])
                continue
            start, stop, _ = rows.indices(y.shape[0])
            for first in range(start, stop, JOB_ROWS):
                jobs += first, min(JOB_ROWS, stop - first), table[0]
        if jobs:
            x, listed = x.contiguous(), (ctypes.c_int64 * len(jobs))(*jobs)
            self._c.add_low_rank(*self._stored(y, x), listed, len(jobs) // 3, y.shape[1], x.shape[1])

    def coded_product(self, x: Tensor, codes: Codes, ends_E: Tensor | None) -> Tensor:
        if ends_E is not None or (len(x) > FEW_CODED_ROWS and not self.exact):
            return super().coded_product(x, codes, ends_E)
        wide, y = x.float().contiguous(), torch.empty(len(x), len(codes))
        self._c.exact_product(address(y), address(wide), None, _coded(codes), *y.shape, x.shape[1])
        return y.to(x.dtype)

    def widen(self, codes: Codes, dtype: torch.dtype) -> Tensor:
        y = torch.empty(len(codes), codes.inputs)
        self._c.widen(address(y), _coded(codes), *y.shape)
        return y.to(dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return Elementwise.rms_norm(self, x, weight, eps)

    def rms_norm_backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, eps: float, trains_weight: bool
    ) -> tuple[Tensor, Tensor | None]:
        return super().rms_norm_backward(dy.float(), x.float(), weight.float(), eps, trains_weight)

    def rms_norm_forward(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, y, weight, width = x.contiguous(), x.new_empty(x.shape), weight.float(), x.shape[-1]
        self._c.rms_norm(*self._stored(y, x), address(weight), x.numel() // width, width, eps)
        return y

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        tokens, heads, width = x.shape
        x, y = x if x.stride()[1:] == (width, 1) else x.contiguous(), x.new_empty(x.shape)
        self._c.rope(*self._stored(y, x, cos, sin), tokens, x.stride(0), heads, width, direction)
        return y

    def swiglu_forward(self, gate_up: Tensor) -> Tensor:
        gate_up, y = gate_up.contiguous(), gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
        self._c.swiglu(*self._stored(y, gate_up), *y.shape)
        return y

    def swiglu_backward(self, dy: Tensor, gate_up: Tensor) -> Tensor:
        dy, gate_up, gradient = dy.contiguous(), gate_up.contiguous(), gate_up.new_empty(gate_up.shape)
        self._c.swiglu_backward(*self._stored(gradient, dy, gate_up), *dy.shape)
        return gradient

    def gated_forward(self, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
        return self._gated(up.new_empty(up.shape), None, None, gate, up, gating)

    def gated_backward(self, dy: Tensor, gate: Tensor, up: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
        d_up = up.new_empty(up.shape)
        return self._gated(up.new_empty(up.shape), d_up, dy, gate, up, gating), d_up

    def _gated(
        self, y: Tensor, d_up: Tensor | None, dy: Tensor | None, gate: Tensor, up: Tensor, form: Gating
    ) -> Tensor:
        pointers = self._stored(y, d_up, dy, gate, up)
        self._c.gated(*pointers, (ctypes.c_float * len(form))(*form), *y.shape, gate.stride(0), up.stride(0))
        return y

    def convolve_forward(self, x: Tensor, taps: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        y, by_tap = x.new_empty(len(taps), x.shape[1]), weight.T.contiguous()
        pointers = address(y), address(x), taps.data_ptr(), address(by_tap), address(bias)
        self._c.convolve(*pointers, *y.shape, taps.shape[1], silu)
        return y

    def scan(
        self, inputs: DeltaInputs, runs: TokenRuns, states: Tensor, slots: Tensor, misses: Tensor | None
    ) -> Tensor:
        y = torch.empty_like(inputs.v)
        pointers = *map(address, (y, misses, states, *inputs)), runs.bounds.ctypes.data, slots.data_ptr()
        self._c.delta(*pointers, *_delta_sizes(inputs, runs))
        return y

    def scan_backward(
        self, inputs: DeltaInputs, runs: TokenRuns, first: Tensor, misses: Tensor, d_out: Tensor, d_states: Tensor
    ) -> DeltaInputs:
        by_head, spare = (*inputs.beta.shape, inputs.k.shape[2]), first.clone()
        gradients = DeltaInputs(first.new_empty(by_head), first.new_empty(by_head), *map(torch.empty_like, inputs[2:]))
        pointers = map(address, (*gradients, d_states, spare, d_out, misses, *inputs))
        self._c.delta_backward(*pointers, runs.bounds.ctypes.data, *_delta_sizes(inputs, runs))
        return gradients

    def decode_attention(self, spans: Sequence[Span], window: int | None, scale: float) -> Attend:
        attend, fallback = self.token_attention(spans, window, scale), super().decode_attention
        return lambda q, k, v, sinks=None: (
            fallback(spans, window, scale)(q, k, v, sinks) if q.shape[-1] % PANEL else attend(q, k, v, sinks)[0]
        )

    def token_attention(
        self, spans: Sequence[Span], window: int | None, scale: float
    ) -> Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]:
        """Attention of the spans' tokens, in their order and each by itself. It gives the log-sum-exps too."""
        lengths, counts = np.array([[len(span.slots), span.length] for span in spans], np.int64).T
        slots, stops = np.concatenate([span.slots for span in spans], dtype=np.int64), np.cumsum(lengths)
        ends = np.arange(1, counts.sum() + 1) + np.repeat(stops - np.cumsum(counts), counts)
        starts = np.maximum(np.repeat(stops - lengths, counts), ends - (window or len(slots)))

        def attend(q_THK: Tensor, k_SGK: Tensor, v_SGK: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
            tokens, heads, width = q_THK.shape
            y, sums, q = torch.empty(q_THK.shape), torch.empty(tokens, heads), q_THK.float().contiguous()
            sinks = None if sinks is None else sinks.float()
            pointers = *map(address, (y, sums, q)), *self._stored(k_SGK, v_SGK)
            places = (array.ctypes.data for array in (slots, starts, ends))
            self._c.attention(*pointers, *places, address(sinks), tokens, heads, k_SGK.shape[1], width, scale)
            return y.to(q_THK.dtype), sums

        return attend

    def _stored(self, *tensors: Tensor | None) -> list[int]:
        """The addresses of tensors in the model's own dtype."""
        return [address(tensor, self._dtype) for tensor in tensors]


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not dtype:  # A kernel would read and write past the end of anything narrower.
        raise TypeError(f"This kernel takes {dtype}, not {tensor.dtype}")
    return tensor.data_ptr()


def _coded(codes: Codes) -> Any:
    pointers = (
        0 if each is None else each.data_ptr() for each in (codes.codes, codes.zeros, codes.scales, codes.table)
    )
    return (ctypes.c_int64 * 8)(*pointers, codes.bits, codes.group, codes.scales.itemsize == 2, codes.counts)


def _delta_sizes(inputs: DeltaInputs, runs: TokenRuns) -> tuple[int, ...]:
    _, heads, width = inputs.v.shape
    if width % LANES:
        raise ValueError(f"the values' width of {width} is no multiple of {LANES}")
    return len(runs), heads, *inputs.k.shape[1:], width


def _panels(weight: Tensor) -> Tensor:
    """[outputs, inputs] as [outputs / 16, inputs, 16], which the kernel reads from start to end."""
    return weight.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()
