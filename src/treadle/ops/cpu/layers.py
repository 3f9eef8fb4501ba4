"""Describes a stack of dense layers to `layers.c`."""

from collections.abc import Callable, Sequence
from struct import Struct

import torch
from torch import Tensor

from treadle.ops.cpu.attention import SpanAttention
from treadle.ops.cpu.kernels import Structs, address
from treadle.ops.cpu.matrices import MANY_ROWS, kernel_form
from treadle.ops.cpu.products import Factors, ProductKernel, UpdateFactors
from treadle.ops.dense import DenseLayer, DenseLinear, DenseNorm, LayerCache
from treadle.ops.layouts import LowRank

_NORM = Struct("2qd")
_LINEAR = Struct("10q")


class KernelLayers:
    """A `LayerStack` in C. It holds the weights' addresses, so it lasts only while they stay as they are."""

    def __init__(
        self,
        products: ProductKernel,
        layers: Sequence[DenseLayer],
        residual_scale: float,
        factors_of: Callable[[LowRank], UpdateFactors],
    ) -> None:
        self._products = products
        self._factors_of = factors_of
        self._residual_scale = residual_scale
        self._heads = [layer.heads for layer in layers]
        self._kept: list[object] = []
        self._widest = 0
        parts = (
            part for layer in layers for part in (*map(self._norm, layer.norms), *map(self._linear, layer.linears))
        )
        self._layers = Structs(b"".join(parts))

    def __call__(self, stream_TD: Tensor, caches: Sequence[LayerCache], slots_T: Tensor) -> Tensor | None:
        kernels = self._products.kernels
        tokens, width = stream_TD.shape
        if tokens >= MANY_ROWS and not self._products.takes_many:
            return None
        fields: list[int] = []
        for (cache, rotation, plan), heads in zip(caches, self._heads, strict=True):
            if not isinstance(plan, SpanAttention):
                return None
            keys = address(cache, kernels.dtype)
            fields += keys, keys + cache.stride(0) * cache.itemsize, *kernels.stored(*rotation), plan.plan(*heads)
        described = Structs(fields)
        stream = stream_TD.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        room = [torch.empty(tokens * self._widest, dtype=kernels.dtype) for _ in range(4)]
        arrays = address(stream), *kernels.stored(*room), address(slots_T, torch.int64)
        layers = self._layers.address, described.address, len(caches)
        kernels.call("dense_layers", *arrays, *layers, tokens, width, self._residual_scale)
        return stream

    def _norm(self, norm: DenseNorm | None) -> bytes:
        if norm is None:
            return _NORM.pack(0, 0, 0)
        return _NORM.pack(self._floats(norm.weight), norm.weight.shape[0], norm.eps)

    def _linear(self, linear: DenseLinear) -> bytes:
        matrix = kernel_form(linear.matrix)
        assert matrix is not None
        outputs, inputs = matrix.weight.shape
        low_width = 0
        down = Factors()
        up = Factors()
        if linear.update:
            update = self._factors_of(linear.update)
            low_width = update.width
            down = update.down
            up = update.up
        weights = matrix.forward
        self._kept += weights, down, up
        self._widest = max(self._widest, inputs, outputs, low_width)
        bias = 0 if linear.bias is None else self._floats(linear.bias)
        return _LINEAR.pack(inputs, outputs, bias, *weights.fields, low_width, *down.fields, *up.fields)

    def _floats(self, tensor: Tensor) -> int:
        floats = tensor.detach().float().contiguous()
        self._kept.append(floats)
        return floats.data_ptr()
