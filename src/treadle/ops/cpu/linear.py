"""Matrix products over frozen weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.cpu.packed import PackedWeights
from treadle.ops.reference import group_sizes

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
