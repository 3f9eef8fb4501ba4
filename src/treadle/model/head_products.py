"""Products with an output head that give float32 logits: with some of its rows, or with all of a frozen one."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from treadle.ops import Matrix, Ops
from treadle.ops.reference import Updates


def gathered_product(
    hidden_TD: Tensor, ids_N: Tensor, rows_ND: Tensor, bias_V: Tensor | None, updates: Updates
) -> Tensor:
    """The head's outputs for `ids`, whose weights are `rows`. They are few, so a wide type costs little."""
    # BLAS orders a sum by the batch's shape. In float32, sampler and learner would differ by 1e-5 for that alone.
    wide = torch.float64 if hidden_TD.is_cpu else torch.float32
    bias = None if bias_V is None else bias_V[ids_N].to(wide)
    columns = (slice(0, len(ids_N)),)
    narrowed = [(run, replace(update, b=(update.b[0][ids_N],), columns=columns)) for run, update in updates]
    return Ops().linear(hidden_TD.to(wide), Matrix(rows_ND.to(wide)), bias, narrowed).float()


class UnroundedHead(torch.autograd.Function):
    """A frozen head's logits as the sampler has them. In bfloat16, rounding would move a logit of 20 by up to 0.06."""

    @staticmethod
    def forward(ctx: Any, matrix: Matrix, hidden_TD: Tensor) -> Tensor:
        ctx.matrix = matrix
        ctx.dtype = hidden_TD.dtype
        return matrix.unrounded_product(hidden_TD)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[None, Tensor]:
        return None, ctx.matrix.input_gradient(d_logits.to(ctx.dtype))
