"""A frozen linear layer with one trainable LoRA update, with a hand-written gradient."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.layouts import LowRank
from treadle.ops.matrix import Matrix
from treadle.ops.reference import Prelude, Updates


def trains_one_update(matrix: Matrix, updates: Updates) -> bool:
    return (
        torch.is_grad_enabled()
        and len(updates) == 1
        and updates[0][0] == slice(None)
        and not matrix.weight.requires_grad
    )


def frozen_lora_linear(x: Tensor, matrix: Matrix, bias: Tensor | None, lora: LowRank, before: Prelude) -> Tensor:
    layer = FrozenLayer(matrix, bias, lora, before)
    inputs = before(x) if before else x
    return _FrozenLoraLinear.apply(layer, inputs, x.detach(), *(factor.to(x.dtype) for factor in (lora.a, *lora.b)))


def add_low_rank(y: Tensor, x: Tensor, lora: LowRank) -> Tensor:
    """Adds the update to `y`, and returns the low-rank activations."""
    low = F.linear(x, lora.a.to(x.dtype))
    parts = low.split(lora.rank, -1) if len(lora.b) > 1 else (low,)
    for part, b, columns in zip(parts, lora.b, lora.columns, strict=True):
        y[:, columns].addmm_(part, b.to(x.dtype).T, alpha=lora.scale)
    return low


class FrozenLayer(NamedTuple):
    matrix: Matrix
    bias: Tensor | None
    lora: LowRank
    before: Prelude


class _FrozenLoraLinear(torch.autograd.Function):
    """A frozen layer's product and its LoRA update, as one node of the graph.

    Autograd's own version allocates and adds a full-width tensor for every part, in both passes.

    It keeps `source`, which the prelude's own gradient needs anyway, instead of `x`: a third less memory in all.
    """

    @staticmethod
    def forward(ctx: Any, layer: FrozenLayer, x: Tensor, source: Tensor, a: Tensor, *b: Tensor) -> Tensor:
        y = layer.matrix.product(x, layer.bias)
        ctx.save_for_backward(source, add_low_rank(y, x, replace(layer.lora, a=a, b=b)), a, *b)
        ctx.layer = layer
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        source, low, a, *factors = ctx.saved_tensors
        matrix, _, lora, before = ctx.layer
        dy_parts = [dy[:, columns] for columns in lora.columns]
        d_low = torch.cat([part @ b for part, b in zip(dy_parts, factors, strict=True)], -1).mul_(lora.scale)
        low_parts = (low * lora.scale).split(lora.rank, -1)
        d_factors = [(part.T @ dy_part).T for dy_part, part in zip(dy_parts, low_parts, strict=True)]
        dx = matrix.input_gradient(dy).addmm_(d_low, a) if ctx.needs_input_grad[1] else None
        return None, dx, None, d_low.T @ (before(source) if before else source), *d_factors
