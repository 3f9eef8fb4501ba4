"""Matrix products, with LoRA added in place."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.layouts import LowRank
from treadle.ops.reference import Updates

FEW_ROWS = range(3, 129)
ROW_MULTIPLE = 8


def sampling_linear(x: Tensor, weight: Tensor, bias: Tensor | None, updates: Updates) -> Tensor:
    rows = len(x)
    if rows in FEW_ROWS:
        # BLAS repacks one operand on every call. This way round it is the small one, which is a third faster.
        padded = F.pad(x, (0, 0, 0, -rows % ROW_MULTIPLE)) if rows % ROW_MULTIPLE and rows > 4 else x
        y = torch.mm(weight, padded.T).T[:rows]
        if bias is not None:
            y += bias
    else:
        y = F.linear(x, weight, bias)
    for span, lora in updates:
        _add_low_rank(y[span], F.linear(x[span], lora.a.to(x.dtype)), [b.to(x.dtype) for b in lora.b], lora)
    return y


def _add_low_rank(y: Tensor, low: Tensor, factors: Sequence[Tensor], lora: LowRank) -> None:
    for part, b, columns in zip(low.split(lora.rank, -1), factors, lora.columns, strict=True):
        y[:, columns].addmm_(part, b.T, alpha=lora.scale)


class FrozenLoraLinear(torch.autograd.Function):
    """Autograd's own version allocates and adds a full-width tensor for every part, in both passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, lora: LowRank, a: Tensor, *b: Tensor) -> Any:
        y, low = F.linear(x, weight, bias), F.linear(x, a)
        _add_low_rank(y, low, b, lora)
        ctx.save_for_backward(x, weight, low, a, *b)
        ctx.lora = lora
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, low, a, *factors = ctx.saved_tensors
        lora = ctx.lora
        dy_parts = [dy[:, columns] for columns in lora.columns]
        d_low = torch.cat([part @ b for part, b in zip(dy_parts, factors, strict=True)], -1).mul_(lora.scale)
        low_parts = (low * lora.scale).split(lora.rank, -1)
        d_factors = [(part.T @ dy_part).T for dy_part, part in zip(dy_parts, low_parts, strict=True)]
        dx = (dy @ weight).addmm_(d_low, a) if ctx.needs_input_grad[0] else None
        return dx, None, None, None, d_low.T @ x, *d_factors
