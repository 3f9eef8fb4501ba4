"""Matrix products, with LoRA added in place."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.cpu.packed import PackedWeights
from treadle.ops.layouts import LowRank
from treadle.ops.reference import Prelude, group_sizes

FEW_ROWS = range(3, 129)
ROW_MULTIPLE = 8


def product(x: Tensor, weight: Tensor, bias: Tensor | None, packed: PackedWeights) -> Tensor:
    """A linear layer with no gradient."""
    if (y := packed.product(x, weight)) is None:
        rows = len(x)
        if rows not in FEW_ROWS:
            return F.linear(x, weight, bias)
        # BLAS repacks one operand on every call. This way round it is the small one, which is a third faster.
        padded = F.pad(x, (0, 0, 0, -rows % ROW_MULTIPLE)) if rows % ROW_MULTIPLE and rows > 4 else x
        y = torch.mm(weight, padded.T).T[:rows].contiguous()
    return y if bias is None else y.add_(bias)


def add_low_rank(y: Tensor, x: Tensor, lora: LowRank) -> Tensor:
    """Adds the update to `y`, and returns the low-rank activations."""
    low = F.linear(x, lora.a.to(x.dtype))
    parts = low.split(lora.rank, -1) if len(lora.b) > 1 else (low,)
    for part, b, columns in zip(parts, lora.b, lora.columns, strict=True):
        y[:, columns].addmm_(part, b.to(x.dtype).T, alpha=lora.scale)
    return low


class FrozenLayer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    packed: PackedWeights
    lora: LowRank
    before: Prelude


class FrozenLoraLinear(torch.autograd.Function):
    """Autograd's own version allocates and adds a full-width tensor for every part, in both passes.

    It keeps `source`, which the prelude's own gradient needs anyway, instead of `x`: a third less memory in all.
    """

    @staticmethod
    def forward(ctx: Any, layer: FrozenLayer, x: Tensor, source: Tensor, *factors: Tensor) -> Tensor:
        y = product(x, layer.weight, layer.bias, layer.packed)
        ctx.save_for_backward(source, add_low_rank(y, x, layer.lora), *factors)
        ctx.layer = layer
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        source, low, a, *factors = ctx.saved_tensors
        weight, _, _, lora, before = ctx.layer
        dy_parts = [dy[:, columns] for columns in lora.columns]
        d_low = torch.cat([part @ b for part, b in zip(dy_parts, factors, strict=True)], -1).mul_(lora.scale)
        low_parts = (low * lora.scale).split(lora.rank, -1)
        d_factors = [(part.T @ dy_part).T for dy_part, part in zip(dy_parts, low_parts, strict=True)]
        dx = (dy @ weight).addmm_(d_low, a) if ctx.needs_input_grad[1] else None
        return None, dx, None, d_low.T @ (before(source) if before else source), *d_factors


class FrozenGroupedLinear(torch.autograd.Function):
    """Experts' products over packed weights. It keeps nothing but the sizes of the groups."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, packed: PackedWeights) -> Tensor:
        ctx.weight, ctx.counts = weight, group_sizes(ends)
        return packed.grouped_product(x, weight, ctx.counts)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = dy.new_empty(len(dy), ctx.weight.shape[-1])
        for rows, matrix, out in zip(dy.split(ctx.counts), ctx.weight, dx.split(ctx.counts), strict=True):
            torch.mm(rows, matrix, out=out)
        return dx, None, None, None
