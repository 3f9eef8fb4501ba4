"""The CPU operators with C kernels behind them. Whatever the dtype, their sums are float32."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.ops.codes import Codes
from treadle.ops.cpu import CpuOps
from treadle.ops.cpu.addresses import address
from treadle.ops.cpu.attention import SpanAttention
from treadle.ops.cpu.compiler import Build
from treadle.ops.cpu.head import KernelHead
from treadle.ops.cpu.lora import FusedLoraLinear
from treadle.ops.cpu.matrices import MANY_ROWS, KernelMatrix, OneDnnMatrix, PackedMatrix
from treadle.ops.cpu.products import ProductKernel, UpdateFactors, described, term
from treadle.ops.delta import ScannedDelta
from treadle.ops.elementwise import Elementwise
from treadle.ops.frozen_lora import FrozenLayer, trains_one_update
from treadle.ops.gate_kernels import GateKernels
from treadle.ops.gating import Gating
from treadle.ops.layouts import Attend, DeltaInputs, LowRank, Span, TokenRuns, Tree
from treadle.ops.matrix import Matrix
from treadle.ops.reference import Prelude, Updates

LANES = 8
ARGUMENTS = {  # p: pointer, i: integer, f: float
    "rms_norm": "pppiif",
    "rms_norm_backward": "ppppiif",
    "rope": "ppppiiiif",
    "swiglu": "ppii",
    "swiglu_backward": "pppii",
    "attention": "pppp",
    "attention_backward": "ppppppppii",
    "fold_logits": "pppppppiii",
    "gated": "ppppppiiii",
    "convolve": "pppppiiii",
    "delta": "ppppppppppiiiii",
    "delta_backward": "pppppppppppppppiiiii",
    "waves": "pppi",
    "product": "ppii",
    "widen": "pipi",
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
        self._products = ProductKernel(build.library, self._dtype)
        self._updates = weakref.WeakKeyDictionary[LowRank, UpdateFactors]()
        for name, kinds in ARGUMENTS.items():
            function = getattr(build.library, name)
            function.argtypes, function.restype = [_C_TYPES[kind] for kind in kinds], None

    def matrix(self, weight: Tensor, *, constant: bool = False) -> Matrix:
        products = self._products
        if weight.dtype is not self._dtype or not weight.is_contiguous():
            return super().matrix(weight)
        if constant and weight.dtype == torch.bfloat16 and not products.takes_many:
            return OneDnnMatrix(weight, products) if weight.ndim == 2 else super().matrix(weight)
        if constant and PackedMatrix.loses_nothing(weight):
            return PackedMatrix(weight, products)
        return KernelMatrix(weight, products) if products.takes_many and weight.ndim == 2 else super().matrix(weight)

    def for_sampling(self, lora: LowRank) -> LowRank:
        self._updates[lora] = UpdateFactors(self._products, lora)
        return lora

    def linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, updates: Updates, before: Prelude = None
    ) -> Tensor:
        products = self._products
        base = matrix.factor(x.shape[0]) if updates and isinstance(matrix, KernelMatrix) else None
        if base and products.takes_many and trains_one_update(matrix, updates):
            layer = FrozenLayer(matrix, bias, lora := updates[0][1], before)
            return FusedLoraLinear.apply(layer, before(x) if before else x, x.detach(), lora.a, *lora.b)
        if not base or torch.is_grad_enabled():
            return super().linear(x, matrix, bias, updates, before)
        operand, ready = products.operand(before(x) if before else x), self._ready(updates)
        _low, terms = products.low_rank_terms(operand, ready)
        return products.sum(x.new_empty(x.shape[0], matrix.weight.shape[0]), [term(operand, base), *terms], bias)

    def add_updates(self, y: Tensor, x: Tensor, updates: Updates) -> None:
        if updates:
            ready = self._ready(updates)
            _low, terms = self._products.low_rank_terms(self._products.operand(x), ready)
            self._products.sum(y, terms, adds=True)

    def _ready(self, updates: Updates) -> list[tuple[slice, UpdateFactors]]:
        """A learner's updates change, so theirs are made for each call."""
        return [(rows, self._updates.get(lora) or UpdateFactors(self._products, lora)) for rows, lora in updates]

    def coded_product(self, x: Tensor, codes: Codes, ends_E: Tensor | None) -> Tensor:
        if ends_E is None and self._takes_codes(x):
            return self._products.times_codes(x, codes, transposed=True)
        return super().coded_product(x, codes, ends_E)

    def coded_input_gradient(self, dy: Tensor, codes: Codes, ends_E: Tensor | None) -> Tensor:
        if ends_E is None and self._takes_codes(dy):
            return self._products.times_codes(dy, codes, transposed=False)
        return super().coded_input_gradient(dy, codes, ends_E)

    def _takes_codes(self, x: Tensor) -> bool:
        """Otherwise they are widened for BLAS."""
        return x.dtype is self._dtype and (self.exact or self._products.takes_many or len(x) < MANY_ROWS)

    def widen(self, codes: Codes, dtype: torch.dtype) -> Tensor:
        y = torch.empty(len(codes), codes.inputs, dtype=dtype if dtype == torch.bfloat16 else torch.float32)
        self._c.widen(y.data_ptr(), y.itemsize, described(codes), len(codes))
        return y.to(dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return Elementwise.rms_norm(self, x, weight, eps)

    def rms_norm_backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, eps: float, trains_weight: bool
    ) -> tuple[Tensor, Tensor | None]:
        if trains_weight:
            return super().rms_norm_backward(dy.float(), x.float(), weight.float(), eps, trains_weight)
        dy, x, dx, weight, width = dy.contiguous(), x.contiguous(), x.new_empty(x.shape), weight.float(), x.shape[-1]
        self._c.rms_norm_backward(*self._stored(dx, dy, x), address(weight), x.numel() // width, width, eps)
        return dx, None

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

    def paged_attention(self, spans: Sequence[Span], window: int | None, scale: float, device: torch.device) -> Attend:
        return SpanAttention(self._c, self._dtype, spans, window, scale)

    def tree_attention(self, tree: Tree, window: int | None, scale: float, device: torch.device) -> Attend:
        return self.paged_attention(tree.branches(), window, scale, device)

    def frozen_head(self, weight_VD: Tensor, hidden_TD: Tensor, targets_T: Tensor, scale_T: Tensor) -> Any:
        if not self._products.takes_many:
            return super().frozen_head(weight_VD, hidden_TD, targets_T, scale_T)
        return KernelHead.apply(weight_VD, hidden_TD, targets_T, scale_T, (self._products, self._c.fold_logits))

    def _stored(self, *tensors: Tensor | None) -> list[int]:
        """The addresses of tensors in the model's own dtype."""
        return [address(tensor, self._dtype) for tensor in tensors]


def _delta_sizes(inputs: DeltaInputs, runs: TokenRuns) -> tuple[int, ...]:
    _, heads, width = inputs.v.shape
    if width % LANES:
        raise ValueError(f"the values' width of {width} is no multiple of {LANES}")
    return len(runs), heads, *inputs.k.shape[1:], width
