"""Runs all of a Llama-like decoder's layers in one call, for a sampler whose operators can."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from treadle.model.families.architecture import Architecture
from treadle.model.layers.attention import Attention
from treadle.model.layers.layer import Layer
from treadle.model.layers.mlp import Mlp
from treadle.model.layers.paged import PagedAttention
from treadle.model.layers.parts import Batch, Norm, Projection
from treadle.ops import LowRank, Ops, Rotation
from treadle.ops.dense import DenseLayer, DenseLinear, DenseNorm, LayerCache, LayerStack
from treadle.ops.gating import SILU

_NO_ADAPTER: Mapping[str, LowRank] = {}


class FusedLayers:
    """A decoder's layers as one `LayerStack`, which is kept for as long as the weights and the adapter stay."""

    def __init__(self, arch: Architecture, ops: Ops, layers: nn.ModuleList) -> None:
        self._arch = arch
        self._ops = ops
        self._layers: list[Layer] = [layer for layer in layers if isinstance(layer, Layer)]
        self._is_dense = len(self._layers) == len(layers) and all(map(_is_dense, self._layers))
        self._last: tuple[Mapping[str, LowRank], LayerStack | None] | None = None

    def __call__(self, x_TD: Tensor, batch: Batch, rotations: Sequence[Rotation]) -> Tensor | None:
        """The stream after the last layer, or None if the layers must be run one by one."""
        paged = batch.attend
        if not (self._is_dense and x_TD.is_cpu and isinstance(paged, PagedAttention)):
            return None
        if torch.is_grad_enabled() or batch.images:
            return None
        rows, adapter = batch.adapters[0] if batch.adapters else (slice(None), _NO_ADAPTER)
        if len(x_TD[rows]) < len(x_TD):
            return None
        stack = self._stack(adapter)
        if not stack:
            return None
        by_layer = zip(paged.caches, self._arch.kind_of.values(), paged.plans.values(), strict=True)
        return stack(x_TD, [LayerCache(cache, rotations[kind], plan) for cache, kind, plan in by_layer], paged.slots)

    def _stack(self, adapter: Mapping[str, LowRank]) -> LayerStack | None:
        if self._last and self._last[0] is adapter:
            return self._last[1]
        layers = [_described(layer, adapter, self._arch.heads) for layer in self._layers]
        stack = self._ops.dense_layers(layers, self._arch.residual_scale)
        # Weights that may change are described again for each pass.
        is_frozen = all(projection.is_frozen for layer in self._layers for projection in _projections(layer))
        self._last = (adapter, stack) if is_frozen else None
        return stack


def _is_dense(layer: Layer) -> bool:
    """Whether `DenseLayer` says all that the layer does."""
    has_more = layer.after_mixer or layer.after_mlp or layer.side or layer.scale
    return (
        bool(layer.before_mixer and layer.before_mlp and not has_more)
        and type(layer.mixer) is Attention
        and layer.mixer.is_plain
        and type(layer.mlp) is Mlp
        and layer.mlp.gating == SILU
    )


def _projections(layer: Layer) -> tuple[Projection, ...]:
    assert isinstance(layer.mlp, Mlp)
    return layer.mixer.qkv, layer.mixer.out, layer.mlp.gate_up, layer.mlp.down


def _described(layer: Layer, adapter: Mapping[str, LowRank], heads: int) -> DenseLayer:
    of_queries, of_keys = layer.mixer.norms or (None, None)
    return DenseLayer(
        norms=tuple(map(_norm, (layer.before_mixer, of_queries, of_keys, layer.before_mlp))),
        linears=tuple(DenseLinear(each.matrix, each.bias, adapter.get(each.name)) for each in _projections(layer)),
        heads=(heads, layer.mixer.state.heads, layer.mixer.width),
    )


def _norm(norm: Norm | None) -> DenseNorm | None:
    return DenseNorm(norm.gain, norm.eps) if norm else None
